"""The logic for GPUs and TPUs, on stubs of that hardware with the figures that the frameworks document."""

from types import SimpleNamespace

import numpy as np
import pytest
from stack import FRAMEWORK, HAS_DISTRIBUTED_FIT, IS_KERAS3, TF_VERSION, keras, requires_feature, tf

from accumshim import AdamAccumulate, accumulate, get_split_plan, split_batches

requires_tensorflow_devices = requires_feature(tf and TF_VERSION >= (2, 5), "get_memory_info")
requires_tpu_strategy = requires_feature(HAS_DISTRIBUTED_FIT and TF_VERSION >= (2, 4), "TPUStrategy")

DEVICE_PREFIX = "/job:localhost/replica:0/task:0/device:"
GIGABYTE = 10**9


def create_gpu_variable(index, element_count=250):
    return SimpleNamespace(
        device=f"{DEVICE_PREFIX}GPU:{index}", shape=tf.TensorShape([element_count]), dtype=tf.float32
    )


@pytest.fixture
def devices(monkeypatch):
    """The module under test, on a machine where another job has filled GPU:1, and GPU:2 is Apple's Metal."""
    from accumshim.microbatching.analysis.readers import tensorflow_devices

    def list_devices(session_config):
        assert session_config is not None, "The default config would allocate memory on hidden GPUs."
        limits = {"CPU:0": 2**28, "GPU:0": 15 * GIGABYTE, "GPU:1": GIGABYTE // 5, "GPU:2": 0, "XLA_GPU:0": 1}
        return [SimpleNamespace(name="/device:" + name, memory_limit=limit) for name, limit in limits.items()]

    monkeypatch.setattr(tensorflow_devices.device_lib, "list_local_devices", list_devices)
    used_bytes = {"GPU:0": GIGABYTE, "GPU:1": 0}
    monkeypatch.setattr(tf.config.experimental, "get_memory_info", lambda name: {"current": used_bytes[name]})
    return tensorflow_devices


@requires_tensorflow_devices
def test_gpu_budget_counts_only_the_devices_that_hold_the_model(devices):
    assert devices.get_free_gpu_memory([create_gpu_variable(0)]) == 14 * GIGABYTE
    assert devices.get_free_gpu_memory([create_gpu_variable(0), create_gpu_variable(1)]) == GIGABYTE // 5
    assert devices.get_free_gpu_memory([tf.Variable(1.0)]) is None


@requires_tensorflow_devices
def test_gpu_without_a_limit_uses_the_budget_of_the_host(devices):
    assert devices.get_free_gpu_memory([create_gpu_variable(2)]) is None


@requires_tensorflow_devices
def test_gpu_budget_without_memory_info_subtracts_the_variables(devices, monkeypatch):
    monkeypatch.setattr(tf.config.experimental, "get_memory_info", None)
    assert devices.get_free_gpu_memory([create_gpu_variable(0), create_gpu_variable(0)]) == 15 * GIGABYTE - 2000


@requires_feature(FRAMEWORK == "torch", "per-process memory fraction")
@pytest.mark.parametrize("fraction, expected_gigabytes", [(1.0, 62), (0.25, 17)])
def test_torch_budget_honors_the_per_process_fraction(fraction, expected_gigabytes, monkeypatch):
    import torch

    from accumshim.microbatching.analysis.readers.torch import get_free_cuda_bytes

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (60 * GIGABYTE, 80 * GIGABYTE))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 5 * GIGABYTE)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 3 * GIGABYTE)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: fraction)
    assert get_free_cuda_bytes(torch.device("cuda", 0)) == expected_gigabytes * GIGABYTE


@requires_feature(tf, "TensorFlow errors")
def test_allocation_failures_of_cudnn_and_the_autotuner_count_as_out_of_memory():
    from accumshim.ops.tensorflow.compat import is_out_of_memory_error

    errors = tf.errors
    assert is_out_of_memory_error(errors.InternalError(None, None, "Failed to call DoRnnForward with model config"))
    message = "Failed to determine best cudnn convolution algorithm for: ..."
    assert is_out_of_memory_error(errors.UnknownError(None, None, message))
    assert not is_out_of_memory_error(errors.InternalError(None, None, "Missing 0-th output"))


