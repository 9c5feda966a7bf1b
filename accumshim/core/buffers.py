"""The gradient buffers: a weighted sum of gradients for each variable, and the sum of the weights."""

from typing import Callable, List, Optional, Sequence

from ..framework_types import Shape, Variable

# Saved files contain these names, so they never change.
GRADIENT_BUFFER_NAME = "sum"
ROW_MASK_BUFFER_NAME = "rows"
IMAGINARY_BUFFER_NAME = "imaginary"
TOTAL_WEIGHT_BUFFER_NAME = "total"

# Creates zeros from a name, a shape, a dtype and the model variable that they belong to, if any.
BufferFactory = Callable[[str, Shape, str, Optional[Variable]], Variable]


class VariableBuffers:
    """The buffers of one model variable.

    Attributes:
        gradient: The weighted sum of its gradients, or of their real parts.
        row_mask: Non-zero for the rows that sparse gradients have indexed. It exists only for optimizers that leave
            all other rows unchanged.
        imaginary_gradient: The sum of the imaginary parts, for a complex variable.
        has_gradient: Whether the latest micro-batch had a gradient for the variable.
        is_sparse: Whether the latest gradient was sparse.
        is_frozen: Whether the variable must not be updated, whatever has been accumulated for it.
    """

    def __init__(self, variable: Variable, dtype: str, create_buffer: BufferFactory, needs_row_mask: bool) -> None:
        self.variable = variable
        self.shape = tuple(int(length) for length in variable.shape)
        self.dtype = dtype
        self.has_gradient = False
        self.is_sparse = False
        self.is_frozen = False

        # Half precision would round away small gradients.
        gradient_dtype = "float64" if dtype == "float64" else "float32"
        self.gradient = create_buffer(GRADIENT_BUFFER_NAME, self.shape, gradient_dtype, variable)

        self.row_mask: Variable = None
        if needs_row_mask and self.shape:
            self.row_mask = create_buffer(ROW_MASK_BUFFER_NAME, self.shape[:1], "float32", variable)

        # A separate buffer, because a checkpoint with a real sum cannot be restored into a complex one.
        self.imaginary_gradient: Variable = None
        if "complex" in dtype:
            self.imaginary_gradient = create_buffer(IMAGINARY_BUFFER_NAME, self.shape, "float32", variable)


class GradientBuffers:
    """The buffers of all variables of one accumulation cycle.

    Args:
        get_dtype: Returns the name of a variable's dtype.
        create_buffer: Creates each buffer.

    Attributes:
        entries: The buffers of each variable, in the order in which the variables were added.
        total_weight: The sum of the micro-batches' weights. weights.py explains its sign.
        weight_dtype: The dtype of `total_weight`.
    """

    def __init__(self, get_dtype: Callable[[Variable], str], create_buffer: BufferFactory) -> None:
        self.entries: List[VariableBuffers] = []
        self.total_weight: Variable = None
        self.weight_dtype = "float32"
        self._get_dtype = get_dtype
        self._create_buffer = create_buffer

    def add_variables(self, variables: Sequence[Variable], needs_row_masks: bool = False) -> List[VariableBuffers]:
        """Create and return the buffers of `variables`. The first call also creates `total_weight`."""
        dtypes = [self._get_dtype(variable) for variable in variables]
        if self.total_weight is None:
            self.weight_dtype = "float64" if "float64" in dtypes else "float32"
            self.total_weight = self._create_buffer(TOTAL_WEIGHT_BUFFER_NAME, (), self.weight_dtype, None)
        new_entries = [
            VariableBuffers(variable, dtype, self._create_buffer, needs_row_masks)
            for variable, dtype in zip(variables, dtypes)
        ]
        self.entries += new_entries
        return new_entries

    @property
    def variables(self) -> List[Variable]:
        """All buffers, in the order in which they are saved."""
        if self.total_weight is None:
            return []
        buffers = [self.total_weight]
        for entry in self.entries:
            buffers.append(entry.gradient)
            if entry.row_mask is not None:
                buffers.append(entry.row_mask)
        return buffers + [entry.imaginary_gradient for entry in self.entries if entry.imaginary_gradient is not None]


def get_buffer_shapes(
    variables: Sequence[Variable], get_dtype: Callable[[Variable], str], needs_row_masks: bool
) -> List[Shape]:
    """Return the shapes that `GradientBuffers.variables` would have for these variables, without allocating them."""
    if not variables:
        return []
    shapes = GradientBuffers(get_dtype, lambda name, shape, dtype, variable: shape)
    shapes.add_variables(variables, needs_row_masks)
    return shapes.variables
