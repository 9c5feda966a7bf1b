"""Micro-batches on standalone Keras 2.2 and 2.3, where the model is already a graph and has no step to replace."""

import functools
from typing import Callable, Dict, List, Optional

from ....framework_types import Model, Tensor
from ....training.models import prepare_model
from ....utils.patching import patch_attributes, patch_functions
from ...analysis.readers.graph import GraphMemoryEstimator
from ...config import STEP_NAMES, SplitConfig
from ...plan import SplitPlan, StrategyDecision
from ...planning import select_plan
from .forward_subgraph import Feeds
from .functions import AutoSizedGraphFunction, create_split_function, get_batch_shape
from .step_checker import GraphStepChecker
from .updates import FunctionSpec, create_subgraph


def install_graph_functions(model: Model, config: Optional[SplitConfig]) -> None:
    """Replace an earlier split of `model`, if there is one, by that of `config`. None only removes it."""
    has_trained = getattr(model, "train_function", None) is not None
    slot_values = model.optimizer.get_weights() if has_trained else None
    for step_name in STEP_NAMES:
        method_name = f"_make_{step_name}_function"
        vars(model).pop(method_name, None)
        if config is not None:
            vars(model)[method_name] = functools.partial(_make_function, config, step_name)
        if hasattr(model, step_name + "_function"):  # Keras recognizes an uncompiled model by the missing attribute
            setattr(model, step_name + "_function", None)

    if slot_values:  # a new training function has new slots
        model._make_train_function()
        if isinstance(model.train_function, AutoSizedGraphFunction):  # it creates them on its first batch
            model.train_function.keeps_slot_values = True
        else:
            model.optimizer.set_weights(slot_values)


def find_graph_plan(config: SplitConfig, feeds: Feeds) -> SplitPlan:
    """Return the plan of the train function for one batch. It creates no such function, which would have new slots."""
    model = config.model
    with patch_attributes(model, train_function=None):
        spec = _capture_function_spec(config, "train", _get_original_make_function(model, "train"))

    def check_step(sized_config: SplitConfig) -> StrategyDecision:
        with model.total_loss.graph.as_default():
            subgraph = create_subgraph(sized_config, spec)
        checker = GraphStepChecker(sized_config, "train", subgraph)
        checker.check(feeds)
        if checker.decision.fallback_reason:
            subgraph.validate_replay()
        return checker.decision

    estimator = GraphMemoryEstimator(config, "train", spec.inputs, spec.outputs)
    return select_plan(estimator, get_batch_shape(feeds), feeds, check_step)


def _make_function(config: SplitConfig, step_name: str) -> None:
    """Replaces `_make_train_function` and its equivalents."""
    model = config.model
    attribute_name = step_name + "_function"
    prepare_model(model, config.keras)  # an accumulator may have been assigned since the function was made
    if getattr(model, attribute_name, None) is not None:
        return
    config.validate()  # the model may have been compiled again
    make_original = _get_original_make_function(model, step_name)
    spec = _capture_function_spec(config, step_name, make_original)

    def create_unsplit_function() -> Callable[..., List[Tensor]]:
        with patch_attributes(model, **{attribute_name: None}):
            make_original()
            function: Callable[..., List[Tensor]] = getattr(model, attribute_name)
        return function

    if config.micro_batch_size:
        vars(model)[attribute_name] = create_split_function(config, step_name, spec)
    else:
        vars(model)[attribute_name] = AutoSizedGraphFunction(config, step_name, spec, create_unsplit_function)


def _get_original_make_function(model: Model, step_name: str) -> Callable[[], None]:
    return functools.partial(getattr(type(model), f"_make_{step_name}_function"), model)


def _capture_function_spec(config: SplitConfig, step_name: str, make_original: Callable[[], None]) -> FunctionSpec:
    """Have Keras collect the function's inputs, outputs and updates, which each release does differently."""
    specs = []

    def capture_spec(
        _: object, inputs: List[Tensor], outputs: List[Tensor], updates: List[Tensor], **options: object
    ) -> None:
        specs.append(FunctionSpec(inputs, outputs, updates, options))

    optimizer = getattr(config.model, "optimizer", None)
    optimizer_overrides: Dict[str, object] = {}
    if step_name == "train" and optimizer is not None:
        optimizer_overrides["get_updates"] = lambda **_: []
    with patch_attributes(optimizer, **optimizer_overrides):
        with patch_functions(config.keras.module.backend, function=capture_spec):
            make_original()
    return specs[-1]
