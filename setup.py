"""Metadata lives here, not in pyproject.toml, so that pip on Python 3.6 can read it."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

setup(
    name="accumshim",
    version=re.search(r'__version__ = "(.+)"', (HERE / "accumshim" / "__init__.py").read_text("utf-8")).group(1),
    description="Exact gradient accumulation for every Keras and TensorFlow",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["accumshim", "accumshim.*"]),
    package_data={"accumshim": ["py.typed"]},
    python_requires=">=3.6",
    # No framework here: installing accumshim must never replace the user's TensorFlow.
    install_requires=["numpy", "packaging", "psutil>=5.6"],
    extras_require={
        # TensorFlow 2.20 to 2.22 allow NumPy 2.6, but cannot be imported with it.
        "tensorflow": ["tensorflow", "numpy<2.6"],
        "keras": ["keras", "tensorflow", "numpy<2.6"],
        "examples": ["matplotlib", "scikit-learn"],
        "test": ["pytest>=7", "tox"],
    },
    classifiers=[
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
    zip_safe=False,
)
