"""Selects the tests of one stack of the matrix, and records their coverage. CONTRIBUTING.md has the background.

tox sets these variables. Without them, every test runs.

    TEST_STACK               the stack's name, such as "tf215" or "tf115+tf.keras"
    TEST_SCOPE               "essential", "assigned" or "full"
    TEST_COVERAGE_DIRECTORY  where to write each test's branch coverage and duration
"""

import json
import os
from pathlib import Path

import pytest

STACK_NAME = os.environ.get("TEST_STACK")
SCOPE = os.environ.get("TEST_SCOPE") or "full"
COVERAGE_DIRECTORY = os.environ.get("TEST_COVERAGE_DIRECTORY")
ASSIGNMENTS_PATH = Path(__file__).with_name("assignments.json")
# A test that has not been assigned yet runs on one stack for each framework and kind of training loop.
DEFAULT_STACK_NAMES = ["tf115", "tf215", "tf222", "jax", "torch"]


class CoverageRecorder:
    """A plugin that measures each test in a coverage context of its own."""

    def __init__(self, output_path):
        import coverage

        self.output_path = output_path
        self.results_by_test_id = {}
        self.coverage = coverage.Coverage(data_file=output_path + ".coverage", branch=True, source_pkgs=["accumshim"])
        self.coverage.start()

    def pytest_runtest_logstart(self, nodeid):
        self.coverage.switch_context(nodeid)

    def pytest_runtest_logreport(self, report):
        result = self.results_by_test_id.setdefault(report.nodeid, {"seconds": 0.0, "is_skipped": False})
        result["seconds"] += report.duration
        result["is_skipped"] |= report.skipped
        result["is_essential"] = ("is_essential", True) in report.user_properties

    def pytest_unconfigure(self):
        self.coverage.stop()
        self.coverage.save()
        Path(self.output_path + ".json").write_text(json.dumps(self.results_by_test_id))


# It starts here, before the conftest.py of the integration tests imports accumshim.
RECORDER = CoverageRecorder(os.path.join(COVERAGE_DIRECTORY, STACK_NAME)) if COVERAGE_DIRECTORY else None


def pytest_configure(config):
    if SCOPE not in ("essential", "assigned", "full"):
        raise pytest.UsageError(f"TEST_SCOPE must be essential, assigned or full. Received: {SCOPE!r}.")
    if RECORDER is not None:
        config.pluginmanager.register(RECORDER)


def is_essential(item):
    """`essential` applies to every stack, or to those that it names."""
    return any(not mark.args or STACK_NAME in mark.args for mark in item.iter_markers("essential"))


def pytest_collection_modifyitems(config, items):
    for item in items:
        item.user_properties.append(("is_essential", is_essential(item)))
    if SCOPE == "full":
        return
    assignments = json.loads(ASSIGNMENTS_PATH.read_text("utf-8"))
    selected_items = []
    deselected_items = []
    for item in items:
        is_assigned = SCOPE == "assigned" and STACK_NAME in assignments.get(item.nodeid, DEFAULT_STACK_NAMES)
        if is_assigned or is_essential(item):
            selected_items.append(item)
        else:
            deselected_items.append(item)
    config.hook.pytest_deselected(items=deselected_items)
    items[:] = selected_items
