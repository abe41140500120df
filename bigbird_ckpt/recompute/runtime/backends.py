"""Refusing the models that TensorFlow's gradient tapes do not train."""

import keras

_KERAS_2 = ("tf_keras.", "tensorflow.python.keras.")
ANY_FUNCTION = (
    "For a tf.Module, a Keras 2 model or any function, wrap each block's call in "
    "recompute_grad(block, granularity='tiled')."
)


def require_tensorflow(user: str, *layers: object) -> None:
    """Raises unless Keras 3 runs on TensorFlow, and none of these layers or classes is Keras 2's.

    `user` names the function or class that needs it.
    """
    if (backend := keras.config.backend()) != "tensorflow":
        raise ValueError(
            f"{user} needs Keras' TensorFlow backend, but the backend is {backend!r}. Set the "
            "environment variable KERAS_BACKEND=tensorflow before Keras is imported."
        )
    for layer in layers:
        layer_class = layer if isinstance(layer, type) else type(layer)
        if any(base.__module__.startswith(_KERAS_2) for base in layer_class.__mro__):
            raise TypeError(
                f"{user} needs Keras 3, but {layer_class.__name__} is built on Keras 2 (tf_keras). "
                "Build the model with `import keras`, and leave TF_USE_LEGACY_KERAS unset. "
                f"{ANY_FUNCTION}"
            )
