"""The moving statistics of BatchNormalization decay over as many samples as with the large batch."""

import numpy as np
import pytest
from models import build_reference_model, fit_model
from reference import assert_close
from stack import (
    HAS_TRAIN_STEP,
    IS_EAGER,
    IS_KERAS3,
    IS_STANDALONE,
    KERAS_VERSION,
    keras,
    requires_behavior,
    requires_feature,
    tf,
)

from accumshim import SGDAccumulate, adjust_batch_norm, custom_objects, split_batches, stop_accumulating

MOMENTUM = 0.8
CHANNEL_COUNT = 2
VECTOR_SHAPE = (CHANNEL_COUNT,)
IMAGE_SHAPE = (3, 3, CHANNEL_COUNT)
MODEL_FILE_NAME = "model.keras" if IS_KERAS3 else "model.h5"
# Keras 2.2 divides the moving average by 1 - momentum ** step_count.
HAS_BIAS_CORRECTION = IS_STANDALONE and KERAS_VERSION < (2, 3)

parametrize_input_shapes = pytest.mark.parametrize("input_shape", [VECTOR_SHAPE, IMAGE_SHAPE], ids=["unfused", "fused"])


def build_batch_norm_model(optimizer, input_shape):
    """Return a compiled model and its two BatchNormalization layers, of which the second is in a nested model.

    Both layers normalize the model's inputs, so their statistics do not depend on the trained weights.
    """
    direct_layer = keras.layers.BatchNormalization(momentum=MOMENTUM)
    nested_layer = keras.layers.BatchNormalization(momentum=MOMENTUM)
    nested_inputs = keras.Input(input_shape)
    nested_model = keras.Model(nested_inputs, nested_layer(nested_inputs))
    inputs = keras.Input(input_shape)
    model = keras.Model(inputs, keras.layers.Add()([direct_layer(inputs), nested_model(inputs)]))
    model.compile(optimizer, loss="mse")
    return model, [direct_layer, nested_layer]


def create_inputs(input_shape):
    """Return 8 samples filled with 1, followed by 8 samples filled with 3."""
    return np.concatenate([np.full((8,) + input_shape, value) for value in (1.0, 3.0)])


def assert_moving_means(batch_norm_layers, expected_mean):
    moving_means = [layer.get_weights()[2] for layer in batch_norm_layers]
    assert_close(moving_means, [np.full(CHANNEL_COUNT, expected_mean) for _ in batch_norm_layers])


def assert_fit_matches_large_batch_statistics(model, batch_norm_layers, input_shape, batch_size):
    """Fit on two large batches of 8 samples, and assert that the moving means decayed by MOMENTUM once for each."""
    x = create_inputs(input_shape)
    fit_model(model, x, x, batch_size)
    expected_mean = MOMENTUM * (1 - MOMENTUM) * 1 + (1 - MOMENTUM) * 3
    if HAS_BIAS_CORRECTION:
        expected_mean /= 1 - MOMENTUM**2
    assert_moving_means(batch_norm_layers, expected_mean)


@parametrize_input_shapes
def test_adjusted_momentum_gives_large_batch_moving_mean(input_shape):
    model, batch_norm_layers = build_batch_norm_model(SGDAccumulate(accum_iters=4), input_shape)
    adjust_batch_norm(model, 16)
    assert adjust_batch_norm(model, 4) is model
    assert [layer.momentum for layer in batch_norm_layers] == [MOMENTUM**0.25] * 2
    assert_fit_matches_large_batch_statistics(model, batch_norm_layers, input_shape, 2)


@requires_feature(not HAS_BIAS_CORRECTION, "moving average that can be reset")
def test_adjusting_trained_model_keeps_incomplete_cycle():
    model, batch_norm_layers = build_batch_norm_model(SGDAccumulate(accum_iters=4), VECTOR_SHAPE)
    model.train_on_batch(np.zeros((2, CHANNEL_COUNT)), np.zeros((2, CHANNEL_COUNT)))
    adjust_batch_norm(model, 4)
    assert_fit_matches_large_batch_statistics(model, batch_norm_layers, VECTOR_SHAPE, 2)
    assert model.optimizer.pending == 1


