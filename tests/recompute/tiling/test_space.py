"""Convolutional and recurrent networks in tiles of space, time and the batch."""

import functools
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.reports import block_reports
from bigbird_ckpt.recompute.blocks.running import run_block
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan
from bigbird_ckpt.recompute.graphs.convolution_forms import transposed_at_open_sizes
from bigbird_ckpt.recompute.graphs.printing import describe_loops
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.memory import step_memory
from bigbird_ckpt.recompute.tiling import spatial_stages
from bigbird_ckpt.recompute.tiling.spatial_stages import Kept, SpatialTiling

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")
SAME = {"padding": "same", "activation": "tanh"}
FIRST = {"data_format": "channels_first"}


def data(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def chain(*stack):
    def network(x):
        for layer in stack:
            x = layer(x)
        return x

    return network


def around(*middle, conv=layers.Conv2D):
    return chain(conv(4, 3, **SAME), *middle, conv(2, 3, **SAME))


def function(f):
    class Function(layers.Layer):
        def call(self, x):
            return f(x)

    return Function()


def u_net(x):
    def level(x):
        x = layers.BatchNormalization()(layers.Conv3D(2, 3, padding="same")(x))
        return layers.Activation("tanh")(x)

    skip = level(x)
    below = layers.UpSampling3D()(level(layers.AveragePooling3D(2)(skip)))
    return level(layers.Concatenate()([below, skip]))


def excited(x):
    x = layers.Conv2D(4, 3, **SAME)(x)
    gate = layers.Dense(4, "sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(x))
    return layers.Conv2D(2, 3)(x * gate)


def gated(x):
    for rate in (1, 2, 4):
        x = x + layers.Conv1D(3, 2, padding="causal", dilation_rate=rate, activation="tanh")(x)
    return x


def resized(method, factor=2):
    return function(lambda x: tf.image.resize(x, factor * tf.shape(x)[1:3], method))


IMAGE, SERIES = (2, 29, 6, 3), (3, 48, 3)
SPACE = {
    "valid": (IMAGE, lambda: around(layers.Conv2D(3, (4, 2)))),
    "strided": (IMAGE, lambda: around(layers.Conv2D(3, 3, 2, "same"), layers.Conv2D(3, 2, 3))),
    "skipping": (IMAGE, lambda: around(layers.Conv2D(32, 1), layers.Conv2D(32, 1, 2))),
    "dilated": (IMAGE, lambda: around(layers.Conv2D(3, 3, dilation_rate=2, **SAME))),
    "depthwise": (
        IMAGE,
        lambda: around(
            layers.DepthwiseConv2D(3, dilation_rate=2, **SAME), layers.DepthwiseConv2D(2)
        ),
    ),
    "separable": (
        IMAGE,
        lambda: around(layers.SeparableConv2D(3, 3, dilation_rate=2), layers.SeparableConv2D(3, 1)),
    ),
    "transposed": (
        IMAGE,
        lambda: around(layers.Conv2DTranspose(3, 3, 2, "same"), layers.Conv2DTranspose(3, 2, 3)),
    ),
    "widened": (
        IMAGE,
        lambda: around(
            layers.Conv2DTranspose(3, 2, 2), layers.Conv2DTranspose(3, (5, 3), 2, output_padding=1)
        ),
    ),
    "spread out": (
        IMAGE,
        lambda: chain(
            layers.Conv2DTranspose(4, 1, (3, 1)),
            layers.Conv2D(4, 4, (3, 1), **SAME),
            layers.Conv2DTranspose(2, 1, 2, "same"),
        ),
    ),
    "pooled": (
        IMAGE,
        lambda: around(layers.AveragePooling2D(3, 2, "same"), layers.MaxPool2D(2, 1)),
    ),
    "padded": (
        IMAGE,
        lambda: around(
            layers.ZeroPadding2D(((2, 1), (0, 1))),
            function(lambda x: tf.pad(x, [[0, 0], [3, 1], [0, 0], [0, 0]], "REFLECT")),
        ),
    ),
    "sliced": (
        IMAGE,
        lambda: around(layers.Cropping2D(((2, 1), (1, 0))), function(lambda x: x[:, 1:23:2])),
    ),
    "resized": (IMAGE, lambda: around(resized("bilinear"), resized("nearest"))),
    "enlarged": (IMAGE, lambda: chain(layers.Conv2D(2, 2), resized("bilinear", 5))),
    "shuffled": (
        IMAGE,
        lambda: around(function(lambda x: tf.nn.depth_to_space(x, 2)), layers.UpSampling2D(3)),
    ),
    "dropout": (IMAGE, lambda: around(layers.Dropout(0.3), layers.SpatialDropout2D(0.2))),
    "norms": (
        IMAGE,
        lambda: around(
            function(lambda x: x + 30),
            layers.BatchNormalization(),
            layers.Conv2D(4, 3, **SAME),
            layers.GroupNormalization(2),
            layers.LayerNormalization(),
        ),
    ),
    "excited": (IMAGE, lambda: excited),
    "many examples": ((9, 7, 6, 3), lambda: around(layers.BatchNormalization(), excited)),
    "volume": ((1, 24, 4, 4, 1), lambda: u_net),
    "grouped": (
        IMAGE,
        lambda: around(
            layers.Conv2D(8, 3, groups=4, dilation_rate=2, **SAME),
            layers.Conv2D(4, 3, (2, 1), groups=2),
        ),
    ),
    "channels first": (
        (2, 3, 29, 6),
        lambda: chain(
            layers.Conv2D(4, 3, **SAME, **FIRST),
            layers.BatchNormalization(1),
            layers.AveragePooling2D(2, **FIRST),
            layers.Conv2D(4, 2, groups=4, **FIRST),
            layers.Conv2DTranspose(2, 3, 2, **FIRST),
        ),
    ),
    "wide": (
        (2, 5, 30, 3),
        lambda: around(layers.BatchNormalization(), layers.Dropout(0.3), layers.UpSampling2D()),
    ),
    "frames": (
        (2, 9, 6, 6, 2),
        lambda: chain(
            layers.TimeDistributed(layers.Conv2D(4, 3, **SAME)),
            layers.TimeDistributed(
                keras.Sequential([layers.BatchNormalization(trainable=False), layers.MaxPool2D()])
            ),
        ),
    ),
    "causal": (SERIES, lambda: gated),
    "series with norms": (
        SERIES,
        lambda: around(layers.BatchNormalization(), layers.MaxPool1D(), conv=layers.Conv1D),
    ),
}


class Cell(layers.Layer):
    state_size = 4

    def build(self, _):
        self.dense = layers.Dense(4, "tanh")
        self.dense.build([None, 7])

    def call(self, x, states):
        state = self.dense(ops.concatenate([x, states[0]], 1))
        return 2 * state, [state]


def masked(layer):
    def network(x):
        steps = function(lambda x: x[..., 0] > 0)(x)
        return layer(x, mask=steps)

    return network


def translator(x):
    sequence, *states = layers.LSTM(4, return_sequences=True, return_state=True)(x)
    return layers.LSTM(4, **ALL)(sequence, initial_state=states)


def scored(x):
    sequence, state = layers.GRU(4, return_state=True, **ALL)(x)
    return ops.einsum("btd,bd->bt", sequence, state)


def stateful_twice(x):
    layer = layers.GRU(3, stateful=True, **ALL)
    return layer(layer(x))


ALL, STEPS = {"return_sequences": True}, (2, 23, 3)
DROPPING = {"dropout": 0.2, "recurrent_dropout": 0.2}
TIME = {
    "stack": (
        STEPS,
        lambda: chain(layers.LSTM(4, **ALL, **DROPPING), layers.Dropout(0.2), layers.GRU(3)),
    ),
    "backwards": (
        STEPS,
        lambda: chain(layers.GRU(4, **ALL), layers.SimpleRNN(3, go_backwards=True, **ALL)),
    ),
    "both ways": (STEPS, lambda: masked(layers.Bidirectional(layers.LSTM(3, **ALL)))),
    "masked": (STEPS, lambda: masked(layers.GRU(3, **ALL))),
    "masked to the last": (STEPS, lambda: masked(layers.RNN(Cell(), go_backwards=True))),
    "stateful": (
        STEPS,
        lambda: chain(layers.LSTM(3, stateful=True, **ALL), layers.GRU(2, stateful=True)),
    ),
    "equal layers": (STEPS, lambda: chain(*(layers.GRU(3, **ALL) for _ in range(3)))),
    "stateful twice": (STEPS, lambda: stateful_twice),
    "scored by the last state": (STEPS, lambda: scored),
    "states handed on": (STEPS, lambda: translator),
    "between convolutions": (STEPS, lambda: around(layers.LSTM(3, **ALL), conv=layers.Conv1D)),
    "video": (
        (2, 11, 4, 4, 2),
        lambda: chain(layers.ConvLSTM2D(2, 3, padding="same", **ALL), layers.BatchNormalization()),
    ),
}


def joined(tensors):
    return tf.concat([tf.reshape(x, [-1]) for x in tensors], 0)


def trained(network, shape, wrap, is_open=False, jit_compile=False):
    """Returns the outputs, gradients and state of two steps, and the layer that took them."""
    keras.utils.set_random_seed(0)
    given = keras.Input(batch_shape=[None, None, *shape[2:]] if is_open else shape)
    model = keras.Model(given, network()(given))
    layer = wrap(model)

    @tf.function(input_signature=[tf.TensorSpec(given.shape)], jit_compile=jit_compile)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
            loss = tf.reduce_sum(tf.sin(y))
        of_input, *of_weights = tape.gradient(loss, [x, *model.trainable_weights])
        return y, of_input, joined(of_weights)

    return [*step(data(*shape)), *step(-data(*shape)), joined(model.weights)], model


@pytest.fixture
def compare():
    def check(shape, network, wrap=lambda x: bb.Tiled(x, 4), **options):
        ours, model = trained(network, shape, wrap, **options)
        for x, plain in zip(ours, trained(network, shape, lambda x: x, **options)[0], strict=True):
            assert np.abs(x - plain).max() <= 2e-4 * np.abs(plain).max()
        (report,) = block_reports(model).values()
        assert report.granularity == "tiled", report
        return report.stages

    return check


def large_whole_ops(stages):
    whole = (step.node for loop in stages.loops if not loop.dimensions for step in loop.steps)
    return [x.type for x in whole if x.reaches or x.type.startswith(("Conv", "SpaceTo"))]


def mostly_slow(names, quick):
    return [pytest.param(x, marks=[] if x in quick else [pytest.mark.slow]) for x in names]


@pytest.mark.parametrize("name", mostly_slow(SPACE | TIME, [*SPACE, "stack", "both ways"]))
def test_tiles_give_the_plain_step(compare, name):
    stages = compare(*(SPACE | TIME)[name])
    assert name in TIME or not large_whole_ops(stages)
    along_positions = any(d.is_position for loop in stages.loops for d in loop.dimensions)
    assert along_positions == (name != "many examples")


@pytest.mark.parametrize(
    "name",
    mostly_slow(
        ["strided", "spread out", "widened", "resized", "norms", "volume", "causal", "stack"],
        ["strided", "widened"],
    ),
)
def test_sizes_may_be_unknown(compare, name):
    assert not large_whole_ops(compare(*(SPACE | TIME)[name], is_open=True))


@pytest.mark.parametrize(
    "name",
    mostly_slow(
        ["transposed", "spread out", "dropout", "norms", "stack", "both ways"], ["dropout"]
    ),
)
def test_xla_may_compile_the_step(compare, name):
    compare(*(SPACE | TIME)[name], jit_compile=True)


@pytest.mark.parametrize(("name", "length"), [("wide", 30), ("channels first", 29)])
def test_tiles_divide_the_longest_axis(name, length):
    shape, network = SPACE[name]
    given = keras.Input(batch_shape=shape)
    model = keras.Model(given, network()(given))
    tf.function(bb.Tiled(model)).get_concrete_function(data(*shape), training=True)
    (report,) = block_reports(model).values()
    assert f"Loop 1 runs over 2 examples by {length} positions." in describe_loops(report.stages)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_transposed_convolution_at_unknown_sizes_equals_keras_own(rank, assert_same):
    rng, compared = np.random.default_rng(rank), 0
    for _ in range(40):
        window, strides, sizes = rng.integers(1, [[6], [4], [5]], (3, rank)).tolist()
        options = {"strides": strides, "padding": str(rng.choice(["same", "valid"]))}
        extra = tuple(rng.integers(0, strides).tolist()) if rng.random() < 0.5 else None
        options |= {"output_padding": extra, "data_format": "channels_last"}
        x, kernel = (data(*s).astype("float64") for s in ([2, *sizes, 3], [*window, 2, 3]))
        spec = tf.TensorSpec([None] * (rank + 1) + [3], tf.float64)
        form = functools.partial(transposed_at_open_sizes, ops.conv_transpose, **options)
        ours = tf.function(form, autograph=False).get_concrete_function(spec, tf.constant(kernel))
        try:
            expected = ops.conv_transpose(x, kernel, **options)
        except (tf.errors.InvalidArgumentError, ValueError):
            continue  # Keras itself fails with some values of `output_padding`.
        assert_same(ours(x, kernel), expected)
        compared += 1
    assert compared > 20


def test_tanh_is_tiled_in_float64_too(compare):
    def network():
        stack = layers.Conv1D(2, 3, **SAME, dtype="float64"), layers.GRU(2, dtype="float64")
        return chain(*stack, layers.Identity(dtype="float32"))

    compare(STEPS, network)


def test_a_norm_that_trains_sees_one_frame_at_a_time(compare):
    def network():
        stack = [layers.Conv2D(2, 3, **SAME), layers.BatchNormalization()]
        return layers.TimeDistributed(keras.Sequential(stack))

    compare((2, 2, 9, 6, 2), network)


@pytest.mark.parametrize(
    "options", [{"groups": 2}, FIRST, None], ids=["groups", "channels first", "frames"]
)
def test_the_one_line_finds_one_loop_through_other_kinds_of_convolution(options):
    stack = [layers.Conv2D(8, 3, **SAME, **options or {}) for _ in range(8)]
    shape = (1, 8, 4096, 64) if options is FIRST else (1, 4096, 64, 8)
    if options is None:
        stack, shape = map(layers.TimeDistributed, stack), (1, 16, 128, 128, 8)
    model = keras.Sequential([keras.Input(shape[1:]), *stack])
    bb.enable_recomputation(model)
    tf.function(model).get_concrete_function(tf.TensorSpec(shape), training=True)
    assert re.findall(r"Loop \d+", bb.recomputation_report(model).loops()) == ["Loop 1"]


def test_without_onednn_no_kernel_unfolds_a_volume(compare, monkeypatch):
    def network():
        return chain(
            layers.Conv3D(2, (4, 3, 2), (1, 2, 1), **SAME),
            layers.Conv3D(2, (3, 1, 2), dilation_rate=2),
        )

    monkeypatch.setattr(internals, "uses_onednn", lambda: False)
    compare((2, 21, 4, 5, 1), network)
    layer = bb.Tiled(layers.Conv3D(2, 3), 4)
    layer.build([1, 20, 4, 4, 1])
    traced = tf.function(layer).get_concrete_function(data(1, 20, 4, 4, 1), training=True)
    assert set(re.findall(r'op: "(Conv\dD)"', str(traced.graph.as_graph_def()))) == {"Conv2D"}


def test_a_volume_may_have_another_dilation_along_each_axis(compare):
    compare(
        (1, 21, 6, 9, 1),
        lambda: around(layers.Conv3D(2, 2, dilation_rate=(2, 1, 3)), conv=layers.Conv3D),
    )


def resampled(x):
    y = layers.Conv3DTranspose(2, 3, 2, "same")(layers.Conv3D(2, 3, 2, **SAME)(x))
    y = layers.Dropout(0.2)(layers.GroupNormalization(2)(layers.Concatenate()([x, y])))
    y = function(lambda x: tf.math.log(tf.transpose(x, [0, 2, 1, 3, 4]) ** 2 + 1))(y)
    return layers.Conv3D(2, (2, 3, 1))(layers.ZeroPadding3D(((1, 0), (2, 3), (0, 0)))(y))


def flattened(x):
    merged = function(lambda x: tf.reshape(tf.tanh(tf.reshape(x, [2, -1, 4])), tf.shape(x)))
    return around(merged, conv=layers.Conv3D)(x)


@pytest.mark.parametrize(
    ("network", "options"),
    [
        (resampled, {}),
        pytest.param(resampled, {"jit_compile": True}, marks=pytest.mark.slow),
        pytest.param(u_net, {"is_open": True}, marks=pytest.mark.slow),
        pytest.param(flattened, {}, marks=pytest.mark.slow),
    ],
)
def test_tiles_divide_two_axes_of_a_large_volume(compare, monkeypatch, network, options):
    monkeypatch.setattr(spatial_stages, "LONG_SIDE", 4)
    stages = compare((2, 22, 18, 4, 2), lambda: network, **options)
    axes = max(sum(d.is_position for d in loop.dimensions) for loop in stages.loops)
    assert axes == 2 or network is flattened
    assert not large_whole_ops(stages)


def planned(repeats):
    """Gives a function that runs a model in the tiles that a budget may choose."""
    plan = LayerPlan("tiled", 4, space=SpatialTiling(repeats, Kept.CHOSEN))
    return lambda model: lambda x, **given: run_block(Block.of(model), plan, [x], given, True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("stack", {}),
        pytest.param("stack", {"is_open": True}, marks=pytest.mark.slow),
        pytest.param("stack", {"jit_compile": True}, marks=pytest.mark.slow),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in list(TIME)[1:]),
    ],
)
def test_tiles_of_time_may_form_groups(compare, name, options):
    (batch, _, *rest), network = TIME[name]
    steps = 44 if options.get("jit_compile") else 42
    assert compare((batch, steps, *rest), network, planned(2), **options).tile_rule.nests


