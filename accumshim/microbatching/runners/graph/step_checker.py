"""Runs the checks for one function of a standalone model, and selects its strategy."""

from typing import Callable, List, Optional

from ....framework_types import Tensor
from ... import strategy
from ...analysis.independence import analyze_network, log_analysis, validate_batch_norm_size
from ...analysis.schedule import CheckSchedule
from ...analysis.weight_validation import LOSS_NAME, verify_weighted_means
from ...config import AUTO, SplitConfig
from ...errors import DependenceError
from ...plan import StrategyDecision, describe_full_batch_layers
from .forward_subgraph import Feeds, ForwardSubgraph, get_batch_size, select_probe_samples, select_samples
from .graph_copy import KerasFunction
from .head import HeadSelector
from .loss_weights import create_weight_tensor
from .probe import SubgraphProbe


class GraphStepChecker:
    """Checks `subgraph`, and stores how its results combine in it.

    Attributes:
        decision: What the latest checks have found.
        has_added_losses: Whether a layer adds a loss that depends on the batch.
    """

    def __init__(self, config: SplitConfig, step_name: str, subgraph: ForwardSubgraph) -> None:
        self.decision = StrategyDecision(strategy.get_static_fallback_reason(config, step_name))
        losses: List[Tensor] = config.model.losses
        self.has_added_losses = any(getattr(loss, "op", None) in subgraph.batch_dependent_ops for loss in losses)
        self._config = config
        self._step_name = step_name
        self._subgraph = subgraph
        self._probe = SubgraphProbe(config, subgraph, is_differentiated=step_name == "train")
        self._head = HeadSelector(config, subgraph)
        self._schedule = CheckSchedule()
        self._has_checked_next_batch = False
        self._has_analysis = False
        self._established_reason: Optional[str] = None  # a later batch that passes a test does not refute it
        self._fetch_loss_and_weight: Optional[KerasFunction] = None

    def count_step(self, feeds: Feeds) -> bool:
        """Run the checks if they are due, and return whether that has produced a first or a new strategy."""
        had_analysis, old_reason = self._has_analysis, self.decision.fallback_reason
        if not self._schedule.count_step():
            return False
        if not self._has_checked_next_batch and (get_batch_size(feeds) > 1 or not had_analysis):
            self.check(feeds)
        self._has_checked_next_batch = False
        if get_batch_size(feeds) > 1:  # one sample cannot show a dependency on others
            relies_on_weight = self._config.weight is not None and not self.decision.fallback_reason
            must_repeat = self._config.exact and (relies_on_weight or bool(self._subgraph.analysis.unproved_reason))
            self._schedule.record_checks([], must_repeat)  # a graph does not follow the attributes of its layers
        return not had_analysis or old_reason != self.decision.fallback_reason

    def check(self, feeds: Feeds) -> None:
        """Run the checks on one batch.

        Raises:
            SplitError: If the model would train differently in micro-batches.
        """
        config = self._config
        subgraph = self._subgraph
        batch_size = get_batch_size(feeds)
        is_training = self._step_name == "train"
        if not self._has_analysis or subgraph.analysis.unproved_reason:
            self._analyze(feeds)
        if not self._has_analysis:
            may_have_head = is_training and config.exact and config.batch_norm == AUTO
            if may_have_head and self._head.try_add_batch_norms(subgraph.find_pointwise_batch_norms(), batch_size):
                self._analyze(feeds)
            log_analysis(config.model, subgraph.analysis)

        fallback_reason = self._established_reason or self._find_fallback_reason(feeds)
        if fallback_reason:
            self._extend_head(
                feeds, lambda: subgraph.validate_results(strategy.get_strategy_note(config, fallback_reason))
            )
        pointwise_batch_norms = subgraph.find_pointwise_batch_norms() if is_training else []
        if batch_size > 1:
            validate_batch_norm_size(config, pointwise_batch_norms)
            self._established_reason = fallback_reason
        layer_names = tuple(self._head.layer_names)
        self.decision = StrategyDecision(
            describe_full_batch_layers(layer_names) if layer_names else fallback_reason,
            has_micro_batch_norm=is_training and subgraph.has_micro_batch_norm,
            avoids_single_sample=bool(pointwise_batch_norms),
            has_full_batch_norm=is_training and subgraph.has_batch_norm,
            full_batch_layers=layer_names,
            segment_memory=self._head.estimate_memory(),
        )
        self._has_analysis = True
        self._has_checked_next_batch = True

    def _analyze(self, feeds: Feeds) -> None:
        def analyze_subgraph() -> None:
            self._probe.set_samples(select_probe_samples(feeds), get_batch_size(feeds))
            self._subgraph.analysis = analyze_network(self._config, self._probe)

        while not self._try_check(feeds, analyze_subgraph):
            pass

    def _extend_head(self, feeds: Feeds, validate: Callable[[], None]) -> None:
        while not self._try_check(feeds, validate):
            self._analyze(feeds)

    def _try_check(self, feeds: Feeds, check: Callable[[], None]) -> bool:
        """Return whether `check` passes. If not, move what it has found to the head, or raise if that is too large."""
        try:
            check()
        except DependenceError as error:
            if not self._head.try_add_dependent_layers(error.layer_names, get_batch_size(feeds)):
                raise
            return False
        return True

    def _find_fallback_reason(self, feeds: Feeds) -> Optional[str]:
        subgraph = self._subgraph
        has_vector_per_sample = all(
            output.shape.ndims not in (0, 1) and subgraph.get_layout(output).batch_axis == 0
            for output in self._config.model.outputs
        )
        traits = strategy.OutputTraits(
            self.has_added_losses, has_vector_per_sample, subgraph.analysis.has_nonlinear_gradient
        )
        runtime_reason = "its head needs the full batch" if subgraph.head_ops else self._get_update_reason()
        return strategy.find_fallback_reason(
            self._config,
            self._step_name,
            traits,
            lambda: self._verify_weight(select_probe_samples(feeds)),
            runtime_reason,
        )

    def _get_update_reason(self) -> Optional[str]:
        """Keras 2.2 has no stateful metric of its own, so each of its `metrics_updates` is the user's."""
        updates = vars(self._config.model).get("metrics_updates") or []
        if self._config.exact and self._step_name != "predict" and any(map(self._subgraph.reads_batch, updates)):
            return "one of its `metrics_updates` reads the batch"
        return None

    def _verify_weight(self, probe_feeds: Feeds) -> Optional[str]:
        subgraph = self._subgraph
        if self._fetch_loss_and_weight is None:
            loss = self._config.model.total_loss
            with loss.graph.as_default():
                weight = create_weight_tensor(self._config)
            self._fetch_loss_and_weight = subgraph.create_probe_function([loss, weight])
        fetch = self._fetch_loss_and_weight
        fallback_reason = verify_weighted_means(
            self._config,
            lambda indices: {LOSS_NAME: fetch(select_samples(probe_feeds, indices))[0]},
            lambda indices: fetch(select_samples(probe_feeds, indices))[1],
            get_batch_size(probe_feeds),
            subgraph.is_stochastic,
        )
        has_nonlinear_gradient = subgraph.analysis.has_nonlinear_gradient
        return fallback_reason or (strategy.NONLINEAR_GRADIENT_REASON if has_nonlinear_gradient else None)
