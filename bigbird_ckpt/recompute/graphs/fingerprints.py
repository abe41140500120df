"""Telling that two lists of traced ops are the same, whatever their names."""

import hashlib
from collections.abc import Iterable, Sequence

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.liveness import bodies_of

_VALUES = ("value", "seed", "seed2", "token")  # attributes that change results, but not costs


def attributes_of(op: tf.Operation) -> dict[str, tf.compat.v1.AttrValue]:
    """Returns an op's attributes, without those that TensorFlow adds for its own use."""
    return {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}


def _is_message(op: tf.Operation) -> bool:
    """The text of a failed assertion has the names of tensors in it."""
    is_text = op.type == "Const" and op.outputs[0].dtype == tf.string
    return is_text and {reader.type for reader in op.outputs[0].consumers()} == {"Assert"}


def fingerprint(
    ops: Iterable[tf.Operation],
    inputs: Sequence[tf.Tensor] = (),
    outputs: Sequence[tf.Tensor] = (),
    with_values: bool = True,
) -> str:
    """Returns a digest that two lists of ops share only if they compute the same.

    Args:
        inputs, outputs: The tensors that the ops take and give, if their order matters.
        with_values: If False, constants and seeds may differ. Equal digests then mean equal costs.
    """
    digest = hashlib.sha256()
    numbers: dict[str, int] = {}

    def add(tensors: Sequence[tf.Tensor]) -> None:
        described = [(numbers.setdefault(x.name, len(numbers)), x.dtype, x.shape) for x in tensors]
        digest.update(repr(described).encode())

    add(inputs)
    for op in (op for op in ops if op.type != "Placeholder"):
        digest.update(op.type.encode())
        add([*op.inputs, *op.outputs])
        bodies, has_values = bodies_of(op), with_values and not _is_message(op)
        for name, value in sorted(attributes_of(op).items()):
            names_body = bodies and (value.HasField("func") or value.list.func)
            if not names_body and (has_values or name not in _VALUES):
                digest.update(name.encode() + value.SerializeToString(deterministic=True))
        for body in bodies:
            inner = fingerprint(body.get_operations(), body.inputs, body.outputs, with_values)
            digest.update(inner.encode())
    add(outputs)
    return digest.hexdigest()
