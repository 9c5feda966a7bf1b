"""The base classes of all adapters. An adapter overrides the optimizer methods through which gradients arrive."""

from typing import Any, Dict, Iterable, List, Optional, Sequence, Tuple

from ...framework_types import Array, GradsAndVars, SideEffects, Tensor, Variable
from ...utils.call_stack import Caller, inspect_caller
from ...utils.wrappers import find_outer_wrapper, raise_for_outer_wrapper
from .accumulator import AccumulatingOptimizer, AccumulationState
from .loading import build_and_load, load_state
from .updater import BUFFER_PREFIX, COUNTER_NAME

GradsAndVarsIterable = Iterable[Tuple[Optional[Tensor], Variable]]

# Passed down by an entry point that has not read the call stack, because no result depends on it.
UNINSPECTED_CALLER = Caller(
    keras_module_name=None,
    model=None,
    fitting_models=[],
    optimizers=[],
    is_training=False,
    is_loading_model=False,
    file_keras_version="",
    is_restoring_checkpoint=False,
    is_exporting=False,
    is_horovod_callback=False,
)


class BaseAdapter(AccumulatingOptimizer):
    """Passes gradients and saved states to the accumulation cycle."""

    # These precede a user's subclass in the MRO, so that the updater calls the subclass's overrides and Keras does not.
    _leading_mixins: Tuple[type, ...] = ()
    # True if an outer wrapper cannot see the individual updates, so that it is wrong even with accum_iters=1.
    _hides_updates = False

    def set_weights(self, weights: Sequence[Array]) -> None:
        """Load a state that was saved with any `accum_iters`, or the inner optimizer's state with nothing pending."""
        load_state(self, weights, inspect_caller())

    def _inspect_step_caller(self, grads_and_vars: GradsAndVars) -> Caller:
        """Read the call stack, except in an ordinary step with accum_iters=1, which must have no overhead."""
        state = self._accumulation
        may_use_buffers = state.cycle.is_buffered or state.deferred is not None
        if not may_use_buffers and grads_and_vars:
            return UNINSPECTED_CALLER
        return inspect_caller(find_fitting_models=state.deferred is not None)  # loading a state may add buffers

    def _accumulate_micro_batch(
        self, grads_and_vars: GradsAndVars, weight: Tensor, caller: Caller, is_all_reduced: bool = False
    ) -> SideEffects:
        """Pass one micro-batch to `AccumulationCycle.accumulate`, which describes the other arguments.

        Args:
            caller: The result of `_inspect_step_caller`.

        Raises:
            ValueError: If a wrapper outside the accumulator would act on each micro-batch.
        """
        state = self._accumulation
        self._validate_no_outer_wrapper(caller)
        if is_all_reduced and state.config.horovod_reducer is not None:
            raise ValueError(
                "With loss scaling, all ranks must see the same gradients, or they would skip different micro-batches. "
                "Put Horovod outside: hvd.DistributedOptimizer(accumulate(optimizer, accum_iters))."
            )
        if state.deferred is not None:
            self._build_cycle([variable for _, variable in grads_and_vars], caller)
        if state.cycle.is_buffered:
            state.updater.model_tracker.record_caller(caller)

        first_gradient = next((gradient for gradient, _ in grads_and_vars if gradient is not None), None)
        if not state.updater.ops.is_concrete(first_gradient):
            state.record_compiled_step()
        denominator = state.get_denominator(weight, state.cycle, state.updater)
        return state.cycle.accumulate(grads_and_vars, weight, is_all_reduced, denominator)

    def _build_cycle(self, variables: List[Variable], caller: Caller) -> None:
        """Create the slots and the buffers for `variables`. A copy also loads its state, which needs `caller`."""
        state = self._accumulation
        if state.deferred is None:
            state.cycle.build(variables)
            return
        with state.updater.variable_scope(variables):
            build_and_load(self, state.deferred, lambda: state.cycle.build(variables), caller)

    def _validate_no_outer_wrapper(self, caller: Caller) -> None:
        if self._accumulation.cycle.is_buffered or self._hides_updates:
            wrapper = find_outer_wrapper(self, caller)
            if wrapper is not None:
                raise_for_outer_wrapper(wrapper)


class CheckpointedAdapter(BaseAdapter):
    """Overrides the private methods through which `tf.train.Checkpoint` and SavedModel find an object's variables."""

    def _lookup_dependency(self, name: str, *cached_dependencies: object) -> object:
        """Prepare for a restore. A checkpoint calls this for each dependency that it has saved."""
        state: Optional[AccumulationState] = vars(self).get("_accumulation")
        is_counter = name == COUNTER_NAME
        if state is not None and (is_counter or state.deferred is not None):
            caller = inspect_caller()
            if caller.is_restoring_checkpoint:
                state.deferred = None  # the state of a copy would later overwrite the checkpoint's
                if is_counter:
                    state.restore_record.has_counter = True
            if is_counter and not state.cycle.is_buffered:
                self._add_buffers(caller)  # otherwise the saved gradients would be dropped
                cached_dependencies = ()  # the cache lacks the new buffers
        return super()._lookup_dependency(name, *cached_dependencies)  # type: ignore[misc]

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> Dict[str, object]:
        children = dict(super()._trackable_children(save_type, **kwargs))  # type: ignore[misc]
        if save_type == "savedmodel":
            children.update(_get_exported_variables(self._accumulation))
        return children

    def _list_extra_dependencies_for_serialization(self, cache: object) -> Dict[str, object]:  # before TF 2.8
        children = super()._list_extra_dependencies_for_serialization(cache)  # type: ignore[misc]
        return {**children, **_get_exported_variables(self._accumulation)}


def _get_exported_variables(state: AccumulationState) -> Dict[str, Variable]:
    """Return the unsaved variables that a model's tf.functions read. A SavedModel must find all of those."""
    sample_count = getattr(state.updater, "sample_count", None)
    return {} if sample_count is None else {BUFFER_PREFIX + "sample_count": sample_count}