def test_held_tensors_may_be_forgotten(compare):
    def network():
        pairs = ((layers.Conv2D(4, 3, **SAME), layers.BatchNormalization()) for _ in range(6))
        return chain(*(layer for pair in pairs for layer in pair))

    stages = compare((1, 512, 256, 4), network, planned(2))
    read = {x.value for loop in stages.loops for x in loop.reads if x.cuts}
    made = read.difference(stages.computation.inputs)
    assert set() < made.intersection(stages.kept) < made


def test_the_printout_names_margins_and_states(compare):
    lines = describe_loops(compare(*TIME["between convolutions"]))
    assert lines.count("  Each tile has margins of 1 and 1 positions.") == 2
    assert lines.count("  Its tiles run in order, and it keeps the states between them.") == 1


def test_a_margin_cannot_make_a_gradient_undefined(compare):
    """The root's argument is positive in the image, and negative where a tile is cut off."""

    ends = np.zeros([IMAGE[1], 1, 1], "float32")
    ends[[0, -1]] = 9

    def root_of_sums(x):
        squares = tf.pad(x * x, [[0, 0], [1, 1], [0, 0], [0, 0]], constant_values=-9.0)
        sums = tf.nn.depthwise_conv2d(squares, tf.ones([3, 1, 4, 1]), [1] * 4, "VALID")
        return tf.sqrt(sums + 1 + ends)

    compare(IMAGE, lambda: around(function(root_of_sums)))


