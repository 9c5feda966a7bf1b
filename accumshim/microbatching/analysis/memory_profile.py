"""The memory that a step uses during each operation, as a function of the batch size. Imports no framework."""

from typing import Dict, FrozenSet, Hashable, Iterable, List, NamedTuple, Optional, Sequence

import numpy as np

from ...framework_types import Array

# Three coefficients of a polynomial in the batch size: constant bytes, bytes per sample, and bytes per pair of samples.
BytePolynomial = Array
ZERO_BYTES: BytePolynomial = np.zeros(3)  # shared, so never the target of `+=`

_MAX_HEAP_BLOCK_BYTES = 2**25  # the largest block that glibc allocates from its heaps, and so may retain
_MARKER_PRIMES = (1009, 1013, 1019, 1021, 1031, 1033)


class SymbolicBatchSize(NamedTuple):
    """The batch size for which a step is traced. A dimension that `marker` divides is proportional to it."""

    value: int
    marker: int

    @classmethod
    def create(cls, batch_size: int, shapes: Iterable[Sequence[Optional[int]]]) -> "SymbolicBatchSize":
        """Return a multiple of a prime that divides no dimension in `shapes`.

        The multiplier is the largest divisor of `batch_size` up to 4, for a step that splits its batch evenly.
        """
        dimensions = {int(dimension) for shape in shapes for dimension in shape if dimension}
        unused_primes = (prime for prime in _MARKER_PRIMES if all(dimension % prime for dimension in dimensions))
        marker = next(unused_primes, _MARKER_PRIMES[0])
        multiplier = max(divisor for divisor in (1, 2, 3, 4) if batch_size % divisor == 0)
        return cls(marker * multiplier, marker)

    @classmethod
    def from_real_size(cls, batch_size: int) -> "SymbolicBatchSize":
        """Use `batch_size` itself, for a step that accepts no other size."""
        return cls(batch_size, batch_size)

    def count_bytes(self, shape: Sequence[int], item_size: float) -> BytePolynomial:
        """Return the size of a tensor that had `shape` in the trace, and has `item_size` bytes per element."""
        if self.marker in _MARKER_PRIMES:
            batch_axis_count = sum(dimension % self.marker == 0 for dimension in shape)
        else:
            # A real batch size would divide unrelated dimensions too.
            batch_axis_count = int(self.marker in shape[:2])
        degree = min(int(batch_axis_count), 2)
        return np.eye(3)[degree] * item_size * np.prod(shape, dtype=float) / self.value**degree


class Timeline:
    """Liveness analysis of operations in execution order. A result is live from its creation until its last use."""

    def __init__(self) -> None:
        # These lists have one entry for each operation.
        self._result_bytes: List[BytePolynomial] = []
        self._scratch_bytes: List[BytePolynomial] = []
        self._first_live_indices: List[int] = []
        self._last_live_indices: List[int] = []
        # For each tensor, the indices of the operations that allocated its memory.
        self._allocations: Dict[Hashable, FrozenSet[int]] = {}

    def add_operation(
        self,
        outputs: Iterable[Hashable],
        result_bytes: BytePolynomial = ZERO_BYTES,
        inputs: Iterable[Hashable] = (),
        aliases: Iterable[Hashable] = (),
        scratch_bytes: BytePolynomial = ZERO_BYTES,
        is_live_from_start: bool = False,
    ) -> None:
        """Append an operation. Tensors are identified by any hashable keys.

        Args:
            outputs: The tensors that it returns.
            result_bytes: What it allocates for `outputs`.
            inputs: The tensors that it reads.
            aliases: The tensors whose memory `outputs` share, as views do.
            scratch_bytes: What it needs only while it runs.
            is_live_from_start: True if the operation is listed long after it actually runs.
        """
        index = len(self._result_bytes)
        self._result_bytes.append(result_bytes)
        self._scratch_bytes.append(scratch_bytes)
        self._first_live_indices.append(0 if is_live_from_start else index)
        self._last_live_indices.append(index)
        for key in inputs:
            for allocation_index in self._allocations.get(key, ()):
                self._last_live_indices[allocation_index] = index

        allocations = {index} if result_bytes.any() else set()
        for key in aliases:
            allocations.update(self._allocations.get(key, ()))
        self._allocations.update(dict.fromkeys(outputs, frozenset(allocations)))

    def compute_live_bytes(self, results: Iterable[Hashable] = ()) -> Array:
        """End the timeline, and return a `BytePolynomial` for each operation and a last one for only `results`."""
        self.add_operation([], inputs=results)
        changes = np.zeros((len(self._result_bytes) + 1, 3))
        np.add.at(changes, np.array(self._first_live_indices), self._result_bytes)
        np.subtract.at(changes, np.array(self._last_live_indices) + 1, self._result_bytes)
        return np.maximum(changes.cumsum(axis=0)[:-1] + self._scratch_bytes, 0)


class MemoryTrace(NamedTuple):
    """The tensors that a reader finds in a step."""

    live_bytes: Array  # a `BytePolynomial` for each operation
    output_bytes: BytePolynomial  # of the models that the step calls
    allocations: Sequence[BytePolynomial] = ()  # those that go to the C allocator

    def compute_typical_block_bytes(self) -> float:
        """Return the mean bytes per sample of the allocations, weighted by their size."""
        bytes_per_sample = np.array([ZERO_BYTES, *self.allocations])[:, 1]
        return float(bytes_per_sample @ bytes_per_sample / max(bytes_per_sample.sum(), 1))


class MemoryProfile(NamedTuple):
    """A step's tensors, and the overhead of the runtime and the allocator."""

    live_bytes: Array  # a `BytePolynomial` for each operation
    output_bytes: BytePolynomial
    overhead_factor: float  # the bytes that the runtime uses for each byte of tensors
    unused_block_count: int  # the freed blocks that the heap retains after some steps
    block_bytes_per_sample: float  # of a typical tensor, or 0 if tensors do not come from the C allocator
    runtime_bytes: float  # what the first step allocates apart from tensors
    max_unused_ratio: float = 2.0  # of the bytes in unused blocks to the bytes in tensors

    def estimate_peak_bytes(self, sample_count: int, growth_factor: float = 1.0) -> float:
        """Return the peak for `sample_count` samples whose tensors are `growth_factor` times the profiled size."""
        max_live_bytes = float((self.live_bytes @ _compute_powers(sample_count)).max())
        tensor_bytes = growth_factor * self.overhead_factor * max_live_bytes
        block_bytes = min(growth_factor * self.block_bytes_per_sample * sample_count, _MAX_HEAP_BLOCK_BYTES)
        unused_bytes = min(self.unused_block_count * block_bytes, self.max_unused_ratio * tensor_bytes)
        return tensor_bytes + unused_bytes

    def estimate_concatenated_bytes(self, batch_size: int) -> float:
        """Return what gradient caching keeps for the full batch: outputs, their gradients and the loss's tensors."""
        output_bytes = (5 * self.output_bytes) @ _compute_powers(batch_size)
        pairwise_bytes = self.overhead_factor * self.live_bytes[:, 2].max() * batch_size**2
        return float(output_bytes + pairwise_bytes)


def _compute_powers(sample_count: int) -> Array:
    return float(sample_count) ** np.arange(3)
