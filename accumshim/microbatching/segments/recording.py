"""Records the tree of layer calls while a forward pass is traced.

The ops of each call get a name scope with its index. Its arguments and results pass through identity ops, so the trace
shows any tensor that enters or leaves the call in another way.
"""

import enum
import numbers
import re
from typing import Dict, List, NamedTuple, Optional, Tuple

import numpy as np

from ...detection import KERAS3
from ...framework_types import Layer, Structure, Tensor
from ...utils.call_context import get_mask, set_mask
from ...utils.losses import is_builtin
from ..analysis.trace import PartialShape
from ..runners.base import MicroBatchRunner
from .call_tree import BoundaryTensor, LayerCall
from .interception import InterceptedCall

ENTRY = "entry"
EXIT = "exit"
_IMMUTABLE_TYPES = (type(None), numbers.Number, str, bytes, slice, enum.Enum, np.generic)
_SCOPE_PATTERN = re.compile(rf"accumshim_(?:call(\d+)|({ENTRY}|{EXIT}))")


class OpLocation(NamedTuple):
    call: LayerCall  # the innermost
    boundary: Optional[str]  # ENTRY or EXIT for an identity op of that call


class CallRecorder:
    """Pass `record_call` to `intercept_layer_calls`.

    Attributes:
        calls: The model's call, followed by those inside it in the order in which they start.
        current_call: The innermost call that is running.
        tensors: Each boundary tensor, with the framework's tensor for which it was recorded.
    """

    def __init__(self, runner: MicroBatchRunner, model: Layer, inputs: List[Tensor]) -> None:
        self.calls = [LayerCall(model)]
        self.tensors: List[Tuple[BoundaryTensor, Tensor]] = []
        self._runner = runner
        self.current_call = self.calls[0]
        self._trace_id = runner.get_trace_id()
        self._boundary_tensors: Dict[int, Tuple[BoundaryTensor, Tensor]] = {}  # by id, which the tensor keeps unique
        self._locations: Dict[str, OpLocation] = {}
        for tensor in inputs:
            self._get_boundary_tensor(tensor).is_model_input = True

    def get_shapes(self) -> List[PartialShape]:
        """Return the shape of each of `tensors`."""
        return [_get_shape(tensor) for _, tensor in self.tensors]

    def locate_scope(self, scope: str) -> OpLocation:
        """Return where an op with this name scope was created."""
        if scope not in self._locations:
            location = OpLocation(self.calls[0], None)
            for index, boundary in _SCOPE_PATTERN.findall(scope):
                if boundary:
                    location = location._replace(boundary=boundary)
                # A function that the framework has cached may contain the scopes of another trace.
                elif int(index) < len(self.calls) and self.calls[int(index)].parent is location.call:
                    location = OpLocation(self.calls[int(index)], None)
            self._locations[scope] = location
        return self._locations[scope]

    def record_call(self, intercepted: InterceptedCall) -> Structure:
        runner = self._runner
        parent = self.current_call
        if not self._has_separable_children(parent):
            return intercepted.run()
        call = LayerCall(intercepted.layer, parent, intercepted.is_graph)
        self.calls.append(call)
        arguments = (intercepted.args, intercepted.kwargs)
        input_tensors = list(filter(self._is_tensor, runner.tree.flatten(arguments)))
        call.inputs = list(map(self._get_boundary_tensor, input_tensors))
        write_counts = list(map(runner.dry_runner.get_write_count, input_tensors))

        self.current_call = call
        try:
            with runner.dry_runner.open_name_scope(f"accumshim_call{len(self.calls) - 1}"):
                args, kwargs = self._cross_boundary(arguments, ENTRY)
                leaves = runner.tree.flatten((args, kwargs))
                outputs = self._cross_boundary(intercepted.function(*args, **kwargs), EXIT)
        finally:
            self.current_call = parent
        output_leaves = runner.tree.flatten(outputs)
        call.outputs = [self._get_boundary_tensor(leaf) if self._is_tensor(leaf) else None for leaf in output_leaves]
        has_changed_tensor = write_counts != list(map(runner.dry_runner.get_write_count, input_tensors))
        if list(map(id, leaves)) != list(map(id, runner.tree.flatten((args, kwargs)))):
            call.mark_unrepeatable()  # it has changed a list or a dict, of which a segment would get only a copy
        elif has_changed_tensor or not (parent.is_graph or all(map(self._is_repeatable_argument, leaves))):
            call.is_isolated = False
        return outputs

    def _has_separable_children(self, call: LayerCall) -> bool:
        """A built-in layer such as an RNN is planned as a unit, and so is a loop or a conditional of the framework."""
        is_model = isinstance(call.layer, self._runner.keras.module.Model)
        return (is_model or not is_builtin(call.layer)) and self._runner.get_trace_id() is self._trace_id

    def _is_repeatable_argument(self, value: object) -> bool:
        """The caller may change any other object before the backward pass. Only Keras 3 converts arrays to tensors."""
        if isinstance(value, np.ndarray):
            return self._runner.keras.generation == KERAS3
        is_immutable = isinstance(value, _IMMUTABLE_TYPES) or type(value).__name__ in ("DType", "dtype", "TensorShape")
        return is_immutable or callable(value) or self._is_tensor(value) or hasattr(value, "assign")

    def _is_tensor(self, value: object) -> bool:
        return self._runner.ops.is_tensor(value)

    def _get_boundary_tensor(self, tensor: Tensor) -> BoundaryTensor:
        if id(tensor) not in self._boundary_tensors:
            self._boundary_tensors[id(tensor)] = record = (BoundaryTensor(), tensor)
            self.tensors.append(record)
        return self._boundary_tensors[id(tensor)][0]

    def _cross_boundary(self, structure: Structure, boundary: str) -> Structure:
        """Pass the tensors through identity ops. Only the result of a layer becomes a new `BoundaryTensor`."""
        runner = self._runner
        copies: Dict[int, Tensor] = {}  # MultiHeadAttention and others test whether two arguments are one object

        def copy_tensor(value: Tensor) -> Tensor:
            if not self._is_tensor(value) or isinstance(value, np.ndarray) or not runner.ops.is_dense(value):
                return value
            if id(value) not in copies:
                copies[id(value)] = copy = runner.dry_runner.create_alias(value)
                mask = get_mask(value, runner.keras)
                set_mask(copy, copy_tensor(mask), runner.keras)
                if boundary == ENTRY or self.current_call.is_graph:
                    self._boundary_tensors[id(copy)] = (self._get_boundary_tensor(value), copy)
            return copies[id(value)]

        with runner.dry_runner.open_name_scope(f"accumshim_{boundary}"):
            return runner.tree.map_structure(copy_tensor, structure)


def _get_shape(tensor: Tensor) -> PartialShape:
    is_rank_unknown = getattr(tensor.shape, "rank", 0) is None
    return None if is_rank_unknown else tuple(tensor.shape)
