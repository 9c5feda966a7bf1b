"""A custom loop that meets a TPU's requirements: a distributed dataset, static shapes, one XLA program per update.

It runs on a CPU, and has not been tested on a TPU. Needs TensorFlow 2.8 or later.
"""

import numpy as np
import tensorflow as tf

from accumshim import AdamAccumulate

MICRO_BATCH_SIZE = 8
ACCUMULATION_STEPS = 4
UPDATE_COUNT = 100


def create_dataset(effective_batch_size):
    x = np.random.RandomState(0).normal(size=(effective_batch_size * UPDATE_COUNT, 2)).astype("float32")
    y = x @ np.array([[2.0], [-3.0]], "float32")
    # Each replica receives all micro-batches of an accumulation cycle at once. `drop_remainder` makes the shape static.
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(effective_batch_size, drop_remainder=True)


def main():
    # On a TPU, initialize the TPU system and use `tf.distribute.TPUStrategy(resolver)`.
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    replica_count = strategy.num_replicas_in_sync
    dataset = create_dataset(MICRO_BATCH_SIZE * ACCUMULATION_STEPS * replica_count)

    with strategy.scope():
        model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1, kernel_initializer="zeros")])
        optimizer = AdamAccumulate(0.1, accum_iters=ACCUMULATION_STEPS)
        optimizer.build(model.trainable_variables)

    def run_accumulation_cycle(x, y):
        x = tf.reshape(x, [ACCUMULATION_STEPS, MICRO_BATCH_SIZE, 2])
        y = tf.reshape(y, [ACCUMULATION_STEPS, MICRO_BATCH_SIZE, 1])
        for index in tf.range(ACCUMULATION_STEPS):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x[index]) - y[index])) / replica_count
            gradients = tape.gradient(loss, model.trainable_variables)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables))

    # `TPUStrategy.run` compiles with XLA without `jit_compile`.
    @tf.function(jit_compile=not isinstance(strategy, tf.distribute.TPUStrategy))
    def run_distributed_cycle(batch):
        strategy.run(run_accumulation_cycle, args=batch)

    for batch in strategy.experimental_distribute_dataset(dataset):
        run_distributed_cycle(batch)

    kernel = model.get_weights()[0]
    print(f"{optimizer.iterations.numpy()} updates, slopes {kernel[0, 0]:.1f} and {kernel[1, 0]:.1f}")


if __name__ == "__main__":
    main()
