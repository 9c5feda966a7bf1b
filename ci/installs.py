"""Installs accumshim from a wheel, an sdist and a git URL with this environment's pip, and runs its self-check."""

import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent


def run_python(working_directory, *arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, cwd=str(working_directory), universal_newlines=True)


def list_other_packages(working_directory):
    requirements = run_python(working_directory, "-m", "pip", "freeze").splitlines()
    return [requirement for requirement in requirements if not requirement.startswith(("accumshim", "psutil"))]


def check_installations(directory):
    """`directory` is outside the repository, so that Python does not import the source tree."""
    subprocess.check_call(["uv", "build", "--quiet", "--out-dir", str(directory), str(REPOSITORY)])
    expected_packages = list_other_packages(directory)
    for source in [next(directory.glob("*.whl")), next(directory.glob("*.tar.gz")), "git+" + REPOSITORY.as_uri()]:
        run_python(directory, "-m", "pip", "install", "--quiet", source)
        print(source)
        print(run_python(directory, "-m", "accumshim"))
        assert list_other_packages(directory) == expected_packages, "the installation changed another package"
        run_python(directory, "-m", "pip", "uninstall", "--quiet", "--yes", "accumshim")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        check_installations(Path(temporary_directory))
