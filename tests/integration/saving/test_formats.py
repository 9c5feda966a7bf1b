"""An accumulating optimizer can be saved and copied in every way in which this stack's built-in optimizer can."""

import copy
import pickle
from functools import partial

import h5py
import loops
import numpy as np
import pytest
from formats import SAMPLES_BEFORE_SAVE, X, Y
from models import build_reference_model, fit_model, get_optimizer_state
from reference import assert_close
from stack import (
    FRAMEWORK,
    IS_EAGER,
    IS_KERAS3,
    IS_OPTIMIZER_V3,
    IS_STANDALONE,
    TF_VERSION,
    keras,
    requires_feature,
    requires_package,
    tf,
    to_numpy,
    v1,
)

from accumshim import AdamAccumulate, accumulate

MODEL_FILE_NAME = "model.keras" if IS_KERAS3 else "model.h5"
LOSS = keras.losses.MeanSquaredError() if IS_KERAS3 else "mse"


def fit_before_save(model):
    return fit_model(model, X[:SAMPLES_BEFORE_SAVE], Y[:SAMPLES_BEFORE_SAVE], 2)


def fit_after_save(model):
    return fit_model(model, X[SAMPLES_BEFORE_SAVE:], Y[SAMPLES_BEFORE_SAVE:], 2)


def copy_with_pickle(value):
    return pickle.loads(pickle.dumps(value))


# Each round trip saves or copies `model` and returns the model to resume with. Those that restore only variables
# load them into `target_model`.


def reload_model(model, target_model, directory, file_name, **save_options):
    path = str(directory / file_name)
    model.save(path, **save_options)
    return keras.models.load_model(path)


def reload_h5_model(model, target_model, directory):
    return reload_model(model, target_model, directory, "model.h5")


def reload_weights(model, target_model, directory, file_name):
    path = str(directory / file_name)
    model.save_weights(path)
    target_model.load_weights(path)
    return target_model


def reload_saved_model_variables(model, target_model, directory):
    model.save(str(directory / "saved_model"))
    target_model.load_weights(str(directory / "saved_model" / "variables" / "variables"))
    return target_model


def copy_state_tree(model, target_model, directory):
    target_model.set_state_tree(model.get_state_tree())
    return target_model


def reload_orbax_checkpoint(model, target_model, directory):
    path = str(directory / "orbax")
    callback = keras.callbacks.OrbaxCheckpoint(path, save_on_background=False)
    callback.set_model(model)
    callback.on_epoch_end(0)
    callback.on_train_end()
    return keras.models.load_model(path)


def copy_model(model, target_model, directory, copy_function):
    return copy_function(model)


def copy_optimizer(model, target_model, directory, copy_function):
    model.compile(copy_function(model.optimizer), loss="mean_squared_error")
    return model


IS_KERAS2_IN_TENSORFLOW = not IS_STANDALONE and not IS_KERAS3
# Standalone Keras defines `__setstate__` from 2.2.3 on, and later releases of tf.keras define `__deepcopy__`.
CAN_COPY_MODEL = IS_KERAS3 or hasattr(keras.Model, "__setstate__" if IS_STANDALONE else "__deepcopy__")

requires_model_copies = requires_feature(CAN_COPY_MODEL, "pickling or deep copying of models")

