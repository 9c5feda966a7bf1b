"""The dependence analysis, on traces that are built by hand at two batch sizes.

A program is a function of a `TraceBuilder` and of its input `x`, whose shape is `(batch_size, 4)`.
"""

import functools

import numpy as np
import pytest

from accumshim.microbatching.analysis.dependence import Cause, Dependence, analyze_dependence, locate_dependence
from accumshim.microbatching.analysis.trace import Operand, OpKind, Role, Trace, Value, index_op_kinds
from accumshim.microbatching.analysis.trace_pair import BatchAxis, TracePair, find_varying_scopes

BATCH_SIZES = (6, 18)
KEY = "output"
BOUNDARY_OP_NAME = "boundary"


class TraceBuilder:
    """Has a method for each op that the programs use, which computes the output's shape as NumPy would."""

    def __init__(self, batch_size):
        self.trace = Trace(batch_size)
        self.size = batch_size
        self.scope = "model"

    def apply(self, kind, *operands, shape=None, is_float=True):
        """Add an op. Without `shape`, its operands are broadcast."""
        operands = [operand if isinstance(operand, Operand) else Operand(operand) for operand in operands]
        if shape is None:
            shape = np.broadcast(*(np.empty(operand.value.shape) for operand in operands), 0).shape
        output = Value(shape, is_float)
        self.trace.add_op(kind.name.lower(), kind, operands, [output], self.scope)
        return output

    def create_constant(self, array):
        return self.trace.add_source(OpKind.CONSTANT, Value(np.shape(array), True, lambda: array), self.scope)

    def create_weight(self, *shape):
        return self.trace.add_source(OpKind.EXTERNAL, Value(shape), self.scope)

    def read_batch_size(self, x):
        size = self.apply(OpKind.SHAPE, x, shape=(), is_float=False)
        size.evaluate = lambda: np.array(self.size)
        return size

    def fill(self, *shape):
        return self.apply(OpKind.BROADCAST, self.create_constant(1.0), shape=shape)

    def add(self, *operands):
        return self.apply(OpKind.LINEAR, *operands)

    def multiply(self, first, second):
        return self.apply(OpKind.PRODUCT, first, second)

    def divide(self, numerator, denominator):
        return self.apply(OpKind.QUOTIENT, numerator, denominator)

    def tanh(self, x):
        return self.apply(OpKind.NONLINEAR, x)

    def matmul(self, first, second):
        return self.apply(OpKind.PRODUCT, first, second, shape=(first.shape[0], second.shape[1]))

    def transpose(self, x):
        return self.apply(OpKind.LINEAR, x, shape=x.shape[::-1])

    def reshape(self, x, *shape):
        return self.apply(OpKind.RESHAPE, x, shape=np.empty(x.shape).reshape(shape).shape)

    def tile(self, x, *repeats):
        return self.apply(OpKind.TILE, x, shape=np.tile(np.empty(x.shape), repeats).shape)

    def softmax(self, x, axis):
        return self.apply(OpKind.NONLINEAR, Operand(x, mixed_axes=[axis]))

    def slice(self, x, axis, length):
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        return self.apply(OpKind.LINEAR, Operand(x, indexed_axes=[axis]), shape=shape)

    def where(self, condition, first, second):
        return self.apply(OpKind.LINEAR, Operand(condition, Role.SELECTOR), first, second)

    def branch(self, condition, first, second):
        return self.apply(OpKind.LINEAR, Operand(condition, Role.CONTROL), first, second)

    def reduce(self, kind, x, axis=None):
        return self.apply(kind, x, shape=np.zeros(x.shape).sum(axis).shape)

    def sum(self, x, axis=None):
        return self.reduce(OpKind.SUM, x, axis)

    def mean(self, x, axis=None):
        return self.reduce(OpKind.MEAN, x, axis)

    def max(self, x, axis=None):
        return self.reduce(OpKind.NONLINEAR, x, axis)

    def call_layer(self, scope, function, x):
        """Apply `function` in `scope`, and mark its result with a boundary op."""
        outer_scope, self.scope = self.scope, scope
        result = function(x)
        self.scope = outer_scope
        output = Value(result.shape, result.is_float)
        self.trace.add_op(BOUNDARY_OP_NAME, OpKind.LINEAR, [Operand(result)], [output], outer_scope)
        return output

    def loop(self, initial_value, body):
        """Return the carried value, which `body` replaces in each iteration."""
        carried_value = self.add(initial_value)
        merge = self.trace.ops[-1]
        merge.operands.append(Operand(body(carried_value)))
        return carried_value


