"""The layer calls of one forward pass, with what the planner has to know about them. Imports no framework."""

from typing import Hashable, Iterator, List, Optional, Tuple

from ...framework_types import Layer


class BoundaryTensor:
    """A tensor that a layer takes or returns.

    Attributes:
        element_count: Per sample. It is 0 for a tensor whose size does not depend on the batch size.
        is_batch_major: Whether its first axis, and no other, is the batch axis.
        is_model_input: Whether it exists before the model is called.
    """

    def __init__(self, element_count: float = 0.0, is_batch_major: bool = False) -> None:
        self.element_count = element_count
        self.is_batch_major = is_batch_major
        self.is_model_input = False


class LayerCall:
    """One call of a layer, or one run through the graph of a functional model.

    Attributes:
        is_graph: True for a run through a graph, whose `children` are its nodes. No other code runs between those.
        inputs: The tensors among its arguments.
        outputs: One entry per leaf of its result, which is None unless the leaf is a tensor.
        own_element_count: The activations per sample that it computes outside its `children`.
        needs_full_batch: Whether its own code uses other samples, changes state, or cannot be repeated.
        shares_variables: Whether its own code reads a variable that another layer reads too.
        is_isolated: Whether it exchanges tensors with the rest of the model only through its arguments and its result,
            and gives the same result when it is repeated. Only then can it be split or recomputed.
    """

    def __init__(self, layer: Layer, parent: Optional["LayerCall"] = None, is_graph: bool = False) -> None:
        self.layer = layer
        self.parent = parent
        self.is_graph = is_graph
        self.children: List[LayerCall] = []
        self.inputs: List[BoundaryTensor] = []
        self.outputs: List[Optional[BoundaryTensor]] = []
        self.own_element_count = 0.0
        self.needs_full_batch = False
        self.shares_variables = False
        self.is_isolated = True
        if parent is not None:
            parent.children.append(self)

    @property
    def output_tensors(self) -> List[BoundaryTensor]:
        return [tensor for tensor in self.outputs if tensor is not None]

    def get_path(self) -> Tuple["LayerCall", ...]:
        """Return the enclosing calls, outermost first, followed by this one."""
        return (*(self.parent.get_path() if self.parent else ()), self)

    def get_key(self) -> Hashable:
        """Identify this call across traces of the same model."""
        if self.parent is None:
            return id(self.layer)
        return self.parent.get_key(), self.parent.children.index(self), id(self.layer)

    def iterate_calls(self) -> Iterator["LayerCall"]:
        """Yield this call and those inside it, in the order in which they start."""
        yield self
        for child in self.children:
            yield from child.iterate_calls()

    def count_activations(self) -> float:
        """Return the elements per sample that a backward pass through this call may need."""
        return sum(call.own_element_count for call in self.iterate_calls())

    def is_independent(self) -> bool:
        return not any(call.needs_full_batch for call in self.iterate_calls())

    def mark_unrepeatable(self) -> None:
        """Make this call, and so each one around it, run exactly once."""
        self.needs_full_batch = True
        for call in self.get_path():
            call.is_isolated = False
