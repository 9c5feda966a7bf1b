"""Restricts the census to its tox environments, and prints its outcomes as a Markdown table."""

import collections
import os

# The other environments lack keras-hub. A test file that is named on the command line is still collected.
collect_ignore_glob = [] if os.environ.get("TEST_STACK", "").startswith("census-") else ["*.py"]

OUTCOMES = ("proved", "differential test", "failed")


def create_row(report):
    """Return the model name, the outcome, the strategy and the message of one test report."""
    properties = dict(report.user_properties)
    outcome = "failed" if report.failed else properties["outcome"]
    message = " ".join(properties.get("message", "").split()).replace("|", "\\|")
    return properties["model_name"], outcome, properties.get("strategy", ""), message


def pytest_terminal_summary(terminalreporter):
    reports = [report for status in ("passed", "failed") for report in terminalreporter.getreports(status)]
    rows = sorted(
        create_row(report) for report in reports if "model_name" in dict(getattr(report, "user_properties", ()))
    )
    if not rows:
        return
    terminalreporter.section("census")
    for row in [("Model", "Outcome", "Strategy", "Message"), ("---",) * 4, *rows]:
        terminalreporter.line(f"| {' | '.join(row)} |")
    counts = collections.Counter(outcome for _, outcome, _, _ in rows)
    terminalreporter.line("")
    terminalreporter.line(f"{len(rows)} models. " + ", ".join(f"{outcome}: {counts[outcome]}" for outcome in OUTCOMES))
