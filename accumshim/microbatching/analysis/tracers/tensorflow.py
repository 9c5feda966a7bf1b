"""Traces a forward pass on TensorFlow 2."""

import contextlib
from typing import Any, List

import tensorflow as tf

from ....framework_types import Tensor
from ....ops.tensorflow.compat import create_spec
from ....utils.patching import patch_functions, skip_autograph
from ...runners.base import MicroBatchRunner, Results
from ...runners.tensorflow import stateless_random
from ..trace import OpKind, Trace, TraceRequest
from .tensorflow_graph import GraphReader, create_value


def trace_forward_pass(runner: MicroBatchRunner, request: TraceRequest) -> Trace:
    forward, samples, batch_size, variables = request.forward, request.samples, request.batch_size, request.variables
    input_tensors: List[Tensor] = []
    results: Results = {}

    def run_forward_pass(*inputs: Tensor) -> None:
        input_tensors[:] = tf.nest.flatten(inputs, expand_composites=True)
        with contextlib.ExitStack() as stack:
            # A random op that remains stateful is one that gradient caching cannot replay.
            stack.enter_context(stateless_random.use_stateless_random(tf.constant([0, 0], tf.int64)))
            for name in ("silu", "swish"):
                if hasattr(tf.nn, name):
                    stack.enter_context(patch_functions(tf.nn, **{name: _compute_silu}))
            results.update({key: tf.convert_to_tensor(value) for key, value in forward(list(inputs)).items()})

    specs = [create_spec(tensor, [batch_size, *tensor.shape[1:]]) for tensor in samples]
    graph = tf.function(skip_autograph(run_forward_pass)).get_concrete_function(*specs).graph

    trace = Trace(batch_size)
    arguments = {tensor.name: trace.add_source(OpKind.INPUT, create_value(tensor)) for tensor in input_tensors}
    reader = GraphReader(trace)
    values = reader.read(graph.get_operations(), graph, arguments)
    trace.results = {key: values[tensor.name] for key, tensor in results.items()}

    trace.captured_tensors = [tensor for tensor, _ in graph.captures if tensor.dtype.is_floating]
    assigned_ids = {id(handle) for handle, tensor in graph.captures if values[tensor.name] in reader.assigned_values}
    trace.assigned_variables = [
        variable for variable in variables if id(runner.dry_runner.get_local_variable(variable).handle) in assigned_ids
    ]
    return trace


def _compute_silu(_: object, features: Tensor, beta: Tensor = 1.0, **options: Any) -> Tensor:
    """TensorFlow's own has a custom gradient, which would need the differential test, only to save memory."""
    features = tf.convert_to_tensor(features)
    return features * tf.sigmoid(tf.cast(beta, features.dtype) * features)
