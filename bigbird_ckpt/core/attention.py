"""Google's module name for the attention layer."""

from bigbird_ckpt.models.bigbird.attention import MultiHeadedAttentionLayer

__all__ = ["MultiHeadedAttentionLayer"]
