"""Makes random ops repeatable. The state of TensorFlow's ordinary random ops cannot be saved and restored."""

import functools
import inspect
import itertools
from typing import Any, Callable, ContextManager, Dict, Hashable, List, Optional, Set

import tensorflow as tf
from tensorflow.python.ops import gen_random_ops  # all stateful functions in tf.random call this module

from ....framework_types import Graph, Tensor
from ....ops.tensorflow import strategies
from ....ops.tensorflow.compat import v1
from ....utils.patching import patch_functions

RandomOp = Callable[..., Tensor]

# The stateless equivalent of each stateful op. The parameters after `seed` have the names of the stateful op's.
_STATELESS_OPS: Dict[str, RandomOp] = {
    "random_uniform": lambda seed, shape, dtype: tf.random.stateless_uniform(shape, seed, dtype=dtype),
    "random_standard_normal": lambda seed, shape, dtype: tf.random.stateless_normal(shape, seed, dtype=dtype),
    "truncated_normal": lambda seed, shape, dtype: tf.random.stateless_truncated_normal(shape, seed, dtype=dtype),
    "random_uniform_int": lambda seed, shape, minval, maxval: tf.random.stateless_uniform(
        shape, seed, minval, maxval, minval.dtype
    ),
    "multinomial": lambda seed, logits, num_samples, output_dtype: tf.random.stateless_categorical(
        logits, num_samples, seed, output_dtype or tf.int64
    ),
    "random_shuffle": lambda seed, value: tf.gather(
        value, tf.argsort(tf.random.stateless_uniform(tf.shape(value)[:1], seed))
    ),
}


def create_key() -> Tensor:
    """Return a random key of shape (2,), which differs between replicas."""
    try:
        key = tf.cast(tf.random.uniform([2], maxval=2**30, dtype=tf.int32), tf.int64)
    except RuntimeError:  # op determinism is enabled and no seed is set, so the model can have no such op either
        key = tf.zeros([2], tf.int64)
    replica_id = 0
    if strategies.get_replica_count() > 1:
        replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
    return fold_in(key, replica_id)


def fold_in(key: Tensor, number: Tensor) -> Tensor:
    """Derive a different key for each `number`. The result has 31 bits, which is the most that XLA accepts."""
    return (key * 1000003 + tf.cast(number, tf.int64)) % (2**31 - 1)


def use_stateless_random(key: Tensor, used_generators: Optional[Set[Hashable]] = None) -> ContextManager[object]:
    """Replace the stateful random ops inside the block, so that the same code and `key` give the same numbers.

    Args:
        key: A key from `create_key` or `fold_in`.
        used_generators: If given, each stateful op that is replaced is added to this set.
    """
    key_graph = _get_current_graph()
    call_numbers = itertools.count()

    def call_stateless_op(stateless_op: RandomOp, stateful_op: RandomOp, *args: Any, **kwargs: Any) -> Tensor:
        loop_counters = _get_loop_counters(key_graph)
        if loop_counters is None:  # the caller is an initializer, or a tf.function whose trace outlives this key
            return stateful_op(*args, **kwargs)
        if used_generators is not None:
            used_generators.add(stateful_op)
        seed = functools.reduce(fold_in, [next(call_numbers), *loop_counters], key)
        bound_arguments = inspect.signature(stateful_op).bind(*args, **kwargs)
        bound_arguments.apply_defaults()
        parameter_names = list(inspect.signature(stateless_op).parameters)[1:]
        arguments = [bound_arguments.arguments.get(name) for name in parameter_names]
        return stateless_op(tf.cast(seed, tf.int32), *arguments)

    patches = {name: functools.partial(call_stateless_op, op) for name, op in _STATELESS_OPS.items()}
    return patch_functions(gen_random_ops, **patches)


def _get_current_graph() -> Optional[Graph]:
    return None if tf.executing_eagerly() else v1.get_default_graph()


def _get_loop_counters(outer_graph: Optional[Graph]) -> Optional[List[Tensor]]:
    """Return the iteration counters of the loops between the current graph and `outer_graph`.

    Returns None unless the current graph is `outer_graph`, or is nested in it through loops and conditionals only.
    """
    loop_counters = []
    graph = _get_current_graph()
    while graph is not outer_graph:
        if graph is None or not _is_control_flow_graph(graph):
            return None
        if type(graph).__name__.startswith("While"):
            loop_counters.append(graph.get_operations()[0].outputs[0])  # a loop's first input is its counter
        graph = graph.outer_graph
    return loop_counters


def _is_control_flow_graph(graph: Graph) -> bool:
    has_control_flow_class = type(graph).__name__.startswith(("While", "Cond"))
    return bool(getattr(graph, "is_control_flow_graph", has_control_flow_class))  # the attribute is new in TF 2.4
