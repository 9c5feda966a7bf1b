"""Layers composed at random from independent and dependent ops, behind gates and schedules that start at zero.

Whether an op is dependent follows from its definition. Exactly the dependent layers must run on the full batch.
"""

import os
import random

import numpy as np
import pytest
from splitting import build_model, layers, ops, requires_splitting
from stack import IS_KERAS3, IS_STANDALONE

from accumshim import get_split_plan, split_batches

pytestmark = requires_splitting

LAYER_COUNT = int(os.environ.get("TEST_RANDOM_LAYER_COUNT", 16))
STEP_COUNT, UNIT_COUNT = 3, 4  # each op maps (batch_size, STEP_COUNT, UNIT_COUNT) to that shape
KERNEL = np.random.RandomState(0).normal(size=(UNIT_COUNT, UNIT_COUNT)).astype("float32")


def transpose(x, axes):
    return ops.transpose(x, axes) if IS_KERAS3 else ops.permute_dimensions(x, axes)


def multiply_matrices(first, second):
    return ops.matmul(first, second) if IS_KERAS3 else ops.dot(first, second)


def get_batch_size(x):
    return ops.cast(ops.shape(x)[0], "float32")


def restore_shape(x):
    return ops.reshape(x, (-1, STEP_COUNT, UNIT_COUNT))


def apply_kernel_to_merged_axes(x):
    kernel = ops.convert_to_tensor(KERNEL) if IS_KERAS3 else ops.constant(KERNEL)
    return restore_shape(multiply_matrices(ops.reshape(x, (-1, UNIT_COUNT)), kernel))


def apply_tanh_in_time_major_order(x):
    matrix = ops.reshape(transpose(x, (1, 0, 2)), (-1, UNIT_COUNT))
    return transpose(ops.reshape(ops.tanh(matrix), (STEP_COUNT, -1, UNIT_COUNT)), (1, 0, 2))


def attend_over_samples(x):
    matrix = ops.reshape(x, (-1, STEP_COUNT * UNIT_COUNT))
    return restore_shape(multiply_matrices(ops.softmax(multiply_matrices(matrix, transpose(matrix, (1, 0)))), matrix))


def reverse_axis(x, axis):
    return ops.flip(x, axis) if IS_KERAS3 else ops.reverse(x, axis)


INDEPENDENT_OPS = {
    "tanh": ops.tanh,
    "softmax_over_units": ops.softmax,
    "center_over_steps": lambda x: x - ops.mean(x, 1, keepdims=True),
    "subtract_own_maximum": lambda x: x - ops.max(x, (1, 2), keepdims=True),
    "cumsum_over_steps": lambda x: ops.cumsum(x, 1),
    "reverse_steps": lambda x: reverse_axis(x, 1),
    "shift_steps": lambda x: ops.concatenate([x[:, -1:], x[:, :-1]], 1),
    "divide_by_unit_count": lambda x: x / ops.cast(ops.shape(x)[2], "float32"),
    "cancel_batch_size": lambda x: x * get_batch_size(x) / get_batch_size(x),
    "merged_axes": apply_kernel_to_merged_axes,
    "time_major": apply_tanh_in_time_major_order,
    "split_and_join_samples": lambda x: ops.concatenate([x, x], 0)[: ops.shape(x)[0]],
}
DEPENDENT_OPS = {
    "center_over_samples": lambda x: x - ops.mean(x, 0),
    "subtract_batch_maximum": lambda x: x - ops.max(x),
    "cumsum_over_samples": lambda x: ops.cumsum(x, 0),
    "reverse_samples": lambda x: reverse_axis(x, 0),
    "shift_samples": lambda x: ops.concatenate([x[-1:], x[:-1]], 0),
    "add_first_sample": lambda x: x + x[:1],
    "softmax_over_samples": lambda x: transpose(ops.softmax(transpose(x, (2, 1, 0))), (2, 1, 0)),
    "divide_by_batch_size": lambda x: x / get_batch_size(x),
    "scale_by_root_of_batch_size": lambda x: x * ops.sqrt(get_batch_size(x)),
    "reshape_in_wrong_order": lambda x: restore_shape(transpose(x, (1, 0, 2))),
    "triple_first_eight": lambda x: ops.concatenate([3 * x[:8], x[8:]], 0),
    "divide_by_bounded_size": lambda x: x / ops.maximum(get_batch_size(x), 8.0),
    "attention_over_samples": attend_over_samples,
}
# Each pair has a function from a layer's output to a loss, and whether that is dependent.
ADDED_LOSSES = {
    "none": (None, False),
    "mean": (lambda x: ops.mean(ops.square(x)) + 1, False),
    "sum": (lambda x: 0.5 * ops.sum(ops.sum(ops.abs(x), 0)), False),
    "sum_over_batch_size": (lambda x: ops.sum(ops.square(x)) / get_batch_size(x), False),
    "square_of_mean": (lambda x: ops.sum(ops.square(ops.mean(x, 0))), True),
    "bounded_mean": (lambda x: ops.maximum(ops.mean(ops.square(x)), 1e6), True),
}
GATE_OPTIONS = {
    "open": (1.0, True),
    "zero_gate": (0.0, True),
    "layer_scale": (1e-6, True),
    "schedule": (0.0, False),
}  # the initial value, and whether it is trainable


