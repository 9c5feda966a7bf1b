"""Estimates a step's memory on TensorFlow 2, from its traced graph."""

import contextlib
from typing import Any, Callable, Dict, List, Optional

import tensorflow as tf

from ....core.interfaces import TensorOps
from ....detection import KERAS3
from ....framework_types import Array, Graph, Structure, Tensor, Variable
from ....ops.tensorflow import strategies
from ....ops.tensorflow.compat import create_spec
from ....utils.model_inspection import get_variables, iterate_leaves
from ....utils.patching import propagate_patches, skip_autograph
from ...config import SplitConfig
from ...runners.base import StepFunction
from ...strategy import get_compiled_metrics
from ..memory_estimator import MAX_ALL_REDUCE_VALUE, StateSnapshotter, TracingMemoryEstimator
from ..memory_profile import ZERO_BYTES, MemoryTrace, SymbolicBatchSize
from .graph_def import GraphDefReader
from .tensorflow_devices import get_free_gpu_memory, get_free_tpu_memory

TypeSpec = Any  # a `tf.TypeSpec`


class _TensorFlowSnapshotter(StateSnapshotter):
    def __init__(self, ops: TensorOps) -> None:
        self._ops = ops

    def copy_values(self, variables: List[Variable]) -> List[Tensor]:
        return [tf.identity(variable) for variable in variables]

    def compute_sums(self, variables: List[Variable]) -> List[Tensor]:
        return [tf.reduce_sum(variable) for variable in variables]

    def to_numpy(self, value: Tensor) -> Array:
        return self._ops.to_numpy(value)


class TensorFlowMemoryEstimator(TracingMemoryEstimator):
    def __init__(self, config: SplitConfig, step_name: str, step: StepFunction) -> None:
        super().__init__(config, step_name, step)
        self.snapshotter = _TensorFlowSnapshotter(self.runner.ops)
        self._all_reduce_function: Optional[Callable[[Tensor], Structure]] = None

    def is_multi_process(self) -> bool:
        return bool(self.model.distribute_strategy.num_replicas_in_sync > self._get_local_replica_count())

    def all_reduce_min(self, value: int) -> int:
        strategy = self.model.distribute_strategy
        if self._all_reduce_function is None:
            self._all_reduce_function = tf.function(lambda tensor: strategy.run(_all_reduce_min, args=(tensor,)))
        per_replica_result = self._all_reduce_function(tf.constant(value))
        return int(strategy.experimental_local_results(per_replica_result)[0])

    def _trace_step(self, batch: Structure, batch_size: int, symbolic_size: SymbolicBatchSize) -> MemoryTrace:
        ops = self.runner.ops
        layers = self.config.get_layers()
        tensors = [ops.convert_to_tensor(value) for value in tf.nest.flatten(batch) if ops.is_tensor(value)]
        estimated_shapes: Dict[str, List[int]] = {}
        seed_restorer = contextlib.ExitStack()

        def trace_graph(specs: List[TypeSpec]) -> Graph:
            def run_step(*placeholders: Tensor) -> None:
                estimated_shapes.update(_estimate_component_shapes(placeholders, tensors, batch_size, symbolic_size))
                traced_batch = _replace_tensors(ops, batch, placeholders)
                step = self.runner.convert_with_autograph(self._step)
                # A step that creates variables is traced twice. Only the last trace corresponds to the real step.
                output_sizes.clear()
                seed_restorer.pop_all()
                seed_restorer.enter_context(self.runner.dry_runner.preserve_seeds(layers))
                self.model.distribute_strategy.run(propagate_patches(step), args=(traced_batch,))

            graph: Graph = tf.function(skip_autograph(run_step)).get_concrete_function(*specs).graph
            return graph

        with self.runner.dry_runner.preserve_layers(layers):
            with self._record_output_bytes(symbolic_size) as output_sizes, seed_restorer:
                # Keras records the input shape of its first trace, and tf.keras resolves "accuracy" from its shapes.
                open_specs = self._find_open_specs(len(tensors)) if self._has_unresolved_metrics() else None
                if open_specs or not self.model.built:
                    trace_graph(open_specs or [_create_spec(tensor, batch_size, None) for tensor in tensors])
                    seed_restorer.close()
                specs = [_create_spec(tensor, batch_size, symbolic_size.value) for tensor in tensors]
                graph_def = trace_graph(specs).as_graph_def(add_shapes=True)

        reader = GraphDefReader(graph_def, symbolic_size, estimated_shapes, self._has_virtual_memory_limit())
        live_bytes = reader.compute_live_bytes()
        output_bytes = sum(output_sizes, ZERO_BYTES)
        replica_count = self._get_local_replica_count()
        return MemoryTrace(live_bytes / replica_count, output_bytes / replica_count, reader.allocations)

    def _has_unresolved_metrics(self) -> bool:
        container = vars(self.model).get("compiled_metrics") if self.config.keras.generation != KERAS3 else None
        return container is not None and not container._built and any(iterate_leaves(get_compiled_metrics(self.config)))

    def _find_open_specs(self, tensor_count: int) -> Optional[List[TypeSpec]]:
        """Return the specs of the real step's tensors, if they leave a dimension of the samples unknown."""
        specs = [spec for spec in tf.nest.flatten(self.runner.driver.batch_spec) if hasattr(spec, "shape")]
        is_open = any(spec.shape.rank != 0 and not spec.shape[1:].is_fully_defined() for spec in specs)
        return specs if is_open and len(specs) == tensor_count else None

    def _has_fragmented_heap(self) -> bool:
        # Measured on TF 2.15, where the gaps reached 3 times the size of the tensors.
        return self.config.keras.generation != KERAS3

    def _get_free_device_bytes(self) -> Optional[int]:
        variables = get_variables(self.model) + self.get_optimizer_variables()
        if strategies.is_tpu_strategy(self.model.distribute_strategy):
            return get_free_tpu_memory(variables)
        return get_free_gpu_memory(variables)

    def _get_local_replica_count(self) -> int:
        return strategies.get_local_replica_count(self.model.distribute_strategy)


