"""Micro-batches on TensorFlow 2: loops inside the compiled step."""

import contextlib
import functools
import inspect
from typing import Any, Callable, ContextManager, Dict, Hashable, Iterator, List, Optional, Sequence, Set, Tuple

import tensorflow as tf
from tensorflow.python.framework import op_callbacks, random_seed

from ....detection import Keras
from ....framework_types import FrameworkObject, Layer, Model, Structure, Tensor, Variable
from ....ops.base import assign_values, read_values
from ....ops.tensorflow import compat, strategies, tracing
from ....ops.tensorflow.tensor_ops import slice_sparse_tensor
from ....utils.model_inspection import iterate_attributes
from ....utils.patching import patch_attributes, patch_functions, propagate_patches
from ...slicing import BatchPartition, MicroBatchSlice, SizeLimits, SliceRun
from ..base import (
    LOGITS,
    VALUE,
    DryRunner,
    ForwardTask,
    LayerState,
    MicroBatchRunner,
    OutputParts,
    Results,
    RunOnReplicas,
    StepFunction,
)
from . import functions, stateless_random, tapes
from .prefetching import TensorFlowFunctionDriver
from .recomputation import LocalVariable, RecomputedBatch, RecomputedMicroBatches

_ACTIVATIONS_BY_OP_TYPE = {"Sigmoid": tf.sigmoid, "Softmax": tf.nn.softmax}
Seeds = Tuple[Optional[int], Optional[int]]  # the graph's and the op's


class TensorFlowDryRunner(DryRunner):
    def run_eagerly(self, action: Callable[[], Any]) -> Any:
        with compat.init_scope():
            return action()

    def run_on_replicas(self, model: Model, action: Callable[[], Any]) -> Any:
        if strategies.is_tpu_strategy(model.distribute_strategy):  # the host runs it, with the first core's variables
            return action()
        results = []
        model.distribute_strategy.run(propagate_patches(lambda: results.append(action())))
        return results[0]

    def preserve_layers(self, layers: List[Layer]) -> ContextManager[object]:
        # tf.keras exports a layer for the shapes of its first call, and a dry run's are more specific than a graph's.
        stack = contextlib.ExitStack()
        for layer in layers:
            if vars(layer).get("_saved_model_inputs_spec", True) is None:
                stack.enter_context(patch_attributes(layer, _saved_model_inputs_spec=None))
        return stack

    def preserve_seeds(self, layers: List[Layer]) -> ContextManager[object]:
        stack = contextlib.ExitStack()
        for layer in layers:
            for attribute in iterate_attributes(layer):
                if type(attribute).__name__ == "RandomGenerator":
                    stack.callback(setattr, attribute, "_seed", attribute._seed)
        return stack

    def get_local_variable(self, variable: Variable) -> Variable:
        return LocalVariable(variable)

    def get_framework_state(self, layers: List[Layer]) -> LayerState:
        values = [value for layer in layers for value in iterate_attributes(layer)]
        # tf.keras wraps a layer's generator in a private class.
        values += [getattr(value, "_generator", None) for value in values if type(value).__name__ == "RandomGenerator"]
        return LayerState([value.state for value in values if isinstance(value, tf.random.Generator)], [])

    def open_name_scope(self, name: str) -> ContextManager[object]:
        scope: ContextManager[object] = tf.name_scope(name)
        return scope

    def create_alias(self, tensor: Tensor) -> Tensor:
        return tf.identity(tensor)

    @contextlib.contextmanager
    def observe_results(self, callback: Callable[[Tensor], None]) -> Iterator[None]:
        results: List[Tensor] = []

        def observe_op(
            op_type: str, inputs: object, attributes: object, outputs: Sequence[Tensor], *_: Any, **__: Any
        ) -> None:
            for tensor in outputs if tf.executing_eagerly() else ():
                if tensor.dtype.is_floating:
                    results.append(tensor)
                    callback(tensor)

        op_callbacks.add_op_callback(observe_op)
        try:
            yield
        finally:
            op_callbacks.remove_op_callback(observe_op)
            # On some Python releases, an eager tensor never frees the tensors in its attributes.
            while results:
                tensor = results.pop()
                tensor._keras_logits = tensor._keras_mask = None

    def fork_rng(self, used_generators: Set[Hashable]) -> ContextManager[object]:
        return stateless_random.use_stateless_random(tf.constant([0, 0], tf.int64), used_generators)

    def use_full_precision(self) -> ContextManager[object]:
        stack = contextlib.ExitStack()
        config = tf.config.experimental
        if hasattr(config, "enable_tensor_float_32_execution"):  # from TF 2.4 on
            stack.callback(config.enable_tensor_float_32_execution, config.tensor_float_32_execution_enabled())
            config.enable_tensor_float_32_execution(False)
        return stack

    def is_out_of_memory_error(self, error: Exception) -> bool:
        return compat.is_out_of_memory_error(error)

    def compute_gradients(
        self, compute_loss: Callable[[], Tuple[Tensor, Results]], variables: List[Variable]
    ) -> Tuple[List[Optional[Tensor]], Results]:
        with tf.GradientTape() as tape:
            loss, results = compute_loss()
        return tape.gradient(loss, [getattr(variable, "_value", variable) for variable in variables]), results


