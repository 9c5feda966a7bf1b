"""The adapter and the base updater for Keras 3, on TensorFlow, JAX and torch."""

import inspect
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

import keras

from ...core.buffers import GRADIENT_BUFFER_NAME
from ...core.interfaces import Action
from ...core.weights import DEFAULT_WEIGHT, DefaultWeight
from ...framework_types import GradsAndVars, Shape, SideEffects, Structure, Tensor, Variable
from ...utils.patching import create_proxy, patch_attributes, skip_autograph
from ...validation import validate_has_gradients
from ..common.adapter import UNINSPECTED_CALLER, GradsAndVarsIterable
from ..common.updater import BUFFER_PREFIX
from .variable_list import VariableListAdapter, VariableListUpdater


class Keras3Adapter(VariableListAdapter):
    """Keras calls `apply_gradients` or `apply`, depending on the framework.

    Each of the two calls the other where that is needed to reach the override in a user's subclass.
    """

    learning_rate: Variable

    @skip_autograph
    def apply_gradients(self, grads_and_vars: GradsAndVarsIterable, *, weight: Tensor = DEFAULT_WEIGHT) -> Variable:
        """Accumulate one micro-batch, and apply the update if that completes the cycle.

        Args:
            grads_and_vars: `(gradient, variable)` pairs. A gradient may be None.
            weight: The relative weight of the micro-batch in the mean.

        Returns:
            `iterations`, which counts the updates.
        """
        grads_and_vars = list(grads_and_vars)
        if self._is_apply_overridden():
            validate_has_gradients(grads_and_vars)
            gradients, variables = zip(*grads_and_vars)
            self.apply(gradients, variables, **_get_weight_argument(weight))
        else:
            self._accumulate_uncompiled(grads_and_vars, weight)
        return self._accumulation.config.inner_optimizer.iterations

    @skip_autograph
    def apply(
        self,
        grads: Sequence[Optional[Tensor]],
        trainable_variables: Optional[Sequence[Variable]] = None,
        *,
        weight: Tensor = DEFAULT_WEIGHT,
    ) -> None:
        """Like `apply_gradients`, with separate lists.

        Args:
            grads: One gradient or None for each variable.
            trainable_variables: Defaults to the variables that the optimizer was built for.
            weight: The relative weight of the micro-batch in the mean.

        Raises:
            ValueError: If the numbers of gradients and of variables differ.
        """
        if len(grads) == 0:  # all layers of the model are frozen
            return
        if trainable_variables is None:
            trainable_variables = vars(self)["_trainable_variables"]
        variables = list(trainable_variables)
        if len(grads) != len(variables):
            raise ValueError(
                f"Got {len(grads)} gradients for {len(variables)} variables. Pass one gradient for each variable, "
                "and pass `trainable_variables` unless the optimizer is built for exactly those."
            )
        if self._is_apply_overridden():
            self._accumulate_uncompiled(list(zip(grads, variables)), weight)
        else:
            self.apply_gradients(zip(grads, variables), **_get_weight_argument(weight))

    def stateless_apply(
        self,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Optional[Tensor]],
        trainable_variables: Sequence[Tensor],
        *,
        weight: Tensor = DEFAULT_WEIGHT,
    ) -> Structure:
        """Like `apply`, without side effects. Returns the new trainable variables and optimizer variables."""
        call = _StatelessCall(self, weight)
        proxy = create_proxy(self._accumulation.config.inner_optimizer, _ApplyProxy, owner=call)
        return proxy.stateless_apply(optimizer_variables, grads, trainable_variables)

    @property
    def lr(self) -> Variable:
        return self.learning_rate

    @lr.setter
    def lr(self, learning_rate: Tensor) -> None:
        self.learning_rate = learning_rate

    def _finish_wrapping(self) -> None:
        state = self._accumulation
        optimizer = state.config.inner_optimizer
        if optimizer.built:
            state.cycle.build(optimizer._trainable_variables)

    def _is_apply_overridden(self) -> bool:
        return type(self).apply is not Keras3Adapter.apply

    def _accumulate_uncompiled(self, grads_and_vars: GradsAndVars, weight: Tensor) -> None:
        state = self._accumulation
        if not state.cycle.is_buffered and state.deferred is None:
            self._accumulate_micro_batch(grads_and_vars, weight, UNINSPECTED_CALLER)
            return

        def accumulate() -> None:
            # The call stack is read in here, because torch.compile cannot trace that.
            self._accumulate_micro_batch(grads_and_vars, weight, self._inspect_step_caller(grads_and_vars))

        assert isinstance(state.updater, Keras3Updater)
        state.updater.run_uncompiled(accumulate)


class _StatelessCall(NamedTuple):
    accumulator: Keras3Adapter
    weight: Tensor


class _ApplyProxy:
    """Lets the inner optimizer's `stateless_apply` set up its scope, and redirects its gradients to the accumulator."""

    owner: _StatelessCall

    def apply(self, grads: Sequence[Optional[Tensor]]) -> None:
        self.owner.accumulator.apply(grads, **_get_weight_argument(self.owner.weight))


