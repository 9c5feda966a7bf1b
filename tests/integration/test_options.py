"""The arguments and configs of the public optimizer constructors."""

import copy
import json
import pickle

import numpy as np
import pytest
from stack import IS_KERAS3, LEARNING_RATE_NAME, keras, run_python, to_numpy

import accumshim
from accumshim import AdamAccumulate, SGDAccumulate, accumulate

LAZY_IMPORT_SCRIPT = """
import sys

import accumshim

accumshim.detect()
assert not {"tensorflow", "keras", "tf_keras", "jax", "torch"} & set(sys.modules)
"""


@pytest.mark.essential
def test_import_and_detect_do_not_import_any_framework():
    run_python("-c", LAZY_IMPORT_SCRIPT)


@pytest.mark.parametrize(
    "create_optimizer",
    [AdamAccumulate, SGDAccumulate, lambda accum_iters: accumulate("adam", accum_iters)],
    ids=["AdamAccumulate", "SGDAccumulate", "accumulate"],
)
def test_accum_iters_must_be_positive_integer(create_optimizer):
    for invalid_value in (0, -1, 2.5, "4", True, None):
        with pytest.raises(ValueError, match="accum_iters"):
            create_optimizer(accum_iters=invalid_value)
    accum_iters = create_optimizer(accum_iters=np.int64(4)).accum_iters
    assert accum_iters == 4
    assert isinstance(accum_iters, int)


@pytest.mark.parametrize(
    "options, message",
    [
        pytest.param({"lr": 0.001, "learning_rate": 0.001}, "only one", id="lr_and_learning_rate"),
        pytest.param({"learning_rte": 0.1}, "learning_rte", id="unknown_option"),
        pytest.param({"clipnorm": 1, "global_clipnorm": 1}, "only one", id="clipnorm_and_global_clipnorm"),
        pytest.param({"decay": -1}, "decay", id="negative_decay"),
        pytest.param({"lr": "0.1"}, "learning_rate", id="string_lr"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        AdamAccumulate(**options)


@pytest.mark.essential
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"lr": 1}, id="integer_lr"),
        pytest.param({"learning_rate": np.float32(1)}, id="numpy_learning_rate"),
        pytest.param({"lr": 1.0, "clipnorm": None}, id="float_lr_and_none_option"),
    ],
)
def test_lr_and_learning_rate_are_aliases(options):
    optimizer = SGDAccumulate(**options)
    assert to_numpy(optimizer.lr) == to_numpy(optimizer.learning_rate) == 1


def test_invalid_global_clipnorm_raises_and_leaves_optimizer_unwrapped():
    inner_optimizer = keras.optimizers.SGD()
    for invalid_value in (0, -1.0, np.nan, np.inf, "1", True):
        with pytest.raises(ValueError, match="global_clipnorm"):
            accumulate(inner_optimizer, 2, global_clipnorm=invalid_value)
    assert accumulate(inner_optimizer, 2).accum_iters == 2
    with pytest.raises(ValueError, match="already limits the norm"):
        accumulate(keras.optimizers.SGD(clipnorm=1.0), 2, global_clipnorm=1.0)


def test_wrapping_accumulator_or_optimizer_class_raises():
    inner_optimizer = keras.optimizers.SGD()
    for optimizer in (accumulate(inner_optimizer, 2), inner_optimizer, AdamAccumulate()):
        with pytest.raises(ValueError, match="already accumulates"):
            accumulate(optimizer, 2)
    with pytest.raises(TypeError, match="optimizer object"):
        accumulate(keras.optimizers.SGD, 2)


@pytest.mark.essential
@pytest.mark.parametrize(
    "create_optimizer",
    [
        lambda: AdamAccumulate(0.25, decay=0.5, global_clipnorm=2.0, amsgrad=True, accum_iters=3),
        lambda: SGDAccumulate(0.25, 0.5, clipvalue=2.0, accum_iters=3),
        lambda: accumulate(keras.optimizers.RMSprop(**{LEARNING_RATE_NAME: 0.25}), 3),
    ],
    ids=["AdamAccumulate", "SGDAccumulate", "accumulate"],
)
def test_config_round_trips_through_json_deepcopy_and_pickle(create_optimizer):
    optimizer = create_optimizer()
    config = json.loads(json.dumps(optimizer.get_config()))
    public_class = accumshim.custom_objects()[type(optimizer).__name__]
    restored_optimizers = [
        public_class.from_config(config),
        type(optimizer).from_config(config),
        copy.deepcopy(optimizer),
        pickle.loads(pickle.dumps(optimizer)),
    ]
    for restored_optimizer in restored_optimizers:
        assert isinstance(restored_optimizer, public_class)
        assert restored_optimizer.accum_iters == 3
        assert restored_optimizer.get_config() == config == optimizer.get_config()


def test_config_with_newer_format_raises():
    config = dict(AdamAccumulate().get_config(), accumshim_format=4)
    with pytest.raises(ValueError, match="Upgrade accumshim"):
        AdamAccumulate.from_config(config)


def test_extra_options_are_forwarded_to_builtin_optimizer():
    assert AdamAccumulate(clipvalue=0.5).clipvalue == 0.5
    if IS_KERAS3:
        assert AdamAccumulate(weight_decay=0.5).weight_decay == 0.5
