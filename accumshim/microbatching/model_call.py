"""One call of a model, as a function from per-sample inputs to everything that the step takes from it."""

import contextlib
import functools
from typing import Any, Callable, Dict, Hashable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from ..framework_types import Layer, Metric, Model, Structure, Tensor
from ..utils.call_context import CallContext, get_mask, set_mask
from ..utils.model_inspection import deduplicate, filter_batch_norm_layers, flatten_layers, iterate_attributes
from ..utils.patching import patch_functions
from .runners.base import DEFERRED_CALL, INPUT, MASK, OUTPUT, MicroBatchRunner, ResultKey, Results
from .slicing import has_batch_axis

_OPTION_TYPES = (bool, int, float, str)
ModelFunction = Callable[..., Structure]


class _Leaf(NamedTuple):
    keys: List[ResultKey]
    assemble: Callable[[Dict[str, Tensor]], Tensor]


class StructureTemplate:
    """A nested structure without its tensors, so that it can outlive its micro-batch."""

    def __init__(self, runner: MicroBatchRunner, structure: Structure, leaves: Dict[int, _Leaf]) -> None:
        values = runner.tree.flatten(structure)
        self._runner = runner
        self._tensor_leaves = leaves
        self._other_values = [None if index in leaves else value for index, value in enumerate(values)]
        self._structure = runner.tree.pack_sequence_as(structure, [0] * len(values))

    def fill(self, tensors: Results) -> Structure:
        """Return the structure with these `tensors`, which have the keys that `extract_tensors` returned."""
        values = list(self._other_values)
        for index, leaf in self._tensor_leaves.items():
            parts = {key.part: tensors[key] for key in leaf.keys}
            values[index] = leaf.assemble(parts)
            set_mask(values[index], parts.get(MASK), self._runner.keras)
        return self._runner.tree.pack_sequence_as(self._structure, values)


def extract_tensors(
    runner: MicroBatchRunner, structure: Structure, base_key: ResultKey
) -> Tuple[StructureTemplate, Results]:
    """Separate a structure from its tensors, which include their Keras masks and their logits."""
    tensors: Results = {}
    leaves = {}
    for index, value in enumerate(runner.tree.flatten(structure)):
        if not runner.ops.is_tensor(value):
            continue
        parts, assemble = runner.decompose_output(value)
        mask = get_mask(value, runner.keras)
        if mask is not None:
            parts = {**parts, MASK: mask}
        leaf_tensors = {base_key._replace(leaf_index=index, part=part): tensor for part, tensor in parts.items()}
        tensors.update(leaf_tensors)
        leaves[index] = _Leaf(list(leaf_tensors), assemble)
    return StructureTemplate(runner, structure, leaves), tensors


class DeferredCall(NamedTuple):
    """A call with which a layer adds a loss or updates a metric. It is made once, for the full batch."""

    description: str
    function: Callable[..., object]
    arguments: Structure  # positional and keyword


