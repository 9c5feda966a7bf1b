"""The public optimizers: `AdamAccumulate`, `SGDAccumulate` and `accumulate`.

Saved configs and pickles refer to these classes by their module and name, so neither may change.
"""

import functools
import inspect
from typing import Any, Optional

from . import saving
from .backends.common.accumulator import PresetConfig
from .backends.common.updater import EmulatedOptions
from .backends.common.wrapping import unwrap_optimizer, wrap_optimizer
from .detection import (
    GRAPH,
    OPTIMIZER_V2,
    OPTIMIZER_V3,
    TF_TRAIN,
    BackendSelection,
    Keras,
    get_default_keras,
    get_generation,
    get_imported_keras,
    select_backend,
    select_backend_for_new_optimizer,
)
from .framework_types import Config, Optimizer
from .options import DefaultLearningRate, translate_options, validate_global_clipnorm, validate_options
from .saving import SerializableOptimizer
from .saving.migrations import (
    FileOrigin,
    LoadContext,
    deserialize_inner_optimizer,
    infer_generation,
    migrate_config,
    migrate_state,
)
from .utils import wrappers
from .utils.patching import copy_attributes, set_untracked_attribute
from .validation import validate_positive_integer

_DEFAULT_ADAM_LEARNING_RATE = DefaultLearningRate(0.001)
_DEFAULT_SGD_LEARNING_RATE = DefaultLearningRate(0.01)

# `_deserialize` passes these values to `__init__` as attributes, because a subclass may have another signature.
_LOADED_DECAY_ATTRIBUTE = "_loaded_decay"
_LOADED_SELECTION_ATTRIBUTE = "_loaded_selection"


class Accumulate(SerializableOptimizer):
    """The class of the optimizers that `accumulate` returns. Call that function instead of this constructor.

    Args:
        optimizer: The Keras or tf.train optimizer that applies the updates.
        accum_iters: The number of micro-batches per update.
        global_clipnorm: The maximum norm of the mean gradient over all variables, or None for no limit.

    Raises:
        ValueError: If `accum_iters` or `global_clipnorm` is invalid.
    """

    def __init__(self, optimizer: Optimizer, accum_iters: int, global_clipnorm: Optional[float] = None) -> None:
        accum_iters = validate_positive_integer("accum_iters", accum_iters)
        emulated_options = EmulatedOptions(
            decay=vars(self).pop(_LOADED_DECAY_ATTRIBUTE, 0.0),
            global_clipnorm=validate_global_clipnorm(global_clipnorm, optimizer),
        )
        selection = select_backend(optimizer)
        unbuilt_optimizer = copy_attributes(optimizer) if selection.generation == TF_TRAIN else None
        register_custom_objects()
        wrap_optimizer(self, optimizer, selection, accum_iters, emulated_options)
        self._accumulation.unbuilt_optimizer = unbuilt_optimizer

    def get_config(self) -> Config:
        """Return the JSON-serializable config, which contains that of the inner optimizer.

        Raises:
            NotImplementedError: If the inner optimizer is a tf.train optimizer.
        """
        state = self._accumulation
        if state.selection.generation == TF_TRAIN:
            raise NotImplementedError("tf.train optimizers have no config. Save them with a Saver or a Checkpoint.")
        serialized_optimizer = state.selection.keras.module.optimizers.serialize(state.config.inner_optimizer)
        return self._create_config({"optimizer": serialized_optimizer})

    def _get_pickle_config(self) -> Config:
        unbuilt_optimizer = self._accumulation.unbuilt_optimizer
        if unbuilt_optimizer is None:
            return self.get_config()
        return dict(self._create_config({}), optimizer=unbuilt_optimizer)

    @classmethod
    def _deserialize(cls, config: Config, context: LoadContext) -> SerializableOptimizer:
        config = saving.remove_format(config)
        if "accum_iters" not in config or "optimizer" not in config:
            raise ValueError(f"`config` must have the keys `optimizer` and `accum_iters`. Received: {sorted(config)}.")

        inner_optimizer = config["optimizer"]
        origin = None
        if isinstance(inner_optimizer, dict):
            origin = FileOrigin(infer_generation(inner_optimizer["config"]))
            inner_optimizer, emulated_options = deserialize_inner_optimizer(inner_optimizer, context)
            config.update(emulated_options)

        arguments = {name: config[name] for name in ("accum_iters", "global_clipnorm") if name in config}
        accumulator = object.__new__(cls)
        set_untracked_attribute(accumulator, _LOADED_DECAY_ATTRIBUTE, config.get("decay", 0.0))
        cls.__init__(accumulator, optimizer=inner_optimizer, **arguments)
        if origin is not None and context.is_loading_model:
            _enable_state_migration(accumulator, origin)
        return accumulator


