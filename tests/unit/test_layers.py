"""The source has the structure that docs/architecture.md describes."""

import ast
import importlib.util
import re
from pathlib import Path

import graphlib
import pytest

import accumshim

PACKAGE_DIRECTORY = Path(accumshim.__file__).parent
REPOSITORY = Path(__file__).parents[2]
ARCHITECTURE_PAGE = (REPOSITORY / "docs" / "architecture.md").read_text("utf-8")
LAYERS = [
    ["framework_types"],
    ["validation"],
    ["core"],
    ["detection"],
    ["utils"],
    ["ops"],
    ["training"],
    ["backends"],
    ["microbatching"],
    ["options", "saving", "batch_norm"],
    ["optimizers"],
    ["__init__", "__main__"],
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}
BACKENDS = {"graph", "session", "eager"}
FRAMEWORKS = {"tensorflow", "keras", "jax", "torch"}
PATCH_FUNCTIONS = {"create_proxy", "patch_attributes", "patch_functions", "patch_permanently"}


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)


SYNTAX_TREES = {get_module_name(path): ast.parse(path.read_text("utf-8")) for path in PACKAGE_DIRECTORY.rglob("*.py")}


def find_calls(module_name, function_names):
    calls = [node for node in ast.walk(SYNTAX_TREES[module_name]) if isinstance(node, ast.Call)]
    return [call for call in calls if getattr(call.func, "id", getattr(call.func, "attr", None)) in function_names]


def find_lazy_imports(module_name):
    """Return the module name and the attribute name of each `LazyImport`."""
    return [tuple(map(ast.literal_eval, call.args)) for call in find_calls(module_name, {"LazyImport"})]


def find_imports(module_name):
    """Return the modules that one imports: also lazily, inside functions, or only for annotations."""
    imported_names = {name for name, _ in find_lazy_imports(module_name)}
    for node in ast.walk(SYNTAX_TREES[module_name]):
        if isinstance(node, ast.Import):
            imported_names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package_name = module_name.rpartition(".")[0]
            base_name = importlib.util.resolve_name("." * node.level + (node.module or ""), package_name)
            for alias in node.names:
                full_name = f"{base_name}.{alias.name}"
                candidates = [full_name, f"{full_name}.__init__", f"{base_name}.__init__"]
                imported_names.add(next((name for name in candidates if name in SYNTAX_TREES), base_name))
    return imported_names


INTERNAL_IMPORTS = {module_name: find_imports(module_name) & set(SYNTAX_TREES) for module_name in SYNTAX_TREES}
IMPORT_EDGES = [(importer, imported) for importer, names in INTERNAL_IMPORTS.items() for imported in names]


def test_modules_import_only_from_their_own_or_a_lower_layer():
    for importer, imported in IMPORT_EDGES:
        importer_layer = importer.split(".")[1]
        imported_layer = imported.split(".")[1]
        if imported_layer != importer_layer:
            assert LAYER_INDICES[imported_layer] < LAYER_INDICES[importer_layer], (importer, imported)


def test_backends_do_not_import_each_other():
    for importer, imported in IMPORT_EDGES:
        importer_path = importer.split(".")[1:3]
        imported_path = imported.split(".")[1:3]
        if importer_path[0] == imported_path[0] == "backends" and imported_path[1] in BACKENDS:
            assert importer_path[1] in (imported_path[1], "__init__"), (importer, imported)


def test_imports_have_no_cycle():
    # A table's entries are loaded after its module, so they may import that module.
    lazy_edges = {(name, imported) for name in SYNTAX_TREES for imported, _ in find_lazy_imports(name)}
    sorter = graphlib.TopologicalSorter()
    for importer, imported in set(IMPORT_EDGES) - lazy_edges:
        sorter.add(importer, imported)
    assert "accumshim.core.cycle" in list(sorter.static_order())  # it raises CycleError


def test_lazy_imports_name_existing_classes_or_functions():
    lazy_imports = [entry for module_name in SYNTAX_TREES for entry in find_lazy_imports(module_name)]
    assert lazy_imports
    for module_name, attribute_name in lazy_imports:
        statements = SYNTAX_TREES[module_name].body
        assert attribute_name in [node.name for node in statements if isinstance(node, (ast.ClassDef, ast.FunctionDef))]


@pytest.mark.parametrize("module_name", sorted(name for name in SYNTAX_TREES if name.startswith("accumshim.core.")))
def test_core_module_imports_no_framework(module_name):
    assert FRAMEWORKS.isdisjoint(name.split(".")[0] for name in find_imports(module_name))


@pytest.mark.parametrize("name", ["trace", "trace_pair", "dependence", "differential_test", "independence"])
def test_analysis_module_imports_no_framework(name):
    imported_names = find_imports(f"accumshim.microbatching.analysis.{name}")
    assert FRAMEWORKS.isdisjoint(imported_name.split(".")[0] for imported_name in imported_names)


def test_only_one_module_reads_the_call_stack():
    readers = [name for name in SYNTAX_TREES if find_calls(name, {"currentframe", "_getframe", "extract_stack"})]
    assert readers == ["accumshim.utils.call_stack"]


def test_architecture_page_lists_every_module_that_patches():
    patch_section = ARCHITECTURE_PAGE.split("## Runtime patches")[1].split("\n## ")[0]
    for module_name in SYNTAX_TREES:
        if find_calls(module_name, PATCH_FUNCTIONS):
            relative_name = module_name.removeprefix("accumshim.").removeprefix("microbatching.")
            assert f"`{relative_name.replace('.', '/')}.py`" in patch_section


def test_architecture_page_names_only_existing_files():
    directories = [REPOSITORY, PACKAGE_DIRECTORY, PACKAGE_DIRECTORY / "microbatching"]
    for path in re.findall(r"`([\w/]+(?:\.py|/))`", ARCHITECTURE_PAGE):
        assert any((directory / path).exists() for directory in directories), path
