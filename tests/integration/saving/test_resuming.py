"""Training that is saved in the middle of an accumulation cycle resumes as if it had not been interrupted."""

import copy
import json

import formats
import h5py
import numpy as np
import pytest
import reference
from formats import FORMATS, OPTIMIZER_FACTORIES, SAMPLES_BEFORE_SAVE, X, Y
from models import build_reference_model, fit_model, get_optimizer_state
from reference import assert_close, assert_identical
from stack import (
    IS_EAGER,
    IS_KERAS3,
    IS_OPTIMIZER_V3,
    IS_STANDALONE,
    TF_VERSION,
    keras,
    requires_feature,
    run_python,
    tf,
    to_numpy,
)
from stored_files import DATA_DIRECTORY

import accumshim
from accumshim import AdamAccumulate, SGDAccumulate

MODEL_FILE_NAME = "model.keras" if IS_KERAS3 else "model.h5"

create_adam = OPTIMIZER_FACTORIES["adam"]


def compute_adam_weights(x, y):
    """Return the reference result for `create_adam()`, on full batches of 8."""
    reference_optimizer = reference.Adam(reference.create_initial_weights(), 0.02, decay=0.5)
    return reference.train_on_batches(reference_optimizer, x, y, 8)


UNINTERRUPTED_WEIGHTS = compute_adam_weights(X, Y)


def build_interrupted_model(optimizer):
    model = build_reference_model(optimizer)
    fit_model(model, X[:SAMPLES_BEFORE_SAVE], Y[:SAMPLES_BEFORE_SAVE], 2)
    return model


def fit_remaining_samples(model):
    return fit_model(model, X[SAMPLES_BEFORE_SAVE:], Y[SAMPLES_BEFORE_SAVE:], 2)


@pytest.mark.parametrize("optimizer_name", [pytest.param("adam", marks=pytest.mark.essential), "wrapped"])
def test_saving_leaves_state_unchanged_and_every_format_resumes(optimizer_name, tmp_path):
    model = build_interrupted_model(OPTIMIZER_FACTORIES[optimizer_name]())
    state_before_save = get_optimizer_state(model.optimizer)
    paths = [str(tmp_path / file_name) for file_name in FORMATS]

    for path in paths:
        formats.save_model(model, path)
    assert_identical(get_optimizer_state(model.optimizer), state_before_save)

    uninterrupted_weights = fit_remaining_samples(model)
    for path in paths:
        assert_close(formats.resume_training(path, optimizer_name), uninterrupted_weights, tolerance=1e-6)


@pytest.mark.slow
def test_every_format_resumes_in_new_process(tmp_path):
    model = build_interrupted_model(create_adam())
    paths = [str(tmp_path / file_name) for file_name in FORMATS]
    for path in paths:
        formats.save_model(model, path)

    run_python(formats.__file__, tmp_path)

    for path in paths:
        resumed_weights = list(np.load(path + ".npz").values())
        assert_close(resumed_weights, UNINTERRUPTED_WEIGHTS)


LOAD_MODEL_SCRIPT = """
import sys

import accumshim
from stack import keras

model = keras.models.load_model(sys.argv[1], custom_objects=accumshim.custom_objects())
assert model.optimizer.pending == 2
"""


@pytest.mark.slow
def test_custom_objects_load_model_when_accumshim_is_imported_before_keras(tmp_path):
    path = str(tmp_path / MODEL_FILE_NAME)
    build_interrupted_model(create_adam()).save(path)

    run_python("-c", LOAD_MODEL_SCRIPT, path)


def test_flush_after_loading_model_checkpoint_applies_pending_gradients(tmp_path):
    path = str(tmp_path / MODEL_FILE_NAME)
    x = X[:SAMPLES_BEFORE_SAVE]
    y = Y[:SAMPLES_BEFORE_SAVE]
    fit_model(build_reference_model(create_adam()), x, y, 2, callbacks=[keras.callbacks.ModelCheckpoint(path)])

    loaded_model = keras.models.load_model(path, custom_objects={"AdamAccumulate": AdamAccumulate})
    loaded_model.optimizer.flush()

    assert_close(loaded_model.get_weights(), compute_adam_weights(x, y))


