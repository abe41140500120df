"""What each private TensorFlow and Keras name must do. After an upgrade, look here first."""

import ast
import concurrent.futures
import functools
import gc
import pathlib
import re
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt
from bigbird_ckpt.recompute.runtime import hooks, internals

PACKAGE = pathlib.Path(bigbird_ckpt.__file__).parent
INTERNALS = pathlib.Path(internals.__file__)


def parse(path):
    return ast.parse(pathlib.Path(path).read_text(encoding="utf-8"))


def test_every_name_has_a_test():
    names = set(internals.__all__)
    for node in parse(INTERNALS).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            names.update(target.id for target in node.targets)
    tested = {
        node.attr
        for node in ast.walk(parse(__file__))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "internals"
    }
    assert {name for name in names if not name.startswith("_")} - tested == set()


def private_imports(path):
    found = []
    for node in ast.walk(parse(path)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found += [prefix + alias.name for alias in node.names]
    private = ("keras.src", "tensorflow.python", "tensorflow.compiler", "tensorflow.tsl")
    return [name for name in found if name.startswith(private)]


def test_no_other_module_imports_a_private_one():
    assert [path for path in PACKAGE.rglob("*.py") if private_imports(path)] == [INTERNALS]


def private_attributes(path):
    """Lists the private attributes in a module that no module of the package defines."""
    return [
        node.attr
        for node in ast.walk(parse(path))
        if isinstance(node, ast.Attribute)
        and (node.attr == "__internal__" or re.match("_[a-z]", node.attr))
        and node.attr not in names_of_the_package()
    ]


@functools.cache
def names_of_the_package():
    names = {"_asdict", "_replace", "_getframe"}  # Python's own
    for path in set(PACKAGE.rglob("*.py")) - {INTERNALS}:
        for node in ast.walk(parse(path)):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                names.add(getattr(node, "attr", None) or getattr(node, "id", None))
            elif isinstance(node, ast.Dict):  # the body of a class that is made at run time
                names.update(getattr(key, "value", None) for key in node.keys)
    return names


def test_no_other_module_uses_or_overrides_a_private_attribute():
    theirs = {*dir(keras.Model), *dir(keras.optimizers.Adam), *dir(keras.StatelessScope)}
    assert {name for name in theirs & names_of_the_package() if re.match("_[a-z]", name)} == set()
    used = {path: private_attributes(path) for path in PACKAGE.rglob("*.py") if path != INTERNALS}
    assert {path.name: names for path, names in used.items() if names} == {}


def calls(place, action):
    """Lists the arguments with which `action` calls the function at (owner, attribute)."""
    seen = []

    def note(proceed, *args, **kwargs):
        seen.append(args)
        return proceed(*args, **kwargs)

    with hooks.hooked(*place, note):
        action()
    return seen


def traced(function, **options):
    """Returns the Python value that a function gives while it is traced."""
    found = []
    tf.function(lambda: found.append(function()), autograph=False, **options)()
    return found[0]


def small_model():
    inputs = keras.Input([4])
    hidden = layers.Dense(2, name="first")(inputs)
    return keras.Model(inputs, {"y": layers.Dense(1, name="second")(hidden)})


def test_eager_ops_take_the_fast_path(x):
    [args] = calls(internals.EAGER_FAST_PATH, lambda: tf.sin(x))
    assert args[1] == "Sin" and args[3] is x


def test_the_slow_path_gets_tensors(x):
    def decline(*_):
        raise internals.TakeSlowPath

    with hooks.hooked(*internals.EAGER_FAST_PATH, decline):
        [args] = calls(internals.EAGER_EXECUTE, lambda: tf.sin(x))
    assert args[2] == b"Sin" and args[3][0] is x


def test_a_custom_gradient_is_recorded_without_an_op(x):
    constant = tf.custom_gradient(lambda x: (tf.zeros([6, 4]), lambda grad: grad))
    with tf.GradientTape() as tape:
        tape.watch(x)
        seen = calls(internals.RECORD_OPERATION, lambda: constant(x))
    assert any(args[2][0] is x for args in seen)


def test_new_tapes_and_accumulators_are_seen(x):
    def open_both():
        with tf.GradientTape(), tf.autodiff.ForwardAccumulator(x, x):
            pass

    assert len(calls(internals.NEW_TAPE, open_both)) == 1
    assert len(calls(internals.NEW_ACCUMULATOR, open_both)) == 1


def test_a_built_layer_accepts_weights_only_within_the_block():
    layer = keras.layers.Dense(2)
    layer.build((None, 2))
    with internals.accepting_weights(layer):
        layer.add_weight((1,))
    assert len(layer.weights) == 3
    with pytest.raises(ValueError, match="already built"):
        layer.add_weight((1,))


def test_an_eager_random_op_draws_one_seed():
    assert len(calls(internals.EAGER_OP_SEED, lambda: tf.random.normal([]))) == 1


def test_graph_ops_are_created_in_one_place():
    with tf.Graph().as_default() as graph:
        seen = calls((graph, internals.CREATE_OP), lambda: tf.sin(tf.constant(1.0)))
    assert [args[0] for args in seen] == ["Const", "Sin"]


def test_merge_calls_are_seen(strategy):
    def step():
        replica = tf.distribute.get_replica_context()
        [args] = calls((replica, internals.MERGE_CALL), lambda: replica.merge_call(lambda _: 1))
        return len(args)

    assert strategy.experimental_local_results(strategy.run(step))[0] == 3


def test_updated_replica(strategy):
    with strategy.scope():
        variable = tf.Variable(-1)
        strategy.extended.update(variable, lambda own: own.assign(internals.updated_replica()))
    assert [int(own) for own in variable.values] == [0, 1]


def test_leave_gradients_unreduced(strategy):
    with strategy.scope():
        variable, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        optimizer.build([variable])
    internals.leave_gradients_unreduced(optimizer)
    strategy.run(lambda: optimizer.apply([tf.constant(1.0)], [variable]))
    assert [float(own) for own in variable.value.values] == [-1, -1]


def test_functional_models_have_one_class():
    assert isinstance(small_model(), internals.Functional)


def test_a_tape_is_told_in_one_place_to_watch_and_to_stop(x):
    def use():
        with tf.GradientTape() as tape:
            tape.watch(x)

    assert calls(internals.WATCH_ON_TAPE, use)[0][1] is x
    assert len(calls(internals.REMOVE_TAPE, use)) == 1


def test_an_outermost_call_clears_losses(x):
    layer = layers.Identity()
    assert calls(internals.CLEAR_LOSSES, lambda: layer(x))[0][0] is layer


def test_traced_functions_are_called_in_one_place():
    variable = tf.Variable(1.0)
    function = tf.function(lambda: variable * 2)
    function()
    [args] = calls(internals.CALL_FUNCTION, function)
    assert args[0].trainable_variables[0] is variable


def test_retracing_warns_unless_it_is_allowed(caplog):
    def warns(function):
        for length in range(10):
            function(tf.ones([length]))
        return "triggered tf.function retracing" in caplog.text

    allowed = tf.function(lambda x: x + 1, autograph=False)
    internals.allow_retracing(allowed)
    assert not warns(allowed)
    assert warns(tf.function(lambda x: x + 2, autograph=False))


def test_eager_tensor(x):
    assert isinstance(x, internals.EagerTensor)
    assert not traced(lambda: isinstance(x + 1, internals.EagerTensor))


def test_variable_watcher():
    variable = tf.Variable(1.0)
    with internals.VariableWatcher() as watcher:
        variable.read_value()
    assert [v.ref() for v in watcher.watched_variables()] == [variable.ref()]


def test_watch_variable():
    variable = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        internals.watch_variable(variable)
    assert tape.watched_variables()[0] is variable


def test_pausing_and_resuming(x):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        internals.pause_recording()
        hidden, paused = x * 2, internals.is_paused()
        internals.resume_recording()
        shown = x * 2
    assert paused and not internals.is_paused()
    assert tape.gradient(hidden, x) is None and tape.gradient(shown, x) is not None


def test_recording_blocks_nest():
    assert not internals.is_recording()
    with tf.GradientTape():
        with internals.stop_recording():
            with internals.recording():
                assert internals.is_recording()
            assert not internals.is_recording()
        assert internals.is_recording()


def test_is_watched(x):
    with tf.GradientTape() as tape:
        assert not internals.is_watched([x])
        tape.watch(x)
        assert internals.is_watched([x * 2])


def test_is_watched_twice(x):
    with tf.GradientTape() as outer, tf.GradientTape() as inner:
        inner.watch(x)
        assert not internals.is_watched_twice([x])
        outer.watch(x)
        assert internals.is_watched_twice([x])


def test_record_operation(x):
    y = tf.zeros_like(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        internals.record_operation("Tripled", [y], [x], lambda grad: [grad * 3])
    np.testing.assert_array_equal(tape.gradient(y, x), 3)


def test_tensor_ids_rise(x):
    between = internals.next_tensor_id()
    assert internals.tensor_id(x) < between < internals.tensor_id(x + 1)
    assert between < traced(lambda: internals.tensor_id(x + 1))


def test_keras_losses_read_the_noted_logits():
    logits = tf.constant([[30.0, -30.0]])
    assert internals.get_keras_logits(keras.ops.softmax(logits)) is logits
    even = tf.constant([[0.5, 0.5]])
    internals.set_keras_logits(even, logits)
    assert keras.losses.sparse_categorical_crossentropy(tf.constant([1]), even) == 60


def test_op_definition():
    assert internals.op_definition("RandomUniform").is_stateful
    assert internals.op_definition("not_an_op") is None


def test_autograph_follows_the_caller_and_spares_marked_functions():
    def sign(x):
        if x > 0:
            return 1.0
        return -1.0

    converted = internals.unconverted(lambda x: internals.autograph_like_caller()(sign)(x))
    unconverted = internals.unconverted(lambda x: sign(x))
    assert internals.autograph_like_caller()(sign) is sign
    assert tf.function(lambda x: converted(x))(tf.constant(2.0)) == 1
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        tf.function(lambda x: unconverted(x))(tf.constant(2.0))


def test_in_forward_mode(x):
    with tf.autodiff.ForwardAccumulator(x, x):
        assert internals.in_forward_mode()
    assert not internals.in_forward_mode()


def test_current_device():
    def on_second_device():
        with tf.device("CPU:1"):
            return internals.current_device()

    assert on_second_device().endswith("CPU:1") and traced(on_second_device).endswith("CPU:1")
    assert internals.current_device() == ""


def test_in_xla_context():
    assert traced(internals.in_xla_context, jit_compile=True)
    assert not traced(internals.in_xla_context) and not internals.in_xla_context()


def test_optimization_barrier(x):
    function = tf.function(internals.optimization_barrier, jit_compile=True)
    np.testing.assert_array_equal(function(x), x)
    assert "opt-barrier" in function.experimental_get_compiler_ir(x)("hlo")


def test_function_definition(x):
    inner = tf.function(lambda x: tf.sin(x)).get_concrete_function(x)

    def ops():
        inner(x)
        return [node.op for node in internals.function_definition(inner.name.decode()).node_def]

    assert "Sin" in ops() and "Sin" in traced(ops)


def test_variable_dtype():
    handle = tf.Variable(1, dtype=tf.int64).handle
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2]), 0)
    assert internals.variable_dtype(handle) == tf.int64
    assert traced(lambda: internals.variable_dtype(tf.identity(handle))) == tf.int64
    assert internals.variable_dtype(table.resource_handle) is None