class TensorFlowRunner(MicroBatchRunner):
    tree = tf.nest

    def __init__(self, keras: Keras) -> None:
        super().__init__(keras)
        self.driver = TensorFlowFunctionDriver(self.ops, self.tree)
        self.dry_runner = TensorFlowDryRunner(self.ops)

    def partition_batch(self, batch_size: Tensor, limits: SizeLimits, synchronize: bool = False) -> BatchPartition:
        largest_batch_size = None
        replica_count = strategies.get_replica_count()
        if synchronize and replica_count > 1:
            # An all-reduce can only sum, so each replica contributes its size at its own index.
            replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
            local_sizes = tf.one_hot(replica_id, replica_count) * tf.cast(batch_size, tf.float32)
            [batch_sizes] = strategies.sum_over_replicas([local_sizes])
            largest_batch_size = tf.cast(tf.reduce_max(batch_sizes), tf.int32)
            if tf.executing_eagerly():
                largest_batch_size = int(largest_batch_size)
        return BatchPartition(batch_size, limits, _compute_maximum, largest_batch_size)

    def assert_batch_size(self, batch_size: Tensor, condition: Tensor, message: str) -> Tensor:
        if self.ops.is_concrete(condition):
            return super().assert_batch_size(batch_size, condition, message)
        if tracing.is_in_xla():  # XLA has no assertions
            return batch_size
        with tf.control_dependencies([tf.Assert(condition, [message])]):
            checked_size = tf.identity(batch_size)
        return batch_size if isinstance(batch_size, int) else checked_size

    def slice_batch(self, value: Tensor, micro_batch: MicroBatchSlice) -> Tensor:
        if isinstance(value, tf.SparseTensor):
            return slice_sparse_tensor(value, micro_batch.start, micro_batch.size)
        # Unlike a slice, this has a static length when only the start is a tensor.
        return tf.gather(value, micro_batch.start + tf.range(micro_batch.size))

    def update_slice(self, target: Optional[Tensor], value: Tensor, start: Tensor, batch_size: Tensor) -> Tensor:
        if target is None:
            target = tf.zeros(tf.concat([[batch_size], tf.shape(value)[1:]], 0), value.dtype)
            static_batch_size = batch_size if isinstance(batch_size, int) else None
            target.set_shape(tf.TensorShape([static_batch_size]).concatenate(value.shape[1:]))
        indices = start + tf.range(tf.shape(value)[0])[:, None]
        return tf.ensure_shape(tf.tensor_scatter_nd_update(target, indices, value), target.shape)

    def run_loop(
        self,
        partition: BatchPartition,
        body: Callable[[MicroBatchSlice], None],
        carry: Sequence[Variable],
        first_index: int = 1,
    ) -> None:
        if tf.executing_eagerly():
            super().run_loop(partition, body, carry, first_index)
            return
        if partition.is_static or tracing.is_in_xla():
            runs = partition.get_runs(first_index)
        else:
            runs = [SliceRun(first_index, partition.count, size=None)]
        for loop_index, run in enumerate(runs, 1):
            _build_while_loop(partition, run, loop_index, body, carry)

    def run_across_replicas(self, local_value: Any, run: Callable[[List[Any], RunOnReplicas], None]) -> None:
        if strategies.requires_merge_call():
            # Metrics call `merge_call`, which is not allowed in a loop inside one replica.
            strategies.merge_replicas(local_value, run)
        else:
            super().run_across_replicas(local_value, run)

    def can_recompute(self, model: Model, inputs: List[Tensor]) -> bool:
        handles = [LocalVariable(variable).handle for variable in model.trainable_weights]
        return not tapes.have_tangents([tensor for tensor in inputs if isinstance(tensor, tf.Tensor)] + handles)

    def is_step_tensor(self, value: object) -> bool:
        return isinstance(value, tf.Tensor) and not hasattr(value, "_numpy") and value.shape.rank is not None

    def needs_explicit_gradient(self, tensor: Tensor) -> bool:
        return tapes.is_watched(tensor)

    def run_with_recomputation(self, task: ForwardTask) -> Results:
        forward = RecomputedBatch(self, task) if task.partition is None else RecomputedMicroBatches(self, task)
        results = forward.run_without_gradients()
        return forward.attach_gradients(results) if tapes.may_differentiate() else results

    def decompose_output(self, output: Tensor) -> OutputParts:
        """Keras' crossentropies look for an attribute, or in a graph for the op that produced the output."""
        op = getattr(output, "op", None) if isinstance(output, tf.Tensor) else None  # an eager tensor has none
        has_identity = op is not None and op.type == "Identity"  # TF 2.2 and 2.3 look behind that, and others do not
        while op is not None and op.type == "Identity":
            op = op.inputs[0].op
        activation = None
        tensors = {VALUE: output}
        if op is not None and op.type in _ACTIVATIONS_BY_OP_TYPE:
            activation = _ACTIVATIONS_BY_OP_TYPE[op.type]
            tensors = {VALUE: op.inputs[0]}

        logits = getattr(output, "_keras_logits", None)
        has_logits_attribute = logits is not None
        if has_logits_attribute and logits is not tensors[VALUE]:
            tensors[LOGITS] = logits

        def assemble(parts: Dict[str, Tensor]) -> Tensor:
            result = parts[VALUE]
            if activation is not None:
                result = activation(result)
                if has_identity:
                    result = tf.identity(result)
            if has_logits_attribute:
                result._keras_logits = parts.get(LOGITS, parts[VALUE])
            return result

        return OutputParts(tensors, assemble)

    def get_trace_id(self) -> object:
        return None if tf.executing_eagerly() else compat.v1.get_default_graph()

    def convert_with_autograph(self, method: StepFunction) -> StepFunction:
        return functions.convert_with_autograph(method)

    def patch_layers(self, layers: List[Layer]) -> ContextManager[object]:
        stack = contextlib.ExitStack()
        for layer in layers[1:]:
            layer_class: Any = type(layer)
            if hasattr(layer_class.call, "python_function"):
                call_inlined = functools.partial(_call_inlined, layer_class.call, layer)
                stack.enter_context(patch_functions(layer, call=call_inlined))
        stack.enter_context(tapes.allow_nested_tapes())
        stack.enter_context(functions.inline_grouped_convolutions())
        # TF 2.2 and 2.3 reject an added loss inside any loop, in case it is used outside. Here it never is.
        layer_utils = inspect.unwrap(self.keras.module.layers.Layer.add_loss).__globals__.get("base_layer_utils")
        if hasattr(layer_utils, "check_graph_consistency"):
            stack.enter_context(patch_functions(layer_utils, check_graph_consistency=lambda *args, **kwargs: None))
        return stack


