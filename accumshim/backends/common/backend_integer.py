"""`accum_iters` on standalone Keras, where existing code passes it to `K.get_value` and `K.set_value`.

In the widely copied `AdamAccumulate` class that accumshim replaces, `accum_iters` is a backend variable.
"""

from typing import Callable, List, Optional, Tuple

import numpy as np
import tensorflow as tf
from tensorflow.python.client.session import register_session_run_conversion_functions

from ...framework_types import Array, Operation, Session, Tensor


class BackendInteger(int):
    """An int with the part of a variable's interface that Keras' backend uses.

    Args:
        read: Returns the accumulator's current value.
        write: Assigns a new value to the accumulator.
    """

    dtype = tf.int64
    _read: Callable[[], int]
    _write: Callable[[int], None]

    def __new__(cls, read: Callable[[], int], write: Callable[[int], None]) -> "BackendInteger":
        integer = super().__new__(cls, read())
        integer._read = read
        integer._write = write
        return integer

    def __reduce__(self) -> Tuple[type, Tuple[int]]:
        return int, (int(self),)

    def numpy(self) -> Array:
        return np.int64(self._read())

    def eval(self, session: Optional[Session] = None) -> Array:
        return self.numpy()

    def assign(self, value: Array) -> None:
        self._write(np.asarray(value).tolist())

    # On TF1, `K.set_value` runs `_assign_op` and feeds `_assign_placeholder`, which `_feed_placeholder` intercepts.

    @property
    def _assign_op(self) -> List[Operation]:
        return []

    @property
    def _assign_placeholder(self) -> "_Placeholder":
        return _Placeholder(self)


class _Placeholder:
    def __init__(self, integer: BackendInteger) -> None:
        self.integer = integer


def _fetch_integer(integer: BackendInteger) -> Tuple[List[Tensor], Callable[[List[Array]], Array]]:
    return [tf.constant(integer.numpy())], lambda fetched_values: fetched_values[0]


def _feed_placeholder(placeholder: _Placeholder, value: Array) -> List[Tuple[Tensor, Array]]:
    placeholder.integer.assign(value)
    return []


register_session_run_conversion_functions(BackendInteger, _fetch_integer)
register_session_run_conversion_functions(_Placeholder, None, _feed_placeholder)
