"""OptimizerV2: the optimizers of tf.keras 1.14 to 2.10, which later releases have as `legacy.*`."""

import functools
from typing import Any, Callable, Dict, List, Optional, Sequence

import tensorflow as tf

from ...core.counter import COUNTER_BUFFER_NAME
from ...core.weights import DEFAULT_WEIGHT
from ...framework_types import FrameworkObject, GradsAndVars, Optimizer, Shape, SideEffects, Tensor, Variable
from ...ops.tensorflow import strategies
from ...ops.tensorflow.gradients import add_control_dependency, clip_gradients
from ...ops.tensorflow.sparse_buffers import prepare_for_dense_update
from ...utils.patching import create_proxy, skip_autograph
from ..common.adapter import GradsAndVarsIterable
from ..common.tensorflow_updater import TensorFlowUpdater
from ..common.updater import BUFFER_PREFIX, exclude_variables
from .loss_scaling import SkippedStepMixin
from .saved_model import SavedModelAdapter

SaveableFactory = Callable[..., FrameworkObject]


class OptimizerV2Adapter(SkippedStepMixin, SavedModelAdapter):
    _HAS_AGGREGATE_GRAD = False  # otherwise `fit` in TF 2.2 would all-reduce each micro-batch

    _create_all_weights = SavedModelAdapter.build  # Keras calls this when it loads an .h5 file

    @skip_autograph
    def apply_gradients(
        self,
        grads_and_vars: GradsAndVarsIterable,
        name: Optional[str] = None,
        experimental_aggregate_gradients: bool = True,
        *,
        global_step: Optional[Variable] = None,
        weight: Tensor = DEFAULT_WEIGHT,
    ) -> SideEffects:
        """Accumulate one micro-batch, and apply the update if that completes the cycle.

        Args:
            grads_and_vars: `(gradient, variable)` pairs. A gradient may be None.
            name: Unused.
            experimental_aggregate_gradients: False if the gradients are already summed across replicas.
            global_step: Must be None outside a TF1 graph.
            weight: The relative weight of the micro-batch in the mean.

        Returns:
            `iterations` in eager execution, and otherwise the op to run.

        Raises:
            TypeError: If `global_step` is passed.
        """
        optimizer = self._accumulation.config.inner_optimizer
        grads_and_vars = list(grads_and_vars)
        if global_step is not None:
            raise TypeError("`global_step` is for a TF1 graph. Here `optimizer.iterations` counts the updates.")
        caller = self._inspect_step_caller(grads_and_vars)
        if not grads_and_vars and caller.is_keras:  # all layers of the model are frozen
            return optimizer.apply_gradients(grads_and_vars)
        is_all_reduced = not experimental_aggregate_gradients
        step = self._accumulate_micro_batch(grads_and_vars, weight, caller, is_all_reduced)
        return optimizer.iterations if tf.executing_eagerly() else step

    def get_updates(self, loss: Tensor, params: Sequence[Variable]) -> List[SideEffects]:
        gradients = add_control_dependency(loss, self.get_gradients(loss, params))
        return [self.apply_gradients(zip(gradients, params))]

    def get_gradients(self, loss: Tensor, params: Sequence[Variable]) -> List[Tensor]:
        """Return the unclipped gradients. Only their mean is clipped."""
        gradients: List[Tensor] = self._get_non_clipping_optimizer().get_gradients(loss, params)
        return gradients

    def _compute_gradients(self, *args: Any, **kwargs: Any) -> GradsAndVars:
        grads_and_vars: GradsAndVars = self._get_non_clipping_optimizer()._compute_gradients(*args, **kwargs)
        return grads_and_vars

    def _clip_gradients(self, gradients: List[Tensor]) -> List[Tensor]:
        return gradients  # otherwise `fit` in TF 2.2 and 2.3 would clip each micro-batch

    def _get_non_clipping_optimizer(self) -> Optimizer:
        config = self._accumulation.config
        optimizer = config.inner_optimizer
        if config.keras.clips_outside_apply:
            optimizer = create_proxy(optimizer, _NoClippingMixin)
        return optimizer


class _NoClippingMixin:
    """Disables the clipping in `get_gradients` and `_compute_gradients`.

    Up to TF 2.1, they clip if the optimizer has `clipnorm` or `clipvalue`. In 2.2 and 2.3 they call `_clip_gradients`.
    """

    def __getattribute__(self, name: str) -> object:
        if name == "_clip_gradients":
            return lambda gradients: gradients
        if name in ("clipnorm", "clipvalue") and not hasattr(type(self), "_clip_gradients"):
            raise AttributeError(name)
        return super().__getattribute__(name)


