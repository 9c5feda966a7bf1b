"""Estimates a step's memory on standalone Keras, from the model's graph."""

from typing import Callable, Dict, List, Optional, Sequence, Tuple

import numpy as np
import tensorflow as tf

from ....detection import is_in_session_graph
from ....framework_types import Array, Graph, Tensor, Variable
from ....ops.tensorflow.compat import is_out_of_memory_error, v1
from ...config import SplitConfig
from ...runners.graph.graph_copy import import_with_static_inputs
from ...runners.graph.graph_traversal import find_upstream_ops, get_ops, sort_by_creation
from ..memory_estimator import MemoryEstimator, StateSnapshotter, count_bytes, count_output_bytes
from ..memory_profile import ZERO_BYTES, MemoryProfile, MemoryTrace, SymbolicBatchSize
from .graph_def import GraphDef, GraphDefReader
from .tensorflow_devices import get_free_gpu_memory, get_free_session_memory

# The slots for each weight, by the optimizer's class name.
_SLOT_COUNTS = {"SGD": 1, "RMSprop": 1, "Adagrad": 1, "Adadelta": 2, "Adam": 2, "Adamax": 2, "Nadam": 2}
_DEFAULT_SLOT_COUNT = 3


class _GraphSnapshotter(StateSnapshotter):
    def __init__(self, config: SplitConfig) -> None:
        self._model = config.model
        self._backend = config.keras.module.backend
        self._sum_functions: Dict[Tuple[int, ...], Callable[[List[Array]], List[Array]]] = {}  # by variable ids

    def copy_values(self, variables: List[Variable]) -> List[Array]:
        return list(self._backend.batch_get_value(variables))

    def compute_sums(self, variables: List[Variable]) -> List[Array]:
        if not variables:
            return []
        key = tuple(id(variable) for variable in variables)
        if key not in self._sum_functions:
            with self._model.outputs[0].graph.as_default():
                sums = [tf.reduce_sum(variable) for variable in variables]
                self._sum_functions[key] = self._backend.function([], sums)
        return list(self._sum_functions[key]([]))

    def assign_values(self, variables: List[Variable], values: List[Array]) -> None:
        self._backend.batch_set_value(list(zip(variables, values)))


class GraphMemoryEstimator(MemoryEstimator):
    """For the function that Keras would create from the placeholders `inputs` and the tensors `outputs`."""

    def __init__(self, config: SplitConfig, step_name: str, inputs: List[Tensor], outputs: List[Tensor]) -> None:
        super().__init__(config, step_name)
        self.snapshotter = _GraphSnapshotter(config)
        self._inputs = inputs
        self._outputs = list(outputs)
        self._backend = config.keras.module.backend
        self._gradients: Optional[List[Tensor]] = None
        self._layer_update_variables = self._find_layer_update_variables()

    def compute_profile(self, batch: Sequence[Array], batch_size: int) -> MemoryProfile:
        graph = self.model.outputs[0].graph
        gradients = self._get_gradients(graph)
        step_ops = sort_by_creation(find_upstream_ops(get_ops([*self._outputs, *gradients, *self.model.outputs])))

        def compute_profile_for(symbolic_size: SymbolicBatchSize) -> MemoryProfile:
            shaped_graph = import_with_static_inputs(step_ops, self._inputs, batch, symbolic_size.value)
            shaped_graph_def = shaped_graph.as_graph_def(add_shapes=True)
            shaped_nodes = {node.name: node for node in shaped_graph_def.node}
            step_graph_def = v1.GraphDef(
                node=[shaped_nodes[op.name] for op in step_ops],  # in the original order
                library=shaped_graph_def.library,
            )
            # All gradients stay live until the update.
            step_graph_def.node.add(name="accumshim_update", op="NoOp", input=[tensor.name for tensor in gradients])
            return self._create_profile(self._read_trace(step_graph_def, shaped_graph, symbolic_size))

        input_shapes = [np.shape(value) for value in batch]
        weight_shapes = [self._backend.int_shape(weight) for weight in self.model.weights]
        try:
            return compute_profile_for(SymbolicBatchSize.create(batch_size, input_shapes + weight_shapes))
        except ValueError:  # the graph accepts only its real batch size
            return compute_profile_for(SymbolicBatchSize.from_real_size(batch_size))

    def get_dense_tensors(self, batch: Sequence[Array]) -> List[Array]:
        return [value for value in batch if isinstance(value, np.ndarray)]

    def get_model_variables(self) -> List[Variable]:
        variables = list(self.model.weights)
        if hasattr(self.model, "_get_training_eval_metrics"):  # from Keras 2.3 on
            for metric in self.model._get_training_eval_metrics():
                variables.extend(metric.weights)
        if self.step_name == "train":
            variables.extend(self._layer_update_variables)
            iterations = getattr(self.model.optimizer, "iterations", None)
            if iterations is not None:
                variables.append(iterations)
        return variables

    def estimate_slot_bytes(self) -> int:
        if self.step_name != "train":
            return 0
        optimizer = self.model.optimizer
        slot_count = _SLOT_COUNTS.get(type(optimizer).__name__, _DEFAULT_SLOT_COUNT)
        if getattr(optimizer, "amsgrad", False):
            slot_count += 1
        total_bytes = slot_count * count_bytes(self.model.trainable_weights)
        return max(total_bytes - count_bytes(self.get_optimizer_variables()), 0)

    def is_out_of_memory_error(self, error: Exception) -> bool:
        return is_out_of_memory_error(error)

    def _get_free_device_bytes(self) -> Optional[int]:
        variables = self.model.weights + self.get_optimizer_variables()
        if is_in_session_graph():
            return get_free_session_memory(variables, self._backend.get_session())
        return get_free_gpu_memory(variables)

    def _find_layer_update_variables(self) -> List[Variable]:
        """Keras 2.2 creates two more variables for each moving average, which no layer lists."""
        if not is_in_session_graph():
            return []
        update_ops = find_upstream_ops(get_ops(self.model.updates))
        return [variable for variable in v1.global_variables() if variable.op in update_ops]

    def _get_gradients(self, graph: Graph) -> List[Tensor]:
        """Return the dense values of the gradients. The first call adds the backward pass to `graph`."""
        if self._gradients is None:
            variables = self.model._collected_trainable_weights if self.step_name == "train" else []
            with graph.as_default():
                gradients = tf.gradients(self.model.total_loss, variables) if variables else []
            self._gradients = [getattr(gradient, "values", gradient) for gradient in gradients if gradient is not None]
        return self._gradients

    def _read_trace(self, graph_def: GraphDef, shaped_graph: Graph, symbolic_size: SymbolicBatchSize) -> MemoryTrace:
        output_shapes = [shaped_graph.get_tensor_by_name(output.name).shape for output in self.model.outputs]
        output_sizes = [count_output_bytes(shape.as_list(), symbolic_size) for shape in output_shapes if shape.ndims]
        reader = GraphDefReader(graph_def, symbolic_size, {}, self._has_virtual_memory_limit())
        live_bytes = reader.compute_live_bytes()
        return MemoryTrace(live_bytes, sum(output_sizes, ZERO_BYTES), reader.allocations)
