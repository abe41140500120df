"""Replicas and tensor-parallel ranks, on the logical devices of one process, train one model."""

import json
import shutil
import time
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.run import DeviceSettings
from bigbird_ckpt.recompute.runtime import shards
from bigbird_ckpt.recompute.runtime.memory import step_memory
from bigbird_ckpt.training import trainer
from bigbird_ckpt.training.stepping import steps, strategies
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.task import task_class

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TILED, FULL = {"use_gradient_checkpointing": True}, {"recompute_granularity": "full"}
SPREAD = {"distribute_saved_activations": True}
OWN = {
    "classifier": {},
    # A key's bias has a gradient of zero, whose rounding Adafactor would scale up.
    "summarization": {"optimizer": "Adafactor", "use_bias": False, "max_decoder_length": 8},
    "pretraining": {"use_nsp": True},
}
SPARSE = {"max_encoder_length": 576, "max_position_embeddings": 576}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def ranks(size, replicas=1):
    return {"tensor_parallel_size": size, "num_cpu_devices": size * replicas}


def has_policy(layout):
    return bool(layout.keys() & (TILED | FULL).keys())


def named(value):
    return ",".join(f"{k}:{v}" for k, v in value.items()) if isinstance(value, dict) else None


@pytest.fixture
def run(tiny, tmp_path, state_of):
    def run(task, name, settings):
        params = tiny | OWN[task] | settings | {"output_dir": str(tmp_path / name)}
        return trainer.run(task_class(task), params), state_of(tmp_path / name)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "layout"),
    [
        ("classifier", ranks(1, 2) | {"jit_compile": True}),
        ("pretraining", ranks(2, 2) | TILED | SPREAD),
    ],
    ids=named,
)
def test_two_replicas_reach_the_weights_and_scores_of_one_device(
    run, recomputations, assert_same, task, layout
):
    same = NO_DROPOUT | {"do_eval": True}
    one = run(task, "one", same)
    assert_same(run(task, "two", same | layout | {"train_batch_size": 2}), one)
    assert one[0]["step"] == 10 and bool(recomputations) == has_policy(layout)


REPLICAS = ranks(1, 2) | {"num_hidden_layers": 3, "num_train_steps": 3}


@pytest.fixture(scope="module")
def without_policy(tiny, tmp_path_factory, state_of):
    folder = tmp_path_factory.mktemp("off")
    params = tiny | REPLICAS | {"output_dir": str(folder)}
    return trainer.run(task_class("classifier"), params), state_of(folder)


@pytest.mark.slow
@pytest.mark.xdist_group("replicas")
@pytest.mark.parametrize(
    "policy",
    [
        TILED | {"recompute_method": "block", "recompute_num_layers": 2},
        FULL | {"jit_compile": True},
        {"recompute_granularity": "selective", "recompute_modules": "core_attn,mlp,layernorm"},
        TILED | {"recompute_nested_groups": "2", "offload_saved_activations": True},
        {"recompute_memory_budget": "1GiB"},
    ],
    ids=named,
)
@pytest.mark.filterwarnings("ignore:offload_saved_activations has no effect")
def test_no_policy_changes_what_replicas_train_with_dropout(
    run, without_policy, recomputations, assert_same, policy
):
    assert_same(run("classifier", "on", REPLICAS | policy), without_policy)
    of_layers = [x for x in recomputations if x != "the stack's LayerNorm"]  # the planner traces it
    assert bool(of_layers) != ("recompute_memory_budget" in policy)  # a plain step fits that


@pytest.mark.slow
def test_loss_scaling_on_replicas_of_ranks(run, assert_same):
    same = NO_DROPOUT | {"precision": "mixed_float16", "optimizer": "SGD", "learning_rate": 0.1}
    split = run("classifier", "split", same | ranks(2, 2) | {"train_batch_size": 2})
    assert_same(split, run("classifier", "one", same), 2e-3)


