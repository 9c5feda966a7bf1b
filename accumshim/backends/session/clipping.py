"""Rejects a TF1 script that clips each micro-batch's gradients, where the full batch would clip their mean."""

import re
from typing import Optional, Sequence

from ...framework_types import Tensor, Variable

# The name of the last op that each function creates. The gradient of a clip in the forward pass has other names.
_CLIP_OP_NAME = re.compile(r"(?:^|/)(clip_by_(?:value|norm|global_norm|average_norm))(?:_\d+)?(?:/_\d+(?:_\d+)?)?$")
_PASS_THROUGH_OP_TYPES = ("Identity", "CheckNumerics")

_REPLACEMENTS = {
    "clip_by_value": "AdamAccumulate(clipvalue=...) or SGDAccumulate(clipvalue=...)",
    "clip_by_global_norm": "accumulate(optimizer, accum_iters, global_clipnorm=...)",
}
_DEFAULT_REPLACEMENT = (
    "AdamAccumulate(clipnorm=...) or SGDAccumulate(clipnorm=...), or accumulate(optimizer, accum_iters, "
    "global_clipnorm=...) for one norm over all variables"
)


def validate_unclipped(gradients: Sequence[Tensor], variables: Sequence[Variable]) -> None:
    """Raise a ValueError if a gradient is the result of a `tf.clip_by_*` function."""
    for gradient, variable in zip(gradients, variables):
        function_name = _find_clip_function(gradient)
        if function_name is not None:
            replacement = _REPLACEMENTS.get(function_name, _DEFAULT_REPLACEMENT)
            raise ValueError(
                f"The gradient of {variable.name} comes from tf.{function_name}, which would clip each micro-batch, "
                "while the full batch clips their mean. Remove that call (in slim, `clip_gradient_norm`), and use "
                f"{replacement}."
            )


def _find_clip_function(gradient: Tensor) -> Optional[str]:
    values = getattr(gradient, "values", gradient)  # of an IndexedSlices
    op = getattr(values, "op", None)
    while op is not None:
        match = _CLIP_OP_NAME.search(op.name)
        if match:
            return match.group(1)
        op = op.inputs[0].op if op.type in _PASS_THROUGH_OP_TYPES else None
    return None
