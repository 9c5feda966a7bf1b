"""The base class of all updaters, and their configuration."""

import abc
import contextlib
import functools
import inspect
from typing import Any, Callable, ContextManager, Dict, Hashable, Iterable, List, NamedTuple, Optional, Sequence, Tuple

from ...core.counter import COUNTER_BUFFER_NAME
from ...core.interfaces import Action, TensorOps, Updater
from ...detection import Keras
from ...framework_types import Optimizer, SideEffects, Tensor, Variable
from ...ops.base import BaseBufferOps
from ...training.step import get_current_step
from ...utils.horovod import HorovodReducer
from ...utils.model_inspection import flatten_optimizers
from .trackers import ModelTracker

# Saved files contain these names, so they never change.
BUFFER_PREFIX = "accumshim_"
COUNTER_NAME = BUFFER_PREFIX + COUNTER_BUFFER_NAME

_BUILTIN_MODULE_PREFIXES = ("keras.", "tf_keras.", "tensorflow.", "tensorflow_core.")

# The options that the fused kernels take, and those that Keras applies before or after them.
_FUSED_KERNEL_OPTIONS = frozenset(
    [
        "beta_1",
        "beta_2",
        "clipnorm",
        "clipvalue",
        "decay",
        "ema_momentum",
        "ema_overwrite_frequency",
        "epsilon",
        "global_clipnorm",
        "gradient_accumulation_steps",
        "jit_compile",
        "learning_rate",
        "loss_scale_factor",
        "lr",
        "momentum",
        "name",
        "nesterov",
        "use_ema",
        "weight_decay",
    ]
)

# Takes gradients, their variables, and keyword arguments for the inner optimizer.
InnerUpdate = Callable[..., SideEffects]
UpdateWrapper = Callable[[InnerUpdate, List[Tensor], List[Variable]], SideEffects]


class EmulatedOptions(NamedTuple):
    """Options that accumshim implements where the inner optimizer lacks them. The fields are config keys."""

    decay: float = 0.0
    global_clipnorm: Optional[float] = None


class UpdaterConfig(NamedTuple):
    """The arguments of an updater.

    Attributes:
        inner_optimizer: The optimizer that applies the update.
        keras: Its Keras package.
        emulated_options: The options to implement for it.
        use_fused_kernels: Whether a fused kernel may replace its update rule.
        inner_optimizer_all_reduces: Whether it still has to sum the gradients over the replicas.
        subclass_optimizer: A proxy of it with the methods of a user's subclass, which applies the update in its place.
        horovod_reducer: Averages the gradients over Horovod's ranks.
        buffer_suffix: Distinguishes the buffer names of a further cycle on the same optimizer.
    """

    inner_optimizer: Optimizer
    keras: Keras
    emulated_options: EmulatedOptions = EmulatedOptions()
    use_fused_kernels: bool = True
    inner_optimizer_all_reduces: bool = False
    subclass_optimizer: Optional[Optimizer] = None
    horovod_reducer: Optional[HorovodReducer] = None
    buffer_suffix: str = ""


class _Snapshot(NamedTuple):
    variable: Variable
    value: Tensor
    keep_update: Tensor


