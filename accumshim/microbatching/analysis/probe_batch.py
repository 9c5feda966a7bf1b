"""The few samples of the first batch on which the checks run."""

from typing import Dict, List, Sequence

import numpy as np

from ...framework_types import Structure, Tensor
from ..errors import SplitError, describe_batch_size_mismatch
from ..runners.base import MicroBatchRunner
from ..slicing import has_batch_axis
from .differential_test import MAX_PROBE_SAMPLES, select_probe_indices

_DEFAULT_SAMPLE_COUNT = 8
_DEFAULT_AXIS_LENGTH = 32  # it can be halved five times


def get_batch_size(runner: MicroBatchRunner, tensors: Sequence[Tensor]) -> Tensor:
    """Return the length of the tensors' first axis. The step fails if they differ in it."""
    lengths = [runner.ops.get_dimension(tensor, 0) for tensor in tensors]
    static_lengths = sorted({length for length in lengths if isinstance(length, int)})
    if len(static_lengths) > 1:
        raise SplitError(describe_batch_size_mismatch(static_lengths))
    batch_size = static_lengths[0] if static_lengths else lengths[0]
    for length in lengths:
        if length is not batch_size and not isinstance(length, int):
            batch_size = runner.assert_batch_size(batch_size, length == batch_size, describe_batch_size_mismatch())
    return batch_size


def gather_probe_samples(runner: MicroBatchRunner, tensors: Sequence[Tensor]) -> List[Tensor]:
    """Gather the same sample indices, at most `MAX_PROBE_SAMPLES`, from every concrete tensor in `tensors`."""
    ops = runner.ops
    dense_arrays = [ops.to_numpy(tensor) for tensor in tensors if ops.is_dense(tensor)]
    sample_indices = select_probe_indices(dense_arrays, get_batch_size(runner, tensors))
    return [ops.gather(tensor, sample_indices) for tensor in tensors]


class ProbeBatch:
    """Samples of the first batch, which replace tensors that have no values while a step is being traced.

    Attributes:
        batch_size: That of the first batch, or 0 without one.
        has_one_batch_size: Whether all its tensors have the same length.
        traced_leaves: The tensors of the step that is being traced that correspond to those of the batch.
    """

    def __init__(self, runner: MicroBatchRunner, batch: Structure = None) -> None:
        self._ops = ops = runner.ops
        self._tree = runner.tree
        leaves = runner.tree.flatten(batch)
        lengths = {index: ops.get_dimension(leaf, 0) for index, leaf in enumerate(leaves) if has_batch_axis(ops, leaf)}
        self.batch_size: int = next(iter(lengths.values()), 0)
        self.has_one_batch_size = set(lengths.values()) <= {self.batch_size}

        self._samples_by_leaf_index: Dict[int, Tensor] = {}
        if self.batch_size:
            leaf_indices = [index for index, length in lengths.items() if length == self.batch_size]
            tensors = [ops.convert_to_tensor(leaves[index]) for index in leaf_indices]
            self._samples_by_leaf_index = dict(zip(leaf_indices, gather_probe_samples(runner, tensors)))
        self.traced_leaves: List[Tensor] = []

    @property
    def sample_count(self) -> int:
        return min(self.batch_size, MAX_PROBE_SAMPLES)

    def select_samples(self, batch: Structure, sample_indices: Sequence[int]) -> Structure:
        """Return the first `batch` with only the probe samples at `sample_indices`."""
        leaves = self._tree.flatten(batch)
        for leaf_index, samples in self._samples_by_leaf_index.items():
            leaves[leaf_index] = self._ops.gather(samples, sample_indices)
        return self._tree.pack_sequence_as(batch, leaves)

    def set_traced_batch(self, batch: Structure) -> None:
        self.traced_leaves = self._tree.flatten(batch)

    def create_concrete_inputs(
        self, traced_inputs: Sequence[Tensor], scalar_count: int, traced_leaves: Sequence[Tensor]
    ) -> List[Tensor]:
        """Return probe samples for inputs that come directly from the batch, and random values for the others.

        The last `scalar_count` inputs repeat one scalar for every sample. `traced_leaves` is that attribute
        at the time of the trace.
        """
        samples_by_id = {
            id(traced_leaves[leaf_index]): samples
            for leaf_index, samples in self._samples_by_leaf_index.items()
            if leaf_index < len(traced_leaves)
        }
        random_state = np.random.RandomState(0)
        inputs = []
        for index, tensor in enumerate(traced_inputs):
            value = samples_by_id.get(id(tensor))
            if value is None:
                value = self._create_random_input(tensor, random_state)
            if index >= len(traced_inputs) - scalar_count:
                value = self._ops.gather(value, [0] * self._ops.get_dimension(value, 0))
            inputs.append(value)
        return inputs

    def _create_random_input(self, tensor: Tensor, random_state: np.random.RandomState) -> Tensor:
        ops = self._ops
        compatible_samples = [
            samples for samples in self._samples_by_leaf_index.values() if _has_compatible_shape(tensor, samples)
        ]
        if not ops.is_dense(tensor):
            for samples in compatible_samples:
                if not ops.is_dense(samples):
                    return samples

        if compatible_samples:
            sample_shape = _get_sample_shape(compatible_samples[0])
        else:
            sample_shape = self._guess_sample_shape(tensor)
        values = random_state.uniform(size=[self.sample_count or _DEFAULT_SAMPLE_COUNT, *sample_shape])
        dtype = ops.get_dtype(tensor)
        if dtype == "string":
            return ops.convert_to_tensor(np.where(values < 0.5, "a", "the"))
        # 0 and 1 are valid as ids, masks and labels, and the values between them as any float.
        array = values.astype("float32") if "float" in dtype else values < 0.7
        return ops.cast(ops.convert_to_tensor(array), dtype)

    def _guess_sample_shape(self, tensor: Tensor) -> List[int]:
        """An axis of unknown length most often has the length of that axis in the data."""
        data_shapes = [_get_sample_shape(samples) for samples in self._samples_by_leaf_index.values()]
        data_shape = max(data_shapes, key=len, default=[])
        sample_shape = []
        for axis, length in enumerate(_get_sample_shape(tensor)):
            data_length = data_shape[axis] if axis < len(data_shape) else None
            sample_shape.append(length or data_length or _DEFAULT_AXIS_LENGTH)
        return sample_shape


def _get_sample_shape(tensor: Tensor) -> List[Tensor]:
    return list(tensor.shape)[1:]


def _has_compatible_shape(traced_tensor: Tensor, samples: Tensor) -> bool:
    if len(traced_tensor.shape) != len(samples.shape):
        return False
    length_pairs = zip(_get_sample_shape(traced_tensor), _get_sample_shape(samples))
    return all(traced_length in (None, length) for traced_length, length in length_pairs)
