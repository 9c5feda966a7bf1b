"""Saves and loads accumulators.

This module handles configs and pickles. `migrations` converts the files of other optimizer generations, and
`checkpoints` converts those of a `tf.train.Saver`.
"""

import copy
import json
from typing import Callable, List, Optional, Tuple, Type

import numpy as np

from ..backends.common.accumulator import AccumulatingOptimizer, DeferredState
from ..backends.common.wrapping import get_public_class
from ..detection import TF_TRAIN, Keras, get_default_keras, get_installed_keras, get_keras_of_class
from ..framework_types import Array, Config, Variable
from ..training.momentum import get_adjustments
from ..utils.call_stack import Caller, inspect_caller
from ..utils.model_inspection import flatten_optimizers
from ..utils.patching import share_attributes
from .migrations import LoadContext, find_pending

FORMAT_KEY = "accumshim_format"
CURRENT_FORMAT = 3
ADJUSTMENTS_KEY = "accumshim_batch_norm_momenta"
ACCUM_ITERS_KEY = "accumshim_accum_iters"  # a key of the custom objects, not of the config


class SerializableOptimizer(AccumulatingOptimizer):
    """An accumulator that can be saved as a config or a pickle, and loaded by any Keras package."""

    iterations: Variable  # provided by the inner optimizer or the adapter

    def get_config(self) -> Config:
        """Return the JSON-serializable config."""
        raise NotImplementedError

    @classmethod
    def from_config(cls, config: Config, custom_objects: Optional[Config] = None) -> "SerializableOptimizer":
        """Create an accumulator for the Keras package that is calling.

        Args:
            config: The result of `get_config`, from any supported Keras.
            custom_objects: User-defined classes by name, such as a learning rate schedule or an inner optimizer.

        Returns:
            A new accumulator with no pending micro-batches.

        Raises:
            ValueError: If `config` is from a newer accumshim, lacks a required key, or has an invalid option.
        """
        caller = inspect_caller()
        # The class of an existing accumulator derives from its inner optimizer's, which identifies the package.
        keras = get_keras_of_class(cls) if hasattr(cls, "_public_class") else None
        if keras is None:
            keras = caller.get_keras() or get_default_keras()

        config = copy.deepcopy(config)
        requested_accum_iters = _get_requested_accum_iters(keras, custom_objects)
        if requested_accum_iters:
            config.setdefault("accum_iters", requested_accum_iters)
        context = _create_load_context(keras, custom_objects, caller)
        accumulator = _load_config(get_public_class(cls), config, context)
        if requested_accum_iters is not None and requested_accum_iters != accumulator.accum_iters:
            accumulator.accum_iters = requested_accum_iters
        return accumulator

    # tf.keras 1.10 reads this signature with `getargspec`, which rejects annotations.
    vars()["from_config"].__func__.__annotations__.clear()

    @classmethod
    def _from_config(cls, config: Config, keras: Keras, custom_objects: Optional[Config]) -> "SerializableOptimizer":
        """Unpickle an accumulator of format 1. Those pickles store this method's name and its three arguments."""
        return cls._deserialize(config, _create_load_context(keras, custom_objects, inspect_caller()))

    @classmethod
    def _deserialize(cls, config: Config, context: LoadContext) -> "SerializableOptimizer":
        """Create an instance of this class from `config`, which must not be modified."""
        raise NotImplementedError

    def _create_config(self, entries: Config) -> Config:
        """Return `entries` and the keys that all accumulators save, with only JSON types as values."""
        state = self._accumulation
        config = dict(entries)
        for name, value in state.config.emulated_options._asdict().items():
            if value:
                config[name] = value
        adjustments = get_adjustments(state.models, state.selection.keras) or state.saved_adjustments
        if adjustments:
            config[ADJUSTMENTS_KEY] = adjustments
        config["accum_iters"] = self.accum_iters
        config[FORMAT_KEY] = CURRENT_FORMAT
        json_config: Config = json.loads(json.dumps(config, default=lambda value: np.asarray(value).tolist()))
        return json_config

    def _get_pickle_config(self) -> Config:
        """Return the config for a pickle or a deep copy. Unlike that of `get_config`, it may contain objects."""
        return self.get_config()

    def __copy__(self) -> "SerializableOptimizer":
        shallow_copy: SerializableOptimizer = share_attributes(type(self), self)
        return shallow_copy

    # A deep copy of the attributes would not be shared with the inner optimizer, so `deepcopy` uses `__reduce_ex__`.
    __deepcopy__ = None

    def __reduce_ex__(self, protocol: object) -> Tuple[Callable[..., "SerializableOptimizer"], Tuple[object, ...]]:
        state = self._accumulation
        is_trained_tf_train = state.selection.generation == TF_TRAIN and bool(state.cycle.trained_variables)
        if state.graph_states or is_trained_tf_train:
            raise TypeError(
                "This accumulator has been used as a tf.train optimizer, so it cannot be pickled or copied. Save it in "
                "a checkpoint."
            )
        inner_classes = [type(optimizer) for optimizer in flatten_optimizers(state.config.inner_optimizer)]
        # Loading never looks up accumshim's internal classes, and listing them would make their paths permanent.
        custom_objects = {cls.__name__: cls for cls in inner_classes if not cls.__module__.startswith("accumshim.")}
        arguments = (get_public_class(type(self)), self._get_pickle_config(), state.selection.keras, custom_objects)

        deferred = state.deferred
        if deferred is not None:
            # This is a copy that has not loaded its state yet. Include the changes made to it since it was copied.
            iterations = self._read_values([self.iterations])[0]
            return _copy, (*arguments, deferred.values, deferred.pending, deferred.is_discarded, iterations)
        values = self._read_values(state.updater.get_state_variables()) if state.cycle.trained_variables else []
        return _copy, (*arguments, values, self.pending)


