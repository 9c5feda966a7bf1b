"""The cycles, variables and ops that one accumulator has built in one TF1 graph."""

import contextlib
import inspect
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Set, cast

import tensorflow as tf

from ...core.cycle import AccumulationCycle
from ...core.weights import DEFAULT_WEIGHT
from ...detection import TF_TRAIN
from ...framework_types import GradsAndVars, Graph, Operation, Optimizer, Tensor, Variable
from ...ops.tensorflow import compat, tracing
from ...ops.tensorflow.compat import v1
from ...utils.call_stack import Caller
from ...utils.model_inspection import deduplicate, flatten_optimizers
from ...validation import validate_has_gradients
from .. import create_updater
from ..common.accumulator import AccumulationState, PresetConfig
from ..common.tensorflow_updater import TensorFlowUpdater, as_tensorflow_updater
from ..common.trackers import NO_BUFFERS_MESSAGE
from ..common.updater import UpdaterConfig
from .clipping import validate_unclipped
from .global_step import GlobalStep
from .presets import PresetOptimizer
from .updater import create_setting_variables


class TrainOpState(NamedTuple):
    """The cycle of one set of variables, and the global step of the latest `minimize` on them."""

    cycle: AccumulationCycle
    updater: TensorFlowUpdater
    variable_ids: Set[int]
    global_step: GlobalStep


