"""Copies parts of a graph. A session ignores changes to ops that it has already seen, so they are made to a copy."""

import itertools
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Sequence, Set, Union

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import NameAttrList
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.eager import context

from ....detection import is_in_session_graph
from ....framework_types import Array, FrameworkObject, Graph, Operation, SideEffects, Tensor
from ....ops.tensorflow.compat import get_function_def, get_raw_op, v1
from . import graph_traversal

KerasFunction = Callable[[Sequence[Array]], List[Array]]  # the result of `K.function`
FunctionFactory = Callable[[List[Tensor], List[Tensor], List[SideEffects]], KerasFunction]  # inputs, outputs, updates
Fetch = Union[Tensor, Operation]
NodeList = Any  # a protobuf repeated field of NodeDef

_SHARED_OP_TYPES = ("Placeholder", "PlaceholderWithDefault", "VariableV2", "VarHandleOp")
_STATELESS_OP_TYPES = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
}
_OTHER_RANDOM_OP_PREFIXES = ("Random", "Multinomial", "ParameterizedTruncatedNormal")
_PREDICATE_INPUT_INDICES = {"Switch": 1, "RefSwitch": 1, "If": 0, "StatelessIf": 0}

_unique_ids = itertools.count()


def _copy_subgraph(
    fetches: Sequence[Fetch],
    replacements: Dict[str, Tensor],
    edit: Optional[Callable[[GraphDef, List[Operation]], None]] = None,
) -> List[Fetch]:
    """Copy the ops that `fetches` depend on. The copy shares the original's variables and placeholders.

    Args:
        fetches: The tensors and ops to copy.
        replacements: Maps the names of tensors at which copying stops to the tensors that the copy uses instead.
        edit: Changes the copy's definition before it is imported. Also takes the original of each leading node.

    Returns:
        The copy of each of `fetches`.
    """
    replaced_op_names = {name.split(":")[0] for name in replacements}

    def is_boundary(op: Operation) -> bool:
        return op.name in replaced_op_names or op.type in _SHARED_OP_TYPES

    upstream_ops = graph_traversal.find_upstream_ops(graph_traversal.get_ops(fetches), is_boundary)
    copied_ops = graph_traversal.sort_by_creation(op for op in upstream_ops if not is_boundary(op))
    copied_op_names = {op.name for op in copied_ops}
    external_inputs: Dict[str, Tensor] = {}  # by the name of the placeholder that represents each in the definition

    def get_input_name(tensor: Tensor) -> str:
        if tensor.op.name in copied_op_names:
            return str(tensor.name)
        placeholder_name = "external/" + str(tensor.name).replace(":", "_")
        external_inputs[placeholder_name] = replacements.get(tensor.name, tensor)
        return placeholder_name

    graph_def = GraphDef()
    for op in copied_ops:
        node = graph_def.node.add()
        node.CopyFrom(op.node_def)
        if "_class" in node.attr:  # a colocation constraint, which may name an op that is not copied
            del node.attr["_class"]
        data_inputs = [get_input_name(tensor) for tensor in op.inputs]
        control_inputs = ["^" + input_op.name for input_op in op.control_inputs if input_op.name in copied_op_names]
        node.input[:] = data_inputs + control_inputs
    for name, tensor in external_inputs.items():
        placeholder = graph_def.node.add(name=name, op="Placeholder")
        placeholder.attr["dtype"].type = tensor.dtype.base_dtype.as_datatype_enum
    if edit is not None:
        edit(graph_def, copied_ops)
    if copied_ops:
        graph_def.versions.CopyFrom(copied_ops[0].graph.graph_def_versions)

    copied_fetch_names = [fetch.name for fetch in fetches if getattr(fetch, "op", fetch).name in copied_op_names]
    input_map = {name + ":0": tensor for name, tensor in external_inputs.items()}
    imported_fetches = tf.import_graph_def(graph_def, input_map, copied_fetch_names, "accumshim_copy") or []
    copies = dict(replacements)
    copies.update(zip(copied_fetch_names, imported_fetches))
    return [copies.get(fetch.name, fetch) for fetch in fetches]