def remove_format(config: Config) -> Config:
    """Return a copy of `config` without its format number. A handwritten config or a pasted class' has none.

    Raises:
        ValueError: If the format is newer than this release supports.
    """
    config = dict(config)
    saved_format = config.pop(FORMAT_KEY, None)
    if saved_format is not None and saved_format > CURRENT_FORMAT:
        raise ValueError(
            f"This file is from a newer accumshim: it has {FORMAT_KEY}={saved_format}, and this release reads formats "
            f"up to {CURRENT_FORMAT}. Upgrade accumshim."
        )
    return config


def _copy(
    cls: Type[SerializableOptimizer],
    config: Config,
    keras: Keras,
    custom_objects: Config,
    values: List[Array],
    pending: Optional[int] = None,
    is_discarded: bool = False,
    iterations: Optional[Array] = None,
) -> SerializableOptimizer:
    """Unpickle an accumulator.

    Pickles store this function's name and its positional arguments. Those of format 2 have only the first five.
    Loading `values` is deferred until the first step, which tells the copy which variables it trains.

    Args:
        cls: The public class of the accumulator.
        config: The result of `_get_pickle_config`.
        keras: The package that the original used. The installed version may be newer.
        custom_objects: The classes of the inner optimizers, by name.
        values: The values of the state variables. It is empty if the original was not built.
        pending: The number of pending micro-batches, or None to find it in `values`.
        is_discarded: True if the pending micro-batches in `values` are to be dropped.
        iterations: The step count, or None to take it from `values`.
    """
    installed_keras = get_installed_keras(keras.package) or get_default_keras()
    accumulator = _load_config(cls, config, _create_load_context(installed_keras, custom_objects, inspect_caller()))
    if not values:
        return accumulator

    if pending is None:
        pending = find_pending(values)
    deferred = DeferredState(values, pending)
    deferred.is_discarded = is_discarded
    accumulator._accumulation.deferred = deferred

    if iterations is None and values[0].dtype.kind == "i":
        iterations = values[0]
    if iterations is not None:
        accumulator._assign_values([accumulator.iterations], [iterations])
    return accumulator


def _create_load_context(keras: Keras, custom_objects: Optional[Config], caller: Caller) -> LoadContext:
    return LoadContext(keras, custom_objects, caller.is_loading_model, caller.file_keras_version)


def _load_config(cls: Type[SerializableOptimizer], config: Config, context: LoadContext) -> SerializableOptimizer:
    optimizer_config = {name: value for name, value in config.items() if name != ADJUSTMENTS_KEY}
    accumulator = cls._deserialize(optimizer_config, context)
    accumulator._accumulation.saved_adjustments = config.get(ADJUSTMENTS_KEY, [])
    return accumulator


def _get_requested_accum_iters(keras: Keras, custom_objects: Optional[Config]) -> Optional[int]:
    """Return the argument of `accumshim.custom_objects`, whose result Keras either passes or has in scope."""
    accum_iters: Optional[int] = None
    if custom_objects and ACCUM_ITERS_KEY in custom_objects:
        accum_iters = custom_objects[ACCUM_ITERS_KEY]
    elif hasattr(keras.module.utils, "get_registered_object"):
        accum_iters = keras.module.utils.get_registered_object(ACCUM_ITERS_KEY)
    return accum_iters
