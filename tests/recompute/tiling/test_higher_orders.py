"""Second and third derivatives through tiles equal those of the plain model."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import bigbird_ckpt as bb
from bigbird_ckpt.core.encoder import EncoderStack
from bigbird_ckpt.recompute.blocks import running
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan
from bigbird_ckpt.recompute.replay.context import recomputation_switch
from bigbird_ckpt.recompute.replay.offload import offloading
from bigbird_ckpt.recompute.runtime.memory import step_memory
from bigbird_ckpt.recompute.tiling import program_cache
from bigbird_ckpt.recompute.tiling.compiled import CompiledRegion, compiled_region
from bigbird_ckpt.recompute.tiling.higher_orders import UntiledPass

X = np.random.default_rng(0).normal(size=(3, 10, 4)).astype("float32")
IDS = np.random.default_rng(0).integers(0, 5, (3, 10)).astype("int32")
MODES = {
    "eager": lambda f: f,
    "function": lambda f: tf.function(f, autograph=False),
    "jit": lambda f: tf.function(f, autograph=False, jit_compile=True),
    "any shape": lambda f: tf.function(f, [tf.TensorSpec([None, None, 4])], autograph=False),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def total(y):
    return tf.reduce_mean(tf.sin(tf.cast(y, tf.float32) + 1))


def gradient(function, sources):
    with tf.GradientTape() as tape:
        tape.watch(sources)
        value = function()
    return tape.gradient(value, sources)


def penalty(call, x, weights):
    def squared_slope():
        return tf.reduce_sum(gradient(lambda: total(call(x)), x) ** 2)

    return gradient(squared_slope, [x, *weights])


def hessian_product(call, x, weights):
    def along_a_vector():
        grads = [tf.convert_to_tensor(g) for g in gradient(lambda: total(call(x)), weights)]
        vectors = [np.random.default_rng(1).normal(size=w.shape) for w in weights]
        return sum(tf.reduce_sum(g * v) for g, v in zip(grads, vectors, strict=True))

    return gradient(along_a_vector, weights)


def residual(call, x, weights):
    """The loss of a physics-informed network has a second derivative in it."""

    def squared_curvature():
        def slope():
            return tf.reduce_sum(gradient(lambda: total(call(x)), x)[..., 0])

        return tf.reduce_sum((gradient(slope, x) - 0.1 * x) ** 2)

    return gradient(squared_curvature, weights)


def without_tapes(call, x, weights):
    (slope,) = tf.gradients(total(call(x)), x)
    return tf.gradients(tf.reduce_sum(slope**2), [x, *weights])


def around_a_function(call, x, weights):
    return penalty(tf.function(call, autograph=False), x, weights)


def with_the_gradient_in_a_function(call, x, weights):
    slope = tf.function(lambda x: gradient(lambda: total(call(x)), x), autograph=False)
    return gradient(lambda: tf.reduce_sum(slope(x) ** 2), [x, *weights])


def with_the_gradient_in_a_region(call, x, weights):
    slope = bb.recompute_grad(lambda x: gradient(lambda: total(call(x)), x))
    return gradient(lambda: tf.reduce_sum(slope(x) ** 2), [x, *weights])


def in_a_region(call, x, weights):
    return penalty(bb.recompute_grad(call), x, weights)


def in_a_branch(call, x, weights):
    return penalty(lambda x: tf.cond(x[0, 0, 0] < 9, lambda: call(x), lambda: x), x, weights)


def in_a_loop(call, x, weights):
    def twice(x):
        return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, call(y)), (0, x))[1]

    return penalty(twice, x, weights)


def on_one_tape(call, x, weights):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        loss = total(call(x))
        loss += tf.reduce_sum(tape.gradient(loss, x) ** 2)
    return tape.gradient(loss, [x, *weights])


def hessian(call, x, _):
    with tf.GradientTape() as tape:
        tape.watch(x)
        slope = gradient(lambda: total(call(x)), x)[0, 0]
    return [tape.jacobian(slope, x)]


def forward_over_reverse(call, x, _):
    with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
        slope = gradient(lambda: total(call(x)), x)
    return [accumulator.jvp(slope)]


class Block(layers.Layer):
    def __init__(self, **masks):
        super().__init__()
        self.masks, self.attend = masks, layers.MultiHeadAttention(2, 3, dropout=0.2)
        self.norm, self.drop = layers.LayerNormalization(), layers.Dropout(0.2)
        self.expand, self.contract = layers.Dense(8, "gelu"), layers.Dense(4, "tanh")

    def call(self, x):
        x = self.norm(x + self.attend(x, x, **self.masks))
        return self.contract(self.drop(self.expand(x)))


class Lookups(layers.Layer):
    def __init__(self):
        super().__init__()
        self.table = self.add_weight(shape=(5, 4), initializer="glorot_uniform")
        self.dense = layers.Dense(4, "tanh")

    def call(self, x):
        table = ops.convert_to_tensor(self.table)
        return self.dense(x * tf.gather(table, IDS) + tf.gather(table, IDS[:, ::-1]))


def feed_forward():
    parts = [layers.Dense(8, "tanh"), bb.RecomputingDropout(0.3), layers.Dense(4, "tanh")]
    return keras.Sequential(parts)


def quantized():
    block = feed_forward()
    block(X)
    block.layers[0].quantize("int8")
    return block


def adapted():
    block = feed_forward()
    block(X)
    block.layers[0].enable_lora(2)
    block.layers[2].trainable = False
    return block


BLOCKS = {
    "int8": quantized,
    "LoRA": adapted,
    "mixed": lambda: layers.Dense(4, "tanh", dtype="mixed_float16"),
    "convolution": lambda: keras.Sequential([layers.Conv1D(4, 3, activation="tanh"), Block()]),
    "feed-forward": feed_forward,
    "unmasked": Block,
    "causal": lambda: Block(use_causal_mask=True),
    "masked": lambda: Block(attention_mask=tf.sequence_mask([[10], [3], [6]], 10)),
    "lookups": Lookups,
}


def summed(grads):
    """Each order adds its own rows to a table's gradient, so only their sum is the plain one."""
    return [None if g is None else tf.convert_to_tensor(g) for g in grads]