class _AccumulateLegacy(Accumulate):
    """Loads an `Accumulate` whose inner optimizer is converted to its `optimizers.legacy` equivalent."""

    @classmethod
    def _deserialize(cls, config: Config, context: LoadContext) -> SerializableOptimizer:
        keras_module = context.keras.module
        optimizer = keras_module.optimizers.deserialize(config["optimizer"], custom_objects=context.custom_objects)
        legacy_optimizer = keras_module.__internal__.optimizers.convert_to_legacy_optimizer(optimizer)
        return Accumulate._deserialize(dict(config, optimizer=legacy_optimizer), context)


class _PresetAccumulator(SerializableOptimizer):
    """An accumulator that creates its built-in inner optimizer, from the same arguments on every Keras."""

    _builtin_class_name: str

    def _initialize_preset(self, lr: object, accum_iters: int, options: Config) -> None:
        accum_iters = validate_positive_integer("accum_iters", accum_iters)
        options = validate_options(lr, options)
        selection = vars(self).pop(_LOADED_SELECTION_ATTRIBUTE, None)
        if selection is None:
            selection = select_backend_for_new_optimizer(get_default_keras())
        builtin_options, emulated_options = translate_options(options, selection)
        create_optimizer = functools.partial(
            _create_builtin_optimizer, self._builtin_class_name, builtin_options, selection
        )
        inner_optimizer = create_optimizer()
        register_custom_objects()
        preset = PresetConfig(self._builtin_class_name, options, create_optimizer)
        wrap_optimizer(self, inner_optimizer, selection, accum_iters, emulated_options, preset)

    def get_config(self) -> Config:
        """Return the JSON-serializable config: that of the built-in optimizer, with accumshim's keys added."""
        return self._create_config(self._accumulation.config.inner_optimizer.get_config())

    @classmethod
    def _deserialize(cls, config: Config, context: LoadContext) -> SerializableOptimizer:
        # Scripts often define a class of the same name, pasted from elsewhere. Its files record no format.
        has_format = config.get(saving.FORMAT_KEY) is not None
        is_from_pasted_class = context.is_loading_model and not has_format
        config = saving.remove_format(config)
        if is_from_pasted_class and "accum_iters" not in config:
            raise ValueError(
                f"This file comes from a pasted {cls.__name__} class, which did not record accum_iters. Pass "
                "custom_objects=accumshim.custom_objects(accum_iters=N) with the N that it was trained with, or "
                "compile=False to load the model without its optimizer."
            )
        origin = FileOrigin(
            generation=infer_generation(config),
            micro_batches_per_update=config["accum_iters"] if is_from_pasted_class else None,
        )

        arguments = migrate_config(config, context)
        arguments.pop("is_legacy_optimizer", None)
        learning_rates = [arguments.pop(name) for name in ("lr", "learning_rate") if name in arguments]
        if learning_rates:
            # A subclass may have a different default for either name.
            has_lr_parameter = "lr" in inspect.signature(cls.__init__).parameters
            parameter_name = "lr" if has_lr_parameter else "learning_rate"
            arguments[parameter_name] = _deserialize_learning_rate(learning_rates[-1], context)

        # Like Keras, load the file of an OptimizerV2 into an OptimizerV2.
        use_legacy_optimizer = has_format and origin.generation in (GRAPH, OPTIMIZER_V2)
        selection = select_backend_for_new_optimizer(context.keras, use_legacy_optimizer)
        accumulator = object.__new__(cls)
        set_untracked_attribute(accumulator, _LOADED_SELECTION_ATTRIBUTE, selection)
        cls.__init__(accumulator, **arguments)
        if context.is_loading_model:
            _enable_state_migration(accumulator, origin)
        return accumulator


