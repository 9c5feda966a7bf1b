"""What has been planned for one call of a model that needs the full batch."""

from typing import Callable, List, NamedTuple, Sequence, Set, Tuple

from ...framework_types import Layer, Tensor, Variable
from .planner import Schedule


class SegmentMemory(NamedTuple):
    """The memory of a step with full-batch segments. Sizes are elements per sample, as the traces count them."""

    peak: float  # on the full batch
    retained: float  # on the full batch, until the backward pass
    unsplit: float  # all activations, which the step needs without segments
    largest_split: float  # the activations of the largest segment that runs in micro-batches
    item_size: int
    peak_layer_name: str

    @classmethod
    def combine(cls, calls: Sequence["SegmentMemory"], split_counts: Sequence[float]) -> "SegmentMemory":
        """Return the memory of a step that makes these `calls`, and others whose activations are `split_counts`."""
        largest_call = max(calls, key=lambda call: call.peak - call.retained)
        retained = sum(call.retained for call in calls)
        return largest_call._replace(
            peak=retained - largest_call.retained + largest_call.peak,
            retained=retained,
            unsplit=sum(call.unsplit for call in calls) + sum(split_counts),
            largest_split=max([*split_counts, *(call.largest_split for call in calls)]),
        )

    def estimate_full_batch_bytes(self, batch_size: int, estimate_unsplit_bytes: Callable[[int], float]) -> float:
        """Return the bytes that do not depend on the micro-batch size.

        `estimate_unsplit_bytes` takes a sample count. It includes what the framework needs beyond the tensors.
        """
        equivalent_sample_count = round(batch_size * self.peak / max(self.unsplit, 1))
        return max(estimate_unsplit_bytes(equivalent_sample_count), self.peak * self.item_size * batch_size)

    @property
    def split_fraction(self) -> float:
        return self.largest_split / max(self.unsplit, 1)


class SegmentPlan(NamedTuple):
    schedule: Schedule
    full_batch_layers: Tuple[str, ...]  # the names of those that cannot run in micro-batches
    memory: SegmentMemory
    has_micro_batch_norm: bool  # a BatchNormalization layer trains inside a segment that is split
    has_full_batch_norm: bool  # one trains outside those segments
    rng_states: List[Variable]
    assigned_variables: List[Variable]  # the other variables that the forward pass changes
    training_batch_norms: List[Layer]
    uses_host_random: bool
    constants: List[Tensor]  # the arguments of graph nodes that are the same tensor in every call
    option_owners: List[object]  # for `OptionSnapshot`

    def get_constant_ids(self) -> Set[int]:
        return set(map(id, self.constants))
