"""`python -m accumshim`: trains a small model on each installed Keras, and compares its weights with NumPy's."""

import argparse
import os
import subprocess
import sys
from typing import List

import numpy as np

from .detection import Keras, UnsupportedFrameworkError, detect, inspect_installation, validate_keras
from .framework_types import Array
from .optimizers import AdamAccumulate

PACKAGE_NAMES = ("keras", "tf.keras", "tf_keras")
TOLERANCE = 1e-5
LEARNING_RATE = 0.05
MICRO_BATCH_SIZE = 2
ACCUM_ITERS = 4


def train_with_numpy(kernel: Array, inputs: Array, targets: Array) -> Array:
    """Train a linear regression with Adam on full batches in float64, and return the final kernel."""
    first_moment = np.zeros_like(kernel)
    second_moment = np.zeros_like(kernel)
    batch_count = len(inputs) // (MICRO_BATCH_SIZE * ACCUM_ITERS)
    batches = zip(np.split(inputs, batch_count), np.split(targets, batch_count))
    for step, (batch_inputs, batch_targets) in enumerate(batches, start=1):
        gradient = 2 * batch_inputs.T @ (batch_inputs @ kernel - batch_targets) / batch_targets.size
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient**2
        step_size = LEARNING_RATE * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        kernel = kernel - step_size * first_moment / (np.sqrt(second_moment) + 1e-7)
    return kernel


def train_with_keras(keras: Keras, kernel: Array, inputs: Array, targets: Array) -> Array:
    """Train the same regression with `AdamAccumulate` on micro-batches, and return the final kernel."""
    input_count, output_count = kernel.shape
    model_input = keras.module.Input((input_count,))
    model_output = keras.module.layers.Dense(output_count, use_bias=False)(model_input)
    model = keras.module.Model(model_input, model_output)
    model.set_weights([kernel])
    model.compile(AdamAccumulate(LEARNING_RATE, accum_iters=ACCUM_ITERS), loss="mse")
    model.fit(inputs, targets, batch_size=MICRO_BATCH_SIZE, shuffle=False, verbose=0)
    return model.get_weights()[0]


def check_package(keras: Keras) -> bool:
    """Compare one Keras package with NumPy, print the result, and return whether it is within the tolerance."""
    validate_keras(keras)
    random_state = np.random.RandomState(0)
    inputs = random_state.normal(size=(40, 3))
    targets = random_state.normal(size=(40, 2))
    initial_kernel = random_state.normal(size=(3, 2))

    actual_kernel = train_with_keras(keras, initial_kernel, inputs, targets)
    expected_kernel = train_with_numpy(initial_kernel, inputs, targets)
    max_error = np.abs(actual_kernel - expected_kernel).max()
    has_passed = bool(max_error <= TOLERANCE)

    detection = detect()
    framework = keras.framework
    if framework == "tensorflow":
        framework = f"TensorFlow {detection.tensorflow_version}"
    status = "ok" if has_passed else "FAILED"
    print(
        f"{detection.keras} {detection.keras_version} on {framework}: "
        f"{detection.backend} backend, off by {max_error:.1e}: {status}"
    )
    return has_passed


def check_package_in_subprocess(keras: Keras) -> bool:
    """Run `check_package` in a new process, in which `keras` is the only imported Keras."""
    environment = dict(
        os.environ,
        TF_CPP_MIN_LOG_LEVEL="3",
        TF_USE_LEGACY_KERAS="0",
        # Use full float32 precision on a GPU too.
        NVIDIA_TF32_OVERRIDE="0",
        JAX_DEFAULT_MATMUL_PRECISION="highest",
    )
    command = [sys.executable, "-W", "ignore", "-m", "accumshim", keras.package]
    return subprocess.call(command, env=environment) == 0


def main(arguments: List[str]) -> int:
    """Run the command line, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="python -m accumshim",
        description="Train a small model on each installed Keras, and compare its weights with NumPy's.",
    )
    parser.add_argument("package", nargs="?", choices=PACKAGE_NAMES, help="check only this Keras package")
    package_name = parser.parse_args(arguments).package

    installation = inspect_installation()
    try:
        # Without any package, `select_keras` raises an error that says how to install one.
        packages = installation.list_keras_packages() or [installation.select_keras()]
        keras_by_package = {keras.package: keras for keras in packages}
        if package_name is None:
            results = [check_package_in_subprocess(keras) for keras in packages]
        elif package_name in keras_by_package:
            results = [check_package(keras_by_package[package_name])]
        else:
            parser.error(f"{package_name} is not installed. Found: {', '.join(keras_by_package)}.")
    except UnsupportedFrameworkError as error:
        print(error, file=sys.stderr)
        return 1
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
