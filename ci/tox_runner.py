"""Runs tox environments in parallel, on interpreters from conda-forge where the machine has none."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import conda_forge

TOOLS_DIRECTORY = Path(sys.prefix)
UV_PATH = TOOLS_DIRECTORY / "bin" / "uv"
MAX_PARALLEL_JOBS = 4

ENVIRONMENT = dict(os.environ, UV_PYTHON_DOWNLOADS="never")
ENVIRONMENT["PATH"] = f"{TOOLS_DIRECTORY / 'bin'}{os.pathsep}{os.environ['PATH']}"
# uv ignores pip's setting, and a machine may offer a CPU build of torch in a local directory of wheels.
if "PIP_FIND_LINKS" in os.environ:
    ENVIRONMENT.setdefault("UV_FIND_LINKS", ",".join(os.environ["PIP_FIND_LINKS"].split()))


class JobResult(NamedTuple):
    exit_code: int
    summary: str


def run_tox(*arguments, env=None, **subprocess_options):
    command = [TOOLS_DIRECTORY / "bin" / "tox", *arguments]
    return subprocess.run(command, text=True, env={**ENVIRONMENT, **(env or {})}, **subprocess_options)


def install_python(version):
    """Put this interpreter on the PATH that tox gets, and fetch it if the machine has none."""
    prefix = TOOLS_DIRECTORY / "python" / version
    if str(prefix) not in ENVIRONMENT["PATH"]:
        ENVIRONMENT["PATH"] += f"{os.pathsep}{prefix / 'bin'}"
    search = subprocess.run([UV_PATH, "python", "find", "--no-project", version], env=ENVIRONMENT, capture_output=True)
    if search.returncode:
        conda_forge.install_packages(prefix, [f"python {version}.*"])


def build_wheel():
    """Build it once for all environments, which would otherwise build in the same directory at the same time."""
    output_directory = TOOLS_DIRECTORY / "wheel"
    command = [UV_PATH, "build", "--quiet", "--clear", "--python", sys.executable, "--out-dir", output_directory]
    subprocess.run(command, env=ENVIRONMENT, check=True)
    return next(output_directory.glob("*.whl"))


def run_job(name, job):
    start_time = time.monotonic()
    process = job(stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    seconds = time.monotonic() - start_time
    pytest_summaries = re.findall(r"^(\d+ (?:passed|failed).*?) in [\d.]+s", process.stdout, re.MULTILINE)
    test_counts = " | ".join(re.sub(r", \d+ (warnings?|deselected)", "", summary) for summary in pytest_summaries)
    status = "FAILED" if process.returncode else "ok"
    summary = f"{name:24} {status:8} {seconds:4.0f} s  {test_counts}"
    if process.returncode:
        print(process.stdout)
    print(summary, flush=True)
    return JobResult(process.returncode, summary)


def run_jobs(jobs_by_name, unavailable_names=()):
    """Run the jobs, print a table and return the exit code.

    Args:
        jobs_by_name: Functions that run tox with the given options of `subprocess.run`.
        unavailable_names: The environments that cannot run on this platform.
    """
    with ThreadPoolExecutor(min(os.cpu_count(), MAX_PARALLEL_JOBS)) as executor:
        results = list(executor.map(run_job, jobs_by_name, jobs_by_name.values()))
    table = "\n".join(result.summary for result in results)
    print(f"\n{table}")
    for name in unavailable_names:
        print(f"{name:24} not run: no wheels for this platform")
    passed_count = sum(map(int, re.findall(r"(\d+) passed", table)))
    failed_count = sum(map(int, re.findall(r"(\d+) failed", table)))
    print(f"{passed_count} passed, {failed_count} failed")
    return int(any(result.exit_code for result in results))
