"""On standalone Keras, `accum_iters` also works as the backend variable that the copy-pasted optimizers had."""

import copy
import json

import numpy as np
import pytest
import reference
from models import build_reference_model, fit_model
from reference import assert_close
from stack import IS_STANDALONE, keras, requires_feature

from accumshim import AdamAccumulate, SGDAccumulate

pytestmark = requires_feature(IS_STANDALONE, "copy-pasted accumulating optimizers")

X, Y = reference.create_data(12)


@pytest.mark.essential
def test_accum_iters_behaves_as_int():
    accum_iters = AdamAccumulate(accum_iters=4).accum_iters

    assert isinstance(accum_iters, int)
    assert accum_iters == 4
    assert 3 < accum_iters < 5
    assert type(copy.deepcopy(accum_iters)) is int

    assert str(accum_iters) == "4"
    assert repr(accum_iters) == "4"
    assert f"{accum_iters:02d}" == "04"
    assert json.dumps(accum_iters) == "4"

    assert (accum_iters * np.ones(2)).tolist() == [4, 4]
    assert np.float32(8) / accum_iters == 2
    assert 9 % accum_iters == 1
    assert keras.backend.eval(keras.backend.cast(accum_iters, "float32") * accum_iters) == 16


@pytest.mark.essential
def test_backend_functions_read_and_write_accum_iters():
    optimizer = AdamAccumulate(accum_iters=4)
    variable = optimizer.accum_iters

    keras.backend.set_value(variable, 8)
    assert keras.backend.get_value(variable) == 8
    assert keras.backend.eval(variable) == 8
    assert optimizer.accum_iters == 8

    keras.backend.batch_set_value([(optimizer.accum_iters, 2), (optimizer.lr, 0.5)])
    assert keras.backend.batch_get_value([optimizer.accum_iters, optimizer.lr]) == [2, 0.5]

    with pytest.raises(ValueError, match="accum_iters"):
        keras.backend.set_value(variable, 0)


def test_set_value_in_callback_changes_cycle_length():
    optimizer = SGDAccumulate(0.1, accum_iters=2)

    def increase_accum_iters(batch_index, logs):
        if batch_index == 2:
            keras.backend.set_value(optimizer.accum_iters, 4)

    callback = keras.callbacks.LambdaCallback(on_batch_begin=increase_accum_iters)
    weights = fit_model(build_reference_model(optimizer), X, Y, 2, callbacks=[callback])

    reference_optimizer = reference.SGD(reference.create_initial_weights(), 0.1)
    reference.train_on_batches(reference_optimizer, X[:4], Y[:4], 4)
    reference.train_on_batches(reference_optimizer, X[4:], Y[4:], 8)
    assert_close(weights, reference_optimizer.weights)
