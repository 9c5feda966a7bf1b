"""Traces a forward pass on torch, by recording its operators as they run on fake tensors or on real ones."""

import contextlib
import functools
import numbers
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import keras
import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode  # documented, as the next is
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from ....framework_types import FrameworkObject, Layer, Structure, Tensor
from ....utils.model_inspection import iterate_leaves
from ....utils.patching import patch_attributes, patch_functions
from ...runners.base import MicroBatchRunner
from ...runners.torch import GeneratorState, restore_replaced_buffers
from ..trace import Operand, OpKind, Role, Trace, TraceRequest, Value
from . import torch_ops

_MAX_EVALUATED_ELEMENTS = 16


def trace_forward_pass(runner: MicroBatchRunner, request: TraceRequest) -> Trace:
    forward, samples, batch_size, variables = request.forward, request.samples, request.batch_size, request.variables
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True) if request.is_abstract else None
    if fake_mode:
        with fake_mode:
            inputs = [torch.empty((batch_size, *x.shape[1:]), dtype=x.dtype, device=x.device) for x in samples]
    else:
        # The same two samples at every size, so that only the size makes two traces differ.
        indices = [(0, len(samples[0]) - 1)[index % 2] for index in range(batch_size)]
        inputs = [runner.ops.gather(tensor, indices).detach() for tensor in samples]
    local_variables = [runner.dry_runner.get_local_variable(variable) for variable in variables]
    recorder = _OpRecorder(request, inputs, [variable.value for variable in local_variables], fake_mode)
    try:
        with runner.dry_runner.fork_rng(set()), recorder.record():
            with patch_attributes(runner.dry_runner, open_name_scope=recorder.open_scope):
                results = forward(inputs)
    finally:
        recorder.restore_variables()
    trace = recorder.trace
    trace.results = {key: recorder.get_value(tensor) for key, tensor in results.items()}
    trace.mutated_input_indices = [index for index, tensor in enumerate(inputs) if recorder.is_written(tensor)]
    trace.assigned_variables = [
        variable for variable, local in zip(variables, local_variables) if recorder.is_written(local.value)
    ]
    return trace


class _TensorRecord(NamedTuple):
    value: Value
    write_count: int  # how many writes to its storage `value` includes


