"""Selects a step's strategy, on every Keras: a single pass where that is exact, and otherwise gradient caching.

A "fallback reason" says why a step cannot take a single pass, and is None if it can. A loss with one value for each
sample may still compare samples, so only the listed built-in losses and metrics qualify.
"""

from typing import Callable, List, NamedTuple, Optional

from ..framework_types import Metric, Model, Structure
from ..utils.losses import (
    PER_SAMPLE_LOSSES,
    divides_by_sample_weights,
    get_name,
    get_option,
    is_listed_builtin,
    is_summed,
)
from ..utils.model_inspection import find_overridden_method, get_model_optimizers, iterate_leaves
from .config import FULL_BATCH, SplitConfig

NONLINEAR_GRADIENT_REASON = "a layer's custom gradient is not linear"

# Spelled as in PER_SAMPLE_LOSSES.
_PER_SAMPLE_METRICS = PER_SAMPLE_LOSSES | {
    *("acc", "accuracy", "binaryaccuracy", "categoricalaccuracy", "sparsecategoricalaccuracy", "ce", "crossentropy"),
    *("topkcategoricalaccuracy", "sparsetopkcategoricalaccuracy", "rootmeansquarederror", "logcosherror", "r2score"),
    *("auc", "precision", "recall", "f1score", "fbetascore", "mean", "precisionatrecall", "recallatprecision"),
    *("truepositives", "truenegatives", "falsepositives", "falsenegatives"),
    *("sensitivityatspecificity", "specificityatsensitivity"),
    *("iou", "meaniou", "binaryiou", "onehotiou", "onehotmeaniou"),
}


class OutputTraits(NamedTuple):
    """What the first batch shows about a model's outputs."""

    has_added_terms: bool  # a layer adds a loss or a metric
    has_vector_per_sample: bool  # every output has the batch axis first, and at least one more axis
    has_nonlinear_gradient: bool  # a custom gradient would treat that of a micro-batch's mean differently
    # Standalone Keras leaves these at their defaults, and compares the actual denominators for each batch.
    output_count: int = 1
    has_mask: bool = False
    is_ragged: bool = False


def find_fallback_reason(
    config: SplitConfig,
    step_name: str,
    output_traits: Optional[OutputTraits],
    verify_weight: Callable[[], Optional[str]],
    runtime_reason: Optional[str] = None,
) -> Optional[str]:
    """Return the fallback reason for a step, once its first batch is known.

    Args:
        config: The arguments of `split_batches`.
        step_name: "train", "test" or "predict".
        output_traits: None if the model has not run.
        verify_weight: Tests `config.weight` on that batch. Returns a fallback reason, or raises if it is wrong.
        runtime_reason: A fallback reason that comes from the framework or from the batch's structure.
    """
    reason = get_static_fallback_reason(config, step_name) or runtime_reason
    if reason:
        return reason
    if config.weight:
        return verify_weight() if config.exact else None
    if find_custom_method(config, step_name):  # with exact=False
        return None
    if output_traits is None:
        return "the first batch is empty"
    return _get_output_fallback_reason(config, output_traits)


def get_static_fallback_reason(config: SplitConfig, step_name: str) -> Optional[str]:
    """Return a fallback reason that the compiled model shows without any data."""
    model = config.model
    if step_name == "predict":
        return "it predicts"
    if step_name == "train" and config.keras.has_train_step and _has_second_optimizer(model):
        return "the model has a second optimizer"

    custom_method = find_custom_method(config, step_name)
    has_unchecked_calls = custom_method and not config.exact and step_name == "train"
    if has_unchecked_calls and config.batch_norm == FULL_BATCH and config.has_trainable_batch_norm():
        return "BatchNormalization needs the full batch"
    if config.exact and not config.weight:
        if custom_method:
            return f"the model has its own {custom_method}"
        for loss in get_compiled_losses(model):
            if not is_listed_builtin(loss, PER_SAMPLE_LOSSES):
                return f"the loss {get_name(loss)} may compare samples"
    if config.exact:
        metric_reason = get_metric_fallback_reason(config, get_compiled_metrics(config))
        if metric_reason:
            return metric_reason

    if any(is_summed(loss) for loss in get_compiled_losses(model)):
        return "the loss is not a mean"
    if config.keras.sums_activity_losses and not custom_method and _has_activity_regularizer(config):
        return "an activity regularizer is a sum"
    return None