@requires_feature(tf and IS_KERAS3, "cuDNN ops in a graph without a GPU")
def test_estimate_includes_the_reserve_space_of_cudnn(monkeypatch):
    from keras.src.backend.tensorflow import rnn

    from accumshim.microbatching.analysis.readers.graph_def import GraphDefReader

    op_types = set()
    compute_live_bytes = GraphDefReader.compute_live_bytes

    def record_op_types(reader):
        op_types.update(node.op for node in reader._graph_def.node)
        live_bytes = compute_live_bytes(reader)
        bytes_per_sample.append(live_bytes[:, 1].max())
        raise InterruptedError  # the checks that would follow need the kernel

    bytes_per_sample = []
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    monkeypatch.setattr(GraphDefReader, "compute_live_bytes", record_op_types)
    step_count, unit_count = 50, 32
    recurrent_layers = [keras.layers.LSTM(unit_count, return_sequences=True) for _ in range(4)]
    model = keras.Sequential([keras.Input((step_count, 2)), *recurrent_layers])
    model.compile("sgd", "mse", jit_compile=False)
    with pytest.raises(InterruptedError):
        get_split_plan(model, np.zeros((4, step_count, 2)), np.zeros((4, step_count, unit_count)))
    assert any(op_type.startswith("CudnnRNN") for op_type in op_types)
    assert bytes_per_sample[0] >= 6 * 4 * step_count * unit_count * len(recurrent_layers)


@requires_feature(HAS_DISTRIBUTED_FIT and IS_KERAS3, "variables of several dtypes in one optimizer")
def test_step_with_float64_variables_traces_with_nccl():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.NcclAllReduce())
    with strategy.scope():
        table = keras.Variable("ones", (10, 3), "float64")
        optimizer = accumulate("rmsprop", 4)
        optimizer.build([table])

    def run_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table.value, [1, 2]))
        optimizer.apply(tape.gradient(loss, [table]), [table])

    graph_def = (
        tf.function(lambda: strategy.run(run_step), autograph=False).get_concrete_function().graph.as_graph_def()
    )
    assert "NcclAllReduce" in str(graph_def)


@pytest.fixture
def tpu_strategy():
    """A real TPUStrategy whose cores are the logical CPUs. It traces, and then fails for lack of the TPU kernels."""
    cores = [SimpleNamespace(name=f"{DEVICE_PREFIX}TPU:{index}") for index in range(2)]
    metadata = SimpleNamespace(devices=cores, num_cores=2, num_hosts=1, num_of_cores_per_host=2, topology=None)
    resolver = SimpleNamespace(get_tpu_system_metadata=lambda: metadata, cluster_spec=lambda: None)
    strategy = tf.distribute.TPUStrategy(resolver)
    cpu_names = [f"{DEVICE_PREFIX}CPU:{index}" for index in range(2)]
    strategy.extended._tpu_devices = np.array(cpu_names, object)[:, None]
    strategy.extended._device_input_worker_devices = {cpu_names[0]: cpu_names}
    return strategy


def build_tpu_model(strategy, optimizer_factory, batch_size=None, loss="mse"):
    with strategy.scope():
        inputs = keras.Input((4,), batch_size=batch_size)
        model = keras.Model(inputs, keras.layers.Dense(4)(keras.layers.Dense(64)(inputs)))
        model.compile(optimizer_factory(), loss)
    return model


def expect_missing_tpu_kernel():
    return pytest.raises(tf.errors.InvalidArgumentError, match="No OpKernel was registered to support Op 'TPU")


@requires_tpu_strategy
@pytest.mark.parametrize("method_name", ["flush", "discard"])
def test_ending_a_cycle_traces_for_a_tpu(tpu_strategy, method_name):
    model = build_tpu_model(tpu_strategy, lambda: AdamAccumulate(accum_iters=4))
    dataset = tf.data.Dataset.from_tensors((np.ones((32, 4), "float32"),) * 2)
    with expect_missing_tpu_kernel():
        model.fit(dataset, verbose=0)
    with expect_missing_tpu_kernel():
        getattr(model.optimizer, method_name)()


@requires_tpu_strategy
@pytest.mark.parametrize(
    "batch_size, loss, split_options, expected_strategy",
    [
        (32, "mse", {"micro_batch_size": 4}, "single_pass"),
        (None, lambda targets, outputs: tf.reduce_max(outputs - targets), {"micro_batch_size": 4}, "gradient_caching"),
        (None, "mse", {"micro_batch_size": 4, "weight": lambda x, y: tf.reduce_sum(x[:, 0])}, "single_pass"),
        (None, "mse", {}, "unsplit"),
    ],
    ids=["static_input", "gradient_caching", "weight", "automatic"],
)
def test_split_batches_traces_for_a_tpu(tpu_strategy, batch_size, loss, split_options, expected_strategy):
    model = split_batches(build_tpu_model(tpu_strategy, keras.optimizers.Adam, batch_size, loss), **split_options)
    dataset = tf.data.Dataset.from_tensors((np.ones((32, 4), "float32"),) * 2)
    with expect_missing_tpu_kernel():
        model.fit(dataset, verbose=0)
    plan = get_split_plan(model)
    assert plan.strategy == expected_strategy
    if not split_options:
        assert plan.budget_bytes == pytest.approx(8 * 2**30, rel=1e-3)
