"""`apply_gradients` in a custom training loop: eager, compiled and in a session."""

import contextlib

import numpy as np
import pytest
import reference
from loops import (
    ALL_LOOPS,
    KERAS_LOOPS,
    EagerLoop,
    FunctionLoop,
    SessionLoop,
    SparseGradient,
    compute_mean_gradients,
    create_random_gradients,
    open_session,
    parametrize_loops,
)
from models import OPTIMIZER_CLASSES, create_reference_optimizer, get_optimizer_state, parametrize_settings
from reference import assert_close, assert_identical
from stack import (
    FRAMEWORK,
    IS_EAGER,
    IS_KERAS3,
    IS_OPTIMIZER_V2,
    IS_OPTIMIZER_V3,
    KERAS_VERSION,
    TF_VERSION,
    keras,
    requires_feature,
    tf,
    v1,
)

from accumshim import AdamAccumulate, SGDAccumulate, accumulate

INITIAL_WEIGHTS = reference.create_initial_weights()[:2]
FLOAT32_NAN = np.float32("nan")
COMPILED_LOOPS = [loop_class for loop_class in ALL_LOOPS if loop_class is not EagerLoop]
HAS_WEIGHT_DECAY = IS_OPTIMIZER_V3 or IS_KERAS3
HALF_PRECISION_DTYPES = ["float16", "bfloat16"] if IS_OPTIMIZER_V3 or IS_KERAS3 else ["float16"]
HAS_COMPLEX_VARIABLES = not IS_KERAS3 or KERAS_VERSION >= (3, 7)

requires_eager = requires_feature(IS_EAGER, "eager execution")
requires_tf_function = requires_feature(IS_EAGER and tf, "tf.function")
parametrize_sparse_loops = parametrize_loops(ALL_LOOPS if tf else [], "sparse gradients")


def create_variable(initial_value):
    return keras.Variable(initial_value) if IS_KERAS3 else tf.Variable(initial_value)


def split_into_cycles(values, accum_iters):
    return [values[start : start + accum_iters] for start in range(0, len(values), accum_iters)]


@parametrize_loops(ALL_LOOPS)
@parametrize_settings
def test_custom_loop_with_final_flush_equals_large_batch(loop_class, optimizer_name, options):
    loop = loop_class(OPTIMIZER_CLASSES[optimizer_name](accum_iters=3, **options), INITIAL_WEIGHTS)
    micro_batches = create_random_gradients(INITIAL_WEIGHTS, 11)
    for gradients in micro_batches:
        loop.step(gradients)
    assert loop.optimizer.pending == 2
    loop.optimizer.flush()

    reference_optimizer = create_reference_optimizer(optimizer_name, options, INITIAL_WEIGHTS)
    for cycle in split_into_cycles(micro_batches, 3):
        reference_optimizer.step(compute_mean_gradients(cycle))
    assert_close(loop.get_weights(), reference_optimizer.weights)
    assert loop.optimizer.pending == 0
    assert loop.read_variable(loop.optimizer.iterations) == 4
    # tf.function traces twice if the first call creates variables.
    assert getattr(loop, "trace_count", 1) <= 2


@parametrize_loops(ALL_LOOPS)
@pytest.mark.parametrize("accum_iters", [1, 3])
def test_weight_argument_gives_weighted_mean_and_zero_total_skips_update(loop_class, accum_iters):
    token_counts = [7.0, 0.0, 2.0, 0.0, 0.0, 0.0, 1.0, 30.0, 0.0]
    loop = loop_class(SGDAccumulate(0.1, 0.9, accum_iters=accum_iters), INITIAL_WEIGHTS)
    micro_batches = create_random_gradients(INITIAL_WEIGHTS, len(token_counts))
    for gradients, token_count in zip(micro_batches, token_counts):
        scale = 1 if token_count else FLOAT32_NAN  # A mean over 0 tokens is NaN.
        loop.step([gradient * scale for gradient in gradients], weight=token_count)

    reference_optimizer = reference.SGD(INITIAL_WEIGHTS, 0.1, 0.9)
    for start in range(0, len(token_counts), accum_iters):
        cycle = slice(start, start + accum_iters)
        if sum(token_counts[cycle]) > 0:
            reference_optimizer.step(compute_mean_gradients(micro_batches[cycle], token_counts[cycle]))
    assert_close(loop.get_weights(), reference_optimizer.weights)
    assert loop.optimizer.pending == 0
    assert loop.read_variable(loop.optimizer.iterations) == reference_optimizer.iterations