class GatedResidualLayer(layers.Layer):
    """Returns `x + gate * f(x)`, where `f` applies the named ops in order, and adds `gate * loss(f(x))`."""

    def __init__(self, op_names, loss_name, gate_name):
        super().__init__(name="composed")
        self.compute_branch = compose_ops(op_names)
        self.compute_added_loss = ADDED_LOSSES[loss_name][0]
        self.gate_name = gate_name

    def build(self, input_shape):
        trainable = GATE_OPTIONS[self.gate_name][1]
        self.gate = self.add_weight(name="gate", shape=(), initializer="zeros", trainable=trainable)
        self.built = True

    def call(self, x):
        branch = self.compute_branch(x)
        if self.compute_added_loss:
            self.add_loss(self.gate * self.compute_added_loss(branch), **({"inputs": x} if IS_STANDALONE else {}))
        return x + self.gate * branch

    def compute_output_shape(self, input_shape):
        return input_shape


def compose_ops(op_names):
    functions = [{**INDEPENDENT_OPS, **DEPENDENT_OPS}[name] for name in op_names]

    def apply_ops(x):
        for function in functions:
            x = function(x)
        return x

    return apply_ops


def find_full_batch_layers(op_names, loss_name, gate_name, micro_batch_size):
    layer = GatedResidualLayer(op_names, loss_name, gate_name)
    model = build_model(layers.Dense(UNIT_COUNT), layer, shape=(STEP_COUNT, UNIT_COUNT))
    layer.set_weights([np.array(GATE_OPTIONS[gate_name][0])])
    x = np.random.RandomState(0).normal(size=(12, STEP_COUNT, UNIT_COUNT)).astype("float32")
    return get_split_plan(split_batches(model, micro_batch_size), x, x).full_batch_layers


@pytest.mark.parametrize("is_dependent", [False, True], ids=["independent", "dependent"])
def test_random_layer_needs_full_batch_if_and_only_if_it_is_dependent(is_dependent):
    wrong_cases = []
    for seed in range(LAYER_COUNT):
        rng = random.Random(seed)
        op_names = rng.sample(sorted(INDEPENDENT_OPS), rng.randint(1, 3))
        has_dependent_loss = is_dependent and seed % 7 == 6
        if is_dependent and not has_dependent_loss:
            # Last, because a later op such as centering could cancel the dependency.
            op_names.append(sorted(DEPENDENT_OPS)[(seed - seed // 7) % len(DEPENDENT_OPS)])
        loss_name = rng.choice([name for name in sorted(ADDED_LOSSES) if ADDED_LOSSES[name][1] == has_dependent_loss])
        case = (op_names, loss_name, rng.choice(sorted(GATE_OPTIONS)), rng.randint(1, 6))
        layer_names = find_full_batch_layers(*case)
        if layer_names != (("composed",) if is_dependent else ()):
            wrong_cases.append((case, layer_names))
    assert not wrong_cases
