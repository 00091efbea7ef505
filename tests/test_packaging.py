import ast
import importlib.metadata
import importlib.util
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from hybridrl.core.errors import create_missing_extra_error

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {
    name: lines for name, lines in PROJECT["optional-dependencies"].items() if name not in ("all", "dev")
}


def normalize_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def find_imported_modules():
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


@pytest.mark.slow
def test_declared_dependencies_match_the_imports():
    distributions = {"PIL": "pillow", "sklearn": "scikit-learn"}
    modules = (
        {name.partition(".")[0] for name in find_imported_modules()} - sys.stdlib_module_names - {"hybridrl"}
    )
    imported = {normalize_name(distributions.get(name, name)) for name in modules}
    declared = {
        normalize_name(line) for lines in (PROJECT["dependencies"], *EXTRAS.values()) for line in lines
    }
    # Minari is for the user's own code.
    assert declared - {"minari"} == imported


def test_missing_extra_command_names_its_packages_and_never_this_project(monkeypatch):
    declared = [
        "numpy>=2.1",
        "av>=14; extra == 'all'",
        "av>=14; extra == 'video'",
        'gymnasium[classic-control] ; extra == "video"',
        "other; extra == 'videos'",
    ]
    monkeypatch.setattr(importlib.metadata, "requires", {"hybrid-rl": declared}.get)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "pip")
    monkeypatch.setattr(sys, "executable", "/my projects/python")
    assert str(create_missing_extra_error("Video recording", "video")) == (
        "Video recording needs the 'video' extra. "
        "Run: '/my projects/python' -m pip install 'av>=14' 'gymnasium[classic-control]'"
    )


def test_an_environment_without_pip_gets_a_uv_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert f": uv pip install --python {shlex.quote(sys.executable)} " in str(
        create_missing_extra_error("This", "ray")
    )


def test_uninstalled_checkout_gets_a_local_install_command(monkeypatch):
    def raise_not_found(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "requires", raise_not_found)
    assert re.search(
        r"In the hybridrl checkout, run: .* '\.\[onnx\]'$", str(create_missing_extra_error("This", "onnx"))
    )
