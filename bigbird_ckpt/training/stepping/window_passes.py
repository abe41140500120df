"""The passes that give documents of several windows one loss each, and its exact gradient.

The windows go through the model as the rows of micro-batches, twice. The first time gives only
their outputs, from which come the loss and its gradient with respect to each output. The second
time, with the same dropout masks, carries those gradients back to the weights (as in GradCache,
Gao et al., 2021). Every pass has the shape of an ordinary micro-batch and runs under the model's
recompute policy, so the memory does not grow with the number of windows.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.data.windows import real_windows
from bigbird_ckpt.recompute.replay.dropout import first_example
from bigbird_ckpt.training.stepping import gradient_sums
from bigbird_ckpt.training.stepping.gradient_sums import Handles, Result, RunningSums
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.stepping.passes import Pass, needed_length, passes_of
from bigbird_ckpt.training.task import Batch, Pooled, Task


def passes_of_documents(task: Task, layout: Layout, batch: Batch) -> list[Pass]:
    """Divides a batch like `passes_of`, but leaves the documents of several windows together.

    Those of one window come first, and take ordinary passes as far as they fill them.
    """
    settings, parts = task.settings, layout.split(batch)
    if not (settings.data.has_long_documents and batch[0].shape.rank == 3):
        return passes_of(task, parts)
    are_long = [(part[0].numpy()[:, 1:] != settings.model.pad_id).any((1, 2)) for part in parts]
    parts = [
        tuple(tf.gather(field, np.argsort(is_long, kind="stable")) for field in part)
        for part, is_long in zip(parts, are_long, strict=True)
    ]
    long_count = _most(layout, max(int(is_long.sum()) for is_long in are_long))
    rows = len(are_long[0]) - long_count
    rows -= rows % settings.micro_batch_size if long_count else 0
    fitting = [tuple(x[:rows, 0] if x.shape.rank == 3 else x[:rows] for x in y) for y in parts]
    passes = passes_of(task, fitting) if rows else []
    return passes + [Pass([tuple(x[rows:] for x in y) for y in parts], rows)] * bool(long_count)


def _most(layout: Layout, count: int) -> int:
    """Tensor-parallel ranks must all take the same passes, also if they are in several workers."""
    return int(layout.of_workers(count).max()) if layout.ranks.size > 1 else count


@dataclasses.dataclass
class WindowPasses:
    """The traced functions for one model under one recompute policy.

    Attributes:
        loss: The step's function of a batch.
        weights: Those that are trained, by path.
        scale_loss: The optimizer's method of that name.
        sums: They get the gradients of each pass.
        is_compiled: Whether XLA compiles each pass whole.
    """

    task: Task
    model: keras.layers.Layer
    layout: Layout
    loss: Callable[[Batch], tf.Tensor]
    weights: Mapping[str, keras.Variable]
    scale_loss: Callable[[tf.Tensor], tf.Tensor]
    sums: RunningSums
    is_compiled: bool

    def __post_init__(self) -> None:
        self._forward = self.layout.on_devices(self._outputs, self.is_compiled)
        self._of_documents = self.layout.on_devices(self._document_loss, False, any_shape=True)
        self._backward = self.layout.on_devices(self._weight_gradients, self.is_compiled)

    def results(
        self, parts: list[Batch], shares: list[tf.Tensor], first: int, rewind: Callable[[], None]
    ) -> Iterator[list[Result]]:
        """Yields terms, one for each device, that add up to the loss and its gradients.

        Args:
            parts: Each device's documents, whose token fields are (documents, windows, length).
            shares: The weight of each device's loss.
            first: The row of the batch's dropout masks that the first window gets.
            rewind: Makes dropout draw the batch's masks again.
        """
        task, size = self.task, self.task.settings.micro_batch_size
        tokens = ([part[place] for place in task.token_fields] for part in parts)
        windows, owners = zip(
            *(real_windows(x, task.settings.model.pad_id) for x in tokens), strict=True
        )
        starts = range(0, _most(self.layout, max(map(len, owners))), size)

        def run(function: Callable[..., list], start: int, *more: list[Any]) -> list:
            rewind()
            rows = [self._rows(fields, start, size) for fields in windows]
            length = needed_length(task.settings, np.stack([fields[0] for fields in rows]))
            rows = [tuple(field[:, :length] for field in fields) for fields in rows]
            return function(rows, [tf.constant(first + start)] * len(parts), *more)

        by_device = zip(*(run(self._forward, start) for start in starts), strict=True)
        outputs = [tf.concat(pieces, 0) for pieces in by_device]
        with tf.GradientTape() as tape:
            tape.watch(outputs)
            pooled = [
                task.pooled(rows[: len(documents)], documents, len(part[0]))
                for rows, documents, part in zip(outputs, owners, parts, strict=True)
            ]
        batches = [
            (Pooled(rows), *(x for place, x in enumerate(part) if place not in task.token_fields))
            for rows, part in zip(pooled, parts, strict=True)
        ]
        losses, pooled_gradients = zip(*self._of_documents(batches, shares), strict=True)
        yield list(losses)
        output_gradients = tape.gradient(pooled, outputs, list(pooled_gradients))
        for start in starts:
            incoming = [rows[start : start + size] for rows in output_gradients]
            # Under max pooling most windows have no gradient. One pass gives every weight its zero.
            if _most(self.layout, not start or any(rows.numpy().any() for rows in incoming)):
                yield run(self._backward, start, incoming, self.sums.handles)

    def _rows(self, fields: list[tf.Tensor], start: int, size: int) -> Batch:
        """Returns the windows of one pass. Any that only fill it have a single token."""
        rows = []
        for place, field in enumerate(fields):
            real = field[start : start + size]
            pad = 0 if place else self.task.settings.model.pad_id
            filler = tf.pad(field[:1, :1], [[0, 0], [0, field.shape[1] - 1]], constant_values=pad)
            rows.append(tf.concat([real, tf.tile(filler, [size - len(real), 1])], 0))
        return tuple(rows)

    def _outputs(self, windows: Batch, first: tf.Tensor) -> tf.Tensor:
        with first_example(first):
            return self.task.window_outputs(self.model, windows, True)

    def _document_loss(self, batch: Batch, share: tf.Tensor) -> tuple[Result, tf.Tensor]:
        """Also returns the gradient of the pooled outputs. Only a penalty reaches the weights."""
        with tf.GradientTape() as tape:
            tape.watch(batch[0].outputs)
            loss = tf.reduce_sum(share * self.loss(batch))
            scaled = self.scale_loss(loss)
        of_weights, of_outputs = tape.gradient(scaled, (dict(self.weights), batch[0].outputs))
        return (loss, gradient_sums.kept(of_weights, self.layout.strategy is None)), of_outputs

    def _weight_gradients(
        self, windows: Batch, first: tf.Tensor, incoming: tf.Tensor, sums: Handles
    ) -> Result:
        with first_example(first):
            with tf.GradientTape() as tape:
                outputs = self.task.window_outputs(self.model, windows, True)
            gradients = tape.gradient(outputs, dict(self.weights), incoming)
        kept = gradient_sums.kept(gradients, self.layout.strategy is None)
        return tf.zeros([]), self.sums.added(sums, kept)
