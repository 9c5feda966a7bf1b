"""The adapters that give an accumulator the interface of `tf.train.Optimizer` in a TF1 graph."""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from ...detection import OPTIMIZER_V2, TF_TRAIN, is_in_session_graph
from ...framework_types import GradsAndVars, Operation, SideEffects, Tensor, Variable
from ...ops.tensorflow.compat import v1
from ...ops.tensorflow.deferred_matmul import allow_deferring
from ...ops.tensorflow.gradients import add_control_dependency
from ...utils.call_stack import Caller, inspect_caller
from ...utils.model_inspection import deduplicate
from ...utils.patching import create_proxy, skip_autograph
from ..common.accumulator import AccumulationState
from ..common.adapter import BaseAdapter, GradsAndVarsIterable
from ..common.tensorflow_updater import as_tensorflow_updater
from .graph_state import SessionGraphState, get_graph_states, get_outermost_graph
from .restoring import enable_restore_validation


class SessionAdapter(BaseAdapter):
    """The adapter for Keras' optimizers in a raw TF1 graph. It passes all other calls to the next adapter."""

    def compute_gradients(
        self, loss: Tensor, var_list: Optional[Sequence[Variable]] = None, *args: Any, **kwargs: Any
    ) -> GradsAndVars:
        """Compute the gradients of `loss`, as `tf.train.Optimizer.compute_gradients` does."""
        if var_list is None:
            # Standalone Keras creates an optimizer's hyperparameters as trainable variables.
            attribute_ids = {id(value) for value in vars(self).values()}
            var_list = [variable for variable in v1.trainable_variables() if id(variable) not in attribute_ids]
        optimizer = v1.train.Optimizer(False, "accumshim")
        grads_and_vars: GradsAndVars = optimizer.compute_gradients(loss, var_list, *args, **kwargs)
        return grads_and_vars

    @skip_autograph
    def minimize(self, loss: Tensor, *args: Any, **kwargs: Any) -> SideEffects:
        """Accumulate the gradients of `loss`. Takes the inner optimizer's or tf.train's arguments, and `weight`."""
        state = self._accumulation
        if state.selection.generation == OPTIMIZER_V2:
            uses_tape = callable(loss) or kwargs.get("tape") is not None
            if uses_tape or not is_in_session_graph():
                return super().minimize(loss, *args, **kwargs)  # type: ignore[misc]
            kwargs.pop("tape", None)
        if args and isinstance(args[0], (list, tuple)):  # OptimizerV2's second parameter is `var_list`
            kwargs["var_list"] = args[0]
            args = args[1:]
        weight_argument = {"weight": kwargs.pop("weight")} if "weight" in kwargs else {}

        call = _MinimizeCall(self, loss, weight_argument)
        if state.selection.generation == TF_TRAIN:
            proxy = create_proxy(state.config.inner_optimizer, _MinimizeProxy, owner=call)
            return proxy.minimize(loss, *args, **kwargs)
        standalone_proxy = _MinimizeProxy()
        standalone_proxy.owner = call
        return v1.train.Optimizer.minimize(standalone_proxy, loss, *args, **kwargs)

    @skip_autograph
    def apply_gradients(self, grads_and_vars: GradsAndVarsIterable, *args: Any, **kwargs: Any) -> SideEffects:
        """Accumulate one micro-batch. `SessionGraphState.build_train_op` describes the arguments in a TF1 graph."""
        if not is_in_session_graph():
            return super().apply_gradients(grads_and_vars, *args, **kwargs)  # type: ignore[misc]

        state = self._accumulation
        caller = inspect_caller()
        if state.selection.generation == OPTIMIZER_V2:
            if caller.is_keras and kwargs.get("global_step") is None:
                # Keras owns the graph and never finalizes it, so the next adapter can build ops on demand.
                as_tensorflow_updater(state.updater).use_keras_session(get_outermost_graph())
                grads_and_vars = list(grads_and_vars)
                allow_deferring([gradient for gradient, _ in grads_and_vars])
                return super().apply_gradients(grads_and_vars, *args, **kwargs)  # type: ignore[misc]
            kwargs.pop("experimental_aggregate_gradients", None)
            if args and isinstance(args[0], str):  # OptimizerV2's second parameter is `name`
                kwargs["name"] = args[0]
                args = ()
        self._validate_no_outer_wrapper(caller)
        return _get_or_create_graph_state(state).build_train_op(caller, list(grads_and_vars), *args, **kwargs)

    @property
    def initializer(self) -> Operation:
        """The op that initializes the optimizer's variables, and no others."""
        return _require_trained_graph(self).initializer

    @property
    def reset_op(self) -> Operation:
        """The op that drops the pending micro-batches."""
        return _require_trained_graph(self).reset_op

    @property
    def flush_op(self) -> Operation:
        """The op that applies the update for the pending micro-batches, if there are any."""
        return _require_trained_graph(self).flush_op

    @property
    def updated(self) -> Tensor:
        """A tensor that runs the latest training op, and is true if that applied an update."""
        return _require_trained_graph(self).updated

    @property
    def pending(self) -> int:
        """The number of micro-batches since the last update. With several training ops, it is the largest one."""
        graph_state = self._get_trained_graph_state()
        return super().pending if graph_state is None else graph_state.get_pending()

    @skip_autograph
    def flush(self) -> None:
        """Apply the update for the pending micro-batches now. Does nothing if there are none."""
        graph_state = self._get_trained_graph_state()
        if graph_state is None:
            super().flush()
        else:
            graph_state.run_if_buffered(graph_state.flush_op)

    @skip_autograph
    def discard(self) -> None:
        """Drop the pending micro-batches, for example after a NaN or after restoring earlier weights."""
        graph_state = self._get_trained_graph_state()
        if graph_state is None:
            super().discard()
        else:
            graph_state.run_if_buffered(graph_state.reset_op)

    def _get_trained_graph_state(self) -> Optional[SessionGraphState]:
        """Return the state of a graph that has a training op, if there is one.

        That is the default graph, or else the latest one, since a session may run outside its graph's `with` block.
        """
        trained_states = [
            graph_state for graph_state in get_graph_states(self._accumulation) if graph_state.train_op_states
        ]
        if not trained_states:
            return None
        return _find_default_graph_state(trained_states) or trained_states[-1]

    def _read_accum_iters(self) -> int:
        graph_state = self._get_trained_graph_state()
        return super()._read_accum_iters() if graph_state is None else graph_state.read_accum_iters()

    def _get_trained_variables(self) -> List[Variable]:
        graph_state = self._get_trained_graph_state()
        if graph_state is None:
            return super()._get_trained_variables()
        return [
            variable
            for train_op_state in graph_state.train_op_states
            for variable in train_op_state.cycle.trained_variables
        ]

    def _resize_cycle(self, accum_iters: int, caller: Caller) -> None:
        graph_state = self._get_trained_graph_state()
        if graph_state is not None:
            graph_state.resize_cycles(accum_iters)
        super()._resize_cycle(accum_iters, caller)  # for later graphs


