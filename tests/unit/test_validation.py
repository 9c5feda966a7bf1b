"""Validation of the public functions' arguments."""

from types import SimpleNamespace

import numpy as np
import pytest

from accumshim.options import DefaultLearningRate, validate_global_clipnorm, validate_options
from accumshim.validation import validate_has_gradients, validate_positive_integer, validate_weight

DEFAULT_LEARNING_RATE = DefaultLearningRate(0.001)
FLOAT_OPTIONS = ["learning_rate", "decay", "momentum", "clipnorm", "clipvalue", "global_clipnorm"]


@pytest.mark.parametrize("value", [1, 8, np.int64(8), np.uint8(8)])
def test_positive_integer_is_converted_to_int(value):
    result = validate_positive_integer("accum_iters", value)
    assert result == value
    assert type(result) is int


@pytest.mark.parametrize("value", [0, -1, 2.0, 2.5, "4", True, None, [2]])
def test_invalid_integer_raises_with_the_parameter_and_its_value(value):
    with pytest.raises(ValueError) as exception_info:
        validate_positive_integer("accum_iters", value)
    assert f"accum_iters={value!r}" in str(exception_info.value)


@pytest.mark.parametrize("weight", [0, 3, 0.5, np.float32(0.5), np.uint8(3), np.array(2.0)])
def test_weight_is_converted_to_float(weight):
    result = validate_weight(weight)
    assert result == weight
    assert type(result) is float


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf, [1.0], np.ones(2), "1", True, None, 1j])
def test_invalid_weight_raises(weight):
    with pytest.raises(ValueError, match="`weight`"):
        validate_weight(weight)


def test_one_gradient_is_sufficient():
    validate_has_gradients([(None, "kernel"), (np.zeros(2), "bias")])


@pytest.mark.parametrize("grads_and_vars", [[], [(None, "kernel"), (None, "bias")]])
def test_missing_gradients_raise(grads_and_vars):
    with pytest.raises(ValueError, match="No gradients provided"):
        validate_has_gradients(grads_and_vars)


@pytest.mark.parametrize(
    "lr, options, expected",
    [(DEFAULT_LEARNING_RATE, {}, 0.001), (0.5, {}, 0.5), (DEFAULT_LEARNING_RATE, {"learning_rate": 0.5}, 0.5)],
)
def test_both_learning_rate_names_give_one_setting(lr, options, expected):
    settings = validate_options(lr, options)
    assert settings == {"learning_rate": expected}
    assert type(settings["learning_rate"]) is float


def test_passing_both_learning_rate_names_raises_even_for_the_default_value():
    with pytest.raises(ValueError, match="`lr`.*`learning_rate`"):
        validate_options(float(DEFAULT_LEARNING_RATE), {"learning_rate": 0.5})


def test_learning_rate_schedule_is_passed_through():
    schedule = object()
    assert validate_options(schedule, {})["learning_rate"] is schedule


@pytest.mark.parametrize("name", FLOAT_OPTIONS)
@pytest.mark.parametrize("value", [1, np.int64(1), np.float32(1)])
def test_float_option_is_converted_to_float(name, value):
    setting = validate_options(DEFAULT_LEARNING_RATE, {name: value})[name]
    assert setting == 1
    assert type(setting) is float


@pytest.mark.parametrize("name", FLOAT_OPTIONS)
@pytest.mark.parametrize("value", [-1, np.nan, "0.1"])
def test_invalid_float_option_raises_with_its_name(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        validate_options(DEFAULT_LEARNING_RATE, {name: value})


def test_other_options_keep_their_types_and_none_is_dropped():
    options = {"amsgrad": True, "ema_overwrite_frequency": 3, "name": "adam", "clipnorm": None}
    settings = validate_options(0.5, options)
    assert settings == {"learning_rate": 0.5, "amsgrad": True, "ema_overwrite_frequency": 3, "name": "adam"}
    assert settings["amsgrad"] is True
    assert type(settings["ema_overwrite_frequency"]) is int


def test_clipnorm_with_global_clipnorm_raises():
    with pytest.raises(ValueError, match="`clipnorm`.*`global_clipnorm`"):
        validate_options(0.5, {"clipnorm": 1.0, "global_clipnorm": 1.0})


def test_builtin_accumulation_raises():
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        validate_options(0.5, {"gradient_accumulation_steps": 2})


def test_global_clipnorm_is_converted_to_float_unless_it_is_none():
    optimizer = SimpleNamespace(clipnorm=None)
    assert validate_global_clipnorm(None, optimizer) is None
    assert type(validate_global_clipnorm(2, optimizer)) is float


@pytest.mark.parametrize("limit", [0, -1.0, np.nan, np.inf, "1", True])
def test_invalid_global_clipnorm_raises(limit):
    with pytest.raises(ValueError, match="global_clipnorm"):
        validate_global_clipnorm(limit, SimpleNamespace())


@pytest.mark.parametrize("name", ["clipnorm", "global_clipnorm"])
def test_global_clipnorm_raises_if_the_optimizer_already_limits_the_norm(name):
    with pytest.raises(ValueError, match="already"):
        validate_global_clipnorm(1.0, SimpleNamespace(**{name: 1.0}))
