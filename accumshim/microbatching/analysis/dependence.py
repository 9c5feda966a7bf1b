"""Finds out from the shapes in a trace whether a sample's results depend on other samples. Imports no framework.

Each tensor gets a `State`, which follows from the states of its op's operands. No value of the data or of a weight is
used, so a gate that is zero or a maximum that is tied hides nothing.
"""

import enum
from typing import Callable, Dict, Iterable, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from .trace import Key, Operand, OpKind, Role, Trace, TraceOp, Value
from .trace_pair import BatchAxis, TracePair

_MAX_SWEEP_COUNT = 30
_LINEAR_KINDS = {OpKind.LINEAR, OpKind.BROADCAST, OpKind.TILE, OpKind.RESHAPE, OpKind.WRITE, OpKind.SUM, OpKind.MEAN}
_CREATING_KINDS = {OpKind.BROADCAST, OpKind.TILE, OpKind.RANDOM}
_SUMMING_KINDS = {OpKind.SUM, OpKind.MEAN, OpKind.PRODUCT}


class Dependence(enum.Enum):
    SHARED = enum.auto()  # no sample affects it. If it has a batch axis, it is constant along that
    PER_SAMPLE = enum.auto()
    REDUCED = enum.auto()  # a linear function of sums over the samples
    DEPENDENT = enum.auto()
    UNKNOWN = enum.auto()


class Cause(NamedTuple):
    scope: str
    description: str
    is_batch_size: bool = False  # a constant differs between the traces
    is_ratio: bool = False  # one sum over the samples is divided by another


class State(NamedTuple):
    dependence: Dependence
    # Repeating a batch `n` times multiplies the tensor by `n ** degree`: 0 for a mean, 1 for a sum, None for neither.
    degree: Optional[float] = 0
    # Index `i` of the batch axis belongs to sample `i // stride % batch_size`. After a reshape to (batch * time,) it is
    # `time`, and after one to (time * batch,) it is 1. It is None for a tensor that fits any, such as zeros.
    stride: Optional[int] = None
    cause: Optional[Cause] = None  # where the samples were reduced or combined
    is_zero: bool = False  # the constant 0, which has any degree


class ResultDependence(NamedTuple):
    state: State
    batch_axes: Optional[List[BatchAxis]]  # None if they are unknown


class DependenceReport(NamedTuple):
    """No state is proved unless `unknown_causes` is empty, but a dependent one is certain."""

    results: Dict[Key, ResultDependence]
    unknown_causes: List[Cause]
    has_unmatched_ops: bool
    activation_count: float  # elements per sample


class DependenceLocations(NamedTuple):
    dependent_scopes: List[str]  # where results that depend on other samples are computed from inputs that do not
    unknown_scopes: List[str]


_SHARED = State(Dependence.SHARED)
_UNKNOWN = State(Dependence.UNKNOWN)
_INVALID_STRIDE = 0  # the elements of a sample are not evenly spaced
_Input = Tuple[Operand, State]


def analyze_dependence(small: Trace, large: Trace) -> DependenceReport:
    """Analyze two traces of one forward pass. `large` has the larger batch size."""
    return _Analysis(TracePair(small, large)).run()


def locate_dependence(pair: TracePair, is_boundary: Callable[[TraceOp], bool]) -> DependenceLocations:
    """Find every part that is dependent. The parts are separated by identity ops, for which `is_boundary` is true."""
    return _Analysis(pair, is_boundary).locate()


