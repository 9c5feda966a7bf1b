"""Traces and runs one call of a model on a few samples, from TF 2.2 on and on Keras 3."""

import contextlib
import functools
import math
from typing import Any, Callable, Dict, Hashable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from ...framework_types import Layer, Structure, Tensor, Variable
from ...utils.model_inspection import deduplicate, get_variables
from ...utils.patching import patch_attributes, patch_functions
from .. import batch_norm, errors
from ..attributes import Attribute, AttributeSnapshot, replace_attributes
from ..config import SplitConfig
from ..host_random import HostRandomState, fork_host_random
from ..model_call import ModelCall
from ..runners.base import MASK, OUTPUT, VALUE, DryRunResult, LayerState, MicroBatchRunner, ResultKey, Results
from ..strategy import OutputTraits
from .differential_test import Arrays, create_test_loss, perturb_weight, project_gradients
from .independence import NetworkAnalysis, NetworkProbe, ProbeRun, analyze_network
from .layer_state import get_layer_state
from .leaks import find_leaking_layers
from .trace import Trace, TraceRequest
from .tracers import get_trace_function

_GRADIENT_KEY = ResultKey("gradient")
_DryRun = Callable[[Structure], DryRunResult]


class ProbeResult(NamedTuple):
    analysis: NetworkAnalysis
    replayed_variables: List[Variable]  # the states of random generators. Without `exact`, also those of layers
    training_batch_norms: List[Layer]
    pointwise_batch_norms: List[Layer]  # those of them that get one value per sample and channel
    uses_host_random: bool  # it draws from the global generator of NumPy or Python
    non_dense_keys: List[ResultKey]  # the results that are ragged or sparse

    def get_output_traits(self) -> OutputTraits:
        analysis = self.analysis
        keys: List[ResultKey] = [*analysis.layouts, *self.non_dense_keys]
        is_batch_major = all(layout.batch_axis == 0 for layout in analysis.layouts.values())
        # With a scalar per sample, a loss over the last axis spans the batch.
        has_scalar_output = any(
            rank < 2 for key, rank in analysis.ranks.items() if (key.source, key.part) == (OUTPUT, VALUE)
        )
        return OutputTraits(
            has_added_terms=any(key.source != OUTPUT for key in keys),
            has_vector_per_sample=is_batch_major and not has_scalar_output,
            has_nonlinear_gradient=analysis.has_nonlinear_gradient,
            output_count=len({key.leaf_index for key in keys if key.source == OUTPUT}),
            has_mask=any(key.part == MASK for key in keys),
            is_ragged=bool(self.non_dense_keys),
        )


