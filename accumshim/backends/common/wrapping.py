"""Turns a new object into an accumulator around an inner optimizer, and an accumulator back into that optimizer.

Wrapping gives the object a generated class, which derives from the adapters and from the inner optimizer's class, and
the inner optimizer's own `__dict__`.
"""

import functools
from typing import Any, Callable, Dict, Iterable, List, Optional, Sequence, Set, Tuple

from ...core.counter import AccumulationSteps
from ...detection import GRAPH, KERAS3, TF_TRAIN, BackendSelection, get_imported_keras, is_in_session_graph
from ...framework_types import Optimizer, SideEffects, Variable
from ...training.hooks import install_hooks
from ...training.models import start_revision
from ...utils import horovod
from ...utils.call_stack import Caller, inspect_caller
from ...utils.model_inspection import is_compiled_with
from ...utils.patching import create_proxy, rebind_attributes, set_untracked_attribute
from ...utils.wrappers import find_outer_wrapper, forward_accum_iters, raise_for_outer_wrapper
from .. import get_adapter_classes
from .accumulator import AccumulatingOptimizer, AccumulationState, PresetConfig
from .loading import copy_slot_values
from .updater import BUFFER_PREFIX, EmulatedOptions, UpdaterConfig, exclude_variables

# The methods through which an optimizer updates one variable.
_VARIABLE_UPDATE_METHODS = (
    "update_step",
    "_apply_dense",
    "_apply_sparse",
    "_apply_sparse_duplicate_indices",
    "_resource_apply_dense",
    "_resource_apply_sparse",
    "_resource_apply_sparse_duplicate_indices",
)
# A subclass can override these without changing the update.
_NON_UPDATE_METHODS = {"get_config", "from_config", "minimize", "compute_gradients", "variables"}
# Each optimizer generation lists its variables in one of these attributes.
_VARIABLE_LIST_ATTRIBUTES = ("weights", "_weights", "_variables")


def get_public_class(cls: type) -> type:
    """Return the class that the user instantiated, without the bases that `wrap_optimizer` added."""
    public_class: type = vars(cls).get("_public_class", cls)
    return public_class


def wrap_optimizer(
    accumulator: AccumulatingOptimizer,
    optimizer: Optimizer,
    selection: BackendSelection,
    accum_iters: int,
    emulated_options: EmulatedOptions,
    preset: Optional[PresetConfig] = None,
) -> None:
    """Make `accumulator` accumulate gradients for `optimizer`.

    Args:
        accumulator: A new instance of a public class or of a user's subclass. Its class and `__dict__` are replaced.
        optimizer: The inner optimizer, or Horovod's DistributedOptimizer around it.
        selection: The Keras package and the generation of `optimizer`.
        accum_iters: The number of micro-batches per update.
        emulated_options: The options to implement for `optimizer`.
        preset: The arguments of `AdamAccumulate` or `SGDAccumulate`.

    Raises:
        ValueError: If a running `fit` uses `optimizer`.
        TypeError: If the class of `accumulator` derives from an incompatible generated class.
    """
    if _is_used_by_running_fit(optimizer, inspect_caller()):
        raise ValueError(
            "A running `fit` cannot change its optimizer. Call `accumulate` before `fit`, with accum_iters=2 or more, "
            "and set `optimizer.accum_iters` in the callback, starting with 1."
        )

    adapter_classes = get_adapter_classes(selection.generation)
    mixins = adapter_classes
    inner_optimizer = optimizer
    horovod_reducer = None
    if horovod.is_distributed_optimizer(optimizer):
        horovod_reducer = horovod.HorovodReducer(optimizer)
        inner_optimizer = horovod_reducer.inner_optimizer
        mixins = (horovod.HorovodMixin, *adapter_classes)

    inner_class: type = inner_optimizer.__class__  # for a proxy, this is the class behind it
    accumulator_class = _create_accumulator_class(get_public_class(type(accumulator)), mixins, inner_class)
    vars(inner_optimizer).update(vars(accumulator))
    object.__setattr__(accumulator, "__class__", accumulator_class)
    rebind_attributes(accumulator, inner_optimizer)

    subclass_optimizer = None
    if _overrides_update(accumulator_class, adapter_classes, type(inner_optimizer)):
        subclass_optimizer = create_proxy(accumulator, _create_adapter_bypass(accumulator_class))
    config = UpdaterConfig(
        inner_optimizer,
        selection.keras,
        emulated_options,
        use_fused_kernels=accum_iters > 1,
        subclass_optimizer=subclass_optimizer,
        horovod_reducer=horovod_reducer,
    )
    state = AccumulationState(selection, config, AccumulationSteps(accum_iters), preset)
    set_untracked_attribute(inner_optimizer, "_accumulation", state)
    accumulator._finish_wrapping()
    if accum_iters > 1:
        accumulator._build_counter()

    forward_accum_iters(selection.keras)
    for keras in get_imported_keras():  # a tf.train optimizer can train a model of any of them
        install_hooks(keras)


