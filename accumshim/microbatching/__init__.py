"""`split_batches` and `in_pieces`: a model runs on micro-batches, and trains as it would on the full batch."""

import functools
import math
import numbers
from typing import Callable, Optional, TypeVar, Union, cast

from ..detection import Keras, is_eager_enabled
from ..framework_types import Model, Structure, Tensor
from ..utils.call_stack import inspect_caller
from ..utils.model_inspection import get_model_keras
from ..validation import SplitError, validate_positive_integer
from .config import AUTO, FULL_BATCH, MICRO_BATCH, SplitConfig
from .gradient_cache import MicroBatchedModel
from .plan import GRADIENT_CACHING, PlanReporter, SplitPlan, get_reporter
from .planning import PlanFunction, plan_batch
from .strategy import get_static_fallback_reason
from .verbose_fit import install_verbose_fit

UserModel = TypeVar("UserModel")
_MIN_MEMORY_BYTES = 1024  # a smaller number was meant in another unit


def split_batches(
    model: UserModel,
    micro_batch_size: Union[int, str, None] = AUTO,
    weight: Optional[Callable[..., Tensor]] = None,
    exact: bool = True,
    memory: Optional[float] = None,
    batch_norm: str = AUTO,
) -> UserModel:
    """Make a model run every batch as micro-batches that fit in memory.

        model.compile("adam", "mse")
        split_batches(model)
        model.fit(x, y, batch_size=1024)  # the same training, with the activations of one micro-batch at a time

    Keras' usual losses take a single pass over the micro-batches. Any other loss or `train_step` uses gradient caching,
    which runs the forward pass twice and keeps the outputs of the full batch. A layer that depends on the other samples
    runs on the full batch, and is recomputed in the backward pass.

    Args:
        model: A Keras model.
        micro_batch_size: The largest number of samples that run together. "auto" selects the largest that fits in
            memory, and None undoes the split.
        weight: Gives a custom loss that is a mean a single pass. It is a function of the micro-batch, `(x, y)` or
            `(x, y, sample_weight)`, that returns what the loss divides by. If it has several parameters, it gets the
            micro-batch unpacked.
        exact: Whether to check for layers and losses that would train differently in micro-batches. False turns those
            checks off, and takes the mean of the micro-batches' gradients wherever their results can be combined.
        memory: The bytes that an automatic size may use. By default, the device's free memory.
        batch_norm: What BatchNormalization normalizes over in training: "full_batch", as in plain `fit`, or
            "micro_batch". With "auto", it is the full batch if that fits under an automatic size, and otherwise the
            full batch only in the model's head. With exact=False, "auto" means "micro_batch".

    Returns:
        The model.

    Raises:
        TypeError: If `model`, `weight` or `exact` has the wrong type.
        ValueError: If an argument is invalid.
        SplitError: If the model cannot be split. Most such models raise on the first batch.
        NotImplementedError: On tf.keras before TensorFlow 2.2, or with eager execution off.
    """
    is_automatic = isinstance(micro_batch_size, str) and micro_batch_size == AUTO
    fixed_size = None
    if not is_automatic and micro_batch_size is not None:
        fixed_size = validate_positive_integer("micro_batch_size", micro_batch_size)
    if memory is not None:
        _validate_memory(memory, micro_batch_size, is_automatic)
    if weight is not None and not callable(weight):
        raise TypeError(
            f"`weight` must be a function of the micro-batch, such as lambda x, y: .... Received: weight={weight!r}."
        )
    if not isinstance(exact, bool):
        raise TypeError(f"`exact` must be True or False. Received: exact={exact!r}.")

    keras_model = cast(Model, model)
    keras = get_model_keras(keras_model)
    if not keras.is_standalone:
        _validate_eager_execution(keras, "split_batches needs standalone Keras 2.2 or 2.3, or")
    _validate_batch_norm(batch_norm, keras)
    if not keras.fit_reloads_train_function and inspect_caller().is_fitting(keras_model):
        raise ValueError(
            "On this Keras, `fit` keeps the function that it started with, so split_batches cannot be called from a "
            "callback. Call it between two calls of `fit`, and continue with `initial_epoch`."
        )
    config = None
    if is_automatic or fixed_size:
        memory_bytes = int(memory) if memory else None
        config = SplitConfig(keras_model, keras, fixed_size or 0, weight, exact, memory_bytes, batch_norm=batch_norm)
        config.validate()

    PlanReporter.install(keras_model, config)
    install_verbose_fit(keras_model)
    if keras.is_standalone:
        from .runners.graph import install_graph_functions  # imports TensorFlow

        install_graph_functions(keras_model, config)
    else:
        from .model_hooks import install_split_steps

        install_split_steps(keras_model, config)
    vars(model)["micro_batch_size"] = AUTO if is_automatic else fixed_size
    return model


