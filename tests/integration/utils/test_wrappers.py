"""Optimizer wrappers work inside an accumulator. Outside, they would run on every micro-batch, so training raises."""

import pytest
import reference
from models import build_reference_model, fit_model
from reference import assert_close, assert_identical
from stack import IS_EAGER, keras, requires_feature, requires_package

from accumshim import accumulate

X, Y = reference.create_data(32)
ADDONS_WRAPPER_OPTIONS = {
    "Lookahead": {"sync_period": 2},
    "MovingAverage": {"average_decay": 0.5},
    "SWA": {"average_period": 2},
}


@requires_package("tensorflow_addons")
@pytest.mark.parametrize("wrapper_name", sorted(ADDONS_WRAPPER_OPTIONS))
def test_addons_wrapper_equals_large_batch_inside_accumulator_and_raises_outside(wrapper_name):
    import tensorflow_addons

    def create_adam():
        return keras.optimizers.legacy.Adam(0.02)

    def wrap_optimizer(inner_optimizer):
        wrapper_class = getattr(tensorflow_addons.optimizers, wrapper_name)
        return wrapper_class(inner_optimizer, **ADDONS_WRAPPER_OPTIONS[wrapper_name])

    def train_model(optimizer, batch_size):
        """Return the trained weights, followed by the averaged weights."""
        model = build_reference_model(optimizer)
        trained_weights = fit_model(model, X, Y, batch_size)
        if hasattr(optimizer, "assign_average_vars"):
            optimizer.assign_average_vars(model.trainable_variables)
        return trained_weights + model.get_weights()

    weights = train_model(accumulate(wrap_optimizer(create_adam()), 4), 2)
    assert_close(weights, train_model(wrap_optimizer(create_adam()), 8))

    model = build_reference_model(wrap_optimizer(accumulate(create_adam(), 4)))
    with pytest.raises(ValueError, match=rf"accumulate\({wrapper_name}\(optimizer\), accum_iters\)"):
        fit_model(model, X, Y, 2)
    assert_identical(model.get_weights(), reference.create_initial_weights())


@requires_feature(IS_EAGER, "eager execution")
def test_unknown_wrapper_outside_accumulator_raises():
    class Averaging(keras.optimizers.SGD):
        def apply_gradients(self, grads_and_vars, *args, **kwargs):
            return self.inner.apply_gradients(grads_and_vars)

        def apply(self, gradients, variables=None):
            return self.inner.apply(gradients, variables or self._trainable_variables)

    wrapper = Averaging()
    wrapper.inner = accumulate(keras.optimizers.SGD(), 2)
    with pytest.raises(ValueError, match="Averaging is around an accumulator"):
        fit_model(build_reference_model(wrapper), X, Y, 2)
    with pytest.raises(ValueError, match="already accumulates"):
        accumulate(wrapper, 2)
