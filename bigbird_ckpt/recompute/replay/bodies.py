"""Comparing the bodies of branches, loops and inner functions between the two passes.

Taking a gradient renames a function and adds inputs, outputs and ops to it. So bodies cannot be
compared whole, but each step of the forward pass must be found again in the replay.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.replay.effects import Effect, called_functions, effect_of
from bigbird_ckpt.recompute.runtime import internals

TRANSPARENT = ("Identity", "IdentityN")


@dataclasses.dataclass(frozen=True)
class Body:
    """What some functions compute.

    Attributes:
        steps: A hash for each pure op, of its type, its attributes and the steps that feed it.
        floats: The constants that are floats and not zero. A gradient adds none.
    """

    steps: frozenset[int]
    floats: frozenset[bytes]


def attribute_hash(attrs: Mapping[str, Any]) -> int:
    """Hashes an op's attributes. The token of a stateless Python call differs with each trace."""
    names = sorted(name for name in attrs if not name.startswith("_") and name != "token")
    return hash(tuple((name, attrs[name].SerializeToString(deterministic=True)) for name in names))


def body_of(functions: Iterable[str]) -> Body:
    """Describes the functions of these names, and those that they call."""
    return _union(map(_body, functions))


def _union(bodies: Iterable[Body]) -> Body:
    parts = list(bodies)
    return Body(
        frozenset().union(*(part.steps for part in parts)),
        frozenset().union(*(part.floats for part in parts)),
    )


@functools.lru_cache(maxsize=256)
def _body(function: str) -> Body:
    hashes: dict[str, int] = {}  # by node; arguments and what has state or calls count as 0
    floats: set[bytes] = set()
    inner: list[Body] = []
    for node in internals.function_definition(function).node_def:
        effect = effect_of(node.op)
        inputs = [hashes.get(name.partition(":")[0], 0) for name in node.input if name[0] != "^"]
        if effect is Effect.CALL:
            inner += map(_body, called_functions(node.op, node.attr))
        elif node.op == "Identity":
            hashes[node.name] = inputs[0]
        elif effect is Effect.PURE and node.op not in (*TRANSPARENT, "NoOp"):
            dtype = tf.as_dtype(node.attr["dtype"].type) if node.op == "Const" else None
            if dtype is not None and dtype == tf.string:  # messages quote the names of tensors
                continue
            hashes[node.name] = hash((node.op, attribute_hash(node.attr), *inputs))
            if dtype is not None and dtype.is_floating:
                value = tf.make_ndarray(node.attr["value"].tensor)
                floats |= {value.tobytes()} if value.any() else set()
    return _union([Body(frozenset(hashes.values()) - {0}, frozenset(floats)), *inner])
