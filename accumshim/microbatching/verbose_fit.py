"""Tells a split model's `PlanReporter` whether `fit` is verbose. Keras passes that only to its callbacks."""

import functools
import inspect
from typing import Any, Callable

from ..framework_types import Model
from .plan import get_reporter

_FIT_METHOD_NAMES = ("fit", "fit_generator")


def install_verbose_fit(model: Model) -> None:
    """Wrap the model's `fit` methods while it has a reporter, and unwrap them once it has none."""
    attributes = vars(model)  # bypasses Keras' attribute tracking
    for name in _FIT_METHOD_NAMES:
        if hasattr(attributes.get(name), "reports_plan"):
            del attributes[name]
        if get_reporter(model) is not None and hasattr(model, name) and name not in attributes:
            attributes[name] = _wrap_fit(model, getattr(model, name))


def _wrap_fit(model: Model, original_fit: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original_fit)
    def fit_and_report(*args: Any, **kwargs: Any) -> object:
        reporter = get_reporter(model)
        if reporter is None:
            return original_fit(*args, **kwargs)
        parameter_names = inspect.signature(original_fit).parameters
        verbose = {**dict(zip(parameter_names, args)), **kwargs}.get("verbose", 1)
        reporter.set_verbose(bool(verbose))
        try:
            return original_fit(*args, **kwargs)
        finally:
            reporter.set_verbose(False)

    vars(fit_and_report)["reports_plan"] = True
    return fit_and_report
