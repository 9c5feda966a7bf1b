"""The operations on torch, where every value is concrete and every conditional is a Python `if`."""

from typing import Any, List, Sequence

import keras
import numpy as np
import torch

from ..framework_types import Array, Model, Shape, Tensor, Variable
from .base import ArrayOps, BaseBufferOps, PythonControlFlow

ProcessGroup = Any  # torch.distributed's


class TorchTensorOps(ArrayOps):
    def is_tensor(self, value: object) -> bool:
        return isinstance(value, (torch.Tensor, np.ndarray))

    def is_concrete(self, value: Tensor) -> bool:
        return True

    def convert_to_tensor(self, value: object) -> Tensor:
        return keras.ops.convert_to_tensor(value)

    def to_numpy(self, value: Tensor) -> Array:
        return np.asarray(keras.ops.convert_to_numpy(value) if torch.is_tensor(value) else value)

    def cast(self, value: Tensor, dtype: str) -> Tensor:
        if isinstance(value, float) or self.get_dtype(value) == dtype:
            return value
        return keras.ops.cast(value, dtype)

    def detach(self, value: Tensor) -> Tensor:
        value = keras.ops.convert_to_tensor(value).detach()
        return value if value.dtype == torch.float64 else value.float()

    def where(self, condition: Tensor, value: Tensor, default: float) -> Tensor:
        return keras.ops.where(condition, value, default)

    def repeat(self, value: Tensor, count: Tensor) -> Tensor:
        return keras.ops.broadcast_to(value, (count, *value.shape))

    def concatenate(self, values: List[Tensor]) -> Tensor:
        return keras.ops.concatenate(values)


class TorchBufferOps(BaseBufferOps):
    def __init__(self) -> None:
        self.ops = TorchTensorOps()
        self.control_flow = PythonControlFlow(self.ops)

    def create_zeros(self, shape: Shape, dtype: str) -> Tensor:
        return keras.ops.zeros(shape, dtype)

    def add(
        self, variables: Sequence[Variable], values: Sequence[Tensor], weight: Tensor = 1.0, is_finite: bool = False
    ) -> None:
        if not weight > 0:
            return
        with torch.no_grad():
            for variable, value in zip(variables, values):
                if not (isinstance(value, float) or torch.is_tensor(value)):
                    value = keras.ops.convert_to_tensor(value)
                variable.value.add_(value, alpha=float(weight))

    def divide(self, values: Sequence[Tensor], divisor: Tensor) -> List[Tensor]:
        # In place: the caller is about to clear these buffers, and a copy would double their memory.
        divisor = float(divisor)
        return [value.div_(divisor) for value in values]

    def clear(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            variable.value.zero_()


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def find_process_group(model: Model) -> ProcessGroup:
    """Return the group over which DistributedDataParallel averages the gradients of `model`, or None."""
    if not is_distributed():
        return None
    # Keras keeps its wrapper as a plain attribute. One that the user assigns becomes a child module.
    for candidate in [*vars(model).values(), *model.modules()]:
        if isinstance(candidate, torch.nn.parallel.DistributedDataParallel):
            return candidate.process_group
    return None


def average_over_group(group: ProcessGroup, value: Tensor) -> Tensor:
    total = value.clone()
    torch.distributed.all_reduce(total, group=group)
    return total / group.size()
