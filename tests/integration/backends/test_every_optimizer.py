"""Every exported optimizer class, wrapped and with non-default options, equals the built-in one on mean gradients."""

import contextlib
import functools
import inspect
import itertools

import loops
import numpy as np
import pytest
from loops import SparseGradient, compute_mean_gradients
from reference import assert_close
from stack import (
    FRAMEWORK,
    IS_EAGER,
    IS_GRAPH_OPTIMIZER,
    IS_KERAS3,
    IS_STANDALONE,
    KERAS_VERSION,
    TF_VERSION,
    keras,
    requires_feature,
    tf,
    v1,
)

from accumshim import accumulate

ACCUMULATION_STEPS = 2

# Base classes and wrappers. The wrappers have separate tests.
EXCLUDED_CLASS_NAMES = ("Optimizer", "OptimizerV2", "TFOptimizer", "MultiOptimizer", "OptimizerMap")
CLIP_OPTIONS = ("clipvalue", "clipnorm", "global_clipnorm")
NON_ARITHMETIC_OPTIONS = {"name", "jit_compile", "is_legacy_optimizer", "gradient_accumulation_steps", "mesh"}

# Values for the options whose default is None or zero. Any other number is scaled, and a boolean is negated.
OPTION_VALUES = {
    "learning_rate": 0.05,
    "lr": 0.05,
    "epsilon": 0.01,
    "ema_overwrite_frequency": 2,
    "clipvalue": 0.4,
    "clipnorm": 0.8,
    "global_clipnorm": 1.0,
    "warmup_steps": 2,
}
if not tf:  # The built-in optimizers cannot unscale a sparse gradient.
    OPTION_VALUES["loss_scale_factor"] = 4.0

RANDOM_STATE = np.random.RandomState(0)


def create_random_arrays(shapes):
    return [RANDOM_STATE.normal(size=shape).astype("float32") for shape in shapes]


# A kernel, a bias and an embedding table.
INITIAL_WEIGHTS = create_random_arrays([(3, 2), (2,), (7, 2)])
# One line per micro-batch. Every cycle has 3 distinct ids, because the built-in Nadam's results change on retracing.
EMBEDDING_IDS = np.array([[0, 0, 1], [1, 2, 2], [4, 4, 4], [0, 4, 3], [1, 1, 5], [5, 5, 0]])
# Per micro-batch, the gradients of the kernel, the bias and the gathered embedding rows.
MICRO_BATCH_GRADIENTS = [create_random_arrays([(3, 2), (2,), (3, 2)]) for _ in EMBEDDING_IDS]


def is_concrete_optimizer_class(exported_name, value):
    if not inspect.isclass(value) or not hasattr(value, "get_config"):
        return False
    if "LossScale" in exported_name or "Warning" in value.__name__:
        return False
    return value.__name__ not in EXCLUDED_CLASS_NAMES


def find_optimizer_classes():
    """Return the optimizer classes by name, such as "Adam" or "legacy.Adam", without aliases."""
    modules = [
        ("", keras.optimizers),
        ("experimental.", getattr(keras.optimizers, "experimental", None)),
        ("legacy.", getattr(keras.optimizers, "legacy", None)),
    ]
    names_by_class = {}
    for prefix, module in modules:
        for exported_name in dir(module):
            value = getattr(module, exported_name)
            if is_concrete_optimizer_class(exported_name, value):
                names_by_class.setdefault(value, prefix + value.__name__)
    return {name: optimizer_class for optimizer_class, name in names_by_class.items()}


OPTIMIZER_CLASSES = find_optimizer_classes()


def get_default_options(optimizer_class):
    """Return the defaults from the constructor's signature, plus the inherited ones from the config."""
    if TF_VERSION == (1, 14) and optimizer_class.__name__ == "Ftrl":  # Its `get_config` raises.
        defaults = {"learning_rate": 0.01}
    else:
        defaults = dict(optimizer_class(0.01).get_config())
    for name, parameter in inspect.signature(optimizer_class.__init__).parameters.items():
        if parameter.default is not parameter.empty:
            defaults[name] = parameter.default
    defaults.update(clipvalue=None, clipnorm=None)
    return defaults


def create_non_default_options(optimizer_class):
    options = {}
    for name, default in get_default_options(optimizer_class).items():
        if name in NON_ARITHMETIC_OPTIONS:
            continue
        if name in OPTION_VALUES:
            options[name] = OPTION_VALUES[name]
        elif isinstance(default, bool):
            options[name] = not default
        elif isinstance(default, int) and default:
            options[name] = default - 1
        elif isinstance(default, (float, int)):
            options[name] = 0.7 * default if default else 0.3
        elif default is None and name == "weight_decay":
            options[name] = 0.3

    if IS_GRAPH_OPTIMIZER:
        return options
    if TF_VERSION < (2, 4):
        # `apply_gradients` does not clip in these releases. test_once_per_update.py tests clipping under `fit`.
        return {name: value for name, value in options.items() if name not in CLIP_OPTIONS}
    options["global_clipnorm"] = OPTION_VALUES["global_clipnorm"]
    return options


