"""One call under gradient caching (Gao et al., 2021).

In the forward pass, the micro-batches keep nothing but their results, which are concatenated. In the backward pass,
each micro-batch runs again and backpropagates its slice of the results' gradient.
"""

import contextlib
from typing import List, Optional

from ..core.interfaces import TensorOps
from ..framework_types import Structure, Tensor
from ..utils.model_inspection import deduplicate
from ..utils.patching import set_untracked_attribute
from . import batch_norm
from .analysis.differential_test import OutputLayout
from .analysis.probe import ProbeResult
from .attributes import Attribute, AttributeSnapshot, UnavailableTensor, replace_attributes
from .host_random import HostRandomState, repeat_host_random
from .layer_options import OptionSnapshot
from .model_call import ModelCall
from .runners.base import BATCH_NORM, VALUE, ForwardTask, MicroBatchRunner, ResultKey, Results
from .slicing import SizeLimits, divide_counts, scale_tensor


class CachedForward:
    """The forward pass of one call of a model, or of a segment of it."""

    def __init__(self, runner: MicroBatchRunner, call: ModelCall, probe_result: ProbeResult) -> None:
        self._runner = runner
        self._call = call
        self._probe_result = probe_result
        self._host_random_state = HostRandomState.capture() if probe_result.uses_host_random else None
        # These describe the latest micro-batch.
        self._moments: Optional[batch_norm.BatchNormMoments] = None
        self._written_attributes: List[Attribute] = []
        self._final_attributes: Optional[AttributeSnapshot] = None  # set when the forward pass has ended
        self._final_options: Optional[OptionSnapshot] = None

    def run(
        self, outer_call: ModelCall, batch_size: Tensor, micro_batch_size: int, has_constant_weights: bool
    ) -> Structure:
        """Return the outputs for the full batch. Differentiating them runs each micro-batch again.

        `outer_call` is that of the model to which a segment belongs, and otherwise this call itself.
        """
        runner = self._runner
        call = self._call
        probe_result = self._probe_result
        trace = probe_result.analysis.trace
        limits = SizeLimits(micro_batch_size, avoids_single_sample=bool(probe_result.pointwise_batch_norms))
        task = ForwardTask(
            outer_call.model,
            self._run_micro_batch,
            call.inputs,
            runner.partition_batch(batch_size, limits),
            [runner.dry_runner.get_local_variable(variable) for variable in probe_result.replayed_variables],
            deduplicate(call.attribute_tensors + outer_call.attribute_tensors),
            trace.mutated_input_indices if trace else [],
            bool(trace and not trace.is_stochastic and not probe_result.training_batch_norms),
            has_constant_weights,
        )
        batch_results = runner.run_with_recomputation(task)

        assert self._moments is not None
        self._moments.update_moving_statistics(batch_results)
        for layer, name, _ in self._written_attributes:
            if runner.ops.is_tensor(vars(layer)[name]):
                set_untracked_attribute(layer, name, UnavailableTensor(layer, name))
        self._final_attributes = AttributeSnapshot(call.layers, runner.ops.is_tensor)
        self._final_options = OptionSnapshot(list(call.layers))
        model_results = {
            key: _from_per_sample(runner.ops, value, self._get_layout(key), batch_size)
            for key, value in batch_results.items()
            if key.source != BATCH_NORM
        }
        return call.finish(model_results)

    def _get_layout(self, key: ResultKey) -> OutputLayout:
        layouts = self._probe_result.analysis.layouts
        # Logits are a separate result only in some modes of execution, and are then laid out like their output.
        return layouts.get(key) or layouts.get(key._replace(part=VALUE), OutputLayout())

    def _run_micro_batch(self, inputs: List[Tensor], size: Tensor) -> Results:
        runner = self._runner
        layers = self._call.layers
        self._moments = moments = batch_norm.BatchNormMoments(runner, layers)
        # The step may have changed an attribute between the forward pass and its recomputation.
        with contextlib.ExitStack() as stack:
            if self._final_attributes and self._final_options:
                stack.enter_context(replace_attributes(self._final_attributes.find_replaced()))
                stack.enter_context(self._final_options.restore_temporarily())
            snapshot = AttributeSnapshot(layers, runner.ops.is_tensor)
            try:
                # All micro-batches draw the same host numbers, as one call on the full batch would.
                with repeat_host_random(self._host_random_state, is_recomputation=bool(self._final_attributes)):
                    with moments.record(), runner.patch_layers(layers):
                        results = self._call.run(inputs)
            finally:
                if self._final_attributes:
                    snapshot.restore()
            self._written_attributes = snapshot.find_replaced()
        results = {
            key: _to_per_sample(runner.ops, value, self._get_layout(key), size) for key, value in results.items()
        }
        return {**results, **moments.get_per_sample_results(size)}


def _to_per_sample(ops: TensorOps, value: Tensor, layout: OutputLayout, micro_batch_size: Tensor) -> Tensor:
    """Put the batch axis first. A result without one is distributed over the samples, and so concatenates too."""
    if layout.batch_axis is not None:
        return ops.swap_with_first_axis(value, layout.batch_axis) if layout.batch_axis else value
    if layout.is_summed:
        value = scale_tensor(ops, value, divide_counts(ops, 1, micro_batch_size))
    return ops.repeat(value, micro_batch_size)


def _from_per_sample(ops: TensorOps, value: Tensor, layout: OutputLayout, batch_size: Tensor) -> Tensor:
    """Undo `_to_per_sample` for the full batch."""
    if layout.batch_axis is not None:
        return ops.swap_with_first_axis(value, layout.batch_axis) if layout.batch_axis else value
    dtype = ops.get_dtype(value)
    is_half_precision = "16" in dtype
    total = ops.reduce_sum(ops.cast(value, "float32") if is_half_precision else value, 0)
    if not layout.is_summed:
        total = scale_tensor(ops, total, divide_counts(ops, 1, batch_size))
    return ops.cast(total, dtype)
