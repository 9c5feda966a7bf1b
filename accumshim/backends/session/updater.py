"""The updater for `tf.train` optimizers, and the variables that accumshim adds to them."""

import numbers
from typing import Any, ContextManager, Dict, List, Optional, Sequence

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable  # tf.Variable cannot be subclassed

from ...framework_types import Array, Optimizer, Session, Shape, SideEffects, Tensor, Variable
from ...ops.tensorflow import compat, strategies, tracing
from ..common.tensorflow_updater import TensorFlowUpdater
from ..common.updater import BUFFER_PREFIX, UpdaterConfig
from .presets import PresetOptimizer, track_dependency

# tf.train has no public attribute for the learning rate.
_LEARNING_RATE_ATTRIBUTES = ("_lr", "_learning_rate")


class TfTrainUpdater(TensorFlowUpdater):
    def __init__(self, config: UpdaterConfig) -> None:
        super().__init__(config)
        self._slot_optimizer = self.inner_optimizer  # stores the buffers among its slots
        if not has_slots(self.inner_optimizer):
            self._slot_optimizer = compat.v1.train.Optimizer(False, "accumshim")

    @property
    def has_sparse_updates(self) -> bool:
        has_dense_updates = self.is_builtin("AdamOptimizer", "GradientDescentOptimizer")
        return bool(getattr(self.inner_optimizer, "has_sparse_updates", not has_dense_updates))

    def build(self, variables: Sequence[Variable]) -> None:
        if strategies.has_strategy():
            raise ValueError(
                "Under tf.distribute, pass a Keras optimizer to `accumulate`, and enable eager execution. "
                "A tf.train optimizer cannot keep gradient buffers for each replica."
            )
        with compat.init_scope(), _root_name_scope():
            self.subclass_optimizer._create_slots(list(variables))

    def create_buffer(
        self, name: str, shape: Shape, dtype: str, variable: Optional[Variable], initial_value: float = 0.0
    ) -> Variable:
        buffer_name = BUFFER_PREFIX + name + self.config.buffer_suffix
        if variable is None:
            return _create_saved_scalar(self.inner_optimizer, buffer_name, initial_value, dtype)
        strategies.validate_strategy([variable])
        with compat.init_scope():
            # No other method creates a slot with a given shape and dtype.
            slot = self._slot_optimizer._get_or_make_slot_with_initializer(
                variable, tf.zeros_initializer(), tf.TensorShape(shape), tf.as_dtype(dtype), buffer_name, buffer_name
            )
        if len(shape) < len(variable.shape):
            _set_row_mask_slice(slot, variable)
        return slot

    def _apply_update(self, gradients: List[Tensor], variables: List[Variable], **options: Any) -> SideEffects:
        grads_and_vars = list(zip(self._apply_global_clipnorm(gradients), variables))
        update = self.subclass_optimizer.apply_gradients(grads_and_vars, **options)
        with tracing.control_dependencies(update):
            return compat.v1.assign_add(self.inner_optimizer.iterations, 1)


class UnsavedVariable(ResourceVariable):  # type: ignore[misc]
    """A variable of a TF1 graph that no Saver includes, and that needs no initializer.

    In each session it reads as `default` until a value is assigned, so also after a restore.
    """

    def __init__(self, default: object, dtype: tf.DType, name: str) -> None:
        with compat.init_scope():
            super().__init__(default, trainable=False, collections=[], dtype=dtype, name=name)
            self._default = default
            self._prebuilt_value = self._read_or_default()  # the graph may be finalized when it is fetched

    def value(self) -> Tensor:
        return self._prebuilt_value if tracing.is_in_xla() else self._read_or_default()

    def eval(self, session: Optional[Session] = None) -> Array:
        return self._prebuilt_value.eval(session=session)

    def _as_graph_element(self) -> Tensor:  # what `session.run` fetches and feeds
        return self._prebuilt_value

    def _read_or_default(self) -> Tensor:
        return tf.cond(self.is_initialized(), self.read_value, lambda: tf.constant(self._default, self.dtype))


def has_slots(optimizer: Optimizer) -> bool:
    """Return False for a wrapper that skips tf.train's constructor. It cannot store slots or track variables."""
    return "_slots" in vars(optimizer)


def find_learning_rate_attribute(optimizer: Optimizer) -> Optional[str]:
    return next((name for name in _LEARNING_RATE_ATTRIBUTES if name in vars(optimizer)), None)


def find_learning_rate(optimizer: Optimizer) -> Optional[Tensor]:
    attribute_name = find_learning_rate_attribute(optimizer)
    return None if attribute_name is None else vars(optimizer)[attribute_name]


def create_setting_variables(optimizer: Optimizer, learning_rate: object) -> Dict[str, Variable]:
    """Create `iterations` for a tf.train optimizer, and a variable for `learning_rate` if that is a number.

    Returns:
        Variables of the default graph or of eager execution, by the attribute of `optimizer` to store them in.
    """
    variables = {"iterations": _create_saved_scalar(optimizer, BUFFER_PREFIX + "iterations", 0, "int64")}
    attribute_name = find_learning_rate_attribute(optimizer)
    if attribute_name is not None and isinstance(learning_rate, numbers.Real):
        variables[attribute_name] = _create_learning_rate_variable(optimizer, float(learning_rate))
    return variables


def _create_learning_rate_variable(optimizer: Optimizer, learning_rate: float) -> Variable:
    name = BUFFER_PREFIX + "lr"
    if isinstance(optimizer, PresetOptimizer):  # it replaces a Keras optimizer, which saves its learning rate
        return _create_saved_scalar(optimizer, name, learning_rate, "float32")
    # tf.train saves no learning rate, so a resumed run uses the one in the code.
    if tf.executing_eagerly():
        return compat.get_variable_class()(learning_rate, name=name, trainable=False)
    with _root_name_scope():
        return UnsavedVariable(learning_rate, tf.float32, name)


def _create_saved_scalar(optimizer: Optimizer, name: str, value: float, dtype: str) -> Variable:
    """Create a variable that both a Saver and a Checkpoint save with `optimizer`."""
    with compat.init_scope(), _root_name_scope():
        variable = compat.get_variable_class()(value, dtype=dtype, name=name, trainable=False)
    if has_slots(optimizer):
        track_dependency(optimizer, variable, name, overwrite=True)
    return variable


def _root_name_scope() -> ContextManager[str]:
    """A Saver identifies variables by name, so a name must not depend on the enclosing scope or conditional."""
    scope: ContextManager[str] = compat.v1.get_default_graph().name_scope(None)
    return scope


def _set_row_mask_slice(row_mask: Variable, variable: Variable) -> None:
    """Reduce the saved slice of a row mask to the first axis. A slot inherits that of its partitioned variable."""
    mask_slice = getattr(row_mask, "_save_slice_info", None)
    variable_slice = getattr(variable, "_save_slice_info", None)
    if mask_slice is None or variable_slice is None:
        return
    has_complete_rows = list(variable_slice.full_shape[1:]) == list(variable_slice.var_shape[1:])
    row_slice = None  # if the rows are split, several partitions would claim the same slice
    if has_complete_rows:
        row_slice = type(mask_slice)(
            mask_slice.full_name,
            variable_slice.full_shape[:1],
            variable_slice.var_offset[:1],
            variable_slice.var_shape[:1],
        )
    row_mask._set_save_slice_info(row_slice)
