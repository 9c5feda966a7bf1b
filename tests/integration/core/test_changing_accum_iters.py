"""Assigning to `optimizer.accum_iters`, compared with plain updates on batches of the corresponding sizes."""

import contextlib

import formats
import loops
import numpy as np
import pytest
import reference
from formats import FORMATS, X, Y
from models import build_reference_model, fit_model, get_optimizer_state
from reference import assert_close, assert_identical
from stack import (
    FRAMEWORK,
    HAS_DISTRIBUTED_FIT,
    HAS_TRAIN_STEP,
    IS_EAGER,
    IS_KERAS3,
    TF_VERSION,
    get_mirrored_strategy,
    keras,
    requires_feature,
    tf,
    v1,
)

import accumshim
from accumshim import AdamAccumulate, SGDAccumulate

COMPILED_LOOPS = [loop_class for loop_class in loops.ALL_LOOPS if loop_class is not loops.EagerLoop]
MAX_ACCUM_ITERS = 4096


def compute_expected_weights(batch_sizes):
    """Return the weights after one Adam update for each of `batch_sizes`, on consecutive samples of X and Y."""
    optimizer = reference.Adam(reference.create_initial_weights(), 0.02)
    start = 0
    for batch_size in batch_sizes:
        batch = slice(start, start + batch_size)
        reference.train_on_batches(optimizer, X[batch], Y[batch], batch_size)
        start += batch_size
    return optimizer.weights


class AccumItersScheduler(keras.callbacks.Callback):
    """Sets `accum_iters` before each batch whose index is a key of `schedule`."""

    def __init__(self, schedule):
        super().__init__()
        self.schedule = schedule

    def on_batch_begin(self, batch, logs=None):
        if batch in self.schedule:
            self.model.optimizer.accum_iters = self.schedule[batch]

    on_train_batch_begin = on_batch_begin


@loops.parametrize_loops(loops.ALL_LOOPS)
def test_new_accum_iters_applies_to_incomplete_cycle_without_retracing(loop_class):
    initial_weights = [np.zeros(3, "float32")]
    micro_batches = loops.create_random_gradients(initial_weights, 11)
    optimizer = SGDAccumulate(1.0, accum_iters=4)
    loop = loop_class(optimizer, initial_weights)
    schedule = {3: 2, 5: 5, 10: 1}
    pending_counts = []
    for index, gradients in enumerate(micro_batches):
        if index in schedule:
            optimizer.accum_iters = schedule[index]
            trace_count = getattr(loop, "trace_count", 0)
        loop.step(gradients)
        if index >= min(schedule):
            assert getattr(loop, "trace_count", 0) == trace_count
        pending_counts.append(optimizer.pending)

    assert pending_counts == [1, 2, 3, 0, 1, 2, 3, 4, 0, 1, 0]
    assert optimizer.accum_iters == 1
    cycles = [micro_batches[:4], micro_batches[4:9], micro_batches[9:]]
    expected = -sum(loops.compute_mean_gradients(cycle)[0] for cycle in cycles)
    assert_close(loop.get_weights(), [expected])


@pytest.mark.parametrize(
    "mode",
    [
        "default",
        pytest.param(
            "jit_compile", marks=requires_feature(FRAMEWORK != "torch" and TF_VERSION >= (2, 8), "jit_compile")
        ),
        pytest.param("distributed", marks=requires_feature(HAS_DISTRIBUTED_FIT, "correct distributed fit")),
        pytest.param(
            "loss_scaling", marks=requires_feature(HAS_TRAIN_STEP and TF_VERSION >= (2, 4), "LossScaleOptimizer")
        ),
    ],
)
def test_accum_iters_schedule_in_callback_equals_growing_batch_size(mode):
    scope = get_mirrored_strategy().scope if mode == "distributed" else contextlib.ExitStack
    compile_options = {"jit_compile": True} if mode == "jit_compile" else {}
    with scope():
        optimizer = AdamAccumulate(0.02, accum_iters=8)
        if mode == "loss_scaling":
            module = keras.optimizers if IS_KERAS3 else keras.mixed_precision
            optimizer = module.LossScaleOptimizer(optimizer)
        model = build_reference_model(optimizer, **compile_options)
    scheduler = AccumItersScheduler({0: 1, 1: 2, 3: 4, 7: 8})
    weights = fit_model(model, X[:30], Y[:30], 2, callbacks=[scheduler])
    assert_close(weights, compute_expected_weights([2, 4, 8, 16]))


