"""The free memory of the accelerators on which TensorFlow runs a model."""

import collections
import re
from typing import Dict, Iterable, Optional, Sequence, Set

import tensorflow as tf
from tensorflow.python.client import device_lib  # in eager execution, no public API reports a device's memory limit
from tensorflow.python.eager import context

from ....framework_types import Session, Variable
from ....ops.tensorflow.compat import unwrap_variable

# TensorFlow does not report the memory of a remote TPU. This is that of a TPU v2 core, the smallest.
_TPU_CORE_BYTES = 8 * 2**30


def get_free_gpu_memory(variables: Sequence[Variable]) -> Optional[int]:
    """Return the free bytes on the fullest GPU that holds one of `variables`, or None if they use the host's memory."""
    used_bytes = _count_bytes_by_device(variables)
    gpu_names = _find_gpu_names(used_bytes)
    if not gpu_names:
        return None
    # Without this config, it would allocate memory on the hidden GPUs too, and ignore virtual devices.
    devices = device_lib.list_local_devices(context.context().config)
    limits = _select_limits({device.name: device.memory_limit for device in devices}, gpu_names)
    get_memory_info = getattr(tf.config.experimental, "get_memory_info", None)  # from TF 2.5 on
    if get_memory_info is not None:
        used_bytes = {name: int(get_memory_info(name)["current"]) for name in limits}
    return min((limit - used_bytes[name] for name, limit in limits.items()), default=None)


def get_free_session_memory(variables: Sequence[Variable], session: Session) -> Optional[int]:
    """Like `get_free_gpu_memory`, for a TF1 graph. An op without a device runs on the first GPU."""
    gpu_names = _find_gpu_names(["GPU:0", *(op.device for op in session.graph.get_operations())])
    limits = _select_limits({device.name: device.memory_limit_bytes for device in session.list_devices()}, gpu_names)
    return min(limits.values()) - sum(map(_count_bytes, variables)) if limits else None


def get_free_tpu_memory(variables: Sequence[Variable]) -> int:
    """Each core holds a copy of all `variables`."""
    return _TPU_CORE_BYTES - sum(map(_count_bytes, variables))


def _get_short_name(device_name: str) -> str:
    """Return a name such as "GPU:0". XLA_GPU and other types keep their prefix."""
    match = re.search(r"(\w+):(\d+)$", device_name)
    return match.group(0).upper() if match else ""


def _find_gpu_names(device_names: Iterable[str]) -> Set[str]:
    return {name for name in map(_get_short_name, set(device_names)) if name.startswith("GPU:")}


def _select_limits(limits_by_device: Dict[str, int], gpu_names: Set[str]) -> Dict[str, int]:
    """A limit of 0 is that of Apple's Metal, whose GPU shares the host's memory."""
    limits = {_get_short_name(name): int(limit) for name, limit in limits_by_device.items()}
    return {name: limit for name, limit in limits.items() if name in gpu_names and limit > 0}


def _count_bytes(variable: Variable) -> int:
    variable = unwrap_variable(variable)
    return int((variable.shape.num_elements() or 0) * variable.dtype.size)


def _count_bytes_by_device(variables: Sequence[Variable]) -> Dict[str, int]:
    used_bytes: Dict[str, int] = collections.defaultdict(int)
    for variable in map(unwrap_variable, variables):
        is_distributed = isinstance(variable, getattr(tf.distribute, "DistributedValues", ()))
        for replica_variable in variable.values if is_distributed else [variable]:
            used_bytes[_get_short_name(replica_variable.device)] += _count_bytes(replica_variable)
    return used_bytes
