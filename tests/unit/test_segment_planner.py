"""Call trees and their schedules, built without a framework. All sizes are elements per sample."""

import random

import pytest

from accumshim.microbatching.segments import planner
from accumshim.microbatching.segments.call_tree import BoundaryTensor, LayerCall
from accumshim.microbatching.segments.planner import Action, create_schedule, find_last_uses

RUN, SPLIT, RECOMPUTE, DESCEND = Action.RUN, Action.SPLIT, Action.RECOMPUTE, Action.DESCEND


def create_root(is_graph=True):
    root = LayerCall("model", is_graph=is_graph)
    root.inputs = [BoundaryTensor(1, is_batch_major=True)]
    root.inputs[0].is_model_input = True
    return root


def append_call(parent, activation_count, output_count=1, needs_full_batch=False, inputs=None):
    """Append a child whose output is that of `parent`. By default, it takes the output of the previous child."""
    call = LayerCall(f"layer_{len(parent.children)}", parent)
    call.inputs = inputs or parent.output_tensors or parent.inputs
    call.outputs = parent.outputs = [BoundaryTensor(output_count, is_batch_major=True)]
    call.own_element_count = activation_count
    call.needs_full_batch = needs_full_batch
    return call


def create_chain(activation_counts, dependent_indices=(), is_graph=True):
    root = create_root(is_graph)
    for index, activation_count in enumerate(activation_counts):
        append_call(root, activation_count, needs_full_batch=index in dependent_indices)
    return root


def list_segments(schedule):
    return [(segment.start, segment.stop, segment.action) for segment in schedule.segments]


def test_calls_are_iterated_in_start_order():
    root = create_chain([10, 20])
    first_call, second_call = root.children
    inner_call = append_call(first_call, 5)
    assert list(root.iterate_calls()) == [root, first_call, inner_call, second_call]
    assert inner_call.get_path() == (root, first_call, inner_call)
    assert (first_call.count_activations(), root.count_activations()) == (15, 35)


def test_output_tensors_omit_other_leaves():
    call, tensor = LayerCall("layer"), BoundaryTensor()
    call.outputs = [None, tensor]
    assert call.output_tensors == [tensor]


def test_key_is_equal_across_traces_and_distinguishes_calls_of_a_shared_layer():
    model, shared_layer = object(), object()

    def trace_keys():
        root = LayerCall(model)
        for _ in range(2):
            LayerCall(shared_layer, LayerCall(shared_layer, root))
        return [call.get_key() for call in root.iterate_calls()]

    assert trace_keys() == trace_keys()
    assert len(set(trace_keys())) == 5


def test_unrepeatable_call_affects_its_ancestors_but_not_its_siblings():
    root = create_chain([10, 10])
    inner_call = append_call(root.children[0], 5)
    inner_call.mark_unrepeatable()
    assert [call.is_isolated for call in root.iterate_calls()] == [False, False, False, True]
    assert [call.is_independent() for call in root.iterate_calls()] == [False, False, False, True]
    assert [call for call in root.iterate_calls() if call.needs_full_batch] == [inner_call]


def test_last_use_of_a_skip_connection_and_of_an_output():
    root = create_chain([10, 10])
    first_output, second_output = (call.outputs[0] for call in root.children)
    [output] = append_call(root, 10, inputs=[first_output, second_output]).outputs
    assert find_last_uses(root) == {root.inputs[0]: 0, first_output: 2, second_output: 2, output: 3}


def test_call_without_children_has_no_segments():
    root = create_root()
    root.own_element_count = 7
    schedule = create_schedule(root, is_last=True)
    assert (schedule.segments, schedule.retained, schedule.peak, schedule.peak_call) == ([], 7, 7, root)


