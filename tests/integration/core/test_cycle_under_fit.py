"""Accumulation cycles under `fit`, compared with the float64 reference."""

import numpy as np
import pytest
import reference
from models import (
    OPTIMIZER_CLASSES,
    OPTIMIZER_SETTINGS,
    build_reference_model,
    create_reference_optimizer,
    fit_model,
    get_optimizer_state,
    parametrize_settings,
)
from reference import assert_close, assert_identical
from stack import (
    IS_EAGER,
    IS_GRAPH_OPTIMIZER,
    IS_KERAS3,
    LEARNING_RATE_NAME,
    PACKAGE,
    keras,
    requires_behavior,
    requires_feature,
    to_numpy,
    v1,
)

from accumshim import AdamAccumulate, SGDAccumulate, accumulate

# In graph optimizers and in tf-keras, the built-in SGD multiplies its velocity by a momentum of 0, which keeps a NaN.
SGD_RECOVERS_FROM_NAN = not IS_GRAPH_OPTIMIZER and PACKAGE != "tf_keras"


def create_reference_adam():
    return reference.Adam(reference.create_initial_weights(), 0.02)


def count_accumulation_variables(model):
    """The optimizer's state ends with the micro-batch count, the total weight and one buffer for each model weight."""
    return 2 + len(model.weights)


