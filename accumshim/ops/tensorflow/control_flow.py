"""`ControlFlow` on TensorFlow: the same code for a session, a `tf.function` and eager execution."""

import contextlib
from typing import Callable, ContextManager, Hashable, List, Optional, Sequence

import tensorflow as tf

from ...core.interfaces import Action, TensorOps
from ...framework_types import SideEffects, Structure, Tensor
from ..base import PythonControlFlow, run_once_in_loop
from . import strategies, tracing
from .deferred_matmul import DeferredMatmul
from .gradients import is_sparse

CondFunction = Callable[[Tensor, Action, Action], Tensor]  # `tf.cond` or `K.switch`


class _ReplicaBranch:
    """One replica's arguments of `run_if`. It is not a tuple, because `merge_call` would unpack that."""

    def __init__(self, condition: Tensor, action: Action) -> None:
        self.condition = condition
        self.action = action


class TensorFlowControlFlow(PythonControlFlow):
    def __init__(self, ops: TensorOps, cond: CondFunction) -> None:
        super().__init__(ops)
        self._cond = cond

    def get_replica_count(self) -> int:
        return strategies.get_replica_count()

    def get_replica_key(self) -> Optional[Hashable]:
        return strategies.get_replica_key()

    def control_dependencies(self, *effects: SideEffects) -> ContextManager[object]:
        return tracing.control_dependencies(*effects)

    def assert_true(self, condition: Tensor, message: str) -> SideEffects:
        if self._ops.is_concrete(condition) or tracing.is_in_xla():
            return super().assert_true(condition, message)
        return tf.Assert(condition, [message])

    def after_backward_pass(self, results: Sequence[Tensor]) -> ContextManager[object]:
        if tracing.is_in_xla():  # an XLA program changes all its variables or none
            return contextlib.ExitStack()
        is_finished = None
        if not tf.executing_eagerly():
            is_finished = tracing.group_as_tensor(self._get_traced_tensors(results), tracing.get_stateful_ops())
        if self.get_replica_count() > 1 and strategies.requires_merge_call():
            is_finished = strategies.merge_replicas(is_finished, lambda flags, _: tracing.group_as_tensor(flags))
        return tracing.control_dependencies(is_finished)

    def _get_traced_tensors(self, results: Sequence[Tensor]) -> List[Tensor]:
        """Return tensors to wait for, also for results that are deferred, sparse, or from outside the function."""
        tensors = []
        for result in results:
            for value in result.retained_tensors if isinstance(result, DeferredMatmul) else [result]:
                if not self._ops.is_concrete(value):
                    tensor = value.values if is_sparse(value) else value
                    tensors.append(tensor if tracing.is_in_default_graph(tensor) else tf.identity(tensor))
        return tensors

    def run_if(self, condition: Tensor, action: Action) -> SideEffects:
        if self._ops.is_concrete(condition) or not strategies.requires_merge_call():
            return self.run_locally_if(condition, action)

        def build_conditional(branches: List[_ReplicaBranch], run_on_replicas: strategies.RunOnReplicas) -> SideEffects:
            def run_actions() -> SideEffects:
                return run_on_replicas(lambda branch: tracing.group_as_tensor(branch.action()))

            return self.run_locally_if(branches[0].condition, run_actions)

        return strategies.merge_replicas(_ReplicaBranch(condition, action), build_conditional)

    def run_locally_if(self, condition: Tensor, action: Action) -> SideEffects:
        """Like `run_if`, for an action that involves no other replica. Replicas may then differ in `condition`."""
        if self._ops.is_concrete(condition):
            return action() if condition else None
        if tracing.is_in_xla() and tracing.is_running_on_cpu():
            return run_once_in_loop(
                condition, lambda _: tracing.group_as_tensor(action()), tf.constant(False), _run_while_loop
            )
        return self._cond(condition, lambda: tracing.group_as_tensor(action()), lambda: tf.constant(False))


def _run_while_loop(
    condition: Callable[[Structure], Tensor], body: Callable[[Structure], Structure], carry: Structure
) -> Structure:
    """`tf.while_loop` with the signature of `jax.lax.while_loop`."""
    return tf.while_loop(lambda *values: condition(values), lambda *values: body(values), carry)