@parametrize_loops(COMPILED_LOOPS, "compiled loop")
def test_compiled_step_drops_micro_batch_with_invalid_weight(loop_class):
    loop = loop_class(SGDAccumulate(1.0, accum_iters=2), INITIAL_WEIGHTS)
    first_gradients, dropped_gradients, last_gradients = create_random_gradients(INITIAL_WEIGHTS, 3)
    loop.step(first_gradients, weight=1.0)
    for invalid_weight in (-1.0, np.nan, np.inf):
        loop.step(dropped_gradients, weight=invalid_weight)
        assert loop.optimizer.pending == 1
    loop.step(last_gradients, weight=3.0)

    mean_gradients = compute_mean_gradients([first_gradients, last_gradients], [1, 3])
    assert_close(loop.get_weights(), [weight - gradient for weight, gradient in zip(INITIAL_WEIGHTS, mean_gradients)])


@requires_eager
@pytest.mark.parametrize(
    "gradients, options, message",
    [
        pytest.param(INITIAL_WEIGHTS, {"weight": -1}, "weight", id="negative_weight"),
        pytest.param(INITIAL_WEIGHTS, {"weight": np.nan}, "weight", id="nan_weight"),
        pytest.param(INITIAL_WEIGHTS, {"weight": np.inf}, "weight", id="infinite_weight"),
        pytest.param(INITIAL_WEIGHTS, {"weight": "2"}, "weight", id="string_weight"),
        pytest.param(INITIAL_WEIGHTS, {"weight": None}, "weight", id="none_weight"),
        pytest.param(INITIAL_WEIGHTS, {"weight": True}, "weight", id="boolean_weight"),
        pytest.param(INITIAL_WEIGHTS, {"weight": [1.0, 2.0]}, "weight", id="vector_weight"),
        pytest.param([None, None], {}, "No gradients", id="all_gradients_none"),
        pytest.param([], {}, "No gradients", id="empty_gradients"),
        pytest.param([INITIAL_WEIGHTS[0], INITIAL_WEIGHTS[0]], {}, "shape", id="shape_mismatch"),
    ],
)
def test_invalid_input_raises_and_leaves_state_unchanged(gradients, options, message):
    loop = EagerLoop(AdamAccumulate(accum_iters=2), INITIAL_WEIGHTS)
    loop.step(INITIAL_WEIGHTS)
    state = get_optimizer_state(loop.optimizer)
    with pytest.raises(ValueError, match=message):
        loop.step(gradients, **options)
    assert_identical(get_optimizer_state(loop.optimizer), state)
    assert_identical(loop.get_weights(), INITIAL_WEIGHTS)


@parametrize_loops(ALL_LOOPS)
def test_variable_without_gradient_is_not_updated(loop_class):
    options = {"weight_decay": 0.5} if HAS_WEIGHT_DECAY and loop_class is not SessionLoop else {}
    loop = loop_class(AdamAccumulate(0.1, accum_iters=2, **options), INITIAL_WEIGHTS)
    for kernel_gradient, _ in create_random_gradients(INITIAL_WEIGHTS, 3):
        loop.step([kernel_gradient, None])
    loop.optimizer.flush()
    assert_identical(loop.get_weights()[1:], INITIAL_WEIGHTS[1:])
    assert np.abs(loop.get_weights()[0] - INITIAL_WEIGHTS[0]).max() > 0.1


