"""Traces a forward pass on JAX, and reads its jaxpr."""

import functools
import os
from typing import Any, Dict, List, Optional, Sequence

import jax
import keras
import numpy as np

from ....framework_types import Array, Structure, Tensor
from ....ops.base import read_values
from ....ops.jax import get_inner_jaxprs, unwrap_jaxpr
from ...runners.base import MicroBatchRunner, ResultKey
from ..trace import Operand, OpKind, Role, Trace, TraceRequest, Value, index_op_kinds

# Their classes have moved between JAX releases.
Jaxpr = Any
Equation = Any
AbstractValue = Any

_OP_KINDS = index_op_kinds(
    {
        OpKind.LINEAR: """add add_any sub neg convert_element_type copy copy_p stop_gradient transpose squeeze
            expand_dims slice dynamic_slice dynamic_update_slice concatenate split stack unstack pad rev gather scatter
            scatter-add select_n cumsum real imag conj complex fft reduce_window_sum reduce_precision device_put name
            sharding_constraint reshard stage""",
        OpKind.TILE: "tile",
        OpKind.BROADCAST: "broadcast_in_dim broadcast_to",
        OpKind.RESHAPE: "reshape",
        OpKind.PRODUCT: "mul dot_general conv_general_dilated",
        OpKind.QUOTIENT: "div",
        OpKind.SUM: "reduce_sum",
        OpKind.NONLINEAR: """abs acos acosh and asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type
            cbrt ceil clamp cos cosh digamma eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac
            integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min ne nextafter not
            one_minus_square or pow reciprocal rem round rsqrt shift_left shift_right_arithmetic shift_right_logical
            sign sin sinh sqrt square tan tanh xor reduce_and reduce_max reduce_min reduce_or reduce_prod argmax argmin
            cumlogsumexp cummax cummin cumprod sort top_k reduce_window reduce_window_max reduce_window_min
            random_seed random_wrap random_unwrap random_clone random_fold_in""",
        OpKind.RANDOM: "random_bits random_split random_gamma",
    }
)
_CALL_PRIMITIVES = {"jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat", "remat2", "checkpoint"}
_MAX_EVALUATED_ELEMENTS = 16
_STORED_FRACTION = 0.4  # XLA fuses elementwise ops, but stores each tensor that crosses a segment's boundary


def trace_forward_pass(runner: MicroBatchRunner, request: TraceRequest) -> Trace:
    forward, samples, batch_size, variables = request.forward, request.samples, request.batch_size, request.variables
    trace = Trace(batch_size)
    trace.stored_fraction = _STORED_FRACTION
    result_keys: List[ResultKey] = []

    def run_statelessly(inputs: List[Tensor], old_values: List[Tensor]) -> Structure:
        with keras.StatelessScope(list(zip(variables, old_values)), collect_losses=True) as scope:
            initial_values = [scope.get_current_value(variable) for variable in variables]
            results = forward(inputs)
        trace.assigned_variables = [
            variable
            for variable, initial_value in zip(variables, initial_values)
            if scope.get_current_value(variable) is not initial_value
        ]
        result_keys.extend(results)
        return list(results.values())

    specs = [jax.ShapeDtypeStruct((batch_size, *tensor.shape[1:]), tensor.dtype) for tensor in samples]
    jaxpr = jax.make_jaxpr(run_statelessly)(specs, read_values(variables))
    arguments = [
        trace.add_source(OpKind.INPUT if index < len(specs) else OpKind.EXTERNAL, _create_value(variable.aval))
        for index, variable in enumerate(jaxpr.jaxpr.invars)
    ]
    trace.results = dict(zip(result_keys, _JaxprReader(trace).read(jaxpr, arguments, scope="")))
    return trace


def _create_value(abstract_value: AbstractValue) -> Value:
    if not hasattr(abstract_value, "dtype"):
        return Value(shape=None)
    return Value(tuple(abstract_value.shape), jax.dtypes.issubdtype(abstract_value.dtype, np.inexact))


