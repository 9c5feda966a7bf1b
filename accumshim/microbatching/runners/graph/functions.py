"""The replacements for a standalone model's train, test and predict functions."""

import abc
from typing import Callable, List, Optional

import tensorflow as tf

from ....backends.common.updater import UpdaterConfig
from ....backends.graph.updater import GraphUpdater
from ....core.buffers import GradientBuffers
from ....framework_types import Array, Tensor
from ....ops.tensorflow import tracing
from ... import strategy
from ...analysis.readers.graph import GraphMemoryEstimator
from ...analysis.size_selection import BatchShape
from ...auto_size import AutoSizedFunction
from ...config import SplitConfig
from ...plan import StrategyDecision, create_split_plan, report_plan
from ...slicing import BatchPartition, MicroBatchSlice, SizeLimits
from .forward_subgraph import Feeds, ForwardSubgraph, get_batch_size, has_batch_axis, select_samples
from .graph_copy import KerasFunction, create_function_with_feeds
from .loss_weights import LossWeightCalculator
from .passes import GraphGradientCache, GraphSinglePass, PassResult, StepGraph
from .step_checker import GraphStepChecker
from .updates import FunctionSpec, create_subgraph, sort_updates


class SplitFunction(abc.ABC):
    _checker: GraphStepChecker

    def __init__(self, config: SplitConfig, step_name: str, spec: FunctionSpec) -> None:
        self._config = config
        self._step_name = step_name
        self._spec = spec
        self._backend = config.keras.module.backend

    def prepare_function(self, feeds: Feeds) -> StrategyDecision:
        """Run the checks for the batch of the next call. The caller reports the plan."""
        self._checker.check(feeds)
        return self._checker.decision

    @abc.abstractmethod
    def __call__(self, feeds: Feeds, micro_batch_size: int = 0) -> List[Array]:
        """Run one batch. `micro_batch_size` overrides that of the config."""

    def _create_function(self, inputs: List[Tensor], outputs: List[Tensor], updates: List[Tensor]) -> KerasFunction:
        function: KerasFunction = self._backend.function(inputs, outputs, updates, **self._spec.options)
        return function


def create_split_function(config: SplitConfig, step_name: str, spec: FunctionSpec) -> SplitFunction:
    with config.model.outputs[0].graph.as_default():
        if step_name == "predict":
            return _PredictFunction(config, step_name, spec)
        return _TrainOrTestFunction(config, step_name, spec)


class _PredictFunction(SplitFunction):
    def __init__(self, config: SplitConfig, step_name: str, spec: FunctionSpec) -> None:
        super().__init__(config, step_name, spec)
        self._subgraph = ForwardSubgraph(config, spec.inputs, spec.outputs)
        self._subgraph.results = spec.outputs  # in this order, and also those that are inputs or repeats
        self._predict = self._create_function(spec.inputs, spec.outputs, spec.updates)
        self._checker = GraphStepChecker(config, step_name, self._subgraph)
        self._set_functions(self._predict, None)

    def __call__(self, feeds: Feeds, micro_batch_size: int = 0) -> List[Array]:
        subgraph = self._subgraph
        partition = BatchPartition(get_batch_size(feeds), SizeLimits(micro_batch_size or self._config.micro_batch_size))
        if partition.count == 1:
            return self._predict(feeds)
        self._checker.count_step(feeds)
        subgraph.validate_results()
        if self._results is not subgraph.results:
            self._create_functions_with_head()
        micro_batches = partition.get_slices()
        values = [self._run_subgraph(select_samples(feeds, micro_batch)) for micro_batch in micro_batches]
        results = subgraph.concatenate_results(values, micro_batches)
        return self._run_head([*feeds, *results]) if self._run_head else results

    def _create_functions_with_head(self) -> None:
        spec = self._spec
        results = self._subgraph.results
        with spec.outputs[0].graph.as_default():
            outputs = [tf.identity(output) for output in spec.outputs]  # a tensor cannot be both fed and fetched
            run_head = create_function_with_feeds(self._create_function, spec.inputs, results, outputs, spec.updates)
            run_subgraph = self._create_function(spec.inputs, results, []) if results else lambda feeds: []
            self._set_functions(run_subgraph, run_head)

    def _set_functions(self, run_subgraph: KerasFunction, run_head: Optional[KerasFunction]) -> None:
        self._results = self._subgraph.results
        self._run_subgraph = run_subgraph
        self._run_head = run_head


