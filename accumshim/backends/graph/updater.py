"""The updater for graph-mode optimizers, whose `get_updates` has to run inside a conditional and on given gradients."""

import contextlib
import inspect
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence

import tensorflow as tf

from ...framework_types import Optimizer, Shape, SideEffects, Tensor, Variable
from ...ops.tensorflow import compat, deferred_matmul, strategies, tracing
from ...ops.tensorflow.buffer_ops import TensorFlowBufferOps
from ...ops.tensorflow.fused_kernels import FusedAdam, FusedKernel, FusedSGD, has_fused_kernels
from ...utils.patching import patch_attributes, patch_functions
from ..common.tensorflow_updater import TensorFlowUpdater
from ..common.updater import BUFFER_PREFIX, UpdaterConfig, decay_learning_rate
from .ordering import IterationSnapshots, order_variable_reads


class GraphUpdater(TensorFlowUpdater):
    """The updater of one training function. As without accumshim, the next function starts with new slots.

    Attributes:
        weights: The inner optimizer's variables, once `apply` has created them.
    """

    has_sparse_updates = False  # these optimizers make every gradient dense

    def __init__(self, config: UpdaterConfig) -> None:
        self._backend = config.keras.module.backend
        super().__init__(config)
        self.weights: List[Variable] = []
        self._slots: List[Variable] = []
        self._buffer_count = 0
        self._initial_attributes: Optional[Dict[str, object]] = None

    def create_buffer(
        self, name: str, shape: Shape, dtype: str, variable: Optional[Variable], initial_value: float = 0.0
    ) -> Variable:
        strategies.validate_strategy([variable])
        self._buffer_count += 1  # an .h5 file needs unique names, which TF2 does not generate
        unique_name = f"{BUFFER_PREFIX}{name}_{self._buffer_count}"
        with compat.init_scope():
            if initial_value:
                return self._backend.variable(initial_value, dtype, unique_name)
            return self._backend.zeros(shape, dtype, unique_name)

    def compute_gradients(self, loss: Tensor, variables: Sequence[Variable]) -> List[Tensor]:
        """Return the unclipped gradients of `loss`."""
        gradients: List[Tensor] = self._backend.gradients(loss, variables)
        if any(gradient is None for gradient in gradients):
            self.inner_optimizer.get_gradients(loss, variables)  # raises Keras' own error
        deferred_matmul.allow_deferring(gradients)
        return gradients

    def _create_buffer_ops(self) -> TensorFlowBufferOps:
        return TensorFlowBufferOps(self._backend.switch)

    def _apply_update(self, gradients: List[Tensor], variables: List[Variable], **options: Any) -> SideEffects:
        gradients = self._apply_global_clipnorm([tf.convert_to_tensor(gradient) for gradient in gradients])
        is_fused = self.can_use_fused_kernel("Adam", "SGD") and all(map(self._is_fusable, variables))
        snapshots = IterationSnapshots()
        with contextlib.ExitStack() as stack:
            optimizer = stack.enter_context(snapshots.substitute_iterations(self._get_unused_optimizer()))
            stack.enter_context(self._patch_backend(gradients, variables))
            stack.enter_context(patch_attributes(optimizer, weights=[], updates=[]))
            stack.enter_context(order_variable_reads(variables))
            if is_fused:
                updates = self._get_fused_updates(optimizer, variables)
            else:
                # Without a loss, an optimizer that bypasses `K.gradients` fails, and cannot use just one micro-batch.
                updates = optimizer.get_updates(loss=None, params=variables, **options)
            self.weights = [snapshots.resolve_variable(weight) for weight in optimizer.weights]

        update_ops = [update for update in updates if not isinstance(update, tuple)]
        assignments = [update for update in updates if isinstance(update, tuple)] + snapshots.get_assignments()
        with tracing.control_dependencies(update_ops):
            return update_ops + [compat.v1.assign(*assignment) for assignment in assignments]

    def _get_unused_optimizer(self) -> Optimizer:
        """Return the optimizer as it was before its first `get_updates`.

        A flush calls `get_updates` again, and must not find the tensors that the first call stored on the optimizer.
        """
        if self._initial_attributes is None:
            self._initial_attributes = dict(vars(self.subclass_optimizer))
            return self.subclass_optimizer
        optimizer = object.__new__(type(self.subclass_optimizer))
        vars(optimizer).update(self._initial_attributes)
        return optimizer

    @contextlib.contextmanager
    def _patch_backend(self, gradients: List[Tensor], variables: List[Variable]) -> Iterator[None]:
        """Make Keras' backend return `gradients`, and create and read variables outside the conditional."""
        gradients_by_id = {id(variable): gradient for variable, gradient in zip(variables, gradients)}

        def get_gradients(original: object, loss: Tensor, variables: Sequence[Variable]) -> List[Tensor]:
            return [gradients_by_id[id(variable)] for variable in variables]

        get_or_create_slot = _SlotFactory(self._slots).get_or_create_slot
        wrappers: Dict[str, Callable[..., object]] = {
            "zeros": get_or_create_slot,
            "ones": get_or_create_slot,
            "variable": get_or_create_slot,
            "get_value": _call_in_init_scope,
            "batch_get_value": _call_in_init_scope,
            "eval": _call_in_init_scope,
            "gradients": get_gradients,
        }
        # `tf.keras.backend` is a copy of the module that tf.keras' own optimizers call.
        modules = {self._backend, inspect.getmodule(self._backend.gradients)} - {None}
        with contextlib.ExitStack() as stack:
            for module in modules:
                stack.enter_context(patch_functions(module, **wrappers))
            yield

    def _is_fusable(self, variable: Variable) -> bool:
        if not has_fused_kernels(variable):
            return False
        return compat.is_reference_variable(variable) == compat.is_reference_variable(self.inner_optimizer.lr)

    def _get_fused_updates(self, optimizer: Optimizer, variables: List[Variable]) -> List[SideEffects]:
        """Do what `get_updates` of Keras' Adam or SGD does, with one kernel for each variable."""
        gradients = optimizer.get_gradients(None, variables)
        learning_rate = optimizer.lr
        if optimizer.initial_decay > 0:
            iterations = tf.cast(optimizer.iterations, optimizer.decay.dtype.base_dtype)
            learning_rate = decay_learning_rate(learning_rate, optimizer.decay, iterations)

        kernel: FusedKernel
        if self.is_builtin("Adam"):
            kernel = FusedAdam(optimizer, learning_rate, optimizer.iterations)
            slot_lists = [self._create_slots(variables, "m"), self._create_slots(variables, "v")]
            unused_slots = self._create_slots(variables, "vhat", shape=(1,))
        else:
            kernel = FusedSGD(optimizer, learning_rate)
            slot_lists = [self._create_slots(variables, "moment")]
            unused_slots = []
        # Keras' own order, which saved files have.
        used_slots = [slot for slot_list in slot_lists for slot in slot_list]
        optimizer.weights = [optimizer.iterations, *used_slots, *unused_slots]

        updates = [optimizer.iterations.assign_add(1)]
        for variable, gradient, *slots in zip(variables, gradients, *slot_lists):
            update = kernel.step(variable, slots, gradient)
            if getattr(variable, "constraint", None) is not None:
                with tf.control_dependencies([update]):
                    update = compat.v1.assign(variable, variable.constraint(variable.read_value()))
            updates.append(update)
        return updates

    def _create_slots(self, variables: List[Variable], name: str, shape: Optional[Shape] = None) -> List[Variable]:
        """Create one slot of zeros for each variable, by default with that variable's shape."""
        slots = []
        for index, variable in enumerate(variables):
            slot_shape = shape or variable.shape.as_list()
            with tf.device(variable.device):  # a kernel needs the slots on the variable's device
                slots.append(self._backend.zeros(slot_shape, self.ops.get_dtype(variable), f"{name}_{index}"))
        return slots


class _SlotFactory:
    """Gives one call of `get_updates` the slots of the previous calls, in the order of their creation.

    Args:
        slots: The existing slots. New ones are appended to this list.
    """

    def __init__(self, slots: List[Variable]) -> None:
        self._slots = slots
        self._existing_slots = iter(list(slots))
        self._is_creating = False

    def get_or_create_slot(self, create_variable: Callable[..., Variable], *args: Any, **kwargs: Any) -> Variable:
        if self._is_creating:  # `K.zeros` calls `K.variable`
            return create_variable(*args, **kwargs)
        slot = next(self._existing_slots, None)
        if slot is None:
            static_args = [_get_static_argument(argument) for argument in args]
            self._is_creating = True
            slot = _call_in_init_scope(create_variable, *static_args, **kwargs)
            self._is_creating = False
            self._slots.append(slot)
        return slot


def _call_in_init_scope(function: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    with compat.init_scope():
        return function(*args, **kwargs)


def _get_static_argument(argument: object) -> object:
    """Replace a tensor with its static value. An initializer cannot use a `K.shape` from inside the conditional."""
    if not isinstance(argument, tf.Tensor):
        return argument
    value = tracing.get_static_value(argument)
    return argument if value is None else value