# The marks skip a round trip where it raises for the built-in optimizer.
ROUND_TRIPS = [
    pytest.param(reload_h5_model, id="h5"),
    pytest.param(partial(reload_model, file_name="model.keras"), id="keras"),
    pytest.param(
        partial(reload_model, file_name="saved_model", save_format="tf"),
        id="saved-model",
        marks=requires_feature(IS_KERAS2_IN_TENSORFLOW and IS_EAGER, "training of a model from a SavedModel"),
    ),
    pytest.param(
        reload_saved_model_variables,
        id="saved-model-variables",
        marks=requires_feature(IS_KERAS2_IN_TENSORFLOW and IS_EAGER, "SavedModel as the default format of `save`"),
    ),
    pytest.param(partial(reload_weights, file_name="model.weights.h5"), id="weights-h5"),
    pytest.param(
        partial(reload_weights, file_name="checkpoint"),
        id="weights-checkpoint",
        marks=requires_feature(
            IS_STANDALONE or (IS_KERAS2_IN_TENSORFLOW and TF_VERSION >= (1, 14)),
            '`save_weights` that accepts the file name "checkpoint"',
        ),
    ),
    pytest.param(
        copy_state_tree,
        id="state-tree",
        marks=[
            requires_feature(hasattr(keras.Model, "set_state_tree"), "state trees"),
            # On JAX the two models would share arrays, which a step of either model donates.
            requires_feature(FRAMEWORK != "jax", "`set_state_tree` that copies its arrays"),
        ],
    ),
    pytest.param(
        reload_orbax_checkpoint,
        id="orbax",
        marks=[
            requires_feature(hasattr(keras.callbacks, "OrbaxCheckpoint"), "OrbaxCheckpoint"),
            requires_package("orbax"),
        ],
    ),
    pytest.param(partial(copy_model, copy_function=copy_with_pickle), id="pickled-model", marks=requires_model_copies),
    pytest.param(partial(copy_model, copy_function=copy.deepcopy), id="deep-copied-model", marks=requires_model_copies),
    pytest.param(
        partial(copy_optimizer, copy_function=copy_with_pickle),
        id="pickled-optimizer",
        # From TF 2.4 on, a tf.keras optimizer holds local functions or weak references.
        marks=requires_feature(IS_KERAS3 or (IS_EAGER and TF_VERSION < (2, 4)), "pickling of built-in optimizers"),
    ),
    pytest.param(
        partial(copy_optimizer, copy_function=copy.deepcopy),
        id="deep-copied-optimizer",
        # From TF 2.11 on, a tf.keras optimizer holds the default distribution strategy, which is a singleton.
        marks=requires_feature(IS_EAGER and not IS_OPTIMIZER_V3, "deep copying of built-in optimizers"),
    ),
    pytest.param(partial(copy_optimizer, copy_function=copy.copy), id="shallow-copied-optimizer"),
]


def build_trained_model(is_wrapped):
    """Train with momentum SGD, whose gradient buffers come with row masks of a different shape."""
    name_options = {}
    if IS_KERAS3:  # A state tree is keyed by names, so they must be equal in every model.
        keras.backend.clear_session()
        name_options["name"] = "sgd"
    optimizer = keras.optimizers.SGD(0.1, 0.9, **name_options)
    if is_wrapped:
        optimizer = accumulate(optimizer, 4)
    model = build_reference_model(optimizer, loss=LOSS)
    fit_before_save(model)
    return model


def can_resume(run_round_trip, directory, is_wrapped):
    """Return whether training after the round trip equals uninterrupted training. Assert equal predictions."""
    model = build_trained_model(is_wrapped)
    target_model = build_trained_model(is_wrapped)
    uninterrupted_weights = fit_after_save(target_model)

    directory.mkdir()
    resumed_model = run_round_trip(model, target_model, directory)
    assert_close(resumed_model.predict(X, verbose=0), model.predict(X, verbose=0))

    try:
        resumed_weights = fit_after_save(resumed_model)
    except ValueError:  # Keras 3 loads a built-in optimizer from an .h5 file, and then cannot train with it.
        return False
    return np.allclose(resumed_weights[0], uninterrupted_weights[0], atol=1e-6)


@pytest.mark.parametrize("run_round_trip", ROUND_TRIPS)
def test_round_trip_resumes_wherever_builtin_optimizer_resumes(run_round_trip, tmp_path):
    builtin_resumes = can_resume(run_round_trip, tmp_path / "builtin", is_wrapped=False)
    wrapped_resumes = can_resume(run_round_trip, tmp_path / "wrapped", is_wrapped=True)

    # An accumulating optimizer resumes from an .h5 file even where the built-in one does not.
    if builtin_resumes or run_round_trip is reload_h5_model:
        assert wrapped_resumes


