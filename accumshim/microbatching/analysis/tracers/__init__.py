"""Creates a `Trace` of a forward pass in each framework.

`tensorflow_graph` reads a graph for every TensorFlow release, and standalone Keras calls it directly.
"""

from typing import Callable

from ....detection import Keras
from ....utils.lazy_import import LazyImport
from ...runners.base import MicroBatchRunner
from ..trace import Trace, TraceRequest

TraceFunction = Callable[[MicroBatchRunner, TraceRequest], Trace]

_TRACE_FUNCTIONS = {
    "tensorflow": LazyImport("accumshim.microbatching.analysis.tracers.tensorflow", "trace_forward_pass"),
    "jax": LazyImport("accumshim.microbatching.analysis.tracers.jax", "trace_forward_pass"),
    "torch": LazyImport("accumshim.microbatching.analysis.tracers.torch", "trace_forward_pass"),
}


def get_trace_function(keras: Keras) -> TraceFunction:
    trace_function: TraceFunction = _TRACE_FUNCTIONS[keras.framework].load()
    return trace_function
