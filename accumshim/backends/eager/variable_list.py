"""The base classes for Keras 3 and tf.keras 2.11+, whose optimizers are built once and list their `variables`."""

import abc
from typing import Any, Hashable, List, Mapping, Optional, Sequence, Tuple

import numpy as np

from ...framework_types import Array, GradsAndVars, Optimizer, SideEffects, Tensor, Variable
from ...utils.call_stack import Caller, inspect_caller
from ...utils.model_inspection import flatten_optimizers
from ...utils.patching import create_proxy, skip_autograph
from ..common.adapter import UNINSPECTED_CALLER, CheckpointedAdapter
from ..common.loading import StateLengthError
from ..common.updater import COUNTER_NAME, BaseUpdater, UpdaterConfig, decay_learning_rate, exclude_variables


class VariableListAdapter(CheckpointedAdapter):
    @skip_autograph
    def build(self, var_list: Sequence[Variable]) -> None:
        """Create the slots and the buffers for `var_list`."""
        needs_caller = not var_list or self._accumulation.deferred is not None
        caller = inspect_caller() if needs_caller else UNINSPECTED_CALLER
        # For an .h5 file, Keras 3 passes only the weights that belong to no layer.
        if not var_list and caller.is_loading_model and caller.model is not None:
            var_list = caller.model.trainable_variables
        self._build_cycle(list(var_list), caller)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Overwrite `var_list` with the moving averages, unless there has been no update."""
        state = self._accumulation
        optimizer = state.config.inner_optimizer
        uses_ema = any(getattr(nested, "use_ema", False) for nested in flatten_optimizers(optimizer))
        # Before the first update, a moving average is zero or a copy from the time of `build`.
        if not uses_ema or state.updater.read_scalar(optimizer.iterations):
            optimizer.finalize_variable_values(var_list)

    def load_own_variables(self, store: Mapping[str, Array]) -> None:
        """Load the optimizer's state from a .keras or .weights.h5 file."""
        try:
            self.set_weights([store[str(index)] for index in range(len(store.keys()))])
        except StateLengthError:
            # The file is from another optimizer, or this one is not built. Keras warns, and loads only the model.
            optimizer = self._accumulation.config.inner_optimizer
            load = getattr(optimizer, "load_own_variables", None) or optimizer._load_own_variables
            load(store)

    _load_own_variables = load_own_variables  # its name in TF 2.11 and 2.12

    def _accumulate_micro_batch(
        self, grads_and_vars: GradsAndVars, weight: Tensor, caller: Caller, is_all_reduced: bool = False
    ) -> SideEffects:
        # The cycle would build only the inner optimizer, and bypass the `build` of a user's subclass.
        if type(self).build is not VariableListAdapter.build:
            is_built = vars(self).get("built") or vars(self).get("_built")
            if not is_built:
                variables = [variable for _, variable in grads_and_vars]
                with self._accumulation.updater.variable_scope(variables):
                    self.build(variables)
        return super()._accumulate_micro_batch(grads_and_vars, weight, caller, is_all_reduced)

    def _build_counter(self) -> None:
        counter = self._accumulation.cycle.counter
        counter.build()
        # A Checkpoint restores the variable list only in `build`, but a named dependency at once, as `pending` needs.
        if hasattr(self, "_track_trackable"):
            self._track_trackable(counter.variable, COUNTER_NAME)

    def _read_values(self, variables: Sequence[Variable]) -> List[Array]:
        return [np.array(variable.numpy()) for variable in variables]

    def _assign_values(self, variables: Sequence[Variable], values: Sequence[Array]) -> None:
        for variable, value in zip(variables, values):
            variable.assign(value)


