"""Types for the frameworks' objects. No single release's stubs describe all the releases that accumshim supports.

The classes exist only for annotations. They accept any attribute, so mypy does not check what is read from a model,
but it does report a model that is passed for an optimizer, a list of layers or None.
"""

from typing import Any, Dict, Optional, Sequence, Tuple

Tensor = Any  # may be a Python number where a value is known while tracing
Variable = Any  # a framework's variable, or anything else with `value` and `assign`
Array = Any  # a NumPy array
Structure = Any  # tensors nested in lists, tuples and dicts
SideEffects = Any  # the ops that a TF1 graph must run to make a change, in nested lists. None in eager execution

Shape = Tuple[int, ...]
Config = Dict[str, Any]  # as from `get_config`
GradsAndVars = Sequence[Tuple[Optional[Tensor], Variable]]


class FrameworkObject:
    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None: ...


class Layer(FrameworkObject):
    """A Keras layer."""

    def __call__(self, *args: Any, **kwargs: Any) -> Structure: ...


class Model(Layer):
    """A Keras model."""


class Metric(FrameworkObject):
    """A Keras metric object."""


class Optimizer(FrameworkObject):
    """A Keras or tf.train optimizer."""


class Graph(FrameworkObject):
    """A `tf.Graph`."""


class Operation(FrameworkObject):
    """A `tf.Operation`."""


class Session(FrameworkObject):
    """A `tf.Session`."""


class Strategy(FrameworkObject):
    """A `tf.distribute.Strategy`."""
