"""What the accumulation cycle needs from a framework (`ops/`) and from an optimizer (`backends/`)."""

import abc
from typing import Callable, ContextManager, Dict, Hashable, List, Optional, Sequence, Tuple

from ..framework_types import Array, GradsAndVars, Shape, SideEffects, Tensor, Variable
from .buffers import GradientBuffers, VariableBuffers

Action = Callable[[], SideEffects]
GradientsByBuffers = Dict[VariableBuffers, Tensor]
ApplyFunction = Callable[[List[Tensor], List[Variable]], SideEffects]  # takes gradients and their variables


class TensorOps(abc.ABC):
    """Stateless operations on the tensors of one framework."""

    @abc.abstractmethod
    def is_tensor(self, value: object) -> bool:
        """Return whether `value` is a tensor or a NumPy array."""

    @abc.abstractmethod
    def is_dense(self, value: Tensor) -> bool:
        """Return whether `value` is neither a ragged nor a sparse tensor."""

    @abc.abstractmethod
    def is_concrete(self, value: Tensor) -> bool:
        """Return whether Python can read `value` now, as opposed to a tensor that is being traced."""

    @abc.abstractmethod
    def get_dtype(self, value: Tensor) -> str:
        """Return the name of the dtype of a tensor or a variable, such as "float32"."""

    @abc.abstractmethod
    def get_rank(self, value: Tensor) -> Optional[int]:
        """Return the number of axes, or None if that is unknown or `value` is not a tensor."""

    @abc.abstractmethod
    def get_dimension(self, value: Tensor, axis: int) -> Tensor:
        """Return the length of an axis: an int if it is static, and otherwise a tensor."""

    @abc.abstractmethod
    def get_size(self, value: Tensor) -> Tensor:
        """Return the number of elements: an int if it is static, and otherwise a tensor."""

    @abc.abstractmethod
    def convert_to_tensor(self, value: object) -> Tensor:
        """Convert an array or a number. A tensor is returned as it is."""

    @abc.abstractmethod
    def to_numpy(self, value: Tensor) -> Array:
        """Convert a concrete tensor or a number."""

    @abc.abstractmethod
    def cast(self, value: Tensor, dtype: str) -> Tensor:
        """Convert a tensor or a Python float to `dtype`."""

    @abc.abstractmethod
    def detach(self, value: Tensor) -> Tensor:
        """Return the same numbers as floats of at least 32 bits, without a gradient."""

    @abc.abstractmethod
    def not_equal(self, value: Tensor, number: float) -> Tensor:
        """Compare each element with `number`."""

    @abc.abstractmethod
    def where(self, condition: Tensor, value: Tensor, default: float) -> Tensor:
        """Return `value` where `condition` is true, and `default` elsewhere."""

    @abc.abstractmethod
    def reduce_sum(self, value: Tensor, axis: Optional[int] = None) -> Tensor:
        """Sum over `axis`, or over all axes."""

    @abc.abstractmethod
    def swap_with_first_axis(self, value: Tensor, axis: int) -> Tensor:
        """Exchange `axis` and axis 0."""

    @abc.abstractmethod
    def repeat(self, value: Tensor, count: Tensor) -> Tensor:
        """Stack `count` copies of `value` along a new first axis."""

    @abc.abstractmethod
    def gather(self, value: Tensor, indices: Sequence[int]) -> Tensor:
        """Select `indices` along the first axis."""

    @abc.abstractmethod
    def concatenate(self, values: List[Tensor]) -> Tensor:
        """Concatenate along the first axis."""


class ControlFlow(abc.ABC):
    """Conditionals, ordering and replicas in one framework."""

    @abc.abstractmethod
    def get_replica_count(self) -> int:
        """Return how many replicas run this step. Each has its own buffers."""

    @abc.abstractmethod
    def get_replica_key(self) -> Optional[Hashable]:
        """Identify the current replica, if the framework may continue its step in another thread."""

    @abc.abstractmethod
    def control_dependencies(self, *effects: SideEffects) -> ContextManager[object]:
        """Order the ops that are built inside after `effects`, where program order does not already."""

    @abc.abstractmethod
    def after_backward_pass(self, results: Sequence[Tensor]) -> ContextManager[object]:
        """Run the ops that are built inside only if the step has computed `results` on every replica."""

    @abc.abstractmethod
    def run_if(self, condition: Tensor, action: Action) -> SideEffects:
        """Run `action` only if `condition` is true. The condition must be the same on every replica."""

    @abc.abstractmethod
    def assert_true(self, condition: Tensor, message: str) -> SideEffects:
        """Fail the step with `message` unless `condition` is true.

        Raises:
            ValueError: If a concrete `condition` is false, or if the compiled code would be unable to raise.
        """


class ReducedGradients(abc.ABC):
    """The contents of the buffers at the end of a cycle, summed over all replicas."""

    total_weight: Tensor

    @abc.abstractmethod
    def is_nonzero(self, buffers: VariableBuffers) -> Tensor:
        """Return whether any element of one variable's accumulated gradient is non-zero."""

    @abc.abstractmethod
    def compute_means(self, entries: Sequence[VariableBuffers]) -> List[Tensor]:
        """Return the weighted mean gradients, each in its variable's dtype."""


UpdateFunction = Callable[[ReducedGradients], SideEffects]


