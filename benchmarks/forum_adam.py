"""A reimplementation, for standalone Keras, of the `AdamAccumulate` class that is widely copied from forums.

Like that class, it computes an update for every micro-batch and multiplies it by zero except on the last step of an
accumulation cycle. It omits the accumulated gradients from `weights`, and `accum_iters` from its config.
"""

from framework import keras

K = keras.backend


def create_slots(params):
    return [K.zeros(K.int_shape(param)) for param in params]


class ForumAdam(keras.optimizers.Adam):
    def __init__(self, accum_iters=1, **options):
        super().__init__(**options)
        self.accum_iters = accum_iters

    def get_updates(self, loss, params):
        update_count = K.cast(self.iterations // self.accum_iters, "float32")
        # 1.0 on the last step of an accumulation cycle, otherwise 0.0.
        update_mask = K.cast(K.equal((self.iterations + 1) % self.accum_iters, 0), "float32")
        bias_correction = K.sqrt(1 - K.pow(self.beta_2, update_count + 1)) / (1 - K.pow(self.beta_1, update_count + 1))
        learning_rate = bias_correction * self.lr / (1 + self.decay * update_count)

        first_moments = create_slots(params)
        second_moments = create_slots(params)
        gradient_buffers = create_slots(params)
        self.weights = [self.iterations, *first_moments, *second_moments]
        self.updates = [(self.iterations, self.iterations + 1)]

        gradients = self.get_gradients(loss, params)
        for param, gradient, m, v, buffer in zip(params, gradients, first_moments, second_moments, gradient_buffers):
            gradient_sum = buffer + gradient
            mean_gradient = gradient_sum / self.accum_iters
            new_m = self.beta_1 * m + (1 - self.beta_1) * mean_gradient
            new_v = self.beta_2 * v + (1 - self.beta_2) * K.square(mean_gradient)
            new_param = param - learning_rate * new_m / (K.sqrt(new_v) + self.epsilon)
            for variable, new_value in ((m, new_m), (v, new_v), (param, new_param)):
                self.updates.append(K.update(variable, (1 - update_mask) * variable + update_mask * new_value))
            self.updates.append(K.update(buffer, (1 - update_mask) * gradient_sum))
        return self.updates
