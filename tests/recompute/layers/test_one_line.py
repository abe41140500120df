"""The one line: it plans from sizes, changes no result, and says when it can save nothing."""

import logging
import operator
import queue
import threading
import types
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.runtime.memory import step_memory

from .forms import FORMS, MIB, Attending, Convolving, built, inputs, memory_of, stepper

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have a `build..` method")


@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize(
    "piece, depth, shape, share",
    [
        pytest.param(Convolving, 9, (8, 4096), 0.5, marks=pytest.mark.promise),
        pytest.param(Attending, 3, (2, 1024), 0.1, marks=pytest.mark.slow),
    ],
)
def test_every_form_of_a_model_takes_the_same_memory(piece, depth, shape, share):
    x, sizes = inputs(*shape), []
    for form in FORMS:
        bb.enable_recomputation(model := built(form, piece, depth))
        sizes.append(memory_of(model, x))
    assert max(sizes) <= 1.1 * min(sizes) <= 1.1 * share * memory_of(built("flat", piece, depth), x)


class Mode:
    scale = 1.0


SHELF = []


class Shelving(layers.Layer):
    def call(self, x):
        SHELF.append(tf.sin(x))
        return tf.tanh(SHELF[-1])


class Scaling(layers.Layer):
    def call(self, x):
        return tf.tanh(x * Mode.scale)


def in_a_mode(self, x):
    Mode.scale = 3.0
    y = self.scaling(x)
    Mode.scale = 1.0
    return y


def with_a_loss(self, x):
    self.add_loss(tf.reduce_mean(x**2))
    return x


def counting(self, x):
    self.count += 1
    return x * self.count


def with_state(self, x):
    self.mean.assign(0.5 * self.mean + tf.reduce_mean(x))
    return x - self.mean


def reversing(self, x):
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda grad: -grad))(x)


