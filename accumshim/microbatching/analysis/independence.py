"""Decides, on every Keras, whether a network gives the same results in micro-batches, and raises if it does not.

The dependence analysis of a trace decides if it can. Otherwise the differential test does, for the current batch.
"""

import abc
import logging
import math
import re
from typing import Any, Callable, ContextManager, Dict, List, NamedTuple, Optional, Tuple

import numpy as np

from ...framework_types import Layer, Variable
from .. import errors
from ..config import SplitConfig
from ..strategy import get_compiled_losses
from . import differential_test
from .dependence import Cause, Dependence, DependenceReport, ResultDependence, analyze_dependence
from .differential_test import Arrays, Comparison, OutputLayout, Precision, ReducedValues
from .trace import Key, Trace
from .trace_pair import TracePair, find_varying_scopes

logger = logging.getLogger("accumshim")

_MIN_LARGE_TRACE_SIZE = 64


class NonAdditiveResult(NamedTuple):
    reason: str = "is neither a mean nor a sum over the samples"
    fix: str = "return what it needs as an output and compute it in the loss, which sees the full batch"
    is_ratio: bool = False  # of two sums over the samples
    has_fixed_shape: bool = True  # so exact=False can take its mean


class NetworkAnalysis(NamedTuple):
    layouts: Dict[Key, OutputLayout]
    ranks: Dict[Key, int]
    non_additive_results: Dict[Key, NonAdditiveResult]  # gradient caching cannot combine these
    unproved_reason: Optional[str] = None  # why the differential test is needed
    has_nonlinear_gradient: bool = False  # a custom gradient, such as a clipped one, needs the full batch's loss
    trace: Optional[Trace] = None  # without its ops
    activation_count: float = 0.0  # elements per sample


class ProbeRun(NamedTuple):
    results: Arrays
    gradient: Optional[np.ndarray]  # of `create_test_loss`, after `project_gradients`


class NetworkProbe(abc.ABC):
    """Traces and runs a network, with fixed random numbers and without BatchNormalization's batch statistics.

    Attributes:
        layers: The network, followed by its layers.
        batch_size: The size of the full batch, or 0 if that is unknown.
        sample_count: How many samples there are to select from.
        is_stochastic: Whether the latest run drew random numbers.
    """

    layers: List[Layer]
    batch_size: int
    sample_count: int
    is_stochastic: bool
    can_trace_real_run = False
    is_trace_abstract = True  # False has `trace` record a real run, whose memory grows with its batch size

    @abc.abstractmethod
    def trace(self, batch_size: int, max_op_count: float = math.inf) -> Trace:
        """Trace the forward pass, and raise any exception if that is not possible or exceeds `max_op_count`."""

    @abc.abstractmethod
    def find_stateful_layer(self, assigned_variables: List[Variable]) -> Optional[str]:
        """Return the name of a layer that changes its state, other than a random generator's, or None.

        `assigned_variables` are those of a trace. The variables that earlier runs have changed count too.
        """

    @abc.abstractmethod
    def perturb_weights(self) -> ContextManager[object]:
        """Apply `perturb_weight` to each weight, and select full matmul precision, inside a `with` block."""

    @abc.abstractmethod
    def run_samples(self, indices: List[int], gradient_scale: Optional[float]) -> ProbeRun:
        """Run the samples with these indices. The test loss is multiplied by `gradient_scale`, or omitted for None."""

    @abc.abstractmethod
    def run_in_inference_mode(self, indices: List[int]) -> Optional[Arrays]:
        """Run these samples with `training=False`. Return None if the network draws random numbers even then."""

    @abc.abstractmethod
    def needs_gradient_test(self, has_custom_gradient: bool) -> bool:
        """Return whether the differential test compares gradients too."""

    @abc.abstractmethod
    def is_out_of_memory_error(self, error: Exception) -> bool:
        """Return whether `error` is a failed allocation, which reaches the user unchanged."""


def find_layer_name(scope: str, layers: List[Layer]) -> str:
    """Return the name of the innermost layer in a name scope, to which a framework may have added a number."""
    names = {layer.name for layer in layers}
    for part in reversed(scope.split("/")):
        for candidate in (part, re.sub(r"_\d+$", "", part)):
            if candidate in names:
                return candidate
    return str(layers[0].name)


