"""The names, order, shapes and dtypes of the gradient buffers, on which saved files depend."""

from collections import namedtuple

import pytest

from accumshim.core.buffers import GradientBuffers, get_buffer_shapes

FakeVariable = namedtuple("FakeVariable", ["name", "shape", "dtype"])
FakeBuffer = namedtuple("FakeBuffer", ["name", "shape", "dtype", "variable"])

KERNEL = FakeVariable("kernel", (5, 3), "float32")
BIAS = FakeVariable("bias", (3,), "float32")
SCALAR = FakeVariable("scalar", (), "float32")
COMPLEX_KERNEL = FakeVariable("complex_kernel", (4, 2), "complex64")


def get_dtype(variable):
    return variable.dtype


def create_buffers(variables, needs_row_masks=False):
    buffers = GradientBuffers(get_dtype, FakeBuffer)
    buffers.add_variables(variables, needs_row_masks)
    return buffers


def test_no_buffer_exists_before_variables_are_added():
    assert GradientBuffers(get_dtype, FakeBuffer).variables == []
    assert get_buffer_shapes([], get_dtype, needs_row_masks=True) == []


def test_total_weight_is_saved_before_the_gradients():
    assert create_buffers([KERNEL, BIAS]).variables == [
        FakeBuffer("total", (), "float32", None),
        FakeBuffer("sum", (5, 3), "float32", KERNEL),
        FakeBuffer("sum", (3,), "float32", BIAS),
    ]


def test_row_mask_follows_the_gradient_of_each_non_scalar_variable():
    assert create_buffers([KERNEL, SCALAR, BIAS], needs_row_masks=True).variables == [
        FakeBuffer("total", (), "float32", None),
        FakeBuffer("sum", (5, 3), "float32", KERNEL),
        FakeBuffer("rows", (5,), "float32", KERNEL),
        FakeBuffer("sum", (), "float32", SCALAR),
        FakeBuffer("sum", (3,), "float32", BIAS),
        FakeBuffer("rows", (3,), "float32", BIAS),
    ]


def test_imaginary_parts_are_saved_last():
    assert create_buffers([COMPLEX_KERNEL, BIAS]).variables == [
        FakeBuffer("total", (), "float32", None),
        FakeBuffer("sum", (4, 2), "float32", COMPLEX_KERNEL),
        FakeBuffer("sum", (3,), "float32", BIAS),
        FakeBuffer("imaginary", (4, 2), "float32", COMPLEX_KERNEL),
    ]


@pytest.mark.parametrize(
    "dtype, expected_dtype",
    [("float16", "float32"), ("bfloat16", "float32"), ("float32", "float32"), ("float64", "float64")],
)
def test_buffers_have_at_least_single_precision(dtype, expected_dtype):
    buffers = create_buffers([KERNEL._replace(dtype=dtype), BIAS])
    assert buffers.weight_dtype == expected_dtype
    assert [buffer.dtype for buffer in buffers.variables] == [expected_dtype, expected_dtype, "float32"]


def test_variables_added_later_are_appended_and_share_the_total_weight():
    buffers = create_buffers([KERNEL])
    total_weight = buffers.total_weight

    new_entries = buffers.add_variables([BIAS])

    assert [entry.variable for entry in new_entries] == [BIAS]
    assert buffers.total_weight is total_weight
    assert buffers.variables == create_buffers([KERNEL, BIAS]).variables


@pytest.mark.parametrize("needs_row_masks", [False, True])
def test_get_buffer_shapes_matches_the_created_buffers(needs_row_masks):
    variables = [KERNEL, COMPLEX_KERNEL, SCALAR, BIAS]
    expected_shapes = [buffer.shape for buffer in create_buffers(variables, needs_row_masks).variables]
    assert get_buffer_shapes(variables, get_dtype, needs_row_masks) == expected_shapes