class _BatchUpdate:
    """The gradient buffers of a training function, and the optimizer's update from them."""

    def __init__(self, config: SplitConfig) -> None:
        model = config.model
        create_function = config.keras.module.backend.function
        variables = model._collected_trainable_weights  # those at the time of `compile`, which Keras itself trains
        # It is an attribute because TF2 frees a variable that only a graph refers to.
        self._updater = GraphUpdater(UpdaterConfig(model.optimizer, config.keras))
        buffer_ops = self._updater.buffer_ops
        self.buffers = GradientBuffers(buffer_ops.ops.get_dtype, self._updater.create_buffer)
        self.buffers.add_variables(variables)

        optimizer_updates = self._updater.apply(buffer_ops.compute_means_or_zeros(self.buffers), variables)
        with tracing.control_dependencies(optimizer_updates):
            is_updated = tracing.group_as_tensor(buffer_ops.clear(self.buffers.variables))
        self._update_weights = create_function([], [is_updated])
        self._clear_buffers = create_function([], [tracing.group_as_tensor(buffer_ops.clear(self.buffers.variables))])
        model.optimizer.weights = self._updater.weights

    def apply(self) -> None:
        self._update_weights([])

    def discard(self) -> None:
        self._clear_buffers([])


class _TrainOrTestFunction(SplitFunction):
    def __init__(self, config: SplitConfig, step_name: str, spec: FunctionSpec) -> None:
        super().__init__(config, step_name, spec)
        self._subgraph = create_subgraph(config, spec)
        self._checker = GraphStepChecker(config, step_name, self._subgraph)
        self._batch_update = _BatchUpdate(config) if step_name == "train" else None
        self._create_step_graph()

    def _create_step_graph(self) -> None:
        spec = self._spec
        updates = sort_updates(self._config, spec, self._subgraph)
        self._head_ops = self._subgraph.head_ops
        self._batch_norm_updates = updates.batch_norm_updates
        self._run_batch_updates: KerasFunction = lambda moment_values: []
        if updates.batch_updates:
            outputs = [tf.constant(0)]  # a Keras function needs one
            self._run_batch_updates = create_function_with_feeds(
                self._backend.function, [], updates.batch_norm_updates.targets, outputs, updates.batch_updates
            )
        self._graph = StepGraph(
            spec.inputs,
            spec.outputs,
            updates.loss_updates,
            updates.micro_batch_updates,
            updates.batch_norm_updates.moments,
            self._batch_update.buffers if self._batch_update else None,
            self._create_function,
        )
        # Each is built when a batch first needs it.
        self._weight_calculator: Optional[LossWeightCalculator] = None
        self._single_pass: Optional[GraphSinglePass] = None
        self._gradient_cache: Optional[GraphGradientCache] = None

    def __call__(self, feeds: Feeds, micro_batch_size: int = 0) -> List[Array]:
        config = self._config._replace(micro_batch_size=micro_batch_size or self._config.micro_batch_size)
        batch_size = get_batch_size(feeds)
        if self._checker.count_step(feeds):
            plan = create_split_plan(config, self._checker.decision, batch_size)
            report_plan(config.model, self._step_name, plan, batch_size)
        if self._head_ops is not self._subgraph.head_ops:
            with config.model.outputs[0].graph.as_default():
                self._create_step_graph()
        limits = SizeLimits(config.micro_batch_size, self._checker.decision.avoids_single_sample)
        try:
            result = self._run_micro_batches(feeds, BatchPartition(batch_size, limits).get_slices())
            self._run_batch_updates(self._batch_norm_updates.compute_targets(result.moments))
            if self._batch_update is not None:
                self._batch_update.apply()
        except BaseException:
            if self._batch_update is not None:
                self._batch_update.discard()
            raise
        return result.reported_values

    def _run_micro_batches(self, feeds: Feeds, micro_batches: List[MicroBatchSlice]) -> PassResult:
        config = self._config
        default_graph = config.model.total_loss.graph.as_default
        fallback_reason = self._checker.decision.fallback_reason
        if not fallback_reason:
            if self._weight_calculator is None:
                with default_graph():
                    self._weight_calculator = LossWeightCalculator(
                        config, self._spec.inputs, self._checker.has_added_losses
                    )
            micro_batch_feeds = [select_samples(feeds, micro_batch) for micro_batch in micro_batches]
            weights = self._weight_calculator.compute_weights(micro_batch_feeds)
            if weights is not None:  # otherwise the terms of the loss have different denominators in this batch
                if self._single_pass is None:
                    with default_graph():
                        self._single_pass = GraphSinglePass(config, self._graph, self._weight_calculator)
                return self._single_pass(micro_batch_feeds, weights)

        self._subgraph.validate_results(strategy.get_strategy_note(config, fallback_reason))
        if self._gradient_cache is None:
            with default_graph():
                self._gradient_cache = GraphGradientCache(self._graph, self._subgraph)
        return self._gradient_cache(feeds, micro_batches)


