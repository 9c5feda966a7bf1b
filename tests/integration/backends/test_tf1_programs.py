"""The ways in which TF1 scripts and Estimators use a `tf.train` optimizer."""

import loops
import numpy as np
import pytest
import reference
from models import build_reference_model
from reference import assert_close
from stack import IS_GRAPH_OPTIMIZER, IS_KERAS3, IS_STANDALONE, TF_VERSION, keras, requires_feature, tf, v1

from accumshim import AdamAccumulate, SGDAccumulate, accumulate

pytestmark = requires_feature(tf, "TensorFlow session")

X, Y = reference.create_data(16)
HAS_ESTIMATORS = bool(tf) and TF_VERSION < (2, 16)
IS_KERAS2_IN_TENSORFLOW = not IS_STANDALONE and not IS_KERAS3

requires_contrib = requires_feature(TF_VERSION < (2, 0), "tf.contrib")
parametrize_use_resource = pytest.mark.parametrize(
    "use_resource", [False, True], ids=["reference-variables", "resource-variables"]
)


def create_sgd(learning_rate=1.0, accum_iters=2):
    return accumulate(v1.train.GradientDescentOptimizer(learning_rate), accum_iters)


def create_scalar_variable(name, initial_value=0.0, use_resource=None):
    return v1.get_variable(name, initializer=initial_value, use_resource=use_resource)


def run_steps(session, fetches, step_count):
    return [session.run(fetches) for _ in range(step_count)]


@pytest.mark.parametrize("accum_iters", [1, 2])
@pytest.mark.parametrize("has_var_list", [False, True], ids=["default-saver", "explicit-var-list"])
def test_resumed_run_uses_learning_rate_from_constructor(accum_iters, has_var_list, tmp_path):
    checkpoint_path = None
    for learning_rate, expected_weight in ((1.0, -1.5), (0.01, -2.01)):
        with loops.open_session() as session:
            weight = create_scalar_variable("weight")
            optimizer = create_sgd(learning_rate, accum_iters)
            train_op = optimizer.minimize(weight * 1.0)
            saver = v1.train.Saver(v1.global_variables() if has_var_list else None)
            doubled_learning_rate = 2 * optimizer.lr
            initializer = v1.global_variables_initializer()
            session.graph.finalize()

            if checkpoint_path:
                saver.restore(session, checkpoint_path)
            else:
                session.run(initializer)
            assert_close(session.run([optimizer.lr, doubled_learning_rate]), [learning_rate, 2 * learning_rate])

            run_steps(session, train_op, accum_iters)
            optimizer.lr = 0.5
            run_steps(session, train_op, accum_iters)
            assert_close([session.run(weight), optimizer.lr.eval()], [expected_weight, 0.5])
            checkpoint_path = saver.save(session, str(tmp_path / "model"))


@pytest.mark.parametrize(
    "create_optimizer", [create_sgd, lambda: SGDAccumulate(1.0, accum_iters=2)], ids=["tf.train", "preset"]
)
def test_optimizer_reused_in_new_graph_starts_with_new_state(create_optimizer):
    with tf.Graph().as_default():
        optimizer = create_optimizer()

    for _ in range(2):
        with loops.open_session() as session:
            weight = create_scalar_variable("weight")
            train_op = optimizer.minimize(weight * 1.0, var_list=[weight])
            session.run([weight.initializer, optimizer.initializer])

            run_steps(session, train_op, 2)
            optimizer.lr.load(0.5, session)
            run_steps(session, train_op, 3)

            assert session.run(weight) == -1.5
            assert session.run(optimizer.iterations) == 2
            assert optimizer.pending == 1


@parametrize_use_resource
def test_minimize_on_different_variables_has_separate_cycle(use_resource):
    with loops.open_session() as session:
        variables = [create_scalar_variable(name, use_resource=use_resource) for name in "abc"]
        shared_weight, first_weight, second_weight = variables
        optimizer = create_sgd()
        global_step = v1.train.get_or_create_global_step()
        first_op = optimizer.minimize(shared_weight + first_weight, global_step, [shared_weight, first_weight])
        second_op = optimizer.minimize(
            10 * shared_weight + 10 * second_weight, global_step, [shared_weight, second_weight]
        )
        session.run(v1.global_variables_initializer())
        session.graph.finalize()

        for train_op in (first_op, second_op, first_op):
            session.run(train_op)
        assert session.run(variables) == [-1, -1, 0]
        assert optimizer.pending == 1

        session.run(first_op)
        optimizer.flush()
        assert session.run(variables) == [-12, -2, -10]
        assert session.run(global_step) == 3
        assert optimizer.pending == 0


