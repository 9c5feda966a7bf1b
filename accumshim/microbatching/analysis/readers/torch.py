"""Estimates a step's memory on torch, by recording its allocations in a dry run on two samples."""

import contextlib
import inspect
import weakref
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence

import keras
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode  # documented, and the only way to observe the backward pass

from ....framework_types import Array, Shape, Structure, Tensor, Variable
from ....ops.torch import is_distributed
from ....utils.model_inspection import deduplicate, iterate_attributes, iterate_leaves
from ....utils.patching import patch_attributes, patch_functions
from ...config import SplitConfig
from ...deferred_updates import DeferredUpdates
from ...errors import SplitError
from ...runners.base import MicroBatchRunner, Results, StepFunction
from ...slicing import MicroBatchSlice, has_batch_axis
from ..layer_state import reset_new_metric_variables
from ..memory_estimator import StateSnapshotter, StepMemoryEstimator
from ..memory_profile import ZERO_BYTES, BytePolynomial, MemoryProfile, MemoryTrace, SymbolicBatchSize


class _AllocationRecorder(TorchDispatchMode):  # type: ignore[misc]
    """Records the storages that torch's operators allocate, and which of them grow with the batch size.

    Attributes:
        live_bytes: The memory in use during each operation.
        allocations: The size of each storage.
    """

    def __init__(self, inputs: List[Tensor], weights: List[Tensor], sample_count: int) -> None:
        super().__init__()
        self.live_bytes = [ZERO_BYTES]
        self.allocations = [ZERO_BYTES]
        self._sample_count = sample_count
        self._current_bytes = ZERO_BYTES
        self._is_batched_by_storage_id = {id(tensor.untyped_storage()): True for tensor in inputs}
        self._weight_shapes = {_normalize_shape(weight) for weight in weights}
        self._is_in_backward_pass = False

    def run_backward_pass(self, original: Callable[..., Structure], *args: Any, **kwargs: Any) -> Structure:
        was_in_backward_pass = self._is_in_backward_pass
        self._is_in_backward_pass = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_in_backward_pass = was_in_backward_pass

    def __torch_dispatch__(
        self,
        function: Callable[..., Structure],
        types: Sequence[type],
        args: Structure = (),
        kwargs: Optional[Dict[str, Structure]] = None,
    ) -> Structure:
        results = function(*args, **(kwargs or {}))
        previous_bytes = self._current_bytes
        input_storage_ids = {id(tensor.untyped_storage()) for tensor in _get_strided_tensors((args, kwargs))}
        has_batched_input = any(self._is_batched_by_storage_id.get(storage_id) for storage_id in input_storage_ids)
        for tensor in _get_strided_tensors(results):
            storage_id = id(tensor.untyped_storage())
            if storage_id not in input_storage_ids and storage_id not in self._is_batched_by_storage_id:
                self._record_allocation(tensor, has_batched_input)
        # A convolution changes the layout of its input and its output.
        scratch_bytes = self._current_bytes - previous_bytes if "conv" in function.__name__ else ZERO_BYTES
        self.live_bytes.append(self._current_bytes + scratch_bytes)
        return results

    def _record_allocation(self, tensor: Tensor, has_batched_input: bool) -> None:
        storage = tensor.untyped_storage()
        may_be_batched = has_batched_input or tensor.shape[:1] == (self._sample_count,)
        is_weight_gradient = self._is_in_backward_pass and _normalize_shape(tensor) in self._weight_shapes
        is_batched = may_be_batched and not is_weight_gradient
        coefficients = [0, 1 / self._sample_count, 0] if is_batched else [1, 0, 0]
        size = np.array(coefficients) * storage.nbytes()
        self._is_batched_by_storage_id[id(storage)] = is_batched
        self._current_bytes = self._current_bytes + size
        self.allocations.append(size)
        weakref.finalize(storage, self._record_deallocation, id(storage), size)

    def _record_deallocation(self, storage_id: int, size: BytePolynomial) -> None:
        self._current_bytes = self._current_bytes - size
        del self._is_batched_by_storage_id[storage_id]


class _TorchSnapshotter(StateSnapshotter):
    def __init__(self, runner: MicroBatchRunner) -> None:
        self._ops = runner.ops
        self._get_local_variable = runner.dry_runner.get_local_variable

    def copy_values(self, variables: List[Variable]) -> List[Tensor]:
        return [self._get_local_variable(variable).value.detach().clone() for variable in variables]

    def compute_sums(self, variables: List[Variable]) -> List[Tensor]:
        return [self._get_local_variable(variable).value.detach().sum() for variable in variables]

    def to_numpy(self, value: Tensor) -> Array:
        return self._ops.to_numpy(value)

    def assign_values(self, variables: List[Variable], values: List[Tensor]) -> None:
        super().assign_values([self._get_local_variable(variable) for variable in variables], values)


