"""Inspects the graph or function that is being built, and orders its ops."""

import contextlib
from typing import Callable, ContextManager, List, Optional, Sequence

import tensorflow as tf
from tensorflow.python.ops import control_flow_ops, control_flow_util

from ...detection import is_in_session_graph
from ...framework_types import Array, Graph, Operation, SideEffects, Tensor, Variable
from ...utils.patching import patch_functions
from .compat import flatten_ops, is_reference_variable, v1

# Matched by class name, because `is_control_flow_graph` exists only from TF 2.4 on.
_CONTROL_FLOW_GRAPH_CLASSES = ("CondBranchFuncGraph", "WhileBodyFuncGraph", "WhileCondFuncGraph")


def is_in_xla() -> bool:
    """Return whether XLA will compile the function that is being traced. TensorFlow has no public API for this."""
    if tf.executing_eagerly():
        return False
    graph = v1.get_default_graph()
    if hasattr(control_flow_util, "GraphOrParentsInXlaContext"):
        return bool(control_flow_util.GraphOrParentsInXlaContext(graph))
    return control_flow_util.GetContainingXLAContext(graph._get_control_flow_context()) is not None  # before TF 1.14


def is_running_on_cpu() -> bool:
    """Return whether all devices are CPUs. False in a TF1 graph, whose devices only its session knows."""
    if is_in_session_graph():
        return False
    return all("CPU" in device.device_type for device in tf.config.experimental.list_logical_devices())


def get_function_graph() -> Optional[Graph]:
    """Return the graph of the innermost `tf.function` that is being traced, skipping its loops and branches."""
    if tf.executing_eagerly():
        return None
    graph: Graph = v1.get_default_graph()
    while type(graph).__name__ in _CONTROL_FLOW_GRAPH_CLASSES:
        graph = graph.outer_graph
    return graph


def get_function_name() -> Optional[str]:
    """Return the name of the innermost `tf.function` that is being traced."""
    return getattr(get_function_graph(), "name", None)


def is_in_default_graph(value: object) -> bool:
    return isinstance(value, tf.Tensor) and getattr(value, "graph", None) is v1.get_default_graph()


def get_stateful_ops() -> List[Operation]:
    """Return the ops that a `tf.function` runs even if they are unused, such as assertions and iterator reads."""
    graph = v1.get_default_graph()
    # Only this private flag distinguishes a tf.function from Keras' global graph on TF2, which has the same class.
    if is_in_session_graph() or not graph._add_control_dependencies:
        return []
    return [op for op in graph.get_operations() if op.type != "ReadVariableOp" and op.op_def.is_stateful]


def control_dependencies(*effects: SideEffects) -> ContextManager[object]:
    """Make the ops that are built inside wait for `effects`."""
    if tf.executing_eagerly():
        return contextlib.ExitStack()
    # Waiting for a single node keeps the number of edges linear in the number of variables.
    scope: ContextManager[object] = tf.control_dependencies([tf.group(*flatten_ops(effects))])
    return scope


def group_as_tensor(*effects: SideEffects) -> Tensor:
    """Return a tensor that evaluates to True after `effects` have run."""
    with control_dependencies(effects):
        return tf.constant(True)


def run_if_positive(value: Tensor, build_ops: Callable[[Tensor], SideEffects]) -> Tensor:
    """In a TF1 graph, run the ops that `build_ops` derives from `value` only if `value > 0`.

    `tf.cond` would also insert a Switch op for each of their other inputs, which costs 10% of a small model's step.
    """
    false_output, true_output = control_flow_ops.switch(value, value > 0)
    gated_value = tf.identity(true_output)
    with control_dependencies(gated_value, build_ops(gated_value)):
        true_result = tf.identity(gated_value)
    return control_flow_ops.merge([false_output, true_result])[0]


def select_control_flow_version(variables: Sequence[Variable]) -> ContextManager[object]:
    """Use control flow v1 if any of `variables` is a reference variable, which a v2 conditional cannot change."""
    has_reference_variable = any(is_reference_variable(variable) for variable in variables)
    if not has_reference_variable or not hasattr(control_flow_util, "EnableControlFlowV2"):
        return contextlib.ExitStack()

    def is_v2_enabled(original: Callable[[Graph], bool], graph: Graph) -> bool:
        return bool(graph.building_function and original(graph))

    # The public `disable_control_flow_v2` affects all threads and cannot be undone exactly.
    return patch_functions(control_flow_util, EnableControlFlowV2=is_v2_enabled)


def get_static_value(tensor: Tensor) -> Optional[Array]:
    """Return the value of `tensor` if it is known without running the graph, and otherwise None."""
    if hasattr(tf, "get_static_value"):
        return tf.get_static_value(tensor)
    return tf.contrib.util.constant_value(tensor)  # before TF 1.14
