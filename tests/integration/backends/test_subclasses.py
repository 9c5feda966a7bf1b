"""The methods that a subclass of an accumulating optimizer overrides are called, per micro-batch or per update."""

import loops
import numpy as np
import pytest
import reference
from models import build_reference_model, fit_model
from reference import assert_close
from stack import IS_GRAPH_OPTIMIZER, IS_KERAS3, IS_OPTIMIZER_V3, keras, requires_feature, tf, to_numpy

from accumshim import AdamAccumulate, SGDAccumulate, accumulate

X, Y = reference.create_data(24)


def assert_trains_like_sgd(optimizer, learning_rate, **sgd_options):
    """Assert that `optimizer` on micro-batches of 2 equals the reference SGD on batches of 8."""
    weights = fit_model(build_reference_model(optimizer), X, Y, 2)
    reference_optimizer = reference.SGD(reference.create_initial_weights(), learning_rate, **sgd_options)
    assert_close(weights, reference.train_on_batches(reference_optimizer, X, Y, 8))


def test_overridden_constructor_is_called():
    class HalvedLearningRateSGD(SGDAccumulate):
        def __init__(self, lr):
            self.requested_learning_rate = lr
            super().__init__(lr / 2, accum_iters=4)

    optimizer = HalvedLearningRateSGD(0.2)

    assert optimizer.requested_learning_rate == 0.2
    assert isinstance(optimizer, HalvedLearningRateSGD)
    assert_trains_like_sgd(optimizer, 0.1)


def test_overridden_update_rule_runs_once_per_update():
    class GradientDoublingSGD(SGDAccumulate):
        """Overrides the method that each optimizer generation calls."""

        def get_gradients(self, loss, params):
            factor = 2 if IS_GRAPH_OPTIMIZER else 1
            return [gradient * factor for gradient in super().get_gradients(loss, params)]

        def _resource_apply_dense(self, grad, var):
            return super()._resource_apply_dense(grad * 2, var)

        def update_step(self, gradient, *args):
            return super().update_step(gradient * 2, *args)

        def _parallel_update_step(self, grads, *args):  # Keras 3 on torch
            return super()._parallel_update_step([gradient * 2 for gradient in grads], *args)

    assert_trains_like_sgd(GradientDoublingSGD(0.05, decay=0.5, accum_iters=4), 0.1, decay=0.5)


@requires_feature(IS_GRAPH_OPTIMIZER, "get_updates optimizers")
def test_overridden_get_updates_runs_once_per_update():
    class UpdateCountingAdam(AdamAccumulate):
        def get_updates(self, loss, params):
            self.observed_update_count = keras.backend.variable(0.0)
            return super().get_updates(loss, params) + [keras.backend.update_add(self.observed_update_count, 1.0)]

    optimizer = UpdateCountingAdam(0.02, accum_iters=4)
    model = build_reference_model(optimizer)

    fit_model(model, X[:20], Y[:20], 2)
    optimizer.flush()

    assert to_numpy(optimizer.observed_update_count) == 3
    reference_optimizer = reference.Adam(reference.create_initial_weights(), 0.02)
    assert_close(model.get_weights(), reference.train_on_batches(reference_optimizer, X[:20], Y[:20], 8))


@requires_feature(IS_OPTIMIZER_V3 or IS_KERAS3, "optimizers with a build method")
def test_overridden_build_receives_model_variables():
    class ShapeRecordingSGD(SGDAccumulate):
        def build(self, variables):
            super().build(variables)
            self.recorded_shapes = [tuple(variable.shape) for variable in variables]

    optimizer = ShapeRecordingSGD(0.1, accum_iters=4)

    assert_trains_like_sgd(optimizer, 0.1)
    expected_shapes = [weight.shape for weight in reference.create_initial_weights()]
    assert [tuple(shape) for shape in optimizer.recorded_shapes] == expected_shapes


@pytest.mark.parametrize(
    "create_optimizer",
    [lambda: SGDAccumulate(0.1, accum_iters=4), lambda: accumulate(keras.optimizers.SGD(0.1), 4)],
    ids=["preset", "wrapped"],
)
def test_horovod_style_dynamic_subclass_trains_through_its_overrides(create_optimizer):
    """Horovod derives a class of the same name from `type(optimizer)`, and instantiates it from the config."""
    called_method_names = []

    def initialize_optimizer(self, **options):
        super(self.__class__, self).__init__(**options)

    def create_recording_method(method_name):
        def record_call(self, *args, **kwargs):
            called_method_names.append(method_name)
            return getattr(super(self.__class__, self), method_name)(*args, **kwargs)

        return record_call

    base_optimizer = create_optimizer()
    base_class = type(base_optimizer)
    methods = {"__init__": initialize_optimizer}
    for method_name in ("get_gradients", "apply_gradients", "apply"):
        if hasattr(base_optimizer, method_name):
            methods[method_name] = create_recording_method(method_name)
    subclass = type(base_class.__name__, (base_class,), methods)

    optimizer = subclass.from_config(base_optimizer.get_config())

    assert type(optimizer) is subclass
    assert_trains_like_sgd(optimizer, 0.1)
    assert called_method_names
    assert np.isclose(to_numpy(optimizer.lr), 0.1)


@requires_feature(IS_KERAS3, "second method that takes gradients")
@pytest.mark.parametrize("method_name", ["apply", "apply_gradients"])
def test_overridden_apply_method_receives_every_micro_batch(method_name):
    def apply(self, gradients, variables=None):
        return super(subclass, self).apply([gradient * 2 for gradient in gradients], variables)

    def apply_gradients(self, grads_and_vars):
        doubled_grads_and_vars = [(gradient * 2, variable) for gradient, variable in grads_and_vars]
        return super(subclass, self).apply_gradients(doubled_grads_and_vars)

    overrides = {"apply": apply, "apply_gradients": apply_gradients}
    subclass = type("GradientDoublingSGD", (SGDAccumulate,), {method_name: overrides[method_name]})

    assert_trains_like_sgd(subclass(0.05, accum_iters=4), 0.1)


@requires_feature(tf and (IS_OPTIMIZER_V3 or IS_KERAS3), "update_step with sparse gradients")
def test_overridden_update_step_receives_only_rows_with_gradients():
    class LazyOptimizer(AdamAccumulate):
        def update_step(self, gradient, variable, *args):
            variable.scatter_sub(tf.IndexedSlices(tf.ones_like(gradient.values), gradient.indices))

    loop = loops.FunctionLoop(LazyOptimizer(accum_iters=2), [np.zeros((4, 1), "float32")])
    for row_index in (0, 2):
        loop.step([loops.SparseGradient(np.ones((1, 1), "float32"), [row_index])])

    assert_close(loop.get_weights(), [[[-1], [0], [-1], [0]]])
