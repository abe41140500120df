"""The compiled training step."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.core import optimization
from bigbird_ckpt.recompute.policy import RecomputePolicy
from bigbird_ckpt.training.pressure import Pressure
from bigbird_ckpt.training.task import Batch, Params, Task


def build_model(task: Task, params: Params) -> keras.layers.Layer:
    """Seeds Python, NumPy and Keras, and builds the task's model at the chosen precision."""
    keras.utils.set_random_seed(params["seed"])
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(params["precision"])
    try:
        return task.build_model(params)
    finally:
        keras.config.set_dtype_policy(before)


def compiles_whole_step(params: Params) -> bool:
    """Tiled layers compile themselves, and budgets and offloading hold only outside XLA."""
    if params["jit_compile"] is not None:
        return params["jit_compile"]
    policy = RecomputePolicy.from_params(params)
    return not (policy.is_tiled or policy.memory_budget or policy.offload)


class TrainStep:
    """Updates a model from the mean gradient of one or more batches.

    When memory runs short it goes on under a leaner recompute policy, with the same results.

    Attributes:
        gradients: Maps a batch to its loss and to dense gradients by weight path. Under
            `mixed_float16` the gradients carry the loss scale.
    """

    def __init__(self, task: Task, model: keras.layers.Layer, params: Params) -> None:
        self._task = task
        self._model = model
        self._params = params
        self._weights = {weight.path: weight for weight in task.trained_weights(model, params)}
        self.schedule = task.schedule(params)
        self.optimizer = optimization.get_optimizer(params, self.schedule)
        if params["precision"] == "mixed_float16":
            self.optimizer = keras.optimizers.LossScaleOptimizer(self.optimizer)
        self.optimizer.build(list(self._weights.values()))
        self.gradients = tf.function(self._gradients, jit_compile=compiles_whole_step(params))
        self._jit_compile = bool(params["jit_compile"])
        self._pressure = Pressure(task, model, params)
        self._update = tf.function(self._apply)

    def __call__(self, batches: Sequence[Batch]) -> float:
        """Takes one step and returns the loss before it: that of all the batches as one."""
        if self._pressure.before_step():
            self._trace_again()
        state = [(v, tf.identity(v.value)) for v in self._model.non_trainable_variables]
        while (result := self._attempt(batches)) is None:
            if not self._pressure.after_out_of_memory():
                raise MemoryError(
                    "Out of memory under the leanest recompute policy; lower --train_batch_size "
                    "and raise --gradient_accumulation_steps, or lower --max_encoder_length."
                )
            self._trace_again()
            for variable, value in state:  # so that dropout draws the same masks again
                variable.assign(value)
        self._update(result[1])
        return float(result[0])

    def _trace_again(self) -> None:
        self.gradients = tf.function(self._gradients, jit_compile=self._jit_compile)

    def _attempt(self, batches: Sequence[Batch]) -> tuple[tf.Tensor, dict[str, tf.Tensor]] | None:
        """Returns None if memory ran out, and has then let go of all that the attempt held."""
        try:
            return self._accumulate(batches)
        except tf.errors.ResourceExhaustedError:
            return None

    def _accumulate(self, batches: Sequence[Batch]) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        counts = np.array([self._task.counts(batch, self._params) for batch in batches], np.float32)
        shares = [tf.constant(share) for share in counts / np.maximum(counts.sum(0), 1)]
        loss, total = self.gradients(batches[0], shares[0])
        for batch, share in zip(batches[1:], shares[1:], strict=True):
            batch_loss, gradients = self.gradients(batch, share)
            loss += batch_loss
            for path in total:
                total[path] += gradients.pop(path)
        return loss, total

    def _gradients(self, batch: Batch, share: Any = 1.0) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(share * self._task.loss(self._model, batch))
            scaled = self.optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled, self._weights)
        return loss, {p: tf.convert_to_tensor(g) for p, g in gradients.items() if g is not None}

    def _apply(self, total: dict[str, tf.Tensor]) -> None:
        self.optimizer.apply(list(total.values()), [self._weights[path] for path in total])
