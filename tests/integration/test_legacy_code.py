"""Code that was written for standalone Keras or TF1 trains to the weights of the large batch (docs/legacy-code.md)."""

import sys

import loops
import numpy as np
import pytest
import reference
from models import build_reference_model, fit_model
from reference import assert_close
from stack import IS_STANDALONE, TF_VERSION, keras, requires_feature, tf, v1

from accumshim import AdamAccumulate, SGDAccumulate, accumulate, split_batches

pytestmark = requires_feature(IS_STANDALONE or TF_VERSION < (2, 0), "graph-mode fit")
requires_tf1 = requires_feature(TF_VERSION < (2, 0), "tf.layers or slim")
requires_standalone_keras = requires_feature(IS_STANDALONE, "standalone Keras")

X, Y = reference.create_data(24)
LEARNING_RATE = 0.1
MOMENTUM = 0.9


def compute_large_batch_weights(x, y, batch_size):
    optimizer = reference.SGD(reference.create_initial_weights(), LEARNING_RATE, MOMENTUM)
    return reference.train_on_batches(optimizer, x, y, batch_size)


def create_keras_accumulator():
    return SGDAccumulate(LEARNING_RATE, MOMENTUM, accum_iters=3)


def create_tf1_accumulator():
    return accumulate(v1.train.MomentumOptimizer(LEARNING_RATE, MOMENTUM), 3)


def build_tf1_loss(inputs, labels):
    """Return the loss and the variables of the reference network, built from raw TF1 ops."""
    variables = [v1.Variable(array) for array in reference.create_initial_weights()]
    hidden_kernel, hidden_bias, output_kernel, output_bias = variables
    hidden = tf.tanh(tf.matmul(inputs, hidden_kernel) + hidden_bias)
    outputs = tf.matmul(hidden, output_kernel) + output_bias
    return tf.reduce_mean(tf.square(outputs - labels)), variables


def create_micro_batch_tensors(micro_batch_size):
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(micro_batch_size).repeat()
    return dataset.make_one_shot_iterator().get_next()


@pytest.fixture
def parallel_model(monkeypatch):
    """A `multi_gpu_model` with two replicas. The device list is a stub, and soft placement runs both on the CPU."""
    module = sys.modules[keras.utils.multi_gpu_model.__module__]
    monkeypatch.setattr(module, "_get_available_devices", lambda: ["/device:CPU:0", "/device:GPU:0", "/device:GPU:1"])
    return keras.utils.multi_gpu_model(build_reference_model(), gpus=2)


@requires_standalone_keras
@pytest.mark.parametrize("sample_count", [24, 21], ids=["equal-micro-batches", "last-micro-batch-of-one-sample"])
def test_multi_gpu_model_with_accumulator_matches_large_batch(parallel_model, sample_count):
    x, y = X[:sample_count], Y[:sample_count]
    parallel_model.compile(create_keras_accumulator(), loss="mse")
    assert_close(fit_model(parallel_model, x, y, 4), compute_large_batch_weights(x, y, 12))


@requires_standalone_keras
def test_multi_gpu_model_with_split_batches_matches_large_batch(parallel_model):
    parallel_model.compile(keras.optimizers.SGD(LEARNING_RATE, MOMENTUM), loss="mse")
    split_batches(parallel_model, 4)
    assert_close(fit_model(parallel_model, X, Y, 12), compute_large_batch_weights(X, Y, 12))


def test_learning_rate_set_on_every_micro_batch_applies_last_value_of_cycle():
    optimizer = AdamAccumulate(accum_iters=3)

    def set_learning_rate(batch_index, logs):
        keras.backend.set_value(optimizer.lr, 0.01 * (batch_index + 1))

    callback = keras.callbacks.LambdaCallback(on_batch_begin=set_learning_rate)
    weights = fit_model(build_reference_model(optimizer), X, Y, 4, callbacks=[callback])

    expected = reference.Adam(reference.create_initial_weights(), 0.03)
    reference.train_on_batches(expected, X[:12], Y[:12], 12)
    expected.lr = 0.06
    assert_close(weights, reference.train_on_batches(expected, X[12:], Y[12:], 12))


def test_k_fold_with_clear_session_matches_large_batch_in_every_fold():
    for validation_indices in np.split(np.arange(24), 3):
        x = np.delete(X, validation_indices, axis=0)
        y = np.delete(Y, validation_indices, axis=0)
        keras.backend.clear_session()
        optimizer = create_keras_accumulator()
        weights = fit_model(build_reference_model(optimizer), x, y, 2)
        # Each fold ends with an incomplete cycle, which must not reach the next fold.
        assert optimizer.pending == 2
        assert_close(weights, compute_large_batch_weights(x[:12], y[:12], 6))


@requires_tf1
def test_update_ops_run_on_every_micro_batch():
    epsilon = 1e-3
    with loops.open_session() as session:
        inputs, labels = create_micro_batch_tensors(4)
        normalized = v1.layers.batch_normalization(
            inputs, momentum=0.5, epsilon=epsilon, center=False, scale=False, training=True, name="norm"
        )
        loss, variables = build_tf1_loss(normalized, labels)
        with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
            train_op = create_tf1_accumulator().minimize(loss)
        session.run(v1.global_variables_initializer())
        for _ in range(6):
            session.run(train_op)
        weights = session.run(variables)
        [moving_mean] = session.run(v1.global_variables("norm/moving_mean"))

    expected_moving_mean = np.zeros(3)
    normalized_micro_batches = []
    for micro_batch in np.split(X, 6):
        mean = micro_batch.mean(axis=0)
        expected_moving_mean = 0.5 * expected_moving_mean + 0.5 * mean
        normalized_micro_batches.append((micro_batch - mean) / np.sqrt(micro_batch.var(axis=0) + epsilon))
    assert_close([moving_mean], [expected_moving_mean])
    assert_close(weights, compute_large_batch_weights(np.concatenate(normalized_micro_batches), Y, 12))


@requires_tf1
def test_slim_training_loop_counts_updates_and_matches_large_batch(tmp_path):
    slim = tf.contrib.slim
    with tf.Graph().as_default():
        loss, variables = build_tf1_loss(*create_micro_batch_tensors(4))
        train_op = slim.learning.create_train_op(loss, create_tf1_accumulator())
        slim.learning.train(train_op, str(tmp_path), number_of_steps=2)

    checkpoint = tf.train.load_checkpoint(str(tmp_path))
    weights = [checkpoint.get_tensor(variable.op.name) for variable in variables]
    assert checkpoint.get_tensor("global_step") == 2
    assert_close(weights, compute_large_batch_weights(X, Y, 12))
