"""Combines the results of the micro-batches, in variables that a compiled loop can carry."""

from typing import Dict, Generic, Hashable, List, TypeVar

from ..core.buffers import GradientBuffers, VariableBuffers
from ..framework_types import Shape, Tensor, Variable
from ..ops.base import BaseBufferOps, LoopVariable
from .runners.base import MicroBatchRunner
from .slicing import MicroBatchSlice

Key = TypeVar("Key", bound=Hashable)


class WeightedMeans(Generic[Key]):
    """Weighted means of tensors, by key."""

    def __init__(self, buffer_ops: BaseBufferOps) -> None:
        # Not a method: that would be a reference cycle, which keeps a copy of all gradients until it is collected.
        def create_buffer(name: str, shape: Shape, dtype: str, variable: Variable) -> LoopVariable:
            return LoopVariable(buffer_ops.create_zeros(shape, dtype))

        self._buffer_ops = buffer_ops
        self._buffers = GradientBuffers(buffer_ops.ops.get_dtype, create_buffer)
        self._entries: Dict[Key, VariableBuffers] = {}

    @property
    def carry(self) -> List[Variable]:
        return self._buffers.variables

    @property
    def weight_dtype(self) -> str:
        return self._buffers.weight_dtype

    def register(self, templates: Dict[Key, Tensor], keeps_sparse: bool = False) -> None:
        """Create buffers, with the shapes and dtypes of `templates`, for the keys that have none.

        With `keeps_sparse`, sparse tensors give a sparse mean.
        """
        new_templates = {key: template for key, template in templates.items() if key not in self._entries}
        new_entries = self._buffers.add_variables(list(new_templates.values()), keeps_sparse)
        self._entries.update(zip(new_templates, new_entries))

    def add(self, values: Dict[Key, Tensor], weight: Tensor, value_scale: Tensor = 1.0) -> None:
        self._buffer_ops.accumulate(self._buffers, self._key_by_entry(values), weight, value_scale)

    def add_to_sum(self, values: Dict[Key, Tensor]) -> None:
        """Add without any weight. If nothing else is added, `compute` returns sums."""
        self._buffer_ops.accumulate(self._buffers, self._key_by_entry(values), 1.0, weight_scale=0.0)

    def compute(self) -> Dict[Key, Tensor]:
        """Return the means, without the keys that the latest micro-batch had no tensor for."""
        means = self._buffer_ops.compute_means_or_zeros(self._buffers)
        return {key: mean for (key, entry), mean in zip(self._entries.items(), means) if entry.has_gradient}

    def _key_by_entry(self, values: Dict[Key, Tensor]) -> Dict[VariableBuffers, Tensor]:
        return {self._entries[key]: value for key, value in values.items()}


class OutputConcatenator(Generic[Key]):
    """Concatenates per-sample results, by key, as the micro-batches produce them."""

    def __init__(self, runner: MicroBatchRunner, batch_size: Tensor) -> None:
        self._runner = runner
        self._batch_size = batch_size
        self._concrete_values: Dict[Key, List[Tensor]] = {}
        self._traced_values: Dict[Key, LoopVariable] = {}  # a compiled loop cannot carry a list that grows

    @property
    def carry(self) -> List[Variable]:
        return list(self._traced_values.values())

    def preallocate(self, key: Key, zeros: Tensor) -> None:
        """Provide the full-batch tensor for a result that is first produced inside a compiled loop."""
        self._traced_values[key] = LoopVariable(zeros)

    def add(self, results: Dict[Key, Tensor], micro_batch: MicroBatchSlice) -> None:
        for key, value in results.items():
            if self._runner.ops.is_concrete(value):
                self._concrete_values.setdefault(key, []).append(value)
            else:
                target = self._traced_values.setdefault(key, LoopVariable(None))
                target.assign(self._runner.update_slice(target.value, value, micro_batch.start, self._batch_size))

    def concatenate(self) -> Dict[Key, Tensor]:
        results = {}
        for key in list(self._concrete_values):
            results[key] = self._runner.ops.concatenate(self._concrete_values.pop(key))  # frees the parts early
        results.update({key: variable.value for key, variable in self._traced_values.items()})
        return results