class _JaxprReader:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def read(self, closed_jaxpr: Jaxpr, arguments: Sequence[Value], scope: str) -> List[Value]:
        """Add the equations of a jaxpr to the trace, and return its outputs."""
        jaxpr = unwrap_jaxpr(closed_jaxpr)
        values: Dict[object, Value] = dict(zip(jaxpr.invars, arguments))
        for variable, constant in zip(jaxpr.constvars, getattr(closed_jaxpr, "consts", ())):
            values[variable] = self._add_constant(variable.aval, constant, scope)

        def get_value(atom: Any, atom_scope: str) -> Value:
            return self._add_constant(atom.aval, atom.val, atom_scope) if hasattr(atom, "val") else values[atom]

        for equation in jaxpr.eqns:
            equation_scope = f"{scope}/{equation.source_info.name_stack}"
            inputs = [get_value(atom, equation_scope) for atom in equation.invars]
            values.update(zip(equation.outvars, self._read_equation(equation, inputs, equation_scope)))
        return [get_value(atom, scope) for atom in jaxpr.outvars]

    def _add_constant(self, abstract_value: AbstractValue, constant: Tensor, scope: str) -> Value:
        value = _create_value(abstract_value)
        is_key = jax.dtypes.issubdtype(abstract_value.dtype, jax.dtypes.prng_key)
        if not isinstance(constant, jax.core.Tracer) and not is_key:
            value.evaluate = lambda: np.asarray(constant)
        return self._trace.add_source(OpKind.CONSTANT, value, scope)

    def _read_equation(self, equation: Equation, inputs: List[Value], scope: str) -> List[Value]:
        name = equation.primitive.name
        if name == "optimization_barrier":
            return inputs
        if name in _CALL_PRIMITIVES or name.startswith(("custom_jvp_call", "custom_vjp_call")):
            [callee, *_] = get_inner_jaxprs(equation)
            # A user's `jax.custom_gradient` is also a function of JAX's own, with a custom VJP.
            if name.startswith("custom_vjp") or (name.startswith("custom_jvp") and not _is_part_of_jax(callee)):
                self._trace.custom_gradient_scopes.append(scope)
            return self.read(callee, inputs, scope)

        outputs = [_create_value(variable.aval) for variable in equation.outvars]
        if name == "scan":
            self._read_scan(equation, inputs, outputs, scope)
        elif name == "while":
            self._read_while(equation, inputs, outputs, scope)
        elif name == "iota":
            # Only a range along the batch axis differs between samples.
            indices = Value((equation.params["shape"][equation.params["dimension"]],), outputs[0].is_float)
            self._trace.add_op(name, OpKind.LINEAR, [], [indices], scope)
            self._trace.add_op(name, OpKind.BROADCAST, [Operand(indices)], outputs, scope)
        elif name == "cond":
            branch_results = [self.read(branch, inputs[1:], scope) for branch in equation.params["branches"]]
            for output, alternatives in zip(outputs, zip(*branch_results)):
                operands = [Operand(inputs[0], Role.CONTROL), *map(Operand, alternatives)]
                self._trace.add_op(name, OpKind.LINEAR, operands, [output], scope)
        else:
            kind = _get_kind(equation, inputs, outputs)
            self._trace.add_op(name, kind, _create_operands(equation, inputs), outputs, scope)
            is_constant = all(value.evaluate for value in inputs) and kind not in (OpKind.UNLISTED, OpKind.RANDOM)
            if is_constant and len(outputs) == 1 and outputs[0].count_elements() <= _MAX_EVALUATED_ELEMENTS:
                outputs[0].evaluate = functools.lru_cache()(functools.partial(_evaluate, equation, inputs))
        return outputs

    def _read_loop(
        self, body: Jaxpr, constants: List[Value], initial_values: List[Value], elements: List[Value], scope: str
    ) -> List[Value]:
        """Return the carried values of any iteration, followed by the body's other outputs."""
        merges = [
            self._trace.add_op("loop", OpKind.LINEAR, [Operand(value)], [Value(value.shape, value.is_float)], scope)
            for value in initial_values
        ]
        carried_values = [merge.outputs[0] for merge in merges]
        results = self.read(body, constants + carried_values + elements, scope)
        for merge, result in zip(merges, results):
            merge.operands.append(Operand(result))
        return carried_values + results[len(merges) :]

    def _read_scan(self, equation: Equation, inputs: List[Value], outputs: List[Value], scope: str) -> None:
        trace = self._trace
        closed_body = equation.params["jaxpr"]
        body = unwrap_jaxpr(closed_body)
        # The parameters that count these differ between releases. A scanned tensor has one more axis outside the body.
        carry_count = sum(outer.aval.ndim == inner.aval.ndim for outer, inner in zip(equation.outvars, body.outvars))
        first_scanned = sum(outer.aval.ndim == inner.aval.ndim for outer, inner in zip(equation.invars, body.invars))
        first_carried = first_scanned - carry_count

        elements = [_create_value(variable.aval) for variable in body.invars[first_scanned:]]
        for sequence, element in zip(inputs[first_scanned:], elements):
            trace.add_op("scan", OpKind.LINEAR, [Operand(sequence, indexed_axes=[0])], [element], scope)
        length = trace.add_source(OpKind.CONSTANT, Value((), False, lambda: equation.params["length"]), scope)
        initial_values = inputs[first_carried:first_scanned]
        results = self._read_loop(closed_body, inputs[:first_carried], initial_values, elements, scope)
        for result, output in zip(results, outputs):
            trace.add_op("scan", OpKind.LINEAR, [Operand(result), Operand(length, Role.CONTROL)], [output], scope)

    def _read_while(self, equation: Equation, inputs: List[Value], outputs: List[Value], scope: str) -> None:
        parameters = equation.params
        first_body_constant = parameters["cond_nconsts"]
        first_carried = first_body_constant + parameters["body_nconsts"]
        constants = inputs[first_body_constant:first_carried]
        results = self._read_loop(parameters["body_jaxpr"], constants, inputs[first_carried:], [], scope)
        [condition] = self.read(parameters["cond_jaxpr"], inputs[:first_body_constant] + results, scope)
        for result, output in zip(results, outputs):
            operands = [Operand(result), Operand(condition, Role.CONTROL)]
            self._trace.add_op("while", OpKind.LINEAR, operands, [output], scope)


