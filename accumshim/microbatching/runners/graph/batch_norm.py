"""Runs the updates of BatchNormalization's moving statistics once for each batch.

The updates are already in the graph. They are fed the moments of the micro-batches, pooled over the batch.
"""

import collections
from typing import List, NamedTuple, Optional, Sequence, Set

import numpy as np

from ....framework_types import Array, Layer, Operation, SideEffects, Tensor
from ....utils.model_inspection import filter_batch_norm_layers
from ...batch_norm import pool_moments
from ...config import SplitConfig
from . import graph_traversal

_MOMENTS_PER_CALL = 3  # the count, the mean and the variance


class _LayerCall(NamedTuple):
    layer: Layer
    is_fused: bool  # the fused kernel has already divided the variance by count - 1


def _find_target(update: SideEffects, batch_dependent_ops: Set[Operation]) -> Optional[Tensor]:
    """Return the tensor `target` in an update of the form `average -= (average - target) * decay`."""
    queue = collections.deque(graph_traversal.get_ops([update]))
    visited_ops: Set[Operation] = set()
    while queue:
        op = queue.popleft()
        if op.type == "Sub":
            average, target = op.inputs
            if average.op not in batch_dependent_ops and target.op in batch_dependent_ops:
                return target
        new_ops = [input_op for input_op in graph_traversal.get_input_ops(op) if input_op not in visited_ops]
        visited_ops.update(new_ops)
        queue.extend(new_ops)
    return None


def _get_op_before_cast(tensor: Tensor) -> Operation:
    op: Operation = tensor.op.inputs[0].op if tensor.op.type == "Cast" else tensor.op
    return op


def find_statistics_ops(layer: Layer, batch_dependent_ops: Set[Operation]) -> Set[Operation]:
    """Return the ops with which a BatchNormalization layer reduces the batch. Its updates lead to them."""

    def is_reduction(op: Operation) -> bool:
        return bool(op.type == "Mean" or op.type.startswith("FusedBatchNorm"))

    targets = [_find_target(update, batch_dependent_ops) for update in layer._updates]
    target_ops = graph_traversal.get_ops(target for target in targets if target is not None)
    upstream_ops = graph_traversal.find_upstream_ops(target_ops, lambda op: is_reduction(op) or op.type == "Shape")
    return set(filter(is_reduction, upstream_ops))


class BatchNormUpdates:
    """The BatchNormalization updates whose moments can be pooled.

    Args:
        config: The model and its options.
        updates: The layer updates that Keras would run for a batch.
        batch_dependent_ops: The ops whose results differ between micro-batches.

    Attributes:
        updates: The updates of the moving mean and the moving variance, for each call of a layer.
        targets: For each of `updates`, the tensor to feed when it runs.
        moments: The tensors to fetch for each micro-batch: a count, a mean and a variance for each call of a layer.
    """

    def __init__(
        self, config: SplitConfig, updates: Sequence[SideEffects], batch_dependent_ops: Set[Operation]
    ) -> None:
        self.updates: List[SideEffects] = []
        self.targets: List[Tensor] = []
        self.moments: List[Tensor] = []
        self._calls: List[_LayerCall] = []
        update_ids = {id(update) for update in updates}

        def find_target(update: SideEffects) -> Optional[Tensor]:
            return _find_target(update, batch_dependent_ops) if id(update) in update_ids else None

        for layer in filter_batch_norm_layers(config.get_layers(), config.keras):
            for mean_update, variance_update in zip(layer._updates[::2], layer._updates[1::2]):
                variance_target = find_target(variance_update)
                if variance_target is None:
                    continue
                # Keras multiplies the variance by count / (count - 1 - epsilon).
                correction_op = _get_op_before_cast(variance_target)
                if correction_op.type != "Mul":
                    continue
                variance, correction_factor = correction_op.inputs
                count = correction_factor.op.inputs[0]
                mean = find_target(mean_update)
                self.updates += [mean_update, variance_update]
                self.targets += [mean, variance_target]
                self.moments += [count, mean, variance]
                self._calls.append(_LayerCall(layer, is_fused="FusedBatchNorm" in _get_op_before_cast(variance).type))

    def compute_targets(self, moments_per_micro_batch: Sequence[Sequence[Array]]) -> List[Array]:
        """Return the value to feed for each of `targets`, given each micro-batch's values of `moments`."""
        stacked_moments = [np.array(values, np.float64) for values in zip(*moments_per_micro_batch)]
        target_values = []
        for call_index, call in enumerate(self._calls):
            start = call_index * _MOMENTS_PER_CALL
            counts, means, variances = stacked_moments[start : start + _MOMENTS_PER_CALL]
            target_values += _compute_call_targets(call, counts, means, variances)
        return target_values


def _compute_call_targets(call: _LayerCall, counts: Array, means: Array, variances: Array) -> List[Array]:
    """Return the mean and the variance that Keras would compute for the full batch. Axis 0 is the micro-batch."""
    total_count = counts.sum()
    counts = counts.reshape((-1,) + (1,) * (means.ndim - 1))
    ddof = 1 if call.is_fused else 0
    biased_variances = variances * (counts - ddof) / counts
    mean, biased_variance = pool_moments(counts / total_count, means, biased_variances, lambda values: values.sum(0))
    variance = biased_variance * total_count / max(total_count - ddof, 1)
    return [mean, variance * total_count / (total_count - 1 - call.layer.epsilon)]