class AdamAccumulate(_PresetAccumulator):
    """Adam that applies one update for every `accum_iters` micro-batches, with the mean of their gradients.

    Example:
        model.compile(AdamAccumulate(lr=0.001, accum_iters=8), "mse")
        model.fit(x, y, batch_size=4)  # equivalent to batch_size=32

    Args:
        lr: The learning rate: a number, or anything else that the installed Keras accepts, such as a schedule.
        beta_1: The exponential decay rate of the first moment.
        beta_2: The exponential decay rate of the second moment.
        epsilon: A constant for numerical stability. None means 1e-7.
        decay: Divides the learning rate by `1 + decay * iterations`, where `iterations` counts updates.
        amsgrad: Whether to use the AMSGrad variant.
        accum_iters: The number of micro-batches per update.
        **options: `learning_rate` (an alias of `lr`), `clipvalue`, `clipnorm` and `global_clipnorm` work on every
            Keras, and clipping applies to the mean gradient. Other options are passed to Keras' Adam.

    Raises:
        ValueError: If `accum_iters` is not a positive integer, an option is negative, or two options conflict.
        ImportError: If no supported Keras is installed.
    """

    _builtin_class_name = "Adam"

    def __init__(
        self,
        lr: object = _DEFAULT_ADAM_LEARNING_RATE,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: Optional[float] = None,
        decay: float = 0.0,
        amsgrad: bool = False,
        accum_iters: int = 1,
        **options: object,
    ) -> None:
        if epsilon is None:
            epsilon = 1e-7
        adam_options = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon, "decay": decay, "amsgrad": amsgrad}
        self._initialize_preset(lr, accum_iters, {**adam_options, **options})


class SGDAccumulate(_PresetAccumulator):
    """SGD that applies one update for every `accum_iters` micro-batches, with the mean of their gradients.

    Args:
        lr: The learning rate: a number, or anything else that the installed Keras accepts, such as a schedule.
        momentum: The momentum factor. 0 means plain gradient descent.
        decay: Divides the learning rate by `1 + decay * iterations`, where `iterations` counts updates.
        nesterov: Whether to use Nesterov momentum.
        accum_iters: The number of micro-batches per update.
        **options: `learning_rate` (an alias of `lr`), `clipvalue`, `clipnorm` and `global_clipnorm` work on every
            Keras, and clipping applies to the mean gradient. Other options are passed to Keras' SGD.

    Raises:
        ValueError: If `accum_iters` is not a positive integer, an option is negative, or two options conflict.
        ImportError: If no supported Keras is installed.
    """

    _builtin_class_name = "SGD"

    def __init__(
        self,
        lr: object = _DEFAULT_SGD_LEARNING_RATE,
        momentum: float = 0.0,
        decay: float = 0.0,
        nesterov: bool = False,
        accum_iters: int = 1,
        **options: object,
    ) -> None:
        sgd_options = {"momentum": momentum, "decay": decay, "nesterov": nesterov}
        self._initialize_preset(lr, accum_iters, {**sgd_options, **options})


def accumulate(optimizer: Any, accum_iters: int, global_clipnorm: Optional[float] = None) -> Any:
    """Make any optimizer apply one update for every `accum_iters` micro-batches, with the mean of their gradients.

    Example:
        model.compile(accumulate(keras.optimizers.RMSprop(), 8), "mse")

    Args:
        optimizer: A Keras or tf.train optimizer, or a name such as "adam".
        accum_iters: The number of micro-batches per update.
        global_clipnorm: The maximum norm of the mean gradient over all variables, or None for no limit.

    Returns:
        The accumulator to use instead of `optimizer`. The two share their state. If `optimizer` is a
        LossScaleOptimizer, it is returned itself, with the accumulator as its inner optimizer.

    Raises:
        TypeError: If `optimizer` is neither an optimizer object nor a string.
        ValueError: If `accum_iters` or `global_clipnorm` is invalid, if `optimizer` already accumulates, if it clips by
            a norm and `global_clipnorm` is passed too, or if a running `fit` uses it.
    """
    accum_iters = validate_positive_integer("accum_iters", accum_iters)
    if isinstance(optimizer, str):
        optimizer = get_default_keras().module.optimizers.get(optimizer)
    if get_generation(optimizer) is None:
        raise TypeError(
            f'`accumulate` takes an optimizer object or a name such as "adam". Received: optimizer={optimizer!r}.'
        )
    wrappers.validate_no_accumulation(optimizer)
    if wrappers.is_loss_scale_optimizer(optimizer):
        accumulator = Accumulate(wrappers.unwrap_loss_scale(optimizer), accum_iters, global_clipnorm)
        wrappers.replace_inner_optimizer(optimizer, accumulator)
        return optimizer
    if wrappers.is_tf_train_wrapper(optimizer):  # `compile` wraps the result again
        return accumulate(optimizer.optimizer, accum_iters, global_clipnorm)
    return Accumulate(optimizer, accum_iters, global_clipnorm)


