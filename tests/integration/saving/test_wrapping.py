"""Wrapping a built-in optimizer during a run, and unwrapping it again, preserves its moments and `iterations`."""

import contextlib
import os

import formats
import loops
import numpy as np
import pytest
import reference
from formats import FORMATS, X, Y
from models import build_reference_model, fit_model
from reference import assert_close
from stack import (
    HAS_DISTRIBUTED_FIT,
    IS_GRAPH_OPTIMIZER,
    IS_KERAS3,
    IS_STANDALONE,
    TF_VERSION,
    get_mirrored_strategy,
    keras,
    requires_feature,
    tf,
    to_numpy,
    v1,
)

from accumshim import AdamAccumulate, SGDAccumulate, accumulate, adopt_checkpoint, stop_accumulating

# In graph-mode Keras, the built-in Adam reads `iterations` concurrently with its increment. Momentum SGD replaces it.
HAS_ADAM_RACE = IS_GRAPH_OPTIMIZER

MODEL_FILE_NAME = "model.keras" if IS_KERAS3 else "model.h5"
FULL_MODEL_FORMATS = [file_name for file_name in FORMATS if file_name in ("model.h5", "model.keras")]
VARIABLES_ONLY_FORMATS = [file_name for file_name in FORMATS if file_name not in FULL_MODEL_FORMATS]


def build_linear_model(optimizer):
    """Build a single layer. With two, graph-mode Keras' built-in update would race with the backward pass."""
    model = keras.Sequential([keras.layers.Dense(2, use_bias=False, kernel_initializer="ones", input_shape=(3,))])
    model.compile(optimizer, "mse")
    return model


def compute_linear_model_weights():
    """Return the reference weights of the linear model after 4 updates on batches of 8."""
    initial_weights = [np.ones((3, 2))]
    optimizer = reference.SGD(initial_weights, 0.1, 0.9) if HAS_ADAM_RACE else reference.Adam(initial_weights, 0.02)
    for x, y in zip(np.split(X, 4), np.split(Y, 4)):
        errors = x @ optimizer.weights[0] - y
        optimizer.step([2 * x.T @ errors / y.size])
    return optimizer.weights


def create_builtin_optimizer():
    if HAS_ADAM_RACE:
        return keras.optimizers.SGD(0.1, 0.9)
    return keras.optimizers.Adam(0.02, epsilon=1e-7)


def create_accumulating_optimizer():
    if HAS_ADAM_RACE:
        return SGDAccumulate(0.1, 0.9, accum_iters=4)
    return AdamAccumulate(0.02, accum_iters=4)


@pytest.mark.parametrize(
    "is_loaded, is_recompiled",
    [
        pytest.param(False, False, id="trained-assigned", marks=pytest.mark.essential),
        pytest.param(False, True, id="trained-recompiled"),
        pytest.param(True, False, id="loaded-assigned"),
        pytest.param(True, True, id="loaded-recompiled"),
    ],
)
def test_wrapping_trained_optimizer_preserves_its_state(is_loaded, is_recompiled, tmp_path):
    model = build_linear_model(create_builtin_optimizer())
    fit_model(model, X[:16], Y[:16], 8)
    if is_loaded:
        path = str(tmp_path / MODEL_FILE_NAME)
        model.save(path)
        model = keras.models.load_model(path)

    if is_recompiled:
        model.compile(accumulate(model.optimizer, 4), "mse")
    else:
        model.optimizer = accumulate(model.optimizer, 4)

    assert_close(fit_model(model, X[16:], Y[16:], 2), compute_linear_model_weights())
    assert to_numpy(model.optimizer.iterations) == 4


@pytest.mark.parametrize("is_trained", [False, True])
def test_optimizer_wrapped_by_assignment_is_saved_with_model(is_trained, tmp_path):
    model = build_reference_model("sgd")
    if is_trained:
        fit_model(model, X, Y, 8)
    model.optimizer = accumulate(model.optimizer, 4)
    fit_model(model, X[:4], Y[:4], 2)

    for file_name in FULL_MODEL_FORMATS:
        path = str(tmp_path / file_name)
        model.save(path)
        assert keras.models.load_model(path).optimizer.pending == 2