def _get_output_fallback_reason(config: SplitConfig, traits: OutputTraits) -> Optional[str]:
    if config.exact and traits.has_added_terms:
        return "a layer adds a loss or a metric"
    if config.exact and traits.has_nonlinear_gradient:
        return NONLINEAR_GRADIENT_REASON
    if config.exact and not traits.has_vector_per_sample:
        return "an output does not have a vector for each sample"

    losses = get_compiled_losses(config.model)
    may_have_mask = traits.has_mask or find_overridden_method(config.model, "compute_mask") is not None
    denominator_depends_on_data = (
        (may_have_mask and config.keras.loss_divides_by_mask)
        or traits.is_ragged
        or any(divides_by_sample_weights(loss) or get_option(loss, "ignore_class") is not None for loss in losses)
    )
    if denominator_depends_on_data and (traits.output_count > 1 or len(losses) > 1):
        return "its outputs' losses may have different denominators"
    return None


def get_metric_fallback_reason(config: SplitConfig, metrics: Structure) -> Optional[str]:
    loss_class = getattr(config.keras.module.losses, "Loss", ())  # as a metric, it gives one number for each batch
    for metric in iterate_leaves(metrics):
        if metric is None or is_perplexity(metric):
            continue
        if isinstance(metric, loss_class) or not is_listed_builtin(metric, _PER_SAMPLE_METRICS):
            return f"the metric {get_name(metric)} may compare samples"
    return None


def find_custom_method(config: SplitConfig, step_name: str) -> Optional[str]:
    """Return the name of a method of this step that the model overrides, or None."""
    if not config.keras.has_train_step:
        return None
    other_names = () if step_name == "predict" else ("compute_loss", "compute_metrics")
    return find_overridden_method(config.model, step_name + "_step", *other_names)


def get_compiled_losses(model: Model) -> List[object]:
    return [loss for loss in iterate_leaves(getattr(model, "loss", None)) if loss is not None]


def get_compiled_metrics(config: SplitConfig) -> Structure:
    """Return the metric arguments of `compile`. They have no public name, and Keras may convert them only later."""
    model = config.model
    if config.keras.has_train_step:
        containers = [vars(model).get(name) for name in ("_compile_metrics", "compiled_metrics")]
        return [
            (container._user_metrics, container._user_weighted_metrics)
            for container in containers
            if container is not None
        ]
    arguments = [
        getattr(model, "_compile_" + name, None) or vars(model).get(name) for name in ("metrics", "weighted_metrics")
    ]
    # On standalone Keras, users also append their own tensors to the logs.
    logged_names = model.metrics_names[count_reported_losses(model) :]
    return arguments + [name for name in logged_names if not _is_logged_name_of_listed_metric(name)]


def count_reported_losses(model: Model) -> int:
    """Return how many of a standalone model's logged values are losses: the total, and one for each of its outputs."""
    return 1 + len(model._feed_output_names) if len(model.outputs) > 1 else 1


def is_perplexity(metric: Metric) -> bool:
    metric_class = type(metric)
    return metric_class.__name__ == "Perplexity" and metric_class.__module__.startswith(("keras_hub.", "keras_nlp."))


def _is_logged_name_of_listed_metric(name: str) -> bool:
    """In the logs, a metric's name may have a prefix and a number."""
    return name.replace("_", "").rstrip("0123456789").endswith(tuple(_PER_SAMPLE_METRICS))


def _has_second_optimizer(model: Model) -> bool:
    optimizer_ids = [id(optimizer) for optimizer in get_model_optimizers(model)]
    return optimizer_ids != [id(getattr(model, "optimizer", None))]


def _has_activity_regularizer(config: SplitConfig) -> bool:
    return any(getattr(layer, "activity_regularizer", None) for layer in config.get_layers())


def get_strategy_note(config: SplitConfig, fallback_reason: Optional[str]) -> str:
    """Return a sentence for an error message, if the user has asked for a single pass."""
    return f"(A single pass was not possible because {fallback_reason}.)" if config.weight else ""