class OptimizerV2Updater(TensorFlowUpdater):
    @property
    def has_sparse_updates(self) -> bool:
        if self.is_builtin("SGD"):
            return bool(self.inner_optimizer._momentum)
        return not self.is_builtin("Adam")

    def build(self, variables: Sequence[Variable]) -> None:
        optimizer = self.subclass_optimizer
        with self.variable_scope(variables):
            if hasattr(self.inner_optimizer, "_create_all_weights"):
                optimizer._create_all_weights(variables)
            else:  # the body of that method, which TF 2.2 added
                optimizer.iterations  # noqa: B018  (the first read creates the variable)
                optimizer._create_hypers()
                optimizer._create_slots(variables)

    def create_buffer(
        self, name: str, shape: Shape, dtype: str, variable: Optional[Variable], initial_value: float = 0.0
    ) -> Variable:
        buffer_name = BUFFER_PREFIX + name + self.config.buffer_suffix
        is_summed = name != COUNTER_BUFFER_NAME
        fix_restore = _divide_restores_among_workers if is_summed and self.keras.restores_sums_per_worker else None
        with self.variable_scope([variable]):
            with strategies.buffer_creation_scope(shape, dtype, is_summed, variable, initial_value, fix_restore):
                if variable is None:
                    return self.inner_optimizer.add_weight(buffer_name, shape, tf.as_dtype(dtype), trainable=False)
                # A checkpoint identifies a slot by its variable, so the order of creation does not matter.
                return self.inner_optimizer.add_slot(variable, buffer_name)

    def track_variables(self, variables: Sequence[Variable]) -> None:
        weights = self.inner_optimizer._weights
        weights[:] = exclude_variables(weights, variables) + list(variables)

    def _apply_update(self, gradients: List[Tensor], variables: List[Variable], **options: Any) -> SideEffects:
        optimizer = self.inner_optimizer
        replica_count = self.buffer_ops.control_flow.get_replica_count()
        if self.config.use_fused_kernels:
            prepare_for_dense_update(variables)

        gradients = self._apply_global_clipnorm(gradients)
        if self.keras.clips_outside_apply:
            clipnorm = getattr(optimizer, "clipnorm", None)
            clipvalue = getattr(optimizer, "clipvalue", None)
            gradients = clip_gradients(gradients, clipnorm, clipvalue)

        if replica_count > 1 and not self.config.inner_optimizer_all_reduces:
            aggregator = getattr(optimizer, "gradient_aggregator", None)
            if aggregator is not None and aggregator.__name__ != "all_reduce_sum_gradients":
                raise ValueError("accumshim sums gradients over the replicas itself. Remove `gradient_aggregator`.")
            if self.keras.can_skip_all_reduce:
                options["experimental_aggregate_gradients"] = False
            else:  # the optimizer sums them again
                gradients = self.buffer_ops.divide(gradients, float(replica_count))
        return self.subclass_optimizer.apply_gradients(list(zip(gradients, variables)), **options)


def _divide_restores_among_workers(buffer: Variable) -> None:
    """Divide a restored sum among all replicas. TF 2.2 and 2.3 give the full value to each worker."""
    worker_fraction = len(buffer.values) / buffer.distribute_strategy.num_replicas_in_sync
    if worker_fraction >= 1:
        return
    assign = buffer.assign
    gather_saveables = buffer._gather_saveables_for_checkpoint

    def create_scaled_saveable(create_saveable: SaveableFactory, *args: Any, **kwargs: Any) -> FrameworkObject:
        saveable = create_saveable(*args, **kwargs)
        restore = saveable.restore
        saveable.restore = lambda tensors, restored_shapes: restore([tensors[0] * worker_fraction], restored_shapes)
        return saveable

    def gather_scaled_saveables() -> Dict[str, SaveableFactory]:
        return {
            key: functools.partial(create_scaled_saveable, create_saveable)
            for key, create_saveable in gather_saveables().items()
        }

    buffer.assign = lambda value: assign(value * worker_fraction)  # the cycle itself assigns only zeros
    buffer._gather_saveables_for_checkpoint = gather_scaled_saveables
