"""Selective recomputation of ordinary Keras layers: only the named modules become regions."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from bigbird_ckpt.recompute.blocks.interception import intercepting
from bigbird_ckpt.recompute.replay.context import is_training
from bigbird_ckpt.recompute.replay.region import run_region

# Searched for in the names of sublayers and of their classes.
_MODULE_NAMES = {
    "core_attn": "attention|attn",
    "mlp": "mlp|ffn|feed_?forward",
    "layernorm": "layer_?norm|rms_?norm",
}


@contextlib.contextmanager
def recomputing_modules(
    modules: Sequence[str], block_layer: keras.layers.Layer, block_name: str
) -> Iterator[None]:
    """Makes a region of each outermost call, inside `block_layer`, of one of these modules."""
    unseen = dict.fromkeys(modules)

    def is_module(layer: keras.layers.Layer) -> bool:
        names = "" if layer is block_layer else f"{layer.name} {type(layer).__name__}"
        matched = [m for m in modules if re.search(_MODULE_NAMES[m], names, re.IGNORECASE)]
        for module in matched:
            unseen.pop(module, None)
        return bool(matched)

    def run(layer: keras.layers.Layer, call: Any, args: Sequence[Any], kwargs: Any) -> Any:
        return run_region(call, args, kwargs, f"layer {layer.name!r}", training=is_training(kwargs))

    with intercepting(is_module, run):
        yield
    for module in unseen:
        raise ValueError(
            f"Selective recomputation of {block_name} has no {module} to recompute: no sublayer's "
            f"name or class matches {_MODULE_NAMES[module]!r}. Name that sublayer so, or choose it "
            "with enable_recomputation(model, select=...)."
        )
