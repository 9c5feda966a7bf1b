"""Accumulating optimizers in compiled steps: XLA, bundled slot variables, steps_per_execution and mixed precision."""

import contextlib

import formats
import numpy as np
import pytest
import reference
from models import (
    OPTIMIZER_CLASSES,
    OPTIMIZER_SETTINGS,
    build_reference_model,
    create_reference_optimizer,
    fit_model,
    get_optimizer_state,
    use_dtype_policy,
)
from reference import assert_close
from stack import (
    FRAMEWORK,
    HAS_DISTRIBUTED_FIT,
    HAS_TRAIN_STEP,
    IS_KERAS3,
    IS_OPTIMIZER_V2,
    TF_VERSION,
    get_mirrored_strategy,
    keras,
    requires_feature,
    tf,
    to_numpy,
)

from accumshim import AdamAccumulate, SGDAccumulate, accumulate

X, Y = reference.create_data(48)
HAS_JIT_COMPILE = HAS_TRAIN_STEP and TF_VERSION >= (2, 8)

requires_mixed_precision = requires_feature(HAS_TRAIN_STEP and TF_VERSION >= (2, 4), "public mixed precision")
requires_slot_bundle = requires_feature(
    tf and HAS_TRAIN_STEP and TF_VERSION >= (2, 4), "support for passing slot variables as one argument"
)


def train_reference(setting_name, batch_size):
    optimizer = create_reference_optimizer(*OPTIMIZER_SETTINGS[setting_name])
    return reference.train_on_batches(optimizer, X, Y, batch_size)


def get_tf_variables(optimizer):
    variables = optimizer.variables
    if callable(variables):
        variables = variables()
    return [variable.value if IS_KERAS3 else variable for variable in variables]


@requires_feature(HAS_JIT_COMPILE, "jit_compile")
@pytest.mark.parametrize(
    "setting_name, accum_iters", [("adam-decay-clipvalue", 4), ("nesterov-global-clipnorm", 4), ("adam", 1)]
)
def test_jit_compile_matches_reference(setting_name, accum_iters, compiler):
    optimizer_name, options = OPTIMIZER_SETTINGS[setting_name]
    optimizer = OPTIMIZER_CLASSES[optimizer_name](accum_iters=accum_iters, **options)
    model = build_reference_model(optimizer, jit_compile=True)
    assert_close(fit_model(model, X, Y, 8 // accum_iters), train_reference(setting_name, 8))


@requires_feature(FRAMEWORK != "torch" and HAS_JIT_COMPILE, "XLA option")
@pytest.mark.parametrize(
    "small_state_threshold",
    [
        pytest.param(0, id="cond"),
        pytest.param(10**6, id="where", marks=requires_feature(FRAMEWORK == "jax", "branch-free conditional update")),
    ],
)
def test_conditional_update_for_accelerators_matches_reference(small_state_threshold, monkeypatch):
    if FRAMEWORK == "jax":
        monkeypatch.setattr("accumshim.ops.jax.MAX_ELEMENTS_WITHOUT_BRANCH", small_state_threshold)
        monkeypatch.setattr("accumshim.ops.jax.is_running_on_cpu", lambda: False)
    else:
        monkeypatch.setattr("accumshim.ops.tensorflow.tracing.is_running_on_cpu", lambda: False)
    model = build_reference_model(AdamAccumulate(0.02, accum_iters=4), jit_compile=True)
    assert_close(fit_model(model, X, Y, 2), train_reference("adam", 8))


@requires_slot_bundle
@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_slot_variable_is_not_captured_but_is_read_after_its_update(steps_per_execution):
    slot_index = 2
    traced_graphs = []
    slot_captured_by_trace = []

    class SlotReadingModel(keras.Model):
        def train_step(self, data):
            logs = super().train_step(data)
            slot = get_tf_variables(self.optimizer)[slot_index]
            graph = tf.compat.v1.get_default_graph()
            traced_graphs.append(graph)
            slot_captured_by_trace.append(any(capture is slot.handle for capture in graph.external_captures))
            return {**logs, "slot_norm": tf.reduce_sum(tf.abs(slot))}

    network = build_reference_model()
    model = SlotReadingModel(network.input, network.output)
    model.compile(AdamAccumulate(0.02, accum_iters=3), loss="mse", steps_per_execution=steps_per_execution)
    for start in range(0, 48, 6):
        history = model.fit(X[start : start + 6], Y[start : start + 6], 2, shuffle=False, verbose=0).history
        slot_value = get_optimizer_state(model.optimizer)[slot_index]
        assert_close(history["slot_norm"], [np.abs(slot_value).sum()])

    # Only the last trace runs. AutoGraph may trace a loop body earlier, just to infer its outputs.
    assert not slot_captured_by_trace[-1]
    assert b"ResourceApplyAdam" in traced_graphs[-1].as_graph_def().SerializeToString()
    assert_close(model.get_weights(), train_reference("adam", 6))


@requires_slot_bundle
def test_train_step_traced_by_fit_can_be_exported(tmp_path):
    def get_batch(start):
        return tf.constant(X[start : start + 2]), tf.constant(Y[start : start + 2])

    def get_non_scalar_values(variables):
        return [variable.numpy() for variable in variables if len(variable.shape) > 0]

    model = build_reference_model(AdamAccumulate(0.02, accum_iters=2))
    module = tf.Module()
    module.train_step = tf.function(model.train_step)
    vars(model)["train_step"] = lambda data: module.train_step(data)
    fit_model(model, X[:8], Y[:8], 2)

    graph = module.train_step.get_concrete_function(get_batch(0)).graph
    module.state = [*graph.variables, *get_tf_variables(model.optimizer)]
    tf.saved_model.save(module, str(tmp_path))
    loaded_module = tf.saved_model.load(str(tmp_path))

    for start in (8, 10):
        loaded_module.train_step(get_batch(start))
    fit_model(model, X[8:12], Y[8:12], 2)
    assert_close(get_non_scalar_values(loaded_module.state), get_non_scalar_values(module.state))


@requires_feature(tf and HAS_JIT_COMPILE, "jit_compile with sparse gradients")
@pytest.mark.parametrize(
    "optimizer_name, accum_iters", [("adam", 4), ("rmsprop", 4), ("rmsprop" if IS_OPTIMIZER_V2 else "adadelta", 1)]
)
def test_jit_compile_with_sparse_gradients_matches_full_batch(optimizer_name, accum_iters):
    token_ids = np.arange(48)[:, None] ** 2 % 20
    _, initial_embeddings = reference.create_data(20)

    def train_embedding(accum_iters, jit_compile):
        model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(20, 2)])
        model.set_weights([initial_embeddings])
        model.compile(accumulate(optimizer_name, accum_iters), loss="mse", jit_compile=jit_compile)
        return fit_model(model, token_ids, Y[:, None], 8 // accum_iters)

    assert_close(train_embedding(accum_iters, jit_compile=True), train_embedding(1, jit_compile=False))


@requires_feature(HAS_TRAIN_STEP and TF_VERSION >= (2, 4), "steps_per_execution")
def test_steps_per_execution_that_does_not_divide_accum_iters_matches_reference():
    model = build_reference_model(AdamAccumulate(0.02, accum_iters=4), steps_per_execution=3)
    assert_close(fit_model(model, X, Y, 2), train_reference("adam", 8))


@requires_mixed_precision
@pytest.mark.parametrize(
    "policy_name, tolerance",
    [
        ("mixed_float16", 2e-3),
        pytest.param(
            "mixed_bfloat16", 2e-2, marks=requires_feature(TF_VERSION >= (2, 10), "bfloat16 kernels for the CPU")
        ),
    ],
)
def test_mixed_precision_matches_reference(policy_name, tolerance):
    with use_dtype_policy(policy_name):
        optimizer = SGDAccumulate(0.1, accum_iters=4)
        if policy_name == "mixed_float16":
            optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=8.0, dynamic_growth_steps=3)
        model = build_reference_model(optimizer)
    fit_model(model, X[:28], Y[:28], 2)
    accumulating_optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    accumulating_optimizer.flush()

    expected = reference.train_on_batches(reference.SGD(reference.create_initial_weights(), 0.1), X[:28], Y[:28], 8)
    assert_close(model.get_weights(), expected, tolerance)


