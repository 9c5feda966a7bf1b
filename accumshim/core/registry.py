"""Tracks which variables take part in a cycle. Calls differ in that when layers are frozen or branches skipped."""

import functools
import operator
from typing import Callable, Dict, FrozenSet, Hashable, List, Optional, Sequence, Set

from ..framework_types import GradsAndVars, SideEffects, Variable
from .buffers import GradientBuffers, VariableBuffers
from .counter import StepCounter
from .interfaces import GradientsByBuffers, ReducedGradients, Updater


class VariableRegistry:
    def __init__(self, buffers: GradientBuffers, counter: StepCounter, updater: Updater) -> None:
        self._buffers = buffers
        self._counter = counter
        self._updater = updater
        self._entries_by_key: Dict[Hashable, VariableBuffers] = {}
        # The variables of the latest call, with or without a gradient.
        self._latest_entries: List[VariableBuffers] = []
        # The variables that get a gradient, for each compiled step. Such a step runs again without calling Python.
        self._traced_calls: Set[FrozenSet[VariableBuffers]] = set()

    @property
    def variables(self) -> List[Variable]:
        """The counter and all buffers, in the order in which they are saved."""
        if not self._entries_by_key:
            return []
        return [self._counter.variable, *self._buffers.variables]

    def get_buffers(self, variable: Variable) -> Optional[VariableBuffers]:
        return self._entries_by_key.get(self._updater.get_variable_key(variable))

    def register_variables(self, variables: Sequence[Variable]) -> None:
        """Create buffers for those of `variables` that have none yet."""
        new_variables = {
            self._updater.get_variable_key(variable): variable
            for variable in variables
            if self.get_buffers(variable) is None
        }
        if new_variables:
            self._counter.build()
            new_entries = self._buffers.add_variables(list(new_variables.values()), self._updater.has_sparse_updates)
            self._entries_by_key.update(zip(new_variables, new_entries))
        self._updater.track_variables(self.variables)

    def validate_gradients(self, grads_and_vars: GradsAndVars) -> GradientsByBuffers:
        """Check a micro-batch before anything is accumulated, and register its variables.

        Returns:
            The gradients that are not None, by their variables' buffers.

        Raises:
            ValueError: If a variable is passed twice, a gradient's shape is not its variable's, or a step that is
                already compiled would miss a new variable.
        """
        buffer_ops = self._updater.buffer_ops
        variables = [variable for _, variable in grads_and_vars]
        if [self.get_buffers(variable) for variable in variables] != self._latest_entries:
            self._change_variables(variables)

        gradients = {}
        for entry, (gradient, _) in zip(self._latest_entries, grads_and_vars):
            if gradient is None:
                continue
            if not buffer_ops.has_shape(gradient, entry.shape):
                raise ValueError(
                    f"A gradient of shape {gradient.shape} was paired with {entry.variable.name}, of shape "
                    f"{entry.shape}. Pass the variables in the order in which the gradients were computed."
                )
            gradients[entry] = gradient

        first_gradient = next(iter(gradients.values()))
        if not buffer_ops.ops.is_concrete(first_gradient):
            self._traced_calls.add(frozenset(gradients))
        return gradients

    def _change_variables(self, variables: Sequence[Variable]) -> None:
        """Handle a call whose variables differ from those of the call before."""
        keys = [self._updater.get_variable_key(variable) for variable in variables]
        if len(set(keys)) < len(keys):
            duplicate = next(variable for variable, key in zip(variables, keys) if keys.count(key) > 1)
            raise ValueError(
                f"The variable {duplicate.name} was passed twice in one call. Add its gradients and pass it once."
            )

        passed_entries = {self._entries_by_key[key] for key in keys if key in self._entries_by_key}
        has_new_variables = len(passed_entries) < len(keys)
        dropped_entries = set(self._latest_entries) - passed_entries
        frozen_entries = self._find_frozen_entries(passed_entries, has_dropped_variables=bool(dropped_entries))
        if self._traced_calls and has_new_variables and dropped_entries - frozen_entries:
            raise ValueError(
                "A step was already compiled without these variables, and would miss their gradients when it applies "
                "the update. Call `optimizer.build(all_variables)` before the first step."
            )

        self._updater.build(variables)
        self.register_variables(variables)
        self._latest_entries = [self._entries_by_key[key] for key in keys]
        for entry in self._buffers.entries:
            entry.is_frozen = entry in frozen_entries

    def _find_frozen_entries(
        self, passed_entries: Set[VariableBuffers], has_dropped_variables: bool
    ) -> Set[VariableBuffers]:
        omitted_entries = [entry for entry in self._buffers.entries if entry not in passed_entries]
        get_pending = self._counter.get_pending if has_dropped_variables else lambda: 0
        frozen_mask = self._updater.get_frozen_mask([entry.variable for entry in omitted_entries], get_pending)
        return {entry for entry, is_frozen in zip(omitted_entries, frozen_mask) if is_frozen or entry.is_frozen}

    def assume_any_traced_call(self) -> None:
        """Keep only the gradients that all compiled steps have. Between steps, Python cannot tell which ran last."""
        for entry in self._buffers.entries:
            if not all(entry in traced_call for traced_call in self._traced_calls):
                entry.has_gradient = False

    def apply_to_active_variables(
        self, gradients: ReducedGradients, apply: Callable[[List[VariableBuffers]], SideEffects]
    ) -> SideEffects:
        """Call `apply` for the variables that got a gradient in the latest call, or in an earlier one of this cycle."""
        ops = self._updater.buffer_ops.ops
        present_entries = [entry for entry in self._latest_entries if entry.has_gradient]
        absent_entries = [entry for entry in self._buffers.entries if not (entry.has_gradient or entry.is_frozen)]
        nonzero_flags = [gradients.is_nonzero(entry) for entry in absent_entries]

        if all(ops.is_concrete(flag) for flag in nonzero_flags):
            earlier_entries = [entry for entry, is_nonzero in zip(absent_entries, nonzero_flags) if is_nonzero]
            # If no variable is known to be active, as after loading buffers of zeros, all are updated.
            return apply(present_entries + earlier_entries or absent_entries)

        def update_all_variables() -> SideEffects:
            # A compiled update has a fixed list of variables, so those without a gradient are restored after it.
            masks = [(entry.variable, flag) for entry, flag in zip(absent_entries, nonzero_flags)]
            return self._updater.run_masked_update(lambda: apply(present_entries + absent_entries), masks)

        if not present_entries:
            return update_all_variables()
        control_flow = self._updater.buffer_ops.control_flow
        has_earlier_gradients = functools.reduce(operator.or_, nonzero_flags)
        return [
            control_flow.run_if(has_earlier_gradients, update_all_variables),
            control_flow.run_if(~has_earlier_gradients, lambda: apply(present_entries)),
        ]
