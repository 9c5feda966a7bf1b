"""Schedules, clipping, weight decay and moving averages apply once per update, not once per micro-batch."""

import numpy as np
import pytest
import reference
from models import build_reference_model, fit_model
from reference import assert_close, assert_identical
from stack import (
    HAS_TRAIN_STEP,
    IS_GRAPH_OPTIMIZER,
    IS_KERAS3,
    IS_OPTIMIZER_V2,
    IS_OPTIMIZER_V3,
    TF_VERSION,
    keras,
    requires_behavior,
    requires_feature,
    tf,
    to_numpy,
    v1,
)

from accumshim import AdamAccumulate, SGDAccumulate, accumulate

X, Y = reference.create_data(24)
MICRO_BATCH_SIZE = 2
FULL_BATCH_SIZE = 8  # with accum_iters=4

requires_ema = requires_feature(IS_OPTIMIZER_V3 or IS_KERAS3, "EMA or weight decay")


def fit_on_micro_batches(optimizer, **fit_options):
    return fit_model(build_reference_model(optimizer), X, Y, MICRO_BATCH_SIZE, **fit_options)


def compute_reference_weights(reference_class, learning_rate, x=X, y=Y, **options):
    reference_optimizer = reference_class(reference.create_initial_weights(), learning_rate, **options)
    return reference.train_on_batches(reference_optimizer, x, y, FULL_BATCH_SIZE)


def assert_equals_builtin(create_optimizer):
    weights = fit_on_micro_batches(accumulate(create_optimizer(), 4))
    expected_weights = fit_model(build_reference_model(create_optimizer()), X, Y, FULL_BATCH_SIZE)
    assert_close(weights, expected_weights)


def test_accumulate_accepts_optimizer_name():
    weights = fit_on_micro_batches(accumulate("adam", 4))
    assert_close(weights, compute_reference_weights(reference.Adam, 0.001))


def test_wrapped_subclass_keeps_its_update_rule():
    class GradientDoublingAdam(keras.optimizers.Adam):
        """Overrides the method that each optimizer generation calls."""

        def get_gradients(self, loss, params):
            factor = 2 if IS_GRAPH_OPTIMIZER else 1
            return [gradient * factor for gradient in super().get_gradients(loss, params)]

        def _resource_apply_dense(self, grad, var):
            return super()._resource_apply_dense(grad * 2, var)

        def update_step(self, gradient, *args):
            return super().update_step(gradient * 2, *args)

    weights = fit_on_micro_batches(accumulate(GradientDoublingAdam(0.01, epsilon=1.0), 4))

    # For Adam, doubling the gradients is equivalent to halving epsilon.
    assert_close(weights, compute_reference_weights(reference.Adam, 0.01, epsilon=0.5))


@pytest.mark.essential
@requires_feature(TF_VERSION < (2, 0), "tf.train optimizers under fit in a graph")
def test_tf_train_optimizer_under_fit_equals_reference():
    optimizer = accumulate(v1.train.AdamOptimizer(0.02, epsilon=1e-7), 4)
    model = build_reference_model(optimizer)

    fit_model(model, X[:20], Y[:20], MICRO_BATCH_SIZE)
    assert optimizer.pending == 2

    optimizer.flush()
    assert_close(model.get_weights(), compute_reference_weights(reference.Adam, 0.02, X[:20], Y[:20]))


@requires_feature(not IS_GRAPH_OPTIMIZER, "schedules")
@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_learning_rate_schedule_advances_once_per_update(decay):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    config = SGDAccumulate(schedule, decay=decay, accum_iters=4).get_config()

    weights = fit_on_micro_batches(SGDAccumulate.from_config(config))

    reference_optimizer = reference.SGD(reference.create_initial_weights(), 0.1, decay=decay)
    for start in range(0, len(X), FULL_BATCH_SIZE):
        batch = slice(start, start + FULL_BATCH_SIZE)
        reference.train_on_batches(reference_optimizer, X[batch], Y[batch], FULL_BATCH_SIZE)
        reference_optimizer.lr /= 2
    assert_close(weights, reference_optimizer.weights)


@requires_ema
@pytest.mark.parametrize("ema_overwrite_frequency", [None, 2])
def test_weight_decay_schedule_clipping_and_ema_together_equal_builtin(ema_overwrite_frequency):
    def create_optimizer():
        optimizer = keras.optimizers.Adam(
            keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.7),
            weight_decay=0.5,
            global_clipnorm=0.3,
            epsilon=0.01,
            use_ema=True,
            ema_momentum=0.5,
            ema_overwrite_frequency=ema_overwrite_frequency,
        )
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return optimizer

    assert_equals_builtin(create_optimizer)


