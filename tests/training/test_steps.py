"""What must leave an update as it is: micro-batches, sparse gradients and replicas."""

import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt.recompute.runtime.memory import step_memory, weight_bytes
from bigbird_ckpt.recompute.runtime.shards import read_whole
from bigbird_ckpt.tasks.classification.task import ClassifierTask
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.stepping.steps import TrainStep

PARAMS = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 300}
PARAMS |= {"num_hidden_layers": 1, "max_encoder_length": 8, "max_position_embeddings": 8}
PARAMS |= {"optimizer": "SGD", "learning_rate": 1.0, "num_warmup_steps": 0, "train_batch_size": 4}
PARAMS |= {"initializer_range": 0.5, "jit_compile": False, "lr_schedule": "constant"}
BATCH = (
    tf.constant(np.random.default_rng(0).integers(1, 9, (4, 8)), tf.int32),
    tf.constant([0, 1, 1, 0]),
)


def changes(steps=2, **flags):
    task = ClassifierTask(PARAMS | flags)
    layout = Layout.from_settings(task.settings.devices)
    with layout.scope():
        model = task.build_model()
    step, start = TrainStep(task, model, layout), list(map(read_whole, model.weights))
    for _ in range(steps):
        step([BATCH, BATCH])
    return [read_whole(new) - old for new, old in zip(model.weights, start, strict=True)]


@pytest.fixture(scope="module")
def whole():
    return changes()


@pytest.mark.parametrize(
    "flags",
    [
        {"micro_batch_size": 3},
        {"micro_batch_size": 1, "use_gradient_checkpointing": True},
        {"micro_batch_size": 2, "recompute_granularity": "full", "jit_compile": True},
    ],
    ids=str,
)
def test_micro_batches_draw_the_whole_batchs_dropout(whole, recomputations, assert_same, flags):
    assert_same(changes(**flags), whole)
    assert bool(recomputations) == (len(flags) > 1)
    if "use_gradient_checkpointing" in flags:  # the last norm is one even if no layer is
        assert recomputations.count("compiled") == PARAMS["num_hidden_layers"] + 1


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"tensor_parallel_size": 2, "num_cpu_devices": 2},
        pytest.param({"num_cpu_devices": 2, "micro_batch_size": 1}, marks=pytest.mark.slow),
        pytest.param(
            {"precision": "mixed_float16", "initializer_range": 0.1}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_clipping_gives_the_update_that_norm(flags):
    assert float(tf.linalg.global_norm(changes(1, max_grad_norm=0.01, **flags))) == pytest.approx(
        0.01, 1e-3
    )


def test_releasing_gradients_changes_no_update(assert_same):
    def weights(**flags):
        task = ClassifierTask(PARAMS | {"optimizer": "AdamW", "optimizer_epsilon": 1e-2} | flags)
        step = TrainStep(task, model := task.build_model())
        return task.settings.releases_gradients, [step([BATCH]), step([BATCH]), model.get_weights()]

    (releases, ours), (plain_releases, plain) = weights(use_gradient_checkpointing=True), weights()
    assert releases and not plain_releases
    assert_same(ours, plain, 1e-4)


@pytest.mark.parametrize("flags", [{"use_gradient_checkpointing": True}, {"jit_compile": True}])
def test_several_passes_hold_the_gradients_once(flags):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 6}
    task = ClassifierTask(PARAMS | sizes | flags | {"micro_batch_size": 2, "max_grad_norm": 0.01})
    step = TrainStep(task, model := task.build_model())
    assert step_memory(lambda: step([BATCH])) < 1.6 * weight_bytes(model.weights)