class BaseUpdater(Updater):
    """The defaults for an optimizer whose variables can be read and assigned eagerly.

    Attributes:
        inner_optimizer: The optimizer that holds the settings and the slots.
        subclass_optimizer: The optimizer to call for an update. Without a user's subclass, it is `inner_optimizer`.
        model_tracker: Receives the caller of each buffered step.
        update_wrapper: If set, it is called for each update, with the function that applies that update.
    """

    buffer_ops: BaseBufferOps

    def __init__(self, config: UpdaterConfig) -> None:
        self.config = config
        self.keras = config.keras
        self.emulated_options = config.emulated_options
        self.inner_optimizer = config.inner_optimizer
        self.subclass_optimizer = config.inner_optimizer
        if config.subclass_optimizer is not None:
            self.subclass_optimizer = config.subclass_optimizer
        self.model_tracker = ModelTracker(config.keras, self.get_variable_key)
        self.update_wrapper: Optional[UpdateWrapper] = None

    # The interface of `Updater`.

    def get_variable_key(self, variable: Variable) -> Hashable:
        return id(variable)

    def build(self, variables: Sequence[Variable]) -> None:
        pass

    def read_scalar(self, variable: Variable) -> float:
        return float(variable.numpy())

    def try_read_scalar(self, variable: Variable) -> Optional[float]:
        return self.read_scalar(variable)

    def write_scalar(self, variable: Variable, value: float) -> None:
        variable.assign(value)

    def track_variables(self, variables: Sequence[Variable]) -> None:
        pass

    def get_frozen_mask(self, omitted_variables: Sequence[Variable], get_pending: Callable[[], int]) -> List[bool]:
        step = get_current_step(self.buffer_ops.control_flow)
        step_model = None if step is None else step.model
        return self.model_tracker.get_frozen_mask(omitted_variables, get_pending, step_model)

    def apply(self, gradients: List[Tensor], variables: List[Variable]) -> SideEffects:
        if self.update_wrapper is None:
            return self._apply_update(gradients, variables)
        return self.update_wrapper(self._apply_update, gradients, variables)

    def run_masked_update(self, update: Action, masks: Sequence[Tuple[Variable, Tensor]]) -> SideEffects:
        buffer_ops = self.buffer_ops
        snapshots = []
        for model_variable, mask in masks:
            for variable in [model_variable, *self._get_slots(model_variable)]:
                snapshots.append(_Snapshot(variable, buffer_ops.take_snapshot(variable), keep_update=mask))

        def restore_snapshots() -> SideEffects:
            return [
                buffer_ops.restore_unless(snapshot.keep_update, snapshot.variable, snapshot.value)
                for snapshot in snapshots
            ]

        with buffer_ops.control_flow.control_dependencies([snapshot.value for snapshot in snapshots]):
            return self._update_and_restore(update, restore_snapshots)

    # What adapters need in addition.

    @property
    def ops(self) -> TensorOps:
        return self.buffer_ops.ops

    def get_state_variables(self) -> List[Variable]:
        """Return the variables that are saved with the optimizer, including the cycle's."""
        return list(getattr(self.inner_optimizer, "weights", []))  # tf.train has no such list

    def variable_scope(self, variables: Sequence[Variable]) -> ContextManager[object]:
        """Return the scope in which to create the optimizer's state for these model variables."""
        return contextlib.ExitStack()

    def run_between_steps(self, action: Action) -> None:
        """Run `action`, which flushes or discards the cycle."""
        action()

    def enable_fused_kernels(self) -> None:
        self.config = self.config._replace(use_fused_kernels=True)

    def is_builtin(self, *class_names: str) -> bool:
        """Return whether the framework defines the inner optimizer's class, with one of `class_names` if given."""
        optimizer_class = type(self.inner_optimizer)
        if not optimizer_class.__module__.startswith(_BUILTIN_MODULE_PREFIXES):
            return False
        return not class_names or optimizer_class.__name__ in class_names

    def can_use_fused_kernel(self, *class_names: str) -> bool:
        """Return whether a kernel that was tested against `keras.optimizers.<class name>` can apply the update.

        Any other class may have another update rule: a subclass, or an experimental class of the same name.
        """
        optimizer = self.inner_optimizer
        if not self.config.use_fused_kernels or self.subclass_optimizer is not optimizer:
            return False
        if not self.is_builtin(*class_names):
            return False
        tested_class = getattr(self.keras.module.optimizers, type(optimizer).__name__, ())
        return isinstance(optimizer, tested_class) and _has_only_fused_kernel_options(optimizer)

    # For subclasses to override.

    @abc.abstractmethod
    def _apply_update(self, gradients: List[Tensor], variables: List[Variable], **options: Any) -> SideEffects:
        """Apply the inner optimizer's update, and pass `options` to it."""

    def _get_slots(self, variable: Variable) -> List[Variable]:
        """Return the state that the inner optimizer, or one that it wraps, keeps for `variable`."""
        slots = []
        for optimizer in flatten_optimizers(self.inner_optimizer):
            if "_slots" not in vars(optimizer):
                continue
            for slot_name in optimizer.get_slot_names():
                if not slot_name.startswith(BUFFER_PREFIX):
                    with contextlib.suppress(KeyError):
                        slots.append(optimizer.get_slot(variable, slot_name))
        return [slot for slot in slots if slot is not None]

    def _update_and_restore(self, update: Action, restore: Action) -> SideEffects:
        """Run `update`, and then `restore`, which undoes it for the masked variables."""
        with self.buffer_ops.control_flow.control_dependencies(update()):
            return restore()


def decay_learning_rate(learning_rate: Tensor, decay: Tensor, iterations: Tensor) -> Tensor:
    """Apply the inverse time decay of Keras' `decay` option."""
    return learning_rate / (1.0 + decay * iterations)


def exclude_variables(variables: Iterable[Variable], excluded_variables: Iterable[Variable]) -> List[Variable]:
    """Return `variables` without `excluded_variables`. They are compared by identity, since `==` is elementwise."""
    excluded_ids = {id(variable) for variable in excluded_variables}
    return [variable for variable in variables if id(variable) not in excluded_ids]


def _has_only_fused_kernel_options(optimizer: Optimizer) -> bool:
    """Return whether all other options have their defaults: `amsgrad`, and any that a new release adds."""
    optimizer_class: type = type(optimizer)
    defaults = _get_unsupported_option_defaults(optimizer_class)
    return all(getattr(optimizer, name, None) == default for name, default in defaults.items())


@functools.lru_cache(maxsize=None)
def _get_unsupported_option_defaults(optimizer_class: type) -> Dict[str, object]:
    parameters = inspect.signature(optimizer_class.__init__).parameters  # type: ignore[misc]
    return {
        name: parameter.default
        for name, parameter in parameters.items()
        if parameter.default is not parameter.empty and name not in _FUSED_KERNEL_OPTIONS
    }
