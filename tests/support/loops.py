"""Custom training loops with one interface, so that the same test runs eagerly, compiled and in a session."""

import collections
import contextlib

import numpy as np
import pytest
from stack import FRAMEWORK, IS_EAGER, IS_KERAS3, keras, requires_feature, tf, v1

SparseGradient = collections.namedtuple("SparseGradient", ["values", "indices"])


def _convert_if_sparse(gradient, variable):
    """Convert a `SparseGradient` to `tf.IndexedSlices`, and return any other gradient unchanged."""
    if not isinstance(gradient, SparseGradient):
        return gradient
    dense_shape = tf.constant([int(size) for size in variable.shape])
    return tf.IndexedSlices(gradient.values, gradient.indices, dense_shape=dense_shape)


def _create_placeholder(example_value):
    """Create a placeholder like `example_value`, with a first dimension of any size."""
    array = np.asarray(example_value)
    shape = (None,) + array.shape[1:] if array.ndim else ()
    return v1.placeholder(array.dtype, shape)


class EagerLoop:
    """Calls `apply_gradients` eagerly, on new variables that are initialized to `weights`."""

    def __init__(self, optimizer, weights):
        variable_class = keras.Variable if IS_KERAS3 else tf.Variable
        self.optimizer = optimizer
        self.variables = [variable_class(weight) for weight in weights]
        self.convert_to_tensor = keras.ops.convert_to_tensor if IS_KERAS3 else tf.constant

    def _convert_gradient(self, gradient):
        if gradient is None:
            return None
        if isinstance(gradient, SparseGradient):
            return SparseGradient(self.convert_to_tensor(gradient.values), self.convert_to_tensor(gradient.indices))
        return self.convert_to_tensor(gradient)

    def convert_gradients(self, gradients):
        return [self._convert_gradient(gradient) for gradient in gradients]

    def apply(self, gradients, **options):
        """Call `apply_gradients` with gradients that are already tensors."""
        grads_and_vars = [
            (_convert_if_sparse(gradient, variable), variable) for gradient, variable in zip(gradients, self.variables)
        ]
        return self.optimizer.apply_gradients(grads_and_vars, **options)

    def step(self, gradients, **options):
        """Train on one micro-batch. `gradients` has an array, a `SparseGradient` or None for each variable."""
        self.apply(self.convert_gradients(gradients), **options)

    def read_variable(self, variable):
        return np.array(variable.numpy())

    def get_weights(self):
        return [self.read_variable(variable) for variable in self.variables]


class FunctionLoop(EagerLoop):
    """Calls `apply_gradients` inside a `tf.function`."""

    def __init__(self, optimizer, weights):
        super().__init__(optimizer, weights)
        self.trace_count = 0
        self.function = tf.function(self.traced)

    def traced(self, gradients, options):
        self.trace_count += 1
        self.apply(gradients, **options)

    def step(self, gradients, **options):
        gradient_tensors = self.convert_gradients(gradients)
        option_tensors = {name: tf.constant(value) for name, value in options.items()}
        self.function(gradient_tensors, option_tensors)


class JitLoop(EagerLoop):
    """Calls `stateless_apply` inside `jax.jit`."""

    def __init__(self, optimizer, weights):
        import jax

        super().__init__(optimizer, weights)
        optimizer.build(self.variables)
        self.trace_count = 0
        self.function = jax.jit(self.traced)

    def traced(self, state, gradients, weights, options):
        self.trace_count += 1
        return self.optimizer.stateless_apply(state, gradients, weights, **options)

    def step(self, gradients, **options):
        state = [variable.value for variable in self.optimizer.variables]
        weights = [variable.value for variable in self.variables]
        new_weights, new_state = self.function(state, self.convert_gradients(gradients), weights, options)
        for variable, new_value in zip(self.variables + self.optimizer.variables, new_weights + new_state):
            variable.assign(new_value)


class SessionLoop(EagerLoop):
    """Runs a training op in the default session. The first step builds the op and finalizes the graph."""

    def __init__(self, optimizer, weights):
        self.optimizer = optimizer
        self.session = v1.get_default_session()
        self.variables = [v1.Variable(weight) for weight in weights]
        self.convert_to_tensor = _create_placeholder
        self.train_op = None

    def _build_train_op(self, gradients, options):
        self._gradient_placeholders = self.convert_gradients(gradients)
        self._option_placeholders = {name: _create_placeholder(value) for name, value in options.items()}
        self.train_op = self.apply(self._gradient_placeholders, **self._option_placeholders)
        self.session.run(v1.global_variables_initializer())
        self.session.graph.finalize()

    def step(self, gradients, **options):
        if self.train_op is None:
            self._build_train_op(gradients, options)
        feed_dict = {self._option_placeholders[name]: value for name, value in options.items()}
        for placeholder, gradient in zip(self._gradient_placeholders, gradients):
            if isinstance(gradient, SparseGradient):
                feed_dict[placeholder.values] = gradient.values
                feed_dict[placeholder.indices] = gradient.indices
            elif isinstance(gradient, np.ndarray):
                feed_dict[placeholder] = gradient
        self.session.run(self.train_op, feed_dict)

    def read_variable(self, variable):
        return self.session.run(variable)


@contextlib.contextmanager
def open_session():
    """Make a new graph and a session for it the defaults."""
    with tf.Graph().as_default(), v1.Session() as session:
        yield session


# The loops that take a Keras optimizer.
KERAS_LOOPS = {
    "tensorflow": [EagerLoop, FunctionLoop] if IS_EAGER else [],
    "jax": [EagerLoop, JitLoop],
    "torch": [EagerLoop],
}[FRAMEWORK]
ALL_LOOPS = list(KERAS_LOOPS)
if FRAMEWORK == "tensorflow":
    ALL_LOOPS.append(SessionLoop)


def parametrize_loops(loops, feature="eager execution"):
    """Parametrize the `loop_class` fixture with `loops`. If there are none, skip the test for lack of `feature`."""
    if not loops:
        return requires_feature(False, feature)
    ids = [loop_class.__name__ for loop_class in loops]
    return pytest.mark.parametrize("loop_class", loops, ids=ids, indirect=True)


def create_random_gradients(weights, count, seed=2):
    """Return `count` micro-batches, each a list with one random gradient for every array in `weights`."""
    rng = np.random.RandomState(seed)
    return [[rng.normal(size=weight.shape).astype(weight.dtype) for weight in weights] for _ in range(count)]


def compute_mean_gradients(micro_batches, weights=None):
    """Return each variable's mean gradient in float64. `weights` has one scalar for each micro-batch."""
    return [np.average(np.array(gradients, np.float64), axis=0, weights=weights) for gradients in zip(*micro_batches)]
