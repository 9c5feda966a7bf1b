"""Loops, recomputation and dry runs in each framework. The policy is in the packages above.

`graph` is for standalone Keras, which has no step to replace and so needs no runner.
"""

from ...detection import Keras
from ...utils.lazy_import import LazyImport
from .base import MicroBatchRunner

_RUNNER_CLASSES = {
    "tensorflow": LazyImport("accumshim.microbatching.runners.tensorflow.runner", "TensorFlowRunner"),
    "jax": LazyImport("accumshim.microbatching.runners.jax", "JaxRunner"),
    "torch": LazyImport("accumshim.microbatching.runners.torch", "TorchRunner"),
}


def create_runner(keras: Keras) -> MicroBatchRunner:
    runner: MicroBatchRunner = _RUNNER_CLASSES[keras.framework].load()(keras)
    return runner
