"""Converts the config and the state in a file that an earlier optimizer generation or a pasted class has saved.

A pasted class is an `AdamAccumulate` or `SGDAccumulate` that a script defines itself, without accumshim.
"""

import logging
from typing import Iterator, List, NamedTuple, Optional, Sequence

import numpy as np

from ..backends.common.accumulator import AccumulationState
from ..backends.common.loading import SavedValues, get_inner_variables, get_shape
from ..core.buffers import get_buffer_shapes
from ..core.counter import decode_pending
from ..detection import GRAPH, KERAS3, OPTIMIZER_V2, OPTIMIZER_V3, Keras, is_standalone_file_version
from ..framework_types import Array, Config, Optimizer, Shape, Variable

logger = logging.getLogger("accumshim")

# From tf.keras 2.11 on, these list their first two slots interleaved: both for one variable, then both for the next.
_CLASSES_WITH_INTERLEAVED_SLOTS = ("Adam", "AdamW", "Adamax", "Adadelta", "Ftrl")
# These have the same slots in every generation.
_CLASSES_WITH_PORTABLE_SLOTS = (*_CLASSES_WITH_INTERLEAVED_SLOTS, "SGD", "RMSprop", "Adagrad")
# Earlier generations create the slot for AMSGrad or for the momentum even if that option is disabled.
_CLASSES_WITH_UNUSED_SLOTS = ("Adam", "SGD")

_OPTIONS_REMOVED_IN_KERAS3 = ("jit_compile", "is_legacy_optimizer", "schedule_decay")
_DEFAULT_SCHEDULE_DECAY = 0.004


class LoadContext(NamedTuple):
    """The context in which a config is loaded."""

    keras: Keras  # the package for which the optimizer is created
    custom_objects: Optional[Config]
    is_loading_model: bool  # Keras' `load_model` is running, and passes the saved state next
    file_keras_version: str  # as recorded in the .h5 file that is being loaded, or ""


class FileOrigin(NamedTuple):
    """The optimizer that saved a file."""

    generation: str
    micro_batches_per_update: Optional[int] = None  # set for a pasted class, whose `iterations` counts micro-batches


class DeserializedOptimizer(NamedTuple):
    optimizer: Optimizer
    emulated_options: Config  # saved options that the optimizer no longer has, which the accumulator must apply


class _OptimizerState(NamedTuple):
    """The variables of an inner optimizer, or their values."""

    scalars: List[Array]  # such as the step count
    slots: List[Array]  # in the order of the earlier generations: the first slot of every variable, then the second


def infer_generation(optimizer_config: Config) -> str:
    """Return the generation of the Keras optimizer that produced a config."""
    if "use_ema" in optimizer_config:
        return KERAS3 if "loss_scale_factor" in optimizer_config else OPTIMIZER_V3
    return OPTIMIZER_V2 if "name" in optimizer_config else GRAPH


def migrate_config(optimizer_config: Config, context: LoadContext) -> Config:
    """Return an equivalent config that the optimizers of `context.keras` accept.

    Raises:
        ValueError: If the config depends on an option that Keras has removed.
    """
    keras = context.keras
    config = dict(optimizer_config)
    if "lr" in config and keras.generation != GRAPH:
        config["learning_rate"] = config.pop("lr")
    if keras.generation == KERAS3:
        config = _remove_keras2_options(config)

    # In standalone Keras, `clipnorm` limits the norm over all variables.
    has_global_clipnorm = config.get("clipnorm") and is_standalone_file_version(context.file_keras_version)
    if has_global_clipnorm and not keras.is_standalone:
        config["global_clipnorm"] = config.pop("clipnorm")
    return config


def _remove_keras2_options(config: Config) -> Config:
    schedule_decay = config.get("schedule_decay", _DEFAULT_SCHEDULE_DECAY)
    if not np.isclose(schedule_decay, _DEFAULT_SCHEDULE_DECAY):
        raise ValueError(
            f"Keras 3's Nadam has no `schedule_decay`, but the file has schedule_decay={schedule_decay!r}. To load the "
            "model without its optimizer, pass compile=False."
        )
    config = {name: value for name, value in config.items() if name not in _OPTIONS_REMOVED_IN_KERAS3}
    for schedule in _iterate_serialized_objects(config):
        if schedule["config"].get("name", "") is None:
            del schedule["config"]["name"]
    return config


