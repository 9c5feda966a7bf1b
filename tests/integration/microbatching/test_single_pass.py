"""`split_batches` compared with plain `fit` where a single pass suffices: built-in losses, `weight`, `exact=False`."""

import numpy as np
import pytest
import reference
from models import build_reference_model, fit_model, use_dtype_policy
from reference import assert_close
from splitting import (
    HAS_LOSS_OBJECTS,
    RANDOM,
    TOKEN_IDS,
    TOKEN_TARGETS,
    ZERO_PADDED_TARGETS,
    X,
    Y,
    assert_same_training,
    build_model,
    build_model_pair,
    build_sequence_tagger,
    build_two_output_model,
    compute_loss_and_gradients,
    count_samples,
    count_tokens,
    create_lambda_layer,
    create_sgd,
    dice_loss,
    layers,
    ops,
    requires_splitting,
    token_mean_loss,
)
from stack import (
    FRAMEWORK,
    HAS_TRAIN_STEP,
    IS_KERAS3,
    IS_OPTIMIZER_V2,
    IS_STANDALONE,
    KERAS_VERSION,
    TF_VERSION,
    keras,
    requires_feature,
    requires_package,
    tf,
)

from accumshim import split_batches

pytestmark = requires_splitting

SAMPLE_INDICES = np.arange(27)
IS_AFTER_SECOND_MICRO_BATCH = SAMPLE_INDICES > 7


def test_adam_matches_reference_across_a_change_of_micro_batch_size():
    model = split_batches(build_reference_model(keras.optimizers.Adam(0.02)), 3)
    fit_model(model, X[:11], Y[:11], 11)
    assert split_batches(model, 4) is model
    expected = reference.train_on_batches(reference.Adam(reference.create_initial_weights(), 0.02), X, Y, 11)
    assert_close(fit_model(model, X[11:], Y[11:], 11), expected)


def test_weights_logs_callbacks_validation_and_predictions_match_plain_fit():
    def build():
        optimizer = create_sgd() if TF_VERSION < (2, 2) else create_sgd(clipnorm=0.7)
        layer_options = {"kernel_regularizer": keras.regularizers.l2(0.01)}
        return build_reference_model(optimizer, layer_options, metrics=["mae"], weighted_metrics=["mse"])

    batch_indices = []
    callback = keras.callbacks.LambdaCallback(on_batch_end=lambda batch_index, logs: batch_indices.append(batch_index))
    fit_options = {"validation_data": (X[:13], Y[:13]), "sample_weight": RANDOM.uniform(0.5, 2, 27)}
    plain_model, split_model = assert_same_training(build, X, Y, callbacks=[callback], passes=1, **fit_options)

    assert batch_indices == [0, 1, 2] * 4  # Two epochs for each of two models.
    assert_close(split_model.evaluate(X, Y, 10, verbose=0), plain_model.evaluate(X, Y, 10, verbose=0))
    assert_close(split_model.predict(X, 11, verbose=0), plain_model.predict(X, 11, verbose=0))


def test_dict_inputs_and_multiple_outputs_match_plain_fit():
    def build():
        return build_two_output_model(metrics={"p": ["mae"], "q": ["mse"]})

    inputs = {"a": X, "b": Y}
    plain_model, split_model = assert_same_training(build, inputs, [Y, X], passes=1)
    assert_close(split_model.predict(inputs, 11, verbose=0), plain_model.predict(inputs, 11, verbose=0))


def test_class_weights_and_zero_sample_weights_match_plain_fit():
    def build():
        model = keras.Sequential([layers.Dense(3, activation="softmax", input_shape=(3,))])
        model.compile(create_sgd(), loss="categorical_crossentropy", metrics=["accuracy"])
        return model

    sorted_labels = np.eye(3, dtype="float32")[[0] * 11 + [1, 2] * 8]
    # The first two micro-batches contain only class 0.
    labels = sorted_labels[np.where(IS_AFTER_SECOND_MICRO_BATCH, RANDOM.permutation(27), 0)]
    assert_same_training(build, X, labels, class_weight={0: 0.5, 1: 1.0, 2: 3.0})

    # Each batch starts with a micro-batch whose weights are all zero, but has at least one non-zero weight.
    sample_weight = np.where(SAMPLE_INDICES % 11 > 6, 2.0, 0.0)
    sample_weight[-1] = 1.0
    assert_same_training(build, X, labels, sample_weight=sample_weight)


def test_rank_one_inputs_and_targets_match_plain_fit():
    def build():
        model = keras.Sequential([layers.Dense(1, input_shape=(1,))])
        model.compile(create_sgd(), loss="mse")
        return model

    assert_same_training(build, X[:, 0], Y[:, 0], passes=1)


class BatchSequence(keras.utils.Sequence):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        samples = slice(11 * index, 11 * (index + 1))
        return X[samples], Y[samples]


def create_batch_generator():
    return (BatchSequence()[index % 3] for index in range(99))


def create_dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(11)


