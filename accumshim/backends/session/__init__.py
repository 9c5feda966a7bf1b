"""The interface of `tf.train` in a TF1 graph. Every op is built in advance, so that the graph can be finalized."""
