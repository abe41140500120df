"""Google's module name for the encoder."""

from bigbird_ckpt.models.bigbird.encoder import (
    EncoderStack,
    PostnormEncoderLayer,
    PrenormEncoderLayer,
)
from bigbird_ckpt.recompute.layers.layer_classes import add_gradient_recomputation

__all__ = [
    "EncoderStack",
    "PostnormEncoderLayer",
    "PrenormEncoderLayer",
    "add_gradient_recomputation",
]
