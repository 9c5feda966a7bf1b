"""The Keras package under test and its capabilities, determined without accumshim.

Where two packages are installed, TEST_KERAS (keras, tf.keras or tf_keras) selects one. accumshim does not read that
variable: it has to detect the package from the imports in this module.
"""

import functools
import importlib
import importlib.util
import os
import re
import subprocess
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=2")

_SUBPROCESS_TIMEOUT_SECONDS = 300


def parse_release(version):
    """Return the major and minor numbers of a version string."""
    major, minor = re.match(r"(\d+)\.(\d+)", version).groups()
    return int(major), int(minor)


def _select_package():
    if os.environ.get("TEST_KERAS"):
        return os.environ["TEST_KERAS"]
    return "keras" if importlib.util.find_spec("keras") else "tf.keras"


def _import_keras(package):
    if package == "tf.keras":
        return importlib.import_module("tensorflow").keras
    return importlib.import_module(package)


def _create_virtual_cpus(device_count):
    config = tf.config.experimental
    physical_cpu = config.list_physical_devices("CPU")[0]
    config.set_virtual_device_configuration(physical_cpu, [config.VirtualDeviceConfiguration()] * device_count)


PACKAGE = _select_package()
keras = _import_keras(PACKAGE)
FRAMEWORK = keras.backend.backend()
if FRAMEWORK == "tensorflow":
    tf = importlib.import_module("tensorflow")
    v1 = getattr(tf.compat, "v1", tf)
    TF_VERSION = parse_release(tf.__version__)
else:
    tf = None
    v1 = None
    TF_VERSION = (99, 0)  # JAX and torch satisfy every minimum TensorFlow version.

KERAS_VERSION = parse_release(keras.__version__) if PACKAGE == "keras" else TF_VERSION
IS_STANDALONE = PACKAGE == "keras" and KERAS_VERSION < (2, 4)
IS_KERAS3 = PACKAGE == "keras" and KERAS_VERSION >= (3, 0)
if PACKAGE == "keras" and (2, 4) <= KERAS_VERSION < (3, 0):  # These releases are the same code as tf.keras.
    PACKAGE = "tf.keras"
    keras = tf.keras
    KERAS_VERSION = TF_VERSION

IS_GRAPH_OPTIMIZER = IS_STANDALONE or TF_VERSION < (1, 14)  # Optimizers have only `get_updates`.
IS_OPTIMIZER_V3 = not IS_KERAS3 and TF_VERSION >= (2, 11)
IS_OPTIMIZER_V2 = not (IS_GRAPH_OPTIMIZER or IS_OPTIMIZER_V3 or IS_KERAS3)
IS_EAGER = not IS_STANDALONE and TF_VERSION >= (2, 0)
HAS_TRAIN_STEP = not IS_STANDALONE and TF_VERSION >= (2, 2)
LEARNING_RATE_NAME = "lr" if IS_GRAPH_OPTIMIZER else "learning_rate"

# Early Keras 3 does not divide the loss by the number of replicas, so its `fit` is incorrect even without accumshim.
_OMITS_REPLICA_SCALING = IS_KERAS3 and KERAS_VERSION < (3, 8)
HAS_DISTRIBUTED_FIT = bool(tf) and IS_EAGER and not _OMITS_REPLICA_SCALING

# Whether a loss divides by the number of unmasked elements. Keras 2.3 and tf.keras 1.14 to 2.10 count all elements.
MASK_DIVIDES_LOSS = KERAS_VERSION < (2, 3) if IS_STANDALONE else not (1, 14) <= TF_VERSION < (2, 11)

if tf and TF_VERSION >= (2, 0):
    _create_virtual_cpus(2)


def requires_feature(condition, feature):
    """Return a mark that skips the test unless `condition` is true. `feature` names what the framework lacks."""
    return pytest.mark.skipif(not condition, reason="this framework has no " + feature)


def requires_behavior(condition, behavior):
    """Return a mark that limits the test to the few frameworks that behave as the clause `behavior` describes."""
    return pytest.mark.skipif(not condition, reason="only for frameworks where " + behavior)


def requires_package(name):
    """Return a mark that skips the test unless the package `name` is installed."""
    return pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"{name} is not installed on this stack")


@functools.lru_cache(maxsize=None)
def get_mirrored_strategy():
    """Return the strategy that all tests share. Two strategies in one process would use the same collective keys."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def run_on_replicas(strategy, function):
    run = getattr(strategy, "run", None) or strategy.experimental_run_v2  # Renamed in TF 2.2.
    return run(function)


def to_numpy(variable):
    return variable.numpy() if IS_KERAS3 else keras.backend.get_value(variable)


def run_python(*arguments, **options):
    """Run a new interpreter that can import the test helpers, and return its stdout and stderr as one string.

    `options` are passed to `subprocess.run`, except that `env` extends the current environment.
    """
    import_paths = [os.path.dirname(__file__)]
    if os.environ.get("PYTHONPATH"):
        import_paths.append(os.environ["PYTHONPATH"])
    extra_environment = options.pop("env", {})
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join(import_paths), **extra_environment)
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        universal_newlines=True,
        timeout=_SUBPROCESS_TIMEOUT_SECONDS,
        **options,
    )
    assert process.returncode == 0, process.stdout
    return process.stdout
