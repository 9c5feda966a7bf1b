"""Sorts the updates of a standalone model's function by when they must run."""

from typing import Dict, List, NamedTuple

from ....framework_types import Tensor
from ... import errors
from ...config import SplitConfig
from . import graph_traversal
from .batch_norm import BatchNormUpdates
from .forward_subgraph import ForwardSubgraph


class FunctionSpec(NamedTuple):
    """The arguments with which Keras would call `K.function`."""

    inputs: List[Tensor]
    outputs: List[Tensor]
    updates: List[Tensor]
    options: Dict[str, object]


class SortedUpdates(NamedTuple):
    """The updates of a function, by when they run."""

    batch_norm_updates: BatchNormUpdates
    loss_updates: List[Tensor]  # of the metrics and the head. They run with the loss
    micro_batch_updates: List[Tensor]  # of layers. They read the batch, so they are allowed only with exact=False
    batch_updates: List[Tensor]  # they run once for each batch, and read at most the pooled moments


def create_subgraph(config: SplitConfig, spec: FunctionSpec) -> ForwardSubgraph:
    """Return the subgraph of a train or test function. Raises as `sort_updates` does."""
    layer_update_ids = set(map(id, config.model.updates))
    metric_updates = [update for update in spec.updates if id(update) not in layer_update_ids]
    subgraph = ForwardSubgraph(config, spec.inputs, spec.outputs + metric_updates)
    sort_updates(config, spec, subgraph)
    return subgraph


def sort_updates(config: SplitConfig, spec: FunctionSpec, subgraph: ForwardSubgraph) -> SortedUpdates:
    """Raises a SplitError, with `config.exact`, for a layer that changes its state for each micro-batch."""
    model = config.model
    layer_update_ids = {
        id(update) for update in model.updates if not (subgraph.head_ops and subgraph.reads_head(update))
    }
    layer_updates = [update for update in spec.updates if id(update) in layer_update_ids]
    loss_updates = [update for update in spec.updates if id(update) not in layer_update_ids]
    batch_norm_updates = BatchNormUpdates(config, layer_updates, subgraph.batch_dependent_ops)
    pooled_ids = set(map(id, batch_norm_updates.updates))
    micro_batch_updates = [
        update for update in layer_updates if id(update) not in pooled_ids and subgraph.reads_batch(update)
    ]
    if micro_batch_updates and config.exact:
        layer_name = subgraph.find_layer_name(graph_traversal.get_ops(micro_batch_updates))
        raise errors.create_stateful_layer_error(layer_name, allows_inexact=True)
    # Users append their own updates to `metrics_updates`, such as a moving average of the weights.
    once_ids = {id(update) for update in vars(model).get("metrics_updates", ()) if not subgraph.reads_batch(update)}
    for metric in vars(model).get("stateful_metric_functions", ()):
        once_ids -= set(map(id, metric.updates))
    loss_updates = [update for update in loss_updates if id(update) not in once_ids]
    per_pass_ids = set(map(id, loss_updates + micro_batch_updates))
    batch_updates = [update for update in spec.updates if id(update) not in per_pass_ids]
    return SortedUpdates(batch_norm_updates, loss_updates, micro_batch_updates, batch_updates)
