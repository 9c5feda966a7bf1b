"""Avoids the copies that TensorFlow makes of a large embedding, or of its buffer, once it has been used by rows."""

from typing import Sequence, Tuple

import tensorflow as tf

from ...framework_types import SideEffects, Tensor, Variable
from . import compat, strategies, tracing

_MIN_ELEMENT_COUNT = 2**16


def can_disable_copies(variable: Variable) -> bool:
    """Disabling copies is faster only on a CPU, where a large copy needs new pages from the operating system."""
    has_op = hasattr(getattr(tf, "raw_ops", None), "DisableCopyOnRead")
    if not has_op or strategies.has_strategy() or tracing.is_in_xla():
        return False
    return not compat.is_reference_variable(variable) and "CPU" in variable.device


def _disable_copy_on_read(variable: Variable) -> SideEffects:
    return compat.get_raw_op("DisableCopyOnRead")(resource=variable.handle)


def _read_without_copy(variable: Variable) -> Tensor:
    with tracing.control_dependencies(_disable_copy_on_read(variable)):
        return variable.read_value()


def prepare_for_dense_update(variables: Sequence[Variable]) -> None:
    for variable in variables:
        if variable.shape.num_elements() >= _MIN_ELEMENT_COUNT and can_disable_copies(variable):
            _disable_copy_on_read(variable)


def divide_nonzero_rows(variable: Variable, divisor: Tensor) -> Tuple[Tensor, Tensor]:
    """Divide the non-zero rows of a variable in place. Returns its complete new value, and those rows' indices."""
    # On unsigned integers, one reduction without a temporary finds any bit that is set.
    bits = tf.reshape(tf.bitcast(_read_without_copy(variable), tf.uint32), [variable.shape[0], -1])
    row_indices = tf.where(tf.reduce_max(bits, axis=1) > 0)[:, 0]
    del bits  # or an eager scatter would have to copy the variable
    division = compat.run_scatter_op("ScatterMul", variable, row_indices, 1 / compat.cast(divisor, variable.dtype))
    with tracing.control_dependencies(division):
        return _read_without_copy(variable), row_indices


def clear_rows(variable: Variable, row_indices: Tensor) -> SideEffects:
    return compat.run_scatter_op("ScatterUpdate", variable, row_indices, tf.zeros((), variable.dtype.base_dtype))


def clear_all_rows(variable: Variable) -> SideEffects:
    """Assigning zeros to a variable that has been scattered into would allocate it twice."""
    return clear_rows(variable, tf.range(int(variable.shape[0])))
