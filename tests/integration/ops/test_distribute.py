"""Training on two devices in one process, compared with the full batch on one device."""

import formats
import numpy as np
import pytest
import reference
from loops import compute_mean_gradients, create_random_gradients
from models import OPTIMIZER_CLASSES, OPTIMIZER_SETTINGS, build_reference_model, create_reference_optimizer, fit_model
from reference import assert_close, assert_identical
from splitting import requires_splitting
from stack import (
    FRAMEWORK,
    HAS_DISTRIBUTED_FIT,
    HAS_TRAIN_STEP,
    IS_EAGER,
    IS_KERAS3,
    IS_OPTIMIZER_V2,
    TF_VERSION,
    get_mirrored_strategy,
    keras,
    requires_feature,
    run_on_replicas,
    tf,
    v1,
)

from accumshim import AdamAccumulate, SGDAccumulate, accumulate, split_batches

X, Y = reference.create_data(32)

requires_strategy = requires_feature(tf and IS_EAGER, "eager tf.distribute")
requires_distributed_fit = requires_feature(HAS_DISTRIBUTED_FIT, "correct distributed fit")


def create_variable(initial_value):
    return keras.Variable(initial_value) if IS_KERAS3 else tf.Variable(initial_value)


def train_reference(setting_name, sample_count, batch_size):
    optimizer = create_reference_optimizer(*OPTIMIZER_SETTINGS[setting_name])
    return reference.train_on_batches(optimizer, X[:sample_count], Y[:sample_count], batch_size)


@requires_distributed_fit
@pytest.mark.parametrize(
    "setting_name, accum_iters", [("nesterov-global-clipnorm", 4), ("adam", 4), ("momentum-decay", 1)]
)
def test_mirrored_fit_and_flush_match_reference(setting_name, accum_iters):
    optimizer_name, options = OPTIMIZER_SETTINGS[setting_name]
    with get_mirrored_strategy().scope():
        model = build_reference_model(OPTIMIZER_CLASSES[optimizer_name](accum_iters=accum_iters, **options))
    fit_model(model, X[:24], Y[:24], 4)
    assert model.optimizer.pending == 6 % accum_iters

    model.optimizer.flush()
    assert_close(model.get_weights(), train_reference(setting_name, sample_count=24, batch_size=4 * accum_iters))


@requires_feature(HAS_DISTRIBUTED_FIT and HAS_TRAIN_STEP, "loading of an optimizer under a strategy")
@pytest.mark.parametrize("filename", formats.FORMATS)
def test_incomplete_cycle_resumes_with_and_without_strategy(filename, tmp_path):
    strategy = get_mirrored_strategy()
    create_optimizer = formats.OPTIMIZER_FACTORIES["adam"]
    path = str(tmp_path / filename)
    with strategy.scope():
        model = build_reference_model(create_optimizer())
    fit_model(model, X[:12], Y[:12], 2)
    formats.save_model(model, path)
    with strategy.scope():
        model = formats.load_model(path, create_optimizer)

    expected = reference.train_on_batches(reference.Adam(reference.create_initial_weights(), 0.02, decay=0.5), X, Y, 8)
    assert_close(fit_model(model, X[12:], Y[12:], 2), expected)
    assert_close(formats.resume_training(path, "adam"), expected)  # On one device.


@requires_strategy
@pytest.mark.parametrize("accum_iters", [1, pytest.param(3, marks=pytest.mark.essential)])
def test_weighted_custom_loop_all_reduces_once_per_update(accum_iters):
    initial_kernel = reference.create_initial_weights()[0]
    all_reduce_count = tf.Variable(0)

    class CountingReduction(tf.distribute.ReductionToOneDevice):
        def reduce_implementation(self, reduce_op, per_replica_value, *args, **kwargs):
            if strategy.experimental_local_results(per_replica_value)[0].shape == initial_kernel.shape:
                all_reduce_count.assign_add(1)
            return super().reduce_implementation(reduce_op, per_replica_value, *args, **kwargs)

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], CountingReduction())
    with strategy.scope():
        kernel = create_variable(initial_kernel)
        optimizer = SGDAccumulate(0.1, 0.9, accum_iters=accum_iters)
        optimizer.build([kernel])

    @tf.function
    def run_step(replica_gradients, replica_weights):
        def run_replica_step():
            replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
            gradient = replica_gradients[replica_id] / 2
            optimizer.apply_gradients([(gradient, kernel)], weight=replica_weights[replica_id])

        run_on_replicas(strategy, run_replica_step)

    # Six steps on two replicas.
    gradients = create_random_gradients([initial_kernel], 12)
    token_counts = np.array([3, 0, 1, 9, 2, 2, 0, 5, 1, 1, 7, 4], "float32")
    kernel_gradients = np.array(gradients)[:, 0]
    for start in range(0, 12, 2):
        run_step(tf.constant(kernel_gradients[start : start + 2]), tf.constant(token_counts[start : start + 2]))

    reference_optimizer = reference.SGD([initial_kernel], 0.1, 0.9)
    for start in range(0, 12, 2 * accum_iters):
        cycle = slice(start, start + 2 * accum_iters)
        reference_optimizer.step(compute_mean_gradients(gradients[cycle], token_counts[cycle]))
    assert_close([kernel.numpy()], reference_optimizer.weights)

    update_count = 6 // accum_iters
    # Before TF 2.2, the inner optimizer cannot skip its all-reduce.
    all_reduces_per_update = 2 if TF_VERSION < (2, 2) else 1
    assert all_reduce_count.numpy() == update_count * all_reduces_per_update