class _Analysis:
    def __init__(self, pair: TracePair, is_boundary: Callable[[TraceOp], bool] = lambda op: False) -> None:
        self._pair = pair
        self._is_boundary = is_boundary
        self._scopes = {output: op.scope for op in pair.ops for output in op.outputs}
        self._states: Dict[Value, State] = {}
        self._degrees: Dict[Value, Optional[float]] = {}
        self._unknown_causes: Dict[Cause, None] = {}  # an ordered set
        # Otherwise Python code may have computed a constant from the data, or a slice may be one of a loop's.
        self._is_fully_traced = not pair.unmatched_ops

    def run(self) -> DependenceReport:
        trace = self._pair.large
        self._propagate()
        escaped_scopes = [scope for value, scope in trace.escaped_values if not self._is_shared(value)]
        if escaped_scopes and self._is_fully_traced:
            self._is_fully_traced = False
            self._propagate()

        causes = [Cause(op.scope, "its ops vary with the batch size") for op in self._pair.unmatched_ops[:1]]
        causes += [Cause(scope, "Python code reads a tensor") for scope in escaped_scopes]
        causes += [Cause(scope, "it has a custom gradient") for scope in trace.custom_gradient_scopes]
        results = {key: self._describe_result(value) for key, value in trace.results.items()}
        return DependenceReport(
            results,
            list(dict.fromkeys([*causes, *self._unknown_causes])),
            bool(self._pair.unmatched_ops),
            sum(map(self._pair.count_activations, self._pair.ops)),
        )

    def locate(self) -> DependenceLocations:
        report = self.run()
        results = self._pair.large.results
        boundary_values = [op.operands[0].value for op in self._pair.ops if op.operands and self._is_boundary(op)]
        dependent_values = list(filter(self._is_dependent, boundary_values))
        for key, (state, batch_axes) in report.results.items():
            is_concatenable = all(axis.length_per_sample == 1 for axis in batch_axes or ())
            is_integer_sum = state.dependence is Dependence.REDUCED and not results[key].is_float
            if state.dependence is Dependence.DEPENDENT or is_integer_sum or not is_concatenable:
                dependent_values.append(results[key])
        return DependenceLocations(
            [self._scopes[value] for value in dependent_values], [cause.scope for cause in report.unknown_causes]
        )

    def _is_dependent(self, value: Value) -> bool:
        """A multiple of the batch size counts only once it has been combined with the samples."""
        state = self._states.get(value, _UNKNOWN)
        is_scaled = state.dependence is Dependence.PER_SAMPLE and state.degree != 0
        return is_scaled or state.dependence is Dependence.DEPENDENT

    def _propagate(self) -> None:
        """Sweep over the ops until the states in loops no longer change."""
        self._states = {}
        for _ in range(_MAX_SWEEP_COUNT):
            previous_states = dict(self._states)
            self._unknown_causes = {}
            has_loop = False
            for op in self._pair.ops:
                inputs = [(operand, self._states[operand.value]) for operand in op.operands if self._has_state(operand)]
                has_loop = has_loop or len(inputs) < len(op.operands)
                for output in op.outputs:
                    self._states[output] = self._compute_state(op, inputs, output)
            if self._states == previous_states or not (has_loop or previous_states):
                return
        self._unknown_causes[Cause("", "the analysis of a loop does not converge")] = None

    def _has_state(self, operand: Operand) -> bool:
        return operand.value in self._states

    def _is_shared(self, value: Value) -> bool:
        return self._states[value].dependence is Dependence.SHARED

    def _is_constant(self, value: Value) -> bool:
        return self._is_shared(value) and self._resolve_degree(value, self._states[value]).degree == 0

    def _describe_result(self, value: Value) -> ResultDependence:
        scope = self._scopes[value]
        state = self._resolve_degree(value, self._states[value])
        batch_axes = self._pair.get_batch_axes(value)
        if batch_axes is None and state.dependence is not Dependence.DEPENDENT:
            if state.dependence is not Dependence.UNKNOWN:
                self._unknown_causes[Cause(scope, "the shape of a result is unknown")] = None
            state = _UNKNOWN
        if state == _UNKNOWN:
            state = state._replace(degree=self._guess_degree(value))
        elif state.degree not in ((0,) if batch_axes else (0, 1)):
            state = _create_batch_size_state(state.cause.scope if state.cause else scope)
        return ResultDependence(state, batch_axes)

    def _guess_degree(self, value: Value) -> Optional[float]:
        """Return 1 for a multiple of a sum, and 0 for one of a mean. Runs cannot tell them apart while they are 0."""
        ops_by_output = {output: op for op in self._pair.ops for output in op.outputs}
        for _ in ops_by_output:  # this bound terminates the search in a cyclic graph
            op = ops_by_output[value]
            operands = [operand for operand in op.operands if not self._is_constant(operand.value)]
            if len(operands) != 1 or op.kind not in _LINEAR_KINDS | {OpKind.PRODUCT}:
                return None
            value = operands[0].value
            may_have_samples = self._pair.get_batch_axes(value) != [] or not value.count_elements()
            if op.kind in (OpKind.SUM, OpKind.MEAN) and may_have_samples:
                return int(op.kind is OpKind.SUM)
        return None

    def _record_unknown(self, op: TraceOp, reason: str) -> State:
        self._unknown_causes[Cause(op.scope, f"the op {op.name} {reason}")] = None
        return _UNKNOWN

    def _compute_state(self, op: TraceOp, inputs: List[_Input], output: Value) -> State:
        if not self._pair.has_counterpart(output):
            return _UNKNOWN
        if op.kind in (OpKind.INPUT, OpKind.EXTERNAL, OpKind.CONSTANT, OpKind.SHAPE):
            return self._compute_source_state(op, inputs, output)
        if inputs and self._is_dependent(inputs[0][0].value) and self._is_boundary(op):
            return self._assume_independence(output)

        data_inputs = [(operand, state) for operand, state in inputs if operand.role in (Role.DATA, Role.SELECTOR)]
        inputs = [(operand, state) for operand, state in inputs if operand.role is not Role.DESTINATION]
        self._check_parameters(op, inputs)
        state = self._find_dependent_state(op, data_inputs, output) or self._find_unknown_state(op, inputs, output)
        if state is None:
            return self._combine_states(op, data_inputs, output)
        # Integers may be indices of samples.
        return self._assume_independence(output) if state == _UNKNOWN and output.is_float else state

    def _assume_independence(self, value: Value) -> State:
        """Follow a tensor further that has one element per sample, to find later dependent ops."""
        batch_axes = self._pair.get_batch_axes(value) or []
        is_per_sample = [axis.length_per_sample for axis in batch_axes] == [1]
        return State(Dependence.PER_SAMPLE, stride=1) if is_per_sample else _UNKNOWN

    def _compute_source_state(self, op: TraceOp, inputs: List[_Input], output: Value) -> State:
        pair = self._pair
        if op.kind is OpKind.INPUT:
            if pair.get_batch_axes(output) == [BatchAxis(0, 1)]:
                return State(Dependence.PER_SAMPLE, stride=1)
            return self._record_unknown(op, "is ragged or sparse")
        if op.kind is OpKind.SHAPE:
            for operand, state in inputs:
                shape = operand.value.shape
                if state == _UNKNOWN and (shape is None or None in shape):
                    return _UNKNOWN
                if state.dependence is not Dependence.SHARED and (shape is None or None in shape):
                    return self._record_unknown(op, "reads a shape that the data determine")
            is_fixed = all(pair.has_fixed_shape(operand.value) for operand, _ in inputs)
            return State(Dependence.SHARED, degree=0 if is_fixed else None)
        if not pair.has_fixed_shape(output):
            if pair.get_batch_axes(output) is None or self._get_degree(output) != 0:
                return self._record_unknown(op, "varies along the batch axis")
            return _SHARED
        if op.kind is OpKind.EXTERNAL or output.evaluate is None:
            return _SHARED
        degree = self._get_degree(output)
        if degree != 0 and not self._is_fully_traced:
            return _UNKNOWN
        is_zero = degree == 0 and output.shape == () and bool(np.all(np.asarray(output.evaluate()) == 0))
        return State(Dependence.SHARED, degree, is_zero=is_zero)

    def _check_parameters(self, op: TraceOp, inputs: List[_Input]) -> None:
        """A shape or a branch that the batch determines is often an optimization that changes no result."""
        for operand, state in inputs:
            if operand.role not in (Role.SHAPE, Role.CONTROL) or state.dependence is Dependence.UNKNOWN:
                continue
            is_controlled_by_size = (
                operand.role is Role.CONTROL and self._resolve_degree(operand.value, state).degree != 0
            )
            if state.dependence is not Dependence.SHARED or is_controlled_by_size:
                self._record_unknown(op, "takes a shape or a condition from the batch")

    def _find_dependent_state(self, op: TraceOp, inputs: List[_Input], output: Value) -> Optional[State]:
        for operand, state in inputs:
            # An unlisted op may take integers as a shape or as offsets, like the row splits of a ragged tensor.
            if state.dependence is Dependence.DEPENDENT and (operand.value.is_float or op.kind is not OpKind.UNLISTED):
                return state
        output_axes = self._pair.get_batch_axes(output)
        if op.kind is OpKind.SHUFFLE and output_axes and output_axes[0].axis == 0:
            return _create_dependent_state(op, "shuffles the samples")

        sample_operands = [operand for operand, state in inputs if state.dependence is Dependence.PER_SAMPLE]
        for operand in sample_operands:
            if self._includes_batch_axis(operand.value, operand.mixed_axes):
                return _create_dependent_state(op, "works along the batch axis")
        if not sample_operands or any(state == _UNKNOWN for _, state in inputs):
            return None
        if output_axes and len(output_axes) > 1:
            return _create_dependent_state(op, "pairs each sample with the others")
        if self._is_fully_traced and self._selects_fixed_samples(op, sample_operands, output):
            return _create_dependent_state(op, "selects samples by their index")
        return None

    def _selects_fixed_samples(self, op: TraceOp, sample_operands: List[Operand], output: Value) -> bool:
        """Recognize `x[:8]` and `x[1:]`. One sample, or a fraction of the batch, may be one of several chunks."""
        pair = self._pair
        source = sample_operands[0]
        if not self._includes_batch_axis(source.value, source.indexed_axes) or None in (output.shape or [None]):
            return False
        indices = [operand.value for operand in op.operands if operand.role in (Role.SELECTOR, Role.CONTROL)]
        if not all(value.evaluate and value.evaluate() is not None for value in indices):  # a loop's, or a mask
            return False
        if not pair.has_fixed_shape(output):
            return pair.get_batch_axes(output) is None and not pair.is_proportional(output)
        return output.count_elements() * pair.large.batch_size > source.value.count_elements()

    def _find_unknown_state(self, op: TraceOp, inputs: List[_Input], output: Value) -> Optional[State]:
        pair = self._pair
        if any(state == _UNKNOWN for _, state in inputs):
            may_combine_samples = op.kind in (OpKind.SUM, OpKind.MEAN) or any(item.mixed_axes for item, _ in inputs)
            return self._record_unknown(op, "may work along the batch axis") if may_combine_samples else _UNKNOWN
        if output.is_container:
            is_unstacked = any(self._includes_batch_axis(item.value, item.indexed_axes) for item, _ in inputs)
            return self._record_unknown(op, "iterates over the samples") if is_unstacked else None

        output_axes = pair.get_batch_axes(output)
        has_batch_input = any(self._has_batch_axis(operand, state) for operand, state in inputs)
        is_shared = all(state.dependence is Dependence.SHARED for _, state in inputs)
        # An unknown dimension may be the batch size if an operand is computed from that.
        lacks_batch_axis = output_axes is not None or _have_degree_zero(state for _, state in inputs)
        if is_shared and not has_batch_input and pair.has_fixed_shape(output) and lacks_batch_axis:
            return None
        if op.kind is OpKind.UNLISTED:
            return self._record_unknown(op, "is not among those known to keep samples apart")
        if output_axes is None or len(output_axes) > 1:
            return self._record_unknown(op, "has an output without a definite batch axis")
        if output_axes and not has_batch_input and op.kind not in _CREATING_KINDS:
            return self._record_unknown(op, "creates a batch axis")

        for operand, state in inputs:
            is_indexed = self._includes_batch_axis(operand.value, [*operand.indexed_axes, *operand.mixed_axes])
            reads_identical_samples = is_shared and not output_axes and op.kind is OpKind.LINEAR
            if is_indexed and not reads_identical_samples:
                return self._record_unknown(op, "indexes the batch axis")
            if op.kind is OpKind.WRITE and output_axes and not self._has_batch_axis(operand, state):
                return self._record_unknown(op, "writes to some of the samples")
        return None

    def _combine_states(self, op: TraceOp, inputs: List[_Input], output: Value) -> State:
        """Handle an op that keeps the batch axis apart, creates it, or reduces it."""
        is_shared = all(state.dependence is Dependence.SHARED for _, state in inputs)
        inputs = [(operand, self._resolve_degree(operand.value, state)) for operand, state in inputs]
        states = [state for _, state in inputs]
        degree = _compute_degree(op, inputs)
        has_batch_input = any(self._has_batch_axis(operand, state) for operand, state in inputs)
        output_axes = self._pair.get_batch_axes(output)
        has_batch_output = has_batch_input if output.is_container else bool(output_axes)
        is_reduction = has_batch_input and not has_batch_output
        if is_reduction and degree is not None and op.kind in (OpKind.SUM, OpKind.PRODUCT):
            degree += 1

        reduced_inputs = [(operand, state) for operand, state in inputs if state.dependence is Dependence.REDUCED]
        if reduced_inputs:
            return _combine_reduced_states(op, inputs, reduced_inputs, degree, has_batch_input or has_batch_output)
        if degree is None and (not is_shared or (op.kind is OpKind.RANDOM and has_batch_output)):
            return _create_batch_size_state(op.scope)
        if is_reduction and not is_shared:
            return self._reduce_samples(op, degree)
        if is_reduction and op.kind is OpKind.NONLINEAR:  # such as the norm of ones
            return self._record_unknown(op, "may compute a function of the batch size")

        stride = self._combine_strides(op, inputs, output) if has_batch_output else None
        if stride == _INVALID_STRIDE:
            return self._record_unknown(op, "changes which elements belong to a sample")
        if is_shared and not (op.kind is OpKind.RANDOM and has_batch_output):
            is_zero = op.kind in _LINEAR_KINDS and bool(states) and all(state.is_zero for state in states)
            return State(Dependence.SHARED, degree, stride, is_zero=is_zero)
        cause = next((state.cause for state in states if state.cause), Cause(op.scope, "")) if degree else None
        return State(Dependence.PER_SAMPLE, degree, stride, cause)

    def _reduce_samples(self, op: TraceOp, degree: Optional[float]) -> State:
        if op.kind is OpKind.BATCH_NORM:
            return _SHARED
        if op.kind in _SUMMING_KINDS:
            return State(Dependence.REDUCED, degree, cause=Cause(op.scope, f"the op {op.name} reduces the batch axis"))
        if op.kind is OpKind.NONLINEAR:
            return _create_dependent_state(op, "reduces the batch axis")
        return self._record_unknown(op, "removes the batch axis")

    def _combine_strides(self, op: TraceOp, inputs: List[_Input], output: Value) -> Optional[int]:
        strides = {self._compute_stride(op, operand, state, output) for operand, state in inputs} - {None}
        if len(strides) > 1 or _INVALID_STRIDE in strides:
            return _INVALID_STRIDE
        output_axes = self._pair.get_batch_axes(output)
        is_tiled = op.kind is OpKind.TILE and not any(self._has_batch_axis(*item) for item in inputs)
        if output_axes and (is_tiled or output_axes[0].length_per_sample == 1):
            return output_axes[0].length_per_sample
        return strides.pop() if strides else None

    def _compute_stride(self, op: TraceOp, operand: Operand, state: State, output: Value) -> Optional[int]:
        """Return the output's stride according to one operand."""
        if state.stride is None or operand.value.is_container or output.is_container:
            return state.stride
        source_axes, target_axes = self._pair.get_batch_axes(operand.value), self._pair.get_batch_axes(output)
        if not source_axes or not target_axes:
            return _INVALID_STRIDE
        source, target = source_axes[0], target_axes[0]
        if op.kind is not OpKind.RESHAPE:
            is_repeated = op.kind is OpKind.TILE and target.length_per_sample % state.stride == 0
            return (
                state.stride if is_repeated or source.length_per_sample == target.length_per_sample else _INVALID_STRIDE
            )
        source_count = operand.value.count_elements(source.axis + 1)
        target_count = output.count_elements(target.axis + 1)
        if not (source_count and target_count):  # a dimension is unknown or 0
            return 1 if source == target == BatchAxis(0, 1) else _INVALID_STRIDE
        stride, remainder = divmod(state.stride * source_count, target_count)
        return _INVALID_STRIDE if remainder or target.length_per_sample % stride else stride

    def _has_batch_axis(self, operand: Operand, state: State) -> bool:
        if operand.value.is_container:
            return state.dependence is Dependence.PER_SAMPLE
        return bool(self._pair.get_batch_axes(operand.value))

    def _includes_batch_axis(self, value: Value, axes: Sequence[int]) -> bool:
        if not axes or not value.shape:
            return False
        normalized_axes = {axis % len(value.shape) for axis in axes}
        return any(batch_axis.axis in normalized_axes for batch_axis in self._pair.get_batch_axes(value) or ())

    def _get_degree(self, value: Value) -> Optional[float]:
        if value not in self._degrees:
            self._degrees[value] = self._pair.compute_degree(value)
        return self._degrees[value]

    def _resolve_degree(self, value: Value, state: State) -> State:
        """Evaluate a tensor that is computed from shapes, to find out how it depends on the batch size."""
        if state.dependence is Dependence.SHARED and state.degree is None:
            return state._replace(degree=self._get_degree(value))
        return state


