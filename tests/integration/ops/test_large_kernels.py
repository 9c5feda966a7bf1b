"""On TensorFlow, the matmul that computes a large kernel's gradient is deferred until that gradient is accumulated."""

import loops
import numpy as np
import pytest
import reference
from models import fit_model
from reference import assert_close
from stack import HAS_DISTRIBUTED_FIT, IS_EAGER, get_mirrored_strategy, keras, requires_feature, run_python, tf, v1

from accumshim import SGDAccumulate

pytestmark = requires_feature(tf, "graph whose ops can be deferred")

WIDTH = 768
LEARNING_RATE = 10.0
RANDOM = np.random.RandomState(0)
KERNELS = [RANDOM.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype("float32") for _ in range(5)]


def create_data(sample_count):
    x, y = np.random.RandomState(1).normal(size=(2, sample_count, WIDTH)).astype("float32")
    return x, y


def compute_expected_kernels(x, y):
    """Return `KERNELS` after one SGD step on the mean squared error of the full batch, computed in NumPy."""
    layer_inputs = []
    outputs = x.astype("float64")
    for kernel in KERNELS:
        layer_inputs.append(outputs)
        outputs = outputs @ kernel

    output_gradient = 2 * (outputs - y) / y.size
    kernel_gradients = []
    for kernel in reversed(KERNELS):
        kernel_gradients.insert(0, layer_inputs.pop().T @ output_gradient)
        output_gradient = output_gradient @ kernel.T

    optimizer = reference.SGD(KERNELS, LEARNING_RATE)
    optimizer.step(kernel_gradients)
    return optimizer.weights


def build_linear_model():
    inputs = keras.Input((WIDTH,))
    outputs = inputs
    for _ in KERNELS:
        outputs = keras.layers.Dense(WIDTH, use_bias=False)(outputs)
    model = keras.Model(inputs, outputs)
    model.set_weights(KERNELS)
    model.compile(SGDAccumulate(LEARNING_RATE, accum_iters=2), loss="mse")
    return model


def compute_loss(kernels, x, y):
    for kernel in kernels:
        x = tf.matmul(x, kernel)
    return tf.reduce_mean(tf.square(x - y))


# With a batch size of WIDTH, the operands of the matmul are larger than its result.
@pytest.mark.parametrize("batch_size", [2, WIDTH])
def test_fit_matches_reference(batch_size):
    x, y = create_data(2 * batch_size)
    assert_close(fit_model(build_linear_model(), x, y, batch_size), compute_expected_kernels(x, y))