def build_trace(program, batch_size):
    builder = TraceBuilder(batch_size)
    results = program(builder, builder.trace.add_source(OpKind.INPUT, Value((batch_size, 4))))
    builder.trace.results = results if isinstance(results, dict) else {KEY: results}
    return builder.trace


def analyze_program(program):
    return analyze_dependence(*(build_trace(program, batch_size) for batch_size in BATCH_SIZES))


def create_pair(program):
    """Return the pair of traces, and the result of the larger one."""
    pair = TracePair(*(build_trace(program, batch_size) for batch_size in BATCH_SIZES))
    return pair, pair.large.results[KEY]


def parametrize_programs(**programs):
    return pytest.mark.parametrize("program", list(programs.values()), ids=list(programs))


def assert_proved(report, expected_dependence, expected_degree, expected_axes):
    state, batch_axes = report.results[KEY]
    assert report.unknown_causes == []
    assert (state.dependence, state.degree, batch_axes) == (expected_dependence, expected_degree, expected_axes)


@parametrize_programs(
    identity=lambda ops, x: x,
    dense=lambda ops, x: ops.tanh(ops.add(ops.matmul(x, ops.create_weight(4, 3)), ops.create_weight(3))),
    feature_axis_as_long_as_the_small_batch=lambda ops, x: ops.softmax(ops.matmul(x, ops.create_weight(4, 6)), 1),
    feature_axis_as_long_as_the_large_batch=lambda ops, x: ops.softmax(ops.matmul(x, ops.create_weight(4, 18)), -1),
    feature_mean=lambda ops, x: ops.add(x, ops.reshape(ops.mean(x, 1), -1, 1)),
    feature_maximum=lambda ops, x: ops.max(x, 1),
    feature_slice=lambda ops, x: ops.slice(x, 1, 2),
    feature_tile=lambda ops, x: ops.tile(x, 1, 2),
    transposed_softmax=lambda ops, x: ops.transpose(ops.softmax(ops.transpose(x), 0)),
    merged_axes=lambda ops, x: ops.reshape(ops.tanh(ops.reshape(x, -1, 2)), -1, 4),
    merged_time_major_axes=lambda ops, x: ops.transpose(ops.reshape(ops.reshape(ops.transpose(x), -1), 4, -1)),
    dropout=lambda ops, x: ops.multiply(x, ops.apply(OpKind.RANDOM, shape=x.shape)),
    noise=lambda ops, x: ops.apply(OpKind.RANDOM, shape=x.shape),
    filled_tensor=lambda ops, x: ops.add(x, ops.fill(*x.shape)),
    uniform_constant=lambda ops, x: ops.add(x, ops.create_constant(np.ones(x.shape))),
    tiled_class_token=lambda ops, x: ops.add(x, ops.tile(ops.create_weight(1, 4), ops.size, 1)),
    per_sample_condition=lambda ops, x: ops.where(ops.tanh(x), x, ops.create_constant(0.0)),
    branch_on_weight=lambda ops, x: ops.branch(ops.create_weight(), x, ops.tanh(x)),
    unlisted_op_on_weight=lambda ops, x: ops.add(x, ops.apply(OpKind.UNLISTED, ops.create_weight(4))),
    batch_norm=lambda ops, x: ops.add(x, ops.reduce(OpKind.BATCH_NORM, x, 0)),
    canceled_batch_size=lambda ops, x: ops.divide(ops.multiply(x, ops.read_batch_size(x)), ops.read_batch_size(x)),
    unused_batch_maximum=lambda ops, x: [ops.max(x, 0), ops.tanh(x)][1],
    write_to_a_column=lambda ops, x: ops.apply(OpKind.WRITE, x, ops.slice(x, 1, 1)),
    recurrence=lambda ops, x: ops.loop(ops.fill(*x.shape), lambda state: ops.tanh(ops.add(state, x))),
)
def test_per_sample_program_is_proved(program):
    assert_proved(analyze_program(program), Dependence.PER_SAMPLE, 0, [BatchAxis(0, 1)])


