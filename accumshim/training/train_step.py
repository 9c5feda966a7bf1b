"""Observes `Model.train_step`, which exists from TF 2.2 on and in Keras 3."""

import functools
from typing import Any, Callable, Dict, List, Optional, Sequence, Type

from ..core.interfaces import Updater
from ..core.weights import LossDenominator
from ..detection import KERAS3, Keras
from ..framework_types import Model, Structure, Tensor
from ..utils.call_context import get_mask
from ..utils.model_inspection import find_overridden_method, iterate_attributes
from ..utils.patching import set_untracked_attribute, skip_autograph
from .denominators import LossTerm, count_samples
from .step import TrainingStep, find_all_reduce_group, get_thread_step


class _ObservedStep(TrainingStep):
    """One call of `train_step`. `is_builtin` is true if the model overrides neither that nor `compute_loss`."""

    def __init__(self, model: Model, keras: Keras, data: Structure, is_builtin: bool) -> None:
        super().__init__(model, keras, _flatten(keras, data), find_all_reduce_group(model, keras, is_builtin))
        self.is_builtin = is_builtin
        self._nested_function_input = None
        if keras.framework == "tensorflow":
            from .nested_functions import NestedFunctionInput  # imports TensorFlow

            self._nested_function_input = NestedFunctionInput(model, lambda: count_samples(self.ops, self._batch))

    def compute_denominator(self, updater: Updater) -> Optional[LossDenominator]:
        nested_input = self._nested_function_input
        if nested_input is not None and nested_input.is_tracing_nested_function():
            return self._all_reduce_denominator(nested_input.read_sample_count(updater))
        return super().compute_denominator(updater)


def observe_loss(loss: object, value: Tensor, args: Sequence[Structure], kwargs: Dict[str, Structure]) -> Tensor:
    """Record a call of a `Loss` object, if it is a term of the loss in Keras' built-in `train_step`.

    Args:
        loss: The `Loss` object.
        value: The result of the call.
        args: Its positional arguments.
        kwargs: Its keyword arguments.

    Returns:
        The tensor to use instead of `value`.
    """
    step = get_thread_step()
    if not isinstance(step, _ObservedStep):
        return value
    if not step.is_builtin or not _is_compiled_loss(step.model, loss):
        return value
    arguments = dict(zip(("y_true", "y_pred", "sample_weight"), args), **kwargs)
    output = _flatten(step.keras, arguments["y_pred"])[0]
    labels = _flatten(step.keras, arguments["y_true"])[0]
    term = LossTerm(loss, output, labels, arguments.get("sample_weight"), get_mask(output, step.keras))
    return step.add_term(term, value)


def _is_compiled_loss(model: Model, loss: object) -> bool:
    """Return whether `loss` comes from `compile`. A layer or another loss may call a `Loss` object too."""
    container = vars(model).get("_compile_loss") or vars(model).get("compiled_loss")  # private to Keras
    return container is not None and any(loss is value for value in iterate_attributes(container))


def _flatten(keras: Keras, structure: Structure) -> List[Tensor]:
    if keras.generation == KERAS3:
        return list(keras.module.tree.flatten(structure))
    import tensorflow as tf

    return list(tf.nest.flatten(structure))


def _wrap_train_step(model: Model, keras: Keras) -> Callable[..., Structure]:
    train_step = model.train_step
    is_builtin = find_overridden_method(model, "train_step", "compute_loss") is None

    @skip_autograph
    def create_step(arguments: Sequence[Structure]) -> TrainingStep:
        return _ObservedStep(model, keras, arguments[-1], is_builtin)  # on JAX, the state precedes the data

    # AutoGraph converts this function, and through it `train_step`, exactly where it would have converted `train_step`.
    def observed_train_step(*arguments: Structure) -> Structure:
        with create_step(arguments):
            return train_step(*arguments)

    return observed_train_step


class _TrainStepDescriptor:
    """Provides `train_step` on a `ModelProxy`, and on its class, where Keras also looks it up."""

    def __get__(self, proxy: Optional["ModelProxy"], proxy_class: Type["ModelProxy"]) -> object:
        if proxy is not None:
            return _wrap_train_step(proxy.observed_model, proxy_class.observed_keras)
        if proxy_class.observed_keras.runs_on_nnx:  # there, Keras calls `type(self).train_step(self, ...)`
            return lambda instance, *arguments: instance.train_step(*arguments)
        # On torch, Keras compiles more of the step if `type(self).train_step` is its built-in method.
        return proxy_class.observed_class.train_step


class ModelProxy:
    """Replaces the model in `make_train_function`, so that only Keras' training loop gets the observed `train_step`.

    The model is not modified: a custom loop that calls `model.train_step` gets the original method.
    """

    train_step = _TrainStepDescriptor()
    observed_model: Model
    # `_get_proxy_class` sets these on a subclass.
    observed_class: Any
    observed_keras: Keras

    def __init__(self, model: Model) -> None:
        set_untracked_attribute(self, "observed_model", model)

    def __getattr__(self, name: str) -> object:
        return getattr(self.observed_model, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.observed_model, name, value)


def create_model_proxy(model: Model, keras: Keras) -> ModelProxy:
    """Return the object to pass as `self` to Keras' `make_train_function`."""
    model_class: type = type(model)
    return _get_proxy_class(model_class, keras)(model)


@functools.lru_cache(maxsize=32)
def _get_proxy_class(model_class: type, keras: Keras) -> Type[ModelProxy]:
    return type("ModelProxy", (ModelProxy,), {"observed_class": model_class, "observed_keras": keras})