@pytest.fixture
def compare_orders(assert_same, monkeypatch):
    """Checks a derivative of `make(True)` against that of `make(False)`, which has no tiles."""
    replayed, differentiated = [], UntiledPass._differentiated

    def noted(replay, arguments, fixed):
        replayed.append(replay)
        return differentiated(replay, arguments, fixed)

    monkeypatch.setattr(UntiledPass, "_differentiated", noted)

    def check(make, derivative, mode, x=X, tolerance=2e-5):
        def run(is_tiled):
            keras.utils.set_random_seed(0)
            call, weights = make(is_tiled)
            return MODES[mode](lambda x: derivative(call, x, weights))(tf.constant(x))

        ours, plain = run(True), run(False)
        kinds = [[type(g) is tf.IndexedSlices for g in grads] for grads in (ours, plain)]
        assert replayed and kinds[0] == kinds[1]
        assert_same(summed(ours), summed(plain), tolerance)

    program_cache._PROGRAMS.clear()
    compiled_region.cache_clear()
    return check


def wrapped(make_layer, wrap=lambda layer: bb.Tiled(layer, 4)):
    def make(is_tiled):
        layer = make_layer()
        layer(X)
        run = wrap(layer) if is_tiled else layer
        return lambda x: run(x, training=True), [w.value for w in layer.trainable_weights]

    return make