def _index_by_name(inputs: Iterable[Tensor]) -> Dict[str, Tensor]:
    """Keras' inputs may also include sparse tensors and a constant learning phase, which are omitted."""
    return {tensor.name: tensor for tensor in inputs if isinstance(tensor, tf.Tensor)}


def create_function_with_feeds(
    create_function: FunctionFactory,
    inputs: List[Tensor],
    intermediate_tensors: List[Tensor],
    outputs: List[Tensor],
    updates: List[SideEffects],
) -> KerasFunction:
    """Create a Keras function that is fed values for `inputs`, followed by values for `intermediate_tensors`."""
    if is_in_session_graph():
        return create_function(inputs + intermediate_tensors, outputs, updates)
    # With eager execution enabled, Keras would still run the stateful ops upstream of the intermediate tensors.
    placeholders = [v1.placeholder(tensor.dtype, tensor.shape) for tensor in intermediate_tensors]
    replacements = _index_by_name(inputs)
    for tensor, placeholder in zip(intermediate_tensors, placeholders):
        replacements[tensor.name] = placeholder
    copies = _copy_subgraph(outputs + graph_traversal.get_ops(updates), replacements)
    return create_function(inputs + placeholders, copies[: len(outputs)], copies[len(outputs) :])


def _get_function_references(node: NodeDef) -> List[NameAttrList]:
    return [attribute.func for attribute in node.attr.values() if attribute.WhichOneof("value") == "func"]


def _find_function_defs(graph: Graph, nodes: Sequence[NodeDef]) -> Dict[str, FunctionDef]:
    """Return the definitions of the branches and loop bodies of `nodes`, at any depth, by name."""
    function_defs: Dict[str, FunctionDef] = {}
    stack = list(nodes)
    while stack:
        for reference in _get_function_references(stack.pop()):
            if reference.name not in function_defs:
                function_def = get_function_def([graph], reference.name)
                function_defs[reference.name] = function_def
                stack.extend(function_def.node_def)
    return function_defs


def get_random_op_types(op: Operation) -> Set[str]:
    """Return the types of the random ops among `op` and the ops in its branches and loop bodies."""
    op_types = {op.type}
    for function_def in _find_function_defs(op.graph, [op.node_def]).values():
        op_types.update(node.op for node in function_def.node_def)
    return {
        op_type
        for op_type in op_types
        if op_type in _STATELESS_OP_TYPES or op_type.startswith(_OTHER_RANDOM_OP_PREFIXES)
    }


def can_replay(op: Operation) -> bool:
    """Return whether `SeededGraphCopy` can replace the random ops in `op` by stateless ones."""
    if not get_random_op_types(op) <= set(_STATELESS_OP_TYPES):
        return False
    # In a loop, every iteration would generate the same numbers.
    control_flow_context = op._control_flow_context
    is_in_v1_loop = control_flow_context is not None and control_flow_context.GetWhileContext() is not None
    return "While" not in op.type and not is_in_v1_loop


def _add_constant(nodes: NodeList, name: str, value: Array) -> NodeDef:
    node = nodes.add(name=name, op="Const")
    node.attr["dtype"].type = tf.as_dtype(value.dtype).as_datatype_enum
    node.attr["value"].tensor.CopyFrom(v1.make_tensor_proto(value))
    return node


