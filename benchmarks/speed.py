"""Times accumshim and every alternative that runs on the installed Keras, in interleaved rounds.

Prints milliseconds per micro-batch as the median of the rounds and half their interquartile range. A speedup is the
median of the per-round ratios, which cancels drift in the machine's speed. Two instances of the same model can differ
by 10%; increase `--copies` to average that out. The environment variable MICRO_BATCH sets the micro-batch size.
"""

import argparse
import gc
import itertools
import json

import numpy as np
from contenders import ACCUMSHIM, CONTENDERS, NO_UPDATE, PLAIN_OPTIMIZER, can_measure_no_update, list_alternatives
from framework import ACCUMULATION_STEPS, MICRO_BATCH_SIZE, STACK_DESCRIPTION, keras
from interfaces import INTERFACES, list_default_interfaces
from networks import MODEL_BUILDERS
from timing import WARMUP_STEP_COUNT, concatenate_step_times, measure_step_times


def prepare_timers(model_name, interface_name, optimizer_name, contender_names):
    """Build and warm up a timer per contender. If one other than accumshim raises, report and omit it."""
    prepare_timer = INTERFACES[interface_name]
    build_model = MODEL_BUILDERS[model_name]
    timers = {}
    for name in contender_names:
        try:
            timer = prepare_timer(build_model, CONTENDERS[name], optimizer_name)
            timer(WARMUP_STEP_COUNT)
            timers[name] = timer
        except Exception as error:
            if name == ACCUMSHIM:
                raise
            print(f"    {name:34} raises {type(error).__name__}")
    return timers


def measure_contenders(model_name, interface_name, optimizer_name, options):
    """Return each contender's milliseconds per micro-batch, for all rounds of all copies of the model."""
    contender_names = [ACCUMSHIM, *list_alternatives(optimizer_name, interface_name), PLAIN_OPTIMIZER]
    if can_measure_no_update(interface_name):
        contender_names.append(NO_UPDATE)
    measurements = []
    for _ in range(options.copies):
        timers = prepare_timers(model_name, interface_name, optimizer_name, contender_names)
        measurements.append(measure_step_times(timers, options.rounds, options.seconds))
        contender_names = list(timers)  # Do not retry a contender that raised.
        timers.clear()
        keras.backend.clear_session()
        gc.collect()
    return concatenate_step_times(measurements)


def summarize_step_times(step_times):
    """Compare accumshim with its baseline: the fastest alternative, or the plain optimizer if no alternative ran."""
    medians = {name: float(np.median(times)) for name, times in step_times.items()}
    alternatives = set(step_times) - {ACCUMSHIM, PLAIN_OPTIMIZER, NO_UPDATE}
    baseline = min(alternatives, key=medians.get, default=PLAIN_OPTIMIZER)
    speedup = np.median(step_times[baseline] / step_times[ACCUMSHIM])
    summary = {"median_ms": medians, "baseline": baseline, "speedup": float(speedup)}
    if NO_UPDATE in step_times:
        accumshim_overhead = np.median(step_times[ACCUMSHIM] - step_times[NO_UPDATE])
        baseline_overhead = np.median(step_times[baseline] - step_times[NO_UPDATE])
        summary["overhead_ratio"] = float(accumshim_overhead / baseline_overhead)
    return summary


def print_summary(step_times, summary):
    for name, times in step_times.items():
        lower_quartile, upper_quartile = np.percentile(times, [25, 75])
        print(f"    {name:34} {summary['median_ms'][name]:8.2f} ± {(upper_quartile - lower_quartile) / 2:.2f}")
    line = f"    => {summary['speedup']:.2f}x the speed of {summary['baseline']}"
    if "overhead_ratio" in summary:
        line += f", {summary['overhead_ratio']:.2f}x its overhead above the forward and backward pass"
    print(line, flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    default_models = ["dense", "embedding", "small_layers", "convnet"]
    parser.add_argument("--models", nargs="+", default=default_models, choices=list(MODEL_BUILDERS))
    parser.add_argument("--interfaces", nargs="+", default=list_default_interfaces(), choices=list(INTERFACES))
    parser.add_argument("--optimizers", nargs="+", default=["Adam", "SGD"], choices=["Adam", "SGD"])
    parser.add_argument("--copies", type=int, default=1, help="model instances per contender, timed in sequence")
    parser.add_argument("--rounds", type=int, default=7, help="rounds per model instance")
    parser.add_argument("--seconds", type=float, default=0.25, help="duration of one contender in one round")
    parser.add_argument("--json", help="append one line of JSON per result to this file")
    return parser.parse_args()


def main():
    options = parse_arguments()
    print(f"{STACK_DESCRIPTION}; {ACCUMULATION_STEPS} accumulation steps, micro-batch size {MICRO_BATCH_SIZE}")
    cases = itertools.product(options.models, options.interfaces, options.optimizers)
    for model_name, interface_name, optimizer_name in cases:
        print(f"{model_name}, {interface_name}, {optimizer_name}")
        step_times = measure_contenders(model_name, interface_name, optimizer_name, options)
        summary = summarize_step_times(step_times)
        print_summary(step_times, summary)
        if options.json:
            result = {
                "stack": STACK_DESCRIPTION,
                "model": model_name,
                "interface": interface_name,
                "optimizer": optimizer_name,
                "micro_batch_size": MICRO_BATCH_SIZE,
                "copies": options.copies,
                **summary,
            }
            with open(options.json, "a") as results_file:
                print(json.dumps(result), file=results_file)


if __name__ == "__main__":
    main()
