"""Recomputation on TensorFlow: a custom gradient that runs the full batch again, or a loop over its micro-batches."""

import abc
import contextlib
from typing import Iterator, List, Optional, Sequence, Set

import tensorflow as tf

from ....framework_types import Structure, Tensor, Variable
from ....ops.base import assign_values, read_values
from ....ops.tensorflow import tracing
from ....ops.tensorflow.compat import v1
from ....utils.call_stack import inspect_gradient_caller
from ...aggregation import OutputConcatenator, WeightedMeans
from ...errors import SplitError
from ...slicing import MicroBatchSlice
from ..base import BATCH_NORM, ForwardTask, MicroBatchRunner, ResultKey, Results
from . import stateless_random, tapes


class LocalVariable:
    """This replica's copy of a variable, which is read and written without involving the other replicas."""

    def __init__(self, variable: Variable) -> None:
        # Keras 3 and tf.keras each wrap a variable, and under mixed precision the wrapper casts what it reads.
        variable = getattr(variable, "_value", variable)
        self._variable: Variable = getattr(variable, "_variable", variable)

    @property
    def handle(self) -> Tensor:
        return self._variable.handle

    @property
    def value(self) -> Tensor:
        value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self._variable.dtype)
        value.set_shape(self._variable.shape)
        return value

    def assign(self, value: Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)


@contextlib.contextmanager
def _assign_temporarily(variables: Sequence[Variable], values: Sequence[Tensor]) -> Iterator[None]:
    current_values = read_values(variables)
    assign_values(variables, values)
    try:
        yield
    finally:
        assign_values(variables, current_values)


def _is_differentiable(value: Tensor) -> bool:
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_complex)


def _may_need_gradient(value: Tensor) -> bool:
    """In a graph, `tf.gradients` can ask for the gradient of a tensor that no tape watches."""
    if not _is_differentiable(value):
        return False
    is_in_current_graph = not tf.executing_eagerly() and getattr(value, "graph", None) is v1.get_default_graph()
    return is_in_current_graph or tapes.is_watched(value)


class RecomputedForward(abc.ABC):
    """Runs one `ForwardTask`."""

    def __init__(self, runner: MicroBatchRunner, task: ForwardTask) -> None:
        self._runner = runner
        self._task = task
        self._random_key = stateless_random.create_key()
        self._initial_state = read_values(task.state)
        self._input_indices = [index for index, tensor in enumerate(task.inputs) if _may_need_gradient(tensor)]
        self._attribute_tensors = [tensor for tensor in task.attribute_tensors if _may_need_gradient(tensor)]
        self._watched_input_indices = [index for index in self._input_indices if tapes.is_watched(task.inputs[index])]
        self._watched_variables: List[Variable] = []
        # tf.keras lists its lookup tables among the weights.
        self._frozen_variables = [
            LocalVariable(variable) for variable in task.model.non_trainable_weights if hasattr(variable, "assign")
        ]
        self._keys_with_gradients: Set[ResultKey] = set()

    @abc.abstractmethod
    def run_without_gradients(self) -> Results:
        """Return the results for the full batch. The first run must be inside `_watch_variables`."""

    @abc.abstractmethod
    def _backpropagate(self, result_gradients: Results) -> List[Optional[Tensor]]:
        """Return the gradients of the inputs, followed by those of the attribute tensors and the variables."""

    @contextlib.contextmanager
    def _watch_variables(self) -> Iterator[None]:
        """Find out which variables the results depend on."""
        with tapes.watch_variables(self._task.model) as read_variables:
            yield
        # A loop computes all that it is asked for, so a frozen layer's gradient would cost its whole backward pass.
        frozen_ids = {id(variable.handle) for variable in self._frozen_variables}
        self._watched_variables = [variable for variable in read_variables if id(variable.handle) not in frozen_ids]

    def attach_gradients(self, results: Results) -> Results:
        """Return the same values, with a gradient that runs the task again."""
        task = self._task
        keys = [key for key, value in results.items() if _is_differentiable(value) and key.source != BATCH_NORM]
        if not keys:
            return results

        restored_variables = list(task.state)
        forward_values = list(self._initial_state)
        if not task.has_constant_weights:  # the step may change weights before it asks for the gradient, as in a GAN
            weights = [LocalVariable(variable) for variable in self._watched_variables] + self._frozen_variables
            restored_variables = weights + restored_variables
            with tapes.stop_recording():
                forward_values = read_values(weights) + forward_values

        def compute_gradients(*upstream_gradients: Tensor) -> List[Optional[Tensor]]:
            used_keys, self._keys_with_gradients = self._keys_with_gradients, set()
            with tracing.control_dependencies([gradient for gradient in upstream_gradients if gradient is not None]):
                result_gradients = {
                    key: tf.identity(tf.convert_to_tensor(gradient))
                    for key, gradient in zip(keys, upstream_gradients)
                    if key in used_keys
                }
                with _assign_temporarily(restored_variables, forward_values):
                    return [None] * len(keys) + self._backpropagate(result_gradients)

        def pass_results_through(*tensors: Tensor) -> Structure:
            return [tf.identity(tensor) for tensor in tensors[: len(keys)]], compute_gradients

        # The inputs and the variables are further arguments, so that the custom gradient can return their gradients.
        sources = [task.inputs[index] for index in self._input_indices] + self._attribute_tensors
        sources += [variable.read_value() for variable in self._watched_variables]
        values = tf.custom_gradient(pass_results_through)(*[tf.stop_gradient(results[key]) for key in keys], *sources)
        return {**results, **{key: self._record_gradient_use(key, value) for key, value in zip(keys, values)}}

    def _select_input_indices(self) -> List[int]:
        """The backward pass computes all that it is asked for, and a tape needs only the gradients that it watches."""
        return self._input_indices if inspect_gradient_caller().is_symbolic else self._watched_input_indices

    def _record_gradient_use(self, key: ResultKey, result: Tensor) -> Tensor:
        """An unused result gets a gradient of zeros, but its weights must get None, as they do without splitting."""

        def pass_gradient_through(gradient: Tensor) -> Tensor:
            self._keys_with_gradients.add(key)
            return gradient

        return tf.custom_gradient(lambda value: (tf.identity(value), pass_gradient_through))(result)