def _fix_statistics(nodes: NodeList, node: NodeDef) -> None:
    """Have a node that computes a mean or a variance, or that normalizes by both, use 0 and 1 instead."""

    def add_fill_node(name: str, op_type: str, template_name: str, dtype: int) -> str:
        nodes.add(name=name, op=op_type, input=[template_name]).attr["T"].type = dtype
        return name

    name = node.name
    if node.op == "Mean":
        node.name = name + "/original"
        add_fill_node(
            name, "OnesLike" if "variance" in name.rpartition("/")[2] else "ZerosLike", node.name, node.attr["T"].type
        )
        return
    node.attr["is_training"].b = False
    dtype = node.attr["U" if "U" in node.attr else "T"].type
    node.input[3] = add_fill_node(name + "/mean", "ZerosLike", node.input[1], dtype)
    node.input[4] = add_fill_node(name + "/variance", "OnesLike", node.input[1], dtype)


def import_with_static_inputs(
    ops: Iterable[Operation], inputs: Sequence[Tensor], feeds: Sequence[Array], batch_size: int
) -> Graph:
    """Copy `ops` to a new graph, in which TensorFlow infers all shapes from those of `feeds` at `batch_size`.

    The placeholder of a scalar feed, which is the learning phase, becomes a constant. All names stay the same.
    """
    ops = graph_traversal.sort_by_creation(ops)
    graph = ops[0].graph
    feeds_by_name = {tensor.op.name: feed for tensor, feed in zip(inputs, feeds) if isinstance(tensor, tf.Tensor)}
    graph_def = GraphDef(versions=graph.graph_def_versions)
    for op in ops:
        feed = feeds_by_name.get(op.name)
        if feed is not None and not np.ndim(feed):
            _add_constant(graph_def.node, op.name, np.array(feed, op.outputs[0].dtype.as_numpy_dtype))
            continue
        node = graph_def.node.add()
        node.CopyFrom(op.node_def)
        for name in ("_class", "_output_shapes"):  # a colocation constraint may name an op that is not copied
            node.attr.pop(name, None)
        if feed is not None:
            node.attr["shape"].shape.CopyFrom(tf.TensorShape([batch_size, *np.shape(feed)[1:]]).as_proto())
        elif op.outputs:  # they include what Python code has declared with `set_shape`
            node.attr["_output_shapes"].list.shape.extend(tensor.shape.as_proto() for tensor in op.outputs)
    graph_def.library.function.extend(get_function_def([graph], name) for name in graph._functions)
    new_graph: Graph = tf.Graph()
    with new_graph.as_default():
        tf.import_graph_def(graph_def, name="")
    return new_graph


class _RandomOpKey(NamedTuple):
    function_name: str  # empty for an op in the main graph
    node_name: str