def test_unchanged_op_seeds():
    def seeds():
        with internals.unchanged_op_seeds(tf.compat.v1.get_default_graph()):
            inside = tf.compat.v1.get_seed(None)
        return inside, tf.compat.v1.get_seed(None), tf.compat.v1.get_seed(None)

    inside, first, second = traced(seeds)
    assert inside == first != second


def test_in_control_flow():
    seen = []

    def branch():
        seen.append(internals.in_control_flow())
        return 0.0

    traced(lambda: tf.cond(tf.random.normal([]) > 0, branch, branch))
    assert seen == [True, True] and not traced(internals.in_control_flow)


def test_the_loops_around_a_caller():
    seen = []

    def body(i):
        seen.append((bodies := internals.loop_bodies(), internals.in_gradient_of(bodies)))
        return [i + 1]

    traced(lambda: tf.while_loop(lambda i: i < 2, body, [0]))
    ((bodies, is_gradient),) = seen
    assert len(bodies) == 1 and not is_gradient and internals.in_gradient_of(bodies)
    assert not internals.loop_bodies()


def test_a_gradient_handed_to_its_graph_works_and_dies_with_it():
    graphs = []

    def slope():
        x = tf.constant(1.0)
        y = tf.custom_gradient(lambda x: (x + 1, lambda grad: 5 * grad * x))(x)
        internals.hand_gradient_to_graph(y.op)
        graphs.append(weakref.ref(y.graph))
        return tf.gradients(y, x)[0]

    assert tf.function(slope, autograph=False)() == 5
    gc.collect()
    assert graphs[0]() is None


