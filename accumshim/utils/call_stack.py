"""Inspects the call stack. Keras tells an optimizer neither its model nor which Keras package is loading it.

This is the only module that reads the call stack. An entry point calls `inspect_caller` once, and passes the result on.
"""

import inspect
from types import FrameType
from typing import Iterator, List, NamedTuple, Optional

from ..detection import Keras, get_generation, get_keras_of_module, is_keras_module, is_tensorflow_module
from ..framework_types import Model, Optimizer

# Function names are matched by their suffix, because AutoGraph puts a prefix on them.
_LOAD_FUNCTIONS = ("load_model", "load_model_from_hdf5", "_deserialize_model")
_OPTIMIZER_METHODS = ("apply_gradients", "apply", "get_updates", "minimize")


class Caller(NamedTuple):
    """The result of `inspect_caller`. It holds no frame, since a reference cycle through one breaks TF 2.0's traces."""

    keras_module_name: Optional[str]  # the innermost module of a Keras package
    model: Optional[Model]  # the compiled model for which Keras' own code is calling
    fitting_models: List[Model]  # the models whose `fit` is running, as it is when a callback calls
    optimizers: List[Optimizer]  # the optimizers that are in the middle of a step, innermost first
    is_training: bool  # Keras' `fit` or `train_on_batch` is running
    is_loading_model: bool  # Keras' `load_model` is running
    file_keras_version: str  # as recorded in the .h5 file that `load_model` has open, or ""
    is_restoring_checkpoint: bool  # a `tf.train.Checkpoint` is being restored
    is_exporting: bool  # a SavedModel is being written
    is_horovod_callback: bool

    @property
    def is_keras(self) -> bool:
        return self.keras_module_name is not None

    def get_keras(self) -> Optional[Keras]:
        """Return the Keras package whose code is calling. With two installed, nothing else distinguishes them."""
        return get_keras_of_module(self.keras_module_name) if self.keras_module_name else None

    def is_fitting(self, model: Model) -> bool:
        return any(fitting_model is model for fitting_model in self.fitting_models)


def inspect_caller(find_fitting_models: bool = True) -> Caller:
    """Read the call stack.

    Args:
        find_fitting_models: False leaves `fitting_models` empty. A training step passes that, because before Python
            3.13, reading a local of `fit` keeps all its locals alive, such as the first epoch's iterator.
    """
    keras_module_name = None
    model = None
    fitting_models = []
    optimizers = []
    file_keras_version = ""
    is_training = is_loading_model = is_restoring_checkpoint = is_exporting = is_horovod_callback = False

    for frame in _iterate_frames():
        module_name = _get_module_name(frame)
        function_name = frame.f_code.co_name
        if function_name.endswith(_OPTIMIZER_METHODS) and get_generation(frame.f_locals.get("self")) is not None:
            optimizers.append(frame.f_locals["self"])
        if function_name == "restore" and is_tensorflow_module(module_name):
            is_restoring_checkpoint = True

        if is_keras_module(module_name):
            keras_module_name = keras_module_name or module_name
            if model is None:
                model = _find_compiled_model(frame)
            if function_name.endswith(("fit", "train_on_batch")):
                is_training = True
            is_fit = function_name.endswith(("fit", "fit_generator"))
            if is_fit and find_fitting_models and frame.f_locals.get("self") is not None:
                fitting_models.append(frame.f_locals["self"])
            if function_name.endswith(_LOAD_FUNCTIONS):
                is_loading_model = True
                file_keras_version = file_keras_version or _find_file_keras_version(frame)
        elif module_name == "tensorflow.python.saved_model.save":
            is_exporting = True
        elif module_name == "horovod._keras.callbacks":
            is_horovod_callback = True

    return Caller(
        keras_module_name,
        model,
        fitting_models,
        optimizers,
        is_training,
        is_loading_model,
        file_keras_version,
        is_restoring_checkpoint,
        is_exporting,
        is_horovod_callback,
    )


def is_skipping_overflow() -> bool:
    """Return whether the calling property is read by the branch in which LossScaleOptimizer skips a step.

    tf.keras reads `iterations` many times in each step, so this looks at the reader's frame alone.
    """
    frames = _iterate_frames()
    next(frames)  # the property
    for frame in frames:
        if frame.f_code.co_name != "__getattribute__":  # OptimizerV2 defines one
            return frame.f_code.co_name.endswith("do_not_apply_fn") and is_keras_module(_get_module_name(frame))
    return False


class GradientCaller(NamedTuple):
    """Which of TensorFlow's functions, other than `GradientTape.gradient`, is asking for a gradient."""

    is_symbolic: bool  # `tf.gradients`
    is_vectorized: bool  # a tape's `jacobian` or `batch_jacobian`


def inspect_gradient_caller() -> GradientCaller:
    module_names = set(map(_get_module_name, _iterate_frames()))
    return GradientCaller(
        "tensorflow.python.ops.gradients_util" in module_names,
        "tensorflow.python.ops.parallel_for.control_flow_ops" in module_names,
    )


def _iterate_frames() -> Iterator[FrameType]:
    """Yield the frames outside this module, innermost first."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _get_module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_model_class(cls: type) -> bool:
    return any(base.__name__ == "Model" and is_keras_module(base.__module__) for base in cls.__mro__)


def _find_compiled_model(frame: FrameType) -> Optional[Model]:
    local_variables = frame.f_locals
    for name in ("self", "model"):
        candidate: Optional[Model] = local_variables.get(name)
        if _is_model_class(type(candidate)) and getattr(candidate, "optimizer", None) is not None:
            return candidate
    return None


def _find_file_keras_version(frame: FrameType) -> str:
    for value in frame.f_locals.values():
        if type(value).__name__ == "File":  # h5py's
            version = value.attrs.get("keras_version", "")
            return version.decode() if isinstance(version, bytes) else str(version)
    return ""
