"""Under Keras' built-in training loop, each micro-batch is weighted by the denominator of its loss."""

import contextlib

import numpy as np
import pytest
import reference
from models import build_reference_model, fit_model
from reference import assert_close, assert_identical
from stack import (
    FRAMEWORK,
    HAS_DISTRIBUTED_FIT,
    HAS_TRAIN_STEP,
    IS_EAGER,
    IS_GRAPH_OPTIMIZER,
    IS_KERAS3,
    IS_STANDALONE,
    KERAS_VERSION,
    MASK_DIVIDES_LOSS,
    TF_VERSION,
    get_mirrored_strategy,
    keras,
    requires_behavior,
    requires_feature,
    run_python,
    tf,
    v1,
)

from accumshim import SGDAccumulate, accumulate

layers = keras.layers
ops = keras.ops if IS_KERAS3 else keras.backend

SAMPLE_COUNT = 25
MICRO_BATCH_SIZES = [8, 8, 8, 1]  # What `fit` produces with batch_size=8.
SEQUENCE_LENGTH = 5
X, Y = reference.create_data(SAMPLE_COUNT)

_rng = np.random.RandomState(0)
TOKEN_IDS = _rng.randint(1, 9, (SAMPLE_COUNT, SEQUENCE_LENGTH))
_lengths = _rng.randint(1, SEQUENCE_LENGTH + 1, (SAMPLE_COUNT, 1))
TOKEN_IDS[np.arange(SEQUENCE_LENGTH) >= _lengths] = 0  # The id of padding.
TARGETS = _rng.normal(size=(SAMPLE_COUNT, SEQUENCE_LENGTH, 3)).astype("float32")
SAMPLE_WEIGHTS = _rng.uniform(0.5, 2, SAMPLE_COUNT).astype("float32")
SAMPLE_WEIGHTS[1::5] = 0

IS_TF_KERAS = bool(tf) and not IS_STANDALONE and not IS_KERAS3
COUNTS_NONZERO_WEIGHTS = KERAS_VERSION < (2, 3) if IS_STANDALONE else KERAS_VERSION < (1, 11)
HAS_IGNORE_CLASS = not IS_STANDALONE and TF_VERSION >= (2, 10)
HAS_XLA = FRAMEWORK == "jax" or (HAS_TRAIN_STEP and TF_VERSION >= (2, 8))
HAS_DATASET_FIT = bool(tf) and not IS_STANDALONE and TF_VERSION >= (1, 15)
HAS_STEPS_PER_EXECUTION = KERAS_VERSION >= (3, 7) if IS_KERAS3 else HAS_TRAIN_STEP and TF_VERSION >= (2, 4)

# tf.keras 1.13 reduces these two losses differently, so both are essential there.
parametrize_loss_names = pytest.mark.parametrize(
    "loss_name",
    [
        pytest.param("mae", marks=pytest.mark.essential),
        pytest.param("mse", marks=[pytest.mark.essential] if KERAS_VERSION == (1, 13) else []),
    ],
)


def create_accumulator(accum_iters=4):
    return SGDAccumulate(0.1, accum_iters=accum_iters)


def compute_expected_weights(x=X, y=Y, epochs=1, batch_size=SAMPLE_COUNT):
    optimizer = reference.SGD(reference.create_initial_weights(), 0.1)
    for _ in range(epochs):
        reference.train_on_batches(optimizer, x, y, batch_size)
    return optimizer.weights


def split_into_batches(batch_sizes, x, y):
    boundaries = np.cumsum(batch_sizes)[:-1]
    return list(zip(np.split(x, boundaries), np.split(y, boundaries)))


def build_sequence_model(output_count=1, has_pooled_output=False):
    """Build a model with `output_count` masked per-token outputs, and optionally one unmasked per-sample output."""
    inputs = keras.Input((SEQUENCE_LENGTH,), dtype="int32")
    embeddings = layers.Embedding(9, 4, mask_zero=True)(inputs)
    outputs = [layers.Dense(3)(embeddings) for _ in range(output_count)]
    if has_pooled_output:
        outputs.append(layers.SimpleRNN(2)(embeddings))
    model = keras.Model(inputs, outputs if len(outputs) > 1 else outputs[0])
    rng = np.random.RandomState(1)
    model.set_weights([rng.normal(0, 0.5, weight.shape) for weight in model.get_weights()])
    return model


