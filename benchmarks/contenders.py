"""The implementations to compare: accumshim, its alternatives, the plain Keras optimizer and no update at all.

Each function in `CONTENDERS` takes a model and an optimizer name ("Adam" or "SGD"), and returns the model to train
and its optimizer.
"""

from framework import ACCUMULATION_STEPS, FRAMEWORK, IS_KERAS3, IS_STANDALONE, keras

import accumshim

# The learning rate is small so that random data does not produce denormals or NaNs, which change the timing.
OPTIMIZER_OPTIONS = {"Adam": {"lr": 1e-5}, "SGD": {"lr": 1e-5, "momentum": 0.9}}


def create_keras_optimizer(optimizer_name, module=keras.optimizers, **options):
    options.update(OPTIMIZER_OPTIONS[optimizer_name])
    learning_rate = options.pop("lr")  # Passed by position, because the keyword differs between Keras versions.
    optimizer_class = getattr(module, optimizer_name)
    return optimizer_class(learning_rate, **options)


def create_legacy_optimizer(optimizer_name):
    """Create the optimizer from `keras.optimizers.legacy` if that module exists."""
    module = getattr(keras.optimizers, "legacy", keras.optimizers)
    return create_keras_optimizer(optimizer_name, module)


def consume_gradients(gradients):
    """Return a stateful op that has every gradient as an input and reads none of them.

    With only a control dependency, TensorFlow would prune the gradients.
    """
    from tensorflow.python.ops import gen_logging_ops

    # A sparse gradient is represented by its values, so that it is not converted to a dense tensor.
    tensors = [getattr(gradient, "values", gradient) for gradient in gradients]
    return gen_logging_ops._assert(True, tensors)


def configure_accumshim(model, optimizer_name, accum_iters=ACCUMULATION_STEPS):
    optimizer_class = getattr(accumshim, optimizer_name + "Accumulate")
    return model, optimizer_class(accum_iters=accum_iters, **OPTIMIZER_OPTIONS[optimizer_name])


def configure_plain_optimizer(model, optimizer_name):
    """Use the Keras optimizer without accumulation, so that every micro-batch updates the weights."""
    return model, create_keras_optimizer(optimizer_name)


def configure_no_update(model, optimizer_name):
    """Run only the forward and backward pass, which is a lower bound on the step time."""

    class NoUpdateOptimizer(keras.optimizers.SGD):
        def get_updates(self, loss, params):
            gradients = keras.backend.gradients(loss, params)
            return [self.apply_gradients(zip(gradients, params))]

        def apply_gradients(self, grads_and_vars, *args, **kwargs):
            return consume_gradients([gradient for gradient, _ in grads_and_vars])

        def apply(self, gradients, variables=None):
            pass

    return model, NoUpdateOptimizer()


def configure_keras3_accumulation(model, optimizer_name):
    return model, create_keras_optimizer(optimizer_name, gradient_accumulation_steps=ACCUMULATION_STEPS)


def configure_forum_adam(model, optimizer_name):
    from forum_adam import ForumAdam

    return model, ForumAdam(ACCUMULATION_STEPS, **OPTIMIZER_OPTIONS[optimizer_name])


def configure_runai(model, optimizer_name):
    import runai.ga.keras

    inner_optimizer = create_keras_optimizer(optimizer_name)
    return model, runai.ga.keras.optimizers.Optimizer(inner_optimizer, steps=ACCUMULATION_STEPS)


def configure_keras_gradient_accumulation(model, optimizer_name):
    from keras_gradient_accumulation import GradientAccumulation

    return model, GradientAccumulation(create_keras_optimizer(optimizer_name), ACCUMULATION_STEPS)


def configure_keras_gradient_accumulation_adam(model, optimizer_name):
    from keras_gradient_accumulation import AdamAccumulated

    options = dict(OPTIMIZER_OPTIONS[optimizer_name])
    learning_rate = options.pop("lr")
    return model, AdamAccumulated(ACCUMULATION_STEPS, learning_rate, **options)


def configure_gradient_accumulator_model(model, optimizer_name):
    from gradient_accumulator import GradientAccumulateModel

    # This class accepts both optimizer generations. The legacy one is faster, because it has fused kernels.
    optimizer = create_legacy_optimizer(optimizer_name)
    return GradientAccumulateModel(ACCUMULATION_STEPS, inputs=model.input, outputs=model.output), optimizer


def configure_gradient_accumulator_optimizer(model, optimizer_name):
    from gradient_accumulator import GradientAccumulateOptimizer

    return model, GradientAccumulateOptimizer(create_legacy_optimizer(optimizer_name), ACCUMULATION_STEPS)


# Contender names appear on the command line and in docs/results/speed.jsonl.
ACCUMSHIM = "ours"
PLAIN_OPTIMIZER = "stock"
NO_UPDATE = "floor"
CONTENDERS = {
    ACCUMSHIM: configure_accumshim,
    PLAIN_OPTIMIZER: configure_plain_optimizer,
    NO_UPDATE: configure_no_update,
    "builtin": configure_keras3_accumulation,
    "pasted": configure_forum_adam,
    "runai": configure_runai,
    "keras_gradient_accumulation": configure_keras_gradient_accumulation,
    "keras_gradient_accumulation_adam": configure_keras_gradient_accumulation_adam,
    "gradient_accumulator_model": configure_gradient_accumulator_model,
    "gradient_accumulator_optimizer": configure_gradient_accumulator_optimizer,
}


def list_alternatives(optimizer_name, interface_name):
    """Return the names of the other accumulation implementations for this Keras, optimizer and interface."""
    if interface_name in ("session", "fits_whole"):
        return []
    if IS_KERAS3:
        return ["builtin"]
    if IS_STANDALONE:
        names = ["runai", "keras_gradient_accumulation"]
        if optimizer_name == "Adam":
            names += ["keras_gradient_accumulation_adam", "pasted"]
        return names
    names = ["gradient_accumulator_optimizer"]
    if interface_name not in ("eager", "function"):
        names.append("gradient_accumulator_model")
    return names


def can_measure_no_update(interface_name):
    uses_xla = FRAMEWORK == "jax" or "jit" in interface_name  # XLA removes unused gradients.
    return not uses_xla and interface_name != "fits_whole"
