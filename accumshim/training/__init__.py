"""Integrates with Keras' training loop, to find the model that is training and each micro-batch's loss denominator."""