class SeededGraphCopy:
    """Creates copies of tensors whose random ops generate the same numbers for the same seed.

    The seed is stored in a variable that ops look up by its shared name, which works inside any branch or function.

    Args:
        backend: The `keras.backend` module.
        inputs: The tensors that are fed. Copies share them with the original graph.
    """

    def __init__(self, backend: FrameworkObject, inputs: List[Tensor]) -> None:
        self._inputs = _index_by_name(inputs)
        self._seed_offsets: Dict[_RandomOpKey, int] = {}
        shared_name = f"accumshim_seed_{next(_unique_ids)}"
        seed = backend.placeholder((2,), dtype="int64")
        with tf.device("/cpu:0"):
            self._seed_handle = get_raw_op("VarHandleOp")(dtype=tf.int64, shape=[2], shared_name=shared_name)
            assignment = get_raw_op("AssignVariableOp")(resource=self._seed_handle, value=seed)
        self._assign_seed: KerasFunction = backend.function([seed], [tf.identity(seed)], updates=[assignment])

    def set_seed(self, seed: int) -> None:
        self._assign_seed([np.array([seed, 0])])

    def copy_tensors(
        self,
        tensors: List[Tensor],
        is_disabled: Callable[[Operation], bool] = lambda op: False,
        computes_batch_statistics: Callable[[Operation], bool] = lambda op: False,
    ) -> List[Tensor]:
        """Copy `tensors` with stateless random ops.

        Args:
            tensors: The tensors to copy.
            is_disabled: Identifies the conditionals that take their false branch in the copy.
            computes_batch_statistics: Identifies the ops that use a mean of 0 and a variance of 1 in the copy.
        """

        def edit(graph_def: GraphDef, original_ops: List[Operation]) -> None:
            false_constant = _add_constant(graph_def.node, "accumshim_false", np.array(False))
            for op, node in zip(original_ops, list(graph_def.node)):
                if op.type in _PREDICATE_INPUT_INDICES and is_disabled(op):
                    node.input[_PREDICATE_INPUT_INDICES[op.type]] = false_constant.name
                elif computes_batch_statistics(op):
                    _fix_statistics(graph_def.node, node)
            self._copy_functions(tensors[0].graph, graph_def)
            self._replace_random_ops(graph_def.node, function_name="")
            if not is_in_session_graph():  # with eager execution enabled, functions are looked up in the context
                for function_def in graph_def.library.function:
                    context.context().add_function_def(function_def)

        return _copy_subgraph(tensors, self._inputs, edit)

    def _copy_functions(self, graph: Graph, graph_def: GraphDef) -> None:
        """Add stateless copies of the functions that `graph_def` calls to its library, and call those instead."""
        suffix = f"_copy_{next(_unique_ids)}"
        nodes = list(graph_def.node)
        for name, original_def in _find_function_defs(graph, nodes).items():
            function_def = graph_def.library.function.add()
            function_def.CopyFrom(original_def)
            function_def.signature.name += suffix
            # Differentiating a branch rewrites it under a longer name. It must still generate the same numbers.
            self._replace_random_ops(function_def.node_def, function_name=name.split("_rewritten")[0])
            nodes.extend(function_def.node_def)
        for node in nodes:
            for reference in _get_function_references(node):
                reference.name += suffix

    def _replace_random_ops(self, nodes: NodeList, function_name: str) -> None:
        random_nodes = [node for node in nodes if node.op in _STATELESS_OP_TYPES]
        for node in random_nodes:
            seed_name = self._add_seed_nodes(nodes, node, function_name)
            shape_name, *control_inputs = node.input
            node.op = _STATELESS_OP_TYPES[node.op]
            node.input[:] = [shape_name, seed_name, *control_inputs]
            node.attr["Tseed"].type = tf.int64.as_datatype_enum
            for attribute_name in ("seed", "seed2"):
                if attribute_name in node.attr:
                    del node.attr[attribute_name]

    def _add_seed_nodes(self, nodes: NodeList, random_node: NodeDef, function_name: str) -> str:
        """Add nodes that offset the seed by a number that identifies `random_node`. Return the name of the result."""

        def get_output_name(node: NodeDef, output_argument: str) -> str:
            # A function's body names an output by its argument in the op's definition.
            return f"{node.name}:{output_argument}:0" if function_name else str(node.name)

        prefix = random_node.name
        seed_offset = self._seed_offsets.setdefault(_RandomOpKey(function_name, prefix), len(self._seed_offsets))
        offset_node = _add_constant(nodes, prefix + "/offset", np.array([0, seed_offset], np.int64))
        handle_node = nodes.add()
        handle_node.CopyFrom(self._seed_handle.op.node_def)
        handle_node.name = prefix + "/handle"
        if not function_name:
            # A control dependency on the shape puts both nodes in the frame of any enclosing v1 loop.
            control_input = "^" + random_node.input[0].split(":")[0]
            offset_node.input.append(control_input)
            handle_node.input.append(control_input)

        read_inputs = [get_output_name(handle_node, "resource")]
        read_node = nodes.add(name=prefix + "/read", op="ReadVariableOp", input=read_inputs)
        read_node.attr["dtype"].type = tf.int64.as_datatype_enum
        add_inputs = [get_output_name(read_node, "value"), get_output_name(offset_node, "output")]
        seed_node = nodes.add(name=prefix + "/seed", op="Add", input=add_inputs)
        seed_node.attr["T"].type = tf.int64.as_datatype_enum
        return get_output_name(seed_node, "z")
