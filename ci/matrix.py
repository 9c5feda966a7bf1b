"""Runs the matrix in tox.ini. ci/test lists the commands."""

import functools
import platform
import re
import shutil
import sys

import assign_tests
from tox_runner import build_wheel, install_python, run_jobs, run_tox

USAGE = "usage: ci/test [all | full | coverage | sweep | -e NAME [-- ARGUMENTS]]"
QUICK_ENVIRONMENTS = ["tf222", "tf115", "lint", "unit"]  # tf222 is eager; tf115 has the graph and session backends
PORTABLE_ENVIRONMENTS = ("lint", "unit", "jax", "torch")  # the pinned TensorFlow builds are for x86-64 Linux
IS_X86_LINUX = (platform.system(), platform.machine()) == ("Linux", "x86_64")


def install_interpreters(environment_names):
    config = run_tox("config", "-e", ",".join(environment_names), "-k", "base_python", capture_output=True, check=True)
    for version in sorted(set(re.findall(r"python(\d\.\d+)", config.stdout))):
        install_python(version)


def list_environments():
    """Return those that tests are assigned to first, because they take longest."""
    names = run_tox("list", "-d", "--no-desc", capture_output=True, check=True).stdout.split()
    return assign_tests.MAIN_STACKS + [name for name in reversed(names) if name not in assign_tests.MAIN_STACKS]


def run_environments(scopes_by_name, **variables):
    """Run each environment with its TEST_SCOPE and with these further variables, and return the exit code."""
    names = [name for name in scopes_by_name if IS_X86_LINUX or name in PORTABLE_ENVIRONMENTS]
    install_interpreters(names)
    wheel_path = build_wheel()
    jobs_by_name = {}
    for name in names:
        environment = dict(variables, TEST_SCOPE=scopes_by_name[name])
        jobs_by_name[name] = functools.partial(run_tox, "run", "-e", name, "--installpkg", wheel_path, env=environment)
    return run_jobs(jobs_by_name, [name for name in scopes_by_name if name not in names])


def measure_coverage():
    if not IS_X86_LINUX:
        return "ci/test coverage needs every stack, and so x86-64 Linux."
    output_directory = assign_tests.COVERAGE_DIRECTORY
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir(parents=True)
    scopes_by_name = {name: "full" if name in assign_tests.MAIN_STACKS else "essential" for name in list_environments()}
    exit_code = run_environments(scopes_by_name, TEST_COVERAGE_DIRECTORY=str(output_directory))
    return exit_code or assign_tests.main()


def main(arguments):
    if arguments[:1] == ["-e"] and len(arguments) > 1:
        install_interpreters(arguments[1].split(","))
        return run_tox("run", *arguments).returncode
    if not arguments:
        return run_environments(dict.fromkeys(QUICK_ENVIRONMENTS, "essential"))
    if arguments == ["all"]:
        return run_environments(dict.fromkeys(list_environments(), "assigned"))
    if arguments == ["full"]:
        return run_environments(dict.fromkeys(list_environments(), "full"))
    if arguments == ["coverage"]:
        return measure_coverage()
    return USAGE


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
