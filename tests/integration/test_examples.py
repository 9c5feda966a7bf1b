"""The examples and the self-check, each run in a new process."""

import re
from pathlib import Path

import pytest
from splitting import requires_splitting, requires_train_step
from stack import PACKAGE, TF_VERSION, requires_feature, run_python, tf

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
PNG_SIGNATURE = b"\x89PNG"


def parse_floats(pattern, output):
    """Return the groups of the first match of `pattern` in `output` as floats."""
    return [float(group) for group in re.search(pattern, output).groups()]


@pytest.mark.slow
def test_digits_example_matches_large_batch_and_writes_plot(tmp_path):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib")
    output = run_python(EXAMPLES_DIRECTORY / "digits.py", cwd=str(tmp_path))
    accumulation_error, small_batch_error = parse_floats(r"accumulated (\S+), plain small batch (\S+)", output)
    assert accumulation_error < 1e-5
    assert small_batch_error > 0.1
    accuracies = [float(percentage) for percentage in re.findall(r"accuracy (\S+)%", output)]
    assert len(accuracies) == 3
    assert min(accuracies) > 90
    assert (tmp_path / "digits.png").read_bytes().startswith(PNG_SIGNATURE)


@pytest.mark.slow
@requires_splitting
def test_contrastive_example_matches_large_batch_only_with_split_batches(tmp_path):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib")
    output = run_python(EXAMPLES_DIRECTORY / "contrastive.py", cwd=str(tmp_path))
    split_error, accumulation_error = parse_floats(r"split (\S+), accumulated (\S+)", output)
    assert split_error < 1e-4
    assert accumulation_error > 0.05
    assert (tmp_path / "contrastive.png").read_bytes().startswith(PNG_SIGNATURE)


@pytest.mark.slow
@requires_train_step
def test_batch_norm_example_matches_large_batch_only_with_full_batch_norm(tmp_path):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib")
    output = run_python(EXAMPLES_DIRECTORY / "full_batch_norm.py", cwd=str(tmp_path))
    split_error, accumulation_error = parse_floats(r"split (\S+), accumulated (\S+)", output)
    assert split_error < 1e-4
    assert accumulation_error > 0.05
    assert (tmp_path / "full_batch_norm.png").read_bytes().startswith(PNG_SIGNATURE)


def test_self_check_with_help_option_prints_usage():
    assert run_python("-m", "accumshim", "--help").startswith("usage: python -m accumshim")


def test_self_check_reports_success():
    output = run_python("-m", "accumshim")
    assert re.search(rf"^{re.escape(PACKAGE)} .* backend, off by .*: ok$", output, re.MULTILINE)


@pytest.mark.slow
@requires_feature(tf, "TensorFlow session")
def test_raw_session_example_converges_and_flushes():
    output = run_python(EXAMPLES_DIRECTORY / "raw_session.py")
    assert "150 updates, 2 micro-batches pending" in output
    assert "151 updates, slopes 2.0 and -3.0" in output


@pytest.mark.slow
@requires_feature(tf and TF_VERSION >= (2, 8), "jit_compile")
def test_tpu_style_example_converges():
    assert "100 updates, slopes 2.0 and -3.0" in run_python(EXAMPLES_DIRECTORY / "tpu_style.py")
