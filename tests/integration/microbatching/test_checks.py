"""The checks name each layer that needs the full batch. A model that cannot be split raises before it trains."""

import numpy as np
import pytest
from models import fit_model
from reference import assert_close
from splitting import (
    TOKEN_IDS,
    TOKEN_TARGETS,
    ZERO_PADDED_TARGETS,
    AddLossLayer,
    X,
    Y,
    assert_fit_raises,
    assert_same_training,
    assert_same_training_in_segments,
    build_model,
    build_model_pair,
    build_sequence_tagger,
    count_samples,
    count_tokens,
    create_lambda_layer,
    create_sgd,
    dice_loss,
    fit_and_get_history,
    layers,
    ops,
    requires_splitting,
    rmse_loss,
    set_seeded_weights,
    token_mean_loss,
)
from stack import FRAMEWORK, HAS_TRAIN_STEP, IS_KERAS3, IS_STANDALONE, TF_VERSION, keras, requires_feature, tf

from accumshim import SplitError, get_split_plan, in_pieces, split_batches

pytestmark = requires_splitting

CROSS_SAMPLE_FUNCTIONS = {
    "subtract_mean": lambda x: x - ops.mean(x, 0),
    "divide_by_max": lambda x: x / ops.max(ops.abs(x)),
    "divide_by_batch_size": lambda x: x / ops.sum(x[:, 0] * 0 + 1),
    "add_previous_sample": lambda x: x + ops.concatenate([x[-1:], x[:-1]], 0),
}


def create_cross_sample_layer(function_name):
    return create_lambda_layer(CROSS_SAMPLE_FUNCTIONS[function_name], "cross_sample")


@pytest.mark.parametrize(
    "function_name",
    [
        "subtract_mean",
        pytest.param("divide_by_max", marks=pytest.mark.essential),
        "divide_by_batch_size",
        "add_previous_sample",
    ],
)
def test_cross_sample_layer_matches_plain_fit_and_predict(function_name):
    def build():
        return build_model(layers.Dense(4), create_cross_sample_layer(function_name), layers.Dense(2))

    plain_model, split_model = assert_same_training_in_segments(build, "cross_sample", X[:22], Y[:22])
    assert_close(split_model.predict(X[:11], 11, verbose=0), plain_model.predict(X[:11], 11, verbose=0))


def assert_plan_names_layer(model, layer_name, x, y, **split_options):
    plan = get_split_plan(split_batches(model, 4, **split_options), x[:11], y[:11])
    assert (plan.strategy, plan.full_batch_layers) == ("full_batch_segments", (layer_name,))


def test_dropout_and_micro_batch_norm_are_not_reported_as_cross_sample_layers():
    """Their outputs also change when the batch is split."""
    first_layers = [layers.Dense(4), layers.Dropout(0.3), layers.BatchNormalization()]
    model = set_seeded_weights(build_model(*first_layers, create_cross_sample_layer("subtract_mean"), layers.Dense(2)))
    assert_plan_names_layer(model, "cross_sample", X, Y, batch_norm="micro_batch")


class WeightedLossLayer(layers.Layer):
    """Adds `loss_function(inputs)` times a coefficient that starts at 0."""

    def __init__(self, loss_function, **options):
        super().__init__(**options)
        self.loss_function = loss_function

    def build(self, input_shape):
        self.coefficient = self.add_weight(name="coefficient", shape=(), initializer="zeros", trainable=False)
        self.built = True

    def call(self, x):
        self.add_loss(self.coefficient * self.loss_function(x), **({"inputs": x} if IS_STANDALONE else {}))
        return x * 1.0


def test_added_mean_loss_that_starts_at_zero_matches_plain_fit():
    def build():
        return build_model(layers.Dense(3), WeightedLossLayer(lambda x: ops.mean(ops.square(x))), layers.Dense(2))

    plain_model, split_model = build_model_pair(build)
    for coefficient in (0.0, 0.5):
        for model in (plain_model, split_model):
            model.layers[2].set_weights([np.array(coefficient)])
            fit_model(model, X, Y, 11)
    assert_close(split_model.get_weights(), plain_model.get_weights())


def free_bits_loss(x):
    """It is constant while each unit's mean is below the bound."""
    return ops.sum(ops.maximum(ops.mean(ops.square(x), 0), 1e4))


