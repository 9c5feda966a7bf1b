"""The errors for a model that would train differently in micro-batches.

A message suggests only the fixes that its model and its Keras allow.
"""

from typing import List, Sequence

from ..validation import SplitError as SplitError  # defined where `ops` can import it too

_ACCEPT_DIFFERENCE = "pass exact=False to split_batches, which accepts the difference"


class FullBatchError(SplitError):
    """A layer has to run on the full batch. It reaches the user only on standalone Keras, which has no segments."""


class DependenceError(FullBatchError):
    """A result depends on other samples.

    Attributes:
        layer_names: The layers that may be the cause.
    """

    def __init__(self, message: str, layer_names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.layer_names = layer_names


def _list_fixes(fixes: Sequence[str], allows_inexact: bool) -> str:
    sentence = ", or ".join([*fixes, _ACCEPT_DIFFERENCE] if allows_inexact else fixes)
    return sentence[0].upper() + sentence[1:] + "."


def describe_batch_size_mismatch(batch_sizes: Sequence[int] = ()) -> str:
    lengths = f": {list(batch_sizes)}" if batch_sizes else ""
    return (
        f"accumshim splits every input along its first axis, but the inputs differ in that axis{lengths}. Keep what "
        "all samples share in the model, as a weight or a constant, or repeat it for each sample."
    )


def create_single_sample_batch_norm_error(layer_name: str, is_standalone: bool) -> SplitError:
    fixes = ["set micro_batch_size to 2 or more (16 or more trains far better)"]
    if not is_standalone:  # there, a frozen layer still uses the batch's statistics
        fixes += ["pass batch_norm='full_batch'", "set trainable=False on the layer"]
    return SplitError(
        f"micro_batch_size=1 produces a micro-batch of 1 sample, for which the BatchNormalization layer '{layer_name}' "
        "has zero variance. " + _list_fixes(fixes, allows_inexact=False)
    )


def create_cross_sample_error(layer_names: List[str], reason: str, allows_inexact: bool) -> SplitError:
    names = " or ".join(f"'{name}'" for name in layer_names)
    fixes = [
        "move that computation into the last layers, the loss or the input pipeline, which see the full batch",
        "use tf.keras from TensorFlow 2.2 on",
    ]
    message = (
        f"In {names}, a sample's result depends on the other samples or on the batch size, so micro-batches would "
        f"train differently: {reason}. {_list_fixes(fixes, allows_inexact)}"
    )
    return DependenceError(message, layer_names)


def create_non_additive_error(
    result_description: str,
    layer_name: str,
    reason: str,
    fix: str,
    allows_weight: bool,
    allows_inexact: bool,
    strategy_note: str,
) -> SplitError:
    fixes = [fix]
    if allows_weight:
        fixes.append("pass its denominator as `weight`")
    message = (
        f"The {result_description} in '{layer_name}' {reason}, so the batch's value cannot be computed from those of "
        f"the micro-batches. {_list_fixes(fixes, allows_inexact)} {strategy_note}"
    )
    return DependenceError(message.rstrip(), [layer_name])


def create_probe_error(model_name: str, sample_count: int, cause: Exception) -> SplitError:
    return SplitError(
        f"'{model_name}' failed on {sample_count} samples. If it assumes a certain batch size, it cannot run in "
        "micro-batches: read that size from the input's shape, and pass each tensor of the batch as an argument. "
        f"The error was: {cause}"
    )


def create_batch_attribute_error(layer_name: str, attribute_name: str) -> SplitError:
    return SplitError(
        f"`{attribute_name}` of '{layer_name}' is a tensor with one element per sample, but only the arguments of "
        "a model are split. Pass it as an argument."
    )


def create_captured_tensor_error(model_name: str) -> SplitError:
    return SplitError(
        f"'{model_name}' reads a tensor that needs a gradient from a closure or a global variable, where gradient "
        "caching cannot find it. Store it in an attribute of a layer."
    )


def create_leaked_tensor_error(layer_name: str, allows_inexact: bool) -> SplitError:
    return SplitError(
        f"The output of '{layer_name}' is kept outside the model, where it would be only the last micro-batch's. "
        + _list_fixes(["return it from `call`"], allows_inexact)
    )


def create_stateful_layer_error(layer_name: str, allows_inexact: bool) -> SplitError:
    return FullBatchError(
        f"'{layer_name}' changes its own state when it is called, which would happen for each micro-batch. "
        + _list_fixes(["make that change outside the model, once for each batch"], allows_inexact)
    )


def create_rng_replay_error(layer_name: str, allows_inexact: bool) -> SplitError:
    fix = "draw them with Keras' or the framework's own functions, outside any tf.function, SavedModel or TF1 loop"
    return FullBatchError(
        f"'{layer_name}' draws random numbers that accumshim cannot replay. " + _list_fixes([fix], allows_inexact)
    )


def create_wrong_weight_error() -> SplitError:
    fixes = ["correct it", "omit it, which selects gradient caching"]
    return SplitError(
        "`weight` is not what the loss divides by: the weighted mean of two micro-batches' losses is not their joint "
        "loss. " + _list_fixes(fixes, allows_inexact=True)
    )
