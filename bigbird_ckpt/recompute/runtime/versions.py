"""The tested versions of TensorFlow and Keras, and a check of private names in any other."""

import importlib
import inspect
import re
import warnings

import keras
import tensorflow as tf

# The oldest and the newest minor version that the tests run on. `setup.py` declares the same.
TESTED = {"tensorflow": ((2, 21), (2, 22)), "keras": ((3, 13), (3, 16))}

# For each module, the names that `internals` uses in it. Many are set or overridden there, or read
# with a default, so their loss would raise no error of its own.
PRIVATE_NAMES = {
    "keras.src.ops": "matmul einsum conv conv_transpose depthwise_conv separable_conv",
    "keras.src.activations.activations": "_keras_logits",
    "keras.src.backend.common": "AutocastScope",
    "keras.src.backend.common.global_state": "get_global_attribute set_global_attribute",
    "keras.src.backend.common.masking": "get_keras_mask set_keras_mask get_tensor_attr",
    "keras.src.backend.common.name_scope": "current_path",
    "keras.src.backend.common.stateless_scope": "stateless_scope state_mapping add_update",
    "keras.src.backend.common.symbolic_scope": "in_symbolic_scope",
    "keras.src.backend.common.variables": "autocast_scope _name _value",
    "keras.src.backend.tensorflow.optimizer": "_all_reduce_sum_gradients",
    "keras.src.layers.layer": (
        "CallSpec current_call_ctx entry_layer _allow_non_tensor_positional_args "
        "_assert_input_compatibility _call_context_args _call_signature _clear_losses "
        "_check_quantize_args _get_own_losses "
        "_convert_input_args _flatten_layers _is_quantized _layers _loss_ids _losses _maybe_build "
        "_obj_type _open_name_scope _tracker"
    ),
    "keras.src.layers.rnn.rnn": "inner_loop",
    "keras.src.models.cloning": "_clone_functional_model _clone_sequential_model",
    "keras.src.models.functional": "Functional",
    "keras.src.models.sequential": "_functional",
    "keras.src.ops.function": "_nodes_by_depth",
    "keras.src.ops.node": "_inbound_nodes _keras_history _outbound_nodes",
    "keras.src.optimizers.adam": "_momentums _velocities",
    "keras.src.optimizers.base_optimizer": (
        "BaseOptimizer _apply_weight_decay _get_variable_index _trainable_variables "
        "_use_weight_decay"
    ),
    "keras.src.random.seed_generator": "SeedGenerator global_seed_generator",
    "keras.src.saving.keras_saveable": "_unpickle_model",
    "keras.src.saving.serialization_lib": "serialize_with_public_class",
    "keras.src.trainers.trainer": "_compile_loss",
    "keras.src.utils.naming": "auto_name",
    "tensorflow.compiler.tf2xla.ops.gen_xla_ops": (
        "xla_dynamic_slice xla_dynamic_update_slice xla_optimization_barrier"
    ),
    "tensorflow.python.distribute.distribute_lib": "get_update_replica_id _merge_call",
    "tensorflow.python.eager.context": (
        "internal_operation_seed add_function_def get_function_def _rng _seed"
    ),
    "tensorflow.python.eager.core": "_FallbackException",
    "tensorflow.python.eager.execute": "execute",
    "tensorflow.python.eager.imperative_grad": "imperative_grad",
    "tensorflow.python.eager.polymorphic_function.atomic_function": "_cached_graph",
    "tensorflow.python.eager.polymorphic_function.concrete_function": "_call_flat",
    "tensorflow.python.eager.polymorphic_function.function_context": "make_function_context",
    "tensorflow.python.eager.polymorphic_function.polymorphic_function": (
        "Function _clone _omit_frequent_tracing_warning"
    ),
    "tensorflow.python.eager.record": (
        "VariableWatcher could_possibly_record record_operation_backprop_only "
        "should_record_backprop"
    ),
    "tensorflow.python.eager.tape": "variable_accessed push_tape pop_tape",
    "tensorflow.python.framework.func_graph": "is_control_flow_graph func_graph_from_py_func",
    "tensorflow.python.framework.op_def_registry": "get",
    "tensorflow.python.framework.ops": (
        "EagerTensor uid _create_op_internal _get_function _gradient_registry _id _update_input"
    ),
    "tensorflow.python.framework.random_seed": "_graph_to_seed_dict",
    "tensorflow.python.framework.registry": "_registry",
    "tensorflow.python.autograph.impl.api": "autograph_info__",
    "tensorflow.python.ops.control_flow_util": "GraphOrParentsInXlaContext",
    "tensorflow.python.ops.control_flow_v2_func_graphs": "WhileBodyFuncGraph",
    "tensorflow.python.ops.custom_gradient": "_eager_mode_decorator _graph_mode_decorator",
    "tensorflow.python.ops.gradients_util": "_GradientsHelper",
    "tensorflow.python.ops.handle_data_util": "get_resource_handle_data _handle_data",
    "tensorflow.python.pywrap_tfe": (
        "TFE_Py_Execute TFE_Py_FastPathExecute TFE_Py_ForwardAccumulatorSetAdd TFE_Py_PackJVPs "
        "TFE_Py_TapeSetIsStopped TFE_Py_TapeSetNew TFE_Py_TapeSetPossibleGradientTypes "
        "TFE_Py_TapeSetRecordOperation TFE_Py_TapeSetRestartOnThread TFE_Py_TapeSetStopOnThread "
        "TFE_Py_TapeSetRemove TFE_Py_TapeWatch"
    ),
    "tensorflow.python.saved_model.save_context": "in_save_context",
    "tensorflow.python.trackable.base": "_maybe_initialize_trackable",
    "tensorflow.python.util._pywrap_util_port": "IsMklEnabled",
    "tensorflow.tsl.profiler.protobuf.xplane_pb2": "XSpace",
}


def missing_names() -> list[str]:
    """Lists the private names that their modules neither define nor mention."""
    missing = []
    for module_name, names in PRIVATE_NAMES.items():
        try:
            module = importlib.import_module(module_name)
        except ImportError:
            missing.append(module_name)
            continue
        source = inspect.getsource(module) if inspect.getsourcefile(module) else ""
        words = {*dir(module), *re.findall(r"\w+", source)}
        missing += [f"{module_name}.{name}" for name in names.split() if name not in words]
    return missing


def check_versions() -> None:
    """Warns of an untested version, or raises `ImportError` if it lacks a name that we use."""
    installed = {"tensorflow": tf.__version__, "keras": keras.__version__}
    untested = " and ".join(
        f"{library} {installed[library]}"
        for library, (oldest, newest) in TESTED.items()
        if not oldest <= tuple(map(int, re.findall(r"\d+", installed[library])[:2])) <= newest
    )
    if not untested:
        return
    remedy = "pip install " + " ".join(f"'{requirement(library)}'" for library in TESTED)
    if missing := missing_names():
        raise ImportError(
            f"bigbird_ckpt cannot work with {untested}, because the private name {missing[0]} is "
            f"missing there. Run: {remedy}"
        )
    warnings.warn(
        f"bigbird_ckpt was not tested with {untested}. Compare your model's gradients with "
        f"check_recomputation, or run: {remedy}",
        stacklevel=2,
    )


def requirement(library: str) -> str:
    """Returns the tested range of a library as pip takes it."""
    oldest, newest = TESTED[library]
    return f"{library}>={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}"