def assert_equals_large_batch(build_model, x, y, loss, scope=contextlib.ExitStack, compile_options=(), **fit_options):
    """Compare accumulation with the built-in SGD on one device, with all samples in one batch."""
    # The built-in update of a graph optimizer has a race condition with its own backward pass. An accumulator with
    # accum_iters=1 replaces it, since that neither weights nor accumulates.
    large_batch_optimizer = create_accumulator(1) if IS_GRAPH_OPTIMIZER else keras.optimizers.SGD(0.1)
    large_batch_model = build_model()
    large_batch_model.compile(large_batch_optimizer, loss)
    initial_weights = large_batch_model.get_weights()
    expected = fit_model(large_batch_model, x, y, SAMPLE_COUNT, epochs=2, **fit_options)
    assert np.abs(expected[-1] - initial_weights[-1]).max() > 1e-3

    with scope():
        model = build_model()
        model.compile(create_accumulator(), loss, **dict(compile_options))
    assert_close(fit_model(model, x, y, 8, epochs=2, **fit_options), expected)


class BatchSequence(keras.utils.Sequence):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


@pytest.mark.parametrize(
    "data_source",
    [
        "arrays",
        pytest.param("train_on_batch", marks=pytest.mark.essential),
        "sequence",
        "generator",
        pytest.param("dataset", marks=requires_feature(HAS_DATASET_FIT, "fit on a Dataset")),
    ],
)
def test_smaller_last_micro_batch_equals_large_batch(data_source):
    model = build_reference_model(create_accumulator())
    batches = split_into_batches(MICRO_BATCH_SIZES, X, Y)
    fit_batches = model.fit if IS_EAGER else model.fit_generator
    if data_source == "arrays":
        fit_model(model, X, Y, 8)
    elif data_source == "train_on_batch":
        for batch in batches:
            model.train_on_batch(*batch)
    elif data_source == "sequence":
        fit_batches(BatchSequence(batches), shuffle=False, verbose=0)
    elif data_source == "generator":
        model.test_on_batch(X, Y)  # Otherwise early Keras 3 consumes the first batch to build the model.
        fit_batches((batch for batch in batches * 9), steps_per_epoch=len(batches), verbose=0)
    else:
        model.fit(tf.data.Dataset.from_tensor_slices((X, Y)).batch(8), verbose=0)
    assert_close(model.get_weights(), compute_expected_weights())


def test_incomplete_cycle_with_smaller_micro_batch_continues_in_next_epoch():
    # The two cycles have 8 + 1 + 8 and 1 + 8 + 1 samples.
    weights = fit_model(build_reference_model(create_accumulator(3)), X[:9], Y[:9], 8, epochs=3)
    assert_close(weights, compute_expected_weights(np.tile(X[:9], (3, 1)), np.tile(Y[:9], (3, 1)), batch_size=17))


@pytest.mark.parametrize(
    "compile_options",
    [
        pytest.param(
            {"jit_compile": True}, marks=requires_feature(HAS_XLA or IS_KERAS3, "jit_compile"), id="jit_compile"
        ),
        pytest.param({"run_eagerly": True}, marks=requires_feature(IS_EAGER, "run_eagerly"), id="run_eagerly"),
        pytest.param(
            {"steps_per_execution": 2},
            marks=requires_feature(HAS_STEPS_PER_EXECUTION, "steps_per_execution"),
            id="steps_per_execution",
        ),
    ],
)
def test_padded_sequences_with_compile_option_equal_large_batch(compile_options, compiler):
    assert_equals_large_batch(build_sequence_model, TOKEN_IDS, TARGETS, "mae", compile_options=compile_options)


@parametrize_loss_names
def test_padded_sequences_equal_large_batch(loss_name):
    assert_equals_large_batch(build_sequence_model, TOKEN_IDS, TARGETS, loss_name)


@parametrize_loss_names
def test_sample_weights_with_zeros_equal_large_batch(loss_name):
    assert_equals_large_batch(build_reference_model, X, Y, loss_name, sample_weight=SAMPLE_WEIGHTS)


@requires_feature(IS_KERAS3 and KERAS_VERSION >= (3, 7), "mean_with_sample_weight")
def test_padded_sequences_with_mean_with_sample_weight_reduction_equal_large_batch():
    loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
    assert_equals_large_batch(build_sequence_model, TOKEN_IDS, TARGETS, loss, sample_weight=np.abs(TARGETS[..., 0]))


