"""A variable that has no gradient in an entire accumulation cycle keeps its value and its slots, also when compiled."""

import loops
import numpy as np
import pytest
from models import get_optimizer_state
from reference import assert_close
from stack import IS_KERAS3, IS_OPTIMIZER_V2, IS_OPTIMIZER_V3, keras, requires_feature, v1

from accumshim import accumulate

INITIAL_WEIGHTS = [np.full(2, value, "float32") for value in (1.0, 2.0, 3.0)]
# For each micro-batch of each cycle, the index of the only variable that has a gradient.
CYCLES = [(2, 0), (0, 1), (1, 0), (0, 0), (2, 1)]
WEIGHT_DECAY_OPTIONS = {} if IS_OPTIMIZER_V2 else {"weight_decay": 0.1}
OPTIMIZER_FACTORIES = {
    "adam": lambda: keras.optimizers.Adam(0.1, **WEIGHT_DECAY_OPTIONS),
    "momentum": lambda: keras.optimizers.SGD(0.1, 0.9),
    "ema": lambda: keras.optimizers.Adam(0.1, weight_decay=0.1, use_ema=True, ema_momentum=0.5),
    "tf_train": lambda: v1.train.MomentumOptimizer(0.1, 0.9),
}
parametrize_compiled_loops = loops.parametrize_loops(
    [loop_class for loop_class in loops.KERAS_LOOPS if loop_class is not loops.EagerLoop], "compiled loop"
)


def create_gradients(variable_indices, cycle_index, scale=1.0):
    """Return the summed gradients of one micro-batch for each of `variable_indices`. Other variables get None."""
    gradient = np.float32([1 + cycle_index, -0.5]) * np.float32(scale)
    occurrence_counts = [variable_indices.count(index) for index in range(len(INITIAL_WEIGHTS))]
    return [gradient * count if count else None for count in occurrence_counts]


def train_large_batch(optimizer, cycles):
    """Apply the mean gradient of each cycle with the built-in `optimizer`, and return the loop."""
    loop = loops.EagerLoop(optimizer, INITIAL_WEIGHTS)
    rejects_new_variables = IS_KERAS3 or IS_OPTIMIZER_V3
    if rejects_new_variables and hasattr(optimizer, "build"):
        optimizer.build(loop.variables)
    for cycle_index, cycle in enumerate(cycles):
        loop.step(create_gradients(cycle, cycle_index, scale=1 / len(cycle)))
    return loop


def train_micro_batches(loop_class, optimizer, cycles):
    """Accumulate one micro-batch for each variable index in `cycles`, and return the loop."""
    loop = loop_class(accumulate(optimizer, 2), INITIAL_WEIGHTS)
    loop.optimizer.build(loop.variables)
    for cycle_index, cycle in enumerate(cycles):
        for variable_index in cycle:
            loop.step(create_gradients([variable_index], cycle_index))
    return loop


@parametrize_compiled_loops
@pytest.mark.parametrize(
    "optimizer_name",
    [
        "adam",
        "momentum",
        pytest.param("ema", marks=requires_feature(IS_KERAS3, "moving average of a subset of the variables")),
        pytest.param("tf_train", marks=requires_feature(not IS_KERAS3, "variables that tf.train can update")),
    ],
)
def test_variable_without_gradient_in_cycle_is_not_updated(loop_class, optimizer_name):
    create_optimizer = OPTIMIZER_FACTORIES[optimizer_name]
    loop = train_micro_batches(loop_class, create_optimizer(), CYCLES)
    large_batch_loop = train_large_batch(create_optimizer(), CYCLES)
    assert_close(loop.get_weights(), large_batch_loop.get_weights())
    if IS_KERAS3:
        expected_state = get_optimizer_state(large_batch_loop.optimizer)
        assert_close(get_optimizer_state(loop.optimizer)[: len(expected_state)], expected_state)


@parametrize_compiled_loops
def test_flush_does_not_update_variable_of_last_traced_step(loop_class):
    create_optimizer = OPTIMIZER_FACTORIES["adam"]
    cycles = [(0, 1), (0,)]
    loop = train_micro_batches(loop_class, create_optimizer(), cycles)
    loop.optimizer.flush()
    assert_close(loop.get_weights(), train_large_batch(create_optimizer(), cycles).get_weights())
