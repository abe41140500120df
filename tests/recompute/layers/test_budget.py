"""A budget for the whole step, the plain call's choice of regions, and what the report says."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.blocks.schedule import Group, LayerPlan, Step
from bigbird_ckpt.recompute.planning import planner
from bigbird_ckpt.recompute.planning.cost_model import BlockCosts, Workload
from bigbird_ckpt.recompute.planning.step_reports import plan_lines
from bigbird_ckpt.recompute.runtime.memory import step_memory

MIB = 2**20
X = np.random.default_rng(0).normal(size=(10, 512, 8)).astype("float32")


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = layers.Dense(256, "tanh"), layers.Dense(8)
        self.dropout = layers.Dropout(0.1, seed=1)

    def call(self, x):
        return x + self.dropout(self.down(self.up(x)))


class Stack(layers.Layer):
    def __init__(self, count, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [Block() for _ in range(count)]

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def network(count=8):
    keras.utils.set_random_seed(0)
    inputs = keras.Input([None, 8])
    x = layers.BatchNormalization()(layers.Dense(8)(inputs))
    model = keras.Model(inputs, layers.Dense(8)(Stack(count)(x)))
    model.compile("sgd", "mse", metrics=["mae"])
    return model


class AutoEncoder(keras.Model):
    def __init__(self):
        keras.utils.set_random_seed(0)
        super().__init__()
        self.encoder, self.decoder = (
            keras.Sequential([keras.Input([None, 8]), *(layers.Dense(n, "tanh") for n in widths)])
            for widths in [(128, 8) * 4] * 2
        )
        self.compile("sgd")

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.decoder(self.encoder(x)) - x) ** 2)
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"loss": loss}


def memory_of(model):
    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x, training=True) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    x = tf.constant(X)
    return step_memory(lambda: step(x))


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
def test_a_budget_holds_in_a_loop_of_ones_own_and_so_does_the_smallest():
    model = network()
    bb.enable_recomputation(model, memory_budget="24MiB")
    assert memory_of(model) <= 24 * MIB < memory_of(network())
    with pytest.raises(bb.BudgetError, match="Raise memory_budget") as refusal:
        bb.enable_recomputation(model, memory_budget="1KiB", sample=X)
    bb.enable_recomputation(model, memory_budget=refusal.value.smallest)
    assert memory_of(model) <= refusal.value.smallest < 12 * MIB


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
def test_fit_with_a_smaller_last_batch_and_varying_lengths_trains_the_same(assert_same, tmp_path):
    batches = [X[:, :16], X, X[:, :300], X[:3]]
    data = tf.data.Dataset.from_generator(
        lambda: ((x, x) for x in batches), output_signature=(tf.TensorSpec([None, None, 8]),) * 2
    )
    plain, ours = network(), network()
    bb.enable_recomputation(ours, memory_budget="24MiB")
    histories = [model.fit(data, verbose=0, shuffle=False).history for model in (ours, plain)]
    assert_same([histories[0], ours.get_weights()], [histories[1], plain.get_weights()])
    step = bb.recomputation_report(ours).step
    assert step.memory <= 24 * MIB < step.plain_memory and "Largest at the peak" in str(step)
    ours.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Stack": Stack})
    assert type(loaded) is type(ours)


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("way", [{}, {"granularity": "tiled"}, {"memory_budget": "16MiB"}], ids=str)
def test_a_model_with_only_a_train_step_saves_and_is_checked(way):
    model = AutoEncoder()
    bb.enable_recomputation(model, **way)
    report = bb.check_recomputation(model, X)
    assert report.ok and report.recomputed_bytes < 0.7 * report.plain_bytes, report


@pytest.mark.parametrize("budget", ["lots", 0, -5, "700"])
def test_a_bad_budget_is_refused_in_pythons_terms(budget):
    with pytest.raises(ValueError, match="^memory_budget must be 'auto'"):
        bb.enable_recomputation(keras.Sequential([layers.Dense(1)]), memory_budget=budget)


def test_the_plain_call_looks_into_a_stack_and_the_report_names_what_is_held():
    model = network(3)
    assert bb.enable_recomputation(model, granularity="full") == [model]
    step = bb.recomputation_report(model, X).step
    assert step.memory < step.plain_memory and "recomputed" in step.plan[0]
    assert "block" in step.largest[0].layer and step.largest[0].size >= X.size // 8 * 256 * 4


class Unruly(layers.Layer):
    """Its branch stops it from being tiled, and its NumPy number from being replayed."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.block = fault, Block()

    def call(self, x):
        if self.fault == "branch":
            return self.block(tf.cond(x[0, 0, 0] > 0, lambda: x, lambda: -x))
        return self.block(x * np.random.uniform())


