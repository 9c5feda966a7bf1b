"""Graph-mode Keras: standalone Keras 2.2 and 2.3, and tf.keras up to 1.13. `get_updates` runs inside one `K.switch`."""
