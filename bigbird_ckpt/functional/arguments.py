"""The types of the arguments that layers and models take in more than one form."""

from collections.abc import Mapping

from bigbird_ckpt.functional.primitives import Activation
from bigbird_ckpt.recompute.runtime.tensor_types import Index, TensorLike

__all__ = ["ActivationLike", "Index", "TensorLike"]

# A function, its name, what a saved config holds for it, or None for no activation.
ActivationLike = Activation | str | Mapping[str, object] | None