@requires_feature(HAS_IGNORE_CLASS, "ignore_class")
@pytest.mark.parametrize(
    "label_shape",
    [
        pytest.param((SAMPLE_COUNT, SEQUENCE_LENGTH), id="without_class_axis"),
        pytest.param(
            (SAMPLE_COUNT, SEQUENCE_LENGTH, 1),
            marks=requires_feature(
                not IS_KERAS3 or KERAS_VERSION >= (3, 5), "ignore_class for labels with a class axis"
            ),
            id="with_class_axis",
        ),
    ],
)
def test_loss_with_ignore_class_equals_large_batch(label_shape):
    labels = np.where(TOKEN_IDS % 4 == 2, -1, TOKEN_IDS % 3).reshape(label_shape)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    assert_equals_large_batch(build_sequence_model, TOKEN_IDS, labels, loss)


def test_micro_batches_with_different_sequence_lengths_are_weighted_by_token_count():
    inputs = keras.Input((None, 3))
    hidden = layers.Dense(5, activation="tanh")(inputs)
    model = keras.Model(inputs, layers.Dense(2)(hidden))
    model.set_weights(reference.create_initial_weights())
    model.compile(create_accumulator(2), "mse")
    model.train_on_batch(X[:20].reshape(2, 10, 3), Y[:20].reshape(2, 10, 2))
    model.train_on_batch(X[20:].reshape(5, 1, 3), Y[20:].reshape(5, 1, 2))
    assert_close(model.get_weights(), compute_expected_weights())


def test_fully_masked_micro_batch_contributes_nothing():
    token_ids = TOKEN_IDS.copy()
    token_ids[8:16] = 0
    assert_equals_large_batch(build_sequence_model, token_ids, TARGETS, "mae")


@requires_feature(IS_STANDALONE or (HAS_TRAIN_STEP and tf), "training on a batch without samples")
def test_empty_micro_batch_contributes_nothing():
    model = build_reference_model(create_accumulator(3))
    for batch in split_into_batches([20, 0, 5], X, Y):
        model.train_on_batch(*batch)
    assert_close(model.get_weights(), compute_expected_weights())


def test_outputs_with_shared_mask_equal_large_batch():
    assert_equals_large_batch(lambda: build_sequence_model(output_count=2), TOKEN_IDS, [TARGETS, -TARGETS], "mae")


@requires_behavior(MASK_DIVIDES_LOSS, "a loss divides by its unmasked count")
@pytest.mark.parametrize(
    "compile_options",
    [
        pytest.param({}, id="default"),
        pytest.param({"jit_compile": True}, marks=requires_feature(HAS_XLA, "XLA"), id="jit_compile"),
    ],
)
def test_outputs_with_different_denominators_raise_and_leave_state_unchanged(compile_options):
    model = build_sequence_model(has_pooled_output=True)
    initial_weights = model.get_weights()
    model.compile(create_accumulator(), "mae", **compile_options)
    with pytest.raises(Exception, match="different counts.*split_batches"):
        model.train_on_batch(TOKEN_IDS, [TARGETS, Y])
    assert_identical(model.get_weights(), initial_weights)
    assert model.optimizer.pending == 0


@pytest.mark.essential
@requires_behavior(COUNTS_NONZERO_WEIGHTS, "a loss divides by the fractions of unmasked and of nonzero weights")
def test_mask_with_zero_sample_weights_raises():
    model = build_sequence_model()
    model.compile(create_accumulator(), "mae")
    with pytest.raises(tf.errors.InvalidArgumentError, match="both a mask and sample weights of 0"):
        model.train_on_batch(TOKEN_IDS, TARGETS, sample_weight=SAMPLE_WEIGHTS)
    assert model.optimizer.pending == 0


def test_custom_loss_is_weighted_by_sample_count():
    def compute_loss(y_true, y_pred):
        return ops.mean(ops.square(y_true - y_pred))

    model = build_reference_model(create_accumulator(), loss=compute_loss)
    assert_close(fit_model(model, X, Y, 8), compute_expected_weights())


@requires_feature(IS_STANDALONE or not IS_GRAPH_OPTIMIZER, "model whose only loss comes from add_loss")
def test_add_loss_is_weighted_by_sample_count():
    class SquaredErrorLayer(layers.Layer):
        def call(self, inputs):
            predictions, targets = inputs
            self.add_loss(ops.mean(ops.square(predictions - targets)))
            return predictions

        def compute_output_shape(self, input_shapes):
            return input_shapes[0]

    inner_model = build_reference_model()
    inputs = keras.Input((3,))
    targets = keras.Input((2,))
    model = keras.Model([inputs, targets], SquaredErrorLayer()([inner_model(inputs), targets]))
    model.compile(create_accumulator(), loss=None)
    assert_close(fit_model(model, [X, Y], None, 8), compute_expected_weights())


