"""Graph-mode Keras: the call signatures of `get_updates`, and third-party optimizers that implement it."""

import pytest
import reference
from models import build_reference_model, fit_model
from reference import assert_close
from stack import IS_GRAPH_OPTIMIZER, IS_STANDALONE, keras, requires_feature, requires_package, to_numpy

from accumshim import SGDAccumulate, accumulate

pytestmark = requires_feature(IS_GRAPH_OPTIMIZER, "get_updates optimizers")

X, Y = reference.create_data(44)  # 5.5 accumulation cycles of 8 samples
UPDATE_COUNT = 6  # including the flush

GET_UPDATES_CALLS = {
    "legacy-positional": lambda optimizer, loss, params: optimizer.get_updates(params, {}, loss),
    "legacy-loss-keyword": lambda optimizer, loss, params: optimizer.get_updates(params, {}, loss=loss),
    "legacy-keywords": lambda optimizer, loss, params: optimizer.get_updates(params=params, constraints={}, loss=loss),
    "positional": lambda optimizer, loss, params: optimizer.get_updates(loss, params),
}


@pytest.mark.essential
@pytest.mark.parametrize("signature_name", list(GET_UPDATES_CALLS))
def test_get_updates_accepts_current_and_legacy_signatures(signature_name):
    weight = keras.backend.variable(0.0)
    gradient = keras.backend.placeholder(())
    with gradient.graph.as_default():
        loss = weight * gradient
    optimizer = SGDAccumulate(1.0, accum_iters=2)
    updates = GET_UPDATES_CALLS[signature_name](optimizer, loss, [weight])
    train_function = keras.backend.function([gradient], [loss], updates)

    train_function([1.0])
    train_function([3.0])

    assert to_numpy(weight) == -2


def fit_and_flush(optimizer):
    model = build_reference_model(optimizer)
    fit_model(model, X, Y, 2)
    optimizer.flush()
    return model


def generate_weights_per_update(reference_optimizer):
    """Yield the weights of `reference_optimizer` after each update on a batch of 8."""
    for start in range(0, len(X), 8):
        yield reference.train_on_batches(reference_optimizer, X[start : start + 8], Y[start : start + 8], 8)


def average_weights(first_weights, second_weights):
    return [(first + second) / 2 for first, second in zip(first_weights, second_weights)]


@requires_feature(IS_STANDALONE, "build of keras-lookahead")
@requires_package("keras_lookahead")
def test_lookahead_works_inside_accumulate_and_raises_outside(tmp_path):
    from keras_lookahead import Lookahead

    optimizer = accumulate(Lookahead(keras.optimizers.Adam(0.02), sync_period=2), 4)
    optimizer.lr = 0.03
    model = fit_and_flush(optimizer)

    reference_optimizer = reference.Adam(reference.create_initial_weights(), 0.03)
    slow_weights = reference.create_initial_weights()
    for update_count, fast_weights in enumerate(generate_weights_per_update(reference_optimizer), 1):
        if update_count % 2 == 0:
            slow_weights = average_weights(slow_weights, fast_weights)
            reference_optimizer.weights = list(slow_weights)
    assert_close(model.get_weights(), reference_optimizer.weights)
    assert to_numpy(optimizer.iterations) == UPDATE_COUNT

    path = str(tmp_path / "model.h5")
    fit_model(model, X[:4], Y[:4], 2)
    model.save(path)
    loaded_model = keras.models.load_model(path, {"Lookahead": Lookahead})
    assert_close(fit_model(loaded_model, X, Y, 2), fit_model(model, X, Y, 2))

    original_functions = {name: getattr(keras.backend, name) for name in ("update", "update_add", "update_sub")}
    try:
        with pytest.raises(ValueError, match=r"accumulate\(Lookahead\(optimizer\), accum_iters\)"):
            fit_model(build_reference_model(Lookahead(accumulate(keras.optimizers.SGD(), 4))), X, Y, 2)
    finally:
        # keras-lookahead patches these functions, and does not restore them after an exception.
        for name, function in original_functions.items():
            setattr(keras.backend, name, function)


@pytest.mark.essential
@requires_feature(IS_STANDALONE, "build of bert4keras")
@requires_package("bert4keras")
def test_bert4keras_moving_average_of_lazy_optimizer_advances_once_per_update():
    from bert4keras.optimizers import extend_with_exponential_moving_average, extend_with_lazy_optimization

    optimizer_class = extend_with_exponential_moving_average(extend_with_lazy_optimization(keras.optimizers.SGD))
    optimizer = accumulate(optimizer_class(0.1, ema_momentum=0.5), 4)
    model = fit_and_flush(optimizer)

    reference_optimizer = reference.SGD(reference.create_initial_weights(), 0.1)
    moving_averages = [0.0] * len(reference_optimizer.weights)
    for weights in generate_weights_per_update(reference_optimizer):
        moving_averages = average_weights(moving_averages, weights)
    assert_close(model.get_weights(), reference_optimizer.weights)

    optimizer.apply_ema_weights()
    bias_correction = 1 - 0.5**UPDATE_COUNT
    assert_close(model.get_weights(), [average / bias_correction for average in moving_averages])
