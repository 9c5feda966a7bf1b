"""Installs split steps and their functions on a model, from TF 2.2 on and on Keras 3.

Everything is set on the instance through `vars`, bypassing Keras' attribute tracking, so that no saved file has it.
"""

import functools
import weakref
from typing import Any, Callable, Dict, Hashable, List, Optional, Tuple

from ..framework_types import Model, Shape, Structure
from ..training.models import prepare_model
from ..utils.model_inspection import find_overridden_method
from ..utils.patching import patch_attributes
from .analysis.readers import create_memory_estimator
from .analysis.schedule import CheckSchedule
from .analysis.size_selection import BatchShape
from .auto_size import AutoSizedFunction
from .config import STEP_NAMES, SplitConfig
from .plan import SplitPlan, StrategyDecision, create_split_plan, report_plan
from .planning import select_plan
from .runners import create_runner
from .runners.base import StepFunction
from .step import SplitStep

_UNINSTALL_ATTRIBUTE = "_accumshim_uninstall"

# Keras' `train_function`, `test_function` or `predict_function`. On JAX, the state comes before the batches.
StepLoopFunction = Callable[..., Structure]


def install_split_steps(model: Model, config: Optional[SplitConfig]) -> None:
    """Replace an earlier split of `model`, if there is one, by that of `config`. None only removes it."""
    attributes = vars(model)
    if _UNINSTALL_ATTRIBUTE in attributes:
        attributes.pop(_UNINSTALL_ATTRIBUTE)()

    if config is not None:
        overrides = _create_overrides(config)
        previous_values = {name: attributes[name] for name in overrides if name in attributes}

        def uninstall() -> None:
            for name in overrides:
                del attributes[name]
            attributes.update(previous_values)

        attributes.update(overrides)
        attributes[_UNINSTALL_ATTRIBUTE] = uninstall

    for step_name in STEP_NAMES:
        was_built = attributes.get(step_name + "_function") is not None
        attributes[step_name + "_function"] = None
        if was_built:  # a running `fit` reads the attribute for each batch
            getattr(model, f"make_{step_name}_function")()


def _create_overrides(config: SplitConfig) -> Dict[str, Callable[..., Structure]]:
    model = config.model
    overrides: Dict[str, Callable[..., Structure]] = {}
    overrides.update(create_runner(config.keras).driver.get_build_overrides(model, config.micro_batch_size or 2))
    for step_name in STEP_NAMES:
        original_step = getattr(model, step_name + "_step")
        make_original = getattr(model, f"make_{step_name}_function")
        wrap_function: Callable[[StepLoopFunction], StepLoopFunction]
        if config.micro_batch_size:
            step = SplitStep(config, step_name, original_step, create_runner(config.keras))
            overrides[step_name + "_step"] = method = step.create_method()
            wrap_function = functools.partial(CheckedStepFunction, step, method, make_original)
        else:
            wrap_function = functools.partial(AutoSizedStepFunction, config, step_name, original_step, make_original)
        overrides[f"make_{step_name}_function"] = _wrap_make_function(config, step_name, make_original, wrap_function)
    return overrides


def _wrap_make_function(
    config: SplitConfig,
    step_name: str,
    make_original: Callable[..., object],
    wrap_function: Callable[[StepLoopFunction], StepLoopFunction],
) -> Callable[..., StepLoopFunction]:
    model = config.model
    attribute_name = step_name + "_function"

    def make_function(*args: Any, **kwargs: Any) -> StepLoopFunction:
        prepare_model(model, config.keras)  # an accumulator may have been assigned since the function was made
        previous_function = getattr(model, attribute_name, None)
        if previous_function is None:
            config.validate()
        make_original(*args, **kwargs)
        function: StepLoopFunction = getattr(model, attribute_name)
        if function is not previous_function:
            function = vars(model)[attribute_name] = wrap_function(function)
        return function

    return make_function


