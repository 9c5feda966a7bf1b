"""Runs the Python blocks of the README and the manual. A word after ```python names the feature that a block needs."""

import re
from pathlib import Path

import numpy as np
import pytest
import reference
from models import build_reference_model
from stack import HAS_TRAIN_STEP, IS_EAGER, IS_KERAS3, IS_STANDALONE, TF_VERSION, keras, requires_feature, tf

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK_PATTERN = re.compile(r"```python ?(\w*)\n(.*?)```", re.DOTALL)
IS_FEATURE_AVAILABLE = {
    "": True,
    "tensorflow2": tf and IS_EAGER,
    "session": tf,
    "split_batches": IS_STANDALONE or HAS_TRAIN_STEP,
    "in_pieces": tf and HAS_TRAIN_STEP,
    "mixed_precision": HAS_TRAIN_STEP and TF_VERSION >= (2, 4),
}


def collect_python_blocks():
    parameters = []
    for page_path in PAGE_PATHS:
        blocks = PYTHON_BLOCK_PATTERN.findall(page_path.read_text("utf-8"))
        for index, (feature, code) in enumerate(blocks):
            skip_mark = requires_feature(IS_FEATURE_AVAILABLE[feature], feature)
            parameters.append(pytest.param(code, id=f"{page_path.stem}-{index}", marks=skip_mark))
    return parameters


@pytest.mark.parametrize("code", collect_python_blocks())
def test_python_block_runs_and_model_predicts_finite_values(code, tmp_path):
    x, y = reference.create_data(64)
    model_path = tmp_path / ("model.keras" if IS_KERAS3 else "model.h5")
    namespace = {"keras": keras, "model": build_reference_model(), "x": x, "y": y, "path": str(model_path)}
    # AutoGraph reads the source of a function from its file.
    script_path = tmp_path / "block.py"
    script_path.write_text(code, "utf-8")

    exec(compile(code, str(script_path), "exec"), namespace)

    assert np.isfinite(namespace["model"].predict(x, verbose=0)).all()
