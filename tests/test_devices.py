"""What can be checked of a GPU, and of a system other than Linux, on a machine that is neither."""

import functools
import logging
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import bigbird_ckpt as bb
from bigbird_ckpt.config import flag_table
from bigbird_ckpt.recompute.runtime import capacity, heap, internals, memory, ranks
from bigbird_ckpt.recompute.tiling import program_cache
from bigbird_ckpt.recompute.tiling.compiled import compiled_region
from bigbird_ckpt.tasks.pretraining.features import feature_shapes
from bigbird_ckpt.training.sizing import limit
from bigbird_ckpt.training.stepping import devices, steps
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.task import task_class

GPU = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
PARAMS = {"vocab_size": 512, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
PARAMS |= {"num_hidden_layers": 1, "max_encoder_length": 576, "max_position_embeddings": 576}
PARAMS |= {"block_size": 16, "initializer_range": 0.3, "train_batch_size": 2}
TILED, FULL = {"recompute_tile_size": 128}, {"recompute_granularity": "full"}
IDS = np.random.default_rng(0).integers(1, 50, (2, 576)).astype("int32")
IDS[1, 100:] = 0
SEQUENCES = tf.TensorSpec([None, None, 8])


@pytest.fixture
def gpu(monkeypatch):
    """A stand-in: ops run on the CPU, whose allocator gives the counts. Set its `size`."""
    config, card = tf.config, {"size": 2**40}

    def forget():
        compiled_region.cache_clear()
        program_cache._PROGRAMS.clear()

    for name in ("get_visible_devices", "list_physical_devices"):

        def listed(kind=None, real=getattr(config, name)):  # noqa: B008
            return real(kind) + [GPU] * (kind in (None, "GPU"))

        monkeypatch.setattr(config, name, listed)
    for name in ("get_memory_info", "reset_memory_stats"):
        real = getattr(config.experimental, name)
        monkeypatch.setattr(config.experimental, name, lambda _, real=real: real("CPU:0"))
    monkeypatch.setattr(config.experimental, "get_device_details", lambda _: {"device_name": "X1"})
    monkeypatch.setattr(capacity, "_gpu_limit", lambda: capacity.held_memory() + card["size"])
    forget()
    yield card
    forget()


def step_of(params):
    keras.utils.set_random_seed(0)
    model = bb.BertModel(PARAMS | params)

    def step(ids):
        with tf.GradientTape() as tape:
            outputs = model(ids, training=True)
            loss = sum(tf.reduce_mean(tf.sin(3 * y)) for y in outputs)
        return outputs, tape.gradient(loss, model.trainable_weights)

    return step


def test_tiles_give_the_plain_result_in_loops_of_known_length(gpu, assert_same):
    own = {"skip_padding": True, "attention_rules": "huggingface"}
    tiled = tf.function(step_of(own | TILED), jit_compile=True)
    assert_same(tiled(IDS), step_of(own)(IDS))
    program = tiled.experimental_get_compiler_ir(tf.constant(IDS))("optimized_hlo")
    loops = re.findall(r"^.* while\(.*$", program, re.MULTILINE)
    assert len(loops) >= 5 and all("known_trip_count" in loop for loop in loops)


@pytest.mark.slow
def test_keras_compiles_the_whole_step_on_a_gpu_with_the_same_result(
    gpu, recomputations, assert_same
):
    def fit(own, jit_compile):
        keras.utils.set_random_seed(0)
        ids = keras.Input([576], dtype="int32")
        model = keras.Model(ids, bb.BertModel(PARAMS | own)(ids)[1])
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit_compile)
        assert model.jit_compile == bool(jit_compile)
        model.fit(IDS, np.ones((2, 8)), epochs=2, shuffle=False, verbose=0)
        return model.get_weights()

    plain = fit({}, False)
    assert not recomputations
    assert_same(fit(TILED, "auto"), plain)
    assert "compiled" in recomputations


kernels_of = functools.cache(kernels.get_registered_kernels_for_op)


def runs_on_a_gpu(node):
    def takes(constraint):
        given, allowed = node.attr[constraint.name], constraint.allowed_values.list
        if allowed.s:
            return given.s in allowed.s
        return all(dtype in allowed.type for dtype in given.list.type or [given.type])

    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(takes, kernel.constraint))
        for kernel in kernels_of(node.op).kernel
    )


def ops_without_a_gpu_kernel(function):
    """Goes through a concrete function and all that it calls, but for what XLA compiles."""
    graph = function.graph.as_graph_def()
    library = {f.signature.name: f for f in graph.library.function}
    nodes, missing = list(graph.node), set()
    for node in nodes:
        for name in (a.func.name for a in node.attr.values()):
            if (called := library.pop(name, None)) and not called.attr["_XlaMustCompile"].b:
                nodes += called.node_def
        for attribute in internals.op_definition(node.op).attr:
            if attribute.name not in node.attr:
                node.attr[attribute.name].CopyFrom(attribute.default_value)
        if not runs_on_a_gpu(node) and node.attr["dtype"].type != tf.string:  # an error's message
            types = (tf.as_dtype(a.type).name for _, a in sorted(node.attr.items()) if a.type)
            missing.add(" ".join([node.op, *types]))
    return missing


def test_the_search_for_missing_kernels_finds_one():
    as_text = tf.function(lambda x: tf.strings.as_string(x[0]))
    found = ops_without_a_gpu_kernel(as_text.get_concrete_function(tf.ones([2])))
    assert found == {"AsString float32"}


