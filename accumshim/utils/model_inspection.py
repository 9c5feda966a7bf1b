"""Finds the layers, optimizers and variables inside a model, at any depth and on any Keras."""

from collections.abc import Mapping
from typing import Any, Iterable, Iterator, List, Optional, Sequence, Set, TypeVar

from ..detection import KERAS3, Keras, get_generation, get_keras_of_class
from ..framework_types import FrameworkObject, Layer, Model, Optimizer, Structure, Variable
from .losses import is_builtin

_T = TypeVar("_T")

# Most attributes have one of these types. Testing for them first avoids a slow `isinstance` with an abstract class.
_PRIMITIVE_TYPES = {type(None), bool, int, float, str}


def get_model_keras(model: object) -> Keras:
    """Return the Keras package of `model`.

    Raises:
        TypeError: If `model` is not a Keras model.
    """
    keras = get_keras_of_class(type(model))
    if keras is None or not isinstance(model, keras.module.Model):
        raise TypeError(f"Expected a Keras model. Received: model={model!r}.")
    return keras


def iterate_attributes(instance: object) -> Iterator[Any]:
    """Yield the values of an object's attributes, including those nested in lists, tuples and mappings."""
    return iterate_leaves(vars(instance))


def iterate_leaves(structure: Structure) -> Iterator[Any]:
    """Yield the values nested in lists, tuples and mappings, last first. Each container is visited once."""
    stack = [structure]
    visited_ids: Set[int] = set()
    while stack:
        value = stack.pop()
        if type(value) in _PRIMITIVE_TYPES or not isinstance(value, (list, tuple, Mapping)):
            yield value
        elif id(value) not in visited_ids:
            visited_ids.add(id(value))
            children = value.values() if isinstance(value, Mapping) else value
            stack.extend(children)


def flatten_layers(model: Layer, keras: Keras) -> List[Layer]:
    """Return `model` and all its layers. `model.layers` omits those inside wrappers and custom layers."""
    layer_class = keras.module.layers.Layer
    layers = [model]
    visited_ids = {id(model)}
    for layer in layers:  # breadth-first: the loop also visits the layers that it appends
        for value in iterate_attributes(layer):
            if isinstance(value, layer_class) and id(value) not in visited_ids:
                visited_ids.add(id(value))
                layers.append(value)
    return layers


def flatten_optimizers(optimizer: Optimizer) -> List[Optimizer]:
    """Return `optimizer` and the optimizers that it wraps at any depth, outermost first."""
    optimizers = [optimizer]
    for outer_optimizer in optimizers:  # breadth-first: the loop also visits the optimizers that it appends
        for value in iterate_attributes(outer_optimizer):
            if get_generation(value) is None:
                continue
            if not any(is_same_optimizer(value, visited) for visited in optimizers):
                optimizers.append(value)
    return optimizers


def is_same_optimizer(first: object, second: object) -> bool:
    """Return whether two objects share one `__dict__`, as an accumulator, its inner optimizer and their proxies do."""
    return vars(first) is vars(second)


def has_accumulation_state(optimizer: object) -> bool:
    """Return whether `optimizer` is an accumulator, or shares the attributes of one."""
    return "_accumulation" in vars(optimizer)


def is_accumulator(optimizer: object) -> bool:
    """Return whether `optimizer` is an accumulator. The inner optimizer shares its attributes, but not its class."""
    return has_accumulation_state(optimizer) and hasattr(type(optimizer), "accum_iters")


def get_model_optimizers(model: Model) -> List[Optimizer]:
    """Return the distinct optimizers among the model's attributes, without those that they wrap."""
    return deduplicate(value for value in iterate_attributes(model) if get_generation(value) is not None)


def deduplicate(objects: Iterable[_T]) -> List[_T]:
    """Remove repeats by identity, and keep the order. Variables cannot be hashed or compared."""
    return list({id(value): value for value in objects}.values())


def is_split_model(model: Model) -> bool:
    """Return whether `split_batches` is enabled for `model`."""
    return bool(vars(model).get("micro_batch_size"))


def get_accumulators(model: Model) -> List[Optimizer]:
    """Return the accumulators among the model's attributes, at any depth, with that of `model.optimizer` first."""
    main_optimizer = getattr(model, "optimizer", None)
    outer_optimizers = sorted(get_model_optimizers(model), key=lambda optimizer: optimizer is not main_optimizer)
    accumulators_by_state_id = {}
    for outer_optimizer in outer_optimizers:
        for optimizer in flatten_optimizers(outer_optimizer):
            if is_accumulator(optimizer):
                accumulators_by_state_id[id(vars(optimizer))] = optimizer
    return list(accumulators_by_state_id.values())


def is_compiled_with(model: Model, optimizer: object) -> bool:
    """Return whether `optimizer` is among the model's attributes, possibly inside a wrapper."""
    for outer_optimizer in get_model_optimizers(model):
        if any(is_same_optimizer(candidate, optimizer) for candidate in flatten_optimizers(outer_optimizer)):
            return True
    return False


def find_overridden_method(model: Model, *names: str) -> Optional[str]:
    """Return the first of `names` whose method is not defined by Keras, or None if all are.

    A step that `split_batches` has installed counts as the method that it wraps.
    """
    for name in names:
        method = getattr(model, name, None)
        method = getattr(method, "original_step", method)
        if method is not None and not is_builtin(method):
            return name
    return None


def get_variables(layer: FrameworkObject) -> List[Variable]:
    """Return the variables of a layer or a metric."""
    try:
        # tf.keras also lists lookup tables, which have no `assign`.
        return [variable for variable in layer.variables if hasattr(variable, "assign")]
    except ValueError:  # tf.keras raises this for a model that is not built yet
        return [variable for sublayer in layer.layers for variable in get_variables(sublayer)]


def get_seed_states(values: Iterable[object], keras: Keras) -> List[Variable]:
    """Return the state variables of those `values` that are Keras 3 seed generators."""
    if keras.generation != KERAS3:
        return []
    seed_generator_class = keras.module.random.SeedGenerator
    return [value.state for value in values if isinstance(value, seed_generator_class)]


def filter_batch_norm_layers(layers: Sequence[Layer], keras: Keras) -> List[Layer]:
    """Return those of `layers` that are BatchNormalization layers of any variant."""
    # On tf.keras, the public class has a base class in common with SyncBatchNormalization and the v1 layer.
    bases = keras.module.layers.BatchNormalization.__mro__
    batch_norm_bases = [base for base in bases if base.__name__.startswith("BatchNormalization")]
    return [layer for layer in layers if isinstance(layer, batch_norm_bases[-1])]