@pytest.mark.parametrize("is_last, head_action, retained", [(True, RUN, 11), (False, RECOMPUTE, 2)])
def test_encoder_is_split_and_head_is_recomputed_unless_it_is_last(is_last, head_action, retained):
    root = create_chain([100, 100, 5, 5], dependent_indices=[2, 3])
    root.children[2].outputs[0].element_count = 5  # a boundary between the two would save nothing
    schedule = create_schedule(root, is_last)
    assert list_segments(schedule) == [(0, 2, SPLIT), (2, 4, head_action)]
    assert schedule.retained == retained


def test_layers_after_a_dependent_first_layer_are_split():
    schedule = create_schedule(create_chain([1, 100, 100], dependent_indices=[0]), is_last=True)
    assert list_segments(schedule) == [(0, 1, RUN), (1, 3, SPLIT)]
    assert schedule.peak == 1 + 2 * (1 + 1)


def test_model_input_needs_no_gradient_memory():
    root = create_chain([100])
    root.inputs[0].element_count = 10
    assert create_schedule(root, is_last=False).peak == 2
    root.inputs[0].is_model_input = False
    assert create_schedule(root, is_last=False).peak == 22


def test_dependent_blocks_are_recomputed_one_at_a_time():
    schedule = create_schedule(create_chain([100] * 4, dependent_indices=range(4)), is_last=True)
    assert list_segments(schedule) == [(0, 1, RECOMPUTE), (1, 2, RECOMPUTE), (2, 3, RECOMPUTE), (3, 4, RUN)]
    assert schedule.peak == 103


def test_peak_of_a_uniform_chain_grows_with_the_square_root_of_its_length():
    schedule = create_schedule(create_chain([1] * 100, dependent_indices=range(100)), is_last=True)
    assert schedule.peak <= 2 * 100**0.5


def test_only_the_nodes_of_a_graph_are_grouped():
    assert list_segments(create_schedule(create_chain([100, 100]), is_last=True)) == [(0, 2, SPLIT)]
    schedule = create_schedule(create_chain([100, 100], is_graph=False), is_last=True)
    assert list_segments(schedule) == [(0, 1, SPLIT), (1, 2, SPLIT)]


def test_call_that_is_not_isolated_runs_once():
    root = create_chain([100, 100, 100])
    root.children[1].is_isolated = False
    assert list_segments(create_schedule(root, is_last=False)) == [(0, 1, SPLIT), (1, 2, RUN), (2, 3, SPLIT)]


@pytest.mark.parametrize("boundary_name", ["inputs", "outputs"])
def test_call_is_recomputed_if_a_boundary_tensor_is_not_batch_major(boundary_name):
    root = create_chain([100, 100], dependent_indices=[1])
    assert create_schedule(root, is_last=True).segments[0].action is SPLIT
    getattr(root.children[0], boundary_name)[0].is_batch_major = False
    assert create_schedule(root, is_last=True).segments[0].action is RECOMPUTE


def test_call_without_tensor_arguments_is_not_split():
    root = create_chain([100, 100], dependent_indices=[1])
    root.children[0].inputs = []
    assert list_segments(create_schedule(root, is_last=True)) == [(0, 1, RECOMPUTE), (1, 2, RUN)]


def test_segment_retains_a_skip_connection():
    root = create_root()
    skip_source = append_call(root, 100, output_count=3)
    encoder = append_call(root, 100)
    append_call(root, 1, needs_full_batch=True, inputs=[*skip_source.outputs, *encoder.outputs])
    first_segment = create_schedule(root, is_last=True).segments[0]
    assert (first_segment.stop, first_segment.action, first_segment.retained) == (2, SPLIT, 4)


def test_planner_descends_into_a_call_with_a_dependent_child():
    root = create_root()
    block = append_call(root, 2)
    block.outputs = []
    encoder, head = append_call(block, 100), append_call(block, 10, needs_full_batch=True)
    root.outputs = block.outputs

    schedule = create_schedule(root, is_last=True)

    assert list_segments(schedule) == [(0, 1, DESCEND)]
    assert schedule.find_call_groups(SPLIT) == [[encoder]]
    assert schedule.find_call_groups(RUN) == [[head]]
    assert (schedule.peak, schedule.peak_call) == (2 + 1 + 10, head)


