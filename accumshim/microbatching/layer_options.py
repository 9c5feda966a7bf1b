"""Lets the backward pass see the Python options that its forward pass saw."""

import contextlib
import operator
from typing import Dict, Iterator, List

from ..framework_types import Layer
from ..utils.losses import is_builtin
from ..utils.model_inspection import deduplicate, iterate_attributes
from ..utils.patching import set_untracked_attribute

_OPTION_TYPES = (type(None), bool, int, float, str, tuple)
_LIBRARY_PACKAGES = {"accumshim", "builtins", "functools", "jax", "logging", "numpy", "tensorflow", "torch", "_thread"}


def find_option_owners(layers: List[Layer]) -> List[object]:
    """Return `layers`, and the objects of the user's own classes in their attributes, such as a configuration."""
    values = [value for layer in layers for value in iterate_attributes(layer) if hasattr(value, "__dict__")]
    user_objects = [
        value
        for value in values
        if not is_builtin(value) and type(value).__module__.split(".")[0] not in _LIBRARY_PACKAGES
    ]
    return deduplicate([*layers, *user_objects])


class OptionSnapshot:
    """The numbers, strings and flags in the attributes of `owners` at one time."""

    def __init__(self, owners: List[object]) -> None:
        self._owners = owners
        self._attributes: List[Dict[str, object]] = [dict(vars(owner)) for owner in owners]

    @contextlib.contextmanager
    def restore_temporarily(self) -> Iterator[None]:
        """Restore the options inside a `with` block, and undo all changes to them afterwards."""
        current_snapshot = OptionSnapshot(self._owners)
        self._restore()
        try:
            yield
        finally:
            current_snapshot._restore()

    def _restore(self) -> None:
        for owner, old_attributes in zip(self._owners, self._attributes):
            attributes = vars(owner)
            if all(map(operator.is_, attributes.values(), old_attributes.values())):
                continue
            for name, old_value in old_attributes.items():
                value = attributes.get(name, old_value)
                if value is not old_value and isinstance(value, _OPTION_TYPES) and isinstance(old_value, _OPTION_TYPES):
                    set_untracked_attribute(owner, name, old_value)