def create_option_sets(optimizer_class):
    """Return the constructor options to test.

    The first set has only the learning rate, and the second has all numeric options. Each later set adds the next
    boolean option and the next clipping option to the second.
    """
    options = create_non_default_options(optimizer_class)
    boolean_options = [{name: value} for name, value in options.items() if isinstance(value, bool)]
    clip_options = [{name: options[name]} for name in CLIP_OPTIONS if name in options]
    numeric_options = {
        name: value for name, value in options.items() if name not in CLIP_OPTIONS and not isinstance(value, bool)
    }
    learning_rate_option = {name: value for name, value in options.items() if name in ("lr", "learning_rate")}

    option_sets = [learning_rate_option, numeric_options]
    for boolean_option, clip_option in itertools.zip_longest(boolean_options, clip_options, fillvalue={}):
        option_sets.append({**numeric_options, **boolean_option, **clip_option})
    return option_sets


class GetUpdatesLoop:
    """Runs `get_updates` on a loss that is linear in the weights, so that the fed values are the gradients."""

    def __init__(self, optimizer, weights):
        self.optimizer = optimizer
        self.variables = [keras.backend.variable(weight) for weight in weights]
        kernel, bias, embedding_table = self.variables
        gradients = [keras.backend.placeholder(shape) for shape in [(3, 2), (2,), (None, 2)]]
        embedding_ids = keras.backend.placeholder((None,), dtype="int32")

        with embedding_ids.graph.as_default():
            operands = [kernel, bias, keras.backend.gather(embedding_table, embedding_ids)]
            loss = sum(keras.backend.sum(operand * gradient) for operand, gradient in zip(operands, gradients))
            updates = optimizer.get_updates(loss=loss, params=self.variables)
            self.stage_functions = [
                keras.backend.function([*gradients, embedding_ids], [loss], stage_updates)
                for stage_updates in self.group_updates_by_stage(updates)
            ]

    @staticmethod
    def group_updates_by_stage(updates):
        """Order the updates. The built-in optimizers have data races on `iterations` and on Nadam's schedule."""
        weight_updates = []
        schedule_updates = []
        counter_updates = []
        for update in updates:
            if isinstance(update, tuple):  # Nadam's schedule is a `(variable, new_value)` pair.
                schedule_updates.append(update)
            elif getattr(update, "dtype", tf.float32).base_dtype == tf.int64:
                counter_updates.append(update)
            else:
                weight_updates.append(update)
        return [stage for stage in (weight_updates, schedule_updates, counter_updates) if stage]

    def step(self, gradients):
        kernel_gradient, bias_gradient, sparse_gradient = gradients
        initial_iterations = keras.backend.get_value(self.optimizer.iterations)
        for stage_function in self.stage_functions:
            # An earlier stage may depend on the increment of `iterations`, and so have run it already.
            if keras.backend.get_value(self.optimizer.iterations) == initial_iterations:
                stage_function([kernel_gradient, bias_gradient, sparse_gradient.values, sparse_gradient.indices])

    def get_weights(self):
        return keras.backend.batch_get_value(self.variables)


class ManualDecayLoop(GetUpdatesLoop):
    """Applies `decay` in Python. On tf.keras 1.13, the built-in `decay` races with the increment of `iterations`."""

    def __init__(self, optimizer, weights):
        self.initial_learning_rate = keras.backend.get_value(optimizer.lr)
        self.decay = getattr(optimizer, "initial_decay", 0)
        optimizer.initial_decay = 0
        super().__init__(optimizer, weights)

    def step(self, gradients):
        iterations = keras.backend.get_value(self.optimizer.iterations)
        keras.backend.set_value(self.optimizer.lr, self.initial_learning_rate / (1 + self.decay * iterations))
        super().step(gradients)


class ResourceSessionLoop(loops.SessionLoop):
    """Runs an OptimizerV2 in a TF1 graph, where it requires resource variables."""

    def __init__(self, optimizer, weights):
        super().__init__(optimizer, [])
        self.variables = [v1.Variable(weight, use_resource=True) for weight in weights]


def get_default_loop_class():
    if IS_GRAPH_OPTIMIZER:
        return GetUpdatesLoop
    if IS_EAGER:
        return loops.EagerLoop
    return ResourceSessionLoop


def densify_embedding_gradient(values, ids):
    dense_gradient = np.zeros_like(INITIAL_WEIGHTS[2])
    np.add.at(dense_gradient, ids, values)
    return dense_gradient


