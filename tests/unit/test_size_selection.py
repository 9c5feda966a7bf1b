"""Memory profiles and the selection of a micro-batch size, with a fake estimator in place of a framework."""

from types import SimpleNamespace

import numpy as np
import pytest

from accumshim.microbatching.analysis.memory_estimator import MemoryEstimator
from accumshim.microbatching.analysis.memory_profile import MemoryProfile, SymbolicBatchSize, Timeline
from accumshim.microbatching.analysis.size_selection import BatchShape, SizeSelector, SplitOverhead
from accumshim.microbatching.auto_size import StepSizer
from accumshim.microbatching.batch_norm import is_head_small
from accumshim.microbatching.config import SplitConfig
from accumshim.microbatching.plan import StrategyDecision
from accumshim.microbatching.segments.plan import SegmentMemory


def create_profile(live_bytes, output_bytes=(0, 0, 0), **overrides):
    profile = MemoryProfile(
        live_bytes=np.array(live_bytes, float),
        output_bytes=np.array(output_bytes, float),
        overhead_factor=1.0,
        unused_block_count=0,
        block_bytes_per_sample=0.0,
        runtime_bytes=0.0,
    )
    return profile._replace(**overrides)


class FakeEstimator(MemoryEstimator):
    """A step that needs 9 bytes per input element. 90% of the budget is usable, so each element takes 10 of it."""

    def __init__(self, memory, weight_count=0):
        model = SimpleNamespace(name="fake", trainable_weights=[np.zeros(weight_count, "float32")])
        super().__init__(SplitConfig(model, None, 0, weight=None, exact=True, memory=memory), "train")
        self.profile_count = 0

    def compute_profile(self, batch, batch_size):
        self.profile_count += 1
        return create_profile([[0, 9 * batch.shape[1], 0]], output_bytes=(0, 18, 0))

    def get_available_bytes(self):
        return 16500

    def get_dense_tensors(self, batch):
        return []

    def get_model_variables(self):
        return []

    def get_optimizer_variables(self):
        return []

    def _get_free_device_bytes(self):
        return None


def select_size(
    selector, batch_size=64, length=100, concatenates_outputs=False, prepared_sizes=(), segment_memory=None
):
    """With the default `length`, each sample takes 1,000 bytes of the budget."""
    batch = np.zeros((batch_size, length))
    batch_shape = BatchShape.from_shapes(batch_size, [batch.shape])
    return selector.select_size(batch_shape, batch, SplitOverhead(concatenates_outputs, segment_memory), prepared_sizes)


def create_constant_bytes(byte_count):
    return np.array([byte_count, 0.0, 0.0])


@pytest.mark.parametrize(
    "memory, expected_size",
    [
        pytest.param(64500, None, id="full_batch"),
        pytest.param(20500, 20, id="largest_size"),
        pytest.param(34500, 32, id="nearby_divisor"),
        pytest.param(1500, 1, id="one_sample"),
        pytest.param(None, 16, id="available_memory"),
    ],
)
def test_size_fits_in_the_budget(memory, expected_size):
    decision = select_size(SizeSelector(FakeEstimator(memory)))
    assert decision.micro_batch_size == expected_size
    assert decision.peak_bytes == 900 * (expected_size or 64)


@pytest.mark.parametrize("memory, has_headroom", [(100000, False), (1000000, True)])
def test_headroom_needs_a_budget_far_above_the_peak(memory, has_headroom):
    assert select_size(SizeSelector(FakeEstimator(memory))).has_headroom == has_headroom


@pytest.mark.parametrize("prepared_size, expected_size", [(17, 17), (15, 20), (21, 20), (None, 20)])
def test_slightly_smaller_prepared_size_is_reused(prepared_size, expected_size):
    decision = select_size(SizeSelector(FakeEstimator(20500)), prepared_sizes=[prepared_size])
    assert decision.micro_batch_size == expected_size


def test_accumulated_gradients_reduce_the_size():
    assert select_size(SizeSelector(FakeEstimator(20500, weight_count=1125))).micro_batch_size == 10


