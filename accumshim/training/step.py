"""Tracks the training step that Keras is running or tracing, from which an accumulator gets a micro-batch's weight."""

import functools
import threading
from typing import Callable, Dict, Hashable, List, NamedTuple, Optional, Sequence

from ..core.interfaces import ControlFlow, TensorOps, Updater
from ..core.weights import LossDenominator
from ..detection import KERAS3, Keras
from ..framework_types import Model, Tensor
from ..ops import get_control_flow, get_tensor_ops
from ..utils import horovod, wrappers
from ..utils.losses import PER_SAMPLE_LOSSES, is_listed_builtin, is_summed
from .denominators import LossTerm, compute_shared_denominator, count_samples


class AllReduceGroup(NamedTuple):
    """The processes or replicas that average each micro-batch's gradients before the accumulator receives them."""

    compute_mean: Callable[[Tensor], Tensor]  # averages a scalar over the group
    process_count: int = 1  # tf.distribute's replicas count as one, because the accumulator sums over those itself


def find_all_reduce_group(model: Model, keras: Keras, has_builtin_step: bool) -> Optional[AllReduceGroup]:
    """Return the group over which the model's gradients are averaged, or None if they arrive unreduced."""
    framework = keras.framework
    if framework == "torch":
        return _find_torch_group(model)
    if framework == "tensorflow":
        return _find_tensorflow_group(model, keras, has_builtin_step)
    return None


def _find_torch_group(model: Model) -> Optional[AllReduceGroup]:
    from ..ops.torch import average_over_group, find_process_group  # imports torch

    process_group = find_process_group(model)
    if process_group is None:
        return None
    return AllReduceGroup(functools.partial(average_over_group, process_group), process_group.size())


def _find_tensorflow_group(model: Model, keras: Keras, has_builtin_step: bool) -> Optional[AllReduceGroup]:
    optimizer = getattr(model, "optimizer", None)
    distributed_optimizer = horovod.find_outer_optimizer(optimizer)
    if distributed_optimizer is not None:
        compute_mean = functools.partial(horovod.average_over_ranks, distributed_optimizer)
        return AllReduceGroup(compute_mean, distributed_optimizer.process_set.size())

    # tf.distribute sums the replicas' weights at the update, so their mean is needed only if the loss can be scaled.
    all_reduces_each_step = wrappers.is_loss_scale_optimizer(optimizer) and keras.generation != KERAS3
    needs_mean_weight = all_reduces_each_step and has_builtin_step
    if needs_mean_weight and get_control_flow("tensorflow").get_replica_count() > 1:
        from ..ops.tensorflow.strategies import average_over_replicas  # imports TensorFlow

        return AllReduceGroup(average_over_replicas)
    return None


class _ThreadState(threading.local):
    step: Optional["TrainingStep"] = None


_thread_state = _ThreadState()
_steps_by_replica: Dict[Hashable, "TrainingStep"] = {}


class TrainingStep:
    """One micro-batch under `fit`, `fit_generator` or `train_on_batch`. It is the current step inside a `with` block.

    Args:
        model: The model that is being trained.
        keras: Its Keras package.
        batch: The flattened tensors of the micro-batch. The first with a batch axis gives the sample count.
        group: The processes or replicas over which the gradients arrive already averaged, if any.
    """

    def __init__(
        self, model: Model, keras: Keras, batch: Sequence[Tensor], group: Optional[AllReduceGroup] = None
    ) -> None:
        framework = keras.framework
        self.model = model
        self.keras = keras
        self.ops = get_tensor_ops(framework)
        self.terms: List[LossTerm] = []  # stays empty if the model overrides `train_step` or `compute_loss`
        self._control_flow = get_control_flow(framework)
        self._batch = batch
        self._group = group
        self._outer_step: Optional[TrainingStep] = None
        self._replica_key: Optional[Hashable] = None

    def __enter__(self) -> None:
        self._outer_step = _thread_state.step
        self._replica_key = self._control_flow.get_replica_key()
        _thread_state.step = self
        if self._replica_key is not None:
            _steps_by_replica[self._replica_key] = self

    def __exit__(self, *exception_info: object) -> None:
        _thread_state.step = self._outer_step
        _steps_by_replica.pop(self._replica_key, None)

    def add_term(self, term: LossTerm, value: Tensor) -> Tensor:
        """Record a term of the loss, and return the tensor to differentiate instead of its `value`."""
        self.terms.append(term)
        if self._group is None:
            return value
        denominator = self._compute_local_denominator([term])
        if denominator is None:
            return value
        # Scale the gradient, so that the group's unweighted average equals its weighted mean.
        local_denominator = self.ops.detach(denominator.value)
        mean_denominator = self._group.compute_mean(local_denominator)
        factor = local_denominator / self.ops.where(mean_denominator > 0, mean_denominator, 1.0)
        return _scale_gradient(self.ops, value, factor)

    def compute_denominator(self, updater: Updater) -> Optional[LossDenominator]:
        """Return the micro-batch's weight for the accumulator of `updater`, or None if all have the same weight."""
        return self._all_reduce_denominator(self._compute_local_denominator(self.terms))

    def _all_reduce_denominator(self, denominator: Optional[LossDenominator]) -> Optional[LossDenominator]:
        if denominator is None or self._group is None:
            return denominator
        # All members of the group have the same gradients. With different weights, their models would diverge.
        mean_denominator = self._group.compute_mean(self.ops.detach(denominator.value))
        return denominator._replace(value=mean_denominator * self._group.process_count)

    def _compute_local_denominator(self, terms: Sequence[LossTerm]) -> Optional[LossDenominator]:
        if terms and all(is_summed(term.loss) for term in terms):
            return None
        if terms and all(_is_builtin_mean(term.loss) for term in terms):
            return compute_shared_denominator(self.keras, self.ops, self._control_flow, terms)
        # Labels take precedence: a graph neural network has one label per sample, but one input row per node.
        labels = [term.labels for term in terms]
        return count_samples(self.ops, [*labels, *self._batch])


def get_thread_step() -> Optional[TrainingStep]:
    """Return the step that the current thread has entered, or None."""
    return _thread_state.step


def get_current_step(control_flow: ControlFlow) -> Optional[TrainingStep]:
    """Return the step from which gradients are arriving, or None in a custom loop."""
    if _thread_state.step is not None or not _steps_by_replica:
        return _thread_state.step
    return _steps_by_replica.get(control_flow.get_replica_key())


def _is_builtin_mean(loss: object) -> bool:
    return is_listed_builtin(loss, PER_SAMPLE_LOSSES) and not is_summed(loss)


def _scale_gradient(ops: TensorOps, value: Tensor, factor: Tensor) -> Tensor:
    """Return a tensor that equals `value`, so that logs do not change, but has `factor` times its gradient."""
    dtype = ops.get_dtype(value)
    constant = ops.cast(ops.detach(value), dtype)
    return constant + (value - constant) * ops.cast(factor, dtype)
