"""The optimizer object that users hold, and the state that it adds to its inner optimizer."""

import weakref
from typing import Callable, List, MutableSet, NamedTuple, Optional, Sequence

from ...core.counter import MAX_ACCUMULATION_STEPS, AccumulationSteps
from ...core.cycle import AccumulationCycle
from ...core.weights import DefaultWeight, LossDenominator
from ...detection import TF_TRAIN, BackendSelection, inspect_installation
from ...framework_types import Array, Config, Model, Optimizer, Tensor, Variable
from ...training.models import start_revision
from ...training.momentum import find_stale_models, update_momentum
from ...training.step import get_current_step
from ...training.train_function import reset_train_function
from ...utils.call_stack import Caller, inspect_caller
from ...utils.patching import skip_autograph
from ...validation import validate_positive_integer
from .. import create_updater
from .trackers import CompiledStepTracker
from .updater import BaseUpdater, UpdaterConfig

# Each optimizer generation has one of these attributes, which is empty or false until the optimizer is built.
_BUILT_STATE_ATTRIBUTES = ("weights", "_weights", "_built", "built")


class PresetConfig(NamedTuple):
    """The arguments with which `AdamAccumulate` or `SGDAccumulate` was created."""

    algorithm: str  # "Adam" or "SGD"
    settings: Config
    create_optimizer: Callable[[], Optimizer]  # returns a new inner optimizer with these settings


class CachedGraphUpdate(NamedTuple):
    """The result of `get_updates` in graph-mode Keras."""

    argument_ids: List[int]  # of the loss and of each variable
    update: Tensor


class DeferredState:
    """The state of a copied or unpickled accumulator, which can be loaded only once its variables are known.

    Args:
        values: The values of the optimizer's variables, including the cycle's.
        pending: The number of pending micro-batches in `values`.
    """

    def __init__(self, values: List[Array], pending: int) -> None:
        self.values = values
        self.pending = pending
        self.is_discarded = False

    def discard(self) -> None:
        self.pending = 0
        self.is_discarded = True


class RestoreRecord:
    """What checkpoints have restored since an OptimizerV2's step last validated it."""

    def __init__(self) -> None:
        self.has_counter = False
        self.variables: List[Variable] = []  # the model variables whose buffers were restored


class AccumulationState:
    """Everything that an accumulator adds to the inner optimizer's attributes. Keras does not track its contents.

    Attributes:
        selection: The Keras package and the optimizer generation.
        config: The arguments for new updaters.
        preset: Set for `AdamAccumulate` and `SGDAccumulate`.
        cycle: The accumulation cycle, except in a raw TF1 graph, where each training op has its own.
        updater: The updater of `cycle`.
        revision: Identifies this accumulator to a model's training function.
        wraps_used_optimizer: Whether the inner optimizer was already built when it was wrapped.
        models: The models that have been compiled with this accumulator.
        compiled_steps: The steps that have been traced with it.
        migrate: Converts the values that `load_model` passes to this accumulator's layout.
        deferred: The state of a copy, until it is loaded.
        saved_adjustments: The adjustments of BatchNormalization's momentum in a loaded config.
    """

    cycle: AccumulationCycle
    updater: BaseUpdater

    def __init__(
        self,
        selection: BackendSelection,
        config: UpdaterConfig,
        steps: AccumulationSteps,
        preset: Optional[PresetConfig],
    ) -> None:
        self.selection = selection
        self.config = config
        self.preset = preset
        self.revision = start_revision()
        attributes = vars(config.inner_optimizer)
        self.wraps_used_optimizer = any(attributes.get(name) for name in _BUILT_STATE_ATTRIBUTES)
        self.models: MutableSet[Model] = weakref.WeakSet()
        self.compiled_steps = CompiledStepTracker()
        self.migrate: Callable[[List[Array]], List[Array]] = list
        self.deferred: Optional[DeferredState] = None
        self.saved_adjustments: List[List[float]] = []

        # tf.train has no config, so copies are made from an unused optimizer.
        self.unbuilt_optimizer: Optional[Optimizer] = None
        # tf.train: the number, tensor or callable that the user's code passed.
        self.initial_learning_rate: object = None

        # The session backend has one entry for each graph. `get_graph_states` there returns them with their type.
        self.graph_states: List[object] = []

        # Graph-mode Keras: the latest step, and a function that reads the slot values to copy into the next one.
        self.graph_step: Optional[CachedGraphUpdate] = None
        self.get_previous_slots: Optional[Callable[[], List[Array]]] = None

        self.restore_record = RestoreRecord()

        self.create_cycle(steps, config)

    def create_cycle(self, steps: AccumulationSteps, config: UpdaterConfig) -> None:
        """Set `cycle` and `updater` to new objects, which have no variables yet."""
        self.updater = create_updater(self.selection.generation, config)
        self.cycle = AccumulationCycle(steps, self.updater)

    @staticmethod
    def get_denominator(weight: Tensor, cycle: AccumulationCycle, updater: BaseUpdater) -> Optional[LossDenominator]:
        """Return what the loss divides by, if Keras' training step is calling and `weight` is the default."""
        if not isinstance(weight, DefaultWeight) or not cycle.is_buffered:
            return None
        step = get_current_step(updater.buffer_ops.control_flow)
        return None if step is None else step.compute_denominator(updater)

    def record_compiled_step(self) -> None:
        """Record that a step is being traced with this accumulator."""
        step = get_current_step(self.updater.buffer_ops.control_flow)
        self.compiled_steps.record_step(None if step is None else step.model)


