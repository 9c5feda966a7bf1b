"""Layers that need the full batch train as in plain `fit`, while the rest of the model is split or recomputed."""

from types import SimpleNamespace

import numpy as np
import pytest
from models import use_dtype_policy
from reference import assert_close
from splitting import (
    BATCH_SIZE,
    MICRO_BATCH_SIZE,
    RANDOM,
    TOKEN_IDS,
    TOKEN_TARGETS,
    X,
    Y,
    assert_same_training,
    build_model,
    build_model_pair,
    compute_loss_and_gradients,
    contrastive_loss,
    create_lambda_layer,
    create_sgd,
    layers,
    ops,
    requires_train_step,
    set_seeded_weights,
)
from stack import (
    FRAMEWORK,
    HAS_DISTRIBUTED_FIT,
    IS_KERAS3,
    TF_VERSION,
    get_mirrored_strategy,
    keras,
    requires_feature,
    tf,
    to_numpy,
)

from accumshim import get_split_plan, in_pieces, split_batches
from accumshim.microbatching.runners.base import MicroBatchRunner

pytestmark = requires_train_step

IMAGES = RANDOM.normal(size=(27, 6, 6, 2)).astype("float32")


@pytest.fixture
def run_kinds(monkeypatch):
    """Collect "split" and "recomputed" for the tasks that the runners receive."""
    kinds = set()
    original_init = MicroBatchRunner.__init__

    def init_and_observe(runner, *args):
        original_init(runner, *args)
        run_task = runner.run_with_recomputation

        def record_task(task):
            kinds.add("recomputed" if task.partition is None else "split")
            return run_task(task)

        runner.run_with_recomputation = record_task

    monkeypatch.setattr(MicroBatchRunner, "__init__", init_and_observe)
    return kinds


def center_batch(values):
    return values - ops.mean(values, axis=0, keepdims=True)


def create_encoder_layers():
    return [layers.Dense(24, activation="tanh"), layers.Dense(24, activation="tanh"), layers.Dense(3)]


class SimilarityHead(layers.Layer):
    def call(self, first, second):
        return ops.sum(first[:, None] * second[None], -1)


class ExpertBlock(layers.Layer):
    """A residual block whose experts have a capacity over the batch, and a balancing loss."""

    def __init__(self, **options):
        super().__init__(**options)
        self.router = layers.Dense(2, activation="softmax")
        self.expand = layers.Dense(12, activation="tanh")
        self.project = layers.Dense(3, activation="tanh")

    def call(self, inputs):
        probabilities = self.router(inputs)
        self.add_loss(0.1 * ops.sum(ops.square(ops.mean(ops.cast(probabilities, "float32"), axis=0))))
        has_capacity = ops.cast(ops.cumsum(probabilities[:, :1], 0) < 4.0, inputs.dtype)
        return inputs + self.project(self.expand(inputs)) * probabilities[:, :1] * has_capacity


class LayerSequence(keras.Model):
    def __init__(self, *model_layers):
        super().__init__()
        self.blocks = list(model_layers)

    def call(self, inputs, training=None):
        for block in self.blocks:
            inputs = block(inputs)
        return inputs


def build_model_of_kind(kind, model_layers, shape=(3,), **compile_options):
    if kind == "functional":
        return build_model(*model_layers, shape=shape, **compile_options)
    if kind == "sequential":
        model = keras.Sequential([keras.Input(shape), *model_layers])
    else:
        model = LayerSequence(*model_layers)
        model(np.zeros((2, *shape), "float32"))
    model.compile(create_sgd(), loss="mse", **compile_options)
    return model


def create_convolution_layers(block_count=4):
    model_layers = []
    for _ in range(block_count):
        model_layers += [layers.Conv2D(3, 3, padding="same", use_bias=False), layers.BatchNormalization()]
        model_layers.append(layers.Activation("tanh"))
    return [*model_layers, layers.GlobalAveragePooling2D(), layers.Dense(2)]


def test_similarity_head_runs_on_full_batch_and_encoders_are_split(run_kinds):
    def build_two_towers():
        inputs = [keras.Input((3,)), keras.Input((3,))]
        embeddings = [keras.Sequential(create_encoder_layers())(tensor) for tensor in inputs]
        model = keras.Model(inputs, SimilarityHead(name="similarity")(*embeddings))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.01), loss=loss, metrics=["sparse_categorical_accuracy"])
        return model

    inputs, labels = [X[:22], X[5:]], np.arange(22) % BATCH_SIZE
    _, split_model = assert_same_training(build_two_towers, inputs, labels, passes="segments")
    assert run_kinds == {"split"}
    assert get_split_plan(split_model).full_batch_layers == ("similarity",)


