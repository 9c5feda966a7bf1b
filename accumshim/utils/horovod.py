"""Supports an accumulator that wraps `hvd.DistributedOptimizer`.

Horovod all-reduces where gradients are computed, which would be on every micro-batch. The accumulator therefore
computes them without Horovod, and has it all-reduce the accumulated gradients at the end of each cycle.
"""

import copy
import importlib
import types
from typing import Any, List, Optional, Sequence, Tuple

from ..detection import GRAPH, TF_TRAIN, get_generation
from ..framework_types import Optimizer, Tensor, Variable
from .call_stack import inspect_caller
from .model_inspection import flatten_optimizers, has_accumulation_state
from .patching import share_attributes


def is_distributed_optimizer(optimizer: object) -> bool:
    """Return whether `optimizer` is one of Horovod's, whose all-reduce an accumulator has to defer."""
    package = type(optimizer).__module__.partition(".")[0]
    if package != "horovod":
        return False
    # Graph-mode Keras computes the gradients inside the update, so there Horovod already runs once per cycle.
    return get_generation(optimizer) != GRAPH and "_allreduce_grads" in vars(optimizer)


def has_horovod_accumulation(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` is one of Horovod's and was created with `backward_passes_per_step`."""
    return is_distributed_optimizer(optimizer) and vars(optimizer)["_agg_helper"] is not None


def find_outer_optimizer(optimizer: Optional[Optimizer]) -> Optional[Optimizer]:
    """Return Horovod's optimizer if it wraps the accumulator, and so all-reduces every micro-batch, or else None."""
    if optimizer is None:
        return None
    for candidate in flatten_optimizers(optimizer):
        if is_distributed_optimizer(candidate):
            return candidate
        if has_accumulation_state(candidate):
            return None
    return None


def average_over_ranks(distributed_optimizer: Optimizer, value: Tensor) -> Tensor:
    """Return the mean of `value` over the process set of `distributed_optimizer`."""
    hvd = importlib.import_module("horovod.tensorflow")
    return hvd.allreduce(value, process_set=distributed_optimizer.process_set)


class HorovodReducer:
    """All-reduces with the settings of a Horovod optimizer, such as its compression and its groups.

    Horovod has no public API for that.

    Attributes:
        distributed_optimizer: The result of `hvd.DistributedOptimizer`.
        inner_optimizer: Applies gradients without an all-reduce.
        local_optimizer: Computes gradients without an all-reduce.
    """

    def __init__(self, distributed_optimizer: Optimizer) -> None:
        self.distributed_optimizer = distributed_optimizer
        if get_generation(distributed_optimizer) == TF_TRAIN:
            # Horovod's class is a wrapper, whose `apply_gradients` only delegates.
            self.inner_optimizer = distributed_optimizer
            self.local_optimizer: Optimizer = distributed_optimizer._optimizer
        else:
            # Horovod's class is a subclass of the user's optimizer.
            base_class = type(distributed_optimizer).__bases__[0]
            self.inner_optimizer = share_attributes(base_class, distributed_optimizer)
            self.local_optimizer = self.inner_optimizer

    def all_reduce(
        self, tensors: List[Tensor], gradients: List[Tensor], variables: List[Variable]
    ) -> Tuple[List[Tensor], List[Tensor]]:
        """All-reduce the contents of the buffers.

        Args:
            tensors: Tensors to average without the optimizer's settings, such as the total weight.
            gradients: Gradients to reduce with the optimizer's settings.
            variables: The variable of each gradient.

        Returns:
            The reduced `tensors` and the reduced `gradients`.
        """
        mean_tensors = [average_over_ranks(self.distributed_optimizer, tensor) for tensor in tensors]
        if self.inner_optimizer is not self.distributed_optimizer:
            return mean_tensors, list(self.distributed_optimizer._allreduce(gradients, variables))
        # The tf.train wrapper all-reduces whatever its inner optimizer computes, so give a copy of it a stub.
        wrapper = copy.copy(self.distributed_optimizer)
        wrapper._optimizer = types.SimpleNamespace(compute_gradients=lambda: zip(gradients, variables))
        return mean_tensors, [gradient for gradient, _ in wrapper.compute_gradients()]


class _CallableList(List[Variable]):
    """A list that returns itself when called. `variables` is a method on some optimizers and a property on others."""

    def __call__(self) -> Sequence[Variable]:
        return self


class HorovodMixin:
    """The additional methods of an accumulator that wraps a Horovod optimizer."""

    _accumulation: Any  # an AccumulationState, whose module imports this one

    def register_local_var(self, variable: Variable) -> None:
        """Exclude the gradient of `variable` from the all-reduce, like Horovod's method of this name."""
        self._accumulation.config.horovod_reducer.distributed_optimizer.register_local_var(variable)

    @property
    def variables(self) -> _CallableList:
        """The optimizer's variables, without the gradient buffers if Horovod's callback is reading them.

        That callback broadcasts the first rank's variables after the first batch, but each rank must keep its buffers.
        """
        variables = super().variables  # type: ignore[misc]
        if callable(variables):
            variables = variables()
        if not inspect_caller().is_horovod_callback:
            return _CallableList(variables)
        buffers = self._accumulation.cycle.variables[1:]  # the first is the counter
        buffer_ids = {id(buffer) for buffer in buffers}
        return _CallableList(variable for variable in variables if id(variable) not in buffer_ids)
