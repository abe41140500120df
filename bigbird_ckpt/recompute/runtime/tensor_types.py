"""The types of what passes between TensorFlow and this package."""

from typing import TypeAlias

import numpy as np
import tensorflow as tf

TensorLike: TypeAlias = tf.Tensor | np.ndarray
Index: TypeAlias = int | tf.Tensor  # a size or a position, which a traced function may leave open
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None  # None if nothing depends on the source
