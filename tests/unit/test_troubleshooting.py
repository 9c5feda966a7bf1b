"""docs/troubleshooting.md quotes every error and warning of accumshim, and quotes nothing that the source lacks.

A quote is a code span in double backticks, on one line, with `...` for each value that varies. It covers the first
sentence of its message, and continues until no other message starts the same way. The source is parsed, not imported.
"""

import ast
import itertools
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

pytestmark = pytest.mark.skipif(sys.version_info < (3, 8), reason="ast.Constant represents strings from Python 3.8 on")

REPOSITORY_ROOT = Path(__file__).parents[2]
PACKAGE_DIRECTORY = REPOSITORY_ROOT / "accumshim"
PAGE_PATH = REPOSITORY_ROOT / "docs" / "troubleshooting.md"

# The functions that create no message that users can meet.
INTERNAL_ERROR_LOCATIONS = {
    "backends/eager/optimizer_v2.py:__getattribute__",  # caught by Keras' `hasattr`
    "backends/eager/saved_model.py:get_slot",  # caught by the SavedModel export
    "backends/eager/saved_model.py:_get_encoded_slot",  # caught by the SavedModel export
    "microbatching/analysis/tracers/torch.py:fail_to_unpack",  # caught by `analyze_network`
    "microbatching/step.py:_probe_builtin_step",  # re-raises a SplitError that is quoted for its own raise site
    "microbatching/analysis/tracers/torch.py:read_tensor",  # ends a trace on fake tensors
    "microbatching/analysis/tracers/torch.py:__torch_dispatch__",  # likewise
    "utils/patching.py:patch_attributes",  # a precondition for callers inside accumshim
}
# The index of the message argument of `logger.warning`, `warnings.warn`, `parser.error` and `tf.Assert`.
MESSAGE_INDEX_BY_FUNCTION_NAME = {"warning": 0, "warn": 0, "error": 0, "Assert": 1}

PLACEHOLDER = "\0"  # a value that varies, in a template
QUOTE_PATTERN = re.compile(r"(?<!`)``(?!`) ?(.+?) ?``(?!`)")
LOGGING_FIELD_PATTERN = re.compile(r"%[\d.]*[dfrs]")
SENTENCE_END_PATTERN = re.compile(r"\.(?: |$)")


class Message(NamedTuple):
    location: str  # "module path:function name"
    template: str


def get_identifier(node):
    """Return "name" for `name` and for `owner.name`, and None for any other node."""
    return getattr(node, "id", None) or getattr(node, "attr", None)


