"""Detects the installed Keras packages, their capabilities, and the backend that supports an optimizer.

This is the only module that reads a version or `sys.modules`, or selects a backend. Other modules test the named
properties of `Keras` instead of comparing versions.
"""

import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import FrozenSet, List, NamedTuple, Optional, Tuple

from packaging.version import Version

Release = Tuple[int, ...]  # (major, minor), or () for a package that is not installed

# Optimizer generations. Each has a different interface to the training loop, and therefore a separate adapter.
GRAPH = "graph"  # standalone Keras 2.2 and 2.3, tf.keras up to 1.13
OPTIMIZER_V2 = "optimizer_v2"  # tf.keras 1.14 to 2.10, and `legacy.*` after that
OPTIMIZER_V3 = "optimizer_v3"  # tf.keras 2.11 to 2.15, and tf-keras
KERAS3 = "keras3"
TF_TRAIN = "tf_train"

_GENERATIONS_BY_BASE_CLASS_NAME = {
    "Optimizer": GRAPH,
    "OptimizerV2": OPTIMIZER_V2,
    "_BaseOptimizer": OPTIMIZER_V3,
    "BaseOptimizer": KERAS3,
}

_MIN_TENSORFLOW_RELEASE = (1, 10)
_MIN_KERAS_RELEASE = (2, 2)
_MAX_PYTHON_FOR_TENSORFLOW = (3, 14)
_SUPPORTED_FRAMEWORKS = ("tensorflow", "jax", "torch")

# For each top-level package, a regular expression for the names of the distributions that install it.
_DISTRIBUTION_PATTERNS = {
    "tensorflow": r"(intel_)?(tensorflow|tf_nightly)(_(cpu|gpu|macos|intel|rocm|aarch64|cpu_aws))?",
    "keras": r"keras(_nightly)?",
    "tf_keras": r"tf_keras(_nightly)?",
}

# Pickles of format 1 refer to the class `Keras` by the former name of this module.
sys.modules.setdefault("accumshim.detect", sys.modules[__name__])
# Pickles of formats 2 and 3 may list these two classes among their custom objects, which loading never looks up.
_former_presets_module = ModuleType("accumshim.updaters.tf_train_presets")
vars(_former_presets_module).update(PresetOptimizer=object, _AMSGrad=object)
sys.modules.setdefault(_former_presets_module.__name__, _former_presets_module)


class UnsupportedFrameworkError(ImportError):
    """No framework that accumshim supports is installed."""


