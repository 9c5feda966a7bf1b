"""Micro-batches on torch: a Python loop, with an activation checkpoint around each micro-batch."""

import contextlib
import inspect
from typing import Any, Callable, ContextManager, Dict, Hashable, Iterable, Iterator, List, Optional, Set, Tuple, cast

import keras
import torch
from torch.utils.checkpoint import checkpoint

from ...detection import Keras
from ...framework_types import Layer, Model, Structure, Tensor, Variable
from ...ops.base import assign_values, read_values
from ...ops.torch import is_distributed
from ...utils.memory_errors import is_allocation_failure_message
from ...utils.model_inspection import deduplicate, filter_batch_norm_layers, flatten_layers
from ...utils.patching import patch_functions
from ..aggregation import OutputConcatenator
from .base import (
    DryRunner,
    DryRunResult,
    ForwardTask,
    FunctionDriver,
    LayerState,
    Logs,
    MicroBatchRunner,
    ResultKey,
    Results,
    SinglePass,
    StepFunction,
)


class TorchFunctionDriver(FunctionDriver):
    def disable_compilation(self, step: StepFunction) -> StepFunction:
        uncompiled_step: StepFunction = torch.compiler.disable(step)
        return uncompiled_step

    def get_build_overrides(self, model: Model, micro_batch_size: int) -> Dict[str, Callable[..., None]]:
        """Keras infers shapes on meta tensors, but where a layer fails on those, it runs a real batch of ones."""
        original_build = model._symbolic_build

        def symbolic_build(*args: Any, **kwargs: Any) -> None:
            trainer_module: Any = inspect.getmodule(original_build)
            try:
                with patch_functions(trainer_module.backend, compute_output_spec=_SpecShrinker(micro_batch_size)):
                    original_build(*args, **kwargs)
            except Exception:  # the loss or an input may accept only the real batch size
                original_build(*args, **kwargs)

        return {"_symbolic_build": symbolic_build}


class _SpecShrinker:
    """Wraps `compute_output_spec` for one build, and reduces the batch size that it first sees."""

    def __init__(self, micro_batch_size: int) -> None:
        self._micro_batch_size = micro_batch_size
        self._batch_sizes: List[Optional[int]] = []

    def __call__(self, original: Callable[..., Structure], function: object, *args: Any, **kwargs: Any) -> Structure:
        if not self._batch_sizes:
            specs = [value for value in keras.tree.flatten((args, kwargs)) if isinstance(value, keras.KerasTensor)]
            self._batch_sizes = [spec.shape[0] for spec in specs if spec.shape]
        args, kwargs = keras.tree.map_structure(self._shrink_spec, (args, kwargs))
        return original(function, *args, **kwargs)

    def _shrink_spec(self, value: Tensor) -> Tensor:
        batch_size = self._batch_sizes[0] if self._batch_sizes else None
        if not batch_size or not isinstance(value, keras.KerasTensor) or value.shape[:1] != (batch_size,):
            return value
        return keras.KerasTensor((min(batch_size, self._micro_batch_size), *value.shape[1:]), value.dtype)


class _RawTensorVariable:
    """A torch module's buffer, or the tensor inside a Keras variable, whose `value` mixed precision would cast."""

    def __init__(self, value: Tensor) -> None:
        self.value = value

    def assign(self, value: Tensor) -> None:
        self.value.data.copy_(value.detach())


class GeneratorState:
    """The state of a `torch.Generator`, with the interface of a variable."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    @property
    def value(self) -> Tensor:
        return self._generator.get_state()

    def assign(self, value: Tensor) -> None:
        self._generator.set_state(value)


class _DefaultGeneratorState:
    """The state of a device's default generator, with the interface of a variable."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch if device.type == "cpu" else getattr(torch, device.type)
        self._arguments = () if device.type == "cpu" else (device,)

    @property
    def value(self) -> Tensor:
        return self._module.get_rng_state(*self._arguments)

    def assign(self, value: Tensor) -> None:
        self._module.set_rng_state(value, *self._arguments)


def _get_default_generator_states(tensors: Iterable[Tensor]) -> List[Variable]:
    """Return the states of the CPU and of each device that holds one of `tensors`."""
    devices = {torch.device("cpu"), *(tensor.device for tensor in tensors)}
    return [_DefaultGeneratorState(device) for device in devices if device.type != "meta"]


