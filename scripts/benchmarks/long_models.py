"""A 3D U-Net and two LSTMs in Keras, whose inputs are whole scans and long series."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers


def unet(shape: Sequence[int], width: int = 16, dtype: str | None = None) -> keras.Model:
    """It has three levels, each with two convolutions, batch normalization and ReLU."""

    def twice(x: Any, width: int) -> Any:
        for _ in range(2):
            x = layers.Conv3D(width, 3, padding="same", dtype=dtype)(x)
            x = layers.ReLU(dtype=dtype)(layers.BatchNormalization(dtype=dtype)(x))
        return x

    def level(x: Any, factor: int) -> Any:
        x = twice(x, factor * width)
        if factor == 4:
            return x
        below = level(layers.MaxPool3D(dtype=dtype)(x), 2 * factor)
        joined = layers.Concatenate(dtype=dtype)([layers.UpSampling3D(dtype=dtype)(below), x])
        return twice(joined, factor * width)

    given = keras.Input(shape[1:])
    return keras.Model(given, layers.Conv3D(2, 1, dtype=dtype)(level(given, 1)))


def lstm(shape: Sequence[int], width: int = 128, dtype: str | None = None) -> keras.Model:
    stack = [layers.LSTM(width, return_sequences=more, dtype=dtype) for more in (True, False)]
    return keras.Sequential([keras.Input(shape[1:]), *stack, layers.Dense(1, dtype=dtype)])
