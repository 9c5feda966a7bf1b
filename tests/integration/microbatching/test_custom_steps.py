"""Custom train steps and training loops, compared with the same code without splitting."""

import gc
import weakref

import numpy as np
import pytest
from models import build_reference_model
from reference import assert_close
from splitting import (
    TOKEN_IDS,
    X,
    Y,
    assert_fit_raises,
    assert_same_training,
    build_model_pair,
    compute_loss_and_gradients,
    contrastive_loss,
    count_samples,
    create_sgd,
    layers,
    ops,
    requires_train_step,
    set_seeded_weights,
)
from stack import FRAMEWORK, IS_KERAS3, KERAS_VERSION, TF_VERSION, keras, requires_behavior, requires_feature, tf

from accumshim import get_split_plan, in_pieces

pytestmark = requires_train_step
requires_stateful_step = requires_feature(FRAMEWORK != "jax", "stateful train_step")


def build_mlp(input_size=3, output_size=2):
    return keras.Sequential([keras.Input((input_size,)), layers.Dense(4, activation="tanh"), layers.Dense(output_size)])


def create_model_builder(step_function, **attribute_factories):
    """Return a function that builds a compiled model with a custom `train_step`.

    Args:
        step_function: Called as `step_function(model, x, y)`. Trains on one batch and returns the loss.
        **attribute_factories: A function that creates each attribute of the model. `network` is required.
    """

    class CustomStepModel(keras.Model):
        def __init__(self):
            super().__init__()
            for name, create_attribute in attribute_factories.items():
                setattr(self, name, create_attribute())
            self.loss_tracker = keras.metrics.Mean(name="loss")
            self.built = True

        @property
        def metrics(self):
            return [self.loss_tracker]

        def call(self, x):
            return self.network(x)

        def train_step(self, data):
            x, y = data[:2]
            self.loss_tracker.update_state(step_function(self, x, y))
            return {"loss": self.loss_tracker.result()}

    def build():
        model = CustomStepModel()
        model.compile(create_sgd())
        return model

    return build


def minimize_loss(optimizer, compute_loss, variables, transform_gradient=lambda gradient: gradient):
    """Apply one update to `variables`, and return the loss."""
    loss, gradients = compute_loss_and_gradients(compute_loss, variables)
    grads_and_vars = [
        (transform_gradient(gradient), variable)
        for gradient, variable in zip(gradients, variables)
        if gradient is not None
    ]
    optimizer.apply_gradients(grads_and_vars)
    return loss


def compute_mse(model, x, y):
    return ops.mean(ops.square(model.network(x) - y))


def minimize_mse(model, x, y, **options):
    return minimize_loss(model.optimizer, lambda: compute_mse(model, x, y), model.network.weights, **options)


def run_contrastive_step(model, x, y):
    def compute_loss():
        return contrastive_loss(model.network(x), model.target_encoder(y))

    return minimize_loss(model.optimizer, compute_loss, model.trainable_weights)


def run_clipping_step(model, x, y):
    return minimize_mse(model, x, y, transform_gradient=lambda gradient: ops.clip(gradient, -0.1, 0.1))


def run_unreached_clipping_step(model, x, y):
    return minimize_mse(model, x, y, transform_gradient=lambda gradient: ops.clip(gradient, -100.0, 100.0))


def run_ema_teacher_step(model, x, y):
    loss = minimize_mse(model, x, y)
    for teacher_weight, student_weight in zip(model.teacher.weights, model.network.weights):
        teacher_weight.assign(0.9 * teacher_weight + 0.1 * student_weight)
    return loss


def run_two_update_step(model, x, y):
    minimize_mse(model, x, y)
    return minimize_mse(model, x, y)


def run_gan_step(model, x, y):
    def compute_critic_loss():
        fake_loss = ops.mean(ops.softplus(model.critic(model.network(ops.sin(5 * x)))))
        real_loss = ops.mean(ops.softplus(-model.critic(y)))
        return fake_loss + real_loss

    def compute_generator_loss():
        return ops.mean(ops.softplus(-model.critic(model.network(x))))

    minimize_loss(model.critic_optimizer, compute_critic_loss, model.critic.weights)
    return minimize_loss(model.optimizer, compute_generator_loss, model.network.weights)


MODEL_BUILDERS = {
    "contrastive": create_model_builder(run_contrastive_step, network=build_mlp, target_encoder=lambda: build_mlp(2)),
    "clipping": create_model_builder(run_clipping_step, network=build_mlp),
    "ema_teacher": create_model_builder(run_ema_teacher_step, network=build_mlp, teacher=build_mlp),
    "two_updates": create_model_builder(run_two_update_step, network=build_mlp),
    "gan": create_model_builder(
        run_gan_step, network=build_mlp, critic=lambda: build_mlp(2, 1), critic_optimizer=create_sgd
    ),
}


