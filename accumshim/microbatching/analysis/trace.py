"""A forward pass as a list of ops with shapes. `tracers/` creates one from each framework's own representation."""

import enum
import functools
import operator
from typing import Any, Callable, Dict, Hashable, Iterable, List, NamedTuple, Optional, Sequence, Set, Tuple

from ...framework_types import Array, Tensor, Variable

Key = Any  # any hashable value that identifies a result
PartialShape = Optional[Tuple[Optional[int], ...]]  # None stands for an unknown rank, or an unknown dimension


class OpKind(enum.Enum):
    """What an op does to the batch axis, and whether it is linear."""

    INPUT = enum.auto()  # provides the samples
    EXTERNAL = enum.auto()  # provides a variable, or a tensor from outside the forward pass
    CONSTANT = enum.auto()
    SHAPE = enum.auto()  # reads only its operand's shape
    LINEAR = enum.auto()  # in all its data operands together, as an addition or a concatenation is
    BROADCAST = enum.auto()  # linear, and may create a batch axis
    TILE = enum.auto()  # like BROADCAST, and may repeat an entire batch axis or undo that
    RESHAPE = enum.auto()  # linear, and keeps the row-major order
    PRODUCT = enum.auto()  # linear in each data operand, and sums the axes that it removes
    QUOTIENT = enum.auto()
    SUM = enum.auto()
    MEAN = enum.auto()
    NONLINEAR = enum.auto()  # includes reductions such as the maximum
    RANDOM = enum.auto()  # draws each element independently
    SHUFFLE = enum.auto()  # draws a permutation along the first axis
    WRITE = enum.auto()  # the first operand, after the second has been written to a view of it
    BATCH_NORM = enum.auto()  # computes statistics that are documented to be those of a micro-batch
    UNLISTED = enum.auto()


class Role(enum.Enum):
    DATA = enum.auto()
    SELECTOR = enum.auto()  # indices or a condition, which select among data
    SHAPE = enum.auto()  # describes the output's shape, and so may contain the batch size
    DESTINATION = enum.auto()  # the op overwrites it, so only the ops that led to it matter
    CONTROL = enum.auto()  # selects a branch or ends a loop


class Value:
    """A tensor in a trace.

    Attributes:
        evaluate: If the tensor may be computable without data and variables, a function that returns it or None.
        is_container: True for a list of tensors, whose own `shape` says nothing about theirs.
    """

    def __init__(
        self,
        shape: PartialShape,
        is_float: bool = True,
        evaluate: Optional[Callable[[], Optional[Array]]] = None,
        is_container: bool = False,
    ) -> None:
        self.shape = shape
        self.is_float = is_float
        self.evaluate = evaluate
        self.is_container = is_container

    def count_elements(self, first_axis: int = 0) -> int:
        """Return the product of the dimensions from `first_axis` on. An unknown one counts as 0."""
        return functools.reduce(operator.mul, [length or 0 for length in (self.shape or ())[first_axis:]], 1)


class Operand(NamedTuple):
    """An input of an op. Negative axes count from the end."""

    value: Value
    role: Role = Role.DATA
    mixed_axes: Sequence[int] = ()  # the op combines or reorders elements along these, and keeps them in its output
    indexed_axes: Sequence[int] = ()  # the op slices, gathers or concatenates along these


class TraceOp(NamedTuple):
    name: str
    kind: OpKind
    operands: List[Operand]  # in a loop, the value of one may come from a later op
    outputs: List[Value]
    scope: str  # the names of the layers that were running, outermost first and separated by "/"


class Trace:
    """The ops of one forward pass. Functions, branches and loop bodies are inlined.

    Attributes:
        results: What the forward pass returned.
        stored_fraction: How much of the ops' outputs the framework stores for the backward pass.
        escaped_values: The tensors that Python code has read, each with the scope in which it did.
        custom_gradient_scopes: Where the user's code replaces a gradient. The trace does not show by what.
        unreplayable_scopes: Where it draws random numbers or replaces state in a way that cannot be repeated.
        assigned_variables: The variables that the forward pass writes, whether or not their values change.
        generators: On torch, the states of the generators that it passes to random ops, by identity.
        captured_tensors: On TensorFlow and torch, the tensors from outside that it reads.
        mutated_input_indices: The inputs that it changes in place.
    """

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.ops: List[TraceOp] = []
        self.is_stochastic = False
        self.stored_fraction = 1.0
        self.results: Dict[Key, Value] = {}
        self.escaped_values: List[Tuple[Value, str]] = []
        self.custom_gradient_scopes: List[str] = []
        self.unreplayable_scopes: List[str] = []
        self.assigned_variables: List[Variable] = []
        self.generators: Dict[Hashable, Variable] = {}
        self.captured_tensors: List[Tensor] = []
        self.mutated_input_indices: List[int] = []

    def add_op(self, name: str, kind: OpKind, operands: Iterable[Operand], outputs: List[Value], scope: str) -> TraceOp:
        op = TraceOp(name, kind, list(operands), outputs, scope)
        self.ops.append(op)
        self.is_stochastic = self.is_stochastic or kind in (OpKind.RANDOM, OpKind.SHUFFLE)
        return op

    def add_source(self, kind: OpKind, value: Value, scope: str = "") -> Value:
        """Add an op without operands that produces `value`, and return `value`."""
        self.add_op(kind.name.lower(), kind, [], [value], scope)
        return value

    def release_ops(self) -> None:
        """Free the ops, which refer to the framework's graph."""
        self.ops = []
        self.results = {}
        self.escaped_values = []

    def find_live_ops(self) -> List[TraceOp]:
        """Return the ops on which a result or an escaped value depends, in order and without their other outputs."""
        ops_by_output = {output: op for op in self.ops for output in op.outputs}
        pending_values = [*self.results.values(), *(value for value, _ in self.escaped_values)]
        live_values = set()
        while pending_values:
            value = pending_values.pop()
            if value not in live_values:
                live_values.add(value)
                pending_values.extend(operand.value for operand in ops_by_output[value].operands)
        ops = [op._replace(outputs=[value for value in op.outputs if value in live_values]) for op in self.ops]
        return [op for op in ops if op.outputs]


class TraceRequest(NamedTuple):
    """What a tracer is asked to trace."""

    forward: Callable[[List[Tensor]], Dict[Key, Tensor]]
    samples: List[Tensor]  # a few concrete samples of each input
    batch_size: int
    variables: List[Variable]  # those that `forward` may assign
    # Only torch can also record a real run, or stop early.
    is_abstract: bool
    max_op_count: float


def split_names(names: str) -> Set[str]:
    """Return the names in a string that separates them by whitespace."""
    return set(names.split())


def index_op_kinds(names_by_kind: Dict[OpKind, str]) -> Dict[str, OpKind]:
    """Invert a table that lists op names, separated by whitespace, for each kind."""
    return {name: kind for kind, names in names_by_kind.items() for name in split_names(names)}
