"""Changes the momentum in BatchNormalization updates that are already part of a TF1 graph.

Graph-mode Keras builds the updates with the model, with the momentum as a constant. A session ignores changes to ops
that it has already loaded, so the few ops between that constant and the update are copied, with a new constant.
"""

import collections
from typing import Dict, List, Optional, Sequence

import numpy as np
import tensorflow as tf

from ..framework_types import Layer, Model, Operation, Tensor
from ..utils.model_inspection import is_split_model
from ..utils.patching import patch_attributes, rebind_attributes

Update = Tensor  # an element of `layer.updates`: a tensor or an op
UpdatesById = Dict[int, Update]  # new updates, by the id of the update that each replaces

# The attribute of each training function, and the method that builds it. tf.keras 1.13 has both.
_FUNCTION_BUILDER_NAMES = {"train_function": "_make_train_function", "_fit_function": "_make_fit_function"}


def copy_layer_updates(layer: Layer, new_momentum: float) -> UpdatesById:
    """Return copies of a BatchNormalization layer's updates that use `new_momentum` instead of `layer.momentum`.

    Raises:
        ValueError: If an update has no constant with the layer's momentum.
    """
    if not 0 < layer.momentum < 1:
        return {}
    updates = layer._updates  # the public `updates` is empty while the layer is frozen
    return {id(update): _copy_update(update, layer.momentum, new_momentum) for update in updates}


def replace_updates(layers: Sequence[Layer], new_updates: UpdatesById) -> None:
    """Substitute `new_updates` in all `layers`. Wrappers and nested models list the updates of their layers too."""
    for layer in layers:
        update_lists = [vars(layer).get("_updates", []), *vars(layer).get("_per_input_updates", {}).values()]
        for updates in update_lists:
            for index, update in enumerate(list(updates)):
                if id(update) in new_updates:
                    updates[index] = new_updates[id(update)]


def rebuild_train_functions(model: Model, new_updates: UpdatesById) -> None:
    """Make the model's existing training functions run `new_updates`, and keep the optimizer's state."""
    if is_split_model(model):  # `split_batches` updates the statistics once per batch
        return
    for attribute_name, builder_name in _FUNCTION_BUILDER_NAMES.items():
        old_function = getattr(model, attribute_name, None)
        if old_function is None:
            continue
        setattr(model, attribute_name, None)
        _build_with_existing_slots(model, builder_name, new_updates)
        new_function = getattr(model, attribute_name)
        if type(old_function) is type(new_function):
            # A running `fit` has a reference to the old object.
            rebind_attributes(old_function, new_function)
            setattr(model, attribute_name, old_function)


def _build_with_existing_slots(model: Model, builder_name: str, new_updates: UpdatesById) -> None:
    """Build a training function from the optimizer's existing updates, because `get_updates` would create new slots."""
    build_function = getattr(model, builder_name)
    # tf.keras has appended the model's updates to this list.
    listed_updates = getattr(model.optimizer, "updates", [])
    optimizer_updates = [update for update in listed_updates if id(update) not in new_updates]
    if not optimizer_updates:
        build_function()
        return
    with patch_attributes(model.optimizer, get_updates=lambda **kwargs: list(optimizer_updates)):
        build_function()


def _copy_update(update: Update, old_momentum: float, new_momentum: float) -> Update:
    update_op = update.op if hasattr(update, "op") else update
    constant_op = _find_momentum_constant(update_op, old_momentum)
    if constant_op is None:
        raise ValueError(
            f"The momentum of the update {update_op.name} cannot be changed once the layer is part of a graph. Pass "
            f"momentum={new_momentum} to the BatchNormalization constructor instead."
        )

    graph = update_op.graph
    # The control inputs place the constant in its branch of a conditional.
    with graph.as_default(), tf.control_dependencies(constant_op.control_inputs):
        value = _encode_momentum(constant_op, new_momentum)
        copies = {constant_op: tf.constant(value, constant_op.outputs[0].dtype).op}

    operations = graph.get_operations()  # in creation order, so each op follows its inputs
    start = operations.index(constant_op) + 1
    stop = operations.index(update_op) + 1
    for op in operations[start:stop]:
        if any(predecessor in copies for predecessor in _get_predecessors(op)):
            copies[op] = _copy_op(op, copies)

    new_op = copies[update_op]
    new_update = new_op.outputs[0] if new_op.outputs else new_op
    new_update._unconditional_update = getattr(update, "_unconditional_update", False)  # tf.keras filters by this
    return new_update


def _copy_op(op: Operation, copies: Dict[Operation, Operation]) -> Operation:
    """Copy `op`, and connect it to the copies of those of its predecessors that are in `copies`."""
    inputs = [copies.get(tensor.op, tensor.op).outputs[tensor.value_index] for tensor in op.inputs]
    control_inputs = [copies.get(control_input, control_input) for control_input in op.control_inputs]
    output_dtypes = [tensor.dtype for tensor in op.outputs]
    with op.graph.as_default(), tf.control_dependencies(control_inputs):
        new_op: Operation = op.graph.create_op(op.type, inputs, output_dtypes, attrs=op.node_def.attr)
    return new_op


def _find_momentum_constant(update_op: Operation, momentum: float) -> Optional[Operation]:
    # A breadth-first search finds the nearest match, and so never the constant of a preceding layer.
    queue = collections.deque([update_op])
    visited_ops = {update_op}
    while queue:
        op = queue.popleft()
        if _is_float_scalar_constant(op):
            value = tf.make_ndarray(op.get_attr("value"))
            if np.isclose(value, _encode_momentum(op, momentum), rtol=1e-6, atol=0):
                return op
        unvisited_ops = [predecessor for predecessor in _get_predecessors(op) if predecessor not in visited_ops]
        visited_ops.update(unvisited_ops)
        queue.extend(unvisited_ops)
    return None


def _is_float_scalar_constant(op: Operation) -> bool:
    if op.type != "Const":
        return False
    output = op.outputs[0]
    return bool(output.dtype.is_floating and output.shape.ndims == 0)


def _encode_momentum(constant_op: Operation, momentum: float) -> float:
    """Return the value of `constant_op` for `momentum`. Some layers store the decay factor `1 - momentum` instead."""
    is_decay_factor = any(consumer.type in ("Mul", "Cast") for consumer in constant_op.outputs[0].consumers())
    return 1 - momentum if is_decay_factor else momentum


def _get_predecessors(op: Operation) -> List[Operation]:
    return [tensor.op for tensor in op.inputs] + list(op.control_inputs)
