"""Every public function, class and method documents each of its parameters."""

import ast
import importlib
import inspect
import re

import pytest
from docs.manual import ROOT, get_snippets

import hybridrl
from docs.reference import get_parameters, get_public_members, parse_docstring, parse_entries, render_class
from hybridrl import theory

EXTENSION_PAGES = [ROOT / "docs" / "extending.md", ROOT / "docs" / "stateful-policies.md"]


def find_public_objects():
    """Return the exported functions and classes, those that the extension pages import, and their bases."""
    names = [(module.__name__, name) for module in (hybridrl, theory) for name in module.__all__]
    codes = [
        code for page in EXTENSION_PAGES for language, _, code in get_snippets(page) if language == "python"
    ]
    for node in (node for code in codes for node in ast.walk(ast.parse(code))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hybridrl"):
            names += [(node.module, alias.name) for alias in node.names]
    members = [getattr(importlib.import_module(module), name) for module, name in names]
    members += [base for member in members for base in getattr(member, "__mro__", ())]
    return {
        f"{member.__module__}.{member.__qualname__}": member
        for member in members
        if (inspect.isclass(member) or inspect.isfunction(member))
        and member.__module__.startswith("hybridrl")
        and not member.__name__.startswith("_")
    }


def get_documented_names(member, titles):
    sections = parse_docstring(member)[1]
    keys = [key for title in titles for key in parse_entries(sections.get(title, ""))]
    return set(re.findall(r"\w+", " ".join(keys)))


def find_problems(member, overridden=()):
    """Yield what is wrong with the docstrings of `member`. Those of `overridden` may cover its parameters."""
    label = member.__qualname__
    if inspect.isclass(member):
        overridden = member.__mro__[1:]
        for name, method in get_public_members(member):
            if callable(method):
                yield from find_problems(
                    method, [getattr(base, name) for base in overridden if name in vars(base)]
                )
        if label.endswith("Config"):  # Its fields are settings, which the manual's tables explain.
            return
    names = {parameter.name for parameter in get_parameters(member) if not parameter.name.startswith("_")}
    documented = set().union(
        *(get_documented_names(source, ["Args", "Attributes"]) for source in (member, *overridden))
    )
    if missing := names - documented:
        yield f"{label} does not document {', '.join(sorted(missing))}"
    if unknown := get_documented_names(member, ["Args"]) - names:
        yield f"{label} has no parameter {', '.join(sorted(unknown))}"


@pytest.mark.slow
def test_each_parameter_is_documented():
    members = find_public_objects().values()
    assert [
        f"{member.__module__}: {problem}" for member in members for problem in find_problems(member)
    ] == []


class Example:
    """A class.

    Args:
        size: The first line
            and the second: x < y.
        removed: No longer a parameter.
    """

    def __init__(self, size, undocumented=1): ...

    def scale(self, factor, *others):
        """Scale it.

        Args:
            factor: The multiplier.
            *others: More multipliers.

        Returns:
            The product,
            as a float.

        Raises:
            InputError: `factor` is 0.
        """

    def shift(self, offset): ...


def test_missing_and_stale_parameters_are_found():
    assert list(find_problems(Example)) == [
        "Example.shift does not document offset",
        "Example does not document undocumented",
        "Example has no parameter removed",
    ]


def test_the_reference_renders_sections_as_lists():
    assert list(render_class("Example", Example)) == [
        "`Example(size, undocumented=1)`",
        "A class.",
        "- `size`: The first line and the second: x \\< y.\n- `removed`: No longer a parameter.",
        "Members:",
        "- `scale(factor, *others)`: Scale it.\n"
        "  - `factor`: The multiplier.\n"
        "  - `*others`: More multipliers.\n"
        "  - Returns: The product, as a float.\n"
        "  - Raises `InputError`: `factor` is 0.\n"
        "- `shift(offset)`",
    ]
