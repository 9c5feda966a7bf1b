"""The layers of one segment, with the part of a model's interface that the checks use."""

from typing import Callable, List

from ...framework_types import Layer, Model, Variable
from ...utils.call_context import get_dtype_policy
from ...utils.losses import is_builtin
from ...utils.model_inspection import deduplicate, flatten_layers, get_variables
from ..analysis.layer_state import get_layer_state
from ..runners.base import MicroBatchRunner
from .plan import SegmentPlan


class LayerGroup:
    """Stands for the model in the call of a segment. It is no Keras layer, so Keras does not track or save it.

    Args:
        runner: The framework's runner.
        parent: The layer that calls `layers`. They inherit its name scope and its dtype policy.
        layers: The layers of the segment.
        shared_variables: Variables of other layers that the segment may read or assign.
    """

    built = True

    def __init__(
        self, runner: MicroBatchRunner, parent: Layer, layers: List[Layer], shared_variables: List[Variable]
    ) -> None:
        self.name = parent.name
        self.dtype_policy = get_dtype_policy(parent)
        self.layers = deduplicate(layer for layer in layers if isinstance(layer, runner.keras.module.layers.Layer))
        # A function, because the analysis takes the tensors in a layer's attributes for those of the step.
        self._get_shared_variables: Callable[[], List[Variable]] = lambda: shared_variables

    @property
    def variables(self) -> List[Variable]:
        own_variables = [variable for layer in self.layers for variable in get_variables(layer)]
        return deduplicate(own_variables + self._get_shared_variables())

    @property
    def trainable_weights(self) -> List[Variable]:
        return deduplicate(weight for layer in self.layers for weight in layer.trainable_weights)

    def buffers(self) -> List[Variable]:
        """As a torch module, it has none besides those of its layers."""
        return []


class StateSelector:
    """Selects the variables whose values a segment must see again when it is repeated.

    Only a built-in layer is known to assign no state but its own.
    """

    def __init__(self, runner: MicroBatchRunner, model: Model, plan: SegmentPlan) -> None:
        self._runner = runner
        self._variables = plan.rng_states + plan.assigned_variables
        self._batch_norms = plan.training_batch_norms
        model_class = runner.keras.module.Model
        builtin_layers = [
            layer
            for layer in flatten_layers(model, runner.keras)
            if is_builtin(layer) and not isinstance(layer, model_class)
        ]
        private_ids = set(map(id, self._get_own_variables(builtin_layers)))
        self.shared_variables = [variable for variable in self._variables if id(variable) not in private_ids]

    def select_variables(self, layers: List[Layer], shares_variables: bool, is_split: bool) -> List[Variable]:
        """Select them for one segment.

        Args:
            layers: Those of the segment, at any depth.
            shares_variables: Whether it may read the variables of any other layer.
            is_split: Whether it pools its moving statistics, and so assigns none while it runs.
        """
        own_ids = set(map(id, [*layers, *self._get_own_variables(layers)]))
        variables = [variable for variable in self._variables if shares_variables or id(variable) in own_ids]
        for layer in self._batch_norms:
            if shares_variables or (id(layer) in own_ids and not is_split):
                variables += [layer.moving_mean, layer.moving_variance]
        return deduplicate(self.shared_variables + variables)

    def _get_own_variables(self, layers: List[Layer]) -> List[Variable]:
        if not self._variables:
            return []
        return [variable for layer in layers for variable in get_layer_state(self._runner, [layer]).variables]