@pytest.mark.parametrize("kind", ["functional", "sequential", "subclassed"])
def test_expert_blocks_are_recomputed(kind, run_kinds):
    def build_experts():
        blocks = [ExpertBlock(name=f"block_{index}") for index in range(3)]
        return build_model_of_kind(kind, [*blocks, layers.Dense(2)])

    _, split_model = assert_same_training(build_experts, X, Y, passes="segments")
    assert "recomputed" in run_kinds
    assert get_split_plan(split_model).full_batch_layers == ("block_0", "block_1", "block_2")


@pytest.mark.parametrize("kind", ["functional", "nested", "subclassed"])
def test_full_batch_norm_equals_plain_fit(kind, run_kinds):
    def build_network():
        model_layers = create_convolution_layers()
        if kind == "nested":
            return build_model(
                keras.Sequential([keras.Input((6, 6, 2)), *model_layers[:-2]]), *model_layers[-2:], shape=(6, 6, 2)
            )
        if kind == "subclassed":
            model_layers = [LayerSequence(*model_layers[start : start + 3]) for start in range(0, 14, 3)]
        return build_model_of_kind(kind, model_layers, shape=(6, 6, 2))

    _, split_model = assert_same_training(build_network, IMAGES, Y, batch_norm="full_batch", passes="segments")
    assert "recomputed" in run_kinds
    plan = get_split_plan(split_model)
    assert (len(plan.full_batch_layers), plan.batch_norm_size) == (4, BATCH_SIZE)


def test_dependent_first_layer_leaves_the_rest_split(run_kinds):
    def build_centered_model():
        return build_model(create_lambda_layer(center_batch), *create_encoder_layers(), layers.Dense(2))

    assert_same_training(build_centered_model, X, Y, passes="segments")
    assert run_kinds == {"split"}


@requires_feature(hasattr(layers, "SpectralNormalization"), "SpectralNormalization")
def test_spectral_normalization_changes_its_state_once_per_batch(run_kinds):
    def build_discriminator():
        blocks = [layers.SpectralNormalization(layers.Dense(8, activation="tanh")) for _ in range(5)]
        # The layer of tf.keras branches in Python on a tensor, so it cannot be traced and runs unsplit.
        return build_model(*blocks, layers.Dense(2), run_eagerly=not IS_KERAS3)

    assert_same_training(build_discriminator, X, Y, passes="segments")
    assert ("recomputed" in run_kinds) == IS_KERAS3


class CountingBlock(layers.Layer):
    """Its output depends on a counter that it increments, so a recomputation must see the old value."""

    def build(self, input_shape):
        self.count = self.add_weight(name="moving_count", shape=(), initializer="zeros", trainable=False)
        self.kernel = self.add_weight(name="kernel", shape=(3, 3))

    def call(self, inputs):
        outputs = ops.tanh(ops.dot(inputs, self.kernel) * (1 + 0.1 * self.count))
        self.count.assign(self.count + 1)
        return ops.tanh(outputs * 2 + inputs)


def test_recomputation_reads_the_state_of_its_forward_pass(run_kinds):
    def build_counting_model():
        shared_block = CountingBlock()
        return build_model(shared_block, shared_block, *(CountingBlock() for _ in range(5)), layers.Dense(2))

    assert_same_training(build_counting_model, X, Y, passes="segments")
    assert "recomputed" in run_kinds


class NoiseBlock(layers.Layer):
    """Multiplies by noise and by a weight of 1, so the weight's gradient follows from the output."""

    def __init__(self, draw_noise):
        super().__init__()
        self.draw_noise = draw_noise

    def build(self, input_shape):
        self.scale = self.add_weight(name="scale", shape=(), initializer="ones")

    def call(self, inputs):
        return (center_batch(inputs) + inputs) * self.draw_noise(inputs) * self.scale


def draw_framework_noise(inputs):
    if FRAMEWORK == "torch":
        import torch

        return torch.rand_like(inputs) + 0.5
    return tf.random.uniform(tf.shape(inputs)) + 0.5