def test_peak_call_is_the_largest_call_of_the_segment_with_the_peak():
    root = create_chain([1000, 10, 50, 10], dependent_indices=[1, 2, 3])
    assert create_schedule(root, is_last=True).peak_call is root.children[2]


def create_random_graph(rng):
    root = create_root()
    tensors = list(root.inputs)
    for _ in range(rng.randint(1, 7)):
        output_count = rng.randint(1, 8)
        inputs = list(dict.fromkeys([tensors[-1], rng.choice(tensors)]))
        activation_count = output_count * rng.choice([1, 2, 5, 20])
        call = append_call(root, activation_count, output_count, needs_full_batch=rng.random() < 0.4, inputs=inputs)
        call.is_isolated = rng.random() < 0.9
        call.outputs[0].is_batch_major = rng.random() < 0.9
        tensors += call.outputs
    return root


def compute_segment_costs(root, start, stop):
    """Return one `(retained, peak)` pair per valid action on `root.children[start:stop]`."""
    calls = root.children[start:stop]
    produced_tensors = {tensor for call in calls for tensor in call.outputs}
    inputs = {tensor for call in calls for tensor in call.inputs} - produced_tensors
    outputs = produced_tensors & {*root.outputs, *(tensor for call in root.children[stop:] for tensor in call.inputs)}
    activation_count = sum(call.own_element_count for call in calls)
    output_count = sum(tensor.element_count for tensor in outputs)
    input_count = sum(tensor.element_count for tensor in inputs if not tensor.is_model_input)

    costs = {RUN: (activation_count, activation_count)}
    if all(call.is_isolated for call in calls):
        costs[RECOMPUTE] = (output_count, activation_count + output_count)
        is_batch_major = all(tensor.is_batch_major for tensor in inputs | outputs)
        if is_batch_major and not any(call.needs_full_batch for call in calls):
            costs[SPLIT] = (output_count, 2 * (input_count + output_count))
    return costs


def iterate_all_peaks(root, start=0, retained=0, peak=0):
    """Yield the peak of every partition of the children into segments, with every valid choice of actions."""
    if start == len(root.children):
        yield peak
    for stop in range(start + 1, len(root.children) + 1):
        for segment_retained, segment_peak in compute_segment_costs(root, start, stop).values():
            yield from iterate_all_peaks(root, stop, retained + segment_retained, max(peak, retained + segment_peak))


def assert_schedule_is_valid(schedule):
    root = schedule.call
    assert [call for segment in schedule.segments for call in schedule.get_calls(segment)] == root.children
    retained = peak = 0
    for segment in schedule.segments:
        costs = compute_segment_costs(root, segment.start, segment.stop)
        assert (segment.retained, segment.peak) == costs[segment.action]
        peak = max(peak, retained + segment.peak)
        retained += segment.retained
    assert (schedule.retained, schedule.peak) == (retained, peak)


@pytest.mark.parametrize("tolerance", [1.0, planner._PEAK_TOLERANCE])
def test_peak_is_within_tolerance_of_the_brute_force_minimum(tolerance, monkeypatch):
    monkeypatch.setattr(planner, "_PEAK_TOLERANCE", tolerance)
    actions = set()
    for seed in range(100):
        root = create_random_graph(random.Random(seed))
        min_peak = min(iterate_all_peaks(root))
        for is_last in (False, True):
            schedule = create_schedule(root, is_last)
            assert_schedule_is_valid(schedule)
            assert min_peak <= schedule.peak <= tolerance * min_peak, f"seed={seed}, is_last={is_last}"
            actions.update(segment.action for segment in schedule.segments)
    assert actions == {RUN, SPLIT, RECOMPUTE}
