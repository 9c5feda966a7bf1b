"""Reads the memory usage of the current process from /proc. Linux only."""

import re
from pathlib import Path


def read_memory_megabytes(field):
    """Return a `field` of /proc/self/status: VmRSS (resident), VmHWM (peak resident) or VmData (data segment)."""
    status = Path("/proc/self/status").read_text()
    kilobytes = int(re.search(rf"{field}:\s+(\d+) kB", status).group(1))
    return kilobytes / 1024


def reset_peak_memory():
    """Reset VmHWM to the current resident set size."""
    Path("/proc/self/clear_refs").write_text("5")
