"""What the automatic micro-batch size needs from a framework. `readers/` implements it for each one."""

import abc
import contextlib
from typing import Callable, Dict, Iterable, Iterator, List, Optional, Sequence

import numpy as np

from ...framework_types import Array, Model, Structure, Tensor, Variable
from ...utils.model_inspection import deduplicate, flatten_optimizers, get_model_optimizers
from ..config import SplitConfig
from ..errors import SplitError
from ..model_interception import intercept_outermost_calls
from ..runners import create_runner
from ..runners.base import StepFunction
from ..slicing import has_batch_axis
from . import host_memory
from .layer_state import get_layer_state, get_metric_variables
from .memory_profile import BytePolynomial, MemoryProfile, MemoryTrace, SymbolicBatchSize

MAX_ALL_REDUCE_VALUE = 2**13  # the largest argument of `all_reduce_min`
_MAX_COPIED_ELEMENTS = 2**16  # a variable up to this size is cheap to copy before each batch

RestoreState = Callable[[], bool]  # returns whether it succeeded


def count_bytes(tensors: Iterable[Tensor]) -> int:
    """Return the total size of tensors or variables of any framework."""
    return sum(_count_elements(tensor) * _get_item_size(tensor) for tensor in tensors)


def count_output_bytes(shape: Sequence[Optional[int]], symbolic_size: SymbolicBatchSize) -> BytePolynomial:
    """Return the size in float32 of a model's output. An unknown dimension counts as 1."""
    sample_shape = [dimension or 1 for dimension in shape[1:]]
    return symbolic_size.count_bytes([symbolic_size.value, *sample_shape], 4)


class StateSnapshotter(abc.ABC):
    """Undoes the changes of a step that ran out of memory, so that its batch can be retried."""

    def take_snapshot(self, variables: Iterable[Variable]) -> RestoreState:
        """Copy the small `variables`, such as metrics, statistics and seeds, and compute checksums of the large ones.

        Returns:
            A function that restores the small variables. If a large one has changed, it only returns False.
        """
        variables = [variable for variable in deduplicate(variables) if _has_static_shape(variable)]
        small_variables = [variable for variable in variables if _count_elements(variable) <= _MAX_COPIED_ELEMENTS]
        large_variables = [variable for variable in variables if _count_elements(variable) > _MAX_COPIED_ELEMENTS]
        saved_values = self.copy_values(small_variables)
        saved_checksums = self.compute_sums(large_variables)

        def restore_state() -> bool:
            for saved_checksum, checksum in zip(saved_checksums, self.compute_sums(large_variables)):
                if self.to_numpy(saved_checksum).tobytes() != self.to_numpy(checksum).tobytes():
                    return False
            self.assign_values(small_variables, saved_values)
            return True

        return restore_state

    @abc.abstractmethod
    def copy_values(self, variables: List[Variable]) -> List[Tensor]:
        """Return a copy of each variable's value. It may stay on the device."""

    @abc.abstractmethod
    def compute_sums(self, variables: List[Variable]) -> List[Tensor]:
        """Return the sum of each variable's elements. It may stay on the device."""

    def to_numpy(self, value: Tensor) -> Array:
        return np.asarray(value)

    def assign_values(self, variables: List[Variable], values: List[Tensor]) -> None:
        for variable, value in zip(variables, values):
            variable.assign(value)


class MemoryEstimator(abc.ABC):
    """Estimates the memory that one step of a model needs, and the memory that is available to it.

    Args:
        config: The model and the arguments of `split_batches`.
        step_name: "train", "test" or "predict".
    """

    # The host memory that the first step allocates apart from tensors: code, threads and buffers.
    base_runtime_bytes = 70e6
    runtime_bytes_per_operation = 35e3
    # See `MemoryProfile`.
    overhead_factor = 1.05
    unused_block_count = 11

    snapshotter: Optional[StateSnapshotter] = None  # None if a batch cannot be retried after running out of memory

    def __init__(self, config: SplitConfig, step_name: str) -> None:
        self.config = config
        self.model = config.model
        self.step_name = step_name

    # The memory that the step needs.

    @abc.abstractmethod
    def compute_profile(self, batch: Structure, batch_size: int) -> MemoryProfile:
        """Profile the unsplit step on batches like `batch`, without changing any state."""

    @abc.abstractmethod
    def get_dense_tensors(self, batch: Structure) -> List[Tensor]:
        """Return the tensors in `batch` that have a batch axis, and are neither sparse nor ragged."""

    @abc.abstractmethod
    def get_model_variables(self) -> List[Variable]:
        """Return the model's weights, RNG states and metric variables."""

    def get_optimizer_variables(self) -> List[Variable]:
        variables: List[Variable] = []
        for outer_optimizer in get_model_optimizers(self.model):
            for optimizer in flatten_optimizers(outer_optimizer):
                for name in ("weights", "_weights", "_variables"):  # the name depends on the Keras release
                    variables.extend(vars(optimizer).get(name, []))
        return deduplicate(variables)

    def estimate_slot_bytes(self) -> int:
        """Return the size of the optimizer's slots that the first step has yet to create."""
        return 0

    def _create_profile(self, trace: MemoryTrace) -> MemoryProfile:
        """Add the overhead of the runtime and the allocator to `trace`."""
        block_bytes = trace.compute_typical_block_bytes()
        runtime_bytes = self.base_runtime_bytes + self.runtime_bytes_per_operation * len(trace.live_bytes)
        is_on_cpu = self._is_on_cpu()
        profile = MemoryProfile(
            live_bytes=trace.live_bytes,
            output_bytes=trace.output_bytes,
            overhead_factor=self.overhead_factor,
            unused_block_count=self.unused_block_count,
            block_bytes_per_sample=block_bytes if is_on_cpu else 0.0,
            runtime_bytes=runtime_bytes if is_on_cpu else 0.0,
        )
        if not self._has_fragmented_heap():
            return profile
        live_block_count = trace.live_bytes[:, 1].max() / max(block_bytes, 1)
        return profile._replace(unused_block_count=int(10 + 2.5 * live_block_count), max_unused_ratio=3.0)

    def _has_fragmented_heap(self) -> bool:
        """Return whether the gaps in the C allocator's heap grow with the depth of the model."""
        return False

    # The memory that is available.

    def get_available_bytes(self) -> int:
        """Return the free memory for one replica."""
        device_bytes = self._get_free_device_bytes()
        if device_bytes is not None:
            return device_bytes
        return host_memory.get_available_bytes() // self._get_local_replica_count()

    @abc.abstractmethod
    def _get_free_device_bytes(self) -> Optional[int]:
        """Return the free memory of the accelerator, or None on a CPU."""

    def _get_local_replica_count(self) -> int:
        return 1

    def _is_on_cpu(self) -> bool:
        return self._get_free_device_bytes() is None

    def _has_virtual_memory_limit(self) -> bool:
        """Return whether memory that is allocated but never written counts against a limit."""
        return self._is_on_cpu() and bool(host_memory.get_rlimit_available_bytes())

    # Other processes.

    def is_multi_process(self) -> bool:
        """Return whether other processes run this step in sync with this one."""
        return False

    def all_reduce_min(self, value: int) -> int:
        """Return the smallest `value` of all processes. Call this only if `is_multi_process` returns True."""
        raise NotImplementedError

    # Retrying a batch.

    def is_out_of_memory_error(self, error: Exception) -> bool:
        """Return whether `error` is a failed allocation from which the framework can recover."""
        return isinstance(error, MemoryError)

    def snapshot_state(self) -> Optional[RestoreState]:
        """Return a function that restores the model's and the optimizer's state, or None if that is unsupported."""
        if self.snapshotter is None:
            return None
        return self.snapshotter.take_snapshot([*self.get_model_variables(), *self.get_optimizer_variables()])