@requires_ema
def test_ema_before_first_update_leaves_model_weights_unchanged():
    weights = fit_on_micro_batches(AdamAccumulate(use_ema=True, accum_iters=100))
    assert_identical(weights, reference.create_initial_weights())


@requires_feature(IS_KERAS3, "SwapEMAWeights")
def test_swap_ema_weights_gives_same_validation_loss_as_builtin():
    def compute_validation_losses(optimizer, batch_size):
        history = build_reference_model(optimizer).fit(
            X,
            Y,
            batch_size=batch_size,
            epochs=2,
            validation_data=(X, Y),
            callbacks=[keras.callbacks.SwapEMAWeights()],
            shuffle=False,
            verbose=0,
        )
        return history.history["val_loss"]

    losses = compute_validation_losses(SGDAccumulate(0.1, use_ema=True, accum_iters=4), MICRO_BATCH_SIZE)
    expected_losses = compute_validation_losses(keras.optimizers.SGD(0.1, use_ema=True), FULL_BATCH_SIZE)
    assert_close(losses, expected_losses)


@requires_feature(IS_KERAS3, "SwapEMAWeights")
def test_swap_ema_weights_before_first_update_validates_initial_weights():
    model = build_reference_model(SGDAccumulate(use_ema=True, accum_iters=100))
    callback = keras.callbacks.SwapEMAWeights()

    history = model.fit(X, Y, MICRO_BATCH_SIZE, validation_data=(X, Y), callbacks=[callback], verbose=0)

    initial_loss = build_reference_model("sgd").evaluate(X, Y, verbose=0)
    assert_close(history.history["val_loss"], [initial_loss])


@requires_feature(IS_KERAS3, "loss_scale_factor")
def test_static_loss_scale_equals_builtin():
    assert_equals_builtin(lambda: keras.optimizers.SGD(0.1, loss_scale_factor=64.0))


@pytest.mark.essential
@requires_behavior(IS_OPTIMIZER_V2, "clipping may happen outside apply_gradients")
def test_clipnorm_of_inner_optimizer_applies_to_mean_gradient():
    weights = fit_on_micro_batches(accumulate(keras.optimizers.SGD(0.1, clipnorm=0.2), 4))
    assert_close(weights, compute_reference_weights(reference.SGD, 0.1, clipnorm=0.2))


def compute_adam_weights(learning_rate_per_epoch):
    reference_optimizer = reference.Adam(reference.create_initial_weights(), None, decay=0.5)
    for learning_rate in learning_rate_per_epoch:
        reference_optimizer.lr = learning_rate
        reference.train_on_batches(reference_optimizer, X, Y, FULL_BATCH_SIZE)
    return reference_optimizer.weights


def test_learning_rate_set_between_fit_calls_takes_effect():
    optimizer = AdamAccumulate(0.01, decay=0.5, accum_iters=4)
    model = build_reference_model(optimizer)
    fit_model(model, X, Y, MICRO_BATCH_SIZE)

    optimizer.lr = 0.02
    fit_model(model, X, Y, MICRO_BATCH_SIZE)

    optimizer.learning_rate = 0.03
    fit_model(model, X, Y, MICRO_BATCH_SIZE)

    if IS_KERAS3:
        optimizer.lr.assign(0.04)
    else:
        keras.backend.set_value(optimizer.lr, 0.04)
    weights = fit_model(model, X, Y, MICRO_BATCH_SIZE)

    assert_close(weights, compute_adam_weights([0.01, 0.02, 0.03, 0.04]))
    assert to_numpy(optimizer.lr) == np.float32(0.04)


def test_learning_rate_scheduler_callback_takes_effect():
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch, learning_rate: float(learning_rate) / 2)
    weights = fit_on_micro_batches(AdamAccumulate(0.04, decay=0.5, accum_iters=4), epochs=3, callbacks=[scheduler])
    assert_close(weights, compute_adam_weights([0.02, 0.01, 0.005]))


def test_reduce_lr_on_plateau_callback_takes_effect():
    callback = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=100)
    weights = fit_on_micro_batches(AdamAccumulate(0.04, decay=0.5, accum_iters=4), epochs=4, callbacks=[callback])
    assert_close(weights, compute_adam_weights([0.04, 0.04, 0.02, 0.01]))


@requires_feature(tf and HAS_TRAIN_STEP and TF_VERSION >= (2, 5), "TensorBoard logging of the learning rate")
def test_tensorboard_logs_scheduled_learning_rate(tmp_path):
    pytest.importorskip("tensorboard")
    optimizer = SGDAccumulate(keras.optimizers.schedules.ExponentialDecay(0.8, 1, 0.5), decay=0.5, accum_iters=4)

    fit_on_micro_batches(optimizer, callbacks=[keras.callbacks.TensorBoard(str(tmp_path), write_graph=False)])

    summaries = []
    for path in tmp_path.glob("train/events*"):
        for event in v1.train.summary_iterator(str(path)):
            summaries.extend(value for value in event.summary.value if value.tag == "epoch_learning_rate")
    logged_learning_rates = [summary.simple_value or tf.make_ndarray(summary.tensor) for summary in summaries]
    assert_close(logged_learning_rates, [0.1])