def is_string_literal(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def concatenate_alternatives(alternatives_by_part):
    return {"".join(parts) for parts in itertools.product(*alternatives_by_part)}


class SourceIndex:
    """Evaluates a package's message expressions to templates. Functions and constants are looked up by name."""

    def __init__(self, package_directory):
        self.paths_by_node = {}
        self.parents_by_node = {}
        self.functions_by_name = defaultdict(list)
        self.calls_by_name = defaultdict(list)
        self.assignments_by_name = defaultdict(list)
        for path in sorted(package_directory.rglob("*.py")):
            module_path = path.relative_to(package_directory).as_posix()
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                self.paths_by_node[node] = module_path
                self.parents_by_node.update(dict.fromkeys(ast.iter_child_nodes(node), node))
                if isinstance(node, ast.FunctionDef):
                    self.functions_by_name[node.name].append(node)
                elif isinstance(node, ast.Call):
                    self.calls_by_name[get_identifier(node.func)].append(node)
                elif isinstance(node, ast.Assign):
                    self.assignments_by_name[get_identifier(node.targets[0])].append(node)

    def list_messages(self):
        messages = set()
        for node, module_path in self.paths_by_node.items():
            for template in self.evaluate_statement(node):
                function_name = getattr(self.find_enclosing_function(node), "name", "<module>")
                messages.add(Message(f"{module_path}:{function_name}", template))
        return sorted(messages)

    def list_string_literals(self):
        """Return all string literals except docstrings."""
        literals = filter(is_string_literal, self.paths_by_node)
        return [node.value for node in literals if not isinstance(self.parents_by_node[node], ast.Expr)]

    def find_enclosing_function(self, node):
        while node is not None and not isinstance(node, ast.FunctionDef):
            node = self.parents_by_node.get(node)
        return node

    def evaluate_statement(self, node):
        """Return the templates that `node` raises or logs. A bare `raise` and `raise ErrorClass` have none."""
        if isinstance(node, ast.Raise) and node.exc is not None:
            is_class = re.match("_?[A-Z]", get_identifier(node.exc) or "")
            return set() if is_class else self.evaluate_expression(node.exc)
        if isinstance(node, ast.Call) and get_identifier(node.func) in MESSAGE_INDEX_BY_FUNCTION_NAME:
            templates = self.evaluate_expression(node.args[MESSAGE_INDEX_BY_FUNCTION_NAME[get_identifier(node.func)]])
            return {LOGGING_FIELD_PATTERN.sub(PLACEHOLDER, template) for template in templates}
        return set()

    def evaluate_expression(self, node, ancestors=()):
        """Return each template that `node` can evaluate to. An unknown value is a lone PLACEHOLDER."""
        if node in ancestors:  # an override that forwards its parameter to `super()`
            return set()
        ancestors = (*ancestors, node)
        if is_string_literal(node):
            return {node.value}
        if isinstance(node, ast.JoinedStr):
            return concatenate_alternatives(self.evaluate_f_string_part(part, node, ancestors) for part in node.values)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            operands = (node.left, node.right)
            return concatenate_alternatives(self.evaluate_expression(operand, ancestors) for operand in operands)
        definitions = self.find_definitions(node)
        if not definitions:
            return {PLACEHOLDER}
        return set().union(*(self.evaluate_expression(definition, ancestors) for definition in definitions))

    def evaluate_f_string_part(self, part, f_string, ancestors):
        """Expand a field only if it is a variable that holds message text. Any other field is a value that varies."""
        if is_string_literal(part):
            return {part.value}
        if isinstance(part.value, ast.Name):
            # The alternatives of a repeated variable would be combined with each other.
            use_count = sum(get_identifier(node) == part.value.id for node in ast.walk(f_string))
            definitions = self.find_definitions(part.value)
            is_text = all(is_string_literal(node) or isinstance(node, ast.JoinedStr) for node in definitions)
            if use_count == 1 and is_text:
                return self.evaluate_expression(part.value, ancestors)
        return {PLACEHOLDER}

    def find_definitions(self, node):
        """Return the expressions that the value of `node` comes from."""
        if isinstance(node, ast.List):
            return node.elts
        if isinstance(node, ast.IfExp):
            return [node.body, node.orelse]
        if isinstance(node, ast.Call):
            return self.find_call_results(node)
        if isinstance(node, ast.Attribute):
            return [assignment.value for assignment in self.assignments_by_name[node.attr]]
        if isinstance(node, ast.Name):
            return self.find_variable_values(node)
        return []

    def find_call_results(self, call):
        """Return the message argument of an exception class, or the return values of one of the package's functions."""
        function_name = get_identifier(call.func) or ""
        if function_name.endswith(("Error", "Exception")):
            return call.args[:1]
        if function_name == "rstrip":
            return [call.func.value]
        nodes = itertools.chain.from_iterable(map(ast.walk, self.functions_by_name[function_name]))
        return [node.value for node in nodes if isinstance(node, ast.Return) and node.value is not None]

    def find_variable_values(self, variable):
        """Return the values of a local variable, or else of a parameter, or else of a module constant."""
        function = self.find_enclosing_function(variable)
        values_by_function = defaultdict(list)
        for assignment in self.assignments_by_name[variable.id]:
            values_by_function[self.find_enclosing_function(assignment)].append(assignment.value)
        if function is None or function in values_by_function:
            return values_by_function[function]
        parameter_names = [parameter.arg for parameter in function.args.args if parameter.arg not in ("self", "cls")]
        if variable.id not in parameter_names:
            return values_by_function[None]
        index = parameter_names.index(variable.id)
        arguments = []
        for call in self.calls_by_name[function.name]:
            arguments += call.args[index : index + 1]
            arguments += [keyword.value for keyword in call.keywords if keyword.arg == variable.id]
        return arguments


def format_template(template):
    """Write each run of placeholders as `...`."""
    return re.sub(f"{PLACEHOLDER}( ?{PLACEHOLDER})*", "...", template)


def find_unknown_quotes(source_index, page_text):
    source_strings = [format_template(message.template) for message in source_index.list_messages()]
    source_strings += source_index.list_string_literals()
    return [quote for quote in QUOTE_PATTERN.findall(page_text) if not any(quote in text for text in source_strings)]


def find_unquoted_messages(source_index, page_text):
    messages = [message for message in source_index.list_messages() if message.location not in INTERNAL_ERROR_LOCATIONS]
    templates = {message.template for message in messages}
    quoted_templates = set()
    for quote in QUOTE_PATTERN.findall(page_text):
        matches = [template for template in templates if format_template(template).startswith(quote)]
        if len(matches) == 1 and quote.startswith(format_template(SENTENCE_END_PATTERN.split(matches[0])[0])):
            quoted_templates.add(matches[0])
    return [
        f"{message.location}: {format_template(message.template)}"
        for message in messages
        if message.template not in quoted_templates
    ]


@pytest.fixture(scope="module")
def package_index():
    return SourceIndex(PACKAGE_DIRECTORY)


def test_every_quote_occurs_in_source(package_index):
    assert find_unknown_quotes(package_index, PAGE_PATH.read_text("utf-8")) == []


def test_every_error_and_warning_is_quoted(package_index):
    assert find_unquoted_messages(package_index, PAGE_PATH.read_text("utf-8")) == []


def test_every_internal_error_location_has_exactly_one_raise_site(package_index):
    raise_locations = [
        f"{module_path}:{package_index.find_enclosing_function(node).name}"
        for node, module_path in package_index.paths_by_node.items()
        if isinstance(node, ast.Raise) and package_index.find_enclosing_function(node)
    ]
    assert [location for location in INTERNAL_ERROR_LOCATIONS if raise_locations.count(location) != 1] == []


def index_source(directory, source):
    (directory / "module.py").write_text(source, "utf-8")
    return SourceIndex(directory)


@pytest.mark.parametrize(
    "source",
    [
        'raise ValueError(f"Size {size} is invalid. " + "Reduce it.")',
        'logger.warning("Size %d is invalid.", size)',
        'tf.Assert(is_valid, [f"Size {size} is invalid."])',
        'MESSAGE = f"Size {SIZE} is invalid."\ndef validate(): raise ValueError(MESSAGE)',
        'def validate():\n prefix = f"Size {size}"\n raise ValueError(f"{prefix} is invalid.")',
        'def create_error(size): return ValueError(f"Size {size} is invalid.")\nraise errors.create_error(size)',
        'def fail(self, message): raise ValueError(message)\nops.fail(f"Size {size} is invalid.")',
        'self.error = ValueError(f"Size {size} is invalid.")\nraise self.error',
        'raise ValueError(f"Size {size} is invalid. {note}".rstrip())',
    ],
    ids=[
        "raise",
        "warning",
        "graph_assertion",
        "constant",
        "local_variable",
        "factory",
        "parameter",
        "attribute",
        "stripped_string",
    ],
)
def test_changed_message_or_quote_fails_both_checks(tmp_path, source):
    page_text = "``Size ... is invalid.``"
    source_index = index_source(tmp_path, source)
    assert find_unknown_quotes(source_index, page_text) == []
    assert find_unquoted_messages(source_index, page_text) == []

    changed_page_text = page_text.replace("invalid", "negative")
    assert find_unknown_quotes(source_index, changed_page_text) == ["Size ... is negative."]
    assert len(find_unquoted_messages(source_index, changed_page_text)) == 1

    changed_index = index_source(tmp_path, source.replace("invalid", "negative"))
    assert find_unknown_quotes(changed_index, page_text) == ["Size ... is invalid."]
    assert len(find_unquoted_messages(changed_index, page_text)) == 1


@pytest.mark.parametrize(
    "source",
    [
        'raise ValueError("Size is invalid for this layer.")',
        'raise ValueError("Size is invalid. Reduce it.")\nraise ValueError("Size is invalid. Increase it.")',
        'raise ValueError("Size is invalid.")\nraise ValueError(messages[key])',
    ],
    ids=["incomplete_sentence", "ambiguous_quote", "unresolved_expression"],
)
def test_message_without_identifying_quote_is_reported(tmp_path, source):
    assert find_unquoted_messages(index_source(tmp_path, source), "``Size is invalid``") != []
