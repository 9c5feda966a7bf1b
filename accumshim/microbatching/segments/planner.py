"""Divides a model's layer calls into the segments that need the least memory. Imports no framework.

All sizes are elements per sample of the full batch. The backward pass of a segment needs that segment's activations,
and whatever the segments before it have retained.
"""

import enum
from typing import Dict, Iterator, List, NamedTuple, Optional

from .call_tree import BoundaryTensor, LayerCall

# A schedule may exceed the smallest peak by this factor, to have fewer segments or to recompute less.
_PEAK_TOLERANCE = 1.1


class Action(enum.IntEnum):
    """How a segment runs. Of two that fit, the planner selects the one with the lower value."""

    RUN = enum.auto()  # on the full batch, retaining its activations
    SPLIT = enum.auto()  # in micro-batches, with gradient caching
    RECOMPUTE = enum.auto()  # on the full batch, and again in the backward pass
    DESCEND = enum.auto()  # one call's own code runs on the full batch, and the calls inside it have a schedule


class Segment(NamedTuple):
    """The children of a call from index `start` to `stop`. Only the nodes of a graph are grouped."""

    start: int
    stop: int
    action: Action
    retained: float  # from the end of its forward pass until its backward pass
    peak: float
    schedule: Optional["Schedule"] = None  # for DESCEND


class Schedule:
    """The segments of one call.

    Attributes:
        retained: From the end of the call until its backward pass.
        peak: The most that it needs at any time, without the activations of a micro-batch.
        peak_call: The largest call in the segment that needs `peak`, preferring those that need the full batch.
    """

    def __init__(self, call: LayerCall, segments: List[Segment]) -> None:
        self.call = call
        self.segments = segments
        self.retained = self.peak = call.own_element_count
        self.peak_call = call
        for segment in segments:
            if self.retained + segment.peak > self.peak:
                self.peak = self.retained + segment.peak
                calls = self.get_calls(segment)
                largest_call = max(calls, key=lambda item: (not item.is_independent(), item.count_activations()))
                self.peak_call = segment.schedule.peak_call if segment.schedule else largest_call
            self.retained += segment.retained

    def get_calls(self, segment: Segment) -> List[LayerCall]:
        return self.call.children[segment.start : segment.stop]

    def find_call_groups(self, action: Action) -> List[List[LayerCall]]:
        """Return the calls of each segment with this action, at any depth."""
        groups = []
        for segment in self.segments:
            if segment.action is action:
                groups.append(self.get_calls(segment))
            elif segment.schedule:
                groups += segment.schedule.find_call_groups(action)
        return groups


def create_schedule(call: LayerCall, is_last: bool) -> Schedule:
    """Plan the calls inside `call`.

    Args:
        call: The call whose own code runs on the full batch.
        is_last: Whether the backward pass follows directly, so that recomputing the last segment would save nothing.
    """
    return _Planner(call).create_schedule(is_last)


def find_last_uses(call: LayerCall) -> Dict[BoundaryTensor, int]:
    """Return the index of the last child that takes each tensor. That of an output of `call` is the child count."""
    last_uses = {tensor: index for index, child in enumerate(call.children) for tensor in child.inputs}
    last_uses.update(dict.fromkeys(call.output_tensors, len(call.children)))
    return last_uses


def _count_elements(tensors: List[BoundaryTensor]) -> float:
    return sum(tensor.element_count for tensor in tensors)


class _Planner:
    """Finds the smallest peak by dynamic programming, and then the longest segments that stay close to it."""

    def __init__(self, call: LayerCall) -> None:
        self._call = call
        self._children = children = call.children
        self._activations = [child.count_activations() for child in children]
        self._is_independent = [child.is_independent() for child in children]
        self._last_uses = find_last_uses(call)
        self._planners = {index: _Planner(child) for index, child in enumerate(children) if child.children}

        self._segments_by_start = [list(self._iterate_segments(start)) for start in range(len(children))]
        # `_min_peaks[index]` is the smallest peak of `children[index:]`.
        self._min_peaks = [0.0] * (len(children) + 1)
        for start in reversed(range(len(children))):
            self._min_peaks[start] = min(map(self._compute_min_peak, self._segments_by_start[start]))

    def create_schedule(self, is_last: bool) -> Schedule:
        max_peak = _PEAK_TOLERANCE * self._min_peaks[0]
        segments = []
        start = 0
        retained = 0.0
        while start < len(self._children):
            available = max(max_peak - retained, self._min_peaks[start])
            remaining = sum(self._activations[start:])
            if is_last and remaining <= available:
                segments.append(Segment(start, len(self._children), Action.RUN, remaining, remaining))
                break
            candidates = [item for item in self._segments_by_start[start] if self._compute_min_peak(item) <= available]
            segment = max(candidates, key=lambda item: (item.stop, -item.action))
            is_rest_negligible = remaining - self._activations[start] <= (_PEAK_TOLERANCE - 1) * max_peak
            if segment.action is Action.DESCEND and is_last and is_rest_negligible:
                segment = self._create_descending_segment(start, is_last=True)
            segments.append(segment)
            retained += segment.retained
            start = segment.stop
        return Schedule(self._call, segments)

    def _compute_min_peak(self, segment: Segment) -> float:
        return max(segment.peak, segment.retained + self._min_peaks[segment.stop])

    def _create_descending_segment(self, index: int, is_last: bool) -> Segment:
        schedule = self._planners[index].create_schedule(is_last)
        return Segment(index, index + 1, Action.DESCEND, schedule.retained, schedule.peak, schedule)

    def _iterate_segments(self, start: int) -> Iterator[Segment]:
        """Yield each way to run the children from `start` to some later index."""
        yield Segment(start, start + 1, Action.RUN, self._activations[start], self._activations[start])
        if start in self._planners:
            yield self._create_descending_segment(start, is_last=False)

        activations = 0.0
        can_split = True
        inputs: Dict[BoundaryTensor, None] = {}  # an ordered set
        outputs: List[BoundaryTensor] = []
        for index in range(start, len(self._children) if self._call.is_graph else start + 1):
            child = self._children[index]
            if not child.is_isolated:
                return
            activations += self._activations[index]
            inputs.update((tensor, None) for tensor in child.inputs if tensor not in outputs)
            outputs += child.output_tensors
            if self._call.is_graph:
                outputs = [tensor for tensor in outputs if self._last_uses.get(tensor, index) > index]
            retained = _count_elements(outputs)
            if activations > retained:
                yield Segment(start, index + 1, Action.RECOMPUTE, retained, activations + retained)

            can_split = can_split and self._is_independent[index]
            if can_split and inputs and all(tensor.is_batch_major for tensor in [*inputs, *outputs]):
                # Outputs and gradients exist as parts and concatenated. The model's inputs need no gradient.
                input_count = _count_elements([tensor for tensor in inputs if not tensor.is_model_input])
                peak = 2 * (input_count + retained)
                if peak < activations + retained and retained < activations:
                    yield Segment(start, index + 1, Action.SPLIT, retained, peak)