def test_concatenated_outputs_reduce_the_size():
    assert select_size(SizeSelector(FakeEstimator(20500)), concatenates_outputs=True).micro_batch_size == 14


def test_sample_above_the_budget_raises():
    with pytest.raises(MemoryError, match="needs about 1,000 bytes for a single sample.*budget is 500 bytes"):
        select_size(SizeSelector(FakeEstimator(500)))


def test_outputs_above_the_budget_raise():
    with pytest.raises(MemoryError, match="6,400 bytes hold the outputs of all 64 samples"):
        select_size(SizeSelector(FakeEstimator(5000)), concatenates_outputs=True)


@pytest.mark.parametrize(
    "length, expected_profile_count",
    [pytest.param(90, 1, id="similar"), pytest.param(50, 2, id="much_shorter"), pytest.param(101, 2, id="longer")],
)
def test_profile_is_reused_only_if_it_is_a_tight_bound(length, expected_profile_count):
    estimator = FakeEstimator(20500)
    selector = SizeSelector(estimator)
    select_size(selector, length=100)
    select_size(selector, length=length)
    assert estimator.profile_count == expected_profile_count


@pytest.mark.parametrize("length, expected_size", [(100, 16), (200, 8), (25, None)])
def test_size_limit_scales_with_the_sample_size(length, expected_size):
    selector = SizeSelector(FakeEstimator(10**9))
    selector.limit_size(BatchShape.from_shapes(64, [(64, 100)]), 16)
    assert select_size(selector, length=length).micro_batch_size == expected_size


def test_processes_use_the_smallest_size():
    class MultiProcessEstimator(FakeEstimator):
        def is_multi_process(self):
            return True

        def all_reduce_min(self, value):
            return min(value, 8)

    assert select_size(SizeSelector(MultiProcessEstimator(10**9))).micro_batch_size == 8


def create_segment_memory(**overrides):
    """By default, the segments need as much memory as a quarter of the batch does without them."""
    memory = SegmentMemory(peak=25, retained=5, unsplit=100, largest_split=50, item_size=4, peak_layer_name="head")
    return memory._replace(**overrides)


def test_combined_segment_memory_retains_every_call_during_the_largest_backward_pass():
    calls = [
        create_segment_memory(peak=40, retained=35, peak_layer_name="first"),
        create_segment_memory(peak=25, retained=5, peak_layer_name="second"),
    ]
    assert SegmentMemory.combine(calls, [70, 10]) == SegmentMemory(35 + 25, 40, 280, 70, 4, "second")
    assert SegmentMemory.combine(calls[:1], []) == calls[0]


@pytest.mark.parametrize(
    "bytes_per_sample, item_size, expected_bytes", [(900, 4, 16 * 900), (1, 4, 64 * 25 * 4), (1, 2, 64 * 25 * 2)]
)
def test_segment_bytes_are_the_larger_of_profile_and_element_count(bytes_per_sample, item_size, expected_bytes):
    memory = create_segment_memory(item_size=item_size)
    assert memory.estimate_full_batch_bytes(64, lambda sample_count: bytes_per_sample * sample_count) == expected_bytes


def test_segment_memory_without_activations_is_zero():
    memory = create_segment_memory(peak=0, retained=0, unsplit=0, largest_split=0)
    assert (memory.estimate_full_batch_bytes(64, float), memory.split_fraction) == (0, 0)


@pytest.mark.parametrize(
    "largest_split, expected_size",
    [(100, 4), (50, 9), (0, 20)],
    ids=["all_activations_split", "half_split", "limited_by_unsplit_short_batch"],
)
def test_segments_reduce_the_size(largest_split, expected_size):
    memory = create_segment_memory(largest_split=largest_split)
    decision = select_size(SizeSelector(FakeEstimator(20700)), segment_memory=memory)
    assert decision.micro_batch_size == expected_size
    assert decision.peak_bytes == 900 * 16 + 9 * largest_split * expected_size


