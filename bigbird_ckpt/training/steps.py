"""The compiled training step."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.core import optimization
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime import internals, shards
from bigbird_ckpt.training.layout import Layout
from bigbird_ckpt.training.pressure import Pressure
from bigbird_ckpt.training.task import Batch, Params, Task

Result = tuple[tf.Tensor, dict[str, tf.Tensor]]  # a loss, and gradients by weight path


def build_model(task: Task, params: Params) -> keras.layers.Layer:
    """Seeds Python, NumPy and Keras, and builds the task's model at the chosen precision."""
    keras.utils.set_random_seed(params["seed"])
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(params["precision"])
    try:
        return task.build_model(params)
    finally:
        keras.config.set_dtype_policy(before)


def moved(
    task: Task, params: Params, model: keras.layers.Layer, layout: Layout
) -> keras.layers.Layer:
    """Returns a model with the same weights under another layout."""
    with layout.scope():
        other = build_model(task, params)
    for new, old in zip(other.weights, model.weights, strict=True):
        shards.assign_whole(new, shards.read_whole(old))
    return other


def compiles_whole_step(params: Params) -> bool:
    """Tiled layers compile themselves. Budgets, offloading and ranks work only outside XLA."""
    if params["jit_compile"] is not None:
        return params["jit_compile"]
    policy, is_split = RecomputePolicy.from_params(params), params["tensor_parallel_size"] > 1
    return not (policy.is_tiled or policy.memory_budget or policy.offload or is_split)


class TrainStep:
    """Updates a model from the mean gradient of one or more batches on each device.

    When memory runs short it goes on under a leaner recompute policy, with the same results.
    """

    def __init__(
        self, task: Task, model: keras.layers.Layer, params: Params, layout: Layout | None = None
    ) -> None:
        """`model` was built in the layout's scope."""
        self._task, self._model, self._params = task, model, params
        self._weights = {weight.path: weight for weight in task.trained_weights(model, params)}
        self.layout = layout or Layout()
        self.schedule = task.schedule(params)
        with self.layout.scope():
            self.optimizer = optimization.get_optimizer(params, self.schedule)
            internals.leave_gradients_unreduced(self.optimizer)
            if params["precision"] == "mixed_float16":
                self.optimizer = keras.optimizers.LossScaleOptimizer(self.optimizer)
            self.optimizer.build(list(self._weights.values()))
        shards.shard_slots(self.optimizer, list(self._weights.values()))
        self._passes = self.layout.on_devices(self._gradients, compiles_whole_step(params))
        self._update = self.layout.on_devices(self._apply, False)
        self._pressure = Pressure(task, model, params, self.layout.devices)

    def __call__(self, batches: Sequence[Batch]) -> float:
        """Takes one step and returns the loss before it: that of all the batches as one.

        Each batch has the rows of all of this process's copies of the model.
        """
        if self._pressure.before_step():
            self._trace_again()
        parts = [self.layout.split(batch) for batch in batches]
        work = list(zip(parts, self._shares(parts), strict=True))
        state = [(v, tf.identity(v.value)) for v in self._model.non_trainable_variables]
        while (results := self._attempt(work)) is None:
            # The other ranks' collective ops do not outlive one's failure.
            if self.layout.ranks.size > 1 or not self._pressure.after_out_of_memory():
                raise MemoryError(
                    "Out of memory, with no leaner recompute policy to move to; lower "
                    "--train_batch_size and raise --gradient_accumulation_steps, or lower "
                    "--max_encoder_length."
                )
            self._trace_again()
            for variable, value in state:  # so that dropout draws the same masks again
                variable.assign(value)
        return float(self._update(results)[0])

    def gradients(self, batch: Batch) -> list[Result]:
        """Returns each device's loss and its gradients by weight path, without an update.

        Under `mixed_float16` the gradients carry the loss scale.
        """
        return self._passes(self.layout.split(batch), [tf.constant(1.0)] * self.layout.devices)

    def _shares(self, parts: list[list[Batch]]) -> list[list[tf.Tensor]]:
        """Returns the weight of each batch on each device in the mean over all of them."""
        counts = np.array(
            [[self._task.counts(batch, self._params) for batch in own] for own in parts], np.float64
        )
        total = self.layout.gathered(counts.sum(0)[:, None]).sum(0) / self.layout.ranks.size
        shares = counts / np.maximum(total, 1)
        return [[tf.constant(share, tf.float32) for share in own] for own in shares]

    def _trace_again(self) -> None:
        self._passes = self.layout.on_devices(self._gradients, bool(self._params["jit_compile"]))

    def _attempt(self, work: Sequence[tuple[Any, Any]]) -> list[Result] | None:
        """Returns None if memory ran out, and has then let go of all that the attempt held."""
        try:
            totals = self._passes(*work[0])
            for batch, shares in work[1:]:
                for device, (loss, gradients) in enumerate(self._passes(batch, shares)):
                    so_far, total = totals[device]
                    with tf.device(loss.device):
                        for path in total:
                            total[path] += gradients.pop(path)
                        totals[device] = so_far + loss, total
        except tf.errors.ResourceExhaustedError:
            return None
        return totals

    def _gradients(self, batch: Batch, share: tf.Tensor) -> Result:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(share * self._task.loss(self._model, batch))
            scaled = self.optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled, self._weights)
        return loss, {p: tf.convert_to_tensor(g) for p, g in gradients.items() if g is not None}

    def _apply(self, result: Result) -> tf.Tensor:
        loss, total = self._reduced(*result) if self.layout.strategy else result
        self.optimizer.apply(list(total.values()), [self._weights[path] for path in total])
        return loss

    def _reduced(self, loss: tf.Tensor, own: dict[str, tf.Tensor]) -> Result:
        """Adds up the copies' results. Each rank of a copy has the same ones for a whole weight."""
        ranks, paths = self.layout.ranks, sorted(own)
        split = {
            path: ranks.all_reduce(own[path], across_groups=True)
            for path in paths
            if shards.sharding_of(self._weights[path])
        }
        whole = {path: own[path] for path in paths if path not in split}
        if split and self._params["precision"] == "mixed_float16":
            # All ranks must skip an update if one overflows. Infinity times zero is not finite.
            whole[min(whole)] += tf.add_n([tf.reduce_sum(g * 0) for g in split.values()])
        placed = tf.nest.map_structure(tf.identity, (loss, whole))  # an argument has no device
        totals = tf.distribute.get_replica_context().all_reduce("SUM", placed)
        if ranks.size > 1:
            totals = tf.nest.map_structure(lambda x: x / ranks.size, totals)
        return totals[0], totals[1] | split