def _is_part_of_jax(closed_jaxpr: Jaxpr) -> bool:
    """JAX gives some of its own functions, such as `relu`, a custom derivative that is the true one."""
    debug_info = unwrap_jaxpr(closed_jaxpr).debug_info
    return os.path.dirname(str(jax.__file__)) + os.sep in str(getattr(debug_info, "func_src_info", ""))


def _evaluate(equation: Equation, inputs: List[Value]) -> Optional[Array]:
    arrays = [value.evaluate() if value.evaluate else None for value in inputs]
    if any(array is None for array in arrays):
        return None
    with jax.ensure_compile_time_eval():
        arguments = [np.asarray(array, atom.aval.dtype) for array, atom in zip(arrays, equation.invars)]
        result = equation.primitive.bind(*arguments, **equation.params)
    return np.asarray(result[0] if equation.primitive.multiple_results else result)


def _get_kind(equation: Equation, inputs: List[Value], outputs: List[Value]) -> OpKind:
    name = equation.primitive.name
    is_truncated = name in ("convert_element_type", "div") and not outputs[0].is_float
    if is_truncated and (name == "div" or inputs[0].is_float or equation.outvars[0].aval.dtype == bool):
        return OpKind.NONLINEAR
    if name == "reshape" and equation.params.get("dimensions") is not None:
        return OpKind.UNLISTED
    return _OP_KINDS.get(name, OpKind.UNLISTED)


def _create_operands(equation: Equation, inputs: List[Value]) -> List[Operand]:
    name = equation.primitive.name
    parameters = equation.params
    if name == "select_n":
        return [Operand(inputs[0], Role.SELECTOR), *map(Operand, inputs[1:])]
    if name.startswith(("gather", "scatter")):
        numbers = parameters["dimension_numbers"]
        axes = numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
        return [Operand(inputs[0], indexed_axes=axes), Operand(inputs[1], Role.SELECTOR), *map(Operand, inputs[2:])]
    if name in ("slice", "dynamic_slice", "dynamic_update_slice", "pad"):
        return _create_slice_operands(equation, inputs)
    if name == "conv_general_dilated":
        # The specification lists the sample axis and the channel axis before the spatial ones.
        return [Operand(inputs[0], mixed_axes=parameters["dimension_numbers"].lhs_spec[2:]), Operand(inputs[1])]
    if name in ("concatenate", "split", "unstack"):
        axes = [parameters["dimension" if name == "concatenate" else "axis"]]
        return [Operand(value, indexed_axes=axes) for value in inputs]
    return [Operand(value, mixed_axes=_get_mixed_axes(equation)) for value in inputs]


def _create_slice_operands(equation: Equation, inputs: List[Value]) -> List[Operand]:
    name = equation.primitive.name
    if name == "pad":
        axes = [axis for axis, amounts in enumerate(equation.params["padding_config"]) if any(amounts)]
        return [Operand(inputs[0], indexed_axes=axes), Operand(inputs[1])]
    data_count = 2 if name == "dynamic_update_slice" else 1
    shape = equation.invars[0].aval.shape
    part_shape = (equation.invars[1] if data_count == 2 else equation.outvars[0]).aval.shape
    axes = [axis for axis, length in enumerate(shape) if length != part_shape[axis]]
    # The start along an axis that is covered entirely has no effect, but JAX computes it from that axis' length.
    starts = [Operand(start, Role.SELECTOR) for axis, start in enumerate(inputs[data_count:]) if axis in axes]
    return [Operand(inputs[0], indexed_axes=axes), *map(Operand, inputs[1:data_count]), *starts]


def _get_mixed_axes(equation: Equation) -> Sequence[int]:
    name = equation.primitive.name
    parameters = equation.params
    if name.startswith("cum") or name == "top_k":
        return [parameters.get("axis", -1)]
    if name == "sort":
        return [parameters["dimension"]]
    if name == "rev":
        return list(parameters["dimensions"])
    if name == "fft":
        return range(-len(parameters["fft_lengths"]), 0)
    if name.startswith("reduce_window"):
        return [axis for axis, length in enumerate(parameters["window_dimensions"]) if length > 1]
    return ()
