"""Completes a recorded call tree from two traces of the forward pass. Imports no framework."""

from typing import Dict, Iterable, List, NamedTuple, Set

import numpy as np

from ..analysis.dependence import locate_dependence
from ..analysis.trace import OpKind, PartialShape, Trace, TraceOp, Value
from ..analysis.trace_pair import TracePair
from .call_tree import LayerCall
from .recording import ENTRY, EXIT, CallRecorder


class RecordedTrace(NamedTuple):
    trace: Trace
    recorder: CallRecorder


class CallAnalysis:
    """Sets the attributes of the calls and tensors that the `large` trace has recorded."""

    def __init__(self, small: RecordedTrace, large: RecordedTrace) -> None:
        self.pair = TracePair(small.trace, large.trace)
        self._small = small
        self._trace, self._recorder = large

    def measure_tensors(self) -> None:
        batch_size = self._trace.batch_size
        shapes = self._recorder.get_shapes()
        small_shapes: List[PartialShape] = self._small.recorder.get_shapes()
        if len(small_shapes) != len(shapes):  # the calls vary with the batch size, so nothing is split
            small_shapes = [None] * len(shapes)
        for (tensor, _), shape, small_shape in zip(self._recorder.tensors, shapes, small_shapes):
            if shape and shape != small_shape:
                tensor.element_count = float(np.prod([length or 1 for length in shape], dtype=float)) / batch_size
                expected_small_shape = (self._small.trace.batch_size, *shape[1:])
                tensor.is_batch_major = shape[0] == batch_size and small_shape == expected_small_shape

        for op in self.pair.ops:
            call, boundary = self._recorder.locate_scope(op.scope)
            if not boundary:
                call.own_element_count += self.pair.count_activations(op)

    def mark_dependent_calls(self, is_dependence_certain: bool) -> None:
        """With `is_dependence_certain`, the calls that the trace leaves undecided count if it proves no other."""
        locations = locate_dependence(self.pair, lambda op: bool(self._recorder.locate_scope(op.scope).boundary))
        for call in self._locate_calls(locations.dependent_scopes):
            call.needs_full_batch = True
        if is_dependence_certain and self._recorder.calls[0].is_independent():
            for call in self._locate_calls(locations.unknown_scopes or [""]):
                call.needs_full_batch = True

    def mark_unrepeatable_calls(self, scopes: Iterable[str]) -> None:
        for call in self._locate_calls(scopes):
            call.mark_unrepeatable()

    def mark_hidden_dataflow(self) -> None:
        """Find the calls that read or provide a tensor through an attribute, a closure or a container."""
        producers: Dict[Value, TraceOp] = {value: op for op in self._trace.ops for value in op.outputs}
        sample_values: Set[Value] = set()
        for op in self._trace.ops:
            if op.kind is OpKind.INPUT or any(operand.value in sample_values for operand in op.operands):
                sample_values.update(op.outputs)
            consuming_call = self._get_dataflow_call(op, outer_boundary=ENTRY)
            for operand in op.operands:
                producer = producers[operand.value]
                # Variables and constants are available everywhere, and so are the seeds that are computed from them.
                if operand.value not in sample_values and not (producer.operands and operand.value.is_float):
                    continue
                producing_call = self._get_dataflow_call(producer, outer_boundary=EXIT)
                if producing_call is not consuming_call:
                    for call in set(producing_call.get_path()) ^ set(consuming_call.get_path()):
                        call.is_isolated = False

    def mark_shared_variables(self) -> None:
        source_values = {value for op in self._trace.ops if not op.operands for value in op.outputs}
        readers: Dict[Value, Set[LayerCall]] = {}
        for op in self._trace.ops:
            call, boundary = self._recorder.locate_scope(op.scope)
            for operand in () if boundary else op.operands:
                if operand.value in source_values:
                    readers.setdefault(operand.value, set()).add(call)
        for calls in readers.values():
            if len({id(call.layer) for call in calls}) > 1:
                for call in calls:
                    call.shares_variables = True

    def _get_dataflow_call(self, op: TraceOp, outer_boundary: str) -> LayerCall:
        """An entry op reads a tensor of the enclosing call, and an exit op provides one."""
        call, boundary = self._recorder.locate_scope(op.scope)
        return call.parent if boundary == outer_boundary and call.parent else call

    def _locate_calls(self, scopes: Iterable[str]) -> List[LayerCall]:
        return [self._recorder.locate_scope(scope).call for scope in scopes]
