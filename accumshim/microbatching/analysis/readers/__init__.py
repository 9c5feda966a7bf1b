"""Reads the memory use of a step in each framework.

`graph` is for standalone Keras, which has no step function and creates its estimator directly.
"""

from ....utils.lazy_import import LazyImport
from ...config import SplitConfig
from ...runners.base import StepFunction
from ..memory_estimator import StepMemoryEstimator

_ESTIMATOR_CLASSES = {
    "tensorflow": LazyImport("accumshim.microbatching.analysis.readers.tensorflow", "TensorFlowMemoryEstimator"),
    "jax": LazyImport("accumshim.microbatching.analysis.readers.jax", "JaxMemoryEstimator"),
    "torch": LazyImport("accumshim.microbatching.analysis.readers.torch", "TorchMemoryEstimator"),
}


def create_memory_estimator(config: SplitConfig, step_name: str, step: StepFunction) -> StepMemoryEstimator:
    """Create the estimator for `step`, which is the model's unsplit "train", "test" or "predict" step."""
    estimator: StepMemoryEstimator = _ESTIMATOR_CLASSES[config.keras.framework].load()(config, step_name, step)
    return estimator
