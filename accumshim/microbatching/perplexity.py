"""keras-hub's Perplexity in a single pass.

Older releases take a mean over each batch's tokens, so the metric must be updated once for the batch. It needs only
the probability of each true token, and those are small enough to concatenate.
"""

from ..detection import Keras
from ..framework_types import Metric
from ..utils.call_context import get_mask, set_mask
from .deferred_updates import PerplexityUpdate
from .runners.base import PERPLEXITY, ResultKey, Results


def compute_token_results(keras: Keras, update: PerplexityUpdate, call_index: int) -> Results:
    """Reduce one micro-batch's arguments of `update_state` to a few numbers for each token."""
    predictions = keras.module.ops.cast(update.y_pred, "float32")
    losses = keras.module.losses.sparse_categorical_crossentropy(update.y_true, predictions, update.metric.from_logits)
    parts = {
        "losses": losses,
        "labels": update.y_true,
        "weights": update.sample_weight,
        "mask": get_mask(update.y_pred, keras),
    }
    return {ResultKey(PERPLEXITY, call_index, part=part): value for part, value in parts.items() if value is not None}


def update_perplexity(keras: Keras, metric: Metric, results: Results, call_index: int) -> None:
    """Update `metric` from the full batch's `compute_token_results`, as a choice of the true token or another."""
    ops = keras.module.ops
    parts = {
        key.part: value for key, value in results.items() if (key.source, key.call_index) == (PERPLEXITY, call_index)
    }
    losses = parts["losses"]
    weights = parts.get("weights")
    if metric.mask_token_id is not None:
        is_counted = ops.cast(ops.not_equal(parts["labels"], metric.mask_token_id), "float32")
        weights = is_counted if weights is None else is_counted * ops.cast(weights, "float32")

    log_probabilities = [-losses, ops.log(ops.maximum(-ops.expm1(-losses), 1e-30))]
    true_token_id = 0
    if metric.mask_token_id == 0:  # the metric would ignore that id
        true_token_id = 1
        log_probabilities.reverse()
    scores = log_probabilities if metric.from_logits else [ops.exp(value) for value in log_probabilities]
    predictions = ops.stack(scores, -1)
    if "mask" in parts:
        set_mask(predictions, parts["mask"], keras)
    metric.update_state(ops.zeros_like(losses) + true_token_id, predictions, weights)
