"""Google's module name for the decoder."""

from bigbird_ckpt.models.bigbird.decoder import (
    DecoderStack,
    PostnormDecoderLayer,
    PrenormDecoderLayer,
    create_self_attention_mask,
)
from bigbird_ckpt.recompute.layers.layer_classes import add_gradient_recomputation

__all__ = [
    "DecoderStack",
    "PostnormDecoderLayer",
    "PrenormDecoderLayer",
    "add_gradient_recomputation",
    "create_self_attention_mask",
]
