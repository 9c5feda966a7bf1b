"""Finds the plan of a train step for one batch, without training on it."""

from typing import Callable, Dict, List

from ..framework_types import Model, Structure
from ..utils.patching import patch_attributes
from .analysis.memory_estimator import MemoryEstimator
from .analysis.size_selection import BatchShape
from .auto_size import StepSizer
from .config import SplitConfig
from .host_random import fork_host_random
from .plan import UNSPLIT, SplitPlan, StrategyDecision, create_split_plan

# Takes the arguments of Keras' `train_function`.
PlanFunction = Callable[..., SplitPlan]


class _PlanFound(BaseException):
    """Ends `train_on_batch` once it has converted the data. Keras would rewrite any `Exception`."""


def plan_batch(model: Model, plan_function: PlanFunction, x: Structure, y: Structure) -> SplitPlan:
    """Have `train_on_batch`, which converts the data differently on each Keras, call `plan_function` and stop."""
    plans: List[SplitPlan] = []

    def plan_and_stop(*arguments: Structure) -> None:
        plans.append(plan_function(*arguments))
        raise _PlanFound

    make_function_name = "make_train_function" if hasattr(model, "make_train_function") else "_make_train_function"
    overrides: Dict[str, object] = {
        "train_function": plan_and_stop,
        make_function_name: lambda *args, **kwargs: plan_and_stop,
    }
    if hasattr(model, "reset_metrics"):  # a callback may ask for the plan in the middle of an epoch
        overrides["reset_metrics"] = lambda: None
    if "_jax_state_synced" in vars(model):
        # On JAX, `train_on_batch` passes one batch whatever `steps_per_execution` is, and marks the variables as stale.
        overrides.update(steps_per_execution=1, _jax_state_synced=model._jax_state_synced)
    try:
        with patch_attributes(model, **overrides), fork_host_random():
            model.train_on_batch(x, y)
    except _PlanFound:
        pass
    return plans[0]


def select_plan(
    estimator: MemoryEstimator,
    batch_shape: BatchShape,
    batch: Structure,
    check_step: Callable[[SplitConfig], StrategyDecision],
) -> SplitPlan:
    """Select the size as training would, and call `check_step` with it, or with another if the batch fits."""
    config = estimator.config
    batch_size = batch_shape.batch_size
    if config.micro_batch_size:
        return create_split_plan(config, check_step(config), batch_size)

    sizer = StepSizer(estimator, lambda sized_config, _: check_step(sized_config))
    plan = sizer.select_and_prepare(batch_shape, batch).plan
    assert plan is not None
    if plan.strategy != UNSPLIT:
        return plan
    sized_config = config._replace(micro_batch_size=max(batch_size // 2, 2))
    alternative = create_split_plan(sized_config, check_step(sized_config), batch_size)
    note = f"With less memory, the strategy would be {alternative.strategy}, because {alternative.reason}"
    return plan._replace(reason=f"{plan.reason}. {note}")