def test_named_train_op_runs_after_import_meta_graph(tmp_path):
    with loops.open_session() as session:
        create_sgd().minimize(create_scalar_variable("weight") * 1.0, name="learn")
        session.run(v1.global_variables_initializer())
        checkpoint_path = v1.train.Saver().save(session, str(tmp_path / "model"))

    with loops.open_session() as session:
        v1.train.import_meta_graph(checkpoint_path + ".meta").restore(session, checkpoint_path)
        [train_op] = v1.get_collection(v1.GraphKeys.TRAIN_OP)
        assert train_op.name == "learn"

        run_steps(session, "learn", 2)
        assert session.run(v1.trainable_variables()) == [-1]


def test_unknown_apply_gradients_option_raises_before_buffers_are_created():
    with tf.Graph().as_default():
        weight = create_scalar_variable("weight")
        with pytest.raises(TypeError, match="decay_var_list"):
            create_sgd().apply_gradients([(tf.constant(1.0), weight)], decay_var_list=[weight])
        assert not any("sum" in variable.name for variable in v1.global_variables())


@pytest.mark.essential
@requires_contrib
def test_apply_gradients_options_are_forwarded_to_inner_optimizer():
    def run_training(is_wrapped, step_count):
        with loops.open_session() as session:
            variables = [create_scalar_variable(name, 1.0, use_resource=True) for name in "ab"]
            optimizer = tf.contrib.opt.MomentumWOptimizer(0.5, 0.1, 0.0)
            if is_wrapped:
                optimizer = accumulate(optimizer, step_count)
            grads_and_vars = [(tf.constant(0.0), variable) for variable in variables]
            train_op = optimizer.apply_gradients(grads_and_vars, decay_var_list=variables[:1])
            session.run(v1.global_variables_initializer())
            run_steps(session, train_op, step_count)
            return session.run(variables)

    assert run_training(is_wrapped=True, step_count=2) == [0.5, 1.0]
    assert run_training(is_wrapped=False, step_count=1) == [0.5, 1.0]


@pytest.mark.essential
@requires_contrib
@requires_feature(TF_VERSION >= (1, 12), "moving average that can be applied a second time, as `flush` requires")
def test_moving_average_optimizer_works_inside_accumulate_and_raises_outside():
    with loops.open_session() as session:
        weight = create_scalar_variable("weight", use_resource=True)
        with pytest.raises(ValueError, match=r"accumulate\(MovingAverageOptimizer\(optimizer\)"):
            tf.contrib.opt.MovingAverageOptimizer(create_sgd()).minimize(weight * 1.0)

        optimizer = accumulate(tf.contrib.opt.MovingAverageOptimizer(v1.train.GradientDescentOptimizer(1.0), 0.5), 2)
        train_op = optimizer.minimize(weight * 1.0)
        session.run(v1.global_variables_initializer())
        run_steps(session, train_op, 3)
        optimizer.flush()

        assert session.run([weight, "weight/ExponentialMovingAverage/Read/ReadVariableOp:0"]) == [-2, -1.25]
        assert optimizer.swapping_saver() is not None


@parametrize_use_resource
@pytest.mark.parametrize("accum_iters", [1, 3])
def test_cond_on_updated_runs_moving_average_once_per_update(accum_iters, use_resource):
    with loops.open_session() as session:
        weight = create_scalar_variable("weight", use_resource=use_resource)
        optimizer = create_sgd(accum_iters=accum_iters)
        optimizer.minimize(weight * 1.0)
        moving_average = v1.train.ExponentialMovingAverage(0.5)
        if not use_resource and TF_VERSION >= (2, 0):
            v1.disable_control_flow_v2()  # A v2 conditional cannot assign to reference variables.
        try:
            train_op = tf.cond(optimizer.updated, lambda: tf.group(moving_average.apply([weight])), tf.no_op)
        finally:
            if TF_VERSION >= (2, 0):
                v1.enable_control_flow_v2()
        session.run(v1.global_variables_initializer())

        results = run_steps(session, [train_op, optimizer.updated], 2 * accum_iters)

        expected_flags_per_cycle = [False] * (accum_iters - 1) + [True]
        assert [is_updated for _, is_updated in results] == expected_flags_per_cycle * 2
        assert session.run([weight, moving_average.average(weight)]) == [-2, -1.25]


