"""Passes the sample count into a `tf.function` that a user's `train_step` calls or is decorated with.

Such a function keeps its trace when the enclosing step is traced again, so it must not capture that step's tensors.
Instead it reads a variable, which the step assigns first.
"""

import weakref
from typing import Any, Callable, List, MutableMapping, Optional

import tensorflow as tf

from ..core.weights import LossDenominator
from ..framework_types import Model, Variable
from ..ops.tensorflow import compat, strategies, tracing

_variables_by_model: MutableMapping[Model, List[Variable]] = weakref.WeakKeyDictionary()


class NestedFunctionInput:
    """Provides the sample count for one call of a model's `train_step`. Create it at the start of that call.

    Args:
        model: The model that is being trained.
        count_samples: Returns the sample count of the step's micro-batch, or None if it has no batch axis.
    """

    def __init__(self, model: Model, count_samples: Callable[[], Optional[LossDenominator]]) -> None:
        self._model = model
        self._count_samples = count_samples
        self._function_graph = tracing.get_function_graph()
        self._step_graph = None if tf.executing_eagerly() else compat.v1.get_default_graph()
        for variable in _variables_by_model.get(model, []):
            self._assign_sample_count(variable)

    def is_tracing_nested_function(self) -> bool:
        """Return whether a `tf.function` inside the step is being traced."""
        return tracing.get_function_graph() is not self._function_graph

    def read_sample_count(self, updater: Any) -> LossDenominator:
        """Return the sample count as a tensor of the nested function.

        Args:
            updater: The accumulator's TensorFlow updater. It stores the variable as `sample_count`.
        """
        if updater.sample_count is None:
            with updater.variable_scope([]), strategies.buffer_creation_scope((), "float32", False, None, 1.0):
                updater.sample_count = tf.Variable(1.0, trainable=False, name="accumshim_sample_count")
        variable = updater.sample_count

        model_variables = _variables_by_model.setdefault(self._model, [])
        if not any(model_variable is variable for model_variable in model_variables):
            model_variables.append(variable)
            # The assignment belongs in the step's graph, before the call of the function that is being traced.
            step_scope = compat.init_scope() if self._step_graph is None else self._step_graph.as_default()
            with step_scope:
                self._assign_sample_count(variable)
        return LossDenominator(compat.copy_local_value(variable), is_positive=False)

    def _assign_sample_count(self, variable: Variable) -> None:
        sample_count = self._count_samples()
        value = 1.0 if sample_count is None else sample_count.value
        compat.assign_local_value(variable, compat.cast(value, tf.float32))
