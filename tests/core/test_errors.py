"""Error messages locate their cause and contain no credentials."""

import sys

import pytest

from hybridrl import InputError, RunError
from hybridrl.core.errors import describe_error
from hybridrl.core.imports import import_user_module


@pytest.mark.parametrize("error_type", [InputError, RunError])
def test_a_message_is_redacted(error_type):
    assert str(error_type("login with password=hunter22 failed")) == "login with password=<redacted> failed"


def test_the_description_of_an_error_is_redacted():
    assert describe_error(ValueError("password=hunter22")) == "ValueError: password=<redacted>"


def test_an_import_error_names_the_file_and_line_that_raised_it(monkeypatch, tmp_path):
    (tmp_path / "failing_module.py").write_text("value = 1\nassert value == 2\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with pytest.raises(InputError, match=r"AssertionError.*failing_module\.py, line 2"):
        import_user_module("failing_module")
    with pytest.raises(InputError, match=r"No module named 'absent_module'$"):
        import_user_module("absent_module")
