"""Runs the checks once per call signature of one model, and caches their results."""

import functools
import inspect
from typing import Any, Callable, Dict, Hashable, List, Optional, Sequence, Set, Type, TypeVar

from ...detection import KERAS3
from ...framework_types import Model, Structure, Tensor
from ...utils.call_context import CallContext
from ...utils.patching import patch_functions
from .. import batch_norm, errors
from ..config import SplitConfig
from ..model_call import ModelCall, ModelFunction
from ..runners.base import MicroBatchRunner
from .differential_test import MAX_PROBE_SAMPLES
from .independence import find_layer_name, log_analysis, validate_additive
from .probe import ModelProbe, ProbeResult
from .probe_batch import ProbeBatch, gather_probe_samples

_Probe = TypeVar("_Probe", bound=ModelProbe)
SampleSelector = Callable[[ProbeBatch], List[Tensor]]


class CallChecker:
    """Checks the split model itself, or a model inside it that the step calls.

    Args:
        config: The arguments of `split_batches`.
        runner: The framework's runner.
        model: The model that is called.
        is_differentiated: Whether the step may ask for gradients.
        outer_checker: For a segment, the checker of its model.

    Attributes:
        results: By the signature of the call.
        dependent_signatures: Those of the calls that need the full batch. A later batch that passes does not refute it.
    """

    def __init__(
        self,
        config: SplitConfig,
        runner: MicroBatchRunner,
        model: Model,
        is_differentiated: bool,
        outer_checker: Optional["CallChecker"] = None,
    ) -> None:
        self.results: Dict[Hashable, ProbeResult] = {}
        self.dependent_signatures: Set[Hashable] = set()
        self._config = config
        self._runner = runner
        self._model = model
        self._is_differentiated = is_differentiated
        self._context = CallContext(model, config.keras)
        self._seed_generators: List[object] = outer_checker._seed_generators if outer_checker else []
        self._has_logged = False
        self._leak_free_signatures: Set[Hashable] = set()
        # For the calls that need the differential test again.
        self._probes: Dict[Hashable, ModelProbe] = {}
        self._sample_selectors: Dict[Hashable, SampleSelector] = {}

    def create_call(self, function: ModelFunction, args: Sequence[object], kwargs: Dict[str, object]) -> ModelCall:
        function = self._replace_global_seed_generator(function)
        return ModelCall(self._runner, self._model, self._context, function, args, kwargs)

    def check(self, call: ModelCall, probe_batch: ProbeBatch) -> ProbeResult:
        """Run the checks for `call`, unless they have run for one with the same signature since `repeat_checks`."""
        signature = call.signature
        if signature in self.results:
            return self.results[signature]
        runner = self._runner
        probe = self._probes.get(signature) or self.create_probe(ModelProbe, call)
        is_traced = _is_traced(runner, call)
        select_samples = create_sample_selector(runner, call, probe_batch)
        try:
            result = self._run_probe(probe, select_samples, probe_batch)
        except errors.SplitError:
            probe.release()
            raise
        # JAX compiles the runs of a probe, which are worth keeping unless it holds a full batch.
        is_reusable = is_traced or (runner.keras.framework == "jax" and len(call.inputs[0]) <= MAX_PROBE_SAMPLES)
        if not (result.analysis.unproved_reason and is_reusable):
            probe.release()
        else:
            self._probes[signature] = probe
            if is_traced:
                self._sample_selectors[signature] = select_samples
        trace = result.analysis.trace
        if trace:
            captured_tensors, trace.captured_tensors = trace.captured_tensors, []
            del self.results[signature]
            validate_captured_tensors(runner, call, captured_tensors)
            self.results[signature] = result
        return result

    def repeat_checks(self, probe_batch: ProbeBatch) -> None:
        """Have the next calls checked again. Those of a compiled step are not made again, so they are checked now."""
        self.results = {}
        self._leak_free_signatures = set()
        for signature, select_samples in list(self._sample_selectors.items()):
            try:
                result = self._run_probe(self._probes[signature], select_samples, probe_batch)
                self._validate_additive(result)
            except errors.FullBatchError:
                del self._sample_selectors[signature]
                self.dependent_signatures.add(signature)

    def validate_for_caching(self, call: ModelCall, result: ProbeResult) -> None:
        """Raise a SplitError if gradient caching would not give the full batch's results."""
        config = self._config
        if result.non_dense_keys:
            description = result.non_dense_keys[0].description
            raise errors.SplitError(
                f"accumshim cannot concatenate the {description} of '{self._model.name}', which is ragged or sparse. "
                "Make it dense."
            )
        self._validate_additive(result)
        trace = result.analysis.trace
        if config.exact and self._is_differentiated and trace and trace.unreplayable_scopes:
            layer_name = find_layer_name(trace.unreplayable_scopes[0], call.layers)
            raise errors.create_rng_replay_error(layer_name, config.has_options)
        if self._runner.control_flow.get_replica_count() > 1:
            batch_norm.validate_unsynchronized(call.layers, config.keras)

    def validate_no_leaks(self, call: ModelCall) -> None:
        """Raise a SplitError if an eager call keeps a tensor. JAX and a trace themselves raise when one is used."""
        runner = self._runner
        is_eager = runner.ops.is_concrete(call.inputs[0]) and runner.keras.framework != "jax"
        if not (self._config.exact and is_eager) or call.signature in self._leak_free_signatures:
            return
        probe = self.create_probe(ModelProbe, call)
        layer_names = runner.dry_runner.run_eagerly(lambda: probe.find_leaking_layers(call.inputs))
        if layer_names:
            raise errors.create_leaked_tensor_error(layer_names[0], self._config.has_options)
        self._leak_free_signatures.add(call.signature)

    def create_probe(self, probe_class: Type[_Probe], call: ModelCall) -> _Probe:
        return probe_class(self._config, self._runner, call, self._seed_generators, self._is_differentiated)

    def _run_probe(self, probe: ModelProbe, select_samples: SampleSelector, probe_batch: ProbeBatch) -> ProbeResult:
        batch_size = estimate_batch_size(probe.call, probe_batch)
        result: ProbeResult = self._runner.dry_runner.run_eagerly(
            lambda: probe.analyze(select_samples(probe_batch), batch_size)
        )
        self.results[probe.call.signature] = result
        if not self._has_logged and result.analysis.unproved_reason:
            log_analysis(self._model, result.analysis)
            self._has_logged = True
        return result

    def _validate_additive(self, result: ProbeResult) -> None:
        validate_additive(
            self._config, result.analysis, lambda key: (key.description, self._model.name), strategy_note=""
        )

    def _replace_global_seed_generator(self, function: ModelFunction) -> ModelFunction:
        """Without a seed, Keras 3 draws from a generator of the current thread. A backward pass may use another."""
        keras = self._config.keras
        if keras.generation != KERAS3 or keras.framework == "jax":
            return function
        generator_class = keras.module.random.SeedGenerator
        if not self._seed_generators:
            self._seed_generators.append(self._runner.dry_runner.run_eagerly(lambda: generator_class(name="accumshim")))
        generator = self._seed_generators[0]

        def call_with_generator(*args: Any, **kwargs: Any) -> Structure:
            with patch_functions(inspect.getmodule(generator_class), global_seed_generator=lambda _: generator):
                return function(*args, **kwargs)

        return call_with_generator


