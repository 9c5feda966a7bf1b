"""A script that trains under a process memory limit far below what the full batch needs."""

import resource

import numpy as np
import psutil
from splitting import build_model, layers

from accumshim import split_batches

BATCH_SIZE = 160
HEADROOM_BYTES = 700 * 2**20

# The activations take 8 MB per sample.
hidden_layers = [layers.Dense(64, activation="tanh") for _ in range(16)]
model = build_model(*hidden_layers, layers.GlobalAveragePooling1D(), shape=(2048, 1))
x = np.ones((BATCH_SIZE, 2048, 1), "float32")
y = np.ones((BATCH_SIZE, 64), "float32")

model.predict(x[:1], verbose=0)  # Start the framework's threads before the memory usage is measured.
limit_bytes = psutil.Process().memory_info().data + HEADROOM_BYTES
resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))

split_batches(model).fit(x, y, batch_size=BATCH_SIZE, verbose=0)
assert np.isfinite(model.get_weights()[0]).all()  # JAX reports a failed step only when its result is read.
print("selected size:", model.micro_batch_size)
