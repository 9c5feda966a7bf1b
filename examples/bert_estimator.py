"""Trains an Estimator on TFRecords with the optimizer of Google's BERT, and restarts it inside an accumulation cycle.

Needs TensorFlow 1.14 and bert-tensorflow 1.0.1. `ci/test -e estimator-tf114` installs them and runs this script.
"""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from bert.optimization import AdamWeightDecayOptimizer

from accumshim import accumulate

MICRO_BATCH_SIZE = 2
ACCUMULATION_STEPS = 4
EFFECTIVE_BATCH_SIZE = MICRO_BATCH_SIZE * ACCUMULATION_STEPS
SAMPLE_COUNT = 44  # One epoch is 5.5 accumulation cycles.
EPOCHS = 2
UPDATE_COUNT = EPOCHS * SAMPLE_COUNT // EFFECTIVE_BATCH_SIZE
VOCABULARY_SIZE = 20
SEQUENCE_LENGTH = 5


def write_records(path):
    rng = np.random.RandomState(0)
    with tf.python_io.TFRecordWriter(path) as writer:
        for token_ids in rng.randint(0, VOCABULARY_SIZE, (SAMPLE_COUNT, SEQUENCE_LENGTH)):
            features = {
                "token_ids": tf.train.Feature(int64_list=tf.train.Int64List(value=token_ids)),
                "label": tf.train.Feature(int64_list=tf.train.Int64List(value=[token_ids[0] % 2])),
            }
            example = tf.train.Example(features=tf.train.Features(feature=features))
            writer.write(example.SerializeToString())


def create_input_fn(path, batch_size, epochs):
    feature_spec = {
        "token_ids": tf.FixedLenFeature([SEQUENCE_LENGTH], tf.int64),
        "label": tf.FixedLenFeature([], tf.int64),
    }

    def input_fn():
        dataset = tf.data.TFRecordDataset(path).repeat(epochs).batch(batch_size)
        return dataset.map(lambda records: tf.parse_example(records, feature_spec))

    return input_fn


def compute_loss(features):
    initializer = tf.random_normal_initializer(stddev=0.5, seed=1)
    embedding_table = tf.get_variable("embeddings", (VOCABULARY_SIZE, 4), initializer=initializer)
    embeddings = tf.nn.embedding_lookup(embedding_table, features["token_ids"])
    hidden = tf.tanh(tf.layers.flatten(embeddings))
    logits = tf.layers.dense(hidden, 2, kernel_initializer=initializer)
    return tf.losses.sparse_softmax_cross_entropy(features["label"], logits)


def model_fn(features, mode, params):
    loss = compute_loss(features)
    global_step = tf.train.get_or_create_global_step()
    # The global step, and therefore the schedule, counts updates and not micro-batches.
    learning_rate = tf.train.polynomial_decay(0.05, global_step, decay_steps=UPDATE_COUNT, end_learning_rate=0.0)
    optimizer = AdamWeightDecayOptimizer(learning_rate, weight_decay_rate=0.01, exclude_from_weight_decay=["bias"])
    variables = tf.trainable_variables()
    gradients = tf.gradients(loss, variables)

    if params["accum_iters"]:
        # Unlike BERT's code, do not clip the gradients or increment the step here: accumshim does both once per update.
        optimizer = accumulate(optimizer, params["accum_iters"], global_clipnorm=1.0)
        train_op = optimizer.apply_gradients(zip(gradients, variables), global_step=global_step)
    else:
        # The norm of a sparse gradient would count each occurrence of a token separately.
        dense_gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
        clipped_gradients, _ = tf.clip_by_global_norm(dense_gradients, 1.0)
        update_op = optimizer.apply_gradients(zip(clipped_gradients, variables), global_step=global_step)
        with tf.control_dependencies([update_op]):
            train_op = global_step.assign_add(1)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def compare_with_full_batch(directory):
    records_path = str(directory / "train.tfrecord")
    write_records(records_path)

    full_batch_estimator = tf.estimator.Estimator(model_fn, str(directory / "full_batch"), params={"accum_iters": None})
    full_batch_estimator.train(create_input_fn(records_path, EFFECTIVE_BATCH_SIZE, EPOCHS))

    for _ in range(EPOCHS):
        # Each epoch resumes from the checkpoint, as a new process would.
        estimator = tf.estimator.Estimator(
            model_fn, str(directory / "accumulated"), params={"accum_iters": ACCUMULATION_STEPS}
        )
        estimator.train(create_input_fn(records_path, MICRO_BATCH_SIZE, epochs=1))
        global_step = estimator.get_variable_value("global_step")
        pending_count = estimator.get_variable_value("accumshim_pending")
        print(f"global_step {global_step:.0f} accumshim_pending {pending_count:.0f}")

    max_error = max(
        np.abs(estimator.get_variable_value(name) - full_batch_estimator.get_variable_value(name)).max()
        for name in ("embeddings", "dense/kernel", "dense/bias")
    )
    print(f"Maximum weight difference from full-batch training: {max_error:.1e}")
    assert max_error < 1e-5
    assert np.abs(full_batch_estimator.get_variable_value("dense/bias")).max() > 1e-5  # The bias starts at zero.
    assert estimator.get_variable_value("global_step") == UPDATE_COUNT
    assert full_batch_estimator.get_variable_value("global_step") == UPDATE_COUNT


def main():
    tf.logging.set_verbosity(tf.logging.ERROR)
    with tempfile.TemporaryDirectory() as directory:
        compare_with_full_batch(Path(directory))


if __name__ == "__main__":
    main()
