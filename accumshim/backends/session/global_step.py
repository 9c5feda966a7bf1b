"""Makes tf.train's `global_step` count updates, and fails a script that increments it for each micro-batch."""

from typing import Callable, Dict, List, Optional, Sequence

import tensorflow as tf

from ...detection import TF_TRAIN, get_generation, is_in_session_graph
from ...framework_types import Operation, Optimizer, SideEffects, Tensor, Variable
from ...ops.tensorflow import compat, tracing
from ...ops.tensorflow.compat import v1
from ...ops.tensorflow.gradients import add_control_dependency
from ...utils.call_stack import Caller
from ...utils.model_inspection import flatten_optimizers, iterate_attributes
from ..common.updater import InnerUpdate
from .presets import PresetOptimizer
from .updater import UnsavedVariable

_INCREMENTED_MESSAGE = (
    "`global_step` was incremented between two updates, so schedules would run too fast. Pass it to `minimize` or "
    "`apply_gradients`, and accumshim increments it for each update. Delete your own line that does so, in BERT "
    "`train_op = tf.group(train_op, [global_step.assign(new_global_step)])`."
)
_NO_PREVIOUS_VALUE = 2**62

# These always increment the `global_step` that they are given.
_INCREMENTING_METHODS = (v1.train.Optimizer.apply_gradients, PresetOptimizer.apply_gradients)


class GlobalStep:
    """The `global_step` of one call of `apply_gradients`, which also applies to a flush of that call's cycle.

    Args:
        optimizer: The inner optimizer.
        variable: The `global_step` argument.
        options: The call's further keyword arguments, for the inner optimizer.
    """

    def __init__(self, optimizer: Optimizer, variable: Optional[Variable], options: Dict[str, object]) -> None:
        self._optimizer = optimizer
        self._variable = variable
        self._options = options
        self._is_passed_to_optimizer = False
        if variable is not None:
            self._is_passed_to_optimizer = get_generation(optimizer) == TF_TRAIN and is_in_session_graph()
        self._is_ignored_by_optimizer = False  # it got the variable and did not increment it, as BERT's does
        self._validator: Optional[GlobalStepValidator] = None

    def apply_and_increment(
        self, apply_update: InnerUpdate, gradients: List[Tensor], variables: List[Variable]
    ) -> SideEffects:
        """Apply an update with the call's options, and increment the global step. This is an `update_wrapper`."""
        if self._is_passed_to_optimizer:
            graph = v1.get_default_graph()
            previous_op_count = len(graph.get_operations())
            update = apply_update(gradients, variables, global_step=self._variable, **self._options)
            new_ops = graph.get_operations()[previous_op_count:]
            self._is_ignored_by_optimizer = not _has_assignment(new_ops, self._variable)
            needs_increment = self._is_ignored_by_optimizer
        else:
            update = apply_update(gradients, variables, **self._options)
            needs_increment = self._variable is not None

        if not needs_increment:
            return update
        with tracing.control_dependencies(update):
            return v1.assign_add(self._variable, 1)

    def add_validation(self, gradients: List[Tensor], is_buffered: bool, caller: Caller) -> List[Tensor]:
        """Return `gradients`, dependent on a check that the script does not increment the global step itself."""
        # Keras' TFOptimizer passes a counter of its own, and XLA drops assertions.
        if caller.is_keras or tracing.is_in_xla():
            return gradients
        if self._is_passed_to_optimizer and not _always_increments(self._optimizer):
            self._validator = _create_offset_validator(self._variable, self._optimizer.iterations)
        elif self._variable is None and is_buffered:
            self._validator = _create_schedule_validator(self._optimizer)
        return gradients if self._validator is None else self._validator.add_assertion(gradients)

    def record_value(self, step: SideEffects) -> SideEffects:
        """Return the op that activates the check, if it is needed. That is known only once the update is built."""
        script_may_increment = self._variable is None or self._is_ignored_by_optimizer
        if self._validator is None or not script_may_increment:
            return None
        return self._validator.record_value(step)