def unwrap_optimizer(accumulator: AccumulatingOptimizer) -> None:
    """Give `accumulator` the class of its inner optimizer, and remove the accumulation state.

    Raises:
        ValueError: If that would lose pending micro-batches, state or an option, or if a step cannot be built again.
    """
    caller = inspect_caller()
    state = accumulator._accumulation
    inner_optimizer = state.config.inner_optimizer
    _validate_unwrapping(accumulator, caller)
    accumulator._set_accum_iters(1, caller)  # for the user's compiled steps, which accumshim cannot trace again

    _remove_listed_variables(inner_optimizer, [*state.cycle.variables, state.cycle.counter.variable])
    if state.selection.generation != KERAS3 or state.selection.keras.framework == "tensorflow":
        _remove_checkpoint_dependencies(inner_optimizer)
    start_revision()  # makes its models discard their training functions
    del vars(inner_optimizer)["_accumulation"]
    object.__setattr__(accumulator, "__class__", type(inner_optimizer))
    if state.selection.generation == GRAPH:
        _copy_slots_to_next_step(state)


def _is_used_by_running_fit(optimizer: object, caller: Caller) -> bool:
    return any(is_compiled_with(model, optimizer) for model in caller.fitting_models)


# Generated classes.


@functools.lru_cache(maxsize=None)
def _create_accumulator_class(public_class: type, mixins: Tuple[type, ...], inner_class: type) -> type:
    leading_mixins = [leading_mixin for mixin in mixins for leading_mixin in getattr(mixin, "_leading_mixins", ())]
    if not hasattr(public_class, "_public_class"):
        bases = (*leading_mixins, public_class, *mixins, _create_update_guard(inner_class), inner_class)
        # With the same module and name, Keras saves it as `public_class`.
        namespace = {
            "__module__": public_class.__module__,
            "__doc__": public_class.__doc__,
            "_public_class": public_class,
        }
        return type(public_class.__name__, bases, namespace)

    # `public_class` already derives from a generated class, as Horovod's does. Its code may rely on `self.__class__`.
    user_names = _get_attribute_names(_get_user_classes(public_class, inner_class))
    overrides_leading_mixin = bool(user_names & _get_attribute_names(leading_mixins))
    if not issubclass(public_class, inner_class) or overrides_leading_mixin:
        raise TypeError(
            f"{public_class.__name__} subclasses the class of another accumulator, and cannot be used with this "
            f"{inner_class.__name__}. Subclass the inner optimizer's class, and pass an instance to `accumulate`."
        )
    return public_class


@functools.lru_cache(maxsize=None)
def _create_update_guard(inner_class: type) -> type:
    """Create a mixin that raises if a wrapper calls a per-variable update method, which would bypass the buffers."""

    def create_guarded_method(name: str) -> Callable[..., SideEffects]:
        update_variable = getattr(inner_class, name)

        @functools.wraps(update_variable)
        def guarded_method(self: AccumulatingOptimizer, *args: Any, **kwargs: Any) -> SideEffects:
            if not self._is_subclass_proxy and self._accumulation.cycle.is_buffered:
                raise_for_outer_wrapper(find_outer_wrapper(self, inspect_caller()))
            return update_variable(self, *args, **kwargs)

        return guarded_method

    methods = {name: create_guarded_method(name) for name in _VARIABLE_UPDATE_METHODS if hasattr(inner_class, name)}
    return type("UpdateGuard", (), methods)


@functools.lru_cache(maxsize=None)
def _create_adapter_bypass(accumulator_class: type) -> type:
    """Create a mixin that undoes accumshim's overrides, which leaves the inner optimizer with a subclass's methods."""
    namespace: Dict[str, object] = {"_is_subclass_proxy": True}
    overridden_names: Set[str] = set()
    for cls in accumulator_class.__mro__:
        if _is_accumshim_class(cls):
            overridden_names |= _get_attribute_names([cls]) - set(_VARIABLE_UPDATE_METHODS)
            continue
        for name, value in vars(cls).items():
            if name in overridden_names:
                namespace.setdefault(name, value)
    return type("AdapterBypass", (), namespace)