def in_pieces(model: object, micro_batch_size: int, batch_norm: str = AUTO) -> MicroBatchedModel:
    """Wrap a model so that a custom training loop runs it in micro-batches, with gradient caching.

        forward = in_pieces(encoder, 8)
        with tf.GradientTape() as tape:
            loss = contrastive_loss(forward(x, training=True))  # on the full batch, with the activations of 8 samples
        gradients = tape.gradient(loss, encoder.trainable_weights)

    Args:
        model: A Keras model.
        micro_batch_size: The largest number of samples that run together.
        batch_norm: As in `split_batches` with a number as the size.

    Returns:
        An object to call in place of `model`. For `jax.grad`, it also has `stateless_call`.

    Raises:
        TypeError: If `model` is not a Keras model.
        ValueError: If `micro_batch_size` or `batch_norm` is invalid.
        SplitError: If the model cannot be split. Most such models raise when they are called.
        NotImplementedError: On standalone Keras, before TensorFlow 2.2, or with eager execution off.
    """
    micro_batch_size = validate_positive_integer("micro_batch_size", micro_batch_size)
    keras_model = cast(Model, model)
    keras = get_model_keras(keras_model)
    _validate_eager_execution(keras, "in_pieces needs Keras 3, or tf.keras on")
    _validate_batch_norm(batch_norm, keras)
    config = SplitConfig(
        keras_model, keras, micro_batch_size, weight=None, exact=True, has_options=False, batch_norm=batch_norm
    )
    config.validate_network()
    return MicroBatchedModel(config)


def get_split_plan(model: object, x: Structure = None, y: Structure = None) -> SplitPlan:
    """Return how a model trains under `split_batches`.

        print(get_split_plan(model, x[:1024], y[:1024]))

    Args:
        model: A compiled Keras model. If it is not split, the plan is that of `split_batches(model)`.
        x: The inputs of one batch, as for `train_on_batch`. The batch is analyzed, and nothing is trained. Without
            it, the result is the plan with which the model has last trained, or what is known before any batch.
        y: The targets of that batch.

    Returns:
        The plan.

    Raises:
        TypeError: If `model` is not a Keras model.
        ValueError: If the model is not compiled, or `y` is given without `x`.
        SplitError: If the model cannot be split. With `x`, also if this batch fits and would not be split.
        NotImplementedError: On tf.keras before TensorFlow 2.2, or with eager execution off.
    """
    keras_model = cast(Model, model)
    keras = get_model_keras(keras_model)
    if not keras.is_standalone:
        _validate_eager_execution(keras, "split_batches needs standalone Keras 2.2 or 2.3, or")
    if getattr(model, "optimizer", None) is None:
        raise ValueError("The plan depends on the loss and the optimizer. Call `compile` before get_split_plan.")
    if x is None and y is not None:
        raise ValueError("get_split_plan received `y` without `x`. Pass both, or neither.")
    reporter = get_reporter(keras_model)
    config = reporter.config if reporter else SplitConfig(keras_model, keras, 0, weight=None, exact=True)
    config.validate()

    if x is not None:
        return plan_batch(keras_model, _get_plan_function(config), x, y)
    if reporter and reporter.train_plan and getattr(model, "train_function", None) is not None:
        return reporter.train_plan
    fallback_reason = get_static_fallback_reason(config, "train")
    strategy = GRADIENT_CACHING if fallback_reason else None
    return SplitPlan(config.micro_batch_size or None, strategy, fallback_reason or "no batch has been analyzed yet")


def _get_plan_function(config: SplitConfig) -> PlanFunction:
    if config.keras.is_standalone:
        from .runners.graph import find_graph_plan  # imports TensorFlow

        return functools.partial(find_graph_plan, config)
    from .model_hooks import find_step_plan

    return functools.partial(find_step_plan, config)


def _validate_memory(memory: object, micro_batch_size: object, is_automatic: bool) -> None:
    if not is_automatic:
        raise ValueError(
            f"`memory` is used to select `micro_batch_size`. Pass only one of them. Received: memory={memory!r}, "
            f"micro_batch_size={micro_batch_size!r}."
        )
    if not (isinstance(memory, numbers.Real) and _MIN_MEMORY_BYTES <= float(memory) < math.inf):
        raise ValueError(
            f"`memory` must be a number of bytes, such as 8 * 2**30, and at least {_MIN_MEMORY_BYTES}. "
            f"Received: memory={memory!r}."
        )


def _validate_batch_norm(batch_norm: object, keras: Keras) -> None:
    if not isinstance(batch_norm, str) or batch_norm not in (AUTO, FULL_BATCH, MICRO_BATCH):
        raise ValueError(
            f'`batch_norm` must be "{AUTO}", "{FULL_BATCH}" or "{MICRO_BATCH}". Received: batch_norm={batch_norm!r}.'
        )
    if batch_norm == FULL_BATCH and keras.is_standalone:
        raise SplitError(
            "batch_norm='full_batch' recomputes parts of a network, which standalone Keras cannot do. Omit it, or use "
            "tf.keras from TensorFlow 2.2 on."
        )


def _validate_eager_execution(keras: Keras, requirement: str) -> None:
    if not (keras.has_train_step and is_eager_enabled(keras)):
        raise NotImplementedError(
            f"{requirement} TensorFlow 2.2 or later with eager execution on. "
            "Here, compile with AdamAccumulate(accum_iters=N) and divide `batch_size` by N."
        )
