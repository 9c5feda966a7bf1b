"""Tests the automatic micro-batch size of `split_batches(model)` under limits on the memory of the process.

Prints one line of JSON per model: the selected sizes (null if the process failed), whether more than twice the size
also fits, and the throughput of these and other sizes. Each run is a separate process. Linux only.
"""

import argparse
import importlib
import importlib.util
import json
import multiprocessing
import os
import resource
import signal
import time

import psutil

MEMORY_LIMITS_MB = (600, 900, 1300)  # Above the idle model.
# Without splitting, these batches exceed all of the limits.
BATCH_SIZES = {"wide_convnet": 72, "unet": 240, "plain_transformer": 720, "long_lstm": 3072}


def build_model_and_data(model_name, micro_batch_size):
    import networks

    import accumshim

    model = networks.MODEL_BUILDERS[model_name]()
    model.compile("adam", loss=networks.compute_dice_loss if model_name == "unet" else "mse")
    accumshim.split_batches(model, micro_batch_size)
    return model, networks.create_data(model, BATCH_SIZES[model_name])


def time_one_batch(model, data, batch_size):
    """Train on the first `batch_size` samples of `data`, and return the CPU time in seconds."""
    x, y = data
    start_time = time.process_time()
    model.fit(x[:batch_size], y[:batch_size], batch_size=batch_size, verbose=0)
    model.get_weights()  # JAX is asynchronous: this waits for the step, and raises if it failed.
    return time.process_time() - start_time


def train_with_memory_limit(model_name, micro_batch_size, limit_megabytes):
    """Train on two batches with `limit_megabytes` above the idle model, and return `model.micro_batch_size`."""
    model, data = build_model_and_data(model_name, micro_batch_size)
    x, _ = data
    model.predict(x[:1], verbose=0)  # Starts the framework's threads and loads its libraries.
    limit_bytes = psutil.Process().memory_info().data + limit_megabytes * 10**6
    resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))

    batch_size = BATCH_SIZES[model_name]
    if micro_batch_size != "auto":
        batch_size -= batch_size % micro_batch_size  # Every micro-batch then has `micro_batch_size` samples.
    for _ in range(2):
        time_one_batch(model, data, batch_size)
    return model.micro_batch_size


def measure_timings(model_name, micro_batch_sizes):
    """Measure throughput and first-step time in CPU time on one core, which other processes do not affect."""
    os.sched_setaffinity(0, {os.getpid() % os.cpu_count()})
    from framework import FRAMEWORK, STACK_DESCRIPTION

    if FRAMEWORK == "torch":
        import torch

        torch.set_num_threads(1)  # torch read the core count on import, before the affinity was set.

    samples_per_second = {}
    for micro_batch_size in micro_batch_sizes:
        batch_size = min(2 * micro_batch_size, BATCH_SIZES[model_name])
        model, data = build_model_and_data(model_name, micro_batch_size)
        time_one_batch(model, data, batch_size)  # Warm-up.
        samples_per_second[micro_batch_size] = round(batch_size / time_one_batch(model, data, batch_size), 1)

    first_step_seconds = {}
    for label, micro_batch_size in (("plain", None), ("auto", "auto")):
        model, data = build_model_and_data(model_name, micro_batch_size)
        # A batch of 8 fits without splitting, so the difference is the cost of selecting the size.
        first_step_seconds[label] = round(time_one_batch(model, data, batch_size=8), 2)

    return {
        "stack": STACK_DESCRIPTION,
        "samples_per_second": samples_per_second,
        "first_step_seconds": first_step_seconds,
    }


def run_in_subprocess(function, *arguments, timeout=300):
    """Return `function(*arguments)`, or None if the process fails or times out. JAX hangs when out of memory."""
    context = multiprocessing.get_context("fork")  # Not the default start method since Python 3.14.
    result_queue = context.SimpleQueue()
    process = context.Process(target=lambda: result_queue.put(function(*arguments)))
    process.start()
    process.join(timeout)
    if process.is_alive():
        os.kill(process.pid, signal.SIGKILL)
    return None if result_queue.empty() else result_queue.get()


def is_size_underestimated(model_name, auto_size, limit_megabytes):
    """Return whether more than twice `auto_size` also fits in the limit, or None if `auto_size` is None."""
    if auto_size is None:
        return None
    larger_size = min(2 * auto_size + 1, BATCH_SIZES[model_name])
    return run_in_subprocess(train_with_memory_limit, model_name, larger_size, limit_megabytes) is not None


def measure_model(model_name):
    auto_sizes = [run_in_subprocess(train_with_memory_limit, model_name, "auto", limit) for limit in MEMORY_LIMITS_MB]
    is_underestimated = [
        is_size_underestimated(model_name, size, limit) for size, limit in zip(auto_sizes, MEMORY_LIMITS_MB)
    ]
    batch_size = BATCH_SIZES[model_name]
    sizes_to_time = {batch_size // 48, batch_size // 24, *auto_sizes} - {None}
    timings = run_in_subprocess(measure_timings, model_name, sorted(sizes_to_time), timeout=600)
    return {
        **timings,
        "model": model_name,
        "memory_limits_mb": MEMORY_LIMITS_MB,
        "auto_sizes": auto_sizes,
        "is_underestimated": is_underestimated,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(BATCH_SIZES), choices=list(BATCH_SIZES))
    options = parser.parse_args()
    # Import the framework once, before forking.
    importlib.import_module("keras" if importlib.util.find_spec("keras") else "tensorflow")
    for model_name in options.models:
        print(json.dumps(measure_model(model_name)), flush=True)


if __name__ == "__main__":
    main()
