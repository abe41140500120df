"""The tiled wrapper and the vocabulary loss."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.runtime.memory import step_memory


def feed_forward(width=16):
    parts = [layers.Dense(width, "gelu"), bb.RecomputingDropout(0.3), layers.Dense(4)]
    return keras.Sequential([*parts, layers.LayerNormalization()], name="block")


def stepper(layer):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
            loss = tf.reduce_sum(tf.sin(y))
        return y, tape.gradient(loss, [x, *layer.trainable_weights])

    return step


def test_two_steps_equal_the_plain_layers(compiled, assert_same):
    def run(wrap):
        keras.utils.set_random_seed(1)
        step = compiled(
            stepper(wrap(feed_forward())), input_signature=[tf.TensorSpec([None, None, 4])]
        )
        x = tf.random.stateless_normal([3, 21, 4], [0, 0])
        return step(x), step(x)

    assert_same(run(lambda layer: bb.Tiled(layer, 8)), run(lambda layer: layer), 1e-4)


def test_masks_files_and_export(tmp_path, assert_same):
    def make(wrap):
        inputs = keras.Input([6], dtype="int32")
        x = wrap(layers.Dense(3, name="dense"))(layers.Embedding(5, 4, mask_zero=True)(inputs))
        return keras.Model(inputs, layers.GlobalAveragePooling1D()(x))

    tiled, plain = make(lambda layer: bb.Tiled(layer, 4)), make(lambda layer: layer)
    ids = tf.constant([[1, 2, 3, 0, 0, 0]])
    tiled.save(tmp_path / "model.keras")
    tiled.export(tmp_path / "export", verbose=False)
    plain.load_weights(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[2].tile_size == 4
    exported = tf.saved_model.load(tmp_path / "export")
    assert_same([loaded(ids), exported.serve(ids)], [plain(ids)] * 2)


@pytest.mark.xdist_group("memory")
def test_holds_one_tile_of_the_wide_activations():
    x = tf.ones([1, 8192, 4])
    plain, tiled = (
        tf.function(stepper(layer)) for layer in (feed_forward(512), bb.Tiled(feed_forward(512)))
    )
    # The plain step holds four to six of these, depending on which ops happen to run together.
    wide_activation = 8192 * 512 * 4
    assert step_memory(lambda: plain(x)) > 4 * wide_activation
    assert step_memory(lambda: tiled(x)) < wide_activation / 2


OUTSIDE = tf.Variable(2.0, name="outside")


def same_as_plain(make, assert_same, tolerance=1e-5):
    def run(wrap):
        keras.utils.set_random_seed(0)
        layer = wrap(make())
        results = stepper(layer)(tf.random.stateless_normal([2, 10, 4], [0, 0]))
        return results, layer.losses, [v.numpy() for v in layer.variables]

    ours, plain = run(lambda layer: bb.Tiled(layer, 4)), run(lambda layer: layer)
    assert ours[0][0].dtype == plain[0][0].dtype
    assert_same(ours, plain, tolerance if plain[0][0].dtype == tf.float32 else 5e-2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Conv1D(4, 3, padding="causal"),
        lambda: keras.Sequential([layers.Dense(4), layers.Dropout(0.5)]),
        lambda: keras.Sequential([layers.Dense(4), layers.BatchNormalization()]),
        lambda: layers.Dense(4, activity_regularizer="l2"),
        layers.GlobalMaxPooling1D,
    ],
    ids=["mixes", "stock dropout", "state", "added loss", "pools"],
)
def test_takes_layers_that_do_more_than_map_positions(uncompiled, make, assert_same):
    same_as_plain(make, assert_same)


def test_a_variable_that_is_not_keras_own_gets_its_gradient(assert_same):
    same_as_plain(lambda: layers.Lambda(lambda x: x * OUTSIDE), assert_same)


class Residual(layers.Layer):
    """Adds a faint branch, as LayerScale does at the start of training."""

    def __init__(self, branch, scale, **kwargs):
        super().__init__(**kwargs)
        self.norm, self.attend = layers.LayerNormalization(), layers.MultiHeadAttention(1, 4)
        self.scale = self.add_weight(shape=(), initializer=keras.initializers.Constant(scale))
        self.branch = branch

    def call(self, x):
        return x + self.scale * self.branch(self, self.norm(x))


BRANCHES = {
    "attention": lambda block, x: block.attend(x, x),
    "mean over positions": lambda _, x: tf.reduce_mean(x, 1, keepdims=True),
    "mean over examples": lambda _, x: tf.reduce_mean(x, 0),
    "running sum": lambda _, x: tf.cumsum(x, 1),
    "pairs swapped": lambda _, x: tf.reshape(tf.reshape(x, [-1, 2, 4])[:, ::-1], tf.shape(x)),
}


@pytest.mark.parametrize("branch", BRANCHES)
def test_a_branch_that_mixes_positions_gets_its_gradient(uncompiled, branch, assert_same):
    def make():
        return keras.Sequential([Residual(BRANCHES[branch], 0.0), layers.Dense(4)])

    same_as_plain(make, assert_same)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Dense(8, dtype="mixed_bfloat16"),
        lambda: layers.Dense(8, dtype="mixed_float16"),
        lambda: layers.Conv1D(8, 1),
        lambda: layers.Lambda(
            lambda x: tf.math.top_k(x, 2).values / x.shape[1], lambda s: (*s[:2], 2)
        ),
    ],
    ids=["bfloat16", "float16", "convolution of one position", "depends on the length"],
)
def test_takes_what_treats_each_position_by_itself(make, assert_same):
    same_as_plain(make, assert_same)


def test_a_custom_gradient_is_kept_by_recomputing_whole(replays):
    reversed_slope = tf.custom_gradient(lambda x: (tf.identity(x), lambda grad: -grad))
    x = tf.zeros([1, 8, 4])
    with pytest.warns(UserWarning, match="whole, because .* custom gradient"):
        _, (slope,) = stepper(bb.Tiled(layers.Lambda(reversed_slope), 4))(x)
    assert replays and np.all(slope == -1)


def loss_stepper(loss, labels):
    def step(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            losses = loss(inputs[0], inputs[1], labels, inputs[2])
            total = tf.reduce_sum(tf.sin(losses))
        return losses, tape.gradient(total, inputs)

    return step


def whole_loss(hidden, table, labels, bias, smoothing=0.0):
    size = table.shape[0]
    wanted = tf.one_hot(labels, size, 1 - smoothing, smoothing / (size - 1))
    return tf.nn.softmax_cross_entropy_with_logits(wanted, hidden @ tf.transpose(table) + bias)


def loss_inputs(length, size):
    rng = np.random.default_rng(0)
    inputs = [
        tf.constant(rng.normal(size=s), tf.float32) for s in ((2, length, 8), (size, 8), size)
    ]
    return inputs, rng.integers(0, size, (2, length))


@settings(max_examples=6)
@given(
    st.integers(1, 9),
    st.integers(2, 30),
    st.integers(2, 12),
    st.sampled_from([0.0, 0.1]),
    st.booleans(),
)
def test_vocabulary_loss_equals_the_whole_softmax(assert_same, length, size, tile, smoothing, jit):
    inputs, labels = loss_inputs(length, size)
    ours = loss_stepper(lambda *a: bb.vocabulary_loss(*a, smoothing, tile), labels)
    expected = loss_stepper(lambda *a: whole_loss(*a, smoothing), labels)(*inputs)
    assert_same((tf.function(ours, jit_compile=True) if jit else ours)(*inputs), expected, 1e-4)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    "length, size, tile",
    [(512, 4000, 128), pytest.param(2048, 16000, None, marks=pytest.mark.slow)],
)
@pytest.mark.xdist_group("memory")
def test_vocabulary_loss_never_holds_the_logits(jit, length, size, tile):
    inputs, labels = loss_inputs(length, size)
    loss = loss_stepper(lambda *a: bb.vocabulary_loss(*a, tile_size=tile), labels)
    step = tf.function(loss, jit_compile=jit)
    assert step_memory(lambda: step(*inputs)) < 4 * labels.size * size / 10


def test_vocabulary_loss_with_a_whole_tile_of_ids_ruled_out(assert_same):
    (hidden, table, bias), labels = loss_inputs(3, 4)
    more = tf.concat([table, table], 0), tf.concat([bias, tf.fill([4], -np.inf)], 0)
    ours = loss_stepper(lambda *a: bb.vocabulary_loss(*a, tile_size=4), labels)(hidden, *more)
    losses, (d_hidden, *others) = loss_stepper(whole_loss, labels)(hidden, table, bias)
    assert_same(ours, [losses, d_hidden, *(tf.concat([g, 0 * g], 0) for g in others)])


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, 5])
def test_vocabulary_loss_in_a_compiled_step_for_any_batch(assert_same, rows):
    def step(loss, hidden):
        labels = tf.ones(tf.shape(hidden)[:1], tf.int32)
        return loss_stepper(loss, labels)(hidden, table, bias)

    (hidden, table, bias), _ = loss_inputs(rows, 7)
    ours = tf.function(
        lambda x: step(lambda *a: bb.vocabulary_loss(*a, tile_size=3), x),
        [tf.TensorSpec([None, 8])],
        jit_compile=True,
    )
    assert_same(ours(hidden[0]), step(whole_loss, hidden[0]))


def test_vocabulary_loss_with_bad_labels():
    (hidden, table, _), _ = loss_inputs(1, 5)
    assert np.isnan(bb.vocabulary_loss(hidden, table, [[5], [4]])).tolist() == [[True], [False]]
    with pytest.raises(ValueError, match="integer labels"):
        bb.vocabulary_loss(hidden, table, [1, 2, 3])
