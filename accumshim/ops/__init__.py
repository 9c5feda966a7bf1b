"""Implements the interfaces of core/interfaces.py for TensorFlow, JAX and torch."""

import functools

from ..core.interfaces import ControlFlow, TensorOps
from ..utils.lazy_import import LazyImport
from .base import BaseBufferOps

_BUFFER_OPS_CLASSES = {
    "tensorflow": LazyImport("accumshim.ops.tensorflow.buffer_ops", "TensorFlowBufferOps"),
    "jax": LazyImport("accumshim.ops.jax", "JaxBufferOps"),
    "torch": LazyImport("accumshim.ops.torch", "TorchBufferOps"),
}


@functools.lru_cache(maxsize=None)
def get_buffer_ops(framework: str) -> BaseBufferOps:
    """Return the default buffer operations of "tensorflow", "jax" or "torch". This imports the framework."""
    buffer_ops: BaseBufferOps = _BUFFER_OPS_CLASSES[framework].load()()
    return buffer_ops


def get_tensor_ops(framework: str) -> TensorOps:
    return get_buffer_ops(framework).ops


def get_control_flow(framework: str) -> ControlFlow:
    return get_buffer_ops(framework).control_flow
