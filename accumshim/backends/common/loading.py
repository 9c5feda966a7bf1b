"""Loads a saved list of arrays into an accumulator, whatever the `accum_iters` with which it was saved."""

from typing import Callable, List, NamedTuple, Sequence, TypeVar

import numpy as np

from ...core.buffers import get_buffer_shapes
from ...detection import Keras
from ...framework_types import Array, Model, Shape, Variable
from ...utils.call_stack import Caller
from ...utils.model_inspection import flatten_layers
from .accumulator import AccumulatingOptimizer, AccumulationState, DeferredState
from .updater import exclude_variables

Result = TypeVar("Result")


class StateLengthError(ValueError):
    """A saved state has too few or too many arrays for the optimizer."""


class InnerVariables(NamedTuple):
    """The saved variables that do not belong to the cycle."""

    variables: List[Variable]
    cycle_start_index: int  # how many of them precede the cycle's variables. A wrapper lists more after those


class SavedValues(NamedTuple):
    inner_values: List[Array]
    cycle_values: List[Array]  # the counter comes first. Empty if the state was saved without buffers


def get_shape(variable: Variable) -> Shape:
    return tuple(int(length) for length in variable.shape)


def get_inner_variables(state: AccumulationState) -> InnerVariables:
    state_variables = state.updater.get_state_variables()
    cycle_variables = state.cycle.variables
    cycle_ids = {id(variable) for variable in cycle_variables}
    cycle_indices = [index for index, variable in enumerate(state_variables) if id(variable) in cycle_ids]
    cycle_start_index = min(cycle_indices, default=len(state_variables))
    return InnerVariables(exclude_variables(state_variables, cycle_variables), cycle_start_index)


def load_state(accumulator: AccumulatingOptimizer, saved_values: Sequence[Array], caller: Caller) -> None:
    """Implement `set_weights`.

    Args:
        accumulator: The optimizer to load into.
        saved_values: The state of an accumulator, or that of its inner optimizer alone.
        caller: Under `load_model`, the values may have an older layout, and `accum_iters` keeps its value.

    Raises:
        ValueError: If the number or the shapes of the values do not match the optimizer's variables.
        RuntimeError: In place of that ValueError, where `load_model` would otherwise hide a mismatch.
    """
    state = accumulator._accumulation
    values = [np.asarray(value) for value in saved_values]
    if not caller.is_loading_model:
        _load_values(accumulator, values, caller)
        return
    if len(values) == 1 and not values[0].any():  # before the first step, tf.keras saves only `iterations`
        return

    accum_iters = accumulator._read_accum_iters()  # the file's value, or the one that the user requested
    try:
        _load_values(accumulator, state.migrate(values), caller)
    except ValueError as error:
        # Keras rightly warns and continues if it has not built the optimizer, or if layers were frozen after training.
        if not state.cycle.trained_variables:
            raise
        if caller.model is not None and _has_frozen_layers(caller.model, state.selection.keras):
            raise
        # Keras would catch a ValueError, and continue to train with a new optimizer state.
        raise RuntimeError(f"{error} To load the model without its optimizer, pass compile=False.") from error
    if accumulator._read_accum_iters() != accum_iters:
        accumulator._set_accum_iters(accum_iters, caller)


def build_and_load(
    accumulator: AccumulatingOptimizer, deferred: DeferredState, build: Callable[[], Result], caller: Caller
) -> Result:
    """Create the variables of a copied accumulator, and load its state. Settings that were changed on the copy stay.

    Args:
        accumulator: The copy.
        deferred: The state that it was copied with.
        build: Creates the variables.
        caller: The caller of the current entry point.

    Returns:
        The result of `build`.
    """
    state = accumulator._accumulation
    accum_iters = accumulator._read_accum_iters()
    # The iteration count and the learning rate exist before `build`, and have had the copied values from the start.
    setting_variables = get_inner_variables(state).variables
    iterations = getattr(accumulator, "iterations", None)
    if hasattr(iterations, "assign"):
        setting_variables.append(iterations)
    with state.updater.variable_scope([]):
        setting_values = accumulator._read_values(setting_variables)

    result = build()

    with state.updater.variable_scope([]):
        _load_values(accumulator, deferred.values, caller, keep_cycle=not deferred.is_discarded)
        state.deferred = None
        accumulator._assign_values(setting_variables, setting_values)
        if accumulator._read_accum_iters() != accum_iters:
            accumulator._resize_cycle(accum_iters, caller)
    return result