def test_wrapping_inside_fit_raises_and_leaves_optimizer_unwrapped():
    model = build_reference_model(create_builtin_optimizer())
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: accumulate(model.optimizer, 2))

    with pytest.raises(ValueError, match="running `fit`"):
        fit_model(model, X, Y, 8, callbacks=[callback])

    assert "_accumulation" not in vars(model.optimizer)


@pytest.mark.parametrize("file_name", VARIABLES_ONLY_FORMATS)
def test_checkpoint_of_builtin_optimizer_loads_into_accumulating_optimizer(file_name, tmp_path):
    path = str(tmp_path / file_name)
    builtin_model = build_reference_model(create_builtin_optimizer())
    fit_model(builtin_model, X[:16], Y[:16], 8)
    formats.save_model(builtin_model, path)

    model = formats.load_model(path, lambda: AdamAccumulate(0.02, accum_iters=4))

    reference_optimizer = reference.Adam(reference.create_initial_weights(), 0.02)
    assert_close(fit_model(model, X[16:], Y[16:], 2), reference.train_on_batches(reference_optimizer, X, Y, 8))


@pytest.mark.parametrize(
    "is_recompiled, is_distributed",
    [
        pytest.param(False, False, id="not-recompiled"),
        pytest.param(True, False, id="recompiled"),
        pytest.param(False, True, id="distributed", marks=requires_feature(HAS_DISTRIBUTED_FIT, "distributed fit")),
    ],
)
def test_stop_accumulating_returns_builtin_optimizer_with_same_state(is_recompiled, is_distributed):
    with contextlib.ExitStack() as exit_stack:
        if is_distributed:
            exit_stack.enter_context(get_mirrored_strategy().scope())
        model = build_linear_model(create_accumulating_optimizer())
    fit_model(model, X[:16], Y[:16], 2)

    builtin_optimizer = stop_accumulating(model.optimizer)
    assert type(builtin_optimizer) is type(create_builtin_optimizer())
    assert model.optimizer is builtin_optimizer

    if is_recompiled:
        model.compile(builtin_optimizer, "mse")
    assert_close(fit_model(model, X[16:], Y[16:], 8), compute_linear_model_weights())


@requires_feature(IS_STANDALONE or TF_VERSION != (1, 13), "built-in optimizer that resumes in `fit`")
def test_files_saved_after_stop_accumulating_resume_without_accumshim(tmp_path):
    def create_rmsprop():
        return keras.optimizers.RMSprop(0.02)

    model = build_reference_model(accumulate(create_rmsprop(), 4))
    fit_model(model, X[:16], Y[:16], 2)
    stop_accumulating(model.optimizer)
    paths = [str(tmp_path / file_name) for file_name in FORMATS]
    for path in paths:
        formats.save_model(model, path)
    uninterrupted_weights = fit_model(model, X[16:24], Y[16:24], 8)

    for path in paths:
        resumed_weights = fit_model(formats.load_model(path, create_rmsprop), X[16:24], Y[16:24], 8)
        # Compare only the last layer, whose gradients do not race with the built-in update.
        assert_close(resumed_weights[2:], uninterrupted_weights[2:])
    assert not any(b"accumshim" in file_path.read_bytes() for file_path in tmp_path.iterdir())


def test_stop_accumulating_raises_for_pending_gradients_emulated_option_or_builtin_optimizer():
    model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
    fit_model(model, X[:2], Y[:2], 2)
    with pytest.raises(ValueError, match="flush"):
        stop_accumulating(model.optimizer)
    assert model.optimizer.accum_iters == 4
    assert model.optimizer.pending == 1

    with pytest.raises(ValueError, match="global_clipnorm"):
        stop_accumulating(accumulate(create_builtin_optimizer(), 4, global_clipnorm=1.0))

    with pytest.raises(TypeError, match="takes an accumulator"):
        stop_accumulating(create_builtin_optimizer())


