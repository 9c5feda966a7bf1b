"""Training in a TF1 session, where all ops are built before the graph is finalized."""

import loops
import pytest
import reference
from reference import assert_close, assert_identical
from stack import IS_GRAPH_OPTIMIZER, IS_OPTIMIZER_V2, IS_STANDALONE, TF_VERSION, keras, requires_feature, tf, v1

import accumshim
from accumshim import AdamAccumulate, SGDAccumulate, accumulate

pytestmark = requires_feature(tf, "TensorFlow session")

X, Y = reference.create_data(24)
MICRO_BATCH_SIZE = 2
FULL_BATCH_SIZE = 8  # with accum_iters=4

OPTIMIZER_FACTORIES = {
    "preset": lambda: AdamAccumulate(0.02, accum_iters=4),
    "tf.train": lambda: accumulate(v1.train.AdamOptimizer(0.02, epsilon=1e-7), 4),
}


class SessionModel:
    """The reference network and its training op, built in the default graph."""

    def __init__(self, optimizer, use_resource=False):
        self.x = v1.placeholder("float32", (None, 3))
        self.y = v1.placeholder("float32", (None, 2))
        self.variables = [
            v1.get_variable(f"w{index}", initializer=weight, use_resource=use_resource)
            for index, weight in enumerate(reference.create_initial_weights())
        ]
        hidden_kernel, hidden_bias, output_kernel, output_bias = self.variables
        hidden = tf.tanh(tf.matmul(self.x, hidden_kernel) + hidden_bias)
        predictions = tf.matmul(hidden, output_kernel) + output_bias
        loss = tf.reduce_mean((predictions - self.y) ** 2)
        self.global_step = v1.train.get_or_create_global_step()
        self.train_op = optimizer.minimize(loss, global_step=self.global_step)

    def train_on_samples(self, session, start, stop):
        for index in range(start, stop, MICRO_BATCH_SIZE):
            micro_batch = slice(index, index + MICRO_BATCH_SIZE)
            session.run(self.train_op, {self.x: X[micro_batch], self.y: Y[micro_batch]})


def compute_adam_weights(sample_count):
    reference_optimizer = reference.Adam(reference.create_initial_weights(), 0.02)
    return reference.train_on_batches(reference_optimizer, X[:sample_count], Y[:sample_count], FULL_BATCH_SIZE)


@pytest.mark.parametrize(
    "optimizer_name, use_resource",
    [
        pytest.param("preset", False, marks=pytest.mark.essential),
        ("tf.train", False),
        ("preset", True),
        ("tf.train", True),
    ],
)
def test_reset_flush_save_and_restore_run_on_finalized_graph(optimizer_name, use_resource, tmp_path):
    create_optimizer = OPTIMIZER_FACTORIES[optimizer_name]
    reference_optimizer = reference.Adam(reference.create_initial_weights(), 0.02)

    with loops.open_session() as session:
        optimizer = create_optimizer()
        model = SessionModel(optimizer, use_resource)
        saver = v1.train.Saver()
        model_initializer = v1.variables_initializer(model.variables + [model.global_step])
        session.graph.finalize()
        session.run([model_initializer, optimizer.initializer])

        model.train_on_samples(session, 0, 6)
        session.run(optimizer.reset_op)
        session.run(optimizer.flush_op)
        assert optimizer.pending == 0
        assert_identical(session.run(model.variables), reference.create_initial_weights())

        model.train_on_samples(session, 0, 12)
        checkpoint_path = saver.save(session, str(tmp_path / "model"))
        assert optimizer.pending == 2
        assert session.run(model.global_step) == 1
        reference.train_on_batches(reference_optimizer, X[:8], Y[:8], FULL_BATCH_SIZE)

    with loops.open_session() as session:
        optimizer = create_optimizer()
        model = SessionModel(optimizer, use_resource)
        saver = v1.train.Saver()
        session.graph.finalize()
        saver.restore(session, checkpoint_path)

        optimizer.lr.load(0.05, session)
        model.train_on_samples(session, 12, 22)
        optimizer.flush()

        reference_optimizer.lr = 0.05
        reference.train_on_batches(reference_optimizer, X[8:22], Y[8:22], FULL_BATCH_SIZE)
        assert_close(session.run(model.variables), reference_optimizer.weights)
        assert session.run(model.global_step) == 3
        assert session.run(optimizer.iterations) == 3


@pytest.mark.parametrize("optimizer_name", list(OPTIMIZER_FACTORIES))
def test_monitored_training_session_resumes_incomplete_cycle(optimizer_name, tmp_path):
    def run_session(start, stop, should_flush):
        with tf.Graph().as_default():
            optimizer = OPTIMIZER_FACTORIES[optimizer_name]()
            model = SessionModel(optimizer)
            with v1.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path), save_summaries_steps=None) as session:
                model.train_on_samples(session, start, stop)
                optimizer.lr.load(0.02, session)
                if should_flush:
                    session.run(optimizer.flush_op)
                return session.run(model.variables)

    run_session(0, 12, should_flush=False)
    weights = run_session(12, 20, should_flush=True)

    assert_close(weights, compute_adam_weights(sample_count=20))


