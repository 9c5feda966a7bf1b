"""Intercepts the calls that a step makes of the model, or of a model inside it."""

import contextlib
import functools
import threading
from typing import Any, Callable, Dict, Iterator, Sequence

from ..framework_types import Model, Structure
from ..utils.patching import patch_functions
from .config import SplitConfig
from .model_call import ModelFunction
from .runners.base import MicroBatchRunner

# Takes a model, its original `call`, and that call's positional and keyword arguments.
CallHandler = Callable[[Model, ModelFunction, Sequence[object], Dict[str, object]], Structure]


class _ThreadState(threading.local):
    is_suspended = False


_thread_state = _ThreadState()


@contextlib.contextmanager
def suspend_interception() -> Iterator[None]:
    """Enclose a part of a model that the backward pass repeats, whose calls are therefore not the step's."""
    was_suspended, _thread_state.is_suspended = _thread_state.is_suspended, True
    try:
        yield
    finally:
        _thread_state.is_suspended = was_suspended


@contextlib.contextmanager
def intercept_outermost_calls(config: SplitConfig, runner: MicroBatchRunner, handler: CallHandler) -> Iterator[None]:
    """Send each call of the model or of a model inside it to `handler`, unless it comes from another such call."""
    depth = 0

    # The underscore keeps the name apart from the keyword arguments of the model's `call`.
    def call_nested(_function: ModelFunction, *args: Any, **kwargs: Any) -> Structure:
        nonlocal depth
        depth += 1
        try:
            return _function(*args, **kwargs)
        finally:
            depth -= 1

    def call_model(model: Model, original: ModelFunction, *args: Any, **kwargs: Any) -> Structure:
        function = runner.convert_with_autograph(original)
        if depth or _thread_state.is_suspended:
            return function(*args, **kwargs)
        # The backward pass calls `function` again, after `handler` has returned.
        return call_nested(handler, model, functools.partial(call_nested, function), args, kwargs)

    with contextlib.ExitStack() as stack:
        for layer in config.get_layers():
            if isinstance(layer, config.keras.module.Model):
                # To build a model, Keras may call it on placeholders.
                call = functools.partial(call_model, layer)
                stack.enter_context(patch_functions(layer, call=call, _maybe_build=call_nested))
        yield
