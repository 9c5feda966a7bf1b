"""Entries for the tables from which a package imports the module of a framework, once that framework is in use."""

import importlib
from typing import Any, NamedTuple


class LazyImport(NamedTuple):
    """Both fields are literals, so that tests/unit/test_layers.py can check the import without running it."""

    module_name: str
    attribute_name: str

    def load(self) -> Any:
        return getattr(importlib.import_module(self.module_name), self.attribute_name)
