"""Texts and targets in memory, as the records that a task reads."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bigbird_ckpt.data.records import Record

NO_WEIGHTS = "Weights for single examples are not supported; a classifier takes class_weights."


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Records whose fields have a task's own names.

    Attributes:
        inputs: For each record a string, a tuple in the order of `input_names`, or a dictionary.
        targets: For each record the value of `target_name`, or None for no targets.
        name: What messages call them.
    """

    inputs: Sequence[Any]
    input_names: Sequence[str]
    targets: Sequence[Any] | None = None
    target_name: str = ""
    name: str = "x"

    @classmethod
    def of(cls, x: Any, y: Any, input_names: Sequence[str], target_name: str = "") -> "Rows":
        """Takes lists, arrays, tensors, pandas data, dictionaries of columns, or a `Dataset`."""
        if isinstance(x, tf.data.Dataset):
            if y is not None:
                raise ValueError("x is a Dataset, so it must hold the targets too; leave y out.")
            x, y = _unpacked(x, has_targets=bool(target_name))
        inputs, targets = _listed(x, "x"), None if y is None else _listed(y, "y")
        if targets and (isinstance(y, Mapping) or hasattr(y, "columns")) and len(targets[0]) == 1:
            targets = [value for row in targets for value in row.values()]
        if targets is not None and len(targets) != len(inputs):
            raise ValueError(f"x has {len(inputs)} documents, but y has {len(targets)} targets.")
        if not inputs:
            raise ValueError("x has no documents; add some.")
        if isinstance(inputs[0], Mapping) and "sample_weight" in inputs[0]:
            raise ValueError(f"x has the column sample_weight. {NO_WEIGHTS}")
        return cls(inputs, input_names, targets, target_name)

    def __iter__(self) -> Iterator[Record]:
        names = [*self.input_names, *[self.target_name] * (self.targets is not None)]
        columns = {name: [name] for name in names}
        for index, row in enumerate(self.inputs):
            has_parts = isinstance(row, list | tuple) and len(self.input_names) > 1
            values = row if has_parts else [row]
            if isinstance(row, Mapping):
                fields = list(row.items())
            elif len(values) == len(self.input_names):
                fields = list(zip(self.input_names, values, strict=True))
            else:
                raise ValueError(
                    f"{self.name}[{index}] has {len(values)} part(s), but the model reads "
                    f"{', '.join(self.input_names)}."
                )
            fields += [] if self.targets is None else [(self.target_name, self.targets[index])]
            yield Record(fields, f"{self.name}[{index}]", columns)

    def __str__(self) -> str:
        return self.name


def _listed(values: Any, name: str) -> list[Any]:
    """Returns one entry for each row. The rows of a table become dictionaries."""
    if isinstance(values, str | bytes):
        raise TypeError(f"{name} is one string; give a list with an entry for each document.")
    if isinstance(values, set | frozenset):
        raise TypeError(f"{name} is a set, which has no order; give a list.")
    if hasattr(values, "columns"):  # a data frame
        return values.to_dict("records")
    if isinstance(values, Mapping):
        columns = {key: _listed(column, f"{name}[{key!r}]") for key, column in values.items()}
        lengths = {key: len(column) for key, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns of {name} have the lengths {lengths}; make them agree.")
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    values = values.numpy() if tf.is_tensor(values) else values
    values = values[:, 0] if getattr(values, "shape", ())[1:] == (1,) else values  # a column
    return [x.tolist() if isinstance(x, np.generic | np.ndarray) else x for x in values]


def _unpacked(data: tf.data.Dataset, has_targets: bool) -> tuple[list[Any], list[Any] | None]:
    if data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("The dataset never ends; leave out its repeat().")
    if has_targets and isinstance(data.element_spec, tuple) and len(data.element_spec) != 2:
        raise ValueError(
            f"Each element of the dataset has {len(data.element_spec)} parts, but must be a "
            f"document and its target. {NO_WEIGHTS} Put a pair of texts into a tuple of its own."
        )
    is_batched = tf.nest.flatten(data.element_spec)[0].shape.rank
    rows = list((data.unbatch() if is_batched else data).as_numpy_iterator())
    rows = tf.nest.map_structure(lambda x: x.item() if isinstance(x, np.generic) else x, rows)
    if not isinstance(data.element_spec, tuple):
        return rows, None
    return [row[0] for row in rows], [row[1] for row in rows]
