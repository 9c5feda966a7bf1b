"""The single-pass strategy: the complete step runs for each micro-batch, and its update and logs wait for the last."""

from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from ..backends import create_updater
from ..backends.common.updater import UpdaterConfig
from ..detection import get_generation
from ..framework_types import Layer, Metric, Structure, Tensor, Variable
from ..training.denominators import LossTerm, compute_term_denominator, depends_on_values
from ..utils.call_context import get_mask
from ..utils.patching import patch_functions
from . import perplexity
from .aggregation import OutputConcatenator, WeightedMeans
from .analysis.probe_batch import get_batch_size
from .batch_norm import BatchNormMoments
from .config import SplitConfig
from .deferred_updates import DeferredUpdates, LogSource
from .errors import SplitError
from .half_precision import emulate_float16_overflow
from .runners.base import Logs, MicroBatchRunner, ResultKey, RunOnReplicas, SinglePass
from .slicing import MicroBatchSlice, SizeLimits, divide_counts, has_batch_axis, scale_tensor
from .strategy import find_custom_method, get_compiled_losses

# The values of `ResultKey.source` for what is averaged.
_LOG = "log"
_MEAN_METRIC = "mean_metric"


class _FirstMicroBatch(NamedTuple):
    """What the step did for the first micro-batch. It does the same for the others, which may run in a traced loop."""

    updates: DeferredUpdates
    moments: BatchNormMoments
    log_sources: Dict[str, Optional[LogSource]]