def _create_dependent_state(op: TraceOp, reason: str) -> State:
    return State(Dependence.DEPENDENT, cause=Cause(op.scope, f"the op {op.name} {reason}"))


def _create_batch_size_state(scope: str) -> State:
    return State(Dependence.DEPENDENT, cause=Cause(scope, "the batch size is used as a value", is_batch_size=True))


def _have_degree_zero(states: Iterable[State]) -> bool:
    return all(state.degree == 0 for state in states)


def _compute_degree(op: TraceOp, inputs: List[_Input]) -> Optional[float]:
    """Return the output's degree, apart from a sum over the batch axis."""
    if not _have_degree_zero(state for operand, state in inputs if operand.role is Role.SELECTOR):
        return None
    states = [state for operand, state in inputs if operand.role is Role.DATA]
    degrees = [state.degree for state in states if state.degree is not None]
    if len(degrees) < len(states):
        return None
    if op.kind is OpKind.PRODUCT:
        return sum(degrees)
    if op.kind is OpKind.QUOTIENT:
        return degrees[0] - sum(degrees[1:])
    if op.kind in _LINEAR_KINDS:
        distinct_degrees = {state.degree for state in states if not state.is_zero} or {0}
        return distinct_degrees.pop() if len(distinct_degrees) == 1 else None
    return 0 if _have_degree_zero(states) else None


def _combine_reduced_states(
    op: TraceOp, inputs: List[_Input], reduced_inputs: List[_Input], degree: Optional[float], has_batch_axis: bool
) -> State:
    """A sum over the samples stays one only under linear ops."""
    first_operand, first_state = reduced_inputs[0]
    cause = first_state.cause
    assert cause is not None
    is_data = all(operand.role is Role.DATA for operand, _ in reduced_inputs)
    is_single_factor = len(reduced_inputs) == 1 and (
        op.kind is OpKind.PRODUCT or (op.kind is OpKind.QUOTIENT and first_operand is inputs[0][0])
    )
    if is_data and not has_batch_axis and (op.kind in _LINEAR_KINDS or is_single_factor):
        return State(Dependence.REDUCED, degree, cause=cause)
    is_ratio = op.kind is OpKind.QUOTIENT and len(reduced_inputs) == 2
    return State(Dependence.DEPENDENT, cause=cause._replace(is_ratio=is_ratio))
