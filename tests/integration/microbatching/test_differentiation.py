"""Each framework's ways to differentiate a split model, compared with the same code on the unsplit model."""

import numpy as np
import pytest
from reference import assert_close
from splitting import (
    X,
    Y,
    assert_fit_raises,
    assert_same_training,
    build_model,
    compute_loss_and_gradients,
    create_sgd,
    dice_loss,
    layers,
    ops,
    requires_train_step,
    set_seeded_weights,
)
from stack import FRAMEWORK, IS_KERAS3, keras, requires_behavior, requires_feature, tf, to_numpy

from accumshim import SplitError, in_pieces

pytestmark = requires_train_step
requires_stateful_step = requires_feature(FRAMEWORK != "jax", "stateful train_step")

INPUTS = X[:6]


def build_network():
    return set_seeded_weights(
        keras.Sequential([keras.Input((3,)), layers.Dense(4, activation="tanh"), layers.Dense(2)])
    )


def convert_to_tensor(array):
    return ops.convert_to_tensor(array) if IS_KERAS3 else tf.constant(array)


def differentiate_with_tf_gradients(function, x):
    return tf.gradients(function(x), x)[0]


def differentiate_with_tf_hessians(function, x):
    return tf.hessians(tf.reduce_sum(function(x)), x)[0]


def differentiate_with_forward_accumulator(function, x):
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
        outputs = function(x)
    return accumulator.jvp(outputs)


def record_outputs(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        return tape, function(x)


def differentiate_with_tape_jacobian(function, x):
    tape, outputs = record_outputs(function, x)
    return tape.jacobian(outputs, x)


def differentiate_with_tape_batch_jacobian(function, x):
    tape, outputs = record_outputs(function, x)
    return tape.batch_jacobian(outputs, x)


@requires_feature(tf, "TensorFlow differentiation API")
@pytest.mark.parametrize(
    "differentiate, is_compiled",
    [
        (differentiate_with_tf_gradients, True),
        (differentiate_with_tf_hessians, True),
        (differentiate_with_forward_accumulator, False),
        (differentiate_with_forward_accumulator, True),
        (differentiate_with_tape_jacobian, False),
        (differentiate_with_tape_jacobian, True),
        (differentiate_with_tape_batch_jacobian, True),
    ],
)
def test_tensorflow_input_derivative_and_its_gradient_match_unsplit_model(differentiate, is_compiled):
    network = build_network()

    def compute_results(forward):
        x = tf.constant(INPUTS)
        with tf.GradientTape() as tape:
            # The first factor has a derivative even if that of the network is dropped.
            derivative = differentiate(lambda inputs: inputs[:, :2] * forward(inputs), x)
            loss = tf.reduce_mean(tf.square(derivative))
        return [derivative, *tape.gradient(loss, network.trainable_weights)]

    run = tf.function(compute_results) if is_compiled else compute_results
    assert_close(run(in_pieces(network, 4)), run(network))


@requires_feature(tf, "tf.gradients")
def test_second_symbolic_derivative_of_stochastic_model_inside_tape_raises():
    network = keras.Sequential([keras.Input((3,)), layers.GaussianNoise(0.1), layers.Dense(2, activation="tanh")])
    forward = in_pieces(network, 4)

    @tf.function
    def compute_second_derivative(x):
        with tf.GradientTape():
            return tf.gradients(tf.gradients(forward(x, training=True), x), x)

    with pytest.raises(SplitError, match="its own tf.GradientTape"):
        compute_second_derivative(tf.constant(INPUTS))


def differentiate_with_torch(api_name, function, x):
    import torch

    if api_name == "forward_ad":
        forward_ad = torch.autograd.forward_ad
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
    functional = torch.autograd.functional
    return {
        "grad": lambda: torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=True)[0],
        "functional.jvp": lambda: functional.jvp(function, x, torch.ones_like(x), create_graph=True)[1],
        "functional.jacobian": lambda: functional.jacobian(function, x, create_graph=True, vectorize=True),
        "functional.hessian": lambda: functional.hessian(lambda x: function(x).sum(), x, create_graph=True),
        "func.jvp": lambda: torch.func.jvp(function, (x,), (torch.ones_like(x),))[1],
        "func.jacrev": lambda: torch.func.jacrev(function)(x),
        "func.jacfwd": lambda: torch.func.jacfwd(function)(x),
    }[api_name]()