@requires_distributed_fit
def test_mirrored_sparse_gradients_match_single_device():
    token_ids = np.random.RandomState(0).permutation(32)[:, None] % 20
    _, initial_embeddings = reference.create_data(20)

    def train_embedding(accum_iters, batch_size):
        optimizer = accumulate(keras.optimizers.Adamax(0.1), accum_iters)
        model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(20, 2)])
        model.set_weights([initial_embeddings])
        model.compile(optimizer, loss="mse")
        return fit_model(model, token_ids, Y[:, None], batch_size)

    expected = train_embedding(accum_iters=1, batch_size=8)
    with get_mirrored_strategy().scope():
        assert_close(train_embedding(accum_iters=2, batch_size=4), expected)


@requires_feature(FRAMEWORK == "jax", "keras.distribution")
def test_jax_data_parallel_matches_reference():
    devices = keras.distribution.list_devices()
    if len(devices) < 2:
        pytest.skip("JAX has only one device")
    with keras.distribution.DataParallel(devices=devices).scope():
        model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
        fit_model(model, X[:24], Y[:24], 4)
        model.optimizer.flush()
    assert_close(model.get_weights(), train_reference("adam", sample_count=24, batch_size=16))


@requires_feature(tf, "tf.device")
@pytest.mark.parametrize(
    "first_layer_device, interface",
    [("CPU:0", "optimizer"), ("CPU:1", "optimizer"), pytest.param("CPU:0", "split_batches", marks=requires_splitting)],
)
def test_manual_device_placement_matches_reference(first_layer_device, interface):
    if TF_VERSION < (2, 0):
        keras.backend.set_session(v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})))
    inputs = keras.Input((3,))
    with tf.device(first_layer_device):
        hidden = keras.layers.Dense(5, activation="tanh")(inputs)
    with tf.device("CPU:1"):
        outputs = keras.layers.Dense(2)(hidden)
    model = keras.Model(inputs, outputs)
    model.set_weights(reference.create_initial_weights())

    if interface == "split_batches":
        model.compile(keras.optimizers.Adam(0.02), loss="mse")
        weights = fit_model(split_batches(model, 2), X, Y, 8)
    else:
        model.compile(AdamAccumulate(0.02, accum_iters=4), loss="mse")
        weights = fit_model(model, X, Y, 2)
    assert_close(weights, train_reference("adam", sample_count=32, batch_size=8))


@requires_strategy
@pytest.mark.parametrize("use_tf_function", [False, True], ids=["eager", "tf.function"])
def test_step_that_fails_on_one_replica_is_not_accumulated_on_any(use_tf_function):
    strategy = get_mirrored_strategy()
    with strategy.scope():
        variable = create_variable([0.0])
        optimizer = SGDAccumulate(1.0, accum_iters=2)
        optimizer.build([variable])

    def run_step(replica_gradients):
        def run_replica_step():
            replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
            gradient = tf.debugging.check_numerics(replica_gradients[replica_id], "non-finite gradient")
            optimizer.apply_gradients([(gradient, variable)])

        run_on_replicas(strategy, run_replica_step)

    if use_tf_function:
        run_step = tf.function(run_step)
    run_step(tf.constant([[9.0], [9.0]]))
    optimizer.discard()

    run_step(tf.constant([[1.0], [2.0]]))
    for _ in range(5):
        for replica_gradients in ([[5.0], [np.nan]], [[np.nan], [5.0]]):
            with pytest.raises(tf.errors.InvalidArgumentError, match="non-finite gradient"):
                run_step(tf.constant(replica_gradients))
    assert optimizer.pending == 1

    run_step(tf.constant([[3.0], [4.0]]))
    assert_close([variable.numpy()], [[-(1 + 2 + 3 + 4) / 2]])


@requires_distributed_fit
def test_one_device_strategy_matches_reference():
    with tf.distribute.OneDeviceStrategy("CPU:1").scope():
        model = build_reference_model(AdamAccumulate(0.02, accum_iters=4))
    fit_model(model, X[:28], Y[:28], 2)
    model.optimizer.flush()
    assert_close(model.get_weights(), train_reference("adam", sample_count=28, batch_size=8))


@requires_feature(HAS_DISTRIBUTED_FIT and HAS_TRAIN_STEP, "CentralStorageStrategy for Keras models")
@pytest.mark.parametrize(
    "accum_iters",
    [pytest.param(1, marks=requires_feature(not IS_OPTIMIZER_V2, "central storage for all-reduced gradients")), 4],
)
def test_central_storage_strategy_raises_unless_accum_iters_is_one(accum_iters):
    strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:0")
    with strategy.scope():
        model = build_reference_model()

    def compile_and_fit():
        with strategy.scope():
            model.compile(SGDAccumulate(0.1, accum_iters=accum_iters), loss="mse")
        fit_model(model, X, Y, 8)

    if accum_iters > 1:
        with pytest.raises(ValueError, match="CentralStorageStrategy"):
            compile_and_fit()
        assert_identical(model.get_weights(), reference.create_initial_weights())
    else:
        compile_and_fit()
        expected = reference.train_on_batches(reference.SGD(reference.create_initial_weights(), 0.1), X, Y, 8)
        assert_close(model.get_weights(), expected)