def stop_accumulating(optimizer: Any) -> Any:
    """Convert an accumulator to its inner optimizer in place, keeping its slot variables and its step count.

    Models that were compiled with it need not be compiled again, and the files that they save load without accumshim.

    Args:
        optimizer: An accumulator, or a LossScaleOptimizer that wraps one.

    Returns:
        `optimizer`, which no longer accumulates.

    Raises:
        TypeError: If `optimizer` is not an accumulator.
        ValueError: If micro-batches are pending, a running `fit` or a TF1 graph uses the optimizer, it is a copy that
            has not trained yet, or the inner optimizer would lose an option or Horovod's all-reduce.
    """
    accumulator = wrappers.unwrap_loss_scale(optimizer)
    if not isinstance(accumulator, SerializableOptimizer):
        raise TypeError(f"`stop_accumulating` takes an accumulator. Received: optimizer={optimizer!r}.")
    unwrap_optimizer(accumulator)
    return optimizer


def custom_objects(accum_iters: Optional[int] = None) -> Config:
    """Return the `custom_objects` argument with which `load_model` loads an accumulator.

    Args:
        accum_iters: If not None, the optimizer is loaded with this value, whatever the file records.

    Returns:
        A new dict that maps the names of accumshim's optimizer classes to the classes.

    Raises:
        ValueError: If `accum_iters` is neither None nor a positive integer.
    """
    objects: Config = {cls.__name__: cls for cls in (AdamAccumulate, SGDAccumulate, Accumulate)}
    if accum_iters is not None:
        objects[saving.ACCUM_ITERS_KEY] = validate_positive_integer("accum_iters", accum_iters)
    return objects


def register_custom_objects() -> None:
    """Register the optimizer classes with every imported Keras, so that it can load them by name."""
    for keras in get_imported_keras():
        registry = keras.module.utils.get_custom_objects()
        for name, cls in _get_classes_to_register(keras).items():
            registry.setdefault(name, cls)


def _get_classes_to_register(keras: Keras) -> Config:
    classes = custom_objects()
    if keras.generation == OPTIMIZER_V3:
        # For an Estimator, tf.keras recreates the optimizer as a legacy optimizer, from its name in lower case.
        legacy_classes = dict(classes, Accumulate=_AccumulateLegacy)
        classes.update({name.lower(): cls for name, cls in legacy_classes.items()})
    return classes


def _create_builtin_optimizer(class_name: str, options: Config, selection: BackendSelection) -> Any:
    if selection.generation == TF_TRAIN:
        from .backends.session.presets import PresetOptimizer  # imports TensorFlow

        return PresetOptimizer(class_name, selection.keras, **options)
    optimizers = selection.keras.module.optimizers
    if selection.generation != selection.keras.generation:
        optimizers = optimizers.legacy
    return getattr(optimizers, class_name)(**options)


def _deserialize_learning_rate(learning_rate: object, context: LoadContext) -> object:
    if isinstance(learning_rate, dict):
        return context.keras.module.optimizers.schedules.deserialize(learning_rate, context.custom_objects)
    return learning_rate


def _enable_state_migration(accumulator: SerializableOptimizer, origin: FileOrigin) -> None:
    """Have `accumulator` convert the arrays that `load_model` passes to its `set_weights` next."""
    state = accumulator._accumulation
    state.migrate = functools.partial(migrate_state, state, origin)
