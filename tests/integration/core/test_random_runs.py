"""Seeded random tests of optimizer options, micro-batches, data sources, failing steps, `flush` and `discard`."""

import random

import numpy as np
import pytest
import reference
from loops import open_session
from models import OPTIMIZER_CLASSES, create_reference_optimizer
from reference import assert_close
from stack import (
    FRAMEWORK,
    HAS_TRAIN_STEP,
    IS_EAGER,
    IS_KERAS3,
    MASK_DIVIDES_LOSS,
    keras,
    requires_feature,
    tf,
    to_numpy,
    v1,
)

MICRO_BATCH_SIZE = 2
ROUND_COUNT = 12
FLUSH_PROBABILITY = 0.2
DISCARD_PROBABILITY = 0.1


def split_into_micro_batches(x, y):
    for start in range(0, len(x), MICRO_BATCH_SIZE):
        yield x[start : start + MICRO_BATCH_SIZE], y[start : start + MICRO_BATCH_SIZE]


def sample_optimizer_options(rng, optimizer_name):
    options = {"lr": rng.uniform(0.005, 0.03), "decay": rng.choice([0.0, 0.3])}
    clip_threshold = rng.uniform(0.1, 1.0)
    clip_option_name = rng.choice(["clipvalue", "clipnorm", "global_clipnorm"])
    options[clip_option_name] = clip_threshold
    if optimizer_name == "adam":
        options.update(amsgrad=rng.random() < 0.5, beta_1=rng.uniform(0.5, 0.95), epsilon=1e-4)
    else:
        options.update(momentum=rng.uniform(0.1, 0.9), nesterov=rng.random() < 0.5)
    return options