class SinglePassStep(SinglePass):
    """One batch, on one replica.

    Args:
        config: The arguments of `split_batches`.
        runner: The framework's runner.
        step_name: "train" or "test".
        step: The original step, as a function of the data alone.
        batch: The full batch.
        limits: The allowed sizes of a micro-batch.
    """

    def __init__(
        self,
        config: SplitConfig,
        runner: MicroBatchRunner,
        step_name: str,
        step: Callable[[Structure], Logs],
        batch: Structure,
        limits: SizeLimits,
    ) -> None:
        self._config = config
        self._runner = runner
        self._ops = runner.ops
        self._step = step
        self._batch = batch
        self._is_builtin_step = find_custom_method(config, step_name) is None
        self._must_update = step_name == "train" and not self._is_builtin_step and bool(config.model.trainable_weights)

        tensors = [value for value in runner.tree.flatten(batch) if has_batch_axis(runner.ops, value)]
        self._batch_size = get_batch_size(runner, tensors)
        self._limits = limits
        self._gradient_means: WeightedMeans[int] = WeightedMeans(runner.buffer_ops)
        self._loss_means: WeightedMeans[ResultKey] = WeightedMeans(runner.buffer_ops)  # weighted like the gradients
        self._sample_means: WeightedMeans[ResultKey] = WeightedMeans(runner.buffer_ops)  # weighted by sample count
        self._concatenator: OutputConcatenator[ResultKey] = OutputConcatenator(runner, self._batch_size)
        self._first: Optional[_FirstMicroBatch] = None

        self._updater = None
        optimizer = config.model.optimizer
        if optimizer is not None:
            updater_config = UpdaterConfig(optimizer, config.keras, inner_optimizer_all_reduces=True)
            self._updater = create_updater(str(get_generation(optimizer)), updater_config)

    def run_micro_batches(self, state: Sequence[Variable] = ()) -> None:
        runner = self._runner
        self._partition = runner.partition_batch(self._batch_size, self._limits, synchronize=True)
        layers = self._config.get_layers()

        def run_all_replicas(replica_steps: List[SinglePassStep], run_on_replicas: RunOnReplicas) -> None:
            existing_metrics = list(self._config.model.metrics)
            partition = replica_steps[0]._partition

            def run_micro_batch(micro_batch: MicroBatchSlice) -> None:
                def run_on_replica(step: SinglePassStep) -> None:
                    is_only_replica = len(replica_steps) == 1
                    local_slice = (
                        micro_batch if is_only_replica else step._partition.get_slice(micro_batch.micro_batch_index)
                    )
                    step._run_micro_batch(local_slice, layers, existing_metrics)

                run_on_replicas(run_on_replica)

            # Outside the loop, the first micro-batch also builds whatever Keras builds on first use.
            run_micro_batch(partition.get_slice(0))
            carry = [variable for step in replica_steps for variable in step._get_carry()]
            runner.run_loop(partition, run_micro_batch, [*carry, *state])

        runner.run_across_replicas(self, run_all_replicas)

    def apply_deferred_updates(self, apply: Optional[Callable[[List[Tensor]], None]] = None) -> Logs:
        assert self._first is not None
        updates, moments, log_sources = self._first
        keras = self._config.keras
        per_sample_results = self._concatenator.concatenate()
        means = {**self._loss_means.compute(), **self._sample_means.compute()}
        gradients_by_index = self._gradient_means.compute()

        moments.update_moving_statistics(per_sample_results)
        if updates.variables:
            gradients = [gradients_by_index.get(index) for index in range(len(updates.variables))]
            self.grads_and_vars = list(zip(gradients, updates.variables))
            with emulate_float16_overflow(self._config, self._runner.buffer_ops):
                if apply is None:
                    self._apply_gradients(gradients, updates)
                else:
                    apply(gradients)

        for index, mean_update in enumerate(updates.mean_updates):
            sample_weight = None
            if mean_update.sample_weight is not None:
                weight_per_sample = means[ResultKey(_MEAN_METRIC, index, part="weight")]
                sample_weight = weight_per_sample * divide_counts(self._ops, self._batch_size, 1)
            value = means[ResultKey(_MEAN_METRIC, index)]
            keras.module.metrics.Mean.update_state(mean_update.metric, value, sample_weight)
        for index, perplexity_update in enumerate(updates.perplexity_updates):
            perplexity.update_perplexity(keras, perplexity_update.metric, per_sample_results, index)
        return _create_logs(log_sources, means)

    def _get_carry(self) -> List[Variable]:
        return self._gradient_means.carry + self._loss_means.carry + self._sample_means.carry + self._concatenator.carry

    def _run_micro_batch(
        self, micro_batch: MicroBatchSlice, layers: List[Layer], existing_metrics: List[Metric]
    ) -> None:
        runner = self._runner
        ops = self._ops
        data = runner.tree.map_structure(
            lambda value: runner.slice_batch(value, micro_batch) if has_batch_axis(ops, value) else value, self._batch
        )
        updates = DeferredUpdates(self._config, runner)
        moments = BatchNormMoments(runner, layers)
        batch_fraction = divide_counts(ops, micro_batch.size, self._batch_size)
        with updates.defer(batch_fraction), moments.record(), runner.patch_layers(layers):
            logs, outputs = self._run_step(data)
        if self._first is None:
            self._register_gradients(updates, logs)
            self._first = _FirstMicroBatch(updates, moments, updates.find_log_sources(logs, existing_metrics))

        # This is 1.0 for a micro-batch of full size, which saves a multiplication of every gradient.
        relative_size = divide_counts(ops, micro_batch.size, self._config.micro_batch_size)
        loss_weight = self._compute_loss_weight(data, outputs, relative_size)
        gradients = {index: gradient for index, gradient in enumerate(updates.gradients) if gradient is not None}
        gradient_scale = (
            divide_counts(ops, self._batch_size, micro_batch.size) if updates.is_loss_scaled_by_fraction else 1.0
        )
        self._gradient_means.add(gradients, loss_weight, gradient_scale)

        loss_values, sample_values = self._collect_scalars(logs, updates, micro_batch.size)
        self._loss_means.register(loss_values)
        self._loss_means.add(loss_values, loss_weight)
        self._sample_means.register(sample_values)
        self._sample_means.add(sample_values, relative_size)

        self._concatenator.add(moments.get_per_sample_results(micro_batch.size), micro_batch)
        for index, update in enumerate(updates.perplexity_updates):
            self._concatenator.add(perplexity.compute_token_results(self._config.keras, update, index), micro_batch)
        updates.release_tensors()

    def _run_step(self, data: Structure) -> Tuple[Logs, Structure]:
        """Return the logs, and the model's outputs if the loss denominator has to be computed from them."""
        if not self._is_builtin_step or self._config.weight:
            return self._step(data), None
        recorded_outputs = []

        def record_outputs(original: Callable[..., Structure], *args: Any, **kwargs: Any) -> Structure:
            recorded_outputs.append(self._runner.convert_with_autograph(original)(*args, **kwargs))
            return recorded_outputs[-1]

        with patch_functions(self._config.model, call=record_outputs):
            logs = self._step(data)
        return logs, recorded_outputs.pop() if recorded_outputs else None

    def _register_gradients(self, updates: DeferredUpdates, logs: Logs) -> None:
        is_update_missing = self._must_update and not updates.has_update
        if updates.fallback_reason or is_update_missing or not isinstance(logs, dict):
            raise SplitError(
                "A single pass needs a step that makes one update, with `self.optimizer`, and returns a dict of logs. "
                "Call split_batches without `weight` and `exact`."
            )
        self._gradient_means.register({})  # creates the total weight, also for a step without gradients
        for index, (gradient, variable) in enumerate(zip(updates.gradients, updates.variables)):
            if gradient is not None:
                assert self._updater is not None
                keeps_sparse = self._updater.has_sparse_updates and self._runner.buffer_ops.is_sparse(gradient)
                self._gradient_means.register({index: variable}, keeps_sparse)

    def _compute_loss_weight(self, data: Structure, outputs: Structure, relative_size: Tensor) -> Tensor:
        """Return what the micro-batch's loss divides by, up to a factor that all micro-batches share."""
        config = self._config
        if config.weight is not None:
            weight_dtype = self._gradient_means.weight_dtype
            weight, _ = self._runner.buffer_ops.convert_weight(config.compute_weight(data), weight_dtype)
            return weight
        if outputs is None:
            return relative_size

        labels = sample_weight = None
        if isinstance(data, (tuple, list)):
            _, labels, sample_weight = (*data, None, None)[:3]
        # The strategy is a single pass only if the first output's denominator is that of all outputs.
        output, labels, sample_weight = (
            self._runner.tree.flatten(part)[0] for part in (outputs, labels, sample_weight)
        )
        loss = next(iter(get_compiled_losses(config.model)), None)
        term = LossTerm(loss, output, labels, sample_weight, get_mask(output, config.keras))
        if self._ops.is_dense(output) and not depends_on_values(config.keras, term):
            return relative_size
        return compute_term_denominator(config.keras, self._ops, term).value

    def _collect_scalars(
        self, logs: Logs, updates: DeferredUpdates, micro_batch_size: Tensor
    ) -> Tuple[Dict[ResultKey, Tensor], Dict[ResultKey, Tensor]]:
        """Return the values to average like the loss, and those to average by sample count."""
        assert self._first is not None
        ops = self._ops
        loss_values = {}
        sample_values: Dict[ResultKey, Tensor] = {}
        for name, source in self._first.log_sources.items():
            if source is None:
                value = ops.detach(logs[name])
                mean = scale_tensor(ops, ops.reduce_sum(value), divide_counts(ops, 1, ops.get_size(value)))
                loss_values[ResultKey(_LOG, description=name)] = mean

        for index, update in enumerate(updates.mean_updates):
            wraps_metric_function = hasattr(update.metric, "_fn")  # otherwise it tracks a loss
            values = sample_values if wraps_metric_function else loss_values
            values[ResultKey(_MEAN_METRIC, index)] = update.value
            # Keras 3 passes `sample_weight` only for a static batch size. The first micro-batch's size is static if
            # and only if the batch's is.
            if self._first.updates.mean_updates[index].sample_weight is not None:
                weight_per_sample = 1.0
                if update.sample_weight is not None:
                    weight_per_sample = scale_tensor(ops, update.sample_weight, divide_counts(ops, 1, micro_batch_size))
                sample_values[ResultKey(_MEAN_METRIC, index, part="weight")] = ops.detach(weight_per_sample)
        return loss_values, sample_values

    def _apply_gradients(self, gradients: List[Optional[Tensor]], updates: DeferredUpdates) -> None:
        assert self._updater is not None
        if updates.apply_options or any(gradient is None for gradient in gradients):
            self._config.model.optimizer.apply_gradients(self.grads_and_vars, **updates.apply_options)
        else:
            self._updater.apply(gradients, updates.variables)  # it may use a fused kernel


def _create_logs(log_sources: Dict[str, Optional[LogSource]], means: Dict[ResultKey, Tensor]) -> Logs:
    metrics_by_id = {id(source.metric): source.metric for source in log_sources.values() if source}
    results_by_id = {metric_id: metric.result() for metric_id, metric in metrics_by_id.items()}
    logs = {}
    for name, source in log_sources.items():
        if source is None:
            logs[name] = means[ResultKey(_LOG, description=name)]
        else:
            result = results_by_id[id(source.metric)]
            logs[name] = result[source.result_key] if source.result_key else result
    return logs