@requires_mixed_precision
def test_model_with_loss_scaling_added_by_compile_resumes(tmp_path):
    create_optimizer = formats.OPTIMIZER_FACTORIES["adam"]
    path = str(tmp_path / formats.FORMATS[-1])
    with use_dtype_policy("mixed_float16"):
        model = build_reference_model(create_optimizer())
        fit_model(model, X[:20], Y[:20], 2)
        formats.save_model(model, path)
        loaded_model = formats.load_model(path, create_optimizer)

    assert loaded_model.optimizer.inner_optimizer.pending == model.optimizer.inner_optimizer.pending
    assert_close(fit_model(loaded_model, X, Y, 2), fit_model(model, X, Y, 2))
    assert np.abs(model.get_weights()[0] - reference.create_initial_weights()[0]).max() > 0.01


def add_loss_scaling(optimizer):
    """Wrap `optimizer` in a LossScaleOptimizer whose scale grows after every finite step."""
    if TF_VERSION < (2, 4):
        loss_scale = tf.mixed_precision.experimental.DynamicLossScale(8.0, 1)
        return keras.mixed_precision.experimental.LossScaleOptimizer(optimizer, loss_scale)
    return keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=8.0, dynamic_growth_steps=1)


@requires_feature(HAS_TRAIN_STEP, "LossScaleOptimizer")
@pytest.mark.parametrize(
    "outer_wrapper, is_distributed",
    [
        ("loss_scaling", False),
        ("accumulation", False),
        pytest.param("loss_scaling", True, marks=requires_feature(HAS_DISTRIBUTED_FIT, "correct distributed fit")),
        pytest.param("accumulation", True, marks=requires_feature(HAS_DISTRIBUTED_FIT, "correct distributed fit")),
    ],
    ids=[
        "loss_scaling_outside",
        "accumulation_outside",
        "loss_scaling_outside-mirrored",
        "accumulation_outside-mirrored",
    ],
)
@pytest.mark.essential("tf22")
def test_loss_scale_changes_and_overflow_do_not_affect_mean_gradient(outer_wrapper, is_distributed):
    scope = get_mirrored_strategy().scope() if is_distributed else contextlib.ExitStack()
    with scope:
        inner_optimizer = keras.optimizers.SGD(0.1, 0.9)
        if outer_wrapper == "accumulation":
            optimizer = accumulate(add_loss_scaling(inner_optimizer), 4)
        else:
            optimizer = add_loss_scaling(accumulate(inner_optimizer, 4))
        model = build_reference_model(optimizer)
    assert "LossScaleOptimizer" in type(optimizer).__name__

    # Insert a third micro-batch whose gradients overflow.
    x = np.insert(X[:16], [4, 4], 1, axis=0)
    y = np.insert(Y[:16], [4, 4], np.inf, axis=0)
    reference_optimizer = reference.SGD(reference.create_initial_weights(), 0.1, 0.9)
    assert_close(fit_model(model, x, y, 2), reference.train_on_batches(reference_optimizer, X[:16], Y[:16], 8))
    assert to_numpy(inner_optimizer.iterations) == 2
