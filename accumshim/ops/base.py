"""Default implementations: one replica, dense gradients, and operations that run in program order."""

import abc
import contextlib
import math
from typing import Callable, ContextManager, Hashable, List, Optional, Sequence, Tuple

import numpy as np

from ..core.buffers import GradientBuffers, VariableBuffers
from ..core.interfaces import (
    Action,
    ApplyFunction,
    BufferOps,
    ControlFlow,
    GradientsByBuffers,
    ReducedGradients,
    TensorOps,
    UpdateFunction,
)
from ..framework_types import GradsAndVars, Shape, SideEffects, Structure, Tensor, Variable
from ..validation import validate_weight


class LoopVariable:
    """Holds a tensor as a variable does, for a value that a compiled loop carries and that ends with the step."""

    def __init__(self, value: Tensor) -> None:
        self.value = value

    def assign(self, value: Tensor) -> None:
        self.value = value


def is_unit_weight(weight: Tensor) -> bool:
    """Return whether a weight is the Python number 1, which needs no multiplication."""
    return isinstance(weight, float) and weight == 1.0


def read_values(variables: Sequence[Variable]) -> List[Tensor]:
    return [variable.value for variable in variables]


def assign_values(variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values):
        variable.assign(value)


def drop_missing_gradients(grads_and_vars: GradsAndVars) -> Tuple[List[Tensor], List[Variable]]:
    """Return the gradients that are not None, and their variables."""
    gradients = [gradient for gradient, _ in grads_and_vars if gradient is not None]
    variables = [variable for gradient, variable in grads_and_vars if gradient is not None]
    return gradients, variables


def run_once_in_loop(
    condition: Tensor, body: Callable[[Structure], Structure], state: Structure, while_loop: Callable[..., Structure]
) -> Structure:
    """Return `body(state) if condition else state`, as a loop that runs once or never.

    XLA on a CPU copies all state that passes through a branch, but updates a loop's state in place. `while_loop` has
    the signature of `jax.lax.while_loop`.
    """

    def run_body(carry: Tuple[Tensor, Structure]) -> Tuple[Tensor, Structure]:
        should_run, current_state = carry
        return ~should_run, body(current_state)

    _, final_state = while_loop(lambda carry: carry[0], run_body, (condition, state))
    return final_state


class ArrayOps(TensorOps):
    """The operations that JAX and torch share, because their tensors have NumPy's methods."""

    def is_dense(self, value: Tensor) -> bool:
        return True

    def get_dtype(self, value: Tensor) -> str:
        return str(getattr(value.dtype, "name", value.dtype)).replace("torch.", "")

    def get_rank(self, value: Tensor) -> Optional[int]:
        return len(value.shape) if hasattr(value, "shape") else None

    def get_dimension(self, value: Tensor, axis: int) -> int:
        return int(value.shape[axis])

    def get_size(self, value: Tensor) -> int:
        return int(np.prod(value.shape))

    def not_equal(self, value: Tensor, number: float) -> Tensor:
        return value != number

    def reduce_sum(self, value: Tensor, axis: Optional[int] = None) -> Tensor:
        return value.sum() if axis is None else value.sum(axis)

    def swap_with_first_axis(self, value: Tensor, axis: int) -> Tensor:
        return value.swapaxes(0, axis)

    def gather(self, value: Tensor, indices: Sequence[int]) -> Tensor:
        return value[np.asarray(indices)]


class PythonControlFlow(ControlFlow):
    def __init__(self, ops: TensorOps) -> None:
        self._ops = ops

    def get_replica_count(self) -> int:
        return 1

    def get_replica_key(self) -> Optional[Hashable]:
        return None

    def control_dependencies(self, *effects: SideEffects) -> ContextManager[object]:
        return contextlib.ExitStack()

    def after_backward_pass(self, results: Sequence[Tensor]) -> ContextManager[object]:
        return contextlib.ExitStack()

    def run_if(self, condition: Tensor, action: Action) -> SideEffects:
        return action() if condition else None

    def assert_true(self, condition: Tensor, message: str) -> SideEffects:
        if not (self._ops.is_concrete(condition) and condition):
            raise ValueError(message)