@requires_feature(FRAMEWORK == "torch", "torch differentiation API")
@pytest.mark.parametrize(
    "api_name",
    ["grad", "forward_ad", "func.jvp", "func.jacrev", "func.jacfwd"]
    + ["functional.jvp", "functional.jacobian", "functional.hessian"],
)
def test_torch_input_derivative_and_its_gradient_match_unsplit_model(api_name):
    network = build_network()

    def compute_results(forward):
        derivative = differentiate_with_torch(api_name, lambda x: x[:, :2] * forward(x), convert_to_tensor(INPUTS))
        _, gradients = compute_loss_and_gradients(lambda: ops.mean(derivative**2), network.trainable_weights[:3])
        return [derivative.detach(), *gradients]

    assert_close(compute_results(in_pieces(network, 4)), compute_results(network))


@requires_feature(FRAMEWORK == "jax", "JAX differentiation API")
@pytest.mark.parametrize("api_name", ["jacrev", "jacfwd", "hessian", "linearize", "jvp_of_jit"])
def test_jax_input_derivative_and_its_gradient_match_unsplit_model(api_name):
    import jax

    network = build_network()
    differentiate = {
        "linearize": lambda function: lambda x: jax.linearize(function, x)[1](x),
        "jvp_of_jit": lambda function: lambda x: jax.jvp(jax.jit(function), (x,), (x,))[1],
    }.get(api_name) or getattr(jax, api_name)

    def compute_results(forward):
        def compute_loss(weights):
            derivative = differentiate(lambda x: forward.stateless_call(weights, [], x)[0])(convert_to_tensor(INPUTS))
            return ops.mean(derivative**2)

        weights = [variable.value for variable in network.trainable_weights]
        return keras.tree.flatten(jax.jit(jax.value_and_grad(compute_loss))(weights))

    assert_close(compute_results(in_pieces(network, 4)), compute_results(network))


class PromptLayer(layers.Layer):
    def call(self, x):
        return ops.tanh(x + self.prompt)


class PromptTuningModel(keras.Model):
    """Its step calls the network twice, with another tensor in an attribute each time."""

    def __init__(self):
        super().__init__()
        self.prompt_weight = self.add_weight(name="prompt", shape=(3,), initializer="ones")
        self.prompt_layer = PromptLayer()
        self.prompt_layer.prompt = convert_to_tensor(np.zeros(3, "float32"))
        self.head = layers.Dense(2)

    def call(self, x):
        return self.head(self.prompt_layer(x))

    def train_step(self, data):
        def compute_loss():
            loss = 0.0
            for factor in (1.0, -2.0):
                self.prompt_layer.prompt = ops.tanh(self.prompt_weight * factor)
                loss += ops.mean(ops.square(self(data[0]) - data[1]))
            return loss

        loss, gradients = compute_loss_and_gradients(compute_loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights))
        return {"loss": loss}


@requires_stateful_step
@pytest.mark.parametrize("run_eagerly", [False, pytest.param(True, marks=requires_feature(tf, "compiled step"))])
def test_tensor_in_layer_attribute_gets_its_gradient(run_eagerly):
    def build():
        model = PromptTuningModel()
        model(convert_to_tensor(X))
        model.compile(create_sgd(), run_eagerly=run_eagerly)
        return model

    assert_same_training(build, X, Y, passes=2)