def copy_slot_values(values: Sequence[Array], variables: Sequence[Variable], keras: Keras) -> None:
    """Fill the new slots that graph-mode Keras creates for each training function, if the shapes of `values` match."""
    if [np.shape(value) for value in values] == [get_shape(variable) for variable in variables]:
        keras.module.backend.batch_set_value(list(zip(variables, values)))


def _has_frozen_layers(model: Model, keras: Keras) -> bool:
    return any(layer.weights and not layer.trainable for layer in flatten_layers(model, keras))


def _load_values(
    accumulator: AccumulatingOptimizer, values: List[Array], caller: Caller, keep_cycle: bool = True
) -> None:
    state = accumulator._accumulation
    inner_values, cycle_values = _split_values(state, values)
    if not cycle_values or not keep_cycle:
        state.cycle.counter.read_steps()
        cycle_values = [np.float32(state.cycle.counter.get_empty_value())]
    encoded_count = cycle_values[0]
    if encoded_count:  # micro-batches are pending, or `accum_iters` was assigned
        accumulator._add_buffers(caller)

    variables = get_inner_variables(state).variables + state.cycle.variables
    new_values = inner_values + cycle_values
    new_values += [np.zeros(get_shape(variable), "float32") for variable in variables[len(new_values) :]]
    accumulator._assign_values(variables, new_values[: len(variables)])


def _split_values(state: AccumulationState, values: List[Array]) -> SavedValues:
    """Separate the cycle's values from the inner optimizer's, and validate their number and their shapes."""
    updater = state.updater
    inner_variables, cycle_start_index = get_inner_variables(state)
    cycle_shapes = _get_cycle_shapes(state)
    # A file of format 1 may lack the buffers for imaginary parts.
    complex_count = sum("complex" in updater.ops.get_dtype(variable) for variable in state.cycle.trained_variables)
    cycle_value_count = len(values) - len(inner_variables)
    if cycle_value_count not in (0, len(cycle_shapes), len(cycle_shapes) - complex_count):
        raise StateLengthError(
            f"The saved optimizer state has {len(values)} arrays, but this optimizer has "
            f"{len(updater.get_state_variables())}. Build it for the same trainable weights, and use the same "
            "optimizer class."
        )

    cycle_end_index = cycle_start_index + cycle_value_count
    inner_values = values[:cycle_start_index] + values[cycle_end_index:]
    cycle_values = values[cycle_start_index:cycle_end_index]
    expected_shapes = [get_shape(variable) for variable in inner_variables] + cycle_shapes
    for value, expected_shape in zip(inner_values + cycle_values, expected_shapes):
        if value.shape != expected_shape:
            raise ValueError(
                f"The saved optimizer state has an array of shape {value.shape} where this optimizer has one of "
                f"shape {expected_shape}. Load it into the model that it was saved from."
            )
    return SavedValues(inner_values, cycle_values)


def _get_cycle_shapes(state: AccumulationState) -> List[Shape]:
    """Return the shapes of the cycle's variables, or the shapes that they would have if the cycle were buffered."""
    if state.cycle.variables:
        return [get_shape(variable) for variable in state.cycle.variables]
    if not state.cycle.trained_variables:
        return []
    updater = state.updater
    buffer_shapes = get_buffer_shapes(state.cycle.trained_variables, updater.ops.get_dtype, updater.has_sparse_updates)
    counter_shape = ()
    return [counter_shape, *buffer_shapes]