def validate_captured_tensors(runner: MicroBatchRunner, call: ModelCall, captured_tensors: List[Tensor]) -> None:
    """Raise a SplitError if a tensor that a trace of `call` has read from outside would lose its gradient."""
    attribute_ids = set(map(id, call.attribute_tensors))
    for tensor in captured_tensors:
        if id(tensor) not in attribute_ids and runner.needs_explicit_gradient(tensor):
            raise errors.create_captured_tensor_error(call.model.name)


def estimate_batch_size(call: ModelCall, probe_batch: ProbeBatch) -> int:
    """Return the size of the full batch, or 0 if that is unknown."""
    return max(probe_batch.batch_size, tuple(call.inputs[0].shape)[0] or 0)


def create_sample_selector(runner: MicroBatchRunner, call: ModelCall, probe_batch: ProbeBatch) -> SampleSelector:
    """Return a function that provides a few concrete samples of the call's inputs."""
    if _is_traced(runner, call):
        return functools.partial(_select_traced_samples, call, probe_batch.traced_leaves)
    return functools.partial(_select_concrete_samples, runner, call)


def _is_traced(runner: MicroBatchRunner, call: ModelCall) -> bool:
    return not all(runner.ops.is_concrete(tensor) for tensor in call.inputs)


def _select_concrete_samples(runner: MicroBatchRunner, call: ModelCall, _: Optional[ProbeBatch]) -> List[Tensor]:
    return gather_probe_samples(runner, call.inputs)


def _select_traced_samples(call: ModelCall, traced_leaves: List[Tensor], probe_batch: ProbeBatch) -> List[Tensor]:
    return probe_batch.create_concrete_inputs(call.inputs, call.scalar_count, traced_leaves)
