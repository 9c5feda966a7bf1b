"""Measures the peak memory of `fit` on batches of 256 with and without `split_batches`, then trains under a limit.

Each run is a separate process. Linux only: it reads /proc.
"""

import argparse
import json
import re
import resource
import subprocess
import sys
from pathlib import Path

from process_memory import read_memory_megabytes, reset_peak_memory

BATCH_SIZE = 256
NO_SPLITTING = 0  # The `micro_batch_size` that selects plain `fit`.
NO_LIMIT = 0
OUT_OF_MEMORY_PATTERN = re.compile("OOM|MemoryError|RESOURCE_EXHAUSTED|alloc")


def measure_peak_megabytes(model_name, micro_batch_size, limit_megabytes):
    """Train on one batch, and return the peak resident memory above that of the idle model."""
    import networks

    import accumshim

    model = networks.MODEL_BUILDERS[model_name]()
    model.compile("adam", loss=networks.compute_dice_loss if "unet" in model_name else "mse")
    if micro_batch_size != NO_SPLITTING:
        accumshim.split_batches(model, micro_batch_size)
    x, y = networks.create_data(model, BATCH_SIZE)

    # Start the framework's threads and load its libraries, so that their memory is not attributed to the model.
    model.fit(x[:2], y[:2], batch_size=1, verbose=0)
    idle_megabytes = read_memory_megabytes("VmRSS")
    reset_peak_memory()
    if limit_megabytes != NO_LIMIT:
        limit_bytes = int(read_memory_megabytes("VmData") + limit_megabytes) * 2**20
        resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))

    model.fit(x, y, batch_size=BATCH_SIZE, verbose=0)
    return read_memory_megabytes("VmHWM") - idle_megabytes


def measure_in_subprocess(model_name, micro_batch_size, limit_megabytes=NO_LIMIT):
    """Return the result of `measure_peak_megabytes`, or None if the process exceeds `limit_megabytes`."""
    arguments = ["--model", model_name, "--run", str(micro_batch_size), "--cap", str(limit_megabytes)]
    command = [sys.executable, __file__, *arguments]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, universal_newlines=True)
    if process.returncode == 0:
        return float(process.stdout.split()[-1])
    if limit_megabytes != NO_LIMIT and OUT_OF_MEMORY_PATTERN.search(process.stderr):
        return None
    raise RuntimeError(process.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="wide_convnet", help="unet and large_unet use the Dice loss, which needs gradient caching"
    )
    parser.add_argument("--sizes", nargs="+", type=int, default=[8, 32, 128], help="micro-batch sizes")
    parser.add_argument("--cap", type=int, default=1000, help="memory limit, in megabytes above the idle model")
    parser.add_argument("--json", help="write the peaks to this file")
    parser.add_argument("--run", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run is not None:
        print(measure_peak_megabytes(options.model, options.run, options.cap))
        return

    peaks_by_size = {size: measure_in_subprocess(options.model, size) for size in options.sizes}
    peaks_by_size[BATCH_SIZE] = measure_in_subprocess(options.model, NO_SPLITTING)
    for size, peak_megabytes in peaks_by_size.items():
        reduction = peaks_by_size[BATCH_SIZE] / peak_megabytes
        print(
            f"micro-batch size {size:4}: {peak_megabytes:6.0f} MB above the idle model, "
            f"{reduction:.1f}x less than the full batch"
        )

    for label, size in (("plain fit", NO_SPLITTING), ("micro-batch size 8", 8)):
        peak_megabytes = measure_in_subprocess(options.model, size, options.cap)
        outcome = "out of memory" if peak_megabytes is None else "succeeds"
        print(f"{label} with a limit of {options.cap} MB: {outcome}")

    if options.json:
        Path(options.json).write_text(json.dumps(peaks_by_size) + "\n")


if __name__ == "__main__":
    main()
