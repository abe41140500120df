"""The types of the arguments that layers and models take in more than one form."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from bigbird_ckpt.functional.primitives import Activation

TensorLike = tf.Tensor | np.ndarray
Index = int | tf.Tensor  # a size or a position, which a traced function may leave open
# A function, its name, what a saved config holds for it, or None for no activation.
ActivationLike = Activation | str | Mapping[str, object] | None