def test_segments_do_not_affect_a_batch_that_fits():
    memory = create_segment_memory(peak=1000)
    assert select_size(SizeSelector(FakeEstimator(64500)), segment_memory=memory).micro_batch_size is None


def test_segments_above_the_budget_raise_with_the_layer_name():
    pattern = "needs about 16,500 bytes.*budget is 10,000 bytes. 14,400 bytes .* all 64 samples.* the layer 'head'"
    with pytest.raises(MemoryError, match=pattern):
        select_size(SizeSelector(FakeEstimator(10000)), segment_memory=create_segment_memory())


@pytest.mark.parametrize(
    "max_head_count, batch_size, activation_count",
    [
        pytest.param(2**13, 1024, 0, id="negligible_element_count"),
        pytest.param(10**5, 1000, 10**9 / 8, id="tenth_of_a_micro_batch"),
        pytest.param(2**11, 0, 0, id="unknown_batch_size"),
    ],
)
def test_head_is_small_up_to_its_limit(max_head_count, batch_size, activation_count):
    assert is_head_small(max_head_count, batch_size, activation_count, micro_batch_size=8)
    assert not is_head_small(max_head_count + 1, batch_size, activation_count, micro_batch_size=8)


class BatchNormConfig(SplitConfig):
    def has_trainable_batch_norm(self):
        return self.model.has_batch_norm


class FakeStep:
    """A step with BatchNormalization and a batch of 64 samples. Its segments need 16,000 bytes of the budget.

    Attributes:
        prepared_modes: The value of `batch_norm` in each call of `prepare_step`.
    """

    def __init__(self, memory, has_batch_norm=True, is_standalone=False, step_name="train", **overrides):
        estimator = FakeEstimator(memory)
        estimator.step_name = step_name
        estimator.model.has_batch_norm = has_batch_norm
        keras = SimpleNamespace(is_standalone=is_standalone)
        estimator.config = BatchNormConfig(*estimator.config._replace(keras=keras, **overrides))
        self.sizer = StepSizer(estimator, self.prepare_step)
        self.batch_shape = BatchShape.from_shapes(64, [(64, 100)])
        self.prepared_modes = []

    def prepare_step(self, config, data):
        self.prepared_modes.append(config.batch_norm)
        if config.batch_norm != "full_batch":
            return StrategyDecision(None, has_micro_batch_norm=True)
        return StrategyDecision(
            "reason", has_full_batch_norm=True, full_batch_layers=("head",), segment_memory=create_segment_memory()
        )

    def select_plan(self):
        return self.sizer.select_and_prepare(self.batch_shape, np.zeros((64, 100))).plan


@pytest.fixture
def skip_static_checks(monkeypatch):
    """Those checks inspect a Keras model."""
    monkeypatch.setattr("accumshim.microbatching.auto_size.get_static_fallback_reason", lambda *_: None)