def analyze_network(config: SplitConfig, probe: NetworkProbe) -> NetworkAnalysis:
    """Find out how the micro-batches' results combine.

    Raises:
        SplitError: With `config.exact`, if a layer changes its state or depends on other samples. Without it, only if
            an output has two batch axes.
    """
    try:
        small_trace, trace = create_traces(config.micro_batch_size, probe)
    except Exception as error:
        if probe.is_out_of_memory_error(error):
            raise
        cause = Cause("", f"tracing it raises {type(error).__name__}")
        return _DifferentialTest(config, probe, [cause], None).run(NetworkAnalysis({}, {}, {}))
    _validate_stateless(config, probe, trace.assigned_variables)

    report = analyze_dependence(small_trace, trace)
    has_loop_over_samples = len(trace.ops) > _get_max_op_count(small_trace)
    if config.exact and report.has_unmatched_ops and probe.is_trace_abstract and not has_loop_over_samples:
        _validate_larger_trace(config, probe, trace)
    size_causes = [state.cause for state, _ in report.results.values() if state.cause and state.cause.is_batch_size]
    # A constant may also differ between two traces because it is from NumPy's or Python's random generator.
    if (
        config.exact
        and size_causes
        and find_varying_scopes(TracePair(small_trace, probe.trace(small_trace.batch_size)))
    ):
        raise errors.create_rng_replay_error(find_layer_name(size_causes[0].scope, probe.layers), config.has_options)
    analysis = _interpret_report(config, probe.layers, report, trace)
    if report.unknown_causes and (config.exact or len(analysis.layouts) < len(report.results)):
        analysis = _DifferentialTest(config, probe, report.unknown_causes, trace).run(analysis)
    trace.release_ops()
    return analysis._replace(trace=trace, activation_count=report.activation_count)


def create_traces(micro_batch_size: int, probe: NetworkProbe) -> Tuple[Trace, Trace]:
    """Trace at about the size of a micro-batch, and at a multiple of that which covers the full batch."""
    small_size = micro_batch_size + micro_batch_size % 2  # even, for a model that runs two halves separately
    multiple = math.ceil(max(probe.batch_size, _MIN_LARGE_TRACE_SIZE) / small_size)
    probe.is_trace_abstract = True
    try:
        small_trace = probe.trace(small_size)
        return small_trace, probe.trace(small_size * max(multiple, 2), _get_max_op_count(small_trace))
    except Exception:
        if not probe.can_trace_real_run:
            raise
    probe.is_trace_abstract = False  # the model reads the values of its tensors, or loops over the samples
    return probe.trace(2), probe.trace(max(micro_batch_size - micro_batch_size % 2, 4))


def _validate_larger_trace(config: SplitConfig, probe: NetworkProbe, trace: Trace) -> None:
    """A slice with fixed bounds or a branch may be missing from the small trace, but two large ones agree on it."""
    try:
        larger_trace = probe.trace(2 * trace.batch_size)
    except Exception:  # the differential test decides
        return
    _interpret_report(config, probe.layers, analyze_dependence(trace, larger_trace), larger_trace)


def _get_max_op_count(small_trace: Trace) -> float:
    """A larger batch that needs more ops than this is processed in a Python loop."""
    return 1.5 * len(small_trace.ops) + 20


def log_analysis(network: Layer, analysis: NetworkAnalysis) -> None:
    if analysis.unproved_reason:
        logger.info(
            "'%s' needs the differential test, which repeats at steps 2, 4, 8 and so on: %s.",
            network.name,
            analysis.unproved_reason,
        )


def validate_additive(
    config: SplitConfig, analysis: NetworkAnalysis, locate_result: Callable[[Any], Tuple[str, str]], strategy_note: str
) -> None:
    """Raise a SplitError for a result that is neither per-sample, nor a mean, nor a sum.

    `locate_result` takes a key, and returns a description of that result and the name of its layer.
    """
    results = [item for item in analysis.non_additive_results.items() if config.exact or not item[1].has_fixed_shape]
    if not results:
        return
    key, result = results[0]
    reduced_count = sum(layout.batch_axis is None for layout in analysis.layouts.values())
    is_only_loss = reduced_count == 1 and not get_compiled_losses(config.model)
    allows_weight = result.is_ratio and is_only_loss and config.has_options and not config.weight
    raise errors.create_non_additive_error(
        *locate_result(key),
        result.reason,
        result.fix,
        allows_weight,
        config.has_options and result.has_fixed_shape,
        strategy_note,
    )


def validate_batch_norm_size(config: SplitConfig, pointwise_layers: List[Layer]) -> None:
    """Raise a SplitError if a BatchNormalization layer would normalize a single value, which sets its output to 0."""
    if config.exact and config.micro_batch_size == 1 and pointwise_layers:
        raise errors.create_single_sample_batch_norm_error(pointwise_layers[0].name, config.keras.is_standalone)