def test_keras_scopes_come_back_as_copies(x):
    variable, saved = keras.Variable(1.0), []

    class Probe(layers.Layer):
        def call(self, x, training=None):
            saved.append(internals.copy_keras_scopes())
            return x

    with keras.StatelessScope([(variable, 2.0)]):
        Probe(dtype="mixed_float16")(x, training=True)
    for _ in range(2):
        with internals.keras_scopes(saved[-1]):
            assert internals.copy_keras_scopes()[1].training is True
            assert variable.value.dtype == tf.float16 and variable.value == 2
            variable.assign(3.0)
    assert variable.value.dtype == tf.float32 and variable.numpy() == 1


def test_stored_value(x):
    variable, dtypes = keras.Variable(1.0), []

    def look(x):
        dtypes[:] = variable.value.dtype, internals.stored_value(variable).dtype
        return x

    layers.Lambda(look, dtype="mixed_float16")(x)
    assert dtypes == [tf.float16, tf.float32]


def test_save_losses():
    layer, first = layers.Identity(), tf.constant(1.0)
    layer.add_loss(first)
    restore = internals.save_losses(layer)
    layer.add_loss(tf.constant(2.0))
    restore()
    assert layer.losses == [first]


def test_graph_operations():
    assert {x.name for x in internals.graph_operations(small_model())} == {"first", "second"}


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_op_maker(compiled, x):
    with internals.FuncGraph("recorded").as_default():
        given = tf.compat.v1.placeholder(tf.float32, [None, 1, 4])
        makers = [internals.op_maker(y.op) for y in (tf.squeeze(given, 1), tf.cast(given, "half"))]

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            squeezed, halved = (make([x[:, None]])[0] for make in makers)
            return squeezed, tape.gradient(halved * 3, x)

    squeezed, slope = compiled(step)(x)
    assert np.array_equal(squeezed, x) and np.all(slope == 3)


