"""Horovod cases that examples/horovod_ranks.py does not cover. `ci/test -e horovod` runs this file on two ranks."""

import loops
import numpy as np
import pytest
import reference
from loops import compute_mean_gradients, create_random_gradients
from models import build_reference_model, fit_model
from reference import assert_close
from stack import keras, requires_package, v1

from accumshim import accumulate

pytestmark = requires_package("horovod")

RANK_COUNT = 2
X, Y = reference.create_data(40)

parametrize_wrapping_order = pytest.mark.parametrize(
    "is_horovod_inside", [False, True], ids=["horovod_outside", "horovod_inside"]
)


@pytest.fixture
def hvd_tensorflow():
    import horovod.tensorflow

    horovod.tensorflow.init()
    assert horovod.tensorflow.size() == RANK_COUNT
    return horovod.tensorflow


@pytest.fixture
def hvd(hvd_tensorflow):
    """Horovod's Keras API, initialized."""
    import horovod.tensorflow.keras

    return horovod.tensorflow.keras


def create_distributed_accumulator(hvd, inner_optimizer, accum_iters, is_horovod_inside, **horovod_options):
    if is_horovod_inside:
        return accumulate(hvd.DistributedOptimizer(inner_optimizer, **horovod_options), accum_iters)
    return hvd.DistributedOptimizer(accumulate(inner_optimizer, accum_iters), **horovod_options)


def get_shard(hvd):
    """Return the slice of the samples that this rank trains on."""
    return slice(hvd.rank(), None, RANK_COUNT)


def create_reference_sgd():
    return reference.SGD(reference.create_initial_weights(), 0.1)


@parametrize_wrapping_order
@pytest.mark.parametrize("is_legacy, accum_iters", [(False, 1), (False, 4), (True, 4)])
def test_fit_and_flush_clip_mean_gradient_of_all_ranks(hvd, is_legacy, accum_iters, is_horovod_inside):
    adam_class = keras.optimizers.legacy.Adam if is_legacy else keras.optimizers.Adam
    options = {"global_clipnorm": 0.3, "epsilon": 0.01}
    optimizer = create_distributed_accumulator(hvd, adam_class(0.02, **options), accum_iters, is_horovod_inside)
    model = build_reference_model(optimizer)
    shard = get_shard(hvd)
    fit_model(model, X[shard], Y[shard], 2, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    model.optimizer.flush()

    reference_optimizer = reference.Adam(reference.create_initial_weights(), 0.02, **options)
    large_batch_size = 2 * RANK_COUNT * accum_iters
    assert_close(model.get_weights(), reference.train_on_batches(reference_optimizer, X, Y, large_batch_size))


@parametrize_wrapping_order
def test_ranks_with_unequal_micro_batches_equal_large_batch(hvd, is_horovod_inside):
    model = build_reference_model(create_distributed_accumulator(hvd, keras.optimizers.SGD(0.1), 2, is_horovod_inside))
    batches_by_rank = [[slice(0, 2), slice(9, 20)], [slice(2, 9), slice(20, 21)]]
    for batch in batches_by_rank[hvd.rank()]:
        model.train_on_batch(X[batch], Y[batch])
    assert_close(model.get_weights(), reference.train_on_batches(create_reference_sgd(), X[:21], Y[:21], 21))


@parametrize_wrapping_order
def test_lazy_optimizer_updates_embedding_rows_used_by_any_rank(hvd, is_horovod_inside):
    token_ids = np.arange(40) * 7 % 19
    _, table = reference.create_data(20)

    def train_embedding(optimizer, shard, batch_size):
        model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(20, 2)])
        model.set_weights([table])
        model.compile(optimizer, loss="mse")
        return fit_model(model, token_ids[shard, None], Y[shard, None], batch_size)

    optimizer = create_distributed_accumulator(hvd, keras.optimizers.legacy.SGD(0.1, 0.9), 2, is_horovod_inside)
    weights = train_embedding(optimizer, get_shard(hvd), 2)
    assert_close(weights, train_embedding(keras.optimizers.legacy.SGD(0.1, 0.9), slice(None), 8))


@loops.parametrize_loops([loops.FunctionLoop, loops.SessionLoop])
def test_ranks_with_different_micro_batch_weights_give_weighted_mean(hvd, hvd_tensorflow, loop_class):
    if loop_class is loops.SessionLoop:
        inner_optimizer = v1.train.GradientDescentOptimizer(1.0)
        optimizer = create_distributed_accumulator(hvd_tensorflow, inner_optimizer, 2, is_horovod_inside=True)
    else:
        optimizer = create_distributed_accumulator(hvd, keras.optimizers.SGD(1.0), 2, is_horovod_inside=True)
    kernel = reference.create_initial_weights()[0]
    loop = loop_class(optimizer, [kernel])
    micro_batches = create_random_gradients([kernel], 4)
    token_counts = [3.0, 0.0, 1.0, 0.0]
    shard = get_shard(hvd)
    for gradients, token_count in zip(micro_batches[shard], token_counts[shard]):
        loop.step(gradients, weight=token_count)
    assert_close(loop.get_weights(), [kernel - compute_mean_gradients(micro_batches, token_counts)[0]])


def test_horovod_inside_accumulator_raises_with_backward_passes_per_step_or_loss_scaling(hvd):
    with pytest.raises(ValueError, match="already accumulates"):
        create_distributed_accumulator(
            hvd, keras.optimizers.SGD(), 2, is_horovod_inside=True, backward_passes_per_step=2
        )

    optimizer = create_distributed_accumulator(hvd, keras.optimizers.SGD(), 2, is_horovod_inside=True)
    loss_scale_optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
    with pytest.raises(ValueError, match="Horovod outside"):
        fit_model(build_reference_model(loss_scale_optimizer), X, Y, 2)


def test_loss_scaling_with_horovod_outside_skips_micro_batch_that_overflows_on_one_rank(hvd):
    optimizer = create_distributed_accumulator(hvd, keras.optimizers.SGD(0.1), 2, is_horovod_inside=False)
    model = build_reference_model(keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=8.0))
    # Prepend one micro-batch for each rank. Only that of rank 0 overflows.
    x = np.insert(X, [0] * 4, values=1, axis=0)
    y = np.insert(Y, [0] * 4, values=1, axis=0)
    y[0] = np.inf
    shard = get_shard(hvd)
    assert_close(fit_model(model, x[shard], y[shard], 2), reference.train_on_batches(create_reference_sgd(), X, Y, 8))
