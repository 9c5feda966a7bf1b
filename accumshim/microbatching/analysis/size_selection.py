"""Selects a micro-batch size for each batch shape, from the step's memory profile and the memory budget."""

import bisect
from typing import Any, Iterable, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from ...framework_types import Shape, Structure
from ..config import FULL_BATCH
from ..segments.plan import SegmentMemory
from .memory_estimator import MAX_ALL_REDUCE_VALUE, MemoryEstimator, count_bytes
from .memory_profile import MemoryProfile

USABLE_BUDGET_FRACTION = 0.9
_NO_SPLIT = MAX_ALL_REDUCE_VALUE  # stands for the size None in an all-reduce
_NO_SIZE = 0  # and this for a step that does not fit

SampleShapes = Tuple[Shape, ...]  # the shapes of a batch's tensors, without the batch axis


class BatchShape(NamedTuple):
    batch_size: int
    sample_shapes: SampleShapes

    @classmethod
    def from_shapes(cls, batch_size: int, shapes: Iterable[Sequence[int]]) -> "BatchShape":
        """Create one from `shapes` that include the batch axis."""
        return cls(batch_size, tuple(tuple(shape)[1:] for shape in shapes))


class SizeDecision(NamedTuple):
    micro_batch_size: Optional[int]  # None if the full batch fits
    peak_bytes: float
    has_headroom: bool = False  # the tensors are so small that running out of memory is no risk


class SplitOverhead(NamedTuple):
    """What a split step keeps for the full batch."""

    concatenates_outputs: bool = False
    segment_memory: Optional[SegmentMemory] = None


class _ProfiledShapes(NamedTuple):
    sample_shapes: SampleShapes
    profile: MemoryProfile


class _ScaledProfile(NamedTuple):
    profile: MemoryProfile
    growth_factor: float


class _SizeLimit(NamedTuple):
    """Set after a batch with `sample_shapes` ran out of memory."""

    sample_shapes: SampleShapes
    max_size: int


class _PeakBytesBySize(Sequence[float]):
    """The peak for each micro-batch size from 1 to `max_size`, computed on demand for `bisect`."""

    def __init__(self, profile: MemoryProfile, fixed_bytes: float, max_size: int, split_fraction: float = 1.0) -> None:
        self._profile = profile
        self._split_fraction = split_fraction  # of the activations, which the largest split segment has
        self._fixed_bytes = fixed_bytes
        self._max_size = max_size

    def __len__(self) -> int:
        return self._max_size

    def __getitem__(self, index: Any) -> Any:
        return self._fixed_bytes + self._split_fraction * self._profile.estimate_peak_bytes(index + 1)


