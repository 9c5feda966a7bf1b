"""Keeps the momentum of adjusted BatchNormalization layers at `original ** (1 / accum_iters)`."""

import weakref
from typing import Iterable, List, MutableSet, NamedTuple, Optional, Sequence

from ..detection import Keras, is_eager_enabled
from ..framework_types import Layer, Model, Variable
from ..utils.model_inspection import (
    filter_batch_norm_layers,
    flatten_layers,
    get_accumulators,
    is_compiled_with,
    is_same_optimizer,
)
from ..utils.patching import set_untracked_attribute
from .train_function import retrace_train_function

_ADJUSTMENT_ATTRIBUTE = "_accumshim_momentum"
_adjusted_models: MutableSet[Model] = weakref.WeakSet()


class Adjustment(NamedTuple):
    """The momentum of a layer before and after `adjust_batch_norm`. Configs store it as a list of two numbers."""

    original: float
    adjusted: float


class _MomentumChange(NamedTuple):
    layer: Layer
    adjustment: Adjustment  # with the new momentum


def start_adjusting(model: Model, keras: Keras) -> None:
    """Include all of the model's BatchNormalization layers in later calls of `update_momentum`."""
    restore_adjustments(model, keras)
    for layer in _get_batch_norm_layers(model, keras):
        if _get_adjustment(layer) is None:
            _set_adjustment(layer, Adjustment(float(layer.momentum), layer.momentum))
    _adjusted_models.add(model)


def is_adjusted(model: Model, keras: Keras) -> bool:
    """Return whether `model` has an adjusted layer."""
    return bool(_get_adjusted_layers(model, keras))


def get_adjustments(models: Iterable[Model], keras: Keras) -> List[Adjustment]:
    """Return the distinct adjustments in `models`, for a config. A saved layer has only the adjusted momentum."""
    adjustments = set()
    for model in models:
        for layer in _get_adjusted_layers(model, keras):
            adjustments.add(vars(layer)[_ADJUSTMENT_ATTRIBUTE])
    return sorted(adjustments)


def restore_adjustments(model: Model, keras: Keras) -> None:
    """Identify the adjusted layers of a loaded model, by the adjustments in the configs of its accumulators."""
    saved_adjustments = [
        Adjustment(*values)
        for accumulator in get_accumulators(model)
        for values in accumulator._accumulation.saved_adjustments
    ]
    if not saved_adjustments:
        return
    for layer in _get_batch_norm_layers(model, keras):
        for adjustment in saved_adjustments:
            if adjustment.adjusted == layer.momentum and _ADJUSTMENT_ATTRIBUTE not in vars(layer):
                _set_adjustment(layer, adjustment)
                _adjusted_models.add(model)


def update_momentum(model: Model, keras: Keras, accum_iters: int) -> None:
    """Set the momentum of the model's adjusted layers for `accum_iters`, with effect from the next batch.

    Raises:
        ValueError: If a layer is part of a TF1 graph in which its momentum cannot be replaced.
    """
    changes = _compute_changes(model, keras, accum_iters)
    if not changes:
        return
    if keras.is_standalone or not is_eager_enabled(keras):
        from . import momentum_graph  # imports TensorFlow

        new_updates: momentum_graph.UpdatesById = {}
        for layer, adjustment in changes:
            new_updates.update(momentum_graph.copy_layer_updates(layer, adjustment.adjusted))
        momentum_graph.replace_updates(flatten_layers(model, keras), new_updates)
        _apply_changes(changes)
        momentum_graph.rebuild_train_functions(model, new_updates)
    else:
        _apply_changes(changes)
        retrace_train_function(model, keras)  # a compiled step contains the old momentum as a constant


def find_stale_models(
    accumulator: object, fitted_models: Iterable[Model], variables: Sequence[Variable], keras: Keras, accum_iters: int
) -> List[Model]:
    """Return the models that `accumulator` trains and whose momentum is not the one for `accum_iters`.

    Args:
        accumulator: The accumulator whose `accum_iters` is about to change.
        fitted_models: The models that Keras has trained with it.
        variables: The variables that it trains. Only these identify the model of a custom loop.
        keras: Its Keras package.
        accum_iters: The new value.
    """
    variable_ids = {id(variable) for variable in variables}

    def is_trained_by_accumulator(model: Model) -> bool:
        model_accumulators = get_accumulators(model)
        if model_accumulators:
            return is_same_optimizer(model_accumulators[0], accumulator)
        if not model.built:
            return False
        return any(id(variable) in variable_ids for variable in model.trainable_weights)

    # Fitted models are listed first: they have the training functions, and an adjusted model may be a layer in one.
    candidates = [model for model in fitted_models if is_compiled_with(model, accumulator)]
    candidates.extend(_adjusted_models)
    return [
        model
        for model in candidates
        if is_trained_by_accumulator(model) and _compute_changes(model, keras, accum_iters)
    ]


def _get_batch_norm_layers(model: Model, keras: Keras) -> List[Layer]:
    return filter_batch_norm_layers(flatten_layers(model, keras), keras)


def _get_adjusted_layers(model: Model, keras: Keras) -> List[Layer]:
    if not _adjusted_models:
        return []
    return [layer for layer in _get_batch_norm_layers(model, keras) if _get_adjustment(layer) is not None]


def _get_adjustment(layer: Layer) -> Optional[Adjustment]:
    """Return the layer's adjustment, or None if it has none or the user has assigned another momentum since."""
    adjustment: Optional[Adjustment] = vars(layer).get(_ADJUSTMENT_ATTRIBUTE)
    if adjustment is not None and adjustment.adjusted == layer.momentum:
        return adjustment
    return None


def _set_adjustment(layer: Layer, adjustment: Adjustment) -> None:
    set_untracked_attribute(layer, _ADJUSTMENT_ATTRIBUTE, adjustment)


def _compute_changes(model: Model, keras: Keras, accum_iters: int) -> List[_MomentumChange]:
    """Return a change for each adjusted layer whose momentum is not the one for `accum_iters`."""
    changes = []
    for layer in _get_adjusted_layers(model, keras):
        original_momentum = vars(layer)[_ADJUSTMENT_ATTRIBUTE].original
        new_momentum = original_momentum ** (1 / accum_iters)
        if layer.momentum != new_momentum:
            changes.append(_MomentumChange(layer, Adjustment(original_momentum, new_momentum)))
    return changes


def _apply_changes(changes: Sequence[_MomentumChange]) -> None:
    for layer, adjustment in changes:
        layer.momentum = adjustment.adjusted
        _set_adjustment(layer, adjustment)
