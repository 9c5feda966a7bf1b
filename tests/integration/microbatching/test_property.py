"""Random networks, losses, metrics, steps and sizes: each matches plain `fit`, with or without segments."""

import random

import numpy as np
import pytest
from reference import assert_close
from splitting import (
    TOKEN_IDS,
    AddLossLayer,
    build_model_pair,
    compute_loss_and_gradients,
    contrastive_loss,
    create_lambda_layer,
    dice_loss,
    fit_and_get_history,
    layers,
    ops,
    requires_splitting,
    rmse_loss,
)
from stack import FRAMEWORK, HAS_TRAIN_STEP, keras

from accumshim import get_split_plan

pytestmark = requires_splitting

HAS_STATEFUL_TRAIN_STEP = HAS_TRAIN_STEP and FRAMEWORK != "jax"
INDEPENDENT_LAYER_FACTORIES = [
    lambda: layers.Dense(3, activation="tanh"),
    lambda: layers.Dense(3, kernel_regularizer=keras.regularizers.l2(0.02)),
    lambda: layers.Dense(3, activity_regularizer=keras.regularizers.l2(0.002)),
    lambda: layers.SimpleRNN(3, return_sequences=True),
    lambda: AddLossLayer(lambda x: 0.1 * ops.mean(ops.square(x))),
    lambda: AddLossLayer(lambda x: 0.002 * ops.sum(ops.square(x))),
]
DEPENDENT_LAYER_FACTORIES = [
    lambda: create_lambda_layer(lambda x: x - ops.mean(x, 0), "dependent"),
    lambda: AddLossLayer(lambda x: ops.square(ops.mean(ops.exp(x))), name="dependent"),
]
LOSSES = [
    "mse",
    "mae",
    dice_loss,
    rmse_loss,
    lambda y_true, y_pred: contrastive_loss(ops.mean(y_true, 1), ops.mean(y_pred, 1)),
]
METRICS = [[], ["mse"], [rmse_loss]]


class GradientClippingModel(keras.Model):
    def train_step(self, data):
        x, y = data[:2]
        variables = self.trainable_weights[1:]  # All but the embedding table.

        def compute_loss():
            return dice_loss(y, self(x, training=True)) + sum(self.losses)

        loss, gradients = compute_loss_and_gradients(compute_loss, variables)
        clipped_gradients = [ops.clip(gradient, -0.05, 0.05) for gradient in gradients]
        self.optimizer.apply_gradients(zip(clipped_gradients, variables))
        return {"loss": loss}


def create_random_model_builder(rng, is_dependent):
    """Choose the layers, loss, metrics and train step of a model, and return a function that builds it."""
    layer_factories = rng.sample(INDEPENDENT_LAYER_FACTORIES, rng.randint(0, 2))
    dependent_layer_factory = rng.choice(DEPENDENT_LAYER_FACTORIES)
    if is_dependent:
        layer_factories.append(dependent_layer_factory)
    loss = rng.choice(LOSSES)
    metrics = rng.choice(METRICS)
    supports_mask = isinstance(loss, str) and metrics != [rmse_loss]
    mask_zero = rng.random() < 0.4 and supports_mask
    uses_custom_step = rng.random() < 0.3 and HAS_STATEFUL_TRAIN_STEP

    def build():
        inputs = keras.Input((5,), dtype="int32")
        hidden = layers.Embedding(9, 3, mask_zero=mask_zero)(inputs)
        for create_layer in layer_factories:
            layer = create_layer()
            layer.supports_masking = True
            hidden = layer(hidden)
        model_class = GradientClippingModel if uses_custom_step else keras.Model
        model = model_class(inputs, layers.Dense(2)(hidden))
        model.compile(keras.optimizers.SGD(0.05, 0.5), loss=loss, metrics=None if uses_custom_step else metrics)
        return model

    return build


def check_random_model(seed, is_dependent):
    rng = random.Random(seed)
    build = create_random_model_builder(rng, is_dependent)
    micro_batch_size = rng.randint(1, 6)
    batch_size = micro_batch_size + rng.randint(3, 9)
    sample_count = batch_size + rng.randint(1, batch_size)
    x = np.tile(TOKEN_IDS, (2, 1))[:sample_count]
    y = np.random.RandomState(seed).normal(size=(sample_count, 5, 2)).astype("float32")
    plain_model, split_model = build_model_pair(build, micro_batch_size)

    split_history = fit_and_get_history(split_model, x, y, batch_size)
    plain_history = fit_and_get_history(plain_model, x, y, batch_size)
    assert_close(split_model.get_weights(), plain_model.get_weights())
    assert_close(split_history, plain_history)
    assert get_split_plan(split_model).full_batch_layers == (("dependent",) if is_dependent else ())


@pytest.mark.parametrize("first_seed", [0, 4, 8])
def test_random_model_matches_plain_fit(first_seed):
    for seed in range(first_seed, first_seed + 3):
        check_random_model(seed, is_dependent=False)
    check_random_model(first_seed + 3, is_dependent=True)
