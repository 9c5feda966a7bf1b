"""Runs a segment on the full batch without retaining its activations, and again in the backward pass."""

import contextlib
from typing import Dict, List, Optional, Tuple

from ...framework_types import Layer, Structure, Tensor
from ...utils.patching import set_untracked_attribute
from ..attributes import AttributeSnapshot
from ..host_random import HostRandomState, repeat_host_random
from ..model_call import ModelCall
from ..runners.base import ATTRIBUTE, ForwardTask, MicroBatchRunner, ResultKey, Results


class RecomputedSegment:
    """One call of a segment. The recomputation starts from the same state as the forward pass, and changes none."""

    def __init__(self, runner: MicroBatchRunner, call: ModelCall, uses_host_random: bool) -> None:
        self._runner = runner
        self._call = call
        self._host_random_state: Optional[HostRandomState] = HostRandomState.capture() if uses_host_random else None
        self._initial_attributes = AttributeSnapshot(call.layers, runner.ops.is_tensor)
        self._written_attributes: Dict[ResultKey, Tuple[Layer, str]] = {}
        self._has_forward_pass_ended = False

    def run(self, task: ForwardTask) -> Structure:
        """Return the segment's outputs. `task` must have `run_once` as its function."""
        results = self._runner.run_with_recomputation(task)
        self._has_forward_pass_ended = True
        for key, (layer, name) in self._written_attributes.items():
            set_untracked_attribute(layer, name, results[key])
        return self._call.finish(results)

    def run_once(self, inputs: List[Tensor], batch_size: Tensor) -> Results:
        """Return the outputs, and the tensors that layers store in attributes, so that those have gradients too."""
        runner = self._runner
        with contextlib.ExitStack() as stack:
            if self._has_forward_pass_ended:
                stack.enter_context(self._initial_attributes.restore_temporarily())
            stack.enter_context(repeat_host_random(self._host_random_state, self._has_forward_pass_ended))
            with runner.patch_layers(self._call.layers):
                results = self._call.run(inputs)

            layer_indices = {id(layer): index for index, layer in enumerate(self._call.layers)}
            for layer, name, _ in self._initial_attributes.find_replaced():
                value = vars(layer)[name]
                # A concrete tensor in a trace is a constant, which the layer may use in later traces.
                is_result = runner.is_step_tensor(value) or all(map(runner.ops.is_concrete, inputs))
                if runner.ops.is_tensor(value) and runner.ops.is_dense(value) and is_result:
                    key = ResultKey(ATTRIBUTE, layer_indices[id(layer)], part=name)
                    results[key] = value
                    self._written_attributes[key] = (layer, name)
        return results
