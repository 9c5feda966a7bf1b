"""Observes the training steps that do not use `train_step`.

Those are the steps of standalone Keras, and of tf.keras in graph mode or before TF 2.2.
"""

from types import ModuleType
from typing import Callable, List, Optional, Sequence

from ..core.interfaces import Updater
from ..core.weights import LossDenominator
from ..detection import Keras
from ..framework_types import Model, Structure, Tensor
from ..utils.call_context import get_mask
from ..utils.model_inspection import iterate_leaves
from ..utils.patching import patch_functions
from .denominators import LossTerm
from .step import TrainingStep, find_all_reduce_group


class GraphStep(TrainingStep):
    """The step that `_make_train_function` builds from the model's symbolic tensors."""

    def __init__(self, model: Model, keras: Keras) -> None:
        targets = getattr(model, "_feed_targets", ())
        fed_inputs = getattr(model, "_feed_inputs", ())
        all_inputs = model.inputs or ()
        group = find_all_reduce_group(model, keras, has_builtin_step=False)
        super().__init__(model, keras, [*targets, *fed_inputs, *all_inputs], group)

    def compute_denominator(self, updater: Updater) -> Optional[LossDenominator]:
        sample_weights = getattr(self.model, "sample_weights", None)
        self.terms = _create_terms(self.model, self.keras, self.model.outputs, sample_weights, self._get_output_masks())
        return super().compute_denominator(updater)

    def _get_output_masks(self) -> List[Optional[Tensor]]:
        model = self.model
        if not self.keras.is_standalone:
            return [get_mask(output, self.keras) for output in model.outputs]
        masks = model.compute_mask(model.inputs, mask=None)  # cached since `compile`
        return masks if isinstance(masks, list) else [masks] * len(model.outputs)


def run_eager_step(
    keras: Keras,
    eager_module: ModuleType,
    process_batch: Callable[..., object],
    model: Model,
    inputs: Structure,
    targets: Structure,
    **options: Structure,
) -> object:
    """Run one eager training step of tf.keras before TF 2.2 as the current step.

    Args:
        keras: The model's Keras package.
        eager_module: Its private module `training_eager`.
        process_batch: The original `_process_single_batch` of that module, which receives the remaining arguments.
        model: The model that is being trained.
        inputs: The inputs of the micro-batch.
        targets: Its targets.
        **options: Keyword arguments, such as `sample_weights`.

    Returns:
        The result of `process_batch`.
    """
    batch = [*iterate_leaves(targets), *iterate_leaves(inputs)]
    step = TrainingStep(model, keras, batch, find_all_reduce_group(model, keras, has_builtin_step=False))

    def record_terms(compute_loss: Callable[..., Structure], *args: object, **kwargs: object) -> Structure:
        results = compute_loss(*args, **kwargs)
        outputs = results[0]
        has_masks = len(results) > 3  # from TF 1.12 on, the masks are the last result
        masks = results[-1] if has_masks else [get_mask(output, keras) for output in outputs]
        step.terms = _create_terms(model, keras, outputs, options.get("sample_weights"), masks)
        return results

    with patch_functions(eager_module, _model_loss=record_terms), step:
        return process_batch(model, inputs, targets, **options)


def _create_terms(
    model: Model,
    keras: Keras,
    outputs: Sequence[Tensor],
    sample_weights: Optional[Sequence[Tensor]],
    masks: Sequence[Optional[Tensor]],
) -> List[LossTerm]:
    # From tf.keras 1.14 on, the losses of these steps divide by the element count alone.
    uses_masks_and_weights = keras.loss_counts_nonzero_weights or keras.loss_functions_sum_weights
    terms = []
    for index, (loss, output) in enumerate(zip(model.loss_functions, outputs)):
        if loss is None:
            continue
        if uses_masks_and_weights:
            sample_weight = sample_weights[index] if sample_weights else None
            terms.append(LossTerm(loss, output, sample_weight=sample_weight, mask=masks[index]))
        else:
            terms.append(LossTerm(loss, output))
    return terms
