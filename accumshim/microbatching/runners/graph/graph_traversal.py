"""Traverses a TensorFlow graph."""

from typing import Callable, Iterable, List, Set

import tensorflow as tf

from ....framework_types import Layer, Operation, Structure
from ....ops.tensorflow.compat import flatten_ops


def get_ops(values: Iterable[Structure]) -> List[Operation]:
    """Return the ops that compute `values`: tensors, sparse tensors, ops, or Keras' `(variable, new_value)` updates."""
    ops: List[Operation] = []
    for value in values:
        if isinstance(value, tf.SparseTensor):
            components = [value.indices, value.values, value.dense_shape]
        elif isinstance(value, tuple):
            components = list(value[1:])
        else:
            components = [value]
        ops += [component.op if hasattr(component, "op") else component for component in flatten_ops(components)]
    return ops


def get_input_ops(op: Operation) -> List[Operation]:
    """Return the ops of the data inputs and the control inputs of `op`."""
    return [tensor.op for tensor in op.inputs] + list(op.control_inputs)


def find_upstream_ops(
    ops: Iterable[Operation], is_boundary: Callable[[Operation], bool] = lambda op: False
) -> Set[Operation]:
    """Return `ops` and all ops that they depend on. A boundary op is included, but its inputs are not followed."""
    return _find_reachable_ops(ops, lambda op: [] if is_boundary(op) else get_input_ops(op))


def find_downstream_ops(ops: Iterable[Operation]) -> Set[Operation]:
    """Return `ops` and all ops that use their outputs, directly or indirectly."""
    return _find_reachable_ops(ops, lambda op: [consumer for tensor in op.outputs for consumer in tensor.consumers()])


def _find_reachable_ops(
    start_ops: Iterable[Operation], get_neighbors: Callable[[Operation], List[Operation]]
) -> Set[Operation]:
    stack = list(start_ops)
    visited_ops = set(stack)
    while stack:
        new_ops = [op for op in get_neighbors(stack.pop()) if op not in visited_ops]
        visited_ops.update(new_ops)
        stack.extend(new_ops)
    return visited_ops


def sort_by_creation(ops: Iterable[Operation]) -> List[Operation]:
    return sorted(ops, key=lambda op: op._id)


def is_in_layer_scope(op: Operation, layer: Layer) -> bool:
    """Return whether `op` is in the name scope of `layer`. Later calls of a layer add a suffix such as "_1"."""
    scopes = op.name.split("/")[:-1]
    return any(layer.name in (scope, scope.rstrip("0123456789")[:-1]) for scope in scopes)
