"""Times accumshim with and without one of its parts: python benchmarks/ablation.py PART MODEL [INTERFACE]"""

import argparse
import contextlib
import gc
from unittest import mock

import numpy as np
from contenders import configure_accumshim
from framework import STACK_DESCRIPTION, keras
from interfaces import INTERFACES
from networks import MODEL_BUILDERS
from timing import WARMUP_STEP_COUNT, concatenate_step_times, measure_step_times


def create_null_context(*arguments):
    return contextlib.ExitStack()  # Python 3.6 has no `contextlib.nullcontext`.


def return_second_argument(first, second, *other_arguments):
    return second


# The patches that disable each part, as a dict from the target of `mock.patch` to its replacement.
PATCHES_BY_PART = {
    "slot_bundle": {"accumshim.ops.tensorflow.slot_bundle.bundle_slots": lambda update, *arguments: update},
    "fused_kernels": {"accumshim.backends.common.updater.BaseUpdater.can_use_fused_kernel": lambda *arguments: False},
    "jax_convolutions": {"accumshim.microbatching.runners.jax.patch_convolutions": create_null_context},
    "postponed_products": {"accumshim.ops.tensorflow.deferred_matmul.defer_matmuls": lambda gradients: gradients},
    "sparse_division": {"accumshim.ops.tensorflow.apply_update._can_divide_in_place": lambda entry: False},
    "wait_for_backward_pass": {
        "accumshim.ops.tensorflow.control_flow.TensorFlowControlFlow.after_backward_pass": create_null_context,
    },
    "loss_denominators": {
        "accumshim.training.hooks.create_model_proxy": lambda model, keras: model,
        "accumshim.backends.common.accumulator.AccumulationState.get_denominator": lambda *arguments: None,
        "accumshim.core.cycle.convert_relative_weight": return_second_argument,
    },
}


@contextlib.contextmanager
def apply_patches(patches):
    with contextlib.ExitStack() as exit_stack:
        for target, replacement in patches.items():
            exit_stack.enter_context(mock.patch(target, replacement))
        yield


def prepare_patched_timer(model_name, interface_name, patches):
    """Return a warmed-up timer that applies `patches` in every call, because any call may trace the step again."""
    with apply_patches(patches):
        timer = INTERFACES[interface_name](MODEL_BUILDERS[model_name], configure_accumshim, "Adam")

    def time_patched_steps(step_count):
        with apply_patches(patches):
            return timer(step_count)

    time_patched_steps(WARMUP_STEP_COUNT)
    return time_patched_steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=sorted(PATCHES_BY_PART))
    parser.add_argument("model", choices=list(MODEL_BUILDERS))
    parser.add_argument("interface", nargs="?", default="fit", choices=list(INTERFACES))
    parser.add_argument("--copies", type=int, default=3, help="model instances with the part, and as many without")
    parser.add_argument("--rounds", type=int, default=5, help="rounds per model instance")
    parser.add_argument("--seconds", type=float, default=0.2, help="duration of one variant in one round")
    options = parser.parse_args()

    measurements = []
    for _ in range(options.copies):
        timers = {
            "enabled": prepare_patched_timer(options.model, options.interface, patches={}),
            "disabled": prepare_patched_timer(options.model, options.interface, PATCHES_BY_PART[options.part]),
        }
        measurements.append(measure_step_times(timers, options.rounds, options.seconds))
        keras.backend.clear_session()
        gc.collect()

    step_times = concatenate_step_times(measurements)
    speedup = np.median(step_times["disabled"] / step_times["enabled"])
    print(
        f"{STACK_DESCRIPTION}, {options.model}, {options.interface}: "
        f"{np.median(step_times['enabled']):.2f} ms with {options.part}, "
        f"{np.median(step_times['disabled']):.2f} ms without, speedup {speedup:.2f}x"
    )


if __name__ == "__main__":
    main()