@requires_feature(tf, "tf.train")
def test_deep_copy_of_unused_tf_train_optimizer_trains():
    """An Estimator deep-copies its `params`, which may hold an optimizer."""
    copied_optimizer = copy.deepcopy(accumulate(v1.train.GradientDescentOptimizer(0.5), 2))
    with loops.open_session():
        loop = loops.SessionLoop(copied_optimizer, [np.zeros(1, "float32")])
        for gradient in (1.0, 3.0):
            loop.step([np.float32([gradient])])
        assert loop.get_weights()[0].tolist() == [-1.0]


def test_config_without_format_key_is_not_migrated_as_copy_pasted_optimizer():
    """The copy-pasted optimizers count micro-batches in `iterations`, so loading their state divides it."""
    source_model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
    fit_model(source_model, X, Y, 2)
    model = build_reference_model(AdamAccumulate.from_config({"lr": 0.02, "accum_iters": 4}))
    fit_model(model, X[:2], Y[:2], 2)

    model.optimizer.set_weights(get_optimizer_state(source_model.optimizer))
    assert to_numpy(model.optimizer.iterations) == 4

    assert AdamAccumulate.from_config({"lr": 0.02}).accum_iters == 1

    wrapped_optimizer = accumulate("sgd", 4)
    for invalid_accum_iters in (0, 2.5):
        config = dict(wrapped_optimizer.get_config(), accum_iters=invalid_accum_iters)
        with pytest.raises(ValueError, match="accum_iters"):
            type(wrapped_optimizer).from_config(config)


def test_subclass_with_different_default_learning_rate_loads_saved_value():
    class LowLearningRateAdam(AdamAccumulate):
        def __init__(self, lr=1e-5, **options):
            super().__init__(lr, **options)

    optimizer = LowLearningRateAdam.from_config(LowLearningRateAdam(0.5).get_config())

    assert np.isclose(to_numpy(optimizer.lr), 0.5)


def test_h5_file_with_missing_optimizer_weight_raises(tmp_path):
    path = str(tmp_path / "model.h5")
    model = build_reference_model(AdamAccumulate(accum_iters=4), loss=LOSS)
    fit_model(model, X, Y, 2)
    model.save(path)
    with h5py.File(path, "r+") as h5_file:
        attributes = h5_file["optimizer_weights"].attrs
        attributes["weight_names"] = attributes["weight_names"][:-1]

    with pytest.raises(RuntimeError, match=r"compile=False"):
        keras.models.load_model(path)


def test_model_with_layer_frozen_after_training_loads(tmp_path):
    path = str(tmp_path / MODEL_FILE_NAME)
    model = build_reference_model(AdamAccumulate(accum_iters=4))
    trained_weights = fit_model(model, X, Y, 2)
    model.get_layer("head").trainable = False
    model.save(path)

    assert_close(keras.models.load_model(path).get_weights(), trained_weights)


@requires_package("tensorflow_addons")
@pytest.mark.parametrize("optimizer_name", ["AdamW", "LAMB", "Lookahead"])
def test_tensorflow_addons_optimizer_resumes_from_h5(optimizer_name, tmp_path):
    from tensorflow_addons import optimizers

    if optimizer_name == "Lookahead":
        inner_optimizer = optimizers.Lookahead(keras.optimizers.legacy.Adam(0.02))
    else:
        inner_optimizer = getattr(optimizers, optimizer_name)(0.01)
    path = str(tmp_path / "model.h5")
    model = build_reference_model(accumulate(inner_optimizer, 4))
    fit_before_save(model)
    model.save(path)

    loaded_model = keras.models.load_model(path)

    uninterrupted_weights = fit_after_save(model)
    assert_close(fit_after_save(loaded_model), uninterrupted_weights, tolerance=1e-6)