def test_op_seed_counts():
    tf.random.set_seed(1)
    with internals.FuncGraph("drawing").as_default() as graph:
        internals.op_seed_counts()[graph] = 7
        assert tf.random.normal([1]).op.inputs[0].op.inputs[0].op.get_attr("seed2") == 7
    assert internals.op_seed_counts()[graph] == 8


def test_variables_followed():
    variable, seen = keras.Variable([2.0]), []
    with internals.VariablesFollowed(seen.append, lambda *update: seen.append(float(update[1][0]))):
        variable.assign(variable * 3)
    assert seen[0] is variable and seen[-1] == 6 and variable.numpy() == [2]


def test_losses_are_read_in_one_place():
    layer = layers.Identity()
    assert calls(internals.READ_LOSSES, lambda: layer.losses)[0][0] is layer


def test_has_value():
    with keras.StatelessScope():
        variable = keras.Variable("zeros", [1])
        assert not internals.has_value(variable)
    assert internals.has_value(variable)


def test_inheriting(x):
    variable, seen = keras.Variable([2.0]), []

    class Outer(layers.Layer):
        def call(self, x):
            with internals.inheriting({"training": True, "autocast": ["float16"]}):
                seen.append(variable.value.dtype)
                y = layers.Dropout(0.999)(x)
            seen.append(variable.value.dtype)
            return y

    assert not np.any(Outer()(x)) and seen[-2:] == [tf.float16, tf.float32]