@pytest.mark.parametrize(
    "program, expected_axis",
    [
        pytest.param(lambda ops, x: ops.transpose(x), BatchAxis(1, 1), id="transposed"),
        pytest.param(lambda ops, x: ops.reshape(x, -1), BatchAxis(0, 4), id="flattened"),
    ],
)
def test_batch_axis_of_a_result_is_found(program, expected_axis):
    assert_proved(analyze_program(program), Dependence.PER_SAMPLE, 0, [expected_axis])


@parametrize_programs(
    mean=lambda ops, x: ops.mean(ops.tanh(x)),
    zero_coefficient=lambda ops, x: ops.multiply(ops.create_constant(0.0), ops.mean(x)),
    offset=lambda ops, x: ops.add(ops.mean(x), ops.create_weight()),
    feature_sum_of_means=lambda ops, x: ops.sum(ops.mean(x, 0)),
    two_means=lambda ops, x: ops.add(ops.mean(x), ops.mean(ops.tanh(x))),
    sum_by_static_size=lambda ops, x: ops.divide(ops.sum(x), ops.create_constant(4 * ops.size)),
    sum_by_dynamic_size=lambda ops, x: ops.divide(ops.sum(x), ops.read_batch_size(x)),
    sum_by_counted_size=lambda ops, x: ops.divide(ops.sum(x), ops.sum(ops.fill(ops.size))),
    sum_of_fractions=lambda ops, x: ops.sum(ops.multiply(x, ops.create_constant(1 / ops.size))),
)
def test_mean_over_the_samples_has_degree_zero(program):
    assert_proved(analyze_program(program), Dependence.REDUCED, 0, [])


@parametrize_programs(
    sum=lambda ops, x: ops.sum(ops.tanh(x)),
    vector=lambda ops, x: ops.sum(x, 0),
    feature_mean_of_sums=lambda ops, x: ops.mean(ops.sum(x, 0)),
    added_to_zero=lambda ops, x: ops.add(ops.create_constant(0.0), ops.sum(x)),
    mean_times_size=lambda ops, x: ops.multiply(ops.mean(x), ops.read_batch_size(x)),
    outer_products=lambda ops, x: ops.matmul(ops.transpose(x), x),
)
def test_sum_over_the_samples_has_degree_one(program):
    assert_proved(analyze_program(program), Dependence.REDUCED, 1, [])


def test_weight_penalty_is_shared():
    assert_proved(analyze_program(lambda ops, x: ops.max(ops.create_weight(4, 6))), Dependence.SHARED, 0, [])


@parametrize_programs(
    centered=lambda ops, x: ops.add(x, ops.mean(x, 0)),
    centered_behind_closed_gate=lambda ops, x: ops.add(x, ops.multiply(ops.create_constant(0.0), ops.mean(x, 0))),
    centered_in_one_branch=lambda ops, x: ops.branch(ops.create_weight(), x, ops.add(x, ops.mean(x, 0))),
    centered_in_a_loop=lambda ops, x: ops.loop(x, lambda state: ops.add(state, ops.mean(state, 0))),
    centered_before_unlisted_op=lambda ops, x: ops.apply(OpKind.UNLISTED, ops.add(x, ops.mean(x, 0))),
    softmax_after_unlisted_op=lambda ops, x: ops.softmax(ops.apply(OpKind.UNLISTED, x), 0),
    divided_by_maximum=lambda ops, x: ops.divide(x, ops.max(x)),
    batch_softmax=lambda ops, x: ops.softmax(x, 0),
    transposed_batch_softmax=lambda ops, x: ops.softmax(ops.transpose(x), -1),
    merged_batch_softmax=lambda ops, x: ops.softmax(ops.reshape(x, -1), 0),
    similarities=lambda ops, x: ops.matmul(x, ops.transpose(x)),
    summed_similarities=lambda ops, x: ops.sum(ops.matmul(x, ops.transpose(x)), 1),
    shuffled=lambda ops, x: ops.apply(OpKind.SHUFFLE, x),
    all_but_one_sample=lambda ops, x: ops.slice(x, 0, ops.size - 1),
    selected_by_mean=lambda ops, x: ops.where(ops.mean(x), ops.create_weight(), ops.create_weight()),
    function_of_mean=lambda ops, x: ops.tanh(ops.mean(x)),
    product_of_means=lambda ops, x: ops.multiply(ops.mean(x), ops.mean(x)),
    reciprocal_of_mean=lambda ops, x: ops.divide(ops.create_constant(1.0), ops.mean(x)),
)
def test_cross_sample_dependency_is_found(program):
    state = analyze_program(program).results[KEY].state
    assert state.dependence is Dependence.DEPENDENT
    assert not state.cause.is_batch_size and not state.cause.is_ratio


