"""Compares timers from `interfaces` in interleaved rounds, so that drift in the machine's speed affects all equally."""

import numpy as np
from framework import ACCUMULATION_STEPS

WARMUP_STEP_COUNT = 2 * ACCUMULATION_STEPS


def calibrate_step_count(timer, target_seconds):
    """Return the multiple of `ACCUMULATION_STEPS` for which `timer` takes about `target_seconds`."""
    cycle_count = 1
    # Estimate twice, because the start of the epoch dominates the time of a short `fit`.
    for _ in range(2):
        elapsed_seconds = timer(cycle_count * ACCUMULATION_STEPS)
        cycle_count = max(1, round(cycle_count * target_seconds / elapsed_seconds))
    return cycle_count * ACCUMULATION_STEPS


def measure_step_times(timers, round_count, seconds_per_round):
    """Run every timer once per round, and reverse their order after each round.

    Args:
        timers: Dict from a name to a timer.
        round_count: Number of measured rounds.
        seconds_per_round: Approximate duration of one timer in one round.

    Returns:
        A dict from each name to an array with the milliseconds per micro-batch of every round.
    """
    step_counts = {name: calibrate_step_count(timer, seconds_per_round) for name, timer in timers.items()}
    step_times = {name: [] for name in timers}
    names = list(timers)
    for _ in range(round_count + 1):
        names.reverse()
        for name in names:
            elapsed_seconds = timers[name](step_counts[name])
            step_times[name].append(1000 * elapsed_seconds / step_counts[name])
    # Discard the first round, in which Keras traces again for the new epoch length.
    return {name: np.array(times[1:]) for name, times in step_times.items()}


def concatenate_step_times(measurements):
    """Concatenate results of `measure_step_times`, for the names that are present in the last one."""
    return {name: np.concatenate([step_times[name] for step_times in measurements]) for name in measurements[-1]}
