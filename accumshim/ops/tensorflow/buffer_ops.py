"""`BufferOps` on TensorFlow."""

import functools
from typing import Callable, Dict, List, Optional, Sequence, Tuple

import numpy as np
import tensorflow as tf

from ...core.buffers import GradientBuffers, VariableBuffers
from ...core.interfaces import ApplyFunction, GradientsByBuffers, ReducedGradients, UpdateFunction
from ...detection import is_in_session_graph
from ...framework_types import GradsAndVars, Shape, SideEffects, Tensor, Variable
from ..base import BaseBufferOps, LoopVariable, drop_missing_gradients, is_unit_weight
from . import compat, deferred_matmul, slot_bundle, strategies, tracing
from .apply_update import AllReduceFunction, TensorFlowReducedGradients, UpdateOptions, update_and_clear
from .control_flow import CondFunction, TensorFlowControlFlow
from .gradients import is_sparse, map_values, scale_gradient, sum_duplicate_rows
from .tensor_ops import TensorFlowTensorOps


class TensorFlowBufferOps(BaseBufferOps):
    """The buffer operations for one optimizer.

    Args:
        cond: Builds a conditional.
        all_reduce: Combines values with those of other processes, as Horovod does. By default they are summed over
            the replicas of `tf.distribute`.
        get_bundled_slots: Returns the optimizer's variables that may be passed to a compiled step as one argument.
            Only Keras' own code may access them, and only during an update.
        update_options: What the inner optimizer needs and allows.
    """

    control_flow: TensorFlowControlFlow

    def __init__(
        self,
        cond: CondFunction = tf.cond,
        all_reduce: Optional[AllReduceFunction] = None,
        get_bundled_slots: Callable[[], Sequence[Variable]] = list,
        update_options: Optional[UpdateOptions] = None,
    ) -> None:
        self.ops = TensorFlowTensorOps()
        self.control_flow = TensorFlowControlFlow(self.ops, cond)
        self._has_other_processes = all_reduce is not None
        self._all_reduce = all_reduce or _sum_over_replicas
        self._get_bundled_slots = get_bundled_slots
        self._update_options = update_options or UpdateOptions()

    def create_zeros(self, shape: Shape, dtype: str) -> Tensor:
        return tf.zeros(shape, dtype)

    def divide(self, values: Sequence[Tensor], divisor: Tensor) -> List[Tensor]:
        dtypes = {value.dtype.base_dtype for value in values}
        reciprocals = {dtype: 1 / compat.cast(divisor, dtype) for dtype in dtypes}
        return [tf.scalar_mul(reciprocals[value.dtype.base_dtype], value) for value in values]

    def is_sparse(self, gradient: Tensor) -> bool:
        return is_sparse(gradient)

    def take_snapshot(self, variable: Variable) -> Tensor:
        return compat.copy_local_value(compat.unwrap_variable(variable))

    def restore_unless(self, condition: Tensor, variable: Variable, snapshot: Tensor) -> SideEffects:
        value = tf.where(condition, self.take_snapshot(variable), snapshot)
        return compat.assign_local_value(compat.unwrap_variable(variable), value)

    def read(self, variable: Variable) -> Tensor:
        if isinstance(variable, LoopVariable):
            return variable.value
        return compat.unwrap_variable(variable).read_value()

    def clear(self, variables: Sequence[Variable]) -> SideEffects:
        return [
            variable.assign(tf.zeros(variable.shape, variable.dtype.base_dtype))
            for variable in map(compat.unwrap_variable, variables)
        ]

    def has_shape(self, gradient: Tensor, shape: Shape) -> bool:
        if is_sparse(gradient):
            return bool(gradient.values.shape[1:].is_compatible_with(shape[1:]))
        return bool(gradient.shape == shape or tf.TensorShape(gradient.shape).is_compatible_with(shape))

    def convert_weight(self, weight: Tensor, dtype: str) -> Tuple[Tensor, Tensor]:
        weight, count_increment = super().convert_weight(weight, dtype)
        # Replicas must agree on the count without communicating.
        return weight, 1.0 if self._is_distributed() else count_increment

    def add(
        self, variables: Sequence[Variable], values: Sequence[Tensor], weight: Tensor = 1.0, is_finite: bool = False
    ) -> SideEffects:
        if variables and isinstance(variables[0], LoopVariable):
            for variable, value in zip(variables, values):
                _add_to_loop_variable(variable, value, weight)
            return None
        add_with_weight = functools.partial(_add_to_variables, variables, values)
        if self.ops.is_concrete(weight):
            return add_with_weight(weight) if weight > 0 else None
        if is_finite:
            return add_with_weight(weight)
        if is_in_session_graph() and not tracing.is_in_xla():
            return tracing.run_if_positive(weight, add_with_weight)
        return self.control_flow.run_locally_if(weight > 0, lambda: add_with_weight(weight))

    def defer_matmuls(self, gradients: GradientsByBuffers) -> GradientsByBuffers:
        return deferred_matmul.defer_matmuls(gradients)

    def apply_update_if(self, condition: Tensor, buffers: GradientBuffers, update: UpdateFunction) -> SideEffects:
        def apply_update() -> SideEffects:
            return update_and_clear(self, buffers, update, self._all_reduce, self._update_options)

        if self.ops.is_concrete(condition):
            return self.control_flow.run_if(condition, apply_update)
        bundled_update = slot_bundle.bundle_slots(apply_update, self._get_bundled_slots, buffers.variables)
        return self.control_flow.run_if(condition, bundled_update)

    def apply_unbuffered(
        self, grads_and_vars: GradsAndVars, weight: Tensor, is_all_reduced: bool, apply: ApplyFunction
    ) -> SideEffects:
        gradients, variables = drop_missing_gradients(grads_and_vars)
        if self._is_distributed() and not is_all_reduced:
            weight = self.ops.cast(weight, "float32")
            weighted_gradients = [scale_gradient(gradient, weight) for gradient in gradients]
            [total_weight], gradients = self._all_reduce([weight], weighted_gradients, variables)
            weight = total_weight / self.control_flow.get_replica_count()
            gradients = self.divide(gradients, weight)
        gradients = [sum_duplicate_rows(gradient) for gradient in gradients]
        # A TF1 graph might otherwise change a weight that the backward pass has yet to read.
        with self.control_flow.after_backward_pass(gradients):
            return self.control_flow.run_if(weight > 0, lambda: apply(gradients, variables))

    def _is_distributed(self) -> bool:
        return self._has_other_processes or self.control_flow.get_replica_count() > 1

    def _get_addends(self, entry: VariableBuffers, gradient: Tensor) -> List[Tuple[Variable, Tensor]]:
        if entry.imaginary_gradient is None:
            addends = [(entry.gradient, gradient)]
        else:
            addends = [
                (entry.gradient, map_values(compat.v1.real, gradient)),
                (entry.imaginary_gradient, map_values(compat.v1.imag, gradient)),
            ]
        entry.is_sparse = is_sparse(gradient)
        if entry.is_sparse and entry.row_mask is not None:
            ones = tf.ones_like(gradient.indices, np.float32)
            addends.append((entry.row_mask, tf.IndexedSlices(ones, gradient.indices)))
        return addends

    def _read_gradients(self, buffers: GradientBuffers, total_weight: Tensor) -> ReducedGradients:
        options = UpdateOptions(self._update_options.keeps_sparse)
        return TensorFlowReducedGradients(self, buffers.entries, total_weight, options)


