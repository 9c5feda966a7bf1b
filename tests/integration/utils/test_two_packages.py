"""With two Keras packages imported, a saved optimizer is restored for the package that loads the file."""

import importlib.util

import pytest
from stack import IS_KERAS3, IS_STANDALONE, PACKAGE, TF_VERSION, requires_behavior, run_python, tf

from accumshim import AdamAccumulate

pytestmark = pytest.mark.essential

RESUME_SCRIPT_TEMPLATE = """
import sys

from stack import keras

import {other_package} as other_package
import accumshim
import reference
from models import build_reference_model, fit_model

path = sys.argv[1]
x, y = reference.create_data(16)
model = build_reference_model(accumshim.accumulate(keras.optimizers.Adam(0.02), 4))
fit_model(model, x[:4], y[:4], 2)
model.save(path)

loaded_model = keras.models.load_model(path, custom_objects=accumshim.custom_objects())
expected = reference.train_on_batches(reference.Adam(reference.create_initial_weights(), 0.02), x, y, 8)
reference.assert_close(fit_model(loaded_model, x[4:], y[4:], 2), expected)
"""


def get_other_package():
    """Return the name of the package that would provide a second Keras."""
    if PACKAGE != "keras":
        return "keras"
    return "tf_keras" if IS_KERAS3 else "tensorflow"


def has_second_keras():
    if (2, 2) <= TF_VERSION < (2, 16):
        return False
    other_package = get_other_package()
    return other_package == "tensorflow" or importlib.util.find_spec(other_package) is not None


@pytest.mark.skipif(not has_second_keras(), reason="only one Keras is installed")
def test_load_model_resumes_training_with_both_packages_imported(tmp_path):
    script = RESUME_SCRIPT_TEMPLATE.format(other_package=get_other_package())
    file_name = "model.keras" if IS_KERAS3 else "model.h5"
    run_python("-c", script, tmp_path / file_name)


@requires_behavior(IS_STANDALONE, "tf.keras is installed beside standalone Keras")
def test_standalone_optimizer_in_tf_keras_model_raises_and_suggests_fix():
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=(4,))])
    with pytest.raises(ValueError, match=r"accumshim.accumulate\(tf.keras.optimizers.Adam\(\), accum_iters\)"):
        model.compile(AdamAccumulate(accum_iters=4), "mse")
