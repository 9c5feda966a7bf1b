"""The operations on JAX, where variables change only inside the stateless scope that Keras opens."""

from typing import Any, Callable, List, Sequence

import jax
import jax.numpy as jnp
import keras
import numpy as np

from ..core.buffers import GradientBuffers
from ..core.interfaces import Action, TensorOps, UpdateFunction
from ..framework_types import Array, FrameworkObject, Shape, Tensor, Variable
from ..validation import SplitError
from .base import (
    ArrayOps,
    BaseBufferOps,
    PythonControlFlow,
    assign_values,
    is_unit_weight,
    read_values,
    run_once_in_loop,
)

# A branch makes the host wait for the GPU. With less state than this, it is faster to compute the update on every step
# and then select. On an H100 that held for ResNet-50 with Adam (100M elements), but not for transformers (1,200M).
MAX_ELEMENTS_WITHOUT_BRANCH = 2**28


def is_running_on_cpu() -> bool:
    return bool(jax.default_backend() == "cpu")


def is_tracing() -> bool:
    return isinstance(jnp.zeros(()) + 0, jax.core.Tracer)


class JaxTensorOps(ArrayOps):
    def is_tensor(self, value: object) -> bool:
        if hasattr(value, "nse"):  # the number of stored elements of a sparse array
            raise SplitError("accumshim cannot split sparse input on JAX. Make it dense, as with `x.toarray()`.")
        return isinstance(value, (jax.Array, np.ndarray))

    def is_concrete(self, value: Tensor) -> bool:
        return not isinstance(value, jax.core.Tracer)

    def convert_to_tensor(self, value: object) -> Tensor:
        return keras.ops.convert_to_tensor(value)

    def to_numpy(self, value: Tensor) -> Array:
        return np.asarray(value)

    def cast(self, value: Tensor, dtype: str) -> Tensor:
        return jnp.asarray(value, dtype)

    def detach(self, value: Tensor) -> Tensor:
        value = jnp.asarray(value)
        # Inside `jax.grad`, `stop_gradient` would return another tracer, which must not leave that transformation.
        while isinstance(value, jax.core.Tracer) and hasattr(value, "primal"):
            value = value.primal
        if self.get_dtype(value) != "float64":
            value = jnp.asarray(value, "float32")
        return jax.lax.stop_gradient(value)

    def where(self, condition: Tensor, value: Tensor, default: float) -> Tensor:
        return jnp.where(condition, value, default)

    def repeat(self, value: Tensor, count: Tensor) -> Tensor:
        return jnp.broadcast_to(value, (count, *value.shape))

    def concatenate(self, values: List[Tensor]) -> Tensor:
        return jnp.concatenate(values)


class JaxControlFlow(PythonControlFlow):
    def __init__(self, ops: TensorOps, get_mutable_variables: Callable[[], Sequence[Variable]]) -> None:
        super().__init__(ops)
        self._get_mutable_variables = get_mutable_variables

    def run_if(self, condition: Tensor, action: Action) -> None:
        if self._ops.is_concrete(condition):
            super().run_if(condition, action)
            return
        variables = self._get_mutable_variables()
        old_values = read_values(variables)

        def run_action(values: List[Tensor]) -> List[Tensor]:
            assign_values(variables, values)
            action()
            return read_values(variables)

        if is_running_on_cpu():
            new_values = run_once_in_loop(condition, run_action, old_values, jax.lax.while_loop)
        elif sum(value.size for value in old_values) < MAX_ELEMENTS_WITHOUT_BRANCH:
            new_values = [jnp.where(condition, new, old) for new, old in zip(run_action(old_values), old_values)]
        else:
            new_values = jax.lax.cond(condition, run_action, lambda values: values, old_values)
        assign_values(variables, new_values)


class JaxBufferOps(BaseBufferOps):
    """`get_mutable_variables` returns every variable that a conditional may change."""

    def __init__(self, get_mutable_variables: Callable[[], Sequence[Variable]] = list) -> None:
        self.ops = JaxTensorOps()
        self.control_flow = JaxControlFlow(self.ops, get_mutable_variables)

    def create_zeros(self, shape: Shape, dtype: str) -> Tensor:
        return jnp.zeros(shape, dtype)

    def add(
        self, variables: Sequence[Variable], values: Sequence[Tensor], weight: Tensor = 1.0, is_finite: bool = False
    ) -> None:
        for variable, value in zip(variables, values):
            addend = jnp.asarray(value, variable.value.dtype)
            if not is_unit_weight(weight):
                addend = addend * jnp.asarray(weight, addend.dtype)
                if not is_finite:
                    addend = jnp.where(weight > 0, addend, 0)
            variable.assign(variable.value + addend)

    def divide(self, values: Sequence[Tensor], divisor: Tensor) -> List[Tensor]:
        # XLA fuses a multiplication into the kernels that use it, but gives a division a kernel of its own.
        reciprocals = {dtype: 1 / jnp.asarray(divisor, dtype) for dtype in {value.dtype for value in values}}
        return [value * reciprocals[value.dtype] for value in values]

    def clear(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            variable.assign(jnp.zeros_like(variable.value))

    def apply_update_if(self, condition: Tensor, buffers: GradientBuffers, update: UpdateFunction) -> None:
        is_traced_for_cpu = not self.ops.is_concrete(condition) and is_running_on_cpu()
        if not (is_traced_for_cpu and hasattr(jax.lax, "optimization_barrier")):
            super().apply_update_if(condition, buffers, update)
            return

        # XLA on a CPU copies each buffer that one loop both reads and clears, so these are two loops.
        def update_without_clearing() -> None:
            update(self._read_gradients(buffers, abs(self.read(buffers.total_weight))))
            # Unless the buffers count as results of this loop, the next one starts from copies of them.
            assign_values(buffers.variables, jax.lax.optimization_barrier(read_values(buffers.variables)))

        self.control_flow.run_if(condition, update_without_clearing)
        self.control_flow.run_if(condition, lambda: self.clear(buffers.variables))


def get_inner_jaxprs(equation: FrameworkObject) -> List[Any]:
    """Return the jaxprs among the parameters of `equation`, such as the body of a loop or the branches of a `cond`."""
    jaxprs = []
    for parameter in equation.params.values():
        candidates = parameter if isinstance(parameter, tuple) else (parameter,)
        jaxprs += [candidate for candidate in candidates if hasattr(candidate, "eqns")]
    return jaxprs


def unwrap_jaxpr(jaxpr: FrameworkObject) -> Any:
    """Return the jaxpr inside a ClosedJaxpr, or a jaxpr as it is."""
    return getattr(jaxpr, "jaxpr", jaxpr)
