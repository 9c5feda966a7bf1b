"""`split_batches` compared with plain `fit` for losses, metrics and layers that need the full batch."""

import numpy as np
import pytest
from models import build_reference_model, fit_model
from reference import assert_close
from splitting import (
    HAS_LOSS_OBJECTS,
    LOSS_DIVIDES_BY_MASK,
    RANDOM,
    TOKEN_IDS,
    TOKEN_TARGETS,
    AddLossLayer,
    X,
    Y,
    assert_same_training,
    build_model,
    build_model_pair,
    build_sequence_tagger,
    build_two_output_model,
    contrastive_loss,
    create_lambda_layer,
    create_sgd,
    dice_loss,
    layers,
    ops,
    parametrize_strategies,
    requires_splitting,
    rmse_loss,
    set_seeded_weights,
)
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
)

from accumshim import split_batches

pytestmark = requires_splitting


def scaled_sum_loss(y_true, y_pred):
    return ops.sum(ops.square(y_true - y_pred)) / 16


@pytest.mark.parametrize("loss", [dice_loss, contrastive_loss, scaled_sum_loss])
def test_batch_level_loss_matches_plain_training_and_evaluation(loss):
    def build():
        layer_options = {"kernel_regularizer": keras.regularizers.l2(0.01)}
        return build_reference_model(create_sgd(), layer_options, loss=loss, metrics=["mae", rmse_loss])

    fit_options = {"validation_data": (X[:13], Y[:13]), "sample_weight": RANDOM.uniform(0.5, 2, 27)}
    plain_model, split_model = assert_same_training(build, X, Y, passes=2, **fit_options)
    assert_close(split_model.test_on_batch(X, Y), plain_model.test_on_batch(X, Y), 1e-4)
    assert_close(split_model.train_on_batch(X, Y), plain_model.train_on_batch(X, Y), 1e-4)
    # With a batch size of 13, the last batch has one sample.
    assert_close(split_model.evaluate(X, Y, 13, verbose=0), plain_model.evaluate(X, Y, 13, verbose=0), 1e-4)


@requires_feature(IS_KERAS3 and KERAS_VERSION >= (3, 7), "Dice, Tversky or Circle")
@pytest.mark.parametrize("loss_name", ["Dice", "Tversky", "Circle"])
def test_builtin_batch_level_loss_matches_plain_fit(loss_name):
    def build():
        last_layer = layers.UnitNormalization() if loss_name == "Circle" else layers.Activation("sigmoid")
        loss = getattr(keras.losses, loss_name)()
        return build_model(layers.Dense(2), last_layer, loss=loss, optimizer=keras.optimizers.SGD(0.001))

    labels = np.arange(27) % 3 if loss_name == "Circle" else (Y > 0) * 1.0
    assert_same_training(build, X, labels, passes=2)


@requires_feature(HAS_LOSS_OBJECTS and not IS_STANDALONE, "Loss object as a metric")
def test_summed_loss_object_as_metric_matches_plain_fit():
    metric = keras.losses.MeanAbsoluteError(reduction="sum", name="total")

    def build():
        return build_reference_model(create_sgd(), metrics=[metric])

    assert_same_training(build, X, Y, validation_data=(X, Y), passes=2)


@requires_feature(LOSS_DIVIDES_BY_MASK, "loss that divides by the unmasked count")
def test_masked_and_unmasked_outputs_match_plain_fit():
    def build():
        return build_sequence_tagger(["mse", "mse"], with_pooled_output=True)

    assert_same_training(build, TOKEN_IDS, [TOKEN_TARGETS, Y], passes=None if IS_STANDALONE else 2)


@requires_feature(HAS_LOSS_OBJECTS, "sum reduction")
def test_summed_and_averaged_losses_match_plain_fit():
    def build():
        model = build_two_output_model()
        model.compile(keras.optimizers.SGD(0.01), loss=["mse", keras.losses.MeanSquaredError(reduction="sum")])
        return model

    assert_same_training(build, {"a": X, "b": Y}, [Y, X], passes=2)


