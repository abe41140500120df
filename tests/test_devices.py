"""What can be checked of a GPU, and of a system other than Linux, on a machine that is neither."""

import itertools
import logging
import os
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import bigbird_ckpt as bb
from bigbird_ckpt.config import flag_table
from bigbird_ckpt.recompute.runtime import capacity, heap, memory, ranks
from bigbird_ckpt.recompute.tiling import device_integers
from bigbird_ckpt.recompute.tiling.dropout_runs import Mask
from bigbird_ckpt.tasks.pretraining.features import feature_shapes
from bigbird_ckpt.training.sizing import limit
from bigbird_ckpt.training.stepping import devices, steps
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.task import task_class

from . import gpu_models
from .gpu_placement import host_work, ops_without_a_gpu_kernel

PARAMS = {"vocab_size": 512, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
PARAMS |= {"num_hidden_layers": 1, "max_encoder_length": 576, "max_position_embeddings": 576}
PARAMS |= {"block_size": 16, "initializer_range": 0.3, "train_batch_size": 2}
TILED, FULL = {"recompute_tile_size": 128}, {"recompute_granularity": "full"}
IDS = np.random.default_rng(0).integers(1, 50, (2, 576)).astype("int32")
IDS[1, 100:] = 0
SEQUENCES = tf.TensorSpec([None, None, 8])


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


def test_the_search_for_missing_kernels_finds_one():
    as_text = tf.function(lambda x: tf.strings.as_string(x[0]))
    found = ops_without_a_gpu_kernel(as_text.get_concrete_function(tf.ones([2])))
    assert found == {"AsString float32"}
    both = tf.function(lambda x: [tf.gather_nd(y, [[0]]) for y in (x, x > 0)])
    found = ops_without_a_gpu_kernel(both.get_concrete_function(tf.ones([2])))
    assert found == {"GatherNd int32 bool"}


def distances(ids, dtype):
    places = tf.cast(tf.range(tf.shape(ids)[1]), dtype)
    return tf.cast(tf.abs(places[:, None] - places), tf.float32)


def in_a_loop(work):
    def step(ids):
        body = lambda i, total: (i + 1, total + tf.reduce_sum(work(ids)))  # noqa: E731
        return tf.while_loop(lambda i, _: i < 2, body, (0, 0.0))[1]

    return step


def in_a_short_branch(work):
    def step(ids):
        is_short = tf.cast(tf.shape(ids)[1] < gpu_models.TILE, tf.int32)
        return tf.switch_case(is_short, [lambda: 0.0, lambda: tf.reduce_sum(work(ids))])

    return step


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("around", [lambda work: work, tf.function, in_a_loop, in_a_short_branch])
def test_the_search_for_host_memory_finds_pairs_of_int32_positions(around, is_open):
    def found(work):
        return host_work(*gpu_models.traced(around(work), lambda n: (gpu_models.ids(n),), is_open))

    assert found(lambda ids: distances(ids, tf.int32)) == {"Sub int32", "Abs int32"}
    assert found(lambda ids: distances(ids, tf.int64)) == set()
    assert found(tf.function(lambda ids: distances(ids, tf.int32), jit_compile=True)) == set()


def test_the_search_for_host_memory_finds_an_int32_argument_of_a_function():
    as_floats = tf.function(lambda x: tf.cast(x, tf.float32))
    step = tf.function(lambda x: as_floats(tf.cast(x, tf.int32)))
    x = gpu_models.vectors(40)
    assert host_work(step.get_concrete_function(x), [(x,)]) == {"PartitionedCall"}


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
    assert host_work(whole.get_concrete_function(batch), [batch]) == set()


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


PRECISIONS = ["float32", "mixed_bfloat16", "mixed_float16"]
# The model, its precision, and whether its lengths are open. All such cases take ten minutes.
CASES = [
    ("keras attention", "mixed_bfloat16", False),
    ("int32 mask", "float32", False),
    ("bool mask", "mixed_float16", True),
    ("TransformerDecoder", "mixed_float16", False),
    ("Llama", "mixed_bfloat16", True),
    ("Gemma", "float32", False),
    ("ModernBERT", "float32", True),
    ("ModernBERT full", "mixed_float16", False),
    ("ModernBERT tiled", "mixed_bfloat16", False),
    ("BigBird", "mixed_bfloat16", False),
    ("BigBird full", "mixed_float16", True),
]
if "ALL_DEVICE_CASES" in os.environ:
    CASES = list(itertools.product(gpu_models.MODELS, PRECISIONS, [True, False]))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Tiled recomputation")
@pytest.mark.parametrize(("name", "precision", "is_open"), CASES)
def test_nothing_large_is_left_to_the_host(gpu, name, precision, is_open):
    keras.mixed_precision.set_global_policy(precision)
    _, step, batch = gpu_models.MODELS[name]()
    assert host_work(*gpu_models.traced(step, batch, is_open)) == set()


def by_a_hash(queries, keys, allowed):
    """Each product and sum overflows, and the later ops depend on how it wraps around."""
    mixed = (queries + 1) * 1103515245 + keys * keys * 2000003
    counted = tf.cumsum(tf.fill(tf.shape(mixed), 2**30 + 1), 1)
    narrowed = tf.cast(tf.cast(mixed, tf.int64) * 5, tf.int32)
    pair = tf.stack([tf.bitwise.left_shift(mixed, 3), -mixed], -1)
    first, second = tf.unstack(pair, axis=-1)
    terms = [
        mixed // 7,
        tf.truncatemod(narrowed, keys + 3),
        tf.abs(counted) % 11,
        tf.maximum(first, second) // 3,
        tf.reduce_min(pair, -1) // 5,
        tf.reduce_sum(pair, -1) // 9,
        tf.cast(tf.cast(mixed, tf.float32) / 2**20, tf.int32),
        tf.gather(tf.constant([3, 1, 4, 1, 5]), mixed % 5),
    ]
    return (tf.add_n(terms) % 3 > 0) & (allowed > 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [gpu_models.keras_attention, lambda **own: gpu_models.users_block(by_a_hash, **own)],
    ids=["stock dropout", "int32 that overflows"],
)
def test_tiles_on_a_gpus_kernels_give_the_plain_result(gpu, make, assert_same):
    found = []
    for options in (None, gpu_models.TILED):
        keras.utils.set_random_seed(0)
        model, step, batch = make(options=options)
        function, batches = gpu_models.traced(step, batch, is_open=True)
        found.append([function(*map(tf.constant, x)) for x in batches])
    assert_same(*found, 2e-5)
    assert [(x.attentions, x.reason) for x in bb.recomputation_report(model)] == [(1, "")]
    assert host_work(function, batches) == set()


@pytest.mark.slow
def test_a_division_by_zero_in_a_tile_raises_on_a_gpu_too(gpu):
    _, step, batch = gpu_models.users_block(lambda q, k, allowed: q // (k - q + 30) > allowed)
    model = tf.function(lambda *x: step(*x)[0], autograph=False)
    function, batches = gpu_models.traced(model, batch, is_open=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="assertion failed.*division by zero"):
        function(*map(tf.constant, batches[0]))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_a_gpu_gathers_any_integers_even_from_a_constant(dtype):
    limits = np.iinfo(dtype)
    tables = [np.ones(400, dtype), np.array([limits.min, limits.max, 1, 2] * 100, dtype)]
    numbers = np.array([[3], [0]], "int64")

    @tf.function
    def rows(numbers):
        return [device_integers.gathered_rows(tf.constant(x), [4, 100], numbers) for x in tables]

    np.testing.assert_array_equal(rows(numbers), [x.reshape(4, 100)[[3, 0]] for x in tables])
    assert ops_without_a_gpu_kernel(rows.get_concrete_function(numbers)) == set()


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32, tf.float64])
@pytest.mark.parametrize("starts", [[5], [0, 41, 82, 123]])
def test_a_gpu_draws_the_same_runs_of_a_stock_mask(gpu, dtype, starts):
    whole = tf.random.stateless_uniform([200], [3, 4], dtype=dtype)
    state = tf.raw_ops.StatelessRandomGetKeyCounter(seed=[3, 4])
    for rate, is_strict in itertools.product([whole[7], -0.5, 0, 1], [False, True]):
        rate = tf.cast(rate, dtype)
        runs = Mask(*state, rate, is_strict, False).runs(tf.constant(starts, tf.int64), 30, False)
        reached = whole > rate if is_strict else whole >= rate
        np.testing.assert_array_equal(runs, [reached[at : at + 30] for at in starts])


def test_modernbert_computes_the_same_bits_on_a_gpus_kernels(request):
    def results():
        keras.utils.set_random_seed(0)
        model, _, batch = gpu_models.modernbert()
        return model(*batch(40), training=True)[0]

    on_a_cpu = results()
    request.getfixturevalue("gpu")
    np.testing.assert_array_equal(results(), on_a_cpu)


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