def find_step_plan(config: SplitConfig, *arguments: Structure) -> SplitPlan:
    """Return the plan of the train step for the arguments of Keras' `train_function`."""
    *state, batches = arguments
    model = config.model
    original_step = getattr(model.train_step, "original_step", model.train_step)
    estimator = create_memory_estimator(config, "train", original_step)
    driver = estimator.runner.driver

    def check_step(sized_config: SplitConfig) -> StrategyDecision:
        step = SplitStep(sized_config, "train", original_step, estimator.runner)
        step.try_select_strategy(batch)
        _check_custom_step(step, batch)
        step.validate_batch_norm_size()
        return step.decision

    with driver.track_state(model, *state):
        batch, _ = driver.prefetch_first_batch(model, batches)
        batch_shape = BatchShape.from_shapes(*driver.get_batch_shapes(batch))
        return select_plan(estimator, batch_shape, batch, check_step)


def _check_custom_step(step: SplitStep, batch: Structure) -> None:
    """Complete the decision for a step whose calls are known only once it runs. An estimator undoes its effects."""
    has_custom_calls = not step.has_builtin_step or find_overridden_method(step.config.model, "compute_loss")
    if step.decision.fallback_reason and has_custom_calls:
        estimator = create_memory_estimator(step.config, step.step_name, step.run_unsplit_with_checks)
        estimator.runner.driver = step.runner.driver
        estimator.compute_profile(batch, step.runner.driver.get_batch_shapes(batch).batch_size)
        step.repeat_unproved_checks()


class CheckedStepFunction:
    """One of a model's functions for one micro-batch size. It runs the checks on concrete data, when they are due.

    Args:
        step: The split step.
        method: The result of its `create_method`.
        make_original: Keras' `make_train_function` or its equivalent.
        function: What `make_original` has made of `method`, if it has been called.
    """

    def __init__(
        self,
        step: SplitStep,
        method: StepFunction,
        make_original: Callable[[], object],
        function: Optional[StepLoopFunction] = None,
    ) -> None:
        step.reset()
        self._step = step
        self._method = method
        self._make_original = make_original
        self._function = function
        self._schedule = CheckSchedule()
        self._trace_key: Optional[Hashable] = None  # of the strategy with which the function has been traced
        self._has_checked_next_batch = False
        self._reported_reason: Optional[Tuple[Optional[str]]] = None

    def check_first_batch(self, batch: Structure) -> StrategyDecision:
        """Run the checks for the batch of the next call. The caller reports the plan."""
        self._has_checked_next_batch = self._step.try_select_strategy(batch)
        _check_custom_step(self._step, batch)
        self._discard_outdated_trace()
        self._reported_reason = (self._step.decision.fallback_reason,)
        return self._step.decision

    def __call__(self, *arguments: Structure) -> Structure:
        *state, batches = arguments
        step = self._step
        model = step.config.model
        driver = step.runner.driver
        with driver.track_state(model, *state):
            if not self._schedule.count_step():
                return self._run(*arguments)
            is_conclusive, self._has_checked_next_batch = self._has_checked_next_batch, False
            batch_size = 0
            if not is_conclusive:
                batch, restore_iterator = driver.prefetch_first_batch(model, batches)
                is_conclusive = step.try_select_strategy(batch)
                self._discard_outdated_trace()
                batch_size = driver.get_batch_shapes(batch).batch_size
                del batch
                batches = restore_iterator()
            if is_conclusive and step.has_builtin_step:  # before the step, which may run out of memory
                self._report_plan(batch_size)
            result = self._run(*state, batches)
        if is_conclusive:  # a custom step has checked its calls only now
            self._report_plan(batch_size)
            self._schedule.record_checks(step.config.get_layers(), step.needs_repeated_checks())
        return result

    def _discard_outdated_trace(self) -> None:
        step = self._step
        trace_key = (step.decision.fallback_reason is None, step.trace_version)
        if self._trace_key not in (None, trace_key):
            self._function = None
            self._method = step.create_method()  # JAX caches a trace by the identity of its function
        self._trace_key = trace_key

    def _report_plan(self, batch_size: int) -> None:
        step = self._step
        reason = (step.decision.fallback_reason,)
        if batch_size and reason != self._reported_reason:
            plan = create_split_plan(step.config, step.decision, batch_size)
            report_plan(step.config.model, step.step_name, plan, batch_size)
            self._reported_reason = reason

    def _run(self, *arguments: Structure) -> Structure:
        model = self._step.config.model
        step_name = self._step.step_name
        if self._function is not None and vars(model).get(step_name + "_step") is self._method:
            return self._function(*arguments)
        with patch_attributes(model, **{step_name + "_step": self._method}):  # tf.keras reads it as it traces
            if self._function is None:
                with patch_attributes(model, **{step_name + "_function": None}):
                    self._make_original()
                    self._function = vars(model)[step_name + "_function"]
            return self._function(*arguments)