@requires_feature(HAS_TRAIN_STEP, "sum reduction with a train_step")
def test_sum_reduction_weights_micro_batches_equally():
    model = build_reference_model(create_accumulator(), loss=keras.losses.MeanSquaredError(reduction="sum"))
    learning_rate = 0.1 * SAMPLE_COUNT / len(MICRO_BATCH_SIZES)
    reference_optimizer = reference.SGD(reference.create_initial_weights(), learning_rate)
    assert_close(fit_model(model, X, Y, 8), reference.train_on_batches(reference_optimizer, X, Y, SAMPLE_COUNT))


class CustomStepModel(keras.Model):
    """The reference network with a custom `train_step` that passes `apply_options` to the optimizer."""

    def __init__(self, apply_options=()):
        super().__init__()
        self.inner_model = build_reference_model()
        self.apply_options = tuple(dict(apply_options).items())

    def call(self, inputs):
        return self.inner_model(inputs)

    def train_step(self, *arguments):
        if FRAMEWORK == "jax":
            return self.run_stateless_step(*arguments)
        x, y = arguments[0][:2]
        self.apply_batch(x, y)
        return {"loss": 0.0}

    def run_stateless_step(self, state, data):
        import jax

        weights, non_trainable_weights, optimizer_state, metrics_state = state
        x, y = data[:2]

        def compute_loss(weights):
            predictions = self.stateless_call(weights, non_trainable_weights, x)[0]
            return ops.mean(ops.square(predictions - y))

        gradients = jax.grad(compute_loss)(weights)
        weights, optimizer_state = self.optimizer.stateless_apply(
            optimizer_state, gradients, weights, **dict(self.apply_options)
        )
        return {}, (weights, non_trainable_weights, optimizer_state, metrics_state)

    def apply_batch(self, x, y):
        variables = self.inner_model.trainable_weights
        if FRAMEWORK == "torch":
            import torch

            loss = ops.mean(ops.square(self(x) - ops.convert_to_tensor(y)))
            gradients = torch.autograd.grad(loss, [variable.value for variable in variables])
        else:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(x) - y))
            gradients = tape.gradient(loss, variables)
        self.optimizer.apply_gradients(zip(gradients, variables), **dict(self.apply_options))


def build_and_compile(model):
    model(X[:1])
    model.compile(create_accumulator())
    return model


def compute_unweighted_mean_weights():
    """Return the weights after one update with the unweighted mean of the micro-batches' gradients."""
    weights = reference.create_initial_weights()
    batches = split_into_batches(MICRO_BATCH_SIZES, X, Y)
    gradients_by_batch = [reference.compute_gradients(weights, x, y) for x, y in batches]
    gradients_by_weight = zip(*gradients_by_batch)
    return [weight - 0.1 * np.mean(gradients, 0) for weight, gradients in zip(weights, gradients_by_weight)]


@requires_feature(HAS_TRAIN_STEP, "train_step")
def test_custom_train_step_is_weighted_by_sample_count():
    model = build_and_compile(CustomStepModel())
    assert_close(fit_model(model, X, Y, 8), compute_expected_weights())


@requires_feature(HAS_TRAIN_STEP, "train_step")
def test_explicit_weight_replaces_sample_count():
    model = build_and_compile(CustomStepModel({"weight": 1.0}))
    assert_close(fit_model(model, X, Y, 8), compute_unweighted_mean_weights())


@requires_feature(HAS_TRAIN_STEP and FRAMEWORK != "jax", "stateful train_step")
def test_custom_loop_that_calls_train_step_after_fit_is_unweighted():
    model = build_and_compile(CustomStepModel())
    fit_model(model, X, Y, 8)
    model.set_weights(reference.create_initial_weights())
    for batch in split_into_batches(MICRO_BATCH_SIZES, X, Y):
        model.train_step(batch)
    assert_close(model.get_weights(), compute_unweighted_mean_weights())


