"""`tf.data` pipelines over `Examples`."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from bigbird_ckpt.data.examples import Draw, Examples


def training_batches(
    examples: Examples,
    batch_size: int,
    seed: int = 0,
    start: int = 0,
    stride: int | None = None,
    classes: np.ndarray | None = None,
) -> tf.data.Dataset:
    """Returns endless full batches. Each epoch is a new shuffle and a new draw of all examples.

    The stream depends only on `seed` and `examples`, so `start`, the number of examples to skip,
    is all that a resumed run needs. A batch may straddle two epochs. Batches start `stride`
    examples apart, which leaves those between to other workers. With `classes`, a number for each
    example, every class is spread evenly over each epoch.
    """

    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        # NumPy promises that RandomState, unlike Generator, draws the same in every version.
        random = np.random.RandomState([seed, epoch])
        shuffled = random.permutation(len(examples))
        return shuffled if classes is None else shuffled[_stratified(classes[shuffled], random)]

    def picks(first: int) -> list[tuple[int, Draw]]:
        places = (divmod(place, len(examples)) for place in range(first, first + batch_size))
        return [(int(order(epoch)[offset]), (seed, epoch)) for epoch, offset in places]

    return _load(tf.data.Dataset.counter(start, stride or batch_size), picks, examples, batch_size)


def _stratified(classes: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Returns an order in which a class of n members has one in each n-th of the whole."""
    places = random.random_sample(len(classes))
    for label in np.unique(classes):
        members = np.flatnonzero(classes == label)
        places[members] = (np.arange(len(members)) + places[members]) / len(members)
    return np.argsort(places, kind="stable")


def evaluation_batches(examples: Examples, batch_size: int) -> tf.data.Dataset:
    """Returns every example in order. The last batch may be smaller."""

    def picks(first: int) -> list[tuple[int, Draw]]:
        return [(index, ()) for index in range(first, min(first + batch_size, len(examples)))]

    return _load(tf.data.Dataset.range(0, len(examples), batch_size), picks, examples, None)


def _load(
    firsts: tf.data.Dataset,
    picks: Callable[[int], list[tuple[int, Draw]]],
    examples: Examples,
    batch_size: int | None,
) -> tf.data.Dataset:
    types = [tf.int32] * len(examples.shapes)
    shapes = [
        (batch_size, *[None] * (place in examples.windowed_fields), *shape)
        for place, shape in enumerate(examples.shapes)
    ]

    @tf.autograph.experimental.do_not_convert
    def load(first: tf.Tensor) -> tuple[tf.Tensor, ...]:
        fields = tf.numpy_function(lambda first: examples.rows(picks(int(first))), [first], types)
        return tuple(map(tf.ensure_shape, tf.nest.flatten(fields), shapes))

    # Reading ids costs nothing beside a step, and a prefetching thread that calls into Python can
    # hang the interpreter's exit.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    return firsts.map(load).with_options(options)
