"""Trains with `split_batches(model)` on a GPU, on batches that are several times too large for its memory.

    KERAS_BACKEND=jax python benchmarks/accelerator.py

Prints one line of JSON for each model: the automatic micro-batch size, and the peak allocation as a fraction of the
framework's memory limit. Each model runs in a new process. Needs Keras 3 on JAX or torch.
"""

import argparse
import json
import subprocess
import sys
import time

# Samples per batch for each GiB of device memory: about three times what fits.
SAMPLES_PER_GIB = {
    "resnet50": 36,
    "efficientnet": 36,
    "unet": 200,
    "language_model": 12,
    "contrastive_encoder": 128,
    "lstm": 3000,
}
STEP_COUNT = 3


def build_model_and_loss(model_name):
    """Return the uncompiled model and its loss."""
    import networks
    from framework import keras

    def compute_contrastive_loss(targets, embeddings):
        scores = keras.ops.matmul(embeddings, keras.ops.transpose(targets))
        labels = keras.ops.arange(keras.ops.shape(scores)[0])
        return keras.ops.sparse_categorical_crossentropy(labels, scores, from_logits=True)

    if model_name in ("resnet50", "efficientnet"):
        build_model = keras.applications.ResNet50 if model_name == "resnet50" else keras.applications.EfficientNetB0
        return build_model(weights=None, input_shape=(224, 224, 3), classes=10), "mse"
    if model_name == "unet":
        return networks.build_large_unet(), networks.compute_dice_loss
    if model_name == "contrastive_encoder":
        return networks.build_transformer(width=512, depth=6, sequence_length=128), compute_contrastive_loss
    model = networks.build_language_model() if model_name == "language_model" else networks.build_long_lstm()
    return model, networks.select_loss(model)


def read_device_memory():
    """Return the framework's memory limit and its peak allocation on the GPU, in bytes."""
    from framework import FRAMEWORK

    if FRAMEWORK == "jax":
        import jax

        statistics = jax.local_devices()[0].memory_stats()
        return statistics["bytes_limit"], statistics["peak_bytes_in_use"]
    import torch

    _, total_bytes = torch.cuda.mem_get_info()
    return total_bytes, torch.cuda.max_memory_allocated()


def measure_model(model_name):
    import networks
    import numpy as np
    from framework import GPU_NAME, STACK_DESCRIPTION

    import accumshim

    if GPU_NAME is None:
        raise SystemExit("No GPU was found. Set KERAS_BACKEND to jax or torch, on a machine with a GPU.")
    model, loss = build_model_and_loss(model_name)
    model.compile("adam", loss=loss)
    accumshim.split_batches(model)
    limit_bytes, _ = read_device_memory()
    batch_size = SAMPLES_PER_GIB[model_name] * (limit_bytes // 2**30)
    # Repeat 64 random samples to fill the batch.
    x, y = (np.resize(array, (batch_size, *array.shape[1:])) for array in networks.create_data(model, 64))
    step_seconds = []
    for _ in range(STEP_COUNT):
        start_time = time.monotonic()
        loss_value = float(model.train_on_batch(x, y))
        step_seconds.append(round(time.monotonic() - start_time, 2))
    _, peak_bytes = read_device_memory()
    return {
        "stack": STACK_DESCRIPTION,
        "model": model_name,
        "batch_size": batch_size,
        "micro_batch_size": model.micro_batch_size,
        "peak_fraction": round(peak_bytes / limit_bytes, 3),
        "step_seconds": step_seconds,
        "loss_is_finite": bool(np.isfinite(loss_value)),
    }


def run_in_subprocess(model_name, timeout):
    """Return the model's line of JSON, which names the error if the process fails."""
    command = [sys.executable, __file__, "--worker", model_name]
    try:
        process = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8", timeout=timeout
        )
    except subprocess.TimeoutExpired:
        return json.dumps({"model": model_name, "error": f"timed out after {timeout} s"})
    if process.returncode:
        return json.dumps({"model": model_name, "error": process.stderr.strip()[-600:]})
    return process.stdout.splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(SAMPLES_PER_GIB), choices=list(SAMPLES_PER_GIB))
    parser.add_argument("--timeout", type=float, default=300, help="timeout per model, in seconds")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(measure_model(options.worker)))
        return
    for model_name in options.models:
        print(run_in_subprocess(model_name, options.timeout), flush=True)


if __name__ == "__main__":
    main()
