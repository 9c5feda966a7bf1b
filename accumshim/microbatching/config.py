"""The arguments of `split_batches`, and the checks that need only the model."""

import inspect
from typing import Callable, List, NamedTuple, Optional

from ..detection import Keras
from ..framework_types import Layer, Model, Structure, Tensor
from ..utils.model_inspection import filter_batch_norm_layers, flatten_layers, get_model_optimizers
from ..utils.wrappers import has_accumulation
from .errors import SplitError

AUTO = "auto"
# The other values of `batch_norm`.
FULL_BATCH = "full_batch"
MICRO_BATCH = "micro_batch"
STEP_NAMES = ("train", "test", "predict")


class SplitConfig(NamedTuple):
    model: Model
    keras: Keras
    micro_batch_size: int  # 0 until an automatic size has been selected
    weight: Optional[Callable[..., Tensor]]
    exact: bool
    memory: Optional[int] = None
    has_options: bool = True  # False for `in_pieces`, which has no `weight` or `exact` for a message to suggest
    batch_norm: str = AUTO  # here, AUTO covers only the head. The automatic size tries FULL_BATCH first

    def get_layers(self) -> List[Layer]:
        """Return the model, followed by its layers at any depth."""
        return flatten_layers(self.model, self.keras)

    def has_trainable_batch_norm(self) -> bool:
        return any(layer.trainable for layer in filter_batch_norm_layers(self.get_layers(), self.keras))

    def compute_weight(self, micro_batch: Structure) -> Tensor:
        """Call `weight` with the micro-batch as one tuple, or unpacked if it has several parameters."""
        assert self.weight is not None
        parameter_count = sum(
            parameter.default is parameter.empty or parameter.name == "sample_weight"
            for parameter in inspect.signature(self.weight).parameters.values()
        )
        arguments = tuple(micro_batch) if isinstance(micro_batch, (tuple, list)) else (micro_batch,)
        if len(arguments) == 3 and arguments[2] is None:
            arguments = arguments[:2]
        if parameter_count == 1:
            return self.weight(arguments)
        padded_arguments = (*arguments, None, None)
        return self.weight(*padded_arguments[:parameter_count])

    def validate(self) -> None:
        """Raise a SplitError unless the model and its optimizer can be split. `compile` may change the answer."""
        if any(has_accumulation(optimizer) for optimizer in get_model_optimizers(self.model)):
            raise SplitError(
                "The optimizer already accumulates. Compile with an optimizer that does not, or undo the split with "
                "split_batches(model, micro_batch_size=None)."
            )
        if type(getattr(self.model, "optimizer", None)).__name__ == "TFOptimizer":
            raise SplitError(
                "split_batches needs an optimizer from the model's own Keras, but the model has a tf.train optimizer. "
                'Compile with one such as "adam".'
            )
        self.validate_network()

    def validate_network(self) -> None:
        """Raise a SplitError unless the model's forward pass can run on micro-batches."""
        if self.keras.runs_on_nnx:
            raise SplitError(
                "In NNX mode Keras bypasses the steps that accumshim splits, so nothing would be split. "
                "Unset KERAS_NNX_ENABLED."
            )
        layers = self.get_layers()
        has_stateful_rnn = any(getattr(layer, "stateful", False) and hasattr(layer, "states") for layer in layers)
        if has_stateful_rnn or any(_has_static_batch_size(tensor) for tensor in self._get_declared_inputs()):
            raise SplitError(
                "The batch size is fixed in the model, by its input or a stateful layer, so a batch cannot be split. "
                "Use `Input(shape)`, without `batch_size` or `batch_shape`."
            )
        for layer in layers:
            if getattr(layer, "quantization_mode", None) == "float8":
                raise SplitError(
                    f"The layer '{layer.name}' computes its float8 scales from the maximum over the batch, which "
                    "differs for micro-batches. Give it another dtype policy, such as mixed_bfloat16."
                )

    def _get_declared_inputs(self) -> List[Tensor]:
        model = self.model
        if self.keras.framework == "tensorflow" and self.keras.has_train_step:
            from ..ops.tensorflow.strategies import is_tpu_strategy  # imports TensorFlow

            # There the micro-batches have static sizes, which Keras does not replace by the declared one.
            if is_tpu_strategy(model.distribute_strategy):
                return []
        # A Sequential that inferred its shapes from a first batch records that batch's size, but accepts any other.
        has_trained = getattr(getattr(model, "optimizer", None), "built", False)
        may_have_inferred_shapes = vars(model).get("_called") or has_trained or not model.built
        is_sequential = isinstance(model, self.keras.module.Sequential)
        if vars(model).get("_inferred_input_shape") or (is_sequential and may_have_inferred_shapes):
            return []
        return getattr(model, "inputs", None) or []


def _has_static_batch_size(tensor: Tensor) -> bool:
    shape = tensor.shape if hasattr(tensor, "shape") else tensor.get_shape()  # a sparse tensor on TF 1.10
    batch_size = list(shape)[0]
    return bool(getattr(batch_size, "value", batch_size))  # TF1 has Dimension objects