def test_connected_operations():
    inputs, (left, right, apart) = keras.Input([4]), (layers.ReLU() for _ in range(3))
    apart(inputs)
    layers.Add()([left(inputs), right(inputs)])
    found = internals.connected_operations(left)
    assert right in found and apart not in found and left not in found


def test_sublayers():
    inner = layers.Dense(1)
    middle = layers.TimeDistributed(inner)
    outer = layers.TimeDistributed(middle)
    assert internals.sublayers(outer) == [middle, inner]
    assert internals.sublayers(outer, recursive=False) == [middle]


def test_graph_of():
    model = keras.Sequential([layers.Dense(1)])
    assert internals.graph_of(model) is None
    model.build((None, 4))
    assert internals.graph_of(model).layers[-1] is model.layers[-1]


def test_after_cloning(monkeypatch):
    for name in ("_clone_sequential_model", "_clone_functional_model"):  # to undo it afterwards
        monkeypatch.setattr(internals.cloning, name, getattr(internals.cloning, name))
    seen, model = [], small_model()
    internals.after_cloning(lambda *arguments: seen.append(arguments))
    clone = keras.models.clone_model(model, clone_function=lambda x: layers.ReLU(name=x.name[0]))
    assert seen == [(model, clone, {"first": "f", "second": "s"})]


def test_stand_in_methods():
    layer = type("Dense", (layers.Dense,), internals.stand_in_methods(layers.Dense))(2)
    layer.build((1, 2))
    layer.quantize("int8")
    assert layer.__reduce__()[0] is internals.unpickle
    assert internals.unpickle(*layers.Dense(3).__reduce__()[1]).units == 3


def test_layers_are_built_in_one_place(x):
    layer = layers.Dense(1)
    assert calls(internals.MAYBE_BUILD, lambda: layer(x))[0][0] is layer


def test_in_symbolic_call():
    seen = []

    class Probe(layers.Layer):
        def call(self, x):
            seen.append(internals.in_symbolic_call())
            return x

    Probe()(keras.Input([1]))
    assert seen == [True] and not internals.in_symbolic_call()


def test_a_layers_lists_of_sublayers_are_bookkeeping():
    outer = layers.TimeDistributed(inner := layers.Dense(1))
    lists = {name for name, held in vars(outer).items() if isinstance(held, list) and inner in held}
    assert lists and all(map(internals.is_bookkeeping, lists))


def test_build(x):
    layer = layers.Dense(1)
    internals.build(layer, x)
    assert layer.kernel.shape == (4, 1)


def test_class_config():
    config = internals.class_config(layers.Dense) | {"config": {"units": 1}}
    assert type(keras.saving.deserialize_keras_object(config)) is layers.Dense