def deserialize_inner_optimizer(serialized_optimizer: Config, context: LoadContext) -> DeserializedOptimizer:
    """Create the inner optimizer of an `Accumulate` from the result of `optimizers.serialize`."""
    keras = context.keras
    registry = dict(keras.module.utils.get_custom_objects())
    registry.update(context.custom_objects or {})
    # In an .h5 file, tf.keras records two names for a registered class, and then looks up the wrong one.
    for serialized_object in _iterate_serialized_objects(serialized_optimizer):
        registered_name = serialized_object.get("registered_name")
        if registered_name in registry:
            registry.setdefault(serialized_object["class_name"], registry[registered_name])

    saved_class_name = serialized_optimizer["class_name"]
    class_name = saved_class_name.replace("Custom>", "")
    is_user_class = isinstance(registry.get(saved_class_name), type)
    emulated_options = {}
    if class_name in vars(keras.module.optimizers) and not is_user_class:
        saved_config = serialized_optimizer["config"]
        config = migrate_config(saved_config, context)
        if "decay" in config and keras.generation == KERAS3:
            emulated_options["decay"] = config.pop("decay")
        if "global_clipnorm" in config and "global_clipnorm" not in saved_config:
            emulated_options["global_clipnorm"] = config.pop("global_clipnorm")
        if keras.generation == KERAS3:
            serialized_optimizer = {"class_name": class_name, "config": config}
        else:
            serialized_optimizer = dict(serialized_optimizer, config=config)

    optimizer = keras.module.optimizers.deserialize(serialized_optimizer, custom_objects=registry)
    return DeserializedOptimizer(optimizer, emulated_options)


def _iterate_serialized_objects(value: object) -> Iterator[Config]:
    """Yield every dict with a "class_name" in `value`, at any depth."""
    if isinstance(value, dict):
        if "class_name" in value:
            yield value
        for child in value.values():
            yield from _iterate_serialized_objects(child)
    elif isinstance(value, list):
        for child in value:
            yield from _iterate_serialized_objects(child)


def migrate_state(state: AccumulationState, origin: FileOrigin, values: List[Array]) -> List[Array]:
    """Convert saved arrays to the layout of an accumulator's state variables.

    Args:
        state: The state of the accumulator that is being loaded.
        origin: The optimizer that saved `values`.
        values: The arrays in the file.

    Raises:
        ValueError: If the saved slots have no equivalent in the accumulator's inner optimizer.
    """
    generation = state.selection.generation
    if not values or not state.cycle.trained_variables:
        return values
    if origin.micro_batches_per_update:
        update_count = _count_updates(values[0], origin.micro_batches_per_update)
        values = [update_count, *values[1:]]
    if origin.generation == generation and generation != GRAPH:
        return values

    optimizer_values, cycle_values = _split_state(values, state)
    variables = get_inner_variables(state)[0]
    if {origin.generation, generation} & {OPTIMIZER_V3, KERAS3}:
        if origin.generation == KERAS3 or not state.updater.is_builtin(*_CLASSES_WITH_PORTABLE_SLOTS):
            class_name = type(state.config.inner_optimizer).__name__
            raise ValueError(f"The file is from a Keras whose {class_name} has different state variables.")
    elif generation == GRAPH and len(optimizer_values) == len(variables):
        return optimizer_values + cycle_values
    return _migrate_optimizer_values(optimizer_values, origin.generation, variables, state) + cycle_values


def _migrate_optimizer_values(
    values: List[Array], saved_generation: str, variables: List[Variable], state: AccumulationState
) -> List[Array]:
    """Return one value for each of the inner optimizer's `variables`."""
    generation = state.selection.generation
    class_name = type(state.config.inner_optimizer).__name__
    saved = _group_optimizer_state(values, saved_generation, state)
    current = _group_optimizer_state(variables, generation, state)

    may_have_unused_slots = class_name in _CLASSES_WITH_UNUSED_SLOTS and generation != GRAPH
    unused_slot_count = len(state.cycle.trained_variables) if may_have_unused_slots else 0
    if len(saved.slots) - len(current.slots) not in (0, unused_slot_count):
        raise ValueError(
            f"The file has {len(saved.slots)} slot variables, but this {class_name} has {len(current.slots)}."
        )

    values_by_id = {id(variable): value for variable, value in zip(current.slots, saved.slots)}
    has_step_count = bool(saved.scalars) and saved.scalars[0].dtype.kind == "i"  # Keras 2.2 omits it for some classes
    if has_step_count:
        values_by_id.update({id(variable): value for variable, value in zip(current.scalars, saved.scalars)})
    for variable in variables:
        # A variable that the file lacks, such as Keras 3's learning rate, keeps the value from the config.
        if id(variable) not in values_by_id:
            values_by_id[id(variable)] = np.asarray(state.updater.read_scalar(variable))
    return [values_by_id[id(variable)] for variable in variables]


