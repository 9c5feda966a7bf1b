"""Runs a step with an automatic micro-batch size, and retries a batch that runs out of memory."""

import abc
import logging
from typing import Callable, Dict, List, NamedTuple, Optional

from ..framework_types import Structure
from .analysis.memory_estimator import MemoryEstimator, RestoreState
from .analysis.size_selection import BatchShape, SampleShapes, SizeDecision, SizeSelector, SplitOverhead
from .config import AUTO, FULL_BATCH, MICRO_BATCH, SplitConfig
from .plan import SplitPlan, StrategyDecision, create_split_plan, create_unsplit_plan, report_plan
from .strategy import get_static_fallback_reason

logger = logging.getLogger("accumshim")


class SizedStep(NamedTuple):
    size_decision: SizeDecision
    plan: Optional[SplitPlan]  # None if that size has been prepared before


class StepSizer:
    """Selects a size and checks the step with it, until the estimate includes all that the checks have found.

    With batch_norm="auto", BatchNormalization sees the full batch until that has once not fitted, then only in a
    head, and then nowhere.

    Args:
        estimator: That of the step.
        prepare_step: Checks the step with the size and the options of a config, on a batch.
    """

    def __init__(
        self, estimator: MemoryEstimator, prepare_step: Callable[[SplitConfig, Structure], StrategyDecision]
    ) -> None:
        self.selector = SizeSelector(estimator)
        self._estimator = estimator
        self._prepare_step = prepare_step
        config = estimator.config
        self._batch_norm_modes = [config.batch_norm]  # the first is in use
        if config.batch_norm == AUTO and config.exact and estimator.step_name == "train":
            self._batch_norm_modes = [FULL_BATCH, AUTO, MICRO_BATCH]
            if config.keras.is_standalone:
                self._batch_norm_modes.remove(FULL_BATCH)
        self._reset()

    def select_and_prepare(self, batch_shape: BatchShape, data: Structure) -> SizedStep:
        """Raises a MemoryError if no size fits."""
        while True:
            decision = self._try_select_size(batch_shape, data)
            if decision is None:
                continue
            size = decision.micro_batch_size
            if size in self._reported_sizes:
                return SizedStep(decision, None)
            if size is None:
                plan = create_unsplit_plan(self._get_config(), batch_shape.batch_size)
            elif size in self._strategies:
                plan = create_split_plan(self._get_config(size), self._strategies[size], batch_shape.batch_size)
            else:
                self._try_prepare(batch_shape, data, size)
                continue
            self._reported_sizes.append(size)
            budget_bytes = int(self.selector.memory_budget)
            return SizedStep(decision, plan._replace(peak_bytes=int(decision.peak_bytes), budget_bytes=budget_bytes))

    def reduce_memory(self, batch_shape: BatchShape, failed_size: int) -> None:
        """Select less from now on, because a step with `failed_size` samples has run out of memory."""
        logger.warning(
            "'%s' ran out of memory with %d samples. Retrying the batch with smaller micro-batches.",
            self._estimator.model.name,
            failed_size,
        )
        strategy = self._strategies.get(failed_size)
        if strategy and strategy.has_full_batch_norm:
            self._try_next_batch_norm_mode()
        self.selector.limit_size(batch_shape, failed_size // 2)

    def _reset(self) -> None:
        self._strategies: Dict[int, StrategyDecision] = {}  # by prepared size
        self._reported_sizes: List[Optional[int]] = []
        fallback_reason = get_static_fallback_reason(self._get_config(), self._estimator.step_name)
        self._overhead = SplitOverhead(concatenates_outputs=fallback_reason is not None)

    def _get_config(self, micro_batch_size: int = 0) -> SplitConfig:
        return self._estimator.config._replace(micro_batch_size=micro_batch_size, batch_norm=self._batch_norm_modes[0])

    def _try_next_batch_norm_mode(self) -> bool:
        """Give fewer BatchNormalization layers the full batch, and return whether that is possible."""
        if len(self._batch_norm_modes) == 1 or not self._estimator.config.has_trainable_batch_norm():
            return False
        del self._batch_norm_modes[0]
        self._reset()
        return True

    def _try_select_size(self, batch_shape: BatchShape, data: Structure) -> Optional[SizeDecision]:
        """Return None if the selection has to start again with other options."""
        try:
            return self.selector.select_size(batch_shape, data, self._overhead, list(self._strategies))
        except MemoryError:
            if not self._try_next_batch_norm_mode():
                raise
            return None

    def _try_prepare(self, batch_shape: BatchShape, data: Structure, size: int) -> None:
        estimator = self._estimator
        try:
            strategy = self._strategies[size] = self._prepare_step(self._get_config(size), data)
        except Exception as error:  # the checks run up to one micro-batch, and change nothing
            if size == 1 or estimator.is_multi_process() or not estimator.is_out_of_memory_error(error):
                raise
            self.reduce_memory(batch_shape, size)
            return
        concatenates_outputs = self._overhead.concatenates_outputs or strategy.fallback_reason is not None
        self._overhead = SplitOverhead(concatenates_outputs, strategy.segment_memory)


class _SizedBatch(NamedTuple):
    batch_size: int
    micro_batch_size: int


class AutoSizedFunction(abc.ABC):
    """Replaces a model's `train_function`, `test_function` or `predict_function`.

    It runs each batch with the size that was selected for its shape, and retries with at most half that size if the
    step runs out of memory. The size None stands for the unsplit step.
    """

    def __init__(self, config: SplitConfig, step_name: str, estimator: MemoryEstimator) -> None:
        self.config = config
        self.step_name = step_name
        self._estimator = estimator
        self._sizer = StepSizer(estimator, self.prepare_function)
        self._decisions: Dict[BatchShape, SizeDecision] = {}
        self._largest_batches: Dict[SampleShapes, _SizedBatch] = {}

    @abc.abstractmethod
    def prepare_function(self, sized_config: SplitConfig, data: Structure) -> StrategyDecision:
        """Create the split function for the size of `sized_config`, and check it on `data`."""

    def is_known_to_fit(self, batch_shape: BatchShape) -> bool:
        """Return whether such a batch has run unsplit with ample free memory, and needs no other process's decision."""
        decision = self._decisions.get(batch_shape)
        if decision is None or decision.micro_batch_size is not None:
            return False
        return decision.has_headroom and not self._estimator.is_multi_process()

    def run(
        self, batch_shape: BatchShape, data: Structure, run_with_size: Callable[[Optional[int]], Structure]
    ) -> Structure:
        """Select and prepare a size for the batch `data`, and return the result of `run_with_size` for it.

        Raises:
            MemoryError: If no size fits in the memory budget.
        """
        is_single_process = not self._estimator.is_multi_process()
        needs_snapshot = is_single_process and not self.is_known_to_fit(batch_shape)
        while True:
            decision = self._get_cached_decision(batch_shape) if is_single_process else None
            if decision is None:
                decision = self._select_and_prepare(batch_shape, data)
            self.publish_size(batch_shape, decision.micro_batch_size)
            restore_state = self._estimator.snapshot_state() if needs_snapshot else None
            try:
                return run_with_size(decision.micro_batch_size)
            except Exception as error:
                failed_size = min(decision.micro_batch_size or batch_shape.batch_size, batch_shape.batch_size)
                if not self._try_to_recover(error, failed_size, restore_state):
                    raise
            self._decisions.clear()
            self._sizer.reduce_memory(batch_shape, failed_size)

    def _try_to_recover(self, error: Exception, failed_size: int, restore_state: Optional[RestoreState]) -> bool:
        """Undo the failed step if a smaller size can help, and return whether the batch can be retried."""
        if restore_state is None or failed_size <= 1:
            return False
        return self._estimator.is_out_of_memory_error(error) and restore_state()

    def _get_cached_decision(self, batch_shape: BatchShape) -> Optional[SizeDecision]:
        if batch_shape in self._decisions:
            return self._decisions[batch_shape]
        # An epoch's short last batch is split like the others, so that one fixed size reproduces the run.
        for other_shape, decision in self._decisions.items():
            size = decision.micro_batch_size or other_shape.batch_size
            has_same_samples = other_shape.sample_shapes == batch_shape.sample_shapes
            if has_same_samples and size < batch_shape.batch_size < other_shape.batch_size:
                return decision
        return None

    def _select_and_prepare(self, batch_shape: BatchShape, data: Structure) -> SizeDecision:
        decision, plan = self._sizer.select_and_prepare(batch_shape, data)
        if plan is not None:
            self._decisions.clear()  # BatchNormalization may have changed to micro-batches
            report_plan(self.config.model, self.step_name, plan, batch_shape.batch_size)
        self._decisions[batch_shape] = decision
        return decision

    def publish_size(self, batch_shape: BatchShape, micro_batch_size: Optional[int]) -> None:
        """Set `model.micro_batch_size`. The train step's size takes precedence over those of the other steps."""
        batch_size, sample_shapes = batch_shape
        largest_batch = self._largest_batches.get(sample_shapes)
        # An epoch's short last batch may fit unsplit, as it would with the size of the others.
        if largest_batch is None or micro_batch_size or batch_size >= largest_batch.batch_size:
            largest_batch = _SizedBatch(batch_size, micro_batch_size or batch_size)
            self._largest_batches[sample_shapes] = largest_batch
        attributes = vars(self.config.model)  # bypasses Keras' attribute tracking
        if self.step_name == "train" or attributes["micro_batch_size"] == AUTO:
            attributes["micro_batch_size"] = largest_batch.micro_batch_size
