"""For the single-pass strategy: computes each micro-batch's weight in the loss and in each reported value.

The reported values are the results of Keras' train or test function: the total loss, each output's loss if there are
several outputs, and the metrics.
"""

from typing import Dict, List, NamedTuple, Optional, Sequence

import numpy as np

from ....framework_types import Array, Tensor
from ....validation import validate_weight
from ...config import SplitConfig
from ...strategy import count_reported_losses
from .forward_subgraph import Feeds
from .graph_copy import KerasFunction


class MicroBatchWeights(NamedTuple):
    """The weights of one batch. Each array has one element for each micro-batch."""

    loss_weights: Array  # these sum to 1, unless all are 0
    loss_factor: float  # multiplies the compiled loss
    reported_weights: List[Array]  # for each reported value
    is_stateful: List[bool]  # for each reported value, whether its metric has already combined the micro-batches
    has_single_samples: bool  # every micro-batch has one sample
    reported_loss_count: int

    def combine_values(self, reported_index: int, values: Sequence[Array]) -> Array:
        """Return one reported value for the batch, given its value after each micro-batch."""
        if self.is_stateful[reported_index]:
            return values[-1]
        return self.compute_mean(reported_index, values)

    def compute_mean(self, reported_index: int, values: Sequence[Array]) -> Array:
        weights = self.reported_weights[reported_index]
        # A micro-batch with a weight of zero reports NaN.
        return np.float32(sum(weight * value for weight, value in zip(weights, values) if weight))

    def counts_batches(self, reported_index: int) -> bool:
        """Return whether a metric whose count grew by 1 for each micro-batch counts batches, as opposed to samples."""
        return reported_index < self.reported_loss_count or not self.has_single_samples


class _OutputFractions(NamedTuple):
    """What Keras 2.2 divides one output's loss by. Each array has one element for each micro-batch."""

    unmasked: Array  # the fraction of the values that are not masked
    nonzero_weight: Array  # the fraction of the sample weights that are not zero


def create_weight_tensor(config: SplitConfig) -> Tensor:
    """Call the user's `weight` function on the model's placeholders."""
    model = config.model
    placeholder_lists = (model._feed_inputs, model._feed_targets, model._feed_sample_weights)
    micro_batch = [placeholders[0] if len(placeholders) == 1 else placeholders for placeholders in placeholder_lists]
    return config.keras.module.backend.cast(config.compute_weight(micro_batch), "float32")


def _normalize(weights: Array) -> Array:
    return weights / (weights.sum() or 1)


def _compute_term_weights(sample_fractions: Array, denominators: Sequence[Array]) -> Array:
    """Return each micro-batch's weight in a mean over the samples that Keras divides by each of `denominators`.

    Keras 2.2 divides by the mean of each over the batch separately, so the result need not sum to 1.
    """
    ratios = [denominator / ((denominator * sample_fractions).sum() or 1) for denominator in denominators]
    return sample_fractions * np.prod(ratios, axis=0)