@contextlib.contextmanager
def restore_replaced_buffers(on_replace: Callable[[Tensor], None] = lambda buffer: None) -> Iterator[None]:
    """Undo, after a `with` block, each assignment of another tensor to the name of a module's buffer."""

    def set_attribute(original: Callable[..., None], module: Layer, name: str, value: object) -> None:
        buffer = vars(module).get("_buffers", {}).get(name)
        if buffer is not None and buffer is not value:
            stack.callback(original, module, name, buffer)
            on_replace(buffer)
        original(module, name, value)

    with contextlib.ExitStack() as stack, patch_functions(torch.nn.Module, __setattr__=set_attribute):
        yield


class TorchDryRunner(DryRunner):
    def run_eagerly(self, action: Callable[[], Any]) -> Any:
        with torch.no_grad():
            return action()

    def run_on_replicas(self, model: Model, action: Callable[[], Any]) -> Any:
        return action()  # with gradients, which a step needs

    def get_local_variable(self, variable: Variable) -> Variable:
        if isinstance(variable, GeneratorState):
            return variable
        return _RawTensorVariable(variable if torch.is_tensor(variable) else variable._value)

    def get_framework_state(self, layers: List[Layer]) -> LayerState:
        buffers = [buffer for layer in layers for buffer in layer.buffers()]  # a layer in a list is no torch submodule
        attribute_tensors = [value for layer in layers for value in vars(layer).values() if type(value) is torch.Tensor]
        # Keras infers shapes by calling the layers on meta tensors, which have no values.
        return LayerState([], deduplicate(tensor for tensor in buffers + attribute_tensors if not tensor.is_meta))

    def make_dry_run(
        self, function: Callable[[Structure], Dict[Any, Tensor]], variables: List[Variable]
    ) -> Callable[[Structure], DryRunResult]:
        def run_and_restore_buffers(inputs: Structure) -> Dict[Any, Tensor]:
            with restore_replaced_buffers():
                return function(inputs)

        return super().make_dry_run(run_and_restore_buffers, variables)

    def create_alias(self, tensor: Tensor) -> Tensor:
        return torch.ops.aten.alias(tensor)

    def get_write_count(self, tensor: Tensor) -> int:
        return int(tensor._version) if torch.is_tensor(tensor) else 0  # autograd's counter has no public name

    def take_snapshot(self, variable: Variable) -> Tensor:
        return variable.value.detach().clone()

    @contextlib.contextmanager
    def fork_rng(self, used_generators: Set[Hashable]) -> Iterator[None]:
        states = _get_default_generator_states([keras.ops.zeros(())])
        old_values = read_values(states)
        try:
            yield
            used_generators.update(state for state, value in zip(states, old_values) if not value.equal(state.value))
        finally:
            assign_values(states, old_values)

    def use_full_precision(self) -> ContextManager[object]:
        stack = contextlib.ExitStack()
        # Reading the older `allow_tf32` raises once a program has set one of these.
        for backend in (torch.backends.cuda.matmul, getattr(torch.backends.cudnn, "conv", None)):
            if backend is not None and hasattr(backend, "fp32_precision"):
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        return stack

    def is_out_of_memory_error(self, error: Exception) -> bool:
        if isinstance(error, MemoryError):
            return True
        return isinstance(error, RuntimeError) and is_allocation_failure_message(str(error))

    def compute_gradients(
        self, compute_loss: Callable[[], Tuple[Tensor, Results]], variables: List[Variable]
    ) -> Tuple[List[Optional[Tensor]], Results]:
        with torch.enable_grad():
            loss, results = compute_loss()
        if not loss.requires_grad or not variables:
            return [], results
        tensors = [self.get_local_variable(variable).value for variable in variables]
        return list(torch.autograd.grad(loss, tensors, allow_unused=True)), results


