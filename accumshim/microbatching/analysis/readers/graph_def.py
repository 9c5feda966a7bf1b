"""Liveness analysis of a GraphDef, which both TensorFlow estimators use."""

from typing import Any, Dict, Iterable, List, NamedTuple, Sequence, Set

import numpy as np
import tensorflow as tf

from ....framework_types import Array
from ..memory_profile import ZERO_BYTES, BytePolynomial, SymbolicBatchSize, Timeline

# TensorFlow's protocol buffers.
GraphDef = Any
FunctionDef = Any
NodeDef = Any
TensorShapeProto = Any

_VIEW_OPS = {
    *("Identity", "IdentityN", "Reshape", "Squeeze", "ExpandDims", "StopGradient", "EnsureShape", "Bitcast"),
    *("Switch", "RefSwitch", "Merge", "Enter", "RefEnter", "Exit", "NextIteration", "OptionalGetValue"),
    *("OptionalFromValue", "TensorListGetItem", "TensorArrayReadV3", "StackPopV2", "TensorListPopBack"),
}
# Their results are allocated before the step.
_PREALLOCATED_OP_PREFIXES = ("Placeholder", "Variable", "ReadVariableOp", "Assign", "Apply", "Scatter", "_Arg")
_COMPARISON_OP_PREFIXES = ("Greater", "Less", "Equal", "NotEqual", "Logical")
_SHAPE_ONLY_OPS = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "BroadcastGradientArgs"}
# Ops that store a tensor in each loop iteration, with the index of that input.
_LOOP_STORE_OPS = {"TensorListPushBack": 1, "TensorListSetItem": 2, "StackPushV2": 1, "TensorArrayWriteV3": 2}
# Ops that unstack the time-major input of a loop, with the index of that input.
_LOOP_INPUT_OPS = {"TensorListFromTensor": 0, "TensorArrayScatterV3": 2}
_DTYPE_ATTRIBUTES = ("DstT", "dtype", "Tparams", "element_dtype", "T")  # in order of precedence
# For its backward pass, cuDNN reserves four gates, the cell state and the output per element of an RNN's output.
_CUDNN_RNN_OPS = {"CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"}
_CUDNN_RESERVE_FACTOR = 6


class _TensorInfo(NamedTuple):
    shape: List[int]
    item_size: int


class _BodyMemory(NamedTuple):
    """The memory use of a graph or of a function's body."""

    live_bytes: Array  # a `BytePolynomial` for each operation
    stored_bytes: BytePolynomial  # what a loop with this body stores over all its iterations


class _CallMemory(NamedTuple):
    result_bytes: BytePolynomial
    scratch_bytes: BytePolynomial