@pytest.mark.parametrize("name", ["stack", "strided"])
def test_xla_does_not_take_the_batch_for_a_constant(name):
    shape, network = (SPACE | TIME)[name]
    given = keras.Input(batch_shape=shape)
    layer = bb.Tiled(keras.Model(given, network()(given)), 4)

    @tf.function(jit_compile=True)
    def step(x):
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
        return tape.gradient(y, layer.trainable_weights)

    program = step.experimental_get_compiler_ir(tf.constant(data(*shape)))("stablehlo")
    assert f"@main(%arg0: tensor<{'x'.join(map(str, shape))}xf32>" in program


@pytest.mark.parametrize(
    "other",
    [
        lambda x: layers.Conv1D(3, 1)(layers.AveragePooling1D(SERIES[1])(x)),
        lambda x: layers.UpSampling1D()(layers.Conv1D(3, 2, 2)(layers.Cropping1D((0, 0))(x))),
    ],
    ids=["broadcast", "measured"],
)
def test_unknown_lengths_that_meet(compare, other):
    compare(SERIES, lambda: lambda x: layers.Conv1D(3, 3, **SAME)(x) * other(x), is_open=True)


@pytest.mark.parametrize("norm", [layers.BatchNormalization, lambda: layers.GroupNormalization(2)])
def test_second_derivatives_through_a_norm(norm):
    def gradient_of_penalty(wrap):
        keras.utils.set_random_seed(0)
        given, x = keras.Input(IMAGE[1:]), tf.constant(data(*IMAGE))
        layer = wrap(model := keras.Model(given, around(norm())(given)))
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.square(layer(x, training=True))
            penalty = tf.square(inner.gradient(y, x))
        return joined(outer.gradient(penalty, model.trainable_weights))

    ours, plain = gradient_of_penalty(lambda x: bb.Tiled(x, 4)), gradient_of_penalty(lambda x: x)
    assert np.abs(ours - plain).max() < 1e-4 * np.abs(plain).max()