def _overrides_update(accumulator_class: type, adapter_classes: Sequence[type], inner_class: type) -> bool:
    """Return whether a user's subclass of an accumulator overrides methods that only the inner optimizer calls."""
    adapter_names = _get_attribute_names(base for adapter_class in adapter_classes for base in adapter_class.__mro__)
    user_names = _get_attribute_names(_get_user_classes(accumulator_class, inner_class))
    return any(hasattr(inner_class, name) for name in user_names - adapter_names - _NON_UPDATE_METHODS)


def _is_accumshim_class(cls: type) -> bool:
    return cls.__module__.startswith("accumshim.") or "_public_class" in vars(cls)


def _get_user_classes(accumulator_class: type, inner_class: type) -> List[type]:
    return [cls for cls in accumulator_class.__mro__ if not _is_accumshim_class(cls) and cls not in inner_class.__mro__]


def _get_attribute_names(classes: Iterable[type]) -> Set[str]:
    return {name for cls in classes for name in vars(cls) if not name.startswith("__")}


# Unwrapping.


def _validate_unwrapping(accumulator: AccumulatingOptimizer, caller: Caller) -> None:
    state = accumulator._accumulation
    is_tf_train_in_graph = state.selection.generation == TF_TRAIN and is_in_session_graph()
    if state.graph_states or is_tf_train_in_graph:
        raise ValueError(
            "A TF1 graph cannot change its training op. Build a graph with the inner optimizer, and restore into it."
        )
    pending = accumulator.pending
    if pending:
        raise ValueError(
            f"{pending} micro-batches are pending. Call `flush()` or `discard()` before `stop_accumulating`."
        )
    if state.deferred is not None:
        raise ValueError(
            "`optimizer` is a copy whose slots are not loaded yet. Run one training step before `stop_accumulating`."
        )
    if _is_used_by_running_fit(accumulator, caller):
        raise ValueError("A running `fit` cannot change its optimizer. Set `optimizer.accum_iters = 1` instead.")

    lost_features = [f"`{name}`" for name, value in state.config.emulated_options._asdict().items() if value]
    if state.config.horovod_reducer is not None:
        lost_features.append("Horovod's all-reduce")
    if lost_features:
        raise ValueError(
            f"The inner optimizer would train without {lost_features[0]}. Set `optimizer.accum_iters = 1` instead."
        )


def _remove_listed_variables(optimizer: Optimizer, cycle_variables: Sequence[Variable]) -> None:
    for name in _VARIABLE_LIST_ATTRIBUTES:
        listed_variables = vars(optimizer).get(name, [])
        remaining_variables = exclude_variables(listed_variables, cycle_variables)
        if len(remaining_variables) < len(listed_variables):
            # Assign a new list, because a checkpoint rejects a tracked list from which an element was removed.
            setattr(optimizer, name, remaining_variables)


def _remove_checkpoint_dependencies(optimizer: Optimizer) -> None:
    """Remove the buffers from the named dependencies and from OptimizerV2's slots. No public method does that."""
    attributes = vars(optimizer)
    for name, value in attributes.items():
        if name.endswith("unconditional_checkpoint_dependencies"):
            value[:] = [dependency for dependency in value if not dependency.name.startswith(BUFFER_PREFIX)]

    slot_names = attributes.get("_slot_names", [])
    slot_names[:] = [name for name in slot_names if not name.startswith(BUFFER_PREFIX)]

    dependencies_by_name = attributes.get("_self_unconditional_dependency_names", {})
    slots = attributes.get("_slots", {})  # tf.train's outer key is the slot name, and OptimizerV2's inner key
    for mapping in [dependencies_by_name, slots, *slots.values()]:
        buffer_keys = [key for key in mapping if str(key).startswith(BUFFER_PREFIX)]
        for key in buffer_keys:
            del mapping[key]


def _copy_slots_to_next_step(state: AccumulationState) -> None:
    """Make the next `get_updates` of a graph-mode optimizer keep the slot values, where it would start from zero."""
    optimizer = state.config.inner_optimizer

    def get_updates_once(*args: Any, **kwargs: Any) -> SideEffects:
        del vars(optimizer)["get_updates"]
        with state.updater.variable_scope([]):
            slot_values = optimizer.get_weights()
        updates = optimizer.get_updates(*args, **kwargs)
        with state.updater.variable_scope([]):
            copy_slot_values(slot_values, optimizer.weights, state.selection.keras)
        return updates

    vars(optimizer)["get_updates"] = get_updates_once
