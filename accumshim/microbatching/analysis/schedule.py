"""When the checks of a model run again."""

from typing import Dict, List, Tuple

from ...framework_types import Layer
from ...utils.losses import is_builtin


class CheckSchedule:
    """The checks are due at the first step, and when an option of a custom layer is switched on or off.

    If they do not prove their result for all later steps, they are also due at steps 2, 4, 8 and so on.
    """

    def __init__(self) -> None:
        self._step_count = 0
        self._next_due_step: float = 1
        self._options: List[Tuple[Dict[str, object], str, bool]] = []  # a layer's attributes, a name, its truth value

    def count_step(self) -> bool:
        """Count one step, and return whether the checks are due before it."""
        self._step_count += 1
        if self._step_count >= self._next_due_step:
            return True
        return any(_is_enabled(attributes.get(name)) != was_enabled for attributes, name, was_enabled in self._options)

    def record_checks(self, layers: List[Layer], must_repeat: bool) -> None:
        """Call this when the checks have passed."""
        self._next_due_step = 2 ** self._step_count.bit_length() if must_repeat else float("inf")
        self._options = [
            (vars(layer), name, _is_enabled(value))
            for layer in layers
            if not is_builtin(layer)
            for name, value in vars(layer).items()
            if (value is None or isinstance(value, (bool, int, float))) and not _is_internal(name)
        ]


def _is_internal(name: str) -> bool:
    """Return whether an attribute is private, or one that Keras changes during `fit`."""
    return name in ("built", "history") or name.startswith(("_", "stop_")) or name.endswith("_function")


def _is_enabled(value: object) -> bool:
    return bool(value) if isinstance(value, (bool, int, float)) else value is not None