class Keras(NamedTuple):
    """One Keras package and its capabilities. Pickles store the class name and the order of the fields."""

    package: str  # "keras", "tf.keras" or "tf_keras"
    version: str  # for tf.keras, the version of TensorFlow
    tensorflow: Optional[str]  # the version of TensorFlow, if it is installed

    @property
    def module(self) -> ModuleType:
        """The top-level module. Reading this property imports it."""
        if self.package == "tf.keras":
            tf_keras_module: ModuleType = importlib.import_module("tensorflow").keras
            return tf_keras_module
        return importlib.import_module(self.package)

    @property
    def is_standalone(self) -> bool:
        """True for the multi-backend `keras` package before 2.4."""
        return self.package == "keras" and _parse_release(self.version) < (2, 4)

    @property
    def generation(self) -> str:
        """The generation of `optimizers.Adam`."""
        release = _parse_release(self.version)
        if self.is_standalone or release < (1, 14):
            return GRAPH
        if release < (2, 11):
            return OPTIMIZER_V2
        return KERAS3 if self.package == "keras" else OPTIMIZER_V3

    @property
    def framework(self) -> str:
        """The name of the tensor library, such as "jax". Reading this property imports Keras."""
        return str(self.module.backend.backend())

    @property
    def optimizer_wrapper_classes(self) -> List[type]:
        """The classes in which `compile` may wrap an optimizer."""
        optimizers = self.module.optimizers
        mixed_precision = getattr(self.module, "mixed_precision", None)
        namespaces = (optimizers, mixed_precision, getattr(mixed_precision, "experimental", None))
        classes = [getattr(namespace, "LossScaleOptimizer", None) for namespace in namespaces]
        classes.append(inspect.unwrap(optimizers.get).__globals__.get("TFOptimizer"))  # tf.keras does not export it
        return [cls for cls in classes if cls is not None]

    @property
    def clips_outside_apply(self) -> bool:
        """True if OptimizerV2 lacks `global_clipnorm`, and clips where gradients are computed or not at all."""
        return _parse_release(self.tensorflow) < (2, 4)

    @property
    def can_skip_all_reduce(self) -> bool:
        """True if `apply_gradients` accepts gradients that are already summed across replicas."""
        return _parse_release(self.tensorflow) >= (2, 2)

    @property
    def restores_sums_per_worker(self) -> bool:
        """True if a restored sum is divided by the replica count of one worker instead of that of all workers."""
        return _parse_release(self.tensorflow) in ((2, 2), (2, 3))

    @property
    def has_train_step(self) -> bool:
        """True if models have `train_step` and `make_train_function`."""
        return not self.is_standalone and _parse_release(self.version) >= (2, 2)

    @property
    def fit_reloads_train_function(self) -> bool:
        """True if `fit` reads `model.train_function` for each batch, so that a callback can replace it."""
        return not self.is_standalone and _parse_release(self.version) >= (2, 4)

    @property
    def runs_on_nnx(self) -> bool:
        """True if Keras 3 is in Flax NNX mode."""
        if self.generation != KERAS3:
            return False
        is_nnx_enabled = getattr(self.module.config, "is_nnx_enabled", None)
        return is_nnx_enabled is not None and bool(is_nnx_enabled())

    @property
    def has_mask_table(self) -> bool:
        """True if a mask may be stored in a global table instead of an attribute of its tensor."""
        return self.generation == KERAS3 and _parse_release(self.version) >= (3, 6)

    @property
    def loss_divides_by_mask(self) -> bool:
        """True if the loss divides by the count of unmasked elements in the model's output."""
        return not self.is_standalone and _parse_release(self.version) >= (2, 11)

    @property
    def loss_counts_nonzero_weights(self) -> bool:
        """True if the loss divides by the count of unmasked elements and by that of non-zero sample weights."""
        first_release_without = (2, 3) if self.is_standalone else (1, 11)
        return _parse_release(self.version) < first_release_without

    @property
    def loss_functions_sum_weights(self) -> bool:
        """True if a loss function, unlike a `Loss` object, divides by the sum of the unmasked sample weights."""
        return (1, 11) <= _parse_release(self.version) < (1, 14)

    @property
    def graph_model_class(self) -> Optional[type]:
        """The model class that trains in a TF1 graph, or None on Keras 3."""
        model_class: type = self.module.Model
        if self.generation == KERAS3:
            return None
        if self.has_train_step:
            # From TF 2.2 on, Keras substitutes this class as a model's base class. Its package varies by release.
            model_class = importlib.import_module(model_class.__module__ + "_v1").Model
        return model_class

    @property
    def eager_training_module(self) -> Optional[ModuleType]:
        """The private module with which tf.keras trains eagerly before TF 2.2, or None on other releases."""
        if self.is_standalone or self.has_train_step:
            return None
        training_eager: ModuleType = inspect.unwrap(self.module.Model.train_on_batch).__globals__["training_eager"]
        return training_eager

    @property
    def sums_activity_losses(self) -> bool:
        """True if an activity regularizer is summed over the batch instead of averaged."""
        if self.is_standalone:
            return True
        return self.generation == KERAS3 and _parse_release(self.version) < (3, 14)


