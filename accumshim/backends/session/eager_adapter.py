"""The adapter for `tf.train` optimizers, in eager execution and in a `tf.function`."""

from typing import Any, List, Optional, Sequence

import tensorflow as tf

from ...core.weights import DEFAULT_WEIGHT
from ...detection import is_in_session_graph
from ...framework_types import SideEffects, Tensor, Variable
from ...ops.tensorflow import compat
from ...utils.model_inspection import deduplicate
from ...utils.patching import skip_autograph
from ..common.adapter import GradsAndVarsIterable
from ..common.slot_variables import SlotVariableAdapter
from .global_step import GlobalStep
from .updater import (
    create_setting_variables,
    find_learning_rate,
    find_learning_rate_attribute,
    has_slots,
)


class TfTrainEagerAdapter(SlotVariableAdapter):
    def build(self, var_list: Sequence[Variable]) -> None:
        if not is_in_session_graph():  # there, each training op creates its own cycle
            super().build(var_list)

    @skip_autograph
    def apply_gradients(
        self,
        grads_and_vars: GradsAndVarsIterable,
        global_step: Optional[Variable] = None,
        name: Optional[str] = None,
        *,
        weight: Tensor = DEFAULT_WEIGHT,
        **options: Any,
    ) -> SideEffects:
        """Accumulate one micro-batch, and apply the update if that completes the cycle.

        Args:
            grads_and_vars: `(gradient, variable)` pairs. A gradient may be None.
            global_step: A variable to increment for each update, also for that of a later `flush`.
            name: Unused.
            weight: The relative weight of the micro-batch in the mean.
            **options: Passed to the inner optimizer's `apply_gradients`.

        Returns:
            An op while tracing, and otherwise None.
        """
        updater = self._accumulation.updater
        updater.update_wrapper = GlobalStep(updater.inner_optimizer, global_step, options).apply_and_increment
        grads_and_vars = list(grads_and_vars)
        step = self._accumulate_micro_batch(grads_and_vars, weight, self._inspect_step_caller(grads_and_vars))
        return None if tf.executing_eagerly() else tf.group(*compat.flatten_ops(step))

    def variables(self) -> List[Variable]:
        """Return the optimizer's variables, including the buffers."""
        state = self._accumulation
        optimizer = state.config.inner_optimizer
        variables = list(optimizer.variables()) if has_slots(optimizer) else []
        if not is_in_session_graph():
            settings = [vars(optimizer).get("iterations"), find_learning_rate(optimizer)]
            variables += [setting for setting in settings if hasattr(setting, "assign")]
            variables += state.cycle.variables
        return deduplicate(variables)

    @property
    def learning_rate(self) -> Variable:
        optimizer = self._accumulation.config.inner_optimizer
        attribute_name = find_learning_rate_attribute(optimizer)
        if attribute_name is None:
            raise AttributeError(
                f"{type(optimizer).__name__} stores its learning rate in neither `_lr` nor `_learning_rate`. Pass a "
                "variable as its learning rate, and assign to that."
            )
        return vars(optimizer)[attribute_name]

    def _finish_wrapping(self) -> None:
        state = self._accumulation
        optimizer = state.config.inner_optimizer
        state.initial_learning_rate = find_learning_rate(optimizer)
        if not is_in_session_graph():  # a session's graph may not be the default graph yet
            with compat.init_scope():
                vars(optimizer).update(create_setting_variables(optimizer, state.initial_learning_rate))

    def _build_counter(self) -> None:
        if not is_in_session_graph():
            self._accumulation.cycle.counter.build()