@pytest.mark.parametrize("source", ["dropout", "framework", "numpy", "own_generator"])
def test_recomputation_draws_the_random_numbers_of_its_forward_pass(source):
    if source == "framework" and FRAMEWORK == "jax":
        pytest.skip("JAX has no global generator.")
    generator = np.random.RandomState(0)

    def create_block():
        if source == "dropout":
            dropout = layers.Dropout(0.3)
            block = NoiseBlock(lambda inputs: dropout(ops.ones_like(inputs), training=True))
            block.dropout = dropout
            return block
        if source == "framework":
            return NoiseBlock(draw_framework_noise)
        uniform = np.random.uniform if source == "numpy" else generator.uniform
        return NoiseBlock(lambda inputs: float(uniform(0.5, 1.5)))

    blocks = [create_block() for _ in range(4)]
    model = build_model_of_kind("subclassed", blocks)
    model.compile(keras.optimizers.SGD(0.5), loss=lambda targets, outputs: ops.square(ops.mean(outputs * targets)))
    loss = split_batches(model, MICRO_BATCH_SIZE).train_on_batch(X, X)
    # The loss is quadratic in each scale, so each gradient is twice the loss if both passes drew the same numbers.
    assert_close([1 - to_numpy(block.scale) for block in blocks], [loss] * 4, 1e-4 * max(1, abs(loss)))


class Collector:
    """Holds tensors outside any layer's attributes."""

    def __init__(self):
        self.values = {}


class CollectingBlock(layers.Layer):
    def __init__(self, collector, key, reads_collector):
        super().__init__()
        self.collector = collector
        self.key = key
        self.reads_collector = reads_collector
        self.expand = layers.Dense(12, activation="tanh")
        self.project = layers.Dense(3)

    def call(self, inputs):
        outputs = self.project(center_batch(self.expand(inputs)))
        if self.reads_collector:
            return outputs * self.collector.values[self.key]
        self.collector.values[self.key] = ops.tanh(outputs)
        return outputs


def test_tensors_that_bypass_a_layer_s_arguments_keep_their_gradients():
    def build_collecting_model():
        collector = Collector()
        blocks = [CollectingBlock(collector, index % 2, reads_collector=index > 1) for index in range(4)]
        return build_model_of_kind("subclassed", [*blocks, layers.Dense(2)])

    assert_same_training(build_collecting_model, X, Y, passes="segments")


@requires_feature(FRAMEWORK != "jax", "tensors that outlive their trace")
def test_tensors_that_layers_keep_for_the_loss_keep_their_gradients(run_kinds):
    activations = []

    class KeepingBlock(ExpertBlock):
        def call(self, inputs):
            hidden = self.expand(center_batch(inputs))
            self.penalty = ops.mean(ops.square(self.router(inputs)))
            if self.name == "third":
                activations[:] = [ops.tanh(hidden)]
            return inputs + self.project(hidden)

    class PenalizedModel(LayerSequence):
        def train_step(self, data):
            def compute_loss():
                loss = 0.1 * ops.mean(ops.square(self(data[0], training=True)))
                return loss + sum(block.penalty for block in self.blocks) + ops.mean(ops.square(activations[0]))

            loss, gradients = compute_loss_and_gradients(compute_loss, self.trainable_weights)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights))
            return {"loss": ops.stop_gradient(loss)}

    def build_penalized_model():
        model = PenalizedModel(*(KeepingBlock(name=name) for name in ("first", "second", "third", "fourth", "fifth")))
        model(X)
        model.compile(keras.optimizers.SGD(0.05), loss="mse")
        return model

    assert_same_training(build_penalized_model, X, X, passes="segments")
    assert "recomputed" in run_kinds


class ScaledBlock(ExpertBlock):
    """Multiplies its result by `get_scale(self, argument)`."""

    def __init__(self, get_scale):
        super().__init__()
        self.get_scale = get_scale
        self._mode = "first"

    def call(self, inputs, argument=None):
        return super().call(inputs) * self.get_scale(self, argument)


class ScaledModel(LayerSequence):
    """Calls each block with the argument `prepare_call(self, block, index)`."""

    def __init__(self, get_scale, prepare_call):
        super().__init__(*(ScaledBlock(get_scale) for _ in range(4)))
        self.prepare_call = prepare_call
        self.options = SimpleNamespace(scale=1.0)

    def call(self, inputs, training=None):
        for index, block in enumerate(self.blocks):
            inputs = block(inputs, argument=self.prepare_call(self, block, index))
            block._mode = "second"
        return inputs


def set_mode(model, block, index):
    block._mode = "first"