class TorchRunner(MicroBatchRunner):
    tree = keras.tree

    def __init__(self, keras_package: Keras) -> None:
        super().__init__(keras_package)
        self.driver = TorchFunctionDriver(self.ops, self.tree)
        self.dry_runner = TorchDryRunner(self.ops)
        self._unregistered_weights: Optional[List[Variable]] = None

    def get_fallback_reason(self) -> Optional[str]:
        return "each backward pass would all-reduce" if is_distributed() else None

    def run_single_pass(
        self,
        model: Model,
        create_pass: Callable[[Callable[[Structure], Logs]], SinglePass],
        step: StepFunction,
        state: Structure = (),
    ) -> Structure:
        """Keras registers only one of several weights that have the same path, as T5's do, as a torch parameter.

        `zero_grad` misses the others, so their gradients add up over the batches. They must not over micro-batches.
        """
        if self._unregistered_weights is None:
            parameter_ids = set(map(id, model.parameters()))
            self._unregistered_weights = [weight for weight in model.weights if id(weight.value) not in parameter_ids]
        old_gradients = {id(weight): weight.value.grad for weight in self._unregistered_weights}

        def run_step(data: Structure) -> Logs:
            for weight in self._unregistered_weights or ():
                old_gradient = old_gradients[id(weight)]
                weight.value.grad = None if old_gradient is None else old_gradient.clone()
            return cast(Logs, step(data))

        single_pass = create_pass(run_step)
        single_pass.run_micro_batches()
        logs = single_pass.apply_deferred_updates()
        for gradient, weight in single_pass.grads_and_vars if old_gradients else ():
            if id(weight) in old_gradients:
                weight.value.grad = gradient
        return logs

    def can_recompute(self, model: Model, inputs: List[Tensor]) -> bool:
        """A checkpoint supports neither `torch.func` nor forward mode. No public function tells if one is active."""
        return not torch._C._are_functorch_transforms_active() and torch.autograd.forward_ad._current_level < 0

    def run_with_recomputation(self, task: ForwardTask) -> Results:
        generator_states = _get_default_generator_states([*task.inputs, *task.model.parameters()])
        task = task._replace(state=task.state + generator_states)
        if not task.has_constant_weights:
            statistics = self._get_moving_statistics(task.model)
            task = task._replace(run=_keep_frozen_weights(task), state=task.state + statistics)
        if task.partition is None:
            return self._run_checkpointed(self._make_repeatable(task, None, {}), task.inputs)

        concatenator: OutputConcatenator[ResultKey] = OutputConcatenator(self, task.partition.batch_size)
        # The recomputation needs the values from before the model changed them.
        sources = _copy_tensors(task.inputs, task.mutated_input_indices)
        for micro_batch in task.partition.get_slices():
            inputs = [self.slice_batch(tensor, micro_batch) for tensor in sources]
            targets = {index: self.slice_batch(task.inputs[index], micro_batch) for index in task.mutated_input_indices}
            run = self._make_repeatable(task, micro_batch.size, targets)
            concatenator.add(self._run_checkpointed(run, inputs), micro_batch)
        return concatenator.concatenate()

    def _get_moving_statistics(self, model: Model) -> List[Variable]:
        """A call in inference mode reads them, and a later call may update them before the backward pass."""
        layers = filter_batch_norm_layers(flatten_layers(model, self.keras), self.keras)
        variables = [
            variable for layer in layers if layer.built for variable in (layer.moving_mean, layer.moving_variance)
        ]
        return list(map(self.dry_runner.get_local_variable, variables))

    def _run_checkpointed(self, run: Callable[..., Results], inputs: List[Tensor]) -> Results:
        if not torch.is_grad_enabled():
            return run(*inputs)
        results: Results = checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=False)
        return results

    def _make_repeatable(
        self, task: ForwardTask, micro_batch_size: Optional[int], mutation_targets: Dict[int, Tensor]
    ) -> Callable[..., Results]:
        """Return a function whose later calls repeat the random numbers of its first, and change nothing.

        The first call copies each input that the model has changed in place to `mutation_targets`.
        """
        initial_state: Optional[List[Tensor]] = None

        def run_micro_batch(*arguments: Tensor) -> Results:
            nonlocal initial_state
            inputs = _copy_tensors(list(arguments), task.mutated_input_indices)
            current_state = [self.dry_runner.take_snapshot(state) for state in task.state]
            if initial_state is None:
                initial_state = current_state
                results = task.run(inputs, micro_batch_size)
                for index, target in mutation_targets.items():
                    target.detach().copy_(inputs[index].detach())
                return results
            assign_values(task.state, initial_state)
            try:
                return task.run(inputs, micro_batch_size)
            finally:
                assign_values(task.state, current_state)

        return run_micro_batch


def _keep_frozen_weights(task: ForwardTask) -> Callable[[List[Tensor], Tensor], Results]:
    """Return `task.run` with the current `requires_grad` flags. Which tensors autograd saves depends on them."""
    flags = [(parameter, parameter.requires_grad) for parameter in task.model.parameters()]

    def run_with_flags(inputs: List[Tensor], size: Tensor) -> Results:
        with contextlib.ExitStack() as stack:
            for parameter, requires_grad in flags:
                if parameter.requires_grad != requires_grad:
                    stack.callback(parameter.requires_grad_, not requires_grad)
                    parameter.requires_grad_(requires_grad)
            return task.run(inputs, size)

    return run_with_flags


def _copy_tensors(tensors: List[Tensor], indices: List[int]) -> List[Tensor]:
    return [tensor.clone() if index in indices else tensor for index, tensor in enumerate(tensors)]
