"""Compares split with unsplit runs on a few samples, for what a trace cannot decide. Imports no framework.

There are two groups of samples. A variable such as `ab` holds what a run on group `a` followed by group `b` returned.
Runs of one size share their random numbers and their kernels, so they are compared tightly. Runs of different sizes
share neither, so they are compared loosely.
"""

from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from ...core.interfaces import TensorOps
from ...framework_types import Array, Layer, Tensor
from .trace import Key

Arrays = Dict[Key, Array]
RunSamples = Callable[[List[int]], Arrays]  # from sample indices to the results for those samples

MAX_PROBE_SAMPLES = 16
_MAX_COMPARED_ELEMENTS = 2**16  # per sample. All runs of a language model's logits would not fit in memory
_MIN_ERROR_SCALE = 10.0  # any value may include the rounding error of operands up to this magnitude


class OutputLayout(NamedTuple):
    """How the micro-batches' values of one result combine into its value for the full batch."""

    batch_axis: Optional[int] = 0  # None if the result is reduced over the samples
    is_summed: bool = False  # the reduction is a sum, not a mean


class Precision(NamedTuple):
    """Relative tolerances for runs of one size."""

    value_tolerance: float
    gradient_tolerance: float
    large_gradient_scale: float  # a power of two that exceeds any clipping threshold, and does not overflow

    @classmethod
    def from_layers(cls, layers: Sequence[Layer]) -> "Precision":
        attribute_names = ("compute_dtype", "_compute_dtype", "dtype")  # the name depends on the Keras release
        dtypes = {str(getattr(layer, name, None)) for layer in layers for name in attribute_names}
        if "float16" in dtypes:
            return cls(2e-2, 5e-2, 2.0**8)
        if "bfloat16" in dtypes:
            return cls(5e-2, 1e-1, 2.0**20)
        return cls(1e-4, 5e-3, 2.0**20)


class ReducedValues(NamedTuple):
    """The value in each run of one result that has no batch axis."""

    ab: Array
    ba: Array
    aa: Array
    bb: Array
    a: Array
    b: Array

    def multiply(self, factors: Sequence[float]) -> "ReducedValues":
        # The value for samples of weight 0 may be NaN.
        products = [
            np.float64(value) * factor if factor else np.zeros(np.shape(value)) for value, factor in zip(self, factors)
        ]
        return ReducedValues(*products)


class Comparison(NamedTuple):
    batch_axes: Dict[Key, int]  # of the results that have exactly one
    ranks: Dict[Key, int]
    dependent_keys: List[Key]  # the results in which a sample's value depends on the rest of the batch
    reduced_values: Dict[Key, ReducedValues]


class _SampleValues(NamedTuple):
    sample_shape: Tuple[int, ...]
    values: Array  # a fixed subset of the elements, with shape (sample_count, element_count)


def select_probe_indices(arrays: Sequence[Array], batch_size: int) -> List[int]:
    """Select at most `MAX_PROBE_SAMPLES` samples of a batch, ordered from the least padded to the most padded."""
    padding_scores = np.zeros(batch_size)
    for array in arrays:
        # Padding and ignored labels are zero or negative, and short strings are padded later.
        if array.dtype.kind == "f":
            scores = (array == 0) | (array == -1)
        elif array.dtype.kind in "biu":
            scores = array <= 0
        elif array.dtype.kind in "OSU" and array.size:
            scores = -np.vectorize(lambda text: len(str(text).split()))(array)
        else:
            continue
        padding_scores += scores.reshape(batch_size, -1).mean(axis=1)
    sorted_indices = np.argsort(padding_scores, kind="mergesort")
    ranks = np.linspace(0, batch_size - 1, min(batch_size, MAX_PROBE_SAMPLES)).round().astype(int)
    indices: List[int] = sorted_indices[ranks].tolist()
    return indices


