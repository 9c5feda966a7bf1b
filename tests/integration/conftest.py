"""Fixtures for all tests that need a framework."""

import gc

import loops
import pytest
from stack import FRAMEWORK, IS_KERAS3, keras

# Tracing allocates so many objects that garbage collection takes 5% of the run time with the default threshold.
gc.set_threshold(100000)


@pytest.fixture(autouse=True)
def clear_keras_session():
    yield
    # On Keras 3, `clear_session` only resets layer names, and costs a full garbage collection.
    if not IS_KERAS3:
        keras.backend.clear_session()


@pytest.fixture
def compiler():
    """Make `torch.compile` trace and functionalize, but skip code generation, which needs a C++ compiler."""
    if FRAMEWORK == "torch":
        import torch

        with torch.compiler.set_stance(force_backend="aot_eager"):
            yield
    else:
        yield


@pytest.fixture
def loop_class(request):
    """Provide the class from `loops.parametrize_loops`, inside a new graph and session if it needs them."""
    if request.param is loops.SessionLoop:
        with loops.open_session():
            yield request.param
    else:
        yield request.param
