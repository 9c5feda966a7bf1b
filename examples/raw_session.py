"""Accumulates gradients in a raw TF1 session with a finalized graph. Runs on TensorFlow 1 and 2."""

import numpy as np
import tensorflow

from accumshim import AdamAccumulate

tf = getattr(tensorflow.compat, "v1", tensorflow)

MICRO_BATCH_SIZE = 8
ACCUMULATION_STEPS = 4
MICRO_BATCH_COUNT = 602  # 150 accumulation cycles, and 2 micro-batches of an incomplete one.
TRUE_SLOPES = [2.0, -3.0]


def main():
    if tensorflow.executing_eagerly():
        tf.disable_eager_execution()

    x = tf.placeholder(tf.float32, [None, 2])
    y = tf.placeholder(tf.float32, [None])
    slopes = tf.get_variable("slopes", initializer=[0.0, 0.0])
    predictions = tf.reduce_sum(x * slopes, axis=1)
    loss = tf.reduce_mean(tf.square(predictions - y))

    global_step = tf.train.get_or_create_global_step()
    optimizer = AdamAccumulate(0.1, accum_iters=ACCUMULATION_STEPS)
    train_op = optimizer.minimize(loss, global_step=global_step)
    initializer = tf.global_variables_initializer()
    tf.get_default_graph().finalize()  # Nothing below adds an op to the graph.

    rng = np.random.RandomState(0)
    with tf.Session() as session:
        session.run(initializer)
        for micro_batch_index in range(MICRO_BATCH_COUNT):
            if micro_batch_index == 400:
                optimizer.lr.load(0.01, session)
            inputs = rng.normal(size=(MICRO_BATCH_SIZE, 2))
            session.run(train_op, {x: inputs, y: inputs @ TRUE_SLOPES})
        print(f"{session.run(global_step)} updates, {optimizer.pending} micro-batches pending")

        session.run(optimizer.flush_op)  # Applies the update of the incomplete cycle.
        first_slope, second_slope = session.run(slopes)
        print(f"{session.run(global_step)} updates, slopes {first_slope:.1f} and {second_slope:.1f}")


if __name__ == "__main__":
    main()
