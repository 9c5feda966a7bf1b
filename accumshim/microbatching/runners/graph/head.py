"""Finds the head of a standalone model: the ops that need the full batch, and all that follow them."""

from typing import Iterable, List, Optional, Sequence, Set

import numpy as np

from ....framework_types import Layer, Operation
from ...batch_norm import is_head_small
from ...config import SplitConfig
from ...segments.plan import SegmentMemory
from . import graph_traversal
from .forward_subgraph import ForwardSubgraph


class HeadSelector:
    """Moves ops out of `subgraph`, so that they run once, together with the loss.

    Attributes:
        layer_names: The layers that have needed the full batch.
    """

    def __init__(self, config: SplitConfig, subgraph: ForwardSubgraph) -> None:
        self.layer_names: List[str] = []
        self._config = config
        self._subgraph = subgraph

    def try_add_batch_norms(self, layers: List[Layer], batch_size: int) -> bool:
        """Move these layers to the head, if a step that fits in memory then still does."""
        ops_by_layer = [self._find_layer_ops(layer) for layer in layers]
        head_ops = self._subgraph.find_head_ops(op for ops in ops_by_layer for op in ops)
        activation_count = self._subgraph.analysis.activation_count
        is_small = is_head_small(_count_elements(head_ops), batch_size, activation_count, self._config.micro_batch_size)
        if not (is_small and layers and all(ops_by_layer)):
            return False
        self._add_ops(head_ops, [layer.name for layer in layers])
        return True

    def try_add_dependent_layers(self, layer_names: Sequence[str], batch_size: int) -> bool:
        """Move one of these layers to the head. Returns False if it is in the middle of the network."""
        subgraph = self._subgraph
        model = self._config.model
        # An added loss may be dependent although its layer's output is not.
        loss_ops = subgraph.ops - graph_traversal.find_upstream_ops(graph_traversal.get_ops(model.outputs))
        named_layers = [layer for layer in self._config.get_layers()[1:] if layer.name in layer_names]
        # Some releases drop the name scopes, from which the names come. Then the head grows by one layer at a time.
        layers = [*reversed(named_layers), *reversed(model.layers)]
        start_ops = loss_ops or next(filter(None, map(self._find_layer_ops, layers)), set())
        head_ops = subgraph.find_head_ops(start_ops)

        head_count = _count_elements(head_ops)
        is_negligible = is_head_small(head_count, batch_size, 0, self._config.micro_batch_size)
        if not start_ops or not (is_negligible or head_count <= _count_elements(subgraph.ops - head_ops)):
            return False
        self._add_ops(head_ops, layer_names[:1])
        return True

    def estimate_memory(self) -> Optional[SegmentMemory]:
        """Return None without a head."""
        if not self.layer_names:
            return None
        head_count = _count_elements(self._subgraph.head_ops | set(graph_traversal.get_ops(self._subgraph.results)))
        split_count = _count_elements(self._subgraph.ops)
        return SegmentMemory(head_count, head_count, head_count + split_count, split_count, 4, self.layer_names[0])

    def _add_ops(self, head_ops: Set[Operation], layer_names: Sequence[str]) -> None:
        self._subgraph.set_head(head_ops)
        self.layer_names = list(dict.fromkeys([*self.layer_names, *layer_names]))

    def _find_layer_ops(self, layer: Layer) -> Set[Operation]:
        """Return the ops of the layer's calls that are still in the subgraph."""
        ops: Set[Operation] = set()
        for node in layer._inbound_nodes:
            input_ops = set(graph_traversal.get_ops(node.input_tensors))
            output_ops = graph_traversal.get_ops(node.output_tensors)
            ops |= graph_traversal.find_upstream_ops(output_ops, input_ops.__contains__) - input_ops
        ops &= self._subgraph.ops
        # A nested model calls its layers without recording a node.
        return ops or {op for op in self._subgraph.ops if graph_traversal.is_in_layer_scope(op, layer)}


def _count_elements(ops: Iterable[Operation]) -> float:
    """Return the elements per sample that `ops` compute. An unknown dimension counts as 1."""
    shapes = [tensor.shape.as_list() for op in ops for tensor in op.outputs if tensor.shape.ndims]
    return sum(float(np.prod([length or 1 for length in shape])) for shape in shapes if shape[0] is None)
