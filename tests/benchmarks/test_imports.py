"""The scripts are not run here, since they take minutes and some need the peers' packages."""

import ast
import pkgutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = sorted(path for name in ("benchmarks", "examples") for path in (ROOT / name).rglob("*.py"))


def find_imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def can_resolve(name):
    try:
        pkgutil.resolve_name(name)
    except ImportError, AttributeError:
        return False
    return True


@pytest.mark.slow
def test_every_name_that_a_script_imports_from_the_package_exists():
    imports = [(path.name, name) for path in SCRIPTS for name in find_imported_names(path)]
    package_imports = [(script, name) for script, name in imports if name.startswith("hybridrl.")]
    assert package_imports
    assert [(script, name) for script, name in package_imports if not can_resolve(name)] == []
