"""The two strategies that compute a batch's reported values and accumulate its gradients."""

from typing import List, NamedTuple, Optional, Sequence

import numpy as np
import tensorflow as tf

from ....core.buffers import GradientBuffers
from ....framework_types import Array, Metric, SideEffects, Tensor, Variable
from ....ops import get_buffer_ops
from ....ops.tensorflow import tracing
from ....ops.tensorflow.gradients import is_sparse
from ...config import SplitConfig
from ...slicing import MicroBatchSlice
from .forward_subgraph import Feeds, ForwardSubgraph, get_batch_size, select_samples
from .graph_copy import FunctionFactory, KerasFunction, create_function_with_feeds
from .loss_weights import LossWeightCalculator, MicroBatchWeights


class PassResult(NamedTuple):
    reported_values: List[Array]  # the batch's value for each of `StepGraph.outputs`
    moments: List[List[Array]]  # for each micro-batch, the values of `StepGraph.moments`


class StepGraph(NamedTuple):
    """The parts of the function that Keras would run for a batch."""

    inputs: List[Tensor]
    outputs: List[Tensor]  # the total loss, followed by the other reported values
    loss_updates: List[SideEffects]  # of the metrics and the head
    micro_batch_updates: List[SideEffects]  # the updates of layer state that run for each micro-batch
    moments: List[Tensor]  # of the BatchNormalization layers
    buffers: Optional[GradientBuffers]  # None unless training
    create_function: FunctionFactory  # `K.function`, with the options of `compile`

    @property
    def variables(self) -> List[Variable]:
        """The model variables that are trained."""
        if self.buffers is None:
            return []
        return [entry.variable for entry in self.buffers.entries]

    def create_accumulation_ops(
        self, gradients: Sequence[Optional[Tensor]], weight: Tensor, weight_scale: float = 1.0
    ) -> List[Tensor]:
        """Return ops that add `weight * gradients` to the buffers, and `weight * weight_scale` to the total weight."""
        if self.buffers is None:
            return []
        gradients_by_buffers = {
            entry: gradient for entry, gradient in zip(self.buffers.entries, gradients) if gradient is not None
        }
        buffer_ops = get_buffer_ops("tensorflow")
        additions = buffer_ops.accumulate(self.buffers, gradients_by_buffers, weight, weight_scale=weight_scale)
        return [tracing.group_as_tensor(additions)]


def _validate_gradients(variables: Sequence[Variable], *gradient_lists: Sequence[Optional[Tensor]]) -> None:
    """Raise a ValueError if a variable's gradient is None in all of `gradient_lists`."""
    for variable, *gradients in zip(variables, *gradient_lists):
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                f"The loss has `None` for gradient with respect to the variable {variable.name}. "
                "Set trainable=False on its layer."
            )


class _MeanMetric(NamedTuple):
    reported_index: int
    metric: Metric


def _find_mean_metrics(config: SplitConfig) -> List[_MeanMetric]:
    """Return the metrics that store a running total and a count, which exist from Keras 2.3 on."""
    if not hasattr(config.model, "_get_training_eval_metrics"):
        return []
    return [
        _MeanMetric(reported_index, metric)
        for reported_index, metric in enumerate(config.model._get_training_eval_metrics(), 1)
        if isinstance(metric, config.keras.module.metrics.Mean)
    ]


class GraphSinglePass:
    """Runs Keras' complete step on each micro-batch, and accumulates the gradients with that micro-batch's weight."""

    def __init__(self, config: SplitConfig, graph: StepGraph, calculator: LossWeightCalculator) -> None:
        backend = config.keras.module.backend
        self._backend = backend
        self._reported_count = len(graph.outputs)
        self._mean_metrics = _find_mean_metrics(config)

        weight = backend.placeholder((), dtype=None if graph.buffers is None else graph.buffers.weight_dtype)
        loss_factor = backend.placeholder((), dtype=backend.dtype(config.model.total_loss))
        loss = calculator.create_loss(loss_factor)
        gradients = tf.gradients(loss, graph.variables) if graph.variables else []
        _validate_gradients(graph.variables, gradients)
        self._run_micro_batch = graph.create_function(
            [*graph.inputs, weight, loss_factor],
            [loss, *graph.outputs[1:], *graph.moments],
            graph.loss_updates + graph.micro_batch_updates + graph.create_accumulation_ops(gradients, weight),
        )

    def __call__(self, micro_batch_feeds: Sequence[Feeds], weights: MicroBatchWeights) -> PassResult:
        values_per_micro_batch = []
        metric_states = [self._read_metric_states()]
        for feeds, weight in zip(micro_batch_feeds, weights.loss_weights):
            values_per_micro_batch.append(self._run_micro_batch([*feeds, weight, weights.loss_factor]))
            metric_states.append(self._read_metric_states())
        reported_values = [
            weights.combine_values(index, [values[index] for values in values_per_micro_batch])
            for index in range(self._reported_count)
        ]
        self._correct_mean_metrics(np.array(metric_states), weights, reported_values)
        return PassResult(reported_values, [values[self._reported_count :] for values in values_per_micro_batch])

    def _read_metric_states(self) -> Array:
        """Return the total and the count of each mean metric, with shape (metrics, 2)."""
        variables = [variable for _, metric in self._mean_metrics for variable in (metric.total, metric.count)]
        return np.reshape(self._backend.batch_get_value(variables), (-1, 2))

    def _correct_mean_metrics(
        self, metric_states: Array, weights: MicroBatchWeights, reported_values: List[Array]
    ) -> None:
        """Correct the metrics that have counted each micro-batch's scalar as if it were that of a full batch.

        Args:
            metric_states: The result of `_read_metric_states` before the batch and after each micro-batch.
            weights: The weights of the micro-batches.
            reported_values: The batch's reported values, which are corrected in place.
        """
        for metric_index, (reported_index, metric) in enumerate(self._mean_metrics):
            initial_total, initial_count = metric_states[0, metric_index]
            total_increments, count_increments = np.diff(metric_states[:, metric_index], axis=0).T
            has_counted_micro_batches = len(count_increments) > 1 and (count_increments == 1).all()
            if has_counted_micro_batches and weights.counts_batches(reported_index):
                total = initial_total + weights.compute_mean(reported_index, total_increments)
                count = initial_count + 1
                self._backend.batch_set_value([(metric.total, total), (metric.count, count)])
                reported_values[reported_index] = total / count


