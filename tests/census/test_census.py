"""Compares `split_batches` with plain `fit` on each model of the census."""

import logging

import keras
import numpy as np
import pytest
from architectures import ARCHITECTURES, BATCH_SIZE, MICRO_BATCH_SIZE, STEP_COUNT

import accumshim

TOLERANCE = 1e-5
DIFFERENTIAL_TEST_LOG_TEXT = "needs the differential test"
STRATEGY_LOG_TEXTS = ("single pass", "gradient caching", "full-batch segments")


def build_compiled_model(architecture):
    """Return a compiled model and the data arguments of `fit`. Every call returns the same weights and data."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    model, data, compile_options = architecture.build()
    # SGD exposes a wrongly scaled gradient, which Adam would normalize.
    model.compile(optimizer=keras.optimizers.SGD(architecture.learning_rate, momentum=0.9), **compile_options)
    return model, data


def fit_model(model, data):
    """Train for `STEP_COUNT` steps, and return the logged loss of each."""
    losses = []
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: losses.append(float(logs["loss"])))
    model.fit(**data, batch_size=BATCH_SIZE, shuffle=False, verbose=0, callbacks=[callback])
    assert len(losses) == STEP_COUNT
    return losses


def copy_values(variables):
    return [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]


def compute_relative_errors(actual_arrays, expected_arrays):
    """Return the maximum error of each array, divided by its maximum expected magnitude if that exceeds 1."""
    errors = []
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        expected = np.asarray(expected, "float64")
        errors.append(np.abs(actual - expected).max() / max(1.0, np.abs(expected).max()))
    return np.array(errors)


def run_plain_fit(architecture):
    """Return the weights and the losses of plain `fit`, after asserting that its updates exceed `TOLERANCE`."""
    model, data = build_compiled_model(architecture)
    initial_values = copy_values(model.trainable_weights)
    losses = fit_model(model, data)
    changes = compute_relative_errors(copy_values(model.trainable_weights), initial_values)
    assert changes.max() > 100 * TOLERANCE, "The largest update is too small to expose a wrong gradient."
    assert np.median(changes) > TOLERANCE, "Most trainable weights changed by less than TOLERANCE."
    return copy_values(model.weights), losses


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda architecture: architecture.name)
def test_split_fit_equals_plain_fit(architecture, caplog, record_property):
    record_property("model_name", architecture.name)
    expected_weights, expected_losses = run_plain_fit(architecture)
    model, data = build_compiled_model(architecture)
    caplog.set_level(logging.INFO, logger="accumshim")

    losses = fit_model(accumshim.split_batches(model, MICRO_BATCH_SIZE), data)

    messages = [record.getMessage() for record in caplog.records if record.name.split(".")[0] == "accumshim"]
    differential_test_messages = [message for message in messages if DIFFERENTIAL_TEST_LOG_TEXT in message]
    strategies = [text for text in STRATEGY_LOG_TEXTS if any(text in message for message in messages)]
    record_property("outcome", "differential test" if differential_test_messages else "proved")
    record_property("strategy", ", ".join(strategies))
    record_property("message", " ".join(dict.fromkeys(differential_test_messages)))
    assert strategies, f"No strategy was logged, so no batch was split. Log: {messages}"
    assert ("full-batch segments" in strategies) == architecture.needs_segments

    weight_errors = compute_relative_errors(copy_values(model.weights), expected_weights)
    assert weight_errors.max() <= TOLERANCE, f"The error is largest in {model.weights[weight_errors.argmax()].path}."
    assert compute_relative_errors(losses, expected_losses).max() <= TOLERANCE
