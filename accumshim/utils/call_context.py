"""Accesses what Keras passes implicitly: the `training` flag and the dtype policy to layers, and masks with tensors."""

import functools
import importlib
import weakref
from types import ModuleType
from typing import Any, Callable, List, Optional, TypeVar

import numpy as np

from ..detection import KERAS3, Keras
from ..framework_types import Layer, Model, Tensor
from .patching import skip_autograph

_T = TypeVar("_T")


def get_dtype_policy(layer: Layer) -> Any:
    return getattr(layer, "dtype_policy", None) or layer._dtype_policy  # public from TF 2.4 on


class CallContext:
    """Runs code as if from inside a model's `call`, by calling it from a layer with the model's name and policy."""

    def __init__(self, model: Model, keras: Keras) -> None:
        self._layer = _get_callback_layer_class(keras)(name=model.name, dtype=get_dtype_policy(model))

    def get_training_flag(self) -> Optional[Tensor]:
        """Return the `training` argument that a layer would receive if it were called now."""
        flags: List[Optional[Tensor]] = []
        self._layer(_create_dummy_input(), callback=flags.append)
        return flags[0]

    def run(self, training: Optional[Tensor], action: Callable[[], _T]) -> _T:
        """Return the result of `action`. The layers that it calls inherit `training` and the model's policy."""
        results: List[_T] = []
        self._layer(_create_dummy_input(), training=training, callback=lambda _: results.append(action()))
        return results.pop()


def _create_dummy_input() -> Tensor:
    return np.zeros((), "int32")


@functools.lru_cache(maxsize=None)
def _get_callback_layer_class(keras: Keras) -> Callable[..., Layer]:
    class CallbackLayer(keras.module.layers.Layer):  # type: ignore[name-defined, misc]
        """An identity layer that calls `callback(training)`."""

        def build(self, input_shape: object) -> None:
            self.built = True

        @skip_autograph
        def call(self, inputs: Tensor, training: Optional[bool] = None, callback: Any = None) -> Tensor:
            callback(training)
            return inputs

    return CallbackLayer


def get_mask(tensor: Tensor, keras: Keras) -> Optional[Tensor]:
    """Return the Keras mask of `tensor`, or None if it has none."""
    masking = _get_masking_module(keras)
    if masking is None:
        return getattr(tensor, "_keras_mask", None)
    return masking.get_keras_mask(tensor)


def set_mask(tensor: Tensor, mask: Optional[Tensor], keras: Keras) -> None:
    """Attach a Keras mask to `tensor`. TF 2.2 expects the attribute on a layer's result even if `mask` is None."""
    if mask is None and keras.generation == KERAS3:
        return
    masking = _get_masking_module(keras)
    if masking is None:
        tensor._keras_mask = mask
    else:
        masking.set_keras_mask(tensor, mask)
    if not hasattr(tensor, "_keras_mask"):
        # The table of Keras 3.6 has only a weak reference to the mask. The finalizer keeps it alive with the tensor.
        weakref.finalize(tensor, lambda mask: None, mask)


@functools.lru_cache(maxsize=None)
def _get_masking_module(keras: Keras) -> Optional[ModuleType]:
    """Return the private module with the table in which Keras 3 stores masks, since JAX arrays take no attributes."""
    if not keras.has_mask_table:
        return None
    return importlib.import_module("keras.src.backend.common.masking")