class Installation(NamedTuple):
    """Everything that the selection of a Keras package depends on. The first three fields are versions."""

    tensorflow: Optional[str] = None
    keras: Optional[str] = None
    tf_keras: Optional[str] = None
    imported_packages: FrozenSet[str] = frozenset()
    use_legacy_keras: bool = False  # TF_USE_LEGACY_KERAS
    python_release: Release = tuple(sys.version_info[:2])

    def list_keras_packages(self) -> List[Keras]:
        """Return the distinct installed Keras packages, starting with the one that the user most likely intends."""
        tensorflow_release = _parse_release(self.tensorflow)
        keras_release = _parse_release(self.keras)
        has_keras3 = keras_release >= (3, 0)
        has_standalone_keras = keras_release < (2, 4) and bool(tensorflow_release)
        is_tf_keras_an_alias = tensorflow_release >= (2, 16) or (has_keras3 and tensorflow_release >= (2, 6))

        packages = []
        if self.keras and (has_keras3 or has_standalone_keras):
            packages.append(Keras("keras", self.keras, self.tensorflow))
        if self.tensorflow and not is_tf_keras_an_alias:
            packages.append(Keras("tf.keras", self.tensorflow, self.tensorflow))
        if self.tf_keras and tensorflow_release:
            packages.append(Keras("tf_keras", self.tf_keras, self.tensorflow))
        return sorted(packages, key=self._get_priority)

    def select_keras(self) -> Keras:
        """Return the Keras package that the user most likely intends.

        Raises:
            UnsupportedFrameworkError: If there is none, or if it is too old.
        """
        packages = self.list_keras_packages()
        if packages:
            return validate_keras(packages[0])
        versions = [f"{name} {getattr(self, name)}" for name in _DISTRIBUTION_PATTERNS if getattr(self, name)]
        description = " and ".join(versions) or "neither"
        raise UnsupportedFrameworkError(
            f"accumshim needs TensorFlow with its Keras, or Keras 3, and found {description}. "
            + _get_installation_hint(self.python_release)
        )

    def _get_priority(self, keras: Keras) -> int:
        """Return the sort key of a package. The lowest is selected."""
        # With this order, a wrong selection raises in `compile`. With the reverse order, Keras 2.3 would accept a
        # tf.keras optimizer and work only in part.
        if keras.package == "tf_keras":
            is_requested = self.use_legacy_keras or "tf_keras" in self.imported_packages
            return 0 if is_requested else 4
        if keras.package == "tf.keras":
            return 2
        imports_only_tensorflow = "tensorflow" in self.imported_packages and "keras" not in self.imported_packages
        return 3 if imports_only_tensorflow else 1


class BackendSelection(NamedTuple):
    """The Keras package and the generation of an optimizer, which determine its adapters and its updater."""

    keras: Keras
    generation: str


class Detection(NamedTuple):
    """The result of `detect`.

    Attributes:
        backend: "graph", "session" or "eager".
        keras: "keras", "tf.keras" or "tf_keras".
        keras_version: The version of that package. For tf.keras, it is the version of TensorFlow.
        tensorflow_version: The version of TensorFlow, or None if it is not installed.
    """

    backend: str
    keras: str
    keras_version: str
    tensorflow_version: Optional[str]


def detect() -> Detection:
    """Report the Keras package and the backend that a new `AdamAccumulate` would use.

    The result depends on which packages are imported and on whether eager execution is enabled.

    Returns:
        A named tuple of `backend`, `keras`, `keras_version` and `tensorflow_version`.

    Raises:
        UnsupportedFrameworkError: If no supported Keras is installed. This is a subclass of `ImportError`.
    """
    keras = get_default_keras()
    if select_backend_for_new_optimizer(keras).generation == GRAPH:
        backend = "graph"
    elif is_eager_enabled(keras):
        backend = "eager"
    else:
        backend = "session"
    return Detection(backend, keras.package, keras.version, keras.tensorflow)


def select_backend(optimizer: object) -> BackendSelection:
    """Select the backend for an existing optimizer. A tf.train optimizer is paired with the default Keras."""
    keras = get_keras_of_class(type(optimizer)) or get_default_keras()
    return BackendSelection(keras, str(get_generation(optimizer)))


def select_backend_for_new_optimizer(keras: Keras, use_legacy_optimizer: bool = False) -> BackendSelection:
    """Select the default generation of `keras`, or a substitute if that cannot run in the current execution mode.

    Args:
        keras: The package for which the optimizer is created.
        use_legacy_optimizer: True to select OptimizerV2 on the releases that provide it as `optimizers.legacy`.
    """
    is_eager = is_eager_enabled(keras)
    if keras.generation == GRAPH:
        generation = TF_TRAIN if is_eager and not keras.is_standalone else GRAPH
    elif keras.generation == KERAS3:
        generation = KERAS3 if is_eager else TF_TRAIN
    else:
        generation = keras.generation if is_eager and not use_legacy_optimizer else OPTIMIZER_V2
    return BackendSelection(keras, generation)


