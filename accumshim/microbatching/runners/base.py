"""What splitting needs from a framework, beyond `TensorOps`. The defaults suit one that executes eagerly."""

import abc
import contextlib
import itertools
from typing import Any, Callable, ContextManager, Dict, Hashable, List, NamedTuple, Optional, Sequence, Set, Tuple

import numpy as np

from ...core.interfaces import TensorOps
from ...detection import Keras
from ...framework_types import Array, GradsAndVars, Layer, Model, Shape, Structure, Tensor, Variable
from ...ops import get_buffer_ops
from ..errors import SplitError
from ..slicing import BatchPartition, MicroBatchSlice, SizeLimits, has_batch_axis

# The values of `ResultKey.source`.
INPUT = "input"
OUTPUT = "output"
DEFERRED_CALL = "deferred_call"  # an argument of `add_loss`, `add_metric` or a metric's `update_state`
BATCH_NORM = "batch_norm"
ATTRIBUTE = "attribute"  # a tensor that a layer stores
PERPLEXITY = "perplexity"

# The values of `ResultKey.part` for an input, an output or an argument.
VALUE = "value"
MASK = "mask"
LOGITS = "logits"


class ResultKey(NamedTuple):
    """Identifies one tensor that a micro-batch produces. Keys can be sorted, as JAX requires."""

    source: str
    call_index: int = 0  # among the calls from that source
    leaf_index: int = 0  # in the flattened structure
    part: str = VALUE
    description: str = ""  # for messages


Results = Dict[ResultKey, Tensor]
Logs = Dict[str, Tensor]
StepFunction = Callable[..., Structure]  # a model's step. On JAX it takes and returns the state too
RunOnReplicas = Callable[[Callable[[Any], None]], object]


class ForwardTask(NamedTuple):
    """One call of a model or of a segment of it, to be run now and again in the backward pass."""

    model: Model
    run: Callable[[List[Tensor], Tensor], Results]  # from a micro-batch's inputs and size, to per-sample results
    inputs: List[Tensor]
    partition: Optional[BatchPartition]  # None runs the full batch, whose tensors then need no batch axis
    state: List[Variable]  # what `run` may assign, such as seeds. The backward pass starts from the same values
    attribute_tensors: List[Tensor]  # the tensors in the layers' attributes, which may need gradients
    mutated_input_indices: List[int]  # the inputs that the model changes in place
    is_deterministic: bool  # one run on the full batch would give the same results
    has_constant_weights: bool  # the step is Keras' own, which changes no weight before it has all gradients


class SinglePass(abc.ABC):
    """One batch under the single-pass strategy, as a runner sees it.

    Attributes:
        grads_and_vars: The batch's gradients, once `apply_deferred_updates` has applied them.
    """

    grads_and_vars: GradsAndVars = ()

    @abc.abstractmethod
    def run_micro_batches(self, state: Sequence[Variable] = ()) -> None:
        """Run the step for each micro-batch. `state` is what it changes outside the framework's variables."""

    @abc.abstractmethod
    def apply_deferred_updates(self, apply: Optional[Callable[[List[Tensor]], None]] = None) -> Logs:
        """Apply the batch's update, and return its logs. `apply` replaces the optimizer's stateful update."""


class BatchShapes(NamedTuple):
    batch_size: int
    shapes: List[Shape]  # of the tensors that have a batch axis


class PrefetchedBatch(NamedTuple):
    batch: Structure
    restore_iterator: Callable[[], Structure]  # returns what to pass on in place of the iterator that was read


class FunctionDriver:
    """Adapts to how Keras calls `train_function`, `test_function` and `predict_function` in one framework.

    Attributes:
        batch_spec: The specs with which the function is traced for the latest prefetched batch, if they are known.
    """

    def __init__(self, ops: TensorOps, tree: Any) -> None:
        self.batch_spec: Structure = None
        self._ops = ops
        self._tree = tree

    def prefetch_first_batch(self, model: Model, batches: Structure) -> PrefetchedBatch:
        """Read the first batch from the argument of a model's function, or the largest if it has several."""
        if isinstance(batches, list):
            batch = batches[0] if len(batches) == 1 else max(batches, key=self._count_elements)
            return PrefetchedBatch(batch, lambda: batches)
        batch = next(batches)
        return PrefetchedBatch(batch, lambda: itertools.chain([batch], batches))

    def get_batch_shapes(self, batch: Structure) -> BatchShapes:
        tensors = [value for value in self._tree.flatten(batch) if has_batch_axis(self._ops, value)]
        shapes = [self._get_shape(tensor) for tensor in tensors]
        return BatchShapes(int(shapes[0][0]) if shapes else 0, shapes)

    def get_static_shapes(self, batches: Structure) -> Optional[BatchShapes]:
        """Return the shapes that all `batches` have, if they are known without reading one."""
        return None

    def has_static_sample_shapes(self, batches: Structure) -> bool:
        """Return whether `batches` is an iterator whose batches can differ only in their batch size."""
        return False

    def disable_compilation(self, step: StepFunction) -> StepFunction:
        """Exclude a split step from a compiler that would run its Python code only once."""
        return step

    def get_build_overrides(self, model: Model, micro_batch_size: int) -> Dict[str, Callable[..., None]]:
        """Return methods to set on `model`, if Keras would otherwise build it by running a full batch."""
        return {}

    def track_state(self, model: Model, state: Structure = ()) -> ContextManager[object]:
        """Enclose a call of a model's function, whose `state` argument exists only on JAX."""
        return contextlib.ExitStack()

    def get_tracked_state(self) -> Structure:
        """Return the `state` of the enclosing `track_state`."""
        return ()

    def _get_shape(self, tensor: Tensor) -> Shape:
        return tuple(tensor.shape)

    def _count_elements(self, batch: Structure) -> int:
        return sum(int(np.prod(shape)) for shape in self.get_batch_shapes(batch).shapes)


