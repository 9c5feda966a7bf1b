"""What `split_batches` has decided for a step, and how that is reported."""

import logging
from typing import NamedTuple, Optional, Sequence, Tuple

from ..framework_types import Model
from .config import MICRO_BATCH, SplitConfig
from .segments.plan import SegmentMemory
from .slicing import BatchPartition, SizeLimits

logger = logging.getLogger("accumshim")

# The values of `SplitPlan.strategy`.
UNSPLIT = "unsplit"
SINGLE_PASS = "single_pass"
GRADIENT_CACHING = "gradient_caching"
FULL_BATCH_SEGMENTS = "full_batch_segments"

_MIN_BATCH_NORM_SIZE = 8  # with fewer samples, the gradient has little in common with the full batch's
_MAX_PRINTED_NAMES = 5
_REPORTER_ATTRIBUTE = "_accumshim_reporter"


class SplitPlan(NamedTuple):
    """How a model trains on a batch. It prints as a table.

    Attributes:
        micro_batch_size: The largest number of samples that run together. None if no batch has been seen yet.
        strategy: "single_pass", "gradient_caching", "full_batch_segments" or "unsplit". None if that depends on a
            batch not seen yet.
        reason: Why it has that strategy.
        full_batch_layers: The names of the layers that need the full batch. Each runs on it, with its neighbors.
        batch_norm_size: The fewest samples that a BatchNormalization layer normalizes over. None without such a layer.
        peak_bytes: The estimated peak memory use. None unless the size is automatic.
        budget_bytes: The memory that the step may use. None unless the size is automatic.
    """

    micro_batch_size: Optional[int]
    strategy: Optional[str]
    reason: str
    full_batch_layers: Tuple[str, ...] = ()
    batch_norm_size: Optional[int] = None
    peak_bytes: Optional[int] = None
    budget_bytes: Optional[int] = None

    def __str__(self) -> str:
        width = max(map(len, self._fields))
        return "\n".join(f"{name:<{width}}  {_format_field(name, value)}" for name, value in zip(self._fields, self))


class StrategyDecision(NamedTuple):
    """What the checks have found for a split step."""

    fallback_reason: Optional[str]  # why it uses gradient caching, or None if it takes a single pass
    has_micro_batch_norm: bool = False  # a BatchNormalization layer trains on micro-batches
    avoids_single_sample: bool = False  # as in `SizeLimits`
    has_full_batch_norm: bool = False
    full_batch_layers: Tuple[str, ...] = ()
    segment_memory: Optional[SegmentMemory] = None  # None without full-batch segments


def describe_full_batch_layers(layer_names: Sequence[str]) -> str:
    first_name, *other_names = layer_names
    if not other_names:
        return f"'{first_name}' needs the full batch"
    others = f"'{other_names[0]}'" if len(other_names) == 1 else f"{len(other_names)} other layers"
    return f"'{first_name}' and {others} need the full batch"


def create_split_plan(config: SplitConfig, decision: StrategyDecision, batch_size: int) -> SplitPlan:
    if decision.fallback_reason:
        strategy = FULL_BATCH_SEGMENTS if decision.full_batch_layers else GRADIENT_CACHING
        reason = decision.fallback_reason
    elif config.weight:
        strategy, reason = SINGLE_PASS, "`weight` is given"
    elif not config.exact:
        strategy, reason = SINGLE_PASS, "exact=False is given"
    else:
        strategy, reason = SINGLE_PASS, "its losses and metrics treat samples separately"
    partition = BatchPartition(batch_size, SizeLimits(config.micro_batch_size, decision.avoids_single_sample))
    batch_norm_size = batch_size if decision.has_full_batch_norm else None
    if decision.has_micro_batch_norm:
        batch_norm_size = partition.min_size
    return SplitPlan(config.micro_batch_size, strategy, reason, decision.full_batch_layers, batch_norm_size)


def create_unsplit_plan(config: SplitConfig, batch_size: int) -> SplitPlan:
    has_batch_norm = config.has_trainable_batch_norm()
    return SplitPlan(batch_size, UNSPLIT, "the batch fits in memory", (), batch_size if has_batch_norm else None)


