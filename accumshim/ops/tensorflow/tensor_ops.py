"""`TensorOps` on TensorFlow."""

from typing import List, Optional, Sequence

import numpy as np
import tensorflow as tf

from ...core.interfaces import TensorOps
from ...framework_types import Array, Tensor
from . import compat
from .gradients import is_sparse

_COMPOSITE_CLASSES = (tf.SparseTensor, getattr(tf, "RaggedTensor", tf.SparseTensor))  # ragged from TF 1.13 on


def slice_sparse_tensor(value: Tensor, start: Tensor, length: Tensor) -> Tensor:
    """Slice a `tf.SparseTensor` along its first axis, and keep the static lengths of its other axes."""
    offsets = [start] + [0] * (value.shape.rank - 1)
    lengths = [length, *tf.unstack(tf.shape(value))[1:]]
    sliced = tf.sparse.slice(value, tf.cast(offsets, tf.int64), tf.cast(lengths, tf.int64))
    dense_shape = [
        sliced.dense_shape[axis] if axis == 0 or static_length is None else tf.cast(static_length, tf.int64)
        for axis, static_length in enumerate(value.shape)
    ]
    return tf.SparseTensor(sliced.indices, sliced.values, tf.stack(dense_shape))


class TensorFlowTensorOps(TensorOps):
    def is_tensor(self, value: object) -> bool:
        return isinstance(value, (tf.Tensor, np.ndarray, *_COMPOSITE_CLASSES))

    def is_dense(self, value: Tensor) -> bool:
        return not isinstance(value, _COMPOSITE_CLASSES)

    def is_concrete(self, value: Tensor) -> bool:
        if tf.executing_eagerly():
            return True
        return not (is_sparse(value) or hasattr(value, "get_shape") or hasattr(value, "handle"))

    def get_dtype(self, value: Tensor) -> str:
        return str(tf.as_dtype(value.dtype).base_dtype.name)

    def get_rank(self, value: Tensor) -> Optional[int]:
        if not (hasattr(value, "shape") or hasattr(value, "get_shape")):
            return None
        rank: Optional[int] = compat.get_static_shape(value).ndims
        return rank

    def get_dimension(self, value: Tensor, axis: int) -> Tensor:
        static_length = compat.get_static_shape(value).as_list()[axis]
        if static_length is not None:
            return int(static_length)
        is_ragged = hasattr(value, "nrows")
        return tf.cast(value.nrows(), tf.int32) if is_ragged else tf.shape(value)[axis]

    def get_size(self, value: Tensor) -> Tensor:
        return tf.TensorShape(value.shape).num_elements() or tf.size(value)

    def convert_to_tensor(self, value: object) -> Tensor:
        if isinstance(value, (tf.Tensor, *_COMPOSITE_CLASSES)):
            return value
        return tf.convert_to_tensor(value)

    def to_numpy(self, value: Tensor) -> Array:
        if isinstance(value, tf.Tensor) and value.dtype == tf.bfloat16:
            value = tf.cast(value, tf.float32)
        if isinstance(value, tf.Tensor):
            return np.asarray(value)  # without the copy that `numpy()` makes
        return np.asarray(value.numpy() if hasattr(value, "numpy") else value)

    def cast(self, value: Tensor, dtype: str) -> Tensor:
        return compat.cast(value, tf.as_dtype(dtype))

    def detach(self, value: Tensor) -> Tensor:
        value = tf.convert_to_tensor(value)
        return tf.stop_gradient(value if value.dtype == tf.float64 else tf.cast(value, tf.float32))

    def not_equal(self, value: Tensor, number: float) -> Tensor:
        return tf.not_equal(value, number)  # in a TF1 graph, `!=` compares identities

    def where(self, condition: Tensor, value: Tensor, default: float) -> Tensor:
        return tf.where(condition, value, tf.constant(default, value.dtype))

    def reduce_sum(self, value: Tensor, axis: Optional[int] = None) -> Tensor:
        return tf.reduce_sum(value, axis)

    def swap_with_first_axis(self, value: Tensor, axis: int) -> Tensor:
        permutation = list(range(value.shape.rank))
        permutation[0], permutation[axis] = axis, 0
        return tf.transpose(value, permutation)

    def repeat(self, value: Tensor, count: Tensor) -> Tensor:
        return tf.gather(tf.expand_dims(value, 0), tf.zeros([count], tf.int32))

    def gather(self, value: Tensor, indices: Sequence[int]) -> Tensor:
        if isinstance(value, tf.SparseTensor):
            return tf.sparse.concat(0, [slice_sparse_tensor(value, index, 1) for index in indices])
        return tf.gather(value, list(indices))

    def concatenate(self, values: List[Tensor]) -> Tensor:
        return tf.concat(values, 0)
