"""Traces one call of a model with its layer calls, and plans its segments."""

import logging
import math
from typing import Any, Dict, List, Optional, Set

from ...framework_types import Layer, Tensor, Variable
from ...utils.call_context import get_dtype_policy
from ...utils.model_inspection import deduplicate, flatten_layers, get_variables
from ..analysis.independence import create_traces
from ..analysis.probe import ModelProbe
from ..analysis.trace import Trace
from ..analysis.trace_pair import TracePair, find_varying_scopes
from ..layer_options import find_option_owners
from ..runners.base import Results
from .call_analysis import CallAnalysis, RecordedTrace
from .call_tree import LayerCall
from .interception import intercept_layer_calls
from .plan import SegmentMemory, SegmentPlan
from .planner import Action, Schedule, create_schedule
from .recording import CallRecorder

logger = logging.getLogger("accumshim")

_RNN_ACTIVATIONS_PER_UNIT = 8  # per time step. An LSTM retains about that many


class SegmentProbe(ModelProbe):
    """Call `trace_calls` once, and then `create_plan`.

    Attributes:
        captured_tensors: The tensors from outside that the model reads.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.captured_tensors: List[Tensor] = []
        self._root = LayerCall(self.layers[0])
        self._is_recording = False
        self._recorder: Optional[CallRecorder] = None  # of the latest trace
        self._recorders: Dict[Trace, CallRecorder] = {}
        self._constants: List[Tensor] = []
        self._assigned_variables: List[Variable] = []

    def trace_calls(self, samples: List[Tensor], batch_size: int, is_dependent: bool) -> None:
        """Find the layer calls of a model that has been built, and those of them that need the full batch.

        Args:
            samples: A few concrete samples of the call's inputs.
            batch_size: That of the full batch, or 0 if it is unknown.
            is_dependent: Whether the checks have shown that the model cannot be split.
        """
        self._set_samples(samples, batch_size)
        try:
            with self._prepare_layers():
                self._root = self._analyze_calls(is_dependent)
            self._mark_leaking_calls(self._root)
        except Exception as error:
            if self.is_out_of_memory_error(error):
                raise
            logger.warning(
                "'%s' needs the full batch and cannot be traced, so it runs unsplit and saves no memory. The error "
                "was: %r",
                self.layers[0].name,
                error,
            )
            self._root = LayerCall(self.layers[0])
            self._root.needs_full_batch = True
        finally:
            self._recorder = None
            self._recorders = {}

    def create_plan(self, batch_norm_layers: List[Layer], is_last: bool) -> SegmentPlan:
        """Return a plan in which `batch_norm_layers`, and those of earlier plans, see the full batch too.

        `is_last` is as in `create_schedule`.
        """
        self._mark_calls_of_layers(self._root, batch_norm_layers)
        return self._complete_plan(create_schedule(self._root, is_last))

    def trace(self, batch_size: int, max_op_count: float = math.inf) -> Trace:
        self._is_recording = True
        try:
            trace = super().trace(batch_size, max_op_count)
        finally:
            self._is_recording = False
        assert self._recorder is not None
        self._recorders[trace] = self._recorder
        return trace

    def _run_forward(self, inputs: List[Tensor]) -> Results:
        if not self._is_recording:
            return super()._run_forward(inputs)
        self._recorder = CallRecorder(self._runner, self.layers[0], inputs)
        with intercept_layer_calls(self.layers, self._recorder.record_call):
            return super()._run_forward(inputs)

    def _record_loss_read(self) -> None:
        """The losses exist only outside a segment, so the reader must not be part of one."""
        if self._is_recording and self._recorder is not None:
            self._recorder.current_call.mark_unrepeatable()

    def _analyze_calls(self, is_dependent: bool) -> LayerCall:
        small, large = (
            RecordedTrace(trace, self._recorders[trace]) for trace in create_traces(self._config.micro_batch_size, self)
        )
        root = large.recorder.calls[0]
        self.captured_tensors = large.trace.captured_tensors
        self._assigned_variables = large.trace.assigned_variables
        self._remove_constants(small.recorder, large.recorder)

        analysis = CallAnalysis(small, large)
        analysis.measure_tensors()
        self._count_rnn_activations(large.recorder)
        analysis.mark_hidden_dataflow()
        analysis.mark_shared_variables()
        analysis.mark_unrepeatable_calls(large.trace.unreplayable_scopes)
        if find_varying_scopes(analysis.pair):
            # That is due to the batch size, or to a generator or a counter in Python, whose state cannot be restored.
            repeated_trace = self.trace(large.trace.batch_size)
            analysis.mark_unrepeatable_calls(find_varying_scopes(TracePair(repeated_trace, large.trace)))
        self._mark_calls_of_layers(root, self._find_stateful_layers())
        analysis.mark_dependent_calls(is_dependent)
        return root

    def _remove_constants(self, small_recorder: CallRecorder, recorder: CallRecorder) -> None:
        """A graph stores the constant arguments of its nodes, so those are the same objects in both traces."""
        small_ids = {id(value) for _, value in small_recorder.tensors}
        constants = {tensor: value for tensor, value in recorder.tensors if id(value) in small_ids}
        self._constants = list(constants.values())
        for call in recorder.calls:
            if call.parent and call.parent.is_graph:
                call.inputs = [tensor for tensor in call.inputs if tensor not in constants]

    def _count_rnn_activations(self, recorder: CallRecorder) -> None:
        """A trace may have only one iteration of the loop over the time steps."""
        shapes = {tensor: shape for (tensor, _), shape in zip(recorder.tensors, recorder.get_shapes())}
        rnn_classes = (self._runner.keras.module.layers.RNN, self._runner.keras.module.layers.Bidirectional)
        for call in recorder.calls:
            if isinstance(call.layer, rnn_classes) and call.inputs and call.output_tensors:
                step_count = (shapes[call.inputs[0]] or (0, 0))[1] or 1
                unit_count = (shapes[call.output_tensors[0]] or (0,))[-1] or 1
                element_count = _RNN_ACTIVATIONS_PER_UNIT * step_count * unit_count
                call.own_element_count = max(call.own_element_count, element_count)

    def _find_stateful_layers(self) -> List[Layer]:
        """Return the innermost owner of each variable that the forward pass assigns, apart from seeds."""
        state_ids = set(map(id, self._assigned_variables)) - set(map(id, self._get_state().rng_states))
        layers = list(self._stateful_layers)
        for layer in reversed(self.layers) if state_ids else ():
            variables = get_variables(layer) + self._runner.dry_runner.get_framework_state([layer]).other_variables
            if not state_ids.isdisjoint(map(id, variables)):
                state_ids -= set(map(id, variables))
                layers.append(layer)
        return layers

    def _mark_calls_of_layers(self, call: LayerCall, layers: List[Layer]) -> None:
        for owner in self._find_innermost_calls(call, set(map(id, layers))):
            owner.needs_full_batch = True

    def _find_innermost_calls(self, call: LayerCall, layer_ids: Set[int]) -> List[LayerCall]:
        """Return the calls of these layers. For one that has no recorded call, return those of the layer around it."""
        if not layer_ids:
            return []
        calls = [inner_call for child in call.children for inner_call in self._find_innermost_calls(child, layer_ids)]
        remaining_ids = layer_ids & self._get_layer_ids(call)
        for child in call.children:
            remaining_ids -= self._get_layer_ids(child)
        return [call, *calls] if remaining_ids else calls

    def _get_layer_ids(self, call: LayerCall) -> Set[int]:
        return set(map(id, flatten_layers(call.layer, self._runner.keras)))

    def _mark_leaking_calls(self, root: LayerCall) -> None:
        """TensorFlow would give no gradient to a tensor that a recomputed layer hands to the step behind its back."""
        if self._runner.keras.framework == "jax":  # it raises when such a tensor is used
            return
        layer_names = set(self.find_leaking_layers(self._samples, for_segments=True))
        for call in self._find_innermost_calls(root, {id(layer) for layer in self.layers if layer.name in layer_names}):
            # The layer that has stored the tensor may be the one that has produced it, or the next.
            for sibling in call.parent.children if call.parent else ():
                if sibling is call or not set(call.output_tensors).isdisjoint(sibling.inputs):
                    sibling.mark_unrepeatable()

    def _complete_plan(self, schedule: Schedule) -> SegmentPlan:
        root = schedule.call
        split_groups = schedule.find_call_groups(Action.SPLIT)
        split_layer_ids = set().union(*(self._get_layer_ids(call) for group in split_groups for call in group))
        memory = SegmentMemory(
            schedule.peak,
            schedule.retained,
            unsplit=root.count_activations(),
            largest_split=max([sum(call.count_activations() for call in group) for group in split_groups], default=0),
            item_size=2 if "16" in str(get_dtype_policy(root.layer).compute_dtype) else 4,
            peak_layer_name=str(schedule.peak_call.layer.name),
        )
        rng_states = self._get_state().rng_states
        rng_state_ids = set(map(id, rng_states))
        full_batch_layers = deduplicate(call.layer for call in root.iterate_calls() if call.needs_full_batch)
        return SegmentPlan(
            schedule,
            tuple(str(layer.name) for layer in full_batch_layers),
            memory,
            has_micro_batch_norm=any(id(layer) in split_layer_ids for layer in self.training_batch_norms),
            has_full_batch_norm=any(id(layer) not in split_layer_ids for layer in self.training_batch_norms),
            rng_states=rng_states,
            assigned_variables=[variable for variable in self._assigned_variables if id(variable) not in rng_state_ids],
            training_batch_norms=self.training_batch_norms,
            uses_host_random=self._uses_host_random(),
            constants=self._constants,
            option_owners=find_option_owners(self.layers),
        )
