"""Defers the gradients of large Dense and einsum kernels, so that they need not all be in memory at once.

Nothing is added to the buffers until the backward pass can no longer fail, so its results are retained until then. A
kernel's gradient is the product of two matrices, which for a micro-batch are far smaller than the product. These
operands are retained instead, and each product is computed just before it is added.
"""

from typing import List, Optional, Sequence

import numpy as np
import tensorflow as tf

from ...core.interfaces import GradientsByBuffers
from ...detection import is_in_session_graph
from ...framework_types import Tensor
from . import tracing

PARALLEL_MATMUL_COUNT = 2  # a single matmul leaves cores idle
_MIN_DEFERRED_BYTES = 2**21  # smaller products are faster in parallel than in sequence


class DeferredMatmul:
    """Replaces the result of a MatMul or Einsum op. The original op is left unused, so TensorFlow prunes it.

    Args:
        gradient: The op's result.
        element_count: The number of elements in `gradient`.

    Attributes:
        retained_tensors: The left operand, the right operand and the product. Either the operands or the product
            are empty, whichever would be larger.
    """

    def __init__(self, gradient: Tensor, element_count: int) -> None:
        self._op = gradient.op
        left, right = self._op.inputs
        empty = tf.zeros((0, 0), gradient.dtype)
        # For a large micro-batch the operands are larger than the product, and its size is known only at run time.
        operand_element_count = tf.size(left, out_type=tf.int64) + tf.size(right, out_type=tf.int64)
        self._is_deferred = operand_element_count < element_count
        self.retained_tensors: List[Tensor] = tf.cond(
            self._is_deferred, lambda: [left, right, empty], lambda: [empty, empty, self._multiply(left, right)]
        )

    def compute(self) -> Tensor:
        """Return the gradient."""
        left, right, product = self.retained_tensors
        return tf.cond(self._is_deferred, lambda: self._multiply(left, right), lambda: product)

    def _multiply(self, left: Tensor, right: Tensor) -> Tensor:
        with tf.device(self._op.device):
            if self._op.type == "Einsum":
                return tf.raw_ops.Einsum(inputs=[left, right], equation=self._op.get_attr("equation"))
            return tf.matmul(left, right, self._op.get_attr("transpose_a"), self._op.get_attr("transpose_b"))


def defer_matmuls(gradients: GradientsByBuffers) -> GradientsByBuffers:
    """Return `gradients`, with a `DeferredMatmul` in place of each one that is worth deferring."""
    if tf.executing_eagerly() or tracing.is_in_xla():
        return gradients
    # This uses the variable's shape, because an unknown batch size can leave the gradient's shape unknown.
    element_counts = {entry: int(np.prod(entry.shape)) for entry, gradient in gradients.items() if _can_defer(gradient)}
    byte_counts = {entry: count * gradients[entry].dtype.size for entry, count in element_counts.items()}
    large_entries = [entry for entry, byte_count in byte_counts.items() if byte_count >= _MIN_DEFERRED_BYTES]
    large_entries.sort(key=lambda entry: -byte_counts[entry])

    # A product can fail only for lack of memory. The largest are not deferred, so they fail before any buffer has
    # changed, and the others then reuse their memory.
    new_gradients = dict(gradients)
    for entry in large_entries[PARALLEL_MATMUL_COUNT:]:
        new_gradients[entry] = DeferredMatmul(gradients[entry], element_counts[entry])
    return new_gradients


def _can_defer(gradient: Tensor) -> bool:
    if not tracing.is_in_default_graph(gradient) or not gradient.dtype.is_floating:
        return False
    if gradient.consumers():  # another op needs the product anyway
        return False
    if is_in_session_graph() and gradient.graph.is_feedable(gradient):  # a session may feed another value
        return False
    return gradient.op.type in ("MatMul", "Einsum") and len(gradient.op.inputs) == 2


def allow_deferring(gradients: Sequence[Optional[Tensor]]) -> None:
    """In a TF1 graph, mark `gradients` as unfeedable, so that they can be deferred. No user code may have seen them."""
    for gradient in gradients:
        if isinstance(gradient, tf.Tensor) and is_in_session_graph():
            gradient.graph.prevent_feeding(gradient)
