"""The updater for Keras 3 on TensorFlow, with buffers for each replica and one all-reduce for each update."""

from typing import List, Optional, Sequence

from ...core.counter import COUNTER_BUFFER_NAME
from ...framework_types import GradsAndVars, Shape, Tensor, Variable
from ...ops.tensorflow import strategies
from ...ops.tensorflow.gradients import clip_gradients
from .fused_step import FusedKernelUpdater
from .keras3 import Keras3Updater


class Keras3TensorFlowUpdater(Keras3Updater, FusedKernelUpdater):
    def build(self, variables: Sequence[Variable]) -> None:
        with self.variable_scope(variables):
            super().build(variables)

    def create_buffer(
        self, name: str, shape: Shape, dtype: str, variable: Optional[Variable], initial_value: float = 0.0
    ) -> Variable:
        is_summed = name != COUNTER_BUFFER_NAME
        with self.variable_scope([]):
            with strategies.buffer_creation_scope(shape, dtype, is_summed, variable, initial_value):
                return super().create_buffer(name, shape, dtype, variable, initial_value)

    def _get_slot_index(self, variable: Variable) -> int:
        return int(self.inner_optimizer._get_variable_index(variable))

    def _clip_by_global_norm(self, gradients: List[Tensor], max_norm: float) -> List[Tensor]:
        return clip_gradients(gradients, global_clipnorm=max_norm)  # keeps sparse gradients sparse

    def _get_update_mixins(self) -> List[type]:
        mixins = super()._get_update_mixins()
        if self.config.inner_optimizer_all_reduces or self.buffer_ops.control_flow.get_replica_count() == 1:
            return mixins
        return [_SkipAllReduceMixin, *mixins]


class _SkipAllReduceMixin:
    """The gradients are already summed across replicas, and Keras 3 has no argument to say so."""

    def _all_reduce_sum_gradients(self, grads_and_vars: GradsAndVars) -> GradsAndVars:
        return grads_and_vars
