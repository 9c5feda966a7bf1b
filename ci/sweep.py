"""Runs the suite on the releases between the pins of tox.ini. Names on the command line select some of them.

Together with the matrix, this covers each TensorFlow minor from 1.10 and each Keras from 2.2.0 to 2.3.1.
"""

import functools
import sys
import tempfile

from tox_runner import build_wheel, install_python, run_jobs, run_tox

RELEASES = {  # the Python version and the pinned requirements
    "tf1.10-keras2.2.1": ("3.6", ["tensorflow==1.10.1", "keras==2.2.1", "h5py<3"]),
    "tf1.10-keras2.2.2": ("3.6", ["tensorflow==1.10.1", "keras==2.2.2", "h5py<3"]),
    "tf1.11": ("3.6", ["tensorflow==1.11.0", "h5py<3", "numpy<1.17"]),
    "tf2.5": ("3.8", ["tensorflow-cpu==2.5.3", "keras-nightly==2.5.0.dev2021032900", "protobuf<3.21"]),
    "tf2.6": ("3.8", ["tensorflow-cpu==2.6.5", "protobuf<3.21"]),
    "tf2.7": ("3.8", ["tensorflow-cpu==2.7.4", "numpy<1.24"]),
    "tf2.8": ("3.10", ["tensorflow-cpu==2.8.4", "numpy<1.24"]),
    "tf2.9": ("3.10", ["tensorflow-cpu==2.9.3", "numpy<1.24"]),
    "tf2.12": ("3.10", ["tensorflow-cpu==2.12.1"]),
    "tf2.13": ("3.11", ["tensorflow-cpu==2.13.1"]),
    "tf2.14": ("3.11", ["tensorflow-cpu==2.14.1", "numpy<2"]),
    "tf2.17-keras3.5": ("3.11", ["tensorflow-cpu==2.17.1", "keras==3.5.0"]),
    "tf2.18-keras3.8": ("3.12", ["tensorflow-cpu==2.18.1", "keras==3.8.0"]),
    "tf2.19-keras3.10": ("3.12", ["tensorflow-cpu==2.19.1", "keras==3.10.0"]),
    "tf2.20-keras3.13": ("3.13", ["tensorflow-cpu==2.20.0", "keras==3.13.2", "protobuf<7", "numpy<2.6"]),
    "tf2.21-keras3.14": ("3.13", ["tensorflow-cpu==2.21.0", "keras==3.14.1", "numpy<2.6"]),
    "jax-keras3.6": ("3.11", ["jax==0.4.38", "keras==3.6.0"]),
}


def run_release(name, wheel_path, tox_arguments, **subprocess_options):
    python_version, requirements = RELEASES[name]
    framework = "jax" if name.startswith("jax") else "tensorflow"
    environment = {"SWEEP_PINS": "\n".join(requirements), "SWEEP_FRAMEWORK": framework}
    with tempfile.TemporaryDirectory() as work_directory:  # all environments together would fill a disk
        arguments = ["run", "-e", "sweep", "--workdir", work_directory, "--installpkg", wheel_path]
        arguments += ["-x", f"testenv:sweep.base_python=python{python_version}", *tox_arguments]
        return run_tox(*arguments, env=environment, **subprocess_options)


def main(arguments):
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    names = arguments[:separator_index] or list(RELEASES)
    tox_arguments = arguments[separator_index:]
    for name in names:
        python_version, _ = RELEASES[name]
        install_python(python_version)
    wheel_path = build_wheel()
    return run_jobs({name: functools.partial(run_release, name, wheel_path, tox_arguments) for name in names})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
