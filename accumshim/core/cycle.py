"""The algorithm: add each micro-batch's gradients and count it, then in one conditional apply their mean and reset."""

from typing import List, Optional, Sequence

from ..framework_types import GradsAndVars, SideEffects, Tensor, Variable
from ..validation import validate_has_gradients
from .buffers import GradientBuffers, VariableBuffers
from .counter import AccumulationSteps, StepCounter
from .interfaces import ReducedGradients, Updater
from .registry import VariableRegistry
from .weights import LossDenominator, convert_denominator, convert_relative_weight


class AccumulationCycle:
    """Accumulates micro-batches, and has the inner optimizer apply one update with their weighted mean gradient.

    Args:
        steps: How many micro-batches complete a cycle.
        updater: Applies the update, and provides the framework's operations.
    """

    def __init__(self, steps: AccumulationSteps, updater: Updater) -> None:
        self._updater = updater
        self._buffer_ops = updater.buffer_ops
        self._ops = updater.buffer_ops.ops
        self._control_flow = updater.buffer_ops.control_flow
        self._built_variables: Sequence[Variable] = ()
        self.counter = StepCounter(steps, updater)
        self.buffers = GradientBuffers(self._ops.get_dtype, updater.create_buffer)
        self.registry = VariableRegistry(self.buffers, self.counter, updater)

    @property
    def is_buffered(self) -> bool:
        """False if `accum_iters` has always been 1, which needs no state."""
        return self.counter.steps.needs_buffers

    @property
    def variables(self) -> List[Variable]:
        """The cycle's own state, in the order in which it is saved."""
        return self.registry.variables

    @property
    def trained_variables(self) -> List[Variable]:
        """The model's variables."""
        return [entry.variable for entry in self.buffers.entries] or list(self._built_variables)

    def build(self, variables: Sequence[Variable]) -> None:
        """Create the inner optimizer's slots and the buffers for these model variables."""
        self._updater.build(variables)
        if len(variables) > len(self._built_variables):
            self._built_variables = variables
        if self.is_buffered:
            self.registry.register_variables(variables)

    def accumulate(
        self,
        grads_and_vars: GradsAndVars,
        weight: Tensor = 1.0,
        is_all_reduced: bool = False,
        denominator: Optional[LossDenominator] = None,
    ) -> SideEffects:
        """Accumulate one micro-batch, and apply the update if that completes the cycle.

        Args:
            grads_and_vars: `(gradient, variable)` pairs. A gradient may be None.
            weight: Non-negative relative weight of this micro-batch in the mean.
            is_all_reduced: True if the gradients are already summed across replicas.
            denominator: What the micro-batch's loss divides by. If given, it replaces `weight`.

        Returns:
            In a TF1 graph, what to run for the step: with buffers, a tensor that is true if the cycle was completed.
            Eager callers ignore it.

        Raises:
            ValueError: If all gradients are None, a shape differs from its variable's, or a concrete `weight` is
                invalid.
        """
        buffer_ops = self._buffer_ops
        validate_has_gradients(grads_and_vars)
        if denominator is not None:
            weight = denominator.value
        weight, count_increment = buffer_ops.convert_weight(weight, self.buffers.weight_dtype)
        if not self.is_buffered:
            self.build([variable for _, variable in grads_and_vars])
            return buffer_ops.apply_unbuffered(grads_and_vars, weight, is_all_reduced, self._updater.apply)

        gradients = buffer_ops.defer_matmuls(self.registry.validate_gradients(grads_and_vars))
        replica_count = self._control_flow.get_replica_count()
        is_positive = self._is_known_positive(weight, denominator)
        # A replica may get no samples from a short batch, for which some layers have NaN gradients.
        is_finite_at_zero = False
        if denominator is not None and not self._ops.is_concrete(weight):
            is_finite_at_zero = not denominator.is_nan_at_zero and replica_count == 1
        signed_weight = self._compute_signed_weight(weight, is_denominator=denominator is not None)

        # A step that fails, as the last one on a stream of data does, must leave the buffers unchanged.
        with self._control_flow.after_backward_pass([*gradients.values(), signed_weight]):
            buffer_updates = buffer_ops.accumulate(
                self.buffers,
                gradients,
                signed_weight,
                gradient_scale=1 / replica_count if is_all_reduced else 1.0,
                weight_scale=1 / replica_count,
                is_finite=is_positive or is_finite_at_zero,
            )
        with self._control_flow.control_dependencies(buffer_updates):
            is_complete = self.counter.increment_count(count_increment)
        return self._apply_update_if(is_complete, may_have_zero_weight=replica_count > 1 or not is_positive)

    def flush(self) -> SideEffects:
        """Apply the update for the pending micro-batches, if there are any."""
        self.registry.assume_any_traced_call()
        return self._apply_update_if(self.counter.reset_count(), may_have_zero_weight=True)

    def discard(self) -> SideEffects:
        """Drop the pending micro-batches."""
        if not self.variables:
            return []
        return [self._buffer_ops.clear(self.buffers.variables), self.counter.reset_count()]

    def _is_known_positive(self, weight: Tensor, denominator: Optional[LossDenominator]) -> bool:
        if self._ops.is_concrete(weight):
            return bool(weight > 0)
        return denominator is not None and denominator.is_positive

    def _compute_signed_weight(self, weight: Tensor, is_denominator: bool) -> Tensor:
        signed_total = self._buffer_ops.read(self.buffers.total_weight)
        replica_count = self._control_flow.get_replica_count()
        if is_denominator:
            return convert_denominator(self._ops, weight, signed_total, replica_count)
        return convert_relative_weight(self._ops, weight, signed_total, replica_count, self.counter.read_pending)

    def _apply_update_if(self, condition: Tensor, may_have_zero_weight: bool) -> SideEffects:
        def update(gradients: ReducedGradients) -> SideEffects:
            def apply_means(entries: List[VariableBuffers]) -> SideEffects:
                return self._updater.apply(gradients.compute_means(entries), [entry.variable for entry in entries])

            has_weight = gradients.total_weight > 0 if may_have_zero_weight else True
            return self._control_flow.run_if(
                has_weight, lambda: self.registry.apply_to_active_variables(gradients, apply_means)
            )

        return self._buffer_ops.apply_update_if(condition, self.buffers, update)
