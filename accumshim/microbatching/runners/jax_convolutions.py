"""Keeps convolutions fast inside a compiled loop on a CPU.

XLA has a fast kernel only for the channels-last layout. It transposes other layouts to that one, but not inside a
loop, and the gradients of a convolution always have other layouts.
"""

import contextlib
import inspect
from typing import Any, Callable, ContextManager, Sequence

import jax
import numpy as np

from ...framework_types import Structure, Tensor
from ...ops.jax import is_running_on_cpu
from ...utils.patching import patch_functions


def _transpose_layout(value: Tensor, source_spec: Sequence[int], target_spec: Sequence[int]) -> Tensor:
    permutation = np.take(source_spec, np.argsort(target_spec)).tolist()
    return jax.lax.transpose(value, permutation)


def _convolve_channels_last(
    convolve: Callable[..., Tensor], lhs: Tensor, rhs: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Call `conv_general_dilated` in the channels-last layout, and transpose the result to the requested layout."""
    has_positional_layout = len(args) > 4  # the gradient rules pass `dimension_numbers` by keyword
    has_explicit_sharding = any(getattr(kwargs.get("out_sharding"), "spec", ()))  # which refers to the requested layout
    if has_positional_layout or has_explicit_sharding:
        return convolve(lhs, rhs, *args, **kwargs)

    requested_layout = jax.lax.conv_dimension_numbers(lhs.shape, rhs.shape, kwargs.pop("dimension_numbers", None))
    last_axis = lhs.ndim - 1
    image_spec = (0, last_axis, *range(1, last_axis))  # the axes of the batch, the channels and space
    kernel_spec = (last_axis, last_axis - 1, *range(last_axis - 1))  # of the output channels, input channels and space
    fast_layout = jax.lax.ConvDimensionNumbers(image_spec, kernel_spec, image_spec)

    lhs = _transpose_layout(lhs, requested_layout.lhs_spec, fast_layout.lhs_spec)
    rhs = _transpose_layout(rhs, requested_layout.rhs_spec, fast_layout.rhs_spec)
    output = convolve(lhs, rhs, *args, dimension_numbers=fast_layout, **kwargs)
    return _transpose_layout(output, fast_layout.out_spec, requested_layout.out_spec)


def patch_convolutions() -> ContextManager[object]:
    """On a CPU, trace the convolutions inside the block in the channels-last layout."""
    stack = contextlib.ExitStack()
    # JAX's gradient rules look the function up in the private module that defines it.
    defining_module = inspect.getmodule(jax.lax.conv_dimension_numbers)
    if is_running_on_cpu() and hasattr(defining_module, "conv_general_dilated"):
        for module in (defining_module, jax.lax):
            stack.enter_context(patch_functions(module, conv_general_dilated=_convolve_channels_last))
    return stack


def call_with_patched_convolutions(function: Callable[[Structure], Structure], argument: Structure) -> Structure:
    """Return `function(argument)`, with `patch_convolutions` also in the backward pass, which JAX traces later."""
    if not is_running_on_cpu():
        return function(argument)
    convolutions = []

    def record_convolution(convolve: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        convolutions.append(convolve)
        return convolve(*args, **kwargs)

    with patch_convolutions(), patch_functions(jax.lax, conv_general_dilated=record_convolution):
        converted_function, captured_values = jax.closure_convert(function, argument)
    # Forward mode rejects a custom VJP.
    is_forward_mode = any(type(value).__name__ == "JVPTracer" for value in captured_values)
    if is_forward_mode or not convolutions:
        return converted_function(argument, *captured_values)

    def run_forward(*arguments: Structure) -> Structure:
        return jax.vjp(converted_function, *arguments)

    def run_backward(vjp_function: Callable[[Structure], Structure], output_gradients: Structure) -> Structure:
        with patch_convolutions():
            return vjp_function(output_gradients)

    custom_function = jax.custom_vjp(lambda *arguments: converted_function(*arguments))
    custom_function.defvjp(run_forward, run_backward)
    return custom_function(argument, *captured_values)
