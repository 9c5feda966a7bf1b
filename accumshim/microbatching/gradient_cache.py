"""Gradient caching: the step runs once, on the full batch, and only its model calls are split."""

import contextlib
from typing import Any, ContextManager, Dict, Iterator, List, Optional, Sequence

from ..framework_types import Model, Structure
from ..utils.patching import skip_autograph
from .analysis.independence import validate_batch_norm_size
from .analysis.probe_batch import ProbeBatch, get_batch_size
from .analysis.schedule import CheckSchedule
from .cached_forward import CachedForward
from .call_planner import CallPlan, CallPlanner, StepContext
from .config import SplitConfig
from .model_call import ModelFunction
from .model_interception import intercept_outermost_calls
from .plan import PlanReporter, StrategyDecision, create_split_plan, describe_full_batch_layers
from .runners import create_runner
from .runners.base import MicroBatchRunner
from .segments.plan import SegmentMemory


class GradientCache:
    """Splits the calls of a model and of the models inside it."""

    def __init__(self, config: SplitConfig, runner: MicroBatchRunner, is_differentiated: bool) -> None:
        self.context = StepContext(runner, is_differentiated)
        self.latest_batch_size = 0  # of a call that was split, or 0 if that is not static
        self._config = config
        self._runner = runner
        self._planners_by_model_id: Dict[int, CallPlanner] = {}

    def get_planner(self, model: Model) -> CallPlanner:
        if id(model) not in self._planners_by_model_id:
            self._planners_by_model_id[id(model)] = CallPlanner(self._config, self._runner, model, self.context)
        return self._planners_by_model_id[id(model)]

    def repeat_checks(self, probe_batch: ProbeBatch) -> bool:
        """Check all calls again, with `probe_batch` in place of traced tensors. Returns whether a trace is outdated."""
        self.context.probe_batch = probe_batch
        outdated_flags = [planner.repeat_checks() for planner in self._planners_by_model_id.values()]
        return any(outdated_flags)

    def has_unproved_calls(self) -> bool:
        checkers = [checker for planner in self._planners_by_model_id.values() for checker in planner.get_checkers()]
        return any(result.analysis.unproved_reason for checker in checkers for result in checker.results.values())

    def split_calls(self, call_plans: List[Optional[CallPlan]]) -> ContextManager[None]:
        """Return a context in which the outermost model calls run in micro-batches.

        Args:
            call_plans: Receives the plan of each call on a batch, or None if that call is not split.
        """
        config = self._config
        runner = self._runner

        def split_call(
            model: Model, function: ModelFunction, args: Sequence[object], kwargs: Dict[str, object]
        ) -> Structure:
            planner = self.get_planner(model)
            call = planner.checker.create_call(function, args, kwargs)
            if not call.inputs:
                return call.run_unsplit()
            call_plans.append(None)
            batch_size = get_batch_size(runner, call.inputs)
            is_one_micro_batch = runner.ops.is_concrete(batch_size) and batch_size <= config.micro_batch_size
            if is_one_micro_batch:
                return call.run_unsplit()

            self.latest_batch_size = batch_size if isinstance(batch_size, int) else 0
            call.broadcast_scalars(batch_size)
            if not runner.can_recompute(model, call.inputs + call.attribute_tensors):
                return call.run_unsplit()
            call_plans[-1] = plan = planner.plan_call(call, uses_gradient_caching=True)
            if plan.segments:
                return planner.run_segments(call, plan.segments)
            assert plan.probe_result is not None
            planner.checker.validate_no_leaks(call)
            validate_batch_norm_size(config, plan.probe_result.pointwise_batch_norms)
            forward = CachedForward(runner, call, plan.probe_result)
            return forward.run(call, batch_size, config.micro_batch_size, self.context.has_constant_weights)

        return intercept_outermost_calls(config, runner, split_call)


def summarize_calls(fallback_reason: Optional[str], call_plans: Sequence[CallPlan]) -> StrategyDecision:
    """Return the decision for a step that makes calls with these plans."""
    results = [plan.probe_result for plan in call_plans if plan.probe_result]
    segment_plans = [plan.segments for plan in call_plans if plan.segments]
    layer_names = tuple(dict.fromkeys(name for plan in segment_plans for name in plan.full_batch_layers))
    memory = None
    if segment_plans:
        fallback_reason = describe_full_batch_layers(layer_names)
        # A model that is split as a whole is one more segment.
        split_counts = [plan.activation_count for plan in call_plans if not plan.segments]
        memory = SegmentMemory.combine([plan.memory for plan in segment_plans], split_counts)
    return StrategyDecision(
        fallback_reason,
        has_micro_batch_norm=(
            any(result.training_batch_norms for result in results)
            or any(plan.has_micro_batch_norm for plan in segment_plans)
        ),
        avoids_single_sample=any(result.pointwise_batch_norms for result in results),
        has_full_batch_norm=any(plan.has_full_batch_norm for plan in segment_plans),
        full_batch_layers=layer_names,
        segment_memory=memory,
    )


class MicroBatchedModel:
    """What `in_pieces` returns."""

    def __init__(self, config: SplitConfig) -> None:
        self._config = config
        self._cache = GradientCache(config, create_runner(config.keras), is_differentiated=True)
        self._schedule = CheckSchedule()
        self._reporter = PlanReporter(config)
        skip_autograph(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Structure:
        """Call the model with these arguments."""
        with self._split_calls():
            return self._config.model(*args, **kwargs)

    @skip_autograph
    def stateless_call(self, *args: Any, **kwargs: Any) -> Structure:
        """Call the model's `stateless_call` with these arguments, as `jax.grad` needs."""
        with self._split_calls():
            return self._config.model.stateless_call(*args, **kwargs)

    @contextlib.contextmanager
    def _split_calls(self) -> Iterator[None]:
        """A compiled loop runs this only when it is traced, so its checks are repeated only then."""
        are_checks_due = self._schedule.count_step()
        if are_checks_due:
            self._cache.repeat_checks(self._cache.context.probe_batch)
        call_plans: List[Optional[CallPlan]] = []
        with self._cache.split_calls(call_plans):
            yield
        if are_checks_due:
            decision = summarize_calls("it runs under in_pieces", list(filter(None, call_plans)))
            if decision.has_micro_batch_norm:
                batch_size = self._cache.latest_batch_size or self._config.micro_batch_size
                plan = create_split_plan(self._config, decision, batch_size)
                self._reporter.warn_of_small_batch_norm(plan.batch_norm_size or batch_size)
            self._schedule.record_checks(self._config.get_layers(), must_repeat=True)