class SessionGraphState:
    """The state of one accumulator in the default graph.

    Args:
        state: The accumulator's state, which all graphs share.

    Attributes:
        graph: The graph.
        train_op_states: One entry for each cycle. That of the latest training op is last.
        settings: The variables that the optimizer has before it sees a model, such as its learning rate.
        variables: `settings`, and all variables that were created with the training ops.

    Raises:
        RuntimeError: If the accumulator already trains a Keras model.
        TypeError: If it is a subclass of `AdamAccumulate` or `SGDAccumulate` that overrides the update.
    """

    # Built with each training op. `SessionAdapter` describes them.
    initializer: Operation
    reset_op: Operation
    flush_op: Operation
    updated: Tensor

    def __init__(self, state: AccumulationState) -> None:
        self.graph = get_outermost_graph()
        self.train_op_states: List[TrainOpState] = []
        self._state = state
        self._generation = state.selection.generation
        self._config = state.config
        self._settings_by_attribute: Dict[str, Variable] = {}

        optimizer = state.config.inner_optimizer
        if self._generation == TF_TRAIN:
            self._settings_by_attribute = create_setting_variables(optimizer, state.initial_learning_rate)
            self.activate_settings()
        elif state.cycle.variables:
            raise RuntimeError("This accumulator already trains a Keras model. Create another one for the raw graph.")
        elif state.preset is not None:
            self._generation = TF_TRAIN
            self._config = self._create_tf_train_config(state.preset, state.config)
        self.settings = [variable for variable in _get_setting_variables(optimizer) if self._is_in_graph(variable)]
        self.variables = list(self.settings)

    @property
    def inner_optimizer(self) -> Optimizer:
        """The optimizer that applies the updates, with this graph's settings."""
        self.activate_settings()
        return self._config.inner_optimizer

    @property
    def is_buffered(self) -> bool:
        return self.train_op_states[-1].cycle.is_buffered

    def activate_settings(self) -> None:
        """Make a tf.train optimizer use this graph's learning rate and `iterations`."""
        vars(self._config.inner_optimizer).update(self._settings_by_attribute)

    def build_train_op(
        self,
        caller: Caller,
        grads_and_vars: GradsAndVars,
        global_step: Optional[Variable] = None,
        name: Optional[str] = None,
        *,
        weight: Tensor = DEFAULT_WEIGHT,
        **options: Any,
    ) -> Operation:
        """Build the op that accumulates one micro-batch, and applies the update if that completes the cycle.

        Args:
            caller: The caller of `apply_gradients`.
            grads_and_vars: `(gradient, variable)` pairs. A gradient may be None.
            global_step: A variable to increment for each update.
            name: The name of the returned op.
            weight: The relative weight of the micro-batch in the mean.
            **options: Passed to the inner optimizer's `apply_gradients`.

        Raises:
            TypeError: If the inner optimizer does not accept `options`.
            ValueError: If all gradients are None, or if they are already clipped.
        """
        validate_has_gradients(grads_and_vars)
        _validate_options(self._config.inner_optimizer, grads_and_vars, options)
        # The op never changes, so a variable without a gradient needs no buffer.
        gradients = [gradient for gradient, _ in grads_and_vars if gradient is not None]
        variables = [variable for gradient, variable in grads_and_vars if gradient is not None]
        self.activate_settings()
        if self._state.cycle.is_buffered:
            validate_unclipped(gradients, variables)
        self._state.record_compiled_step()

        train_op_state = self._create_train_op_state(variables, global_step, options, caller)
        with self._build_scope(variables):
            self.updated = self._build_step(train_op_state, gradients, variables, weight, caller)
            other_states = [other for other in self.train_op_states if other.cycle is not train_op_state.cycle]
            self.train_op_states = [*other_states, train_op_state]
            with tf.control_dependencies(None):
                self._build_flush_and_reset_ops()
        with tf.control_dependencies(None):
            self.initializer = v1.variables_initializer(self.variables, "accumshim_init")

        train_op: Operation = tf.group(self.updated, name=name or "train")
        v1.add_to_collection(v1.GraphKeys.TRAIN_OP, train_op)
        return train_op

    def run_if_buffered(self, op: Operation) -> None:
        if self.is_buffered:
            self.train_op_states[-1].updater.get_session().run(op)

    def get_pending(self) -> int:
        return max(train_op_state.cycle.counter.get_pending() for train_op_state in self.train_op_states)

    def read_accum_iters(self) -> int:
        return self.train_op_states[-1].cycle.counter.read_steps().current

    def resize_cycles(self, accum_iters: int) -> None:
        if self.is_buffered:
            for train_op_state in self.train_op_states:
                train_op_state.cycle.counter.resize(accum_iters)
        elif accum_iters > 1:
            raise RuntimeError(NO_BUFFERS_MESSAGE)

    def _create_tf_train_config(self, preset: PresetConfig, config: UpdaterConfig) -> UpdaterConfig:
        """Run `AdamAccumulate` or `SGDAccumulate` on tf.train's kernels, which support every variable class."""
        if config.subclass_optimizer is not None:
            raise TypeError(
                "In a TF1 graph, subclass a tf.train optimizer and pass that to `accumulate`. "
                "There, tf.train's kernels apply the update, and would ignore the methods of this subclass."
            )
        keras_optimizer = config.inner_optimizer
        if not all(self._is_in_graph(variable) for variable in _get_setting_variables(keras_optimizer)):
            # The learning rate and `iterations` belong to another graph.
            vars(keras_optimizer).update(vars(preset.create_optimizer()))
        preset_optimizer = PresetOptimizer.from_keras_optimizer(keras_optimizer, preset, config.keras)
        if hasattr(keras_optimizer, "_track_trackable"):
            keras_optimizer._track_trackable(preset_optimizer, "accumshim_session", overwrite=True)
        return UpdaterConfig(preset_optimizer, config.keras, use_fused_kernels=config.use_fused_kernels)

    def _is_in_graph(self, variable: Variable) -> bool:
        handle = getattr(variable, "handle", variable)
        return getattr(handle, "graph", None) is self.graph  # an eager tensor has no graph

    def _create_train_op_state(
        self, variables: List[Variable], global_step: Optional[Variable], options: Dict[str, object], caller: Caller
    ) -> TrainOpState:
        """Calls on the same variables share a cycle, as does a Keras model that is compiled again with a subset."""
        variable_ids = {id(variable) for variable in variables}
        step = GlobalStep(self._config.inner_optimizer, global_step, options)
        for train_op_state in self.train_op_states:
            is_recompiled_model = caller.is_keras and variable_ids < train_op_state.variable_ids
            if variable_ids == train_op_state.variable_ids or is_recompiled_model:
                return train_op_state._replace(global_step=step)

        # Checkpoints contain this suffix, so it never changes.
        buffer_suffix = f"_window{len(self.train_op_states) + 1}" if self.train_op_states else ""
        config = self._config._replace(buffer_suffix=buffer_suffix)
        updater = as_tensorflow_updater(create_updater(self._generation, config))
        if caller.is_keras:
            updater.use_keras_session()
        cycle = AccumulationCycle(self._state.cycle.counter.steps, updater)
        return TrainOpState(cycle, updater, variable_ids, step)

    @contextlib.contextmanager
    def _build_scope(self, variables: List[Variable]) -> Iterator[None]:
        """Enter the scopes for a training op, and add the variables that are created inside to `self.variables`."""
        existing_ids = {id(variable) for variable in v1.global_variables() + self.variables}
        existing_train_ops = list(v1.get_collection(v1.GraphKeys.TRAIN_OP))
        # An optimizer that creates its slots with `get_variable` must find them again for the flush.
        reuse_scope = v1.variable_scope(v1.get_variable_scope(), reuse=v1.AUTO_REUSE)
        buffered_variables = [
            entry.variable for train_op_state in self.train_op_states for entry in train_op_state.cycle.buffers.entries
        ]
        with reuse_scope, tracing.select_control_flow_version(variables + buffered_variables):
            with tf.name_scope("accumshim"):
                yield
        self.variables += [variable for variable in v1.global_variables() if id(variable) not in existing_ids]
        # The inner optimizer has added ops that are inside a conditional.
        v1.get_collection_ref(v1.GraphKeys.TRAIN_OP)[:] = existing_train_ops

    def _build_step(
        self,
        train_op_state: TrainOpState,
        gradients: List[Tensor],
        variables: List[Variable],
        weight: Tensor,
        caller: Caller,
    ) -> Tensor:
        """Return a tensor that runs one micro-batch, and is true if that applied an update."""
        cycle = train_op_state.cycle
        global_step = train_op_state.global_step
        train_op_state.updater.update_wrapper = global_step.apply_and_increment
        train_op_state.updater.model_tracker.record_caller(caller)

        gradients = global_step.add_validation(gradients, cycle.is_buffered, caller)
        denominator = self._state.get_denominator(weight, cycle, train_op_state.updater)
        step = cycle.accumulate(list(zip(gradients, variables)), weight, denominator=denominator)
        with tracing.control_dependencies(step, global_step.record_value(step)):
            return tf.identity(step if cycle.is_buffered else True, "updated")

    def _build_flush_and_reset_ops(self) -> None:
        previous_flush = None
        if self.is_buffered:
            for train_op_state in self.train_op_states:
                train_op_state.updater.update_wrapper = train_op_state.global_step.apply_and_increment
                with tracing.control_dependencies(previous_flush):  # in sequence, since cycles may share variables
                    previous_flush = train_op_state.cycle.flush()
        self.flush_op = tf.group(*compat.flatten_ops(previous_flush), name="flush")
        discards = [train_op_state.cycle.discard() for train_op_state in self.train_op_states]
        self.reset_op = tf.group(*compat.flatten_ops(discards), name="reset")


