"""Keeps the compiler and the allocator from adding to the peak of a large tiled model on a CPU."""

import contextlib
import logging

import tensorflow as tf

from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.data.examples import Examples
from bigbird_ckpt.data.windows import EachWindow
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime import heap
from bigbird_ckpt.training import allocator
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.stepping.passes import cuts_padding, passes_of
from bigbird_ckpt.training.stepping.steps import TrainStep
from bigbird_ckpt.training.task import Task

_log = logging.getLogger(__name__)
_LARGE = 2**22  # values in the layers' square kernels, one for each layer
_UNPOOLED_FROM = 2**20  # bytes


def choose_allocator(settings: Settings) -> None:
    """Keeps a tiled run's tensors out of oneDNN's pool, from which `allocation` could free none."""
    if settings.is_tiled_on_cpu:
        allocator.bypass_onednn_pool()


def compiles_ahead(settings: Settings) -> bool:
    """Tells whether `compile_ahead` saves enough to be worth its second or two."""
    is_large = settings.model.num_hidden_layers * settings.model.hidden_size**2 >= _LARGE
    return settings.is_tiled_on_cpu and (is_large or bool(settings.memory.memory_limit))


def compile_ahead(task: Task, examples: Examples, layout: Layout) -> None:
    """Compiles the tiled layers before the model exists, and gives the compiler's memory back.

    XLA takes some 300 MiB while it works, which would come on top of the weights and the first
    step. Equal layers share their programs, so a model of a few serves, on a pass of padding.
    """
    settings = task.settings
    if layout.strategy or not compiles_ahead(settings):
        return
    _log.info("Compiling the tiled layers.")
    policy = RecomputePolicy("tiled", settings.policy.tile_size).to_params()
    few = {"num_hidden_layers": settings.model.distinct_layers}
    few |= {"num_decoder_layers": 1} if settings.model.has_decoder else {}
    updates = settings.optimizer.optimizer == "AdamW8bit"  # whose programs are large too
    small = task.updated(
        **few, **policy, num_frozen_layers=None, optimizer="AdamW8bit" if updates else "SGD"
    )
    windows = EachWindow(examples, 1) if examples.windowed_fields else examples
    rows = windows.rows([(0, ())] * settings.micro_batch_size)
    ((ids, *rest),) = passes_of(task, [tuple(map(tf.constant, rows))])[0].parts
    with allocator.unpooled():
        padding = tf.fill(ids.shape, settings.model.pad_id).numpy()
        if cuts_padding(settings):
            padding[:, -1] = ids[0, 0]  # or the step would cut the pass short
        step, batch = TrainStep(small, small.build_model()), (tf.constant(padding), *rest)
        step([batch]) if updates else step.gradients(batch)
        del step
    heap.release()


def allocation(settings: Settings) -> contextlib.AbstractContextManager[None]:
    """Within the block, a tiled run's tensors go back to the system as they are freed.

    A tiled layer is one op that works for long on few tensors, so fresh pages cost it little. Under
    other policies they would take up to four times the step's time.
    """
    if settings.is_tiled_on_cpu:
        return allocator.unpooled(_UNPOOLED_FROM)
    return contextlib.nullcontext()