def step_of(task, params):
    task = task_class(task)(params | {"vocab_size": 40, "pad_id": 0, "start_id": 2})
    layout = Layout.from_settings(task.settings.devices)
    with layout.scope():
        model = task.build_model()
    return steps.TrainStep(task, model, layout), model


def gradients(task, params):
    """Returns each rank's loss, and each rank's view of the whole gradients."""
    step, model = step_of(task, params)
    rng = np.random.default_rng(0)
    ids = rng.integers(3, 40, (2, params["max_encoder_length"]), "int32")
    ids[1, 9:] = 0
    targets = [0, 1] if task == "classifier" else rng.integers(3, 40, (2, 8), "int32")
    results = step.gradients((tf.constant(ids), tf.constant(targets)))
    joined = {
        weight.path: np.concatenate([own[weight.path] for _, own in results], sharding.axis)
        for weight in model.weights
        if (sharding := shards.sharding_of(weight))
    }
    assert bool(joined) == (len(results) > 1)
    return [(loss, own | joined) for loss, own in results]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "model", "layout"),
    [
        ("summarization", {}, ranks(2) | FULL | SPREAD),
        ("summarization", {"norm_type": "prenorm"}, ranks(2) | TILED),
        ("summarization", {"couple_encoder_decoder": True}, ranks(2) | TILED | SPREAD),
        ("summarization", {}, ranks(2) | {"recompute_granularity": "selective"}),
        ("classifier", SPARSE, ranks(2)),
        ("classifier", SPARSE, ranks(4) | TILED | SPREAD),
        (
            "classifier",
            {"num_hidden_layers": 3},
            ranks(2) | FULL | SPREAD | {"recompute_nested_groups": "2"},
        ),
    ],
    ids=named,
)
def test_ranks_give_the_gradients_of_one_device_with_dropout(
    tiny, recomputations, assert_same, task, model, layout
):
    params = tiny | OWN[task] | {"use_bias": True} | model
    [whole] = gradients(task, params)
    assert_same(gradients(task, params | layout), [whole] * layout["tensor_parallel_size"])
    assert bool(recomputations) == has_policy(layout)


def test_replicas_draw_different_masks(tiny):
    step, _ = step_of("classifier", tiny | ranks(1, 2) | FULL)
    (first, _), (second, _) = step.gradients((tf.fill([2, 16], 5), tf.constant([1, 1])))
    assert abs(first - second) > 1e-3


@pytest.mark.slow
def test_a_checkpoint_resumes_under_another_layout(run, tmp_path, assert_same):
    same = {"optimizer": "Adafactor", "use_bias": False}
    whole = run("classifier", "whole", same)
    for source, name, layout in (("whole", "split", ranks(2)), ("split", "joined", {})):
        shutil.copytree(tmp_path / source, tmp_path / name)
        (tmp_path / name / "checkpoints/ckpt-10.npz").unlink()
        resumed = run("classifier", name, same | layout | {"save_checkpoints_steps": 4})
        assert_same(resumed, whole)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (ranks(3), "num_attention_heads"),
        (ranks(2) | {"jit_compile": True}, "leave --jit_compile out"),
        ({"num_cpu_devices": 5}, "already started with 4"),
    ],
)
def test_impossible_layouts(run, changes, message):
    with pytest.raises(ValueError, match=message):
        run("classifier", "run", changes)


@pytest.mark.parametrize(
    "config",
    ["{", {"cluster": {"ps": ["a:1"]}}, {"cluster": {"worker": ["a:1"]}, "task": {"index": 0}}],
)
def test_a_bad_tf_config_is_explained(monkeypatch, config):
    monkeypatch.setenv("TF_CONFIG", config if isinstance(config, str) else json.dumps(config))
    with pytest.raises(ValueError, match="TF_CONFIG is not valid"):
        strategies.choose_strategy(DeviceSettings.from_params(flag_table.defaults()))