class RandomScenario:
    """Random optimizer settings, and a float64 reference that receives the same operations as the real optimizer."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.optimizer_name = self.rng.choice(sorted(OPTIMIZER_CLASSES))
        self.options = sample_optimizer_options(self.rng, self.optimizer_name)
        self.accum_iters = self.rng.choice([1, 2, 3, 4, 5, 6])
        self.reference_optimizer = create_reference_optimizer(self.optimizer_name, self.options)
        self.pending_micro_batches = []

    def create_optimizer(self):
        return OPTIMIZER_CLASSES[self.optimizer_name](accum_iters=self.accum_iters, **self.options)

    def train_reference(self, x, y):
        for micro_batch in split_into_micro_batches(x, y):
            self.pending_micro_batches.append(micro_batch)
            if len(self.pending_micro_batches) == self.accum_iters:
                self.flush_reference()

    def flush_reference(self):
        if self.pending_micro_batches:
            x, y = map(np.concatenate, zip(*self.pending_micro_batches))
            self.reference_optimizer.step(reference.compute_gradients(self.reference_optimizer.weights, x, y))
        self.pending_micro_batches = []

    def assert_matches_reference(self, optimizer, train_functions, get_weights, get_iterations):
        """Train for ROUND_COUNT rounds, and compare the state with the reference after each round.

        Args:
            optimizer: The result of `create_optimizer`.
            train_functions: Functions of `(x, y)`, of which each round calls one. A function trains on all the
                samples, and may then run one more step that fails.
            get_weights: Returns the trained weights.
            get_iterations: Returns the value of `optimizer.iterations`.
        """
        for round_index in range(ROUND_COUNT):
            sample_count = MICRO_BATCH_SIZE * self.rng.randint(1, 4)
            x, y = reference.create_data(sample_count, seed=round_index)
            train_function = self.rng.choice(train_functions)
            train_function(x, y)
            self.train_reference(x, y)

            random_value = self.rng.random()
            if random_value < FLUSH_PROBABILITY:
                optimizer.flush()
                self.flush_reference()
            elif random_value < FLUSH_PROBABILITY + DISCARD_PROBABILITY:
                optimizer.discard()
                self.pending_micro_batches = []

            assert optimizer.pending == len(self.pending_micro_batches)
            assert get_iterations() == self.reference_optimizer.iterations
            assert_close(get_weights(), self.reference_optimizer.weights)


def raise_on_nan(x):
    """Return `x`, or fail the step if it contains a NaN. On JAX there is no check."""
    if FRAMEWORK == "tensorflow":
        check_op = v1.check_numerics(x, "NaN input")
        # A tf.function runs the check even though no op depends on it.
        with tf.control_dependencies([] if IS_EAGER else [check_op]):
            return tf.identity(x)
    is_concrete_torch_tensor = FRAMEWORK == "torch" and x.device.type != "meta"
    if is_concrete_torch_tensor and x.isnan().any():
        raise ValueError("NaN input")
    return x


def create_unknown_length_dataset(x, y):
    """`filter` hides the cardinality, so the end of the dataset is detected only by a step that fails."""
    return tf.data.Dataset.from_tensor_slices((x, y)).filter(lambda x, y: True).batch(MICRO_BATCH_SIZE)


@pytest.mark.parametrize("seed", range(5))
def test_keras_model_matches_reference(seed):
    scenario = RandomScenario(seed)
    inputs = keras.Input((3,))
    checked_inputs = keras.layers.Lambda(raise_on_nan, output_shape=(3,))(inputs)
    hidden = keras.layers.Dense(5, activation="tanh")(checked_inputs)
    model = keras.Model(inputs, keras.layers.Dense(2)(hidden))
    model.set_weights(reference.create_initial_weights())
    optimizer = scenario.create_optimizer()
    model.compile(optimizer, loss="mse")

    def fit_arrays(x, y):
        model.fit(x, y, batch_size=MICRO_BATCH_SIZE, shuffle=False, verbose=0)

    def train_on_batches_then_fail(x, y):
        for micro_batch in split_into_micro_batches(x, y):
            model.train_on_batch(*micro_batch)
        with pytest.raises(Exception, match="NaN input"):
            model.train_on_batch(x[:MICRO_BATCH_SIZE] * np.nan, y[:MICRO_BATCH_SIZE])

    def fit_generator(x, y):
        model.fit(split_into_micro_batches(x, y), shuffle=False, verbose=0)

    def fit_dataset(x, y):
        model.fit(create_unknown_length_dataset(x, y), verbose=0)

    train_functions = [fit_arrays]
    if FRAMEWORK != "jax":  # A compiled step on JAX cannot raise.
        train_functions.append(train_on_batches_then_fail)
    if HAS_TRAIN_STEP:
        # Otherwise early Keras 3 consumes the first batch of a generator to build the model.
        model.test_on_batch(*reference.create_data(MICRO_BATCH_SIZE))
        train_functions.append(fit_generator)
        if tf:
            train_functions.append(fit_dataset)
    scenario.assert_matches_reference(
        optimizer, train_functions, model.get_weights, get_iterations=lambda: to_numpy(optimizer.iterations)
    )


@pytest.mark.parametrize("seed", range(11, 15))
def test_keras_model_with_random_batch_sizes_and_masks_matches_reference(seed):
    max_length = 4
    scenario = RandomScenario(seed)
    rng = scenario.rng
    reference_optimizer = scenario.reference_optimizer
    inputs = keras.Input((max_length, 3))
    hidden = keras.layers.Dense(5, activation="tanh")(keras.layers.Masking()(inputs))
    model = keras.Model(inputs, keras.layers.Dense(2)(hidden))
    model.set_weights(reference.create_initial_weights())
    # Pass the function: tf.keras 1.13 resolves the name "mse" to a class that does not divide by the mask.
    model.compile(scenario.create_optimizer(), loss=keras.losses.mean_squared_error)

    cycle = []
    for step_index in range(18):
        batch_size = rng.choice([1, 2, 5])
        lengths = np.array([rng.randint(1, max_length) for _ in range(batch_size)])
        is_token = np.arange(max_length) < lengths[:, None]
        x, y = reference.create_data(is_token.size, seed=step_index)
        x = x.reshape(batch_size, max_length, -1)
        y = y.reshape(batch_size, max_length, -1)
        model.train_on_batch(x * is_token[..., None].astype("float32"), y)
        cycle.append((x[is_token], y[is_token], is_token.ravel()))

        if len(cycle) == scenario.accum_iters or rng.random() < 0.1:
            model.optimizer.flush()
            tokens, targets, mask = map(np.concatenate, zip(*cycle))
            gradients = reference.compute_gradients(reference_optimizer.weights, tokens, targets)
            scale = 1 if MASK_DIVIDES_LOSS else mask.mean()
            reference_optimizer.step([gradient * scale for gradient in gradients])
            cycle = []
        assert_close(model.get_weights(), reference_optimizer.weights)


def compute_loss(variables, x, y):
    hidden = tf.tanh(tf.matmul(raise_on_nan(x), variables[0]) + variables[1])
    return tf.reduce_mean((tf.matmul(hidden, variables[2]) + variables[3] - y) ** 2)


def maybe_append_nan_batch(rng, x, y):
    """With probability 0.5, append a micro-batch on which the forward pass fails."""
    if rng.random() < 0.5:
        x = np.concatenate([x, x[:MICRO_BATCH_SIZE] * np.nan])
        y = np.concatenate([y, y[:MICRO_BATCH_SIZE]])
    return x, y


@requires_feature(tf and IS_EAGER, "tf.function")
@pytest.mark.parametrize("seed", range(5, 8))
def test_tf_function_loop_that_ends_with_exception_matches_reference(seed):
    scenario = RandomScenario(seed)
    variable_class = keras.Variable if IS_KERAS3 else tf.Variable
    variables = [variable_class(weight) for weight in reference.create_initial_weights()]
    optimizer = scenario.create_optimizer()

    @tf.function
    def run_step(iterator):
        with tf.GradientTape() as tape:
            loss = compute_loss(variables, *next(iterator))
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    def train_until_exception(x, y):
        x, y = maybe_append_nan_batch(scenario.rng, x, y)
        iterator = iter(create_unknown_length_dataset(x, y))
        with pytest.raises((tf.errors.OutOfRangeError, tf.errors.InvalidArgumentError)):
            while True:
                run_step(iterator)

    scenario.assert_matches_reference(
        optimizer,
        [train_until_exception],
        get_weights=lambda: [variable.numpy() for variable in variables],
        get_iterations=lambda: optimizer.iterations.numpy(),
    )


@requires_feature(tf, "TensorFlow session")
@pytest.mark.parametrize("seed", range(8, 11))
def test_session_loop_that_ends_with_exception_matches_reference(seed):
    with open_session() as session:
        scenario = RandomScenario(seed)
        variables = [v1.Variable(weight) for weight in reference.create_initial_weights()]
        x_placeholder = v1.placeholder("float32", (None, 3))
        y_placeholder = v1.placeholder("float32", (None, 2))
        iterator = v1.data.Iterator.from_structure(
            output_types=(x_placeholder.dtype, y_placeholder.dtype),
            output_shapes=(x_placeholder.shape, y_placeholder.shape),
        )
        iterator_initializer = iterator.make_initializer(create_unknown_length_dataset(x_placeholder, y_placeholder))
        optimizer = scenario.create_optimizer()
        loss = v1.check_numerics(compute_loss(variables, *iterator.get_next()), "NaN loss")
        train_op = optimizer.minimize(loss, var_list=variables)
        session.run(v1.global_variables_initializer())
        session.graph.finalize()

        def train_until_exception(x, y):
            x, y = maybe_append_nan_batch(scenario.rng, x, y)
            session.run(iterator_initializer, {x_placeholder: x, y_placeholder: y})
            with pytest.raises((tf.errors.OutOfRangeError, tf.errors.InvalidArgumentError)):
                while True:
                    session.run(train_op)

        scenario.assert_matches_reference(
            optimizer,
            [train_until_exception],
            get_weights=lambda: session.run(variables),
            get_iterations=lambda: session.run(optimizer.iterations),
        )