class AutoSizedStepFunction(AutoSizedFunction):
    """Replaces one of a model's functions if the micro-batch size is automatic.

    Args:
        config: The arguments of `split_batches`.
        step_name: "train", "test" or "predict".
        original_step: The model's step.
        make_original: Keras' `make_train_function` or its equivalent.
        unsplit_function: What `make_original` has made of `original_step`.
    """

    def __init__(
        self,
        config: SplitConfig,
        step_name: str,
        original_step: StepFunction,
        make_original: Callable[[], object],
        unsplit_function: StepLoopFunction,
    ) -> None:
        estimator = create_memory_estimator(config, step_name, original_step)
        super().__init__(config, step_name, estimator)
        self._runner = estimator.runner
        self._original_step = original_step
        self._make_original = make_original
        self._unsplit_function = unsplit_function
        self._variants: Dict[int, CheckedStepFunction] = {}
        # Shortcuts for batches that are known to fit: a weak reference to their iterator, and their latest shapes.
        self._get_fitting_iterator: Callable[[], object] = lambda: None
        self._fitting_shapes: Optional[List[Optional[Shape]]] = None

    def prepare_function(self, sized_config: SplitConfig, data: Structure) -> StrategyDecision:
        step = SplitStep(sized_config, self.step_name, self._original_step, self._runner)
        function = self._variants[sized_config.micro_batch_size] = CheckedStepFunction(
            step, step.create_method(), self._make_original
        )
        return function.check_first_batch(data)

    def __call__(self, *arguments: Structure) -> Structure:
        *state, batches = arguments
        model = self.config.model
        driver = self._runner.driver
        if self._get_fitting_iterator() is batches:
            return self._unsplit_function(*arguments)
        self._get_fitting_iterator = lambda: None
        static_shapes = driver.get_static_shapes(batches)
        if static_shapes and self.is_known_to_fit(BatchShape.from_shapes(*static_shapes)):
            self._fitting_shapes = None
            self._get_fitting_iterator = weakref.ref(batches)
            self.publish_size(BatchShape.from_shapes(*static_shapes), None)
            return self._unsplit_function(*arguments)

        batch, restore_iterator = driver.prefetch_first_batch(model, batches)
        leaves = self._runner.tree.flatten(batch)
        shapes = [getattr(leaf, "shape", None) for leaf in leaves]
        if shapes == self._fitting_shapes:
            return self._unsplit_function(*state, restore_iterator())
        self._fitting_shapes = None  # the shortcuts do not update `model.micro_batch_size`

        def run_with_size(micro_batch_size: Optional[int]) -> Structure:
            if micro_batch_size is None:
                return self._unsplit_function(*state, restore_iterator())
            return self._variants[micro_batch_size](*state, restore_iterator())

        with driver.track_state(model, *state):
            batch_shape = BatchShape.from_shapes(*driver.get_batch_shapes(batch))
            result = self.run(batch_shape, batch, run_with_size)
        if self.is_known_to_fit(batch_shape):
            if driver.has_static_sample_shapes(batches):
                self._get_fitting_iterator = weakref.ref(batches)
            if all(self._runner.ops.is_dense(leaf) for leaf in leaves):  # a ragged tensor's shape hides its size
                self._fitting_shapes = shapes
        return result
