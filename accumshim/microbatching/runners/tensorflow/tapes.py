"""Inspects and pauses TensorFlow's gradient tapes. The public API requires a reference to the tape."""

import contextlib
from typing import Callable, ContextManager, Iterator, List

import tensorflow as tf
from tensorflow.python.eager import forwardprop_util

from ....framework_types import Model, Tensor, Variable
from ....utils.patching import patch_functions

try:
    from tensorflow.python.eager import record
except ImportError:  # older releases have the same functions in `tape`
    from tensorflow.python.eager import tape as record

stop_recording = record.stop_recording


def allow_nested_tapes() -> ContextManager[object]:
    """Let a tape that a layer opens record, even inside `stop_recording`, which would otherwise pause it too."""
    pywrap_tfe = record.pywrap_tfe
    resuming_tapes: List[tf.GradientTape] = []

    def enter_tape(original: Callable[..., tf.GradientTape], tape: tf.GradientTape) -> tf.GradientTape:
        if pywrap_tfe.TFE_Py_TapeSetIsStopped():
            pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
            resuming_tapes.append(tape)
        return original(tape)

    def exit_tape(original: Callable[..., None], tape: tf.GradientTape, *exception_info: object) -> None:
        original(tape, *exception_info)
        if resuming_tapes and resuming_tapes[-1] is tape:
            resuming_tapes.pop()
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()

    return patch_functions(tf.GradientTape, __enter__=enter_tape, __exit__=exit_tape)


def is_recording() -> bool:
    return bool(record.could_possibly_record())


def may_differentiate() -> bool:
    """Return whether a tape is recording or a graph is being built. A graph can be differentiated without a tape."""
    return not tf.executing_eagerly() or is_recording()


def is_watched(tensor: Tensor) -> bool:
    """Return whether a tape could return the gradient with respect to `tensor`."""
    return bool(record.should_record_backprop([tensor]))


def have_tangents(tensors: List[Tensor]) -> bool:
    """Return whether a `ForwardAccumulator` is differentiating one of `tensors`."""
    return is_recording() and bool(forwardprop_util.pack_tangents(tensors).tangents)


@contextlib.contextmanager
def watch_variables(model: Model) -> Iterator[List[Variable]]:
    """Yield a list that, after the block, holds the trainable variables that were read inside it.

    TensorFlow cannot report these before 2.3, so there the list holds all trainable variables of `model`.
    """
    variables: List[Variable] = []
    if hasattr(record, "VariableWatcher"):
        with record.VariableWatcher() as watcher:
            yield variables
        variables.extend(watcher.watched_variables())
    else:
        yield variables
        variables.extend(getattr(weight, "_variable", weight) for weight in model.trainable_weights)
