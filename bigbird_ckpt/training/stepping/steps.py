"""The compiled training step."""

import functools
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.optimizers.registry import make_optimizer
from bigbird_ckpt.optimizers.schedules import get_schedule
from bigbird_ckpt.recompute.replay.dropout import first_example
from bigbird_ckpt.recompute.runtime import device_errors, heap, internals, shards
from bigbird_ckpt.training.stepping import gradient_sums
from bigbird_ckpt.training.stepping.gradient_sums import Handles, Result, RunningSums
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.stepping.passes import Pass, may_take_single_rows
from bigbird_ckpt.training.stepping.pressure import Pressure
from bigbird_ckpt.training.stepping.window_passes import WindowPasses, passes_of_documents
from bigbird_ckpt.training.task import Batch, Task


def copy_to(layout: Layout, task: Task, model: keras.layers.Layer) -> keras.layers.Layer:
    """Returns a model with the same weights under another layout."""
    with layout.scope():
        other = task.build_model()
    for new, old in zip(other.weights, model.weights, strict=True):
        shards.assign_whole(new, shards.read_whole(old))
    return other


class TrainStep:
    """Updates a model from the mean gradient of one or more batches on each device.

    The commands and the `fit` of the Keras models on strings both take this step. When memory runs
    short it goes on under a leaner recompute policy, with the same results.

    Args:
        task: The task, whose settings say how the step runs.
        model: The task's model, built in the layout's scope.
        layout: The devices. By default there is one.
        optimizer: One to use in place of that of the settings.
        loss: A function of a batch to use in place of `task.loss`.

    Attributes:
        announce: A function that is told whenever a step has to be compiled first.
    """

    def __init__(
        self,
        task: Task,
        model: keras.layers.Layer,
        layout: Layout | None = None,
        optimizer: keras.optimizers.Optimizer | None = None,
        loss: Callable[[Batch], tf.Tensor] | None = None,
    ) -> None:
        settings = task.settings
        self.task, self._model, self.layout = task, model, layout or Layout()
        self._loss = loss or functools.partial(task.loss, model)
        self._weights = {weight.path: weight for weight in task.trained_weights(model)}
        weights = set(map(id, model.weights))
        self._seeds = [v for v in model.variables if id(v) not in weights]
        self.schedule = get_schedule(settings.optimizer, settings.model.hidden_size)
        # An optimizer that is given adds up the replicas' gradients, which are the total already.
        self._summed_again = 1 if optimizer is None else self.layout.copies
        with self.layout.scope():
            self.optimizer = self._new_optimizer() if optimizer is None else optimizer
            if not self.optimizer.built:
                self.optimizer.build(list(self._weights.values()))
            is_one_pass = settings.takes_one_pass and not may_take_single_rows(settings)
            is_one_pass &= not settings.memory.memory_limit  # under which the passes may shrink
            self._sums = RunningSums({} if is_one_pass else self._weights, self.layout.devices)
        shards.shard_slots(self.optimizer, list(self._weights.values()))
        self._passes = self.layout.on_devices(self._gradients, settings.compiles_whole_step)
        self._window_passes = self._new_window_passes(settings.compiles_whole_step)
        self._reduce = self.layout.on_devices(self._all_reduced, False)
        self._norm = self.layout.on_devices(self._global_norm, False, any_shape=True)
        self._update = self.layout.on_devices(self._apply, False, any_shape=True)
        self._passes_and_update = None
        if settings.releases_gradients and not self.layout.strategy:
            self._passes_and_update = self.layout.on_devices(self._release_gradients, False)
        self._is_first = True
        self.announce: Callable[[str], None] = lambda _: None
        self._lengths: set[int] = set()  # of the passes so far
        self._pressure = Pressure(task, model, self.layout)

    def _new_optimizer(self) -> keras.optimizers.Optimizer:
        optimizer = make_optimizer(self.task.settings.optimizer, self.schedule)
        internals.leave_gradients_unreduced(optimizer)
        is_half = self.task.settings.memory.precision == "mixed_float16"
        return keras.optimizers.LossScaleOptimizer(optimizer) if is_half else optimizer

    def _new_window_passes(self, is_compiled: bool) -> WindowPasses:
        of_step = self._loss, self._weights, self.optimizer.scale_loss, self._sums
        return WindowPasses(self.task, self._model, self.layout, *of_step, is_compiled)

    @property
    def _divides_batches(self) -> bool:
        settings = self.task.settings
        is_asked_for = settings.memory.micro_batch_size or settings.data.has_long_documents
        return bool(is_asked_for) or may_take_single_rows(settings)

    def __call__(self, batches: Sequence[Batch]) -> float:
        """Takes one step and returns the loss before it: that of all the batches as one.

        Each batch has the rows of all of this process's copies of the model.
        """
        loss = self._step(batches)
        if self._is_first:
            heap.release()  # what tracing and compiling took
            self._is_first = False
        return loss

    def _step(self, batches: Sequence[Batch]) -> float:
        if self._pressure.before_step():
            self._trace_again()
        micro_batches = [
            x for batch in batches for x in passes_of_documents(self.task, self.layout, batch)
        ]
        if new := {x.parts[0][0].shape[-1] for x in micro_batches} - self._lengths:
            self._lengths |= new
            self.announce(f"compiling for {max(new)} tokens")
        if self._passes_and_update and len(micro_batches) == 1:
            return float(self._passes_and_update(micro_batches[0].parts)[0])
        shares, seeds = self._shares(micro_batches), self._read_seeds()
        while (results := self._attempt(micro_batches, shares)) is None:
            # The other ranks' collective ops do not outlive one's failure.
            if self.layout.ranks.size > 1 or not self._pressure.after_out_of_memory():
                raise MemoryError(
                    "Out of memory, with no leaner recompute policy to move to; lower "
                    "--micro_batch_size or --max_encoder_length."
                )
            self._trace_again()
            self._rewind(seeds)
        if self._is_first:
            heap.trim()  # before the update adds to it
        if self.layout.strategy:
            results = self._reduce(results)
        if most := self.task.settings.optimizer.max_grad_norm:
            norm = float(self._norm(results)[0])
            if most < norm < np.inf:  # a loss scale deals with an infinite one
                for _, gradients in results:
                    gradient_sums.scale(gradients, most / norm)
        return float(self._update(results)[0])

    def gradients(self, batch: Batch) -> list[Result]:
        """Returns each device's loss and its gradients by weight path, without an update.

        Under `mixed_float16` the gradients carry the loss scale.
        """
        each = self.layout.devices
        shares, firsts = [tf.ones([])] * each, [tf.constant(0)] * each
        return self._passes(self.layout.split(batch), shares, firsts, [{}] * each)

    def _shares(self, micro_batches: list[Pass]) -> list[list[tf.Tensor]]:
        """Returns the weight of each pass on each device in the mean over all of them."""
        counts = np.array([list(map(self.task.counts, x.parts)) for x in micro_batches], np.float64)
        total = self.layout.gathered(counts.sum(0)[:, None]).sum(0) / self.layout.ranks.size
        shares = counts / np.maximum(total, 1)
        return [[tf.constant(share, tf.float32) for share in of_pass] for of_pass in shares]

    def _read_seeds(self) -> list[tf.Tensor]:
        return [tf.identity(variable.value) for variable in self._seeds]

    def _rewind(self, seeds: list[tf.Tensor]) -> None:
        """Makes dropout draw the same masks again."""
        for variable, value in zip(self._seeds, seeds, strict=True):
            variable.assign(value)

    def _trace_again(self) -> None:
        self.task, self._passes_and_update = self._pressure.task, None
        if self.task.settings.releases_gradients and not self.layout.strategy:
            self._passes_and_update = self.layout.on_devices(self._release_gradients, False)
        is_compiled = bool(self.task.settings.memory.jit_compile)
        self._passes = self.layout.on_devices(self._gradients, is_compiled)
        self._window_passes = self._new_window_passes(is_compiled)
        heap.release()  # the graphs of the former functions

    def _attempt(
        self, micro_batches: list[Pass], shares: list[list[tf.Tensor]]
    ) -> list[Result] | None:
        """Returns None if memory ran out, and has then let go of all that the attempt held."""
        totals: list[Result] = []
        in_sums: set[str] = set()
        try:
            self._sums.start()
            for results in self._each_pass(micro_batches, shares):
                in_sums.update(path for path, x in results[0][1].items() if x is None)
                for device, (so_far, total) in enumerate(totals):
                    with tf.device(so_far.device):
                        gradient_sums.add_into(total, results[device][1])
                        totals[device] = so_far + results[device][0], total
                totals = totals or results
        except tf.errors.OpError as error:
            if not device_errors.is_out_of_memory(error):
                raise
            return None
        finally:
            sums = [self._sums.take(device, in_sums) for device in range(self.layout.devices)]
        for (loss, total), more in zip(totals, sums, strict=True):
            with tf.device(loss.device):
                gradient_sums.add_into(total, more)
        return totals

    def _each_pass(
        self, micro_batches: list[Pass], shares: list[list[tf.Tensor]]
    ) -> Iterator[list[Result]]:
        seeds: list[tf.Tensor] = []
        for micro, pass_shares in zip(micro_batches, shares, strict=True):
            if micro.first:  # the parts of a batch each draw their rows of its masks
                self._rewind(seeds)
            elif self._divides_batches:
                seeds = self._read_seeds()
            if micro.has_windows:
                rewind = functools.partial(self._rewind, seeds)
                yield from self._window_passes.results(
                    micro.parts, pass_shares, micro.first, rewind
                )
            else:
                firsts = [tf.constant(micro.first)] * self.layout.devices
                yield self._passes(micro.parts, pass_shares, firsts, self._sums.handles)

    def _gradients(self, batch: Batch, share: tf.Tensor, first: tf.Tensor, sums: Handles) -> Result:
        with first_example(first if self._divides_batches else None):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(share * self._loss(batch))
                scaled = self.optimizer.scale_loss(loss)
            gradients = tape.gradient(scaled, self._weights)
        kept = gradient_sums.kept(gradients, self.layout.strategy is None)
        return loss, self._sums.added(sums, kept)

    def _release_gradients(self, batch: Batch) -> tf.Tensor:
        """In one graph, each update waits only for its own gradient, which is then freed."""
        return self._apply(self._gradients(batch, tf.ones([]), tf.constant(0), {}))

    def _apply(self, result: Result) -> tf.Tensor:
        loss, total = result
        weights = [self._weights[path] for path in total]
        dense = [tf.ensure_shape(tf.convert_to_tensor(total[w.path]), w.shape) for w in weights]
        if self._summed_again > 1:
            dense = [gradient / self._summed_again for gradient in dense]
        self.optimizer.apply(dense, weights)
        return loss

    def _global_norm(self, result: Result) -> tf.Tensor:
        """Leaves out the loss scale, and counts the slices of all ranks."""
        whole, split = [tf.zeros([])], [tf.zeros([])]
        for path, gradient in result[1].items():
            squares = split if shards.sharding_of(self._weights[path]) else whole
            squares.append(gradient_sums.squared_norm(gradient))
        total = tf.add_n(whole)
        if len(split) > 1:
            total += self.layout.ranks.all_reduce(tf.add_n(split))
        return tf.sqrt(total) / self.optimizer.scale_loss(tf.ones([]))

    def _all_reduced(self, result: Result) -> Result:
        """Adds up the copies' results. Each rank of a copy has the same ones for a whole weight."""
        (loss, local), ranks = result, self.layout.ranks
        split = {
            path: ranks.all_reduce(local[path], across_groups=True)
            for path in sorted(local)
            if shards.sharding_of(self._weights[path])
        }
        whole = {path: local[path] for path in sorted(local) if path not in split}
        if split and self.task.settings.memory.precision == "mixed_float16":
            # All ranks must skip an update if one overflows. Infinity times zero is not finite.
            whole[min(whole)] += tf.add_n([tf.reduce_sum(g * 0) for g in split.values()])
        placed = tf.nest.map_structure(tf.identity, (loss, whole))  # an argument has no device
        totals = tf.distribute.get_replica_context().all_reduce("SUM", placed)
        if ranks.size > 1:
            totals = tf.nest.map_structure(lambda x: x / ranks.size, totals)
        return totals[0], totals[1] | split
