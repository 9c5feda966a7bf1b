"""The paths of the files in tests/data, and the models that they were saved from.

As a script, this writes the current stack's files in the newest format version. Never regenerate the files of a
released format version: they are what tests backward compatibility.
"""

import pickle
from pathlib import Path

import formats
import numpy as np
from models import build_reference_model, fit_model
from stack import IS_GRAPH_OPTIMIZER, IS_KERAS3, IS_OPTIMIZER_V2, IS_STANDALONE, KERAS_VERSION, keras, tf, v1

from accumshim import AdamAccumulate, SGDAccumulate

DATA_DIRECTORY = Path(__file__).parent.parent / "data"

# Version 3 adds a total weight, measured in loss denominators, which only Keras' training loop supplies.
_NEWEST_FORMAT_VERSION = 3


def _get_generation():
    if IS_STANDALONE and KERAS_VERSION >= (2, 3):
        return "keras23"  # Keras 2.3 renames `lr` to `learning_rate`, and adds `iterations` to RMSprop's state.
    if IS_GRAPH_OPTIMIZER:
        return "graph"
    if IS_OPTIMIZER_V2:
        return "optimizer_v2"
    if IS_KERAS3:
        return "keras3"
    return "optimizer_v3"


GENERATION = _get_generation()


def get_stored_path(setup_name, file_name, format_version=1, generation=GENERATION):
    """Return the path of a stored file.

    Args:
        setup_name: The training setup that was saved, such as "adam", "wrapped" or "complex".
        file_name: The file name, such as "model.h5".
        format_version: The format version.
        generation: The optimizer generation that wrote the file.
    """
    return str(DATA_DIRECTORY / f"format_{format_version}" / f"{generation}-{setup_name}-{file_name}")


def build_session_model(accum_iters=2):
    """Build a TF1 graph with a linear loss, whose gradient is the fed value.

    Returns:
        The optimizer, the weight, the gradient placeholder, the training op and a `Saver`.
    """
    weight = v1.get_variable("weight", initializer=[1.0, 2.0])
    gradient = v1.placeholder("float32", (2,))
    optimizer = AdamAccumulate(0.02, accum_iters=accum_iters)
    train_op = optimizer.minimize(tf.reduce_sum(weight * gradient))
    return optimizer, weight, gradient, train_op, v1.train.Saver()


def create_complex_run():
    """Return a complex64 weight, its optimizer, and a `tf.train.Checkpoint` of both."""
    variable_class = keras.Variable if IS_KERAS3 else tf.Variable
    weight = variable_class(np.zeros(1, "complex64"))
    optimizer = SGDAccumulate(0.5, accum_iters=2)
    optimizer.build([weight])
    return weight, optimizer, tf.train.Checkpoint(weight=weight, optimizer=optimizer)


def _write_stored_files():
    model = build_reference_model(AdamAccumulate(0.02, decay=0.5, accum_iters=8))
    model.optimizer.accum_iters = 4
    fit_model(model, formats.X[: formats.SAMPLES_BEFORE_SAVE], formats.Y[: formats.SAMPLES_BEFORE_SAVE], 2)

    for file_name in formats.FORMATS:
        formats.save_model(model, get_stored_path("adam", file_name, _NEWEST_FORMAT_VERSION))
    pickle_path = Path(get_stored_path("adam", "optimizer.pickle", _NEWEST_FORMAT_VERSION))
    pickle_path.write_bytes(pickle.dumps(model.optimizer, protocol=3))


if __name__ == "__main__":
    _write_stored_files()