def get_outermost_graph() -> Graph:
    """Return the default graph, outside any function that is being traced."""
    with compat.init_scope():
        graph: Graph = v1.get_default_graph()
        return graph


def get_graph_states(state: AccumulationState) -> List[SessionGraphState]:
    """Return the mutable list of an accumulator's graph states. The most recently used one is last."""
    return cast(List[SessionGraphState], state.graph_states)


def _validate_options(optimizer: Optimizer, grads_and_vars: GradsAndVars, options: Dict[str, object]) -> None:
    """Raise a TypeError if `optimizer.apply_gradients` does not accept `options`. A graph-mode optimizer takes none."""
    apply_gradients = getattr(optimizer, "apply_gradients", lambda grads_and_vars: None)
    inspect.signature(apply_gradients).bind(grads_and_vars, **options)


def _get_setting_variables(optimizer: Optimizer) -> List[Variable]:
    """Return the variables that `optimizer` has before it sees a model: its hyperparameters and `iterations`."""
    values = []
    for nested_optimizer in flatten_optimizers(optimizer):
        attributes = vars(nested_optimizer)
        values += [*attributes.values(), *attributes.get("_hyper", {}).values()]
    return deduplicate(
        value for value in values if isinstance(value, tf.Variable) or hasattr(type(value), "initializer")
    )