def get_batch_shape(feeds: Feeds) -> BatchShape:
    return BatchShape.from_shapes(get_batch_size(feeds), [feed.shape for feed in feeds if has_batch_axis(feed)])


class AutoSizedGraphFunction(AutoSizedFunction):
    """Replaces one of a model's functions if the micro-batch size is automatic.

    Each training function that Keras makes has its own slots. So once a batch has been split, all later ones are.

    Attributes:
        keeps_slot_values: Whether the optimizer's current slots belong to this run, and must be copied to new ones.
    """

    def __init__(
        self, config: SplitConfig, step_name: str, spec: FunctionSpec, create_unsplit: Callable[[], KerasFunction]
    ) -> None:
        super().__init__(config, step_name, GraphMemoryEstimator(config, step_name, spec.inputs, spec.outputs))
        self.keeps_slot_values = False
        self._batch_norm = config.batch_norm  # of the split function
        self._spec = spec
        self._create_unsplit = create_unsplit
        self._unsplit_function: Optional[KerasFunction] = None
        self._split_function: Optional[SplitFunction] = None

    def prepare_function(self, sized_config: SplitConfig, data: Feeds) -> StrategyDecision:
        if self._split_function is None or sized_config.batch_norm != self._batch_norm:
            self._batch_norm = sized_config.batch_norm
            self._replace_function(sized_config.micro_batch_size)
        assert self._split_function is not None
        return self._split_function.prepare_function(data)

    def _replace_function(self, micro_batch_size: Optional[int]) -> None:
        model = self.config.model
        slot_values = model.optimizer.get_weights() if self.step_name == "train" and self.keeps_slot_values else None
        if micro_batch_size is None:
            self._unsplit_function = self._create_unsplit()
        else:
            sized_config = self.config._replace(micro_batch_size=micro_batch_size, batch_norm=self._batch_norm)
            self._split_function = create_split_function(sized_config, self.step_name, self._spec)
            self._unsplit_function = None
        if slot_values:
            model.optimizer.set_weights(slot_values)
        self.keeps_slot_values = True

    def __call__(self, feeds: Feeds) -> List[Array]:
        batch_size = get_batch_size(feeds)

        def run_with_size(micro_batch_size: Optional[int]) -> List[Array]:
            if self._unsplit_function is None and self._split_function is None:
                self._replace_function(None)
            if self._unsplit_function is not None:
                return self._unsplit_function(feeds)
            assert self._split_function is not None
            return self._split_function(feeds, micro_batch_size or batch_size)

        outputs: List[Array] = self.run(get_batch_shape(feeds), feeds, run_with_size)
        return outputs