def test_unrecorded_symbolic_call():
    layer = layers.Embedding(5, 2, mask_zero=True)
    output = internals.unrecorded_symbolic_call(layer, [keras.Input([3], dtype="int32")], {})
    assert layer.built and output.shape == (None, 3, 2)
    assert internals.get_keras_mask(output).shape == (None, 3)
    with pytest.raises((AttributeError, ValueError), match="never been called"):
        _ = layer.output


def test_masks(x):
    mask = tf.ones([6], tf.bool)
    internals.set_keras_mask(x, mask)
    assert internals.get_keras_mask(layers.ReLU()(x)) is mask


def test_masks_are_read_in_one_place(x):
    assert any(args[0] is x for args in calls(internals.READ_MASK, lambda: layers.ReLU()(x)))


def test_unscoped_layer():
    class Wrapper(internals.UnscopedLayer):
        def call(self, *args):
            return args, internals.current_path()

    given = (np.ones(1), "text", tf.ones(1))
    with keras.name_scope("outer"):
        args, path = Wrapper()(*given)
    assert path == "outer" and args[0] is given[0] and args[1] == "text"


def test_profile(tmp_path):
    with tf.profiler.experimental.Profile(str(tmp_path)):
        tf.ones([2**20])
    (file,) = tmp_path.rglob("*.xplane.pb")
    planes = internals.Profile.FromString(file.read_bytes()).planes
    assert "requested_bytes" in {s.name for plane in planes for s in plane.stat_metadata.values()}


def test_optimized_variables():
    optimizer, weight = keras.optimizers.SGD(), keras.Variable(1.0)
    optimizer.build([weight])
    assert isinstance(optimizer, internals.BaseOptimizer) and "apply" in vars(
        internals.BaseOptimizer
    )
    assert internals.optimized_variables(optimizer)[0] is weight


def test_variable_shape():
    assert internals.variable_shape(tf.Variable(tf.ones([2, 3])).handle) == [2, 3]


def test_function_graph():
    inner = tf.function(lambda x: tf.sin(x))
    graph = tf.function(lambda x: inner(x)).get_concrete_function(tf.ones([2])).graph
    (call,) = (op for op in graph.get_operations() if "Call" in op.type)
    body = internals.function_graph(graph, call.get_attr("f").name)
    assert "Sin" in [op.type for op in body.get_operations()]


def test_auto_name():
    assert [internals.auto_name("OnlyHere") for _ in range(2)] == ["only_here", "only_here_1"]


def test_fixed_randomness():
    def draw():
        return float(tf.random.normal([])), float(keras.random.normal([]))

    def fixed_draw():
        with internals.fixed_randomness():
            return draw()

    expected = float(tf.random.normal([]))
    keras.utils.set_random_seed(0)
    assert fixed_draw() == fixed_draw()
    assert draw()[0] == expected


def test_custom_gradients_pass_through_one_function_in_each_mode(x):
    def body(x):
        return x, lambda grad: grad

    function = tf.custom_gradient(body)
    assert calls(internals.EAGER_CUSTOM_GRADIENT, lambda: function(x))[0][0] is body
    in_graph = calls(internals.GRAPH_CUSTOM_GRADIENT, lambda: traced(lambda: function(x)))
    assert in_graph[0][0] is body


def test_variables_as_tensors():
    variable, graph = keras.Variable(1.0), internals.FuncGraph("test")
    with internals.VariablesAsTensors(graph) as scope, graph.as_default():
        variable.assign_add(2.0)
    assert [(v is variable, x.op.type) for v, x in scope.read] == [(True, "Placeholder")]
    assert [(v is variable, x.op.type) for v, x in scope.updates] == [(True, "AddV2")]
    assert variable.numpy() == 1


def test_a_layer_without_scope_stays_out_of_paths(x):
    class Holder(internals.LayerWithoutScope):
        def call(self, x):
            return dense(x)

    dense = layers.Dense(2, name="inner")
    Holder(name="outer")(x)
    assert dense.kernel.path == "inner/kernel"