def create_non_incrementing_optimizer():
    """Return an SGD with learning rate `1 / (global_step + 1)` that leaves the increment to its caller."""

    class NonIncrementingOptimizer(v1.train.Optimizer):
        def apply_gradients(self, grads_and_vars, global_step=None, name=None):
            learning_rate = 1 / tf.cast(global_step + 1, "float32")
            updates = [v1.assign_sub(variable, learning_rate * gradient) for gradient, variable in grads_and_vars]
            return tf.group(*updates)

    return NonIncrementingOptimizer(False, "NonIncrementing")


def create_incrementing_optimizer():
    """Return an SGD with learning rate `1 / (global_step + 1)` whose overridden `apply_gradients` increments."""

    class IncrementingOptimizer(v1.train.GradientDescentOptimizer):
        def apply_gradients(self, *args, **kwargs):
            return super().apply_gradients(*args, **kwargs)

    return IncrementingOptimizer(1 / tf.cast(v1.train.get_or_create_global_step() + 1, "float32"))


@parametrize_use_resource
@pytest.mark.parametrize("create_inner_optimizer", [create_non_incrementing_optimizer, create_incrementing_optimizer])
def test_global_step_counts_updates_whether_or_not_inner_optimizer_increments(create_inner_optimizer, use_resource):
    with loops.open_session() as session:
        weight = create_scalar_variable("weight", use_resource=use_resource)
        global_step = v1.train.get_or_create_global_step()
        optimizer = accumulate(create_inner_optimizer(), 3)
        train_op = optimizer.minimize(weight * 1.0, global_step)
        session.run(v1.global_variables_initializer())

        run_steps(session, train_op, 7)
        assert session.run(global_step) == 2
        assert session.run(weight) == -1.5

        optimizer.flush()
        assert session.run(global_step) == 3


@parametrize_use_resource
@pytest.mark.parametrize(
    "create_inner_optimizer, passes_global_step",
    [(create_non_incrementing_optimizer, True), (create_incrementing_optimizer, False)],
)
def test_manual_global_step_increment_raises_before_first_update(
    create_inner_optimizer, passes_global_step, use_resource
):
    with loops.open_session() as session:
        weight = create_scalar_variable("weight", use_resource=use_resource)
        global_step = v1.train.get_or_create_global_step()
        optimizer = accumulate(create_inner_optimizer(), 4)
        minimize_op = optimizer.minimize(weight * 1.0, global_step if passes_global_step else None)
        with tf.control_dependencies([minimize_op]):
            train_op = v1.assign_add(global_step, 1)
        session.run(v1.global_variables_initializer())

        with pytest.raises(tf.errors.InvalidArgumentError, match=r"Delete your own line"):
            run_steps(session, train_op, 4)
        assert session.run(weight) == 0


def test_global_step_increment_by_other_optimizer_or_without_schedule_is_accepted():
    with loops.open_session() as session:
        weights = [create_scalar_variable(name) for name in "abc"]
        global_step = v1.train.get_or_create_global_step()
        incrementing_op = create_sgd().minimize(weights[0] * 1.0, global_step)
        scheduled_op = accumulate(create_incrementing_optimizer(), 2).minimize(weights[1] * 1.0)
        with tf.control_dependencies([create_sgd().minimize(weights[2] * 1.0)]):
            unscheduled_op = v1.assign_add(global_step, 1)
        session.run(v1.global_variables_initializer())

        for _ in range(4):
            session.run(scheduled_op)
            session.run(incrementing_op)
        run_steps(session, unscheduled_op, 4)

        assert session.run(weights) == [-2, -1.5, -2]


def test_chained_minimize_calls_on_overlapping_variables_both_apply():
    with loops.open_session() as session:
        first_weight = create_scalar_variable("a")
        second_weight = create_scalar_variable("b")
        optimizer = create_sgd()
        with tf.control_dependencies([optimizer.minimize(first_weight + second_weight)]):
            train_op = optimizer.minimize(10 * second_weight)
        session.run(v1.global_variables_initializer())

        run_steps(session, train_op, 2)

        assert session.run([first_weight, second_weight]) == [-1, -11]


