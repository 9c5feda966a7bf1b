"""Models, data and assertions for comparing `split_batches` with plain `fit`."""

import contextlib
import logging

import numpy as np
import pytest
import reference
from reference import assert_close, assert_identical
from stack import (
    FRAMEWORK,
    HAS_TRAIN_STEP,
    IS_KERAS3,
    IS_STANDALONE,
    KERAS_VERSION,
    TF_VERSION,
    keras,
    requires_feature,
    tf,
    to_numpy,
)

from accumshim import SplitError, accumulate, get_split_plan, split_batches

layers = keras.layers
ops = keras.ops if IS_KERAS3 else keras.backend

# The name of each strategy in accumshim's log.
SINGLE_PASS_LOG_TEXT = "a single pass"
GRADIENT_CACHING_LOG_TEXT = "gradient caching"
SEGMENTS_LOG_TEXT = "full-batch segments"

HAS_LOSS_OBJECTS = not (IS_STANDALONE and KERAS_VERSION < (2, 3))
# Whether the loss is divided by the number of unmasked tokens.
LOSS_DIVIDES_BY_MASK = not HAS_LOSS_OBJECTS or (not IS_STANDALONE and TF_VERSION >= (2, 11))

requires_splitting = requires_feature(IS_STANDALONE or HAS_TRAIN_STEP, "train_step to split")
requires_train_step = requires_feature(HAS_TRAIN_STEP, "train_step")

# 27 samples give batches of 11, 11 and 5, none of which is a multiple of the micro-batch size.
BATCH_SIZE = 11
MICRO_BATCH_SIZE = 4
X, Y = reference.create_data(27)

RANDOM = np.random.RandomState(0)
# Sequences of 1 to 5 tokens, padded with the ID 0.
TOKEN_IDS = RANDOM.randint(1, 9, (27, 5)) * (np.arange(5) < RANDOM.randint(1, 6, (27, 1)))
TOKEN_TARGETS = RANDOM.normal(size=(27, 5, 2)).astype("float32")
ZERO_PADDED_TARGETS = (TOKEN_TARGETS * (TOKEN_IDS > 0)[..., None]).astype("float32")


def create_sgd(**options):
    """Create SGD with momentum. It exposes a wrongly scaled gradient, which Adam would normalize."""
    return keras.optimizers.SGD(0.1, 0.9, **options)


def set_seeded_weights(model):
    """Assign reproducible values to all float weights except moving statistics, and return `model`."""
    random_state = np.random.RandomState(3)
    for variable in model.weights:
        if "moving" in variable.name or "float" not in str(variable.dtype):
            continue
        value = random_state.normal(0, 0.5, tuple(variable.shape))
        if IS_KERAS3:
            variable.assign(value)
        else:
            keras.backend.set_value(variable, value)
    return model


def build_model(*model_layers, shape=(3,), loss="mse", optimizer=None, dtype="float32", **compile_options):
    """Build and compile a functional model that applies `model_layers` in order."""
    inputs = keras.Input(shape, dtype=dtype)
    outputs = inputs
    for layer in model_layers:
        outputs = layer(outputs)
    model = keras.Model(inputs, outputs)
    model.compile(optimizer or create_sgd(), loss=loss, **compile_options)
    return model