@pytest.mark.parametrize(
    "operation", [pytest.param("set_accum_iters", marks=pytest.mark.essential), "adjust_batch_norm"]
)
def test_momentum_change_in_callback_takes_effect_in_running_fit(operation):
    model, batch_norm_layers = build_batch_norm_model(SGDAccumulate(accum_iters=4), VECTOR_SHAPE)
    # The factors by which the moving mean decays over the first and the second 4 micro-batches.
    if operation == "set_accum_iters":
        adjust_batch_norm(model, 4)
        first_decay = MOMENTUM
        second_decay = MOMENTUM**2
    else:
        first_decay = MOMENTUM**4
        second_decay = MOMENTUM

    class ChangeAfterFirstCycle(keras.callbacks.Callback):
        def on_batch_end(self, batch, logs=None):
            if batch != 3:
                return
            if operation == "set_accum_iters":
                self.model.optimizer.accum_iters = 2
            else:
                adjust_batch_norm(self.model, 4)

    x = create_inputs(VECTOR_SHAPE)
    fit_model(model, x, x, 2, callbacks=[ChangeAfterFirstCycle()])
    expected_mean = second_decay * (1 - first_decay) + (1 - second_decay) * 3
    if HAS_BIAS_CORRECTION:
        # Keras 2.2 corrects the bias as if all 8 steps had used the latest momentum.
        expected_mean /= 1 - second_decay**2
    assert_moving_means(batch_norm_layers, expected_mean)
    assert model.optimizer.pending == 0


def test_accum_iters_of_optimizer_overrides_argument(caplog):
    model, batch_norm_layers = build_batch_norm_model("sgd", VECTOR_SHAPE)
    adjust_batch_norm(model, 16)
    model.compile(SGDAccumulate(accum_iters=4), loss="mse")
    assert_fit_matches_large_batch_statistics(model, batch_norm_layers, VECTOR_SHAPE, 2)

    adjust_batch_norm(model, 16)
    assert batch_norm_layers[0].momentum == MOMENTUM**0.25
    assert "which has 4" in caplog.text

    stop_accumulating(model.optimizer)
    assert batch_norm_layers[0].momentum == MOMENTUM


def test_loading_with_different_accum_iters_readjusts_momentum(tmp_path):
    model, batch_norm_layers = build_batch_norm_model(SGDAccumulate(accum_iters=16), VECTOR_SHAPE)
    path = str(tmp_path / MODEL_FILE_NAME)
    adjust_batch_norm(model, 16)
    model.save(path)
    loaded_model = keras.models.load_model(path, custom_objects(accum_iters=4))
    loaded_layer = loaded_model.get_layer(batch_norm_layers[0].name)
    assert_fit_matches_large_batch_statistics(loaded_model, [loaded_layer], VECTOR_SHAPE, 2)


@requires_feature(tf and IS_EAGER, "tf.function")
def test_new_accum_iters_with_compiled_custom_step_raises_until_adjusted():
    model, batch_norm_layers = build_batch_norm_model("sgd", VECTOR_SHAPE)
    optimizer = SGDAccumulate(accum_iters=4)
    adjust_batch_norm(model, 4)

    @tf.function
    def train_step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x, training=True))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))

    train_step(tf.ones((2, CHANNEL_COUNT)))
    with pytest.raises(RuntimeError, match=r"adjust_batch_norm\(model, 2\)"):
        optimizer.accum_iters = 2
    assert optimizer.accum_iters == 4
    assert batch_norm_layers[0].momentum == MOMENTUM**0.25

    adjust_batch_norm(model, 2)
    optimizer.accum_iters = 2
    assert optimizer.accum_iters == 2
    assert batch_norm_layers[0].momentum == MOMENTUM**0.5


def test_invalid_accum_iters_raises():
    with pytest.raises(ValueError, match="accum_iters"):
        adjust_batch_norm(build_reference_model(), 0)


@requires_feature(IS_STANDALONE or HAS_TRAIN_STEP, "train_step to split")
@parametrize_input_shapes
def test_split_batches_gives_large_batch_moving_mean_and_saves_original_momentum(input_shape, tmp_path):
    model, batch_norm_layers = build_batch_norm_model("sgd", input_shape)
    assert_fit_matches_large_batch_statistics(split_batches(model, 3), batch_norm_layers, input_shape, 8)
    path = str(tmp_path / MODEL_FILE_NAME)
    model.save(path)
    loaded_layer = keras.models.load_model(path).get_layer(batch_norm_layers[0].name)
    assert loaded_layer.momentum == MOMENTUM


@pytest.mark.essential
@requires_behavior(not IS_STANDALONE and not HAS_TRAIN_STEP, "tf.keras has no train_step")
def test_split_batches_without_train_step_raises_and_suggests_accumulator():
    with pytest.raises(NotImplementedError, match="AdamAccumulate"):
        split_batches(build_reference_model("sgd"), 4)
