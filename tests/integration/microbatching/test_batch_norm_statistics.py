"""The moving statistics of BatchNormalization that normalizes over micro-batches."""

import numpy as np
import pytest
import reference
from models import fit_model
from reference import assert_close
from splitting import (
    TOKEN_IDS,
    TOKEN_TARGETS,
    X,
    Y,
    assert_fit_raises,
    assert_same_training,
    build_model,
    build_model_pair,
    dice_loss,
    layers,
    parametrize_strategies,
    requires_splitting,
    set_seeded_weights,
)
from stack import HAS_TRAIN_STEP, IS_KERAS3, IS_STANDALONE, TF_VERSION, keras, requires_feature, tf

from accumshim import split_batches

pytestmark = requires_splitting

# Indices into `get_weights()` of a model whose first weights are a BatchNormalization layer's.
MOVING_MEAN = 2
MOVING_STATISTICS = slice(2, 4)


def assert_same_moving_statistics(build_function, x, y, batch_sizes):
    """Train a plain and a split model on one batch of each size, and compare their statistics after every batch."""
    plain_model, split_model = build_model_pair(build_function, batch_norm="micro_batch")
    for batch_size in batch_sizes:
        actual = fit_model(split_model, x[:batch_size], y[:batch_size], batch_size)
        expected = fit_model(plain_model, x[:batch_size], y[:batch_size], batch_size)
        assert_close(actual[MOVING_STATISTICS], expected[MOVING_STATISTICS], 2e-5)
    assert np.abs(plain_model.get_weights()[MOVING_MEAN]).min() > 0.1


@pytest.mark.parametrize(
    "shape, loss",
    [
        pytest.param((3,), "mse", id="unfused-single_pass"),
        pytest.param((2, 2, 3), dice_loss, id="fused-gradient_caching"),
        pytest.param((3,), dice_loss, id="unfused-gradient_caching"),
        pytest.param((2, 2, 3), "mse", id="fused-single_pass"),
    ],
)
def test_moving_statistics_match_plain_fit_for_any_batch_size(shape, loss):
    noise = np.random.RandomState(0).normal(3, 1, (33, *shape))
    sample_offsets = np.arange(33) / 8  # Gives each micro-batch a different mean.
    x = (noise.T + sample_offsets).T.astype("float32")
    _, y = reference.create_data(33)

    def build():
        model_layers = [layers.BatchNormalization(momentum=0.8)]
        if len(shape) > 1:
            model_layers.append(layers.Flatten())
        return build_model(*model_layers, layers.Dense(2), shape=shape, loss=loss, optimizer="sgd")

    assert_same_moving_statistics(build, x, y, batch_sizes=[33, 7, 3])


@requires_feature(HAS_TRAIN_STEP and TF_VERSION >= (2, 12), "BatchNormalization that takes a mask")
def test_masked_moving_statistics_match_plain_fit():
    def build():
        return build_model(layers.Masking(), layers.BatchNormalization(momentum=0.5), layers.Dense(2), shape=(5, 2))

    x = ((TOKEN_TARGETS + 2) * (TOKEN_IDS > 0)[..., None]).astype("float32")
    assert_same_moving_statistics(build, x, TOKEN_TARGETS, batch_sizes=[27, 9])


@requires_feature(not IS_STANDALONE, "frozen BatchNormalization that runs in inference mode")
def test_frozen_layer_matches_plain_fit_for_any_micro_batch_size():
    def build():
        return build_model(layers.Dense(3), layers.BatchNormalization(trainable=False), layers.Dense(2), loss=dice_loss)

    assert_same_training(build, X, Y)
    plain_model, split_model = build_model_pair(build, micro_batch_size=1)
    assert_close(fit_model(split_model, X, Y, 11), fit_model(plain_model, X, Y, 11))


def test_micro_batch_with_one_value_per_channel_raises():
    model = build_model(layers.BatchNormalization(name="batch_norm"), layers.Dense(2))
    assert_fit_raises(model, "'batch_norm' has zero variance", X, Y, micro_batch_size=1, batch_norm="micro_batch")