@pytest.mark.essential
@requires_feature(TF_VERSION < (2, 0), "graph-mode `fit` with a tf.train optimizer")
def test_accum_iters_set_on_keras_wrapper_reaches_tf_train_optimizer():
    model = build_reference_model(accumshim.accumulate(v1.train.GradientDescentOptimizer(0.1), 2))
    model.optimizer.accum_iters = 4
    reference_optimizer = reference.SGD(reference.create_initial_weights(), 0.1)
    expected = reference.train_on_batches(reference_optimizer, X[:16], Y[:16], 8)
    assert_close(fit_model(model, X[:16], Y[:16], 2), expected)


def test_increase_from_one_between_fit_calls_takes_effect():
    model = build_reference_model(AdamAccumulate(0.02))
    fit_model(model, X[:4], Y[:4], 2)
    model.optimizer.accum_iters = 3
    assert_close(fit_model(model, X[4:16], Y[4:16], 2), compute_expected_weights([2, 2, 6, 6]))


def test_increase_from_one_during_fit_raises_if_step_is_compiled():
    model = build_reference_model(AdamAccumulate(0.02))
    scheduler = AccumItersScheduler({2: 3})
    if FRAMEWORK == "torch":  # The training step runs eagerly.
        weights = fit_model(model, X[:10], Y[:10], 2, callbacks=[scheduler])
        assert_close(weights, compute_expected_weights([2, 2, 6]))
    else:
        with pytest.raises(RuntimeError, match="accum_iters=2 or more"):
            fit_model(model, X[:10], Y[:10], 2, callbacks=[scheduler])
        assert model.optimizer.accum_iters == 1


@loops.parametrize_loops(COMPILED_LOOPS, "compiled loop")
def test_increase_from_one_after_compiling_custom_step_raises(loop_class):
    optimizer = SGDAccumulate(1.0)
    loop = loop_class(optimizer, [np.zeros(1, "float32")])
    loop.step([np.ones(1, "float32")])
    with pytest.raises(RuntimeError, match="accum_iters=2 or more"):
        optimizer.accum_iters = 2
    assert optimizer.accum_iters == 1


def test_invalid_accum_iters_raises_and_leaves_state_unchanged():
    model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
    fit_model(model, X[:4], Y[:4], 2)
    state = get_optimizer_state(model.optimizer)
    for invalid_value in (0, -1, 2.5, True, "2", None, MAX_ACCUM_ITERS + 1):
        with pytest.raises(ValueError, match="accum_iters"):
            model.optimizer.accum_iters = invalid_value
    assert_identical(get_optimizer_state(model.optimizer), state)

    model.optimizer.accum_iters = MAX_ACCUM_ITERS
    assert model.optimizer.accum_iters == MAX_ACCUM_ITERS
    assert model.optimizer.pending == 2


def test_assigned_accum_iters_persists_after_flush_discard_and_compile():
    model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
    model.optimizer.accum_iters = 3
    for end_cycle in (model.optimizer.flush, model.optimizer.discard):
        fit_model(model, X[:4], Y[:4], 2)
        end_cycle()
        assert model.optimizer.accum_iters == 3
        assert model.optimizer.pending == 0

    model.compile(model.optimizer, "mse")
    fit_model(model, X[:8], Y[:8], 2)
    assert model.optimizer.accum_iters == 3
    assert model.optimizer.pending == 1


