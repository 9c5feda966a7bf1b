"""A model's train, test or predict step in micro-batches, from TF 2.2 on and on Keras 3."""

import contextlib
import functools
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

from ..framework_types import Metric, Model, Structure
from ..utils.model_inspection import find_overridden_method, get_model_optimizers
from ..utils.patching import patch_functions, skip_autograph
from . import strategy
from .analysis.independence import validate_batch_norm_size
from .analysis.probe import ProbeResult
from .analysis.probe_batch import ProbeBatch, get_batch_size
from .analysis.weight_validation import WeightFunctionValidator, amplify_gradient
from .call_planner import CallPlan, CallPlanner
from .config import SplitConfig
from .errors import SplitError
from .gradient_cache import GradientCache, summarize_calls
from .half_precision import emulate_float16_overflow
from .model_call import ModelCall, ModelFunction
from .model_interception import intercept_outermost_calls
from .plan import StrategyDecision
from .runners.base import Logs, MicroBatchRunner, StepFunction
from .single_pass import SinglePassStep
from .slicing import SizeLimits


class _ProbeFinished(BaseException):
    """Ends a step that was started only to reach the model's inputs. Keras would rewrite any `Exception`."""


class _CheckedCall(NamedTuple):
    planner: CallPlanner
    call: ModelCall

    def get_plan(self) -> CallPlan:
        return self.planner.plans[self.call.signature]


