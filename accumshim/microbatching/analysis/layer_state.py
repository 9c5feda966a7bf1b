"""Finds the variables that a dry run of a model or of a step has to restore."""

import contextlib
from typing import Iterator, List, Sequence

from ...framework_types import Layer, Model, Variable
from ...utils.model_inspection import deduplicate, get_seed_states, get_variables, iterate_attributes
from ..runners.base import LayerState, MicroBatchRunner


def get_layer_state(
    runner: MicroBatchRunner, layers: List[Layer], seed_generators: Sequence[object] = ()
) -> LayerState:
    """Return the variables of a network, given as `layers`, and those of further `seed_generators`."""
    framework_state = runner.dry_runner.get_framework_state(layers)
    attribute_values = [value for layer in layers for value in iterate_attributes(layer)]
    rng_states = get_seed_states([*seed_generators, *attribute_values], runner.keras) + framework_state.rng_states
    rng_state_ids = set(map(id, rng_states))
    all_variables = get_variables(layers[0]) + framework_state.other_variables
    other_variables = [variable for variable in all_variables if id(variable) not in rng_state_ids]
    return LayerState(deduplicate(rng_states), other_variables)


def get_metric_variables(model: Model) -> List[Variable]:
    return [variable for metric in model.metrics for variable in get_variables(metric)]


@contextlib.contextmanager
def reset_new_metric_variables(runner: MicroBatchRunner, model: Model) -> Iterator[None]:
    """Enclose dry runs of a step, which cannot restore the metric variables that they create."""
    existing_ids = set(map(id, get_metric_variables(model)))
    try:
        yield
    finally:
        for variable in get_metric_variables(model):
            if id(variable) not in existing_ids:
                local_variable = runner.dry_runner.get_local_variable(variable)
                local_variable.assign(local_variable.value * 0)
