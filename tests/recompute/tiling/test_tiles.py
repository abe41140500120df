"""The loop over tiles, and the hints that speed it up, leave every value as it is."""

import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt.recompute.runtime.xla_tuning import untransposed_products
from bigbird_ckpt.recompute.tiling.tiles import TileShape, map_tiles

RNG = np.random.default_rng(0)


def normal(*shape):
    return tf.constant(RNG.normal(size=shape), tf.float32)


@pytest.mark.parametrize("used", ["xy", "x", "y"])
def test_rows_that_are_handed_on_get_the_gradient_of_both_uses(assert_same, used):
    x, w = normal(2, 12, 3), normal(3, 3)
    wanted = tf.sequence_mask([12, 4], 12)  # so two tiles are skipped

    def project(_, rows, shared):
        return {"y": tf.tanh(rows["x"] @ shared["w"])}

    def gradients(tile_size):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            results = map_tiles(project, {"x": x}, {"w": w}, tile_size, wanted, handed_on=["x"])
            results["y"] *= tf.cast(wanted, tf.float32)[..., None]
            loss = sum(tf.reduce_sum(tf.sin(results[name])) for name in used)
        return loss, tape.gradient(loss, [x, w], unconnected_gradients="zero")

    assert_same(gradients(TileShape(4)), gradients(None))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((6, 5), (6, 7)),
        ((40, 30), (40, 2)),
        ((3, 512), (3, 256)),
        ((600, 768), (600, 256)),
        ((2, 3, 5, 256), (2, 3, 5, 4)),
    ],
    ids=["left", "right", "left in strips", "right in strips", "batched"],
)
def test_products_with_a_transposed_left_operand(assert_same, left, right):
    left, right = normal(*left) / 30, normal(*right)

    @tf.function(jit_compile=True)
    def product(left, right):
        with untransposed_products():
            return tf.matmul(left, right, transpose_a=True)

    assert_same(product(left, right), tf.matmul(left, right, transpose_a=True))
    operations = product.get_concrete_function(left, right).graph.get_operations()
    (node,) = (op.node_def for op in operations if "MatMul" in op.type)
    assert not any(node.attr[flag].b for flag in {"transpose_a", "adj_x"} & set(node.attr))


@pytest.mark.parametrize("shape", [TileShape(4), TileShape(12, 3)])
def test_a_replica_may_get_an_empty_batch(shape):
    w = normal(3, 3)

    @tf.function(jit_compile=True, input_signature=[tf.TensorSpec([None, 12, 3])])
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(w)
            y = map_tiles(lambda _, a, b: {"y": a["x"] @ b["w"]}, {"x": x}, {"w": w}, shape)["y"]
        return y, tape.gradient(y, w)

    y, gradient = step(normal(0, 12, 3))
    assert y.shape == (0, 12, 3) and not np.any(gradient)


def test_a_loop_inside_a_tile_gets_its_gradient(assert_same):
    x = tf.random.stateless_normal([1, 8, 2], [0, 0])

    def sines(_, rows, __):
        return {"y": tf.sin(rows["x"])}

    def inner_loop(_, rows, shared):
        return map_tiles(sines, rows, shared, TileShape(2))

    @tf.function
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = map_tiles(inner_loop, {"x": x}, {}, TileShape(4))["y"]
        return tape.gradient(y, x)

    assert_same(slope(x), tf.cos(x))