class BaseBufferOps(BufferOps):
    """Adds to `BufferOps` what updaters and `split_batches` need."""

    @abc.abstractmethod
    def create_zeros(self, shape: Shape, dtype: str) -> Tensor:
        """Return the initial value of a buffer that is a `LoopVariable`."""

    @abc.abstractmethod
    def divide(self, values: Sequence[Tensor], divisor: Tensor) -> List[Tensor]:
        """Divide accumulated gradients by a scalar. The buffers that they were read from may be overwritten."""

    def is_sparse(self, gradient: Tensor) -> bool:
        return False

    def take_snapshot(self, variable: Variable) -> Tensor:
        """Return a value of `variable` that a later update does not change."""
        return variable.value

    def restore_unless(self, condition: Tensor, variable: Variable, snapshot: Tensor) -> SideEffects:
        """Assign `snapshot` to `variable` if the traced `condition` is false."""
        variable.assign(self.ops.where(condition, variable.value, snapshot))

    def compute_means_or_zeros(self, buffers: GradientBuffers) -> List[Tensor]:
        """Return this replica's mean gradients, for a caller that continues even if the total weight is zero."""
        total_weight = self.read(buffers.total_weight)
        divisor = self.ops.where(total_weight > 0, total_weight, 1.0)
        return self._read_gradients(buffers, divisor).compute_means(buffers.entries)

    def read(self, variable: Variable) -> Tensor:
        return variable.value

    def has_shape(self, gradient: Tensor, shape: Shape) -> bool:
        return tuple(gradient.shape) == shape

    def convert_weight(self, weight: Tensor, dtype: str) -> Tuple[Tensor, Tensor]:
        if self.ops.is_concrete(weight):
            return validate_weight(self.ops.to_numpy(weight)), 1.0
        if not self.has_shape(weight, ()):
            raise ValueError(f"`weight` must be one number for the micro-batch. Received: shape {weight.shape}.")
        weight = self.ops.cast(weight, dtype)
        is_valid = (weight >= 0) & (weight < math.inf)
        return self.ops.where(is_valid, weight, 0.0), self.ops.cast(is_valid, "float32")

    def accumulate(
        self,
        buffers: GradientBuffers,
        gradients: GradientsByBuffers,
        weight: Tensor,
        gradient_scale: Tensor = 1.0,
        weight_scale: float = 1.0,
        is_finite: bool = False,
    ) -> SideEffects:
        for entry in buffers.entries:
            entry.has_gradient = entry in gradients
        gradient_weight = abs(weight) * gradient_scale
        addends = [addend for entry, gradient in gradients.items() for addend in self._get_addends(entry, gradient)]
        return [
            self.add([buffer for buffer, _ in addends], [value for _, value in addends], gradient_weight, is_finite),
            self.add([buffers.total_weight], [weight * weight_scale]),
        ]

    def defer_matmuls(self, gradients: GradientsByBuffers) -> GradientsByBuffers:
        return gradients

    def apply_update_if(self, condition: Tensor, buffers: GradientBuffers, update: UpdateFunction) -> SideEffects:
        def update_and_clear() -> None:
            try:
                update(self._read_gradients(buffers, abs(self.read(buffers.total_weight))))
            finally:  # an interrupted update may already have divided the buffers in place
                self.clear(buffers.variables)

        return self.control_flow.run_if(condition, update_and_clear)

    def apply_unbuffered(
        self, grads_and_vars: GradsAndVars, weight: Tensor, is_all_reduced: bool, apply: ApplyFunction
    ) -> SideEffects:
        gradients, variables = drop_missing_gradients(grads_and_vars)
        return self.control_flow.run_if(weight > 0, lambda: apply(gradients, variables))

    def _get_addends(self, entry: VariableBuffers, gradient: Tensor) -> List[Tuple[Variable, Tensor]]:
        """Return the `(buffer, value)` pairs that one gradient adds."""
        if entry.imaginary_gradient is None:
            return [(entry.gradient, gradient)]
        return [(entry.gradient, gradient.real), (entry.imaginary_gradient, gradient.imag)]

    def _read_gradients(self, buffers: GradientBuffers, total_weight: Tensor) -> ReducedGradients:
        """Read this replica's buffers, with `total_weight` as the divisor."""
        return _DenseGradients(self, buffers.entries, total_weight)


class _DenseGradients(ReducedGradients):
    def __init__(self, buffer_ops: BaseBufferOps, entries: Sequence[VariableBuffers], total_weight: Tensor) -> None:
        self.total_weight = total_weight
        self._buffer_ops = buffer_ops
        self._sums = {entry: self._read_sum(entry) for entry in entries}

    def _read_sum(self, entry: VariableBuffers) -> Tensor:
        real_part = self._buffer_ops.read(entry.gradient)
        if entry.imaginary_gradient is None:
            return real_part
        return real_part + 1j * self._buffer_ops.read(entry.imaginary_gradient)

    def is_nonzero(self, buffers: VariableBuffers) -> Tensor:
        return (self._sums[buffers] != 0).any()

    def compute_means(self, entries: Sequence[VariableBuffers]) -> List[Tensor]:
        means = self._buffer_ops.divide([self._sums[entry] for entry in entries], self.total_weight)
        return [self._buffer_ops.ops.cast(mean, entry.dtype) for mean, entry in zip(means, entries)]
