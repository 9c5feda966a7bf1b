"""Tracks the models that train with an optimizer, and the steps that were compiled with it."""

import logging
import weakref
from typing import Callable, Hashable, List, MutableSet, Optional, Sequence

from ...detection import KERAS3, Keras
from ...framework_types import Model, Variable
from ...training.train_function import reset_train_function
from ...utils.call_stack import Caller

logger = logging.getLogger("accumshim")

NO_BUFFERS_MESSAGE = (
    "The training step was compiled for accum_iters=1, so it has no gradient buffers. Create the optimizer with "
    "accum_iters=2 or more, and set `accum_iters = 1` before the first step. It can then be changed at any time."
)

ModelReference = Callable[[], Optional[Model]]


def _get_no_model() -> Optional[Model]:
    return None


def _create_weak_reference(model: Optional[Model]) -> ModelReference:
    return _get_no_model if model is None else weakref.ref(model)


class ModelTracker:
    """Tracks which model trains with an optimizer, to distinguish a frozen variable from one that a call omitted.

    Args:
        keras: The optimizer's Keras package.
        get_variable_key: Identifies a variable.

    Attributes:
        is_keras_training: Whether the latest call came from Keras' `fit` or `train_on_batch`.
    """

    def __init__(self, keras: Keras, get_variable_key: Callable[[Variable], Hashable]) -> None:
        self.is_keras_training = False
        self._keras = keras
        self._get_variable_key = get_variable_key
        self._calling_model: ModelReference = _get_no_model
        self._trained_model: ModelReference = _get_no_model

    def record_caller(self, caller: Caller) -> None:
        """Keep what the updater needs to know about the current call, without keeping its model alive."""
        self.is_keras_training = caller.is_training
        self._calling_model = _create_weak_reference(caller.model)

    def get_trained_model(self) -> Optional[Model]:
        """Return the model whose variables are being accumulated, or None in a custom loop."""
        return self._trained_model()

    def get_frozen_mask(
        self, omitted_variables: Sequence[Variable], get_pending: Callable[[], int], step_model: Optional[Model]
    ) -> List[bool]:
        """Return, for each variable that a call omitted, whether it must not be updated.

        Args:
            omitted_variables: The registered variables that the call did not pass.
            get_pending: Returns the number of pending micro-batches.
            step_model: The model of the current training step. If None, the recorded caller's model is used.

        Raises:
            ValueError: If the pending micro-batches belong to another model.
        """
        model = self._calling_model() if step_model is None else step_model
        previous_model = self._trained_model()
        pending = 0 if model is None else get_pending()

        if model is None or previous_model is None or model is previous_model:
            frozen_mask = self._get_non_trainable_mask(omitted_variables, model)
        elif pending:
            raise ValueError(
                f"The {pending} pending micro-batches belong to another model. Create one accumulator for each model, "
                "or call `flush()` before this model trains."
            )
        else:
            reset_train_function(previous_model)  # so that this check runs if that model trains again
            frozen_mask = [True] * len(omitted_variables)

        if pending and any(frozen_mask):
            logger.warning(
                "%d micro-batches were pending when some weights were frozen. Those weights are not updated. "
                "Call `flush()` before freezing them.",
                pending,
            )
        self._trained_model = _create_weak_reference(model)
        return frozen_mask

    def _get_non_trainable_mask(self, variables: Sequence[Variable], model: Optional[Model]) -> List[bool]:
        non_trainable_weights = getattr(model, "non_trainable_weights", [])
        non_trainable_keys = {self._get_variable_key(variable) for variable in non_trainable_weights}

        def is_non_trainable(variable: Variable) -> bool:
            if self._get_variable_key(variable) in non_trainable_keys:
                return True
            # Before Keras 3, freezing a layer does not change the `trainable` of its variables.
            return self._keras.generation == KERAS3 and not variable.trainable

        return [is_non_trainable(variable) for variable in variables]


class CompiledStepTracker:
    """Tracks the steps that were compiled with an accumulator. They keep the buffers and constants of their trace.

    Attributes:
        has_user_step: Whether one is the user's own function, which accumshim cannot have traced again.
    """

    def __init__(self) -> None:
        self.has_user_step = False
        self._models: MutableSet[Model] = weakref.WeakSet()

    def record_step(self, model: Optional[Model]) -> None:
        """Record a step that is being traced: Keras' own for `model`, or the user's if `model` is None."""
        if model is None:
            self.has_user_step = True
        else:
            self._models.add(model)

    def get_models_to_retrace(self, caller: Caller) -> List[Model]:
        """Return the models whose step has to be traced again to use new buffers.

        Raises:
            RuntimeError: If a step cannot be traced again, because it is the user's or its `fit` is running.
        """
        if self.has_user_step or any(caller.is_fitting(model) for model in self._models):
            raise RuntimeError(NO_BUFFERS_MESSAGE)
        return list(self._models)
