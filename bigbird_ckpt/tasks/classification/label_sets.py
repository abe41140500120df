"""A document's several labels: a list of its classes, or multi-hot, a 0 or 1 for each class."""

import json
import re
from collections.abc import Iterable, Mapping

from bigbird_ckpt.data.records import Record
from bigbird_ckpt.tasks.classification.labels import class_number

_SPACED_BITS = re.compile(r"\[?\s*[01](\.0*)?(\s+[01](\.0*)?)+\s*\]?")  # as NumPy prints an array


def each_label(record: Record) -> list[Record]:
    """Returns a record for each entry of a list, or of text with `,`, `;` or `|` between them.

    A mapping from names to 0 or 1, such as a data frame's row, gives the names that have a 1.
    """
    value = record.value("label")
    if isinstance(value, bytes | str) and value.strip():
        text = record.text("label").strip()
        if _SPACED_BITS.fullmatch(text):
            value = text.strip("[]").split()
        elif text[0] == "[":
            try:
                value = json.loads(text)
            except ValueError:  # a list as Python prints it
                value = [name.strip(" '") for name in text.strip("[]").split(",")]
        else:
            value = re.split(r"[,;|]", text)
    if isinstance(value, Mapping):
        if not set(map(class_number, value.values())) <= {0, 1}:
            raise record.error(f"the labels are {record.shown('label')}; give each name 0 or 1.")
        value = [name for name, applies in value.items() if class_number(applies)]
    values = value if isinstance(value, list | tuple) else [value]
    return [
        record.with_only("label", x)
        for x in values
        if x is not None and (not isinstance(x, bytes | str) or x.strip())
    ]


def bits_of(record: Record) -> list[bool] | None:
    """Returns a record's entries if they may be multi-hot: at least two, and each 0 or 1."""
    numbers = [class_number(label.value("label")) for label in each_label(record)]
    if len(numbers) < 2 or not set(numbers) <= {0, 1} or record.names_of_numbers("label"):
        return None
    return list(map(bool, numbers))


def repeats_a_number(bits: list[bool]) -> bool:
    """Tells whether these entries cannot be a list of classes, which names each only once."""
    return len(set(bits)) < len(bits)


def is_multi_hot(records: Iterable[Record], if_unclear: bool = True) -> bool:
    """Goes by the first record that can be read in only one way: any but `[0, 1]` and `[1, 0]`."""
    for record in records:
        bits = bits_of(record)
        if bits is None or repeats_a_number(bits):
            return bits is not None
    return if_unclear