def test_output_mask_is_applied_to_custom_loss():
    def per_token_loss(y_true, y_pred):
        return ops.sum(ops.square(y_true - y_pred), -1)

    assert_same_training(lambda: build_sequence_tagger(per_token_loss), TOKEN_IDS, TOKEN_TARGETS, passes=2)


@pytest.mark.parametrize(
    "loss_name, activation", [("binary_crossentropy", "sigmoid"), ("categorical_crossentropy", "softmax")]
)
def test_crossentropy_uses_logits_of_saturated_outputs(loss_name, activation):
    def build():
        model_layers = [layers.Dense(2), create_lambda_layer(lambda x: 40 * x), layers.Activation(activation)]
        return build_model(*model_layers, loss=loss_name, metrics=[rmse_loss], optimizer=keras.optimizers.SGD(1e-4))

    one_hot_labels = np.eye(2, dtype="float32")[np.arange(27) % 2]
    assert_same_training(build, X, one_hot_labels, passes=2, tolerance=1e-4)


@pytest.mark.essential
def test_activity_regularizer_and_layer_losses_match_plain_fit():
    def build():
        regularized_layer = layers.Dense(4, activation="tanh", activity_regularizer=keras.regularizers.l2(0.01))
        mean_loss_layer = AddLossLayer(lambda x: ops.mean(ops.square(x)))
        sum_loss_layer = AddLossLayer(lambda x: 0.01 * ops.sum(ops.abs(x)))
        return build_model(regularized_layer, mean_loss_layer, sum_loss_layer, layers.Dense(2))

    assert_same_training(build, X, Y, validation_data=(X, Y), passes=2)


@requires_feature(HAS_TRAIN_STEP and FRAMEWORK != "jax", "metric inside a layer")
def test_metrics_updated_inside_layer_match_plain_fit():
    class MetricLayer(layers.Layer):
        def __init__(self):
            super().__init__()
            self.sum_metric = keras.metrics.Mean(name="batch_sum")
            self.error_metric = keras.metrics.MeanSquaredError(name="error")

        def call(self, x):
            self.sum_metric.update_state(ops.sum(x))
            self.error_metric.update_state(x, 2 * x)
            if not IS_KERAS3:
                self.add_metric(ops.mean(x), name="added", aggregation="mean")
            return x * 1.0

    assert_same_training(lambda: build_model(layers.Dense(2), MetricLayer()), X, Y, passes=2)


@pytest.mark.essential
@requires_feature(IS_STANDALONE, "loss that reads a tensor from inside the network")
def test_loss_that_captures_hidden_tensor_matches_plain_fit():
    def build():
        inputs = keras.Input((3,))
        hidden = layers.Dense(4)(inputs)
        model = keras.Model(inputs, layers.Dense(2)(hidden))
        model.compile(create_sgd(), loss=lambda y_true, y_pred: dice_loss(y_true, y_pred) + ops.std(hidden))
        return model

    assert_same_training(build, X, Y, passes=2)


@requires_feature(IS_STANDALONE and KERAS_VERSION < (2, 3), "metrics_updates")
@pytest.mark.parametrize("reads_batch", [False, True])
def test_metrics_updates_run_once_for_each_batch(reads_batch):
    model = build_model(layers.Dense(2))
    total = ops.variable(0.0)
    model.metrics_updates.append(ops.update_add(total, ops.max(model.targets[0]) if reads_batch else 1.0))
    fit_model(split_batches(model, 4), X, Y, 11)
    expected_total = Y[:11].max() + Y[11:22].max() + Y[22:].max() if reads_batch else 3
    assert_close([ops.get_value(total)], [expected_total])


@pytest.mark.parametrize("micro_batch_size", [4, "auto"])
def test_loss_that_groups_samples_matches_plain_fit(micro_batch_size):
    def grouped_loss(y_true, y_pred):
        return -ops.mean(ops.reshape(y_true, (-1, 6)) * ops.softmax(ops.reshape(y_pred, (-1, 6))))

    plain_model, split_model = build_model_pair(
        lambda: build_model(layers.Dense(1), loss=grouped_loss), micro_batch_size
    )
    x, y = X[:24], Y[:24, :1]
    assert_close(fit_model(split_model, x, y, 24), fit_model(plain_model, x, y, 24))


