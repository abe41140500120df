"""Telling that two loops compute the same, although they belong to different computations."""

import dataclasses
from collections.abc import Hashable

import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Node, Size, Value
from bigbird_ckpt.recompute.graphs.cuts import Dimension, Loop
from bigbird_ckpt.recompute.graphs.stages import Stages


def loop_signature(stages: Stages, loop: Loop) -> Hashable | None:
    """Returns what two loops share only if they do the same with the tensors that they take.

    It is None if a size is unknown, because a symbol means something only in its own computation.
    """
    describer = _Describer()
    parts = [stages.needs(loop), loop, stages.key_tiles.get(loop.results[0].value)]
    signature = describer.describe(parts)
    return None if describer.has_symbols else signature


class _Describer:
    """Numbers tensors, ops and dimensions as it meets them, in place of their names."""

    def __init__(self) -> None:
        self.has_symbols = False
        self._numbers: dict[Value | Node | Dimension, int] = {}

    def describe(self, x: object) -> Hashable:
        match x:
            case Value() | Node() | Dimension():
                if x in self._numbers:
                    return self._numbers[x]
                self._numbers[x] = len(self._numbers)
                # An op counts only if the loop runs it, and then without its name and its place.
                left_out = ("node", "name", "index")
                return self.describe([y for name, y in vars(x).items() if name not in left_out])
            case Size():
                self.has_symbols |= bool(x.symbols)
                return x
            case frozenset():  # of cuts
                return self.describe(sorted(x, key=lambda cut: (cut.axis, cut.step.factor)))
            case dict():
                return self.describe(sorted(x.items()))
            case list() | tuple():
                return tuple(map(self.describe, x))
            case np.ndarray():
                return x.shape, self.describe(list(x.flat))
            case tf.compat.v1.AttrValue():
                return x.SerializeToString(deterministic=True)
            case _ if dataclasses.is_dataclass(x):
                return self.describe(list(vars(x).values()))
        return x
