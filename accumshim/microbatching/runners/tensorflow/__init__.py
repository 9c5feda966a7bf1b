"""Runs micro-batches on TensorFlow 2.2 and later, eagerly or in a `tf.function`."""
