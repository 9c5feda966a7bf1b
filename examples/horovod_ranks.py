"""Trains with Horovod on two ranks, wrapped inside and outside the accumulating optimizer.

Both orders match one process that trains on the full batch. With Horovod inside, there is one all-reduce per update
instead of one per micro-batch.

Needs TensorFlow 2.15, Horovod and MPI. `ci/test -e horovod` installs them and runs this script with `mpirun -n 2`.
"""

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf

from accumshim import AdamAccumulate, accumulate

keras = tf.keras

LEARNING_RATE = 0.02
MICRO_BATCH_SIZE = 2
ACCUMULATION_STEPS = 4
SAMPLE_COUNT = 96
FIRST_KERNEL_SHAPE = (3, 8)

hvd.init()
all_reduce_count = tf.Variable(0)


class CountingCompressor(hvd.Compression.none):
    """Counts the all-reduces of the first kernel's gradient, and compresses nothing."""

    @staticmethod
    def compress(tensor):
        all_reduce_count.assign_add(int(tensor.shape == FIRST_KERNEL_SHAPE))
        return tensor, None


def train_model(optimizer, x, y, batch_size, callbacks=()):
    """Train a new model for one epoch, and return its flattened weights."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, activation="tanh"), keras.layers.Dense(1)])
    model.compile(optimizer, loss="mse")
    model.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0, callbacks=list(callbacks))
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def main():
    rng = np.random.RandomState(0)
    x = rng.normal(size=(SAMPLE_COUNT, 3)).astype("float32")
    y = rng.normal(size=(SAMPLE_COUNT, 1)).astype("float32")
    effective_batch_size = MICRO_BATCH_SIZE * ACCUMULATION_STEPS * hvd.size()
    expected_weights = train_model(keras.optimizers.Adam(LEARNING_RATE), x, y, effective_batch_size)

    distributed_adam = hvd.DistributedOptimizer(keras.optimizers.Adam(LEARNING_RATE), compression=CountingCompressor)
    horovod_inside = accumulate(distributed_adam, ACCUMULATION_STEPS)
    accumulating_adam = AdamAccumulate(LEARNING_RATE, accum_iters=ACCUMULATION_STEPS)
    horovod_outside = hvd.DistributedOptimizer(accumulating_adam, compression=CountingCompressor)

    update_count = SAMPLE_COUNT // effective_batch_size
    shard = slice(hvd.rank(), None, hvd.size())
    for label, optimizer, expected_count in [
        ("Horovod inside", horovod_inside, update_count),
        ("Horovod outside", horovod_outside, update_count * ACCUMULATION_STEPS),
    ]:
        all_reduce_count.assign(0)
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
        weights = train_model(optimizer, x[shard], y[shard], MICRO_BATCH_SIZE, callbacks)
        max_error = np.abs(weights - expected_weights).max()
        actual_count = all_reduce_count.numpy()
        print(f"{label}, rank {hvd.rank()}: weight difference {max_error:.1e}, {actual_count} all-reduces", flush=True)
        assert max_error < 1e-5
        assert actual_count == expected_count


if __name__ == "__main__":
    main()
