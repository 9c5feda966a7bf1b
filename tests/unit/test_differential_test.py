"""The differential test, on NumPy functions in place of a model."""

from types import SimpleNamespace

import numpy as np
import pytest

from accumshim.microbatching.analysis import differential_test
from accumshim.microbatching.analysis.differential_test import OutputLayout, Precision, ReducedValues
from accumshim.microbatching.analysis.weight_validation import LOSS_NAME, verify_weighted_means
from accumshim.microbatching.errors import SplitError

SAMPLES = np.random.RandomState(0).uniform(1, 2, size=(16, 3)).astype("float32")
INDEX_LISTS = differential_test.create_index_lists(sample_count=16, micro_batch_size=8)
TOLERANCE = 1e-4
KEY = ("output", 0)  # any hashable value is a valid key
MEAN = OutputLayout(batch_axis=None, is_summed=False)
SUM = OutputLayout(batch_axis=None, is_summed=True)
NUMPY_OPS = SimpleNamespace(
    get_dtype=lambda array: array.dtype.name,
    get_rank=np.ndim,
    cast=np.asarray,
    detach=np.asarray,
    convert_to_tensor=np.asarray,
    reduce_sum=np.sum,
    repeat=np.repeat,
    concatenate=np.concatenate,
)


def create_run(function):
    return lambda indices: {KEY: np.asarray(function(SAMPLES[indices]))}


def compare_function(function, is_stochastic=False):
    return differential_test.compare_runs(create_run(function), INDEX_LISTS, is_stochastic, TOLERANCE)


def find_function_reduction(function, is_stochastic=False):
    values = compare_function(function, is_stochastic).reduced_values[KEY]
    return differential_test.find_reduction(values, is_stochastic, TOLERANCE)


def apply_dropout(x):
    """Like a framework's generator, it gives runs of one size the same mask, and other sizes an unrelated one."""
    return x * (np.random.RandomState(len(x)).uniform(size=x.shape) > 0.2)


def mask_last_logit(logits):
    return np.where([True, True, False], logits, np.float32(-1e9))


@pytest.mark.parametrize(
    "function, expected_axis, expected_rank",
    [
        pytest.param(np.tanh, 0, 2, id="batch_major"),
        pytest.param(np.transpose, 1, 2, id="time_major"),
        pytest.param(lambda x: x.astype(str), 0, 2, id="strings"),
        pytest.param(lambda x: x.argmax(axis=1), 0, 1, id="integers"),
        pytest.param(lambda x: np.tile(x[:, :1], 8), 0, 2, id="feature_axis_as_long_as_the_batch"),
        pytest.param(lambda x: np.tile(x, 30000), 0, 2, id="large"),
        pytest.param(lambda x: x[:, :0], 0, 2, id="empty"),
        pytest.param(lambda x: np.where(x > 1.5, x, -np.inf), 0, 2, id="infinite"),
        pytest.param(lambda x: x + 1e-6 * x.mean(), 0, 2, id="rounding_error"),
        pytest.param(lambda x: x * (1 + 1e-3 * (len(x) > 4)), 0, 2, id="kernel_for_each_size"),
    ],
)
def test_independent_output_gets_its_batch_axis(function, expected_axis, expected_rank):
    assert compare_function(function) == ({KEY: expected_axis}, {KEY: expected_rank}, [], {})


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x + 0.01 * x.mean(axis=0), id="batch_mean"),
        pytest.param(lambda x: x / x.max(axis=0), id="batch_maximum"),
        pytest.param(lambda x: x + x[:1], id="first_sample"),
        pytest.param(lambda x: x + x[-1:], id="last_sample"),
        pytest.param(lambda x: x[::-1], id="reversed"),
        pytest.param(lambda x: x @ x.T, id="two_batch_axes"),
        pytest.param(lambda x: x / len(x), id="batch_size"),
        pytest.param(lambda x: x + np.arange(len(x))[:, None], id="sample_index"),
        pytest.param(lambda x: np.arange(len(x)), id="integer_sample_index"),
        pytest.param(lambda x: x if len(x) > 4 else x[:, 0], id="rank"),
        pytest.param(lambda x: np.tile(x + 0.01 * x.mean(axis=0), 30000), id="large"),
        pytest.param(lambda x: mask_last_logit(x + 0.01 * x.mean(axis=0)), id="batch_mean_with_masked_logit"),
        pytest.param(lambda x: mask_last_logit(x * len(x)), id="batch_size_with_masked_logit"),
    ],
)
def test_cross_sample_dependency_is_detected(function):
    assert compare_function(function).dependent_keys == [KEY]