class RecomputedBatch(RecomputedForward):
    """Runs a task without a partition."""

    def run_without_gradients(self) -> Results:
        with tapes.stop_recording(), self._watch_variables():
            return self._run(self._task.inputs)

    def _run(self, inputs: List[Tensor]) -> Results:
        with stateless_random.use_stateless_random(self._random_key):
            return self._task.run(inputs, None)

    def _backpropagate(self, result_gradients: Results) -> List[Optional[Tensor]]:
        inputs = [_create_distinct_copy(tensor, result_gradients) for tensor in self._task.inputs]
        input_indices = self._select_input_indices()
        sources = ([inputs[index] for index in input_indices], self._attribute_tensors + self._watched_variables)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            results = self._run(inputs)
        targets = [results[key] for key in result_gradients]
        gradients = tape.gradient(targets, sources, list(result_gradients.values()))
        input_gradients, shared_gradients = _wait_for_all(gradients)
        gradients_by_input = dict(zip(input_indices, input_gradients))
        return [*map(gradients_by_input.get, self._input_indices), *shared_gradients]


def _wait_for_all(gradients: Structure) -> Structure:
    """Return copies that exist only when all `gradients` do, so that no weight is updated before it has been read.

    A tf.function orders those two itself. But where the gradients pass through an IdentityN, as they do on Keras 3,
    Grappler removes that order as redundant, and then removes the IdentityN.
    """
    if tf.executing_eagerly():
        return gradients
    tensors = [leaf for leaf in tf.nest.flatten(gradients, expand_composites=True) if leaf is not None]
    with tf.control_dependencies(tensors):
        return tf.nest.map_structure(
            lambda leaf: None if leaf is None else tf.identity(leaf), gradients, expand_composites=True
        )


def _create_distinct_copy(tensor: Tensor, gradients: Results) -> Tensor:
    """Return an input that exists only after `gradients`, or a compiler would reuse the forward pass's activations."""
    if not isinstance(tensor, tf.Tensor):
        return tensor
    if not (tracing.is_in_xla() and gradients and tensor.dtype.is_floating):
        return tf.identity(tensor)  # it has the caller's control dependencies, which XLA would ignore
    gradient_sum = tf.reduce_sum(tf.reshape(next(iter(gradients.values())), [-1])[:1])
    is_nan = tf.math.is_nan(tf.cast(tf.stop_gradient(gradient_sum), tf.float32))
    return tensor + tf.cast(is_nan, tensor.dtype)


