"""Detection of the installed Keras and its backend. unit/test_keras_selection.py covers other installations."""

import json
import os
import sys

import pytest
import stack

import accumshim

pytestmark = pytest.mark.essential


def get_expected_backend():
    if stack.IS_GRAPH_OPTIMIZER:
        return "graph"
    return "eager" if stack.IS_EAGER else "session"


def test_detect_reports_imported_keras_and_its_backend():
    detection = accumshim.detect()
    assert detection.keras == stack.PACKAGE
    assert detection.backend == get_expected_backend()
    assert isinstance(accumshim.AdamAccumulate(), stack.keras.optimizers.Adam)


@pytest.mark.skipif("TEST_EXPECT" not in os.environ, reason="only tox sets the expected versions in TEST_EXPECT")
def test_installed_versions_match_tox_pins():
    python_version, tensorflow_version, keras_version, framework = os.environ["TEST_EXPECT"].split()
    assert "{}.{}".format(*sys.version_info) == python_version
    assert (stack.tf.__version__ if stack.tf else "none") == tensorflow_version
    assert framework == stack.FRAMEWORK
    if stack.PACKAGE == "keras":
        assert stack.keras.__version__ == keras_version
    if os.environ.get("TEST_KERAS"):
        assert os.environ["TEST_KERAS"] == stack.PACKAGE
    assert "site-packages" in accumshim.__file__  # The built wheel is under test, not the source tree.


def test_detect_reads_tensorflow_version_before_it_is_imported():
    output = stack.run_python("-c", "import accumshim, json; print(json.dumps(accumshim.detect()))")
    _, _, _, tensorflow_version = json.loads(output)
    assert tensorflow_version == (stack.tf.__version__ if stack.tf else None)
