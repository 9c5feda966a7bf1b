"""The single pass and gradient caching under XLA, inside tf.function, and on several replicas."""

import numpy as np
import pytest
import reference
from models import build_reference_model, fit_model
from reference import assert_close
from splitting import (
    X,
    Y,
    assert_same_training,
    build_model,
    build_model_pair,
    count_samples,
    create_sgd,
    fit_and_get_history,
    layers,
    parametrize_strategies,
    requires_train_step,
)
from stack import (
    FRAMEWORK,
    HAS_DISTRIBUTED_FIT,
    HAS_TRAIN_STEP,
    IS_KERAS3,
    KERAS_VERSION,
    TF_VERSION,
    get_mirrored_strategy,
    keras,
    requires_feature,
    run_python,
    tf,
)

from accumshim import split_batches

pytestmark = requires_train_step

HAS_JIT_COMPILE = HAS_TRAIN_STEP and TF_VERSION >= (2, 8)
# Before Keras 3.10, the built-in metrics add their running total again on each replica.
HAS_CORRECT_DISTRIBUTED_METRICS = not (IS_KERAS3 and KERAS_VERSION < (3, 10))

requires_distributed_fit = requires_feature(HAS_DISTRIBUTED_FIT, "correct distributed fit")


@requires_feature(tf and HAS_TRAIN_STEP, "tf.function")
def test_call_decorated_with_tf_function_updates_moving_mean_once_per_batch():
    class BatchNormModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.batch_norm = layers.BatchNormalization(momentum=0.5)

        @tf.function
        def call(self, x, training=False):
            return self.batch_norm(x, training=training)

    model = BatchNormModel()
    model(X)
    model.compile(create_sgd(), loss="mse")
    fit_model(split_batches(model, 4, batch_norm="micro_batch"), np.ones((18, 3), "float32"), X[:18], 10)

    moving_mean = model.batch_norm.get_weights()[2]
    assert_close([moving_mean], [np.full(3, 1 - 0.5**2)])


@requires_feature(HAS_JIT_COMPILE, "jit_compile")
@parametrize_strategies
def test_jit_compile_matches_plain_fit(compiler, loss):
    def build():
        return build_reference_model(create_sgd(), loss=loss, jit_compile=True, metrics=["mae"])

    plain_model, split_model = assert_same_training(build, X, Y)
    assert_close(split_model.predict(X, 11, verbose=0), plain_model.predict(X, 11, verbose=0))


@requires_feature(tf and HAS_JIT_COMPILE, "jit_compile")
@parametrize_strategies
def test_layer_with_nested_tf_functions_matches_plain_fit(loss):
    @tf.function(jit_compile=True)
    def scale_by_column_count(x, matrix):
        if tf.reduce_max(tf.abs(x)) < 1000:
            x = x * matrix[0].get_shape().num_elements()
        return x

    class ConditionalLayer(layers.Layer):
        @tf.function
        def call(self, x):
            if tf.reduce_max(tf.abs(x)) < 1000:
                x = x / 3
            return scale_by_column_count(x, np.ones((1, 2)))

    def build():
        model = keras.Sequential([keras.Input((3,)), layers.Dense(2), ConditionalLayer()])
        model.compile(create_sgd(), loss=loss, jit_compile=True)
        return model

    assert_same_training(build, X[:11], Y[:11])


@pytest.mark.slow
@requires_feature(FRAMEWORK != "torch" and HAS_JIT_COMPILE, "loop under XLA")
@pytest.mark.parametrize(
    "data_format",
    [
        "channels_last",
        # Keras on TensorFlow transposes to channels_last, so only JAX runs other code for this format.
        pytest.param("channels_first", marks=requires_feature(FRAMEWORK == "jax", "native channels_first on the CPU")),
    ],
)
@parametrize_strategies
def test_convolutions_under_xla_match_plain_fit(data_format, loss):
    def build():
        options = {"data_format": data_format, "activation": "tanh"}
        model_layers = [
            layers.Conv2D(4, (3, 2), strides=(2, 1), padding="same", **options),
            layers.Conv2D(6, 2, groups=2, dilation_rate=2, **options),
            layers.DepthwiseConv2D(2, depth_multiplier=2, **options),
            layers.Conv2DTranspose(3, (2, 3), strides=2, **options),
            layers.Conv2D(6, (1, 3), strides=2, **options),
            layers.Reshape((-1, 3)),
            layers.Conv1D(2, 3),
            layers.GlobalAveragePooling1D(),
        ]
        model = keras.Sequential([keras.Input((8, 9, 7)), *model_layers])
        model.compile(create_sgd(), loss=loss, jit_compile=True)
        return model

    images = np.random.RandomState(0).normal(size=(22, 8, 9, 7)).astype("float32")
    assert_same_training(build, images, Y[:22])