def validate_keras(keras: Keras, framework: Optional[str] = None) -> Keras:
    """Return `keras` if accumshim supports it.

    Args:
        keras: The package to validate.
        framework: The name of its tensor library, or None to skip that check.

    Raises:
        UnsupportedFrameworkError: If Keras or TensorFlow is too old, or `framework` is not supported.
    """
    if keras.is_standalone and _parse_release(keras.version) < _MIN_KERAS_RELEASE:
        raise UnsupportedFrameworkError(
            f'accumshim found Keras {keras.version}, and needs 2.2.0 or later. Run `pip install "keras>=2.2,<2.4"`.'
        )
    if keras.generation != KERAS3 and _parse_release(keras.tensorflow) < _MIN_TENSORFLOW_RELEASE:
        raise UnsupportedFrameworkError(
            f"accumshim found TensorFlow {keras.tensorflow}, and needs 1.10 or later. Run `pip install -U tensorflow`."
        )
    if framework is not None and framework not in _SUPPORTED_FRAMEWORKS:
        raise UnsupportedFrameworkError(
            f"accumshim found Keras {keras.version} on {framework}, which it does not support. "
            "Set KERAS_BACKEND=tensorflow."
        )
    return keras


def inspect_installation() -> Installation:
    """Read the installed versions, the imported packages and the environment."""
    return Installation(
        tensorflow=_get_installed_version("tensorflow"),
        keras=_get_installed_version("keras"),
        tf_keras=_get_installed_version("tf_keras"),
        imported_packages=frozenset(name for name in _DISTRIBUTION_PATTERNS if name in sys.modules),
        use_legacy_keras=os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"),
    )


def get_installed_keras(package: str) -> Optional[Keras]:
    """Return the package named "keras", "tf.keras" or "tf_keras", or None if it is not installed."""
    for keras in inspect_installation().list_keras_packages():
        if keras.package == package:
            return keras
    return None


def get_imported_keras() -> List[Keras]:
    """Return the Keras packages that are already imported."""
    if not any(name in sys.modules for name in _DISTRIBUTION_PATTERNS):
        return []
    return [keras for keras in inspect_installation().list_keras_packages() if _is_imported(keras)]


def get_default_keras() -> Keras:
    """Return the Keras package that the user's imports indicate.

    Raises:
        UnsupportedFrameworkError: If no supported Keras is installed.
    """
    installation = inspect_installation()
    is_keras_initialized = hasattr(sys.modules.get("keras"), "backend")
    if installation.keras and is_keras_initialized:
        # The framework is validated first, because Keras on Theano may be installed without TensorFlow.
        tensorflow_version = installation.tensorflow or _format_release(_MIN_TENSORFLOW_RELEASE)
        keras = Keras("keras", installation.keras, tensorflow_version)
        validate_keras(keras, keras.framework)
    return installation.select_keras()


def is_eager_enabled(keras: Keras) -> bool:
    """Return False if TensorFlow builds graphs for a session: TF 1.x by default, and TF2 without eager execution."""
    if "tensorflow" not in sys.modules:
        return keras.generation == KERAS3 or _parse_release(keras.tensorflow) >= (2, 0)
    return not is_in_session_graph()


def is_in_session_graph() -> bool:
    """Return whether new TensorFlow ops are built for a session, as opposed to eagerly or for a `tf.function`."""
    import tensorflow as tf
    from tensorflow.python.framework import ops

    # This function is public only from TF 2.1 on. It is absent before TF 1.13, which has no `tf.function` either.
    is_eager_outside_functions = getattr(ops, "executing_eagerly_outside_functions", tf.executing_eagerly)
    return not is_eager_outside_functions()


def is_standalone_file_version(keras_version: str) -> bool:
    """Return whether standalone Keras saved a file that records `keras_version`."""
    if not keras_version or keras_version.endswith("-tf"):  # tf.keras records "2.2.4-tf" up to TF 2.2
        return False
    return _parse_release(keras_version) < (2, 4)


def is_tensorflow_module(module_name: str) -> bool:
    """Return whether a module is part of TensorFlow."""
    return module_name.split(".")[0] in ("tensorflow", "tensorflow_core")


