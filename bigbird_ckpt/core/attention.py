"""Upstream's module name for the attention layer."""

from bigbird_ckpt.layers.attention import MultiHeadedAttentionLayer

__all__ = ["MultiHeadedAttentionLayer"]