@parametrize_loops(KERAS_LOOPS)
def test_gradient_missing_from_part_of_cycle_counts_as_zero(loop_class):
    loop = loop_class(AdamAccumulate(0.1, accum_iters=2), INITIAL_WEIGHTS)
    kernel_gradients, bias_gradients = zip(*create_random_gradients(INITIAL_WEIGHTS, 4))
    loop.step([kernel_gradients[0], bias_gradients[0]])
    for kernel_gradient in kernel_gradients[1:]:
        loop.step([kernel_gradient, None])

    reference_optimizer = reference.Adam(INITIAL_WEIGHTS, 0.1)
    reference_optimizer.step([(kernel_gradients[0] + kernel_gradients[1]) / 2, bias_gradients[0] / 2])
    reference_optimizer.step([(kernel_gradients[2] + kernel_gradients[3]) / 2, None])
    assert_close(loop.get_weights(), reference_optimizer.weights)


@parametrize_loops(ALL_LOOPS if FRAMEWORK != "jax" else [], "float64 without a process-wide setting")
def test_float64_variables_accumulate_in_float64(loop_class):
    weights = [weight.astype("float64") for weight in INITIAL_WEIGHTS]
    loop = loop_class(SGDAccumulate(0.5, accum_iters=3), weights)
    if IS_KERAS3 and loop_class is not SessionLoop:
        loop.variables = [keras.Variable(weight, dtype="float64") for weight in weights]
        loop.convert_to_tensor = lambda array: keras.ops.convert_to_tensor(array, "float64")
    micro_batches = create_random_gradients(weights, 3)
    for gradients in micro_batches:
        loop.step(gradients)

    expected = [weight - gradient / 2 for weight, gradient in zip(weights, compute_mean_gradients(micro_batches))]
    assert_close(loop.get_weights(), expected, tolerance=1e-13)


@pytest.mark.essential
@requires_eager
@pytest.mark.parametrize("dtype", HALF_PRECISION_DTYPES)
def test_half_precision_variables_accumulate_in_float32(dtype):
    cast = keras.ops.cast if IS_KERAS3 else tf.cast
    variable = keras.Variable(np.zeros(2), dtype=dtype) if IS_KERAS3 else tf.Variable(tf.zeros(2, dtype))
    optimizer = SGDAccumulate(1.0, accum_iters=4)
    for gradient_value in (4096.0, 1.0, -4096.0, 1.0):  # In half precision, 4096 + 1 rounds to 4096.
        gradient = cast(np.full(2, gradient_value, "float32"), dtype)
        optimizer.apply_gradients([(gradient, variable)])
    assert_identical([variable.numpy()], [[-0.5, -0.5]])


def get_sparse_optimizer_factories(loop_class):
    if loop_class is SessionLoop:
        return [
            lambda: v1.train.MomentumOptimizer(0.1, 0.9),
            lambda: v1.train.AdamOptimizer(0.1),
            lambda: v1.train.AdadeltaOptimizer(1.0),
        ]
    factories = [
        lambda: keras.optimizers.SGD(0.1, 0.9),
        lambda: keras.optimizers.Adam(0.1),
        keras.optimizers.RMSprop,
        keras.optimizers.Adamax,
        keras.optimizers.Ftrl,
    ]
    if IS_OPTIMIZER_V3:
        factories.append(lambda: keras.optimizers.legacy.SGD(0.1, 0.9))
    return factories


@parametrize_sparse_loops
@pytest.mark.parametrize("accum_iters", [1, 2])
def test_sparse_gradients_equal_builtin_optimizer_on_their_mean(loop_class, accum_iters):
    table, _ = reference.create_data(6)
    indices = np.array([[0, 0, 1], [1, 2, 3], [4, 4, 4], [0, 4, 4], [1, 1, 5], [5, 5, 5]])
    values = np.random.RandomState(0).normal(size=(6, 3, 3)).astype("float32")
    values[3, 0] = 0  # A lazy optimizer updates every indexed row, even one whose gradient is 0.
    micro_batch_gradients = [SparseGradient(*pair) for pair in zip(values, indices)]

    large_batch_gradients = []
    for start in range(0, len(indices), accum_iters):
        cycle = slice(start, start + accum_iters)
        dense_gradient = np.zeros_like(table)
        np.add.at(dense_gradient, indices[cycle], values[cycle] / accum_iters)
        unique_indices = np.unique(indices[cycle])
        large_batch_gradients.append(SparseGradient(dense_gradient[unique_indices], unique_indices))

    scope = open_session if loop_class is SessionLoop else contextlib.ExitStack

    def train_table(optimizer, sparse_gradients):
        loop = loop_class(optimizer, [table])
        for gradient in sparse_gradients:
            loop.step([gradient])
        return loop.get_weights()

    factories = get_sparse_optimizer_factories(loop_class)
    if accum_iters == 1 or loop_class is FunctionLoop:
        factories = factories[:2]
    for create_optimizer in factories:
        with scope():
            weights = train_table(accumulate(create_optimizer(), accum_iters), micro_batch_gradients)
        with scope():
            expected = train_table(create_optimizer(), large_batch_gradients)
        assert_close(weights, expected)