def create_embedding_gradient(values, ids):
    """Return a sparse gradient on TensorFlow, and its dense equivalent on the other frameworks."""
    if FRAMEWORK == "tensorflow":
        return SparseGradient(values, ids)
    return densify_embedding_gradient(values, ids)


def generate_micro_batch_gradients():
    for (kernel_gradient, bias_gradient, embedding_values), ids in zip(MICRO_BATCH_GRADIENTS, EMBEDDING_IDS):
        yield [kernel_gradient, bias_gradient, create_embedding_gradient(embedding_values, ids)]


def generate_full_batch_gradients():
    """Yield the mean gradients of each accumulation cycle."""
    for start in range(0, len(EMBEDDING_IDS), ACCUMULATION_STEPS):
        micro_batches = MICRO_BATCH_GRADIENTS[start : start + ACCUMULATION_STEPS]
        ids = EMBEDDING_IDS[start : start + ACCUMULATION_STEPS]

        kernel_gradient, bias_gradient = compute_mean_gradients([gradients[:2] for gradients in micro_batches])
        embedding_values = np.array([gradients[2] for gradients in micro_batches]) / ACCUMULATION_STEPS
        dense_gradient = densify_embedding_gradient(embedding_values, ids)
        unique_ids = np.unique(ids)
        yield [
            kernel_gradient.astype("float32"),
            bias_gradient.astype("float32"),
            create_embedding_gradient(dense_gradient[unique_ids], unique_ids),
        ]


def create_accumulating_optimizer(optimizer_class, options):
    return accumulate(optimizer_class(**options), ACCUMULATION_STEPS)


def run_loop(loop_class, create_optimizer, gradients_per_step):
    with contextlib.ExitStack() as exit_stack:
        if loop_class is ResourceSessionLoop:
            exit_stack.enter_context(loops.open_session())
        loop = loop_class(create_optimizer(), INITIAL_WEIGHTS)
        # If built inside a compiled step, ScheduleFreeAdamW loses its copy of the weights, and Nadam its step count.
        if hasattr(loop.optimizer, "use_ema"):
            loop.optimizer.build(loop.variables)
        for gradients in gradients_per_step:
            loop.step(gradients)
        return loop.get_weights()


def get_marks(optimizer_name):
    if optimizer_name == "Adam" and IS_EAGER:  # In graph mode, this test is too slow to run on every stack.
        return [pytest.mark.essential]
    if optimizer_name == "Muon":
        # Before Keras 3.13, `update_step` reads `variable.path`, which a TensorFlow variable does not have.
        return [requires_feature(not tf or KERAS_VERSION >= (3, 13), "Muon that runs on TensorFlow")]
    return []


@pytest.mark.parametrize(
    "optimizer_name", [pytest.param(name, marks=get_marks(name)) for name in sorted(OPTIMIZER_CLASSES)]
)
def test_wrapped_optimizer_equals_builtin_on_full_batch(optimizer_name):
    optimizer_class = OPTIMIZER_CLASSES[optimizer_name]
    option_sets = create_option_sets(optimizer_class)
    numeric_options = option_sets[1]
    default_loop_class = get_default_loop_class()
    has_decay_race = TF_VERSION == (1, 13) and not IS_STANDALONE

    cases = [(default_loop_class, options) for options in option_sets]
    if not IS_STANDALONE:
        compiled_loop_classes = [cls for cls in loops.KERAS_LOOPS if cls is not default_loop_class]
        cases += [(loop_class, numeric_options) for loop_class in compiled_loop_classes]

    for loop_class, options in cases:
        builtin_loop_class = ManualDecayLoop if has_decay_race else loop_class
        create_builtin = functools.partial(optimizer_class, **options)
        expected_weights = run_loop(builtin_loop_class, create_builtin, generate_full_batch_gradients())
        assert np.abs(expected_weights[0] - INITIAL_WEIGHTS[0]).max() > 0

        create_wrapped = functools.partial(create_accumulating_optimizer, optimizer_class, options)
        assert_close(run_loop(loop_class, create_wrapped, generate_micro_batch_gradients()), expected_weights)


@pytest.mark.essential
def test_discovery_finds_standard_optimizers_and_options():
    assert {"Adam", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "Nadam"} <= set(OPTIMIZER_CLASSES)
    assert {"beta_1", "beta_2", "epsilon", "amsgrad"} <= set(create_non_default_options(OPTIMIZER_CLASSES["Adam"]))
    if (2, 9) <= TF_VERSION < (2, 16) and not IS_KERAS3:
        assert any(name.endswith("AdamW") for name in OPTIMIZER_CLASSES)
        assert any("." in name for name in OPTIMIZER_CLASSES)