@requires_feature(tf and IS_EAGER, "tf.function")
def test_accum_iters_is_read_only_inside_tf_function():
    optimizer = SGDAccumulate(accum_iters=2)
    loop = loops.EagerLoop(optimizer, [np.zeros(1, "float32")])
    loop.step([np.ones(1, "float32")])

    @tf.function(autograph=False)
    def set_accum_iters():
        optimizer.accum_iters = 3

    @tf.function(autograph=False)
    def get_accum_iters():
        return tf.constant(optimizer.accum_iters)

    with pytest.raises(RuntimeError, match="between steps"):
        set_accum_iters()
    assert int(get_accum_iters()) == 2


@pytest.mark.parametrize("initial_accum_iters", [1, 4])
def test_assigned_accum_iters_is_saved_in_every_format(initial_accum_iters, tmp_path):
    def create_optimizer():
        return AdamAccumulate(0.02, accum_iters=initial_accum_iters)

    model = build_reference_model(create_optimizer())
    model.optimizer.accum_iters = 3
    fit_model(model, X[:8], Y[:8], 2)
    for file_name in FORMATS:
        path = str(tmp_path / file_name)
        formats.save_model(model, path)
        loaded_model = formats.load_model(path, create_optimizer)
        assert loaded_model.optimizer.accum_iters == 3
        assert loaded_model.optimizer.pending == 1
        assert_close(fit_model(loaded_model, X[8:18], Y[8:18], 2), compute_expected_weights([6, 6, 6]))


@pytest.mark.parametrize(
    "saved_accum_iters, resumed_accum_iters, expected_batch_sizes",
    [
        pytest.param(4, 1, [8, 6, 2, 2, 2], id="4-to-1"),
        pytest.param(4, 3, [8, 6, 6], id="4-to-3"),
        pytest.param(1, 4, [2, 2, 2, 2, 2, 2, 8], id="1-to-4"),
    ],
)
def test_saved_state_resumes_with_different_accum_iters(
    saved_accum_iters, resumed_accum_iters, expected_batch_sizes, tmp_path
):
    def create_resumed_optimizer():
        return AdamAccumulate(0.02, accum_iters=resumed_accum_iters)

    model = build_reference_model(AdamAccumulate(0.02, accum_iters=saved_accum_iters))
    fit_model(model, X[:12], Y[:12], 2)
    for file_name in FORMATS:
        path = str(tmp_path / file_name)
        formats.save_model(model, path)
        custom_objects = accumshim.custom_objects(accum_iters=resumed_accum_iters)
        loaded_model = formats.load_model(path, create_resumed_optimizer, custom_objects)
        assert loaded_model.optimizer.accum_iters == resumed_accum_iters
        assert_close(fit_model(loaded_model, X[12:20], Y[12:20], 2), compute_expected_weights(expected_batch_sizes))


def test_set_weights_creates_buffers_in_trained_optimizer_with_accum_iters_one():
    source_model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
    target_model = build_reference_model(AdamAccumulate(0.02, accum_iters=1))
    fit_model(target_model, X[:2], Y[:2], 2)
    target_model.set_weights(fit_model(source_model, X[:12], Y[:12], 2))
    target_model.optimizer.set_weights(get_optimizer_state(source_model.optimizer))
    assert_close(fit_model(target_model, X[12:16], Y[12:16], 2), compute_expected_weights([8, 6, 2]))


@requires_feature(tf, "tf.train.Saver")
def test_saver_restores_assigned_accum_iters(tmp_path):
    checkpoint_path = None
    # Each session runs one micro-batch. The second session restores the first one's and completes the cycle.
    for expected_weight in (0.0, -1.0):
        with loops.open_session() as session:
            weight = v1.get_variable("weight", initializer=0.0)
            optimizer = accumshim.accumulate(v1.train.GradientDescentOptimizer(1.0), 8)
            train_op = optimizer.minimize(weight * 1.0)
            saver = v1.train.Saver()
            initializer = v1.initializers.global_variables()
            session.graph.finalize()
            assert optimizer.accum_iters == 8

            if checkpoint_path:
                saver.restore(session, checkpoint_path)
            else:
                session.run(initializer)
                optimizer.accum_iters = 2
            session.run(train_op)
            assert optimizer.accum_iters == 2
            assert session.run(weight) == expected_weight
            checkpoint_path = saver.save(session, str(tmp_path / "model"), write_meta_graph=False)
