"""Replaces `update_step` with TensorFlow's fused kernels, in tf.keras 2.11+ and in Keras 3."""

import abc
from typing import Any, List, Optional

import tensorflow as tf

from ...framework_types import Optimizer, SideEffects, Tensor, Variable
from ...ops.tensorflow import compat
from ...ops.tensorflow.fused_kernels import FusedAdam, FusedKernel, FusedSGD, has_fused_kernels
from ..common.tensorflow_updater import TensorFlowUpdater
from .variable_list import VariableListUpdater


class FusedKernelUpdater(TensorFlowUpdater, VariableListUpdater):
    """Uses a fused kernel for the dense updates of Keras' own Adam, AdamW and SGD."""

    _kernel: Optional[FusedKernel] = None  # valid for one update, since it holds the learning rate

    def try_fused_step(self, optimizer: Optimizer, gradient: Tensor, variable: Variable) -> bool:
        """Update one variable with the kernel, if that is possible.

        Args:
            optimizer: The proxy that applies the update, whose learning rate includes the emulated `decay`.
            gradient: The gradient of `variable`.
            variable: The variable to update.

        Returns:
            False if nothing was updated, and Keras' own `update_step` has to run.
        """
        slots = self._find_kernel_slots(variable)
        if slots is None or isinstance(gradient, tf.IndexedSlices):
            return False
        # These optimizers create slots on the default device, which may not be the variable's.
        if not compat.are_on_one_device([variable, *slots]) or not has_fused_kernels(variable):
            return False
        if self._kernel is None:
            self._kernel = self._create_kernel(optimizer)
        self._kernel.step(variable, slots, gradient)
        return True

    def _apply_update(self, gradients: List[Tensor], variables: List[Variable], **options: Any) -> SideEffects:
        self._kernel = None
        super()._apply_update(gradients, variables, **options)

    def _get_update_mixins(self) -> List[type]:
        mixins = super()._get_update_mixins()
        uses_xla = getattr(self.inner_optimizer, "jit_compile", False)  # tf.keras' default on a GPU, which fuses too
        has_replaced_step = "update_step" in vars(self.inner_optimizer)
        if uses_xla or has_replaced_step or not self.can_use_fused_kernel("Adam", "AdamW", "SGD"):
            return mixins
        return [_FusedStepMixin, *mixins]

    def _convert_to_tensor(self, value: Variable) -> Tensor:
        return tf.convert_to_tensor(value)

    def _create_kernel(self, optimizer: Optimizer) -> FusedKernel:
        learning_rate = tf.convert_to_tensor(optimizer.learning_rate)
        if self.is_builtin("SGD"):
            return FusedSGD(optimizer, learning_rate)
        return FusedAdam(optimizer, learning_rate, optimizer.iterations)

    def _find_kernel_slots(self, variable: Variable) -> Optional[List[Variable]]:
        """Return the slots that the kernel takes, or None if this release has renamed their private attributes."""
        optimizer = self.inner_optimizer
        try:
            if not self.is_builtin("SGD"):
                index = self._get_slot_index(variable)
                return [optimizer._momentums[index], optimizer._velocities[index]]
            return [optimizer.momentums[self._get_slot_index(variable)]] if self._has_momentum_slots() else []
        except AttributeError:
            return None

    def _has_momentum_slots(self) -> bool:
        """Return whether Keras' SGD writes a slot."""
        return bool(self.inner_optimizer.momentum != 0)

    @abc.abstractmethod
    def _get_slot_index(self, variable: Variable) -> int:
        """Return the index of the slots of `variable` in the inner optimizer's lists."""


class _FusedStepMixin:
    """Replaces only the update rule. Keras still applies clipping, weight decay, EMA and constraints."""

    owner: FusedKernelUpdater

    def update_step(self: Any, gradient: Tensor, variable: Variable, *learning_rate: Tensor) -> None:
        if not self.owner.try_fused_step(self, gradient, variable):
            super().update_step(gradient, variable, *learning_rate)  # type: ignore[misc]