def describe_plan(model: Model, step_name: str, plan: SplitPlan) -> str:
    if plan.strategy == UNSPLIT:
        description = f"'{model.name}' runs its {step_name} step on all {plan.micro_batch_size} samples."
    else:
        action = "takes a single pass"
        if plan.strategy == GRADIENT_CACHING:
            action = "uses gradient caching" if step_name == "train" else "concatenates the model's outputs"
        elif plan.strategy == FULL_BATCH_SEGMENTS:
            action = "uses full-batch segments"
        description = (
            f"'{model.name}' runs in micro-batches of at most {plan.micro_batch_size} samples. "
            f"Its {step_name} step {action}, because {plan.reason}."
        )
    if plan.peak_bytes is None or plan.budget_bytes is None:
        return description
    peak, budget = _format_bytes(plan.peak_bytes), _format_bytes(plan.budget_bytes)
    return f"{description} Memory use should peak at {peak} of {budget}."


class PlanReporter:
    """Logs the plans of one split model, and prints that of its train step while a verbose `fit` is running.

    Attributes:
        config: The arguments of `split_batches`.
        train_plan: The latest plan of the train step.
    """

    def __init__(self, config: SplitConfig) -> None:
        self.config = config
        self.train_plan: Optional[SplitPlan] = None
        self._is_verbose = False
        self._has_warned = False

    @classmethod
    def install(cls, model: Model, config: Optional[SplitConfig]) -> None:
        """Replace the reporter of `model` by a new one. None only removes it."""
        vars(model).pop(_REPORTER_ATTRIBUTE, None)
        if config is not None:
            vars(model)[_REPORTER_ATTRIBUTE] = cls(config)

    def set_verbose(self, is_verbose: bool) -> None:
        self._is_verbose = is_verbose
        if getattr(self.config.model, "train_function", None) is None:  # the model has been compiled again
            self.train_plan = None
        self._print_train_plan()

    def report(self, step_name: str, plan: SplitPlan, batch_size: int) -> None:
        model = self.config.model
        if step_name != "predict" or plan.peak_bytes is not None:
            logger.info("%s", describe_plan(model, step_name, plan))
        is_short_batch = (
            plan.strategy == UNSPLIT
            and self.train_plan is not None
            and (plan.micro_batch_size or 0) <= (self.train_plan.micro_batch_size or 0)
        )
        if step_name == "train" and not is_short_batch:
            self.train_plan = plan
            self._print_train_plan()
            if plan.batch_norm_size is not None and plan.batch_norm_size < batch_size:
                self.warn_of_small_batch_norm(plan.batch_norm_size)

    def warn_of_small_batch_norm(self, sample_count: int) -> None:
        """Log one warning if BatchNormalization trains on micro-batches of so few samples that its result is poor."""
        if self._has_warned or sample_count >= _MIN_BATCH_NORM_SIZE:
            return
        self._has_warned = True
        config = self.config
        alternatives = ["use larger micro-batches" if config.micro_batch_size else "make more memory available"]
        if not config.keras.is_standalone:
            if config.micro_batch_size or config.batch_norm == MICRO_BATCH:  # otherwise that has not fitted
                alternatives.insert(0, 'pass batch_norm="full_batch"')
            alternatives.append("set trainable=False on those layers")
        logger.warning(
            "BatchNormalization in '%s' normalizes over only %d samples, so it trains very differently from the full "
            "batch. To avoid that, %s, or use GroupNormalization.",
            config.model.name,
            sample_count,
            ", ".join(alternatives),
        )

    def _print_train_plan(self) -> None:
        if self._is_verbose and self.train_plan is not None:
            print("accumshim: " + describe_plan(self.config.model, "train", self.train_plan))


def get_reporter(model: Model) -> Optional[PlanReporter]:
    """Return the reporter of a model that is split, and None for any other."""
    return vars(model).get(_REPORTER_ATTRIBUTE)


def report_plan(model: Model, step_name: str, plan: SplitPlan, batch_size: int) -> None:
    reporter = get_reporter(model)
    if reporter is not None:
        reporter.report(step_name, plan, batch_size)


def _format_field(name: str, value: object) -> str:
    if isinstance(value, tuple):
        omitted_count = len(value) - _MAX_PRINTED_NAMES
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        return ", ".join(value[:_MAX_PRINTED_NAMES]) + suffix or "-"
    if isinstance(value, int) and name.endswith("_bytes"):
        return _format_bytes(value)
    return "-" if value is None else str(value)


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e6:,.0f} MB" if byte_count >= 1e7 else f"{byte_count:,.0f} bytes"