@requires_feature(HAS_TRAIN_STEP and tf, "tf.function in a train_step")
@pytest.mark.parametrize("method_name", ["train_step", "apply_batch"])
def test_nested_tf_function_is_weighted_in_every_trace_and_can_be_exported(method_name, tmp_path):
    class DecoratedModel(CustomStepModel):
        def train_step(self, data):
            return super().train_step(data)

    setattr(DecoratedModel, method_name, tf.function(getattr(DecoratedModel, method_name)))
    model = build_and_compile(DecoratedModel())
    fit_model(model, X, Y, 8)
    model.compile(model.optimizer)  # The outer function is traced again, while the inner trace is cached.
    assert_close(fit_model(model, X, Y, 8), compute_expected_weights(epochs=2))
    if not IS_KERAS3:
        model.save(str(tmp_path / "model"), save_format="tf")


@requires_feature(HAS_TRAIN_STEP and FRAMEWORK != "jax", "stateful apply_gradients outside fit")
@pytest.mark.parametrize("is_custom_loop_first", [False, True])
def test_cycle_shared_by_fit_and_custom_loop_weights_equal_micro_batches_equally(is_custom_loop_first):
    model = build_and_compile(CustomStepModel())
    train_functions = [model.train_on_batch, model.train_on_batch, model.apply_batch, model.apply_batch]
    if is_custom_loop_first:
        train_functions.reverse()
    for train_function, (x, y) in zip(train_functions, split_into_batches([6] * 4, X[:24], Y[:24])):
        train_function(x, y)
    assert_close(model.get_weights(), compute_expected_weights(X[:24], Y[:24]))


@requires_feature(
    HAS_DISTRIBUTED_FIT and TF_VERSION >= (2, 1), "correct distributed fit in which a replica can get no samples"
)
def test_replicas_with_unequal_sample_counts_equal_one_device():
    assert_equals_large_batch(build_sequence_model, TOKEN_IDS, TARGETS, "mae", scope=get_mirrored_strategy().scope)


@requires_feature(HAS_TRAIN_STEP and TF_VERSION >= (2, 4), "LossScaleOptimizer")
@pytest.mark.parametrize(
    "is_distributed", [False, pytest.param(True, marks=requires_feature(HAS_DISTRIBUTED_FIT, "distributed fit"))]
)
def test_padded_sequences_with_loss_scaling_equal_large_batch(is_distributed):
    scope = get_mirrored_strategy().scope if is_distributed else contextlib.ExitStack
    large_batch_model = build_sequence_model()
    large_batch_model.compile(keras.optimizers.SGD(0.1), "mae")
    with scope():
        model = build_sequence_model()
        model.compile(keras.mixed_precision.LossScaleOptimizer(create_accumulator()), "mae")
    x = TOKEN_IDS[:23]
    y = TARGETS[:23]
    assert_close(fit_model(model, x, y, 6), fit_model(large_batch_model, x, y, 23))


@pytest.mark.essential
@requires_feature(tf and TF_VERSION < (2, 0), "graph-mode `fit` with a tf.train optimizer")
def test_tf_train_optimizer_is_weighted_by_sample_count():
    model = build_reference_model(accumulate(v1.train.GradientDescentOptimizer(0.1), 4))
    assert_close(fit_model(model, X, Y, 8), compute_expected_weights())


@pytest.mark.essential
@requires_feature(IS_TF_KERAS and TF_VERSION >= (2, 0), "tf.keras with eager execution disabled")
def test_tf_keras_in_graph_mode_is_weighted_by_sample_count():
    with tf.Graph().as_default():
        model = build_reference_model(create_accumulator())
        assert_close(fit_model(model, X, Y, 8), compute_expected_weights())


# Eager execution can be enabled only at the start of a process.
TF1_EAGER_SCRIPT = """
from stack import tf

tf.enable_eager_execution()

import reference
from models import build_reference_model, fit_model

from accumshim import SGDAccumulate

x, y = reference.create_data(25)
weights = fit_model(build_reference_model(SGDAccumulate(0.1, accum_iters=4)), x, y, 8)
reference_optimizer = reference.SGD(reference.create_initial_weights(), 0.1)
reference.assert_close(weights, reference.train_on_batches(reference_optimizer, x, y, 25))
"""


@pytest.mark.essential
@requires_feature(IS_TF_KERAS and TF_VERSION < (2, 0), "optional eager execution")
def test_tf1_with_eager_execution_is_weighted_by_sample_count():
    run_python("-c", TF1_EAGER_SCRIPT)
