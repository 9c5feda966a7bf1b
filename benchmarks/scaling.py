"""Measures the time to the first step, the overhead of `accum_iters=1`, and memory growth over a long run."""

import argparse
import functools
import gc
import time

import interfaces
import networks
import numpy as np
from contenders import configure_accumshim, configure_plain_optimizer
from framework import STACK_DESCRIPTION, keras
from process_memory import read_memory_megabytes
from timing import WARMUP_STEP_COUNT, measure_step_times

# Two instances of the same model can differ in speed by 10%, so step times are summed over several.
MODEL_COPY_COUNT = 3
LONG_RUN_STEP_COUNT = 10000


def time_first_step(configure_contender, tensor_count):
    """Return the seconds for `compile` and the first step of a model with `tensor_count` weight tensors."""
    keras.backend.clear_session()
    # The layers are parallel, because a sequence of 500 layers overflows the stack in old Keras versions.
    inputs = keras.Input((4,))
    branches = [keras.layers.Dense(10)(inputs) for _ in range(tensor_count // 2)]
    model = keras.Model(inputs, keras.layers.Add()(branches))
    model, optimizer = configure_contender(model, "Adam")
    start_time = time.perf_counter()
    model.compile(optimizer, loss="mse")
    model.train_on_batch(*networks.create_data(model, 4))
    return time.perf_counter() - start_time


def measure_single_step_overhead(optimizer_name):
    """Return the step time with `accum_iters=1` divided by that of the plain optimizer."""
    variants = {"accumshim": functools.partial(configure_accumshim, accum_iters=1), "plain": configure_plain_optimizer}
    timers = {}
    for copy_index in range(MODEL_COPY_COUNT):
        for name, configure_contender in variants.items():
            timer = interfaces.prepare_fit(networks.build_small_layers, configure_contender, optimizer_name)
            timers[name, copy_index] = timer
    for timer in timers.values():
        timer(WARMUP_STEP_COUNT)

    step_times = measure_step_times(timers, round_count=15, seconds_per_round=0.15)
    accumshim_times = sum(step_times["accumshim", copy_index] for copy_index in range(MODEL_COPY_COUNT))
    plain_times = sum(step_times["plain", copy_index] for copy_index in range(MODEL_COPY_COUNT))
    return np.median(accumshim_times / plain_times)


def measure_memory_growth():
    """Return the change in resident megabytes over `LONG_RUN_STEP_COUNT` steps."""

    def build_model():
        return networks.build_layer_stack((256,), [keras.layers.Dense(256)])

    gc.collect()  # Collecting earlier models during the measurement would mask a leak.
    timer = interfaces.prepare_train_on_batch(build_model, configure_accumshim, "Adam")
    timer(500)
    initial_megabytes = read_memory_megabytes("VmRSS")
    timer(LONG_RUN_STEP_COUNT)
    return read_memory_megabytes("VmRSS") - initial_megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", nargs="+", type=int, default=[100, 1000], help="numbers of weight tensors")
    options = parser.parse_args()
    print(STACK_DESCRIPTION)

    time_first_step(configure_accumshim, tensor_count=4)  # Loads the framework's libraries.
    for tensor_count in options.tensors:
        accumshim_seconds = time_first_step(configure_accumshim, tensor_count)
        ratio = accumshim_seconds / time_first_step(configure_plain_optimizer, tensor_count)
        print(f"first step, {tensor_count} tensors: {accumshim_seconds:.1f} s, {ratio:.2f}x the plain optimizer's time")
    keras.backend.clear_session()

    for optimizer_name in ("Adam", "SGD"):
        ratio = measure_single_step_overhead(optimizer_name)
        print(f"accum_iters=1, {optimizer_name}: {ratio:.3f}x the plain optimizer's time")
        keras.backend.clear_session()

    print(f"resident memory over {LONG_RUN_STEP_COUNT:,} steps: {measure_memory_growth():+.1f} MB")


if __name__ == "__main__":
    main()