@pytest.mark.parametrize("layer_type", ["dense", "einsum"])
@pytest.mark.parametrize("sequence_length", [2, WIDTH // 2])
def test_sequence_inputs_and_multi_head_kernels_match_reference(layer_type, sequence_length):
    kernel_shape = (WIDTH, WIDTH) if layer_type == "dense" else (WIDTH, 2, WIDTH // 2)

    class MultiHeadProjection(keras.layers.Layer):
        def build(self, input_shape):
            self.kernel = self.add_weight(name="kernel", shape=kernel_shape, initializer="zeros")
            self.built = True

        def call(self, x):
            return tf.reshape(tf.einsum("abc,cde->abde", x, self.kernel), (-1, sequence_length, WIDTH))

    inputs = keras.Input((sequence_length, WIDTH))
    outputs = inputs
    for _ in KERNELS:
        layer = keras.layers.Dense(WIDTH, use_bias=False) if layer_type == "dense" else MultiHeadProjection()
        outputs = layer(outputs)
    model = keras.Model(inputs, outputs)
    model.set_weights([kernel.reshape(kernel_shape) for kernel in KERNELS])
    model.compile(SGDAccumulate(LEARNING_RATE, accum_iters=2), loss="mse")

    # The fifth sequence is a smaller last batch, which makes the batch axis dynamic. Its gradient stays pending.
    x, y = create_data(5 * sequence_length)
    data_shape = (5, sequence_length, WIDTH)
    trained_kernels = fit_model(model, x.reshape(data_shape), y.reshape(data_shape), 2)

    applied_token_count = 4 * sequence_length
    expected = compute_expected_kernels(x[:applied_token_count], y[:applied_token_count])
    assert_close([kernel.reshape(WIDTH, WIDTH) for kernel in trained_kernels], expected)


@requires_feature(HAS_DISTRIBUTED_FIT, "distributed fit")
def test_mirrored_fit_matches_reference():
    x, y = create_data(8)
    with get_mirrored_strategy().scope():
        model = build_linear_model()
    assert_close(fit_model(model, x, y, 4), compute_expected_kernels(x, y))


@requires_feature(IS_EAGER, "tf.function")
def test_weighted_step_that_fails_at_end_of_backward_pass_is_not_accumulated():
    x, y = create_data(5)
    kernels = [tf.Variable(kernel) for kernel in KERNELS]
    optimizer = SGDAccumulate(LEARNING_RATE, accum_iters=2)
    optimizer.build(kernels)
    batch_spec = tf.TensorSpec((None, WIDTH))

    @tf.function(input_signature=[batch_spec, batch_spec], autograph=False)
    def run_step(x, y):
        with tf.GradientTape() as tape:
            loss = compute_loss(kernels, x, y)
        gradients = tape.gradient(loss, kernels)
        gradients[0] = tf.debugging.check_numerics(gradients[0], "non-finite gradient")
        optimizer.apply_gradients(zip(gradients, kernels), weight=tf.shape(x)[0])

    run_step(x[:2], y[:2])
    with pytest.raises(tf.errors.InvalidArgumentError, match="non-finite gradient"):
        run_step(x, y * np.nan)
    run_step(x[2:], y[2:])
    assert_close([kernel.numpy() for kernel in kernels], compute_expected_kernels(x, y))


def test_minimize_in_session_matches_reference():
    x, y = create_data(4)
    with loops.open_session() as session:
        kernels = [v1.Variable(kernel) for kernel in KERNELS]
        x_placeholder = v1.placeholder("float32", (None, WIDTH))
        y_placeholder = v1.placeholder("float32", (None, WIDTH))
        loss = compute_loss(kernels, x_placeholder, y_placeholder)
        train_op = SGDAccumulate(LEARNING_RATE, accum_iters=2).minimize(loss, var_list=kernels)

        session.run(v1.global_variables_initializer())
        for samples in (slice(0, 2), slice(2, 4)):
            session.run(train_op, {x_placeholder: x[samples], y_placeholder: y[samples]})
        assert_close(session.run(kernels), compute_expected_kernels(x, y))


def test_gradients_fed_to_session_override_computed_gradients():
    with loops.open_session() as session:
        kernels = [v1.Variable(kernel) for kernel in KERNELS]
        gradients = tf.gradients(compute_loss(kernels, *create_data(2)), kernels)
        train_op = SGDAccumulate(1.0, accum_iters=2).apply_gradients(zip(gradients, kernels))

        session.run(v1.global_variables_initializer())
        for _ in range(2):
            session.run(train_op, dict(zip(gradients, KERNELS)))
        assert_close(session.run(kernels), [np.zeros_like(kernel) for kernel in KERNELS])


# Prints how much one step raises the peak memory, as a multiple of the size of the weights.
PEAK_MEMORY_PROGRAM = """
from pathlib import Path

import numpy as np
import psutil
from stack import keras

from accumshim import SGDAccumulate

inputs = keras.Input((3072,))
outputs = inputs
for _ in range(12):
    outputs = keras.layers.Dense(3072, kernel_initializer="zeros")(outputs)
model = keras.Model(inputs, outputs)
model.compile(SGDAccumulate(accum_iters=8), loss="mse")
x = np.ones((2, 3072), "float32")
model.fit(x, x, verbose=0)

baseline_bytes = psutil.Process().memory_info().rss
Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident set size, VmHWM.
model.fit(x, x, verbose=0)

[peak_line] = [line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line]
peak_bytes = int(peak_line.split()[1]) * 1024
weight_bytes = 4 * model.count_params()
print((peak_bytes - baseline_bytes) / weight_bytes)
"""


@pytest.mark.slow
def test_step_does_not_hold_all_gradients_in_memory():
    relative_peak_increase = float(run_python("-c", PEAK_MEMORY_PROGRAM).split()[-1])
    assert relative_peak_increase < 0.5