def _validate_stateless(config: SplitConfig, probe: NetworkProbe, assigned_variables: List[Variable]) -> None:
    layer_name = probe.find_stateful_layer(assigned_variables) if config.exact else None
    if layer_name:
        raise errors.create_stateful_layer_error(layer_name, config.has_options)


def _interpret_report(
    config: SplitConfig, layers: List[Layer], report: DependenceReport, trace: Trace
) -> NetworkAnalysis:
    """Return the layouts that the trace shows, and raise for a per-sample result that depends on other samples."""
    analysis = NetworkAnalysis({}, {}, {})
    is_concatenable = all(len(result.batch_axes or ()) < 2 for result in report.results.values())
    for key, result in report.results.items():
        state, batch_axes = result
        value = trace.results[key]
        if value.shape is not None:
            analysis.ranks[key] = len(value.shape)
        is_dependent = state.dependence is Dependence.DEPENDENT
        if is_dependent and batch_axes != [] and (config.exact or not is_concatenable):
            assert state.cause is not None
            allows_inexact = config.has_options and is_concatenable and batch_axes is not None
            layer_name = find_layer_name(state.cause.scope, layers)
            raise errors.create_cross_sample_error([layer_name], state.cause.description, allows_inexact)
        if batch_axes is None or (not batch_axes and state.degree is None):
            continue
        if batch_axes and batch_axes[0].length_per_sample == 1:
            analysis.layouts[key] = OutputLayout(batch_axes[0].axis)
            continue
        analysis.layouts[key] = OutputLayout(None, is_summed=state.degree == 1)
        non_additive_result = _describe_non_additive_result(result, value.is_float)
        if non_additive_result:
            analysis.non_additive_results[key] = non_additive_result
    return analysis


def _describe_non_additive_result(result: ResultDependence, is_float: bool) -> Optional[NonAdditiveResult]:
    if result.batch_axes:
        return NonAdditiveResult(
            "has no axis with one element per sample", "reshape it to have one", has_fixed_shape=False
        )
    if result.state.dependence is Dependence.DEPENDENT:
        return NonAdditiveResult(is_ratio=bool(result.state.cause and result.state.cause.is_ratio))
    return None if is_float else NonAdditiveResult("is not a float", "cast it to float32")