@pytest.mark.parametrize(
    ("block", "derivative", "mode"),
    [
        ("feed-forward", residual, "eager"),
        ("feed-forward", penalty, "jit"),
        ("causal", penalty, "function"),
        ("lookups", hessian_product, "eager"),
        slow("feed-forward", residual, "jit"),
        slow("feed-forward", without_tapes, "function"),
        slow("feed-forward", around_a_function, "eager"),
        slow("feed-forward", around_a_function, "function"),
        slow("feed-forward", with_the_gradient_in_a_function, "eager"),
        slow("feed-forward", with_the_gradient_in_a_region, "eager"),
        slow("feed-forward", with_the_gradient_in_a_region, "function"),
        slow("feed-forward", in_a_region, "eager"),
        slow("feed-forward", in_a_region, "function"),
        slow("feed-forward", hessian, "eager"),
        slow("feed-forward", in_a_branch, "function"),
        slow("feed-forward", on_one_tape, "eager"),
        slow("feed-forward", in_a_loop, "function"),
        slow("int8", penalty, "function"),
        slow("LoRA", penalty, "eager"),
        slow("convolution", penalty, "function"),
        slow("unmasked", hessian_product, "eager"),
        slow("causal", penalty, "any shape"),
        slow("causal", residual, "function"),
        slow("masked", penalty, "eager"),
        slow("masked", hessian_product, "jit"),
        slow("lookups", penalty, "function"),
        slow("lookups", residual, "jit"),
    ],
)
def test_a_traced_block(uncompiled, compare_orders, block, derivative, mode):
    compare_orders(wrapped(BLOCKS[block]), derivative, mode)


@pytest.mark.slow
def test_a_block_whose_loops_are_compiled(compare_orders):
    compare_orders(wrapped(BLOCKS["causal"]), penalty, "function")


@pytest.mark.slow
def test_mixed_precision(uncompiled, compare_orders):
    compare_orders(wrapped(BLOCKS["mixed"]), penalty, "function", tolerance=1e-2)


@pytest.mark.slow
def test_a_block_on_an_accelerator(gpu, uncompiled, compare_orders):
    compare_orders(wrapped(BLOCKS["causal"]), penalty, "function")


@pytest.mark.slow
def test_forward_mode_over_a_gradient(uncompiled, assert_same):
    def run(is_tiled):
        keras.utils.set_random_seed(0)
        call, weights = wrapped(feed_forward)(is_tiled)
        return forward_over_reverse(call, tf.constant(X), weights)

    assert_same(run(True), run(False))


@pytest.mark.parametrize(
    ("block", "mode"),
    [("feed-forward", "function"), slow("causal", "eager"), slow("causal", "jit")],
)
def test_micro_batches(compare_orders, block, mode):
    make = wrapped(BLOCKS[block], lambda layer: bb.Recompute(layer, micro_batch_size=2))
    compare_orders(make, penalty, mode)


def test_a_penalty_on_the_rows_of_a_sparse_gradient(uncompiled, compare_orders):
    def squared_rows(call, x, weights):
        return gradient(
            lambda: tf.linalg.global_norm(gradient(lambda: total(call(x)), weights)), [x, *weights]
        )

    compare_orders(wrapped(Lookups), squared_rows, "function")


PARAMS = {
    "vocab_size": 20,
    "hidden_size": 4,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "max_encoder_length": 64,
    "max_decoder_length": 8,
    "max_position_embeddings": 64,
    "block_size": 4,
    "num_rand_blocks": 1,
    "initializer_range": 0.3,
}
FLAG = {"use_gradient_checkpointing": True}
SELECTIVE = {"recompute_modules": "core_attn,layernorm"}


@pytest.mark.parametrize(
    ("own", "policy", "derivative", "mode"),
    [
        ({"num_hidden_layers": 1, "norm_type": "prenorm"}, FLAG, penalty, "eager"),
        slow({}, FLAG, penalty, "function"),
        slow({"skip_padding": True}, {"recompute_tile_size": 16}, hessian_product, "jit"),
        slow({"attention_rules": "huggingface", "num_hidden_layers": 1}, FLAG, penalty, "eager"),
        slow({"attention_type": "original_full", "skip_padding": True}, FLAG, residual, "eager"),
        slow({"num_hidden_layers": 1}, SELECTIVE, penalty, "function"),
        slow({"num_hidden_layers": 1}, {"recompute_modules": "mlp"}, residual, "eager"),
    ],
    ids=["flag", "shifted norms", "skipped tiles", "own patterns", "full", "selective", "mlp"],
)
def test_bigbirds_encoder(compare_orders, own, policy, derivative, mode):
    x, mask = np.random.default_rng(0).normal(size=(2, 62, 4)), tf.sequence_mask([62, 21], 62)

    def make(is_tiled):
        stack = EncoderStack(PARAMS | own | (policy if is_tiled else {}))
        return lambda x: stack(x, mask, training=True), [w.value for w in stack.trainable_weights]

    compare_orders(make, derivative, mode, x.astype("float32"), 1e-4)