def test_a_weight_that_is_assigned_and_then_read_is_not_tiled(assert_same):
    class Shrinking(layers.Conv2D):
        def call(self, x):
            self.bias.assign(self.bias / 2 + 1)
            return super().call(x)

    def network():
        return around(Shrinking(3, 3))

    with pytest.warns(UserWarning, match="assigns the trained weight .* and then reads it"):
        ours, _ = trained(network, IMAGE, lambda x: bb.Tiled(x, 4))
    assert_same(ours, trained(network, IMAGE, lambda x: x)[0], 1e-4)


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize(
    ("shape", "network", "classes"),
    [
        ((1, 2048, 256, 1), lambda: chain(*(layers.Conv2D(8, 3, **SAME) for _ in range(8))), 8),
        ((16, 1024, 1), lambda: chain(layers.LSTM(64, **ALL), layers.GRU(64)), 64),
        (
            (1, 64, 64, 1),
            lambda: chain(layers.Conv2D(64, 3, **SAME), layers.Resizing(512, 512)),
            64,
        ),
    ],
    ids=["image", "series", "head"],
)
def test_the_one_line_takes_a_fraction_of_the_memory(shape, network, classes, assert_same):
    def step(enable):
        keras.utils.set_random_seed(0)
        model = keras.Model(given := keras.Input(shape[1:]), network()(given))
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        enable(model)
        labels = np.random.default_rng(0).integers(
            classes, size=[shape[0], *model.output_shape[1:-1]]
        )
        batch, train_step = (
            (tf.constant(data(*shape)), tf.constant(labels)),
            tf.function(model.train_step),
        )
        train_step(batch)
        return model.get_weights(), step_memory(lambda: train_step(batch), warm_up=False)

    (plain, plain_memory), (ours, memory) = step(lambda _: None), step(bb.enable_recomputation)
    assert_same(ours, plain)
    assert memory < plain_memory / 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x + tf.random.normal([]), "draws random numbers"),
        (tf.custom_gradient(lambda x: (x, lambda g: g * x)), "custom gradient"),
    ],
    ids=["noise", "gradient"],
)
def test_a_cell_that_is_not_a_plain_function_is_not_tiled(change, cause):
    class Changed(Cell):
        def call(self, x, states):
            return super().call(x, [change(states[0])])

    with pytest.warns(UserWarning, match=cause):
        layer = layers.RNN(Changed())
        layer.build(STEPS)
        tf.function(bb.Tiled(layer, 4)).get_concrete_function(data(*STEPS), training=True)
