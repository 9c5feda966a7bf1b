"""Makes a `tf.train.Saver` restore all of an incomplete accumulation cycle, or raise.

A Saver ignores the keys of a checkpoint that it has no variable for, and has no hook for validation.
"""

import functools
import re
from typing import Callable, Dict, Set

import tensorflow as tf

from ...core.counter import decode_pending
from ...framework_types import FrameworkObject, Session, Variable
from ...ops.tensorflow.compat import v1
from ...utils.model_inspection import iterate_leaves
from ...utils.patching import patch_permanently
from ..common.updater import COUNTER_NAME
from .graph_state import SessionGraphState

_COUNTER_KEY_PATTERN = re.compile(COUNTER_NAME + r"(_window\d+)?(_\d+)?$")
_GRAPH_STATES_COLLECTION = ("accumshim_graph_states",)  # a MetaGraph omits a collection whose key is not a string


def get_checkpoint_key(variable: Variable) -> str:
    slice_info = getattr(variable, "_save_slice_info", None)  # the partitions of a variable share one key
    return str(variable.op.name if slice_info is None else slice_info.full_name)


def enable_restore_validation(graph_state: SessionGraphState) -> None:
    """Make every Saver validate what it restores into this graph, which may outlive the accumulator."""
    graph_state.graph.add_to_collection(_GRAPH_STATES_COLLECTION, graph_state)
    _patch_saver()


def validate_cycles(graph_state: SessionGraphState, reader: FrameworkObject, keys_by_id: Dict[int, str]) -> None:
    """Check that each incomplete cycle in a checkpoint would be restored completely.

    Args:
        graph_state: What one accumulator has built in the graph.
        reader: The checkpoint's reader.
        keys_by_id: The checkpoint key of each variable that will be restored, by the variable's id.

    Raises:
        ValueError: If the checkpoint has pending micro-batches, and one of their buffers would not be restored.
    """
    saved_keys: Set[str] = set(reader.get_variable_to_shape_map())
    pending_by_key = {
        key: decode_pending(reader.get_tensor(key)) for key in saved_keys if _COUNTER_KEY_PATTERN.search(key)
    }
    graph_keys = {get_checkpoint_key(variable) for variable in graph_state.graph.get_collection("variables")}
    unmatched_pending = max((pending for key, pending in pending_by_key.items() if key not in graph_keys), default=0)

    for train_op_state in graph_state.train_op_states:
        cycle_variables = train_op_state.cycle.variables
        if not cycle_variables:
            if unmatched_pending:
                raise ValueError(
                    f"The checkpoint has {unmatched_pending} pending micro-batches, but this graph was built with "
                    "accum_iters=1 and has no variables for their gradients. Create the optimizer with accum_iters=2 "
                    "or more, and set `optimizer.accum_iters = 1` after the restore."
                )
            continue

        counter = train_op_state.cycle.counter.variable
        counter_key = keys_by_id.get(id(counter), get_checkpoint_key(counter))
        pending = pending_by_key.get(counter_key, unmatched_pending)
        missing_variables = [variable for variable in cycle_variables if keys_by_id.get(id(variable)) not in saved_keys]
        if pending and missing_variables:
            raise ValueError(
                f"The checkpoint has {pending} pending micro-batches, but `{get_checkpoint_key(missing_variables[0])}` "
                "would not be restored with them: the checkpoint or the Saver's `var_list` lacks it. To change the "
                "graph, first restore the checkpoint into the one that saved it, call `flush()`, and save again."
            )


@functools.lru_cache(maxsize=None)
def _patch_saver() -> None:
    patch_permanently(v1.train.Saver, "restore", _validate_and_restore)


def _validate_and_restore(
    restore: Callable[[FrameworkObject, Session, object], object],
    saver: FrameworkObject,
    sess: Session,  # `Saver.restore` may be called with these keywords
    save_path: object,
) -> object:
    graph_states = sess.graph.get_collection(_GRAPH_STATES_COLLECTION) if hasattr(sess, "graph") else []
    if graph_states and save_path is not None:
        checkpoint_prefix = tf.compat.as_str_any(save_path)
        if v1.gfile.Exists(checkpoint_prefix + ".index"):
            reader = v1.train.NewCheckpointReader(checkpoint_prefix)
            keys_by_id = _get_restored_keys(saver)
            for graph_state in graph_states:
                # A Saver for only the model's weights restores no part of a cycle.
                if any(id(variable) in keys_by_id for variable in graph_state.variables):
                    validate_cycles(graph_state, reader, keys_by_id)
    return restore(saver, sess, save_path)


def _get_restored_keys(saver: FrameworkObject) -> Dict[int, str]:
    """Return the checkpoint key of each variable that `saver` restores, by its id. There is no public accessor."""
    variables = saver._var_list or []
    if isinstance(variables, dict):
        return {id(variable): key for key, value in variables.items() for variable in iterate_leaves(value)}
    return {id(variable): get_checkpoint_key(variable) for variable in variables if hasattr(variable, "initializer")}
