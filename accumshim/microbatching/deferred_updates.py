"""For a single pass: defers what a step does for each micro-batch, but must do once for the batch."""

import contextlib
import functools
import numbers
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence

from ..detection import KERAS3, OPTIMIZER_V2, get_generation
from ..framework_types import GradsAndVars, Metric, Optimizer, Structure, Tensor, Variable
from ..utils.model_inspection import deduplicate, iterate_attributes, iterate_leaves
from ..utils.patching import patch_attributes, patch_functions
from ..utils.wrappers import is_loss_scale_optimizer
from .config import SplitConfig
from .errors import SplitError
from .runners.base import Logs, MicroBatchRunner
from .slicing import scale_tensor
from .strategy import get_compiled_metrics, is_perplexity


class MeanUpdate(NamedTuple):
    """A call of `Mean.update_state` with one number for the micro-batch, such as its loss."""

    metric: Metric
    value: Tensor
    sample_weight: Optional[Tensor]


class PerplexityUpdate(NamedTuple):
    metric: Metric
    y_true: Tensor
    y_pred: Tensor
    sample_weight: Optional[Tensor]


class LogSource(NamedTuple):
    """The metric whose result is a logged value."""

    metric: Metric
    result_key: Optional[str]  # if the result is a dict


def _is_scalar(value: Tensor) -> bool:
    return isinstance(value, numbers.Number) or bool(getattr(value, "shape", None) == ())


def _flatten_result(result: Structure) -> Dict[Optional[str], Tensor]:
    return result if isinstance(result, dict) else {None: result}