class TorchMemoryEstimator(StepMemoryEstimator):
    base_runtime_bytes = 40e6
    runtime_bytes_per_operation = 0.0

    def __init__(self, config: SplitConfig, step_name: str, step: StepFunction) -> None:
        super().__init__(config, step_name, step)
        self.snapshotter = _TorchSnapshotter(self.runner)

    def compute_profile(self, batch: Structure, batch_size: int) -> MemoryProfile:
        # A step that groups its samples accepts only some divisors of its batch size.
        sample_counts = [min(batch_size, 2), *(count for count in range(3, batch_size + 1) if batch_size % count == 0)]
        for sample_count in sample_counts[:-1]:
            try:
                return self._compute_profile_on_samples(batch, batch_size, sample_count)
            except (MemoryError, SplitError):
                raise
            except Exception:  # an error that has another cause is raised for the last count
                continue
        return self._compute_profile_on_samples(batch, batch_size, sample_counts[-1])

    def _compute_profile_on_samples(self, batch: Structure, batch_size: int, sample_count: int) -> MemoryProfile:
        try:
            return self._create_profile(self._record_step(batch, batch_size, sample_count))
        except RuntimeError as error:
            if not self.is_out_of_memory_error(error):
                raise
            raise MemoryError(
                f"The {self.step_name} step of '{self.model.name}' cannot run {sample_count} samples in the available "
                f"{self.get_available_bytes():,} bytes. Use smaller inputs, mixed precision, fewer trainable weights "
                "or more memory, or pass a smaller `micro_batch_size`."
            ) from error

    def is_multi_process(self) -> bool:
        return is_distributed() and self.step_name == "train"

    def all_reduce_min(self, value: int) -> int:
        tensor = torch.tensor(value, device=next(self.model.parameters()).device)
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MIN)
        return int(tensor)

    def _record_step(self, batch: Structure, batch_size: int, sample_count: int) -> MemoryTrace:
        """Record a dry run of the step on the first `sample_count` samples of `batch`."""
        is_training = self.step_name == "train"
        samples = self._copy_first_samples(batch, batch_size, sample_count)
        recorder = _AllocationRecorder(_get_strided_tensors(samples), list(self.model.parameters()), sample_count)

        def run_step(data: Structure) -> Results:
            run_backward_pass = recorder.run_backward_pass
            with DeferredUpdates(self.config, self.runner).defer(1.0), self._suppress_side_effects():
                with torch.set_grad_enabled(is_training), recorder:
                    with patch_functions(torch.autograd, backward=run_backward_pass, grad=run_backward_pass):
                        self._step(data)
            return {}

        symbolic_size = SymbolicBatchSize.from_real_size(sample_count)
        with reset_new_metric_variables(self.runner, self.model):
            with self._record_output_bytes(symbolic_size) as output_sizes:
                dry_run = self.runner.dry_runner.make_dry_run(run_step, self.get_model_variables())
                dry_run(samples)

        update_bytes = self._estimate_update_bytes() if is_training else 0
        bytes_during_update = recorder.live_bytes[-1] + [update_bytes, 0, 0]
        live_bytes = np.array([*recorder.live_bytes, bytes_during_update])
        return MemoryTrace(live_bytes, sum(output_sizes, ZERO_BYTES), recorder.allocations)

    def _copy_first_samples(self, batch: Structure, batch_size: int, sample_count: int) -> Structure:
        def copy_samples(value: Tensor) -> Tensor:
            if not has_batch_axis(self.runner.ops, value):
                return value
            if len(value) == batch_size:
                value = self.runner.slice_batch(value, MicroBatchSlice(micro_batch_index=0, start=0, size=sample_count))
            return self.runner.ops.convert_to_tensor(value).clone()

        return self.runner.tree.map_structure(copy_samples, batch)

    def _estimate_update_bytes(self) -> int:
        """Return the size of the optimizer's temporary tensors."""
        weight_sizes = [int(weight.numel() * weight.element_size()) for weight in self.model.parameters()]
        return 3 * max(weight_sizes, default=0)

    @contextlib.contextmanager
    def _suppress_side_effects(self) -> Iterator[None]:
        """Protect what a dry run does not restore: other ranks, torch's optimizers and gradients, the global seed."""
        # Keras does not register every weight as a parameter.
        tensors = deduplicate([*self.model.parameters(), *(weight.value for weight in self.model.weights)])
        saved_gradients = [(weight, weight.grad) for weight in tensors]
        seed_generator = keras.random.SeedGenerator(0, name="accumshim")
        seed_module = inspect.getmodule(type(seed_generator))
        with contextlib.ExitStack() as stack:
            stack.enter_context(patch_functions(seed_module, global_seed_generator=lambda original: seed_generator))
            if vars(self.model).get("ddp_model") is not None:
                stack.enter_context(patch_attributes(self.model, ddp_model=None))
            for attribute in iterate_attributes(self.model):
                if isinstance(attribute, torch.optim.Optimizer):
                    stack.enter_context(patch_attributes(attribute, step=lambda *args, **kwargs: None))
            for weight, _ in saved_gradients:
                weight.grad = None
            try:
                yield
            finally:
                for weight, gradient in saved_gradients:
                    weight.grad = gradient

    def _has_fragmented_heap(self) -> bool:
        return True  # torch requests aligned blocks, which glibc seldom fits into the gaps that earlier ones left

    def _get_free_device_bytes(self) -> Optional[int]:
        device = next((weight.device for weight in self.model.parameters() if weight.is_cuda), None)
        return None if device is None else get_free_cuda_bytes(device)


def get_free_cuda_bytes(device: torch.device) -> int:
    """Return what this process can still allocate, including the blocks that its allocator has cached."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    max_reserved_bytes = free_bytes + torch.cuda.memory_reserved(device)
    if hasattr(torch.cuda, "get_per_process_memory_fraction"):  # older releases can only set it
        max_reserved_bytes = min(max_reserved_bytes, torch.cuda.get_per_process_memory_fraction(device) * total_bytes)
    return int(max_reserved_bytes - torch.cuda.memory_allocated(device))


def _normalize_shape(tensor: Tensor) -> Shape:
    """Return a shape that is the same for all transposed and squeezed forms of `tensor`."""
    return tuple(sorted(dimension for dimension in tensor.shape if dimension > 1))


def _get_strided_tensors(structure: Structure) -> List[Tensor]:
    tensors = [value for value in iterate_leaves(structure) if isinstance(value, torch.Tensor)]
    return [tensor for tensor in tensors if tensor.layout == torch.strided]
