"""`WeightedMeans`, on NumPy arrays."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np

from accumshim.microbatching.aggregation import WeightedMeans


def test_buffers_are_freed_without_garbage_collection():
    """They are as large as the model's weights, and each step has its own."""
    buffer_ops = SimpleNamespace(create_zeros=np.zeros, ops=SimpleNamespace(get_dtype=lambda value: value.dtype.name))
    means = WeightedMeans(buffer_ops)
    means.register({"kernel": np.ones(3, "float32")})
    buffer_reference = weakref.ref(means.carry[-1])
    gc.disable()
    try:
        del means
        assert buffer_reference() is None
    finally:
        gc.enable()
