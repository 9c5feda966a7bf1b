"""Compares the memory and the time of a step with full-batch segments against plain `fit`.

Memory is the peak of a step above what is in use between steps: resident memory on a CPU, with freed blocks returned
to the system, and the allocator's figure on a GPU. Time is the median ratio over rounds of alternating steps. Each
case is a separate process. Linux only.
"""

import argparse
import ctypes
import gc
import statistics
import subprocess
import sys
import time

from framework import FRAMEWORK, GPU_NAME, STACK_DESCRIPTION
from process_memory import read_memory_megabytes, reset_peak_memory
from segment_models import CASES, MICRO_BATCH_SIZE

import accumshim

PLAIN, SEGMENTS, HAND_SPLIT = "plain", "segments", "hand_split"
M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


def measure_peak_megabytes(run_step):
    gc.collect()
    if GPU_NAME and FRAMEWORK == "torch":
        import torch

        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        run_step()
        return (torch.cuda.max_memory_allocated() - initial_bytes) / 2**20
    if GPU_NAME:
        import jax

        memory_statistics = jax.devices()[0].memory_stats()
        return (memory_statistics["peak_bytes_in_use"] - memory_statistics["bytes_in_use"]) / 2**20

    libc = ctypes.CDLL("libc.so.6")
    libc.malloc_trim(0)
    initial_megabytes = read_memory_megabytes("VmRSS")
    reset_peak_memory()
    run_step()
    return read_memory_megabytes("VmHWM") - initial_megabytes


def create_step_function(case, variant, scale):
    """Return a function that trains for one step, and returns its duration in seconds."""
    model, x, y = (case.hand_split if variant == HAND_SPLIT else case.build)(scale)
    if variant != PLAIN:
        accumshim.split_batches(model, MICRO_BATCH_SIZE * scale, **case.split_options)

    def run_step():
        start_time = time.perf_counter()
        model.train_on_batch(x, y)
        return time.perf_counter() - start_time

    return run_step


def measure_case(case_name, options):
    ctypes.CDLL("libc.so.6").mallopt(M_MMAP_THRESHOLD, 2**16)  # each freed tensor returns to the system
    case = CASES[case_name]
    split_variants = (SEGMENTS, HAND_SPLIT) if case.hand_split else (SEGMENTS,)
    step_functions, first_seconds, megabytes = {}, {}, {}
    for variant in (*split_variants, PLAIN):  # the largest comes last, because JAX cannot reset a GPU's peak
        run_step = step_functions[variant] = create_step_function(case, variant, options.scale)
        first_seconds[variant] = run_step()
        run_step()  # in eager execution, the checks repeat at steps 2 and 4
        megabytes[variant] = measure_peak_megabytes(run_step)

    rounds = [{variant: step() for variant, step in step_functions.items()} for _ in range(options.rounds)]
    for variant in split_variants:
        time_ratio = statistics.median(seconds[variant] / seconds[PLAIN] for seconds in rounds)
        print(
            f"{STACK_DESCRIPTION}, {case_name}, {variant}: {megabytes[variant]:.0f} MB for {megabytes[PLAIN]:.0f} MB, "
            f"{megabytes[PLAIN] / megabytes[variant]:.1f}x less memory, {time_ratio:.2f}x the time, "
            f"first step {first_seconds[variant] / first_seconds[PLAIN]:.1f}x",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the batch size and the micro-batch size")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if len(options.cases) == 1:
        measure_case(options.cases[0], options)
        return
    for case_name in options.cases:
        arguments = [case_name, "--scale", str(options.scale), "--rounds", str(options.rounds)]
        subprocess.run([sys.executable, __file__, *arguments], check=True)


if __name__ == "__main__":
    main()