@requires_stateful_step
@pytest.mark.parametrize("step_name", list(MODEL_BUILDERS))
def test_custom_step_matches_plain_fit(step_name):
    assert_same_training(MODEL_BUILDERS[step_name], X, Y, passes=2)


@requires_stateful_step
@pytest.mark.parametrize("step_name", ["clipping", "ema_teacher", "two_updates", "gan"])
def test_non_additive_step_uses_gradient_caching_despite_weight(step_name):
    assert_same_training(MODEL_BUILDERS[step_name], X, Y, weight=count_samples, passes=2)


@requires_stateful_step
def test_clipping_that_first_batch_does_not_reach_uses_gradient_caching_despite_weight():
    targets = Y.copy()
    targets[24] += 1e3  # in the third batch, which is not checked
    build = create_model_builder(run_unreached_clipping_step, network=build_mlp)
    assert_same_training(build, X, targets, weight=count_samples, passes=2, tolerance=1e-3)


def run_target_scaled_step(model, x, y):
    """The gradient is a mean over the samples only while no target exceeds 10."""
    scale = 1 / ops.maximum(ops.max(y), 10.0)
    return minimize_mse(model, x, y, transform_gradient=lambda gradient: gradient * scale)


@requires_stateful_step
def test_step_that_fails_later_test_of_weight_switches_to_gradient_caching_and_stays():
    build = create_model_builder(run_target_scaled_step, network=build_mlp)
    plain_model, split_model = build_model_pair(build, weight=count_samples)
    strategies = []
    for target_scale in (1, 30, 1, 1, 30):  # the third and the fifth batch are not tested
        for model in (plain_model, split_model):
            model.train_on_batch(X[:8], target_scale * np.abs(Y[:8]))
        strategies.append(get_split_plan(split_model).strategy)
    assert strategies == ["single_pass"] + 4 * ["gradient_caching"]
    assert_close(split_model.get_weights(), plain_model.get_weights(), 1e-4)


@requires_stateful_step
def test_weight_with_contrastive_step_raises():
    model = MODEL_BUILDERS["contrastive"]()
    assert_fit_raises(model, "not what the loss divides by", X, Y, weight=count_samples)


@requires_stateful_step
def test_step_that_calls_no_model_raises():
    build = create_model_builder(run_clipping_step, network=lambda: build_mlp().layers[0])
    assert_fit_raises(build(), "Nothing would be split", X, np.tile(Y, 2))


def run_gradient_penalty_step(model, x, y):
    def compute_loss():
        with tf.GradientTape() as inner_tape:
            inner_tape.watch(x)
            scores = model.network(x)
        return compute_mse(model, x, y) + tf.reduce_mean(tf.square(inner_tape.gradient(scores, x)))

    return minimize_loss(model.optimizer, compute_loss, model.network.weights)


def run_persistent_tape_step(model, x, y):
    with tf.GradientTape(persistent=True) as tape:
        loss = tf.reduce_mean(tf.square(model.head(model.network(x)) - y))
    # The gradient of `network` is backpropagated through `head` after the weights of `head` have been updated.
    for submodel in (model.head, model.network):
        for variable, gradient in zip(submodel.weights, tape.gradient(loss, submodel.weights)):
            variable.assign_sub(0.1 * gradient)
    return loss


@requires_feature(tf, "GradientTape")
@pytest.mark.parametrize(
    "compile_options",
    [
        {},
        {"run_eagerly": True},
        pytest.param({"jit_compile": True}, marks=requires_feature(TF_VERSION >= (2, 8), "jit_compile")),
    ],
    ids=["traced", "eager", "xla"],
)
@pytest.mark.parametrize(
    "step_function", [run_gradient_penalty_step, run_persistent_tape_step], ids=["nested", "persistent"]
)
def test_nested_or_persistent_tape_matches_plain_fit(step_function, compile_options):
    def build():
        build_default_model = create_model_builder(step_function, network=build_mlp, head=lambda: build_mlp(2))
        model = build_default_model()
        model.compile(create_sgd(), **compile_options)
        return model

    assert_same_training(build, X, Y, passes=2)


class Encoder(keras.Model):
    """A model with a scalar input, an output that the loss ignores, and an output whose batch axis is not the first."""

    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(9, 3, mask_zero=True)
        self.gru = layers.GRU(2)
        self.unused_head = layers.Dense(1)

    def call(self, token_ids, offsets, scale):
        pooled = self.gru(self.embedding(token_ids)) * scale + offsets
        return {"pooled": pooled, "unused": self.unused_head(pooled), "time_major": ops.stack([pooled, 2 * pooled])}


