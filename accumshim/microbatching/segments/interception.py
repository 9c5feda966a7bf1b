"""Observes or replaces the calls of a model's layers, and its runs through functional graphs."""

import contextlib
import functools
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Sequence

from ...framework_types import Layer, Structure
from ...utils.patching import patch_functions

# The private method that runs the nodes of a functional model, on Keras 3 and on tf.keras. Between two nodes, it only
# stores their results. Without it, a graph is planned like a subclassed model, one layer at a time.
_GRAPH_METHOD_NAMES = ("_run_through_graph", "_run_internal_graph")


class InterceptedCall(NamedTuple):
    layer: Layer  # on Keras 3, a node of a graph may also be an operation such as `keras.ops.mean`
    is_graph: bool
    function: Callable[..., Structure]  # makes the original call
    args: Sequence[Structure]
    kwargs: Dict[str, Structure]

    def run(self) -> Structure:
        return self.function(*self.args, **self.kwargs)


@contextlib.contextmanager
def intercept_layer_calls(layers: List[Layer], handler: Callable[[InterceptedCall], Structure]) -> Iterator[None]:
    """Send the calls of `layers` and of their graphs' operations to `handler`, before any of their own code runs."""

    def handle_layer_call(_cls: type, _original: Any, _layer: Layer, *args: Any, **kwargs: Any) -> Structure:
        is_super_call = _find_call_class(_layer) is not _cls
        if is_super_call or id(_layer) not in operation_ids:
            return _original(_layer, *args, **kwargs)
        return handler(InterceptedCall(_layer, False, functools.partial(_original, _layer), args, kwargs))

    def handle_graph_run(_model: Layer, _original: Any, *args: Any, **kwargs: Any) -> Structure:
        return handler(InterceptedCall(_model, True, _original, args, kwargs))

    with contextlib.ExitStack() as stack:
        operations = list(layers)
        for layer in layers:
            for name in _GRAPH_METHOD_NAMES:
                if hasattr(layer, name):
                    stack.enter_context(patch_functions(layer, **{name: functools.partial(handle_graph_run, layer)}))
                    operations += getattr(layer, "operations", ())
        operation_ids = set(map(id, operations))
        for cls in {_find_call_class(operation) for operation in operations}:
            stack.enter_context(patch_functions(cls, __call__=functools.partial(handle_layer_call, cls)))
        yield


def _find_call_class(layer: Layer) -> type:
    """Return the class whose `__call__` Python selects. That of an RNN reads its arguments before it calls `super`."""
    return next(cls for cls in type(layer).__mro__ if "__call__" in vars(cls))
