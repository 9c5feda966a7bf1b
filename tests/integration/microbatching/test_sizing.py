"""The automatic micro-batch size of `split_batches(model)`. A small `memory` budget simulates a small device."""

import contextlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
from models import fit_model, get_optimizer_state
from reference import assert_close, assert_identical
from splitting import (
    GRADIENT_CACHING_LOG_TEXT,
    SINGLE_PASS_LOG_TEXT,
    build_model,
    build_model_pair,
    capture_logs,
    create_sgd,
    dice_loss,
    fit_and_get_history,
    layers,
    requires_splitting,
    requires_train_step,
    set_seeded_weights,
)
from stack import (
    FRAMEWORK,
    HAS_DISTRIBUTED_FIT,
    IS_STANDALONE,
    get_mirrored_strategy,
    keras,
    requires_behavior,
    requires_feature,
    run_python,
    tf,
    to_numpy,
    v1,
)

from accumshim import get_split_plan, split_batches

pytestmark = requires_splitting

RANDOM = np.random.RandomState(0)
X = RANDOM.normal(size=(64, 200, 3)).astype("float32")
Y = RANDOM.normal(size=(64, 2)).astype("float32")
MEMORY_BUDGET = 8 * 10**6  # One sample of X takes 50 kB in each hidden layer.


def build_pooling_model(*extra_layers, **compile_options):
    hidden_layers = [layers.Dense(64, activation="tanh"), *extra_layers, layers.GlobalAveragePooling1D()]
    return build_model(*hidden_layers, layers.Dense(2), shape=(None, 3), **compile_options)


@pytest.mark.parametrize(
    "loss, strategy_text",
    [
        pytest.param("mse", SINGLE_PASS_LOG_TEXT, id="single_pass", marks=pytest.mark.essential),
        pytest.param(dice_loss, GRADIENT_CACHING_LOG_TEXT, id="gradient_caching"),
    ],
)
def test_automatic_size_matches_plain_fit_and_is_logged(loss, strategy_text):
    def build():
        return build_pooling_model(loss=loss, metrics=["mae"])

    plain_model, split_model = build_model_pair(build, "auto", memory=MEMORY_BUDGET)
    with capture_logs() as messages:
        plain_history = fit_and_get_history(plain_model, X, Y, batch_size=48)
        split_history = fit_and_get_history(split_model, X, Y, batch_size=48)

    assert_close(split_model.get_weights(), plain_model.get_weights())
    assert_close(split_history, plain_history)
    assert 4 <= split_model.micro_batch_size <= 24
    assert re.search(f"at most {split_model.micro_batch_size} samples.*{strategy_text}.*peak at", messages[0]), messages


def test_evaluate_and_predict_are_sized_separately():
    plain_model, split_model = build_model_pair(build_pooling_model, "auto", memory=MEMORY_BUDGET)
    options = {"batch_size": 64, "verbose": 0}
    with capture_logs() as messages:
        assert_close([plain_model.evaluate(X, Y, **options)], [split_model.evaluate(X, Y, **options)])
        assert_close([plain_model.predict(X, **options)], [split_model.predict(X, **options)])
    assert len(messages) == 2
    assert all("in micro-batches" in message for message in messages)


def test_passing_the_selected_size_reproduces_the_run():
    def build():
        return set_seeded_weights(build_pooling_model(layers.BatchNormalization()))

    batch_size = 50  # The last batch is smaller.
    auto_sized_model = split_batches(build(), memory=MEMORY_BUDGET, batch_norm="micro_batch")
    expected = fit_model(auto_sized_model, X, Y, batch_size)
    fixed_size_model = split_batches(build(), auto_sized_model.micro_batch_size, batch_norm="micro_batch")
    assert_identical(fit_model(fixed_size_model, X, Y, batch_size), expected)


