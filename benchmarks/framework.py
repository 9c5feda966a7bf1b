"""Imports the Keras under test (`keras`, or tf.keras as a fallback) and defines the settings of all benchmarks."""

import importlib
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

try:
    import keras
except ImportError:
    from tensorflow import keras

import accumshim  # noqa: E402

ACCUMULATION_STEPS = 8
MICRO_BATCH_SIZE = int(os.environ.get("MICRO_BATCH", 4))
EFFECTIVE_BATCH_SIZE = ACCUMULATION_STEPS * MICRO_BATCH_SIZE

DETECTION = accumshim.detect()
FRAMEWORK = keras.backend.backend()
IS_KERAS3 = hasattr(keras, "ops")
IS_STANDALONE = DETECTION.backend == "graph"
IS_EAGER = DETECTION.backend == "eager"

tf = importlib.import_module("tensorflow") if FRAMEWORK == "tensorflow" else None
if DETECTION.keras == "tf.keras":
    keras = tf.keras


def get_gpu_name():
    """Return the name of the GPU that Keras 3 uses on JAX or torch, or None."""
    if FRAMEWORK == "jax":
        import jax

        if jax.default_backend() == "gpu":
            return jax.devices()[0].device_kind
    elif FRAMEWORK == "torch":
        import torch

        if torch.cuda.is_available():
            return torch.cuda.get_device_name()
    return None


def describe_stack(gpu_name):
    """Return the label of this software stack in the results, such as "keras 3.16.0 on jax"."""
    framework_label = f"TensorFlow {tf.__version__}" if tf else FRAMEWORK
    description = f"{DETECTION.keras} {DETECTION.keras_version} on {framework_label}"
    if gpu_name:
        description += f", {gpu_name}"
    return description


GPU_NAME = get_gpu_name()
STACK_DESCRIPTION = describe_stack(GPU_NAME)
