"""Compares the step time of gradient caching (two forward passes) with a single pass, for a batch-level loss.

The theoretical ratio is about 1.33. `exact=False` selects a single pass with the same loss. The batch size is 256 and
the micro-batch size is 8.
"""

import argparse
import time

import networks
import numpy as np
from framework import STACK_DESCRIPTION

import accumshim

BATCH_SIZE = 256
MICRO_BATCH_SIZE = 8


def create_step_timer(model_name, exact):
    """Return a function that trains on one batch and returns the elapsed seconds."""
    model = networks.MODEL_BUILDERS[model_name]()
    model.compile("adam", loss=networks.compute_dice_loss)
    accumshim.split_batches(model, MICRO_BATCH_SIZE, exact=exact)
    x, y = networks.create_data(model, BATCH_SIZE)

    def time_step():
        start_time = time.perf_counter()
        model.train_on_batch(x, y)
        return time.perf_counter() - start_time

    return time_step


def compare_strategies(model_name, round_count):
    time_single_pass = create_step_timer(model_name, exact=False)
    time_gradient_caching = create_step_timer(model_name, exact=True)
    first_single_pass_seconds = time_single_pass()
    first_caching_seconds = time_gradient_caching()

    single_pass_ms = []
    caching_ms = []
    for _ in range(round_count):
        single_pass_ms.append(1000 * time_single_pass())
        caching_ms.append(1000 * time_gradient_caching())
    ratio = np.median(np.divide(caching_ms, single_pass_ms))
    print(
        f"{model_name:13} single pass {np.median(single_pass_ms):7.0f} ms, "
        f"gradient caching {np.median(caching_ms):7.0f} ms: {ratio:.2f}x. "
        f"First step: {first_single_pass_seconds:.1f} s and {first_caching_seconds:.1f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default_models = ["unet", "convnet", "dense", "small_layers", "lstm"]
    parser.add_argument("--models", nargs="+", default=default_models, choices=list(networks.MODEL_BUILDERS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(STACK_DESCRIPTION)
    for model_name in options.models:
        compare_strategies(model_name, options.rounds)


if __name__ == "__main__":
    main()