@pytest.mark.usefixtures("skip_static_checks")
class TestStepSizer:
    def test_batch_norm_sees_the_full_batch_if_the_segments_fit(self):
        step = FakeStep(30000)
        plan = step.select_plan()
        assert (plan.micro_batch_size, plan.strategy, plan.batch_norm_size) == (15, "full_batch_segments", 64)
        assert plan.peak_bytes <= 0.9 * plan.budget_bytes
        assert step.prepared_modes == ["full_batch", "full_batch"]  # before and after the segments are known

    def test_batch_norm_falls_back_to_micro_batches_if_the_segments_do_not_fit(self):
        step = FakeStep(16200)
        plan = step.select_plan()
        # The size is that of a step that has neither segments nor concatenated outputs.
        assert (plan.micro_batch_size, plan.strategy, plan.batch_norm_size) == (16, "single_pass", 16)
        assert step.select_plan() is None
        assert step.prepared_modes == ["full_batch", "auto"]

    @pytest.mark.parametrize("options", [{"batch_norm": "full_batch"}, {"has_batch_norm": False}], ids=str)
    def test_segments_that_have_no_alternative_raise(self, options):
        with pytest.raises(MemoryError, match="the layer 'head'"):
            FakeStep(16200, **options).select_plan()

    def test_sample_above_the_budget_raises_after_the_fallback(self):
        with pytest.raises(MemoryError, match="for a single sample"):
            FakeStep(500).select_plan()

    @pytest.mark.parametrize(
        "options",
        [{"batch_norm": "micro_batch"}, {"exact": False}, {"is_standalone": True}, {"step_name": "test"}],
        ids=str,
    )
    def test_full_batch_norm_is_not_tried(self, options):
        step = FakeStep(30000, **options)
        step.select_plan()
        assert step.prepared_modes == [options.get("batch_norm", "auto")]

    def test_out_of_memory_error_selects_micro_batch_norm_and_half_the_size(self):
        step = FakeStep(30000)
        step.sizer.reduce_memory(step.batch_shape, step.select_plan().micro_batch_size)
        plan = step.select_plan()
        assert (plan.micro_batch_size, plan.strategy) == (7, "single_pass")

    def test_batch_that_fits_is_not_prepared(self):
        step = FakeStep(64500)
        plan = step.select_plan()
        assert (plan.strategy, plan.batch_norm_size, step.prepared_modes) == ("unsplit", 64, [])


@pytest.mark.parametrize("sample_count, expected_bytes", [(1, 1000), (20, 2000), (200, 40000)])
def test_peak_is_the_maximum_over_the_operations(sample_count, expected_bytes):
    profile = create_profile([[1000, 0, 0], [0, 100, 0], [0, 0, 1]])
    assert profile.estimate_peak_bytes(sample_count) == expected_bytes


@pytest.mark.parametrize("unused_block_count, expected_bytes", [(3, 1800), (1000, 4500)])
def test_unused_blocks_add_at_most_twice_the_tensor_bytes(unused_block_count, expected_bytes):
    profile = create_profile(
        [[0, 100, 0]], overhead_factor=1.5, block_bytes_per_sample=10.0, unused_block_count=unused_block_count
    )
    assert profile.estimate_peak_bytes(10) == expected_bytes


def test_symbolic_batch_size_identifies_the_batch_axes():
    symbolic_size = SymbolicBatchSize.create(64, shapes=[(None, 1009)])
    assert symbolic_size == (4 * 1013, 1013)
    assert symbolic_size.count_bytes([1009, 2], 4).tolist() == [8072, 0, 0]
    assert symbolic_size.count_bytes([symbolic_size.value * 3, 2], 4).tolist() == [0, 24, 0]
    assert symbolic_size.count_bytes([symbolic_size.value, symbolic_size.value], 4).tolist() == [0, 0, 4]


def test_timeline_frees_a_tensor_after_its_last_use():
    timeline = Timeline()
    timeline.add_operation(["a"], create_constant_bytes(1))
    timeline.add_operation(["b"], create_constant_bytes(10), inputs=["a"], scratch_bytes=create_constant_bytes(1000))
    timeline.add_operation(["c"], create_constant_bytes(100), inputs=["b"])
    assert timeline.compute_live_bytes(["c"])[:, 0].tolist() == [1, 1011, 110, 100]


def test_timeline_keeps_a_tensor_while_its_view_is_used():
    timeline = Timeline()
    timeline.add_operation(["a"], create_constant_bytes(1))
    timeline.add_operation(["view"], inputs=["a"], aliases=["a"])
    timeline.add_operation(["b"], create_constant_bytes(10))
    timeline.add_operation(["c"], create_constant_bytes(100), inputs=["view"])
    assert timeline.compute_live_bytes()[:, 0].tolist() == [1, 1, 11, 101, 0]


def test_timeline_counts_an_early_allocation_from_the_start():
    timeline = Timeline()
    timeline.add_operation(["a"], create_constant_bytes(1))
    timeline.add_operation(["stack"], create_constant_bytes(10), is_live_from_start=True)
    assert timeline.compute_live_bytes()[:, 0].tolist() == [11, 10, 0]
