"""Tests that a step is a mean over its samples, weighted as the `weight` argument says."""

import contextlib
from typing import Callable, Dict, List, Optional, Tuple

import numpy as np

from ...framework_types import Array, Metric, Structure, Tensor, Variable
from ...utils.model_inspection import deduplicate, get_variables
from ...validation import validate_weight
from .. import batch_norm, errors
from ..config import SplitConfig
from ..deferred_updates import DeferredUpdates
from ..model_call import extract_tensors
from ..runners.base import OUTPUT, DryRunResult, MicroBatchRunner, ResultKey
from ..strategy import get_metric_fallback_reason
from . import differential_test
from .differential_test import Precision, ReducedValues, RunSamples
from .layer_state import get_layer_state, get_metric_variables, reset_new_metric_variables
from .probe_batch import ProbeBatch

LOSS_NAME = "loss"
_GRADIENT_NAME = "gradient"


def verify_weighted_means(
    config: SplitConfig,
    run: RunSamples,
    compute_weight: Callable[[List[int]], Array],
    sample_count: int,
    is_stochastic: bool,
) -> Optional[str]:
    """Return a fallback reason if one of the results of `run` is not a weighted mean. It is used on every Keras.

    Raises:
        SplitError: If the result `LOSS_NAME` is not.
        ValueError: If `compute_weight` returns an invalid weight.
    """
    index_lists = differential_test.create_index_lists(sample_count, config.micro_batch_size)
    weights = [validate_weight(compute_weight(indices)) for indices in index_lists]
    runs = [run(indices) for indices in index_lists]
    is_weight_a_sum = np.allclose(weights[:4], np.dot([[1, 1], [1, 1], [2, 0], [0, 2]], weights[4:]), rtol=1e-3)
    precision = Precision.from_layers(config.get_layers())

    failed_names = []
    for name in runs[0]:
        totals = ReducedValues(*(results[name] for results in runs)).multiply(weights)
        tolerance = precision.gradient_tolerance if name == _GRADIENT_NAME else precision.value_tolerance
        is_additive = is_weight_a_sum and differential_test.is_additive(totals, tolerance)
        if not (is_additive and differential_test.is_sum(totals, is_stochastic, tolerance)):
            failed_names.append(name)
    if LOSS_NAME in failed_names:
        raise errors.create_wrong_weight_error()
    return f"its {failed_names[0]} is not a mean by `weight`" if failed_names else None


def amplify_gradient(runner: MicroBatchRunner, outputs: Structure, scale: float) -> Structure:
    """Return the same outputs with a gradient that is `scale` times larger, so that any clipping takes effect."""
    ops = runner.ops
    template, tensors = extract_tensors(runner, outputs, ResultKey(OUTPUT))
    for key, tensor in tensors.items():
        dtype = ops.get_dtype(tensor)
        if "float" in dtype and ops.is_dense(tensor):
            constant = ops.cast(ops.detach(tensor), dtype)
            tensors[key] = constant + (tensor - constant) * scale
    return template.fill(tensors)


class _ProbedUpdates(DeferredUpdates):
    """Makes visible what a step computes from a metric's result, or from the updated weights."""

    def __init__(self, config: SplitConfig, runner: MicroBatchRunner) -> None:
        super().__init__(config, runner)
        self.perturbed_variables: List[Variable] = []

    def _convert_metric_result(self, value: Tensor) -> Tensor:
        return self._runner.ops.detach(value) * np.nan  # marks any log that is computed from it

    def _after_deferred_update(self) -> None:
        """Change the weights a little, so that a moving average of them changes too."""
        if self._config.keras.framework == "jax":
            return
        restored_ids = set(map(id, get_variables(self._config.model)))  # the dry run restores only these
        self.perturbed_variables = [variable for variable in self.variables if id(variable) in restored_ids]
        for variable in map(self._runner.dry_runner.get_local_variable, self.perturbed_variables):
            variable.assign(variable.value * 1.01)


