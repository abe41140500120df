import types

import keras
import pytest
import tensorflow as tf

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.tiling.online_softmax import OnlineSoftmaxPasses


def _steps(model, batches, mode, signature):
    def step(x):
        floats = [a for a in tf.nest.flatten(x) if a.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            results = tf.nest.flatten(model(x, training=True))
            terms = [tf.reduce_sum(tf.sin(tf.cast(y, tf.float32) + 1)) for y in results]
            loss = tf.add_n(terms + model.losses)
        return results, tape.gradient(loss, [*floats, *model.trainable_weights])

    if mode != "eager":
        step = tf.function(step, signature and [signature], False, jit_compile=mode == "jit")
    found = [step(tf.nest.map_structure(tf.constant, x)) for x in batches]
    state = [v.numpy() for v in model.variables]
    return [part for pair in found for part in pair if part] + [[v] for v in state]


@pytest.fixture
def compare_tiled(assert_same):
    """Checks a model in tiles against its plain twin: results, gradients and state, step by step.

    Returns the report on the model's blocks.
    """

    def check(make, batches, mode="function", signature=None, tolerance=2e-5, **options):
        found = []
        for is_tiled in (True, False):
            keras.utils.set_random_seed(0)
            model = make()
            model(tf.nest.map_structure(tf.constant, batches[0]))
            if is_tiled:
                bb.enable_recomputation(model, granularity="tiled", **{"tile_size": 4} | options)
            found.append(_steps(model, batches, mode, signature))
            report = bb.recomputation_report(model) if is_tiled else report  # noqa: F821
        for ours, plain in zip(*found, strict=True):
            assert_same(ours, plain, tolerance)
        return report

    return check


@pytest.fixture
def computed_scores(uncompiled, monkeypatch):
    """Has the `count` of scores in forward passes by tiles of keys, and the tiles' `shapes`."""
    scores = types.SimpleNamespace(count=tf.Variable(0.0), shapes=[])
    with_keys = OnlineSoftmaxPasses._with_keys

    def counted(passes, whole, window, place, *others):
        scores.shapes.append([size for _, size in place.spans.values()])
        added = scores.count.assign_add(tf.cast(tf.reduce_prod(scores.shapes[-1]), tf.float32))
        with tf.control_dependencies([added]):
            return with_keys(passes, whole, window, place, *others)

    monkeypatch.setattr(OnlineSoftmaxPasses, "_with_keys", counted)
    return scores
