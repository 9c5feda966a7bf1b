"""Training depends neither on `gc.get_objects` nor on the names of the user's modules and functions."""

import gc
import inspect
import sys

import numpy as np
import pytest
import reference
from models import build_reference_model, fit_model
from reference import assert_close
from stack import (
    HAS_TRAIN_STEP,
    IS_EAGER,
    IS_GRAPH_OPTIMIZER,
    IS_STANDALONE,
    TF_VERSION,
    keras,
    requires_feature,
    tf,
    to_numpy,
)

from accumshim import SGDAccumulate, accumulate, split_batches, stop_accumulating

X, Y = reference.create_data(16)


def test_assigned_accumulator_is_used_after_gc_freeze(monkeypatch):
    model = build_reference_model(keras.optimizers.SGD(0.1))
    fit_model(model, X[:2], Y[:2], 2)
    monkeypatch.setattr(gc, "get_objects", list)  # Simulates `gc.freeze()`, which Python 3.6 lacks.

    model.optimizer = accumulate(model.optimizer, 4)
    fit_model(model, X, Y, 2)
    assert to_numpy(model.optimizer.iterations) == 3

    stop_accumulating(model.optimizer)
    fit_model(model, X, Y, 8)
    assert to_numpy(model.optimizer.iterations) == 5


def test_new_accumulator_assigned_to_trained_model_is_used():
    model = build_reference_model(SGDAccumulate(0.5, accum_iters=2))
    initial_weights = fit_model(model, X[:4], Y[:4], 2)
    model.optimizer = SGDAccumulate(0.1, accum_iters=4)
    expected = reference.train_on_batches(reference.SGD(initial_weights, 0.1), X, Y, 8)
    assert_close(fit_model(model, X, Y, 2), expected)


@requires_feature(IS_STANDALONE or HAS_TRAIN_STEP, "train_step to split")
def test_accumulator_assigned_to_split_model_raises():
    model = split_batches(build_reference_model("sgd"), 4)
    fit_model(model, X, Y, 8)
    model.optimizer = accumulate(model.optimizer, 2)
    with pytest.raises(ValueError, match="already accumulates"):
        fit_model(model, X, Y, 8)


@requires_feature(IS_GRAPH_OPTIMIZER or HAS_TRAIN_STEP, "train_function attribute")
def test_train_function_wrapped_by_user_is_kept():
    model = build_reference_model(SGDAccumulate(0.1, accum_iters=2))
    if IS_GRAPH_OPTIMIZER:
        model._make_train_function()
    else:
        model.make_train_function()
    original_train_function = model.train_function
    call_count = 0

    def count_and_train(*arguments):
        nonlocal call_count
        call_count += 1
        return original_train_function(*arguments)

    model.train_function = count_and_train
    SGDAccumulate(accum_iters=2)  # Creating an accumulator makes accumshim check every model again.
    model.train_on_batch(X, Y)
    assert call_count == 1
    assert model.optimizer.pending == 1


@requires_feature(HAS_TRAIN_STEP and tf, "AutoGraph around a train_step")
@pytest.mark.parametrize(
    "jit_compile", [False, pytest.param(True, marks=requires_feature(TF_VERSION >= (2, 8), "jit_compile"))]
)
def test_hooks_do_not_change_whether_autograph_converts_train_step(jit_compile):
    function_names = []

    class RecordingModel(keras.Sequential):
        def train_step(self, data):
            function_names.append(sys._getframe().f_code.co_name)  # AutoGraph adds a prefix to the name.
            return super().train_step(data)

    SGDAccumulate(accum_iters=2)  # Installs the hooks.
    compile_options = {"jit_compile": True} if jit_compile else {}

    unhooked_model = RecordingModel([keras.layers.Dense(2)])
    unhooked_model.compile("sgd", "mse", **compile_options)
    original_make_train_function = inspect.unwrap(keras.Model.make_train_function)
    original_make_train_function(unhooked_model)
    unhooked_model.train_on_batch(X, Y)

    model = RecordingModel([keras.layers.Dense(2)])
    model.compile(SGDAccumulate(accum_iters=2), "mse", **compile_options)
    model.train_on_batch(X, Y)
    assert len(set(function_names)) == 1
    assert model.optimizer.pending == 1


CUSTOM_STEP_TEMPLATE = """
def {function_name}(model, optimizer):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x)))
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))
"""


@requires_feature(tf and IS_EAGER, "eager GradientTape")
@pytest.mark.parametrize("module_name, function_name", [("my_keras_loop", "run"), ("loop", "train_step")])
def test_custom_loop_over_two_models_is_independent_of_module_and_function_names(module_name, function_name):
    namespace = {"__name__": module_name, "tf": tf, "x": X}
    exec(CUSTOM_STEP_TEMPLATE.format(function_name=function_name), namespace)
    run_step = namespace[function_name]

    first_model = build_reference_model("sgd")
    second_model = build_reference_model("sgd")
    optimizer = SGDAccumulate(0.1, accum_iters=2)
    optimizer.build(first_model.trainable_weights + second_model.trainable_weights)
    run_step(first_model, optimizer)
    run_step(second_model, optimizer)

    # Each model has a gradient in one of the two micro-batches, which is equivalent to half the learning rate.
    reference_optimizer = reference.SGD(reference.create_initial_weights(), 0.05)
    expected = reference.train_on_batches(reference_optimizer, X, np.zeros_like(Y), 16)
    assert_close(first_model.get_weights(), expected)
    assert_close(second_model.get_weights(), expected)