class SizeSelector:
    """Finds the largest micro-batch size whose estimated peak is within the memory budget.

    Attributes:
        memory_budget: The bytes that the step may use, including the optimizer's state. Set with each new profile.
    """

    def __init__(self, estimator: MemoryEstimator) -> None:
        self.memory_budget = 0.0
        self._estimator = estimator
        self._profiles: List[_ProfiledShapes] = []  # the newest first
        self._size_limits: List[_SizeLimit] = []
        self._input_bytes_per_element = 0.0  # averaged over a batch, which may be sparse

    def limit_size(self, batch_shape: BatchShape, max_size: int) -> None:
        """From now on, select at most `max_size` for samples of this shape, whatever the estimate allows."""
        self._size_limits.append(_SizeLimit(batch_shape.sample_shapes, max_size))

    def select_size(
        self,
        batch_shape: BatchShape,
        data: Structure,
        overhead: SplitOverhead,
        prepared_sizes: Iterable[Optional[int]],
    ) -> SizeDecision:
        """Select the size for one batch. All processes that run the step in sync must call this together.

        Args:
            batch_shape: The shape of `data`.
            data: The batch.
            overhead: What the step would need if it were split.
            prepared_sizes: Sizes to prefer, because they need no new trace.

        Raises:
            MemoryError: If even a micro-batch of one sample exceeds the budget, or the full-batch segments do.
        """
        profile = self._find_cached_profile(batch_shape)
        is_multi_process = self._estimator.is_multi_process()
        # All processes must trace the same functions in the same order, or their all-reduces do not match.
        if is_multi_process and not self._estimator.all_reduce_min(int(profile is not None)):
            profile = None
        if profile is None:
            profile = _ScaledProfile(self._add_profile(batch_shape, data), growth_factor=1.0)
        try:
            decision = self._try_full_batch(batch_shape, *profile)
            decision = decision or self._select_split(batch_shape, profile.profile, overhead, prepared_sizes)
        except MemoryError:
            if is_multi_process:
                self._estimator.all_reduce_min(_NO_SIZE)
            raise
        return self._synchronize_decision(decision) if is_multi_process else decision

    def _add_profile(self, batch_shape: BatchShape, data: Structure) -> MemoryProfile:
        """Profile the step on `data`, and measure the budget and the inputs again."""
        estimator = self._estimator
        profile = estimator.compute_profile(data, batch_shape.batch_size)
        self._profiles.insert(0, _ProfiledShapes(batch_shape.sample_shapes, profile))
        if estimator.config.memory:
            self.memory_budget = estimator.config.memory
        else:
            self.memory_budget = estimator.get_available_bytes() + count_bytes(estimator.get_optimizer_variables())
        element_count = batch_shape.batch_size * _count_elements(batch_shape.sample_shapes)
        self._input_bytes_per_element = count_bytes(estimator.get_dense_tensors(data)) / max(element_count, 1)
        return profile

    def _synchronize_decision(self, decision: SizeDecision) -> SizeDecision:
        """Return the smallest size that any process has selected."""
        local_size = min(decision.micro_batch_size, _NO_SPLIT - 1) if decision.micro_batch_size else _NO_SPLIT
        common_size = self._estimator.all_reduce_min(local_size)
        if common_size == _NO_SIZE:
            raise MemoryError("The step does not fit in the memory of another process. Its error has the details.")
        return decision if common_size == _NO_SPLIT else SizeDecision(common_size, decision.peak_bytes)

    def _find_cached_profile(self, batch_shape: BatchShape) -> Optional[_ScaledProfile]:
        """Use an upper bound from the profile of another shape if possible, since a new profile costs a trace."""
        element_count = _count_elements(batch_shape.sample_shapes)
        for profiled_shapes, profile in sorted(self._profiles, key=lambda entry: _count_elements(entry.sample_shapes)):
            growth_factor = _compute_growth_factor(batch_shape.sample_shapes, profiled_shapes)
            # Squared, because attention is quadratic in the sequence length.
            scaled_profile = _ScaledProfile(profile, growth_factor**2)
            is_tight_bound = growth_factor == 1 and element_count > _count_elements(profiled_shapes) / 1.5
            if is_tight_bound or self._try_full_batch(batch_shape, *scaled_profile):
                return scaled_profile
        return None

    def _try_full_batch(
        self, batch_shape: BatchShape, profile: MemoryProfile, growth_factor: float = 1.0
    ) -> Optional[SizeDecision]:
        """Return the decision not to split, or None if the full batch does not fit."""
        tensor_bytes = profile.estimate_peak_bytes(batch_shape.batch_size, growth_factor)
        peak_bytes = self._estimate_fixed_bytes(batch_shape, profile) + tensor_bytes
        is_within_budget = peak_bytes <= USABLE_BUDGET_FRACTION * self.memory_budget
        if not is_within_budget or self._get_max_size(batch_shape) < batch_shape.batch_size:
            return None
        return SizeDecision(None, peak_bytes, has_headroom=4 * tensor_bytes < self.memory_budget - peak_bytes)

    def _select_split(
        self,
        batch_shape: BatchShape,
        profile: MemoryProfile,
        overhead: SplitOverhead,
        prepared_sizes: Iterable[Optional[int]],
    ) -> SizeDecision:
        estimator = self._estimator
        batch_size = batch_shape.batch_size
        gradient_bytes = count_bytes(estimator.model.trainable_weights) if estimator.step_name == "train" else 0
        output_bytes = profile.estimate_concatenated_bytes(batch_size) if overhead.concatenates_outputs else 0.0
        fixed_bytes = self._estimate_fixed_bytes(batch_shape, profile) + 2 * gradient_bytes + output_bytes
        peaks = _PeakBytesBySize(profile, fixed_bytes, self._get_max_size(batch_shape))
        largest_size = bisect.bisect_right(peaks, USABLE_BUDGET_FRACTION * self.memory_budget)
        if largest_size == 0:
            raise self._create_memory_error(
                batch_size, peaks[0] / USABLE_BUDGET_FRACTION, output_bytes / USABLE_BUDGET_FRACTION
            )
        memory = overhead.segment_memory
        if memory is None:
            size = _select_preferred_size(largest_size, batch_size, prepared_sizes)
            return SizeDecision(size, peaks[size - 1])

        # A batch of at most one micro-batch runs without segments, so `largest_size` remains a limit.
        segment_bytes = memory.estimate_full_batch_bytes(batch_size, profile.estimate_peak_bytes)
        max_size = max(min(largest_size, batch_size - 1), 1)
        peaks = _PeakBytesBySize(profile, fixed_bytes + segment_bytes, max_size, memory.split_fraction)
        largest_size = bisect.bisect_right(peaks, USABLE_BUDGET_FRACTION * self.memory_budget)
        if largest_size == 0:
            raise self._create_segment_error(batch_size, peaks[0] / USABLE_BUDGET_FRACTION, memory, segment_bytes)
        size = _select_preferred_size(largest_size, batch_size, prepared_sizes)
        return SizeDecision(size, peaks[size - 1])

    def _estimate_fixed_bytes(self, batch_shape: BatchShape, profile: MemoryProfile) -> float:
        """Return the memory that the step needs whether or not it is split."""
        estimator = self._estimator
        optimizer_bytes = count_bytes(estimator.get_optimizer_variables()) + estimator.estimate_slot_bytes()
        element_count = _count_elements(batch_shape.sample_shapes)
        input_bytes = self._input_bytes_per_element * batch_shape.batch_size * element_count
        # This is a rough estimate, which alone must not exceed a small budget.
        runtime_bytes = min(profile.runtime_bytes, self.memory_budget / 2)
        return optimizer_bytes + input_bytes + runtime_bytes

    def _get_max_size(self, batch_shape: BatchShape) -> int:
        """Apply the size limits, each scaled in inverse proportion to the number of elements in a sample."""
        element_count = max(_count_elements(batch_shape.sample_shapes), 1)
        scaled_limits = [
            int(limit.max_size * _count_elements(limit.sample_shapes) / element_count) for limit in self._size_limits
        ]
        return max(min([batch_shape.batch_size, *scaled_limits]), 1)

    def _create_segment_error(
        self, batch_size: int, required_bytes: float, memory: SegmentMemory, segment_bytes: float
    ) -> MemoryError:
        estimator = self._estimator
        fix = "Use a smaller batch size or more memory"
        if estimator.config.batch_norm == FULL_BATCH:
            fix += ", or pass batch_norm='micro_batch'"
        return MemoryError(
            f"The {estimator.step_name} step of '{estimator.model.name}' needs about {required_bytes:,.0f} bytes, but "
            f"the memory budget is {self.memory_budget:,.0f} bytes. {segment_bytes:,.0f} bytes are for the segments "
            f"that run on all {batch_size} samples, and peak at the layer '{memory.peak_layer_name}'. {fix}. To "
            "override this estimate, pass `micro_batch_size`."
        )

    def _create_memory_error(self, batch_size: int, required_bytes: float, output_bytes: float) -> MemoryError:
        step_name = self._estimator.step_name
        requirement = f"The {step_name} step of '{self._estimator.model.name}' needs about {required_bytes:,.0f} bytes"
        budget = f"but the memory budget is {self.memory_budget:,.0f} bytes"
        override = "To override this estimate, pass `micro_batch_size`."
        is_caused_by_outputs = required_bytes - output_bytes <= max(self.memory_budget, output_bytes)
        if not is_caused_by_outputs:
            return MemoryError(
                f"{requirement} for a single sample, {budget}. Use smaller inputs, mixed precision, fewer trainable "
                f"weights or more memory. {override}"
            )
        fix = "Use a smaller batch size"
        if step_name != "predict":
            fix += ", or enable a single pass with `weight` or exact=False"
        return MemoryError(
            f"{requirement}, {budget}. {output_bytes:,.0f} bytes hold the outputs of all {batch_size} samples. "
            f"{fix}. {override}"
        )


def _select_preferred_size(largest_size: int, batch_size: int, prepared_sizes: Iterable[Optional[int]]) -> int:
    """Return `largest_size`, or a slightly smaller size that is faster to compile."""
    for prepared_size in prepared_sizes:
        if prepared_size and 0.8 * largest_size <= prepared_size <= largest_size:
            return prepared_size
    # Equal micro-batches compile to one loop, and unequal ones to two.
    for size in range(largest_size, int(0.9 * largest_size), -1):
        if batch_size % size == 0:
            return size
    return largest_size


def _count_elements(shapes: SampleShapes) -> float:
    return sum(float(np.prod(shape)) for shape in shapes)


def _compute_growth_factor(shapes: SampleShapes, profiled_shapes: SampleShapes) -> float:
    """Return the largest factor by which a tensor exceeds its profiled shape. A shorter axis counts as unchanged."""
    if [len(shape) for shape in shapes] != [len(shape) for shape in profiled_shapes]:
        return 1e9  # the profile does not apply
    factors = []
    for shape, profiled_shape in zip(shapes, profiled_shapes):
        ratios = np.divide(shape, np.maximum(profiled_shape, 1))
        factors.append(float(np.maximum(ratios, 1).prod()))
    return max(factors, default=1.0)
