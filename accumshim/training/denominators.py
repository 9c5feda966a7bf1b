"""Computes the denominators of built-in losses, by which accumulators and `split_batches` weight micro-batches."""

from typing import Hashable, Iterable, List, NamedTuple, Optional, Sequence

from ..core.interfaces import ControlFlow, TensorOps
from ..core.weights import LossDenominator
from ..detection import KERAS3, Keras
from ..framework_types import SideEffects, Tensor
from ..utils.losses import divides_by_sample_weights, get_option

_RELATIVE_TOLERANCE = 1e-5
_MIN_ELEMENT_WEIGHT = 1e-12

_ALTERNATIVES_MESSAGE = (
    "Use split_batches(model) with a plain optimizer, which is exact for this loss. To accept an approximation that "
    "weights micro-batches by their sample counts, wrap a loss in a custom function."
)
_DIFFERENT_DENOMINATORS_MESSAGE = (
    "The losses of this model's outputs do not share one mask, `ignore_class` or `sample_weight`, so they divide by "
    "different counts, and no weighting of the micro-batches gives the large batch's gradient. " + _ALTERNATIVES_MESSAGE
)
_MASK_AND_ZERO_WEIGHTS_MESSAGE = (
    "An output has both a mask and sample weights of 0. This Keras divides its loss by the product of two batch-wide "
    "fractions, so no weighting of the micro-batches gives the large batch's gradient. If the weights of 0 only mark "
    "padding, remove either them or the mask. Otherwise: " + _ALTERNATIVES_MESSAGE
)


class LossTerm(NamedTuple):
    """One output's loss, with the tensors that its denominator depends on."""

    loss: object  # a `Loss` object or a function
    output: Tensor
    labels: Optional[Tensor] = None
    sample_weight: Optional[Tensor] = None
    mask: Optional[Tensor] = None


def count_samples(ops: TensorOps, values: Sequence[Tensor]) -> Optional[LossDenominator]:
    """Return the length of the first tensor in `values` that has a batch axis, or None if there is none."""
    for value in values:
        if ops.get_rank(value):
            sample_count = _to_float(ops, ops.get_dimension(value, 0))
            return LossDenominator(sample_count, _is_static_positive(sample_count))
    return None


def count_elements(ops: TensorOps, term: LossTerm) -> Tensor:
    """Count the elements that the loss averages if nothing is masked: those of the output, without its class axis."""
    output = getattr(term.output, "flat_values", term.output)
    rank = ops.get_rank(output)
    if rank is None or rank < 2:
        # Without a class axis, each sample of a ragged or dense output contributes one element.
        batch_axes = [0] if rank else []
        return _multiply_dimensions(ops, term.output, batch_axes)
    class_axis = _get_class_axis(term) % rank
    return _multiply_dimensions(ops, output, [axis for axis in range(rank) if axis != class_axis])


def depends_on_values(keras: Keras, term: LossTerm) -> bool:
    """Return whether the denominator depends on the values of a tensor, and not only on shapes."""
    return bool(_get_dependency_ids(keras, term))


def compute_term_denominator(keras: Keras, ops: TensorOps, term: LossTerm) -> LossDenominator:
    """Compute the denominator of one built-in loss, up to a factor that all micro-batches share."""
    element_count = count_elements(ops, term)
    is_positive = _is_static_positive(element_count)
    factors = _compute_factors(keras, ops, term)
    if not factors:
        return LossDenominator(element_count, is_positive)

    # Like Keras, broadcast each factor over the trailing axes of the others.
    rank = max(ops.get_rank(factor) or 0 for factor in factors)
    product: Tensor = 1.0
    for factor in factors:
        missing_axis_count = rank - (ops.get_rank(factor) or rank)
        if missing_axis_count:
            new_axes = (None,) * missing_axis_count
            factor = factor[(...,) + new_axes]
        product = product * factor

    # Keras also broadcasts the product over the elements, so scale its mean. An empty product has a sum of 0.
    size = _multiply_dimensions(ops, product, range(rank))
    nonzero_size = max(size, 1.0) if isinstance(size, float) else ops.where(size > 0, size, 1.0)
    denominator = ops.reduce_sum(product) * (element_count / nonzero_size)
    if keras.generation == KERAS3:
        # For a batch that is all padding, Keras 3 still applies the regularizers. Earlier releases compute a NaN.
        return LossDenominator(denominator + _MIN_ELEMENT_WEIGHT * element_count, is_positive)
    return LossDenominator(denominator, is_positive=False, is_nan_at_zero=True)