@pytest.mark.parametrize(
    "create_data_source",
    [
        pytest.param(BatchSequence, id="sequence"),
        pytest.param(create_batch_generator, id="generator"),
        pytest.param(create_dataset, id="tf.data", marks=requires_feature(tf and HAS_TRAIN_STEP, "tf.data input")),
    ],
)
def test_batched_data_source_matches_reference(create_data_source):
    model = split_batches(build_reference_model(create_sgd()), 4)
    model.test_on_batch(X, Y)  # Otherwise early Keras 3 consumes the first batch to build the model.
    fit = model.fit if HAS_TRAIN_STEP else model.fit_generator
    fit(create_data_source(), steps_per_epoch=3, shuffle=False, verbose=0)

    expected = reference.train_on_batches(reference.SGD(reference.create_initial_weights(), 0.1, 0.9), X, Y, 11)
    assert_close(model.get_weights(), expected)


@pytest.mark.essential
def test_fully_padded_micro_batch_matches_plain_fit():
    token_ids = TOKEN_IDS * IS_AFTER_SECOND_MICRO_BATCH[:, None]
    supports_masked_metrics = not (IS_STANDALONE and keras.__version__ == "2.3.0")
    metrics = ["mae"] if supports_masked_metrics else []
    assert_same_training(lambda: build_sequence_tagger(metrics=metrics), token_ids, TOKEN_TARGETS, passes=1)


@pytest.mark.essential
@requires_feature(not HAS_LOSS_OBJECTS, "loss that divides by both the unmasked count and the non-zero weight count")
def test_mask_combined_with_zero_sample_weights_matches_plain_fit():
    def build():
        return build_sequence_tagger(sample_weight_mode="temporal")

    assert_same_training(build, TOKEN_IDS, TOKEN_TARGETS, sample_weight=(TOKEN_IDS > 2) * 1.5)


@requires_feature(IS_KERAS3 and KERAS_VERSION >= (3, 7), "mean_with_sample_weight reduction")
def test_mean_with_sample_weight_reduction_matches_plain_fit():
    loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
    sample_weight = RANDOM.uniform(0, 2, (27, 5))
    assert_same_training(
        lambda: build_sequence_tagger(loss), TOKEN_IDS, TOKEN_TARGETS, sample_weight=sample_weight, passes=1
    )


def count_tokens_in_tuple(micro_batch):
    return count_tokens(micro_batch[0], micro_batch[1])


@pytest.mark.parametrize("weight", [count_tokens_in_tuple, count_tokens], ids=["one_argument", "two_arguments"])
def test_token_mean_loss_with_weight_function_matches_plain_fit(weight):
    def build():
        return build_sequence_tagger(token_mean_loss, mask_zero=False)

    targets = ZERO_PADDED_TARGETS * IS_AFTER_SECOND_MICRO_BATCH[:, None, None]
    assert_same_training(build, TOKEN_IDS, targets, weight=weight, passes=1)


@requires_feature(tf and IS_OPTIMIZER_V2 and HAS_TRAIN_STEP, "lazy momentum")
@pytest.mark.essential("tf210")
def test_sparse_gradients_keep_lazy_momentum():
    def build():
        model = keras.Sequential([layers.Embedding(60, 2, input_length=5)])
        model.compile(create_sgd(), loss="mse")
        return model

    assert_same_training(build, RANDOM.randint(0, 60, (27, 5)), TOKEN_TARGETS)


@requires_feature(HAS_TRAIN_STEP and FRAMEWORK != "jax", "stateful train_step")
@pytest.mark.parametrize(
    "use_tf_function",
    [False, pytest.param(True, marks=requires_feature(tf, "tf.function"))],
    ids=["undecorated", "tf.function"],
)
def test_custom_train_step_uses_single_pass_only_with_weight(use_tf_function):
    class CustomStepModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)
            self.loss_tracker = keras.metrics.Mean(name="mean_loss")
            self.mae_metric = keras.metrics.MeanAbsoluteError()

        def call(self, x):
            return self.dense(x)

        def train_step(self, data):
            x, y = data[:2]

            def compute_loss():
                return ops.mean(ops.square(self(x) - y))

            loss, gradients = compute_loss_and_gradients(compute_loss, self.trainable_weights)
            y_pred = self(x)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights))
            self.loss_tracker.update_state(loss)
            self.mae_metric.update_state(y, y_pred)
            return {"loss": loss, "tracked_loss": self.loss_tracker.result(), "mae": self.mae_metric.result()}

    if use_tf_function:
        CustomStepModel.train_step = tf.function(CustomStepModel.train_step)

    def build():
        model = CustomStepModel()
        model(X)
        model.compile(create_sgd(), loss="mse")
        return model

    assert_same_training(build, X, Y, weight=count_samples, passes=1)
    assert_same_training(build, X, Y, passes=2)


