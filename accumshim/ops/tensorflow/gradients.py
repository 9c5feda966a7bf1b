"""Operations on gradients that may be dense tensors or `tf.IndexedSlices`."""

from typing import Callable, List, Optional, Sequence

import tensorflow as tf

from ...framework_types import SideEffects, Tensor
from . import compat, tracing


def is_sparse(gradient: Optional[Tensor]) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def map_values(function: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
    """Apply `function` to a dense gradient, or to the `values` of a sparse one."""
    if is_sparse(gradient):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    return function(gradient)


def scale_gradient(gradient: Tensor, weight: Tensor) -> Tensor:
    """Multiply `gradient` by `weight`. A weight of zero gives zeros, even where the gradient is NaN."""
    return map_values(lambda values: tf.math.multiply_no_nan(values, compat.cast(weight, values.dtype)), gradient)


def add_control_dependency(effect: SideEffects, gradients: Sequence[Optional[Tensor]]) -> List[Optional[Tensor]]:
    """Return `gradients`, of which the first that is not None waits for `effect`."""
    new_gradients = list(gradients)
    for index, gradient in enumerate(new_gradients):
        if gradient is not None:
            with tracing.control_dependencies(effect):
                new_gradients[index] = map_values(tf.identity, gradient)
            break
    return new_gradients


def gather_masked_rows(value: Tensor, row_mask: Tensor) -> Tensor:
    """Return a sparse gradient with the rows of `value` that are non-zero or have a positive `row_mask`."""
    matrix = tf.reshape(value, [tf.shape(value)[0], -1])
    is_nonzero = tf.reduce_any(tf.not_equal(matrix, 0), axis=1)
    is_selected = (row_mask > 0) | is_nonzero
    dense_shape = tf.constant(value.shape.as_list(), tf.int64)
    if tracing.is_in_xla():
        # XLA would pad a result of unknown length with index 0. It skips an index that is out of range.
        row_count = dense_shape[0]
        return tf.IndexedSlices(value, tf.where(is_selected, tf.range(row_count), row_count), dense_shape)
    indices = tf.where(is_selected)[:, 0]
    return tf.IndexedSlices(tf.gather(value, indices), indices, dense_shape)


def sum_duplicate_rows(gradient: Tensor) -> Tensor:
    """Return an equal gradient in which no index occurs twice."""
    if not is_sparse(gradient):
        return gradient
    if tracing.is_in_xla():
        return _sum_duplicate_rows_with_padding(gradient)
    indices, segment_ids = tf.unique(gradient.indices)
    values = compat.v1.unsorted_segment_sum(gradient.values, segment_ids, tf.shape(indices)[0])
    return tf.IndexedSlices(values, indices, gradient.dense_shape)


def _sum_duplicate_rows_with_padding(gradient: Tensor) -> Tensor:
    """XLA needs shapes that do not depend on values, so each duplicate is replaced by an index that is out of range."""
    order = tf.argsort(gradient.indices)
    index_count = tf.size(order)
    sorted_indices = tf.gather(gradient.indices, order)
    previous_indices = tf.concat([sorted_indices[:1], sorted_indices[:-1]], 0)
    segment_ids = tf.cumsum(tf.cast(tf.not_equal(sorted_indices, previous_indices), tf.int32))
    values = tf.math.unsorted_segment_sum(tf.gather(gradient.values, order), segment_ids, index_count)
    indices = tf.math.unsorted_segment_min(sorted_indices, segment_ids, index_count)
    row_count = tf.cast(gradient.dense_shape[0], indices.dtype)
    return tf.IndexedSlices(values, tf.minimum(indices, row_count), gradient.dense_shape)


def clip_gradients(
    gradients: List[Tensor],
    clipnorm: Optional[float] = None,
    clipvalue: Optional[float] = None,
    global_clipnorm: Optional[float] = None,
) -> List[Tensor]:
    """Clip `gradients` as tf.keras does, for the optimizers that cannot. A limit of None or 0 is ignored."""
    if global_clipnorm:
        gradients = tf.clip_by_global_norm(gradients, global_clipnorm)[0]
    if clipnorm:
        gradients = [map_values(lambda values: tf.clip_by_norm(values, clipnorm), gradient) for gradient in gradients]
    if clipvalue:
        limits = (-clipvalue, clipvalue)
        gradients = [map_values(lambda values: tf.clip_by_value(values, *limits), gradient) for gradient in gradients]
    return gradients
