"""Distributed training with real worker processes on the loopback interface."""

import contextlib
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import reference
from reference import assert_close
from stack import HAS_TRAIN_STEP, IS_KERAS3, TF_VERSION, requires_feature, run_python, tf

pytestmark = [pytest.mark.slow, requires_feature(tf and HAS_TRAIN_STEP, "MultiWorkerMirroredStrategy with train_step")]

# Keras 3's `fit` reduces its first batch with a call that this strategy rejects, regardless of the optimizer.
requires_multi_worker_fit = requires_feature(not IS_KERAS3, "`fit` on several workers")

WORKER_SCRIPT = Path(reference.__file__).with_name("worker.py")
WORKER_INDICES = (0, 1)
WORKER_TIMEOUT_SECONDS = 120
CHECKPOINT_TIMEOUT_SECONDS = 30


def find_two_free_ports():
    with socket.socket() as first_socket, socket.socket() as second_socket:
        first_socket.bind(("localhost", 0))
        second_socket.bind(("localhost", 0))
        return first_socket.getsockname()[1], second_socket.getsockname()[1]


@contextlib.contextmanager
def start_workers(output_directory, mode):
    """Yield two processes that run worker.py, and kill them on exit."""
    ports = ",".join(str(port) for port in find_two_free_ports())
    processes = [
        subprocess.Popen([sys.executable, str(WORKER_SCRIPT), str(worker_index), ports, str(output_directory), mode])
        for worker_index in WORKER_INDICES
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_workers_to_completion(output_directory, mode):
    with start_workers(output_directory, mode) as processes:
        exit_codes = [process.wait(WORKER_TIMEOUT_SECONDS) for process in processes]
    assert exit_codes == [0, 0]


def wait_for_file(path, timeout_seconds):
    deadline = time.monotonic() + timeout_seconds
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.1)


def load_worker_results(output_directory, worker_index):
    return list(np.load(str(output_directory / f"weights-{worker_index}.npz")).values())


@pytest.mark.parametrize("mode", ["custom_loop", pytest.param("fit", marks=requires_multi_worker_fit)])
@pytest.mark.essential("tf23")
def test_training_resumes_after_worker_is_killed_in_incomplete_cycle(mode, tmp_path):
    with start_workers(tmp_path, mode) as (_, second_worker):
        assert second_worker.wait(WORKER_TIMEOUT_SECONDS) == -signal.SIGKILL
        wait_for_file(tmp_path / "checkpoint-0.index", CHECKPOINT_TIMEOUT_SECONDS)
    run_workers_to_completion(tmp_path, mode)

    x, y = reference.create_data(56)
    reference_optimizer = reference.Adam(reference.create_initial_weights(), 0.02, global_clipnorm=0.5)
    expected = reference.train_on_batches(reference_optimizer, x, y, 16)
    for worker_index in WORKER_INDICES:
        assert_close(load_worker_results(tmp_path, worker_index), expected)


@requires_multi_worker_fit
def test_workers_with_different_memory_budgets_select_the_same_micro_batch_size(tmp_path):
    run_workers_to_completion(tmp_path, "auto_size")
    first_size, *_ = load_worker_results(tmp_path, 0)
    second_size, *weights = load_worker_results(tmp_path, 1)
    assert first_size == second_size < 28

    x, y = reference.create_data(56)
    reference_optimizer = reference.SGD(reference.create_initial_weights(), 0.1)
    for _ in range(2):
        reference.train_on_batches(reference_optimizer, x, y, 56)
    assert_close(weights, reference_optimizer.weights)


PARAMETER_SERVER_PROGRAM = """
import os
import socket

import pytest
import tensorflow as tf

import accumshim


def find_free_address():
    with socket.socket() as unused_socket:
        unused_socket.bind(("localhost", 0))
        return "localhost:%d" % unused_socket.getsockname()[1]


cluster = tf.train.ClusterSpec({"worker": [find_free_address(), find_free_address()], "ps": [find_free_address()]})
config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=4)
tasks = [("worker", 0), ("worker", 1), ("ps", 0)]
servers = [tf.distribute.Server(cluster, job_name, task_index, "grpc", config) for job_name, task_index in tasks]
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
with tf.distribute.experimental.ParameterServerStrategy(resolver).scope():
    with pytest.raises(ValueError, match="ParameterServerStrategy"):
        accumshim.SGDAccumulate(accum_iters=4).build([tf.Variable(0.0)])
os._exit(0)  # The servers cannot be stopped.
"""


@requires_feature(TF_VERSION >= (2, 4), "ParameterServerStrategy for eager execution")
def test_parameter_server_strategy_raises():
    run_python("-c", PARAMETER_SERVER_PROGRAM)
