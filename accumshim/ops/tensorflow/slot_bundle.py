"""Passes all of an optimizer's slots to Keras' compiled step as one argument: a tensor of their resource handles.

Every call of a `tf.function` has an overhead for each variable that it captures, although only one call in an
accumulation cycle uses the slots. This is only an optimization, so if a private TensorFlow API that it needs is
missing, the slots are passed individually.
"""

import contextlib
import functools
from typing import Callable, Optional, Sequence, Set

import tensorflow as tf

from ...core.interfaces import Action
from ...framework_types import Operation, SideEffects, Tensor, Variable
from ...utils.patching import patch_attributes
from . import compat, strategies, tracing

CopyHandleData = Callable[[Tensor, Tensor], None]
ResourceResolver = Callable[[Operation, Set[Tensor], Set[Tensor]], bool]

# A SavedModel cannot contain a bundle, so only Keras' training functions, which are never exported, get one.
_TRAIN_FUNCTION_NAMES = ("train_function", "one_step_on_data")


def bundle_slots(
    update: Action, get_bundled_slots: Callable[[], Sequence[Variable]], buffers: Sequence[Variable]
) -> Action:
    """Wrap `update` so that it accesses the slots through a bundle.

    Args:
        update: The branch of a conditional that applies the update.
        get_bundled_slots: Returns the optimizer's variables that may be bundled. It returns none outside Keras'
            training loop, where a user's function may have the same name as a training function.
        buffers: Variables that every step uses. Like scalars, they are not bundled.

    Returns:
        The wrapped action, or `update` itself if bundling is not possible.
    """
    if tracing.get_function_name() not in _TRAIN_FUNCTION_NAMES:
        return update
    if tracing.is_in_xla() or strategies.has_strategy() or not tracing.is_running_on_cpu():
        return update
    variables = list(get_bundled_slots())
    buffer_ids = {id(buffer) for buffer in buffers}
    slots = [
        compat.unwrap_variable(variable)
        for variable in variables
        if len(variable.shape) > 0 and id(variable) not in buffer_ids
    ]
    if not slots:
        return update
    copy_handle_data = _enable_bundles()
    if copy_handle_data is None or not compat.are_on_one_device(variables):
        return update
    has_replaceable_handles = all(vars(slot).get("_handle") is slot.handle for slot in slots)
    if not has_replaceable_handles:
        return update

    with compat.init_scope():
        handles = [slot.handle for slot in slots]
        bundle = tf.stack(handles)
    bundle.accumshim_handles = handles

    def update_with_bundle() -> SideEffects:
        with tf.device(handles[0].device):  # the fused kernels check the device of each slot
            unstacked_handles = tf.unstack(bundle)
        with contextlib.ExitStack() as stack:
            for slot, unstacked_handle in zip(slots, unstacked_handles):
                copy_handle_data(slot.handle, unstacked_handle)
                stack.enter_context(patch_attributes(slot, _handle=unstacked_handle))
            return update()

    return update_with_bundle


def _enable_bundles() -> Optional[CopyHandleData]:
    """Register the resolver, and return TensorFlow's `copy_handle_data`. Return None if either API is missing."""
    try:  # no public API sets the shape and dtype behind a handle, or declares that handles are aliases
        from tensorflow.python.framework.auto_control_deps import register_acd_resource_resolver
        from tensorflow.python.ops.handle_data_util import copy_handle_data
    except ImportError:
        return None
    _register_resolver_once(register_acd_resource_resolver)
    function: CopyHandleData = copy_handle_data
    return function


@functools.lru_cache(maxsize=None)
def _register_resolver_once(register: Callable[[ResourceResolver], object]) -> None:
    with contextlib.suppress(KeyError):  # another thread has already registered it
        register(_resolve_accumshim_bundles)


def _resolve_accumshim_bundles(op: Operation, reads: Set[Tensor], writes: Set[Tensor]) -> bool:
    """Count a write to a bundle as a write to its slots, so that a metric or a loss reads them in program order.

    TensorFlow registers this function under its name, which must therefore be unique.

    Returns:
        Whether any handle was added to `writes`.
    """
    if not any(handle.shape.rank for handle in writes):  # a variable's handle is a scalar, and a bundle is not
        return False
    original_write_count = len(writes)
    captures = list(getattr(op.graph, "captures", ()))
    placeholders = {id(external_tensor): placeholder for external_tensor, placeholder in captures}
    for external_tensor, placeholder in captures:
        if placeholder in writes:
            handles = getattr(external_tensor, "accumshim_handles", ())
            writes.update(placeholders[id(handle)] for handle in handles if id(handle) in placeholders)
    return len(writes) > original_write_count