@parametrize_sparse_loops
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_buffer_of_large_embedding_table_is_cleared_between_cycles(loop_class, dtype):
    rng = np.random.RandomState(0)
    table = rng.normal(size=(2**13, 4, 2)).astype(dtype)
    loop = loop_class(AdamAccumulate(0.01, accum_iters=3), [table])
    if IS_KERAS3 and loop_class is not SessionLoop:
        loop.variables = [keras.Variable(table, dtype=dtype)]
        loop.convert_to_tensor = tf.constant

    reference_optimizer = reference.Adam([table], 0.01)
    for cycle_weights in ([1.0, 2.0, 4.0], [0.0, 0.0, 0.0], [3.0, 0.0, 0.5], [1.0, 1.0, 1.0]):
        weighted_sum = np.zeros(table.shape)
        for weight in cycle_weights:
            indices = rng.randint(-6, 6, 5) % len(table)
            values = -rng.uniform(1, 2, (5, 4, 2)).astype(dtype)
            values[:, :3] = 0  # A row is in use even if only its last elements are nonzero, and those are negative.
            loop.step([SparseGradient(values, indices)], weight=weight)
            np.add.at(weighted_sum, indices, weight * values)
        if sum(cycle_weights) > 0:
            reference_optimizer.step([weighted_sum / sum(cycle_weights)])
    assert_close(loop.get_weights(), reference_optimizer.weights)


@requires_eager
@pytest.mark.parametrize("is_sparse", [False, True] if tf else [False])
def test_exception_during_update_discards_cycle(is_sparse):
    """The optimizer is not a subclass, because a sparse buffer is divided in place only for a built-in class."""
    should_interrupt = False

    class InterruptingSchedule(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            if should_interrupt:
                raise KeyboardInterrupt
            return 1.0

    kernel = INITIAL_WEIGHTS[0]
    loop = EagerLoop(accumulate(keras.optimizers.SGD(InterruptingSchedule()), 2), [kernel])
    gradient = np.ones_like(kernel)
    if is_sparse:
        gradient = SparseGradient(gradient, np.arange(len(kernel)))

    loop.step([gradient])
    should_interrupt = True
    with pytest.raises(KeyboardInterrupt):
        loop.step([gradient])
    assert loop.optimizer.pending == 0

    should_interrupt = False
    loop.step([gradient])
    loop.step([gradient])
    assert_close(loop.get_weights(), [kernel - 1])


@requires_tf_function
def test_failed_check_numerics_in_compiled_update_discards_cycle():
    class CheckNumericsSGD(keras.optimizers.SGD):
        def apply_gradients(self, grads_and_vars, *args, **kwargs):
            checked_grads_and_vars = [
                (tf.debugging.check_numerics(tf.convert_to_tensor(gradient), "non-finite gradient"), variable)
                for gradient, variable in grads_and_vars
            ]
            return super().apply_gradients(checked_grads_and_vars, *args, **kwargs)

    loop = FunctionLoop(accumulate(CheckNumericsSGD(1.0), 2), [np.zeros((4, 2), "float32")])
    values = np.ones((1, 2), "float32")
    loop.step([SparseGradient(values * FLOAT32_NAN, [0])])
    with pytest.raises(tf.errors.InvalidArgumentError, match="non-finite gradient"):
        loop.step([SparseGradient(values, [0])])
    for _ in range(2):
        loop.step([SparseGradient(values, [0])])
    assert_close(loop.get_weights(), [[[-1, -1], [0, 0], [0, 0], [0, 0]]])


@requires_tf_function
def test_gradients_stored_in_variables_are_read_after_while_loop():
    variables = [create_variable([0.0]) for _ in range(2)]
    optimizer = SGDAccumulate(1.0, accum_iters=2)
    gradient_variables = [tf.Variable([0.0]) for _ in range(2)]

    @tf.function
    def run_step():
        for _ in tf.range(2):
            for gradient_variable in gradient_variables:
                gradient_variable.assign_add([1.0])
        optimizer.apply_gradients(zip(gradient_variables, variables))

    run_step()
    run_step()
    assert_close([variable.numpy() for variable in variables], [[-3], [-3]])


@parametrize_loops(KERAS_LOOPS)
@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}], ids=["default", "momentum", "nesterov"]
)
def test_sgd_slots_equal_those_of_builtin_optimizer(loop_class, options):
    loop = loop_class(accumulate(keras.optimizers.SGD(0.1, **options), 2), INITIAL_WEIGHTS)
    builtin_loop = EagerLoop(keras.optimizers.SGD(0.1, **options), INITIAL_WEIGHTS)
    micro_batches = create_random_gradients(INITIAL_WEIGHTS, 6)
    for gradients in micro_batches:
        loop.step(gradients)
    for cycle in split_into_cycles(micro_batches, 2):
        builtin_loop.step([gradient.astype("float32") for gradient in compute_mean_gradients(cycle)])

    assert_close(loop.get_weights(), builtin_loop.get_weights())
    expected_state = get_optimizer_state(builtin_loop.optimizer)
    assert_close(get_optimizer_state(loop.optimizer)[: len(expected_state)], expected_state)


