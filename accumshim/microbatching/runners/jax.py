"""Micro-batches on JAX: loops inside the compiled step, which carry the model's state."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Optional, Sequence, Set, Tuple, cast

import jax
import jax.numpy as jnp
import keras
from jax.ad_checkpoint import checkpoint_name
from keras.src.trainers.data_adapters import data_adapter_utils

from ...core.interfaces import TensorOps
from ...detection import Keras
from ...framework_types import Model, Structure, Tensor, Variable
from ...ops.base import LoopVariable, assign_values, read_values
from ...ops.jax import is_tracing
from ...utils.memory_errors import is_allocation_failure_message
from ...utils.patching import patch_attributes
from ..slicing import BatchPartition, MicroBatchSlice, SizeLimits
from .base import (
    DryRunner,
    DryRunResult,
    ForwardTask,
    FunctionDriver,
    Logs,
    MicroBatchRunner,
    PrefetchedBatch,
    Results,
    SinglePass,
    StepFunction,
)
from .jax_convolutions import call_with_patched_convolutions, patch_convolutions

# A step's state is a tuple of so many lists of values.
_STATE_GROUP_COUNTS = {"predict": 2, "test": 3, "train": 4}
_StateAndResults = Tuple[List[Tensor], Results]


def _get_state_variables(model: Model, group_count: int) -> List[List[Variable]]:
    """Return the variables in the order of a step's state."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    if group_count == _STATE_GROUP_COUNTS["train"]:
        groups.append(model.optimizer.variables)
    if group_count > _STATE_GROUP_COUNTS["predict"]:
        groups.append(model.metrics_variables)
    return groups


class JaxFunctionDriver(FunctionDriver):
    """`fit` removes the values from the model's variables before a step, and passes them as its state."""

    _model: Optional[Model] = None
    _state: Structure = ()

    @contextlib.contextmanager
    def track_state(self, model: Model, state: Structure = ()) -> Iterator[None]:
        outer_values = self._model, self._state
        self._model, self._state = model, state
        try:
            yield
        except BaseException:
            self.restore_variables()
            raise
        finally:
            self._model, self._state = outer_values

    def get_tracked_state(self) -> Structure:
        return self._state

    def restore_variables(self) -> None:
        """Assign the tracked state to the model's variables, except for values that a step has consumed."""
        if self._model is None or not self._state:
            return
        for variables, values in zip(_get_state_variables(self._model, len(self._state)), self._state):
            if not any(hasattr(value, "is_deleted") and value.is_deleted() for value in values):
                assign_values(variables, values)

    def prefetch_first_batch(self, model: Model, batches: Structure) -> PrefetchedBatch:
        batch, restore_iterator = super().prefetch_first_batch(model, batches)
        # Newer releases pass the batches of one execution together: stacked, or in a list if their shapes differ.
        batch_list_class = getattr(data_adapter_utils, "PartialBatchList", None)
        if batch_list_class and model.steps_per_execution > 1:
            if isinstance(batch, batch_list_class):
                batch = max(batch, key=self._count_elements)
            else:
                batch = jax.tree_util.tree_map(lambda stacked: stacked[0], batch)
        return PrefetchedBatch(batch, restore_iterator)