def test_an_optimizers_slots():
    adam, weights = keras.optimizers.Adam(), [keras.Variable([0.0]), keras.Variable([0.0])]
    adam.apply([tf.zeros([1]), tf.ones([1])], weights)
    assert internals.slot_index(adam, weights[1]) == 1
    np.testing.assert_allclose(internals.adam_moments(adam, weights[1]), [[0.1], [0.001]], 1e-4)


def test_a_renamed_variable_keeps_its_path():
    variable = keras.Variable(1.0, name="kernel")
    internals.rename_variable(variable, "dense/kernel:0")
    assert (variable.name, variable.path) == ("dense/kernel:0", "kernel")


def test_keras_leaves_the_decay_to_an_optimizer_that_applies_it():
    class Idle(internals.SelfDecayingOptimizer):
        def update_step(self, gradient, variable, learning_rate):
            pass

    optimizer, variables = Idle(0.5, weight_decay=1.0), [keras.Variable(1.0) for _ in range(2)]
    optimizer.exclude_from_weight_decay(variables[:1])
    optimizer.apply([tf.ones([])] * 2, variables)
    assert [float(v) for v in variables] == [1, 1]
    assert [optimizer.is_decayed(v) for v in variables] == [False, True]


def test_keras_layers_multiply_through_two_functions(x):
    assert calls(internals.KERAS_MATMUL, lambda: layers.Dense(2)(x))
    assert calls(internals.KERAS_EINSUM, lambda: layers.EinsumDense("ab,bc->ac", 2)(x))


def test_keras_layers_convolve_through_four_functions():
    kinds = layers.Conv1D, layers.Conv1DTranspose, layers.DepthwiseConv1D, layers.SeparableConv1D
    for function, kind in zip(internals.KERAS_CONVOLUTIONS, kinds, strict=True):
        assert calls(function, functools.partial(kind(1, 1), tf.ones([1, 4, 2])))


def test_whether_onednn_is_used():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x, facts = tf.compat.v1.placeholder("float32", [1, 4, 4, 1]), tf.compat.v1.RunMetadata()
        options = tf.compat.v1.RunOptions(output_partition_graphs=True)
        session.run(
            tf.nn.conv2d(x, tf.ones([2, 2, 1, 1]), 1, "SAME"), {x: np.ones(x.shape)}, options, facts
        )
    assert internals.uses_onednn() == ("_Mkl" in str(facts))


def test_the_compiled_loss():
    model = small_model()
    assert internals.compiled_loss(model) is None
    model.compile(loss="mse")
    assert isinstance(internals.compiled_loss(model), keras.Loss)


def test_dynamic_slices():
    @tf.function(jit_compile=True)
    def doubled(values, corner):
        piece = internals.dynamic_slice(values, corner, [2])
        return internals.dynamic_update_slice(values, 2 * piece, corner)

    assert doubled(tf.range(4), tf.constant([1])).numpy().tolist() == [0, 2, 4, 3]


def test_what_a_layer_inherits(x):
    seen = []

    class Inner(layers.Layer):
        def call(self, x):
            seen.append((internals.model_call(), internals.inherited_arguments()))
            return x

    model = keras.Sequential([keras.Input([4]), Inner(), Inner()])
    seen.clear()
    model(x, training=True), model(x)
    assert seen[0][0] is seen[1][0] is not seen[2][0] and internals.model_call() is None
    assert seen[0][1]["training"] and not seen[2][1].get("training")


def test_layer_attributes_leave_out_the_name():
    first, second = (internals.layer_attributes(layers.Softmax(1, name=n)) for n in "ab")
    assert first == second and first["axis"] == 1


