"""Backward compatibility: the files in tests/data, saved mid-cycle, load on the same Keras and on newer releases."""

import json
import pickle
import shutil
from pathlib import Path

import formats
import h5py
import loops
import numpy as np
import pytest
import reference
from formats import OPTIMIZER_FACTORIES, SAMPLES_BEFORE_SAVE, X, Y
from models import build_reference_model, fit_model, get_optimizer_state
from reference import assert_close
from stack import (
    IS_EAGER,
    IS_GRAPH_OPTIMIZER,
    IS_KERAS3,
    IS_OPTIMIZER_V2,
    IS_STANDALONE,
    KERAS_VERSION,
    PACKAGE,
    TF_VERSION,
    keras,
    requires_behavior,
    requires_feature,
    tf,
    to_numpy,
)
from stored_files import DATA_DIRECTORY, GENERATION, build_session_model, create_complex_run, get_stored_path

import accumshim

# Each stored file guards a released format, even where the code that loads it is covered by other tests.
pytestmark = pytest.mark.essential("tf112", "tf115", "tf22", "tf215", "tf222")

GENERATIONS = ["graph", "keras23", "optimizer_v2", "optimizer_v3", "keras3"]  # oldest first
EARLIER_GENERATIONS = GENERATIONS[: GENERATIONS.index(GENERATION)]

if EARLIER_GENERATIONS:
    parametrize_earlier_generations = pytest.mark.parametrize("generation", EARLIER_GENERATIONS)
else:
    parametrize_earlier_generations = requires_feature(False, "earlier generation")


def load_h5_model(path, **options):
    custom_objects = dict(accumshim.custom_objects(**options))
    if IS_KERAS3:  # It cannot resolve the loss name "mse" in these files.
        custom_objects["mse"] = keras.losses.mean_squared_error
    return keras.models.load_model(path, custom_objects)


def compute_uninterrupted_weights(optimizer_name):
    return fit_model(build_reference_model(OPTIMIZER_FACTORIES[optimizer_name]()), X, Y, 2)


def fit_remaining_samples(model):
    return fit_model(model, X[SAMPLES_BEFORE_SAVE:], Y[SAMPLES_BEFORE_SAVE:], 2)


@pytest.mark.parametrize(
    "optimizer_name, format_version",
    [("adam", 1), ("wrapped", 1), ("adam", 2), pytest.param("adam", 3, marks=pytest.mark.essential)],
)
def test_stored_model_files_resume(optimizer_name, format_version):
    has_tf22_input_layer = format_version >= 2 and IS_OPTIMIZER_V2
    if has_tf22_input_layer and TF_VERSION < (1, 15):
        pytest.skip("this framework has no loader for the input layer that TF 2.2 wrote into this file")
    if TF_VERSION == (1, 11) and not IS_STANDALONE:
        pytest.skip("this framework has no loader for standalone Keras 2.2's training config")

    uninterrupted_weights = compute_uninterrupted_weights(optimizer_name)
    for file_name in formats.FORMATS:
        if file_name == "model.keras" and TF_VERSION < (2, 15):
            continue  # The file is from TF 2.15, which names its layers differently.
        path = get_stored_path(optimizer_name, file_name, format_version)
        assert_close(formats.resume_training(path, optimizer_name), uninterrupted_weights)


@requires_feature(tf, "tf.train.Saver")
@pytest.mark.parametrize(
    "format_version, constructor_accum_iters", [(1, 2), pytest.param(2, 8, marks=pytest.mark.essential)]
)
def test_stored_saver_checkpoint_resumes(format_version, constructor_accum_iters):
    # The checkpoint was saved after the first 3 gradients, with accum_iters=2.
    gradients = reference.create_data(3)[1].tolist() + [[0.5, -2.0]]
    reference_optimizer = reference.Adam([[1.0, 2.0]], 0.02)
    for cycle_gradients in (gradients[:2], gradients[2:]):
        reference_optimizer.step(loops.compute_mean_gradients([[gradient] for gradient in cycle_gradients]))

    with loops.open_session() as session:
        _, weight, gradient_placeholder, train_op, saver = build_session_model(constructor_accum_iters)
        saver.restore(session, get_stored_path("adam", "saver", format_version))
        session.run(train_op, {gradient_placeholder: gradients[3]})
        assert_close([session.run(weight)], reference_optimizer.weights)


IS_BEFORE_KERAS_3_7 = IS_KERAS3 and KERAS_VERSION < (3, 7)


@pytest.mark.essential
@requires_feature(
    tf and IS_EAGER and TF_VERSION >= (2, 3) and not IS_BEFORE_KERAS_3_7,
    "checkpoints of an optimizer for complex variables",
)
def test_complex_checkpoint_without_imaginary_buffer_resumes():
    weight, optimizer, checkpoint = create_complex_run()
    checkpoint.restore(get_stored_path("complex", "checkpoint"))
    # In the formats that store state by position, the missing buffer makes the list one array shorter.
    optimizer.set_weights(get_optimizer_state(optimizer)[:-1])

    optimizer.apply_gradients([(tf.constant([3 + 4j], "complex64"), weight)])

    assert weight.numpy().tolist() == [-1 - 1j]


def load_pickled_optimizer(optimizer_name, format_version):
    path = Path(get_stored_path(optimizer_name, "optimizer.pickle", format_version))
    return pickle.loads(path.read_bytes())