def set_shared_option(model, block, index):
    model.options.scale = 1.0 - 0.1 * index
    return model.options


def pass_option_getter(model, block, index):
    options = set_shared_option(model, block, index)
    return lambda: options.scale


PYTHON_STATE_CASES = {
    "private_string": (lambda block, _: 0.9 if block._mode == "first" else 0.5, set_mode),
    "mutable_argument": (lambda _, options: options.scale, set_shared_option),
    "option_of_the_model": (lambda _, get_scale: get_scale(), pass_option_getter),
    "own_losses": (lambda block, _: 1.0 - sum(block.losses), set_mode),
}


@pytest.mark.parametrize("case_name", PYTHON_STATE_CASES)
def test_recomputation_sees_the_python_state_of_its_forward_pass(case_name):
    def build_scaled_model():
        model = ScaledModel(*PYTHON_STATE_CASES[case_name])
        model(X)
        model.compile(keras.optimizers.SGD(0.05), loss="mse")
        return model

    assert_same_training(build_scaled_model, X, X, passes="segments", epochs=1)


def test_layer_that_reads_moving_statistics_is_recomputed_with_their_old_values():
    def build_reading_model():
        batch_norm = layers.BatchNormalization(momentum=0.5)
        blocks = [ScaledBlock(lambda *_: 1.0 + 0.1 * ops.tanh(batch_norm.moving_mean)) for _ in range(3)]
        batch_norm.build((None, 3))
        return build_model(*blocks, batch_norm, layers.Dense(2), optimizer=keras.optimizers.SGD(0.05))

    assert_same_training(build_reading_model, X, Y, batch_norm="full_batch", epochs=1)


@requires_feature(FRAMEWORK != "jax", "stateful gradients")
def test_calls_with_frozen_and_with_training_batch_norm_have_separate_plans():
    def compute_results(forward, model):
        def compute_loss():
            outputs = []
            for is_trainable in (False, True):
                for layer in model.layers:
                    if isinstance(layer, layers.BatchNormalization):
                        layer.trainable = is_trainable
                outputs.append(forward(IMAGES, training=True))
            return ops.mean(ops.square(outputs[0] - outputs[1]))

        kernels = [weight for weight in model.trainable_weights if "kernel" in weight.name]
        _, gradients = compute_loss_and_gradients(compute_loss, kernels)
        return list(map(to_numpy, gradients)) + model.get_weights()

    plain_model, model = (set_seeded_weights(build_batch_norm_network()) for _ in range(2))
    actual = compute_results(in_pieces(model, MICRO_BATCH_SIZE, batch_norm="full_batch"), model)
    assert_close(actual, compute_results(plain_model, plain_model), 1e-5)


def test_masks_cross_segments():
    def build_masked_model():
        model_layers = [layers.Embedding(9, 3, mask_zero=True)]
        for _ in range(3):
            model_layers += [layers.Dense(4, activation="tanh"), layers.BatchNormalization()]
        return build_model(*model_layers, layers.GRU(2, return_sequences=True), shape=(5,), dtype="int32")

    assert_same_training(build_masked_model, TOKEN_IDS, TOKEN_TARGETS, batch_norm="full_batch", passes="segments")


def build_batch_norm_network(**compile_options):
    return build_model(*create_convolution_layers(), shape=(6, 6, 2), **compile_options)


def compute_jax_gradients(forward, model):
    """Return the loss, its gradients and the new non-trainable values, as a JAX training loop computes them."""
    import jax

    def compute_loss(trainable_values):
        outputs, new_values = forward.stateless_call(
            trainable_values, [variable.value for variable in model.non_trainable_variables], IMAGES, training=True
        )
        return ops.mean(ops.square(outputs)), new_values

    compute_gradients = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))
    (loss, new_values), gradients = compute_gradients([variable.value for variable in model.trainable_variables])
    return [np.asarray(value) for value in (loss, *gradients, *new_values)]


def test_in_pieces_recomputes_segments(run_kinds):
    def compute_results(forward, model):
        if FRAMEWORK == "jax":
            return compute_jax_gradients(forward, model)
        loss, gradients = compute_loss_and_gradients(
            lambda: ops.mean(ops.square(forward(IMAGES, training=True))), model.trainable_weights
        )
        return [to_numpy(ops.stop_gradient(value)) for value in (loss, *gradients)] + model.get_weights()

    plain_model, model = (set_seeded_weights(build_batch_norm_network()) for _ in range(2))
    actual = compute_results(in_pieces(model, MICRO_BATCH_SIZE, batch_norm="full_batch"), model)
    assert_close(actual, compute_results(plain_model, plain_model), 1e-5)
    assert "recomputed" in run_kinds


