"""The updater for Keras 3 on torch.

It runs Keras' Adam through the kernel of `torch.optim.Adam(fused=True)`, which makes one pass over each variable.
"""

import math
from typing import Any, List

import torch

from ...core.interfaces import Action
from ...framework_types import Optimizer, SideEffects, Tensor, Variable
from ...ops.torch import TorchBufferOps
from .keras3 import Keras3Updater

# The private attributes of Keras' Adam that the fused update needs.
_REQUIRED_ADAM_ATTRIBUTES = ("_parallel_update_step", "_get_variable_index", "_momentums", "_velocities")


class Keras3TorchUpdater(Keras3Updater):
    buffer_ops = TorchBufferOps()

    def run_uncompiled(self, action: Action) -> None:
        # The cycle branches in Python, and torch.compile fails on the fused kernel.
        _run_without_compiler(action)

    def _apply_update(self, gradients: List[Tensor], variables: List[Variable], **options: Any) -> SideEffects:
        with torch.no_grad():
            super()._apply_update(gradients, variables, **options)

    def _get_update_mixins(self) -> List[type]:
        mixins = super()._get_update_mixins()
        if self.can_use_fused_kernel("Adam", "AdamW") and _supports_fused_adam(self.inner_optimizer):
            return [_FusedAdamMixin, *mixins]
        return mixins


class _FusedAdamMixin:
    """Replaces only Adam's update rule. Keras still applies clipping, weight decay, EMA and constraints."""

    owner: Keras3TorchUpdater

    def _parallel_update_step(self, grads: List[Tensor], variables: List[Variable], learning_rate: Tensor) -> None:
        learning_rate = getattr(learning_rate, "value", learning_rate)  # it may be a Keras variable
        _apply_fused_adam(self.owner.inner_optimizer, grads, variables, float(learning_rate))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_without_compiler(action: Action) -> None:
    action()


def _supports_fused_adam(optimizer: Optimizer) -> bool:
    """Return whether Keras and torch have the private names that the kernel needs, and it supports all variables."""
    if not all(hasattr(optimizer, name) for name in _REQUIRED_ADAM_ATTRIBUTES):
        return False
    try:
        from torch import _fused_adam_  # noqa: F401
        from torch.utils._foreach_utils import _get_fused_kernels_supported_devices
    except ImportError:
        return False
    supported_devices = _get_fused_kernels_supported_devices()

    def is_supported(parameter: Tensor) -> bool:
        if type(parameter) is not torch.nn.Parameter or parameter.dtype != torch.float32:
            return False
        return parameter.device.type in supported_devices and bool(parameter.is_contiguous())

    return all(is_supported(variable.value) for variable in optimizer._trainable_variables)


def _apply_fused_adam(
    optimizer: Optimizer, gradients: List[Tensor], variables: List[Variable], learning_rate: float
) -> None:
    parameters = [variable.value for variable in variables]
    indices = [optimizer._get_variable_index(variable) for variable in variables]
    momentums = [optimizer._momentums[index].value for index in indices]
    velocities = [optimizer._velocities[index].value for index in indices]
    step = int(optimizer.iterations.value) + 1
    step_tensor = torch.tensor(float(step), device=parameters[0].device)
    torch._fused_adam_(
        parameters,
        [_match_strides(gradient, parameter) for gradient, parameter in zip(gradients, parameters)],
        momentums,
        velocities,
        [],  # the slots of AMSGrad
        [step_tensor] * len(parameters),
        lr=learning_rate,
        beta1=optimizer.beta_1,
        beta2=optimizer.beta_2,
        eps=optimizer.epsilon / math.sqrt(1 - optimizer.beta_2**step),  # torch adds it after the bias correction
        weight_decay=0.0,
        amsgrad=False,
        maximize=False,
    )


def _match_strides(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Return `gradient` in the memory layout of `parameter`, since the kernel reads both in memory order."""
    if gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)