@pytest.mark.parametrize("devices", [1, 2])
def test_a_trace_for_each_length_brings_no_warning(devices, caplog):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]) if devices > 1 else None
    run = Layout(strategy).on_devices(lambda x: tf.reduce_sum(x), False)
    assert [float(run([tf.ones(n)] * devices)[-1]) for n in range(7)] == list(range(7))
    assert "retracing" not in caplog.text


def test_tpu_flags_reach_a_mock_of_tensorflow(monkeypatch):
    monkeypatch.setattr(strategies, "tf", fake := mock.Mock(errors=tf.errors))
    resolver = fake.distribute.cluster_resolver.TPUClusterResolver
    fake.distribute.TPUStrategy.return_value.num_replicas_in_sync = 4
    given = {"use_tpu": True, "tpu_name": "n", "tpu_zone": "z", "gcp_project": "p"}

    def choose(**more):
        return strategies.choose_strategy(
            DeviceSettings.from_params(flag_table.completed(None, given | more))
        )

    assert choose(num_tpu_cores=4) == (fake.distribute.TPUStrategy.return_value, 0)
    resolver.assert_called_once_with(tpu="n", zone="z", project="p", job_name="worker")
    for call in (
        fake.config.experimental_connect_to_cluster,
        fake.tpu.experimental.initialize_tpu_system,
        fake.distribute.TPUStrategy,
    ):
        call.assert_called_once_with(resolver.return_value)
    with pytest.raises(ValueError, match="num_tpu_cores"):
        choose(num_tpu_cores=8)
    resolver.side_effect = ValueError("no such TPU")
    with pytest.raises(ValueError, match="no such TPU.*check --tpu_name"):
        choose()


@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize(("size", "policy"), [slow(2, TILED)], ids=named)
def test_bytes_on_each_rank(tiny, size, policy):
    """Counts the bytes that tensors hold between the passes. `pytest -s` shows the figures.

    A large tensor is made there, so that the step's peak is that tensor and all that was saved.
    """
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 12}
    sizes |= {"max_encoder_length": 4096, "max_position_embeddings": 4096, "num_rand_blocks": 0}
    batch, ballast = (tf.fill([1, 4096], 5), tf.constant([1])), 2**28

    def waited(*_):
        time.sleep(0.5)  # for what the forward pass is still freeing
        return np.uint8(1)

    def between(_, losses):
        losses = tf.nest.flatten(losses, expand_composites=True)
        one = tf.reshape(tf.numpy_function(waited, losses, tf.uint8, stateful=False), [])
        return tf.cast(tf.reduce_max(tf.fill([ballast], one)), tf.float32)

    def measured(layout):
        step, model = step_of("classifier", tiny | sizes | policy | layout)

        def passes(batch):
            with tf.GradientTape() as tape:
                loss = step.task.loss(model, batch)
            one = tf.distribute.get_replica_context().merge_call(between, [loss])
            return tf.linalg.global_norm(tape.gradient(loss, model.trainable_weights, one))

        run, parts = step.layout.on_devices(passes, False), step.layout.split(batch)
        held, again = (step_memory(lambda: run(parts)) - ballast for _ in range(2))
        assert again == pytest.approx(held, rel=0.01)
        state = [*model.weights, *step.optimizer.variables]
        return held / step.layout.devices, state  # logical CPUs share one allocator

    saved, whole = measured({})
    own, parts = measured(ranks(size) | SPREAD)
    pairs = zip(whole, parts, strict=True)
    split = [(a.value, b.value.values[-1]) for a, b in pairs if shards.sharding_of(b)]
    state, share = (sum(v.numpy().nbytes for v in side) for side in zip(*split, strict=True))
    print(f"{size} ranks, KiB:", *(round(x / 1024) for x in (saved, own, state, share)))
    assert own == pytest.approx(saved / size, rel=0.1) and share == state / size
