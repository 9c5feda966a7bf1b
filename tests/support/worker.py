"""A script that runs one of two workers: python worker.py WORKER_INDEX PORTS OUTPUT_DIRECTORY MODE.

With MODE "fit" or "custom_loop", the first run writes a checkpoint in an incomplete accumulation cycle and then kills
worker 1. The second run resumes from that checkpoint. With MODE "auto_size", the workers have different memory budgets.
"""

import json
import os
import signal
import sys

worker_index = int(sys.argv[1])
ports = sys.argv[2].split(",")
output_directory = sys.argv[3]
mode = sys.argv[4]

cluster = {"worker": ["localhost:" + port for port in ports]}
os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": worker_index}})

import numpy as np  # noqa: E402
import reference  # noqa: E402
from models import build_reference_model  # noqa: E402
from stack import tf  # noqa: E402

from accumshim import AdamAccumulate, split_batches  # noqa: E402

GLOBAL_BATCH_SIZE = 4
RESULT_PATH = os.path.join(output_directory, f"weights-{worker_index}.npz")
X, Y = reference.create_data(56)

strategy = tf.distribute.experimental.MultiWorkerMirroredStrategy()


def create_dataset(start, stop):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    dataset = tf.data.Dataset.from_tensor_slices((X[start:stop], Y[start:stop]))
    return dataset.batch(GLOBAL_BATCH_SIZE).with_options(options)


def train_with_automatic_size():
    memory_budget = [8000, 10**9][worker_index]
    with strategy.scope():
        model = split_batches(build_reference_model(tf.keras.optimizers.SGD(0.1)), memory=memory_budget)
    model.fit(X, Y, batch_size=56, epochs=2, shuffle=False, verbose=0)
    np.savez(RESULT_PATH, model.micro_batch_size, *model.get_weights())


def train_with_restart():
    with strategy.scope():
        optimizer = AdamAccumulate(0.02, global_clipnorm=0.5, accum_iters=4)
        model = build_reference_model(optimizer)
        optimizer.build(model.trainable_variables)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)

    def run_replica_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y)) / strategy.num_replicas_in_sync
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))

    @tf.function
    def run_distributed_step(batch):
        strategy.run(run_replica_step, args=batch)

    def train_on_samples(start, stop):
        dataset = create_dataset(start, stop)
        if mode == "fit":
            model.fit(dataset, steps_per_epoch=(stop - start) // GLOBAL_BATCH_SIZE, verbose=0)
        else:
            for batch in strategy.experimental_distribute_dataset(dataset):
                run_distributed_step(batch)

    chief_checkpoint_prefix = os.path.join(output_directory, "checkpoint-0")
    if os.path.exists(chief_checkpoint_prefix + ".index"):
        checkpoint.restore(chief_checkpoint_prefix)
        assert optimizer.pending == 2
        train_on_samples(24, 56)
        optimizer.flush()
        np.savez(RESULT_PATH, *model.get_weights())
    else:
        train_on_samples(0, 24)
        # Every worker must write, because saving all-reduces the accumulated gradients.
        checkpoint.write(os.path.join(output_directory, f"checkpoint-{worker_index}"))
        train_on_samples(24, 28)
        if worker_index == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        train_on_samples(28, 56)


if mode == "auto_size":
    train_with_automatic_size()
else:
    train_with_restart()