def test_non_additive_loss_that_starts_constant_needs_full_batch():
    model = build_model(layers.Dense(3), WeightedLossLayer(free_bits_loss, name="free_bits"), layers.Dense(2))
    assert_plan_names_layer(model, "free_bits", X, Y)


def test_cross_sample_layer_is_found_on_batch_of_zeros():
    model = build_model(layers.Dense(4), create_cross_sample_layer("divide_by_max"), layers.Dense(2))
    assert_plan_names_layer(model, "cross_sample", 0 * X, 0 * Y)


@requires_feature(hasattr(layers, "CutMix"), "CutMix or MixUp")
@pytest.mark.parametrize("layer_name", ["CutMix", "MixUp"])
def test_mixing_augmentation_is_found_in_trace_and_matches_plain_fit(layer_name):
    def build():
        return build_model(getattr(layers, layer_name)(seed=1, name="mix"), layers.Conv2D(3, 1), shape=(4, 4, 3))

    equal_images = np.ones((11, 4, 4, 3), "float32")  # mixing them changes nothing, so no numerical test could fail
    assert_plan_names_layer(build(), "mix", equal_images, equal_images)
    images = np.random.RandomState(0).uniform(size=(22, 4, 4, 3)).astype("float32")
    assert_same_training_in_segments(build, "mix", images, images)


def create_custom_gradient_layer(transform_gradient):
    def apply_identity(x):
        def compute_gradient(*arguments, upstream=None):
            return transform_gradient(arguments[0] if upstream is None else upstream)

        return x * 1.0, compute_gradient

    def apply_tensorflow_identity(x):
        return x * 1.0, transform_gradient

    function = tf.custom_gradient(apply_tensorflow_identity) if tf else ops.custom_gradient(apply_identity)
    return create_lambda_layer(lambda x: function(x), "custom_gradient")


def compute_norm(x):
    return ops.sqrt(ops.sum(ops.square(x)))


@pytest.mark.parametrize(
    "transform_gradient",
    [lambda x: x / compute_norm(x), lambda x: x / ops.maximum(compute_norm(x) / 1e3, 1.0)],
    ids=["normalized", "clipped_by_unreached_norm"],
)
def test_custom_gradient_that_depends_on_other_samples_matches_plain_fit(transform_gradient):
    def build():
        return build_model(layers.Dense(4), create_custom_gradient_layer(transform_gradient), layers.Dense(2))

    assert_same_training_in_segments(build, "custom_gradient", X[:22], Y[:22])


@pytest.mark.parametrize(
    "transform_gradient, passes",
    [(lambda x: -0.1 * x, 1), (lambda x: ops.clip(x, -0.05, 0.05), 2)],
    ids=["reversed", "clipped_by_value"],
)
def test_per_sample_custom_gradient_matches_plain_fit(transform_gradient, passes):
    def build():
        return build_model(layers.Dense(4), create_custom_gradient_layer(transform_gradient), layers.Dense(2))

    assert_same_training(build, X, Y, passes=passes)


def test_position_dependent_layer_is_found_despite_dropout():
    def add_sample_index(x):
        return x + ops.cast(ops.arange(0, ops.shape(x)[0]), "float32")[:, None]

    model = build_model(create_lambda_layer(add_sample_index, "position"), layers.Dropout(0.3), layers.Dense(2))
    assert_plan_names_layer(model, "position", X, Y)


def triple_first_samples(x):
    x = x * 1.0
    x[:8, :] = x[:8, :] * 3
    return x


def divide_by_python_maximum(x):
    import torch

    return x / torch.tensor([x.abs().max()], device=x.device)