@requires_feature(IS_KERAS3, "bfloat16 on a CPU")
def test_added_loss_in_bfloat16_matches_plain_fit():
    def build():
        layer = layers.Dense(2, activity_regularizer=keras.regularizers.l2(0.1), dtype="mixed_bfloat16")
        return build_model(layer)

    assert_same_training(build, X, Y, passes=2, tolerance=0.03)


@requires_feature(tf, "boolean_mask")
def test_loss_with_boolean_mask_matches_plain_fit():
    def masked_loss(y_true, y_pred):
        return tf.reduce_mean(tf.boolean_mask(tf.square(y_true - y_pred), y_true[..., 0] > 0))

    def build():
        return build_sequence_tagger(masked_loss, mask_zero=False)

    assert_same_training(build, TOKEN_IDS, TOKEN_TARGETS, passes=2)


@requires_feature(HAS_TRAIN_STEP and TF_VERSION >= (2, 8), "compute_loss")
def test_compute_loss_that_calls_teacher_model_matches_plain_fit():
    class Distiller(keras.Model):
        def __init__(self):
            super().__init__()
            self.student = build_reference_model()
            self.teacher = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
            self.teacher.trainable = False

        def call(self, x):
            return self.student(x)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred, sample_weight) + contrastive_loss(self.teacher(x * 2), y_pred)

    def build():
        model = Distiller()
        model(X)
        model.compile(create_sgd(), loss="mse")
        return model

    assert_same_training(build, X, Y, passes=2)