@pytest.mark.essential
@requires_feature(hasattr(keras.optimizers, "MultiOptimizer"), "MultiOptimizer")
def test_multi_optimizer_with_ema_and_unused_output_equals_builtin():
    def create_multi_optimizer():
        optimizers_by_pattern = {".*bias": keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5)}
        default_optimizer = keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)
        return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(default_optimizer, optimizers_by_pattern))

    def fit_and_check_set_weights(optimizer, batch_size):
        base_model = build_reference_model()
        unused_output = keras.layers.Dense(2, kernel_initializer="ones")(base_model.input)
        model = keras.Model(base_model.input, [base_model.output, unused_output])
        model.compile(optimizer, loss=["mse", None])
        weights = fit_model(model, X, [Y, Y], batch_size)

        new_state = [to_numpy(variable) + 1 for variable in optimizer.variables]
        optimizer.set_weights(new_state)
        assert_identical([to_numpy(variable) for variable in optimizer.variables], new_state)
        return weights

    weights = fit_and_check_set_weights(accumulate(create_multi_optimizer(), 4), MICRO_BATCH_SIZE)
    expected_weights = fit_and_check_set_weights(create_multi_optimizer(), FULL_BATCH_SIZE)
    assert_close(weights, expected_weights)


@requires_ema
def test_finalize_variable_values_of_wrapped_subclass_is_called():
    class RoundingSGD(keras.optimizers.SGD):
        def finalize_variable_values(self, var_list):
            for variable in var_list:
                variable.assign(np.round(to_numpy(variable), 1))

    weights = fit_on_micro_batches(accumulate(RoundingSGD(0.1), 4))

    assert_close(weights, [np.round(weight, 1) for weight in compute_reference_weights(reference.SGD, 0.1)])


@pytest.mark.essential
def test_global_clipnorm_applies_under_fit_after_config_round_trip():
    loss_scale_options = {"loss_scale_factor": 64.0} if IS_KERAS3 else {}
    optimizer = accumulate(keras.optimizers.SGD(0.1, **loss_scale_options), 4, global_clipnorm=0.3)

    weights = fit_on_micro_batches(type(optimizer).from_config(optimizer.get_config()))

    assert_close(weights, compute_reference_weights(reference.SGD, 0.1, global_clipnorm=0.3))


@requires_feature(HAS_TRAIN_STEP and TF_VERSION >= (2, 4), "LossScaleOptimizer")
@pytest.mark.parametrize(
    "is_legacy", [False, pytest.param(True, marks=requires_feature(IS_OPTIMIZER_V3, "second optimizer generation"))]
)
def test_micro_batch_that_overflows_does_not_advance_schedule(is_legacy):
    x, y = reference.create_data(16)
    # Insert 3 micro-batches with infinite targets after the first micro-batch.
    insertion_indices = [MICRO_BATCH_SIZE] * (3 * MICRO_BATCH_SIZE)
    x_with_overflow = np.insert(x, insertion_indices, 1, axis=0)
    y_with_overflow = np.insert(y, insertion_indices, np.inf, axis=0)
    optimizers_module = keras.optimizers.legacy if is_legacy else keras.optimizers
    inner_optimizer = optimizers_module.SGD(keras.optimizers.schedules.InverseTimeDecay(0.1, 1, 0.5))
    model = build_reference_model(keras.mixed_precision.LossScaleOptimizer(accumulate(inner_optimizer, 4)))

    weights = fit_model(model, x_with_overflow, y_with_overflow, MICRO_BATCH_SIZE)

    assert to_numpy(model.optimizer.inner_optimizer.iterations) == 2
    assert_close(weights, compute_reference_weights(reference.SGD, 0.1, x, y, decay=0.5))


@requires_feature(not IS_KERAS3, "optimizer whose `gradient_accumulation_steps` can be 1")
def test_optimizer_with_one_gradient_accumulation_step_is_accepted():
    """TensorFlow Privacy's optimizers have `gradient_accumulation_steps=1` by default."""
    inner_optimizer = keras.optimizers.SGD(0.1)
    inner_optimizer.gradient_accumulation_steps = 1

    weights = fit_on_micro_batches(accumulate(inner_optimizer, 4))

    assert_close(weights, compute_reference_weights(reference.SGD, 0.1))
