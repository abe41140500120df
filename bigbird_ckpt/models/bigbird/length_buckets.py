"""Padding a compiled layer's input to a few lengths, so that it is compiled only for those."""

import keras
import tensorflow as tf

from bigbird_ckpt.functional.arguments import Index
from bigbird_ckpt.functional.attention_math import ABSENT
from bigbird_ckpt.functional.layer_math import CROSS, LayerSpec
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.recompute.tiling.buckets import bucket_length, may_vary, padded_to
from bigbird_ckpt.recompute.tiling.tile_sizes import CPU
from bigbird_ckpt.recompute.tiling.tiles import Tensors

_EXACT_LENGTHS = 4  # that a layer takes as they are in eager mode


class LengthBuckets:
    """The lengths of one layer. Filler is marked `ABSENT`, and changes no result."""

    def __init__(self, longest: int | None) -> None:
        """`longest` is the model's length, to which no input is padded further."""
        self._longest = longest
        self._exact: set[tuple[int, ...]] = set()

    def pad(
        self, spec: LayerSpec, inputs: Tensors, constants: Tensors
    ) -> tuple[Tensors, Tensors] | None:
        """Returns what `transformer_layer` takes, padded, or None if it is to stay as it is."""
        if spec.plan.granularity != "tiled" and not spec.plan.modules:
            return None
        if tf.executing_eagerly():
            shape = tuple(x.shape[1] for x in inputs.values())
            if len(self._exact) < _EXACT_LENGTHS:
                self._exact.add(shape)
            if shape in self._exact:
                return None
        if not any(may_vary(x, 1) for x in inputs.values()):
            return None
        lengths = {name: self._length(spec, name, x) for name, x in inputs.items()}
        queries, padded = lengths["x"], dict(constants)
        for prefix, keys in (("", queries), (CROSS, lengths.get("source"))):
            for name, size in ((f"{prefix}mask", queries), (f"{prefix}key_mask", keys)):
                if name in padded:
                    padded[name] = padded_to(padded[name], size, 1, ABSENT)
            if (name := f"{prefix}pair_mask") in padded:
                padded[name] = padded_to(padded_to(padded[name], queries, 1), keys, 3)
        if "last_block" in padded and isinstance(queries, int):  # or it has all rows already
            blocks = -(-queries // spec.attention.block_size)
            padded["table"] = padded_to(padded["table"], blocks, 1)
        return {name: padded_to(x, lengths[name], 1) for name, x in inputs.items()}, padded

    def _length(self, spec: LayerSpec, name: str, x: tf.Tensor) -> Index:
        """A CPU skips tiles of filler. Elsewhere it costs time, so finer buckets add less of it."""
        length, is_tiled = keras.ops.shape(x)[1], spec.plan.granularity == "tiled"
        if not may_vary(x, 1):
            return length
        shortest = min(spec.plan.tile_size or CPU.rows, CPU.rows) if is_tiled else CPU.rows // 4
        per_doubling = 1 if is_tiled and not has_accelerator() else 2
        return bucket_length(length, shortest, per_doubling, self._longest if name == "x" else None)
