"""Traces and runs the forward subgraph of a standalone model, for the checks."""

import contextlib
import math
from typing import Dict, Iterator, List, Optional

import numpy as np
import tensorflow as tf

from ....framework_types import Variable
from ....ops import get_buffer_ops
from ....ops.tensorflow.compat import is_out_of_memory_error
from ...analysis.differential_test import Arrays, create_test_loss, perturb_weight, project_gradients
from ...analysis.independence import NetworkProbe, ProbeRun
from ...analysis.trace import OpKind, Trace
from ...analysis.tracers.tensorflow_graph import GraphReader, create_value
from ...config import SplitConfig
from . import graph_traversal
from .forward_subgraph import Feeds, ForwardSubgraph, ProbeFunction, get_batch_size, has_batch_axis, select_samples
from .graph_copy import import_with_static_inputs

_GRADIENT_NAME = "gradient"


class SubgraphProbe(NetworkProbe):
    """Call `set_samples` before each use. The functions that it adds to the graph serve all later samples."""

    def __init__(self, config: SplitConfig, subgraph: ForwardSubgraph, is_differentiated: bool) -> None:
        self.layers = config.get_layers()
        self._model = config.model
        self._backend = config.keras.module.backend
        self._subgraph = subgraph
        self._is_differentiated = is_differentiated
        self._functions: Dict[bool, ProbeFunction] = {}  # by whether they return a gradient
        self._results = subgraph.results

    def set_samples(self, probe_feeds: Feeds, batch_size: int) -> None:
        self.batch_size = batch_size
        self.sample_count = get_batch_size(probe_feeds)
        self.is_stochastic = self._subgraph.is_stochastic
        self._probe_feeds = probe_feeds
        if self._results is not self._subgraph.results:  # the head has grown
            self._results = self._subgraph.results
            self._functions = {}

    def trace(self, batch_size: int, max_op_count: float = math.inf) -> Trace:
        subgraph = self._subgraph
        trace = Trace(batch_size)
        if not subgraph.results:
            return trace
        ops = graph_traversal.find_upstream_ops(graph_traversal.get_ops(subgraph.results))
        graph = import_with_static_inputs(ops, subgraph.inputs, self._probe_feeds, batch_size)

        input_names = {op.name for op in graph_traversal.get_ops(subgraph.inputs)}
        placeholders = [op for op in graph.get_operations() if op.name in input_names and op.type != "Const"]
        arguments = {
            op.outputs[0].name: trace.add_source(OpKind.INPUT, create_value(op.outputs[0])) for op in placeholders
        }
        values = GraphReader(trace, subgraph.computes_batch_statistics).read(graph.get_operations(), graph, arguments)
        trace.results = {result.name: values[result.name] for result in subgraph.results}
        return trace

    def find_stateful_layer(self, assigned_variables: List[Variable]) -> Optional[str]:
        state_ops = self._subgraph.state_ops
        return self._subgraph.find_layer_name(state_ops) if state_ops else None

    @contextlib.contextmanager
    def perturb_weights(self) -> Iterator[None]:
        old_values, new_values = [], []
        for weight in self._model.weights:
            value = self._backend.get_value(weight)
            new_value = perturb_weight(np.asarray(value))
            if new_value is not None:
                old_values.append((weight, value))
                new_values.append((weight, new_value))
        self._backend.batch_set_value(new_values)
        try:
            yield
        finally:
            self._backend.batch_set_value(old_values)

    def needs_gradient_test(self, has_custom_gradient: bool) -> bool:
        # A backward pass would stay in the model's graph, and without a custom gradient it follows from the outputs.
        return self._is_differentiated and has_custom_gradient

    def is_out_of_memory_error(self, error: Exception) -> bool:
        return is_out_of_memory_error(error)

    def run_samples(self, indices: List[int], gradient_scale: Optional[float]) -> ProbeRun:
        has_gradient = gradient_scale is not None
        if has_gradient not in self._functions:
            self._functions[has_gradient] = self._create_function(has_gradient)
        feeds = select_samples(self._probe_feeds, indices)
        values = self._functions[has_gradient]([*feeds, gradient_scale] if has_gradient else feeds)
        names = [*(result.name for result in self._subgraph.results), _GRADIENT_NAME]
        results: Arrays = dict(zip(names, map(np.asarray, values)))
        gradient = results.pop(_GRADIENT_NAME, None)
        return ProbeRun(results, gradient)

    def run_in_inference_mode(self, indices: List[int]) -> Optional[Arrays]:
        # The learning phase is the only feed without a batch axis.
        feeds = [feed if has_batch_axis(feed) else 0 for feed in select_samples(self._probe_feeds, indices)]
        if False not in self._functions:
            self._functions[False] = self._create_function(has_gradient=False)
        names = [result.name for result in self._subgraph.results]
        first, second = (dict(zip(names, map(np.asarray, self._functions[False](feeds, seed)))) for seed in (0, 1))
        return first if all(np.array_equal(first[name], second[name]) for name in names) else None

    def _create_function(self, has_gradient: bool) -> ProbeFunction:
        results = self._subgraph.results
        if not has_gradient:
            return self._subgraph.create_probe_function(results)
        ops = get_buffer_ops("tensorflow").ops
        with results[0].graph.as_default():
            scale = self._backend.placeholder((), dtype="float32")
            loss = create_test_loss(ops, results) * scale
            projection = project_gradients(ops, tf.gradients(loss, self._model.trainable_weights))
        return self._subgraph.create_probe_function(results if projection is None else [*results, projection], [scale])