class GraphDefReader:
    """Computes the live bytes during each operation of a graph.

    Args:
        graph_def: A graph that was serialized with `add_shapes=True`.
        symbolic_size: The static batch size in that graph.
        estimated_shapes: By node name, the shapes to assume for inputs whose shape is not static.
        counts_virtual_memory: True if memory that is allocated but never written counts too.

    Attributes:
        allocations: The size of each operation's results. `compute_live_bytes` fills it.
    """

    def __init__(
        self,
        graph_def: GraphDef,
        symbolic_size: SymbolicBatchSize,
        estimated_shapes: Dict[str, List[int]],
        counts_virtual_memory: bool,
    ) -> None:
        self.allocations: List[BytePolynomial] = []
        self._graph_def = graph_def
        self._symbolic_size = symbolic_size
        self._estimated_shapes = estimated_shapes
        self._counts_virtual_memory = counts_virtual_memory
        self._functions = {function.signature.name: function for function in graph_def.library.function}
        self._iteration_count = 1  # of the most recent loop

    def compute_live_bytes(self) -> Array:
        return self._read_body(self._graph_def.node, result_names=()).live_bytes

    def _read_body(self, nodes: Sequence[NodeDef], result_names: Sequence[str]) -> _BodyMemory:
        timeline = Timeline()
        stored_bytes = ZERO_BYTES
        outputs_by_node: Dict[str, List[_TensorInfo]] = {}
        for node in nodes:
            input_names = [name for name in node.input if not name.startswith("^")]  # without control dependencies
            input_nodes = [_get_node_name(name) for name in input_names]
            inputs = [_get_tensor_info(name, outputs_by_node) for name in input_names]
            outputs = self._get_outputs(node, inputs)
            outputs_by_node[node.name] = outputs
            called_functions = self._get_called_functions(node)

            if node.op in _LOOP_INPUT_OPS:
                sequence = inputs[_LOOP_INPUT_OPS[node.op]]
                self._iteration_count = sequence.shape[0] if sequence.shape else 1
                result_bytes = self._count_bytes([sequence])
            elif node.op in _CUDNN_RNN_OPS and node.attr["is_training"].b:
                result_bytes = (1 + _CUDNN_RESERVE_FACTOR) * self._count_bytes(outputs[:1])
            else:
                result_bytes = self._count_bytes(outputs)

            if node.op in _LOOP_STORE_OPS:
                result_bytes = self._count_stored_bytes(node.op, inputs)
                if node.op.startswith("TensorList"):  # the enclosing While op returns the list
                    stored_bytes = stored_bytes + result_bytes
                    result_bytes = ZERO_BYTES
                is_live_from_start = node.op == "StackPushV2"
                timeline.add_operation([node.name], result_bytes, input_nodes, is_live_from_start=is_live_from_start)
            elif called_functions:
                call = self._read_call(called_functions, is_loop="While" in node.op)
                timeline.add_operation(
                    [node.name], call.result_bytes, input_nodes, aliases=input_nodes, scratch_bytes=call.scratch_bytes
                )
            elif node.op in _VIEW_OPS or node.op.startswith(_PREALLOCATED_OP_PREFIXES):
                aliases = input_nodes[-1:] if node.op == "Merge" else input_nodes
                timeline.add_operation([node.name], inputs=input_nodes, aliases=aliases)
            else:
                self.allocations.append(result_bytes)
                read_nodes = [] if node.op in _SHAPE_ONLY_OPS else input_nodes
                scratch_bytes = self._estimate_scratch_bytes(node.op, inputs, outputs)
                timeline.add_operation([node.name], result_bytes, read_nodes, scratch_bytes=scratch_bytes)
        live_bytes = timeline.compute_live_bytes(_get_node_name(name) for name in result_names)
        return _BodyMemory(live_bytes, stored_bytes)

    def _get_called_functions(self, node: NodeDef) -> List[FunctionDef]:
        names = [attribute.func.name for attribute in node.attr.values()]
        return [self._functions[name] for name in names if name in self._functions]

    def _read_call(self, functions: List[FunctionDef], is_loop: bool) -> _CallMemory:
        """Return the memory of an op that calls `functions`, as the maximum over them."""
        bodies = [self._read_body(_sort_topologically(function), list(function.ret.values())) for function in functions]
        result_bytes = np.max([body.live_bytes[-1] for body in bodies], axis=0)
        peak_bytes = np.max([body.live_bytes.max(axis=0) for body in bodies], axis=0)
        stored_bytes = sum(body.stored_bytes for body in bodies) if is_loop else ZERO_BYTES
        return _CallMemory(result_bytes + stored_bytes, scratch_bytes=peak_bytes - result_bytes)

    def _count_bytes(self, tensors: Iterable[_TensorInfo]) -> BytePolynomial:
        return sum((self._symbolic_size.count_bytes(tensor.shape, tensor.item_size) for tensor in tensors), ZERO_BYTES)

    def _count_stored_bytes(self, op_type: str, inputs: List[_TensorInfo]) -> BytePolynomial:
        """Return what one of `_LOOP_STORE_OPS` stores over all iterations."""
        element = inputs[_LOOP_STORE_OPS[op_type]]
        stored_bytes = self._symbolic_size.count_bytes([self._iteration_count, *element.shape], element.item_size)
        if op_type in ("TensorListPushBack", "StackPushV2"):
            return stored_bytes * [0, 1, 1]  # weights are pushed too, but not copied
        return stored_bytes

    def _estimate_scratch_bytes(
        self, op_type: str, inputs: List[_TensorInfo], outputs: List[_TensorInfo]
    ) -> BytePolynomial:
        if "Conv" not in op_type:
            return ZERO_BYTES
        copy_bytes = 0.5 * self._count_bytes(inputs + outputs)  # for conversions to the kernel's memory layout
        if self._counts_virtual_memory and op_type in ("Conv2D", "Conv3D"):
            # Eigen allocates two blocks of each output pixel's patch, and writes to little of that memory.
            filter_shape = inputs[1].shape
            elements_per_pixel = min(2 * int(np.prod(filter_shape[:-1])), 640)
            patch_bytes = self._symbolic_size.count_bytes(outputs[0].shape[:-1], 4 * elements_per_pixel)
            return np.maximum(copy_bytes, patch_bytes)
        return copy_bytes

    def _get_outputs(self, node: NodeDef, inputs: List[_TensorInfo]) -> List[_TensorInfo]:
        outputs = []
        for shape_proto in node.attr["_output_shapes"].list.shape:
            shape = self._estimated_shapes.get(node.name) or self._complete_shape(shape_proto, inputs)
            outputs.append(_TensorInfo(shape, _get_item_size(node)))
        return outputs

    def _complete_shape(self, shape_proto: TensorShapeProto, inputs: List[_TensorInfo]) -> List[int]:
        """Take unknown dimensions from the largest input, preferring inputs that grow with the batch size."""
        dimensions = [dimension.size for dimension in shape_proto.dim]  # -1 where unknown
        if not shape_proto.unknown_rank and all(dimension >= 0 for dimension in dimensions):
            return dimensions

        input_shapes = [tensor.shape for tensor in inputs]
        batched_shapes = [shape for shape in input_shapes if self._symbolic_size.count_bytes(shape, 1)[1:].any()]
        largest_shape = max(batched_shapes or input_shapes, key=lambda shape: np.prod(shape, dtype=float), default=[])
        if shape_proto.unknown_rank:
            return largest_shape
        if len(dimensions) == 1:
            return [int(np.prod(largest_shape))]

        if not batched_shapes:
            defaults = [self._symbolic_size.value]
        elif len(largest_shape) == len(dimensions):
            defaults = largest_shape
        else:
            defaults = largest_shape[:1]
        defaults = defaults + [1] * (len(dimensions) - len(defaults))
        return [dimension if dimension >= 0 else default for dimension, default in zip(dimensions, defaults)]