class TfTrainSessionAdapter(SessionAdapter):
    """The adapter for tf.train's optimizers, each of which can be used in any number of graphs."""

    def compute_gradients(self, *args: Any, **kwargs: Any) -> GradsAndVars:
        """Compute the gradients with the inner optimizer, without Horovod's all-reduce."""
        config = self._accumulation.config
        optimizer = config.inner_optimizer
        if config.horovod_reducer is not None:
            optimizer = config.horovod_reducer.local_optimizer
        grads_and_vars: GradsAndVars = optimizer.compute_gradients(*args, **kwargs)
        return grads_and_vars

    def variables(self) -> List[Variable]:
        """Return the optimizer's variables, including the buffers."""
        graph_state = self._get_trained_graph_state() if is_in_session_graph() else None
        graph_variables = [] if graph_state is None else graph_state.variables
        return deduplicate(super().variables() + graph_variables)  # type: ignore[misc]

    @property
    def learning_rate(self) -> Variable:
        state = self._accumulation
        if is_in_session_graph():
            # Outside the `with` block of the trained graph, the default graph is an empty one.
            is_outside_graph = bool(state.graph_states) and not v1.trainable_variables()
            if not is_outside_graph:
                _get_or_create_graph_state(state).activate_settings()
        return super().learning_rate  # type: ignore[misc]

    @learning_rate.setter
    def learning_rate(self, learning_rate: float) -> None:
        state = self._accumulation
        if is_in_session_graph():
            graph_state = self._get_trained_graph_state()
            updater = state.updater if graph_state is None else graph_state.train_op_states[-1].updater
            self.learning_rate.load(learning_rate, as_tensorflow_updater(updater).get_session())
        else:
            self.learning_rate.assign(learning_rate)
            state.initial_learning_rate = float(learning_rate)

    lr = learning_rate


class _MinimizeCall(NamedTuple):
    accumulator: SessionAdapter
    loss: Tensor
    weight_argument: Dict[str, Tensor]  # empty if `weight` was not passed


class _MinimizeProxy:
    """Lets tf.train's `minimize` parse its arguments, and redirects the two calls that it makes to the accumulator."""

    owner: _MinimizeCall

    def compute_gradients(self, *args: Any, **kwargs: Any) -> GradsAndVars:
        if kwargs.get("gate_gradients") == v1.train.Optimizer.GATE_OP:
            kwargs["gate_gradients"] = v1.train.Optimizer.GATE_NONE  # the cycle waits for the entire backward pass
        grads_and_vars = list(self.owner.accumulator.compute_gradients(*args, **kwargs))
        allow_deferring([gradient for gradient, _ in grads_and_vars])
        return grads_and_vars

    def apply_gradients(self, grads_and_vars: GradsAndVarsIterable, *args: Any, **kwargs: Any) -> SideEffects:
        call = self.owner
        gradients: Sequence[Tensor]
        gradients, variables = zip(*grads_and_vars)
        if is_in_session_graph() and not callable(call.loss):
            # An assertion on the loss can fail although no gradient needs the value of the loss.
            gradients = add_control_dependency(call.loss, gradients)
        grads_and_vars = list(zip(gradients, variables))
        return call.accumulator.apply_gradients(grads_and_vars, *args, **kwargs, **call.weight_argument)


def _find_default_graph_state(graph_states: Sequence[SessionGraphState]) -> Optional[SessionGraphState]:
    graph = get_outermost_graph()
    return next((graph_state for graph_state in graph_states if graph_state.graph is graph), None)


def _get_or_create_graph_state(state: AccumulationState) -> SessionGraphState:
    """Return the state of the default graph, and mark it as the most recently used one."""
    graph_states = get_graph_states(state)
    graph_state = _find_default_graph_state(graph_states)
    if graph_state is None:
        graph_state = SessionGraphState(state)
        enable_restore_validation(graph_state)
    else:
        graph_states.remove(graph_state)
    graph_states.append(graph_state)
    return graph_state


def _require_trained_graph(accumulator: SessionAdapter) -> SessionGraphState:
    graph_state = accumulator._get_trained_graph_state()
    if graph_state is None:
        raise AttributeError(
            "`initializer`, `flush_op`, `reset_op` and `updated` are built with the training op. Call `minimize` in a "
            "TF1 graph first."
        )
    return graph_state