def test_head_with_micro_batches_of_one_sample_matches_plain_fit_by_default():
    def build():
        return build_model(layers.Dense(3), layers.BatchNormalization(), layers.Dense(2))

    plain_model, split_model = build_model_pair(build, micro_batch_size=1)
    assert_close(fit_model(split_model, X[:11], Y[:11], 11), fit_model(plain_model, X[:11], Y[:11], 11))


@parametrize_strategies
def test_odd_last_batch_leaves_no_micro_batch_of_one_sample(loss):
    model = build_model(layers.BatchNormalization(center=False, scale=False), layers.Dense(2), loss=loss)
    split_batches(set_seeded_weights(model), 2, batch_norm="micro_batch").train_on_batch(X[:8], Y[:8])
    kernel, bias = model.get_weights()[-2:]

    # With a size of 2, the 7 samples form micro-batches of 3, 2 and 2.
    parts = [(part - part.mean(0)) / np.sqrt(part.var(0) + 1e-3) for part in (X[:3], X[3:5], X[5:7])]
    outputs = np.concatenate(parts) @ kernel + bias
    expected_loss = np.mean(np.square(outputs - Y[:7]))
    if loss is dice_loss:
        expected_loss = 1 - 2 * np.sum(outputs * Y[:7]) / np.sum(outputs**2 + Y[:7] ** 2)
    assert_close(model.fit(X[:7], Y[:7], 8, shuffle=False, verbose=0).history["loss"], [expected_loss], 1e-4)


@requires_feature(IS_STANDALONE, "global learning phase")
@pytest.mark.parametrize("shape", [(3,), (1, 1, 3)], ids=["unfused", "fused"])
def test_constant_learning_phase_matches_plain_moving_statistics(shape):
    def build():
        # The differential test runs for this layer, and must not take the batch's statistics for a dependency.
        unlisted_layer = layers.Lambda(lambda x: x + 0 * tf.linalg.diag_part(tf.linalg.diag(x)))
        return build_model(layers.BatchNormalization(momentum=0.5), unlisted_layer, layers.Reshape((3,)), shape=shape)

    keras.backend.set_learning_phase(1)
    try:
        assert_same_moving_statistics(build, X.reshape(-1, *shape) + 2, X, batch_sizes=[11])
    finally:
        keras.backend.clear_session()


def test_single_sample_with_several_values_per_channel_updates_moving_mean():
    model = split_batches(
        build_model(layers.BatchNormalization(momentum=0.5), shape=(5, 2)), 1, batch_norm="micro_batch"
    )
    weights = fit_model(model, TOKEN_TARGETS + 1, TOKEN_TARGETS, 9)
    assert np.abs(weights[MOVING_MEAN]).min() > 0.5


@requires_feature(not IS_KERAS3, "TimeDistributed that calls its layer once")
def test_moving_statistics_inside_time_distributed_match_plain_fit():
    def build():
        batch_norm = layers.TimeDistributed(layers.BatchNormalization(momentum=0.5))
        return build_model(batch_norm, layers.Dense(2), shape=(5, 2))

    assert_same_moving_statistics(build, TOKEN_TARGETS + 2, TOKEN_TARGETS, batch_sizes=[11])


def test_layers_are_detected_by_base_class_and_not_by_class_name():
    class NoBatchNormalization(layers.Dense):
        pass

    class RenamedLayer(layers.BatchNormalization):
        pass

    def build():
        return build_model(RenamedLayer(momentum=0.5), NoBatchNormalization(2))

    assert_same_moving_statistics(build, X + 2, Y, batch_sizes=[11])


@requires_feature(HAS_TRAIN_STEP, "shared layer whose updates do not race")
def test_shared_layer_updates_moving_statistics_once_per_call():
    def build():
        inputs = keras.Input((3,))
        shared_layer = layers.BatchNormalization(momentum=0.5)
        first_output = shared_layer(inputs)
        second_output = shared_layer(2 * inputs + 0 * first_output)  # The data dependency orders the two calls.
        model = keras.Model(inputs, first_output + second_output)
        model.compile("sgd", loss="mse")
        return model

    assert_same_moving_statistics(build, X + 2, X, batch_sizes=[11])
