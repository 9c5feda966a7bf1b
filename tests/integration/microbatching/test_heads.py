"""A head that needs the full batch trains as in plain `fit`, on every Keras that can split."""

import numpy as np
import pytest
from reference import assert_close
from splitting import (
    BATCH_SIZE,
    MICRO_BATCH_SIZE,
    AddLossLayer,
    X,
    Y,
    assert_fit_raises,
    assert_same_training,
    build_model,
    create_lambda_layer,
    create_sgd,
    layers,
    ops,
    requires_splitting,
)
from stack import IS_STANDALONE, keras, requires_feature

from accumshim import SplitError, get_split_plan, split_batches

pytestmark = requires_splitting


def create_encoder_layers():
    return [layers.Dense(8, activation="tanh"), layers.Dense(8, activation="tanh"), layers.Dense(3)]


def center_batch(values):
    return values - ops.mean(values, axis=0, keepdims=True)


class SimilarityHead(layers.Layer):
    def call(self, inputs):
        first, second = inputs
        return ops.softmax(ops.dot(first, ops.transpose(second)))

    def compute_output_shape(self, input_shapes):
        return (input_shapes[0][0], input_shapes[1][0])


def test_similarity_head_equals_plain_fit_evaluate_and_predict():
    def build_two_towers():
        inputs = [keras.Input((3,)), keras.Input((3,))]
        encoder = build_model(*create_encoder_layers())
        model = keras.Model(inputs, SimilarityHead(name="similarity")([encoder(tensor) for tensor in inputs]))
        model.compile(keras.optimizers.SGD(0.01), loss="categorical_crossentropy")
        return model

    inputs, labels = [X[:22], X[5:]], np.tile(np.eye(BATCH_SIZE, dtype="float32"), (2, 1))
    plain_model, split_model = assert_same_training(build_two_towers, inputs, labels, passes="segments")
    options = {"batch_size": BATCH_SIZE, "verbose": 0}
    expected_loss = plain_model.evaluate(inputs, labels, **options)
    assert split_model.evaluate(inputs, labels, **options) == pytest.approx(expected_loss, abs=1e-5)
    assert_close(split_model.predict(inputs, **options), plain_model.predict(inputs, **options), 1e-5)


def test_batch_norm_in_head_sees_full_batch_by_default():
    def build_projection_model():
        return build_model(*create_encoder_layers(), layers.BatchNormalization(name="head_norm"), layers.Dense(2))

    _, split_model = assert_same_training(build_projection_model, X, Y, passes="segments")
    plan = get_split_plan(split_model)
    assert (plan.full_batch_layers, plan.batch_norm_size) == (("head_norm",), BATCH_SIZE)


def test_batch_norm_that_would_need_much_memory_stays_in_micro_batches():
    model = build_model(layers.Dense(1024), layers.BatchNormalization(), layers.Dense(1024), layers.Dense(2))
    inputs = np.zeros((2**13, 3), "float32")
    plan = get_split_plan(split_batches(model, 16), inputs, inputs[:, :2])
    assert (plan.strategy, plan.full_batch_layers, plan.batch_norm_size) == ("single_pass", (), 16)


def test_free_bits_loss_equals_plain_fit():
    def compute_free_bits(values):
        return ops.sum(ops.maximum(ops.mean(ops.square(values), axis=0), 0.5)) * 0.01

    def build_autoencoder():
        return build_model(*create_encoder_layers(), AddLossLayer(compute_free_bits), layers.Dense(2))

    assert_same_training(build_autoencoder, X, Y, passes="segments")


def test_dropout_in_head_has_one_mask_for_loss_and_gradient():
    last_layer = layers.Dense(1, use_bias=False)
    model = build_model(layers.Dense(3), create_lambda_layer(center_batch), layers.Dropout(0.5), last_layer)
    model.compile(keras.optimizers.SGD(0.5), loss="mse")
    [old_kernel] = last_layer.get_weights()
    loss = split_batches(model, MICRO_BATCH_SIZE).train_on_batch(X, np.zeros((27, 1)))
    # The loss is quadratic in the kernel, so the kernel's product with its gradient is twice the loss.
    assert np.sum(old_kernel * (old_kernel - last_layer.get_weights()[0])) == pytest.approx(loss, rel=1e-4)


@requires_feature(IS_STANDALONE, "a graph without segments")
def test_standalone_keras_raises_for_dependence_in_the_middle():
    model_layers = [
        layers.Dense(4),
        create_lambda_layer(center_batch, "centering"),
        layers.Dense(2048),
        layers.Dense(2),
    ]
    model = build_model(*model_layers, optimizer=create_sgd())
    inputs = np.zeros((2**13, 3), "float32")
    assert_fit_raises(model, "depends on the other samples", inputs, inputs[:, :2], batch_size=len(inputs))


@requires_feature(IS_STANDALONE, "a graph without segments")
def test_standalone_keras_raises_for_full_batch_norm():
    with pytest.raises(SplitError, match="standalone Keras cannot"):
        split_batches(build_model(layers.BatchNormalization()), MICRO_BATCH_SIZE, batch_norm="full_batch")
