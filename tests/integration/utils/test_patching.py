"""Temporary patches of Keras objects. unit/test_scoped_patches.py has the cases that need no framework."""

import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
from models import build_reference_model, fit_model
from reference import assert_close
from stack import HAS_TRAIN_STEP, keras, requires_feature

from accumshim import split_batches
from accumshim.utils.patching import create_proxy, patch_attributes, patch_functions


def test_patching_missing_attribute_raises():
    class Mixin:
        renamed = print

    optimizer = keras.optimizers.SGD()
    module = types.ModuleType("shared")
    for patch in (patch_attributes(optimizer, renamed=1), patch_functions(module, renamed=print)):
        with pytest.raises(RuntimeError, match="`renamed`"), patch:
            pass
    with pytest.raises(RuntimeError, match="`renamed`"):
        create_proxy(optimizer, Mixin)


@requires_feature(HAS_TRAIN_STEP, "models that train in several threads")
def test_split_models_in_two_threads_equal_large_batch_and_restore_patched_method():
    x, y = reference.create_data(16)
    original_add_loss = keras.layers.Layer.add_loss
    models = [split_batches(build_reference_model(keras.optimizers.SGD(0.1)), 3) for _ in range(2)]
    with ThreadPoolExecutor(2) as executor:
        weights_by_model = list(executor.map(lambda model: fit_model(model, x, y, 8), models))

    expected = reference.train_on_batches(reference.SGD(reference.create_initial_weights(), 0.1), x, y, 8)
    for weights in weights_by_model:
        assert_close(weights, expected)
    assert keras.layers.Layer.add_loss is original_add_loss
