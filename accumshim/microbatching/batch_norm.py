"""Updates BatchNormalization's moving statistics once for each batch, from the pooled moments of its micro-batches."""

import contextlib
import functools
import inspect
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple

from ..detection import KERAS3, Keras
from ..framework_types import Layer, Tensor, Variable
from ..utils.model_inspection import filter_batch_norm_layers
from ..utils.patching import patch_functions
from .errors import SplitError
from .runners.base import BATCH_NORM, MicroBatchRunner, ResultKey, Results
from .slicing import divide_counts, scale_tensor

# A head may need this fraction of a micro-batch's memory, or in any case this number of elements (32 MB in float32).
_MAX_HEAD_FRACTION = 0.1
_NEGLIGIBLE_ELEMENT_COUNT = 2**23
_ASSUMED_BATCH_SIZE = 4096


def is_head_small(head_count: float, batch_size: int, activation_count: float, micro_batch_size: int) -> bool:
    """Return whether a step that fits in memory still does if a head runs on the full batch.

    Args:
        head_count: The elements per sample that the head needs.
        batch_size: That of the full batch, or 0 if it is unknown.
        activation_count: The elements per sample of the part that runs in micro-batches.
        micro_batch_size: Their size.
    """
    max_element_count = max(_MAX_HEAD_FRACTION * activation_count * micro_batch_size, _NEGLIGIBLE_ELEMENT_COUNT)
    return head_count * (batch_size or _ASSUMED_BATCH_SIZE) <= max_element_count


def filter_poolable_layers(layers: List[Layer], keras: Keras) -> List[Layer]:
    """Return the BatchNormalization layers whose state is two moving averages, so without `renorm` or ghost batches."""
    return [
        layer
        for layer in filter_batch_norm_layers(layers, keras)
        if not getattr(layer, "renorm", False) and not getattr(layer, "virtual_batch_size", None)
    ]


def validate_unsynchronized(layers: List[Layer], keras: Keras) -> None:
    for layer in filter_poolable_layers(layers, keras):
        is_synchronized = getattr(layer, "synchronized", False) or "Sync" in type(layer).__name__
        if layer.trainable and is_synchronized:
            raise SplitError(
                f"'{layer.name}' is synchronized, but with gradient caching each replica runs its micro-batches "
                "independently. Pass batch_norm='full_batch', or use BatchNormalization with synchronized=False."
            )


def pool_moments(
    fractions: Tensor, means: Tensor, variances: Tensor, sum_first_axis: Callable[[Tensor], Tensor]
) -> Tuple[Tensor, Tensor]:
    """Return the mean and variance of all values, from those of groups whose `fractions` add up to 1."""
    mean = sum_first_axis(fractions * means)
    variance = sum_first_axis(fractions * (variances + (means - mean) ** 2))
    return mean, variance


def call_in_inference_mode(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return original(*args, **{**kwargs, "training": False})


@contextlib.contextmanager
def use_inference_mode(layers: List[Layer], keras: Keras) -> Iterator[None]:
    """Keep BatchNormalization from depending on other samples, so that the checks see whether another layer does."""
    with contextlib.ExitStack() as stack:
        for layer in filter_poolable_layers(layers, keras):
            if _accepts_training_argument(layer):
                stack.enter_context(patch_functions(layer, call=call_in_inference_mode))
        yield


def _accepts_training_argument(layer: Layer) -> bool:
    layer_class: Any = type(layer)  # the instance may have a patched `call`
    parameters = inspect.signature(layer_class.call).parameters
    return "training" in parameters or any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())


def _has_unbiased_variance(layer: Layer) -> bool:
    """tf.keras' fused kernel divides by one less than the count."""
    return bool(getattr(layer, "fused", False))


class BatchNormCall(NamedTuple):
    """The moments of one micro-batch in one call of a layer that is training."""

    layer: Layer
    mean: Tensor
    variance: Tensor  # biased
    value_count: Tensor  # for each channel


