"""Reads a TensorFlow graph of any release into a `Trace`."""

import functools
from typing import Callable, Dict, List, Optional, Sequence, Set, Tuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph  # no public API reads a branch

from ....framework_types import Graph, Operation, Tensor
from ....ops.tensorflow.compat import get_function_def, get_static_value
from ..trace import Operand, OpKind, Role, Trace, TraceOp, Value
from .tensorflow_ops import create_operands, get_fill_value, get_op_kind

_ASSIGNMENT_PREFIXES = ("Assign", "Scatter", "ResourceScatter", "ResourceStridedSliceAssign", "StridedSliceAssign")
_ASSIGNMENT_OPS = {"RngSkip", "RngReadAndSkip", "LookupTableInsertV2"}
_STATEFUL_RANDOM_PREFIXES = ("Random", "Multinomial", "TruncatedNormal", "ParameterizedTruncatedNormal")


def create_value(tensor: Tensor) -> Value:
    shape = None if tensor.shape.ndims is None else tuple(tensor.shape.as_list())
    dtype = tensor.dtype.base_dtype
    evaluate = functools.lru_cache()(functools.partial(get_static_value, tensor))
    if dtype == tf.variant:
        return Value((), is_container=True)
    return Value(shape, dtype.is_floating or dtype.is_complex, None if dtype == tf.resource else evaluate)


