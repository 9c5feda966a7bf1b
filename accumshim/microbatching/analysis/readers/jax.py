"""Estimates a step's memory on JAX, from its jaxpr."""

from typing import Any, Iterable, List, NamedTuple, Optional, Tuple

import jax
import numpy as np

from ....framework_types import Array, Structure, Tensor
from ....ops.jax import get_inner_jaxprs, is_running_on_cpu, unwrap_jaxpr
from ..memory_estimator import TracingMemoryEstimator
from ..memory_profile import ZERO_BYTES, BytePolynomial, MemoryTrace, SymbolicBatchSize, Timeline

# Their classes have moved between JAX releases.
Jaxpr = Any
Equation = Any
JaxprVariable = Any

CallPath = Tuple[int, ...]  # the index of the equation at each level of nested calls

_VIEW_PRIMITIVES = ("reshape", "squeeze", "copy", "stop_gradient")
_CALL_PRIMITIVES = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr")


class _ValueKey(NamedTuple):
    """Identifies a value. A variable alone does not, because several equations may call the same jaxpr."""

    call_path: CallPath
    variable_id: int


class _JaxprReader:
    """Computes the live bytes during each equation of one jaxpr."""

    def __init__(self, symbolic_size: SymbolicBatchSize) -> None:
        self._symbolic_size = symbolic_size
        self._timeline = Timeline()

    def compute_live_bytes(self, jaxpr: Jaxpr) -> Array:
        self._add_equations(jaxpr, call_path=())
        return self._timeline.compute_live_bytes(_get_keys(jaxpr.outvars, call_path=()))

    def _add_equations(self, jaxpr: Jaxpr, call_path: CallPath) -> None:
        for index, equation in enumerate(jaxpr.eqns):
            inputs = _get_keys(equation.invars, call_path)
            outputs = _get_keys(equation.outvars, call_path)
            if equation.primitive.name in _CALL_PRIMITIVES:
                self._inline_call(unwrap_jaxpr(get_inner_jaxprs(equation)[0]), (*call_path, index), inputs, outputs)
            elif equation.primitive.name in _VIEW_PRIMITIVES:
                self._timeline.add_operation(outputs, inputs=inputs, aliases=inputs)
            else:
                result_bytes = self._count_bytes(equation.outvars)
                scratch_bytes = self._estimate_scratch_bytes(equation)
                self._timeline.add_operation(outputs, result_bytes, inputs, scratch_bytes=scratch_bytes)

    def _inline_call(
        self, callee: Jaxpr, call_path: CallPath, arguments: List[_ValueKey], outputs: List[_ValueKey]
    ) -> None:
        for parameter, argument in zip(_get_keys(callee.invars, call_path), arguments):
            self._timeline.add_operation([parameter], aliases=[argument])
        self._add_equations(callee, call_path)
        for output, result in zip(outputs, _get_keys(callee.outvars, call_path)):
            self._timeline.add_operation([output], aliases=[result])

    def _estimate_scratch_bytes(self, equation: Equation) -> BytePolynomial:
        if equation.primitive.name == "conv_general_dilated":
            return self._estimate_convolution_scratch_bytes(equation)
        peaks = [
            _JaxprReader(self._symbolic_size).compute_live_bytes(body).max(axis=0)
            for body in map(unwrap_jaxpr, get_inner_jaxprs(equation))
        ]
        return np.max(peaks, axis=0) if peaks else ZERO_BYTES

    def _estimate_convolution_scratch_bytes(self, equation: Equation) -> BytePolynomial:
        """A convolution changes its operands' layout. On a CPU it also materializes each output pixel's patch."""
        copy_bytes = 0.5 * self._count_bytes([*equation.invars, *equation.outvars])
        if not is_running_on_cpu():
            return copy_bytes
        dimension_numbers = equation.params["dimension_numbers"]
        # Both shapes omit the axis of the output channels.
        pixels_shape = np.delete(equation.outvars[0].aval.shape, dimension_numbers.out_spec[1])
        patch_shape = np.delete(equation.invars[1].aval.shape, dimension_numbers.rhs_spec[0])
        return copy_bytes + self._symbolic_size.count_bytes([*pixels_shape, *patch_shape], 4)

    def _count_bytes(self, variables: Iterable[JaxprVariable]) -> BytePolynomial:
        arrays = [variable.aval for variable in variables if hasattr(variable.aval, "shape")]
        return sum((self._symbolic_size.count_bytes(array.shape, array.dtype.itemsize) for array in arrays), ZERO_BYTES)


class JaxMemoryEstimator(TracingMemoryEstimator):
    base_runtime_bytes = 200e6  # for the XLA compiler
    overhead_factor = 1.45
    # No batch can be retried: the error is raised one step late, when Keras has donated the weights' buffers.
    snapshotter = None

    def is_multi_process(self) -> bool:
        return bool(jax.process_count() > 1)

    def all_reduce_min(self, value: int) -> int:
        from jax.experimental import multihost_utils

        return int(multihost_utils.process_allgather(np.int32(value)).min())

    def _trace_step(self, batch: Structure, batch_size: int, symbolic_size: SymbolicBatchSize) -> MemoryTrace:
        def replace_batch_size(value: Tensor) -> Tensor:
            if np.shape(value)[:1] != (batch_size,):
                return value
            return jax.ShapeDtypeStruct((symbolic_size.value, *value.shape[1:]), value.dtype)

        # A new function for each trace, or JAX would return a cached one.
        def run_step(state: Structure, data: Structure) -> Structure:
            return self._step(state, data)

        symbolic_batch = jax.tree_util.tree_map(replace_batch_size, batch)
        with self._record_output_bytes(symbolic_size) as output_sizes:
            closed_jaxpr = jax.make_jaxpr(run_step)(self.runner.driver.get_tracked_state(), symbolic_batch)
        live_bytes = _JaxprReader(symbolic_size).compute_live_bytes(closed_jaxpr.jaxpr)
        # The samples are sharded over the devices, and all other tensors are replicated.
        shard_count = _count_shards(batch)
        divisors = [1, shard_count, shard_count]
        return MemoryTrace(live_bytes / divisors, sum(output_sizes, ZERO_BYTES) / divisors)

    def _get_free_device_bytes(self) -> Optional[int]:
        if is_running_on_cpu():
            return None
        free_bytes = []
        for device in jax.local_devices():
            statistics = device.memory_stats() or {}
            if "bytes_limit" in statistics:
                free_bytes.append(int(statistics["bytes_limit"] - statistics["bytes_in_use"]))
        return min(free_bytes, default=None)


def _get_keys(variables: Iterable[JaxprVariable], call_path: CallPath) -> List[_ValueKey]:
    return [_ValueKey(call_path, id(variable)) for variable in variables]


def _count_shards(batch: Structure) -> int:
    if is_running_on_cpu():
        return 1  # CPU devices share the host's memory
    device_counts = [len(leaf.devices()) for leaf in jax.tree_util.tree_leaves(batch) if hasattr(leaf, "devices")]
    return max([1, *device_counts])
