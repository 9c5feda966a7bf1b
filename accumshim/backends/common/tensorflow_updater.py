"""The base class of all updaters on TensorFlow."""

import contextlib
from typing import Callable, Dict, Iterator, List, Optional, Sequence

import tensorflow as tf

from ...core.interfaces import Action
from ...detection import is_in_session_graph
from ...framework_types import Graph, Session, Strategy, Tensor, Variable
from ...ops.tensorflow import compat, strategies, tracing
from ...ops.tensorflow.apply_update import UpdateOptions
from ...ops.tensorflow.buffer_ops import TensorFlowBufferOps
from ...ops.tensorflow.gradients import clip_gradients
from ...utils.patching import skip_autograph
from .updater import BaseUpdater, UpdaterConfig


class TensorFlowUpdater(BaseUpdater):
    """Adds support for sessions and for `tf.distribute`.

    Attributes:
        sample_count: A variable if `train_step` applies gradients inside a nested `tf.function`, and otherwise None.
    """

    buffer_ops: TensorFlowBufferOps

    def __init__(self, config: UpdaterConfig) -> None:
        super().__init__(config)
        self.sample_count: Variable = None
        self._strategy: Optional[Strategy] = None  # that of the model's variables
        self._get_keras_session: Optional[Callable[[], Session]] = None
        self._keras_graph: Optional[Graph] = None
        self._keras_functions: Dict[Action, Callable[[List[Tensor]], object]] = {}
        self.buffer_ops = self._create_buffer_ops()

    def use_keras_session(self, graph: Optional[Graph] = None) -> None:
        """Use Keras' session in place of the default session.

        Args:
            graph: If given, `run_between_steps` builds its ops there when they are first needed, as Keras does.
        """
        backend = self.keras.module.backend
        if not hasattr(backend, "get_session"):  # TF2 has it only under `compat.v1`
            backend = compat.v1.keras.backend
        self._get_keras_session = backend.get_session
        self._keras_graph = graph
        self._keras_functions = {}

    def get_session(self) -> Session:
        """Return Keras' session or the default session. Raise a RuntimeError if there is none."""
        get_session = self._get_keras_session or compat.v1.get_default_session
        session: Optional[Session] = get_session()
        if session is None:
            raise RuntimeError(
                "`pending`, `flush()`, `discard()` and setting `accum_iters` use the default session, and there is "
                "none. Enter one with `with session.as_default():`, or run `flush_op` or `reset_op` yourself."
            )
        return session

    def read_scalar(self, variable: Variable) -> float:
        with compat.init_scope():
            if tf.executing_eagerly():
                return float(variable.numpy())
            return float(self.get_session().run(variable))

    def try_read_scalar(self, variable: Variable) -> Optional[float]:
        if not is_in_session_graph():
            return self.read_scalar(variable)
        try:
            return self.read_scalar(variable)
        except (RuntimeError, ValueError, tf.errors.FailedPreconditionError):  # no session has initialized it yet
            return None

    def write_scalar(self, variable: Variable, value: float) -> None:
        if is_in_session_graph():
            # The graph may be finalized, so feed the existing initializer.
            initializer = variable.initializer
            self.get_session().run(initializer, {initializer.inputs[1]: value})
        elif tf.executing_eagerly():
            variable.assign(value)
        else:
            raise RuntimeError("A tf.function would set `accum_iters` only while it is traced. Set it between steps.")

    def run_between_steps(self, action: Action) -> None:
        @skip_autograph
        def run_on_replica() -> None:
            action()

        if self._keras_graph is not None:
            self._run_in_keras_graph(self._keras_graph, action)
        elif self._strategy is None or _is_in_replica_context():
            run_on_replica()
        else:
            run = getattr(self._strategy, "run", None) or self._strategy.experimental_run_v2  # before TF 2.2
            if strategies.is_tpu_strategy(self._strategy):
                tf.function(run, autograph=False)(run_on_replica)
            else:
                run(run_on_replica)

    @contextlib.contextmanager
    def variable_scope(self, variables: Sequence[Variable]) -> Iterator[None]:
        """Leave any function that is being traced, and enter the distribution strategy of `variables`."""
        if variables:
            self._strategy = getattr(compat.unwrap_variable(variables[0]), "distribute_strategy", self._strategy)
        with compat.init_scope(), contextlib.ExitStack() as stack:
            if self._strategy is not None and not strategies.has_strategy():
                stack.enter_context(self._strategy.scope())
            yield

    def _apply_global_clipnorm(self, gradients: List[Tensor]) -> List[Tensor]:
        return clip_gradients(gradients, global_clipnorm=self.emulated_options.global_clipnorm)

    def _create_buffer_ops(self) -> TensorFlowBufferOps:
        horovod_reducer = self.config.horovod_reducer
        return TensorFlowBufferOps(
            all_reduce=None if horovod_reducer is None else horovod_reducer.all_reduce,
            get_bundled_slots=self._get_bundled_slots if self._can_bundle_slots() else list,
            update_options=UpdateOptions(
                # A subclass may skip the rows without a gradient, where the inner optimizer does not.
                keeps_sparse=self.subclass_optimizer is not self.inner_optimizer,
                # True only for the built-in Adam, AdamW and SGD.
                cannot_raise=self._runs_only_builtin_code() and not self.has_sparse_updates,
            ),
        )

    def _runs_only_builtin_code(self) -> bool:
        optimizer = self.inner_optimizer
        if self.subclass_optimizer is not optimizer or not self.is_builtin():
            return False
        return not getattr(optimizer, "gradient_transformers", None) and self.config.horovod_reducer is None

    def _can_bundle_slots(self) -> bool:
        """Return whether only Keras' own code accesses the slots, and only in the step's own trace."""
        # An update under XLA has a trace of its own, which keeps the slot handles that it first saw.
        return self._runs_only_builtin_code() and not getattr(self.inner_optimizer, "jit_compile", False)

    def _get_bundled_slots(self) -> List[Variable]:
        return self.get_state_variables() if self.model_tracker.is_keras_training else []

    def _run_in_keras_graph(self, graph: Graph, action: Action) -> None:
        if action not in self._keras_functions:
            with graph.as_default():
                output = tracing.group_as_tensor(action())
                self._keras_functions[action] = self.keras.module.backend.function([], [output])
        self._keras_functions[action]([])


def as_tensorflow_updater(updater: BaseUpdater) -> TensorFlowUpdater:
    """Narrow the type of an updater, in code that runs only on TensorFlow."""
    assert isinstance(updater, TensorFlowUpdater)
    return updater


def _is_in_replica_context() -> bool:
    return strategies.has_strategy() and not tf.distribute.in_cross_replica_context()