def test_batch_that_fits_in_memory_is_identical_to_plain_fit():
    """Selecting the size must not consume a batch, or change the RNG state, weights, metrics or optimizer state."""

    def build():
        # In standalone Keras, a trainable first layer's update races with the backward pass,
        # and seeded dropout differs from one model to the next.
        model_layers = [layers.BatchNormalization(center=False, scale=False)]
        if not IS_STANDALONE:
            model_layers.append(layers.Dropout(0.5, seed=1))
        model_layers.append(layers.GlobalAveragePooling1D())
        if tf and not IS_STANDALONE:
            tf.random.set_seed(0)
        return set_seeded_weights(build_model(*model_layers, layers.Dense(2), shape=(200, 3), metrics=["mae"]))

    def train_and_get_state(model):
        consumed_offsets = []

        def generate_batches():
            for start in range(0, 64, 16):
                consumed_offsets.append(start)
                yield X[start : start + 16], Y[start : start + 16]

        fit = model.fit_generator if IS_STANDALONE else model.fit
        history = fit(generate_batches(), steps_per_epoch=4, verbose=0).history
        return [*model.get_weights(), *get_optimizer_state(model.optimizer), *history.values(), consumed_offsets]

    expected = train_and_get_state(build())
    split_model = split_batches(build())
    assert_identical(train_and_get_state(split_model), expected)
    assert split_model.micro_batch_size == 16


def test_longer_sequences_reduce_micro_batch_size():
    plain_model, split_model = build_model_pair(build_pooling_model, "auto", memory=MEMORY_BUDGET)
    if IS_STANDALONE:
        # An unsplit batch uses the built-in step, in which the last layer's update races with the backward pass.
        for model in (plain_model, split_model):
            model.layers[-1].trainable = False
            model.compile(create_sgd(), "mse")

    micro_batch_sizes = []
    for sequence_length in (10, 100, 400, 100, 10):
        x = np.resize(X, (64, sequence_length, 3))
        plain_model.train_on_batch(x, Y)
        split_model.train_on_batch(x, Y)
        micro_batch_sizes.append(split_model.micro_batch_size)

    assert_close(split_model.get_weights(), plain_model.get_weights())
    assert micro_batch_sizes[0] == 64
    assert 64 > micro_batch_sizes[1] > 2 * micro_batch_sizes[2]
    assert micro_batch_sizes[3:] == [micro_batch_sizes[1], 64]


@requires_feature(tf and not IS_STANDALONE, "generator with open shapes")
def test_accuracy_resolves_to_the_metric_of_plain_fit():
    def build_classifier():
        dense = layers.Dense(3, activation="softmax")
        return build_model(dense, loss="sparse_categorical_crossentropy", metrics=["accuracy"])

    def generate_batches():
        inputs, _ = reference.create_data(64)
        yield inputs, inputs.argmax(1)[:, None]

    plain_model, split_model = build_model_pair(build_classifier, "auto")
    expected_history = fit_and_get_history(plain_model, generate_batches())
    assert_close(fit_and_get_history(split_model, generate_batches()), expected_history)


@requires_feature(tf and not IS_STANDALONE, "tf.data input to split")
@pytest.mark.parametrize(
    "is_distributed",
    [False, pytest.param(True, marks=requires_feature(HAS_DISTRIBUTED_FIT, "distributed fit"))],
    ids=["single_device", "mirrored"],
)
def test_dataset_is_split_once_its_sequences_exceed_the_budget(is_distributed):
    def generate_batches():
        for sequence_length in (10, 400, 20):
            yield np.resize(X, (64, sequence_length, 3)), Y

    dataset = tf.data.Dataset.from_generator(generate_batches, ("float32", "float32"), ((None, None, 3), (None, 2)))
    plain_model = set_seeded_weights(build_pooling_model())
    scope = get_mirrored_strategy().scope() if is_distributed else contextlib.ExitStack()
    with scope:
        split_model = split_batches(set_seeded_weights(build_pooling_model()), memory=MEMORY_BUDGET)
    with capture_logs() as messages:
        plain_model.fit(dataset, epochs=2, verbose=0)
        split_model.fit(dataset, epochs=2, verbose=0)

    assert_close(split_model.get_weights(), plain_model.get_weights())
    assert "on all" in messages[0]
    assert "in micro-batches" in messages[1]