def create_index_lists(sample_count: int, micro_batch_size: int) -> List[List[int]]:
    """Return the samples of each run, in the order of `ReducedValues`. None exceeds a micro-batch of 2 or more."""
    group_size = max(min(micro_batch_size // 2, sample_count // 4), 1)
    a = list(range(group_size))
    b = list(range(sample_count - group_size, sample_count))
    return [a + b, b + a, a + a, b + b, a, b]


def compare_runs(run: RunSamples, index_lists: List[List[int]], is_stochastic: bool, tolerance: float) -> Comparison:
    """Run the samples in `index_lists`, and compare the results that have a batch axis.

    Args:
        run: Runs the model, from the same RNG state each time.
        index_lists: The result of `create_index_lists`.
        is_stochastic: True if the model has random ops, whose numbers depend on a sample's position.
        tolerance: The relative error to allow between runs of one size.
    """
    ab_indices, ba_indices, aa_indices, bb_indices, a_indices, b_indices = index_lists
    group_size = len(a_indices)
    ab, a = run(ab_indices), run(a_indices)
    axes_by_key = {key: _find_batch_axes(a[key], value, group_size) for key, value in ab.items() if key in a}
    batch_axes = {key: axes[0] for key, axes in axes_by_key.items() if len(axes) == 1}
    reduced_keys = [key for key, axes in axes_by_key.items() if not axes]
    ranks = {key: value.ndim for key, value in ab.items()}

    def compress(results: Arrays) -> Arrays:
        return {
            key: _select_elements(value, batch_axes[key]) if key in batch_axes else value
            for key, value in results.items()
        }

    ab, a = compress(ab), compress(a)
    aa, bb = compress(run(aa_indices)), compress(run(bb_indices))
    ba, b = (compress(run(indices)) if reduced_keys else {} for indices in (ba_indices, b_indices))

    dependent_keys = [key for key in ab if key not in batch_axes and key not in reduced_keys]
    first_half, second_half = slice(group_size), slice(group_size, None)
    for key in batch_axes:
        is_independent = (
            _have_equal_samples(ab[key], first_half, aa.get(key), first_half, tolerance)
            and _have_equal_samples(ab[key], second_half, bb.get(key), second_half, tolerance)
            and (is_stochastic or _is_size_invariant(aa[key], a[key]))
        )
        if not is_independent:
            dependent_keys.append(key)
    reduced_values = {
        key: ReducedValues(*(results.get(key, np.full((), np.nan)) for results in (ab, ba, aa, bb, a, b)))
        for key in reduced_keys
    }
    return Comparison(batch_axes, ranks, dependent_keys, reduced_values)


def find_size_dependent_keys(aa: Arrays, a: Arrays, group_size: int) -> List[Key]:
    """Return the per-sample results of a deterministic model that depend on a sample's index or on the batch size."""
    dependent_keys = []
    for key in aa.keys() & a.keys():
        for axis in _find_batch_axes(a[key], aa[key], group_size)[:1]:
            aa_values = _select_elements(aa[key], axis)
            if aa_values is None or not _is_size_invariant(aa_values, _select_elements(a[key], axis)):
                dependent_keys.append(key)
    return dependent_keys


def is_repeatable(run: RunSamples, indices: List[int], tolerance: float) -> bool:
    """Return whether two runs on the same samples have the same results."""
    first_results, second_results = run(indices), run(indices)
    return all(
        key in second_results and _is_close(value, second_results[key], tolerance)
        for key, value in first_results.items()
    )


def is_additive(values: ReducedValues, tolerance: float) -> bool:
    """Return whether a result is a sum of one term per group, as any sum or mean over the samples is."""
    if len({np.shape(value) for value in values}) > 1 or np.asarray(values.ab).dtype.kind != "f":
        return False
    ab, ba, aa, bb = (np.float64(value) for value in values[:4])
    with np.errstate(invalid="ignore"):
        return _compute_max_magnitude(ab + ba - aa - bb) <= tolerance * _compute_max_magnitude(ab, ba, aa, bb)


def is_sum(values: ReducedValues, is_stochastic: bool, tolerance: float) -> bool:
    """Return whether repeating a group doubles a result."""
    if is_stochastic and np.ndim(values.a) > 0:
        return True  # with another dropout mask, an element can have any value
    aa, bb, a, b = (np.float64(value) for value in values[2:])
    tolerance = 0.35 if is_stochastic else max(tolerance, 0.02)
    with np.errstate(invalid="ignore"):
        error = _compute_max_magnitude(aa + bb - 2 * (a + b))
    return error <= tolerance * (_compute_max_magnitude(aa, 2 * a) + _compute_max_magnitude(bb, 2 * b))


def find_reduction(values: ReducedValues, is_stochastic: bool, tolerance: float) -> Optional[OutputLayout]:
    """Return the layout of a sum or a mean over the samples, or None for a result that is neither."""
    if not is_additive(values, tolerance):
        return None
    single, doubled = np.float64([values.a, values.b]), np.float64([values.aa, values.bb])
    is_summed = _compute_max_magnitude(doubled - 2 * single) < _compute_max_magnitude(doubled - single)
    totals = values if is_summed else values.multiply([2, 2, 2, 2, 1, 1])
    return OutputLayout(None, is_summed) if is_sum(totals, is_stochastic, tolerance) else None


def create_test_loss(ops: TensorOps, results: Sequence[Tensor]) -> Tensor:
    """Return a scalar that depends on all float results. It is a sum over the samples and the scalars."""
    terms = []
    for result in results:
        if "float" in ops.get_dtype(result):
            result = ops.cast(result, "float32")
            gradient = 1.0
            if ops.get_rank(result):
                constant = ops.detach(result)
                gradient = 0.5 + constant / (1 + abs(constant))
            terms.append(ops.reduce_sum(result * gradient))
    return sum(terms, 0.0)


def project_gradients(ops: TensorOps, gradients: Sequence[Optional[Tensor]]) -> Optional[Tensor]:
    """Return a vector with one number per gradient, from a fixed projection, which is as linear as they are."""
    projections = []
    for gradient in gradients:
        if gradient is not None:
            gradient = ops.cast(ops.detach(gradient), "float32")
            # The coefficients vary along the last axis, where the gradients of a softmax would otherwise cancel.
            length = list(gradient.shape)[-1] if ops.get_rank(gradient) else 1
            coefficients = np.cos(np.arange(int(getattr(length, "value", length) or 1), dtype="float32") * 2.4)
            projections.append(ops.repeat(ops.reduce_sum(gradient * ops.convert_to_tensor(coefficients)), 1))
    return ops.concatenate(projections) if projections else None


def perturb_weight(value: Array) -> Optional[Array]:
    """Return other values for a weight that is so small that it may be a closed gate, and None for any other."""
    if value.dtype.kind != "f" or not value.size or np.abs(value).max() > 1e-2:
        return None
    noise = np.random.RandomState(0).uniform(0.1, 0.3, value.shape)
    if value.ndim > 1:  # a kernel, whose outputs should stay small
        noise = (noise - 0.2) * 5 / np.sqrt(value.size / value.shape[-1])
    return (value + noise).astype(value.dtype)


def _find_batch_axes(one_group: Array, two_groups: Array, group_size: int) -> List[int]:
    length_pairs = zip(one_group.shape, two_groups.shape)
    return [axis for axis, pair in enumerate(length_pairs) if pair == (group_size, 2 * group_size)]


def _select_elements(value: Array, batch_axis: int) -> Optional[_SampleValues]:
    if value.ndim <= batch_axis:
        return None
    value = np.moveaxis(value, batch_axis, 0)
    sample_values = value.reshape(len(value), -1) if value.size else value
    if sample_values.size > len(sample_values) * _MAX_COMPARED_ELEMENTS:
        sample_values = sample_values[
            :, np.random.RandomState(0).randint(sample_values.shape[1], size=_MAX_COMPARED_ELEMENTS)
        ]
    return _SampleValues(value.shape[1:], sample_values)


def _have_equal_samples(
    first: _SampleValues, first_samples: slice, second: Optional[_SampleValues], second_samples: slice, tolerance: float
) -> bool:
    if second is None or first.sample_shape != second.sample_shape:
        return False
    return _is_close(first.values[first_samples], second.values[second_samples], tolerance)


def _is_size_invariant(aa: _SampleValues, a: Optional[_SampleValues]) -> bool:
    """Other kernels round differently, which may flip a few discrete choices, so this compares the mean error."""
    if a is None or aa.sample_shape != a.sample_shape:
        return False
    expected = np.concatenate([a.values, a.values])
    if expected.dtype.kind not in "fc":
        return not expected.size or bool(np.mean(expected != aa.values) < 0.1)
    with np.errstate(invalid="ignore"):
        errors = np.abs(aa.values - expected)
        is_changed = np.isfinite(errors) & (errors > 0)
    magnitudes = np.minimum(np.abs(np.nan_to_num(expected)), _get_error_scale(expected, is_changed))
    return bool(errors[is_changed].sum(dtype=np.float64) <= 0.02 * magnitudes.sum(dtype=np.float64))


def _is_close(expected: Array, actual: Array, tolerance: float) -> bool:
    """Compare the elements that are finite in both arrays."""
    if expected.shape != actual.shape:
        return False
    if expected.dtype.kind not in "fc":
        return bool(np.array_equal(expected, actual))
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(actual - expected)
        is_changed = np.isfinite(errors) & (errors > 0)
    return _compute_max_magnitude(errors) <= tolerance * _get_error_scale(expected, is_changed)


def _get_error_scale(values: Array, is_changed: Array) -> float:
    """Return what rounding errors are relative to. A huge unchanged value, such as a masked logit, adds none."""
    max_changed_magnitude = _compute_max_magnitude(np.where(is_changed, values, 0))
    return min(_compute_max_magnitude(values), max(max_changed_magnitude, _MIN_ERROR_SCALE))


def _compute_max_magnitude(*arrays: Array) -> float:
    """Return the largest finite absolute value in `arrays`."""
    magnitudes = np.concatenate([np.abs(np.ravel(array)) for array in arrays] + [np.zeros(1)])
    return float(magnitudes[np.isfinite(magnitudes)].max())
