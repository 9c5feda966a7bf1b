"""How much a micro-batch counts in the mean of its accumulation cycle.

There are two units. A relative weight is 1 for an ordinary micro-batch, or the `weight` that the caller passes. A loss
denominator is a count of samples or tokens, which Keras' training step supplies. A cycle keeps the unit of its first
micro-batch, and stores its total weight negated if that unit is the denominator. The sign needs no further variable,
so a checkpoint that has only relative weights restores unchanged.
"""

from typing import Callable, NamedTuple

from ..framework_types import Tensor
from .interfaces import TensorOps


class DefaultWeight(float):
    """Distinguishes the default `weight`, which Keras' training step may replace, from a 1 that the caller passes."""


DEFAULT_WEIGHT = DefaultWeight(1.0)


class LossDenominator(NamedTuple):
    """What the loss of one micro-batch divides by."""

    value: Tensor
    is_positive: bool  # known to be above 0 while tracing
    is_nan_at_zero: bool = False  # the loss then divides 0 by 0. Guarding against that takes a conditional


def convert_denominator(ops: TensorOps, denominator: Tensor, signed_total: Tensor, replica_count: int) -> Tensor:
    """Return what a micro-batch with this loss denominator adds to `signed_total`.

    In a cycle that began with relative weights, it counts as one ordinary micro-batch.
    """
    # Each replica's loss is divided by the replica count. Undoing that lets a cycle resume on any number of them.
    signed_weight = denominator * -replica_count
    if ops.is_concrete(signed_total) and ops.is_concrete(signed_weight):
        return 1.0 if float(signed_total) > 0 else signed_weight
    return ops.where(signed_total <= 0, ops.cast(signed_weight, ops.get_dtype(signed_total)), 1.0)


def convert_relative_weight(
    ops: TensorOps, weight: Tensor, signed_total: Tensor, replica_count: int, read_pending: Callable[[], Tensor]
) -> Tensor:
    """Return what a micro-batch with this relative weight adds to `signed_total`.

    In a cycle that began with denominators, a weight of 1 stands for their mean so far.
    """
    if ops.is_concrete(signed_total):
        total = float(signed_total)
        return weight * (total * replica_count / read_pending()) if total < 0 else weight
    dtype = ops.get_dtype(signed_total)
    signed_mean = signed_total * replica_count / ops.cast(read_pending(), dtype)
    return ops.cast(weight, dtype) * ops.where(signed_total < 0, signed_mean, 1.0)
