"""The Keras package and optimizer generation that are selected for each combination of installed versions."""

import pytest

from accumshim.detection import Installation, Keras, UnsupportedFrameworkError, validate_keras


def create_installation(tensorflow=None, keras=None, tf_keras=None, imported=(), legacy_flag=False, python=(3, 14)):
    """The first three arguments are versions, and `legacy_flag` stands for TF_USE_LEGACY_KERAS."""
    return Installation(tensorflow, keras, tf_keras, frozenset(imported), legacy_flag, python)


@pytest.mark.parametrize(
    "installation, expected_package, expected_generation",
    [
        (create_installation("1.10.0rc1", "2.2.0", imported=["keras", "tensorflow"]), "keras", "graph"),
        (create_installation("1.12.3", "2.2.4", imported=["tensorflow"]), "tf.keras", "graph"),
        (create_installation("1.14.1-dev20190301"), "tf.keras", "optimizer_v2"),
        (create_installation("1.15.5+nv22.12", "2.3.1"), "keras", "graph"),
        (create_installation("2.0.0-beta1", "2.3.0", imported=["keras", "tensorflow"]), "keras", "graph"),
        (create_installation("2.1.0", "2.1.6", imported=["tensorflow"]), "tf.keras", "optimizer_v2"),
        (create_installation("2.4.4", "2.4.3", imported=["keras", "tensorflow"]), "tf.keras", "optimizer_v2"),
        (create_installation("2.11.0rc0", "2.11.0rc1"), "tf.keras", "optimizer_v3"),
        (create_installation("2.15.0", "3.0.0"), "keras", "keras3"),
        (create_installation("2.16.0.dev20231101", "3.0.0.dev2023", "2.16.0"), "keras", "keras3"),
        (
            create_installation("2.22.1", "3.16.0", "2.22.0", imported=["tensorflow", "keras", "tf_keras"]),
            "tf_keras",
            "optimizer_v3",
        ),
        (create_installation("2.22.1", "3.16.0", "2.22.0", legacy_flag=True), "tf_keras", "optimizer_v3"),
        (create_installation(keras="3.16.0"), "keras", "keras3"),
        (create_installation("3.1.0", "4.0.0"), "keras", "keras3"),
    ],
)
def test_versions_and_imports_select_package_and_generation(installation, expected_package, expected_generation):
    keras = installation.select_keras()
    assert keras.package == expected_package
    assert keras.generation == expected_generation


@pytest.mark.parametrize(
    "installation, message",
    [
        pytest.param(create_installation(), "found neither.*pip install tensorflow", id="no_framework"),
        pytest.param(
            create_installation(keras="2.2.4"), "found keras 2.2.4.*pip install tensorflow", id="no_tensorflow"
        ),
        pytest.param(
            create_installation(python=(3, 15)),
            "TensorFlow needs Python 3.14 or earlier, but this is Python 3.15",
            id="python_too_new",
        ),
        pytest.param(create_installation("1.9.0"), "TensorFlow 1.9.0, and needs 1.10", id="tensorflow_too_old"),
        pytest.param(
            create_installation("1.12.0", "2.1.6", imported=["keras"]),
            "Keras 2.1.6, and needs 2.2.0",
            id="keras_too_old",
        ),
    ],
)
def test_unsupported_installation_raises(installation, message):
    with pytest.raises(UnsupportedFrameworkError, match=message):
        installation.select_keras()


@pytest.mark.parametrize("framework", ["theano", "cntk", "numpy"])
def test_unsupported_framework_raises(framework):
    with pytest.raises(UnsupportedFrameworkError, match=f"on {framework}.*KERAS_BACKEND"):
        validate_keras(Keras("keras", "2.2.4", "1.12.0"), framework)