@requires_feature(IS_EAGER and tf, "GradientTape")
def test_gradient_tape_loop_weighted_by_batch_size_equals_large_batch():
    x, y = reference.create_data(12)
    variables = [create_variable(weight) for weight in reference.create_initial_weights()]
    optimizer = AdamAccumulate(0.02, accum_iters=3)

    @tf.function(input_signature=[tf.TensorSpec([None, 3]), tf.TensorSpec([None, 2])])
    def run_step(x, y):
        with tf.GradientTape() as tape:
            hidden = tf.tanh(tf.matmul(x, variables[0]) + variables[1])
            loss = tf.reduce_mean((tf.matmul(hidden, variables[2]) + variables[3] - y) ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables), weight=tf.shape(x)[0])

    flush_optimizer = tf.function(lambda: optimizer.flush())
    for start, stop in [(0, 1), (1, 6), (6, 8), (8, 9), (9, 12)]:
        run_step(x[start:stop], y[start:stop])
    flush_optimizer()
    flush_optimizer()
    expected = reference.train_on_batches(reference.Adam(reference.create_initial_weights(), 0.02), x, y, 8)
    assert_close([variable.numpy() for variable in variables], expected)


# Keras optimizers later than OptimizerV2 never accept new variables.
@requires_tf_function
@pytest.mark.parametrize("optimizer_api", ["keras", "tf.train"] if IS_OPTIMIZER_V2 else ["tf.train"])
def test_compiled_steps_on_different_variables_raise_unless_optimizer_is_built(optimizer_api):
    variables = [tf.Variable(0.0) for _ in range(3)]
    shared_variable, first_head, second_head = variables
    gradient = tf.constant(1.0)

    def create_optimizer():
        optimizer_class = keras.optimizers.SGD if optimizer_api == "keras" else v1.train.GradientDescentOptimizer
        return accumulate(optimizer_class(1.0), 2)

    def create_step(optimizer, head_variable):
        @tf.function
        def run_step():
            optimizer.apply_gradients([(gradient, shared_variable), (gradient, head_variable)])

        return run_step

    unbuilt_optimizer = create_optimizer()
    run_first_step = create_step(unbuilt_optimizer, first_head)
    run_second_step = create_step(unbuilt_optimizer, second_head)
    run_first_step()
    with pytest.raises(ValueError, match="optimizer.build"):
        run_second_step()

    built_optimizer = create_optimizer()
    built_optimizer.build(variables)
    run_first_step = create_step(built_optimizer, first_head)
    run_second_step = create_step(built_optimizer, second_head)
    for run_step in (run_first_step, run_second_step, run_second_step, run_first_step):
        run_step()
    assert [variable.numpy() for variable in variables] == [-2, -1, -1]