def create_encoder_inputs():
    convert_to_tensor = ops.convert_to_tensor if IS_KERAS3 else tf.constant
    return [convert_to_tensor(array) for array in (TOKEN_IDS, Y, np.float32(1.5))]


def compute_encoder_loss(outputs):
    return contrastive_loss(outputs["pooled"], outputs["time_major"][1] + 0.5)


def compute_jax_gradients(model, forward, is_compiled):
    import jax

    token_ids, offsets, scale = create_encoder_inputs()

    def compute_loss(weights, offsets, scale):
        outputs = forward.stateless_call(weights, model.non_trainable_variables, token_ids, offsets, scale)[0]
        return compute_encoder_loss(outputs)

    gradient_function = jax.grad(compute_loss, argnums=(0, 1, 2))
    if is_compiled:
        gradient_function = jax.jit(gradient_function)
    weights = [variable.value for variable in model.trainable_weights]
    return keras.tree.flatten(gradient_function(weights, offsets, scale))


def compute_torch_gradients(model, forward):
    import torch

    token_ids, offsets, scale = create_encoder_inputs()
    sources = [variable.value for variable in model.trainable_weights]
    sources += [offsets.requires_grad_(), scale.requires_grad_()]
    loss = compute_encoder_loss(forward(token_ids, offsets, scale))
    return torch.autograd.grad(loss, sources, allow_unused=True)


def compute_tensorflow_gradients(model, forward, is_compiled):
    token_ids, offsets, scale = create_encoder_inputs()

    def compute_gradients():
        with tf.GradientTape() as tape:
            tape.watch([offsets, scale])
            loss = compute_encoder_loss(forward(token_ids, offsets, scale))
        return tape.gradient(loss, [*model.trainable_weights, offsets, scale])

    gradients = tf.function(compute_gradients)() if is_compiled else compute_gradients()
    return [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]


def compute_encoder_gradients(model, forward, is_compiled):
    """Return the gradients for the weights of `model`, for `offsets` and for `scale`. `forward` calls the model."""
    if FRAMEWORK == "jax":
        return compute_jax_gradients(model, forward, is_compiled)
    if FRAMEWORK == "torch":
        return compute_torch_gradients(model, forward)
    return compute_tensorflow_gradients(model, forward, is_compiled)


requires_masks_without_jit = requires_feature(
    FRAMEWORK != "jax" or KERAS_VERSION >= (3, 7), "mask propagation under an uncompiled jax.grad"
)


@pytest.mark.parametrize(
    "is_compiled",
    [
        pytest.param(False, id="eager", marks=[requires_masks_without_jit, pytest.mark.essential]),
        pytest.param(True, id="compiled", marks=requires_feature(FRAMEWORK != "torch", "tf.function or jax.jit")),
    ],
)
def test_in_pieces_gradients_match_full_batch_gradients(is_compiled):
    model = Encoder()
    model(*create_encoder_inputs())
    set_seeded_weights(model)
    split_forward = in_pieces(model, 4)

    expected = compute_encoder_gradients(model, model, is_compiled)
    actual = compute_encoder_gradients(model, split_forward, is_compiled)

    assert [gradient is None for gradient in actual] == [gradient is None for gradient in expected]
    assert_close(
        [gradient for gradient in actual if gradient is not None],
        [gradient for gradient in expected if gradient is not None],
    )


@requires_stateful_step
def test_using_tensor_leaked_from_in_pieces_raises():
    class LeakingModel(keras.Model):
        def call(self, x):
            self.penalty = ops.mean(ops.square(x))
            return x * 2.0

    model = LeakingModel()
    in_pieces(model, 4)(X)
    with pytest.raises(ValueError, match="only the last micro-batch's value"):
        1.0 + model.penalty


@requires_stateful_step
def test_call_with_keyword_argument_named_function_is_split():
    class ScalingModel(keras.Model):
        def call(self, x, function="identity"):
            return x * 2.0 if function == "double" else x * 1.0

    outputs = in_pieces(ScalingModel(), 4)(X, function="double")

    assert_close([np.array(outputs)], [X * 2])


@requires_behavior(FRAMEWORK == "torch", "reference counts alone free a step's tensors")
def test_in_pieces_frees_batch_without_garbage_collection():
    split_forward = in_pieces(build_reference_model(), 4)
    batch = ops.convert_to_tensor(X)
    batch_reference = weakref.ref(batch)
    gc.disable()
    try:
        split_forward(batch).sum().backward()
        del batch
        assert batch_reference() is None
    finally:
        gc.enable()


def test_in_pieces_without_micro_batch_size_raises():
    with pytest.raises(ValueError, match="micro_batch_size"):
        in_pieces(build_reference_model(), None)