@parametrize_programs(
    static_size=lambda ops, x: ops.divide(x, ops.create_constant(ops.size)),
    dynamic_size=lambda ops, x: ops.multiply(x, ops.read_batch_size(x)),
    counted_size=lambda ops, x: ops.divide(x, ops.sum(ops.fill(ops.size))),
    square_root_of_size=lambda ops, x: ops.multiply(x, ops.create_constant(ops.size**0.5)),
    added_size=lambda ops, x: ops.add(x, ops.read_batch_size(x)),
    selected_by_size=lambda ops, x: ops.where(ops.read_batch_size(x), x, ops.tanh(x)),
    bessel_correction=lambda ops, x: ops.divide(ops.sum(x), ops.create_constant(ops.size - 1)),
    mean_by_size=lambda ops, x: ops.divide(ops.mean(x), ops.read_batch_size(x)),
    sum_times_size=lambda ops, x: ops.multiply(ops.sum(x), ops.read_batch_size(x)),
    sum_plus_mean=lambda ops, x: ops.add(ops.sum(x), ops.mean(x)),
    sum_plus_one=lambda ops, x: ops.add(ops.sum(x), ops.create_constant(1.0)),
)
def test_dependency_on_the_batch_size_is_found(program):
    state = analyze_program(program).results[KEY].state
    assert state.dependence is Dependence.DEPENDENT
    assert state.cause.is_batch_size


def test_masked_mean_is_a_ratio():
    state = analyze_program(lambda ops, x: ops.divide(ops.sum(x), ops.sum(ops.tanh(x)))).results[KEY].state
    assert state.dependence is Dependence.DEPENDENT
    assert state.cause.is_ratio