@pytest.mark.slow
def test_bigbirds_decoder_with_its_loss(compare_orders):
    ids = np.random.default_rng(0).integers(1, 20, (2, 64)).astype("int32")

    def make(is_tiled):
        model = bb.TransformerModel(PARAMS | {"num_hidden_layers": 1} | (FLAG if is_tiled else {}))

        def call(ids):
            with recomputation_switch(is_tiled):
                return model.token_losses(ids, ids[:, :7], training=True)

        return call, [w.value for w in model.trainable_weights]

    compare_orders(make, hessian_product, "function", ids, 1e-4)


@pytest.mark.parametrize(
    ("derivative", "mode"),
    [
        (hessian_product, "eager"),
        slow(penalty, "jit"),
        slow(in_a_branch, "function"),
        slow(residual, "function"),
        slow(penalty, "any shape"),
    ],
)
def test_the_vocabulary_loss(compare_orders, derivative, mode):
    def make(is_tiled):
        table, bias = (tf.Variable(tf.random.stateless_normal(s, [0, 1])) for s in ([11, 4], [11]))

        def call(x):
            with recomputation_switch(is_tiled):
                return x * bb.vocabulary_loss(x, table, 2 * IDS, bias, 0.1, tile_size=4)[..., None]

        return call, [table, bias]

    compare_orders(make, derivative, mode)


def cubed():
    region = CompiledRegion(lambda inputs, *_: inputs["a"] ** 2 * inputs["b"])
    return lambda x: region({"a": x, "b": x}, {}, {})


def test_a_tensor_that_is_given_twice(compare_orders):
    compare_orders(lambda is_tiled: (cubed() if is_tiled else lambda x: x**3, []), penalty, "eager")


@pytest.fixture(params=["traced", "by hand"])
def tiled(request, uncompiled):
    """Gives a tiled function, which offloads its input where that lies on a second device."""
    layer, region = feed_forward(), cubed()
    layer(X)

    def call(x, offload=False):
        if request.param == "traced":
            block = running.Block.of(layer)
            return running.run_block(block, LayerPlan("tiled", 4, offload=offload), [x], {}, True)
        with offloading([x] if offload else []):
            return region(x)

    return call


def test_a_first_derivative_replays_nothing_and_keeps_no_input(tiled, monkeypatch):
    def slope(x):
        return gradient(lambda: total(tiled(x)), x)

    monkeypatch.delattr(UntiledPass, "derivative")
    x = tf.constant(X)
    found, held = slope(x), weakref.ref(x)
    del x
    gc.collect()
    assert held() is None and np.any(found)


def test_an_offloaded_input_is_refused(tiled):
    with tf.device("CPU:1"), pytest.raises(bb.RecomputeError, match="Turn off offload"):
        penalty(lambda x: tiled(x, offload=True), tf.identity(X), [])


def test_a_second_derivative_by_the_blocks_own_result_is_refused(tiled):
    x = tf.constant(X)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            loss = total(y := tiled(x))
        slope = inner.gradient(loss, x)
    with pytest.raises(bb.RecomputeError, match="both makes and goes on to use"):
        outer.gradient(slope, y)


def test_an_op_without_a_second_derivative_is_named():
    region = CompiledRegion(lambda inputs, *_: tf.nn.lrn(inputs["x"][None]))
    with pytest.raises(bb.RecomputeError, match="(?s)no derivative of this order.*LRNGrad"):
        penalty(lambda x: region({"x": x}, {}, {}), tf.constant(X), [])


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
def test_a_penalty_holds_one_block_at_a_time():
    def peak(wrap):
        blocks = [keras.Sequential([layers.Dense(512, "tanh"), layers.Dense(4)]) for _ in range(12)]
        model, x = keras.Sequential([wrap(block) for block in blocks]), tf.ones([1, 2048, 4])
        model(x)
        weights = [w.value for w in model.trainable_weights]
        step = tf.function(lambda x: penalty(lambda x: model(x, training=True), x, weights))
        return step_memory(lambda: step(x))

    assert peak(bb.Tiled) < peak(lambda block: block) / 2
