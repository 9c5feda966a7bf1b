"""Optimizers and a small network in float64 NumPy, independent of every framework and of accumshim."""

import numpy as np

_WEIGHT_SHAPES = [(3, 5), (5,), (5, 2), (2,)]


class Optimizer:
    """Holds a float64 copy of `weights`, and implements clipping and learning rate decay for the subclasses."""

    def __init__(self, weights, lr, decay=0.0, clipvalue=None, clipnorm=None, global_clipnorm=None):
        self.weights = [np.array(weight, np.float64) for weight in weights]
        self.lr = lr
        self.decay = decay
        self.clipvalue = clipvalue
        self.clipnorm = clipnorm
        self.global_clipnorm = global_clipnorm
        self.iterations = 0

    def _create_slots(self):
        return [np.zeros_like(weight) for weight in self.weights]

    def _clip_gradients(self, gradients):
        if self.global_clipnorm:
            global_norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients))
            gradients = [gradient * min(1, self.global_clipnorm / global_norm) for gradient in gradients]
        if self.clipnorm:
            gradients = [gradient * min(1, self.clipnorm / np.linalg.norm(gradient)) for gradient in gradients]
        if self.clipvalue:
            gradients = [np.clip(gradient, -self.clipvalue, self.clipvalue) for gradient in gradients]
        return gradients

    def _compute_delta(self, index, gradient, learning_rate):
        """Update the slots of the weight at `index`, and return the value to add to that weight."""
        raise NotImplementedError

    def step(self, gradients):
        """Apply one update. A weight whose gradient is None keeps its value and its slots."""
        gradients = self._clip_gradients(gradients)
        learning_rate = self.lr / (1 + self.decay * self.iterations)
        self.iterations += 1
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                delta = self._compute_delta(index, np.asarray(gradient, np.float64), learning_rate)
                self.weights[index] = self.weights[index] + delta


class Adam(Optimizer):
    def __init__(self, weights, lr, beta_1=0.9, beta_2=0.999, epsilon=1e-7, amsgrad=False, **options):
        super().__init__(weights, lr, **options)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.amsgrad = amsgrad
        self.first_moments = self._create_slots()
        self.second_moments = self._create_slots()
        self.max_second_moments = self._create_slots()

    def _compute_delta(self, index, gradient, learning_rate):
        first_moment = self.beta_1 * self.first_moments[index] + (1 - self.beta_1) * gradient
        second_moment = self.beta_2 * self.second_moments[index] + (1 - self.beta_2) * gradient**2
        self.first_moments[index] = first_moment
        self.second_moments[index] = second_moment
        self.max_second_moments[index] = np.maximum(self.max_second_moments[index], second_moment)
        if self.amsgrad:
            second_moment = self.max_second_moments[index]
        bias_correction = np.sqrt(1 - self.beta_2**self.iterations) / (1 - self.beta_1**self.iterations)
        return -learning_rate * bias_correction * first_moment / (np.sqrt(second_moment) + self.epsilon)


class SGD(Optimizer):
    def __init__(self, weights, lr, momentum=0.0, nesterov=False, **options):
        super().__init__(weights, lr, **options)
        self.momentum = momentum
        self.nesterov = nesterov
        self.velocities = self._create_slots()

    def _compute_delta(self, index, gradient, learning_rate):
        velocity = self.momentum * self.velocities[index] - learning_rate * gradient
        self.velocities[index] = velocity
        if self.nesterov:
            return self.momentum * velocity - learning_rate * gradient
        return velocity


def create_initial_weights(seed=0):
    """Return the kernel and the bias of the hidden layer, then those of the output layer."""
    rng = np.random.RandomState(seed)
    return [rng.normal(0, 0.5, shape).astype("float32") for shape in _WEIGHT_SHAPES]


def create_data(sample_count, seed=1):
    """Return random inputs and targets with `sample_count` samples."""
    rng = np.random.RandomState(seed)
    x = rng.normal(size=(sample_count, 3)).astype("float32")
    y = rng.normal(size=(sample_count, 2)).astype("float32")
    return x, y


def compute_gradients(weights, x, y):
    """Return the gradients of the mean squared error of a tanh layer followed by a linear layer."""
    hidden_kernel, hidden_bias, output_kernel, output_bias = weights
    hidden = np.tanh(x @ hidden_kernel + hidden_bias)
    output_gradient = 2 * (hidden @ output_kernel + output_bias - y) / y.size
    hidden_gradient = output_gradient @ output_kernel.T * (1 - hidden**2)
    return [x.T @ hidden_gradient, hidden_gradient.sum(0), hidden.T @ output_gradient, output_gradient.sum(0)]


def train_on_batches(optimizer, x, y, batch_size):
    """Train for one epoch without shuffling, and return `optimizer.weights`."""
    for start in range(0, len(x), batch_size):
        batch = slice(start, start + batch_size)
        optimizer.step(compute_gradients(optimizer.weights, x[batch], y[batch]))
    return optimizer.weights


def assert_close(actual, expected, tolerance=1e-5):
    """Assert that two lists of arrays agree within the absolute `tolerance`. NaN never matches."""
    assert len(actual) == len(expected)
    for actual_array, expected_array in zip(actual, expected):
        np.testing.assert_allclose(
            np.asarray(actual_array, np.float64), expected_array, rtol=0, atol=tolerance, equal_nan=False
        )


def assert_identical(actual, expected):
    assert_close(actual, [np.asarray(array, np.float64) for array in expected], tolerance=0)