@functools.lru_cache(maxsize=None)
def is_keras_module(module_name: str) -> bool:
    """Return whether a module is part of a Keras package. A user's module may have "keras" in its name."""
    package, *subpackages = module_name.split(".")
    if is_tensorflow_module(package):
        return subpackages[:2] == ["python", "keras"]
    return package in ("keras", "tf_keras")


def get_keras_of_module(module_name: str) -> Optional[Keras]:
    """Return the Keras package that contains a module, or None if there is none."""
    if not is_keras_module(module_name):
        return None
    package = "tf.keras" if is_tensorflow_module(module_name) else module_name.split(".")[0]
    keras_by_package = {keras.package: keras for keras in inspect_installation().list_keras_packages()}
    # From TF 2.6 to 2.15, the code of tf.keras is in the `keras` package.
    return keras_by_package.get(package) or keras_by_package.get("tf.keras")


def get_keras_of_class(cls: type) -> Optional[Keras]:
    """Return the Keras package that defines `cls` or one of its bases, or None if there is none.

    Raises:
        UnsupportedFrameworkError: If accumshim does not support that package.
    """
    for base in cls.__mro__:
        keras = get_keras_of_module(base.__module__)
        if keras is not None:
            return validate_keras(keras, keras.framework)
    return None


def get_generation(optimizer: object) -> Optional[str]:
    """Return the generation of an optimizer, or None for any other object."""
    cls: type = type(optimizer)
    return _get_generation_of_class(cls)


@functools.lru_cache(maxsize=256)
def _get_generation_of_class(cls: type) -> Optional[str]:
    # The search starts at the root class, because later generations also have a subclass named `Optimizer`.
    for base in reversed(cls.__mro__):
        if _is_tf_train_base_class(base):
            return TF_TRAIN
        if is_keras_module(base.__module__) and base.__name__ in _GENERATIONS_BY_BASE_CLASS_NAME:
            return _GENERATIONS_BY_BASE_CLASS_NAME[base.__name__]
    return None


def _is_tf_train_base_class(cls: type) -> bool:
    if cls.__name__ != "Optimizer":
        return False
    package, _, submodule_name = cls.__module__.partition(".")
    return is_tensorflow_module(package) and submodule_name == "python.training.optimizer"


@functools.lru_cache(maxsize=None)
def _parse_release(version: Optional[str]) -> Release:
    """Return the major and minor version, so that a release candidate or a nightly build counts as its release."""
    # Suffixes follow no standard ("2.2.4-tf", "1.13.0-rc1-12-gabc"), so only the leading numbers are parsed.
    match = re.match(r"\d+(\.\d+)*", version or "")
    if match is None:
        return ()
    return Version(match.group()).release[:2]


def _format_release(release: Release) -> str:
    return ".".join(str(number) for number in release)


def _get_installation_hint(python_release: Release) -> str:
    if python_release <= _MAX_PYTHON_FOR_TENSORFLOW:
        return "Install them with `pip install tensorflow`."
    max_python = _format_release(_MAX_PYTHON_FOR_TENSORFLOW)
    return (
        f"TensorFlow needs Python {max_python} or earlier, but this is Python {_format_release(python_release)}. Run "
        f"`pip install tensorflow` on Python {max_python}. In a clone of accumshim, `ci/test -e digits` downloads that "
        "interpreter and runs an example."
    )


def _get_installed_version(package: str) -> Optional[str]:
    version = getattr(sys.modules.get(package), "__version__", None)
    if version:
        return str(version)
    spec = importlib.util.find_spec(package)
    if spec is None or not (spec.origin or "").endswith(".py"):
        return None

    # Importing a framework takes seconds, and Python 3.6 has no importlib.metadata, so read the directory names.
    site_directory = Path(str(spec.origin)).parent.parent
    pattern = _DISTRIBUTION_PATTERNS[package] + r"-(?P<version>\d[^-]*?)(-py.*)?\.(dist|egg)-info"
    metadata_pattern = re.compile(pattern, re.IGNORECASE)
    for name in sorted(os.listdir(str(site_directory))):
        match = metadata_pattern.fullmatch(name)
        if match:
            return match.group("version")
    return str(importlib.import_module(package).__version__)  # a build from source has no metadata


def _is_imported(keras: Keras) -> bool:
    module_name = "tensorflow" if keras.package == "tf.keras" else keras.package
    return module_name in sys.modules