class DryRunResult(NamedTuple):
    results: Dict[Any, Array]
    changed_variables: List[Variable]
    used_framework_rng: bool  # it drew from a generator whose state is not among the variables


class LayerState(NamedTuple):
    rng_states: List[Variable]
    other_variables: List[Variable]

    @property
    def variables(self) -> List[Variable]:
        return self.rng_states + self.other_variables


class DryRunner(abc.ABC):
    """Runs a model or a step on concrete values, and undoes its side effects."""

    def __init__(self, ops: TensorOps) -> None:
        self._ops = ops

    @abc.abstractmethod
    def run_eagerly(self, action: Callable[[], Any]) -> Any:
        """Run `action` now and on concrete values, also while a step is being traced or differentiated."""

    def run_on_replicas(self, model: Model, action: Callable[[], Any]) -> Any:
        """Like `run_eagerly`, but in the context in which a step runs. Returns the first replica's result."""
        return self.run_eagerly(action)

    def bind_state(self, model: Model, step_name: str, step: StepFunction) -> Callable[[Structure], Structure]:
        """Return `step` as a function of the data alone, which keeps its state in the model's variables."""
        return step

    def preserve_layers(self, layers: List[Layer]) -> ContextManager[object]:
        """Keep `layers` from recording the shapes of a dry run."""
        return contextlib.ExitStack()

    def preserve_seeds(self, layers: List[Layer]) -> ContextManager[object]:
        """Restore the seeds of `layers` after a `with` block. tf.keras increments them in each trace."""
        return contextlib.ExitStack()

    def get_local_variable(self, variable: Variable) -> Variable:
        """Return this replica's copy of `variable`, without the casts of mixed precision."""
        return variable

    def get_framework_state(self, layers: List[Layer]) -> LayerState:
        """Return the state of `layers` that is neither a Keras variable nor a Keras seed generator."""
        return LayerState([], [])

    def open_name_scope(self, name: str) -> ContextManager[object]:
        """In a trace, add `name` to the scope of the ops inside a `with` block. torch's tracer patches this."""
        return contextlib.ExitStack()

    @abc.abstractmethod
    def create_alias(self, tensor: Tensor) -> Tensor:
        """In a trace, return `tensor` through an identity op."""

    def observe_results(self, callback: Callable[[Tensor], None]) -> ContextManager[object]:
        """Pass each eager op's results to `callback`, if a recomputed segment's inner tensors have no gradient."""
        return contextlib.ExitStack()

    def get_write_count(self, tensor: Tensor) -> int:
        """Return a number that increases when `tensor` is changed in place."""
        return 0

    def take_snapshot(self, variable: Variable) -> Tensor:
        return variable.value

    def fork_rng(self, used_generators: Set[Hashable]) -> ContextManager[object]:
        """Have the framework's generators repeat their numbers in each block, and record those that are used."""
        return contextlib.ExitStack()

    def use_full_precision(self) -> ContextManager[object]:
        """Keep a GPU from rounding the operands of float32 products to TF32."""
        return contextlib.ExitStack()

    def is_out_of_memory_error(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    @abc.abstractmethod
    def compute_gradients(
        self, compute_loss: Callable[[], Tuple[Tensor, Results]], variables: List[Variable]
    ) -> Tuple[List[Optional[Tensor]], Results]:
        """Inside a dry run, return the gradients of a loss, and the results that `compute_loss` returns with it."""

    def make_dry_run(
        self, function: Callable[[Structure], Dict[Any, Tensor]], variables: List[Variable]
    ) -> Callable[[Structure], DryRunResult]:
        """Wrap `function` so that it returns NumPy arrays, and leaves `variables` unchanged."""
        to_numpy = self._ops.to_numpy
        local_variables = [self.get_local_variable(variable) for variable in variables]

        def dry_run(inputs: Structure) -> DryRunResult:
            snapshots = [self.take_snapshot(variable) for variable in local_variables]
            changed_variables = []
            used_generators: Set[Hashable] = set()
            try:
                with self.fork_rng(used_generators):
                    results = {key: to_numpy(value) for key, value in function(inputs).items()}
            finally:
                for variable, local_variable, snapshot in zip(variables, local_variables, snapshots):
                    if to_numpy(local_variable.value).tobytes() != to_numpy(snapshot).tobytes():
                        changed_variables.append(variable)
                        local_variable.assign(snapshot)
            return DryRunResult(results, changed_variables, bool(used_generators))

        return dry_run


class OutputParts(NamedTuple):
    """An output, decomposed into the tensors that are concatenated over the micro-batches."""

    tensors: Dict[str, Tensor]  # by `ResultKey.part`
    assemble: Callable[[Dict[str, Tensor]], Tensor]


class MicroBatchRunner(abc.ABC):
    """Runs code for each micro-batch in one framework.

    Attributes:
        tree: The module with `flatten`, `map_structure` and `pack_sequence_as`.
    """

    tree: Any
    driver: FunctionDriver
    dry_runner: DryRunner

    def __init__(self, keras: Keras) -> None:
        self.keras = keras
        self.buffer_ops = get_buffer_ops(keras.framework)
        self.ops = self.buffer_ops.ops
        self.control_flow = self.buffer_ops.control_flow

    def partition_batch(self, batch_size: Tensor, limits: SizeLimits, synchronize: bool = False) -> BatchPartition:
        """With `synchronize`, all replicas get the same number of micro-batches."""
        return BatchPartition(batch_size, limits)

    def assert_batch_size(self, batch_size: Tensor, condition: Tensor, message: str) -> Tensor:
        """Return `batch_size`, such that the step fails with `message` unless `condition` is true."""
        if not condition:
            raise SplitError(message)
        return batch_size

    def slice_batch(self, value: Tensor, micro_batch: MicroBatchSlice) -> Tensor:
        return value[micro_batch.start : micro_batch.start + micro_batch.size]

    def update_slice(self, target: Optional[Tensor], value: Tensor, start: Tensor, batch_size: Tensor) -> Tensor:
        """In a traced step, write `value` into `target` from index `start` on. No `target` stands for zeros."""
        raise NotImplementedError

    def run_loop(
        self,
        partition: BatchPartition,
        body: Callable[[MicroBatchSlice], None],
        carry: Sequence[Variable],
        first_index: int = 1,
    ) -> None:
        """Call `body` for each micro-batch from `first_index` on. `carry` holds all tensors that it changes."""
        for micro_batch in partition.get_slices(first_index):
            body(micro_batch)

    def run_across_replicas(self, local_value: Any, run: Callable[[List[Any], RunOnReplicas], None]) -> None:
        """Call `run` once, with every replica's `local_value` and a function that runs an action on each of them."""
        run([local_value], lambda action: action(local_value))

    @abc.abstractmethod
    def run_with_recomputation(self, task: ForwardTask) -> Results:
        """Return the results for the full batch. Differentiating them runs each micro-batch again."""

    def can_recompute(self, model: Model, inputs: List[Tensor]) -> bool:
        """Return False while a kind of differentiation is active that `run_with_recomputation` does not support."""
        return True

    def is_step_tensor(self, value: object) -> bool:
        """Return whether `value` is a tensor of a function that is being traced, or has been."""
        return False

    def needs_explicit_gradient(self, tensor: Tensor) -> bool:
        """Return whether `tensor` would lose its gradient unless it is among those that a `ForwardTask` lists."""
        return False

    def run_single_pass(
        self,
        model: Model,
        create_pass: Callable[[Callable[[Structure], Logs]], SinglePass],
        step: StepFunction,
        state: Structure = (),
    ) -> Structure:
        """Return what `step` would return for the full batch. `create_pass` takes a function of the data alone."""
        single_pass = create_pass(step)
        single_pass.run_micro_batches()
        return single_pass.apply_deferred_updates()

    def get_fallback_reason(self) -> Optional[str]:
        """Return why this framework cannot take a single pass now, or None."""
        return None

    def decompose_output(self, output: Tensor) -> OutputParts:
        """Decompose an output so that a loss still finds the logits behind it after concatenation."""
        return OutputParts({VALUE: output}, lambda parts: parts[VALUE])

    def get_trace_id(self) -> object:
        """Identify the function that is being traced. Tensors cannot leave a nested one."""
        return None

    def convert_with_autograph(self, method: StepFunction) -> StepFunction:
        """Prepare a model's `call` or step, which accumshim calls in place of Keras."""
        return method

    def patch_layers(self, layers: List[Layer]) -> ContextManager[object]:
        """Make the changes to `layers` or to the framework that micro-batches need."""
        return contextlib.ExitStack()
