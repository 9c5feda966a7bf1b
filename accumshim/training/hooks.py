"""Permanent wrappers for methods of Keras, installed when the first accumulator is created.

Keras passes neither the model nor the batch to an optimizer, and has no callback that a library can register for all
models. For a model that does not accumulate, the wrappers change nothing.
"""

import functools
from types import ModuleType
from typing import Callable

from ..detection import Keras
from ..framework_types import Model, Tensor
from ..utils.model_inspection import (
    find_overridden_method,
    flatten_optimizers,
    get_accumulators,
    is_accumulator,
    is_split_model,
)
from ..utils.patching import patch_permanently
from .legacy_steps import GraphStep, run_eager_step
from .models import prepare_model, record_train_function
from .train_step import create_model_proxy, observe_loss

_Original = Callable[..., object]  # the function that a hook wraps


@functools.lru_cache(maxsize=None)
def install_hooks(keras: Keras) -> None:
    """Install the wrappers in one Keras package. Later calls for the same package do nothing."""
    model_class = keras.module.Model
    if keras.has_train_step:
        patch_permanently(model_class, "make_train_function", functools.partial(_make_train_function, keras))
        patch_permanently(keras.module.losses.Loss, "__call__", _call_loss)
    if hasattr(model_class, "get_compile_config"):
        patch_permanently(model_class, "get_compile_config", _get_compile_config)

    graph_model_class = keras.graph_model_class
    for name in ("_make_train_function", "_make_fit_function"):  # tf.keras 1.13 has both
        if hasattr(graph_model_class, name):
            patch_permanently(graph_model_class, name, functools.partial(_make_graph_function, keras))

    eager_module = keras.eager_training_module
    if eager_module is not None:
        patch_permanently(eager_module, "_process_single_batch", functools.partial(_process_batch, keras, eager_module))

    # `fit` and `train_on_batch` call this first. TF 2.0, TF 2.1 and some subclasses create their functions elsewhere.
    for name in ("_assert_compile_was_called", "_assert_compile_called"):
        if hasattr(model_class, name):
            patch_permanently(model_class, name, functools.partial(_prepare_and_call, keras))


def _make_train_function(keras: Keras, original: _Original, model: Model, *args: object, **kwargs: object) -> object:
    has_accumulator = prepare_model(model, keras)
    # `train_on_batch` calls this for each batch, and Keras then returns the existing function unless `force` is true.
    force = args[0] if args else kwargs.get("force", False)
    will_build = force or getattr(model, "train_function", None) is None
    needs_proxy = will_build and (has_accumulator or _may_use_indirect_accumulator(model))
    receiver = create_model_proxy(model, keras) if needs_proxy else model
    train_function = original(receiver, *args, **kwargs)
    record_train_function(model)
    return train_function


def _may_use_indirect_accumulator(model: Model) -> bool:
    """Return whether a user's `train_step` could reach an accumulator through a nested model or a global variable."""
    return not is_split_model(model) and find_overridden_method(model, "train_step") is not None


def _call_loss(original: _Original, loss: object, *args: object, **kwargs: object) -> Tensor:
    value = original(loss, *args, **kwargs)
    return observe_loss(loss, value, args, kwargs)


def _make_graph_function(keras: Keras, original: _Original, model: Model) -> object:
    has_accumulator = prepare_model(model, keras)
    if has_accumulator and not _has_graph_functions(model):
        with GraphStep(model, keras):
            result = original(model)
    else:
        result = original(model)
    record_train_function(model)
    return result


def _has_graph_functions(model: Model) -> bool:
    attributes = vars(model)
    if "_fit_function" in attributes and attributes["_fit_function"] is None:  # only tf.keras 1.13 has this one
        return False
    return attributes.get("train_function") is not None


def _process_batch(
    keras: Keras, eager_module: ModuleType, original: _Original, model: Model, *args: object, **kwargs: object
) -> object:
    if not get_accumulators(model):
        return original(model, *args, **kwargs)
    return run_eager_step(keras, eager_module, original, model, *args, **kwargs)


def _prepare_and_call(keras: Keras, original: _Original, model: Model, *args: object, **kwargs: object) -> object:
    prepare_model(model, keras)
    return original(model, *args, **kwargs)


def _get_compile_config(original: _Original, model: Model) -> object:
    """Update the recorded arguments of `compile`, or a .keras file would miss `model.optimizer = accumulate(...)`."""
    compile_arguments = getattr(vars(model).get("_compile_config"), "config", None)
    if compile_arguments and getattr(model, "optimizer", None) is not None:
        optimizers = flatten_optimizers(model.optimizer)
        has_accumulator = any(is_accumulator(optimizer) for optimizer in optimizers)
        is_recorded = any(optimizer is compile_arguments.get("optimizer") for optimizer in optimizers)
        if has_accumulator and not is_recorded:
            compile_arguments["optimizer"] = model.optimizer
    return original(model)