FIELDS = {
    "classifier": [(576,), ()],
    "summarization": [(576,), (128,)],
    "pretraining": feature_shapes(576, 75),
}
BFLOAT16, FLOAT16 = {"precision": "mixed_bfloat16"}, {"precision": "mixed_float16"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("classifier", {"attention_rules": "huggingface", "optimizer": "AdamW8bit"}),
        ("classifier", FULL | BFLOAT16 | {"attention_rules": "huggingface", "optimizer": "AdamW"}),
        ("classifier", TILED | FLOAT16 | {"lora_rank": 2, "micro_batch_size": 1}),
        ("summarization", FULL | FLOAT16 | {"optimizer": "Adafactor"}),
        ("summarization", BFLOAT16 | {"attention_type": "simulated_sparse"}),
        ("pretraining", BFLOAT16 | {"recompute_granularity": "selective"}),
    ],
)
def test_every_op_of_a_training_step_has_a_gpu_kernel(gpu, name, own):
    task = task_class(name)(flag_table.completed(name, PARAMS | own | {"jit_compile": False}))
    step = steps.TrainStep(task, task.build_model(), Layout())
    batch = tuple(tf.ones([2, *shape], tf.int32) for shape in FIELDS[name])
    whole = tf.function(step._release_gradients, autograph=False)
    assert ops_without_a_gpu_kernel(whole.get_concrete_function(batch)) == set()


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize("granularity", ["full", "tiled"])
def test_every_op_that_recomputation_adds_has_a_gpu_kernel(gpu, replays, granularity, policy):
    keras.mixed_precision.set_global_policy(policy)
    x = keras.Input([None, 8])
    model = keras.Model(
        x, keras.layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)
    )
    bb.enable_recomputation(model, "multi_head", granularity=granularity)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        return tape.gradient(y, model.trainable_weights)

    assert ops_without_a_gpu_kernel(step.get_concrete_function(SEQUENCES)) == set()
    assert replays if granularity == "full" else bb.recomputation_report(model)[0].attentions == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_exchanges_and_their_ordering_token_can_be_on_a_gpu(dtype):
    channel = {"group_size": 2, "group_key": 1, "instance_key": 1}
    both = tf.function(lambda x: [ranks.exchange(x, channel, gather) for gather in (False, True)])
    assert ops_without_a_gpu_kernel(both.get_concrete_function(tf.ones([2], dtype))) == set()
    assert "DType enum: 1," in repr(ranks._token("/device:CPU:0"))  # float32; int32 is host memory


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
def test_plans_limits_and_pressure_go_by_the_devices_memory(gpu, caplog):
    params = PARAMS | {"num_hidden_layers": 8, "jit_compile": False, "max_encoder_length": 256}
    roomy = bb.plan_memory(params)
    off = roomy.rows[0]
    assert off.fits and off.parts.runtime == 0 and "the device's" in str(roomy)
    gpu["size"] = off.peak // 2  # far less than the host has, or than this process takes there
    assert not bb.plan_memory(params).rows[0].fits
    kind, size = task_class("classifier"), f"{off.peak // 2 // 1024}KiB"
    limited = kind(flag_table.completed("classifier", params | {"memory_limit": size}))
    assert limit.within_limit(limited, Layout())[0].settings.policy.is_on

    gpu["size"] = 2**40
    task = kind(flag_table.completed("classifier", params | {"recompute_memory_budget": "auto"}))
    pressure = steps.TrainStep(task, task.build_model())._pressure
    assert not pressure.before_step()
    gpu["size"] = 0
    assert pressure.before_step() and "are left for a step" in caplog.text


def test_a_run_names_its_device(gpu, caplog):
    with caplog.at_level(logging.INFO, "bigbird_ckpt"):
        devices.report_devices()
    assert caplog.messages == ["Running on GPU:0 (X1)."]


@pytest.mark.parametrize(
    ("vendor", "kind", "visible", "warns"),
    [
        ("0x10de", "0x030200", "0", True),
        ("0x10de", "0x030200", "-1", False),
        ("0x10de", "0x020000", "0", False),  # a network card
        ("0x8086", "0x030000", "0", False),
    ],
)
def test_a_card_that_tensorflow_cannot_see(
    monkeypatch, tmp_path, caplog, vendor, kind, visible, warns
):
    (card := tmp_path / "0000:01:00.0").mkdir()
    (card / "vendor").write_text(f"{vendor}\n")
    (card / "class").write_text(f"{kind}\n")
    monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with caplog.at_level(logging.INFO, "bigbird_ckpt"):
        devices.report_devices()
    assert caplog.messages[0] == "Running on CPU:0." and ("gpu extra" in caplog.text) == warns


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
def test_training_and_planning_without_proc_or_glibc(monkeypatch, tmp_path, command, small_flags):
    for owner, name in ((memory, "_STATUS"), (capacity, "_OWN_CGROUPS"), (devices, "_PCI_DEVICES")):
        monkeypatch.setattr(owner, name, tmp_path / "missing" / name)
    monkeypatch.setattr(heap, "_glibc", lambda: None)
    monkeypatch.setattr(memory, "_is_counted", lambda device: False)
    monkeypatch.setenv("BIGBIRD_CKPT_CACHE", str(tmp_path))
    (tmp_path / "train.csv").write_text("text,label\na cat,0\na dog,1\n")
    where = f"--data_dir={tmp_path} --output_dir={tmp_path / 'run'}"
    printed = command(f"classify {small_flags} {where} --num_train_steps=1 --num_warmup_steps=0")
    assert int(re.findall(r"peak ([\d,]+) MiB", printed)[0].replace(",", "")) > 300
    assert "cannot be measured here" in command(f"plan {small_flags}")
