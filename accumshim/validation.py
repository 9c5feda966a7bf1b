"""Validates the arguments that several public functions share."""

import math
import numbers

import numpy as np

from .framework_types import GradsAndVars


class SplitError(ValueError):
    """Raised by `split_batches` or `in_pieces` for a model that would train differently in micro-batches."""


# AutoGraph replaces an exception by its own StagingError unless the class has exactly this constructor.
SplitError.__init__ = Exception.__init__  # type: ignore[method-assign]


def validate_positive_integer(name: str, value: object) -> int:
    """Return `value` as an int, or raise a ValueError that names the parameter `name`."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1:
        return int(value)
    raise ValueError(f"`{name}` must be an integer of 1 or more, such as {name}=8. Received: {name}={value!r}.")


def validate_weight(weight: object) -> float:
    """Return a micro-batch's `weight` as a float, or raise a ValueError unless it is finite and non-negative."""
    array = np.asarray(weight)
    is_real_scalar = array.shape == () and array.dtype.kind in "iuf"
    if is_real_scalar and 0 <= float(array) < math.inf:
        return float(array)
    received = f"shape {array.shape}" if array.shape else f"weight={array.tolist()!r}"
    raise ValueError(f"`weight` must be one finite number of 0 or more, such as a token count. Received: {received}.")


def validate_has_gradients(grads_and_vars: GradsAndVars) -> None:
    """Raise a ValueError if there is no pair, or if every gradient is None."""
    if all(gradient is None for gradient, _ in grads_and_vars):
        raise ValueError(
            "No gradients provided for any variable. Compute the loss from the variables inside the tape, and pass "
            "a new `zip(gradients, variables)` as `grads_and_vars`: one that has been iterated over is empty."
        )