def compute_shared_denominator(
    keras: Keras, ops: TensorOps, control_flow: ControlFlow, terms: Sequence[LossTerm]
) -> LossDenominator:
    """Compute one denominator for all terms of a loss.

    Raises:
        ValueError: If the terms have no denominator in common. A TensorFlow graph raises when it runs instead.
    """
    # An output with more axes may have a length that varies between micro-batches, which the others do not share.
    reference_term, *other_terms = sorted(terms, key=lambda term: ops.get_rank(term.output) or 0)
    denominator = compute_term_denominator(keras, ops, reference_term)

    assertions: List[SideEffects] = []
    for term in other_terms:
        if _get_dependency_ids(keras, term) != _get_dependency_ids(keras, reference_term):
            # Compare the denominators per element, cross-multiplied.
            actual = compute_term_denominator(keras, ops, term).value * count_elements(ops, reference_term)
            expected = denominator.value * count_elements(ops, term)
            is_close = abs(actual - expected) <= _RELATIVE_TOLERANCE * expected
            assertions.append(control_flow.assert_true(is_close, _DIFFERENT_DENOMINATORS_MESSAGE))
    if keras.loss_counts_nonzero_weights:
        for term in terms:
            if term.mask is not None and term.sample_weight is not None:
                is_nonzero = ops.not_equal(ops.detach(term.sample_weight), 0)
                zero_count = ops.reduce_sum(1 - ops.detach(is_nonzero))
                assertions.append(control_flow.assert_true(zero_count < 1, _MASK_AND_ZERO_WEIGHTS_MESSAGE))

    if all(assertion is None for assertion in assertions):
        return denominator
    with control_flow.control_dependencies(assertions):
        return denominator._replace(value=ops.detach(denominator.value))


def _depends_on_mask(keras: Keras, term: LossTerm) -> bool:
    if term.mask is None:
        return False
    divides_by_mask = keras.loss_divides_by_mask or keras.loss_counts_nonzero_weights
    return divides_by_mask or _divides_by_weight_sum(keras, term)


def _depends_on_sample_weight(keras: Keras, term: LossTerm) -> bool:
    if term.sample_weight is None:
        return False
    return _divides_by_weight_sum(keras, term) or keras.loss_counts_nonzero_weights


def _depends_on_labels(term: LossTerm) -> bool:
    is_ragged = hasattr(term.output, "flat_values")  # Keras' ragged losses drop the mask of the ignored labels
    if term.labels is None or is_ragged:
        return False
    return get_option(term.loss, "ignore_class") is not None


def _divides_by_weight_sum(keras: Keras, term: LossTerm) -> bool:
    if divides_by_sample_weights(term.loss):
        return True
    is_function = not hasattr(term.loss, "reduction")
    return is_function and keras.loss_functions_sum_weights


def _get_dependency_ids(keras: Keras, term: LossTerm) -> List[Hashable]:
    """Identify the tensors whose values determine the denominator. The result is empty if only shapes do."""
    dependency_ids: List[Hashable] = []
    if _depends_on_mask(keras, term):
        dependency_ids.append(id(term.mask))
    if _depends_on_sample_weight(keras, term):
        dependency_ids.append(id(term.sample_weight))
    if _depends_on_labels(term):
        dependency_ids.append((id(term.labels), get_option(term.loss, "ignore_class")))
    return dependency_ids


def _compute_factors(keras: Keras, ops: TensorOps, term: LossTerm) -> List[Tensor]:
    """Return float32 tensors whose product is the contribution of each loss element to the denominator."""
    factors = []
    if _depends_on_mask(keras, term):
        factors.append(term.mask)
    if _depends_on_labels(term):
        factors.append(_compute_label_mask(ops, term))
    if _depends_on_sample_weight(keras, term):
        sample_weight = ops.detach(term.sample_weight)
        if keras.loss_counts_nonzero_weights:
            factors.append(ops.not_equal(sample_weight, 0))
        else:
            factors.append(sample_weight)
    return [ops.cast(ops.detach(factor), "float32") for factor in factors]


def _compute_label_mask(ops: TensorOps, term: LossTerm) -> Tensor:
    """Return a tensor without a class axis that is 0 where the label equals `ignore_class`."""
    labels = ops.detach(term.labels)
    is_counted = ops.not_equal(labels, get_option(term.loss, "ignore_class"))
    has_class_axis = ops.get_rank(labels) == ops.get_rank(term.output)
    if has_class_axis:
        return ops.reduce_sum(ops.detach(is_counted), _get_class_axis(term))
    return is_counted


def _get_class_axis(term: LossTerm) -> int:
    axis = get_option(term.loss, "axis")
    return axis if isinstance(axis, int) else -1


def _multiply_dimensions(ops: TensorOps, value: Tensor, axes: Iterable[int]) -> Tensor:
    """Return the product of the lengths of `axes`. It is a Python float if all of them are static."""
    product = 1.0
    for axis in axes:
        product = product * _to_float(ops, ops.get_dimension(value, axis))
    return product


def _to_float(ops: TensorOps, length: Tensor) -> Tensor:
    return float(length) if isinstance(length, int) else ops.cast(length, "float32")


def _is_static_positive(count: Tensor) -> bool:
    return isinstance(count, float) and count > 0