@requires_feature(FRAMEWORK == "jax", "stateless train_step")
def test_custom_stateless_train_step_uses_single_pass_only_with_weight():
    import jax

    class CustomStepModel(keras.Sequential):
        def train_step(self, state, data):
            trainable_state, non_trainable_state, optimizer_state, metrics_state = state
            x, y = data[:2]

            def compute_loss(weights):
                y_pred = self.stateless_call(weights, non_trainable_state, x)[0]
                return ops.mean(ops.square(y_pred - y))

            loss, gradients = jax.value_and_grad(compute_loss)(trainable_state)
            trainable_state, optimizer_state = self.optimizer.stateless_apply(
                optimizer_state, gradients, trainable_state
            )
            return {"loss": loss}, (trainable_state, non_trainable_state, optimizer_state, metrics_state)

    def build():
        model = CustomStepModel([keras.Input((3,)), layers.Dense(2)])
        model.compile(create_sgd(), loss="mse")
        return model

    assert_same_training(build, X, Y, weight=count_samples, passes=1)
    assert_same_training(build, X, Y, passes=2)


@requires_feature(HAS_TRAIN_STEP and TF_VERSION >= (2, 10), "ignore_class")
@pytest.mark.parametrize("mask_zero", [False, True], ids=["unmasked", "masked"])
def test_ignore_class_matches_plain_fit(mask_zero):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    labels = np.where(TOKEN_IDS > 5, -1, TOKEN_IDS % 2)
    assert_same_training(lambda: build_sequence_tagger(loss, mask_zero), TOKEN_IDS, labels, passes=1)


def test_exact_false_averages_micro_batch_gradients_and_skips_checks():
    def build():
        cross_sample_layer = create_lambda_layer(lambda x: x - ops.mean(x, 0) / 2)
        return build_model(layers.Dense(2), cross_sample_layer, loss=dice_loss, optimizer=keras.optimizers.SGD(0.1))

    plain_model, split_model = build_model_pair(build, exact=False)
    initial_weights = plain_model.get_weights()
    weights_by_micro_batch = []
    for samples in (slice(0, 4), slice(4, 8)):
        plain_model.set_weights(initial_weights)
        weights_by_micro_batch.append(fit_model(plain_model, X[samples], Y[samples], 4))

    expected = [np.mean(values, 0) for values in zip(*weights_by_micro_batch)]
    assert_close(fit_model(split_model, X[:8], Y[:8], 8), expected)


@requires_feature(HAS_LOSS_OBJECTS, "sum reduction")
def test_exact_false_with_summed_loss_matches_plain_fit():
    def build():
        return build_reference_model(keras.optimizers.SGD(0.01), loss=keras.losses.MeanSquaredError(reduction="sum"))

    assert_same_training(build, X, Y, exact=False, passes=2)


def custom_mse_loss(y_true, y_pred):
    return ops.mean(ops.square(y_true - y_pred))


@requires_feature(HAS_TRAIN_STEP and TF_VERSION >= (2, 4), "public mixed precision")
@pytest.mark.parametrize("loss", ["mse", custom_mse_loss], ids=["single_pass", "gradient_caching"])
def test_loss_scaling_skips_the_same_updates_as_plain_fit(loss):
    x, y = reference.create_data(256)

    def build():
        optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.01), initial_scale=2.0**17)
        return build_reference_model(optimizer, loss=loss)

    def train_and_detect_updates(model):
        """Run six steps, and return whether each one after the first changed the weights."""
        kernels = [fit_model(model, x, 3 * y, 256)[0] for _ in range(6)]
        return [not np.array_equal(before, after) for before, after in zip(kernels, kernels[1:])]

    with use_dtype_policy("mixed_float16"):
        plain_model, split_model = build_model_pair(build)
    expected_updates = train_and_detect_updates(plain_model)

    assert train_and_detect_updates(split_model) == expected_updates
    assert set(expected_updates) == {False, True}
    assert_close(split_model.get_weights(), plain_model.get_weights(), 2e-3)


@requires_package("keras_hub")
@pytest.mark.parametrize(
    "from_logits, mask_token_id, metrics_argument",
    [(True, None, "metrics"), (True, 0, "metrics"), (False, 3, "weighted_metrics")],
)
def test_keras_hub_perplexity_matches_plain_fit(from_logits, mask_token_id, metrics_argument):
    from keras_hub.metrics import Perplexity

    def build():
        model_layers = [layers.Embedding(9, 9), layers.Activation("linear" if from_logits else "softmax")]
        compile_options = {metrics_argument: [Perplexity(from_logits, mask_token_id)]}
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits)
        return build_model(*model_layers, shape=(5,), dtype="int32", loss=loss, **compile_options)

    assert_same_training(
        build,
        TOKEN_IDS,
        TOKEN_IDS[:, ::-1].copy(),
        sample_weight=(TOKEN_IDS > 0) * 1.0,
        validation_data=(TOKEN_IDS, TOKEN_IDS),
        passes=1,
    )


@requires_feature(IS_KERAS3, "weight paths")
def test_weights_with_the_same_path_match_plain_fit():
    """On torch, Keras registers only one of them as a parameter, so `zero_grad` misses the other."""

    class TwinKernelLayer(layers.Layer):
        def build(self, input_shape):
            self.kernels = [self.add_weight(name="kernel", shape=(3, 2)) for _ in range(2)]

        def call(self, x):
            return ops.matmul(x, self.kernels[0]) + ops.matmul(ops.tanh(x), self.kernels[1])

    assert_same_training(lambda: build_model(TwinKernelLayer()), X, Y, passes=1)