def test_only_the_dependent_outputs_are_reported():
    def run(indices):
        x = SAMPLES[indices]
        results = {"independent": 2 * x, "centered": x - x.mean(axis=0)}
        return dict(results, optional=x) if len(x) > 4 else results

    comparison = differential_test.compare_runs(run, INDEX_LISTS, False, TOLERANCE)
    assert sorted(comparison.dependent_keys) == ["centered", "optional"]


@pytest.mark.parametrize("is_stochastic, expected_keys", [(True, []), (False, [KEY])])
def test_dropout_is_allowed_only_in_a_stochastic_model(is_stochastic, expected_keys):
    assert compare_function(apply_dropout, is_stochastic).dependent_keys == expected_keys


def test_dropout_does_not_hide_a_dependency_on_other_samples():
    assert compare_function(lambda x: apply_dropout(x - x.mean(axis=0)), is_stochastic=True).dependent_keys == [KEY]


@pytest.mark.parametrize(
    "function, expected_layout",
    [
        pytest.param(np.mean, MEAN, id="mean"),
        pytest.param(lambda x: -1e-8 * x.mean(), MEAN, id="small_mean"),
        pytest.param(lambda x: x.mean() * 0, MEAN, id="zero"),
        pytest.param(lambda x: 3.0, MEAN, id="constant"),
        pytest.param(np.sum, SUM, id="sum"),
        pytest.param(lambda x: x.sum(axis=0), SUM, id="vector_sum"),
        pytest.param(lambda x: x.T @ x, SUM, id="outer_products"),
    ],
)
def test_additive_result_gets_its_reduction(function, expected_layout):
    assert find_function_reduction(function) == expected_layout


@pytest.mark.parametrize("reduce, expected_layout", [(np.mean, MEAN), (np.sum, SUM)])
def test_reduction_is_found_after_dropout(reduce, expected_layout):
    assert find_function_reduction(lambda x: reduce(apply_dropout(x)), is_stochastic=True) == expected_layout


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: (x.mean(axis=0) ** 2).sum(), id="squared_mean"),
        pytest.param(lambda x: x.var(axis=0), id="variance"),
        pytest.param(np.max, id="maximum"),
        pytest.param(lambda x: x.sum() * len(x), id="sum_times_size"),
        pytest.param(lambda x: x.sum() / (len(x) - 1), id="bessel_correction"),
        pytest.param(lambda x: x.sum() + 10, id="sum_with_offset"),
        pytest.param(lambda x: (x > 1.5).sum(), id="integer"),
        pytest.param(np.ravel, id="flattened"),
    ],
)
def test_non_additive_result_has_no_reduction(function):
    assert find_function_reduction(function) is None


def test_value_with_a_factor_of_zero_may_be_nan():
    values = ReducedValues(1.0, 2.0, np.nan, 4.0, np.nan, 6.0)
    assert values.multiply([1, 1, 0, 2, 0, 1]) == (1, 2, 0, 8, 0, 6)


def test_unseeded_random_output_is_not_repeatable():
    random_state = np.random.RandomState(0)
    run_with_noise = create_run(lambda x: x + random_state.normal(size=x.shape))
    assert differential_test.is_repeatable(create_run(apply_dropout), INDEX_LISTS[0], TOLERANCE)
    assert not differential_test.is_repeatable(run_with_noise, INDEX_LISTS[0], TOLERANCE)


def verify_token_mean(compute_weight):
    """Sample `index` has `index + 1` tokens. The loss is a mean over the tokens, and a metric over the samples."""

    def run(indices):
        losses = np.array(indices, "float64")
        return {LOSS_NAME: np.average(losses, weights=np.add(indices, 1)), "sample_mean": losses.mean()}

    config = SimpleNamespace(micro_batch_size=8, get_layers=list)
    return verify_weighted_means(config, run, compute_weight, 16, is_stochastic=False)


def test_metric_with_another_denominator_is_a_fallback_reason():
    reason = verify_token_mean(lambda indices: sum(indices) + len(indices))
    assert reason == "its sample_mean is not a mean by `weight`"


@pytest.mark.parametrize("compute_weight", [len, lambda indices: 1.0], ids=["sample_count", "constant"])
def test_weight_other_than_the_loss_denominator_raises(compute_weight):
    with pytest.raises(SplitError, match="`weight` is not what the loss divides by"):
        verify_token_mean(compute_weight)