class LossWeightCalculator:
    """Computes the `MicroBatchWeights` of each batch.

    Args:
        config: The model and its options.
        inputs: The inputs of Keras' train or test function.
        has_added_losses: Whether layers add losses that depend on the batch. These count as means over the samples.
    """

    def __init__(self, config: SplitConfig, inputs: Sequence[Tensor], has_added_losses: bool) -> None:
        model = config.model
        backend = config.keras.module.backend
        self._config = config
        self._has_added_losses = has_added_losses

        # These lists hold indices into `model.outputs`.
        self._loss_outputs = [
            index for index, name in enumerate(model.output_names) if name in model._feed_output_names
        ]
        # Keras 2.3 divides by neither the unmasked fraction nor the fraction of non-zero sample weights.
        self._divided_outputs = self._loss_outputs if config.keras.loss_counts_nonzero_weights else []
        masks = model.compute_mask(model.inputs, mask=None)
        if not isinstance(masks, list):
            masks = [masks] * len(model.outputs)
        self._masked_outputs = [index for index in self._divided_outputs if masks[index] is not None]

        # The unmasked fraction of each masked output, followed by the result of the user's `weight` function.
        statistics = [backend.mean(backend.cast(masks[index], "float32")) for index in self._masked_outputs]
        if config.weight:
            statistics.append(create_weight_tensor(config))
        self._fetch_statistics: KerasFunction = lambda feeds: []
        if statistics:
            self._fetch_statistics = backend.function(list(inputs), statistics)

    def create_loss(self, loss_factor: Tensor) -> Tensor:
        """Return a loss whose weighted mean over the micro-batches is the model's loss for the batch."""
        model = self._config.model
        compiled_loss = model.total_loss - sum(model.losses)
        return model.total_loss + (loss_factor - 1) * compiled_loss

    def compute_weights(self, micro_batch_feeds: Sequence[Feeds]) -> Optional[MicroBatchWeights]:
        """Return the weights, or None if the terms of the loss need different ones.

        Raises:
            ValueError: If the user's `weight` function returns a negative or non-finite value.
        """
        model = self._config.model
        sample_counts = np.array([feeds[0].shape[0] for feeds in micro_batch_feeds], np.float64)
        sample_fractions = sample_counts / max(sample_counts.sum(), 1)
        statistics = list(np.array([self._fetch_statistics(feeds) for feeds in micro_batch_feeds], np.float64).T)
        output_fractions = self._compute_output_fractions(micro_batch_feeds, statistics[: len(self._masked_outputs)])

        if self._config.weight:
            term_weights = _normalize(np.array([validate_weight(weight) for weight in statistics[-1]]))
        else:
            term_weights = self._compute_common_term_weights(sample_fractions, output_fractions)
        if term_weights is None:
            return None

        loss_weights = _normalize(term_weights)
        loss_count = count_reported_losses(model)
        reported_weights = [loss_weights] + [term_weights] * (loss_count - 1)
        for metric_name in model.metrics_names[loss_count:]:
            denominators = self._get_metric_denominators(metric_name, output_fractions)
            reported_weights.append(_compute_term_weights(sample_fractions, denominators))
        # Keras 2.3 has no such attribute, because all reported values but the total loss are stateful.
        stateful_names = getattr(model, "stateful_metric_names", model.metrics_names[1:])
        return MicroBatchWeights(
            loss_weights=loss_weights,
            loss_factor=term_weights.sum(),
            reported_weights=reported_weights,
            is_stateful=[name in stateful_names for name in model.metrics_names],
            has_single_samples=all(sample_counts == 1),
            reported_loss_count=loss_count,
        )

    def _compute_output_fractions(
        self, micro_batch_feeds: Sequence[Feeds], unmasked_fractions: Sequence[Array]
    ) -> Dict[int, _OutputFractions]:
        """Return the fractions of each output whose loss Keras divides by them, by the output's index."""
        model = self._config.model
        unmasked_by_output = dict(zip(self._masked_outputs, unmasked_fractions))
        first_weight_index = len(model._feed_inputs) + len(model._feed_targets)
        output_fractions = {}
        for weight_index, output_index in enumerate(self._divided_outputs, first_weight_index):
            output_fractions[output_index] = _OutputFractions(
                unmasked=unmasked_by_output.get(output_index, np.ones(len(micro_batch_feeds))),
                nonzero_weight=np.array([np.mean(feeds[weight_index] != 0) for feeds in micro_batch_feeds]),
            )
        return output_fractions

    def _compute_common_term_weights(
        self, sample_fractions: Array, output_fractions: Dict[int, _OutputFractions]
    ) -> Optional[Array]:
        """Return the weights that all terms of the loss have, or None if they differ."""
        weights_per_term = [
            _compute_term_weights(sample_fractions, output_fractions.get(index, ())) for index in self._loss_outputs
        ]
        if self._has_added_losses or not weights_per_term:
            weights_per_term.append(sample_fractions)
        first_weights = weights_per_term[0]
        if all(np.allclose(weights, first_weights, atol=1e-6) for weights in weights_per_term):
            return first_weights
        return None

    def _get_metric_denominators(self, metric_name: str, output_fractions: Dict[int, _OutputFractions]) -> List[Array]:
        """Return the fractions that a metric is divided by. With several outputs, its name starts with its output's."""
        model = self._config.model
        matching_outputs = [
            index
            for index in output_fractions
            if len(model.outputs) == 1 or metric_name.startswith(model.output_names[index] + "_")
        ]
        if not matching_outputs:
            return []
        output_index = max(matching_outputs, key=lambda index: len(model.output_names[index]))
        fractions = output_fractions[output_index]
        if "weighted_" in metric_name:
            return [fractions.unmasked, fractions.nonzero_weight]
        return [fractions.unmasked]
