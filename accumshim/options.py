"""Validates the options of the public optimizers, and translates them for each optimizer generation."""

import math
import numbers
from typing import NamedTuple, Optional, Tuple

from .backends.common.updater import EmulatedOptions
from .detection import GRAPH, KERAS3, OPTIMIZER_V2, OPTIMIZER_V3, BackendSelection
from .framework_types import Config, Optimizer
from .utils.model_inspection import flatten_optimizers
from .utils.wrappers import validate_builtin_accumulation

_FLOAT_OPTION_NAMES = ("learning_rate", "decay", "momentum", "clipnorm", "clipvalue", "global_clipnorm")


class DefaultLearningRate(float):
    """Distinguishes the default `lr` from the same number passed by the user."""


class TranslatedOptions(NamedTuple):
    """The options of a preset, divided by what implements them."""

    builtin: Config  # keyword arguments for the inner optimizer
    emulated: EmulatedOptions  # options that the inner optimizer would ignore or reject


def validate_options(lr: object, options: Config) -> Config:
    """Validate and normalize the arguments of `AdamAccumulate` or `SGDAccumulate`.

    Args:
        lr: The argument `lr`, or a `DefaultLearningRate` if it was omitted.
        options: The other arguments, except for `accum_iters`.

    Returns:
        The options that are not None, with the key "learning_rate" for `lr`, and Python floats for real numbers.

    Raises:
        ValueError: If an option is negative or a string, or if two options conflict.
    """
    if "learning_rate" in options and not isinstance(lr, DefaultLearningRate):
        raise ValueError(
            "`lr` and `learning_rate` are the same option. Pass only one of them. "
            f"Received: lr={lr!r}, learning_rate={options['learning_rate']!r}."
        )
    all_options = {"learning_rate": lr, **options}
    validated: Config = {name: _convert_float(value) for name, value in all_options.items() if value is not None}
    for name in _FLOAT_OPTION_NAMES:
        value = validated.get(name)
        if isinstance(value, (numbers.Real, str)):  # as opposed to a schedule, a callable or a tensor
            if isinstance(value, str) or not float(value) >= 0:
                raise ValueError(f"`{name}` must be a number of 0 or more. Received: {name}={value!r}.")
            validated[name] = float(value)  # Keras 3 rejects an int
    if "clipnorm" in validated and "global_clipnorm" in validated:
        raise ValueError(
            "`clipnorm` and `global_clipnorm` both limit the gradient norm. Pass only one of them. "
            f"Received: clipnorm={validated['clipnorm']!r}, global_clipnorm={validated['global_clipnorm']!r}."
        )
    validate_builtin_accumulation(validated.get("gradient_accumulation_steps"))
    return validated


def validate_global_clipnorm(global_clipnorm: object, optimizer: Optimizer) -> Optional[float]:
    """Return the `global_clipnorm` argument of `accumulate` as a float, or None if it is None.

    Raises:
        ValueError: If it is not a finite positive number, or if `optimizer` already clips by a norm.
    """
    if global_clipnorm is None:
        return None
    max_norm = math.nan
    if isinstance(global_clipnorm, numbers.Real) and not isinstance(global_clipnorm, bool):
        max_norm = float(global_clipnorm)
    if not 0 < max_norm < math.inf:
        raise ValueError(
            "`global_clipnorm` must be a finite number above 0, such as 1.0. "
            f"Received: global_clipnorm={global_clipnorm!r}."
        )
    for nested_optimizer in flatten_optimizers(optimizer):
        for name in ("clipnorm", "global_clipnorm"):
            existing_limit = getattr(nested_optimizer, name, None)
            if existing_limit:
                raise ValueError(
                    f"The optimizer already limits the norm of the mean gradient, with {name}={existing_limit!r}. "
                    f"Remove either that option or the argument global_clipnorm={global_clipnorm!r} of `accumulate`."
                )
    return max_norm


def translate_options(options: Config, selection: BackendSelection) -> TranslatedOptions:
    """Convert the result of `validate_options` for the built-in optimizer of `selection`."""
    builtin_options = dict(options)
    if selection.generation == GRAPH:
        builtin_options["lr"] = builtin_options.pop("learning_rate")
    emulated_options = {}
    for name in _get_unsupported_option_names(selection):
        if name in builtin_options:
            emulated_options[name] = builtin_options.pop(name)
    return TranslatedOptions(builtin_options, EmulatedOptions(**emulated_options))


def _get_unsupported_option_names(selection: BackendSelection) -> Tuple[str, ...]:
    if selection.generation == GRAPH:
        return ("global_clipnorm",)
    if selection.generation == OPTIMIZER_V2 and selection.keras.clips_outside_apply:
        return ("global_clipnorm",)
    if selection.generation in (OPTIMIZER_V3, KERAS3):
        return ("decay",)
    return ()


def _convert_float(value: object) -> object:
    """Convert a non-integer real number, such as a NumPy float, to a Python float. Return other values unchanged."""
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return float(value)
    return value
