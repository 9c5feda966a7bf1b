"""Measures how much accumshim and its alternatives add to the peak memory of `fit` with plain Adam.

Results are multiples of the size of the model's weights. Each run is a separate process. Linux only: it reads /proc.
"""

import argparse
import subprocess
import sys

import networks
from contenders import ACCUMSHIM, CONTENDERS, PLAIN_OPTIMIZER, list_alternatives
from framework import EFFECTIVE_BATCH_SIZE, MICRO_BATCH_SIZE, STACK_DESCRIPTION
from process_memory import read_memory_megabytes

BYTES_PER_PARAMETER = 4


def measure_relative_peak(contender_name, model_name):
    """Train for three updates, and return the peak resident memory divided by the size of the weights."""
    model = networks.MODEL_BUILDERS[model_name]()
    # Count before the contender wraps the model, because one alternative adds its buffers to the model's weights.
    weight_megabytes = BYTES_PER_PARAMETER * model.count_params() / 2**20
    model, optimizer = CONTENDERS[contender_name](model, "Adam")
    model.compile(optimizer, loss="mse")
    x, y = networks.create_data(model, 3 * EFFECTIVE_BATCH_SIZE)
    model.fit(x, y, batch_size=MICRO_BATCH_SIZE, verbose=0)
    return read_memory_megabytes("VmHWM") / weight_megabytes


def measure_in_subprocess(contender_name, model_name):
    """Return the result of `measure_relative_peak`, or NaN if the process fails."""
    command = [sys.executable, __file__, "--model", model_name, "--run", contender_name]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    if process.returncode != 0:
        return float("nan")
    return float(process.stdout.split()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="wide_dense", choices=list(networks.MODEL_BUILDERS))
    parser.add_argument("--run", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        print(measure_relative_peak(options.run, options.model))
        return

    baseline_peak = measure_in_subprocess(PLAIN_OPTIMIZER, options.model)
    for contender_name in (ACCUMSHIM, *list_alternatives("Adam", "fit")):
        peak = measure_in_subprocess(contender_name, options.model)
        print(f"{STACK_DESCRIPTION}, {contender_name}: {peak - baseline_peak:.2f}", flush=True)


if __name__ == "__main__":
    main()
