"""Completes a cycle on TensorFlow with few copies: read the buffers, all-reduce, clear the buffers and update."""

import functools
from typing import Callable, Dict, List, NamedTuple, Sequence, Tuple

import tensorflow as tf

from ...core.buffers import GradientBuffers, VariableBuffers
from ...core.interfaces import ReducedGradients, UpdateFunction
from ...framework_types import SideEffects, Tensor, Variable
from ..base import BaseBufferOps
from . import compat, sparse_buffers, tracing
from .gradients import gather_masked_rows, map_values

# Takes other tensors, gradients and the gradients' variables. Returns the first two, reduced.
AllReduceFunction = Callable[[List[Tensor], List[Tensor], List[Variable]], Tuple[List[Tensor], List[Tensor]]]


def _has_nonzero_element(value: Tensor) -> Tensor:
    return tf.reduce_any(tf.not_equal(value, 0))


def _has_sparse_gradient(entry: VariableBuffers) -> bool:
    return entry.has_gradient and entry.is_sparse


def _needs_row_mask(entry: VariableBuffers) -> bool:
    if entry.row_mask is None:
        return False
    if entry.has_gradient:
        return entry.is_sparse
    # Only the mask tells whether an earlier call had a sparse gradient, and only eager execution can branch on that.
    return bool(tf.executing_eagerly())


def _can_divide_in_place(entry: VariableBuffers) -> bool:
    if not _has_sparse_gradient(entry) or entry.imaginary_gradient is not None or not all(entry.shape):
        return False
    return sparse_buffers.can_disable_copies(compat.unwrap_variable(entry.gradient))


class UpdateOptions(NamedTuple):
    """What the inner optimizer needs and allows."""

    keeps_sparse: bool = False  # sparse gradients give a sparse mean even for a variable without a row mask
    # Sparse buffers may be divided in place. After an update that raised, a mean would be left and taken for a sum.
    cannot_raise: bool = False


class TensorFlowReducedGradients(ReducedGradients):
    """Gives an optimizer with sparse updates the rows that the cycle has indexed, and any other a dense mean.

    Attributes:
        sums: The accumulated gradients. For the entries in `divided_rows` they are already means.
        divided_rows: The indices of the non-zero rows, for each buffer that has been divided in place.
    """

    def __init__(
        self,
        buffer_ops: BaseBufferOps,
        entries: Sequence[VariableBuffers],
        total_weight: Tensor,
        options: UpdateOptions,
    ) -> None:
        self._buffer_ops = buffer_ops
        self._keeps_sparse = options.keeps_sparse
        self.total_weight = total_weight
        self.sums: Dict[VariableBuffers, Tensor] = {}
        self.divided_rows: Dict[VariableBuffers, Tensor] = {}
        for entry in entries:
            if options.cannot_raise and _can_divide_in_place(entry):
                variable = compat.unwrap_variable(entry.gradient)
                self.sums[entry], self.divided_rows[entry] = sparse_buffers.divide_nonzero_rows(variable, total_weight)
            else:
                self.sums[entry] = self._read_sum(entry)
        self.row_masks = {entry: buffer_ops.read(entry.row_mask) for entry in entries if _needs_row_mask(entry)}

    def _read_sum(self, entry: VariableBuffers) -> Tensor:
        real_part = self._buffer_ops.read(entry.gradient)
        if entry.imaginary_gradient is None:
            return real_part
        return tf.complex(real_part, self._buffer_ops.read(entry.imaginary_gradient))

    def reduce(self, all_reduce: AllReduceFunction) -> None:
        variables = [entry.variable for entry in self.sums]
        other_values, sums = all_reduce(
            [self.total_weight, *self.row_masks.values()], list(self.sums.values()), variables
        )
        self.total_weight = other_values[0]
        self.row_masks = dict(zip(self.row_masks, other_values[1:]))
        self.sums = dict(zip(self.sums, sums))

    def is_nonzero(self, buffers: VariableBuffers) -> Tensor:
        return _has_nonzero_element(self.sums[buffers])

    def compute_means(self, entries: Sequence[VariableBuffers]) -> List[Tensor]:
        values = {entry: self._get_sum(entry) for entry in entries}
        # The optimizer needs all gradients from one graph, and these may be from the enclosing branch.
        means = {entry: map_values(tf.identity, values[entry]) for entry in entries if entry in self.divided_rows}
        undivided_entries = [entry for entry in entries if entry not in means]
        quotients = self._buffer_ops.divide([values[entry] for entry in undivided_entries], self.total_weight)
        means.update(zip(undivided_entries, quotients))
        cast = self._buffer_ops.ops.cast
        return [map_values(functools.partial(cast, dtype=entry.dtype), means[entry]) for entry in entries]

    def _get_sum(self, entry: VariableBuffers) -> Tensor:
        if entry in self.row_masks and (entry.has_gradient or _has_nonzero_element(self.row_masks[entry])):
            return gather_masked_rows(self.sums[entry], self.row_masks[entry])
        if self._keeps_sparse and _has_sparse_gradient(entry):
            return gather_masked_rows(self.sums[entry], 0)
        return self.sums[entry]


def update_and_clear(
    buffer_ops: BaseBufferOps,
    buffers: GradientBuffers,
    update: UpdateFunction,
    all_reduce: AllReduceFunction,
    options: UpdateOptions,
) -> SideEffects:
    """Call `update` on the contents of `buffers` from all replicas, and clear the buffers even if it raises."""
    try:
        entries = [entry for entry in buffers.entries if not entry.is_frozen]
        gradients = TensorFlowReducedGradients(buffer_ops, entries, abs(buffer_ops.read(buffers.total_weight)), options)
        gradients.reduce(all_reduce)
        return _update_and_clear(buffer_ops, buffers, update, gradients)
    except BaseException:
        if tf.executing_eagerly():
            buffer_ops.clear(buffers.variables)
        raise


def _update_and_clear(
    buffer_ops: BaseBufferOps, buffers: GradientBuffers, update: UpdateFunction, gradients: TensorFlowReducedGradients
) -> SideEffects:
    divided_ids = {id(entry.gradient) for entry in gradients.divided_rows}
    scattered_ids = set()
    if not tracing.is_in_xla():
        scattered_ids = {id(entry.gradient) for entry in buffers.entries if _has_sparse_gradient(entry)}

    def clear_buffers(reference_variables: bool) -> SideEffects:
        assignments = []
        for buffer in buffers.variables:
            variable = compat.unwrap_variable(buffer)
            if id(buffer) in divided_ids or compat.is_reference_variable(variable) != reference_variables:
                continue
            is_scattered = id(buffer) in scattered_ids
            assignments.append(sparse_buffers.clear_all_rows(variable) if is_scattered else buffer_ops.clear([buffer]))
        return assignments

    # A buffer is cleared before the update, so that TensorFlow can divide the value that was read without a copy.
    # A value that was read from a TF1 reference variable changes with the variable, so those are cleared after it.
    with tracing.control_dependencies(gradients.total_weight, *gradients.sums.values(), *gradients.row_masks.values()):
        with tracing.control_dependencies(clear_buffers(reference_variables=False)):
            update_ops = update(gradients)
        gradients.sums.clear()  # while Python holds a value, changing its variable makes a copy
        with tracing.control_dependencies(update_ops):
            row_assignments = [
                sparse_buffers.clear_rows(compat.unwrap_variable(entry.gradient), row_indices)
                for entry, row_indices in gradients.divided_rows.items()
            ]
            return tracing.group_as_tensor(clear_buffers(reference_variables=True), row_assignments)