def _build_while_loop(
    partition: BatchPartition,
    run: SliceRun,
    loop_index: int,
    body: Callable[[MicroBatchSlice], None],
    carry: Sequence[Variable],
) -> None:
    def get_distinct_seeds(original: Callable[[Optional[int]], Seeds], op_seed: Optional[int]) -> Seeds:
        """A loop's body is another trace of the step. With the seeds of the first, it would repeat its dropout."""
        graph_seed, op_seed = original(op_seed)
        return (None, None) if graph_seed is None else (graph_seed ^ (0x2545F491 * loop_index), op_seed)

    def run_iteration(index: Tensor, values: List[Tensor]) -> Structure:
        assign_values(carry, values)
        with patch_functions(random_seed, get_seed=get_distinct_seeds):
            body(partition.get_slice(index, run.size))
        return index + 1, read_values(carry)

    # A second derivative goes through the loop, and for that XLA must know how much to store.
    maximum_iterations = _compute_maximum(run.stop_index - run.first_index, 1) if tracing.is_in_xla() else None
    # The loop waits for the earlier micro-batches, and runs one at a time, or their activations would add up.
    initial_values = read_values(carry)
    with tracing.control_dependencies(initial_values):
        first_index = tf.identity(run.first_index)
    _, final_values = tf.while_loop(
        lambda index, _: index < run.stop_index,
        run_iteration,
        (first_index, initial_values),
        parallel_iterations=1,
        maximum_iterations=maximum_iterations,
    )
    assign_values(carry, final_values)


def _compute_maximum(first: Tensor, second: Tensor) -> Tensor:
    return max(first, second) if isinstance(first, int) else tf.maximum(first, second)


def _call_inlined(_function: FrameworkObject, layer: Layer, _: object, *args: Any, **kwargs: Any) -> Structure:
    """Bypass the tf.function around a layer's `call`. Its cached trace could be neither observed nor replayed."""
    return functions.inline_function(_function)(layer, *args, **kwargs)
