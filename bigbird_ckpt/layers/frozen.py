"""Keeps in a layer's config which of its weights are frozen. Keras keeps that only for a layer."""

from collections.abc import Mapping
from typing import Any

import keras

FROZEN_KEY = "frozen_weights"


def frozen_config(layer: keras.layers.Layer) -> dict[str, Any]:
    """Returns the entries of a config that `restore_frozen` reads."""
    places = [index for index, weight in enumerate(layer.weights) if not weight.trainable]
    return {"trainable": layer.trainable, FROZEN_KEY: places}


def restore_frozen(layer: keras.layers.Layer, config: Mapping[str, Any]) -> None:
    """Freezes in a new layer what was frozen in the one that gave `config`."""
    if not config.get("trainable", True):
        layer.trainable = False  # which, unlike the constructor's argument, reaches the sublayers
    if FROZEN_KEY in config:
        places = set(config[FROZEN_KEY])
        for index, weight in enumerate(layer.weights):
            weight.trainable = index not in places