def _get_storage(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _create_value(tensor: Tensor, is_constant: bool = False) -> Value:
    value = Value(tuple(tensor.shape), tensor.is_floating_point() or tensor.is_complex())
    if is_constant and tensor.layout == torch.strided and not isinstance(tensor, FakeTensor):
        copy = tensor.detach().clone()  # it may be changed in place later
        value.evaluate = lambda: keras.ops.convert_to_numpy(copy)
    return value


class _OpRecorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(
        self,
        request: TraceRequest,
        inputs: List[Tensor],
        variable_tensors: List[Tensor],
        fake_mode: Optional[FakeTensorMode],
    ) -> None:
        super().__init__()
        self._fake_mode = fake_mode
        self._max_op_count = request.max_op_count
        self.trace = Trace(request.batch_size)
        self._scope_names: List[str] = []
        self._records = WeakIdKeyDictionary()  # by tensor
        self._writes = WeakIdKeyDictionary()  # for each storage, the values that were written to its views
        self._variables_by_storage_id = {id(_get_storage(tensor)): tensor for tensor in variable_tensors}
        self._saved_variables: List[Tuple[Tensor, Tensor]] = []
        self._saved_generator_states: List[Tuple[GeneratorState, Tensor]] = []
        for tensor in inputs:
            self._records[tensor] = _TensorRecord(self.trace.add_source(OpKind.INPUT, _create_value(tensor)), 0)

    @contextlib.contextmanager
    def open_scope(self, name: str) -> Iterator[None]:
        self._scope_names.append(name)
        try:
            yield
        finally:
            self._scope_names.pop()

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        """Also observe what the dispatcher does not see. Gradients are enabled, because hooks may require them."""

        def call_layer(original: Callable[..., Structure], layer: Layer, *args: Any, **kwargs: Any) -> Structure:
            with self.open_scope(layer.name):
                return original(layer, *args, **kwargs)

        def read_tensor(original: Callable[..., object], tensor: Tensor, *args: Any, **kwargs: Any) -> object:
            if isinstance(tensor, FakeTensor):
                raise RuntimeError("The forward pass reads a tensor that has no values.")
            if tensor in self._records:
                self.trace.escaped_values.append((self._records[tensor].value, self._get_scope()))
            return original(tensor, *args, **kwargs)

        def create_tensor(original: Callable[..., Tensor], data: Structure, *args: Any, **kwargs: Any) -> Tensor:
            for tensor in filter(torch.is_tensor, iterate_leaves(data)) if isinstance(data, (list, tuple)) else ():
                read_tensor(lambda _: None, tensor)
            return original(data, *args, **kwargs)

        def record_replacement(buffer: Tensor) -> None:
            if buffer in self._records:  # its replacement is a function of it, so it is state
                self._writes.setdefault(_get_storage(buffer), [])
                self.trace.unreplayable_scopes.append(self._get_scope())

        def replace_gradient(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
            self.trace.custom_gradient_scopes.append(self._get_scope())
            return original(*args, **kwargs)

        def fail_to_unpack(_: object) -> None:
            raise RuntimeError("The forward pass differentiates, but its trace saves no tensors.")

        with contextlib.ExitStack() as stack:
            stack.enter_context(patch_functions(keras.layers.Layer, __call__=call_layer))
            stack.enter_context(
                patch_functions(torch.Tensor, numpy=read_tensor, tolist=read_tensor, register_hook=replace_gradient)
            )
            stack.enter_context(patch_functions(torch, tensor=create_tensor, as_tensor=create_tensor))
            stack.enter_context(restore_replaced_buffers(record_replacement))
            # Each call of a `torch.autograd.Function` creates one of these as its context.
            stack.enter_context(patch_functions(torch.autograd.function.BackwardCFunction, __init__=replace_gradient))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, fail_to_unpack))
            stack.enter_context(self)
            yield

    def is_written(self, tensor: Tensor) -> bool:
        return _get_storage(tensor) in self._writes

    def restore_variables(self) -> None:
        for tensor, saved_value in self._saved_variables:
            tensor.data.copy_(saved_value)
        for state, saved_value in self._saved_generator_states:
            state.assign(saved_value)

    def get_value(self, tensor: Tensor) -> Value:
        """Return the current contents of `tensor`, which a write to another view of its storage may have changed."""
        record = self._records.get(tensor)
        if record is None:
            is_variable = tensor.requires_grad or id(_get_storage(tensor)) in self._variables_by_storage_id
            value = _create_value(tensor, not is_variable and tensor.numel() <= 2**16)
            self.trace.captured_tensors.append(tensor)
            record = _TensorRecord(self.trace.add_source(OpKind.CONSTANT, value, self._get_scope()), 0)
        value = record.value
        writes = self._writes.get(_get_storage(tensor), [])
        for written_value in writes[record.write_count :]:
            operands = [Operand(value), Operand(written_value)]
            value = _create_value(tensor)
            self.trace.add_op("in-place write", OpKind.WRITE, operands, [value], self._get_scope())
        self._records[tensor] = _TensorRecord(value, len(writes))
        return value

    def __torch_dispatch__(
        self,
        function: FrameworkObject,
        types: Sequence[type],
        args: Structure = (),
        kwargs: Optional[Dict[str, Structure]] = None,
    ) -> Structure:
        if function.namespace == "prim":  # a fake tensor's `device` and the like
            return function.__call__(*args, **(kwargs or {}))
        if len(self.trace.ops) > self._max_op_count:
            raise RuntimeError("The forward pass loops over the samples, which is slow on fake tensors.")
        parameters = function._schema.arguments
        arguments = {**dict(zip((parameter.name for parameter in parameters), args)), **(kwargs or {})}
        name = function.overloadpacket.__name__
        name = name if name.endswith("__") else name.rstrip("_")
        operands = self._create_operands(name, parameters, arguments)
        written_tensors = [
            tensor
            for parameter in parameters
            if parameter.alias_info and parameter.alias_info.is_write and torch.Tag.inplace_view not in function.tags
            for tensor in _get_tensors(arguments.get(parameter.name))
        ]
        if "batch_norm" in name and arguments.get("training"):  # its schema does not say so
            written_tensors += _get_tensors([arguments.get("running_mean"), arguments.get("running_var")])
        for tensor in written_tensors:
            self._save_variable(tensor)
        generator = arguments.get("generator")
        if generator is not None and generator._cdata not in self.trace.generators:
            state = self.trace.generators[generator._cdata] = GeneratorState(generator)
            self._saved_generator_states.append((state, state.value))

        results = self._run_operator(function, args, kwargs or {}, bool(written_tensors))
        output_tensors = list({id(tensor): tensor for tensor in _get_tensors(results) + written_tensors}.values())
        if not output_tensors:  # such as `item`
            self.trace.escaped_values += [(operand.value, self._get_scope()) for operand in operands]
            return results

        kind = torch_ops.get_op_kind(name, function, arguments, output_tensors[0])
        is_constant = kind not in (OpKind.RANDOM, OpKind.SHUFFLE) and "empty" not in name
        is_constant = is_constant and all(operand.value.evaluate for operand in operands)
        outputs = [
            _create_value(tensor, is_constant and tensor.numel() <= _MAX_EVALUATED_ELEMENTS)
            for tensor in output_tensors
        ]
        self.trace.add_op(name, kind, operands, outputs, self._get_scope())
        for tensor, output in zip(output_tensors, outputs):
            storage = _get_storage(tensor)
            if any(tensor is written_tensor for written_tensor in written_tensors):
                self._writes.setdefault(storage, []).append(output)
            self._records[tensor] = _TensorRecord(output, len(self._writes.get(storage, ())))
        return results

    def _run_operator(
        self, function: FrameworkObject, args: Structure, kwargs: Dict[str, Structure], is_in_place: bool
    ) -> Structure:
        """Without samples, an operator runs for real, so that Python can read a seed. The others allocate nothing."""
        if self._fake_mode is None:
            return function.__call__(*args, **kwargs)
        tensors = [tensor for argument in (*args, *kwargs.values()) for tensor in _get_tensors(argument)]
        has_fake_input = any(isinstance(tensor, FakeTensor) for tensor in tensors)
        if is_in_place and has_fake_input and not isinstance(tensors[0], FakeTensor):
            return tensors[0]  # its value is not needed, and a real tensor cannot take a fake one's
        lengths = [length for size in args if isinstance(size, (list, tuple)) for length in size if type(length) is int]
        may_create_batch = any(length > 0 and length % self.trace.batch_size == 0 for length in lengths)
        is_view = function.is_view and "expand" not in function.__name__
        with self._fake_mode if has_fake_input or (may_create_batch and not is_view) else contextlib.ExitStack():
            return function.__call__(*args, **kwargs)

    def _get_scope(self) -> str:
        return "/".join(self._scope_names)

    def _save_variable(self, written_tensor: Tensor) -> None:
        variable_tensor = self._variables_by_storage_id.get(id(_get_storage(written_tensor)))
        if variable_tensor is not None and not any(variable_tensor is saved for saved, _ in self._saved_variables):
            self._saved_variables.append((variable_tensor, variable_tensor.detach().clone()))

    def _create_operands(
        self, name: str, parameters: Sequence[FrameworkObject], arguments: Dict[str, Structure]
    ) -> List[Operand]:
        operands = []
        for parameter_index, parameter in enumerate(parameters):
            argument = arguments.get(parameter.name)
            role = Role.SELECTOR if parameter.name in torch_ops.SELECTOR_ARGUMENTS else Role.DATA
            if parameter.name in torch_ops.OFFSET_ARGUMENTS and argument is not None and not torch.is_tensor(argument):
                operands.append(Operand(self._add_number(argument), Role.CONTROL))
            elif isinstance(argument, numbers.Number) and name != "arange" and torch_ops.is_numeric_operand(parameter):
                operands.append(Operand(self._add_number(argument), role))
            if parameter.name == "out" or (parameter_index == 0 and name in torch_ops.TEMPLATE_OPS):
                if not (parameter.alias_info and parameter.alias_info.is_write):
                    continue
                role = Role.DESTINATION
            for tensor in _get_tensors(argument):
                operand = Operand(self.get_value(tensor), role)
                operands.append(torch_ops.add_axes(name, parameter_index, operand, arguments, tensor))
        return operands

    def _add_number(self, number: object) -> Value:
        value = Value((), isinstance(number, float), functools.partial(np.asarray, number))
        return self.trace.add_source(OpKind.CONSTANT, value, self._get_scope())


def _get_tensors(argument: Structure) -> List[Tensor]:
    values = argument if isinstance(argument, (list, tuple)) else [argument]
    return [value for value in values if isinstance(value, torch.Tensor)]