class JaxDryRunner(DryRunner):
    def __init__(self, ops: TensorOps, driver: JaxFunctionDriver) -> None:
        super().__init__(ops)
        self._driver = driver

    def run_eagerly(self, action: Callable[[], Any]) -> Any:
        def restore_and_run() -> object:
            self._driver.restore_variables()
            return action()

        with ThreadPoolExecutor(1) as executor:  # JAX's traces and Keras' scopes belong to a thread
            return executor.submit(restore_and_run).result()

    def bind_state(self, model: Model, step_name: str, step: StepFunction) -> Callable[[Structure], Structure]:
        def run_step(data: Structure) -> Structure:
            variable_groups = _get_state_variables(model, _STATE_GROUP_COUNTS[step_name])
            old_state = tuple(read_values(variables) for variables in variable_groups)
            logs, new_state = step(old_state, data)
            for variable, old_value, new_value in zip(*map(_flatten_groups, (variable_groups, old_state, new_state))):
                if new_value is not old_value:
                    variable.assign(new_value)
            return logs

        return run_step

    def open_name_scope(self, name: str) -> ContextManager[object]:
        scope: ContextManager[object] = jax.named_scope(name)
        return scope

    def create_alias(self, tensor: Tensor) -> Tensor:
        """A concrete array stays one, since Python may read it."""
        return tensor if self._ops.is_concrete(tensor) else checkpoint_name(tensor, "accumshim")

    def use_full_precision(self) -> ContextManager[object]:
        precision: ContextManager[object] = jax.default_matmul_precision("highest")
        return precision

    def is_out_of_memory_error(self, error: Exception) -> bool:
        return isinstance(error, MemoryError) or is_allocation_failure_message(str(error))

    def compute_gradients(
        self, compute_loss: Callable[[], Tuple[Tensor, Results]], variables: List[Variable]
    ) -> Tuple[List[Optional[Tensor]], Results]:
        def compute_loss_at(values: List[Tensor]) -> Tuple[Tensor, Results]:
            assign_values(variables, values)
            return compute_loss()

        old_values = read_values(variables)
        try:
            gradients, results = jax.grad(compute_loss_at, has_aux=True)(old_values)
        finally:
            assign_values(variables, old_values)
        return gradients, results

    def make_dry_run(
        self, function: Callable[[Structure], Dict[Any, Tensor]], variables: List[Variable]
    ) -> Callable[[Structure], DryRunResult]:
        def run_statelessly(old_values: List[Tensor], inputs: Structure) -> Structure:
            with keras.StatelessScope(list(zip(variables, old_values)), collect_losses=True) as scope:
                results = function(inputs)
            new_values = [scope.get_current_value(variable) for variable in variables]
            return results, [new is not old and (new != old).any() for new, old in zip(new_values, old_values)]

        compiled_function = jax.jit(run_statelessly)

        def dry_run(inputs: Structure) -> DryRunResult:
            results, changed_flags = jax.device_get(compiled_function(read_values(variables), inputs))
            # NumPy gives bfloat16 the kind "V".
            arrays = {
                key: value.astype("float32") if value.dtype.kind == "V" else value for key, value in results.items()
            }
            changed_variables = [variable for variable, is_changed in zip(variables, changed_flags) if is_changed]
            return DryRunResult(arrays, changed_variables, used_framework_rng=False)

        return dry_run


def _flatten_groups(groups: Sequence[Sequence[Tensor]]) -> List[Tensor]:
    return [value for group in groups for value in group]


def _read_without_autocast(variables: List[Variable]) -> List[Tensor]:
    """Inside a layer with mixed precision, `value` would be rounded to the layer's compute dtype."""
    with contextlib.ExitStack() as stack:
        for variable in variables:
            stack.enter_context(patch_attributes(variable, _autocast=False))
        return read_values(variables)


def _compute_maximum(first: Tensor, second: Tensor) -> Tensor:
    return max(first, second) if isinstance(first, int) else jnp.maximum(first, second)


def _scan_micro_batches(
    run_micro_batch: Callable[[int, List[Tensor], List[Tensor]], _StateAndResults],
    partition: BatchPartition,
    inputs: List[Tensor],
    state: List[Tensor],
) -> _StateAndResults:
    results_by_run = []
    for first_index, stop_index, size in partition.get_runs():
        start = partition.get_slice(first_index).start
        count = stop_index - first_index
        stacked_inputs = [
            tensor[start : start + count * size].reshape(count, size, *tensor.shape[1:]) for tensor in inputs
        ]
        # A loop keeps XLA from sharing work between the two passes, but XLA removes a loop of one iteration.
        body = jax.checkpoint(functools.partial(run_micro_batch, size), prevent_cse=count == 1)
        state, stacked_results = jax.lax.scan(body, state, stacked_inputs)
        results_by_run.append(
            {key: value.reshape(count * size, *value.shape[2:]) for key, value in stacked_results.items()}
        )
    return state, {key: jnp.concatenate([results[key] for results in results_by_run]) for key in results_by_run[0]}