class ModelProbe(NetworkProbe):
    """Probes one call of a model.

    Args:
        config: The arguments of `split_batches`.
        runner: The framework's runner.
        call: The call.
        seed_generators: The Keras 3 generators that the call uses besides those of its layers.
        is_differentiated: Whether the step may ask for the call's gradient.
    """

    def __init__(
        self,
        config: SplitConfig,
        runner: MicroBatchRunner,
        call: ModelCall,
        seed_generators: Sequence[object],
        is_differentiated: bool,
    ) -> None:
        self.call = call
        self.layers = call.layers
        self.batch_size = 0
        self.is_stochastic = False
        self.training_batch_norms: List[Layer] = []
        self.can_trace_real_run = runner.keras.framework == "torch"
        self._config = config
        self._runner = runner
        self._seed_generators = seed_generators
        self._is_differentiated = is_differentiated
        # By whether they return a gradient, and None for inference mode. JAX compiles each one once.
        self._dry_runs: Dict[Optional[bool], _DryRun] = {}
        self._changed_variables: List[Variable] = []
        self._stateful_layers: List[Layer] = []
        self._final_host_states: List[HostRandomState] = []  # after each trace
        self._generators: List[Variable] = []
        self._previous_generators: Dict[Hashable, Variable] = {}
        self._non_dense_keys: List[ResultKey] = []
        self._reads_added_losses = False
        self.pointwise_batch_norms: List[Layer] = []

    def analyze(self, samples: List[Tensor], batch_size: int) -> ProbeResult:
        """Build the model if necessary, and run the checks on concrete `samples` of the call's inputs.

        Raises:
            SplitError: As `analyze_network` does, or if the model fails on a few samples.
        """
        self._set_samples(samples, batch_size)
        with self._prepare_layers():
            if not all(layer.built for layer in self.layers):
                self._run_checked(self._make_dry_run(self._build_layers), [0, self.sample_count - 1])
                self.call.refresh_layers()
            analysis = analyze_network(self._config, self)
        if self._reads_added_losses and self._config.exact:
            raise errors.FullBatchError
        assigned_variables = analysis.trace.assigned_variables if analysis.trace else []
        return ProbeResult(
            analysis,
            deduplicate(self._get_state().rng_states + assigned_variables + self._changed_variables),
            self.training_batch_norms,
            self.pointwise_batch_norms,
            self._uses_host_random(),
            self._non_dense_keys,
        )

    def find_leaking_layers(self, samples: List[Tensor], for_segments: bool = False) -> List[str]:
        self._samples = samples
        sample_indices = [0, self.sample_count - 1] if for_segments else [0]  # a dependent layer may need two

        def run_model(inputs: List[Tensor]) -> Results:
            self._run_forward(inputs)
            return {}

        with self._prepare_layers(), self._restore_python_state():
            dry_run = self._make_dry_run(run_model)
            return find_leaking_layers(
                self._runner, self.layers, lambda: self._run_checked(dry_run, sample_indices), for_segments
            )

    def release(self) -> None:
        """Break the reference cycles, which would keep the call's full batch alive."""
        self._dry_runs.clear()

    def trace(self, batch_size: int, max_op_count: float = math.inf) -> Trace:
        # The scalar arguments are the same for all samples, so they are traced as constants.
        input_count = len(self._samples) - self.call.scalar_count
        samples, scalars = self._samples[:input_count], self._samples[input_count:]

        replaced_attributes: List[Attribute] = []

        def run_forward(inputs: List[Tensor]) -> Results:
            with self._restore_python_state() as snapshot:
                results = self._run_forward(inputs + scalars)
                replaced_attributes.extend(filter(self._has_similar_replacement, snapshot.find_replaced()))
                self._final_host_states.append(HostRandomState.capture())
            return results

        trace_function = get_trace_function(self._runner.keras)
        variables = self._get_state().variables
        request = TraceRequest(run_forward, samples, batch_size, variables, self.is_trace_abstract, max_op_count)
        trace = trace_function(self._runner, request)
        read_ids = set(map(id, trace.captured_tensors))
        self._stateful_layers = [layer for layer, _, old_value in replaced_attributes if id(old_value) in read_ids]
        # Keras creates a generator for each draw. One that two traces use is the user's, and has a state to replay.
        self._generators = [state for key, state in trace.generators.items() if key in self._previous_generators]
        self._previous_generators = trace.generators
        return trace

    def find_stateful_layer(self, assigned_variables: List[Variable]) -> Optional[str]:
        """Return the innermost layer that has all the changed variables."""
        if self._stateful_layers:  # they replace a tensor attribute by a function of it
            return str(self._stateful_layers[0].name)
        changed_ids = set(map(id, assigned_variables + self._changed_variables))
        changed_ids -= set(map(id, self._get_state().rng_states))
        if not changed_ids:
            return None
        for layer in reversed(self.layers):
            variables = get_variables(layer) + self._runner.dry_runner.get_framework_state([layer]).other_variables
            if changed_ids <= set(map(id, variables)):
                return str(layer.name)
        return str(self.layers[0].name)

    @contextlib.contextmanager
    def perturb_weights(self) -> Iterator[None]:
        ops = self._runner.ops
        dry_runner = self._runner.dry_runner
        with contextlib.ExitStack() as stack:
            stack.enter_context(dry_runner.use_full_precision())
            for variable in map(dry_runner.get_local_variable, self._get_state().other_variables):
                new_value = perturb_weight(ops.to_numpy(variable.value))
                if new_value is not None:
                    stack.callback(variable.assign, dry_runner.take_snapshot(variable))
                    variable.assign(ops.cast(ops.convert_to_tensor(new_value), ops.get_dtype(variable.value)))
            yield

    def needs_gradient_test(self, has_custom_gradient: bool) -> bool:
        # The test runs two samples, whose activations may not fit where those of one just do.
        return self._is_differentiated and (has_custom_gradient or self._config.micro_batch_size > 1)

    def is_out_of_memory_error(self, error: Exception) -> bool:
        return self._runner.dry_runner.is_out_of_memory_error(error)

    def run_samples(self, indices: List[int], gradient_scale: Optional[float]) -> ProbeRun:
        has_gradient = gradient_scale is not None
        if has_gradient not in self._dry_runs:
            self._dry_runs[has_gradient] = self._make_dry_run(
                self._run_with_gradient if has_gradient else self._run_forward
            )
        scales = [np.float32(gradient_scale)] if gradient_scale is not None else []
        with self._restore_python_state():
            dry_run_result = self._run_checked(self._dry_runs[has_gradient], indices, scales)
        self._changed_variables = dry_run_result.changed_variables
        self.is_stochastic = dry_run_result.used_framework_rng or bool(dry_run_result.changed_variables)
        results = dict(dry_run_result.results)
        gradient = results.pop(_GRADIENT_KEY, None)
        return ProbeRun(results, gradient)

    def run_in_inference_mode(self, indices: List[int]) -> Optional[Arrays]:
        def run_model(inputs: List[Tensor]) -> Results:
            results = self.call.run_in_inference_mode(inputs)
            return {key: value for key, value in results.items() if self._runner.ops.is_dense(value)}

        if None not in self._dry_runs:
            self._dry_runs[None] = self._make_dry_run(run_model)
        with self._restore_python_state():
            run = self._run_checked(self._dry_runs[None], indices)
        return None if run.used_framework_rng or run.changed_variables else run.results

    def _set_samples(self, samples: List[Tensor], batch_size: int) -> None:
        self._samples = samples
        self.batch_size = batch_size
        self.sample_count = self._runner.ops.get_dimension(samples[0], 0)

    def _get_state(self) -> LayerState:
        state = get_layer_state(self._runner, self.layers, self._seed_generators)
        return state._replace(rng_states=state.rng_states + self._generators)

    @contextlib.contextmanager
    def _prepare_layers(self) -> Iterator[None]:
        runner = self._runner
        with runner.patch_layers(self.layers), runner.dry_runner.preserve_layers(self.layers):
            with runner.dry_runner.preserve_seeds(self.layers), replace_attributes(self._create_concrete_attributes()):
                yield

    def _create_concrete_attributes(self) -> List[Attribute]:
        """Return replacements for the tensors of the step that is being traced, which cannot be used outside it."""
        ops = self._runner.ops
        replacements = []
        for layer in self.layers:
            for name, value in vars(layer).items():
                if self._runner.is_step_tensor(value) and None not in value.shape:
                    ones = ops.convert_to_tensor(np.ones(tuple(value.shape), "float32"))
                    replacements.append(Attribute(layer, name, ops.cast(ones, ops.get_dtype(value))))
        return replacements

    @contextlib.contextmanager
    def _restore_python_state(self) -> Iterator[AttributeSnapshot]:
        """Undo what a run does outside variables. A layer may also cache a tensor that is valid only in its trace."""
        snapshot = AttributeSnapshot(self.layers, self._runner.ops.is_tensor)
        try:
            with fork_host_random():
                yield snapshot
        finally:
            snapshot.restore()

    def _has_similar_replacement(self, attribute: Attribute) -> bool:
        """A tensor of another dtype, shape or device is a conversion that happens only once."""
        tensors = [attribute.value, vars(attribute.layer)[attribute.name]]
        if not all(map(self._runner.ops.is_tensor, tensors)):
            return False
        devices = {str(tensor.device) for tensor in tensors} if self.can_trace_real_run else {""}
        return len(devices) == 1 and len({(str(tensor.dtype), tuple(tensor.shape)) for tensor in tensors}) == 1

    def _uses_host_random(self) -> bool:
        """Another thread may draw numbers too, but not exactly as many during each of two traces."""
        states = self._final_host_states[-2:]
        return len(states) == 2 and states[0].equals(states[1]) and not states[0].equals(HostRandomState.capture())

    def _make_dry_run(self, function: Callable[[List[Tensor]], Results]) -> _DryRun:
        return self._runner.dry_runner.make_dry_run(function, self._get_state().variables)

    def _run_checked(self, dry_run: _DryRun, indices: List[int], scalars: Sequence[Tensor] = ()) -> DryRunResult:
        ops = self._runner.ops
        try:
            return dry_run([*(ops.gather(tensor, indices) for tensor in self._samples), *scalars])
        except Exception as error:
            if self.is_out_of_memory_error(error):
                raise
            raise self._create_failure_error(len(indices), error) from error

    def _create_failure_error(self, sample_count: int, cause: Exception) -> errors.SplitError:
        for layer in self.layers:
            for name, value in vars(layer).items():
                is_tensor = self._runner.ops.is_tensor(value) and not name.startswith("_")
                if is_tensor and self._runner.ops.get_rank(value) and tuple(value.shape)[0] == self.batch_size:
                    return errors.create_batch_attribute_error(layer.name, name)
        return errors.create_probe_error(self.layers[0].name, sample_count, cause)

    def _build_layers(self, inputs: List[Tensor]) -> Results:
        # The class is patched, because a layer may create a BatchNormalization as it is built.
        batch_norm_class = self._runner.keras.module.layers.BatchNormalization
        with patch_functions(batch_norm_class, call=batch_norm.call_in_inference_mode):
            self.call.build(inputs)
        return {}

    def _run_forward(self, inputs: List[Tensor]) -> Results:
        ops = self._runner.ops
        batch_size = tuple(inputs[0].shape)[0]

        def record_batch_norm(
            layer: Layer, original: Callable[..., Tensor], layer_inputs: Tensor, *args: Any, **kwargs: Any
        ) -> Tensor:
            if layer.trainable and kwargs.get("training") not in (False, None):
                element_count = ops.get_size(layer_inputs)
                channel_count = int(np.prod(tuple(layer.moving_mean.shape)))
                self.training_batch_norms = deduplicate([*self.training_batch_norms, layer])
                if isinstance(element_count, int) and element_count == batch_size * channel_count:
                    self.pointwise_batch_norms = deduplicate([*self.pointwise_batch_norms, layer])
            return original(layer_inputs, *args, **kwargs)

        with batch_norm.use_inference_mode(self.layers, self._runner.keras), contextlib.ExitStack() as stack:
            for layer in batch_norm.filter_poolable_layers(self.layers, self._runner.keras):
                stack.enter_context(patch_functions(layer, call=functools.partial(record_batch_norm, layer)))
            stack.enter_context(patch_attributes(self.call, on_loss_read=self._record_loss_read))
            results = self.call.run(inputs)
        self._non_dense_keys = [key for key, value in results.items() if not ops.is_dense(value)]
        return {key: value for key, value in results.items() if key not in self._non_dense_keys}

    def _record_loss_read(self) -> None:
        self._reads_added_losses = True

    def _run_with_gradient(self, arguments: List[Tensor]) -> Results:
        ops = self._runner.ops
        *inputs, scale = arguments

        def compute_loss() -> Tuple[Tensor, Results]:
            results = self._run_forward(inputs)
            loss = create_test_loss(ops, list(results.values()))
            return loss * ops.convert_to_tensor(scale), results

        gradients, results = self._runner.dry_runner.compute_gradients(compute_loss, self.layers[0].trainable_weights)
        projection = project_gradients(ops, gradients)
        return results if projection is None else {**results, _GRADIENT_KEY: projection}
