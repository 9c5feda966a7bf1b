"""The updater for Keras 3 on JAX, where a conditional must list what it may change, and `fit` holds the state."""

from typing import List, Optional

from ...core.interfaces import Action
from ...framework_types import Variable
from ...ops.jax import JaxBufferOps, is_tracing
from ..common.updater import UpdaterConfig
from .keras3 import Keras3Updater


class Keras3JaxUpdater(Keras3Updater):
    def __init__(self, config: UpdaterConfig) -> None:
        super().__init__(config)
        self.buffer_ops = JaxBufferOps(self._get_mutable_variables)

    def run_between_steps(self, action: Action) -> None:
        self._sync_model_state()
        action()

    def read_scalar(self, variable: Variable) -> float:
        self._sync_model_state()
        return super().read_scalar(variable)

    def try_read_scalar(self, variable: Variable) -> Optional[float]:
        if is_tracing():
            return None
        self._sync_model_state()
        if variable.value.is_deleted():  # a custom loop may have donated the array
            return None
        return super().read_scalar(variable)

    def _get_mutable_variables(self) -> List[Variable]:
        return [*self.inner_optimizer._trainable_variables, *self.inner_optimizer.variables]

    def _sync_model_state(self) -> None:
        """Assign the values that `fit` holds to their variables. Keras does so only when a callback reads the model."""
        model = self.model_tracker.get_trained_model()
        if model is not None:
            model.jax_state_sync()
