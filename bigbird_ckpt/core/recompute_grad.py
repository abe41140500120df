"""Google's module name for the recomputation API."""

from bigbird_ckpt.recompute.layers.functions import recompute_grad
from bigbird_ckpt.recompute.layers.layer_classes import add_gradient_recomputation
from bigbird_ckpt.recompute.replay.context import RecomputeContext, get_recompute_context
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout, stateless_dropout

__all__ = [
    "RecomputeContext",
    "RecomputingDropout",
    "add_gradient_recomputation",
    "get_recompute_context",
    "recompute_grad",
    "stateless_dropout",
]
