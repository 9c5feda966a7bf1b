"""Saving and loading in each file format from which this stack's built-in optimizers can resume.

`python formats.py DIRECTORY` resumes from each format's file in DIRECTORY, and writes the final weights to `FILE.npz`.
"""

import os
import sys

import numpy as np
import reference
from models import build_reference_model, fit_model
from stack import IS_EAGER, IS_KERAS3, IS_OPTIMIZER_V3, TF_VERSION, keras, tf

import accumshim

X, Y = reference.create_data(32)
SAMPLES_BEFORE_SAVE = 12  # With micro-batches of 2, this gives 1 update and 2 pending micro-batches.

OPTIMIZER_FACTORIES = {
    "adam": lambda: accumshim.AdamAccumulate(0.02, decay=0.5, accum_iters=4),
    "wrapped": lambda: accumshim.accumulate(keras.optimizers.RMSprop(0.02), 4),
}

# Each format is identified by a file name.
_IS_FORMAT_SUPPORTED = {
    "model.h5": not IS_KERAS3,
    "model.keras": IS_KERAS3 or (IS_OPTIMIZER_V3 and TF_VERSION >= (2, 13)),
    "model.weights.h5": IS_KERAS3,
    "checkpoint": tf is not None and IS_EAGER,
}
FORMATS = [file_name for file_name, is_supported in _IS_FORMAT_SUPPORTED.items() if is_supported]


def save_model(model, path):
    """Save `model` and its optimizer in the format that the suffix of `path` selects."""
    if path.endswith("checkpoint"):
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(path)
    elif path.endswith(".weights.h5"):
        model.save_weights(path)
    else:
        model.save(path)


def load_model(path, create_optimizer, custom_objects=None):
    """Load a file written by `save_model`. `create_optimizer` is called only for formats that store no config."""
    if path.endswith("checkpoint"):
        model = build_reference_model(create_optimizer())
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).restore(path).expect_partial()
    elif path.endswith(".weights.h5"):
        model = build_reference_model(create_optimizer())
        model.optimizer.build(model.trainable_variables)
        model.load_weights(path)
    else:
        model = keras.models.load_model(path, custom_objects)
    return model


def resume_training(path, optimizer_name):
    """Load a model saved after `SAMPLES_BEFORE_SAVE` samples, fit the remaining samples and return the weights.

    Args:
        path: The file to load.
        optimizer_name: A key of `OPTIMIZER_FACTORIES`, or None if the file stores the optimizer's config.
    """
    model = load_model(path, OPTIMIZER_FACTORIES.get(optimizer_name))
    assert model.optimizer.pending == 2
    assert model.optimizer.accum_iters == 4
    return fit_model(model, X[SAMPLES_BEFORE_SAVE:], Y[SAMPLES_BEFORE_SAVE:], 2)


def _resume_from_directory(directory):
    for file_name in FORMATS:
        path = os.path.join(directory, file_name)
        np.savez(path + ".npz", *resume_training(path, "adam"))


if __name__ == "__main__":
    _resume_from_directory(sys.argv[1])
