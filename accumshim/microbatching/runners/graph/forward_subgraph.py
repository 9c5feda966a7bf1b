"""The part of a graph that runs for each micro-batch, and the tensors that it passes to the part that runs once."""

from typing import Callable, Iterable, List, Sequence, Set, Tuple, Union

import numpy as np
import tensorflow as tf

from ....framework_types import Array, Layer, Operation, Tensor
from ....utils.model_inspection import filter_batch_norm_layers
from ... import errors
from ...analysis.differential_test import OutputLayout, select_probe_indices
from ...analysis.independence import NetworkAnalysis, validate_additive
from ...config import SplitConfig
from ...slicing import MicroBatchSlice
from . import graph_traversal
from .batch_norm import find_statistics_ops
from .graph_copy import SeededGraphCopy, can_replay, get_random_op_types

Feeds = Sequence[Array]  # the values of a Keras function's inputs: arrays, SciPy matrices and the learning phase
ProbeFunction = Callable[..., List[Array]]  # takes feeds, and optionally a seed


def _is_sparse_matrix(feed: Array) -> bool:
    return hasattr(feed, "tocsr")


def has_batch_axis(feed: Array) -> bool:
    return bool(np.ndim(feed)) or _is_sparse_matrix(feed)


def get_batch_size(feeds: Feeds) -> int:
    are_values = all(np.isscalar(feed) or isinstance(feed, np.ndarray) or _is_sparse_matrix(feed) for feed in feeds)
    if not feeds or not are_values:
        raise errors.SplitError(
            "split_batches cannot split input tensors that are part of the graph. Pass arrays or a generator to `fit`."
        )
    batch_sizes = sorted({feed.shape[0] for feed in feeds if has_batch_axis(feed)})
    if len(batch_sizes) > 1:
        raise errors.SplitError(errors.describe_batch_size_mismatch(batch_sizes))
    return int(batch_sizes[0])


def select_samples(feeds: Feeds, samples: Union[MicroBatchSlice, List[int]]) -> List[Array]:
    """Return the feeds for a micro-batch, or for a list of sample indices."""
    index = slice(samples.start, samples.start + samples.size) if isinstance(samples, MicroBatchSlice) else samples
    selected_feeds = []
    for feed in feeds:
        if _is_sparse_matrix(feed):
            feed = feed.tocsr()
        selected_feeds.append(feed[index] if has_batch_axis(feed) else feed)
    return selected_feeds


def select_probe_samples(feeds: Feeds) -> List[Array]:
    dense_arrays = [feed for feed in feeds if isinstance(feed, np.ndarray) and feed.ndim]
    return select_samples(feeds, select_probe_indices(dense_arrays, get_batch_size(feeds)))


def _filter_tensors(values: Sequence[object]) -> List[Tensor]:
    return [value for value in values if isinstance(value, tf.Tensor)]