class BatchNormMoments:
    """Records what the layers would write to their moving statistics while one micro-batch runs."""

    def __init__(self, runner: MicroBatchRunner, layers: List[Layer]) -> None:
        self.calls: List[BatchNormCall] = []
        self._runner = runner
        self._ops = runner.ops
        self._layers = filter_poolable_layers(layers, runner.keras)
        self._trace_id = runner.get_trace_id()

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(patch_functions(layer, call=functools.partial(self._call_layer, layer)))
            yield

    def get_per_sample_results(self, micro_batch_size: Tensor) -> Results:
        """Give each sample the moments and its fraction of the count, so that they concatenate like any result."""
        results = {}
        for index, call in enumerate(self.calls):
            count_per_sample = divide_counts(self._ops, call.value_count, micro_batch_size)
            for part, value in (("mean", call.mean), ("variance", call.variance), ("count", count_per_sample)):
                results[ResultKey(BATCH_NORM, index, part=part)] = self._ops.repeat(value, micro_batch_size)
        return results

    def update_moving_statistics(self, results: Results) -> None:
        """Take one step of the moving averages. `results` has `get_per_sample_results` for the full batch."""
        ops = self._ops
        for index, call in enumerate(self.calls):
            layer = call.layer
            counts = results[ResultKey(BATCH_NORM, index, part="count")]
            means = results[ResultKey(BATCH_NORM, index, part="mean")]
            variances = results[ResultKey(BATCH_NORM, index, part="variance")]

            total_count = ops.reduce_sum(counts)
            fractions = ops.cast(divide_counts(ops, counts, total_count), ops.get_dtype(means))
            fractions = fractions[(...,) + (None,) * (len(means.shape) - 1)]
            mean, variance = pool_moments(fractions, means, variances, lambda value: ops.reduce_sum(value, 0))
            if _has_unbiased_variance(layer):
                variance = scale_tensor(ops, variance, divide_counts(ops, total_count, total_count - 1))

            decay = ops.detach(total_count > 0) * (1 - layer.momentum)  # a replica may have got no samples
            for variable, batch_value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
                old_value = ops.detach(variable)
                new_value = old_value + scale_tensor(ops, batch_value - old_value, decay)
                variable.assign(ops.cast(new_value, ops.get_dtype(variable)))

    def _call_layer(
        self, layer: Layer, original: Callable[..., Tensor], inputs: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        moments: Dict[str, Tensor] = {}
        with self._capture_assignments(layer, moments):
            outputs = self._runner.convert_with_autograph(original)(inputs, *args, **kwargs)
        if not moments:  # the layer is not training
            return outputs
        if self._runner.get_trace_id() is not self._trace_id:
            raise SplitError(
                f"The statistics of '{layer.name}' cannot be pooled over the micro-batches, because it trains inside a "
                "loop, a conditional or a tf.function of its own. Call it outside, or set trainable=False on it."
            )
        value_count = self._count_values(layer, inputs, kwargs.get("mask"))
        variance = moments["variance"]
        if _has_unbiased_variance(layer):
            variance = scale_tensor(self._ops, variance, divide_counts(self._ops, value_count - 1, value_count))
        self.calls.append(BatchNormCall(layer, moments["mean"], variance, value_count))
        return outputs

    @contextlib.contextmanager
    def _capture_assignments(self, layer: Layer, moments: Dict[str, Tensor]) -> Iterator[None]:
        """Store the micro-batch's "mean" and "variance" in `moments`, in place of assigning the moving statistics."""

        def capture_moment(_: object, variable: Variable, value: Tensor, *other_arguments: object) -> Tensor:
            moments["mean" if variable is layer.moving_mean else "variance"] = self._ops.detach(value)
            return value

        def capture_average(_: object, variable: Variable, new_average: Tensor) -> Tensor:
            moment = self._ops.detach(new_average)
            if layer.momentum < 1:
                old_average = self._ops.detach(variable)
                moment = old_average + (moment - old_average) / (1 - layer.momentum)
            moments["mean" if variable is layer.moving_mean else "variance"] = moment
            return new_average

        def capture_assign(variable: Variable, original: object, value: Tensor) -> Tensor:
            return capture_average(original, variable, value)

        with contextlib.ExitStack() as stack:
            if self._runner.keras.generation == KERAS3:
                for variable in (layer.moving_mean, layer.moving_variance):
                    stack.enter_context(patch_functions(variable, assign=functools.partial(capture_assign, variable)))
            else:  # tf.keras' fused kernel computes the new averages itself
                stack.enter_context(
                    patch_functions(layer, _assign_new_value=capture_average, _assign_moving_average=capture_moment)
                )
            yield

    def _count_values(self, layer: Layer, inputs: Tensor, mask: Optional[Tensor]) -> Tensor:
        ops = self._ops
        if mask is not None and not getattr(layer, "fused", False):
            return ops.reduce_sum(ops.detach(mask))
        return ops.detach(ops.get_size(inputs) // ops.get_size(layer.moving_mean))