class GraphReader:
    """Adds the ops of graphs to `trace`.

    Args:
        trace: The trace to extend.
        is_batch_norm_op: Identifies the ops that compute the statistics of a BatchNormalization layer.

    Attributes:
        assigned_values: The variable handles that the ops write.
    """

    def __init__(self, trace: Trace, is_batch_norm_op: Callable[[Operation], bool] = lambda op: False) -> None:
        self.assigned_values: Set[Value] = set()
        self._trace = trace
        self._is_batch_norm_op = is_batch_norm_op

    def read(
        self, ops: Sequence[Operation], root_graph: Graph, arguments: Dict[str, Value], scope: str = ""
    ) -> Dict[str, Value]:
        """Return the value of each tensor of `ops`, by name. `arguments` has those of the placeholders."""
        values = dict(arguments)
        back_edges: List[Tuple[TraceOp, str]] = []
        dead_names: Set[str] = set()  # the tensors of a TF1 branch that is never taken
        for op in ops:
            input_names = [tensor.name for tensor in op.inputs if tensor.name not in dead_names]
            if len(input_names) < len(op.inputs) and not (op.type == "Merge" and input_names):
                dead_names.update(tensor.name for tensor in op.outputs)
                continue
            condition = get_static_value(op.inputs[1]) if op.type in ("Switch", "RefSwitch") else None
            if condition is not None:
                dead_names.add(op.outputs[int(not condition)].name)
            if op.outputs and op.outputs[0].name in arguments:
                continue
            op_scope = f"{scope}/{op.name.rpartition('/')[0]}"
            inputs = [values[name] for name in input_names if name in values]
            if op.type == "Merge":
                outputs = list(map(create_value, op.outputs))
                merge = self._trace.add_op(op.type, OpKind.LINEAR, map(Operand, inputs), outputs[:1], op_scope)
                self._trace.add_source(OpKind.EXTERNAL, outputs[1])  # the index of the branch
                # In a TF1 loop, it comes before its NextIteration.
                back_edges += [(merge, name) for name in input_names if name not in values]
            else:
                outputs = self._read_op(op, root_graph, inputs, op_scope)
            values.update(zip((tensor.name for tensor in op.outputs), outputs))
        for merge, name in back_edges:
            if name in values:
                merge.operands.append(Operand(values[name]))
        return values

    def _read_op(self, op: Operation, root_graph: Graph, inputs: List[Value], scope: str) -> List[Value]:
        trace = self._trace
        if op.type.startswith(_ASSIGNMENT_PREFIXES) or op.type in _ASSIGNMENT_OPS:
            self.assigned_values.add(inputs[0])
        if op.type.startswith(_STATEFUL_RANDOM_PREFIXES):
            trace.unreplayable_scopes.append(scope)
        if "_gradient_op_type" in op.node_def.attr and not op.type.endswith("PartitionedCall"):
            trace.custom_gradient_scopes.append(scope)

        if op.type == "IdentityN" or (op.type == "Identity" and op.outputs[0].dtype == tf.resource):
            return inputs
        if op.type.endswith("PartitionedCall"):
            return self._read_function(op, "f", root_graph, op.inputs, inputs, scope)
        outputs = list(map(create_value, op.outputs))
        fill_value = get_fill_value(op)
        if fill_value is not None:  # for fewer samples, TensorFlow may create a constant instead
            outputs[0].evaluate = functools.partial(np.broadcast_to, fill_value, outputs[0].shape or ())
            trace.add_op("Const", OpKind.CONSTANT, [], outputs, scope)
        elif op.type in ("If", "StatelessIf"):
            condition = get_static_value(op.inputs[0])
            branches = [
                self._read_function(op, name, root_graph, list(op.inputs)[1:], inputs[1:], scope)
                for name, is_taken in (("then_branch", True), ("else_branch", False))
                if condition is None or bool(condition) == is_taken
            ]
            for output, alternatives in zip(outputs, zip(*branches)):
                _refine_shape(output, alternatives)
                operands = [Operand(inputs[0], Role.CONTROL), *map(Operand, alternatives)]
                trace.add_op(op.type, OpKind.LINEAR, operands, [output], scope)
        elif op.type in ("While", "StatelessWhile"):
            self._read_loop(op, root_graph, inputs, outputs, scope)
        elif self._is_batch_norm_op(op):
            trace.add_op(op.type, OpKind.BATCH_NORM, map(Operand, inputs), outputs, scope)
        elif op.type == "L2Loss":
            squares = create_value(op.inputs[0])
            trace.add_op(op.type, OpKind.NONLINEAR, map(Operand, inputs), [squares], scope)
            trace.add_op(op.type, OpKind.SUM, [Operand(squares)], outputs, scope)
        elif outputs:
            trace.add_op(op.type, get_op_kind(op), create_operands(op, inputs), outputs, scope)
        return outputs

    def _read_loop(
        self, op: Operation, root_graph: Graph, inputs: List[Value], outputs: List[Value], scope: str
    ) -> None:
        trace = self._trace
        merges: List[Optional[TraceOp]] = []
        for tensor, value, output in zip(op.inputs, inputs, outputs):
            carried_value = Value(output.shape, output.is_float, is_container=output.is_container)
            is_handle = tensor.dtype == tf.resource  # it keeps its identity, so that assignments are recognized
            merges.append(
                None if is_handle else trace.add_op(op.type, OpKind.LINEAR, [Operand(value)], [carried_value], scope)
            )
        carried_values = [merge.outputs[0] if merge else value for merge, value in zip(merges, inputs)]
        results = self._read_function(op, "body", root_graph, op.outputs, carried_values, scope)
        [condition] = self._read_function(op, "cond", root_graph, op.outputs, carried_values, scope)
        for merge, result, carried_value, output in zip(merges, results, carried_values, outputs):
            if merge:
                merge.operands.append(Operand(result))
            operands = [Operand(carried_value), Operand(condition, Role.CONTROL)]
            trace.add_op(op.type, OpKind.LINEAR, operands, [output], scope)

    def _read_function(
        self,
        op: Operation,
        attribute_name: str,
        root_graph: Graph,
        tensors: Sequence[Tensor],
        arguments: List[Value],
        scope: str,
    ) -> List[Value]:
        """Inline the function that an attribute of `op` names. `tensors` have the shapes of its arguments."""
        function_def = get_function_def([op.graph, root_graph], op.get_attr(attribute_name).name)
        with root_graph.as_default():  # where it finds the functions that this one calls
            graph = function_def_to_graph(function_def, input_shapes=[tensor.shape for tensor in tensors])
        parameters = {tensor.name: value for tensor, value in zip(graph.inputs, arguments)}
        values = self.read(graph.get_operations(), root_graph, parameters, scope)
        return [values[tensor.name] for tensor in graph.outputs]


def _refine_shape(output: Value, alternatives: Sequence[Value]) -> None:
    """An imported conditional has the shapes that it had with an unknown batch size."""
    shapes = {alternative.shape for alternative in alternatives}
    if len(shapes) == 1 and None not in shapes:
        output.shape = shapes.pop()