@parametrize_programs(
    unlisted_op=lambda ops, x: ops.apply(OpKind.UNLISTED, x),
    first_sample=lambda ops, x: ops.add(x, ops.slice(x, 0, 1)),
    half_of_the_samples=lambda ops, x: ops.slice(x, 0, ops.size // 2),
    gathered_samples=lambda ops, x: ops.apply(OpKind.LINEAR, Operand(x, indexed_axes=[0])),
    sample_index=lambda ops, x: ops.add(x, ops.apply(OpKind.LINEAR, shape=(ops.size, 1))),
    constant_sample_index=lambda ops, x: ops.add(x, ops.create_constant(np.arange(ops.size)[:, None])),
    reshape_in_place_of_transpose=lambda ops, x: ops.transpose(ops.reshape(x, 4, -1)),
    tiled_batch_as_features=lambda ops, x: ops.reshape(ops.tile(x, 2, 1), -1, 8),
    tiled_batch_plus_merged_axes=lambda ops, x: ops.add(ops.tile(x, 2, 1), ops.reshape(ops.tile(x, 1, 2), -1, 4)),
    write_to_one_sample=lambda ops, x: ops.apply(OpKind.WRITE, x, ops.create_weight(4)),
    branch_on_data=lambda ops, x: ops.branch(ops.mean(x), x, ops.tanh(x)),
    branch_on_size=lambda ops, x: ops.branch(ops.read_batch_size(x), x, ops.tanh(x)),
    unknown_shape=lambda ops, x: ops.apply(OpKind.LINEAR, x, shape=(None, 4)),
)
def test_undecidable_program_is_neither_proved_nor_refused(program):
    report = analyze_program(program)
    assert report.unknown_causes
    assert report.results[KEY].state.dependence is not Dependence.DEPENDENT


def test_loop_over_the_samples_is_not_proved():
    report = analyze_program(lambda ops, x: ops.add(x, *(ops.slice(x, 0, 1) for _ in range(ops.size))))
    assert report.has_unmatched_ops and report.unknown_causes
    assert report.results[KEY].state.dependence is not Dependence.DEPENDENT


def test_cause_has_the_scope_of_the_reduction():
    def program(ops, x):
        ops.scope = "model/statistics"
        mean = ops.mean(x, 0)
        ops.scope = "model/head"
        return {"independent": ops.tanh(x), "centered": ops.tanh(ops.add(x, mean))}

    results = analyze_program(program).results
    assert results["independent"].state.dependence is Dependence.PER_SAMPLE
    assert results["centered"].state.cause.scope == "model/statistics"


def test_constant_that_python_computes_from_the_data_is_not_taken_for_the_batch_size():
    def program(ops, x):
        ops.trace.escaped_values.append((x, "model/reader"))
        return ops.multiply(x, ops.create_constant(ops.size + 0.5))

    report = analyze_program(program)
    assert report.unknown_causes == [Cause("model/reader", "Python code reads a tensor")]
    assert report.results[KEY].state.dependence is not Dependence.DEPENDENT


def test_python_code_may_read_a_weight():
    def program(ops, x):
        ops.trace.escaped_values.append((ops.create_weight(), "model/reader"))
        return ops.tanh(x)

    assert_proved(analyze_program(program), Dependence.PER_SAMPLE, 0, [BatchAxis(0, 1)])


def test_custom_gradient_is_not_proved():
    def program(ops, x):
        ops.trace.custom_gradient_scopes.append("model/clip")
        return ops.tanh(x)

    assert [cause.scope for cause in analyze_program(program).unknown_causes] == ["model/clip"]


def test_slice_that_covers_the_batch_axis_only_in_the_small_trace_is_not_proved():
    def program(ops, x):
        return ops.add(Operand(x, indexed_axes=[0] if ops.size == max(BATCH_SIZES) else []))

    assert analyze_program(program).unknown_causes


def locate_in_program(program):
    return locate_dependence(create_pair(program)[0], lambda op: op.name == BOUNDARY_OP_NAME)


def locate_in_layers(**layer_programs):
    """Apply the programs in order, each as a layer whose scope is its keyword."""

    def program(ops, x):
        for scope, layer_program in layer_programs.items():
            x = ops.call_layer(scope, functools.partial(layer_program, ops), x)
        return x

    return locate_in_program(program)


def center_samples(ops, x):
    return ops.add(x, ops.mean(x, 0))


def test_independent_layers_have_no_locations():
    assert locate_in_layers(first=TraceBuilder.tanh, second=TraceBuilder.tanh) == ([], [])


@parametrize_programs(
    centered=center_samples,
    batch_softmax=lambda ops, x: ops.softmax(x, 0),
    scaled_by_batch_size=lambda ops, x: ops.multiply(x, ops.read_batch_size(x)),
)
def test_each_dependent_layer_is_located_and_its_successors_are_not(program):
    locations = locate_in_layers(first=program, second=TraceBuilder.tanh, third=program, fourth=TraceBuilder.tanh)
    assert locations == (["first", "third"], [])


def test_unlisted_op_is_located_as_unknown_and_does_not_hide_a_later_dependency():
    locations = locate_in_layers(unlisted=lambda ops, x: ops.apply(OpKind.UNLISTED, x), centering=center_samples)
    assert locations == (["centering"], ["unlisted"])


def test_batch_size_is_located_where_it_is_combined_with_the_samples():
    def program(ops, x):
        batch_size = ops.call_layer("size", ops.read_batch_size, x)
        return ops.call_layer("scaling", lambda x: ops.multiply(x, batch_size), x)

    assert locate_in_program(program) == (["scaling"], [])


@pytest.mark.parametrize(
    "compute_result, expected_scopes",
    [
        pytest.param(lambda ops, x: ops.mean(x), [], id="mean"),
        pytest.param(lambda ops, x: ops.sum(x), [], id="sum"),
        pytest.param(lambda ops, x: ops.tanh(ops.mean(x)), ["head"], id="function_of_mean"),
        pytest.param(lambda ops, x: ops.apply(OpKind.SUM, x, shape=(), is_float=False), ["head"], id="integer_sum"),
        pytest.param(lambda ops, x: ops.reshape(x, -1), ["head"], id="flattened"),
    ],
)
def test_result_that_cannot_be_combined_from_micro_batches_is_located(compute_result, expected_scopes):
    def program(ops, x):
        hidden = ops.call_layer("encoder", ops.tanh, x)
        ops.scope = "head"
        return compute_result(ops, hidden)

    assert locate_in_program(program) == (expected_scopes, [])


@pytest.mark.parametrize(
    "get_shape, expected_axes",
    [
        pytest.param(lambda size: (6, 18), [], id="fixed"),
        pytest.param(lambda size: (size, None), [BatchAxis(0, 1)], id="unknown_length"),
        pytest.param(lambda size: (2, 3 * size, size), [BatchAxis(1, 3), BatchAxis(2, 1)], id="two_axes"),
        pytest.param(lambda size: (size + 6,), None, id="offset"),
        pytest.param(lambda size: (size // 2,), None, id="fraction"),
        pytest.param(lambda size: (size * size,), None, id="square"),
        pytest.param(lambda size: (None, 4), None, id="unknown_batch_axis"),
        pytest.param(lambda size: (1,) * size, None, id="varying_rank"),
    ],
)
def test_batch_axes_are_proportional_to_the_batch_size(get_shape, expected_axes):
    pair, value = create_pair(lambda ops, x: ops.create_weight(*get_shape(ops.size)))
    assert pair.get_batch_axes(value) == expected_axes


@pytest.mark.parametrize(
    "get_array, expected_degree",
    [
        pytest.param(lambda size: np.array([1.0, np.nan]), 0, id="fixed_with_nan"),
        pytest.param(lambda size: np.ones(size), 0, id="repeated_element"),
        pytest.param(lambda size: np.array([size, 2 * size]), 1, id="proportional"),
        pytest.param(lambda size: np.full(size, 1 / size), -1, id="repeated_reciprocal"),
        pytest.param(lambda size: np.float16(1 / size), -1, id="rounded"),
        pytest.param(lambda size: size - 1, None, id="offset"),
        pytest.param(lambda size: np.array([size, 4]), None, id="shape"),
        pytest.param(np.arange, None, id="range"),
        pytest.param(lambda size: np.array(str(size)), None, id="string"),
        pytest.param(lambda size: None, None, id="not_evaluated"),
    ],
)
def test_degree_of_a_constant(get_array, expected_degree):
    pair, value = create_pair(lambda ops, x: ops.create_constant(get_array(ops.size)))
    assert pair.compute_degree(value) == expected_degree


def test_ops_around_an_unmatched_op_are_matched():
    pair, value = create_pair(lambda ops, x: ops.sum(ops.tanh(x) if ops.size == min(BATCH_SIZES) else x))
    assert [op.kind for op in pair.unmatched_ops] == [OpKind.NONLINEAR]
    assert pair.has_fixed_shape(value)


def test_unseeded_random_constant_differs_between_traces_of_one_size():
    def build_scaled_trace(random_state):
        return build_trace(lambda ops, x: ops.multiply(x, ops.create_constant(random_state.uniform())), 6)

    random_state = np.random.RandomState(0)
    first_trace = build_scaled_trace(random_state)
    assert find_varying_scopes(TracePair(first_trace, build_scaled_trace(np.random.RandomState(0)))) == []
    assert find_varying_scopes(TracePair(first_trace, build_scaled_trace(random_state))) == ["model"]


def test_live_ops_are_those_that_a_result_or_an_escaped_value_needs():
    trace = Trace(batch_size=2)
    x = trace.add_source(OpKind.INPUT, Value((2, 4)))
    result, unused_output, escaped_value, unused_value = (Value((2, 2)) for _ in range(4))
    trace.add_op("split", OpKind.LINEAR, [Operand(x)], [result, unused_output], "")
    trace.add_op("unused", OpKind.LINEAR, [Operand(x)], [unused_value], "")
    trace.add_op("escaped", OpKind.LINEAR, [Operand(x)], [escaped_value], "")
    trace.results = {KEY: result}
    trace.escaped_values = [(escaped_value, "")]

    live_outputs = [(op.name, op.outputs) for op in trace.find_live_ops()]
    assert live_outputs == [("input", [x]), ("split", [result]), ("escaped", [escaped_value])]


def test_release_ops_keeps_what_training_needs():
    trace = build_trace(lambda ops, x: ops.tanh(x), 6)
    trace.mutated_input_indices = [0]
    trace.release_ops()
    assert (trace.ops, trace.results, trace.mutated_input_indices) == ([], {}, [0])


def test_op_table_is_indexed_by_name():
    op_kinds = index_op_kinds({OpKind.LINEAR: "add\n    sub", OpKind.SUM: "sum"})
    assert op_kinds == {"add": OpKind.LINEAR, "sub": OpKind.LINEAR, "sum": OpKind.SUM}
