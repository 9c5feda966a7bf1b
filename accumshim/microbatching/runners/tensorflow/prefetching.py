"""Reads the first batch of a tf.data iterator, which cannot be put back, and builds an iterator that repeats it."""

import functools
import itertools
from typing import List, Optional

import tensorflow as tf

from ....framework_types import Model, Shape, Strategy, Structure, Tensor
from ....ops.tensorflow.strategies import get_local_replica_count
from ..base import BatchShapes, FunctionDriver, PrefetchedBatch


class TensorFlowFunctionDriver(FunctionDriver):
    def prefetch_first_batch(self, model: Model, batches: Structure) -> PrefetchedBatch:
        """Read all batches of one call of the model's function, and return the largest that a replica gets."""
        strategy = model.distribute_strategy
        spec = self.batch_spec = _get_replica_spec(batches)
        if isinstance(batches, list):
            local_batches = [_get_replica_batch(batch, strategy, 0) for batch in batches]
            return PrefetchedBatch(max(local_batches, key=self._count_elements), lambda: batches)

        global_batches = [next(batches), *itertools.islice(batches, self._get_steps_per_execution(model) - 1)]
        replica_ids = range(get_local_replica_count(strategy))
        local_batches = [
            _get_replica_batch(batch, strategy, index) for batch in global_batches for index in replica_ids
        ]
        largest_batch = max(local_batches, key=self._count_elements)
        if spec is None:
            return PrefetchedBatch(largest_batch, lambda: iter(global_batches))
        if "Distributed" not in type(batches).__name__:
            return PrefetchedBatch(largest_batch, _create_dataset(global_batches, spec).__iter__)

        method_name = "distribute_datasets_from_function"  # it had the prefix before TF 2.4
        distribute = getattr(strategy, method_name, None) or getattr(strategy, "experimental_" + method_name)
        return PrefetchedBatch(largest_batch, lambda: iter(distribute(lambda _: _create_dataset(local_batches, spec))))

    def get_static_shapes(self, batches: Structure) -> Optional[BatchShapes]:
        shapes = [tuple(shape) for shape in _get_spec_shapes(batches) or () if shape.rank]
        if not shapes or any(None in shape for shape in shapes):
            return None
        return BatchShapes(shapes[0][0], shapes)

    def has_static_sample_shapes(self, batches: Structure) -> bool:
        shapes = _get_spec_shapes(batches)
        return shapes is not None and all(shape[1:].is_fully_defined() for shape in shapes if shape.rank)

    def _get_shape(self, tensor: Tensor) -> Shape:
        return tuple(tensor.bounding_shape().numpy() if isinstance(tensor, tf.RaggedTensor) else tensor.shape)

    def _get_steps_per_execution(self, model: Model) -> int:
        # The first name is that of tf.keras, and the second that of Keras 3.
        steps = getattr(model, "_steps_per_execution", getattr(model, "steps_per_execution", None))
        return 1 if steps is None else int(self._ops.to_numpy(steps))


def _create_dataset(batches: List[Structure], spec: Structure) -> "tf.data.Dataset":
    """The dataset has the partly unknown shapes of `spec`, so that a function is not traced again for it."""
    dataset = functools.reduce(tf.data.Dataset.concatenate, map(tf.data.Dataset.from_tensors, batches))
    return tf.data.experimental.from_variant(tf.data.experimental.to_variant(dataset), spec)


def _get_replica_spec(iterator: Structure) -> Structure:
    """Return the `element_spec` of one replica's batch, or None."""

    def get_component_spec(spec: Structure) -> Structure:
        # A PerReplicaSpec has no public way to ask.
        return spec._component_specs[0] if type(spec).__name__ == "PerReplicaSpec" else spec

    return tf.nest.map_structure(get_component_spec, getattr(iterator, "element_spec", None))


def _get_spec_shapes(iterator: Structure) -> Optional[List[tf.TensorShape]]:
    """Return the shapes of an iterator's tensors, or None unless all their ranks are known."""
    specs = [spec for spec in tf.nest.flatten(_get_replica_spec(iterator)) if type(spec).__name__ != "NoneTensorSpec"]
    shapes = [getattr(spec, "shape", None) for spec in specs]
    return shapes if all(shape is not None and shape.rank is not None for shape in shapes) else None


def _get_replica_batch(batch: Structure, strategy: Strategy, replica_index: int) -> Structure:
    def get_local_value(value: Tensor) -> Tensor:
        if isinstance(value, tf.distribute.DistributedValues):
            return strategy.experimental_local_results(value)[replica_index]
        return value

    return tf.nest.map_structure(get_local_value, batch)
