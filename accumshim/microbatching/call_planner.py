"""Decides whether one model's calls run in micro-batches as a whole or in segments, and runs them."""

from typing import Dict, Hashable, List, NamedTuple, Optional, Union

from ..framework_types import Layer, Model, Structure
from .analysis.call_checker import CallChecker, create_sample_selector, estimate_batch_size, validate_captured_tensors
from .analysis.probe import ProbeResult
from .analysis.probe_batch import ProbeBatch
from .batch_norm import is_head_small
from .config import AUTO, FULL_BATCH, SplitConfig
from .errors import FullBatchError
from .model_call import ModelCall
from .runners.base import MicroBatchRunner
from .segments.plan import SegmentPlan
from .segments.probe import SegmentProbe
from .segments.runner import SegmentRunner


class CallPlan(NamedTuple):
    """Exactly one of the two is set."""

    probe_result: Optional[ProbeResult] = None  # the call runs in micro-batches
    segments: Optional[SegmentPlan] = None

    @property
    def activation_count(self) -> float:
        """The elements per sample of the largest part that runs in micro-batches."""
        if self.segments:
            return self.segments.memory.largest_split
        return self.probe_result.analysis.activation_count if self.probe_result else 0.0


class StepContext:
    """What the calls of one step have in common.

    Attributes:
        probe_batch: Samples of the latest batch that was checked, if the caller has one.
        has_constant_weights: As in `ForwardTask`.
        is_called_once: Whether the step is known to call one model, once.
        activation_count: The largest `CallPlan.activation_count` so far.
    """

    def __init__(self, runner: MicroBatchRunner, is_differentiated: bool) -> None:
        self.is_differentiated = is_differentiated
        self.probe_batch = ProbeBatch(runner)
        self.has_constant_weights = False
        self.is_called_once = False
        self.activation_count = 0.0


class CallPlanner:
    """Plans the split model itself, or a model inside it that the step calls.

    Attributes:
        plans: By the signature of the call.
    """

    def __init__(self, config: SplitConfig, runner: MicroBatchRunner, model: Model, context: StepContext) -> None:
        self.plans: Dict[Hashable, CallPlan] = {}
        self.checker = CallChecker(config, runner, model, context.is_differentiated)
        self._config = config
        self._runner = runner
        self._context = context
        self._segment_runner = SegmentRunner(config, runner, self.checker, context.is_differentiated)
        # Whether batch_norm="auto" has found a head. Later checks must not change how the model trains.
        self._has_head_by_signature: Dict[Hashable, bool] = {}

    def plan_call(self, call: ModelCall, uses_gradient_caching: bool) -> CallPlan:
        """Run the checks for `call` if they are due. A single pass accepts more calls than gradient caching."""
        signature = call.signature
        plan = self.plans.get(signature)
        if plan is None or plan.probe_result:
            try:
                plan = plan or self._create_plan(call)
                if plan.probe_result and uses_gradient_caching:
                    self.checker.validate_for_caching(call, plan.probe_result)
            except FullBatchError:
                self.checker.dependent_signatures.add(signature)
                plan = self._create_plan(call)
            self.plans[signature] = plan
            self._context.activation_count = max(self._context.activation_count, plan.activation_count)
        return plan

    def run_segments(self, call: ModelCall, plan: SegmentPlan) -> Structure:
        context = self._context
        return self._segment_runner.run(call, plan, context.probe_batch, context.has_constant_weights)

    def repeat_checks(self) -> bool:
        """Have the next calls planned again, and return whether a compiled step has to be traced again."""
        self.plans = {}
        checkers = self.get_checkers()
        old_counts = [len(checker.dependent_signatures) for checker in checkers]
        for checker in checkers:
            checker.repeat_checks(self._context.probe_batch)
        return old_counts != [len(checker.dependent_signatures) for checker in checkers]

    def get_checkers(self) -> List[CallChecker]:
        return [self.checker, *self._segment_runner.get_checkers()]

    def _create_plan(self, call: ModelCall) -> CallPlan:
        context = self._context
        signature = call.signature
        result = None
        if signature not in self.checker.dependent_signatures:
            result = self.checker.check(call, context.probe_batch)
            if not self._select_batch_norms(signature, result):
                return CallPlan(result)

        probe = self._trace_calls(call, is_dependent=result is None)
        plan = CallPlan(result) if result else CallPlan(segments=probe.create_plan([], context.is_called_once))
        batch_norms = self._select_batch_norms(signature, probe if result is None else result)
        if not batch_norms:
            return plan
        segments = probe.create_plan(batch_norms, context.is_called_once)
        if self._config.batch_norm == AUTO and signature not in self._has_head_by_signature:
            self._has_head_by_signature[signature] = self._is_head(call, segments, plan)
        return CallPlan(segments=segments) if self._has_head_by_signature.get(signature, True) else plan

    def _select_batch_norms(self, signature: Hashable, source: Union[ProbeResult, SegmentProbe]) -> List[Layer]:
        """Return the BatchNormalization layers that should see the full batch."""
        config = self._config
        if config.batch_norm == FULL_BATCH:
            return source.training_batch_norms
        may_have_head = config.batch_norm == AUTO and config.exact and self._has_head_by_signature.get(signature, True)
        return source.pointwise_batch_norms if may_have_head else []

    def _is_head(self, call: ModelCall, segments: SegmentPlan, alternative: CallPlan) -> bool:
        """A projection head may be a model of its own, which is small beside the encoder that the step has called."""
        context = self._context
        added_count = segments.memory.peak - (alternative.segments.memory.peak if alternative.segments else 0)
        activation_count = max(alternative.activation_count, context.activation_count)
        batch_size = context.probe_batch.batch_size or estimate_batch_size(call, context.probe_batch)
        return is_head_small(added_count, batch_size, activation_count, self._config.micro_batch_size)

    def _trace_calls(self, call: ModelCall, is_dependent: bool) -> SegmentProbe:
        probe_batch = self._context.probe_batch
        probe = self.checker.create_probe(SegmentProbe, call)
        select_samples = create_sample_selector(self._runner, call, probe_batch)
        batch_size = estimate_batch_size(call, probe_batch)
        self._runner.dry_runner.run_eagerly(
            lambda: probe.trace_calls(select_samples(probe_batch), batch_size, is_dependent)
        )
        validate_captured_tensors(self._runner, call, probe.captured_tensors)
        return probe