class GlobalStepValidator:
    """Fails a micro-batch if a value has increased in each of the latest `history_length` micro-batches.

    Args:
        read_value: Builds the op that reads the int64 value.
        history_length: The number of consecutive increases that is an error.
    """

    def __init__(self, read_value: Callable[[], Tensor], history_length: int) -> None:
        self._read_value = read_value
        self._history = UnsavedVariable([_NO_PREVIOUS_VALUE] * history_length, tf.int64, "global_step_seen")
        self._values: Tensor = None  # the current value, followed by the history

    def add_assertion(self, gradients: List[Tensor]) -> List[Tensor]:
        """Return `gradients` with a control dependency on the assertion."""
        first_gradient = getattr(gradients[0], "values", gradients[0])  # of an IndexedSlices
        with tracing.control_dependencies(first_gradient):
            self._values = tf.concat([[self._read_value()], self._history.value()], 0)
        increases = self._values[:-1] - self._values[1:]
        # The script's increment races with this read, so one for each run appears as up to two. More is a restore.
        is_valid = tf.reduce_any((increases < 1) | (increases > 2))
        return add_control_dependency(tf.Assert(is_valid, [_INCREMENTED_MESSAGE]), gradients)

    def record_value(self, step: SideEffects) -> SideEffects:
        """Add the current value to the history after `step`. Without this op, the assertion always passes."""
        with tracing.control_dependencies(step):
            return self._history.assign(self._values[:-1])


def _always_increments(optimizer: Optimizer) -> bool:
    optimizer_class: type = type(optimizer)
    return getattr(optimizer_class, "apply_gradients", None) in _INCREMENTING_METHODS


def _create_offset_validator(global_step: Variable, iterations: Variable) -> GlobalStepValidator:
    """Validate a global step that accumshim increments, whose offset from `iterations` must therefore be constant."""

    def read_offset() -> Tensor:
        return tf.cast(global_step.read_value(), tf.int64) - iterations.read_value()

    return GlobalStepValidator(read_offset, history_length=1)


def _create_schedule_validator(optimizer: Optimizer) -> Optional[GlobalStepValidator]:
    """Validate the graph's global step, which was not passed, if a setting of `optimizer` is computed from it."""
    global_step: Variable = next(iter(v1.get_collection(v1.GraphKeys.GLOBAL_STEP)), None)
    if not hasattr(global_step, "read_value"):
        return None
    symbolic_settings = [
        value
        for nested_optimizer in flatten_optimizers(optimizer)
        for value in iterate_attributes(nested_optimizer)
        if isinstance(value, tf.Tensor) and hasattr(value, "op")
    ]
    if not _depends_on_op(symbolic_settings, global_step.op):
        return None

    def read_global_step() -> Tensor:
        return tf.cast(global_step.read_value(), tf.int64) + 0

    # Another accumulator may increment it once in a cycle, but never in two consecutive micro-batches.
    return GlobalStepValidator(read_global_step, history_length=2)


def _depends_on_op(tensors: List[Tensor], target_op: Operation) -> bool:
    visited_ops = {tensor.op for tensor in tensors}
    stack = list(visited_ops)
    while stack:
        input_ops = {tensor.op for tensor in stack.pop().inputs}
        stack.extend(input_ops - visited_ops)
        visited_ops |= input_ops
    return target_op in visited_ops


def _has_assignment(ops: Sequence[Operation], variable: Variable) -> bool:
    """Return whether any of `ops` assigns to `variable`."""
    graph = v1.get_default_graph()
    handle = variable.op.outputs[0] if compat.is_reference_variable(variable) else variable.handle
    if graph.building_function and handle.graph is not graph:  # in a branch of a TF2 conditional
        handle = graph.capture(handle)
    for op in ops:
        if not op.type.startswith("Assign"):
            continue
        target = op.inputs[0]
        while target.op.type.endswith(("Switch", "Enter", "Identity")):
            target = target.op.inputs[0]
        if target is handle:
            return True
    return False
