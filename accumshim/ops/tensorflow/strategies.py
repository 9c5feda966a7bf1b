"""Supports `tf.distribute`: validates the strategy, synchronizes its replicas, and gives each its own buffers."""

import contextlib
from typing import Any, Callable, Hashable, Iterator, List, Optional, Sequence

import tensorflow as tf

from ...detection import is_in_session_graph
from ...framework_types import SideEffects, Strategy, Structure, Tensor, Variable
from ...utils.patching import propagate_patches
from .compat import init_scope, unwrap_variable

# Calls an action on every local replica, with that replica's value, and returns the results.
RunOnReplicas = Callable[[Callable[[Structure], SideEffects]], SideEffects]

# The strategies that can give each replica its own copy of a variable. They are identified by the class of
# `strategy.extended`, which all versions and aliases of a strategy share.
_SUPPORTED_EXTENDED_CLASSES = (
    "_DefaultDistributionExtended",
    "OneDeviceExtended",
    "MirroredExtended",
    "CollectiveAllReduceExtended",
    "TPUExtended",
)


def has_strategy() -> bool:
    return hasattr(getattr(tf, "distribute", None), "has_strategy") and bool(tf.distribute.has_strategy())


def is_tpu_strategy(strategy: Strategy) -> bool:
    """Its `run` works only inside a `tf.function`."""
    return type(strategy.extended).__name__ == "TPUExtended"


def get_replica_count() -> int:
    """Return the number of replicas on all workers."""
    return int(tf.distribute.get_strategy().num_replicas_in_sync) if has_strategy() else 1


def get_local_replica_count(strategy: Strategy) -> int:
    """Return the number of replicas on this worker."""
    return len(strategy.extended.worker_devices) if strategy.num_replicas_in_sync > 1 else 1


def get_replica_key() -> Optional[Hashable]:
    """Identify the current replica. MirroredStrategy starts new threads for it inside each `merge_call`."""
    context = tf.distribute.get_replica_context() if has_strategy() else None
    if context is None:
        return None
    replica_id = tf.get_static_value(context.replica_id_in_sync_group)
    if replica_id is not None:
        replica_id = int(replica_id)
    return id(context.strategy.extended), replica_id


def sum_over_replicas(values: List[Tensor]) -> List[Tensor]:
    if get_replica_count() == 1:
        return values
    sums = list(values)
    # NCCL packs the tensors of one all-reduce into one.
    for dtype in dict.fromkeys(value.dtype for value in values):
        indices = [index for index, value in enumerate(values) if value.dtype == dtype]
        group = [values[index] for index in indices]
        group_sums = tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, group)
        for index, value in zip(indices, group_sums):
            sums[index] = value
    return sums


def average_over_replicas(value: Tensor) -> Tensor:
    return sum_over_replicas([value])[0] / get_replica_count()


def validate_strategy(variables: Sequence[Variable] = ()) -> None:
    """Raise a ValueError if replicas or workers would share one copy of the buffers for these model variables."""
    description = _describe_unsupported_strategy(variables)
    if description is not None:
        raise ValueError(
            f"accumshim cannot accumulate with {description}: each replica needs its own gradient buffers. Use "
            "MirroredStrategy, MultiWorkerMirroredStrategy, OneDeviceStrategy or TPUStrategy, with eager execution "
            "enabled."
        )


def _describe_unsupported_strategy(variables: Sequence[Variable]) -> Optional[str]:
    if has_strategy():
        strategy = tf.distribute.get_strategy()
        extended_class_name = type(strategy.extended).__name__
        if extended_class_name not in _SUPPORTED_EXTENDED_CLASSES:
            return type(strategy).__name__
        if is_in_session_graph() and extended_class_name != "TPUExtended":
            return f"{type(strategy).__name__} in a TF1 graph or an Estimator"
    if any("/job:ps" in getattr(unwrap_variable(variable), "device", "") for variable in variables):
        return "parameter servers"
    return None


def requires_merge_call() -> bool:
    """Return whether a conditional must be built in cross-replica context, because its branch may call `merge_call`."""
    if not has_strategy():
        return False
    # LossScaleOptimizer calls the same private method. It returns False under XLA on GPUs.
    extended = tf.distribute.get_strategy().extended
    return not hasattr(extended, "_use_merge_call") or bool(extended._use_merge_call())


def merge_replicas(
    local_value: Structure, merge_function: Callable[[List[Structure], RunOnReplicas], SideEffects]
) -> SideEffects:
    """Wait for all local replicas, and then call `merge_function` once.

    Args:
        local_value: This replica's value.
        merge_function: Takes every replica's `local_value`, and a function that runs an action on each replica.

    Returns:
        The result of `merge_function`.
    """

    def merge(strategy: Strategy, per_replica_value: Structure) -> SideEffects:
        def run_on_replicas(action: Callable[[Structure], SideEffects]) -> SideEffects:
            results = strategy.extended.call_for_each_replica(propagate_patches(action), args=(per_replica_value,))
            return strategy.experimental_local_results(results)

        return merge_function(list(strategy.experimental_local_results(per_replica_value)), run_on_replicas)

    return tf.distribute.get_replica_context().merge_call(propagate_patches(merge), args=(local_value,))


@contextlib.contextmanager
def buffer_creation_scope(
    shape: Sequence[int],
    dtype: str,
    is_summed: bool,
    model_variable: Optional[Variable],
    initial_value: float,
    on_create: Optional[Callable[[Variable], None]] = None,
) -> Iterator[None]:
    """Turn the variable that is created inside, by any optimizer method, into a buffer that is local to each replica.

    Args:
        shape: The buffer's shape.
        dtype: The buffer's dtype.
        is_summed: Whether the buffer's saved value is the sum over the replicas, or else the first replica's value.
        model_variable: The variable on whose device the buffer is placed, if any.
        initial_value: The value of each element.
        on_create: If there are several replicas, this is called with the buffer before a checkpoint can restore it.

    Raises:
        ValueError: If the current strategy is not supported.
    """

    def create_variable(next_creator: Callable[..., Variable], **kwargs: Any) -> Variable:
        # This also discards an initial value that comes from a checkpoint, which every replica would get in full.
        # The ordinary restore that follows divides it among the replicas.
        kwargs["initial_value"] = lambda: tf.fill(shape, tf.constant(initial_value, dtype))
        kwargs["dtype"] = tf.as_dtype(dtype)
        kwargs["shape"] = None
        if has_strategy():
            kwargs["synchronization"] = tf.VariableSynchronization.ON_READ
            kwargs["aggregation"] = tf.VariableAggregation["SUM" if is_summed else "ONLY_FIRST_REPLICA"]
        buffer = next_creator(**kwargs)
        if on_create is not None and get_replica_count() > 1:
            on_create(buffer)
        return buffer

    validate_strategy([model_variable])
    device = "" if model_variable is None or has_strategy() else unwrap_variable(model_variable).device
    with init_scope(), tf.device(device), tf.variable_creator_scope(create_variable):
        yield
