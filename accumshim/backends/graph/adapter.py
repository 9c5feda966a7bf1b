"""The adapter for graph-mode optimizers, which Keras asks once for a list of update ops."""

import logging
from typing import Any, Callable, List, Sequence

from ...core.weights import DEFAULT_WEIGHT
from ...framework_types import Model, Tensor, Variable
from ...ops.tensorflow import compat, tracing
from ...ops.tensorflow.gradients import add_control_dependency
from ...utils.call_stack import Caller, inspect_caller
from ..common.accumulator import AccumulationState, CachedGraphUpdate
from ..common.adapter import BaseAdapter
from ..common.loading import build_and_load, copy_slot_values
from .updater import GraphUpdater

logger = logging.getLogger("accumshim")


class _GetUpdatesMixin:
    _get_or_build_updates: Callable[..., List[Tensor]]

    def get_updates(self, *args: Any, **kwargs: Any) -> List[Tensor]:
        """Accept both `get_updates(loss, params)` and Keras 2.0's `get_updates(params, constraints, loss)`."""
        has_positional_constraints = len(args) == 3 or (len(args) == 2 and "loss" in kwargs)
        if has_positional_constraints or "constraints" in kwargs:
            parameter_names = ["params", "constraints", "loss"]
        else:
            parameter_names = ["loss", "params"]
        arguments = dict(zip(parameter_names, args), **kwargs)
        arguments.pop("constraints", None)  # as in Keras, each variable has its own
        return self._get_or_build_updates(inspect_caller(), **arguments)


class GraphAdapter(BaseAdapter):
    _leading_mixins = (_GetUpdatesMixin,)
    _hides_updates = True  # wrappers rewrite the list of updates, and would find a single op in it

    weights: List[Variable]
    updates: List[Tensor]

    @property
    def learning_rate(self) -> Variable:
        optimizer = self._accumulation.config.inner_optimizer
        return optimizer.learning_rate if hasattr(optimizer, "learning_rate") else optimizer.lr  # renamed in Keras 2.3

    @learning_rate.setter
    def learning_rate(self, learning_rate: Tensor) -> None:
        # The inner optimizer would replace the attribute, which has no effect on a graph that is already built.
        backend = self._accumulation.selection.keras.module.backend
        if hasattr(learning_rate, "get_shape"):
            learning_rate = backend.get_value(learning_rate)
        backend.set_value(self.learning_rate, learning_rate)

    lr = learning_rate

    def _finish_wrapping(self) -> None:
        state = self._accumulation
        if vars(self).get("weights"):
            state.get_previous_slots = state.config.inner_optimizer.get_weights

    def _rebuild_with_buffers(self, models: Sequence[Model]) -> None:
        state = self._accumulation
        if state.graph_step is None:
            return
        state.graph_step = None
        for model in models:
            state.get_previous_slots = state.config.inner_optimizer.get_weights
            model._make_train_function()

    def _get_or_build_updates(self, caller: Caller, loss: Tensor, params: Sequence[Variable]) -> List[Tensor]:
        state = self._accumulation
        if not params:
            return list(state.config.inner_optimizer.get_updates(loss=loss, params=params))
        # tf.keras 1.13 calls once for `fit` and once for `train_on_batch`. They must share the slots and the buffers.
        if state.graph_step is not None and state.graph_step.argument_ids == _get_argument_ids(loss, params):
            return [state.graph_step.update]

        self._validate_no_outer_wrapper(caller)
        if state.deferred is None:
            return self._build_updates(loss, params, caller)
        return list(build_and_load(self, state.deferred, lambda: self._build_updates(loss, params, caller), caller))

    def _build_updates(self, loss: Tensor, variables: Sequence[Variable], caller: Caller) -> List[Tensor]:
        """Build a training step with a new cycle and new slots."""
        state = self._accumulation
        with compat.init_scope():
            previous_slot_values = [] if state.get_previous_slots is None else state.get_previous_slots()
            steps = state.cycle.counter.read_steps()
        state.record_compiled_step()

        with loss.graph.as_default():
            gradients = _get_graph_updater(state).compute_gradients(loss, variables)
            pending = state.cycle.counter.get_pending()
            if pending:
                logger.warning(
                    "Keras resets the optimizer's state for a newly compiled model, so the %d pending micro-batches "
                    "are dropped. Call flush() before compile() to apply them.",
                    pending,
                )
            # Fuse even with accum_iters=1, which offsets the cost of the added control dependencies.
            state.create_cycle(steps, state.config._replace(use_fused_kernels=True))
            updater = _get_graph_updater(state)
            updater.use_keras_session(loss.graph)
            updater.model_tracker.record_caller(caller)
            # The update waits for the loss and all gradients, so that no regularizer reads weights that have changed.
            grads_and_vars = list(zip(add_control_dependency(loss, gradients), variables))
            denominator = state.get_denominator(DEFAULT_WEIGHT, state.cycle, updater)
            update = tracing.group_as_tensor(state.cycle.accumulate(grads_and_vars, denominator=denominator))

        self.weights = updater.weights + state.cycle.variables
        self.updates = [update]
        state.graph_step = CachedGraphUpdate(_get_argument_ids(loss, variables), update)
        state.get_previous_slots = None
        if previous_slot_values:
            with compat.init_scope():
                copy_slot_values(previous_slot_values, updater.weights, state.selection.keras)
        return self.updates


def _get_graph_updater(state: AccumulationState) -> GraphUpdater:
    assert isinstance(state.updater, GraphUpdater)
    return state.updater


def _get_argument_ids(loss: Tensor, variables: Sequence[Variable]) -> List[int]:
    return [id(argument) for argument in (loss, *variables)]
