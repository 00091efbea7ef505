"""The global flags, and the conversion of exceptions to a message and an exit status."""

from unittest.mock import Mock

import pytest

import hybridrl
from hybridrl.cli.main import main

FAILURES = [
    (hybridrl.InputError("invalid value"), "invalid value", 2),
    (hybridrl.RunError("diverged"), "diverged", 1),
    (OSError("disk full"), "disk full", 1),
    (MemoryError(), "Out of memory.", 1),
    (KeyboardInterrupt(), "interrupted.", 130),
]


def test_version_prints_the_package_version(capsys):
    with pytest.raises(SystemExit) as raised:
        main(["--version"])
    assert raised.value.code == 0
    assert capsys.readouterr().out == f"hybridrl {hybridrl.__version__}\n"


@pytest.mark.parametrize(("error", "message", "exit_status"), FAILURES)
def test_a_failure_prints_one_line_by_default(monkeypatch, capsys, error, message, exit_status):
    monkeypatch.setattr("hybridrl.cli.report.run", Mock(side_effect=error))
    assert main(["report", "run"]) == exit_status
    assert capsys.readouterr().err == f"hybridrl: {message}\n"


@pytest.mark.parametrize("argv", [["--traceback", "report", "run"], ["report", "run", "--traceback"]])
@pytest.mark.parametrize(("error", "message", "exit_status"), FAILURES)
def test_traceback_keeps_the_message_and_exit_status(monkeypatch, capsys, argv, error, message, exit_status):
    monkeypatch.setattr("hybridrl.cli.report.run", run := Mock(side_effect=error))
    assert main(argv) == exit_status
    stderr = capsys.readouterr().err
    assert stderr.startswith("Traceback (most recent call last):")
    assert stderr.endswith(f"\nhybridrl: {message}\n")
    assert "traceback" not in run.call_args.kwargs


def test_traceback_includes_explicit_and_suppressed_causes(monkeypatch, capsys):
    def parse_number():
        try:
            return 1 / 0
        except ZeroDivisionError:
            raise LookupError("intermediate cause") from None

    def run(**arguments):
        try:
            parse_number()
        except LookupError as error:
            raise hybridrl.InputError("invalid value") from error

    monkeypatch.setattr("hybridrl.cli.report.run", run)
    assert main(["report", "run", "--traceback"]) == 2
    stderr = capsys.readouterr().err
    assert stderr.index("ZeroDivisionError: ") < stderr.index("LookupError: ") < stderr.index("InputError: ")
    assert "in parse_number" in stderr


@pytest.mark.parametrize("flags", [[], ["--traceback"]])
def test_credentials_are_redacted_from_the_message_and_the_traceback(monkeypatch, capsys, flags):
    error = OSError("cannot open https://user:first-secret@example.invalid/env")
    error.__cause__ = ValueError("rejected api_key=second-secret")
    monkeypatch.setattr("hybridrl.cli.report.run", Mock(side_effect=error))
    assert main(["report", "run", *flags]) == 1
    stderr = capsys.readouterr().err
    assert "example.invalid" in stderr
    assert "-secret" not in stderr


def test_an_unexpected_exception_always_prints_a_redacted_traceback(monkeypatch, capsys):
    monkeypatch.setattr("hybridrl.cli.report.run", Mock(side_effect=TypeError("bad password=third-secret")))
    assert main(["report", "run"]) == 1
    stderr = capsys.readouterr().err
    assert stderr.startswith("Traceback (most recent call last):")
    assert stderr.endswith("TypeError: bad password=<redacted>\n")