@requires_feature(HAS_TRAIN_STEP and TF_VERSION >= (2, 4), "steps_per_execution")
@parametrize_strategies
def test_steps_per_execution_matches_plain_fit(loss):
    assert_same_training(lambda: build_reference_model(create_sgd(), loss=loss, steps_per_execution=2), X[:22], Y[:22])


@requires_distributed_fit
@parametrize_strategies
def test_mirrored_strategy_matches_plain_fit(loss):
    # In the last batch, one replica has fewer samples than there are micro-batches.
    x, y = reference.create_data(53)
    with get_mirrored_strategy().scope():
        plain_model = build_reference_model(create_sgd(), loss=loss, metrics=["mae"])
        split_model = split_batches(build_reference_model(create_sgd(), loss=loss, metrics=["mae"]), 3)
        batch_norm_model = keras.Sequential(
            [keras.Input((3,)), layers.BatchNormalization(momentum=0.5), layers.Dense(2)]
        )
        batch_norm_model.compile(create_sgd(), loss=loss)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(34)

    plain_history = fit_and_get_history(plain_model, dataset)
    split_history = fit_and_get_history(split_model, dataset)
    assert_close(split_model.get_weights(), plain_model.get_weights())
    if HAS_CORRECT_DISTRIBUTED_METRICS:
        assert_close(split_history, plain_history)
    assert_close(split_model.predict(x, 34, verbose=0), plain_model.predict(x, 34, verbose=0))

    constant_dataset = dataset.map(lambda x, y: (0 * x + 2, y))
    split_batches(batch_norm_model, 3, batch_norm="micro_batch").fit(constant_dataset, verbose=0)
    # The momentum applies once for each of the two batches, regardless of the number of micro-batches.
    moving_mean = batch_norm_model.get_weights()[2]
    assert_close([moving_mean], [np.full(3, 2 * (1 - 0.5**2))])


@requires_feature(tf and HAS_TRAIN_STEP, "tf.function step")
@parametrize_strategies
def test_graph_size_is_independent_of_micro_batch_count(loss):
    def count_graph_nodes(batch_size):
        model = split_batches(build_reference_model(create_sgd(), loss=loss), 2)
        fit_model(model, X[:4], Y[:4], 4)
        batch = (tf.zeros((batch_size, 3)), tf.zeros((batch_size, 2)))
        graph_def = tf.function(model.train_step).get_concrete_function(batch).graph.as_graph_def()
        return len(graph_def.node) + sum(len(function.node_def) for function in graph_def.library.function)

    assert count_graph_nodes(2000) == count_graph_nodes(8000)


@requires_feature(FRAMEWORK == "jax", "keras.distribution")
@parametrize_strategies
def test_jax_data_parallel_matches_plain_fit(loss):
    x, y = reference.create_data(24)
    with keras.distribution.DataParallel().scope():
        plain_model, split_model = build_model_pair(lambda: build_reference_model(create_sgd(), loss=loss), 5)
        assert_close(fit_model(split_model, x, y, 12), fit_model(plain_model, x, y, 12))


@pytest.mark.slow
@requires_feature(FRAMEWORK == "torch", "DistributedDataParallel")
def test_distributed_data_parallel_matches_plain_training(tmp_path):
    output = run_python("-m", "torch_ranks", tmp_path)
    assert output.count("matches plain training") == 4  # Two losses on each of two ranks.


@requires_distributed_fit
def test_weight_function_on_replicas_matches_plain_fit():
    x, y = reference.create_data(24)
    metrics = ["mae"] if HAS_CORRECT_DISTRIBUTED_METRICS else []
    with get_mirrored_strategy().scope():
        plain_model, split_model = build_model_pair(
            lambda: build_reference_model(create_sgd(), metrics=metrics), weight=count_samples
        )

    plain_history = fit_and_get_history(plain_model, x, y, 12)
    split_history = fit_and_get_history(split_model, x, y, 12)
    assert_close(split_model.get_weights(), plain_model.get_weights())
    assert_close(split_history, plain_history)


@requires_distributed_fit
def test_gradient_caching_replays_dropout_on_replicas():
    """The loss is linear in the last kernel, so it equals `sum(kernel * gradient)` only if the dropout masks match."""
    learning_rate = 1e-3
    x, y = reference.create_data(24)
    with get_mirrored_strategy().scope():
        model_layers = [layers.Dense(64), layers.Dropout(0.5), layers.Dense(1, use_bias=False)]
        optimizer = keras.optimizers.SGD(learning_rate)
        model = build_model(*model_layers, loss=lambda y_true, y_pred: y_true * y_pred, optimizer=optimizer)

    initial_kernel = model.get_weights()[-1]
    losses = split_batches(model, 4).fit(x, y[:, :1], 24, verbose=0).history["loss"]
    gradient = (initial_kernel - model.get_weights()[-1]) / learning_rate
    assert_close([np.sum(initial_kernel * gradient)], losses, 1e-3)