class SplitStep:
    """Replaces one step of a model. It selects its strategy on the first batch.

    Attributes:
        decision: What the latest checks have found.
        trace_version: Increases when the checks find that a trace of the step has become wrong.
    """

    def __init__(
        self, config: SplitConfig, step_name: str, original_step: StepFunction, runner: MicroBatchRunner
    ) -> None:
        self.config = config
        self.step_name = step_name
        self.runner = runner
        self._original_step = original_step
        self.reset()

    def reset(self) -> None:
        """Discard the strategy and the results of the checks."""
        self.decision = StrategyDecision(fallback_reason="the step was called directly")
        self._cache = GradientCache(self.config, self.runner, is_differentiated=self.step_name == "train")
        self._cache.context.has_constant_weights = strategy.find_custom_method(self.config, self.step_name) is None
        self._cache.context.is_called_once = self._cache.context.has_constant_weights
        self._checked_calls: List[_CheckedCall] = []
        self.trace_version = 0
        self._established_reason: Optional[str] = None  # a later batch that passes a test does not refute it
        self._weight_validator: Optional[WeightFunctionValidator] = None

    def create_method(self) -> StepFunction:
        """Return the function to set on the model."""

        def split_step(*arguments: Structure) -> Structure:
            """On JAX, the state comes before the data."""
            if self.decision.fallback_reason:
                return self._run_with_gradient_caching(*arguments)
            return self._run_single_pass(*arguments)

        method: StepFunction = skip_autograph(self.runner.driver.disable_compilation(split_step))
        vars(method)["original_step"] = self._original_step  # for `find_overridden_method`
        return method

    def try_select_strategy(self, batch: Structure) -> bool:
        """Run the checks on a batch, and return False if it has too few samples to show anything.

        Raises:
            SplitError: If the model would train differently in micro-batches.
        """
        config = self.config
        probe_batch = ProbeBatch(self.runner, batch)
        has_checked_samples = self._cache.context.probe_batch.sample_count > 0
        if probe_batch.sample_count < 2 and has_checked_samples:  # no better than the batch before
            return False
        self._checked_calls = []
        run_on_replicas = functools.partial(self.runner.dry_runner.run_on_replicas, config.model)
        if run_on_replicas(lambda: self._cache.repeat_checks(probe_batch)):
            self.trace_version += 1

        if probe_batch.sample_count and self.has_builtin_step:
            run_on_replicas(lambda: self._probe_builtin_step(batch))
        fallback_reason = self._established_reason or self._find_fallback_reason(batch)
        if fallback_reason and probe_batch.batch_size > config.micro_batch_size:
            run_on_replicas(self._plan_checked_calls_for_caching)
        self._update_decision(fallback_reason, [call.get_plan() for call in self._checked_calls])
        if probe_batch.batch_size > config.micro_batch_size:
            self.validate_batch_norm_size()
        if probe_batch.sample_count < 2:
            return False
        self._established_reason = fallback_reason
        return True

    @property
    def has_builtin_step(self) -> bool:
        """Otherwise `decision` is complete only once the step has run or been traced."""
        return find_overridden_method(self.config.model, self.step_name + "_step") is None

    def validate_batch_norm_size(self) -> None:
        for result in self._get_probe_results():
            validate_batch_norm_size(self.config, result.pointwise_batch_norms)

    def _find_fallback_reason(self, batch: Structure) -> Optional[str]:
        runtime_reason = self.runner.get_fallback_reason() or self._get_segment_reason()
        if not runtime_reason and not self._cache.context.probe_batch.has_one_batch_size:
            runtime_reason = "the batch's tensors differ in length"
        results = self._get_probe_results()
        output_traits = results[0].get_output_traits() if results else None
        return strategy.find_fallback_reason(
            self.config, self.step_name, output_traits, lambda: self._verify_weight(batch), runtime_reason
        )

    def _get_segment_reason(self) -> Optional[str]:
        return summarize_calls(None, [call.get_plan() for call in self._checked_calls]).fallback_reason

    def _get_probe_results(self) -> List[ProbeResult]:
        """Return those of the checked calls that run in micro-batches as a whole."""
        return list(filter(None, (call.get_plan().probe_result for call in self._checked_calls)))

    def _plan_checked_calls_for_caching(self) -> None:
        for planner, call in self._checked_calls:
            planner.plan_call(call, uses_gradient_caching=True)

    def needs_repeated_checks(self) -> bool:
        """Return whether later batches may show what the checks have not."""
        if not self.config.exact:
            return False
        is_eager = self.runner.keras.framework == "torch" or bool(self.config.model.run_eagerly)
        relies_on_weight = self.config.weight is not None and not self.decision.fallback_reason
        return is_eager or relies_on_weight or self._cache.has_unproved_calls()

    @skip_autograph
    def run_unsplit_with_checks(self, *arguments: Structure) -> Structure:
        """Run the original step, and check each model that it calls. The caller must undo its effects."""
        self._cache.context.probe_batch.set_traced_batch(arguments[-1])
        call_plans: List[CallPlan] = []

        def plan_and_run_call(
            model: Model, function: ModelFunction, args: Sequence[object], kwargs: Dict[str, object]
        ) -> Structure:
            call = self._check_call(model, function, args, kwargs, uses_gradient_caching=True)
            if call.inputs:
                call_plans.append(self._cache.get_planner(call.model).plans[call.signature])
            return call.run_unsplit()

        with intercept_outermost_calls(self.config, self.runner, plan_and_run_call):
            result = self._get_converted_step()(*arguments)
        self._validate_model_was_called(bool(call_plans))
        self._update_decision(self.decision.fallback_reason, call_plans)
        return result

    def repeat_unproved_checks(self) -> None:
        """After `run_unsplit_with_checks`, have the differential test see the samples of the real step."""
        if self._cache.has_unproved_calls() and self.runner.keras.framework == "torch":
            self._cache.repeat_checks(self._cache.context.probe_batch)

    def _update_decision(self, fallback_reason: Optional[str], call_plans: List[CallPlan]) -> None:
        if call_plans:
            self.decision = summarize_calls(fallback_reason, call_plans)
        elif not (fallback_reason and self.decision.full_batch_layers):  # a custom step's calls are still those
            is_training = self.step_name == "train"
            self.decision = StrategyDecision(fallback_reason, is_training and self.config.has_trainable_batch_norm())

    def _get_converted_step(self) -> StepFunction:
        return self.runner.convert_with_autograph(self._original_step)

    def _run_original_step(self, data: Structure) -> Structure:
        step = self.runner.dry_runner.bind_state(self.config.model, self.step_name, self._get_converted_step())
        return step(data)

    def _check_call(
        self,
        model: Model,
        function: ModelFunction,
        args: Sequence[object],
        kwargs: Dict[str, object],
        uses_gradient_caching: bool = False,
    ) -> ModelCall:
        planner = self._cache.get_planner(model)
        call = planner.checker.create_call(function, args, kwargs)
        if call.inputs:
            call.broadcast_scalars(get_batch_size(self.runner, call.inputs))
            plan = planner.plan_call(call, uses_gradient_caching)
            if not any(plan is checked_call.get_plan() for checked_call in self._checked_calls):
                self._checked_calls.append(_CheckedCall(planner, call))
        return call

    def _check_and_run_call(self, *arguments: Any) -> Structure:
        return self._check_call(*arguments).run_unsplit()

    def _probe_builtin_step(self, batch: Structure) -> None:
        """Keras' own step changes nothing before it calls the model, so it can be stopped there."""

        def probe_and_stop(*arguments: Any) -> None:
            try:
                self._check_call(*arguments)
            except SplitError as error:
                raise _ProbeFinished from error
            raise _ProbeFinished from None

        probe_batch = self._cache.context.probe_batch
        if probe_batch.has_one_batch_size:
            batch = probe_batch.select_samples(batch, range(probe_batch.sample_count))
        try:
            with intercept_outermost_calls(self.config, self.runner, probe_and_stop):
                self._run_original_step(batch)
        except _ProbeFinished as signal:
            error = signal.__cause__
            if error is not None:
                raise error from error.__cause__

    def _verify_weight(self, batch: Structure) -> Optional[str]:
        config = self.config
        runner = self.runner
        if not self._cache.context.probe_batch.sample_count:
            return None
        existing_metrics: List[Metric] = list(config.model.metrics)

        def run_step(data: Structure, gradient_scale: float) -> Structure:
            def check_and_amplify(*arguments: Any) -> Structure:
                return amplify_gradient(runner, self._check_and_run_call(*arguments), gradient_scale)

            self._cache.context.probe_batch.set_traced_batch(data)
            with intercept_outermost_calls(config, runner, check_and_amplify):
                return self._run_original_step(data)

        def verify_on_replica() -> Optional[str]:
            validator = self._weight_validator
            if validator is None:
                validator = WeightFunctionValidator(config, runner, run_step, self.step_name == "train")
                if runner.keras.framework == "jax":  # so that it is compiled only once
                    self._weight_validator = validator
            return validator.verify(self._cache.context.probe_batch, batch, existing_metrics)

        try:
            fallback_reason: Optional[str] = runner.dry_runner.run_on_replicas(config.model, verify_on_replica)
        except SplitError:
            if not self._get_segment_reason():  # a custom step has checked its calls only now
                raise
            fallback_reason = None
        has_nonlinear_gradient = any(result.analysis.has_nonlinear_gradient for result in self._get_probe_results())
        nonlinear_reason = strategy.NONLINEAR_GRADIENT_REASON if has_nonlinear_gradient else None
        return self._get_segment_reason() or fallback_reason or nonlinear_reason

    def _run_single_pass(self, *arguments: Structure) -> Structure:
        *state, batch = arguments
        limits = SizeLimits(self.config.micro_batch_size, self.decision.avoids_single_sample)

        def create_pass(step: Callable[[Structure], Logs]) -> SinglePassStep:
            return SinglePassStep(self.config, self.runner, self.step_name, step, batch, limits)

        return self.runner.run_single_pass(self.config.model, create_pass, self._get_converted_step(), *state)

    def _validate_model_was_called(self, was_called: bool) -> None:
        if not was_called:
            raise SplitError(
                f"Nothing would be split: {self.step_name}_step calls neither the model nor a model inside it. "
                "Put the layers that it calls into `call` or into a keras.Model."
            )

    def _run_with_gradient_caching(self, *arguments: Structure) -> Structure:
        config = self.config
        call_plans: List[Optional[CallPlan]] = []

        def validate_and_apply(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
            self._validate_model_was_called(bool(call_plans))
            return original(*args, **kwargs)

        self._cache.context.probe_batch.set_traced_batch(arguments[-1])
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._cache.split_calls(call_plans))
            stack.enter_context(emulate_float16_overflow(config, self.runner.buffer_ops))
            for optimizer in get_model_optimizers(config.model):
                method_name = "apply" if hasattr(optimizer, "apply") else "apply_gradients"
                stack.enter_context(patch_functions(optimizer, **{method_name: validate_and_apply}))
            result = self._get_converted_step()(*arguments)
        self._validate_model_was_called(bool(call_plans))
        self._cache.context.probe_batch.set_traced_batch(None)
        if any(call_plans):
            self._update_decision(self.decision.fallback_reason, list(filter(None, call_plans)))
        return result