def test_probe_indices_range_from_least_to_most_padded():
    lengths = np.arange(1, 41)
    token_ids = (np.arange(40) < lengths[:, None]).astype("int32")
    indices = differential_test.select_probe_indices([token_ids], batch_size=40)
    assert len(indices) == differential_test.MAX_PROBE_SAMPLES
    assert indices == sorted(set(indices), reverse=True)
    assert (indices[0], indices[-1]) == (39, 0)


@pytest.mark.parametrize(
    "array",
    [
        pytest.param(np.array([[0.5, 0.0], [-1.0, 0.0], [0.5, -0.5]]), id="floats"),
        pytest.param(np.array([[3, -100], [0, -100], [3, 4]]), id="labels"),
        pytest.param(np.array(["two words", "one", "three short words"]), id="strings"),
    ],
)
def test_padding_is_recognized_for_each_dtype(array):
    assert differential_test.select_probe_indices([array], batch_size=3) == [2, 0, 1]


@pytest.mark.parametrize(
    "sample_count, micro_batch_size, a, b",
    [(8, 100, [0, 1], [6, 7]), (16, 5, [0, 1], [14, 15]), (16, 2, [0], [15]), (2, 1, [0], [1]), (1, 4, [0], [0])],
)
def test_groups_are_the_first_and_the_last_samples(sample_count, micro_batch_size, a, b):
    index_lists = differential_test.create_index_lists(sample_count, micro_batch_size)
    assert ReducedValues(*index_lists) == ReducedValues(ab=a + b, ba=b + a, aa=a + a, bb=b + b, a=a, b=b)


@pytest.mark.parametrize("attribute_name", ["compute_dtype", "_compute_dtype", "dtype"])
@pytest.mark.parametrize("dtype, epsilon", [("float32", 2**-23), ("float16", 2**-10), ("bfloat16", 2**-7)])
def test_tolerances_exceed_the_rounding_error_of_the_least_precise_layer(attribute_name, dtype, epsilon):
    precision = Precision.from_layers([SimpleNamespace(dtype="float32"), SimpleNamespace(**{attribute_name: dtype})])
    assert epsilon < precision.value_tolerance < 1000 * epsilon
    assert precision.value_tolerance <= precision.gradient_tolerance


def test_large_gradient_scale_does_not_overflow_float16():
    assert Precision.from_layers([SimpleNamespace(dtype="float16")]).large_gradient_scale < np.finfo("float16").max


def test_test_loss_is_a_sum_over_the_samples():
    values = ReducedValues(*(differential_test.create_test_loss(NUMPY_OPS, [SAMPLES[index]]) for index in INDEX_LISTS))
    assert differential_test.find_reduction(values, False, TOLERANCE) == SUM


def test_test_loss_is_linear_in_scalars_and_ignores_integers():
    assert differential_test.create_test_loss(NUMPY_OPS, [np.float16(3), np.float32(-5), np.arange(4)]) == -2


def test_gradient_projection_is_linear():
    first, second = (differential_test.project_gradients(NUMPY_OPS, [x, None, x.sum()]) for x in (SAMPLES, SAMPLES**2))
    total = SAMPLES + SAMPLES**2
    assert first.shape == (2,)
    np.testing.assert_allclose(
        differential_test.project_gradients(NUMPY_OPS, [total, total.sum()]), first + second, 1e-4
    )


def test_projection_keeps_a_gradient_that_sums_to_zero():
    assert abs(differential_test.project_gradients(NUMPY_OPS, [np.array([[1.0, -1.0]])])) > 0.1


def test_no_gradient_has_no_projection():
    assert differential_test.project_gradients(NUMPY_OPS, [None]) is None


@pytest.mark.parametrize("weight", [np.zeros((), "float32"), np.full(8, 1e-4, "float16")], ids=["gate", "layer_scale"])
def test_small_weight_is_perturbed_repeatably(weight):
    perturbed_weight = differential_test.perturb_weight(weight)
    assert (perturbed_weight.shape, perturbed_weight.dtype) == (weight.shape, weight.dtype)
    assert np.all(perturbed_weight > 0.05)
    np.testing.assert_array_equal(differential_test.perturb_weight(weight), perturbed_weight)


@pytest.mark.parametrize("fan_in", [16, 1024])
def test_perturbed_kernel_has_a_gain_below_one_for_any_fan_in(fan_in):
    gains = np.linalg.norm(differential_test.perturb_weight(np.zeros((fan_in, 8))), axis=0)
    assert np.all((gains > 0.1) & (gains < 1))


@pytest.mark.parametrize("weight", [np.array([0.0, 0.5]), np.zeros(3, "int8"), np.zeros(0)], ids=str)
def test_other_weights_are_not_perturbed(weight):
    assert differential_test.perturb_weight(weight) is None