class JaxRunner(MicroBatchRunner):
    tree = keras.tree

    def __init__(self, keras_package: Keras) -> None:
        super().__init__(keras_package)
        self.driver = driver = JaxFunctionDriver(self.ops, self.tree)
        self.dry_runner = JaxDryRunner(self.ops, driver)

    def partition_batch(self, batch_size: Tensor, limits: SizeLimits, synchronize: bool = False) -> BatchPartition:
        return BatchPartition(batch_size, limits, _compute_maximum)

    def slice_batch(self, value: Tensor, micro_batch: MicroBatchSlice) -> Tensor:
        return jax.lax.dynamic_slice_in_dim(value, micro_batch.start, micro_batch.size)

    def update_slice(self, target: Optional[Tensor], value: Tensor, start: Tensor, batch_size: Tensor) -> Tensor:
        if target is None:
            target = jnp.zeros((batch_size, *value.shape[1:]), value.dtype)
        return jax.lax.dynamic_update_slice_in_dim(target, value, start, 0)

    def run_loop(
        self,
        partition: BatchPartition,
        body: Callable[[MicroBatchSlice], None],
        carry: Sequence[Variable],
        first_index: int = 1,
    ) -> None:
        if not is_tracing():
            super().run_loop(partition, body, carry, first_index)
            return

        def run_iteration(size: int, index: Tensor, values: List[Tensor]) -> List[Tensor]:
            assign_values(carry, values)
            body(partition.get_slice(index, size))
            return read_values(carry)

        with patch_convolutions():
            for start, stop, size in partition.get_runs(first_index):
                values = read_values(carry)
                if stop - start == 1 and hasattr(jax.lax, "optimization_barrier"):
                    # XLA would unroll this loop, and keep its activations beside those of the micro-batch before.
                    start, values = jax.lax.optimization_barrier((jnp.int32(start), values))
                assign_values(carry, jax.lax.fori_loop(start, stop, functools.partial(run_iteration, size), values))

    def is_step_tensor(self, value: object) -> bool:
        return isinstance(value, jax.core.Tracer)

    def run_with_recomputation(self, task: ForwardTask) -> Results:
        changed_indices: Set[int] = set()

        def run_micro_batch(size: Optional[int], state: List[Tensor], inputs: List[Tensor]) -> _StateAndResults:
            assign_values(task.state, state)
            results = task.run(inputs, size)
            new_state = _read_without_autocast(task.state)
            changed_indices.update(index for index, value in enumerate(new_state) if value is not state[index])
            return new_state, results

        old_state = new_state = _read_without_autocast(task.state)
        try:
            if task.partition is None:
                new_state, results = jax.checkpoint(functools.partial(run_micro_batch, None))(old_state, task.inputs)
            else:
                run_batch = functools.partial(_scan_micro_batches, run_micro_batch, task.partition, task.inputs)
                new_state, results = call_with_patched_convolutions(run_batch, old_state)
        finally:
            # Outside a stateless scope, a generator that was not used must not keep a tracer.
            for index, variable in enumerate(task.state):
                variable.assign(new_state[index] if index in changed_indices else old_state[index])
        return dict(results)

    def run_single_pass(
        self,
        model: Model,
        create_pass: Callable[[Callable[[Structure], Logs]], SinglePass],
        step: StepFunction,
        state: Structure = (),
    ) -> Structure:
        groups = [LoopVariable(list(values)) for values in state]

        def run_step(data: Structure) -> Logs:
            logs, new_state = step(tuple(read_values(groups)), data)
            assign_values(groups, [list(values) for values in new_state])
            return cast(Logs, logs)

        def apply_gradients(gradients: List[Tensor]) -> None:
            trainable_group, _, optimizer_group, _ = groups
            trainable_group.value, optimizer_group.value = model.optimizer.stateless_apply(
                optimizer_group.value, gradients, trainable_group.value
            )

        single_pass = create_pass(run_step)
        single_pass.run_micro_batches(groups)

        # `apply_deferred_updates` assigns the moving statistics and the metrics.
        assigned_groups = [(groups[1], model.non_trainable_variables), (groups[-1], model.metrics_variables)]
        state_mapping = [pair for group, variables in assigned_groups for pair in zip(variables, group.value)]
        with keras.StatelessScope(state_mapping):
            batch_logs = single_pass.apply_deferred_updates(apply_gradients)
            for group, variables in assigned_groups:
                group.assign(read_values(variables))
        return batch_logs, tuple(read_values(groups))
