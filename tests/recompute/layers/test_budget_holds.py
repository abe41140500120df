"""A budget holds, or is refused, whatever the step does."""

import keras
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.runtime import memory
from bigbird_ckpt.recompute.runtime.memory import step_memory

from .forms import MIB, Convolving, built, inputs, memory_of

pytestmark = pytest.mark.xdist_group("memory")
X = inputs(16, 4096)  # 2 MiB


@pytest.mark.promise
def test_it_holds_after_unfreezing():
    model = built("flat", Convolving, 9)
    plain = memory_of(model, X)
    for layer in model.layers[:-4]:
        layer.trainable = False
    bb.enable_recomputation(model, memory_budget="36MiB")
    assert memory_of(model, X) <= 36 * MIB
    model.trainable = True
    assert memory_of(model, X) <= 36 * MIB < plain


@pytest.mark.slow
def test_it_holds_over_three_calls_in_a_loop():
    plain = memory_of(model := built("flat", Convolving, 6), X, 3)
    bb.enable_recomputation(model, memory_budget="64MiB")
    assert memory_of(model, X, 3) <= 64 * MIB < plain / 1.5


@pytest.mark.slow
def test_it_holds_in_a_step_that_xla_compiles():
    plain = memory_of(model := built("flat", Convolving, 12), X, jit_compile=True)
    bb.enable_recomputation(model, memory_budget="40MiB")
    assert memory_of(model, X, jit_compile=True) <= 40 * MIB < plain


@pytest.mark.slow
def test_the_steps_of_recurrent_layers_count():
    stack = [layers.LSTM(32, return_sequences=True) for _ in range(4)]
    model, x = keras.Sequential([keras.Input([None, 8]), *stack]), inputs(32, 256)
    plain = memory_of(model, x)
    bb.enable_recomputation(model, memory_budget="26MiB")
    assert memory_of(model, x) <= 26 * MIB < plain
    with pytest.raises(bb.BudgetError):
        bb.enable_recomputation(model, memory_budget="1MiB", sample=x)


def test_a_refusal_in_a_loop_of_ones_own_names_the_smallest_budget():
    bb.enable_recomputation(model := built("flat", Convolving, 1), memory_budget="1KiB")
    with pytest.raises(bb.BudgetError) as refusal:
        memory_of(model, X[:2])
    assert f"would is {refusal.value.smallest // MIB}MiB" in str(refusal.value)


def test_a_stateful_recurrent_layer_is_planned():
    recurrent = layers.LSTM(4, stateful=True)
    model = keras.Sequential([keras.Input([6, 8], batch_size=2), recurrent])
    bb.enable_recomputation(model, memory_budget="1GiB", sample=inputs(2, 6))
    assert not any(state.numpy().any() for state in recurrent.states)


@pytest.mark.slow
def test_a_step_may_take_a_gradient_by_its_inputs(assert_same):
    class Adversarial(keras.Model):
        def slopes(self, x, sources):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.reduce_mean(tf.sin(self.net(x, training=True)))
            return tape.gradient(loss, sources)

        def train_step(self, data):
            x, weights = data[0], self.trainable_weights
            self.optimizer.apply(self.slopes(x + 100 * self.slopes(x, x), weights), weights)
            return {}

    plain, ours = models = Adversarial(), Adversarial()
    for model in models:
        model.net, model.built = built("flat", Convolving, 9), True
        model.compile("sgd")
    bb.enable_recomputation(ours, memory_budget="36MiB")
    for model in models:
        model.train_on_batch(X)
    assert_same(ours.get_weights(), plain.get_weights())
    assert (
        step_memory(lambda: ours.train_on_batch(X))
        <= 36 * MIB
        < step_memory(lambda: plain.train_on_batch(X))
    )


@pytest.mark.slow
def test_without_an_allocators_count_the_graphs_decide(monkeypatch):
    plain = memory_of(model := built("flat", Convolving, 9), X)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "_is_counted", lambda _: False)
        patch.setattr(memory.heap, "_glibc", lambda: None)
        bb.enable_recomputation(model, memory_budget="36MiB", sample=X)
        report = bb.check_recomputation(model, X)
    assert memory_of(model, X) <= 36 * MIB < plain
    assert 0.6 * plain < report.plain_bytes < 1.4 * plain


class Varying(keras.Model):
    """Runs its first `depth` blocks on the positions that `select` keeps."""

    def __init__(self, select=lambda x: x):
        super().__init__()
        self.select, self.depth = select, 4
        self.blocks = [
            keras.Sequential([layers.Dense(32, "gelu"), layers.Dense(8)]) for _ in range(4)
        ]

    def call(self, x):
        x = self.select(x)
        for block in self.blocks[: self.depth]:
            x = x + block(x)
        return x


@pytest.mark.parametrize(
    "select",
    [
        lambda x: x[:, : tf.reduce_max(tf.reduce_sum(tf.cast(x[..., 0] < 9, tf.int32), 1))],
        pytest.param(lambda x: tf.boolean_mask(x, x[..., 0] < 9), marks=pytest.mark.slow),
    ],
    ids=["trimmed", "masked"],
)
def test_it_holds_where_sizes_depend_on_the_data(select):
    """The batch that it is planned on keeps next to no position."""
    (model := Varying(select))(X[:1, :4])
    plain = memory_of(model, X)
    bb.enable_recomputation(model, memory_budget="70MiB", sample=X + 12)
    assert memory_of(model, X) <= 70 * MIB < plain / 1.3


@pytest.mark.slow
def test_it_holds_after_the_model_has_grown():
    (model := Varying())(X[:1, :4])
    plain, model.depth = memory_of(model, X), 1
    bb.enable_recomputation(model, memory_budget="70MiB", sample=X)
    model.depth = 4
    assert memory_of(model, X) <= 70 * MIB < plain / 1.3


def test_one_tape_around_a_loop_is_refused_and_one_inside_it_is_not():
    bb.enable_recomputation(model := built("flat", Convolving, 1), memory_budget="1GiB")

    def rolled_out(x):
        return tf.while_loop(
            lambda i, _: i < 3, lambda i, x: (i + 1, model(x, training=True)), (0, x)
        )[1]

    def slope(function, x):
        with tf.GradientTape() as tape:
            y = function(x)
        return tape.gradient(y, model.trainable_weights[0])

    @tf.function
    def each_turn(x):
        return tf.map_fn(lambda x: slope(lambda x: model(x, training=True), x), x[None])

    assert each_turn(inputs(2, 6)).shape[0] == 1
    with pytest.raises(bb.BudgetError, match="Use Python's range"):
        tf.function(slope)(rolled_out, inputs(2, 6))