class SessionModel:
    """A partitioned weight in the default TF1 graph, whose gradient is the fed value."""

    def __init__(self, optimizer):
        partitioner = v1.fixed_size_partitioner(2)
        weight = v1.get_variable("weight", [4], initializer=v1.ones_initializer(), partitioner=partitioner)
        self.gradient = v1.placeholder("float32", (4,))
        # Scripts often call `minimize` in a name scope, which renames Adam's `beta1_power` and `beta2_power`.
        with v1.name_scope("training"):
            global_step = v1.train.get_or_create_global_step()
            loss = tf.reduce_sum(tf.convert_to_tensor(weight) * self.gradient)
            self.train_op = optimizer.minimize(loss, global_step=global_step)
        self.weight = tf.convert_to_tensor(weight)
        self.saver = v1.train.Saver()

    def run_steps(self, session, gradients):
        for gradient in gradients:
            session.run(self.train_op, {self.gradient: gradient})


def write_saver_checkpoint(optimizer, gradients, directory):
    with loops.open_session() as session:
        model = SessionModel(optimizer)
        session.run(v1.global_variables_initializer())
        model.run_steps(session, gradients)
        return model.saver.save(session, str(directory / "model"), write_meta_graph=False)


@requires_feature(tf, "tf.train.Saver")
@pytest.mark.parametrize("is_preset", [False, True], ids=["wrapped", "preset"])
def test_adopt_checkpoint_resumes_from_saver_checkpoint_of_builtin_optimizer(is_preset, tmp_path):
    gradients = np.random.RandomState(0).normal(size=(4, 4))
    original_path = write_saver_checkpoint(v1.train.AdamOptimizer(0.02, epsilon=1e-7), gradients[:2], tmp_path)

    with loops.open_session() as session:
        if is_preset:
            optimizer = AdamAccumulate(0.02, accum_iters=2)
        else:
            optimizer = accumulate(v1.train.AdamOptimizer(0.02, epsilon=1e-7), 2)
        model = SessionModel(optimizer)

        converted_path = adopt_checkpoint(original_path, optimizer)
        assert adopt_checkpoint(tmp_path, optimizer) == converted_path
        assert os.path.exists(original_path + ".index")

        model.saver.restore(session, converted_path)
        model.run_steps(session, gradients[2:])

        reference_optimizer = reference.Adam([np.ones(4)], 0.02)
        for gradient in (gradients[0], gradients[1], gradients[2:].mean(axis=0)):
            reference_optimizer.step([gradient])
        assert_close([session.run(model.weight)], reference_optimizer.weights)
        assert session.run(optimizer.iterations) == 3


@requires_feature(tf, "tf.train.Saver")
def test_adopt_checkpoint_of_different_optimizer_raises_and_writes_no_files(tmp_path):
    path = write_saver_checkpoint(v1.train.MomentumOptimizer(0.1, 0.9), [np.ones(4)], tmp_path)
    original_files = sorted(tmp_path.iterdir())
    cases = [
        (lambda: AdamAccumulate(accum_iters=2), "another optimizer"),
        (lambda: SGDAccumulate(0.1, 0.9, accum_iters=2), "MomentumOptimizer"),
    ]

    for create_optimizer, expected_message in cases:
        with loops.open_session():
            optimizer = create_optimizer()
            SessionModel(optimizer)
            with pytest.raises(ValueError, match=expected_message):
                adopt_checkpoint(path, optimizer)

    assert sorted(tmp_path.iterdir()) == original_files


@requires_feature(tf and TF_VERSION < (2, 16), "Estimators")
def test_adopt_checkpoint_in_model_fn_resumes_estimator_with_different_accum_iters(tmp_path):
    def model_fn(features, mode, params, config):
        loss = tf.square(v1.get_variable("weight", initializer=1.0))
        optimizer = accumulate(v1.train.AdamOptimizer(0.02, epsilon=1e-7), params["accum_iters"])
        train_op = optimizer.minimize(loss, v1.train.get_global_step())
        adopt_checkpoint(config.model_dir, optimizer)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    for accum_iters in (1, 4, 2):
        estimator = tf.estimator.Estimator(model_fn, str(tmp_path), params={"accum_iters": accum_iters})
        estimator.train(lambda: tf.constant(0.0), steps=2)

    reference_optimizer = reference.Adam([1.0], 0.02)
    for _ in range(6):
        reference_optimizer.step([2 * reference_optimizer.weights[0]])
    assert_close([estimator.get_variable_value("weight")], reference_optimizer.weights)
