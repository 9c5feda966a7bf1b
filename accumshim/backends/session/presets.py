"""`AdamAccumulate` and `SGDAccumulate` on tf.train's optimizers, with the results that Keras gives.

Keras' optimizers do not work in a raw graph: OptimizerV2 fails on reference variables, and Keras 3 has no graph mode.
"""

from typing import Any, List, Optional

import tensorflow as tf

from ...detection import Keras
from ...framework_types import Config, GradsAndVars, Operation, Optimizer, SideEffects, Tensor, Variable
from ...ops.tensorflow.compat import cast, v1
from ...ops.tensorflow.gradients import clip_gradients
from ..common.accumulator import PresetConfig
from ..common.updater import decay_learning_rate

_ALGORITHM_SETTINGS = {"Adam": ("beta_1", "beta_2", "epsilon", "amsgrad"), "SGD": ("momentum", "nesterov")}
_SHARED_SETTINGS = ("decay", "clipnorm", "clipvalue", "global_clipnorm")


def track_dependency(optimizer: Optimizer, dependency: object, name: str, overwrite: bool = False) -> None:
    """Make a `tf.train.Checkpoint` save `dependency` with `optimizer`."""
    # "Checkpointable" became "trackable" in TF 1.14.
    track = getattr(optimizer, "_track_trackable", None) or optimizer._track_checkpointable
    track(dependency, name, overwrite=overwrite)


class _AMSGrad(v1.train.AdamOptimizer):  # type: ignore[misc]
    """AMSGrad, which tf.train lacks. The overridden methods are tf.train's interface for subclasses."""

    def _create_slots(self, var_list: List[Variable]) -> None:
        super()._create_slots(var_list)
        for variable in var_list:
            self._zeros_slot(variable, "vhat", self._name)

    def _apply_dense(self, gradient: Tensor, variable: Variable) -> SideEffects:
        dtype = gradient.dtype
        learning_rate = tf.cast(self._lr_t, dtype)
        beta_1 = tf.cast(self._beta1_t, dtype)
        beta_2 = tf.cast(self._beta2_t, dtype)
        epsilon = tf.cast(self._epsilon_t, dtype)
        beta_1_power, beta_2_power = (tf.cast(power, dtype) for power in self._get_beta_accumulators())
        m, v, vhat = (self.get_slot(variable, name) for name in ("m", "v", "vhat"))

        new_m = beta_1 * m + (1 - beta_1) * gradient
        new_v = beta_2 * v + (1 - beta_2) * tf.square(gradient)
        new_vhat = tf.maximum(vhat, new_v)
        step_size = learning_rate * tf.sqrt(1 - beta_2_power) / (1 - beta_1_power)
        step = step_size * new_m / (tf.sqrt(new_vhat) + epsilon)
        return tf.group(
            v1.assign_sub(variable, step), v1.assign(m, new_m), v1.assign(v, new_v), v1.assign(vhat, new_vhat)
        )

    _resource_apply_dense = _apply_dense


class PresetOptimizer(v1.train.Optimizer):  # type: ignore[misc]
    """Keras' Adam or SGD as a tf.train optimizer.

    Args:
        algorithm: "Adam" or "SGD".
        keras: The Keras package whose results to reproduce.
        learning_rate: A number, a tensor, a variable or a schedule.
        name: The optimizer's name. Defaults to `algorithm`.
        **settings: The other arguments of the Keras optimizer.

    Raises:
        TypeError: If a setting is not supported.
    """

    iterations: Variable  # assigned when the optimizer is wrapped

    def __init__(
        self, algorithm: str, keras: Keras, learning_rate: Tensor, name: Optional[str] = None, **settings: Any
    ) -> None:
        super().__init__(False, name or algorithm)
        unknown_names = sorted(set(settings).difference(_ALGORITHM_SETTINGS[algorithm], _SHARED_SETTINGS))
        if unknown_names:
            raise TypeError(
                f"{algorithm}Accumulate has no option {', '.join(unknown_names)} in a TF1 graph. Remove it."
            )
        self._lr = learning_rate
        self._settings = settings
        self._is_clipnorm_global = keras.is_standalone
        has_momentum = bool(settings.get("momentum"))
        self.has_sparse_updates = has_momentum
        self.scales_momentum = has_momentum

        if algorithm == "Adam":
            adam_class = _AMSGrad if settings["amsgrad"] else v1.train.AdamOptimizer
            self._kernel_optimizer = adam_class(
                lambda: self._decayed_learning_rate, settings["beta_1"], settings["beta_2"], settings["epsilon"]
            )
        elif has_momentum:
            # Keras multiplies the gradient by the learning rate before it enters the velocity, and tf.train after.
            self._kernel_optimizer = v1.train.MomentumOptimizer(
                1.0, settings["momentum"], use_nesterov=settings["nesterov"]
            )
        else:
            self._kernel_optimizer = v1.train.GradientDescentOptimizer(1.0)
        track_dependency(self, self._kernel_optimizer, "kernels")  # checkpoints contain this name

    @classmethod
    def from_keras_optimizer(cls, optimizer: Optimizer, preset: PresetConfig, keras: Keras) -> "PresetOptimizer":
        """Create the equivalent of a Keras optimizer, which shares its learning rate and its `iterations`."""
        settings = dict(preset.settings, learning_rate=optimizer.lr)
        preset_optimizer = cls(preset.algorithm, keras, **settings)
        preset_optimizer.iterations = optimizer.iterations
        return preset_optimizer

    def get_config(self) -> Config:
        learning_rate = self._lr
        if hasattr(learning_rate, "initializer"):  # a variable
            learning_rate = learning_rate.numpy() if tf.executing_eagerly() else learning_rate.eval()
        return dict(self._settings, learning_rate=learning_rate)

    def variables(self) -> List[Variable]:
        return [*super().variables(), *self._kernel_optimizer.variables()]

    def apply_gradients(self, grads_and_vars: GradsAndVars, global_step: Optional[Variable] = None) -> Operation:
        gradients, variables = zip(*grads_and_vars)
        clipped_gradients = self._clip_with_settings(list(gradients))

        learning_rate = self._lr(self.iterations) if callable(self._lr) else self._lr
        self._decayed_learning_rate: Tensor = decay_learning_rate(
            cast(learning_rate, tf.float32), self._settings.get("decay", 0.0), cast(self.iterations, tf.float32)
        )
        if "momentum" in self._settings:  # SGD, whose kernels have a learning rate of 1
            kernel_gradients = [
                tf.scalar_mul(tf.cast(self._decayed_learning_rate, gradient.dtype), gradient)
                for gradient in clipped_gradients
            ]
        else:
            kernel_gradients = [tf.convert_to_tensor(gradient) for gradient in clipped_gradients]
        update: Operation = self._kernel_optimizer.apply_gradients(zip(kernel_gradients, variables), global_step)
        return update

    def _create_slots(self, var_list: List[Variable]) -> None:
        self._kernel_optimizer._create_slots(var_list)

    def _clip_with_settings(self, gradients: List[Tensor]) -> List[Tensor]:
        clipnorm = self._settings.get("clipnorm")
        clipvalue = self._settings.get("clipvalue")
        global_clipnorm = self._settings.get("global_clipnorm")
        if self._is_clipnorm_global:  # as in standalone Keras
            return clip_gradients(gradients, None, clipvalue, global_clipnorm or clipnorm)
        return clip_gradients(gradients, clipnorm, clipvalue, global_clipnorm)
