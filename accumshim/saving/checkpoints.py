"""Adds an accumulator's variables to a checkpoint, because a `tf.train.Saver` rejects one that lacks a variable.

TensorFlow is imported inside the functions, so that importing accumshim does not import it.
"""

import os
from typing import TYPE_CHECKING, Dict, List, Optional, Union

import numpy as np

from ..backends.common.updater import BUFFER_PREFIX
from ..framework_types import Array, Variable

if TYPE_CHECKING:
    from ..backends.session.graph_state import SessionGraphState

_COPY_SUFFIX = "-accumshim"


def adopt_checkpoint(path: Union[str, "os.PathLike[str]"], optimizer: object) -> Optional[str]:
    """Make a Saver's checkpoint of a run without accumulation restorable in a graph with accumulation.

    If the checkpoint lacks the accumulator's variables, a copy with no pending micro-batches is written to the same
    directory. If the original was the latest checkpoint there, the copy becomes the latest.

    Example:
        saver.restore(session, adopt_checkpoint("run/model.ckpt-500", optimizer))

    Args:
        path: A checkpoint prefix, or a directory such as an Estimator's `model_dir` for its latest checkpoint.
        optimizer: An accumulator whose `minimize` has been called in a TF1 graph.

    Returns:
        The prefix of the checkpoint to restore, or None if the directory has no checkpoint.

    Raises:
        FileNotFoundError: If `path` is neither a checkpoint nor a directory.
        ValueError: If `optimizer` has not been used in a TF1 graph, if the checkpoint is from another optimizer or
            model, or if it has pending micro-batches for which the graph has different variables or none.
    """
    from ..backends.session.restoring import get_checkpoint_key, validate_cycles
    from ..ops.tensorflow.compat import v1

    graph_state = optimizer._get_trained_graph_state() if hasattr(optimizer, "_get_trained_graph_state") else None
    if graph_state is None:
        raise ValueError(
            "`adopt_checkpoint` needs an accumulator whose `minimize` has been called in a TF1 graph. "
            f"Received: optimizer={optimizer!r}."
        )
    checkpoint_path = _find_checkpoint(os.fspath(path))
    if checkpoint_path is None:
        return None

    reader = v1.train.NewCheckpointReader(checkpoint_path)
    saved_keys = reader.get_variable_to_shape_map()
    keys_by_id = {id(variable): get_checkpoint_key(variable) for variable in graph_state.variables}
    validate_cycles(graph_state, reader, keys_by_id)
    missing_variables = [
        variable for variable in graph_state.variables if get_checkpoint_key(variable) not in saved_keys
    ]
    if not missing_variables:
        return checkpoint_path

    values = {key: reader.get_tensor(key) for key in saved_keys}
    values.update(_create_missing_values(missing_variables, values, graph_state))
    copy_path = checkpoint_path + _COPY_SUFFIX
    _write_checkpoint(copy_path, values)
    _replace_latest_checkpoint(checkpoint_path, copy_path)
    return copy_path


def _find_checkpoint(path: str) -> Optional[str]:
    from ..ops.tensorflow.compat import v1

    if v1.gfile.Exists(path + ".index"):
        return path
    if not v1.gfile.IsDirectory(path):
        raise FileNotFoundError(f"`path` is neither a checkpoint nor a directory. Received: path={path!r}.")
    latest_path = v1.train.latest_checkpoint(path)
    return None if latest_path is None else str(latest_path)