class GraphGradientCache:
    """Runs the step with gradient caching, in three stages.

    1. The forward subgraph runs on each micro-batch, and its results are concatenated.
    2. The rest of the graph is fed those results. It computes the reported values and the results' gradients.
    3. The subgraph runs on each micro-batch again, and backpropagates that micro-batch's slice of those gradients.
    """

    def __init__(self, graph: StepGraph, subgraph: ForwardSubgraph) -> None:
        self._subgraph = subgraph
        self._reported_count = len(graph.outputs)
        # A copy of the global generator follows the user's seed, and does not change how Keras shuffles.
        self._seed_generator = np.random.RandomState()
        self._seed_generator.set_state(np.random.get_state())
        variables = graph.variables

        forward_outputs = subgraph.results + graph.moments
        if variables:
            forward_outputs = subgraph.make_repeatable(forward_outputs)
        self._run_forward: KerasFunction = lambda feeds: []
        if forward_outputs:  # otherwise the head is the entire network
            self._run_forward = graph.create_function(graph.inputs, forward_outputs, graph.micro_batch_updates)

        self._differentiated_results: List[Tensor] = []
        result_gradients = []
        direct_gradients = []  # those that do not pass through the subgraph, such as the regularizers'
        if variables:
            float_results = [result for result in subgraph.results if result.dtype.is_floating]
            gradients = tf.gradients(graph.outputs[0], float_results + variables, stop_gradients=float_results)
            direct_gradients = gradients[len(float_results) :]
            for result, gradient in zip(float_results, gradients):
                if gradient is not None:
                    self._differentiated_results.append(result)
                    result_gradients.append(tf.convert_to_tensor(gradient))
        loss_updates = graph.loss_updates + graph.create_accumulation_ops(direct_gradients, weight=1.0)
        loss_outputs = [tf.identity(output) for output in graph.outputs] + result_gradients
        self._run_loss = create_function_with_feeds(
            graph.create_function, graph.inputs, subgraph.results, loss_outputs, loss_updates
        )

        self._run_backward: Optional[KerasFunction] = None
        subgraph_gradients = [None] * len(variables)
        if self._differentiated_results:
            placeholders = [
                subgraph.backend.placeholder(dtype=result.dtype.name, ndim=result.shape.ndims)
                for result in self._differentiated_results
            ]
            subgraph_gradients = tf.gradients(self._differentiated_results, variables, placeholders)
            repeatable_gradients = self._make_gradients_repeatable(subgraph_gradients)
            # The second stage has already added the batch's weight of 1 to the total.
            additions = graph.create_accumulation_ops(repeatable_gradients, weight=1.0, weight_scale=0.0)
            self._run_backward = graph.create_function(graph.inputs + placeholders, additions, [])
        _validate_gradients(variables, direct_gradients, subgraph_gradients)

    def _make_gradients_repeatable(self, gradients: Sequence[Optional[Tensor]]) -> List[Optional[Tensor]]:
        """Apply `make_repeatable` to gradients that may be sparse or None."""
        tensors = []
        for gradient in gradients:
            if gradient is not None:
                tensors += [gradient.values, gradient.indices] if is_sparse(gradient) else [gradient]
        copies = iter(self._subgraph.make_repeatable(tensors))

        repeatable_gradients: List[Optional[Tensor]] = []
        for gradient in gradients:
            if gradient is None:
                repeatable_gradients.append(None)
            elif is_sparse(gradient):
                repeatable_gradients.append(tf.IndexedSlices(values=next(copies), indices=next(copies)))
            else:
                repeatable_gradients.append(next(copies))
        return repeatable_gradients

    def __call__(self, feeds: Feeds, micro_batches: List[MicroBatchSlice]) -> PassResult:
        subgraph = self._subgraph
        result_count = len(subgraph.results)
        seeds = self._seed_generator.randint(2**31, size=len(micro_batches))

        values_per_micro_batch = []
        for micro_batch, seed in zip(micro_batches, seeds):
            subgraph.set_seed(seed)
            values_per_micro_batch.append(self._run_forward(select_samples(feeds, micro_batch)))
        moments = [values[result_count:] for values in values_per_micro_batch]
        results = subgraph.concatenate_results(
            [values[:result_count] for values in values_per_micro_batch], micro_batches
        )
        del values_per_micro_batch  # frees a second copy of the results

        loss_values = self._run_loss([*feeds, *results])
        result_gradients = loss_values[self._reported_count :]

        if self._run_backward is not None:
            batch_size = get_batch_size(feeds)
            for micro_batch, seed in zip(micro_batches, seeds):
                gradient_slices = [
                    subgraph.slice_gradient(gradient, result, micro_batch, batch_size)
                    for gradient, result in zip(result_gradients, self._differentiated_results)
                ]
                subgraph.set_seed(seed)
                self._run_backward([*select_samples(feeds, micro_batch), *gradient_slices])
        return PassResult(loss_values[: self._reported_count], moments)
