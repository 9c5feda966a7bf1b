"""Adjusts the momentum of BatchNormalization layers for training on micro-batches."""

import logging
from typing import Any

from .training.models import start_revision
from .training.momentum import start_adjusting, update_momentum
from .utils.model_inspection import get_accumulators, get_model_keras
from .validation import validate_positive_integer

logger = logging.getLogger("accumshim")


def adjust_batch_norm(model: Any, accum_iters: int) -> Any:
    """Make the moving statistics of BatchNormalization average over as many samples as with the large batch.

    The statistics are updated on every micro-batch, so the momentum of each BatchNormalization layer is set to
    `momentum ** (1 / accum_iters)`. From then on, it follows the `accum_iters` of the model's accumulator.

    Args:
        model: A Keras model. A callback may pass the model that is being trained.
        accum_iters: The number of micro-batches per update. If `model` is compiled with an accumulator, the
            accumulator's value is used, and a different argument logs a warning.

    Returns:
        `model`, modified in place.

    Raises:
        TypeError: If `model` is not a Keras model.
        ValueError: If `accum_iters` is not a positive integer, or if a layer's momentum cannot be replaced in a TF1
            graph that is already built.
    """
    accum_iters = validate_positive_integer("accum_iters", accum_iters)
    keras = get_model_keras(model)
    accumulators = get_accumulators(model)
    if accumulators:
        accumulator = accumulators[0]
        if accumulator.accum_iters != accum_iters:
            logger.warning(
                "adjust_batch_norm received accum_iters=%d, but uses the value of the model's optimizer, which has %d.",
                accum_iters,
                accumulator.accum_iters,
            )
        accum_iters = int(accumulator.accum_iters)
        accumulator._accumulation.models.add(model)
    start_adjusting(model, keras)
    update_momentum(model, keras, accum_iters)
    start_revision()
    return model
