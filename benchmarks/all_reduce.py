"""Measures the traffic and time that two local workers save with one all-reduce per update instead of per micro-batch.

Linux only. It reads the byte counter of the loopback device, so other local traffic distorts the result.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

WARMUP_ROUND_COUNT = 1
ROUND_COUNT = 5


def read_loopback_megabytes():
    """Return the total that the loopback device has received."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    [loopback_line] = [line for line in lines if line.strip().startswith("lo:")]
    counters = loopback_line.split(":")[1].split()
    return int(counters[0]) / 1e6


def run_worker(worker_index):
    import contenders
    import interfaces
    import networks
    import numpy as np
    from framework import ACCUMULATION_STEPS, STACK_DESCRIPTION, tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def distribute_step(run_step):
        return tf.function(lambda *batch: strategy.run(run_step, args=batch))

    contenders_by_label = {
        "once per update": contenders.configure_accumshim,
        "every micro-batch (plain optimizer)": contenders.configure_plain_optimizer,
    }
    with strategy.scope():
        timers = {
            label: interfaces.prepare_custom_loop(networks.build_dense, configure_contender, "SGD", distribute_step)
            for label, configure_contender in contenders_by_label.items()
        }

    measurements = {label: [] for label in timers}
    for _ in range(WARMUP_ROUND_COUNT + ROUND_COUNT):
        for label, timer in timers.items():
            initial_megabytes = read_loopback_megabytes()
            milliseconds = 1000 * timer(ACCUMULATION_STEPS)
            megabytes = read_loopback_megabytes() - initial_megabytes
            measurements[label].append((milliseconds, megabytes))

    if worker_index == 0:
        print(f"{STACK_DESCRIPTION}; 6.3M parameters, per {ACCUMULATION_STEPS} micro-batches")
        for label, rounds in measurements.items():
            milliseconds, megabytes = np.median(rounds[WARMUP_ROUND_COUNT:], axis=0)
            print(f"{label:36} {milliseconds:6.0f} ms {megabytes:6.0f} MB")


def find_two_free_ports():
    # Both sockets stay open until both are bound, so the ports differ.
    with socket.socket() as first_socket, socket.socket() as second_socket:
        first_socket.bind(("localhost", 0))
        second_socket.bind(("localhost", 0))
        return first_socket.getsockname()[1], second_socket.getsockname()[1]


def launch_workers():
    """Run this script in two worker processes, and return the highest exit code."""
    addresses = [f"localhost:{port}" for port in find_two_free_ports()]
    workers = []
    for worker_index in range(len(addresses)):
        tf_config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": worker_index}}
        environment = dict(os.environ, TF_CONFIG=json.dumps(tf_config))
        workers.append(subprocess.Popen([sys.executable, __file__], env=environment))
    return max(worker.wait() for worker in workers)


def main():
    if "TF_CONFIG" in os.environ:
        tf_config = json.loads(os.environ["TF_CONFIG"])
        run_worker(tf_config["task"]["index"])
    else:
        sys.exit(launch_workers())


if __name__ == "__main__":
    main()