class BufferOps(abc.ABC):
    """Reads and changes the buffers in one framework, with as few copies as it allows."""

    ops: TensorOps
    control_flow: ControlFlow

    @abc.abstractmethod
    def read(self, variable: Variable) -> Tensor:
        """Return this replica's value of a buffer."""

    @abc.abstractmethod
    def clear(self, variables: Sequence[Variable]) -> SideEffects:
        """Overwrite buffers with zeros. Multiplying by zero would keep a NaN."""

    @abc.abstractmethod
    def add(
        self, variables: Sequence[Variable], values: Sequence[Tensor], weight: Tensor = 1.0, is_finite: bool = False
    ) -> SideEffects:
        """Add `weight * value` to each variable.

        Args:
            variables: The buffers to add to.
            values: One tensor for each buffer.
            weight: A non-negative scalar. A weight of zero adds nothing, not even a NaN.
            is_finite: True if `values` have no NaN where `weight` is zero, so that no guard is needed.
        """

    @abc.abstractmethod
    def accumulate(
        self,
        buffers: GradientBuffers,
        gradients: GradientsByBuffers,
        weight: Tensor,
        gradient_scale: Tensor = 1.0,
        weight_scale: float = 1.0,
        is_finite: bool = False,
    ) -> SideEffects:
        """Add one micro-batch to `buffers`.

        Args:
            buffers: The buffers to add to.
            gradients: The dense or sparse gradient of each variable that has one.
            weight: The micro-batch's signed weight. Its absolute value multiplies the gradients.
            gradient_scale: A further factor for the gradients.
            weight_scale: The factor with which `weight` is added to the total weight.
            is_finite: As for `add`.
        """

    @abc.abstractmethod
    def has_shape(self, gradient: Tensor, shape: Shape) -> bool:
        """Return whether a dense or sparse gradient can be added to a buffer of this shape."""

    @abc.abstractmethod
    def convert_weight(self, weight: Tensor, dtype: str) -> Tuple[Tensor, Tensor]:
        """Validate a micro-batch's weight.

        Returns:
            The weight, and what to add to the count of micro-batches. Compiled code cannot raise, so there both are 0
            for an invalid weight.

        Raises:
            ValueError: If `weight` is not a scalar, or is concrete and negative or not finite.
        """

    @abc.abstractmethod
    def defer_matmuls(self, gradients: GradientsByBuffers) -> GradientsByBuffers:
        """Return replacements for `after_backward_pass` and `accumulate` that take less memory until they are added."""

    @abc.abstractmethod
    def apply_update_if(self, condition: Tensor, buffers: GradientBuffers, update: UpdateFunction) -> SideEffects:
        """If `condition` is true, call `update` on the contents of `buffers`, and clear them."""

    @abc.abstractmethod
    def apply_unbuffered(
        self, grads_and_vars: GradsAndVars, weight: Tensor, is_all_reduced: bool, apply: ApplyFunction
    ) -> SideEffects:
        """Complete a cycle of one micro-batch without buffers: call `apply`, unless the total weight is zero."""


class Updater(abc.ABC):
    """Applies the inner optimizer's update, and stores the cycle's buffers with that optimizer's state."""

    buffer_ops: BufferOps

    @property
    @abc.abstractmethod
    def has_sparse_updates(self) -> bool:
        """Whether a sparse gradient may give another result than the same gradient made dense."""

    @abc.abstractmethod
    def get_variable_key(self, variable: Variable) -> Hashable:
        """Identify a variable, also through a replica's copy of it."""

    @abc.abstractmethod
    def build(self, variables: Sequence[Variable]) -> None:
        """Create the inner optimizer's slots, which cannot be done inside a conditional."""

    @abc.abstractmethod
    def create_buffer(
        self, name: str, shape: Shape, dtype: str, variable: Optional[Variable], initial_value: float = 0.0
    ) -> Variable:
        """Create a buffer that is saved with the optimizer. `variable` is the model variable that it belongs to."""

    @abc.abstractmethod
    def read_scalar(self, variable: Variable) -> float:
        """Return the value of a scalar buffer, between two steps."""

    @abc.abstractmethod
    def try_read_scalar(self, variable: Variable) -> Optional[float]:
        """Like `read_scalar`, but return None if the value is unavailable, as it is without a session."""

    @abc.abstractmethod
    def write_scalar(self, variable: Variable, value: float) -> None:
        """Set a scalar buffer on every replica, between two steps."""

    @abc.abstractmethod
    def track_variables(self, variables: Sequence[Variable]) -> None:
        """List the cycle's variables after the inner optimizer's, for the formats that save by index."""

    @abc.abstractmethod
    def get_frozen_mask(self, omitted_variables: Sequence[Variable], get_pending: Callable[[], int]) -> List[bool]:
        """Return, for each variable that a call omitted, whether it must not be updated.

        Args:
            omitted_variables: The registered variables that the call did not pass.
            get_pending: Returns the pending micro-batches, or 0 if the previous call omitted these variables too.
        """

    @abc.abstractmethod
    def apply(self, gradients: List[Tensor], variables: List[Variable]) -> SideEffects:
        """Apply the inner optimizer's ordinary update."""

    @abc.abstractmethod
    def run_masked_update(self, update: Action, masks: Sequence[Tuple[Variable, Tensor]]) -> SideEffects:
        """Run `update`, but keep a variable and its slots unchanged where its `(variable, mask)` pair is false."""
