"""One float32 encodes both the pending micro-batches and the assigned accumulation steps."""

import numpy as np
import pytest

from accumshim.core.counter import (
    MAX_ACCUMULATION_STEPS,
    AccumulationSteps,
    decode_count,
    decode_pending,
    encode_count,
)

INITIAL_STEPS = 7
# The pending count can exceed the accumulation steps if those were reduced during a cycle.
PENDING_COUNTS = [0, 1, 5, MAX_ACCUMULATION_STEPS - 1]
ASSIGNED_STEPS = [1, 2, 100, MAX_ACCUMULATION_STEPS]


@pytest.mark.parametrize(
    "pending, assigned_steps, expected",
    [(0, None, 0.0), (3, None, 3.0), (0, 1, -4096.0), (3, 8, -32765.0), (4095, 1, -1.0), (0, 4096, -16777216.0)],
)
def test_encoding_matches_the_values_in_saved_files(pending, assigned_steps, expected):
    assert encode_count(pending, assigned_steps) == expected


@pytest.mark.parametrize("pending", [0, 3, MAX_ACCUMULATION_STEPS + 1])
def test_count_without_assigned_steps_decodes_to_the_initial_steps(pending):
    encoded = encode_count(pending, None)
    assert decode_count(encoded, INITIAL_STEPS) == (pending, INITIAL_STEPS)
    assert decode_pending(encoded) == pending


@pytest.mark.parametrize("pending", PENDING_COUNTS)
@pytest.mark.parametrize("assigned_steps", ASSIGNED_STEPS)
def test_count_with_assigned_steps_round_trips_through_float32(pending, assigned_steps):
    stored_value = float(np.float32(encode_count(pending, assigned_steps)))
    assert decode_count(stored_value, INITIAL_STEPS) == (pending, assigned_steps)
    assert decode_pending(stored_value) == pending


@pytest.mark.parametrize("assigned_steps", [None, *ASSIGNED_STEPS])
def test_float32_increments_change_only_the_pending_count(assigned_steps):
    increments = np.ones(MAX_ACCUMULATION_STEPS, np.float32)
    increments[0] = encode_count(0, assigned_steps)
    stored_values = np.cumsum(increments, dtype=np.float32)

    decoded = decode_count(stored_values, INITIAL_STEPS, where=np.where)

    np.testing.assert_array_equal(decoded.pending, np.arange(MAX_ACCUMULATION_STEPS))
    np.testing.assert_array_equal(decoded.accumulation_steps, assigned_steps or INITIAL_STEPS)


def test_assigned_steps_override_the_initial_steps():
    assert AccumulationSteps(initial=4).current == 4
    assert AccumulationSteps(initial=4, assigned=2).current == 2


@pytest.mark.parametrize("initial, assigned, expected", [(1, None, False), (2, None, True), (1, 1, True), (4, 1, True)])
def test_buffers_are_needed_unless_the_steps_have_always_been_one(initial, assigned, expected):
    assert AccumulationSteps(initial, assigned).needs_buffers is expected