def test_schedule_on_global_step_advances_once_per_update():
    with loops.open_session() as session:
        learning_rate = v1.train.exponential_decay(0.1, v1.train.get_or_create_global_step(), 1, 0.5)
        model = SessionModel(accumulate(v1.train.GradientDescentOptimizer(learning_rate), 4))
        session.run(v1.global_variables_initializer())

        model.train_on_samples(session, 0, 16)

        # For two updates, `decay=1.0` gives the same learning rates: 0.1 and 0.05.
        reference_optimizer = reference.SGD(reference.create_initial_weights(), 0.1, decay=1.0)
        reference.train_on_batches(reference_optimizer, X[:16], Y[:16], FULL_BATCH_SIZE)
        assert_close(session.run(model.variables), reference_optimizer.weights)


@pytest.mark.essential
@requires_feature(
    (IS_GRAPH_OPTIMIZER or IS_OPTIMIZER_V2) and not (IS_STANDALONE and TF_VERSION >= (2, 0)),
    "Keras optimizer that runs in a TF1 graph",
)
def test_keras_optimizer_in_session_equals_reference():
    with loops.open_session() as session:
        optimizer = accumulate(keras.optimizers.Adam(0.02), 4)
        model = SessionModel(optimizer, use_resource=True)
        session.run([v1.variables_initializer(model.variables + [model.global_step]), optimizer.initializer])
        session.graph.finalize()

        model.train_on_samples(session, 0, 12)
        optimizer.flush()

        assert_close(session.run(model.variables), compute_adam_weights(sample_count=12))


def test_graph_size_does_not_depend_on_accum_iters():
    def count_graph_ops(accum_iters):
        with tf.Graph().as_default() as graph:
            SessionModel(AdamAccumulate(accum_iters=accum_iters))
            return len(graph.get_operations())

    assert count_graph_ops(2) == count_graph_ops(1000)


def test_flush_before_minimize_or_without_default_session_raises():
    with tf.Graph().as_default():
        optimizer = SGDAccumulate(accum_iters=2)
        assert accumshim.detect().backend == ("graph" if IS_GRAPH_OPTIMIZER else "session")
        with pytest.raises(AttributeError, match="minimize"):
            optimizer.flush_op  # noqa: B018

        SessionModel(optimizer)
        with pytest.raises(RuntimeError, match="default session"):
            optimizer.flush()


@pytest.mark.essential
@requires_feature((1, 13) <= TF_VERSION < (2, 0), "tf.contrib's xla.compile")
def test_step_under_xla_compile_updates_once_per_cycle():
    from tensorflow.contrib.compiler import xla

    with loops.open_session() as session:
        weight = v1.get_variable("weight", initializer=[1.0, 2.0], use_resource=True)
        optimizer = accumulate(v1.train.GradientDescentOptimizer(0.1), 2)

        def train_step():
            train_op = optimizer.minimize(tf.reduce_sum(weight**2), var_list=[weight])
            with tf.control_dependencies([train_op]):
                return tf.constant(0.0)

        compiled_step = xla.compile(train_step)
        session.run(v1.global_variables_initializer())
        for expected_weight in ([1.0, 2.0], [0.8, 1.6]):
            session.run(compiled_step)
            assert_close(session.run([weight]), [expected_weight])


CLIP_FUNCTIONS = {
    "clipvalue": lambda tensor: tf.clip_by_value(tensor, -1.0, 1.0),
    "clipnorm": lambda tensor: tf.clip_by_norm(tensor, 1.0),
    "global_clipnorm": lambda tensor: tf.clip_by_global_norm([tensor], 1.0)[0][0],
}


@pytest.mark.parametrize("option_name", sorted(CLIP_FUNCTIONS))
def test_gradient_from_clip_function_raises_and_names_option(option_name):
    clip_tensor = CLIP_FUNCTIONS[option_name]
    with loops.open_session():
        weight = v1.get_variable("weight", initializer=[1.0, 2.0])
        gradient = tf.gradients(tf.reduce_sum(clip_tensor(weight) ** 2), weight)[0]

        # Clipping is valid in the forward pass, and on gradients if accum_iters is 1.
        accumulate(v1.train.GradientDescentOptimizer(1.0), 4).apply_gradients([(gradient, weight)])
        accumulate(v1.train.GradientDescentOptimizer(1.0), 1).apply_gradients([(clip_tensor(gradient), weight)])

        with pytest.raises(ValueError, match=rf"weight.*tf.clip_by.*\b{option_name}="):
            accumulate(v1.train.GradientDescentOptimizer(1.0), 4).apply_gradients([(clip_tensor(gradient), weight)])


@pytest.mark.essential
@requires_feature(tf and TF_VERSION < (2, 0), "slim")
def test_slim_clip_gradient_norm_raises():
    with loops.open_session():
        loss = v1.get_variable("weight", initializer=1.0) * 3
        optimizer = accumulate(v1.train.GradientDescentOptimizer(1.0), 4)
        with pytest.raises(ValueError, match="clip_gradient_norm.*global_clipnorm"):
            tf.contrib.slim.learning.create_train_op(loss, optimizer, clip_gradient_norm=1.0)