@parametrize_settings
@pytest.mark.parametrize("accum_iters", [1, 4])
def test_fit_equals_large_batch(optimizer_name, options, accum_iters):
    x, y = reference.create_data(96)
    optimizer = OPTIMIZER_CLASSES[optimizer_name](accum_iters=accum_iters, **options)
    weights = fit_model(build_reference_model(optimizer), x, y, 8 // accum_iters)
    assert_close(weights, reference.train_on_batches(create_reference_optimizer(optimizer_name, options), x, y, 8))
    assert to_numpy(optimizer.iterations) == 12
    assert optimizer.pending == 0
    assert optimizer.accum_iters == accum_iters


def test_weights_and_slots_stay_identical_between_updates():
    x, y = reference.create_data(12)
    optimizer = AdamAccumulate(0.1, accum_iters=3)
    model = build_reference_model(optimizer)
    weights = fit_model(model, x[:6], y[:6], 2)
    builtin_state = get_optimizer_state(optimizer)[: -count_accumulation_variables(model)]
    for expected_pending in (1, 2):
        model.train_on_batch(x[6:8], y[6:8])
        assert optimizer.pending == expected_pending
        assert_identical(model.get_weights(), weights)
        assert_identical(get_optimizer_state(optimizer)[: len(builtin_state)], builtin_state)


def test_incomplete_cycle_continues_across_epochs_and_fit_calls():
    x, y = reference.create_data(10)
    model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
    fit_model(model, x, y, 2, epochs=3)
    fit_model(model, x, y, 2)
    expected = reference.train_on_batches(create_reference_adam(), np.tile(x, (4, 1)), np.tile(y, (4, 1)), 8)
    assert_close(model.get_weights(), expected)


def test_flush_without_pending_micro_batches_does_nothing():
    x, y = reference.create_data(4)
    optimizer = AdamAccumulate(0.1, accum_iters=2)
    optimizer.flush()
    model = build_reference_model(optimizer)
    weights = fit_model(model, x, y, 2)
    optimizer.flush()
    assert_identical(model.get_weights(), weights)
    assert to_numpy(optimizer.iterations) == 1


def test_flush_at_epoch_end_applies_incomplete_cycle():
    class FlushAtEpochEnd(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.optimizer.flush()

    x, y = reference.create_data(12)
    model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
    weights = fit_model(model, x, y, 2, epochs=2, callbacks=[FlushAtEpochEnd()])
    reference_optimizer = create_reference_adam()
    for _ in range(2):
        reference.train_on_batches(reference_optimizer, x, y, 8)
    assert_close(weights, reference_optimizer.weights)


def test_flush_and_discard_in_lambda_callback_take_effect():
    """The callback never reads `Callback.model`, which is what makes Keras on JAX write its state to the variables."""
    x, y = reference.create_data(12)
    optimizer = AdamAccumulate(0.02, accum_iters=4)
    pending_counts = []

    def on_batch_end(batch, logs):
        pending_counts.append(optimizer.pending)
        if batch == 1:
            optimizer.discard()
        elif batch == 4:
            optimizer.flush()

    callback = keras.callbacks.LambdaCallback(on_batch_end=on_batch_end)
    weights = fit_model(build_reference_model(optimizer), x, y, 2, callbacks=[callback])
    assert pending_counts == [1, 2, 1, 2, 3, 1]
    assert_close(weights, reference.train_on_batches(create_reference_adam(), x[4:10], y[4:10], 6))


@requires_feature(SGD_RECOVERS_FROM_NAN, "SGD that recovers from a NaN")
@pytest.mark.parametrize("nan_sample_count", [4, 8], ids=["incomplete_cycle", "complete_cycle"])
def test_restoring_weights_and_discarding_recovers_from_nan(nan_sample_count):
    x, y = reference.create_data(8)
    initial_weights = reference.create_initial_weights()
    optimizer = SGDAccumulate(0.1, accum_iters=4)
    model = build_reference_model(optimizer)
    fit_model(model, x[:nan_sample_count], y[:nan_sample_count] * np.nan, 2)
    model.set_weights(initial_weights)
    optimizer.discard()
    assert_close(fit_model(model, x, y, 2), reference.train_on_batches(reference.SGD(initial_weights, 0.1), x, y, 8))


def test_fit_with_every_layer_frozen_leaves_weights_unchanged():
    x, y = reference.create_data(4)
    model = build_reference_model()
    model.trainable = False
    for layer in model.layers:
        layer.trainable = False
    model.compile(keras.optimizers.Adam(), loss="mse")
    fit_model(model, x, y, 2)  # The built-in optimizer accepts such a model.

    model.compile(AdamAccumulate(accum_iters=2), loss="mse")
    assert_identical(fit_model(model, x, y, 2), reference.create_initial_weights())


def test_fit_on_generator_equals_large_batch():
    x, y = reference.create_data(32)

    def generate_batches():
        for _ in range(32):  # Keras prefetches beyond `steps_per_epoch`.
            for start in range(0, len(x), 2):
                yield x[start : start + 2], y[start : start + 2]

    model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
    model.test_on_batch(x, y)  # Otherwise early Keras 3 consumes the first batch to build the model.
    fit_generator = model.fit if IS_EAGER else model.fit_generator
    fit_generator(generate_batches(), steps_per_epoch=16, verbose=0)
    assert_close(model.get_weights(), reference.train_on_batches(create_reference_adam(), x, y, 8))


@requires_feature(IS_EAGER, "run_eagerly")
def test_fit_with_run_eagerly_equals_large_batch():
    x, y = reference.create_data(16)
    optimizer_name, options = OPTIMIZER_SETTINGS["adam-decay-clipvalue"]
    model = build_reference_model(OPTIMIZER_CLASSES[optimizer_name](accum_iters=4, **options), run_eagerly=True)
    expected = reference.train_on_batches(create_reference_optimizer(optimizer_name, options), x, y, 8)
    assert_close(fit_model(model, x, y, 2), expected)


@pytest.mark.parametrize("optimizer_name", sorted(OPTIMIZER_CLASSES))
def test_constraint_applies_once_per_update(optimizer_name):
    class HalvingConstraint(keras.constraints.Constraint):
        def __call__(self, weight):
            return weight * 0.5

    x, y = reference.create_data(16)
    optimizer = OPTIMIZER_CLASSES[optimizer_name](0.05, accum_iters=4)
    model = build_reference_model(optimizer, {"kernel_constraint": HalvingConstraint()})
    reference_optimizer = create_reference_optimizer(optimizer_name, {"lr": 0.05})
    for batch in (slice(0, 8), slice(8, 16)):
        reference.train_on_batches(reference_optimizer, x[batch], y[batch], 8)
        reference_optimizer.weights[0] *= 0.5
    assert_close(fit_model(model, x, y, 2), reference_optimizer.weights)


def test_update_clears_nan_from_buffers():
    x, y = reference.create_data(8)
    optimizer = SGDAccumulate(0.1, accum_iters=2)
    model = build_reference_model(optimizer)
    fit_model(model, x[:4], y[:4] * np.nan, 2)
    accumulation_state = get_optimizer_state(optimizer)[-count_accumulation_variables(model) :]
    assert not any(np.isnan(array).any() for array in accumulation_state)


def test_embedding_model_equals_large_batch():
    token_ids = np.random.RandomState(0).randint(0, 6, (16, 3))
    y = np.random.RandomState(1).normal(size=(16, 3, 2))
    _, table = reference.create_data(6)
    inputs = keras.Input((3,), dtype="int32")
    model = keras.Model(inputs, keras.layers.Embedding(6, 2)(inputs))
    model.set_weights([table])
    model.compile(AdamAccumulate(0.05, clipvalue=0.2, accum_iters=4), loss="mse")

    reference_optimizer = reference.Adam([table], 0.05, clipvalue=0.2)
    for batch in (slice(0, 8), slice(8, 16)):
        outputs = reference_optimizer.weights[0][token_ids[batch]]
        gradient = np.zeros((6, 2))
        np.add.at(gradient, token_ids[batch], 2 * (outputs - y[batch]) / y[batch].size)
        reference_optimizer.step([gradient])
    assert_close(fit_model(model, token_ids, y, 2), reference_optimizer.weights)


# test_cycle_in_custom_loops.py tests float64 on the other optimizer generations.
@requires_feature(IS_GRAPH_OPTIMIZER, "get_updates optimizers")
@pytest.mark.parametrize("settings_id", ["adam", "momentum-decay"])
def test_float64_model_in_graph_mode_keeps_its_precision(settings_id):
    optimizer_name, options = OPTIMIZER_SETTINGS[settings_id]
    x, y = reference.create_data(24)
    keras.backend.set_floatx("float64")
    try:
        model = build_reference_model(OPTIMIZER_CLASSES[optimizer_name](accum_iters=4, **options))
        weights = fit_model(model, x, y, 2)
    finally:
        keras.backend.set_floatx("float32")
    assert weights[0].dtype == "float64"
    expected = reference.train_on_batches(create_reference_optimizer(optimizer_name, options), x, y, 8)
    assert_close(weights, expected, tolerance=1e-7)


def test_recurrent_model_equals_large_batch():
    rng = np.random.RandomState(0)
    x = rng.randint(0, 9, (24, 3))
    y = rng.normal(size=(24, 2))

    def train_model(optimizer, batch_size):
        inputs = keras.Input((3,), dtype="int32")
        embeddings = keras.layers.Embedding(9, 4)(inputs)
        model = keras.Model(inputs, keras.layers.SimpleRNN(2)(embeddings))
        model.set_weights([np.random.RandomState(1).normal(0, 0.5, weight.shape) for weight in model.get_weights()])
        model.compile(optimizer, loss="mse")
        return fit_model(model, x, y, batch_size)

    weights = train_model(SGDAccumulate(0.1, accum_iters=4), 2)
    # The built-in update of a graph optimizer has a race condition with its own backward pass.
    large_batch_optimizer = SGDAccumulate(0.1) if IS_GRAPH_OPTIMIZER else keras.optimizers.SGD(0.1)
    assert_close(weights, train_model(large_batch_optimizer, 8))


@pytest.mark.parametrize("accum_iters", [1, 2, 1000])
def test_state_has_one_buffer_per_weight_unless_accum_iters_is_one(accum_iters):
    x, y = reference.create_data(4)
    optimizer = AdamAccumulate(0.01, accum_iters=accum_iters)
    builtin_optimizer = keras.optimizers.Adam(**{LEARNING_RATE_NAME: 0.01})
    fit_model(build_reference_model(optimizer), x, y, 2)
    fit_model(build_reference_model(builtin_optimizer), x, y, 2)

    expected_shapes = [array.shape for array in get_optimizer_state(builtin_optimizer)]
    if accum_iters > 1:
        expected_shapes += [(), ()]  # The micro-batch count and the total weight.
        expected_shapes += [weight.shape for weight in reference.create_initial_weights()]
    assert [array.shape for array in get_optimizer_state(optimizer)] == expected_shapes


@pytest.mark.essential
@requires_feature(IS_GRAPH_OPTIMIZER, "get_updates optimizers")
def test_inner_optimizer_ops_run_only_on_updates():
    calls = []

    def record_call():
        calls.append(1)
        return 0

    class RecordingSGD(keras.optimizers.SGD):
        def get_updates(self, loss, params):
            record_op = v1.py_func(record_call, [], "int64")
            return super().get_updates(loss, params) + [record_op]

    x, y = reference.create_data(2)
    model = build_reference_model(accumulate(RecordingSGD(), 3))
    call_counts = []
    for _ in range(6):
        model.train_on_batch(x, y)
        call_counts.append(len(calls))
    assert call_counts == [0, 0, 1, 1, 1, 2]


@requires_behavior(IS_GRAPH_OPTIMIZER, "the built-in update has a race condition on `iterations`")
@pytest.mark.parametrize(
    "settings_id", ["amsgrad", "momentum-decay", pytest.param("adam-decay-clipvalue", marks=pytest.mark.essential)]
)
def test_many_updates_have_no_race_condition(settings_id):
    optimizer_name, options = OPTIMIZER_SETTINGS[settings_id]
    x, y = reference.create_data(400)
    model = build_reference_model(OPTIMIZER_CLASSES[optimizer_name](accum_iters=2, **options))
    expected = reference.train_on_batches(create_reference_optimizer(optimizer_name, options), x, y, 4)
    assert_close(fit_model(model, x, y, 2), expected)


@pytest.mark.essential
@requires_feature(IS_KERAS3, "gradient_accumulation_steps")
def test_builtin_gradient_accumulation_steps_raises():
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        accumulate(keras.optimizers.Adam(gradient_accumulation_steps=2), 2)
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        AdamAccumulate(gradient_accumulation_steps=2)
