"""The optimizers of tf.keras 2.11 to 2.15 and of tf-keras, which TF 2.9 and 2.10 have as `experimental.*`."""

from typing import Any, List, Optional, Sequence

import tensorflow as tf

from ...core.counter import COUNTER_BUFFER_NAME
from ...core.weights import DEFAULT_WEIGHT
from ...framework_types import Shape, SideEffects, Tensor, Variable
from ...ops.tensorflow import strategies
from ...ops.tensorflow.sparse_buffers import prepare_for_dense_update
from ...utils.patching import skip_autograph
from ..common.adapter import GradsAndVarsIterable
from ..common.updater import BUFFER_PREFIX
from .fused_step import FusedKernelUpdater
from .loss_scaling import SkippedStepMixin
from .variable_list import VariableListAdapter


class OptimizerV3Adapter(SkippedStepMixin, VariableListAdapter):
    @skip_autograph
    def apply_gradients(
        self,
        grads_and_vars: GradsAndVarsIterable,
        name: Optional[str] = None,
        skip_gradients_aggregation: bool = False,
        *,
        experimental_aggregate_gradients: bool = True,
        weight: Tensor = DEFAULT_WEIGHT,
    ) -> Variable:
        """Accumulate one micro-batch, and apply the update if that completes the cycle.

        Args:
            grads_and_vars: `(gradient, variable)` pairs. A gradient may be None.
            name: Unused.
            skip_gradients_aggregation: True if the gradients are already summed across replicas.
            experimental_aggregate_gradients: The older, inverted form of `skip_gradients_aggregation`.
            weight: The relative weight of the micro-batch in the mean.

        Returns:
            `iterations`, which counts the updates.
        """
        grads_and_vars = list(grads_and_vars)
        caller = self._inspect_step_caller(grads_and_vars)
        is_frozen_model = not grads_and_vars and caller.is_keras
        if not is_frozen_model:
            is_all_reduced = skip_gradients_aggregation or not experimental_aggregate_gradients
            self._accumulate_micro_batch(grads_and_vars, weight, caller, is_all_reduced)
        return self._accumulation.config.inner_optimizer.iterations


class OptimizerV3Updater(FusedKernelUpdater):
    def build(self, variables: Sequence[Variable]) -> None:
        with self.variable_scope(variables):
            self.subclass_optimizer.build(list(variables))
        for variable in variables:
            if self.get_variable_key(variable) not in self.inner_optimizer._index_dict:
                self.inner_optimizer._update_step(None, variable)  # raises Keras' own error

    def create_buffer(
        self, name: str, shape: Shape, dtype: str, variable: Optional[Variable], initial_value: float = 0.0
    ) -> Variable:
        self._buffer_count += 1  # an .h5 file needs unique names
        is_summed = name != COUNTER_BUFFER_NAME
        with self.variable_scope([variable]):
            with strategies.buffer_creation_scope(shape, dtype, is_summed, variable, initial_value):
                return tf.Variable(0.0, trainable=False, name=f"{BUFFER_PREFIX}{name}_{self._buffer_count}")

    def get_state_variables(self) -> List[Variable]:
        # The meaning of the public `variables` differs between releases.
        return list(vars(self.inner_optimizer).get("_variables", []))

    def _append_state_variable(self, variable: Variable) -> None:
        if "_variables" not in vars(self.inner_optimizer):  # TF 2.9 has no such list, but its checkpoints save one
            self.inner_optimizer._variables = []
        self.inner_optimizer._variables.append(variable)

    def _apply_update(self, gradients: List[Tensor], variables: List[Variable], **options: Any) -> SideEffects:
        if self.buffer_ops.control_flow.get_replica_count() > 1 and not self.config.inner_optimizer_all_reduces:
            options["skip_gradients_aggregation"] = True
        if self.emulated_options.decay:
            # Advance a learning rate schedule, which the proxy that emulates `decay` does not see.
            self.inner_optimizer._compute_current_learning_rate()
        if self.config.use_fused_kernels:
            prepare_for_dense_update(variables)
        super()._apply_update(gradients, variables, **options)

    def _get_slot_index(self, variable: Variable) -> int:
        return int(self.inner_optimizer._index_dict[self.get_variable_key(variable)])

    def _has_momentum_slots(self) -> bool:
        return True  # even if `momentum` is 0