def _create_missing_values(
    missing_variables: List[Variable], saved_values: Dict[str, Array], graph_state: "SessionGraphState"
) -> Dict[str, Array]:
    """Return a value for each variable that the checkpoint lacks, by its checkpoint key."""
    from ..backends.session.restoring import get_checkpoint_key
    from ..ops.tensorflow.compat import v1

    iterations = graph_state.inner_optimizer.iterations
    hyperparameter_ids = {id(variable) for variable in graph_state.settings}
    session_config = v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    values: Dict[str, Array] = {}
    with v1.Session(graph=graph_state.graph, config=session_config) as session:
        for variable in missing_variables:
            key = get_checkpoint_key(variable)
            dtype = variable.dtype.base_dtype.name
            is_buffer = BUFFER_PREFIX in key
            if variable is iterations:
                values[key] = np.asarray(saved_values.get(v1.GraphKeys.GLOBAL_STEP, 0), dtype)
            elif id(variable) in hyperparameter_ids or (is_buffer and _is_scalar(variable)):
                session.run(variable.initializer)
                values[key] = session.run(variable)
            elif is_buffer:
                values[key] = np.zeros(_get_saved_shape(variable), dtype)
            else:
                values[key] = _find_renamed_scalar(variable, key, saved_values)

    scales_momentum = getattr(graph_state.inner_optimizer, "scales_momentum", False)
    if scales_momentum and get_checkpoint_key(iterations) in values:  # tf.train saves no `iterations`
        raise ValueError(
            "SGDAccumulate stores its momentum multiplied by the learning rate, and tf.train does not. To resume from "
            "this checkpoint, use accumulate(tf.train.MomentumOptimizer(...), accum_iters)."
        )
    return values


def _is_scalar(variable: Variable) -> bool:
    return not variable.shape.as_list()


def _get_saved_shape(variable: Variable) -> List[int]:
    """Return the shape in a checkpoint, where all partitions of a variable are saved as one tensor."""
    slice_info = getattr(variable, "_save_slice_info", None)
    return list(variable.shape.as_list() if slice_info is None else slice_info.full_shape)


def _find_renamed_scalar(variable: Variable, key: str, saved_values: Dict[str, Array]) -> Array:
    """Return the saved value of an inner optimizer's scalar, such as Adam's `beta1_power`, from any name scope.

    Such a variable is named after the scope in which the script called `minimize`.
    """
    base_name = key.rpartition("/")[2]
    matching_keys = [saved_key for saved_key in saved_values if saved_key.rpartition("/")[2] == base_name]
    if len(matching_keys) == 1 and _is_scalar(variable):
        return saved_values[matching_keys[0]]
    raise ValueError(
        f"The checkpoint has no `{key}`, so it comes from another optimizer or model. Pass the optimizer that it was "
        "trained with to `accumulate`."
    )


def _write_checkpoint(path: str, values: Dict[str, Array]) -> None:
    from ..ops.tensorflow.compat import get_raw_op, v1

    arrays = [np.asarray(value, object if isinstance(value, bytes) else None) for value in values.values()]
    with v1.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"GPU": 0})) as session:
        placeholders = [v1.placeholder(v1.as_dtype(array.dtype)) for array in arrays]
        save_op = get_raw_op("SaveV2")(
            prefix=path, tensor_names=list(values), shape_and_slices=[""] * len(arrays), tensors=placeholders
        )
        session.run(save_op, dict(zip(placeholders, arrays)))


def _replace_latest_checkpoint(original_path: str, copy_path: str) -> None:
    """Record `copy_path` as the latest checkpoint of its directory, if `original_path` is the latest now."""
    from ..ops.tensorflow.compat import v1

    directory = os.path.dirname(copy_path)
    old_state = v1.train.get_checkpoint_state(directory)
    if not old_state or os.path.basename(old_state.model_checkpoint_path) != os.path.basename(original_path):
        return
    # With relative paths, the directory can still be moved.
    paths = [os.path.relpath(path, directory) for path in [*old_state.all_model_checkpoint_paths, copy_path]]
    new_state = type(old_state)(model_checkpoint_path=paths[-1], all_model_checkpoint_paths=paths)
    temporary_path = os.path.join(directory, "checkpoint.new")
    with v1.gfile.GFile(temporary_path, "w") as file:
        file.write(str(new_state))
    v1.gfile.Rename(temporary_path, os.path.join(directory, "checkpoint"), overwrite=True)