class DeferredUpdates:
    """Records the optimizer's update and the batch-level metric updates of one micro-batch, without applying them.

    Attributes:
        has_update: Whether the step has called the optimizer.
        gradients: The gradients that it passed. Some may be None.
        variables: Their variables.
        apply_options: Its other keyword arguments.
        fallback_reason: Why a single pass cannot run this step, or None.
        is_loss_scaled_by_fraction: Whether the scaled loss was multiplied by the micro-batch's fraction of the batch.
    """

    def __init__(self, config: SplitConfig, runner: MicroBatchRunner) -> None:
        self.has_update = False
        self.gradients: List[Optional[Tensor]] = []
        self.variables: List[Variable] = []
        self.apply_options: Dict[str, object] = {}
        self.fallback_reason: Optional[str] = None
        self.is_loss_scaled_by_fraction = False
        self.mean_updates: List[MeanUpdate] = []
        self.perplexity_updates: List[PerplexityUpdate] = []
        self._config = config
        self._runner = runner
        self._trace_id = runner.get_trace_id()
        self._sources_by_value_id: Dict[int, LogSource] = {}
        self._metric_results: List[Tensor] = []  # keeps those ids unique

    @contextlib.contextmanager
    def defer(self, batch_fraction: Tensor) -> Iterator[None]:
        """Enclose the step. `batch_fraction` is the micro-batch size divided by the batch size."""
        with contextlib.ExitStack() as stack:
            self._patch_metrics(stack)
            optimizer = getattr(self._config.model, "optimizer", None)
            if optimizer is not None:
                self._patch_optimizers(stack, optimizer)
                self._patch_loss_scale(stack, optimizer, batch_fraction)
            yield

    def release_tensors(self) -> None:
        """Drop the large tensors, so that this object can outlive its micro-batch."""
        self.gradients = []
        self.perplexity_updates = [
            PerplexityUpdate(update.metric, None, None, None) for update in self.perplexity_updates
        ]

    def find_log_sources(self, logs: Logs, existing_metrics: Sequence[Metric]) -> Dict[str, Optional[LogSource]]:
        """Return the source of each log, or None for one that is not a metric's result.

        Two kinds can be recognized only by name: the results of metrics that are not among `existing_metrics`, which
        were not patched, and results that the step has converted to Python numbers.
        """
        existing_ids = set(map(id, existing_metrics))
        new_sources = {
            result_key or metric.name: LogSource(metric, result_key)
            for metric in self._config.model.metrics
            if id(metric) not in existing_ids
            for result_key in _flatten_result(metric.result())
        }
        observed_sources = {
            source.result_key or source.metric.name: source for source in self._sources_by_value_id.values()
        }
        sources = {}
        for name, value in logs.items():
            source = self._sources_by_value_id.get(id(value)) or new_sources.get(name)
            if source is None and isinstance(value, float):
                source = observed_sources.get(name)
            sources[name] = source
        return sources

    def _convert_metric_result(self, value: Tensor) -> Tensor:
        """For subclasses: return what the step sees as a metric's result."""
        return value

    def _after_deferred_update(self) -> None:
        """For subclasses: called where the optimizer would have changed the weights."""

    def _patch_metrics(self, stack: contextlib.ExitStack) -> None:
        model = self._config.model
        mean_class = self._config.keras.module.metrics.Mean
        stack.enter_context(patch_functions(mean_class, update_state=self._defer_mean_update))

        metrics = deduplicate(model.metrics)
        for metric in metrics:
            stack.enter_context(patch_functions(metric, result=functools.partial(self._record_result, metric)))

        all_metrics = iterate_leaves([metrics, get_compiled_metrics(self._config)])
        for perplexity_class in {type(metric) for metric in all_metrics if is_perplexity(metric)}:
            stack.enter_context(patch_functions(perplexity_class, update_state=self._defer_perplexity_update))

        if self._config.keras.generation != KERAS3:
            # tf.keras binds the method when a metric is created, and lists its loss tracker only after the first step.
            for metric in metrics + list(iterate_attributes(model.compiled_loss or model)):
                if isinstance(metric, mean_class) and type(metric).update_state is mean_class.update_state:
                    call_class_method = functools.partial(_call_update_state_of_class, metric)
                    stack.enter_context(patch_functions(metric, update_state=call_class_method))

    def _defer_mean_update(
        self, original: Callable[..., object], metric: Metric, values: Tensor, sample_weight: Tensor = None
    ) -> object:
        is_batch_level = _is_scalar(values) and (sample_weight is None or _is_scalar(sample_weight))
        if not is_batch_level or self._runner.get_trace_id() is not self._trace_id:
            return original(metric, values, sample_weight)
        detach = self._runner.ops.detach
        weight = None if sample_weight is None else detach(sample_weight)
        self.mean_updates.append(MeanUpdate(metric, detach(values), weight))
        return None

    def _defer_perplexity_update(
        self, _: object, metric: Metric, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None
    ) -> None:
        self.perplexity_updates.append(PerplexityUpdate(metric, y_true, y_pred, sample_weight))

    def _record_result(self, metric: Metric, original: Callable[[], Structure]) -> Structure:
        result = self._runner.tree.map_structure(self._convert_metric_result, original())
        for result_key, value in _flatten_result(result).items():
            self._sources_by_value_id[id(value)] = LogSource(metric, result_key)
            self._metric_results.append(value)
        return result

    def _patch_optimizers(self, stack: contextlib.ExitStack, model_optimizer: Optimizer) -> None:
        def apply_gradients(
            _: object, optimizer: Optimizer, grads_and_vars: GradsAndVars, name: object = None, **options: object
        ) -> None:
            self._defer_update(optimizer, list(grads_and_vars), options)

        def apply(_: object, optimizer: Optimizer, grads: List[Tensor], trainable_variables: Structure = None) -> None:
            variables = trainable_variables or self._config.model.trainable_variables
            self._defer_update(optimizer, list(zip(grads, variables)), {})

        def stateless_apply(
            _: object, optimizer: Optimizer, state: Structure, grads: List[Tensor], trainable_variables: List[Tensor]
        ) -> Structure:
            self._defer_update(optimizer, list(zip(grads, trainable_variables)), {})
            return trainable_variables, state

        wrappers: Dict[str, Callable[..., object]] = {
            "apply_gradients": apply_gradients,
            "apply": apply,
            "stateless_apply": stateless_apply,
        }
        for cls in type(model_optimizer).__mro__:  # the base classes also catch any other optimizer
            class_wrappers = {name: wrapper for name, wrapper in wrappers.items() if name in vars(cls)}
            stack.enter_context(patch_functions(cls, **class_wrappers))
        if get_generation(model_optimizer) == OPTIMIZER_V2 and self._config.keras.clips_outside_apply:
            # There, the step itself would clip and all-reduce each micro-batch.
            stack.enter_context(
                patch_attributes(model_optimizer, _HAS_AGGREGATE_GRAD=False, _clip_gradients=lambda values: values)
            )

    def _defer_update(self, optimizer: Optimizer, grads_and_vars: GradsAndVars, options: Dict[str, object]) -> None:
        if self._runner.get_trace_id() is not self._trace_id:
            raise SplitError(
                "A single pass cannot collect gradients that are applied inside a nested tf.function or a conditional. "
                "Apply them in train_step itself, or call split_batches without `weight` and `exact`."
            )
        if optimizer is not self._config.model.optimizer or self.has_update:
            self.fallback_reason = "the step makes more than one update"
            return
        self.has_update = True
        self.gradients = [gradient for gradient, _ in grads_and_vars]
        self.variables = [variable for _, variable in grads_and_vars]
        self.apply_options = options
        self._after_deferred_update()

    def _patch_loss_scale(self, stack: contextlib.ExitStack, optimizer: Optimizer, batch_fraction: Tensor) -> None:
        """A mean over fewer samples gives each a larger gradient, which could overflow float16."""

        def scale_loss(original: Callable[[Tensor], Tensor], loss: Tensor) -> Tensor:
            self.is_loss_scaled_by_fraction = True
            return scale_tensor(self._runner.ops, original(loss() if callable(loss) else loss), batch_fraction)

        if is_loss_scale_optimizer(optimizer):
            method_name = "scale_loss" if self._config.keras.generation == KERAS3 else "get_scaled_loss"
            stack.enter_context(patch_functions(optimizer, **{method_name: scale_loss}))


def _call_update_state_of_class(metric: Any, _: object, *args: Any, **kwargs: Any) -> object:
    return type(metric).update_state(metric, *args, **kwargs)