class VariableListUpdater(BaseUpdater):
    """Applies the update through a proxy of the optimizer, whose mixins add the emulated options and fused kernels."""

    _NON_SLOT_ATTRIBUTES: Tuple[str, ...] = ("_variables", "_trainable_variables")

    def __init__(self, config: UpdaterConfig) -> None:
        super().__init__(config)
        self._buffer_count = 0
        self._cached_proxy: Optional[Optimizer] = None

    @property
    def has_sparse_updates(self) -> bool:
        # Only TensorFlow has sparse gradients, but files are portable only if all frameworks have the same buffers.
        return not self.is_builtin("Adam", "AdamW", "SGD")

    def get_variable_key(self, variable: Variable) -> Hashable:
        key: Hashable = self.inner_optimizer._var_key(variable)  # no public method identifies a replica's copy
        return key

    def track_variables(self, variables: Sequence[Variable]) -> None:
        for variable in exclude_variables(variables, self.get_state_variables()):
            self._append_state_variable(variable)

    def enable_fused_kernels(self) -> None:
        super().enable_fused_kernels()
        self._cached_proxy = None

    def compute_decayed_learning_rate(self) -> Tensor:
        learning_rate = self._convert_to_tensor(self.inner_optimizer.learning_rate)
        iterations = self._convert_to_tensor(self.inner_optimizer.iterations)
        iterations = self.ops.cast(iterations, self.ops.get_dtype(learning_rate))
        return decay_learning_rate(learning_rate, self.emulated_options.decay, iterations)

    def _apply_update(self, gradients: List[Tensor], variables: List[Variable], **options: Any) -> SideEffects:
        if self._cached_proxy is None:
            self._cached_proxy = self._create_update_proxy()
        grads_and_vars = self._pair_gradients(self._apply_global_clipnorm(gradients), variables)
        self._cached_proxy.apply_gradients(grads_and_vars, **options)

    def _create_update_proxy(self) -> Optimizer:
        mixins = self._get_update_mixins()
        if not mixins:
            return self.subclass_optimizer
        proxy: Optimizer = create_proxy(self.subclass_optimizer, *mixins, owner=self)
        return proxy

    def _get_update_mixins(self) -> List[type]:
        """Return the classes that override the optimizer's methods during an update. Their `owner` is this updater."""
        return [_DecayMixin] if self.emulated_options.decay else []

    def _pair_gradients(self, gradients: List[Tensor], variables: List[Variable]) -> GradsAndVars:
        return list(zip(gradients, variables))

    def _get_slots(self, variable: Variable) -> List[Variable]:
        """Search the attributes, since there is no public accessor. Each slot name has a list in variable order."""
        key = self.get_variable_key(variable)
        candidates = []
        for optimizer in flatten_optimizers(self.inner_optimizer):
            attributes = vars(optimizer)
            indices_by_key = attributes.get("_trainable_variables_indices") or attributes.get("_index_dict", {})
            if key not in indices_by_key:
                continue
            for name, value in attributes.items():
                has_entry_per_variable = isinstance(value, list) and len(value) == len(indices_by_key)
                if has_entry_per_variable and name not in self._NON_SLOT_ATTRIBUTES:
                    candidates.append(value[indices_by_key[key]])
                elif isinstance(value, dict):  # as in Keras 3's Muon
                    candidates.append(value.get(getattr(variable, "path", None)))
        return [candidate for candidate in candidates if hasattr(candidate, "assign")]

    @abc.abstractmethod
    def _convert_to_tensor(self, value: Variable) -> Tensor:
        """Read a variable of the optimizer. A tensor is returned unchanged."""

    @abc.abstractmethod
    def _apply_global_clipnorm(self, gradients: List[Tensor]) -> List[Tensor]:
        """Clip with the `global_clipnorm` that was passed to `accumulate`, if any."""

    @abc.abstractmethod
    def _append_state_variable(self, variable: Variable) -> None:
        """Append `variable` to the inner optimizer's `variables`."""


class _DecayMixin:
    """Emulates `decay`, which these optimizers lack. All their accessors for the learning rate read this attribute."""

    owner: VariableListUpdater

    @property
    def _learning_rate(self) -> Tensor:
        return self.owner.compute_decayed_learning_rate()
