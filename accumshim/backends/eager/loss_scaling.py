"""Prevents tf.keras' LossScaleOptimizer from counting a micro-batch that it skips as an update."""

from typing import Any

from ...framework_types import SideEffects, Tensor, Variable
from ...utils.call_stack import is_skipping_overflow
from ..common.accumulator import AccumulationState


class _ConstantIterations:
    """Replaces `iterations` in the branch that skips non-finite gradients, which increments it."""

    def __init__(self, variable: Variable) -> None:
        self._variable = variable

    def assign_add(self, delta: Tensor, **options: Any) -> SideEffects:
        return self._variable.assign_add(0, **options)  # both branches must return the same type of op


class SkippedStepMixin:
    """A mixin for tf.keras' adapters. For a skipped micro-batch, `iterations` is all that is accessed on them."""

    _accumulation: AccumulationState

    @property
    def iterations(self) -> Variable:
        variable = super().iterations  # type: ignore[misc]
        return _ConstantIterations(variable) if is_skipping_overflow() else variable

    @iterations.setter
    def iterations(self, variable: Variable) -> None:
        self._accumulation.config.inner_optimizer.iterations = variable
