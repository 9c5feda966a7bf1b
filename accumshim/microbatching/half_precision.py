"""Makes loss scaling skip the updates that it would skip for the full batch.

For the full batch, a float16 layer sums the gradients of its weights in float16, which can overflow. The gradients of
micro-batches are summed in float32.
"""

import contextlib
from typing import Any, Callable, ContextManager, List, Optional, Sequence, Set

from ..detection import KERAS3
from ..framework_types import GradsAndVars, Structure, Tensor, Variable
from ..ops.base import BaseBufferOps
from ..utils.patching import patch_functions
from ..utils.wrappers import is_loss_scale_optimizer
from .config import SplitConfig

_FLOAT16_OVERFLOW = 65520.0  # the smallest number that rounds to infinity


def _get_autocast_variable_ids(config: SplitConfig) -> Set[int]:
    """Identify the Keras 3 weights that are cast to float16 when they are read. There is no public way to ask."""
    if config.keras.generation != KERAS3:
        return set()
    float16_layers = [layer for layer in config.get_layers() if layer.compute_dtype == "float16"]
    return {id(variable) for layer in float16_layers for variable in layer._trainable_variables if variable._autocast}


def emulate_float16_overflow(config: SplitConfig, buffer_ops: BaseBufferOps) -> ContextManager[object]:
    """Inside, the model's LossScaleOptimizer gets infinity for each gradient that float16 could not hold."""
    model = config.model
    if not is_loss_scale_optimizer(getattr(model, "optimizer", None)):
        return contextlib.ExitStack()
    optimizer = model.optimizer
    autocast_ids = _get_autocast_variable_ids(config)

    def replace_overflows(
        gradients: Sequence[Tensor], variables: Sequence[Variable], limit: Tensor
    ) -> List[Optional[Tensor]]:
        results = []
        for gradient, variable in zip(gradients, variables):
            is_float16 = id(variable) in autocast_ids or "AutoCast" in type(variable).__name__
            if is_float16 and gradient is not None and not buffer_ops.is_sparse(gradient):
                gradient = buffer_ops.ops.where(abs(gradient) < limit, gradient, float("inf"))
            results.append(gradient)
        return results

    def apply(original: Callable[..., object], grads: List[Tensor], trainable_variables: Structure = None) -> object:
        variables = trainable_variables or model.trainable_variables
        return original(replace_overflows(grads, variables, _FLOAT16_OVERFLOW), trainable_variables)

    def stateless_apply(
        original: Callable[..., object], state: Structure, grads: List[Tensor], trainable_variables: List[Tensor]
    ) -> object:
        return original(
            state, replace_overflows(grads, model.trainable_variables, _FLOAT16_OVERFLOW), trainable_variables
        )

    def apply_gradients(
        original: Callable[..., object], grads_and_vars: GradsAndVars, *args: Any, **kwargs: Any
    ) -> object:
        gradients, variables = zip(*grads_and_vars)  # tf.keras has already unscaled them
        loss_scale = optimizer.loss_scale() if callable(optimizer.loss_scale) else optimizer.loss_scale
        new_gradients = replace_overflows(gradients, variables, _FLOAT16_OVERFLOW / loss_scale)
        return original(list(zip(new_gradients, variables)), *args, **kwargs)

    if config.keras.generation == KERAS3:
        return patch_functions(optimizer, apply=apply, stateless_apply=stateless_apply)
    return patch_functions(optimizer, apply_gradients=apply_gradients)