class RecomputedMicroBatches(RecomputedForward):
    """Runs a task with a partition."""

    def __init__(self, runner: MicroBatchRunner, task: ForwardTask) -> None:
        super().__init__(runner, task)
        assert task.partition is not None
        self._partition = task.partition

    def run_without_gradients(self) -> Results:
        partition = self._partition
        concatenator: OutputConcatenator[ResultKey] = OutputConcatenator(self._runner, partition.batch_size)

        def run_micro_batch(micro_batch: MicroBatchSlice) -> None:
            concatenator.add(self._run(micro_batch, self._slice_inputs(micro_batch)), micro_batch)

        with tapes.stop_recording():
            with self._watch_variables():
                run_micro_batch(partition.get_slice(0))
            self._runner.run_loop(partition, run_micro_batch, concatenator.carry)
            return concatenator.concatenate()

    def _slice_inputs(self, micro_batch: MicroBatchSlice) -> List[Tensor]:
        return [self._runner.slice_batch(tensor, micro_batch) for tensor in self._task.inputs]

    def _run(self, micro_batch: MicroBatchSlice, inputs: List[Tensor]) -> Results:
        with stateless_random.use_stateless_random(
            stateless_random.fold_in(self._random_key, micro_batch.micro_batch_index)
        ):
            return self._task.run(inputs, micro_batch.size)

    def _backpropagate(self, result_gradients: Results) -> List[Optional[Tensor]]:
        runner = self._runner
        task = self._task
        caller = inspect_gradient_caller()
        input_indices = self._select_input_indices()
        shared_sources = self._attribute_tensors + self._watched_variables
        variable_sums: WeightedMeans[int] = WeightedMeans(runner.buffer_ops)
        variable_sums.register(dict(enumerate(shared_sources)), keeps_sparse=True)
        concatenator: OutputConcatenator[int] = OutputConcatenator(runner, self._partition.batch_size)
        if not tf.executing_eagerly():
            for index in input_indices:
                concatenator.preallocate(index, tf.zeros_like(task.inputs[index]))
        connected_input_indices: Set[int] = set()

        def backpropagate_micro_batch(micro_batch: MicroBatchSlice) -> None:
            inputs = self._slice_inputs(micro_batch)
            sources = ([inputs[index] for index in input_indices], shared_sources)
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                results = self._run(micro_batch, inputs)
            targets = [results[key] for key in result_gradients]
            target_gradients = [runner.slice_batch(gradient, micro_batch) for gradient in result_gradients.values()]
            input_gradients, variable_gradients = tape.gradient(targets, sources, target_gradients)

            variable_sums.add_to_sum(
                {index: gradient for index, gradient in enumerate(variable_gradients) if gradient is not None}
            )
            dense_gradients = {
                index: tf.convert_to_tensor(gradient)
                for index, gradient in zip(input_indices, input_gradients)
                if gradient is not None
            }
            connected_input_indices.update(dense_gradients)
            concatenator.add(dense_gradients, micro_batch)

        # A tape cannot differentiate what these callers make of a loop. It would keep all activations in any case.
        avoids_loop = any(caller) and tapes.is_recording() and task.is_deterministic
        if avoids_loop:
            backpropagate_micro_batch(MicroBatchSlice(0, 0, self._partition.batch_size))
        else:
            carry = variable_sums.carry + concatenator.carry
            runner.run_loop(self._partition, backpropagate_micro_batch, carry, first_index=0)
        gradients_by_input = concatenator.concatenate()
        gradients_by_variable = variable_sums.compute()
        gradients = [
            *(gradients_by_input[index] if index in connected_input_indices else None for index in self._input_indices),
            *(gradients_by_variable.get(index) for index in range(len(shared_sources))),
        ]
        if avoids_loop or tf.executing_eagerly() or not tapes.is_recording():
            return gradients
        return [_reject_symbolic_gradient(value) if _is_differentiable(value) else value for value in gradients]


def _reject_symbolic_gradient(loop_result: Tensor) -> Tensor:
    """`tf.gradients` adds outputs to a loop. A tape that has recorded the loop silently gives those no gradient."""

    def pass_gradient_through(gradient: Tensor) -> Tensor:
        if inspect_gradient_caller().is_symbolic and tapes.is_recording():
            raise SplitError(
                "tf.gradients cannot take a second derivative of this model inside a GradientTape. Take each "
                "derivative with its own tf.GradientTape."
            )
        return gradient

    return tf.custom_gradient(lambda value: (tf.identity(value), pass_gradient_through))(loop_result)