class ForwardSubgraph:
    """The ops between a model's inputs and its losses and metrics.

    Args:
        config: The arguments of `split_batches`.
        inputs: The inputs of the Keras function.
        batch_fetches: The tensors and updates that are computed once, for the full batch.

    Attributes:
        batch_dependent_ops: All ops of the graph whose values differ between micro-batches.
        ops: Those of them that the model's outputs and added losses need, without `head_ops`.
        head_ops: Those that run once, with the loss, because they need the full batch.
        state_ops: The ops among what those need that assign a variable.
        results: The tensors of `ops` that `batch_fetches` need.
        analysis: How `results` combine over the micro-batches, once the checks have run.
    """

    def __init__(self, config: SplitConfig, inputs: List[Tensor], batch_fetches: List[Tensor]) -> None:
        model = config.model
        self.backend = config.keras.module.backend
        self._config = config
        self.inputs = inputs

        input_ops = graph_traversal.get_ops(model._feed_inputs)
        forward_outputs = [*model.outputs, *_filter_tensors(model.losses)]
        forward_ops = graph_traversal.find_upstream_ops(graph_traversal.get_ops(forward_outputs))
        self._random_ops = [op for op in forward_ops if op.op_def.is_stateful and get_random_op_types(op)]
        self.state_ops = [op for op in forward_ops if op.type.startswith(("Assign", "Scatter", "ResourceScatter"))]
        self.batch_dependent_ops = graph_traversal.find_downstream_ops(input_ops + self._random_ops)
        self.ops = (forward_ops & self.batch_dependent_ops) - set(input_ops)
        self.head_ops: Set[Operation] = set()
        self._input_dependent_ops = graph_traversal.find_downstream_ops(input_ops)
        self._batch_fetches = batch_fetches
        self.results = self._find_results(self.ops)
        self.analysis = NetworkAnalysis({}, {}, {})

        layers = config.get_layers()
        self._batch_norm_layers = filter_batch_norm_layers(layers, config.keras)
        # TimeDistributed runs its layer under its own name scope.
        wrappers = [layer for layer in layers if getattr(layer, "layer", None) in self._batch_norm_layers]
        self._batch_norm_scopes = self._batch_norm_layers + wrappers
        self._statistics_ops = [
            find_statistics_ops(layer, self.batch_dependent_ops) for layer in self._batch_norm_layers
        ]
        self._statistics_op_names = {op.name for ops in self._statistics_ops for op in ops}
        self._seeded_copy = SeededGraphCopy(self.backend, inputs)

    def _find_results(self, ops: Set[Operation]) -> List[Tensor]:
        """Return the tensors of `ops` that the ops after them read."""
        fetched_ops = graph_traversal.get_ops(self._batch_fetches)
        later_ops = graph_traversal.find_upstream_ops(fetched_ops, ops.__contains__) - ops
        later_inputs = [tensor for op in graph_traversal.sort_by_creation(later_ops) for tensor in op.inputs]
        candidates = _filter_tensors(self._batch_fetches) + later_inputs
        return list({tensor.name: tensor for tensor in candidates if tensor.op in ops}.values())

    def find_head_ops(self, start_ops: Iterable[Operation]) -> Set[Operation]:
        """Return what `head_ops` would be if they included `start_ops`."""
        head_ops = set(self.head_ops)
        new_ops = set(start_ops)
        while new_ops:
            head_ops |= graph_traversal.find_downstream_ops(new_ops) & self.ops
            # The head draws its own noise, which must not be averaged over the micro-batches.
            result_ops = graph_traversal.get_ops(self._find_results(self.ops - head_ops))
            new_ops = set(result_ops) - self._input_dependent_ops
        return head_ops

    def set_head(self, head_ops: Set[Operation]) -> None:
        """The checks must run again afterwards."""
        self.head_ops = head_ops
        self.ops -= head_ops
        self.results = self._find_results(self.ops)
        self._random_ops = [op for op in self._random_ops if op not in head_ops]

    def reads_head(self, update: Tensor) -> bool:
        return not self.head_ops.isdisjoint(graph_traversal.find_upstream_ops(graph_traversal.get_ops([update])))

    @property
    def is_stochastic(self) -> bool:
        return bool(self._random_ops)

    @property
    def has_batch_norm(self) -> bool:
        return any(self._statistics_ops)

    @property
    def has_micro_batch_norm(self) -> bool:
        return any(ops - self.head_ops for ops in self._statistics_ops)

    def reads_batch(self, update: Tensor) -> bool:
        """Return whether an update depends on the inputs, the targets or the sample weights."""
        model = self._config.model
        upstream_ops = graph_traversal.find_upstream_ops(graph_traversal.get_ops([update]))
        target_ops = graph_traversal.get_ops([*model._feed_targets, *model._feed_sample_weights])
        return not (upstream_ops.isdisjoint(self.batch_dependent_ops) and upstream_ops.isdisjoint(target_ops))

    def computes_batch_statistics(self, op: Operation) -> bool:
        """Return whether `op` or its original is one with which a BatchNormalization layer reduces the batch."""
        return op.name in self._statistics_op_names

    def _is_in_batch_norm(self, op: Operation) -> bool:
        return any(graph_traversal.is_in_layer_scope(op, layer) for layer in self._batch_norm_scopes)

    def find_layer_name(self, ops: Sequence[Operation]) -> str:
        """Return the name of the innermost layer that has created one of `ops`."""
        for layer in reversed(self._config.get_layers()):
            if any(graph_traversal.is_in_layer_scope(op, layer) for op in ops):
                return str(layer.name)
        return str(self._config.model.name)

    def validate_replay(self) -> None:
        unsupported_ops = [op for op in self._random_ops if not can_replay(op)]
        if unsupported_ops and self._config.exact:
            raise errors.create_rng_replay_error(self.find_layer_name(unsupported_ops), allows_inexact=True)

    def make_repeatable(self, tensors: List[Tensor]) -> List[Tensor]:
        """Return copies of `tensors` that draw the same random numbers after the same call of `set_seed`."""
        self.validate_replay()
        return self._seeded_copy.copy_tensors(tensors) if self.is_stochastic and tensors else tensors

    def set_seed(self, seed: int) -> None:
        if self.is_stochastic:
            self._seeded_copy.set_seed(seed)

    def create_probe_function(self, fetches: List[Tensor], extra_inputs: Sequence[Tensor] = ()) -> ProbeFunction:
        """Return a function that computes `fetches` with a fixed seed, and without statistics of the batch."""
        with fetches[0].graph.as_default():
            if self.is_stochastic or self._batch_norm_layers:
                fetches = self._seeded_copy.copy_tensors(
                    fetches, self._is_in_batch_norm, self.computes_batch_statistics
                )
            function = self.backend.function([*self.inputs, *extra_inputs], fetches)

        def run_with_fixed_seed(feeds: Feeds, seed: int = 0) -> List[Array]:
            self.set_seed(seed)
            return list(function(feeds))

        return run_with_fixed_seed

    def validate_results(self, strategy_note: str = "") -> None:
        """Raise a SplitError if the micro-batches' `results` cannot be combined into the full batch's."""

        def locate_result(name: str) -> Tuple[str, str]:
            ops = [result.op for result in self.results if result.name == name]
            return f"tensor {name}", self.find_layer_name(ops)

        validate_additive(self._config, self.analysis, locate_result, strategy_note)

    def find_pointwise_batch_norms(self) -> List[Layer]:
        """Return the BatchNormalization layers that normalize one value for each sample and channel.

        In training, standalone Keras normalizes over the micro-batch even if the layer is frozen.
        """
        layers = []
        for layer, statistics_ops in zip(self._batch_norm_layers, self._statistics_ops):
            if not self.ops.isdisjoint(statistics_ops) and layer._inbound_nodes:
                shape = list(layer.get_input_shape_at(0))
                shape[0] = shape[layer.axis] = 1
                if set(shape) == {1}:
                    layers.append(layer)
        return layers

    def get_layout(self, result: Tensor) -> OutputLayout:
        return self.analysis.layouts.get(result.name, OutputLayout())

    def concatenate_results(
        self, values_per_micro_batch: Sequence[Sequence[Array]], micro_batches: Sequence[MicroBatchSlice]
    ) -> List[Array]:
        """Return the full batch's `results`. Each micro-batch's list of values starts with its own."""
        batch_values = []
        for result, values in zip(self.results, zip(*values_per_micro_batch)):
            layout = self.get_layout(result)
            if layout.batch_axis is not None:
                batch_values.append(np.concatenate(values, layout.batch_axis))
            elif layout.is_summed:
                batch_values.append(np.sum(values, 0))
            else:
                batch_values.append(np.average(values, 0, [micro_batch.size or 1 for micro_batch in micro_batches]))
        return batch_values

    def slice_gradient(self, gradient: Array, result: Tensor, micro_batch: MicroBatchSlice, batch_size: int) -> Array:
        """Return one micro-batch's part of the gradient of a full-batch result."""
        layout = self.get_layout(result)
        if layout.batch_axis is not None:
            leading_axes = (slice(None),) * layout.batch_axis
            return gradient[(*leading_axes, slice(micro_batch.start, micro_batch.start + micro_batch.size))]
        return gradient if layout.is_summed else gradient * (micro_batch.size / max(batch_size, 1))