class _DifferentialTest:
    """Tests a network for which the dependence analysis has these `unknown_causes`."""

    def __init__(
        self, config: SplitConfig, probe: NetworkProbe, unknown_causes: List[Cause], trace: Optional[Trace]
    ) -> None:
        self._config = config
        self._probe = probe
        self._causes = unknown_causes
        self._index_lists = differential_test.create_index_lists(probe.sample_count, config.micro_batch_size)
        self._precision = Precision.from_layers(probe.layers)
        self._may_have_custom_gradient = trace is None or bool(trace.custom_gradient_scopes)
        self._tests_gradient = config.exact and probe.needs_gradient_test(self._may_have_custom_gradient)
        self._gradients: Dict[Tuple[int, ...], Optional[np.ndarray]] = {}

    def run(self, traced_analysis: NetworkAnalysis) -> NetworkAnalysis:
        """Verify the layouts in `traced_analysis`, and add those that it lacks."""
        config, probe = self._config, self._probe
        tolerance = self._precision.value_tolerance
        with probe.perturb_weights():
            first_results = [self._run_samples(self._index_lists[0])]  # it also finds out about state and noise
            _validate_stateless(config, probe, [])

            def run_samples(indices: List[int]) -> Arrays:
                return first_results.pop() if first_results else self._run_samples(indices)

            comparison = differential_test.compare_runs(run_samples, self._index_lists, probe.is_stochastic, tolerance)
            analysis = self._add_layouts(traced_analysis, comparison)
            if config.exact and probe.is_stochastic and not comparison.dependent_keys:
                # Random numbers hide what depends on a sample's index or on the batch size.
                comparison.dependent_keys.extend(self._compare_without_noise())
            if config.exact and comparison.dependent_keys:
                self._raise_dependence_error("split and unsplit runs of a few samples differ", comparison)
            has_nonlinear_gradient = False
            has_reduced_vector = any(np.ndim(values.ab) for values in comparison.reduced_values.values())
            if self._tests_gradient and not (analysis.non_additive_results or has_reduced_vector):
                has_nonlinear_gradient = self._test_gradient(comparison)
        cause = self._causes[0]
        reason = f"in '{find_layer_name(cause.scope, probe.layers)}', {cause.description}"
        return analysis._replace(
            unproved_reason=reason if config.exact else None, has_nonlinear_gradient=has_nonlinear_gradient
        )

    def _run_samples(self, indices: List[int]) -> Arrays:
        run = self._probe.run_samples(indices, 1.0 if self._tests_gradient else None)
        self._gradients[tuple(indices)] = run.gradient
        return run.results

    def _compare_without_noise(self) -> List[Key]:
        aa_indices, a_indices = self._index_lists[2], self._index_lists[4]
        aa = self._probe.run_in_inference_mode(aa_indices)
        a = self._probe.run_in_inference_mode(a_indices) if aa else None
        return differential_test.find_size_dependent_keys(aa, a, len(a_indices)) if aa and a else []

    def _add_layouts(self, analysis: NetworkAnalysis, comparison: Comparison) -> NetworkAnalysis:
        analysis.ranks.update(comparison.ranks)
        analysis.layouts.update({key: OutputLayout(axis) for key, axis in comparison.batch_axes.items()})
        is_stochastic = self._probe.is_stochastic
        tolerance = self._precision.value_tolerance
        for key, values in comparison.reduced_values.items():
            traced_layout = analysis.layouts.get(key)
            is_zero = not np.any([np.any(value) for value in values])
            if is_zero and traced_layout is None:
                result = NonAdditiveResult("is zero on the tested samples, where a mean and a sum are identical")
                analysis.non_additive_results[key] = result
            layout = differential_test.find_reduction(values, is_stochastic, tolerance)
            if traced_layout and differential_test.is_additive(values, tolerance):
                # With random numbers or with zeros, the runs tell a mean from a sum less surely than the trace does.
                layout = traced_layout if is_stochastic or is_zero else layout
            analysis.layouts[key] = layout or OutputLayout(None)
            if layout is None:
                has_fixed_shape = np.shape(values.ab) == np.shape(values.a)
                analysis.non_additive_results.setdefault(key, NonAdditiveResult(has_fixed_shape=has_fixed_shape))
        return analysis

    def _test_gradient(self, comparison: Comparison) -> bool:
        """Raise unless the gradient is a sum over the samples, and return whether it is nonlinear in the loss."""
        probe = self._probe
        tolerance = self._precision.gradient_tolerance
        for indices in self._index_lists:
            if tuple(indices) not in self._gradients:
                self._run_samples(indices)
        gradients = ReducedValues(*(self._gradients[tuple(indices)] for indices in self._index_lists))
        if gradients.ab is None:
            return False
        is_valid = differential_test.is_additive(gradients, tolerance) and (
            bool(comparison.reduced_values) or differential_test.is_sum(gradients, probe.is_stochastic, tolerance)
        )

        is_nonlinear = np.zeros(len(gradients.ab), bool)
        if is_valid and self._may_have_custom_gradient:
            # A threshold, such as one for the gradient's norm, may take effect only for larger gradients.
            scale = self._precision.large_gradient_scale
            large_gradient = probe.run_samples(self._index_lists[0], scale).gradient
            assert large_gradient is not None
            with np.errstate(invalid="ignore"):
                errors_by_weight = np.abs(large_gradient / scale - gradients.ab)
                is_nonlinear = np.isfinite(errors_by_weight) & (
                    errors_by_weight > tolerance * np.abs(gradients.ab).max()
                )
        if is_nonlinear.any():
            large_gradients = [probe.run_samples(indices, scale).gradient for indices in self._index_lists]
            values = ReducedValues(*(np.asarray(gradient)[is_nonlinear] for gradient in large_gradients))
            is_valid = differential_test.is_additive(values, tolerance) and (
                differential_test.is_sum(values, probe.is_stochastic, tolerance)
            )
        if not is_valid:
            self._raise_dependence_error("split and unsplit gradients of a few samples differ", comparison)
        return bool(is_nonlinear.any())

    def _raise_dependence_error(self, reason: str, comparison: Comparison) -> None:
        config, probe = self._config, self._probe
        layer_names = list(dict.fromkeys(find_layer_name(cause.scope, probe.layers) for cause in self._causes))
        tolerance = self._precision.value_tolerance
        if not differential_test.is_repeatable(self._run_samples, self._index_lists[0], tolerance):
            raise errors.create_rng_replay_error(layer_names[0], config.has_options)
        is_concatenable = all(key in comparison.batch_axes for key in comparison.dependent_keys)
        raise errors.create_cross_sample_error(layer_names, reason, config.has_options and is_concatenable)