@pytest.mark.parametrize(("fault", "granularity"), [("branch", "tiled"), ("numpy", "full")])
def test_a_block_falls_back_to_the_blocks_inside(fault, granularity, uncompiled, assert_same):
    def gradients(recomputes):
        keras.utils.set_random_seed(0)
        layer_class = bb.add_gradient_recomputation(Unruly, granularity) if recomputes else Unruly
        layer, x = layer_class(fault), tf.constant(X[:2, :8])
        layer(x)
        np.random.seed(0)
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
        return layer, tape.gradient(y, layer.trainable_weights)

    with pytest.warns(UserWarning, match="because"):
        layer, ours = gradients(True)
    assert_same(ours, gradients(False)[1])
    expected = ["full", "tiled"] if fault == "branch" else ["parts"]
    assert sorted(report.granularity for report in bb.recomputation_report(layer)) == expected


def test_each_block_of_a_class_is_judged_by_what_it_holds():
    noisy = layers.Lambda(lambda x: x * np.random.uniform())
    blocks = [keras.Sequential([first, Block()]) for first in (layers.Identity(), noisy)]
    blocks.append(keras.Sequential([layers.Lambda(tf.sin), Block()]))
    model = keras.Sequential([keras.Input([8, 8]), *blocks])
    bb.enable_recomputation(model, blocks)
    with pytest.warns(UserWarning, match="only the blocks inside"), tf.GradientTape() as tape:
        y = model(X[:2, :8], training=True)
    assert all(g is not None for g in tape.gradient(y, model.trainable_weights))
    assert [report.name for report in bb.recomputation_report(model)] == [
        f"layer {blocks[1].name!r}"
    ]


class Scaled(Block):
    def __init__(self):
        super().__init__()
        self.order = tf.Variable(np.arange(8)[::-1], trainable=False)
        self.scales = tf.Variable(np.arange(8, dtype="float32"))

    def call(self, x):
        return super().call(x) * tf.gather(self.scales, self.order)


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_tiles_go_through_tf_variables_that_are_only_read(compiled, uncompiled, assert_same):
    layer, x = Scaled(), tf.constant(X[:2, :8])
    tiled = bb.Tiled(layer, 4)

    def gradients(call):
        with tf.GradientTape() as tape:
            y = call(x)
        return tf.convert_to_tensor(tape.gradient(y, layer.scales))

    assert_same(gradients(layer), compiled(lambda: gradients(tiled))())
    assert [report.granularity for report in bb.recomputation_report(layer)] == ["tiled"]


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
def test_a_budget_tiles_a_wide_head_and_its_loss():
    model = keras.Sequential([keras.Input([512, 8]), Block(), layers.Dense(2048)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    bb.enable_recomputation(model, memory_budget="40MiB")
    report = bb.check_recomputation(model, X, np.ones([10, 512], "int32"))
    assert report.ok and report.recomputed_bytes <= 40 * MIB < report.plain_bytes, report


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
def test_a_block_that_holds_a_small_table_of_positions_is_planned_too():
    class Positioned(Block):
        def __init__(self):
            super().__init__()
            self.positions = layers.Embedding(4, 8)

        def call(self, x):
            return super().call(x + self.positions(tf.range(tf.shape(x)[1]) % 4))

    model = keras.Sequential([keras.Input([512, 8]), *(Positioned() for _ in range(8))])
    plain = memory_of(model)
    bb.enable_recomputation(model, memory_budget="24MiB")
    assert memory_of(model) <= 24 * MIB < plain


def test_the_report_names_a_group_and_what_is_recomputed_inside_it():
    workload = Workload([BlockCosts(f"layer '{name}'", None) for name in "abcd"])
    plain, full = LayerPlan(), LayerPlan("full")
    nodes = [Group((Step(0, full), Step(1, plain), Step(2, plain))), Step(3, plain)]
    assert list(plan_lines(workload, nodes)) == [
        "layers 'a' to 'c', in 3 blocks: recomputed together",
        "  layer 'a': recomputed whole",
        "layer 'd': not recomputed",
    ]


def test_planning_takes_nothing_from_an_iterator_or_a_random_stream(monkeypatch):
    items = iter(tf.data.Dataset.range(99, output_type=tf.float32))
    noise = tf.random.Generator.from_seed(0)

    class Reading(Block):
        def call(self, x):
            return super().call(x) + 0 * noise.normal([])

    class Stepping(keras.Sequential):
        def train_step(self, data):
            logs = super().train_step((data[0] + 0 * (item := next(items)), data[1]))
            return logs | {"item": item, "draw": self.stream.random()}

    monkeypatch.setattr(planner, "_CLEARLY", 100)  # so that each plan would get its trial
    model = Stepping([keras.Input([None, 8]), Reading(), layers.Dense(8, kernel_regularizer="l2")])
    model.stream = np.random.default_rng(0)
    model.compile("sgd", "mse")
    bb.enable_recomputation(model, memory_budget="20MiB")
    history = model.fit(X[:1, :64], X[:1, :64], verbose=0).history
    assert history["item"] == [0]
    assert history["draw"] == pytest.approx([np.random.default_rng(0).random()])
    once = tf.random.Generator.from_seed(0)
    once.normal([])
    assert noise.state.numpy().tolist() == once.state.numpy().tolist()
