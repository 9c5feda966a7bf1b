"""Makes Keras rebuild a model's training function."""

import inspect
from typing import Any, Dict, List

from ..detection import Keras
from ..framework_types import Model
from ..utils.call_stack import inspect_caller


def reset_train_function(model: Model) -> None:
    """Make `model` rebuild its training function on the next call of `fit` or `train_on_batch`."""
    model.train_function = None
    if "_fit_function" in vars(model):  # tf.keras 1.13 has a second training function
        model._fit_function = None
    _get_function_cache(model).clear()


def retrace_train_function(model: Model, keras: Keras) -> None:
    """Make the next batch trace the training step again, even in a running `fit`. Eager execution must be enabled."""
    if not inspect_caller().is_fitting(model):
        reset_train_function(model)
    elif keras.fit_reloads_train_function:
        reset_train_function(model)
        model.make_train_function()
    else:
        _clear_traces(model)


def _clear_traces(model: Model) -> None:
    """Reset the `tf.function` in place. Up to TF 2.3, `fit` keeps a reference to it or to a closure that calls it."""
    functions: List[Any] = [model.train_function, *_get_function_cache(model).values()]
    closures = [function for function in functions if inspect.isfunction(function)]
    for closure in closures:
        functions.extend(inspect.getclosurevars(closure).nonlocals.values())
    for function in functions:
        if hasattr(function, "_stateful_fn"):
            function._stateful_fn = None
            function._stateless_fn = None
            function._created_variables = None


def _get_function_cache(model: Model) -> Dict[object, object]:
    """Return the dict in which TF 2.0 and 2.1 store the training function."""
    cache: Dict[object, object] = vars(model).get("_distributed_function_cache", {})
    return cache
