"""Handles the optimizers that wrap an accumulator, or that an accumulator wraps.

An outer wrapper is called for every micro-batch, so its moving average, lookahead or clipping would run that often too.
Such a wrapper is rejected. A LossScaleOptimizer is the opposite case, and must be the outer optimizer: the accumulator
then receives unscaled gradients, and never those of a micro-batch that overflowed.
"""

from typing import Optional

from ..detection import Keras, is_keras_module
from ..framework_types import Optimizer
from . import horovod
from .call_stack import Caller
from .model_inspection import flatten_optimizers, has_accumulation_state, is_same_optimizer
from .patching import set_untracked_attribute

# These wrappers only forward gradients, after scaling them, partitioning them or averaging them over replicas.
_FORWARDING_WRAPPER_NAMES = ("LossScaleOptimizer", "MultiOptimizer", "CrossShardOptimizer", "_DistributedOptimizer")


def is_loss_scale_optimizer(optimizer: object) -> bool:
    """Return whether `optimizer` is any version of Keras' LossScaleOptimizer."""
    bases = type(optimizer).__mro__
    return any("LossScaleOptimizer" in base.__name__ and is_keras_module(base.__module__) for base in bases)


def is_tf_train_wrapper(optimizer: object) -> bool:
    """Return whether `optimizer` is the wrapper that `compile` creates for a tf.train optimizer."""
    # Base classes are not searched, because Keras 3's optimizers have an unrelated one of this name.
    return type(optimizer).__name__ == "TFOptimizer"


def unwrap_loss_scale(optimizer: Optimizer) -> Optimizer:
    """Return the inner optimizer of a LossScaleOptimizer. Any other optimizer is returned unchanged."""
    if not is_loss_scale_optimizer(optimizer):
        return optimizer
    # `inner_optimizer` exists from TF 2.4 on.
    inner_optimizer: Optimizer = vars(optimizer).get("_optimizer") or optimizer.inner_optimizer
    return inner_optimizer


def replace_inner_optimizer(loss_scale_optimizer: Optimizer, replacement: object) -> None:
    """Replace the inner optimizer of a LossScaleOptimizer. The loss scale keeps its state."""
    inner_optimizer = unwrap_loss_scale(loss_scale_optimizer)
    for name, value in list(vars(loss_scale_optimizer).items()):
        if value is inner_optimizer:
            set_untracked_attribute(loss_scale_optimizer, name, replacement)

    # Up to TF 2.3, checkpoints reach the inner optimizer through a separate dependency.
    is_trackable = hasattr(loss_scale_optimizer, "_track_trackable")
    if is_trackable and loss_scale_optimizer._lookup_dependency("base_optimizer") is inner_optimizer:
        loss_scale_optimizer._track_trackable(replacement, "base_optimizer", overwrite=True)


def find_outer_wrapper(accumulator: object, caller: Caller) -> Optional[Optimizer]:
    """Return the optimizer that is calling `accumulator` and may do more than forward gradients, or None."""
    for optimizer in caller.optimizers:
        if not is_same_optimizer(optimizer, accumulator) and not _is_forwarding_wrapper(optimizer):
            return optimizer
    return None


def _is_forwarding_wrapper(optimizer: Optimizer) -> bool:
    for base in type(optimizer).__mro__:
        if any(name in base.__name__ for name in _FORWARDING_WRAPPER_NAMES):
            return True
    return is_tf_train_wrapper(optimizer)


def raise_for_outer_wrapper(wrapper: Optional[Optimizer]) -> None:
    """Raise a ValueError that says that `wrapper`, which is None if unknown, must not wrap an accumulator."""
    name = "Wrapper" if wrapper is None else type(wrapper).__name__
    raise ValueError(
        f"{name} is around an accumulator, where it would run on every micro-batch. Make the accumulator the outer "
        f"optimizer: accumulate({name}(optimizer), accum_iters), with a plain optimizer inside."
    )


def has_accumulation(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` or one that it wraps accumulates gradients, with accumshim, Keras or Horovod."""
    for nested_optimizer in flatten_optimizers(optimizer):
        if has_accumulation_state(nested_optimizer) or horovod.has_horovod_accumulation(nested_optimizer):
            return True
        if _enables_accumulation(getattr(nested_optimizer, "gradient_accumulation_steps", None)):
            return True
    return False


def _enables_accumulation(gradient_accumulation_steps: Optional[int]) -> bool:
    # Without accumulation, the value is None in Keras 3, and 1 in TensorFlow Privacy.
    return gradient_accumulation_steps is not None and gradient_accumulation_steps > 1


def validate_builtin_accumulation(gradient_accumulation_steps: Optional[int]) -> None:
    """Raise a ValueError if Keras' option `gradient_accumulation_steps` is enabled."""
    if _enables_accumulation(gradient_accumulation_steps):
        raise ValueError(
            f"gradient_accumulation_steps={gradient_accumulation_steps} would accumulate a second time. Remove that "
            "option, and use only `accum_iters`."
        )


def validate_no_accumulation(optimizer: Optimizer) -> None:
    """Raise a ValueError if `optimizer` or one that it wraps already accumulates gradients."""
    for nested_optimizer in flatten_optimizers(optimizer):
        validate_builtin_accumulation(getattr(nested_optimizer, "gradient_accumulation_steps", None))
    if has_accumulation(optimizer):
        raise ValueError(
            f"This {type(optimizer).__name__} optimizer already accumulates. To change the number of micro-batches per "
            "update, set its `accum_iters`."
        )


def forward_accum_iters(keras: Keras) -> None:
    """Add a property `accum_iters` to the classes in which `compile` may wrap an accumulator.

    A callback's `model.optimizer.accum_iters = n` then still reaches the accumulator.
    """
    for wrapper_class in keras.optimizer_wrapper_classes:
        if not hasattr(wrapper_class, "accum_iters"):
            wrapper_class.accum_iters = property(_get_accum_iters, _set_accum_iters)  # type: ignore[attr-defined]


def _get_accum_iters(wrapper: Optimizer) -> object:
    return _get_wrapped_optimizer(wrapper).accum_iters


def _set_accum_iters(wrapper: Optimizer, accum_iters: int) -> None:
    _get_wrapped_optimizer(wrapper).accum_iters = accum_iters


def _get_wrapped_optimizer(wrapper: Optimizer) -> Optimizer:
    if is_loss_scale_optimizer(wrapper):
        return unwrap_loss_scale(wrapper)
    tf_train_optimizer: Optimizer = wrapper.optimizer
    return tf_train_optimizer