class StepMemoryEstimator(MemoryEstimator):
    """For models that have `train_step` and the like: tf.keras from TF 2.2 on, and Keras 3."""

    def __init__(self, config: SplitConfig, step_name: str, step: StepFunction) -> None:
        super().__init__(config, step_name)
        self.runner = create_runner(config.keras)
        self._step = step

    def get_dense_tensors(self, batch: Structure) -> List[Tensor]:
        return [tensor for tensor in self._get_batched_tensors(batch) if self.runner.ops.is_dense(tensor)]

    def get_model_variables(self) -> List[Variable]:
        layer_state = get_layer_state(self.runner, self.config.get_layers())
        return [*layer_state.variables, *get_metric_variables(self.model)]

    def is_out_of_memory_error(self, error: Exception) -> bool:
        return self.runner.dry_runner.is_out_of_memory_error(error)

    def _get_batched_tensors(self, structure: Structure) -> List[Tensor]:
        return [value for value in self.runner.tree.flatten(structure) if has_batch_axis(self.runner.ops, value)]

    @contextlib.contextmanager
    def _record_output_bytes(self, symbolic_size: SymbolicBatchSize) -> Iterator[List[BytePolynomial]]:
        """Yield a list that receives the size of each tensor that a model returns."""
        output_sizes: List[BytePolynomial] = []

        def call_and_record(
            model: Model, call: Callable[..., Structure], args: Sequence[object], kwargs: Dict[str, object]
        ) -> Structure:
            outputs = call(*args, **kwargs)
            for tensor in self._get_batched_tensors(outputs):
                output_sizes.append(count_output_bytes(list(tensor.shape), symbolic_size))
            return outputs

        with intercept_outermost_calls(self.config, self.runner, call_and_record):
            yield output_sizes


class TracingMemoryEstimator(StepMemoryEstimator):
    """For a framework that can trace a step without running it."""

    def compute_profile(self, batch: Structure, batch_size: int) -> MemoryProfile:
        weights = list(self.model.weights) if self.model.built else []
        shapes = [tensor.shape for tensor in self._get_batched_tensors(batch) + weights]
        with contextlib.suppress(Exception):  # the step may accept only its real batch size
            symbolic_size = SymbolicBatchSize.create(batch_size, shapes)
            return self._create_profile(self._trace_step(batch, batch_size, symbolic_size))
        try:
            symbolic_size = SymbolicBatchSize.from_real_size(batch_size)
            return self._create_profile(self._trace_step(batch, batch_size, symbolic_size))
        except Exception as error:
            if self.model.run_eagerly and not isinstance(error, SplitError):
                raise SplitError(
                    f"The {self.step_name} step runs only eagerly, so its memory cannot be estimated from a trace. "
                    "Pass `micro_batch_size` to split_batches."
                ) from error
            raise

    @abc.abstractmethod
    def _trace_step(self, batch: Structure, batch_size: int, symbolic_size: SymbolicBatchSize) -> MemoryTrace:
        """Trace the step for a batch like `batch`, but with `symbolic_size` in place of `batch_size`."""


def _count_elements(tensor: Tensor) -> int:
    return int(np.prod([int(dimension) for dimension in tensor.shape]))


def _get_item_size(tensor: Tensor) -> int:
    dtype_name = str(getattr(tensor.dtype, "name", tensor.dtype))
    for bit_count in (128, 64, 32, 16):
        if str(bit_count) in dtype_name:
            return bit_count // 8
    return 1


def _has_static_shape(variable: Variable) -> bool:
    shape = variable.shape
    return not hasattr(shape, "is_fully_defined") or bool(shape.is_fully_defined())