class AccumulatingOptimizer:
    """The public interface of an accumulator.

    An accumulator is a subclass of its inner optimizer's class, and shares that object's attributes. So any code that
    reads, sets or saves a learning rate, a slot or an option reaches the inner optimizer. The adapter of each backend
    overrides only the methods through which gradients arrive.
    """

    _accumulation: AccumulationState
    _is_subclass_proxy = False  # true on the proxy through which the updater calls a user's subclass

    @property
    def accum_iters(self) -> int:
        """The number of micro-batches per update. A cycle ends with the first micro-batch that reaches this count."""
        if self._accumulation.selection.keras.is_standalone:
            from .backend_integer import BackendInteger  # imports TensorFlow

            return BackendInteger(self._read_accum_iters, lambda value: self._set_accum_iters(value, inspect_caller()))
        return self._read_accum_iters()

    @accum_iters.setter
    def accum_iters(self, accum_iters: int) -> None:
        self._set_accum_iters(accum_iters, inspect_caller())

    @property
    def pending(self) -> int:
        """The number of micro-batches that have been accumulated since the last update."""
        state = self._accumulation
        if state.deferred is not None:
            return state.deferred.pending
        return state.cycle.counter.get_pending()

    @skip_autograph
    def flush(self) -> None:
        """Apply the update for the pending micro-batches now. Does nothing if there are none."""
        state = self._accumulation
        if _has_buffers(self):
            state.updater.model_tracker.record_caller(inspect_caller())
            state.updater.run_between_steps(state.cycle.flush)

    @skip_autograph
    def discard(self) -> None:
        """Drop the pending micro-batches, for example after a NaN or after restoring earlier weights."""
        state = self._accumulation
        if state.deferred is not None:
            state.deferred.discard()
        if _has_buffers(self):
            state.updater.run_between_steps(state.cycle.discard)

    def __repr__(self) -> str:
        """Name the fix if two Keras packages are installed. Keras shows this when it rejects the other's optimizer."""
        state: Optional[AccumulationState] = vars(self).get("_accumulation")
        if state is None:
            return super().__repr__()
        keras = state.selection.keras
        installed_packages = [installed.package for installed in inspect_installation().list_keras_packages()]
        other_packages = [package for package in installed_packages if package != keras.package]
        if not other_packages or state.selection.generation == TF_TRAIN:
            return super().__repr__()
        other_package = other_packages[0]
        inner_class_name = type(state.config.inner_optimizer).__name__
        return (
            f"<{type(self).__name__} for {keras.package} {keras.version}. For a {other_package} model, use "
            f"accumshim.accumulate({other_package}.optimizers.{inner_class_name}(), accum_iters) instead>"
        )

    def _set_accum_iters(self, accum_iters: int, caller: Caller) -> None:
        state = self._accumulation
        keras = state.selection.keras
        accum_iters = validate_positive_integer("accum_iters", accum_iters)
        if accum_iters > MAX_ACCUMULATION_STEPS:
            raise ValueError(
                f"`accum_iters` can be set to at most {MAX_ACCUMULATION_STEPS}, but got {accum_iters}. Pass a larger "
                "value to the optimizer's constructor."
            )
        stale_models = find_stale_models(self, state.models, self._get_trained_variables(), keras, accum_iters)
        if stale_models and state.compiled_steps.has_user_step:
            raise RuntimeError(
                f"accum_iters={accum_iters} needs another BatchNormalization momentum, but your compiled step has the "
                f"old one as a constant. Call adjust_batch_norm(model, {accum_iters}) first, and build that step "
                "again. If the model is compiled with this optimizer, create a new optimizer."
            )
        self._resize_cycle(accum_iters, caller)
        for model in stale_models:
            update_momentum(model, keras, accum_iters)

    def _add_buffers(self, caller: Caller) -> None:
        """Create the state that accumulation needs, if `accum_iters` has always been 1."""
        state = self._accumulation
        if state.cycle.is_buffered:
            return
        models = state.compiled_steps.get_models_to_retrace(caller)
        for model in models:
            reset_train_function(model)
        state.cycle.counter.steps = AccumulationSteps(initial=1, assigned=1)
        state.config = state.config._replace(use_fused_kernels=True)
        state.updater.enable_fused_kernels()
        self._rebuild_with_buffers(models)

    # For adapters to override.

    def _finish_wrapping(self) -> None:
        """Complete the setup, once the accumulator has its class and its state."""

    def _build_counter(self) -> None:
        """Create the counter's variable, if this backend needs it before the model's variables are known."""

    def _read_accum_iters(self) -> int:
        return self._accumulation.cycle.counter.read_steps().current

    def _get_trained_variables(self) -> List[Variable]:
        return self._accumulation.cycle.trained_variables

    def _resize_cycle(self, accum_iters: int, caller: Caller) -> None:
        state = self._accumulation
        if accum_iters > 1:
            self._add_buffers(caller)
        if state.cycle.is_buffered:
            state.cycle.counter.resize(accum_iters)

    def _rebuild_with_buffers(self, models: Sequence[Model]) -> None:
        """Create the variables of a cycle that has just become buffered. The steps of `models` have been reset."""
        state = self._accumulation
        with state.updater.variable_scope(state.cycle.trained_variables):
            self._build_counter()
        if state.cycle.trained_variables:
            state.cycle.build(state.cycle.trained_variables)

    def _read_values(self, variables: Sequence[Variable]) -> List[Array]:
        backend = self._accumulation.selection.keras.module.backend
        return list(backend.batch_get_value(variables))

    def _assign_values(self, variables: Sequence[Variable], values: Sequence[Array]) -> None:
        backend = self._accumulation.selection.keras.module.backend
        backend.batch_set_value(list(zip(variables, values)))


def _has_buffers(accumulator: AccumulatingOptimizer) -> bool:
    """Return whether the buffers exist. Raise a RuntimeError if restored micro-batches are waiting for them."""
    if accumulator._accumulation.cycle.variables:
        return True
    pending = accumulator.pending
    if pending:
        raise RuntimeError(
            f"The gradients of the {pending} restored micro-batches are not loaded until the optimizer knows its "
            "variables. Call `optimizer.build(model.trainable_variables)` first."
        )
    return False
