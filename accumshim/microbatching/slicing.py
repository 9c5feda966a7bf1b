"""Where a batch is split into micro-batches."""

from typing import Callable, List, NamedTuple

from ..core.interfaces import TensorOps
from ..framework_types import Tensor


class MicroBatchSlice(NamedTuple):
    """Each field is an int, or a tensor while a step is being traced."""

    micro_batch_index: Tensor
    start: Tensor  # the index of its first sample
    size: Tensor


class SliceRun(NamedTuple):
    """Consecutive micro-batches of equal size."""

    first_index: Tensor
    stop_index: Tensor
    size: Tensor


class SizeLimits(NamedTuple):
    max_size: int  # `micro_batch_size`
    avoids_single_sample: bool = False  # for BatchNormalization. With a `max_size` of 2, one micro-batch may have 3


class BatchPartition:
    """As few micro-batches as `limits` allow. They differ by at most one sample, and the larger come first.

    Args:
        batch_size: The number of samples, as an int or a traced tensor.
        limits: The allowed sizes.
        maximum: Returns the larger of two ints or tensors.
        largest_batch_size: For replicas that must run the same number of micro-batches, their largest `batch_size`.
    """

    def __init__(
        self,
        batch_size: Tensor,
        limits: SizeLimits,
        maximum: Callable[[Tensor, Tensor], Tensor] = max,
        largest_batch_size: Tensor = None,
    ) -> None:
        if largest_batch_size is None:
            largest_batch_size = batch_size
        self.batch_size = batch_size
        # Any larger `max_size` leaves no single sample anyway.
        rounding = 0 if limits.avoids_single_sample and limits.max_size == 2 else limits.max_size - 1
        self.count = maximum((largest_batch_size + rounding) // limits.max_size, 1)
        self.min_size = batch_size // self.count
        self.max_size = (batch_size + self.count - 1) // self.count
        self._larger_count = batch_size % self.count
        self._maximum = maximum

    @property
    def is_static(self) -> bool:
        return isinstance(self.count, int)

    def get_slice(self, index: Tensor, size: Tensor = None) -> MicroBatchSlice:
        """Return one micro-batch. Passing its `size` keeps that static where `index` is traced."""
        if isinstance(index, int) and index == 0:
            return MicroBatchSlice(0, 0, self.max_size)
        start = self._get_start(index)
        if size is None:
            size = self._get_start(index + 1) - start
        return MicroBatchSlice(index, start, size)

    def get_slices(self, first_index: int = 0) -> List[MicroBatchSlice]:
        """Return the micro-batches from `first_index` on. `count` must be concrete."""
        return [self.get_slice(index) for index in range(first_index, int(self.count))]

    def get_runs(self, first_index: int = 0) -> List[SliceRun]:
        """Group the micro-batches from `first_index` on by size. XLA needs one loop for each shape."""
        runs = [
            SliceRun(first_index, self._larger_count, self.max_size),
            SliceRun(self._maximum(self._larger_count, first_index), self.count, self.min_size),
        ]
        return [run for run in runs if not self.is_static or run.first_index < run.stop_index]

    def _get_start(self, index: Tensor) -> Tensor:
        larger_before = self._larger_count - self._maximum(self._larger_count - index, 0)
        return index * self.min_size + larger_before


def has_batch_axis(ops: TensorOps, value: Tensor) -> bool:
    return ops.is_tensor(value) and value.shape != ()


def divide_counts(ops: TensorOps, numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide two counts, to a Python float if both are ints. A denominator of 0 counts as 1."""
    if isinstance(numerator, int) and isinstance(denominator, int):
        return numerator / (denominator or 1)
    numerator = ops.detach(numerator)
    denominator = ops.detach(denominator)
    return numerator / ops.where(denominator > 0, denominator, 1.0)


def scale_tensor(ops: TensorOps, value: Tensor, factor: Tensor) -> Tensor:
    """Multiply `value` by a Python float or a tensor of any dtype."""
    if not isinstance(factor, float):
        factor = ops.cast(factor, ops.get_dtype(value))
    return value * factor
