"""Orders the ops that `get_updates` leaves unordered: the increment of `iterations`, and reads after an update."""

import contextlib
from typing import Any, Callable, Iterator, List, NamedTuple, Sequence, Set

import tensorflow as tf

from ...detection import GRAPH, get_generation
from ...framework_types import Operation, Optimizer, Tensor, Variable
from ...ops.tensorflow.compat import is_reference_variable, v1
from ...utils.patching import create_proxy, patch_attributes, patch_functions

_READ_METHODS = ("value", "_AsTensor")  # in old releases, operators call the latter


class Assignment(NamedTuple):
    """An update in the form of a tuple, as `get_updates` may return it."""

    variable: Variable
    value: Tensor


def _get_control_dependencies() -> Set[Operation]:
    return set(v1.get_default_graph()._current_control_dependencies())  # there is no public accessor


@contextlib.contextmanager
def order_variable_reads(variables: Sequence[Variable]) -> Iterator[None]:
    """Make code under `control_dependencies(updates)`, such as a moving average, read the updated values.

    All arithmetic on a TF1 reference variable shares one read op, which may run before or after an update.
    """
    initial_dependencies = _get_control_dependencies()

    def read_variable(original: Callable[[Variable], Tensor], variable: Variable) -> Tensor:
        has_new_dependencies = bool(_get_control_dependencies() - initial_dependencies)
        return variable.read_value() if has_new_dependencies else original(variable)

    variable_classes = {type(variable) for variable in variables if is_reference_variable(variable)}
    with contextlib.ExitStack() as stack:
        for variable_class in variable_classes:
            wrappers = {name: read_variable for name in _READ_METHODS if hasattr(variable_class, name)}
            stack.enter_context(patch_functions(variable_class, **wrappers))
        yield


class _IterationSnapshot:
    """The value of an `iterations` variable before the update. Incrementing it computes a sum and assigns nothing."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable
        self.old_value = tf.identity(variable.read_value())
        self.old_value.assign_add = self._increment  # `K.update_add` calls this on anything but a reference variable
        self.new_value: Tensor = None

    def get_value(self) -> Tensor:
        # Code that explicitly depends on the increment, as Adam in tf.keras 1.13 does, gets the new count.
        if self.new_value is not None and self.new_value.op in _get_control_dependencies():
            return self.new_value
        return self.old_value

    def _increment(self, amount: Tensor, **unused_options: Any) -> Tensor:
        self.new_value = self.old_value + amount
        return self.new_value


class _IterationSnapshotMixin:
    owner: _IterationSnapshot

    @property
    def iterations(self) -> Tensor:
        return self.owner.get_value()


class IterationSnapshots:
    """Replaces the `iterations` variables with snapshots, for one call of `get_updates`."""

    def __init__(self) -> None:
        self._snapshots: List[_IterationSnapshot] = []

    @contextlib.contextmanager
    def substitute_iterations(self, optimizer: Optimizer) -> Iterator[Optimizer]:
        """Yield a proxy of `optimizer` in which it, and each optimizer that it wraps, reads a snapshot."""
        with contextlib.ExitStack() as stack:
            for name, value in list(vars(optimizer).items()):
                if get_generation(value) == GRAPH:
                    nested_proxy = stack.enter_context(self.substitute_iterations(value))
                    stack.enter_context(patch_attributes(optimizer, **{name: nested_proxy}))
            iterations = vars(optimizer).get("iterations")
            if hasattr(iterations, "read_value"):
                yield create_proxy(optimizer, _IterationSnapshotMixin, owner=self._get_or_create_snapshot(iterations))
            else:  # a wrapper that uses the count of its inner optimizer
                yield optimizer

    def resolve_variable(self, value: Tensor) -> Variable:
        """Return the variable of which `value` is a snapshot. Any other value is returned unchanged."""
        for snapshot in self._snapshots:
            if value is snapshot.old_value:
                return snapshot.variable
        return value

    def get_assignments(self) -> List[Assignment]:
        """Return the incremented counts, which the caller must assign after all other updates."""
        return [
            Assignment(snapshot.variable, snapshot.new_value)
            for snapshot in self._snapshots
            if snapshot.new_value is not None
        ]

    def _get_or_create_snapshot(self, variable: Variable) -> _IterationSnapshot:
        for snapshot in self._snapshots:
            if snapshot.variable is variable:
                return snapshot
        snapshot = _IterationSnapshot(variable)
        self._snapshots.append(snapshot)
        return snapshot