TORCH_CROSS_SAMPLE_FUNCTIONS = {
    "branch_on_batch_size": lambda x: x - x.mean(0) if len(x) > 8 else x * 1.0,
    "write_to_first_samples": triple_first_samples,
    "roll_by_batch_size": lambda x: x.roll(len(x) // 2, 1),
    "norm_of_ones": lambda x: x / x.new_ones(x.shape).norm(),
    "maximum_read_by_python": divide_by_python_maximum,
}


@requires_feature(FRAMEWORK == "torch", "torch method")
@pytest.mark.parametrize("function_name", list(TORCH_CROSS_SAMPLE_FUNCTIONS))
def test_cross_sample_torch_code_matches_plain_fit(function_name):
    def build():
        layer = create_lambda_layer(TORCH_CROSS_SAMPLE_FUNCTIONS[function_name], "cross_sample")
        return build_model(layers.Dense(3), layer, layers.Dense(2))

    assert_same_training_in_segments(build, "cross_sample", X, Y)


@requires_feature(FRAMEWORK == "torch", "torch module")
@pytest.mark.parametrize("is_buffer", [False, True], ids=["attribute", "buffer"])
@pytest.mark.parametrize("is_in_place", [False, True], ids=["replaced", "in_place"])
def test_state_in_torch_tensor_changes_once_per_batch(is_buffer, is_in_place):
    import torch

    class MovingAverage(layers.Layer):
        def __init__(self):
            super().__init__(name="stateful")
            zeros = ops.zeros(3)
            if is_buffer:
                self.register_buffer("average", zeros)
            else:
                self.average = zeros

        def call(self, x):
            outputs = x - self.average
            if is_in_place:
                self.average.lerp_(x.detach().mean(0), 0.5)
            else:
                self.average = torch.lerp(self.average, x.detach().mean(0), 0.5)
            return outputs

        def compute_output_shape(self, input_shape):
            return input_shape

    def build():
        return build_model(layers.Dense(3), MovingAverage(), layers.Dense(2))

    plain_model, split_model = assert_same_training_in_segments(build, "stateful", X, Y)
    actual, expected = (
        ops.convert_to_numpy(model.get_layer("stateful").average) for model in (split_model, plain_model)
    )
    assert_close(actual, expected)


def test_differential_test_repeats_on_later_batches():
    """The dependency takes effect only for inputs above 100, which the fourth batch is the first to have."""

    def build():
        layer = create_lambda_layer(lambda x: x + ops.relu(x[:1] - 100), "cross_sample")
        return build_model(layer, layers.Dense(2), optimizer=keras.optimizers.SGD(1e-5))

    plain_model, split_model = build_model_pair(build)
    for x, expected_layers in [(X[:8], ())] * 3 + [(200 + 10 * X[:8], ("cross_sample",))]:
        for model in (plain_model, split_model):
            model.train_on_batch(x, Y[:8])
        assert get_split_plan(split_model).full_batch_layers == expected_layers
    assert_close(split_model.get_weights(), plain_model.get_weights())


@requires_feature(HAS_TRAIN_STEP, "call that runs again")
def test_option_that_enables_cross_sample_code_is_found_at_next_step():
    class OptionalCentering(layers.Layer):
        def __init__(self):
            super().__init__(name="centering")
            self.is_enabled = False

        def call(self, x):
            return x - ops.mean(x, 0) if self.is_enabled else x * 1.0

    plain_model, split_model = build_model_pair(lambda: build_model(OptionalCentering(), layers.Dense(2)))
    for model in (plain_model, split_model):
        for _ in range(4):
            model.train_on_batch(X[:8], Y[:8])
        model.get_layer("centering").is_enabled = True
    plain_model.train_function = None  # its trace has the old value
    for model in (plain_model, split_model):
        model.train_on_batch(X[:8], Y[:8])
    assert get_split_plan(split_model).full_batch_layers == ("centering",)
    assert_close(split_model.get_weights(), plain_model.get_weights())


@requires_feature(tf and hasattr(layers, "TextVectorization"), "TextVectorization inside a model")
def test_text_padded_to_longest_sample_matches_plain_fit():
    def build():
        vectorization = layers.TextVectorization(vocabulary=["a"], name="vectorization")
        text_layers = [vectorization, layers.Embedding(3, 2), layers.GlobalAveragePooling1D()]
        return build_model(*text_layers, shape=(1,), dtype="string")

    texts = tf.constant([[" ".join(["a"] * (1 + index // 2))] for index in range(11)])
    plain_model, split_model = build(), split_batches(build(), 4)
    split_model.layers[2].set_weights(plain_model.layers[2].get_weights())
    for model in (plain_model, split_model):
        model.train_on_batch(texts, 10 * Y[:11])
    assert "vectorization" in get_split_plan(split_model).full_batch_layers
    assert_close(split_model.layers[2].get_weights(), plain_model.layers[2].get_weights())


@requires_feature(HAS_TRAIN_STEP, "call that runs for each batch")
def test_out_of_memory_error_in_check_is_not_a_split_error():
    class OutOfMemoryModel(keras.Model):
        def call(self, x):
            raise MemoryError("out of memory")

    model = OutOfMemoryModel()
    model.built = True
    with pytest.raises(MemoryError, match="out of memory"):
        in_pieces(model, 4)(X)


@requires_feature(HAS_TRAIN_STEP, "call that runs for each batch")
def test_batch_size_hard_coded_in_call_raises():
    class FixedBatchSizeModel(keras.Model):
        def call(self, x):
            return ops.reshape(x[:, :2], (11, 2))

    model = FixedBatchSizeModel()
    model.compile(create_sgd(), loss="mse")
    model.test_on_batch(X[:11], Y[:11])
    assert_fit_raises(model, "certain batch size", X[:22], Y[:22])


@requires_feature(HAS_TRAIN_STEP and FRAMEWORK != "jax", "eager step")
def test_layer_output_leaked_from_model_raises():
    leaked_tensors = {}

    def leak_input(x):
        leaked_tensors["hidden"] = x
        return 2 * x

    model_layers = [layers.Dense(4, name="leaked"), create_lambda_layer(leak_input), layers.Dense(2)]
    model = build_model(*model_layers, loss=dice_loss, run_eagerly=True)
    assert_fit_raises(model, "output of 'leaked' is kept outside", X, Y)


def load_balancing_loss(x):
    """Return a product of two means over the batch, as in a mixture of experts."""
    probabilities = ops.softmax(x)
    return ops.sum(ops.mean(probabilities, 0) * ops.mean(ops.square(probabilities), 0))


def masked_mean_loss(x):
    mask = ops.cast(x > 0, "float32")
    return ops.sum(x * mask) / (ops.sum(mask) + 1e-3)


@pytest.mark.parametrize("loss_function", [load_balancing_loss, masked_mean_loss])
def test_non_additive_layer_loss_matches_plain_fit(loss_function):
    def build():
        return build_model(layers.Dense(4), AddLossLayer(loss_function, name="non_additive"), layers.Dense(2))

    assert_same_training_in_segments(build, "non_additive", X[:22], Y[:22])


def count_sequences(x, y):
    return ops.sum(y[:, 0, 0] * 0 + 1)


@pytest.mark.parametrize(
    "loss, weight",
    [
        (token_mean_loss, count_sequences),
        (dice_loss, count_sequences),
        (lambda y_true, y_pred: ops.sum(ops.square(y_true - y_pred)), count_sequences),
        (
            lambda y_true, y_pred: ops.sum(ops.square(y_true - y_pred)) / 128,
            lambda x, y: count_sequences(x, y) * 0 + 128,
        ),
    ],
    ids=["token_mean", "dice", "sum", "constant_denominator"],
)
def test_weight_that_is_not_the_loss_denominator_raises(loss, weight):
    model = set_seeded_weights(build_sequence_tagger(loss, mask_zero=False))
    assert_fit_raises(model, "not what the loss divides by", TOKEN_IDS, ZERO_PADDED_TARGETS, weight=weight)


def test_weight_that_is_wrong_only_for_later_batches_raises():
    model = split_batches(
        set_seeded_weights(build_sequence_tagger(token_mean_loss, mask_zero=False)), 4, count_sequences
    )
    model.train_on_batch(TOKEN_IDS, TOKEN_TARGETS)  # no target is missing
    with pytest.raises(SplitError, match="not what the loss divides by"):
        model.train_on_batch(TOKEN_IDS, ZERO_PADDED_TARGETS)


def test_correct_weight_is_accepted_with_dropout_and_batch_norm():
    model_layers = [layers.Embedding(9, 8), layers.Dropout(0.3), layers.BatchNormalization(), layers.Dense(2)]
    model = set_seeded_weights(build_model(*model_layers, shape=(5,), dtype="int32", loss=token_mean_loss))
    split_batches(model, 4, count_tokens)

    initial_embeddings = model.get_weights()[0]
    trained_embeddings = fit_model(model, TOKEN_IDS, ZERO_PADDED_TARGETS, 11)[0]
    assert np.abs(trained_embeddings - initial_embeddings).max() > 0.01


def test_weight_with_token_mean_metric_uses_gradient_caching():
    def build():
        return build_sequence_tagger(token_mean_loss, mask_zero=False, metrics=[token_mean_loss])

    assert_same_training(build, TOKEN_IDS, ZERO_PADDED_TARGETS, weight=count_tokens, passes=2)


def build_shared_input_model():
    class SharedInputModel(keras.Model):
        def __init__(self):
            super().__init__(name="shared_input")
            self.dense = layers.Dense(2)

        def call(self, inputs):
            return self.dense(inputs[0] + ops.mean(inputs[1], 0))

    model = SharedInputModel()
    model((X, X))
    model.compile(create_sgd(), loss="mse")
    return model


@requires_feature(HAS_TRAIN_STEP, "inputs of different lengths")
@pytest.mark.parametrize("shared_input_length", [1, 40], ids=["shorter_than_batch", "longer_than_batch"])
def test_input_shared_by_all_samples_raises(shared_input_length):
    inputs = (X[:11], np.tile(X, (2, 1))[5 : 5 + shared_input_length])
    batches = ((inputs, Y[:11]) for _ in range(9))
    assert_fit_raises(build_shared_input_model(), "differ in that axis", batches, batch_size=None, steps_per_epoch=1)


@requires_feature(HAS_TRAIN_STEP, "subclassed model to split")
def test_shared_input_as_long_as_the_batch_matches_plain_fit():
    assert_same_training_in_segments(build_shared_input_model, "shared_input", [X[:11], X[5:16]], Y[:11])


@requires_feature(HAS_TRAIN_STEP and TF_VERSION >= (2, 13), "SpectralNormalization")
def test_spectral_normalization_matches_plain_fit():
    def build():
        # The layer of tf.keras branches in Python on a tensor.
        return build_model(layers.SpectralNormalization(layers.Dense(2), name="stateful"), run_eagerly=not IS_KERAS3)

    _, split_model = assert_same_training(build, X[:22], Y[:22], passes="segments")
    # A model that cannot be traced is one segment.
    assert get_split_plan(split_model).full_batch_layers == ("stateful" if IS_KERAS3 else split_model.name,)


def test_layer_with_running_total_counts_each_sample_once():
    class RunningTotal(layers.Layer):
        def build(self, input_shape):
            self.total = self.add_weight(name="total", shape=(), initializer="zeros", trainable=False)
            self.built = True

        def call(self, x):
            if IS_STANDALONE:
                self.add_update(ops.update_add(self.total, ops.sum(x)), x)
            else:
                self.total.assign(self.total + ops.sum(x))
            return x * 1.0

    def build():
        return build_model(RunningTotal(name="stateful"), layers.Dense(2))

    if IS_STANDALONE:
        assert_fit_raises(build(), "'stateful' changes its own state", X, Y)
    else:
        assert_same_training_in_segments(build, "stateful", X[:22], Y[:22])

    total = fit_model(split_batches(build(), 4, exact=False), X, Y, 11)[0]
    assert np.isclose(total, X.sum(), atol=1e-4)


@requires_feature(tf and HAS_TRAIN_STEP, "tf.function")
def test_random_op_that_cannot_be_replayed_has_one_value_for_loss_and_gradient():
    multiply_by_noise = tf.function(lambda x: x * tf.random.normal(tf.shape(x)))
    dense = layers.Dense(2, use_bias=False)
    noise = create_lambda_layer(lambda x: multiply_by_noise(x), "noise")
    model = build_model(dense, noise, loss=rmse_loss, optimizer=keras.optimizers.SGD(1.0))
    [old_kernel] = set_seeded_weights(model).get_weights()

    loss = split_batches(model, 4).train_on_batch(X[:11], 0 * Y[:11])

    assert get_split_plan(model).full_batch_layers == ("noise",)
    # The loss is homogeneous of degree 1 in the kernel, so it equals the kernel's inner product with its gradient.
    assert_close([np.sum(old_kernel * (old_kernel - dense.get_weights()[0]))], [loss])


@requires_feature(HAS_TRAIN_STEP, "state to compare")
@pytest.mark.parametrize("batch_norm", ["auto", "micro_batch"])
def test_checks_have_no_side_effects(batch_norm):
    """If the first batch fits in one micro-batch, even the dropout masks are those of plain `fit`."""

    def build():
        dropout_layers = [layers.Dropout(0.5, seed=3)] if IS_KERAS3 else []
        model = build_model(*dropout_layers, layers.BatchNormalization(), layers.Dense(2), metrics=["mae"])
        return set_seeded_weights(model)

    plain_model = build()
    split_model = split_batches(build(), 16, count_samples, batch_norm=batch_norm)
    plain_history = fit_and_get_history(plain_model, X, Y, 11)
    split_history = fit_and_get_history(split_model, X, Y, 11)

    np.testing.assert_allclose(plain_history, split_history, atol=1e-5)
    for actual, expected in zip(split_model.get_weights(), plain_model.get_weights()):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
