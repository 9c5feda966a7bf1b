"""The reference network in Keras, and the optimizer settings that every interface is tested with."""

import contextlib

import numpy as np
import pytest
import reference
from stack import IS_KERAS3, IS_OPTIMIZER_V3, IS_STANDALONE, keras, to_numpy

from accumshim import AdamAccumulate, SGDAccumulate

OPTIMIZER_CLASSES = {"adam": AdamAccumulate, "sgd": SGDAccumulate}
_REFERENCE_CLASSES = {"adam": reference.Adam, "sgd": reference.SGD}

# Maps a test id to a key of OPTIMIZER_CLASSES and the constructor's options.
OPTIMIZER_SETTINGS = {
    "adam": ("adam", {"lr": 0.02}),
    "amsgrad": ("adam", {"lr": 0.02, "amsgrad": True, "beta_2": 0.5}),
    "adam-decay-clipvalue": ("adam", {"lr": 0.02, "decay": 0.5, "clipvalue": 0.1, "epsilon": 1e-2, "beta_1": 0.7}),
    "sgd-clipnorm": ("sgd", {"lr": 0.1, "clipnorm": 0.2}),
    "momentum-decay": ("sgd", {"lr": 0.1, "momentum": 0.9, "decay": 0.5}),
    "nesterov-global-clipnorm": ("sgd", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "global_clipnorm": 0.3}),
}

# Between them, these use the options whose implementation differs between releases: decay and clipping.
_ESSENTIAL_SETTINGS = ("adam-decay-clipvalue", "nesterov-global-clipnorm")


def _create_settings_parameter(settings_id):
    marks = [pytest.mark.essential] if settings_id in _ESSENTIAL_SETTINGS else []
    return pytest.param(*OPTIMIZER_SETTINGS[settings_id], id=settings_id, marks=marks)


parametrize_settings = pytest.mark.parametrize(
    "optimizer_name, options", [_create_settings_parameter(settings_id) for settings_id in OPTIMIZER_SETTINGS]
)


def create_reference_optimizer(optimizer_name, options, weights=None):
    """Create the NumPy equivalent of an accumulator with these options, by default for the reference network."""
    if IS_STANDALONE and "clipnorm" in options:
        # In standalone Keras, `clipnorm` limits the global norm.
        options = dict(options, clipnorm=None, global_clipnorm=options["clipnorm"])
    if weights is None:
        weights = reference.create_initial_weights()
    return _REFERENCE_CLASSES[optimizer_name](weights, **options)


def build_reference_model(optimizer=None, layer_options=(), **compile_options):
    """Build the network of `reference.compute_gradients`, and compile it if there is an `optimizer`.

    `layer_options` are passed to the hidden layer.
    """
    inputs = keras.Input((3,))
    hidden = keras.layers.Dense(5, activation="tanh", name="hidden", **dict(layer_options))(inputs)
    outputs = keras.layers.Dense(2, name="head")(hidden)
    model = keras.Model(inputs, outputs)
    model.set_weights(reference.create_initial_weights())
    if optimizer is not None:
        compile_options.setdefault("loss", "mse")
        model.compile(optimizer, **compile_options)
    return model


@contextlib.contextmanager
def use_dtype_policy(name):
    keras.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


def fit_model(model, x, y, batch_size, **options):
    """Fit without shuffling, and return the model's weights."""
    model.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0, **options)
    return model.get_weights()


def get_optimizer_state(optimizer):
    """Return the values of all variables of `optimizer` as NumPy arrays."""
    lacks_get_weights = IS_OPTIMIZER_V3 and not hasattr(optimizer, "get_weights")
    if not (IS_KERAS3 or lacks_get_weights):
        return optimizer.get_weights()
    variables = optimizer.variables
    if callable(variables):
        variables = variables()
    return [np.array(to_numpy(variable)) for variable in variables]
