"""Splits or recomputes the segments of one model."""

import weakref
from typing import Any, Callable, Dict, Hashable, List, MutableMapping, NamedTuple, Optional, Sequence, cast

from ...framework_types import Model, Structure, Variable
from ...utils.model_inspection import deduplicate, flatten_layers
from ..analysis.call_checker import CallChecker
from ..analysis.independence import validate_batch_norm_size
from ..analysis.probe import ProbeResult
from ..analysis.probe_batch import ProbeBatch, get_batch_size
from ..cached_forward import CachedForward
from ..config import SplitConfig
from ..errors import SplitError
from ..model_call import ModelCall
from ..runners.base import ForwardTask, MicroBatchRunner
from .call_tree import LayerCall
from .execution import SegmentedForward
from .layer_group import LayerGroup, StateSelector
from .plan import SegmentPlan
from .planner import Action, Schedule, Segment
from .recomputation import RecomputedSegment


class _PreparedSegment(NamedTuple):
    checker: CallChecker
    split_state: List[Variable]
    recomputed_state: List[Variable]


class SegmentRunner:
    """The plan only proposes to split a segment. It is checked as a model would be, and recomputed if that fails."""

    def __init__(
        self, config: SplitConfig, runner: MicroBatchRunner, model_checker: CallChecker, is_differentiated: bool
    ) -> None:
        self._config = config._replace(exact=True)
        self._runner = runner
        self._model_checker = model_checker
        self._is_differentiated = is_differentiated
        self._checkers: Dict[Hashable, CallChecker] = {}  # they outlive a plan, as a compiled step does
        self._segments_by_first_call: MutableMapping[LayerCall, _PreparedSegment] = weakref.WeakKeyDictionary()

    def get_checkers(self) -> List[CallChecker]:
        return list(self._checkers.values())

    def run(
        self, model_call: ModelCall, plan: SegmentPlan, probe_batch: ProbeBatch, has_constant_weights: bool
    ) -> Structure:
        """Return the outputs of `model_call`."""
        runner = self._runner

        def run_segment(
            schedule: Schedule,
            segment: Segment,
            function: Callable[..., Structure],
            args: Sequence[Structure],
            kwargs: Dict[str, Any],
        ) -> Structure:
            prepared = self._prepare_segment(model_call, plan, schedule, segment)

            def create_call() -> ModelCall:
                call = prepared.checker.create_call(function, args, kwargs)
                call.include_metrics(model_call)
                return call

            if segment.action is Action.SPLIT:
                call = create_call()
                batch_size = get_batch_size(runner, call.inputs)
                call.broadcast_scalars(batch_size)
                result = self._try_check(prepared.checker, call, probe_batch)
                if result is not None:
                    variables = deduplicate(result.replayed_variables + prepared.split_state)
                    forward = CachedForward(runner, call, result._replace(replayed_variables=variables))
                    return forward.run(model_call, batch_size, self._config.micro_batch_size, has_constant_weights)
            if not self._is_differentiated:
                return function(*args, **kwargs)

            call = create_call()
            call.include_scalars()
            recomputed_segment = RecomputedSegment(runner, call, plan.uses_host_random)
            task = ForwardTask(
                model_call.model,
                recomputed_segment.run_once,
                call.inputs,
                partition=None,
                state=list(map(runner.dry_runner.get_local_variable, prepared.recomputed_state)),
                attribute_tensors=deduplicate(call.attribute_tensors + model_call.attribute_tensors),
                mutated_input_indices=[],
                is_deterministic=False,
                has_constant_weights=has_constant_weights,
            )
            return recomputed_segment.run(task)

        forward = SegmentedForward(runner.tree, runner.ops.is_tensor, plan, run_segment)
        return forward.run(model_call.layers, model_call.run_unsplit)

    def _prepare_segment(
        self, model_call: ModelCall, plan: SegmentPlan, schedule: Schedule, segment: Segment
    ) -> _PreparedSegment:
        runner = self._runner
        calls = schedule.get_calls(segment)
        if calls[0] not in self._segments_by_first_call:
            selector = StateSelector(runner, model_call.model, plan)
            own_layers = [call.layer for call in calls]
            group = cast(Model, LayerGroup(runner, schedule.call.layer, own_layers, selector.shared_variables))
            key = (model_call.signature, *(call.get_key() for call in calls))
            if key not in self._checkers:
                checker = CallChecker(self._config, runner, group, self._is_differentiated, self._model_checker)
                self._checkers[key] = checker
            layers = flatten_layers(group, runner.keras)[1:]
            shares_variables = any(inner.shares_variables for call in calls for inner in call.iterate_calls())
            self._segments_by_first_call[calls[0]] = _PreparedSegment(
                self._checkers[key],
                selector.select_variables(layers, shares_variables, is_split=True),
                selector.select_variables(layers, shares_variables, is_split=False),
            )
        return self._segments_by_first_call[calls[0]]

    def _try_check(self, checker: CallChecker, call: ModelCall, probe_batch: ProbeBatch) -> Optional[ProbeResult]:
        """Return None unless the segment gives the same results in micro-batches."""
        if call.signature in checker.dependent_signatures:
            return None
        try:
            result = checker.check(call, probe_batch)
            checker.validate_for_caching(call, result)
            validate_batch_norm_size(self._config, result.pointwise_batch_norms)
        except SplitError:
            checker.dependent_signatures.add(call.signature)
            return None
        return result
