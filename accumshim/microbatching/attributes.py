"""Tracks the tensors and the numbers in the attributes of layers, which a forward pass may read or write."""

import contextlib
import operator
from typing import Any, Callable, Iterator, List, NamedTuple

from ..framework_types import Layer
from ..utils.patching import set_untracked_attribute
from .errors import SplitError


class Attribute(NamedTuple):
    layer: Layer
    name: str
    value: Any


class UnavailableTensor:
    """Replaces a tensor that a layer has stored in an attribute, which the step would take for the full batch's."""

    def __init__(self, layer: Layer, attribute_name: str) -> None:
        self._message = (
            f"`{attribute_name}` of '{layer.name}' would hold only the last micro-batch's value. Return it from "
            "`call`, or use `add_loss`."
        )

    def __repr__(self) -> str:
        return f"<{self._message}>"

    def _raise_error(self, *args: object) -> None:
        raise SplitError(self._message)

    __array__ = __float__ = __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = _raise_error
    __sub__ = __rsub__ = __rtruediv__ = __pow__ = __neg__ = __matmul__ = _raise_error


class AttributeSnapshot:
    """The attributes of `layers` at one time."""

    def __init__(self, layers: List[Layer], is_tensor: Callable[[object], bool]) -> None:
        self._is_tensor = is_tensor
        self._attributes_by_layer = [(layer, dict(vars(layer))) for layer in layers]

    def find_replaced(self) -> List[Attribute]:
        """Return the old value of each attribute that has been replaced, if either value is a tensor or an option."""
        replaced_attributes = []
        for layer, old_attributes in self._attributes_by_layer:
            attributes = vars(layer)
            has_same_values = all(map(operator.is_, attributes.values(), old_attributes.values()))
            if has_same_values and len(attributes) == len(old_attributes):
                continue
            for name, value in attributes.items():
                old_value = old_attributes.get(name)
                is_option = isinstance(old_value, (bool, int, float)) and not name.startswith("_") and name != "built"
                if value is not old_value and (is_option or self._is_tensor(value) or self._is_tensor(old_value)):
                    replaced_attributes.append(Attribute(layer, name, old_value))
        return replaced_attributes

    def restore(self) -> None:
        """Undo what `find_replaced` finds. An attribute that did not exist is removed."""
        old_attributes_by_id = {id(layer): attributes for layer, attributes in self._attributes_by_layer}
        for layer, name, old_value in self.find_replaced():
            if name in old_attributes_by_id[id(layer)]:
                set_untracked_attribute(layer, name, old_value)
            else:
                del vars(layer)[name]

    @contextlib.contextmanager
    def restore_temporarily(self) -> Iterator[None]:
        """Restore the attributes inside a `with` block, and undo all changes to them afterwards."""
        current_snapshot = AttributeSnapshot([layer for layer, _ in self._attributes_by_layer], self._is_tensor)
        current_attributes = [Attribute(layer, name, vars(layer)[name]) for layer, name, _ in self.find_replaced()]
        self.restore()
        try:
            yield
        finally:
            current_snapshot.restore()
            for attribute in current_attributes:
                set_untracked_attribute(*attribute)


@contextlib.contextmanager
def replace_attributes(replacements: List[Attribute]) -> Iterator[None]:
    """Set attributes inside a `with` block."""
    old_attributes = [Attribute(layer, name, vars(layer)[name]) for layer, name, _ in replacements]
    for attribute in replacements:
        set_untracked_attribute(*attribute)
    try:
        yield
    finally:
        for attribute in old_attributes:
            set_untracked_attribute(*attribute)
