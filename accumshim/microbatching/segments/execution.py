"""Runs a model's own `call` on the full batch, and each of its segments as the plan says."""

import contextlib
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Set

from ...framework_types import Layer, Structure, Tensor
from ...utils.model_inspection import deduplicate
from ..layer_options import OptionSnapshot
from ..model_interception import suspend_interception
from .interception import InterceptedCall, intercept_layer_calls
from .plan import SegmentPlan
from .planner import Action, Schedule, Segment, find_last_uses

# Runs a segment of a schedule. It takes those two, and the segment's function and its positional and keyword arguments.
SegmentHandler = Callable[[Schedule, Segment, Callable[..., Structure], Sequence[Structure], Dict[str, Any]], Structure]


class _PendingValue:
    """Stands for a result of a graph's node until the node's segment has run. Keras only stores it."""

    value: Structure = None


class _ScheduleProgress:
    """How far one call has advanced in its schedule."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.pending_calls: List[InterceptedCall] = []
        self.pending_outputs: List[List[_PendingValue]] = []
        self._segments = [segment for segment in schedule.segments for _ in range(segment.start, segment.stop)]
        self._indices_by_layer_id: Dict[int, List[int]] = {}
        for index, child in enumerate(schedule.call.children):
            self._indices_by_layer_id.setdefault(id(child.layer), []).append(index)

    def pop_index(self, layer: Layer) -> Optional[int]:
        """Return the index of the next call of `layer`, or None if the trace had no further one."""
        indices = self._indices_by_layer_id.get(id(layer))
        return indices.pop(0) if indices else None

    def get_segment(self, index: int) -> Segment:
        return self._segments[index]


class SegmentedForward:
    """One forward pass. A layer call that the plan does not know runs unchanged, which is always right."""

    def __init__(
        self, tree: Any, is_tensor: Callable[[object], bool], plan: SegmentPlan, handler: SegmentHandler
    ) -> None:
        self._tree = tree
        self._is_tensor = is_tensor
        self._plan = plan
        self._handler = handler
        self._progress: Optional[_ScheduleProgress] = None  # None inside a segment

    def run(self, layers: List[Layer], run_model: Callable[[], Structure]) -> Structure:
        with intercept_layer_calls(layers, self._handle_call), self._use_schedule(self._plan.schedule):
            return run_model()

    @contextlib.contextmanager
    def _use_schedule(self, schedule: Optional[Schedule]) -> Iterator[None]:
        outer_progress = self._progress
        self._progress = _ScheduleProgress(schedule) if schedule else None
        try:
            yield
        finally:
            self._progress = outer_progress

    def _handle_call(self, call: InterceptedCall) -> Structure:
        progress = self._progress
        if progress is None:
            return call.run()
        index = progress.pop_index(call.layer)
        segment = None if index is None else progress.get_segment(index)
        is_node = progress.schedule.call.is_graph
        if index is None or segment is None or segment.action in (Action.RUN, Action.DESCEND):
            args, kwargs = self._resolve((call.args, call.kwargs)) if is_node else (call.args, call.kwargs)
            with self._use_schedule(segment.schedule if segment else None):
                outputs = call.function(*args, **kwargs)
            return self._resolve(outputs) if call.is_graph else outputs
        if not is_node:
            return self._run_segment(progress.schedule, segment, call.function, call.args, call.kwargs)

        pending_outputs = [_PendingValue() for _ in progress.schedule.call.children[index].outputs]
        progress.pending_calls.append(call)
        progress.pending_outputs.append(pending_outputs)
        if index == segment.stop - 1:
            self._run_pending_calls(progress, segment)
        return pending_outputs

    def _run_segment(
        self,
        schedule: Schedule,
        segment: Segment,
        function: Callable[..., Structure],
        args: Sequence[Structure],
        kwargs: Dict[str, Any],
    ) -> Structure:
        options = OptionSnapshot(self._plan.option_owners)
        has_forward_pass_ended = False

        def run_without_schedule(*args: Any, **kwargs: Any) -> Structure:
            """A layer that differentiates its sublayers makes the backward pass run inside the forward pass."""
            with options.restore_temporarily() if has_forward_pass_ended else contextlib.ExitStack():
                with self._use_schedule(None), suspend_interception():
                    return function(*args, **kwargs)

        with self._use_schedule(None):
            outputs = self._handler(schedule, segment, run_without_schedule, args, kwargs)
        has_forward_pass_ended = True
        return outputs

    def _resolve(self, structure: Structure) -> Structure:
        return self._tree.map_structure(_get_value, structure)

    def _run_pending_calls(self, progress: _ScheduleProgress, segment: Segment) -> None:
        calls, pending_outputs = progress.pending_calls, progress.pending_outputs
        progress.pending_calls, progress.pending_outputs = [], []
        schedule = progress.schedule
        last_uses = find_last_uses(schedule.call)
        # A result that is not a tensor costs nothing to return.
        returned_values = [
            pending_value
            for node, pending_values in zip(schedule.get_calls(segment), pending_outputs)
            for tensor, pending_value in zip(node.outputs, pending_values)
            if tensor is None or last_uses.get(tensor, 0) >= segment.stop
        ]
        nodes = _NodeSequence(self._tree, calls, pending_outputs, returned_values)
        inputs = nodes.extract_inputs(self._is_tensor, self._plan.get_constant_ids())
        outputs = self._run_segment(schedule, segment, nodes.run, inputs, {})
        for pending_value, output in zip(returned_values, outputs):
            pending_value.value = output


def _get_value(leaf: Structure) -> Structure:
    return leaf.value if isinstance(leaf, _PendingValue) else leaf


class _NodeSequence:
    """Consecutive nodes of a graph, as a function from the tensors that they take to `returned_values`."""

    def __init__(
        self,
        tree: Any,
        calls: List[InterceptedCall],
        outputs: List[List[_PendingValue]],
        returned_values: List[_PendingValue],
    ) -> None:
        self._tree = tree
        self._calls = calls
        self._outputs = outputs
        self._returned_values = returned_values
        self._parameters: List[_PendingValue] = []

    def extract_inputs(self, is_tensor: Callable[[object], bool], constant_ids: Set[int]) -> List[Tensor]:
        """Replace the tensors from outside the sequence by parameters, and return them as the arguments of `run`."""
        internal_ids = {id(value) for values in self._outputs for value in values}
        parameters: Dict[int, _PendingValue] = {}
        inputs = []

        def replace_input(leaf: Structure) -> Structure:
            if id(leaf) in internal_ids:
                return leaf
            value = _get_value(leaf)
            if not is_tensor(value) or id(value) in constant_ids:
                return value
            inputs.append(value)
            return parameters.setdefault(id(value), _PendingValue())

        for index, call in enumerate(self._calls):
            args, kwargs = self._tree.map_structure(replace_input, (call.args, call.kwargs))
            self._calls[index] = call._replace(args=args, kwargs=kwargs)
        self._parameters = list(parameters.values())
        return deduplicate(inputs)

    def run(self, *inputs: Tensor) -> List[Structure]:
        values = dict(zip(self._parameters, inputs))

        def get_argument(leaf: Structure) -> Structure:
            return values[leaf] if isinstance(leaf, _PendingValue) else leaf

        for call, outputs in zip(self._calls, self._outputs):
            args, kwargs = self._tree.map_structure(get_argument, (call.args, call.kwargs))
            values.update(zip(outputs, self._tree.flatten(call.function(*args, **kwargs))))
        return [values[value] for value in self._returned_values]