@contextlib.contextmanager
def capture_logs():
    """Yield a list that receives accumshim's log messages of level INFO and above."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("accumshim")
    original_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(original_level)


def build_model_pair(build_function, micro_batch_size=MICRO_BATCH_SIZE, **split_options):
    """Return a plain model and a split model with the same weights."""
    plain_model = set_seeded_weights(build_function())
    split_model = split_batches(set_seeded_weights(build_function()), micro_batch_size, **split_options)
    if IS_STANDALONE:
        # The built-in update races with the backward pass there. Accumulating over one step orders them.
        plain_model.optimizer = accumulate(plain_model.optimizer, 1)
    return plain_model, split_model


def fit_and_get_history(model, *data, **fit_options):
    """Fit without shuffling, and return one list of per-epoch values for each metric."""
    return list(model.fit(*data, shuffle=False, verbose=0, **fit_options).history.values())


def assert_same_training(
    build_function, *data, weight=None, exact=True, batch_norm="auto", passes=None, tolerance=1e-5, **fit_options
):
    """Fit a plain and a split model, by default for two epochs, and compare their weights, metrics and iterations.

    `passes` is the strategy that must be logged: 1 for a single pass, 2 for gradient caching, "segments" for
    full-batch segments, and None for any.
    Returns the plain model and the split model.
    """
    fit_options.setdefault("epochs", 2)
    if isinstance(data[0], (np.ndarray, list, dict)):
        fit_options["batch_size"] = BATCH_SIZE
    plain_model, split_model = build_model_pair(build_function, weight=weight, exact=exact, batch_norm=batch_norm)
    with capture_logs() as messages:
        plain_history = fit_and_get_history(plain_model, *data, **fit_options)
        split_history = fit_and_get_history(split_model, *data, **fit_options)

    assert_close(split_model.get_weights(), plain_model.get_weights(), tolerance)
    assert len(split_history) == len(plain_history)
    for actual, expected in zip(split_history, plain_history):
        assert_close(actual, expected, tolerance * max(1, np.abs(expected).max()))
    assert to_numpy(split_model.optimizer.iterations) == to_numpy(plain_model.optimizer.iterations)

    [strategy_message] = [message for message in messages if "train step" in message]
    if passes is not None:
        expected_text = {1: SINGLE_PASS_LOG_TEXT, 2: GRADIENT_CACHING_LOG_TEXT, "segments": SEGMENTS_LOG_TEXT}[passes]
        assert expected_text in strategy_message, strategy_message
    return plain_model, split_model


def assert_same_training_in_segments(build_function, layer_name, *data, **options):
    """Call `assert_same_training` for one epoch, and assert that only `layer_name` needs the full batch."""
    plain_model, split_model = assert_same_training(build_function, *data, passes="segments", epochs=1, **options)
    assert get_split_plan(split_model).full_batch_layers == (layer_name,), get_split_plan(split_model)
    return plain_model, split_model


def assert_fit_raises(
    model, message_pattern, *data, micro_batch_size=MICRO_BATCH_SIZE, weight=None, batch_norm="auto", **fit_options
):
    """Assert that `split_batches` or `fit` raises a matching SplitError and leaves the weights unchanged."""
    initial_weights = model.get_weights()
    fit_options = {"batch_size": BATCH_SIZE, "shuffle": False, "verbose": 0, **fit_options}
    with pytest.raises(SplitError, match=message_pattern):
        split_batches(model, micro_batch_size, weight, batch_norm=batch_norm)
        model.fit(*data, **fit_options)
    assert_identical(model.get_weights(), initial_weights)


def compute_loss_and_gradients(compute_loss, variables):
    """Return `compute_loss()` and its gradients with respect to `variables`, on TensorFlow or torch."""
    if FRAMEWORK == "torch":
        import torch

        loss = compute_loss()
        return loss, torch.autograd.grad(loss, [variable.value for variable in variables], allow_unused=True)
    with tf.GradientTape() as tape:
        loss = compute_loss()
    return loss, tape.gradient(loss, variables)


def count_samples(x, y):
    """Return the batch size of the matrix `x` as a float tensor. A `weight` function for `split_batches`."""
    return ops.sum(x[:, 0] * 0 + 1)


def count_tokens(x, y):
    """Return the number of non-zero targets. A `weight` function for `split_batches`."""
    return ops.sum(ops.cast(ops.not_equal(y, 0), "float32"))


def token_mean_loss(y_true, y_pred):
    """Return the mean squared error over the non-zero targets."""
    mask = ops.cast(ops.not_equal(y_true, 0), "float32")
    return ops.sum(ops.square(y_true - y_pred) * mask) / count_tokens(None, y_true)


def dice_loss(y_true, y_pred):
    return 1 - 2 * ops.sum(y_true * y_pred) / (ops.sum(ops.square(y_true)) + ops.sum(ops.square(y_pred)))


def contrastive_loss(anchors, positives):
    similarities = ops.sum(anchors[:, None] * positives[None], -1)
    return ops.mean(ops.log(ops.sum(ops.exp(similarities), -1)) - ops.sum(anchors * positives, -1))


def rmse_loss(y_true, y_pred):
    return ops.sqrt(ops.mean(ops.square(y_true - y_pred)))


# Runs a test with one loss that selects each strategy.
parametrize_strategies = pytest.mark.parametrize("loss", ["mse", dice_loss], ids=["single_pass", "gradient_caching"])


def build_sequence_tagger(loss="mse", mask_zero=True, with_pooled_output=False, **compile_options):
    """Build a model with one prediction for each token, and optionally a second output for each sequence."""
    inputs = keras.Input((5,), dtype="int32")
    embedding = layers.Embedding(9, 3, mask_zero=mask_zero, embeddings_regularizer=keras.regularizers.l2(0.01))
    embedded = embedding(inputs)
    outputs = layers.Dense(2)(embedded)
    if with_pooled_output:
        outputs = [outputs, layers.Dense(2)(layers.GRU(2)(embedded))]
    model = keras.Model(inputs, outputs)
    model.compile(create_sgd(), loss=loss, **compile_options)
    return model


def build_two_output_model(losses=("mse", "mae"), **compile_options):
    """Build a model with the inputs "a" and "b" and the outputs "p" and "q"."""
    inputs = [keras.Input((3,), name="a"), keras.Input((2,), name="b")]
    hidden = layers.Dense(4, activation="tanh")(layers.Concatenate()(inputs))
    outputs = [layers.Dense(2, name="p")(hidden), layers.Dense(3, name="q")(hidden)]
    if IS_KERAS3:
        inputs = {"a": inputs[0], "b": inputs[1]}
    model = keras.Model(inputs, outputs)
    model.compile(create_sgd(), loss=list(losses), loss_weights=[1.0, 0.3], **compile_options)
    return model


class AddLossLayer(layers.Layer):
    """An identity layer that adds `loss_function(inputs)` to the model's loss."""

    def __init__(self, loss_function, **options):
        super().__init__(**options)
        self.loss_function = loss_function

    def call(self, inputs):
        loss = self.loss_function(inputs)
        if IS_STANDALONE:
            self.add_loss(loss, inputs)
        else:
            self.add_loss(loss)
        return inputs * 1.0

    def compute_output_shape(self, input_shape):
        return input_shape


def create_lambda_layer(function, name=None):
    """Create a Lambda layer for a `function` that preserves the shape of its input."""
    return layers.Lambda(function, output_shape=lambda input_shape: input_shape, name=name)