class WeightFunctionValidator:
    """Runs a step on a few samples as a single pass would, and undoes its effects.

    Args:
        config: The arguments of `split_batches`.
        runner: The framework's runner.
        step: The step, as a function of the data and of the scale for `amplify_gradient`.
        is_training: Whether the step must update the weights.
    """

    def __init__(
        self,
        config: SplitConfig,
        runner: MicroBatchRunner,
        step: Callable[[Structure, float], Structure],
        is_training: bool,
    ) -> None:
        self._config = config
        self._runner = runner
        self._step = step
        self._is_training = is_training
        self._existing_metrics: List[Metric] = []
        self._dry_run: Optional[Callable[[Structure], DryRunResult]] = None
        self._fallback_reason: Optional[str] = None
        self._perturbed_variables: List[Variable] = []

    def verify(self, probe_batch: ProbeBatch, batch: Structure, existing_metrics: List[Metric]) -> Optional[str]:
        """Return a fallback reason, or None. Raises a SplitError if `weight` is not the loss denominator.

        Args:
            probe_batch: Samples of `batch`.
            batch: The batch.
            existing_metrics: The model's metrics before any replica began, so that all agree on which ones are new.
        """
        self._existing_metrics = existing_metrics
        config = self._config
        ops = self._runner.ops
        state = get_layer_state(self._runner, config.get_layers())
        metric_variables = get_metric_variables(config.model)
        variables = deduplicate(state.variables + metric_variables)
        dry_run = self._dry_run = self._dry_run or self._runner.dry_runner.make_dry_run(self._run_step, variables)
        cached_runs: Dict[Tuple[int, ...], DryRunResult] = {}

        def run_samples(indices: List[int]) -> DryRunResult:
            if tuple(indices) not in cached_runs:
                cached_runs[tuple(indices)] = dry_run(probe_batch.select_samples(batch, indices))
            return cached_runs[tuple(indices)]

        def compute_weight(indices: List[int]) -> Array:
            return ops.to_numpy(ops.detach(config.compute_weight(probe_batch.select_samples(batch, indices))))

        with reset_new_metric_variables(self._runner, config.model), self._runner.dry_runner.use_full_precision():
            index_lists = differential_test.create_index_lists(probe_batch.sample_count, config.micro_batch_size)
            first_run = run_samples(index_lists[0])
            if self._fallback_reason:
                return self._fallback_reason
            changed_ids = set(map(id, first_run.changed_variables))
            if changed_ids - set(map(id, state.rng_states + metric_variables + self._perturbed_variables)):
                return "the step changes weights by itself"
            is_stochastic = first_run.used_framework_rng or not changed_ids.isdisjoint(map(id, state.rng_states))
            reason = verify_weighted_means(
                config,
                lambda indices: run_samples(indices).results,
                compute_weight,
                probe_batch.sample_count,
                is_stochastic,
            )
        # A container of metrics lists its members.
        metrics = [inner for outer in config.model.metrics for inner in getattr(outer, "metrics", None) or [outer]]
        return reason or get_metric_fallback_reason(config, metrics)

    def _run_step(self, data: Structure) -> Dict[str, Tensor]:
        """Return, by name, the values that a single pass would average."""
        runner = self._runner
        layers = self._config.get_layers()
        updates = _ProbedUpdates(self._config, runner)
        with contextlib.ExitStack() as stack:
            stack.enter_context(updates.defer(batch_fraction=2.0**-15))  # this cancels a default loss scale
            stack.enter_context(batch_norm.use_inference_mode(layers, runner.keras))
            stack.enter_context(runner.patch_layers(layers))
            stack.enter_context(runner.dry_runner.preserve_layers(layers))
            logs = self._step(data, Precision.from_layers(layers).large_gradient_scale)
        self._perturbed_variables = updates.perturbed_variables

        reason = updates.fallback_reason
        if not isinstance(logs, dict) or (self._is_training and not updates.has_update):
            reason = "the step does not use `self.optimizer`, or returns no dict"
        if reason:
            self._fallback_reason = self._fallback_reason or reason
            return {}

        log_sources = updates.find_log_sources(logs, self._existing_metrics)
        results = {name: runner.ops.detach(logs[name]) for name, source in log_sources.items() if source is None}
        results.update({update.metric.name: update.value for update in updates.mean_updates})
        projection = differential_test.project_gradients(runner.ops, updates.gradients)
        return results if projection is None else {**results, _GRADIENT_NAME: projection}