def _sum_over_replicas(
    other_values: List[Tensor], gradients: List[Tensor], variables: List[Variable]
) -> Tuple[List[Tensor], List[Tensor]]:
    values = strategies.sum_over_replicas([*other_values, *gradients])
    return values[: len(other_values)], values[len(other_values) :]


def _add_to_variables(variables: Sequence[Variable], values: Sequence[Tensor], weight: Tensor) -> SideEffects:
    # Once for each dtype: a scalar op for each variable would cost as much as adding a small gradient.
    negated_weights = {}
    if not is_unit_weight(weight):
        dtypes = {compat.unwrap_variable(variable).dtype.base_dtype for variable in variables}
        negated_weights = {dtype: compat.cast(-weight, dtype) for dtype in dtypes}

    additions = []
    deferred_pairs = []
    for variable, value in zip(variables, values):
        if isinstance(value, deferred_matmul.DeferredMatmul):
            deferred_pairs.append((variable, value))
        else:
            additions.append(_add_in_place(variable, value, negated_weights))

    # Each deferred product waits for an earlier addition, which limits how many products are in memory together.
    latest_additions = [additions] * deferred_matmul.PARALLEL_MATMUL_COUNT
    for variable, matmul in deferred_pairs:
        with tracing.control_dependencies(latest_additions.pop(0)):
            latest_additions.append(_add_in_place(variable, matmul.compute(), negated_weights))
    return latest_additions


def _add_in_place(variable: Variable, value: Tensor, negated_weights: Dict[tf.DType, Tensor]) -> SideEffects:
    """`negated_weights` has minus the weight in each dtype, and is empty for a weight of 1."""
    variable = compat.unwrap_variable(variable)
    dtype = variable.dtype.base_dtype
    value = map_values(lambda values: compat.cast(values, dtype), value)
    if is_sparse(value):
        rows = value.values * -negated_weights[dtype] if negated_weights else value.values
        return compat.run_scatter_op("ScatterAdd", variable, value.indices, rows)
    if negated_weights:
        # Gradient descent with the learning rate -weight is a scaled addition in one kernel, with no temporary.
        alpha = negated_weights[dtype]
        return compat.run_training_op("ApplyGradientDescent", [variable], ["var"], alpha=alpha, delta=value)
    if compat.is_reference_variable(variable):
        return compat.get_raw_op("AssignAdd")(ref=variable, value=value)
    return compat.get_raw_op("AssignAddVariableOp")(resource=variable.handle, value=value)


def _add_to_loop_variable(variable: LoopVariable, value: Tensor, weight: Tensor) -> None:
    addend = map_values(lambda values: compat.cast(values, variable.value.dtype), value)
    if not is_unit_weight(weight):
        addend = scale_gradient(addend, weight)
    if is_sparse(value):
        variable.value = tf.tensor_scatter_nd_add(variable.value, addend.indices[:, None], addend.values)
    else:
        variable.value = tf.ensure_shape(variable.value + addend, variable.value.shape)