@requires_stateful_step
def test_per_sample_tensor_in_layer_attribute_raises():
    layer = PromptLayer(name="prompted")
    layer.prompt = convert_to_tensor(X[:1])
    model = build_model(layer, layers.Dense(2))
    layer.prompt = convert_to_tensor(X[:11])
    assert_fit_raises(model, "`prompt` of 'prompted' is a tensor with one element per sample", X[:22], Y[:22])


@requires_behavior(tf, "a custom gradient sees only the tensors that it is given")
def test_watched_tensor_in_closure_raises():
    offset = tf.ones(3)

    class OffsetModel(keras.Model):
        def call(self, x):
            return x + offset

    with tf.GradientTape() as tape, pytest.raises(SplitError, match="from a closure"):
        tape.watch(offset)
        in_pieces(OffsetModel(), 4)(tf.constant(X))


@requires_feature(FRAMEWORK == "torch", "in-place operation")
@pytest.mark.parametrize("loss", ["mse", dice_loss])
def test_input_changed_in_place_matches_plain_fit(loss):
    class MaskEditingModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)
            self.dense.build((None, 3))
            self.built = True

        def call(self, inputs):
            features, mask = inputs
            context = ops.mean(features * mask, 1, keepdims=True)
            mask[:, :1] = 0
            return self.dense(ops.tanh(features + context) * mask)

    def build():
        model = MaskEditingModel()
        model.compile(create_sgd(), loss)
        return model

    assert_same_training(build, [X, np.ones_like(X)], Y)


@requires_stateful_step
def test_dropout_whose_rate_rises_from_zero_is_replayed():
    schedule = {"rate": 0.0}  # not an attribute, so that nothing is checked again

    class ScheduledDropoutModel(keras.Model):
        def call(self, x):
            if not schedule["rate"]:
                return x * 1.0
            return keras.random.dropout(x, schedule["rate"]) if IS_KERAS3 else tf.nn.dropout(x, schedule["rate"])

    model = keras.Sequential([keras.Input((3,)), layers.Dense(2), ScheduledDropoutModel()])
    forward = in_pieces(model, 4)
    for _ in range(2):  # the third call is not among those that are traced again
        forward(convert_to_tensor(X))
    schedule["rate"] = 0.5

    outputs, [kernel_gradient, _] = compute_outputs_and_gradients(forward, model.trainable_weights)
    assert_close([kernel_gradient], [X.T @ ((to_numpy(outputs) != 0) * 2.0)])


def compute_outputs_and_gradients(forward, variables):
    """Return the outputs of `forward` for `X`, and the gradients of their sum."""
    outputs = []

    def compute_loss():
        outputs.append(forward(convert_to_tensor(X)))
        return ops.sum(outputs[0])

    _, gradients = compute_loss_and_gradients(compute_loss, variables)
    return ops.stop_gradient(outputs[0]), gradients


@requires_feature(FRAMEWORK == "torch", "torch.Generator")
def test_user_generator_is_replayed():
    import torch

    generator = torch.Generator(convert_to_tensor(X).device)
    dropout = layers.Lambda(lambda x: 2 * x * torch.bernoulli(torch.full_like(x, 0.5), generator=generator), (2,))
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2), dropout])

    outputs, [kernel_gradient, _] = compute_outputs_and_gradients(in_pieces(model, 4), model.trainable_weights)
    assert_close([kernel_gradient], [X.T @ ((to_numpy(outputs) != 0) * 2.0)])


@requires_stateful_step
def test_numpy_random_scalar_matches_unsplit_model():
    scale_layer = layers.Lambda(lambda x: x * float(np.random.uniform(1, 2)), (2,))
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2), scale_layer, layers.Activation("tanh")])

    def compute_results(forward):
        np.random.seed(0)
        outputs, gradients = compute_outputs_and_gradients(forward, model.trainable_weights)
        return [outputs, *gradients, np.random.uniform()]

    assert_close(compute_results(in_pieces(model, 4)), compute_results(model))
