"""Streams a data set of TensorFlow Datasets."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType

import numpy as np

from bigbird_ckpt.data.records import Reading, Record

PREFIX = "tfds://"


@contextlib.contextmanager
def _library(name: str, split: str) -> Iterator[ModuleType]:
    try:
        tfds = importlib.import_module("tensorflow_datasets")
    except ImportError as error:
        raise ValueError(
            f"{name} needs tensorflow-datasets ({error}); install this package with its tfds extra."
        ) from error
    try:
        yield tfds
    except Exception as error:  # each data set's download has failures of its own
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise ValueError(f"Cannot load the split {split!r} of {name}: {cause}") from error


def has_split(name: str, split: str) -> bool:
    """Prepares a data set if need be, and tells whether it has this split."""
    with _library(name, split) as tfds:
        return split in tfds.load(name.removeprefix(PREFIX))


def read_tfds(name: str, split: str, reading: Reading) -> Iterator[Record]:
    """Yields a split in a fixed order. Its supervised pair stands in for columns that it lacks."""
    with _library(name, split) as tfds:
        data, info = tfds.load(
            name.removeprefix(PREFIX), split=split, shuffle_files=False, with_info=True
        )
    pairs = zip(reading.columns.items(), info.supervised_keys or (), strict=False)
    # A column that the user named must be there, so only the usual names have a stand-in.
    columns = dict(reading.columns) | {n: [*ways, key] for (n, ways), key in pairs if n in ways}
    classes = {key: getattr(feature, "names", ()) for key, feature in info.features.items()}
    for number, example in enumerate(data.as_numpy_iterator(), 1):
        fields = [
            (key, value.tolist() if isinstance(value, np.generic | np.ndarray) else value)
            for key, value in example.items()
        ]
        yield Record(fields, f"{name}, {split} example {number}", columns, classes)
