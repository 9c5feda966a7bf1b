"""Reports the matrix's branch coverage, and assigns each test to the fewest stacks that cover its code.

`ci/test coverage` records the data, and then runs this. It writes tests/assignments.json, such that with the essential
tests:

- every statement and branch that the tests can reach in a family of stacks is reached in that family, and
- every test function runs somewhere.

A parameter of a test that neither rule needs gets no stack. It is redundant in CI, and runs in `ci/test full`.
"""

import collections
import functools
import json
import sys
from pathlib import Path
from typing import NamedTuple

import coverage
from coverage.python import PythonFileReporter

REPOSITORY = Path(__file__).resolve().parent.parent
COVERAGE_DIRECTORY = REPOSITORY / ".tools" / "coverage"
ASSIGNMENTS_PATH = REPOSITORY / "tests" / "assignments.json"
# One stack for each framework and optimizer generation, slowest first. Only these get tests assigned.
FAMILIES_BY_STACK = {
    "tf222": "Keras 3 on TensorFlow",
    "tf215": "tf.keras",
    "jax": "Keras 3 on JAX",
    "tf22": "tf.keras",
    "tf115": "standalone Keras",
    "torch": "Keras 3 on torch",
    "tf112": "standalone Keras",
}
MAIN_STACKS = list(FAMILIES_BY_STACK)
OVERHEAD_SECONDS = 0.05  # for each test, so that none counts as free


class Target(NamedTuple):
    """A statement, or one exit of a branch, that a test can cover."""

    path: str  # relative to the package
    line: int
    next_line: int = 0  # 0 for a statement


class TestRun(NamedTuple):
    """One test on one stack."""

    stack_name: str
    test_id: str
    seconds: float
    is_essential: bool
    targets: frozenset


class SourceFile:
    """Converts the arcs that any Python version has recorded to the targets that this one finds in the file."""

    def __init__(self, relative_path):
        self.relative_path = relative_path
        self.reporter = PythonFileReporter(str(REPOSITORY / "accumshim" / relative_path), coverage.Coverage())
        exit_counts = self.reporter.exit_counts()
        self.targets = {Target(relative_path, line) for line in self.reporter.lines()}
        self.targets.update(Target(relative_path, *arc) for arc in self.reporter.arcs() if exit_counts[arc[0]] > 1)

    def convert_arcs(self, arcs):
        lines = self.reporter.translate_lines({line for arc in arcs for line in arc if line > 0})
        candidates = {Target(self.relative_path, line) for line in lines}
        candidates.update(Target(self.relative_path, *arc) for arc in self.reporter.translate_arcs(arcs))
        return candidates & self.targets


get_source_file = functools.cache(SourceFile)


def read_targets(data):
    """Return the targets of the query contexts that `data` is set to."""
    targets = set()
    for installed_path in data.measured_files():
        arcs = data.arcs(installed_path)
        if arcs:
            targets |= get_source_file(installed_path.rpartition("/accumshim/")[2]).convert_arcs(arcs)
    return frozenset(targets)


def load_runs():
    """Return the runs of all tests that were not skipped, and everything that they or their imports cover."""
    runs = []
    covered_targets = set()
    for results_path in sorted(COVERAGE_DIRECTORY.glob("*.json")):
        data = coverage.CoverageData(str(results_path.with_suffix(".coverage")))
        data.read()
        covered_targets |= read_targets(data)
        for test_id, result in json.loads(results_path.read_text()).items():
            if not result["is_skipped"]:
                data.set_query_context(test_id)
                runs.append(
                    TestRun(results_path.stem, test_id, result["seconds"], result["is_essential"], read_targets(data))
                )
    return runs, covered_targets


def get_requirements(run):
    """Return what a run contributes to the two rules."""
    function_id = run.test_id.partition("[")[0]
    family = FAMILIES_BY_STACK[run.stack_name]
    return {function_id, *((family, target) for target in run.targets)}


def select_runs(runs):
    """Return cheap runs that meet the requirements which the essential ones leave, by a greedy set cover."""
    requirements_by_run = {run: get_requirements(run) for run in runs}
    met_by_essential = set().union(*(requirements_by_run[run] for run in runs if run.is_essential))
    requirements_by_run = {run: requirements - met_by_essential for run, requirements in requirements_by_run.items()}

    selected_runs = []
    unmet_by_run = {run: unmet for run, unmet in requirements_by_run.items() if unmet}
    while unmet_by_run:
        best_run = max(unmet_by_run, key=lambda run: len(unmet_by_run[run]) / (run.seconds + OVERHEAD_SECONDS))
        selected_runs.append(best_run)
        met = unmet_by_run[best_run]
        unmet_by_run = {run: unmet - met for run, unmet in unmet_by_run.items() if not unmet <= met}

    # Later runs may have made an earlier one unnecessary.
    run_counts = collections.Counter(requirement for run in selected_runs for requirement in requirements_by_run[run])
    for run in sorted(selected_runs, key=lambda run: -run.seconds):
        if all(run_counts[requirement] > 1 for requirement in requirements_by_run[run]):
            selected_runs.remove(run)
            run_counts.subtract(requirements_by_run[run])
    return selected_runs


def write_assignments(runs, selected_runs):
    stacks_by_test_id = {run.test_id: [] for run in runs}
    for run in selected_runs:
        stacks_by_test_id[run.test_id].append(run.stack_name)
    lines = [f"{json.dumps(test_id)}: {json.dumps(sorted(stacks))}" for test_id, stacks in stacks_by_test_id.items()]
    ASSIGNMENTS_PATH.write_text("{\n" + ",\n".join(sorted(lines)) + "\n}\n")

    essential_ids = {run.test_id for run in runs if run.is_essential}
    redundant_ids = {test_id for test_id, stacks in stacks_by_test_id.items() if not stacks} - essential_ids
    print(f"{len(stacks_by_test_id)} tests, of which {len(redundant_ids)} run only in `ci/test full`")
    for stack_name in MAIN_STACKS:
        durations = [run.seconds for run in selected_runs if run.stack_name == stack_name]
        print(f"{stack_name:8} {len(durations):4} assigned tests {sum(durations):5.0f} s")


def report_coverage(covered_targets):
    """Print what no test reaches in its own process. It is dead code, or lacks a test, or needs other hardware."""
    package_directory = REPOSITORY / "accumshim"
    target_count = 0
    for path in sorted(package_directory.rglob("*.py")):
        source_file = get_source_file(path.relative_to(package_directory).as_posix())
        target_count += len(source_file.targets)
        missing_targets = sorted(source_file.targets - covered_targets)
        missing_lines = [target.line for target in missing_targets if not target.next_line]
        missing_branches = [
            f"{target.line}->{target.next_line if target.next_line > 0 else 'exit'}"
            for target in missing_targets
            if target.next_line and missing_lines.count(target.line) + missing_lines.count(target.next_line) == 0
        ]
        if missing_targets:
            print(f"{source_file.relative_path}:", *missing_lines, *missing_branches)
    print(f"Covered: {len(covered_targets) / target_count:.1%} of {target_count} statements and branches")


def main():
    runs, covered_targets = load_runs()
    report_coverage(covered_targets)
    main_runs = [run for run in runs if run.stack_name in MAIN_STACKS]
    write_assignments(main_runs, select_runs(main_runs))
    return 0


if __name__ == "__main__":
    sys.exit(main())
