"""Recompiling with different trainable variables, using several accumulators, and clearing the session."""

import numpy as np
import pytest
import reference
from models import build_reference_model, fit_model
from reference import assert_close, assert_identical
from stack import FRAMEWORK, IS_GRAPH_OPTIMIZER, IS_OPTIMIZER_V2, keras, requires_feature

from accumshim import AdamAccumulate, SGDAccumulate

X, Y = reference.create_data(16)
ACCEPTS_NEW_VARIABLES = IS_GRAPH_OPTIMIZER or IS_OPTIMIZER_V2

requires_freezing = requires_feature(FRAMEWORK != "jax", "recompiling with fewer weights")
requires_shared_optimizer = requires_feature(IS_OPTIMIZER_V2, "optimizer whose state two models can share")


def compile_with_trainable_layers(model, optimizer, **trainable_by_layer_name):
    for layer_name, is_trainable in trainable_by_layer_name.items():
        model.get_layer(layer_name).trainable = is_trainable
    model.compile(optimizer, loss="mse")


def get_weights_in_layer_order(model):
    """In some releases, the order of `model.get_weights()` depends on which layers are trainable."""
    return model.get_layer("hidden").get_weights() + model.get_layer("head").get_weights()


def apply_reference_update(weights, batch, trainable_layer_names):
    """Return `weights` after one SGD update of the named layers on the slice `batch` of X and Y."""
    gradients = reference.compute_gradients([weight.astype("float64") for weight in weights], X[batch], Y[batch])
    layer_names = ["hidden", "hidden", "head", "head"]
    return [
        weight - 0.1 * gradient if layer_name in trainable_layer_names else weight
        for weight, gradient, layer_name in zip(weights, gradients, layer_names)
    ]


@requires_freezing
def test_weights_frozen_during_cycle_are_not_updated(caplog):
    optimizer = SGDAccumulate(0.1, accum_iters=4)
    model = build_reference_model(optimizer)
    initial_weights = fit_model(model, X[:4], Y[:4], 2)
    compile_with_trainable_layers(model, optimizer, hidden=False)
    # Recompiling resets the state of a graph optimizer, including the incomplete cycle. Other optimizers keep both.
    cycle = slice(4, 12) if IS_GRAPH_OPTIMIZER else slice(0, 8)
    fit_model(model, X[4 : cycle.stop], Y[4 : cycle.stop], 2)

    weights = get_weights_in_layer_order(model)
    assert_identical(weights[:2], initial_weights[:2])
    assert_close(weights, apply_reference_update(initial_weights, cycle, ["head"]))
    assert optimizer.pending == 0
    assert "2 micro-batches" in caplog.text or "2 pending" in caplog.text


@pytest.mark.essential
@requires_feature(ACCEPTS_NEW_VARIABLES, "recompiling with more weights")
def test_unfrozen_weights_are_updated_after_recompiling():
    optimizer = SGDAccumulate(0.1, accum_iters=4)
    model = build_reference_model()
    compile_with_trainable_layers(model, optimizer, hidden=False)
    fit_model(model, X[:8], Y[:8], 2)
    compile_with_trainable_layers(model, optimizer, hidden=True)
    fit_model(model, X[8:], Y[8:], 2)

    expected = apply_reference_update(reference.create_initial_weights(), slice(0, 8), ["head"])
    expected = apply_reference_update(expected, slice(8, 16), ["hidden", "head"])
    assert_close(get_weights_in_layer_order(model), expected)


@requires_feature(not ACCEPTS_NEW_VARIABLES and FRAMEWORK != "jax", "optimizer that rejects new variables")
def test_unknown_variables_raise_as_in_builtin_optimizer():
    optimizer = SGDAccumulate(0.1, accum_iters=4)
    model = build_reference_model()
    compile_with_trainable_layers(model, optimizer, hidden=False)
    fit_model(model, X[:2], Y[:2], 2)
    compile_with_trainable_layers(model, optimizer, hidden=True)
    with pytest.raises((KeyError, ValueError), match="variable"):
        fit_model(model, X, Y, 2)
    assert optimizer.pending == 1


def test_two_accumulators_are_independent():
    first_model = build_reference_model(AdamAccumulate(0.02, accum_iters=2))
    second_model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
    for start in range(0, len(X), 2):
        batch = slice(start, start + 2)
        first_model.train_on_batch(X[batch], Y[batch])
        second_model.train_on_batch(X[batch], -Y[batch])

    initial_weights = reference.create_initial_weights()
    first_expected = reference.train_on_batches(reference.Adam(initial_weights, 0.02), X, Y, 4)
    second_expected = reference.train_on_batches(reference.Adam(initial_weights, 0.02), X, -Y, 8)
    assert_close(first_model.get_weights(), first_expected)
    assert_close(second_model.get_weights(), second_expected)


@requires_shared_optimizer
def test_accumulator_shared_by_gan_generator_and_discriminator_raises():
    optimizer = SGDAccumulate(accum_iters=2)
    discriminator = build_reference_model(optimizer)
    discriminator.train_on_batch(X, Y)
    discriminator.trainable = False
    latent_inputs = keras.Input((3,))
    generator = keras.layers.Dense(3)
    combined_model = keras.Model(latent_inputs, discriminator(generator(latent_inputs)))
    combined_model.compile(optimizer, loss="mse")
    with pytest.raises(ValueError, match="one accumulator for each model"):
        combined_model.train_on_batch(X, Y)


@requires_shared_optimizer
def test_accumulator_can_switch_models_between_cycles():
    optimizer = SGDAccumulate(0.1, accum_iters=4)
    first_model = build_reference_model(optimizer)
    second_model = build_reference_model(optimizer)
    fit_model(first_model, X[:8], Y[:8], 2)
    fit_model(second_model, X, Y, 2)
    fit_model(first_model, X[8:], Y[8:], 2)

    expected = reference.train_on_batches(reference.SGD(reference.create_initial_weights(), 0.1), X, Y, 8)
    assert_close(first_model.get_weights(), expected)
    assert_close(second_model.get_weights(), expected)


@requires_freezing
def test_alternating_trainable_layer_updates_only_that_layer():
    optimizer = SGDAccumulate(0.1, accum_iters=4)
    model = build_reference_model(optimizer)
    expected = fit_model(model, X[:8], Y[:8], 2)
    for layer_name in ("head", "hidden"):
        compile_with_trainable_layers(model, optimizer, hidden=layer_name == "hidden", head=layer_name == "head")
        fit_model(model, X[:8], Y[:8], 2)
        expected = apply_reference_update(expected, slice(0, 8), [layer_name])
    assert_close(get_weights_in_layer_order(model), expected)


def test_training_after_clear_session_gives_identical_weights():
    def train_and_clear_session():
        weights = fit_model(build_reference_model(AdamAccumulate(0.02, accum_iters=3)), X, Y, 2)
        keras.backend.clear_session()
        return weights

    first_weights = train_and_clear_session()
    second_weights = train_and_clear_session()
    assert_identical(first_weights, second_weights)
    assert np.abs(first_weights[0] - reference.create_initial_weights()[0]).max() > 0.01
