"""Compares two traces of one forward pass at different batch sizes. What differs depends on the batch size."""

import difflib
import math
from typing import Dict, Hashable, List, NamedTuple, Optional, Tuple

import numpy as np

from ...framework_types import Array
from .trace import OpKind, Trace, TraceOp, Value

_VIEW_KINDS = {OpKind.INPUT, OpKind.RESHAPE, OpKind.BROADCAST, OpKind.WRITE}


class BatchAxis(NamedTuple):
    axis: int
    length_per_sample: int  # more than 1 if a reshape has merged it with another axis


class TracePair:
    """Methods take the values of the larger trace.

    Attributes:
        ops: The live ops of the larger trace.
        unmatched_ops: The ops of either trace that the other lacks, as after a Python loop over the samples.
    """

    def __init__(self, small: Trace, large: Trace) -> None:
        self.large = large
        self._small_size = small.batch_size
        self._counterparts: Dict[Value, Value] = {}
        self._batch_axes: Dict[Value, Optional[List[BatchAxis]]] = {}
        self.ops = large.find_live_ops()
        small_ops = small.find_live_ops()

        index_pairs = _match_ops(small_ops, self.ops)
        for small_index, large_index in index_pairs:
            self._counterparts.update(zip(self.ops[large_index].outputs, small_ops[small_index].outputs))
        small_indices = {index for index, _ in index_pairs}
        large_indices = {index for _, index in index_pairs}
        self.unmatched_ops = [op for index, op in enumerate(self.ops) if index not in large_indices]
        self.unmatched_ops += [op for index, op in enumerate(small_ops) if index not in small_indices]

    def has_counterpart(self, value: Value) -> bool:
        return value in self._counterparts

    def has_fixed_shape(self, value: Value) -> bool:
        """Return whether nothing that is known about the shape varies with the batch size."""
        return value in self._counterparts and value.shape == self._counterparts[value].shape

    def is_proportional(self, value: Value) -> bool:
        """Return whether the number of elements is proportional to the batch size. The shapes must be known."""
        small_count = self._counterparts[value].count_elements()
        return value.count_elements() * self._small_size == small_count * self.large.batch_size

    def count_activations(self, op: TraceOp) -> float:
        """Return the elements per sample that `op` allocates, apart from those that all samples share."""
        outputs = [value for value in op.outputs if op.kind not in _VIEW_KINDS and not self.has_fixed_shape(value)]
        element_count = sum(value.count_elements() for value in outputs)
        return self.large.stored_fraction * element_count / self.large.batch_size

    def get_batch_axes(self, value: Value) -> Optional[List[BatchAxis]]:
        """Return the axes whose length is a multiple of the batch size, or None if the shapes do not show them."""
        if value not in self._batch_axes:
            self._batch_axes[value] = self._find_batch_axes(value)
        return self._batch_axes[value]

    def compute_degree(self, value: Value) -> Optional[float]:
        """Return `d` if `value` is a constant times `batch_size ** d`, and None if that cannot be shown."""
        counterpart = self._counterparts.get(value)
        if counterpart is None or value.evaluate is None or counterpart.evaluate is None:
            return None
        large, small = value.evaluate(), counterpart.evaluate()
        if large is None or small is None:
            return None
        if np.shape(large) != np.shape(small):
            large, small = _get_repeated_element(large), _get_repeated_element(small)
            if large is None or small is None:
                return None
        if np.array_equal(large, small) or np.asarray(large).tobytes() == np.asarray(small).tobytes():
            return 0
        if np.asarray(large).dtype.kind in "OSU":
            return None
        size_ratio = self.large.batch_size / self._small_size
        tolerance = 1e-2 if np.asarray(large).dtype.itemsize == 2 else 1e-5  # half precision rounds the batch size
        for degree in (1, -1):
            if np.allclose(np.float64(large), np.float64(small) * math.pow(size_ratio, degree), rtol=tolerance, atol=0):
                return degree
        return None

    def _find_batch_axes(self, value: Value) -> Optional[List[BatchAxis]]:
        counterpart = self._counterparts.get(value)
        if counterpart is None or value.shape is None or counterpart.shape is None:
            return None
        if len(value.shape) != len(counterpart.shape):
            return None
        batch_axes = []
        for axis, (length, small_length) in enumerate(zip(value.shape, counterpart.shape)):
            if length is None or small_length is None or length == small_length:
                continue
            length_per_sample, remainder = divmod(small_length, self._small_size)
            if remainder or length != length_per_sample * self.large.batch_size:
                return None
            batch_axes.append(BatchAxis(axis, length_per_sample))
        return None if None in value.shape and not batch_axes else batch_axes


def find_varying_scopes(pair: TracePair) -> List[str]:
    """Return where the traces have different ops or different constants."""
    constant_ops = [op for op in pair.ops if op.kind is OpKind.CONSTANT and op.outputs[0].evaluate]
    varying_ops = [op for op in constant_ops if pair.compute_degree(op.outputs[0]) != 0]
    return [op.scope for op in pair.unmatched_ops + varying_ops]


def _get_repeated_element(array: Array) -> Optional[Array]:
    """Return the element of an array whose elements are all equal, and None for any other."""
    array = np.asarray(array)
    if not array.size:
        return None
    is_broadcast = not any(array.strides)
    return array.flat[0] if is_broadcast or np.all(array == array.flat[0]) else None


def _get_signatures(ops: List[TraceOp], with_scopes: bool) -> List[Hashable]:
    return [(op.name, op.kind, len(op.operands), len(op.outputs), with_scopes and op.scope) for op in ops]


def _match_ops(small_ops: List[TraceOp], large_ops: List[TraceOp]) -> List[Tuple[int, int]]:
    """Return the indices of the ops that correspond to each other."""
    # A scope may contain a counter of the framework's, so it only guides an alignment that is not obvious.
    if _get_signatures(small_ops, with_scopes=False) == _get_signatures(large_ops, with_scopes=False):
        return [(index, index) for index in range(len(large_ops))]
    small_signatures, large_signatures = (_get_signatures(ops, with_scopes=True) for ops in (small_ops, large_ops))
    blocks = difflib.SequenceMatcher(None, small_signatures, large_signatures).get_matching_blocks()
    return [(block.a + offset, block.b + offset) for block in blocks for offset in range(block.size)]