def test_memory_estimate_includes_every_recurrent_timestep():
    model = split_batches(build_model(layers.LSTM(32), layers.Dense(2), shape=(200, 3)), memory=MEMORY_BUDGET)
    fit_model(model, X, Y, 64)
    assert model.micro_batch_size <= 32  # 200 timesteps of four gates take 100 kB per sample.


IMAGES = RANDOM.normal(size=(32, 16, 16, 3)).astype("float32")
MICRO_BATCH_BUDGET = 4 * 10**6  # enough only for micro-batches of fewer than 8 samples


def build_convolutional_model():
    model_layers = []
    for index in range(4):
        model_layers.append(layers.Conv2D(8, 3, padding="same", use_bias=False, name=f"block_{index}_convolution"))
        model_layers.append(layers.BatchNormalization(name=f"block_{index}_norm"))
        model_layers.append(layers.Activation("tanh", name=f"block_{index}_activation"))
    return build_model(*model_layers, layers.GlobalAveragePooling2D(), layers.Dense(2), shape=IMAGES.shape[1:])


def compute_segments_budget():
    """Return a budget that leaves 80% of what the unsplit step's tensors need, which varies with the framework."""
    large_budget = 70 * 10**6
    plan = get_split_plan(split_batches(build_convolutional_model(), memory=large_budget), IMAGES, Y[:32])
    assert plan.strategy == "unsplit"
    # At these sizes, 90% of a budget is usable, and the estimate reserves 50% for the runtime.
    return 2 * (plan.peak_bytes - large_budget // 2)


def fit_and_get_batch_norm_warnings(model):
    with capture_logs() as messages:
        fit_model(model, IMAGES, Y[:32], 32, epochs=2)
    return [message for message in messages if "normalizes over only" in message]


@requires_train_step
def test_batch_norm_matches_plain_fit_if_segments_fit():
    memory_budget = compute_segments_budget()
    plain_model, split_model = build_model_pair(build_convolutional_model, "auto", memory=memory_budget)
    assert fit_and_get_batch_norm_warnings(split_model) == []
    assert_close(split_model.get_weights(), fit_model(plain_model, IMAGES, Y[:32], 32, epochs=2))

    plan = get_split_plan(split_model)
    assert (plan.strategy, plan.batch_norm_size) == ("full_batch_segments", 32)
    assert plan.full_batch_layers == tuple(f"block_{index}_norm" for index in range(4))
    assert plan.peak_bytes < plan.budget_bytes == memory_budget


def test_batch_norm_uses_micro_batches_and_warns_once_if_segments_do_not_fit():
    model = split_batches(set_seeded_weights(build_convolutional_model()), memory=MICRO_BATCH_BUDGET)
    [warning] = fit_and_get_batch_norm_warnings(model)

    plan = get_split_plan(model)
    assert (plan.strategy, plan.full_batch_layers) == ("single_pass", ())
    assert f"only {plan.batch_norm_size} samples" in warning
    assert "full_batch" not in warning

    fixed_size_model = set_seeded_weights(build_convolutional_model())
    split_batches(fixed_size_model, plan.micro_batch_size, batch_norm="micro_batch")
    assert_identical(model.get_weights(), fit_model(fixed_size_model, IMAGES, Y[:32], 32, epochs=2))


@requires_train_step
def test_full_batch_norm_above_the_budget_raises_with_layer_name_and_bytes():
    model = split_batches(build_convolutional_model(), memory=MICRO_BATCH_BUDGET, batch_norm="full_batch")
    initial_weights = model.get_weights()
    message_pattern = r"needs about [\d,]+ bytes.* [\d,]+ bytes are for the segments.* the layer 'block_\d_\w+'"
    with pytest.raises(MemoryError, match=message_pattern):
        fit_model(model, IMAGES, Y[:32], 32)
    assert_identical(model.get_weights(), initial_weights)


def build_large_output_model():
    return build_model(layers.Dense(64), shape=(200, 3), loss=dice_loss)


@pytest.mark.parametrize(
    "build_function, memory_budget, message_pattern",
    [
        (build_pooling_model, 10**5, "a single sample.*budget is 100,000"),
        (build_large_output_model, MEMORY_BUDGET, "hold the outputs of all 64 samples.*smaller batch"),
    ],
    ids=["single_sample", "cached_outputs"],
)
def test_insufficient_budget_raises_memory_error(build_function, memory_budget, message_pattern):
    model = split_batches(build_function(), memory=memory_budget)
    initial_weights = model.get_weights()
    y = np.ones((64, *model.output_shape[1:]), "float32")
    with pytest.raises(MemoryError, match=r"needs about [\d,]+ bytes.*" + message_pattern):
        fit_model(model, X, y, 64)
    assert_identical(model.get_weights(), initial_weights)


@pytest.mark.parametrize(
    "split_options",
    [{"memory": "4GB"}, {"memory": 4}, {"memory": 2**30, "micro_batch_size": 8}, {"micro_batch_size": "best"}],
    ids=["memory_as_string", "memory_too_small", "memory_with_fixed_size", "unknown_size_string"],
)
def test_invalid_arguments_raise_and_leave_model_unsplit(split_options):
    model = build_pooling_model()
    with pytest.raises(ValueError, match="memory|micro_batch_size"):
        split_batches(model, **split_options)
    assert not hasattr(model, "micro_batch_size")


class OutOfMemoryLayer(layers.Layer):
    """An identity layer that runs out of memory for more than 16 samples, which the memory estimate cannot predict."""

    def call(self, inputs):
        def get_allocation_size(batch):
            return 2**50 if len(batch) > 16 else 1

        if FRAMEWORK == "torch":
            if not inputs.is_meta:
                keras.ops.empty((get_allocation_size(inputs),))
            return inputs * 1.0

        def allocate_zeros(batch):
            return np.zeros(get_allocation_size(batch), "float32")[0]

        zero = v1.py_func(allocate_zeros, [inputs], "float32", stateful=False)
        return inputs + tf.stop_gradient(tf.reshape(zero, ()))

    def compute_output_shape(self, input_shape):
        return input_shape


@requires_behavior(FRAMEWORK != "jax", "a step can recover from an out-of-memory error")
def test_batch_is_retried_with_smaller_size_after_out_of_memory_error():
    def build(last_hidden_layer):
        return set_seeded_weights(build_pooling_model(layers.BatchNormalization(), last_hidden_layer, metrics=["mae"]))

    fixed_size_model = split_batches(build(layers.Activation("linear")), 16)
    auto_sized_model = split_batches(build(OutOfMemoryLayer()))
    with capture_logs() as messages:
        expected_history = fit_and_get_history(fixed_size_model, X, Y, batch_size=64, epochs=2)
        actual_history = fit_and_get_history(auto_sized_model, X, Y, batch_size=64, epochs=2)

    assert auto_sized_model.micro_batch_size == 16
    assert sum("ran out of memory" in message for message in messages) == 2
    assert_close(auto_sized_model.get_weights(), fixed_size_model.get_weights())
    assert_close(actual_history, expected_history)
    assert to_numpy(auto_sized_model.optimizer.iterations) == 2


def test_switching_to_automatic_size_keeps_momentum():
    plain_model, split_model = build_model_pair(build_pooling_model, 16)
    fit_model(plain_model, X, Y, 64)
    fit_model(split_model, X, Y, 64)
    split_batches(split_model, memory=MEMORY_BUDGET)
    assert_close(fit_model(split_model, X, Y, 64), fit_model(plain_model, X, Y, 64))


@pytest.mark.slow
@requires_behavior(sys.platform == "linux", "the operating system enforces a process memory limit")
def test_automatic_size_stays_within_process_memory_limit():
    output = run_python(Path(reference.__file__).with_name("memory_limited_fit.py"))
    micro_batch_size = int(re.search(r"selected size: (\d+)", output).group(1))
    assert 8 <= micro_batch_size <= 80
    assert "ran out of memory" not in output  # In a container, the process would be killed and could not retry.