def find_pending(values: List[Array]) -> int:
    """Return the pending count in a state whose variables are not known yet, as in a pickle of format 2.

    The counter and the total weight are the last two adjacent scalars that are followed by a buffer.
    """
    for index in reversed(range(1, len(values) - 2)):
        counter, total_weight, first_buffer = values[index : index + 3]
        are_scalars = np.ndim(counter) == 0 and np.ndim(total_weight) == 0
        if are_scalars and np.ndim(first_buffer) > 0 and float(counter).is_integer():
            return decode_pending(float(counter))
    return 0


def _count_updates(micro_batch_count: Array, micro_batches_per_update: int) -> Array:
    update_count, pending = divmod(round(float(micro_batch_count)), micro_batches_per_update)
    if pending:
        logger.warning(
            "The file was saved %d micro-batches into an accumulation cycle, without their gradients.", pending
        )
    return np.asarray(update_count)


def _split_state(values: List[Array], state: AccumulationState) -> SavedValues:
    """Separate the inner optimizer's arrays from the accumulation cycle's, which are last if they are present."""
    for has_row_masks in (True, False):
        buffer_shapes = get_buffer_shapes(state.cycle.trained_variables, state.updater.ops.get_dtype, has_row_masks)
        expected_shapes = [(), *buffer_shapes]  # the counter is first
        cycle_values = values[-len(expected_shapes) :]
        has_expected_shapes = [value.shape for value in cycle_values] == expected_shapes
        if has_expected_shapes and cycle_values[0].dtype.kind == "f":
            optimizer_values = values[: -len(expected_shapes)]
            return SavedValues(optimizer_values, _migrate_cycle_values(cycle_values, has_row_masks, state))
    return SavedValues(values, [])


def _migrate_cycle_values(cycle_values: List[Array], has_row_masks: bool, state: AccumulationState) -> List[Array]:
    """Add or remove the row masks, which only the updaters with sparse updates have."""
    counter, total_weight, *buffers = cycle_values
    remaining_buffers = iter(buffers)
    migrated_values = [counter, total_weight]
    for variable in state.cycle.trained_variables:
        migrated_values.append(next(remaining_buffers))
        shape = get_shape(variable)
        if not shape:  # a scalar has no rows
            continue
        row_mask = next(remaining_buffers) if has_row_masks else np.zeros(shape[:1], "float32")
        if state.updater.has_sparse_updates:
            migrated_values.append(row_mask)
    return migrated_values + list(remaining_buffers)  # the imaginary parts of complex variables


def _group_optimizer_state(arrays: Sequence[Array], generation: str, state: AccumulationState) -> _OptimizerState:
    """Divide an inner optimizer's variables or values, in the layout of `generation`, into scalars and slots."""
    optimizer = state.config.inner_optimizer
    variable_shapes = [get_shape(variable) for variable in state.cycle.trained_variables]
    is_interleaved = (
        generation in (OPTIMIZER_V3, KERAS3) and type(optimizer).__name__ in _CLASSES_WITH_INTERLEAVED_SLOTS
    )
    has_moving_averages = getattr(optimizer, "use_ema", False)  # they precede the other slots

    scalar_count = _count_leading_scalars([get_shape(array) for array in arrays])
    if scalar_count < len(arrays):
        # If the model's first variables are scalars, so are the first slots.
        adjacent_slots_per_variable = 2 if is_interleaved and not has_moving_averages else 1
        scalar_count -= _count_leading_scalars(variable_shapes) * adjacent_slots_per_variable

    slots = list(arrays[scalar_count:])
    if is_interleaved:
        start = len(variable_shapes) if has_moving_averages else 0
        stop = start + 2 * len(variable_shapes)
        interleaved_slots = slots[start:stop]
        slots[start:stop] = interleaved_slots[::2] + interleaved_slots[1::2]
    return _OptimizerState(list(arrays[:scalar_count]), slots)


def _count_leading_scalars(shapes: Sequence[Shape]) -> int:
    for index, shape in enumerate(shapes):
        if shape:
            return index
    return len(shapes)