@requires_feature(tf and HAS_TRAIN_STEP, "GradientTape")
@pytest.mark.parametrize("run_eagerly", [False, True], ids=["traced", "eager"])
def test_gradient_tape_inside_call_matches_plain_fit(run_eagerly):
    class InputGradientModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(4, activation="tanh")

        def call(self, x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                hidden = self.dense(x)
            return tape.gradient(hidden, x)

    def build():
        model = InputGradientModel()
        model(tf.constant(X))
        model.compile(create_sgd(), loss=dice_loss, run_eagerly=run_eagerly)
        return model

    assert_same_training(build, X, X[::-1].copy(), passes=2)


@requires_feature(tf and HAS_TRAIN_STEP and TF_VERSION >= (2, 6), "public lookup layer")
def test_adapted_lookup_layer_matches_plain_fit():
    def build():
        lookup = layers.IntegerLookup()
        lookup.adapt(TOKEN_IDS)
        return build_model(lookup, layers.Embedding(11, 2, "ones"), shape=(5,), dtype="int64", loss=dice_loss)

    plain_model = build()
    split_model = split_batches(build(), 4)
    for model in (plain_model, split_model):
        model.fit(TOKEN_IDS, TOKEN_TARGETS, 11, shuffle=False, verbose=0)
    assert_close(split_model.layers[-1].get_weights(), plain_model.layers[-1].get_weights())


def multiply_by_keras_noise(x):
    if IS_KERAS3:
        return x * keras.random.normal(ops.shape(x))
    return x * ops.random_normal(ops.shape(x))


def multiply_by_framework_noise(x):
    if FRAMEWORK == "torch":
        import torch

        return x * torch.randn(tuple(ops.shape(x)))
    return x * tf.random.normal(ops.shape(x))


STOCHASTIC_LAYER_FACTORIES = {
    "dropout": lambda: [layers.Dropout(0.5)],
    "gaussian": lambda: [layers.GaussianNoise(1.0), layers.GaussianDropout(0.3)],
    "lstm": lambda: [layers.Reshape((4, 16)), layers.LSTM(64, dropout=0.5, recurrent_dropout=0.5)],
    "keras_op": lambda: [create_lambda_layer(multiply_by_keras_noise)],
    "framework_op": lambda: [create_lambda_layer(multiply_by_framework_noise)],
}
requires_global_rng = requires_feature(FRAMEWORK != "jax", "global random number generator")


@pytest.mark.parametrize(
    "noise_source, compile_options",
    [
        pytest.param("dropout", {}, id="dropout"),
        pytest.param(
            "framework_op",
            {},
            id="framework_op",
            marks=[requires_global_rng, requires_feature(IS_KERAS3, "random ops separate from the framework's")],
        ),
        pytest.param("gaussian", {}, id="gaussian"),
        pytest.param("lstm", {}, id="lstm"),
        pytest.param("keras_op", {}, id="keras_op", marks=requires_global_rng),
        pytest.param(
            "dropout",
            {"run_eagerly": True},
            id="dropout-eager",
            marks=requires_feature(tf and HAS_TRAIN_STEP, "tf.function step to run eagerly"),
        ),
        pytest.param(
            "dropout",
            {"jit_compile": True},
            id="dropout-xla",
            marks=requires_feature(tf and TF_VERSION >= (2, 8), "jit_compile on TensorFlow"),
        ),
    ],
)
def test_gradient_caching_replays_random_ops(noise_source, compile_options):
    """The loss is linear in the last kernel, so it equals `sum(kernel * gradient)` only if the random values match."""

    def linear_loss(y_true, y_pred):
        return ops.sum(y_true * y_pred)

    learning_rate = 1e-3
    model_layers = [layers.Dense(64), *STOCHASTIC_LAYER_FACTORIES[noise_source](), layers.Dense(1, use_bias=False)]
    optimizer = keras.optimizers.SGD(learning_rate)
    model = build_model(*model_layers, loss=linear_loss, optimizer=optimizer, **compile_options)
    split_batches(set_seeded_weights(model), 4)
    initial_weights = model.get_weights()
    initial_kernel = initial_weights[-1]

    losses = []
    for _ in range(2):
        model.set_weights(initial_weights)
        [loss] = model.fit(X[:11], Y[:11, :1], 11, shuffle=False, verbose=0).history["loss"]
        gradient = (initial_kernel - model.get_weights()[-1]) / learning_rate
        assert_close([np.sum(initial_kernel * gradient)], [loss], 2e-3)
        losses.append(loss)
    assert abs(losses[0] - losses[1]) > 1e-3  # Each step uses new random values.


@parametrize_strategies
def test_each_micro_batch_uses_a_different_dropout_mask(loss):
    class AlwaysOnDropout(layers.Dropout):
        def call(self, inputs, training=None):
            return super().call(inputs, training=True)

    dense = layers.Dense(64, use_bias=False, kernel_initializer="ones")
    model = split_batches(build_model(dense, AlwaysOnDropout(0.5, seed=1), shape=(1,), loss=loss), 1)
    x = np.ones((16, 1), "float32")
    assert len(np.unique(model.predict(x, 8, verbose=0), axis=0)) == 16

    # With one mask for all four samples, half of the units would get no gradient.
    kernel = fit_model(model, x[:4], np.full((4, 64), 9, "float32"), 4)[0]
    unchanged_fraction = np.mean(kernel == 1)
    assert unchanged_fraction < 0.2


@pytest.mark.parametrize("first_batch_size", [1, 4, 5])
def test_any_first_batch_size_matches_plain_fit(first_batch_size):
    plain_model, split_model = build_model_pair(lambda: build_reference_model(create_sgd(), loss=dice_loss))
    for batch_size in (first_batch_size, 9):
        x, y = X[:batch_size], Y[:batch_size]
        assert_close(fit_model(split_model, x, y, batch_size), fit_model(plain_model, x, y, batch_size))


@requires_feature(not IS_STANDALONE, "targets with one axis")
def test_output_with_one_number_per_sample_uses_gradient_caching():
    """A loss over the last axis of such an output spans the batch."""

    def build_scalar_model():
        sum_features = layers.Lambda(lambda x: ops.sum(x, axis=-1), output_shape=())
        return build_model(layers.Dense(2), sum_features, loss="mae")

    assert_same_training(build_scalar_model, X, Y[:, 0], passes=2)