def _create_spec(tensor: Tensor, batch_size: int, traced_batch_size: Optional[int]) -> TypeSpec:
    shape = tensor.shape.as_list()
    if shape and shape[0] == batch_size:
        shape[0] = traced_batch_size
    return create_spec(tensor, shape)


def _replace_tensors(ops: TensorOps, batch: Structure, replacements: Structure) -> Structure:
    remaining = iter(replacements)
    leaves = [next(remaining) if ops.is_tensor(value) else value for value in tf.nest.flatten(batch)]
    return tf.nest.pack_sequence_as(batch, leaves)


def _estimate_component_shapes(
    placeholders: Structure, tensors: Structure, batch_size: int, symbolic_size: SymbolicBatchSize
) -> Dict[str, List[int]]:
    """Scale to `symbolic_size` the shapes that a spec leaves unknown, such as that of a ragged tensor's values."""
    shapes = {}
    placeholder_components = tf.nest.flatten(placeholders, expand_composites=True)
    components = tf.nest.flatten(tensors, expand_composites=True)
    for placeholder, component in zip(placeholder_components, components):
        if not placeholder.shape.is_fully_defined():
            length_per_sample = (component.shape[0] + batch_size - 1) // batch_size
            shapes[placeholder.op.name] = [length_per_sample * symbolic_size.value, *component.shape[1:]]
    return shapes


@skip_autograph
def _all_reduce_min(value: Tensor) -> Tensor:
    # An all-reduce can only sum. The one-hot index is the value and not the replica id, because before TF 2.4 each
    # worker's replica has the id 0.
    one_hot = tf.one_hot(value, MAX_ALL_REDUCE_VALUE + 1)
    histogram = tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, one_hot)
    return tf.reduce_min(tf.where(histogram > 0))