@pytest.mark.parametrize("axis", [0, 1])
def test_partitioned_variable_resumes_incomplete_cycle(axis, tmp_path):
    checkpoint_path = None
    for _ in range(2):
        with loops.open_session() as session:
            partitioner = v1.fixed_size_partitioner(2, axis)
            table = v1.get_variable("table", (4, 2), initializer=v1.zeros_initializer(), partitioner=partitioner)
            train_op = accumulate(v1.train.MomentumOptimizer(1.0, 0.5), 2).minimize(tf.reduce_sum(table))
            saver = v1.train.Saver()
            if checkpoint_path:
                saver.restore(session, checkpoint_path)
            else:
                session.run(v1.global_variables_initializer())

            session.run(train_op)
            checkpoint_path = saver.save(session, str(tmp_path / "model"))
            table_value = session.run(tf.identity(table))

    assert (table_value == -1).all()


@pytest.mark.essential
@requires_feature(TF_VERSION >= (1, 14) and IS_KERAS2_IN_TENSORFLOW, "Keras optimizer for tf.distribute in a TF1 graph")
def test_distribution_strategy_in_tf1_graph_raises():
    with tf.Graph().as_default(), tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        optimizers_module = getattr(keras.optimizers, "legacy", keras.optimizers)
        optimizer = accumulate(optimizers_module.SGD(), 2)
        with pytest.raises(ValueError, match="MirroredStrategy.* in a TF1 graph"):
            optimizer.build([tf.Variable(0.0)])


def test_variable_on_parameter_server_raises():
    with tf.Graph().as_default(), v1.device(v1.train.replica_device_setter(ps_tasks=1)):
        with pytest.raises(ValueError, match="parameter servers"):
            create_sgd().minimize(create_scalar_variable("weight") * 1.0)


@pytest.mark.slow
@requires_feature(HAS_ESTIMATORS, "Estimators")
def test_canned_estimator_trained_twice_equals_builtin(tmp_path):
    def train_estimator(optimizer, batch_size):
        def input_fn():
            return tf.data.Dataset.from_tensor_slices(({"x": X}, Y)).batch(batch_size)

        estimator = v1.estimator.LinearRegressor(
            feature_columns=[tf.feature_column.numeric_column("x", (3,))],
            model_dir=str(tmp_path / str(batch_size)),
            label_dimension=2,
            optimizer=optimizer,
            loss_reduction=v1.losses.Reduction.SUM_OVER_BATCH_SIZE,
        )
        estimator.train(input_fn)
        estimator.train(input_fn)
        return [estimator.get_variable_value(name) for name in ("linear/linear_model/x/weights", "global_step")]

    values = train_estimator(accumulate(v1.train.AdagradOptimizer(0.1), 4), batch_size=2)
    expected_values = train_estimator(v1.train.AdagradOptimizer(0.1), batch_size=8)
    assert_close(values, expected_values)


@pytest.mark.slow
@requires_feature(
    HAS_ESTIMATORS and IS_KERAS2_IN_TENSORFLOW and not IS_GRAPH_OPTIMIZER, "model_to_estimator for these optimizers"
)
@pytest.mark.parametrize("is_wrapped", [False, True], ids=["preset", "wrapped"])
def test_model_to_estimator_equals_reference(is_wrapped, tmp_path):
    optimizer = accumulate(keras.optimizers.Adam(0.02), 4) if is_wrapped else AdamAccumulate(0.02, accum_iters=4)
    # The Estimator's checkpoints identify variables by name.
    estimator = v1.keras.estimator.model_to_estimator(build_reference_model(optimizer), model_dir=str(tmp_path))

    for _ in range(2):
        estimator.train(lambda: tf.data.Dataset.from_tensor_slices((X, Y)).batch(2))

    reference_optimizer = reference.Adam(reference.create_initial_weights(), 0.02)
    expected_weights = reference.train_on_batches(reference_optimizer, np.tile(X, (2, 1)), np.tile(Y, (2, 1)), 8)
    assert_close([estimator.get_variable_value("hidden/kernel")], expected_weights[:1])
    assert estimator.get_variable_value("global_step") == 4
