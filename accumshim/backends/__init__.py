"""Connects each optimizer generation to the accumulation cycle.

An adapter receives the gradients and passes them to the cycle. An updater applies their mean with the inner optimizer.
`graph` has those for graph-mode Keras, `session` for a TF1 graph, and `eager` for TF2 and Keras 3.
"""

from typing import Tuple

from ..detection import GRAPH, KERAS3, OPTIMIZER_V2, OPTIMIZER_V3, TF_TRAIN
from ..utils.lazy_import import LazyImport
from .common.updater import BaseUpdater, UpdaterConfig

_SESSION_ADAPTER = LazyImport("accumshim.backends.session.adapter", "SessionAdapter")

# Each adapter takes the calls that are meant for it and passes the others on, because an optimizer that was created
# for a Keras model may still be used in a raw TF1 graph.
_ADAPTER_CLASSES = {
    GRAPH: (_SESSION_ADAPTER, LazyImport("accumshim.backends.graph.adapter", "GraphAdapter")),
    TF_TRAIN: (
        LazyImport("accumshim.backends.session.adapter", "TfTrainSessionAdapter"),
        LazyImport("accumshim.backends.session.eager_adapter", "TfTrainEagerAdapter"),
    ),
    OPTIMIZER_V2: (_SESSION_ADAPTER, LazyImport("accumshim.backends.eager.optimizer_v2", "OptimizerV2Adapter")),
    OPTIMIZER_V3: (LazyImport("accumshim.backends.eager.optimizer_v3", "OptimizerV3Adapter"),),
    KERAS3: (LazyImport("accumshim.backends.eager.keras3", "Keras3Adapter"),),
}

_UPDATER_CLASSES = {
    (GRAPH, "tensorflow"): LazyImport("accumshim.backends.graph.updater", "GraphUpdater"),
    (TF_TRAIN, "tensorflow"): LazyImport("accumshim.backends.session.updater", "TfTrainUpdater"),
    (OPTIMIZER_V2, "tensorflow"): LazyImport("accumshim.backends.eager.optimizer_v2", "OptimizerV2Updater"),
    (OPTIMIZER_V3, "tensorflow"): LazyImport("accumshim.backends.eager.optimizer_v3", "OptimizerV3Updater"),
    (KERAS3, "tensorflow"): LazyImport("accumshim.backends.eager.keras3_tensorflow", "Keras3TensorFlowUpdater"),
    (KERAS3, "jax"): LazyImport("accumshim.backends.eager.keras3_jax", "Keras3JaxUpdater"),
    (KERAS3, "torch"): LazyImport("accumshim.backends.eager.keras3_torch", "Keras3TorchUpdater"),
}


def get_adapter_classes(generation: str) -> Tuple[type, ...]:
    """Import and return the adapters of an optimizer generation, in method resolution order."""
    return tuple(adapter.load() for adapter in _ADAPTER_CLASSES[generation])


def create_updater(generation: str, config: UpdaterConfig) -> BaseUpdater:
    """Import the updater of an optimizer generation, and create it for `config.inner_optimizer`."""
    framework = config.keras.framework if generation == KERAS3 else "tensorflow"
    updater: BaseUpdater = _UPDATER_CLASSES[generation, framework].load()(config)
    return updater