def test_a_tapes_record_can_be_replaced_and_put_back():
    def slopes():
        x, found = tf.constant(3.0), []
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = x * x
        ((state, *_),) = calls(internals.TAPE_GRADIENT, lambda: tape.gradient(y, x))
        for change in (
            lambda: internals.record_operation("Other", [y], [x], lambda grad: [-grad]),
            lambda: internals.record_again(y.op),
        ):
            with internals.recording_on(state):
                change()
            found.append(tape.gradient(y, x))
        return found

    assert list(map(float, tf.function(slopes, autograph=False)())) == [-1, 6]


def test_a_copy_of_a_function_is_traced_anew():
    traces = []
    function = tf.function(lambda: traces.append(1))
    assert calls(internals.CALL_TF_FUNCTION, function) == [(function,)]
    internals.untraced_copy(function)(), function()
    assert len(traces) == 2


def test_readers_can_be_given_a_later_tensor():
    def doubled():
        result = 2 * (old := tf.constant(1.0))
        internals.replace_readers(old, tf.constant(5.0))
        return result

    assert float(tf.function(doubled)()) == 10


def test_a_branch_is_traced_by_one_function_and_captures_through_its_graph(x):
    found = []

    def branch():
        graph = tf.compat.v1.get_default_graph()
        found.append(tf.identity(x).op.inputs[0] is internals.captured_as(graph, x))
        return 0.0

    def either():
        return calls(internals.TRACE_FUNCTION, lambda: tf.cond(tf.constant(True), branch, branch))

    x = tf.zeros([200])  # too large to become a constant
    assert len(traced(either)) == 2 and found == [True, True]


def test_is_bookkeeping():
    assert internals.is_bookkeeping("_inbound_nodes") and not internals.is_bookkeeping("_dropout")
    assert internals.is_bookkeeping("_self_update_uid")
    assert not internals.is_bookkeeping("_self_attention_layer")


def test_register_function():
    definition = type(made := tf.function(tf.sin).get_concrete_function(0.0).function_def)()
    definition.CopyFrom(made)
    definition.signature.name = "registered_by_a_test"
    internals.register_function(definition)
    assert internals.function_definition("registered_by_a_test").node_def


def test_recurrent_loop():
    layer, seen = keras.layers.SimpleRNN(2), []
    loop = getattr(layer, internals.RECURRENT_LOOP)
    setattr(layer, internals.RECURRENT_LOOP, lambda **given: seen.extend(given) or loop(**given))
    layer(tf.ones([1, 3, 2]))
    assert seen == ["sequences", "initial_state", "mask", "training"]


def test_gradient_sources(x):
    seen = []

    @tf.custom_gradient
    def noting(a):
        return a + 1, lambda grad: seen.append(internals.gradient_sources()) or grad

    def differentiate(by_tape):
        with tf.GradientTape() as tape:
            tape.watch(source := tf.identity(x))
            y = noting(source)
        (tape.gradient if by_tape else tf.gradients)(y, source)
        assert seen.pop() == {internals.tensor_id(source)}

    differentiate(True)
    traced(lambda: differentiate(False))
    assert internals.gradient_sources() == set()


def test_variables_unchanged():
    layer = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l2")
    layer.build((None, 2))
    state = keras.Variable([0.0], trainable=False)
    with internals.VariablesUnchanged():
        for variable in (layer.bias, state):
            variable.assign([5.0])
        assert float(state[0]) == 5 and float(layer.losses[0]) == pytest.approx(0.02)
        assert isinstance(layer.bias.value, tf.Variable)
    assert float(layer.bias[0]) == float(state[0]) == 0


def test_separate_traces():
    function = tf.function(lambda: tf.constant(1))
    usual = function.get_concrete_function()
    with internals.separate_traces("a"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        own = function.get_concrete_function()
        assert pool.submit(function.get_concrete_function).result() is own
    assert own.name != usual.name  # by which XLA finds a compiled program
    assert function.get_concrete_function() is usual
    with internals.separate_traces("a"):
        assert function.get_concrete_function() is own