def _get_weight_argument(weight: Tensor) -> Dict[str, Tensor]:
    """Omit the default weight, so that the methods of a user's subclass need no `weight` parameter."""
    return {} if isinstance(weight, DefaultWeight) else {"weight": weight}


class Keras3Updater(VariableListUpdater):
    """The part of the updater that is the same on all frameworks."""

    # Keras 3 updates the moving average of a variable even if it has no gradient.
    _NON_SLOT_ATTRIBUTES = (*VariableListUpdater._NON_SLOT_ATTRIBUTES, "_model_variables_moving_average")

    def run_uncompiled(self, action: Action) -> None:
        """Run `action` outside a compiler that traces Python bytecode."""
        action()

    def build(self, variables: Sequence[Variable]) -> None:
        if not self.inner_optimizer.built:
            optimizer = self.subclass_optimizer
            if self.inner_optimizer.use_ema:
                optimizer = create_proxy(optimizer, _InitialAverageMixin)
            with keras.name_scope(self.inner_optimizer.name):
                optimizer.build(list(variables))
            self.inner_optimizer.built = True
        self.inner_optimizer._check_variables_are_known(variables)  # raises Keras' own error, before anything is added

    def create_buffer(
        self, name: str, shape: Shape, dtype: str, variable: Variable, initial_value: float = 0.0
    ) -> Variable:
        if getattr(variable, "overwrite_with_gradient", False):
            raise ValueError(f"{variable.path} is a float8 scale, which has no mean. Train in another precision.")
        options = {}
        layout = getattr(variable, "_layout", None) if name == GRADIENT_BUFFER_NAME else None
        if layout is not None and "layout" in inspect.signature(keras.Variable).parameters:
            options["layout"] = layout  # shard the accumulated gradient like its variable
        self._buffer_count += 1  # an .h5 file and a state tree need unique paths
        unique_name = f"{BUFFER_PREFIX}{name}_{self._buffer_count}"
        initializer = keras.initializers.Constant(initial_value) if initial_value else "zeros"
        return keras.Variable(initializer, shape, dtype, trainable=False, name=unique_name, **options)

    def get_state_variables(self) -> List[Variable]:
        return list(self.inner_optimizer.variables)

    def _append_state_variable(self, variable: Variable) -> None:
        self.inner_optimizer._track_variable(variable)  # `add_variable` would list the counter before the slots

    def _convert_to_tensor(self, value: Variable) -> Tensor:
        return keras.ops.convert_to_tensor(value)

    def _apply_global_clipnorm(self, gradients: List[Tensor]) -> List[Tensor]:
        global_clipnorm = self.emulated_options.global_clipnorm
        if not global_clipnorm:
            return gradients
        loss_scale = self.inner_optimizer.loss_scale_factor or 1.0  # the gradients are still scaled
        return self._clip_by_global_norm(gradients, global_clipnorm * loss_scale)

    def _clip_by_global_norm(self, gradients: List[Tensor], max_norm: float) -> List[Tensor]:
        ops = keras.ops
        global_norm = ops.sqrt(sum(ops.sum(ops.square(ops.cast(gradient, "float32"))) for gradient in gradients))
        scale = max_norm / ops.maximum(global_norm, max_norm)
        return [gradient * ops.cast(scale, self.ops.get_dtype(gradient)) for gradient in gradients]

    def _pair_gradients(self, gradients: List[Tensor], variables: List[Variable]) -> GradsAndVars:
        all_variables = self.inner_optimizer._trainable_variables
        optimizer_class: type = type(self.inner_optimizer)
        has_builtin_apply = getattr(optimizer_class, "apply", None) is keras.optimizers.Optimizer.apply
        if has_builtin_apply or len(variables) >= len(all_variables):
            return super()._pair_gradients(gradients, variables)
        # A class with its own `apply`, such as MultiOptimizer, may require all its variables, as `fit` passes them.
        gradients_by_key = dict(zip(map(self.get_variable_key, variables), gradients))
        return [(gradients_by_key.get(self.get_variable_key(variable)), variable) for variable in all_variables]

    def _update_and_restore(self, update: Action, restore: Action) -> SideEffects:
        if not self.inner_optimizer.use_ema:
            return super()._update_and_restore(update, restore)
        update_averages = self.subclass_optimizer._update_model_variables_moving_average

        def restore_before_averaging(variables: Sequence[Variable]) -> None:
            restore()
            update_averages(variables)

        with patch_attributes(self.inner_optimizer, _update_model_variables_moving_average=restore_before_averaging):
            return update()


class _InitialAverageMixin:
    """Initializes each moving average with its variable. Keras uses zeros, which a callback may swap into the model."""

    def add_variable_from_reference(
        self, reference_variable: Variable, name: Optional[str] = None, **options: Any
    ) -> Variable:
        if name == "average":
            value = reference_variable.value if isinstance(reference_variable, keras.Variable) else reference_variable
            options["initializer"] = lambda shape, dtype=None: keras.ops.stop_gradient(value) + 0  # `+ 0` copies it
        return super().add_variable_from_reference(reference_variable, name, **options)  # type: ignore[misc]
