"""The operations on TensorFlow. The same code runs in a session, in a `tf.function` and eagerly."""