@requires_feature(FRAMEWORK == "tensorflow" and TF_VERSION >= (2, 8), "jit_compile on TensorFlow")
def test_segments_under_xla_equal_plain_fit(run_kinds):
    assert_same_training(lambda: build_batch_norm_network(jit_compile=True), IMAGES, Y, batch_norm="full_batch")
    assert "recomputed" in run_kinds


@requires_feature(TF_VERSION >= (2, 4), "public mixed precision")
def test_segments_with_mixed_precision_equal_plain_fit(run_kinds):
    def build_half_precision_model():
        model_layers = [ExpertBlock(), layers.BatchNormalization(), ExpertBlock(), ExpertBlock(), ExpertBlock()]
        optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.05), initial_scale=2.0**8)
        return build_model(*model_layers, layers.Dense(2, dtype="float32"), optimizer=optimizer)

    with use_dtype_policy("mixed_float16"):
        assert_same_training(build_half_precision_model, X, Y, batch_norm="full_batch", tolerance=2e-3)
    assert "recomputed" in run_kinds


@requires_feature(HAS_DISTRIBUTED_FIT, "correct distributed fit")
def test_segments_on_replicas_equal_plain_fit(run_kinds):
    with get_mirrored_strategy().scope():
        plain_model, split_model = build_model_pair(build_batch_norm_network, batch_norm="full_batch")
    dataset = tf.data.Dataset.from_tensor_slices((IMAGES, Y)).batch(16)
    for model in (plain_model, split_model):
        model.fit(dataset, verbose=0)
    assert_close(split_model.get_weights(), plain_model.get_weights(), 1e-5)
    assert "recomputed" in run_kinds


@requires_feature(hasattr(layers, "CutMix"), "CutMix and MixUp")
@pytest.mark.parametrize("layer_name", ["CutMix", "MixUp"])
def test_mixing_augmentation_draws_the_numbers_of_plain_fit(layer_name, run_kinds):
    def build_augmented_model():
        augmentation = getattr(layers, layer_name)(seed=1)
        convolutions = [layers.Conv2D(8, 3, padding="same", activation="tanh") for _ in range(3)]
        return build_model(
            augmentation, *convolutions, layers.GlobalAveragePooling2D(), layers.Dense(2), shape=(6, 6, 2)
        )

    assert_same_training(build_augmented_model, IMAGES, Y, passes="segments")
    assert "split" in run_kinds


@requires_feature(FRAMEWORK != "jax", "stateful train_step")
def test_projection_head_that_a_custom_step_calls_sees_full_batch():
    class ContrastiveModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder = build_model(*create_encoder_layers())
            self.head = build_model(layers.Dense(4), layers.BatchNormalization(name="head_norm"), layers.Dense(3))

        def call(self, inputs, training=False):
            return self.head(self.encoder(inputs, training=training), training=training)

        def train_step(self, data):
            def compute_loss():
                views = [self.head(self.encoder(view, training=True), training=True) for view in (data[0], data[0] / 2)]
                return 0.01 * contrastive_loss(*views)

            loss, gradients = compute_loss_and_gradients(compute_loss, self.trainable_weights)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights))
            return {"loss": ops.stop_gradient(loss)}

    def build_contrastive_model():
        model = ContrastiveModel()
        model(X)
        model.compile(create_sgd(), loss="mse")
        return model

    _, split_model = assert_same_training(build_contrastive_model, X, X, passes="segments")
    assert get_split_plan(split_model).full_batch_layers == ("head_norm",)


def test_metric_of_the_model_that_a_recomputed_layer_updates_counts_each_batch_once():
    class CountingModel(LayerSequence):
        def __init__(self):
            super().__init__()
            self.sample_total = keras.metrics.Sum(name="sample_total")

            def count_samples(inputs):
                self.sample_total.update_state(ops.ones_like(inputs[:, 0]))
                return 1.0

            self.blocks = [NoiseBlock(count_samples) for _ in range(4)]

    def build_counting_model():
        model = CountingModel()
        model(X)
        model.compile(keras.optimizers.SGD(1e-4), loss="mse")
        return model

    assert_same_training(build_counting_model, X, X, passes="segments")