def with_a_tape(self, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = self.scaling(x)
    return tape.gradient(y, x)


def reading_losses(self, x):
    self.add_loss(tf.reduce_mean(x**2))
    return x / sum(self.losses)


def through_a_list(self, x):
    return self.shelving(x) * SHELF.pop()


def through_an_object(self, x):
    self.notes.calls += 1
    return x / self.notes.calls


GENERATOR, CALLS, TALLY = np.random.default_rng(0), 0, {"calls": 0}


def counting_globally(self, x):
    global CALLS
    CALLS += 1
    return x / CALLS


def through_a_dictionary(self, x):
    TALLY["calls"] += 1
    return x / TALLY["calls"]


def through_its_class(self, x):
    type(self).calls += 1
    return x / self.calls


def counting_in_a_closure():
    calls = 0

    def glue(self, x):
        nonlocal calls
        calls += 1
        return x / calls

    return glue


def checking(self, x):
    return tf.debugging.assert_all_finite(x, "x")


# What a model's own code does between its layers.
GLUE = {
    "a random op": lambda self, x: x + tf.random.normal(tf.shape(x)),
    "Keras' dropout": lambda self, x: keras.random.dropout(x, 0.2, seed=self.seeds),
    "NumPy's stream": lambda self, x: x * np.random.uniform(),
    "a layer for one use": lambda self, x: layers.Add()([x, layers.ReLU()(x)]),
    "a look-up": lambda self, x: x + tf.gather(self.table, tf.range(tf.shape(x)[1]) % 3),
    "a branch": lambda self, x: tf.cond(x[0, 0, 0] > 0, lambda: x, lambda: -x),
    "an added loss": with_a_loss,
    "a Python counter": counting,
    "a weight that it assigns": with_state,
    "a custom gradient": reversing,
    "a tape": with_a_tape,
    "Keras' global seeds": lambda self, x: x + keras.random.normal(x.shape),
    "a weight that a layer assigns": lambda self, x: self.normalized(x, training=True),
    "a check": checking,
    "a function that assigns": lambda self, x: self.traced(x),
    "the losses so far": reading_losses,
    "a global list": through_a_list,
    "an object of its own": through_an_object,
}
SHARED_STATE = {
    "a global generator": lambda self, x: x * GENERATOR.uniform(),
    "a global counter": counting_globally,
    "a global dictionary": through_a_dictionary,
    "a counter in its class": through_its_class,
    "an enclosing counter": None,
}
GLUE |= SHARED_STATE

# These keep a region from holding that code.
UNCUT = {"NumPy's stream", "a branch", "a Python counter", "a tape", "the losses so far"}
UNCUT |= {"a global list", "an object of its own", "a function that assigns", *SHARED_STATE}


class Glued(keras.Model):
    def __init__(self, glue):
        global GENERATOR, CALLS
        GENERATOR, CALLS, TALLY["calls"], Glued.calls = np.random.default_rng(0), 0, 0, 0
        keras.utils.set_random_seed(0)
        super().__init__()
        self.glue, self.count, self.scaling = glue or counting_in_a_closure(), 0, Scaling()
        self.shelving, self.notes = Shelving(), types.SimpleNamespace(calls=0)
        self.normalized = layers.SpectralNormalization(layers.Dense(8))
        self.normalized.build([None, None, 8])
        self.seeds = keras.random.SeedGenerator(1)
        self.mean = self.add_weight(shape=(), trainable=False)
        self.table = self.add_weight(shape=(3, 8))
        self.stack = [layers.Dense(8, "gelu") for _ in range(6)]

    traced = tf.function(with_state)

    def call(self, x):
        for number, layer in enumerate(self.stack):
            x = layer(self.glue(self, x) if number % 3 == 1 else x)
        return x


@pytest.mark.promise
@pytest.mark.parametrize("glue", GLUE)
def test_a_models_own_code_gives_the_same_training(glue, assert_same, replays, recwarn):
    def trained(enable):
        model, x = Glued(GLUE[glue]), inputs(4, 16)
        model(x)
        model.compile("sgd", "mse")
        enable(model)
        losses = [model.train_on_batch(x, x) for _ in range(2)]
        return losses, model.count, [v.numpy() for v in model.variables]

    assert_same(trained(bb.enable_recomputation), trained(lambda model: None))
    told = [str(w.message) for w in recwarn if "ecomput" in str(w.message)]
    if glue in UNCUT:
        assert all("Move that into a small layer" in message for message in told)
        assert replays or told
    else:
        assert replays and not told


def test_planning_leaves_alone_what_another_thread_draws():
    drawn = queue.Queue()

    def loading(self, x):
        thread = threading.Thread(target=lambda: drawn.put(np.random.uniform()))
        thread.start()
        thread.join()
        return x

    model, x = Glued(loading), inputs(4, 16)
    model(x)
    bb.enable_recomputation(model)
    stepper(model)(x)
    assert len(set(drawn.queue)) == drawn.qsize() > 4


def test_planning_leaves_alone_a_generator_that_no_step_uses():
    stream, drawn = np.random.default_rng(0), queue.Queue()

    class Loading(Glued):
        def next_batch(self):
            drawn.put(stream.uniform())

    def loading(self, x):  # It stands for a data loader's thread, which runs at any time.
        threading.Thread(target=operator.methodcaller("next_batch"), args=[self]).run()
        return x

    model, x = Loading(loading), inputs(4, 16)
    model(x)
    bb.enable_recomputation(model)
    stepper(model)(x)
    assert len(set(drawn.queue)) == drawn.qsize() > 4


def test_a_layer_is_never_called_without_the_mode_that_its_caller_sets():
    model, x = Glued(in_a_mode), inputs(4, 16)
    model(x)
    bb.enable_recomputation(model)
    with pytest.raises(bb.RecomputeError, match="layer 'scaling.*computed something else"):
        stepper(model)(x)


@pytest.mark.parametrize("form", FORMS)
def test_eager_steps_on_arrays_of_several_lengths(form, assert_same, replays):
    def results(enable):
        enable(model := built(form, Convolving, 4))
        step, x = stepper(model).python_function, inputs(2, 200).numpy()
        x2 = x.copy()
        x2[0, 100] += 1  # in a place that the array's text leaves out
        return [step(batch) for batch in (x, x2, x[:, :9])]

    assert_same(results(bb.enable_recomputation), results(lambda model: None))
    assert replays


def test_an_eager_step_has_regions_inside_a_subclassed_call():
    plans = []
    for form in ("flat", "subclassed"):
        bb.enable_recomputation(model := built(form, Convolving, 9))
        stepper(model).python_function(inputs(2, 200))
        plans.append(bb.recomputation_report(model).step.estimate)
    assert plans[1] <= 1.1 * plans[0]


def test_an_unknown_length_is_taken_to_be_long(assert_same):
    signature, x = [tf.TensorSpec([None, None, 8])], inputs(2, 9)
    bb.enable_recomputation(model := built("subclassed", Attending, 1))
    plain = stepper(built("subclassed", Attending, 1), input_signature=signature)
    assert_same(stepper(model, input_signature=signature)(x), plain(x))
    assert [block.attentions for block in bb.recomputation_report(model)] == [1]


def test_a_model_that_cannot_be_traced_has_its_blocks_recomputed(count_replays):
    class Looking(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [keras.Sequential([layers.Dense(8, "gelu")]) for _ in range(3)]

        def call(self, x):
            for block in self.blocks:
                x = block(x / abs(x.numpy()).max())
            return x

    model = Looking()
    model.built = True
    model(inputs(2))
    bb.enable_recomputation(model)
    with pytest.warns(UserWarning, match="cannot be traced .*numpy"):
        assert count_replays(model, inputs(2)) == 3


def recurrent():
    model = keras.Sequential(
        [keras.Input([200, 8]), layers.LSTM(32, name="memory"), layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    return model, inputs(16, 200), tf.ones([16, 1])


def test_what_would_save_nothing_runs_plainly_and_is_named_once(replays):
    model, x, y = recurrent()
    bb.enable_recomputation(model)
    with warnings.catch_warnings(record=True, action="always") as given:
        for size in (8, 16):
            model.train_on_batch(x[:size], y[:size])
    (message,) = (str(w.message) for w in given if "Recomputation" in str(w.message))
    assert "layer 'memory'" in message and "gradient_accumulation_steps" in message
    assert not replays


@pytest.mark.xdist_group("memory")
def test_the_report_counts_the_steps_of_a_recurrent_layer():
    model, x, y = recurrent()
    step = bb.recomputation_report(model, x, y).step
    taken = step_memory(lambda: model.train_on_batch(x, y))
    assert (
        0.7 * taken
        < min(step.estimate, step.memory)
        <= max(step.estimate, step.memory)
        < 1.3 * taken
    )


def penalty(model, x):
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = model(tf.concat([x, x], 1), training=True)
        loss = tf.reduce_mean(inner.gradient(y, x) ** 2)
    return outer.gradient(loss, model.trainable_weights)


@pytest.mark.parametrize("granularity", [None, "full", "tiled"])
def test_a_call_whose_gradient_is_differentiated_runs_plainly(granularity, recomputations):
    class Penalized(keras.Model):
        def train_step(self, data):
            self.optimizer.apply(penalty(self.net, data[0]), self.net.trainable_weights)
            return {}

    model = Penalized()
    model.net, model.built = built("flat", Convolving, 4), True
    model.compile("sgd")
    bb.enable_recomputation(model, granularity=granularity)
    for step in (model.train_on_batch, tf.function(lambda x: penalty(model.net, x))):
        with pytest.warns(UserWarning, match="its gradients are differentiated"):
            step(inputs(4, 512))
    assert not recomputations


def test_the_two_tapes_of_a_gan_are_no_second_derivative(replays):
    first, second = built("flat", Convolving, 1), built("flat", Convolving, 4)
    bb.enable_recomputation(second)

    @tf.function
    def step(x):
        with tf.GradientTape() as one, tf.GradientTape() as other:
            y = second(first(x), training=True)
        return one.gradient(y, first.trainable_weights), other.gradient(y, second.trainable_weights)

    step.get_concrete_function(inputs(2, 64))
    assert replays


def test_a_gradient_by_features_that_the_model_returns_is_whole(assert_same):
    def slope(enable):
        keras.utils.set_random_seed(0)
        x = given = keras.Input([8])
        tensors = [x := layers.Dense(8, "gelu")(x) for _ in range(8)]
        enable(model := keras.Model(given, [tensors[2], x]))
        with tf.GradientTape() as tape:
            features, y = model(inputs(64), training=True)
        return tape.gradient(y, features)

    assert_same(slope(bb.enable_recomputation), slope(lambda model: None))


def test_a_saved_model_plans_again(tmp_path, count_replays):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([8]), *(layers.Dense(8, "gelu") for _ in range(6))])
    bb.enable_recomputation(model)
    expected = count_replays(model, inputs(64))
    model.save(tmp_path / "model.keras")
    copies = keras.saving.load_model(tmp_path / "model.keras"), keras.models.clone_model(model)
    assert [count_replays(copy, inputs(64)) for copy in copies] == [expected] * 2 and expected


def test_the_report_and_the_log_show_the_loops(uncompiled, caplog):
    bb.enable_recomputation(model := built("nested", Attending, 1), granularity="tiled")
    with caplog.at_level(logging.DEBUG, "bigbird_ckpt"):
        report = bb.recomputation_report(model, inputs(2, 16))
    assert "computes attention" in report.loops() and "The plan for" in caplog.text
    assert "in tiles" in str(report) and report.step.memory < MIB


class Module(tf.Module):
    """Makes its variables when it is first called, as Sonnet's modules do."""

    kernel = None

    def __call__(self, x):
        if self.kernel is None:
            self.kernel = tf.Variable(tf.random.stateless_normal([8, 8], [1, 2]) / 4)
        return tf.nn.softmax(tf.matmul(x @ self.kernel, x, transpose_b=True)) @ x


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_any_function_can_be_tiled(compiled, uncompiled, assert_same):
    def gradients(module, call):
        def step(x):
            with tf.GradientTape() as tape:
                y = call(x)
            return y, tape.gradient(y, module.kernel)

        step = compiled(step)
        return [step(inputs(2, 12)) for _ in range(2)]

    module, plain = Module(), Module()
    tiled = bb.recompute_grad(module, granularity="tiled", tile_size=4)
    assert_same(gradients(module, tiled), gradients(plain, plain))
    assert [block.attentions for block in bb.recomputation_report(tiled)] == [1]
    with pytest.raises(TypeError, match="recompute_grad.*tiled"):
        bb.enable_recomputation(module)


def test_an_input_may_be_a_variable(replays):
    bb.enable_recomputation(model := built("flat", Convolving, 4))
    image = tf.Variable(inputs(2, 200))

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            y = model(image, training=True)
        return tape.gradient(y, image)

    assert step() is not None and replays


def test_a_counter_of_steps_is_not_planned_for_again_and_again(caplog):
    model, x = Glued(lambda self, x: x * float(self.count >= 0)), inputs(4, 16)
    model(x)
    bb.enable_recomputation(model)
    with caplog.at_level(logging.DEBUG, "bigbird_ckpt"):
        for model.count in range(6):  # noqa: B020
            stepper(model).python_function(x)
    assert 1 < caplog.text.count("The plan for") <= 3


def test_the_report_says_which_batch_it_is_for():
    bb.enable_recomputation(model := built("flat", Convolving, 4))
    stepper(model, input_signature=[tf.TensorSpec([None, None, 8])])(x := inputs(2, 200))
    guessed, given = (bb.recomputation_report(model, *batch).step for batch in ([], [x]))
    assert guessed.measured is None and "for a batch of shape 32 x 2048 x 8" in str(guessed)
    assert given.shapes == ((2, 200, 8),) and given.measured < guessed.memory / 10
