"""A new framework release may remove a private name that accumshim uses.

If the result depends on that name, training must raise. If only the speed does, training must still be correct.
"""

import sys

import pytest
import reference
from models import build_reference_model, fit_model
from reference import assert_close
from stack import (
    FRAMEWORK,
    HAS_DISTRIBUTED_FIT,
    HAS_TRAIN_STEP,
    IS_KERAS3,
    TF_VERSION,
    get_mirrored_strategy,
    keras,
    requires_feature,
    tf,
)

from accumshim import AdamAccumulate

X, Y = reference.create_data(16)


def train_reference_adam(**options):
    return reference.train_on_batches(reference.Adam(reference.create_initial_weights(), 0.02, **options), X, Y, 8)


def find_defining_class(cls, attribute_name):
    return next(base for base in cls.__mro__ if attribute_name in vars(base))


@requires_feature(IS_KERAS3 and HAS_DISTRIBUTED_FIT, "all-reduce that only an override can skip")
def test_missing_all_reduce_method_raises(monkeypatch):
    base_class = find_defining_class(keras.optimizers.Adam, "_all_reduce_sum_gradients")
    monkeypatch.delattr(base_class, "_all_reduce_sum_gradients")
    with get_mirrored_strategy().scope():
        model = build_reference_model(AdamAccumulate(accum_iters=2))
    with pytest.raises(RuntimeError, match="`_all_reduce_sum_gradients`"):
        fit_model(model, X, Y, 2)


@requires_feature(IS_KERAS3, "_get_current_learning_rate")
def test_decay_works_without_learning_rate_getter_but_raises_without_attribute(monkeypatch):
    base_class = find_defining_class(keras.optimizers.Adam, "_get_current_learning_rate")
    monkeypatch.setattr(base_class, "learning_rate", property(base_class._get_current_learning_rate))
    monkeypatch.delattr(base_class, "_get_current_learning_rate")
    model = build_reference_model(AdamAccumulate(0.02, decay=0.5, accum_iters=4))
    assert_close(fit_model(model, X, Y, 2), train_reference_adam(decay=0.5))

    optimizer = AdamAccumulate(0.02, decay=0.5, accum_iters=4)
    vars(optimizer)["_renamed_learning_rate"] = vars(optimizer).pop("_learning_rate")
    monkeypatch.setattr(base_class, "learning_rate", property(lambda self: self._renamed_learning_rate))
    with pytest.raises(RuntimeError, match="`_learning_rate`"):
        fit_model(build_reference_model(optimizer), X, Y, 2)


@requires_feature(tf and HAS_TRAIN_STEP and TF_VERSION >= (2, 4), "support for passing slot variables as one argument")
@pytest.mark.parametrize("module_name", ["framework.auto_control_deps", "ops.handle_data_util"])
def test_fit_matches_reference_without_slot_bundle_module(module_name, monkeypatch):
    model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
    monkeypatch.setitem(sys.modules, "tensorflow.python." + module_name, None)
    assert_close(fit_model(model, X, Y, 2), train_reference_adam())


@requires_feature(FRAMEWORK == "torch", "torch._fused_adam_")
def test_fit_matches_reference_without_fused_adam_kernel(monkeypatch):
    monkeypatch.delattr("torch._fused_adam_")
    model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
    assert_close(fit_model(model, X, Y, 2), train_reference_adam())
