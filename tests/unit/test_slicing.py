"""`BatchPartition` divides a batch into contiguous micro-batches of nearly equal size."""

import math

import numpy as np
import pytest

from accumshim.microbatching.slicing import BatchPartition, MicroBatchSlice, SizeLimits, SliceRun


def generate_sizes(seed, case_count=200):
    """Return random `(batch_size, micro_batch_size)` pairs of Python ints."""
    generator = np.random.RandomState(seed)
    return [(int(generator.randint(1, 300)), int(generator.randint(1, 70))) for _ in range(case_count)]


def get_sizes(partition):
    return [micro_batch.size for micro_batch in partition.get_slices()]


def expand_runs(partition, first_index):
    return [
        partition.get_slice(number, run.size)
        for run in partition.get_runs(first_index)
        for number in range(run.first_index, run.stop_index)
    ]


@pytest.mark.parametrize(
    "batch_size, micro_batch_size, expected_sizes",
    [(8, 4, [4, 4]), (9, 4, [3, 3, 3]), (10, 4, [4, 3, 3]), (3, 8, [3]), (3, 1, [1, 1, 1]), (0, 4, [0])],
)
def test_micro_batch_sizes(batch_size, micro_batch_size, expected_sizes):
    assert get_sizes(BatchPartition(batch_size, SizeLimits(micro_batch_size))) == expected_sizes


def test_get_slices_starts_at_first_index():
    assert BatchPartition(10, SizeLimits(4)).get_slices(1) == [MicroBatchSlice(1, 4, 3), MicroBatchSlice(2, 7, 3)]


def test_get_runs_omits_empty_runs():
    assert BatchPartition(10, SizeLimits(4)).get_runs() == [SliceRun(0, 1, 4), SliceRun(1, 3, 3)]
    assert BatchPartition(10, SizeLimits(4)).get_runs(1) == [SliceRun(1, 3, 3)]
    assert BatchPartition(8, SizeLimits(4)).get_runs() == [SliceRun(0, 2, 4)]
    assert BatchPartition(3, SizeLimits(8)).get_runs(1) == []


@pytest.mark.parametrize("batch_size, expected_sizes", [(10, [4, 3, 3]), (4, [2, 1, 1]), (1, [1, 0, 0]), (0, [0] * 3)])
def test_largest_batch_size_determines_the_count_on_every_replica(batch_size, expected_sizes):
    assert get_sizes(BatchPartition(batch_size, SizeLimits(4), largest_batch_size=10)) == expected_sizes


@pytest.mark.parametrize("seed", range(3))
def test_random_partitions_are_complete_minimal_and_balanced(seed):
    for case in generate_sizes(seed):
        batch_size, micro_batch_size = case
        partition = BatchPartition(batch_size, SizeLimits(micro_batch_size))
        micro_batches = partition.get_slices()
        sizes = get_sizes(partition)
        sample_indices = [index for _, start, size in micro_batches for index in range(start, start + size)]

        assert sample_indices == list(range(batch_size)), case
        assert partition.count == math.ceil(batch_size / micro_batch_size), case
        assert [micro_batch.micro_batch_index for micro_batch in micro_batches] == list(range(partition.count)), case
        assert sizes == sorted(sizes, reverse=True), case
        assert (partition.max_size, partition.min_size) == (sizes[0], sizes[-1]), case
        assert partition.max_size <= min(micro_batch_size, partition.min_size + 1), case


@pytest.mark.parametrize("first_index", [0, 1, 2])
def test_random_runs_contain_the_same_micro_batches_as_get_slices(first_index):
    for case in generate_sizes(seed=first_index):
        batch_size, micro_batch_size = case
        partition = BatchPartition(batch_size, SizeLimits(micro_batch_size))
        assert expand_runs(partition, first_index) == partition.get_slices(first_index), case


@pytest.mark.parametrize("first_index", [0, 1])
def test_non_static_batch_size_gives_the_same_micro_batches(first_index):
    for case in generate_sizes(seed=first_index):
        batch_size, micro_batch_size = case
        static_partition = BatchPartition(batch_size, SizeLimits(micro_batch_size))
        # Like a traced tensor, a NumPy integer is not an int.
        dynamic_partition = BatchPartition(np.int32(batch_size), SizeLimits(micro_batch_size), maximum=np.maximum)

        assert static_partition.is_static and not dynamic_partition.is_static
        assert len(dynamic_partition.get_runs(first_index)) == 2, case
        assert expand_runs(dynamic_partition, first_index) == static_partition.get_slices(first_index), case


@pytest.mark.parametrize(
    "batch_size, max_size, expected_sizes",
    [(7, 2, [3, 2, 2]), (3, 2, [3]), (6, 2, [2, 2, 2]), (4, 3, [2, 2]), (1, 2, [1]), (0, 2, [0]), (3, 1, [1, 1, 1])],
)
def test_micro_batch_sizes_when_avoiding_a_single_sample(batch_size, max_size, expected_sizes):
    assert get_sizes(BatchPartition(batch_size, SizeLimits(max_size, avoids_single_sample=True))) == expected_sizes


def test_single_sample_is_allowed_by_default():
    assert get_sizes(BatchPartition(7, SizeLimits(2))) == [2, 2, 2, 1]


@pytest.mark.parametrize("max_size", range(2, 8))
def test_avoiding_a_single_sample_exceeds_max_size_only_for_an_odd_batch_in_pairs(max_size):
    for batch_size in range(2, 40):
        sizes = get_sizes(BatchPartition(batch_size, SizeLimits(max_size, avoids_single_sample=True)))
        is_odd_batch_in_pairs = max_size == 2 and batch_size % 2 == 1

        assert sum(sizes) == batch_size and min(sizes) >= 2, batch_size
        assert [size for size in sizes if size > max_size] == ([3] if is_odd_batch_in_pairs else []), batch_size
