"""Counts the pending micro-batches of an accumulation cycle, and stores how many complete it.

Both numbers are encoded in one variable, as `pending - 4096 * accumulation_steps`. Compiled steps read that variable,
so the accumulation steps can change without a new trace, and every file format saves it. A second variable would make
a `tf.train.Saver` reject the checkpoints that lack it. Until `accum_iters` is assigned, the variable holds `pending`
alone, and the accumulation steps are those that the optimizer was created with.
"""

from typing import Callable, NamedTuple, Optional

from ..framework_types import Tensor, Variable
from .interfaces import Updater

COUNTER_BUFFER_NAME = "pending"  # saved files contain this name, so it never changes
MAX_ACCUMULATION_STEPS = 4096  # float32 is exact up to 4096 * 4096

WhereFunction = Callable[[Tensor, Tensor, float], Tensor]


class AccumulationSteps(NamedTuple):
    initial: int  # the constructor's `accum_iters`
    assigned: Optional[int] = None  # the latest value that was assigned to `accum_iters`

    @property
    def current(self) -> int:
        return self.assigned or self.initial

    @property
    def needs_buffers(self) -> bool:
        return self.initial > 1 or self.assigned is not None


class DecodedCount(NamedTuple):
    pending: Tensor
    accumulation_steps: Tensor


def _select_number(condition: bool, value: float, default: float) -> float:
    return value if condition else default


def encode_count(pending: int, assigned_steps: Optional[int]) -> float:
    """Return the value that the counter's variable stores."""
    return float(pending - MAX_ACCUMULATION_STEPS * (assigned_steps or 0))


def decode_count(encoded: Tensor, initial_steps: int, where: WhereFunction = _select_number) -> DecodedCount:
    """Decode a value of the counter's variable. For a traced tensor, pass the framework's `where`."""
    has_assigned_steps = encoded < 0
    assigned_steps = where(has_assigned_steps, -(encoded // MAX_ACCUMULATION_STEPS), 0.0)
    pending = encoded + assigned_steps * MAX_ACCUMULATION_STEPS
    return DecodedCount(pending, where(has_assigned_steps, assigned_steps, float(initial_steps)))


def decode_pending(encoded: float) -> int:
    """Return the pending micro-batches in a saved value of the counter's variable."""
    return int(decode_count(encoded, initial_steps=1).pending)


class StepCounter:
    """The counter of one cycle.

    Attributes:
        steps: The accumulation steps as Python last saw them. Restoring a checkpoint changes only `variable`.
        variable: The encoded count, or None before `build`.
    """

    def __init__(self, steps: AccumulationSteps, updater: Updater) -> None:
        self.steps = steps
        self.variable: Variable = None
        self._updater = updater
        self._buffer_ops = updater.buffer_ops
        self._control_flow = updater.buffer_ops.control_flow

    def build(self) -> None:
        if self.variable is None:
            # A float, because TensorFlow keeps no int32 variables on a GPU and JAX has no int64 by default.
            initial_value = self.get_empty_value()
            self.variable = self._updater.create_buffer(COUNTER_BUFFER_NAME, (), "float32", None, initial_value)

    def get_empty_value(self) -> float:
        """Return what the variable stores between two cycles."""
        return encode_count(0, self.steps.assigned)

    # Inside a step, where values may be traced.

    def increment_count(self, increment: Tensor) -> Tensor:
        """Count a micro-batch, and return whether it completes the cycle. If it does, the count restarts at 0."""
        pending, accumulation_steps = self._read_count()
        new_pending = pending + increment
        is_complete = new_pending >= accumulation_steps
        completed_count = self._get_where_function(new_pending)(is_complete, new_pending, 0.0)
        count_update = self._buffer_ops.add([self.variable], [increment - completed_count])
        with self._control_flow.control_dependencies(count_update):
            return new_pending >= accumulation_steps  # a new op, which waits for the count

    def reset_count(self) -> Tensor:
        """Restart the count at 0, and return whether any micro-batch was pending."""
        pending = self.read_pending()
        count_update = self._buffer_ops.add([self.variable], [-pending])
        with self._control_flow.control_dependencies(count_update):
            return pending > 0

    def read_pending(self) -> Tensor:
        return self._read_count().pending

    def _read_count(self) -> DecodedCount:
        encoded = self._buffer_ops.read(self.variable)
        if self._buffer_ops.ops.is_concrete(encoded):
            return decode_count(float(encoded), self.steps.initial)
        return decode_count(encoded, self.steps.initial, self._buffer_ops.ops.where)

    def _get_where_function(self, value: Tensor) -> WhereFunction:
        return _select_number if isinstance(value, float) else self._buffer_ops.ops.where

    # Between two steps.

    def get_pending(self) -> int:
        if self.variable is None:
            return 0
        return decode_pending(self._updater.read_scalar(self.variable))

    def read_steps(self) -> AccumulationSteps:
        """Update `steps` from the variable, if that can be read, and return them."""
        encoded = None if self.variable is None else self._updater.try_read_scalar(self.variable)
        if encoded is not None and (encoded < 0 or self.steps.assigned):
            stored_steps = decode_count(encoded, self.steps.initial).accumulation_steps
            self.steps = self.steps._replace(assigned=int(stored_steps))
        return self.steps

    def resize(self, accumulation_steps: int) -> None:
        """Assign the accumulation steps, and keep the pending count."""
        pending = self.get_pending()
        if pending >= MAX_ACCUMULATION_STEPS:
            raise ValueError(
                f"`accum_iters` cannot be set to {accumulation_steps} with {pending} micro-batches pending. "
                f"The limit is {MAX_ACCUMULATION_STEPS - 1}. Call `flush()` first."
            )
        if self.variable is not None:
            self._updater.write_scalar(self.variable, encode_count(pending, accumulation_steps))
        self.steps = self.steps._replace(assigned=accumulation_steps)