@pytest.mark.essential
@requires_feature(IS_EAGER and tf, "eager execution")
def test_eager_tf_train_optimizer_equals_large_batch_and_increments_global_step():
    variables = [tf.Variable(weight) for weight in INITIAL_WEIGHTS]
    micro_batches = create_random_gradients(INITIAL_WEIGHTS, 3)
    optimizer = accumulate(v1.train.AdamOptimizer(0.1, epsilon=1e-7), 2)
    global_step = tf.Variable(0)
    for gradients in micro_batches:
        optimizer.apply_gradients(zip(map(tf.constant, gradients), variables), global_step)
    optimizer.flush()

    reference_optimizer = reference.Adam(INITIAL_WEIGHTS, 0.1)
    reference_optimizer.step(compute_mean_gradients(micro_batches[:2]))
    reference_optimizer.step(micro_batches[2])
    assert_close([variable.numpy() for variable in variables], reference_optimizer.weights)
    assert global_step.numpy() == 2


@parametrize_loops(ALL_LOOPS)
def test_discard_clears_nan_from_incomplete_cycle(loop_class):
    loop = loop_class(AdamAccumulate(0.1, accum_iters=3), INITIAL_WEIGHTS)
    loop.optimizer.discard()  # The buffers do not exist yet.
    loop.step([weight * FLOAT32_NAN for weight in INITIAL_WEIGHTS], weight=5.0)
    loop.optimizer.discard()
    assert loop.optimizer.pending == 0

    micro_batches = create_random_gradients(INITIAL_WEIGHTS, 3)
    for gradients in micro_batches:
        loop.step(gradients, weight=1.0)
    reference_optimizer = reference.Adam(INITIAL_WEIGHTS, 0.1)
    reference_optimizer.step(compute_mean_gradients(micro_batches))
    assert_close(loop.get_weights(), reference_optimizer.weights)


@parametrize_loops(ALL_LOOPS)
@pytest.mark.parametrize("accum_iters", [1, 2])
def test_global_clipnorm_clips_mean_gradient(loop_class, accum_iters):
    max_norm = 2.5
    optimizer_class = v1.train.GradientDescentOptimizer if loop_class is SessionLoop else keras.optimizers.SGD
    loop = loop_class(accumulate(optimizer_class(0.1), accum_iters, max_norm), INITIAL_WEIGHTS)
    micro_batches = create_random_gradients(INITIAL_WEIGHTS, 4)
    for index in (2, 3):  # The norms of these stay below max_norm.
        micro_batches[index] = [gradient / 9 for gradient in micro_batches[index]]
    for gradients in micro_batches:
        loop.step(gradients)

    reference_optimizer = reference.SGD(INITIAL_WEIGHTS, 0.1, global_clipnorm=max_norm)
    for cycle in split_into_cycles(micro_batches, accum_iters):
        reference_optimizer.step(compute_mean_gradients(cycle))
    assert_close(loop.get_weights(), reference_optimizer.weights)


@requires_feature(TF_VERSION >= (2, 3), "optimizer for complex variables")
@parametrize_loops(KERAS_LOOPS if HAS_COMPLEX_VARIABLES else [], "complex variables in eager execution")
@pytest.mark.parametrize("weight", [1.0, pytest.param(3.0, marks=pytest.mark.essential)])
def test_complex_gradients_keep_their_imaginary_part(loop_class, weight):
    loop = loop_class(SGDAccumulate(0.5, accum_iters=2), [np.zeros(1, "complex64")])
    for gradient_value in (1 + 2j, 3 - 6j):
        loop.step([np.full(1, gradient_value, "complex64")], weight=weight)
    np.testing.assert_allclose(loop.get_weights()[0], [-1 + 1j], atol=1e-6)
