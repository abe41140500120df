"""A look-up in a trained table keeps its sparse gradient, with one row for each index."""

import inspect

import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.graphs import axes, lookups
from bigbird_ckpt.recompute.runtime.memory import step_memory

IDS = np.random.default_rng(0).integers(0, 5, (3, 10)).astype("int32")


def relative(table, ids):
    places = tf.range(tf.shape(ids)[1])
    bias = tf.gather(table, tf.clip_by_value(places[:, None] - places, 0, 8))
    x = tf.one_hot(ids, 4)
    return ops.softmax(ops.einsum("bqd,bkd->bqk", x, x) + bias[..., 0]) @ x


def nearest(table, ids):
    x = tf.sin(tf.cast(ids, "float32")[..., None] * [1.0, 2.0, 3.0, 4.0])
    return tf.gather(table, tf.argmax(x @ tf.transpose(table), -1))


USES = {
    "once": tf.gather,
    "twice": lambda table, ids: (
        tf.gather(table, ids) * tf.gather(table, tf.cast(ids // 2, "int64"))
    ),
    "cast": lambda table, ids: tf.cast(tf.gather(tf.cast(table, "float64"), ids), "float32"),
    "joined": lambda table, ids: tf.gather(tf.concat([tf.ones([2, 4]), table], 0), ids),
    "gather_nd": lambda table, ids: tf.gather_nd(table, ids[..., None]),
    "also read whole": lambda table, ids: tf.gather(table, ids) @ table[:4],
    "scaled": lambda table, ids: tf.gather(2.0 * table, ids),
    "a bias of the scores": relative,
    "the nearest code": nearest,
}


class Table(layers.Layer):
    def __init__(self, use, rows=9, width=4):
        super().__init__()
        self.use, self.dense = use, layers.Dense(4, "tanh")
        self.table = self.add_weight(shape=(rows, width), initializer="random_normal")

    def call(self, ids):
        return self.dense(self.use(ops.convert_to_tensor(self.table), ids))


def gradients(layer, ids=IDS, *arguments):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(layer(ids, *arguments, training=True)))
    return tape.gradient(loss, layer.trainable_weights)


@pytest.mark.parametrize("use", USES)
def test_tiles_give_the_plain_kind_of_gradient(uncompiled, compare_tiled, use):
    (block,) = compare_tiled(lambda: Table(USES[use]), [IDS])
    assert block.granularity == "tiled"


def test_the_report_names_a_look_up_for_each_pair_of_positions(uncompiled, compare_tiled):
    with pytest.warns(UserWarning, match="holds the result of its op .* Freeze the table"):
        compare_tiled(lambda: Table(relative), [IDS], signature=tf.TensorSpec([3, None], tf.int32))


@pytest.mark.parametrize("use", ["twice", "the nearest code"])
def test_so_do_micro_batches(uncompiled, use, assert_same):
    plain = Table(USES[use])
    ours = gradients(bb.Recompute(plain, micro_batch_size=2))
    assert isinstance(ours[0], tf.IndexedSlices)
    assert_same(ours, gradients(plain))


def test_a_table_that_is_an_argument(uncompiled, compiled, assert_same):
    class Reader(layers.Dense):
        def build(self, _):
            super().build((None, 4))

        def call(self, rows, ids):
            return super().call(tf.gather(rows, ids))

    class Owner(Table):
        def call(self, ids):
            return self.use(self.table, ids)

    plain = Owner(Reader(4))
    plain.use.build(None)
    plain.use.input_spec = None
    expected = compiled(lambda: gradients(plain, tf.constant(IDS)))()
    bb.enable_recomputation(plain, Reader, "tiled", 4)
    assert_same(compiled(lambda: gradients(plain, tf.constant(IDS)))(), expected)


@pytest.mark.parametrize("granularity", ["full", "tiled"])
def test_a_table_that_is_returned(uncompiled, granularity, assert_same):
    class Returning(Table):
        def call(self, ids):
            return self.dense(tf.one_hot(ids, 4)), tf.concat([self.table, tf.ones([1, 4])], 0)

    def by(layer):
        with tf.GradientTape() as tape:
            x, table = layer(tf.constant(IDS), training=True)
            loss = tf.reduce_sum(tf.sin(x * tf.gather(table, IDS)))
        return tape.gradient(loss, plain.trainable_weights)

    plain = Returning(None)
    assert_same(by(bb.Recompute(plain, granularity)), by(plain))


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_a_look_up_in_a_sum_is_sparse_only_in_a_graph(uncompiled, compare_tiled, mode):
    def in_sum(table, ids):
        return tf.gather(table + tf.ones([9, 4]), ids)

    (block,) = compare_tiled(lambda: Table(in_sum), [IDS], mode)
    assert block.granularity == "tiled"


def test_no_other_elementwise_op_hands_a_sparse_gradient_on():
    def is_sparse(op, place):
        required = [p for p in inspect.signature(op).parameters.values() if p.default is p.empty]
        with tf.Graph().as_default():
            x = [tf.ones([4, 3]) for _ in required]
            try:
                y = op(**{p.name: a for p, a in zip(required, x, strict=True)})
                (grad,) = tf.gradients(tf.gather(y, [0, 0]), x[place])
            except (TypeError, ValueError, LookupError):  # not an op on floats with a gradient
                return False
        return isinstance(grad, tf.IndexedSlices)

    names = [name for name in axes.ELEMENTWISE if hasattr(tf.raw_ops, name)]
    found = {n for n in names for place in (0, -1) if is_sparse(getattr(tf.raw_ops, n), place)}
    assert "Neg" in found and found <= {*lookups.KEEP_SPARSE, *lookups.MAY_KEEP_SPARSE}


@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("options", [{"granularity": "tiled"}, {"micro_batch_size": 1}])
def test_a_step_holds_nothing_of_the_tables_size(uncompiled, options):
    layer = bb.Recompute(Table(tf.gather, rows=2**15, width=64), **options)
    layer(IDS)
    step = tf.function(
        lambda ids: [tf.norm(getattr(g, "values", g)) for g in gradients(layer, ids)]
    )
    assert step_memory(lambda: step(tf.constant(IDS))) < 2**15 * 64 * 4 / 8
