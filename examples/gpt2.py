"""Trains keras-hub's GPT-2 with the Perplexity metric under `split_batches`.

A single pass gives the weights of full-batch training, and never allocates the logits of the full batch.

Needs Linux and keras-hub. `ci/test -e gpt2` installs keras-hub and runs this script.
"""

import logging
import re
from pathlib import Path

import keras
import keras_hub
import numpy as np

from accumshim import split_batches

VOCABULARY_SIZE = 20000
BATCH_SIZE = 64
SEQUENCE_LENGTH = 128
FULL_BATCH_LOGITS_MEGABYTES = BATCH_SIZE * SEQUENCE_LENGTH * VOCABULARY_SIZE * 4 / 2**20  # In float32.


def read_memory_megabytes(field):
    """Return a `field` of /proc/self/status: VmRSS (resident) or VmHWM (peak resident)."""
    status = Path("/proc/self/status").read_text()
    kilobytes = int(re.search(rf"{field}:\s+(\d+) kB", status).group(1))
    return kilobytes / 1024


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")


def create_batch():
    """Return the inputs, next-token targets and sample weights of one batch of padded random sequences."""
    rng = np.random.RandomState(0)
    lengths = rng.randint(8, SEQUENCE_LENGTH, (BATCH_SIZE, 1))
    padding_mask = np.arange(SEQUENCE_LENGTH) < lengths
    token_ids = rng.randint(1, VOCABULARY_SIZE, (BATCH_SIZE, SEQUENCE_LENGTH + 1), "int32")
    inputs = {"token_ids": token_ids[:, :-1], "padding_mask": padding_mask}
    return inputs, token_ids[:, 1:], padding_mask.astype("float64")


def build_model():
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.GPT2Backbone(
        vocabulary_size=VOCABULARY_SIZE,
        num_layers=2,
        num_heads=2,
        hidden_dim=64,
        intermediate_dim=128,
        dropout=0.0,
        max_sequence_length=SEQUENCE_LENGTH,
    )
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1), loss, weighted_metrics=[keras_hub.metrics.Perplexity(from_logits=True)])
    return model


def train_model(micro_batch_size):
    """Return the flattened weights, the loss and perplexity, and the peak megabytes above the idle model."""
    inputs, targets, sample_weight = create_batch()
    model = build_model()
    idle_megabytes = read_memory_megabytes("VmRSS")
    reset_peak_memory()

    split_batches(model, micro_batch_size)
    history = model.fit(
        inputs, targets, sample_weight=sample_weight, batch_size=BATCH_SIZE, shuffle=False, verbose=0
    ).history

    weights = np.concatenate([weight.ravel() for weight in model.get_weights()])
    metrics = [history["loss"], history["perplexity"]]
    peak_megabytes = read_memory_megabytes("VmHWM") - idle_megabytes
    return weights, metrics, peak_megabytes


def main():
    # At the INFO level, accumshim logs the micro-batching strategy that it selects.
    logger = logging.getLogger("accumshim")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)

    split_weights, split_metrics, split_peak = train_model(micro_batch_size=2)
    full_batch_weights, full_batch_metrics, full_batch_peak = train_model(micro_batch_size=None)

    max_error = np.abs(split_weights - full_batch_weights).max()
    print(f"Peak memory: {split_peak:.0f} MB with micro-batches, {full_batch_peak:.0f} MB with the full batch")
    print(f"Maximum weight difference: {max_error:.1e}")
    assert max_error < 1e-5
    assert np.allclose(split_metrics, full_batch_metrics, rtol=1e-4)
    assert split_peak < FULL_BATCH_LOGITS_MEGABYTES < full_batch_peak


if __name__ == "__main__":
    main()
