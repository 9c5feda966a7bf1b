"""Runs Keras' Adam and SGD with TensorFlow's fused kernels, which need few passes over memory and no temporaries."""

import abc
import numbers
from typing import Callable, Dict, Sequence, Union

import tensorflow as tf

from ...detection import is_in_session_graph
from ...framework_types import Optimizer, SideEffects, Tensor, Variable
from . import compat

Hyperparameter = Union[float, Tensor, Callable[[], Tensor]]
Scalars = Dict[str, Tensor]  # by the name of the kernel's argument


def has_fused_kernels(variable: Variable) -> bool:
    return variable.dtype.base_dtype in (tf.float32, tf.float64)


def _convert_hyperparameter(hyperparameter: Hyperparameter, dtype: tf.DType) -> Tensor:
    value = hyperparameter() if callable(hyperparameter) else hyperparameter
    if isinstance(value, numbers.Real):
        value = float(value)
    return compat.cast(value, dtype)


class FusedKernel(abc.ABC):
    """Applies one update. The scalars that all variables share are computed once for each dtype."""

    def __init__(self, **hyperparameters: Hyperparameter) -> None:
        self._hyperparameters = hyperparameters
        self._scalars_by_dtype: Dict[tf.DType, Scalars] = {}

    def step(self, variable: Variable, slots: Sequence[Variable], gradient: Tensor) -> SideEffects:
        """Update one variable and its slots with a dense gradient."""
        dtype = variable.dtype.base_dtype
        if dtype not in self._scalars_by_dtype:
            self._scalars_by_dtype[dtype] = self._compute_scalars(dtype)
        return self._run_kernel([variable, *slots], gradient, self._scalars_by_dtype[dtype])

    def _compute_scalars(self, dtype: tf.DType) -> Scalars:
        return {name: _convert_hyperparameter(value, dtype) for name, value in self._hyperparameters.items()}

    @abc.abstractmethod
    def _run_kernel(self, variables: Sequence[Variable], gradient: Tensor, scalars: Scalars) -> SideEffects:
        """`variables` holds the model variable, followed by its slots."""


class FusedAdam(FusedKernel):
    """Adam without AMSGrad. `iterations` is the number of updates before this one."""

    def __init__(self, optimizer: Optimizer, learning_rate: Tensor, iterations: Tensor) -> None:
        super().__init__(lr=learning_rate, beta1=optimizer.beta_1, beta2=optimizer.beta_2, epsilon=optimizer.epsilon)
        self._iterations = iterations

    def _compute_scalars(self, dtype: tf.DType) -> Scalars:
        scalars = super()._compute_scalars(dtype)
        step = tf.cast(self._iterations, dtype) + 1
        return dict(scalars, beta1_power=scalars["beta1"] ** step, beta2_power=scalars["beta2"] ** step)

    def _run_kernel(self, variables: Sequence[Variable], gradient: Tensor, scalars: Scalars) -> SideEffects:
        return compat.run_training_op("ApplyAdam", variables, ["var", "m", "v"], grad=gradient, **scalars)


class FusedSGD(FusedKernel):
    """SGD, with or without a velocity slot."""

    def __init__(self, optimizer: Optimizer, learning_rate: Tensor) -> None:
        super().__init__(lr=learning_rate, momentum=optimizer.momentum)
        self._use_nesterov = bool(optimizer.nesterov)
        self._has_zero_momentum = isinstance(optimizer.momentum, (int, float)) and optimizer.momentum == 0

    def _run_kernel(self, variables: Sequence[Variable], gradient: Tensor, scalars: Scalars) -> SideEffects:
        learning_rate = scalars["lr"]
        if len(variables) == 1 or self._has_zero_momentum:
            # The momentum kernel would multiply the old velocity by zero, which never clears a NaN.
            for velocity in variables[1:]:
                compat.get_raw_op("AssignVariableOp")(resource=velocity.handle, value=-learning_rate * gradient)
            return compat.run_training_op(
                "ApplyGradientDescent", variables[:1], ["var"], alpha=learning_rate, delta=gradient
            )
        inputs = dict(scalars, grad=gradient, use_nesterov=self._use_nesterov)
        if not is_in_session_graph():
            return compat.run_training_op("ApplyKerasMomentum", variables, ["var", "accum"], **inputs)
        # TF1's kernel applies the learning rate after the momentum, whereas Keras applies it before.
        inputs["grad"] = -learning_rate * gradient
        inputs["lr"] = tf.constant(-1, gradient.dtype.base_dtype)
        return compat.run_training_op("ApplyMomentum", variables, ["var", "accum"], **inputs)
