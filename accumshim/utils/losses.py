"""Recognizes Keras' built-in losses and metrics, and reads their options."""

import weakref
from typing import Any, Collection, MutableMapping

from ..detection import is_keras_module
from ..framework_types import Config

# The losses that are a mean of per-sample terms: the names of their classes and functions, and their string aliases,
# in lower case and without underscores.
PER_SAMPLE_LOSSES = {
    # Regression
    "cosineproximity",
    "cosinesimilarity",
    "huber",
    "huberloss",
    "logcosh",
    "mae",
    "mape",
    "meanabsoluteerror",
    "meanabsolutepercentageerror",
    "meansquarederror",
    "meansquaredlogarithmicerror",
    "mse",
    "msle",
    # Probabilistic
    "bce",
    "binarycrossentropy",
    "binaryfocalcrossentropy",
    "categoricalcrossentropy",
    "categoricalfocalcrossentropy",
    "cce",
    "kld",
    "kldivergence",
    "kullbackleiblerdivergence",
    "poisson",
    "scce",
    "sparsecategoricalcrossentropy",
    # Maximum margin
    "categoricalhinge",
    "hinge",
    "squaredhinge",
}

# `get_config` is too slow to call on every eager step.
_config_cache: MutableMapping[object, Config] = weakref.WeakKeyDictionary()


def get_name(function: object) -> str:
    """Return the name of a loss or a metric that is given as a string, a function or an object."""
    if isinstance(function, str):
        return function
    return getattr(function, "__name__", type(function).__name__)


def is_builtin(function: object) -> bool:
    """Return whether a function, a method or an object's class is defined in Keras."""
    return is_keras_module(getattr(function, "__module__", None) or "")


def get_option(function: object, name: str) -> Any:
    """Return an argument of a built-in loss or metric object, or None if it has no such argument."""
    if not hasattr(function, "get_config") or not is_builtin(function):
        return None
    if function not in _config_cache:
        _config_cache[function] = function.get_config()
    return _config_cache[function].get(name)


def is_listed_builtin(function: object, names: Collection[str]) -> bool:
    """Return whether a loss or metric is built in, has one of `names`, and does not reduce over the batch axis.

    Args:
        function: A loss or a metric, as a string, a function or an object.
        names: Names in lower case and without underscores.
    """
    is_function_wrapper = type(function).__name__ in ("LossFunctionWrapper", "MeanMetricWrapper")
    if is_function_wrapper and is_builtin(function):
        wrapped_function = getattr(function, "fn", None) or getattr(function, "_fn", None)
        return is_listed_builtin(wrapped_function, names)
    if not isinstance(function, str) and not is_builtin(function):
        return False
    normalized_name = get_name(function).lower().replace("_", "")
    return normalized_name in names and get_option(function, "axis") != 0


def is_summed(loss: object) -> bool:
    """Return whether `loss` is summed over the batch. The gradient of an unreduced loss is that of its sum."""
    return getattr(loss, "reduction", "") in ("sum", "none", None)


def divides_by_sample_weights(loss: object) -> bool:
    """Return whether the `reduction` of `loss` divides by the sum of the sample weights."""
    return getattr(loss, "reduction", "") == "mean_with_sample_weight"
