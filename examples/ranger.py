"""Accumulates gradients for Ranger (Lookahead around RAdam), from two unmodified third-party packages.

Needs Keras 2.2.5, keras-lookahead and keras-radam. `ci/test -e ranger-tf114` installs them and runs this script.
"""

import keras
import numpy as np
from keras_lookahead import Lookahead
from keras_radam import RAdam

from accumshim import accumulate

MICRO_BATCH_SIZE = 2
ACCUMULATION_STEPS = 4
UPDATE_COUNT = 12
LEARNING_RATE = 0.05
BETA_1 = 0.9
BETA_2 = 0.9
EPSILON = 1e-7
SYNC_PERIOD = 3


def train_with_accumulation(x, y, initial_kernel):
    model = keras.Sequential([keras.layers.Dense(2, use_bias=False, input_shape=(3,))])
    model.set_weights([initial_kernel])
    ranger = Lookahead(RAdam(LEARNING_RATE, beta_1=BETA_1, beta_2=BETA_2), sync_period=SYNC_PERIOD)
    # `accumulate` is the outermost wrapper, so that Lookahead counts updates and not micro-batches.
    model.compile(accumulate(ranger, ACCUMULATION_STEPS), loss="mse")
    model.fit(x, y, batch_size=MICRO_BATCH_SIZE, shuffle=False, verbose=0)
    return model.get_weights()[0]


def compute_radam_direction(first_moment, second_moment, step):
    """Return RAdam's update before the learning rate is applied. `rho` is the length of the approximated SMA."""
    corrected_first_moment = first_moment / (1 - BETA_1**step)
    rho_max = 2 / (1 - BETA_2) - 1
    rho = rho_max - 2 * step * BETA_2**step / (1 - BETA_2**step)
    if rho < 5:  # The variance of the adaptive learning rate is not tractable yet.
        return corrected_first_moment
    rectification = np.sqrt((rho - 4) * (rho - 2) * rho_max / ((rho_max - 4) * (rho_max - 2) * rho))
    corrected_second_moment = second_moment / (1 - BETA_2**step)
    return corrected_first_moment * rectification / (np.sqrt(corrected_second_moment) + EPSILON)


def train_numpy_reference(x, y, initial_kernel):
    """Train on full batches in NumPy.

    The packages cannot be the reference: without accumshim they have a race condition on their iteration counter, so
    their results are not reproducible.
    """
    fast_kernel = initial_kernel
    slow_kernel = initial_kernel
    first_moment = 0.0
    second_moment = 0.0
    batches = zip(np.split(x, UPDATE_COUNT), np.split(y, UPDATE_COUNT))
    for step, (inputs, targets) in enumerate(batches, start=1):
        gradient = 2 * inputs.T @ (inputs @ fast_kernel - targets) / targets.size
        first_moment = BETA_1 * first_moment + (1 - BETA_1) * gradient
        second_moment = BETA_2 * second_moment + (1 - BETA_2) * gradient**2
        fast_kernel = fast_kernel - LEARNING_RATE * compute_radam_direction(first_moment, second_moment, step)
        if step % SYNC_PERIOD == 0:
            slow_kernel = (slow_kernel + fast_kernel) / 2
            fast_kernel = slow_kernel
    return fast_kernel


def main():
    rng = np.random.RandomState(0)
    sample_count = MICRO_BATCH_SIZE * ACCUMULATION_STEPS * UPDATE_COUNT
    x = rng.normal(size=(sample_count, 3))
    y = rng.normal(size=(sample_count, 2))
    initial_kernel = rng.normal(size=(3, 2))

    actual_kernel = train_with_accumulation(x, y, initial_kernel)
    expected_kernel = train_numpy_reference(x, y, initial_kernel)

    max_change = np.abs(expected_kernel - initial_kernel).max()
    max_error = np.abs(actual_kernel - expected_kernel).max()
    print(f"The weights changed by up to {max_change:.1e}, and differ from the reference by {max_error:.1e}")
    assert max_error < 1e-5


if __name__ == "__main__":
    main()
