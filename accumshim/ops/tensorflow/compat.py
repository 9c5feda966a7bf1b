"""Accesses TensorFlow's variables and raw ops in a way that works on every release from 1.10 on."""

import functools
import re
from typing import Callable, ContextManager, List, Optional, Sequence

import tensorflow as tf
from tensorflow.python.framework import ops as framework_ops
from tensorflow.python.framework import smart_cond
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from ...framework_types import Array, FrameworkObject, Graph, SideEffects, Tensor, Variable
from ...utils.memory_errors import is_allocation_failure_message

RawOp = Callable[..., Tensor]

v1 = getattr(tf.compat, "v1", tf)


def init_scope() -> ContextManager[object]:
    """Leave any function or conditional that is being built, as creating a variable requires."""
    scope: ContextManager[object] = framework_ops.init_scope()  # not public in TF 1.10
    return scope


def cast(value: Tensor, dtype: tf.DType) -> Tensor:
    """Convert a tensor or a Python float to `dtype`."""
    if isinstance(value, float):
        return tf.constant(value, dtype)  # tf.cast would round it to float32 first
    return value if value.dtype is dtype else tf.cast(value, dtype)


def unwrap_variable(variable: Variable) -> Variable:
    """Return the `tf.Variable` inside a Keras 3 variable. Any other value is returned as it is."""
    is_keras3_variable = isinstance(getattr(variable, "dtype", None), str)
    return variable.value if is_keras3_variable else variable


def is_reference_variable(variable: Variable) -> bool:
    """Return whether this is a TF1 reference variable, which has no handle and needs different kernels."""
    return bool(variable.dtype != variable.dtype.base_dtype)


def get_static_shape(value: Tensor) -> tf.TensorShape:
    # Sparse tensors have no `shape` attribute in TF 1.10.
    return tf.TensorShape(value.shape if hasattr(value, "shape") else value.get_shape())


def get_static_value(tensor: Tensor) -> Optional[Array]:
    """Return the value of a graph tensor that follows from constants and static shapes, and None for any other."""
    return smart_cond.smart_constant_value(tensor)  # unlike `tf.get_static_value`, it folds any op


def get_function_def(graphs: Sequence[Graph], name: str) -> FrameworkObject:
    """Return the definition of a function, such as a loop's body, from the first of `graphs` that has it."""
    function = next(function for function in (graph._get_function(name) for graph in graphs) if function is not None)
    function_def: FrameworkObject = getattr(function, "cached_definition", None) or function.definition
    return function_def


def create_spec(tensor: Tensor, shape: Sequence[Optional[int]]) -> FrameworkObject:
    """Return the `tf.TypeSpec` of a tensor like `tensor`, but with `shape`. It needs TensorFlow 2."""
    spec: FrameworkObject = tf.TensorSpec(shape, tensor.dtype)
    if isinstance(tensor, tf.RaggedTensor):
        spec = tf.RaggedTensorSpec(shape, tensor.dtype, tensor.ragged_rank, tensor.row_splits.dtype)
    elif isinstance(tensor, tf.SparseTensor):
        spec = tf.SparseTensorSpec(shape, tensor.dtype)
    return spec


def is_out_of_memory_error(error: Exception) -> bool:
    if isinstance(error, (tf.errors.InternalError, tf.errors.UnknownError, tf.errors.NotFoundError)):
        return is_allocation_failure_message(str(error))
    return isinstance(error, (MemoryError, tf.errors.ResourceExhaustedError))


def get_variable_class() -> Callable[..., Variable]:
    """Return a variable class for the current mode. In TF 1.10, `tf.Variable` does not support eager execution."""
    variable_class: Callable[..., Variable] = ResourceVariable if tf.executing_eagerly() else v1.Variable
    return variable_class


def create_local_variable(value: Tensor, name: str) -> Variable:
    """Create one undistributed variable. In a strategy's scope, `tf.Variable` would create one for each replica."""
    return ResourceVariable(value, trainable=False, name=name)


def copy_local_value(variable: Variable) -> Tensor:
    """Read this replica's value into a tensor that a later update of the variable does not change."""
    if is_reference_variable(variable):
        return variable.read_value() * 1
    return get_raw_op("ReadVariableOp")(resource=variable.handle, dtype=variable.dtype)


def assign_local_value(variable: Variable, value: Tensor) -> SideEffects:
    """Assign to this replica's copy only. A mirrored variable's `assign` may aggregate over the replicas."""
    if is_reference_variable(variable):
        return v1.assign(variable, value)
    return get_raw_op("AssignVariableOp")(resource=variable.handle, value=value)


def are_on_one_device(variables: Sequence[Variable]) -> bool:
    return len({variable.handle.device for variable in variables}) <= 1


@functools.lru_cache(maxsize=None)
def get_raw_op(name: str) -> RawOp:
    """Return the function for an op's registered name, such as "AssignVariableOp"."""
    if not hasattr(tf, "raw_ops"):  # before TF 1.14
        return _get_generated_op(name)
    raw_op: RawOp = getattr(tf.raw_ops, name)
    return raw_op


def _get_generated_op(name: str) -> RawOp:
    from tensorflow.python.ops import gen_io_ops, gen_resource_variable_ops, gen_state_ops
    from tensorflow.python.training import gen_training_ops

    functions = {**vars(gen_io_ops), **vars(gen_state_ops), **vars(gen_resource_variable_ops), **vars(gen_training_ops)}
    snake_case_name = re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()
    raw_op: RawOp = functions[snake_case_name]
    return raw_op


def run_training_op(
    name: str, variables: Sequence[Variable], argument_names: Sequence[str], **inputs: Tensor
) -> SideEffects:
    """Run a training op on reference variables or on resource variables.

    Args:
        name: The op's name for reference variables, such as "ApplyAdam".
        variables: The model variable, followed by its slots.
        argument_names: The op's argument for each of `variables`, such as `["var", "m", "v"]`.
        **inputs: The op's other arguments.
    """
    if is_reference_variable(variables[0]):
        return get_raw_op(name)(**dict(zip(argument_names, variables)), **inputs)
    handles = {argument_name: variable.handle for argument_name, variable in zip(argument_names, variables)}
    return get_raw_op("Resource" + name)(**handles, **inputs)


def run_scatter_op(name: str, variable: Variable, indices: Tensor, values: Tensor) -> SideEffects:
    """Run an op such as "ScatterAdd". A replica's copy of a variable has no scatter methods."""
    if is_reference_variable(variable):
        return get_raw_op(name)(ref=variable, indices=indices, updates=values)
    return get_raw_op("Resource" + name)(resource=variable.handle, indices=indices, updates=values)


def flatten_ops(effects: SideEffects) -> List[SideEffects]:
    """Return the ops and tensors in nested lists, without the None that an eager op returns."""
    if isinstance(effects, (list, tuple)):
        return [op for effect in effects for op in flatten_ops(effect)]
    if effects is None:
        return []
    if isinstance(effects, (tf.Tensor, tf.Operation)):
        return [effects]
    return [effects.op]  # assigning to a resource variable returns a variable that represents the assignment
