"""The base adapter for tf.train and OptimizerV2, which create a variable's slots when they first see it."""

from typing import Optional, Sequence

import tensorflow as tf

from ...framework_types import FrameworkObject, Variable
from ...utils.call_stack import inspect_caller
from .adapter import UNINSPECTED_CALLER, CheckpointedAdapter
from .updater import BUFFER_PREFIX


class SlotVariableAdapter(CheckpointedAdapter):
    def build(self, var_list: Sequence[Variable]) -> None:
        """Create all state for `var_list` now. This is needed only if compiled steps train different variables."""
        caller = UNINSPECTED_CALLER if self._accumulation.deferred is None else inspect_caller()
        self._build_cycle(list(var_list), caller)

    def _create_or_restore_slot_variable(
        self, slot_variable_position: FrameworkObject, slot_name: str, variable: Variable
    ) -> Optional[Variable]:
        """Register a buffer that a checkpoint restores. The inner optimizer would create it outside the cycle.

        Returns:
            The slot for the checkpoint to assign to, or None. Older releases assign it here, and return None.
        """
        state = self._accumulation
        if slot_name.startswith(BUFFER_PREFIX) and tf.executing_eagerly():
            if not state.cycle.is_buffered:
                self._add_buffers(inspect_caller())
            state.cycle.registry.register_variables([variable])
        optimizer = state.config.inner_optimizer
        return optimizer._create_or_restore_slot_variable(slot_variable_position, slot_name, variable)