def _get_node_name(input_name: str) -> str:
    """Strip the output index from the name of a tensor, or the caret from that of a control dependency."""
    return input_name.lstrip("^").split(":")[0]


def _get_tensor_info(tensor_name: str, outputs_by_node: Dict[str, List[_TensorInfo]]) -> _TensorInfo:
    """Look up "node", "node:index" or "node:output_name:index". An unknown tensor counts as a float32 scalar."""
    node_name, *suffixes = tensor_name.split(":")
    outputs = outputs_by_node.get(node_name)
    if not outputs:
        return _TensorInfo([], 4)
    index = int(suffixes[-1]) if suffixes and suffixes[-1].isdigit() else 0
    return outputs[min(index, len(outputs) - 1)]


def _get_item_size(node: NodeDef) -> int:
    if node.op.startswith(_COMPARISON_OP_PREFIXES):
        return 1
    dtype_enum = next((node.attr[name].type for name in _DTYPE_ATTRIBUTES if name in node.attr), None)
    dtype = tf.as_dtype(dtype_enum) if dtype_enum else tf.float32
    is_numeric = dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool
    return int(dtype.size) if is_numeric else 8


def _sort_topologically(function: FunctionDef) -> List[NodeDef]:
    """Return the nodes of `function`, which may be stored in any order, with each node after its inputs."""
    nodes_by_name = {node.name: node for node in function.node_def}
    sorted_nodes = []
    visited_names: Set[str] = set()
    stack = [(name, False) for name in reversed(list(nodes_by_name))]
    while stack:
        name, are_inputs_sorted = stack.pop()
        if are_inputs_sorted:
            sorted_nodes.append(nodes_by_name[name])
        elif name in nodes_by_name and name not in visited_names:
            visited_names.add(name)
            stack.append((name, True))
            stack.extend((_get_node_name(input_name), False) for input_name in nodes_by_name[name].input)
    return sorted_nodes
