"""Calls user code with AutoGraph as Keras would, and inlines a `tf.function` whose separate trace would interfere."""

import contextlib
import functools
from typing import Any, Callable, ContextManager

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx  # public under tf.__internal__ only from TF 2.5 on
from tensorflow.python.autograph.impl import api as autograph

from ....framework_types import FrameworkObject, Structure
from ....ops.tensorflow.tracing import is_in_xla
from ....utils.patching import patch_functions

Function = Callable[..., Structure]

_GROUPED_CONVOLUTION_NAMES = ("_conv_xla", "_jit_compiled_convolution_op")


def inline_function(tf_function: FrameworkObject) -> Function:
    """Return the Python code of a `tf.function`, with AutoGraph enabled even if Keras 3 has disabled it in the step."""
    python_function: Function = tf_function.python_function
    if tf.executing_eagerly():
        return python_function
    enabled_context = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    converted_function: Function = autograph.convert(recursive=True, conversion_ctx=enabled_context)(python_function)
    return converted_function


def convert_with_autograph(method: Any) -> Function:
    """Wrap a function or a `tf.function` to run with the current AutoGraph status, also in a later backward pass."""
    autograph_context = ag_ctx.control_status_ctx()

    def call_converted(*args: Any, **kwargs: Any) -> Structure:
        if hasattr(method, "python_function"):
            return inline_function(method)(*args, **kwargs)
        is_accumshim_patch = isinstance(method, functools.partial)
        if tf.executing_eagerly() or is_accumshim_patch:
            return method(*args, **kwargs)
        return autograph.tf_convert(method, autograph_context)(*args, **kwargs)

    return call_converted


@functools.lru_cache(maxsize=None)
def _get_tf_function_class() -> type:
    return type(tf.function(lambda: None))


def inline_grouped_convolutions() -> ContextManager[object]:
    """Inline the functions in which Keras nests grouped convolutions.

    In a loop under XLA, the gradients of those functions would lose their compile-time constants.
    """
    if not is_in_xla():
        return contextlib.ExitStack()

    def call_function(original: Function, tf_function: FrameworkObject, *args: Any, **kwargs: Any) -> Structure:
        if getattr(tf_function, "__name__", None) in _GROUPED_CONVOLUTION_NAMES:
            return inline_function(tf_function)(*args, **kwargs)
        return original(tf_function, *args, **kwargs)

    # Keras 3 creates a new tf.function on each call, so only the class can be patched.
    return patch_functions(_get_tf_function_class(), __call__=call_function)