@requires_feature(IS_KERAS3 or (IS_EAGER and TF_VERSION >= (2, 8)), "BackupAndRestore")
def test_backup_and_restore_callback_resumes_incomplete_cycle(tmp_path):
    x = X[:SAMPLES_BEFORE_SAVE]
    y = Y[:SAMPLES_BEFORE_SAVE]

    class InterruptSecondEpoch(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyboardInterrupt

    def fit_with_backup(*extra_callbacks):
        callbacks = [keras.callbacks.BackupAndRestore(str(tmp_path / "backup")), *extra_callbacks]
        return fit_model(build_reference_model(create_adam()), x, y, 2, epochs=2, callbacks=callbacks)

    with pytest.raises(KeyboardInterrupt):
        fit_with_backup(InterruptSecondEpoch())
    weights = fit_with_backup()

    assert_close(weights, compute_adam_weights(np.tile(x, (2, 1)), np.tile(y, (2, 1))))


@requires_feature(tf and IS_EAGER and not IS_KERAS3, "SavedModel with an optimizer")
def test_saved_model_resumes_wherever_builtin_optimizer_resumes(tmp_path):
    def save_and_load(model, directory_name):
        path = str(tmp_path / directory_name)
        model.save(path, save_format="tf")
        return keras.models.load_model(path)

    model = build_interrupted_model(create_adam())
    loaded_model = save_and_load(model, "accumulating")
    uninterrupted_weights = fit_remaining_samples(model)
    resumed_weights = fit_remaining_samples(loaded_model)
    assert loaded_model.optimizer.accum_iters == 4

    builtin_model = build_interrupted_model(keras.optimizers.Adam(0.02))
    loaded_builtin_model = save_and_load(builtin_model, "builtin")
    builtin_uninterrupted_weights = fit_remaining_samples(builtin_model)
    builtin_resumed_weights = fit_remaining_samples(loaded_builtin_model)
    if not np.allclose(builtin_uninterrupted_weights[0], builtin_resumed_weights[0], atol=1e-6):
        pytest.skip("the built-in optimizer does not resume from a SavedModel on this stack")

    assert_close(resumed_weights, uninterrupted_weights)


@requires_feature(tf and IS_EAGER, "eager tf.train.Checkpoint")
def test_checkpoint_overrides_state_of_copied_optimizer(tmp_path):
    model = build_reference_model(create_adam())
    fit_model(model, X[:2], Y[:2], 2)
    target_model = build_reference_model(copy.deepcopy(model.optimizer))
    fit_model(model, X[2:SAMPLES_BEFORE_SAVE], Y[2:SAMPLES_BEFORE_SAVE], 2)
    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(str(tmp_path / "run"))

    tf.train.Checkpoint(model=target_model, optimizer=target_model.optimizer).restore(path)

    assert_close(fit_remaining_samples(target_model), UNINTERRUPTED_WEIGHTS)


@requires_feature(IS_KERAS3, "Nadam without `schedule_decay`")
def test_config_with_option_removed_from_keras_raises():
    optimizer = accumshim.accumulate("nadam", 2)
    config = optimizer.get_config()
    config["optimizer"]["config"]["schedule_decay"] = 0.1

    with pytest.raises(ValueError, match="schedule_decay"):
        type(optimizer).from_config(config)


def test_set_weights_with_wrong_shape_or_count_raises_and_leaves_state_unchanged():
    optimizer = build_interrupted_model(create_adam()).optimizer
    state = get_optimizer_state(optimizer)
    state_with_wrong_shape = [array + 1 for array in state[:-1]] + [np.zeros(9)]

    with pytest.raises(ValueError, match="shape"):
        optimizer.set_weights(state_with_wrong_shape)
    with pytest.raises(ValueError, match="arrays"):
        optimizer.set_weights(state[:-1])

    assert_identical(get_optimizer_state(optimizer), state)


def test_set_weights_with_builtin_state_clears_pending_micro_batches():
    builtin_optimizer = keras.optimizers.Adam(0.02)
    fit_model(build_reference_model(builtin_optimizer), X, Y, 8)
    optimizer = build_interrupted_model(create_adam()).optimizer

    optimizer.set_weights(get_optimizer_state(builtin_optimizer))

    assert to_numpy(optimizer.iterations) == 4
    assert optimizer.pending == 0


@requires_feature(IS_OPTIMIZER_V3, "second optimizer generation")
def test_wrapped_legacy_optimizer_resumes_as_legacy_optimizer(tmp_path):
    path = str(tmp_path / "model.h5")
    optimizer = accumshim.accumulate(keras.optimizers.legacy.Adam(0.02, decay=0.5), 4)
    build_interrupted_model(optimizer).save(path)

    assert_close(formats.resume_training(path, None), UNINTERRUPTED_WEIGHTS)


def convert_to_copy_pasted_sgd_file(path):
    """Edit an .h5 file of the built-in SGD into the file that the copy-pasted `SGDAccumulate` writes."""
    with h5py.File(path, "r+") as h5_file:
        training_config = json.loads(h5_file.attrs["training_config"].decode())
        training_config["optimizer_config"] = {
            "class_name": "SGDAccumulate",
            "config": {"lr": 0.1, "momentum": 0.9, "decay": 0.0, "nesterov": False, "accum_iters": 4},
        }
        h5_file.attrs["training_config"] = json.dumps(training_config).encode()

        # That class stores `iterations` as a float that counts micro-batches.
        optimizer_weights = h5_file["optimizer_weights"]
        iterations_name = optimizer_weights.attrs["weight_names"][0].decode()
        del optimizer_weights[iterations_name]
        optimizer_weights[iterations_name] = np.float32(8)


COPY_PASTED_ADAM_PATH = str(DATA_DIRECTORY / "recipe_adam.h5")
# Keras before 2.2.3 cannot load the model in that file, regardless of its optimizer.
requires_sequential_loader = requires_feature(
    IS_STANDALONE and keras.__version__ >= "2.2.3", "loader for Keras 2.2.4's Sequential"
)


@requires_feature(IS_STANDALONE, "files from the copy-pasted accumulating optimizers")
class TestFilesOfCopyPastedOptimizers:
    @requires_sequential_loader
    def test_loading_adam_without_accum_iters_raises(self):
        with pytest.raises(ValueError, match=r"custom_objects\(accum_iters=N\).*compile=False"):
            keras.models.load_model(COPY_PASTED_ADAM_PATH, custom_objects=accumshim.custom_objects())
        assert keras.models.load_model(COPY_PASTED_ADAM_PATH, compile=False).get_weights()

    @pytest.mark.essential
    @requires_sequential_loader
    def test_adam_resumes(self):
        model = keras.models.load_model(COPY_PASTED_ADAM_PATH, accumshim.custom_objects(accum_iters=4))
        assert isinstance(model.optimizer, AdamAccumulate)
        assert to_numpy(model.optimizer.iterations) == 3

        recorded_run = np.load(str(DATA_DIRECTORY / "recipe_adam.npz"))
        weights = fit_model(model, recorded_run["x"], recorded_run["y"], 2)
        assert_close(weights, [recorded_run["kernel"], recorded_run["bias"]])

    def test_sgd_resumes(self, tmp_path):
        path = str(tmp_path / "sgd.h5")
        builtin_model = build_reference_model(keras.optimizers.SGD(0.1, 0.9))
        fit_model(builtin_model, X[:16], Y[:16], 8)
        builtin_model.save(path)
        convert_to_copy_pasted_sgd_file(path)

        model = keras.models.load_model(path)
        assert isinstance(model.optimizer, SGDAccumulate)
        assert to_numpy(model.optimizer.iterations) == 2

        reference_optimizer = reference.SGD(reference.create_initial_weights(), 0.1, 0.9)
        expected_weights = reference.train_on_batches(reference_optimizer, X, Y, 8)
        assert_close(fit_model(model, X[16:], Y[16:], 2), expected_weights)
