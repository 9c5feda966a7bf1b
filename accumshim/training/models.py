"""Keeps a model's training function and its BatchNormalization momentum consistent with its accumulators.

Keras does not detect that `model.optimizer` was replaced, and an optimizer has no reference to its models. Each model
is therefore checked here whenever Keras is about to train it.
"""

import itertools
import weakref
from typing import Callable, List, MutableMapping, Optional, Tuple

from ..detection import Keras
from ..framework_types import Model, Optimizer
from ..utils.losses import is_builtin
from ..utils.model_inspection import get_accumulators, is_split_model
from . import momentum
from .train_function import reset_train_function


class _ModelRecord:
    """The state of a model at its latest check. It has no reference that would keep the model alive."""

    def __init__(self) -> None:
        self.revision: Optional[int] = None
        self.optimizer_id: Optional[int] = None
        self.accumulator_revisions: Tuple[int, ...] = ()
        self.train_function_id: Optional[int] = None
        # A weak reference to the accumulator that determines the momentum, and its `accum_iters` at the latest update.
        self.momentum_source: Optional[Callable[[], Optional[Optimizer]]] = None
        self.momentum_accum_iters: Optional[int] = None


_records: MutableMapping[Model, _ModelRecord] = weakref.WeakKeyDictionary()
_revision_counter = itertools.count(1)
_latest_revision = 0


def start_revision() -> int:
    """Have every model checked again before it trains, and return a number that no earlier call has returned."""
    global _latest_revision
    _latest_revision = next(_revision_counter)
    return _latest_revision


def prepare_model(model: Model, keras: Keras) -> bool:
    """Update `model` for its current accumulators, and return whether it has any."""
    record = _records.get(model)
    if record is None:
        record = _records.setdefault(model, _ModelRecord())

    # `train_on_batch` calls this for each batch, so the model's attributes are searched only after a change.
    optimizer_id = id(getattr(model, "optimizer", None))
    if record.revision != _latest_revision or record.optimizer_id != optimizer_id:
        record.revision = _latest_revision
        record.optimizer_id = optimizer_id
        _update_accumulators(model, keras, record)

    # Restoring a checkpoint can change `accum_iters` without starting a revision.
    accumulator = record.momentum_source() if record.momentum_source else None
    if accumulator is not None and accumulator.accum_iters != record.momentum_accum_iters:
        record.momentum_accum_iters = int(accumulator.accum_iters)
        momentum.update_momentum(model, keras, record.momentum_accum_iters)
    return bool(record.accumulator_revisions)


def record_train_function(model: Model) -> None:
    """Record the training function that Keras uses after `prepare_model`, to detect if the user replaces it."""
    _records[model].train_function_id = id(getattr(model, "train_function", None))


def _update_accumulators(model: Model, keras: Keras, record: _ModelRecord) -> None:
    accumulators = get_accumulators(model)
    previous_revisions = record.accumulator_revisions
    record.accumulator_revisions = tuple(accumulator._accumulation.revision for accumulator in accumulators)
    record.momentum_source = None
    record.momentum_accum_iters = None

    have_accumulators_changed = record.accumulator_revisions != previous_revisions
    if have_accumulators_changed and not _has_user_train_function(model, record, accumulators):
        reset_train_function(model)
    for accumulator in accumulators:
        accumulator._accumulation.models.add(model)

    if accumulators:
        momentum.restore_adjustments(model, keras)
        if momentum.is_adjusted(model, keras):
            record.momentum_source = weakref.ref(accumulators[0])
    elif previous_revisions:
        momentum.update_momentum(model, keras, accum_iters=1)


def _has_user_train_function(model: Model, record: _ModelRecord, accumulators: List[Optimizer]) -> bool:
    """Return whether the user has assigned a custom `train_function` that was built for `accumulators`."""
    train_function = getattr(model, "train_function", None)
    if train_function is None or is_split_model(model):
        return False
    if id(train_function) == record.train_function_id:
        return False
    states = [accumulator._accumulation for accumulator in accumulators]
    # In graph mode, a user's function is an instance of Keras' class too, but building it has called the accumulators.
    if any(state.graph_step for state in states):
        return True
    # If the optimizer had trained before it was passed to `accumulate`, the function predates the accumulator.
    predates_accumulators = any(state.wraps_used_optimizer for state in states)
    return not is_builtin(train_function) and not predates_accumulators
