"""Finds the layer outputs that an eager forward pass keeps outside the model. A trace itself raises for those."""

import contextlib
import functools
import gc
import weakref
from typing import Any, Callable, List, Tuple

from ...framework_types import Layer, Structure, Tensor
from ...utils.patching import patch_functions
from ..runners.base import MicroBatchRunner
from ..slicing import has_batch_axis

_NamedReference = Tuple[str, Callable[[], Tensor]]


def find_leaking_layers(
    runner: MicroBatchRunner, layers: List[Layer], run_model: Callable[[], object], includes_inner_tensors: bool
) -> List[str]:
    """Return the layers whose output outlives `run_model`, other than in an attribute of a layer.

    With `includes_inner_tensors`, any tensor that a layer computes counts, and so does one that only a list holds.
    """
    run_and_get_references = functools.partial(_get_weak_references, runner, layers, run_model, includes_inner_tensors)

    def get_attribute_ids() -> List[int]:
        return [id(value) for layer in layers for value in vars(layer).values()]

    retained_tensors = [reference() for _, reference in run_and_get_references()]
    attribute_ids = set(get_attribute_ids())
    if all(tensor is None or id(tensor) in attribute_ids for tensor in retained_tensors):
        return []

    # A weight or a constant is the same object in a second run, and a leaked output is a new one.
    references = run_and_get_references()
    gc.collect()
    ignored_ids = {*get_attribute_ids(), *map(id, retained_tensors)}
    may_have_tape = runner.keras.framework == "tensorflow" and not includes_inner_tensors
    tape_containers = (tuple, list) if may_have_tape else ()  # a tape keeps tensors too
    return [
        layer_name
        for layer_name, reference in references
        if reference() is not None
        and id(reference()) not in ignored_ids
        and not (tape_containers and all(isinstance(item, tape_containers) for item in gc.get_referrers(reference())))
    ]


def _get_weak_references(
    runner: MicroBatchRunner, layers: List[Layer], run_model: Callable[[], object], includes_inner_tensors: bool
) -> List[_NamedReference]:
    """Run the model, and return each tensor that enters or leaves a layer with the name of its producer."""
    references: List[_NamedReference] = []
    running_layer_names = [layers[0].name]

    def record_tensor(tensor: Tensor) -> None:
        references.append((running_layer_names[-1], weakref.ref(tensor)))

    def record_tensors(structure: Structure) -> None:
        for value in runner.tree.flatten(structure):
            if has_batch_axis(runner.ops, value) and runner.ops.is_dense(value):
                record_tensor(value)

    def call_layer(layer: Layer, original: Callable[..., Structure], *args: Any, **kwargs: Any) -> Structure:
        record_tensors(args)
        running_layer_names.append(layer.name)
        outputs = original(*args, **kwargs)
        record_tensors(outputs)
        running_layer_names.pop()
        return outputs

    with contextlib.ExitStack() as stack:
        for layer in layers[1:]:
            stack.enter_context(patch_functions(layer, call=functools.partial(call_layer, layer)))
        if includes_inner_tensors:
            stack.enter_context(runner.dry_runner.observe_results(record_tensor))
        run_model()
    return references