@pytest.mark.essential
@requires_behavior(IS_KERAS3, "the stored pickle was written")
def test_format_1_pickle_restores_optimizer_config():
    optimizer = load_pickled_optimizer("adam", format_version=1)

    assert optimizer.accum_iters == 4
    assert optimizer.beta_1 == 0.5
    assert accumshim.detect().backend == "eager"


@requires_behavior(IS_KERAS3 and tf, "the stored pickle was written")
@pytest.mark.parametrize("format_version", [1, 2])
def test_pickle_of_optimizer_for_tf1_graph_restores_its_config(format_version):
    path = Path(get_stored_path("adam", "optimizer.pickle", format_version, generation="tf_train"))
    with tf.Graph().as_default():
        optimizer = pickle.loads(path.read_bytes())

        assert optimizer.accum_iters == 4
        assert optimizer.get_config()["beta_1"] == 0.5
        assert optimizer.get_config()["amsgrad"]
        assert b"PresetOptimizer" not in pickle.dumps(optimizer)


# A pickle refers to the framework's private modules, so it loads only on a release that has those modules.
PICKLE_KERAS_VERSIONS = {
    "graph": (2, 2),
    "keras23": (2, 3),
    "optimizer_v2": (2, 2),
    "optimizer_v3": (2, 15),
    "keras3": (3, 16),
}


@requires_behavior(
    PICKLE_KERAS_VERSIONS[GENERATION] == KERAS_VERSION and PACKAGE != "tf_keras", "the stored pickle was written"
)
@pytest.mark.parametrize(
    "optimizer_name, format_version",
    [("adam", 2), ("wrapped", 2), pytest.param("adam", 3, marks=pytest.mark.essential)],
)
def test_pickled_optimizer_resumes_incomplete_cycle(optimizer_name, format_version):
    model = build_reference_model(OPTIMIZER_FACTORIES[optimizer_name]())
    weights_when_pickled = fit_model(model, X[:SAMPLES_BEFORE_SAVE], Y[:SAMPLES_BEFORE_SAVE], 2)

    resumed_model = build_reference_model(load_pickled_optimizer(optimizer_name, format_version))
    resumed_model.set_weights(weights_when_pickled)

    assert resumed_model.optimizer.pending == 2
    assert resumed_model.optimizer.accum_iters == 4
    assert_close(fit_remaining_samples(resumed_model), fit_remaining_samples(model))


@parametrize_earlier_generations
@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_adam_from_earlier_keras_resumes(generation, format_version):
    model = load_h5_model(get_stored_path("adam", "model.h5", format_version, generation))
    assert to_numpy(model.optimizer.iterations) == 1
    assert model.optimizer.pending == 2
    assert model.optimizer.accum_iters == 4

    reference_optimizer = reference.Adam(reference.create_initial_weights(), 0.02, decay=0.5)
    assert_close(fit_remaining_samples(model), reference.train_on_batches(reference_optimizer, X, Y, 8))


@parametrize_earlier_generations
def test_wrapped_rmsprop_from_earlier_keras_keeps_its_state(generation):
    """Compares state instead of trained weights, because the generations add RMSprop's epsilon in different terms."""
    model = load_h5_model(get_stored_path("wrapped", "model.h5", 1, generation))

    first_gradients = reference.compute_gradients(reference.create_initial_weights(), X[:8], Y[:8])
    non_scalar_state = [array for array in get_optimizer_state(model.optimizer) if array.shape]
    second_moments = non_scalar_state[: len(first_gradients)]
    assert_close(second_moments, [0.1 * gradient**2 for gradient in first_gradients])
    assert model.optimizer.pending == 2


def insert_input_layer(path):
    """Move the input shape of a saved Sequential from its first layer to an explicit `InputLayer`.

    Keras 3 misreads the former, regardless of the optimizer.
    """
    with h5py.File(path, "r+") as h5_file:
        config_json = h5_file.attrs["model_config"]
        if isinstance(config_json, bytes):
            config_json = config_json.decode()
        model_config = json.loads(config_json)

        layers = model_config["config"]["layers"]
        batch_input_shape = layers[0]["config"].pop("batch_input_shape")
        input_config = {"batch_input_shape": batch_input_shape, "dtype": "float32", "name": "input"}
        layers.insert(0, {"class_name": "InputLayer", "config": input_config})
        h5_file.attrs["model_config"] = np.bytes_(json.dumps(model_config))


@pytest.mark.essential
@requires_feature(not IS_GRAPH_OPTIMIZER, "optimizer of a later generation than the copy-pasted Adam")
def test_file_of_copy_pasted_adam_resumes_in_newer_keras(tmp_path):
    path = shutil.copy(str(DATA_DIRECTORY / "recipe_adam.h5"), str(tmp_path))
    insert_input_layer(path)

    model = load_h5_model(path, accum_iters=4)
    assert to_numpy(model.optimizer.iterations) == 3

    recorded_run = np.load(str(DATA_DIRECTORY / "recipe_adam.npz"))
    weights = fit_model(model, recorded_run["x"], recorded_run["y"], 2)
    assert_close(weights, [recorded_run["kernel"], recorded_run["bias"]])


@requires_behavior(IS_OPTIMIZER_V2 and IS_EAGER, "format 1 wrote a SavedModel that cannot be loaded")
def test_variables_of_format_1_saved_model_resume_through_load_weights():
    model = build_reference_model(OPTIMIZER_FACTORIES["wrapped"]())
    model.load_weights(get_stored_path("wrapped", "saved-model-variables"))

    uninterrupted_weights = compute_uninterrupted_weights("wrapped")
    assert_close(fit_remaining_samples(model), uninterrupted_weights)