@contextlib.contextmanager
def _defer_calls(
    runner: MicroBatchRunner, metrics: List[Metric], on_loss_read: Callable[[], None]
) -> Iterator[List[DeferredCall]]:
    calls: List[DeferredCall] = []

    def defer(_description: str, _function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        calls.append(DeferredCall(_description, _function, (args, kwargs)))

    def add_loss(original: Callable[..., None], layer: Layer, losses: Structure, **options: object) -> None:
        if callable(losses):  # a weight regularizer
            original(layer, losses, **options)
        else:
            defer(f"loss that '{layer.name}' adds", functools.partial(original, layer), losses)

    def add_metric(original: Callable[..., None], layer: Layer, value: Tensor, *args: Any, **kwargs: Any) -> None:
        if not hasattr(value, "_metric_obj"):  # otherwise it is the result of a metric whose update is deferred
            defer(f"metric that '{layer.name}' adds", functools.partial(original, layer), value, *args, **kwargs)

    def get_losses(original: Callable[[Layer], List[Tensor]], layer: Layer) -> List[Tensor]:
        if calls:
            on_loss_read()
        return original(layer)

    with contextlib.ExitStack() as stack:
        layer_class = runner.keras.module.layers.Layer
        stack.enter_context(patch_functions(layer_class, add_loss=add_loss, add_metric=add_metric, losses=get_losses))
        for metric in metrics:
            defer_update = functools.partial(defer, f"metric '{metric.name}'")
            stack.enter_context(patch_functions(metric, update_state=defer_update))
        yield calls


class ModelCall:
    """One call of a model.

    Args:
        runner: The framework's runner.
        model: The model.
        context: Provides the `training` flag and the dtype policy, also when the backward pass repeats the call.
        function: The model's original `call`.
        args: Its positional arguments.
        kwargs: Its keyword arguments.

    Attributes:
        layers: The model, followed by its layers.
        inputs: The tensors among the arguments that have a batch axis.
        attribute_tensors: The tensors in the attributes of `layers`.
        scalar_count: How many `inputs`, at the end, repeat a scalar argument.
        signature: Calls with the same signature are probed once.
        on_loss_read: Is called when a layer reads `losses`, which lacks those that have been deferred.
    """

    def __init__(
        self,
        runner: MicroBatchRunner,
        model: Model,
        context: CallContext,
        function: ModelFunction,
        args: Sequence[object],
        kwargs: Dict[str, object],
    ) -> None:
        self._runner = runner
        self.model = model
        self._context = context
        self._function = function
        self._args = args
        self._kwargs = kwargs
        self._training = context.get_training_flag()
        self.layers: List[Layer] = []
        self.on_loss_read: Callable[[], None] = lambda: None
        self._outer_metrics: List[Metric] = []
        self.refresh_layers()

        self._argument_template, tensors = extract_tensors(runner, (args, kwargs), ResultKey(INPUT))
        self._scalars = {key: tensor for key, tensor in tensors.items() if not has_batch_axis(runner.ops, tensor)}
        self._input_keys = [key for key in tensors if key not in self._scalars]
        self.inputs = [runner.ops.convert_to_tensor(tensors[key]) for key in self._input_keys]
        self.scalar_count = 0

        options = [value for value in runner.tree.flatten((args, kwargs)) if value is not self._training]
        flags = [value if isinstance(value, str) else bool(value) for value in options if type(value) in _OPTION_TYPES]
        frozen_ids = [id(layer) for layer in filter_batch_norm_layers(self.layers, runner.keras) if not layer.trainable]
        self.signature: Hashable = (self._training, len(self.inputs), *flags, *frozen_ids)
        self._output_template: Optional[StructureTemplate] = None
        self._deferred_templates: List[Tuple[Callable[..., object], StructureTemplate]] = []

    def refresh_layers(self) -> None:
        """Find the layers and their metrics again. Building the model may have created new ones."""
        self.layers[:] = flatten_layers(self.model, self._runner.keras)
        metric_class = self._runner.keras.module.metrics.Metric
        attribute_values = [value for layer in self.layers for value in iterate_attributes(layer)]
        self._metrics = deduplicate(value for value in attribute_values if isinstance(value, metric_class))
        tensor_types = {cls for cls in set(map(type, attribute_values)) if "Tensor" in cls.__name__}
        self.attribute_tensors = deduplicate(value for value in attribute_values if type(value) in tensor_types)

    def broadcast_scalars(self, batch_size: Tensor) -> None:
        """Turn each scalar tensor among the arguments into a per-sample input, through which its gradient can flow."""
        self._input_keys += list(self._scalars)
        self.scalar_count = len(self._scalars)
        self.inputs += [self._runner.ops.repeat(scalar, batch_size) for scalar in self._scalars.values()]

    def include_metrics(self, outer_call: "ModelCall") -> None:
        """For a segment, also defer the updates of the metrics that other layers of its model hold."""
        self._outer_metrics = outer_call._metrics

    def include_scalars(self) -> None:
        """Append the scalar tensors among the arguments to `inputs` as they are, for a call that is not split."""
        self._input_keys += list(self._scalars)
        self.inputs += map(self._runner.ops.convert_to_tensor, self._scalars.values())
        self._scalars = {}

    def run_unsplit(self) -> Structure:
        return self._function(*self._args, **self._kwargs)

    def build(self, inputs: List[Tensor]) -> None:
        """Like `run`, but only from inside the model's own call, so that new weights get their usual names."""
        self._run(inputs, lambda training, action: action(), self._training)

    def run(self, inputs: List[Tensor]) -> Results:
        """Call the model on a slice of `inputs`, and return its outputs and the arguments of its deferred calls."""
        return self._run(inputs, self._context.run, self._training)

    def run_in_inference_mode(self, inputs: List[Tensor]) -> Results:
        return self._run(inputs, self._context.run, training=False)

    def finish(self, results: Results) -> Structure:
        """Make the deferred calls with the full batch's `results`, and return the model's outputs."""
        assert self._output_template is not None
        for function, template in self._deferred_templates:
            args, kwargs = template.fill(results)
            function(*args, **kwargs)
        return self._output_template.fill(results)

    def _run(
        self,
        inputs: List[Tensor],
        run_in_context: Callable[[Tensor, Callable[[], Structure]], Structure],
        training: Optional[Tensor],
    ) -> Results:
        tensors = {key: tensor[0] if key in self._scalars else tensor for key, tensor in zip(self._input_keys, inputs)}
        args, kwargs = self._argument_template.fill(tensors)
        if training is not self._training and "training" in kwargs:
            kwargs = {**kwargs, "training": training}
        metrics = deduplicate(self._metrics + self._outer_metrics)
        with _defer_calls(self._runner, metrics, self.on_loss_read) as deferred_calls:
            outputs = run_in_context(training, lambda: self._function(*args, **kwargs))

        self._output_template, results = extract_tensors(self._runner, outputs, ResultKey(OUTPUT, description="output"))
        self._deferred_templates = []
        for index, call in enumerate(deferred_calls):
            base_key = ResultKey(DEFERRED_CALL, index, description=call.description)
            template, call_tensors = extract_tensors(self._runner, call.arguments, base_key)
            self._deferred_templates.append((call.function, template))
            results.update(call_tensors)
        return results
