import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from reports.page_helpers import ParsedPage

import hybridrl
from hybridrl.cli.main import main

RELEASED = Path(__file__).parents[1] / "released" / "runs"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(RELEASED / "1-rlpd", tmp_path / "run")


def read_page(path):
    return ParsedPage(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("released", sorted(RELEASED.iterdir()), ids=lambda path: path.name)
def test_released_directories_have_reports(released, tmp_path):
    page = read_page(hybridrl.report(released, tmp_path / "page.html"))
    headings = set(page.get_texts("h2"))
    assert "Learning curve" in headings
    assert ("Bellman errors" in headings) == (not released.name.endswith("-bc"))  # Cloning fits no values.


def test_the_command_prints_the_pages_verdict(directory, capsys):
    assert main(["report", str(directory)]) == 0
    page, printed = read_page(directory / "report.html"), capsys.readouterr().out
    assert f"{page.get_texts('h2')[0]}. {page.get_texts('p')[1]}" in printed.splitlines()
    assert "2,768 simulator steps in total (496 online, 2,272 evaluation)" in printed
    assert str(directory / "report.html") in printed


def test_a_killed_run_is_reported_up_to_its_last_whole_line(directory, caplog):
    (directory / "summary.json").unlink()
    metrics = directory / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-40])
    page = read_page(hybridrl.report(directory))
    assert page.get_texts("h2")[0] == "This run has not finished"
    assert len(page.find_elements("tr")) == 1 + 2
    assert not caplog.records


def test_a_damaged_line_is_omitted_with_a_warning(directory, caplog):
    metrics = directory / "metrics.jsonl"
    metrics.write_bytes(b"\xff{\n[1]\n" + metrics.read_bytes())
    assert len(read_page(hybridrl.report(directory)).find_elements("tr")) == 1 + 3
    assert "Damaged lines" in caplog.text


def test_a_run_that_stopped_before_its_first_evaluation(directory):
    (directory / "summary.json").unlink()
    (directory / "metrics.jsonl").unlink()
    (directory / "stopped.json").write_text(json.dumps({"reason": "The loss diverged.", "online_steps": 8}))
    assert "The loss diverged." in read_page(hybridrl.report(directory)).text


@pytest.mark.parametrize(
    ("file", "content", "expected_text"),
    [
        ("comparison.json", "{}", "holds a comparison"),
        ("summary.json", "[]", "summary.json' is damaged"),
        ("run.json", "{", "not a run"),
        ("run.json", '{"format_version": 999}', "Upgrade"),
    ],
)
def test_other_directories_are_rejected(directory, capsys, file, content, expected_text):
    (directory / file).write_text(content)
    assert main(["report", str(directory)]) == 2
    assert expected_text in capsys.readouterr().err
    assert not (directory / "report.html").exists()


def test_a_credential_that_an_earlier_release_stored_is_not_in_the_report(directory):
    metadata = json.loads((directory / "run.json").read_text())
    metadata["env_args"] = {"api_key": "FAKE-KEY-12345", "gravity": 9.5}
    (directory / "run.json").write_text(json.dumps(metadata))
    (directory / "summary.json").unlink()
    (directory / "stopped.json").write_text(
        json.dumps({"reason": "FAKE-KEY-12345 expired.", "online_steps": 8})
    )
    page = read_page(hybridrl.report(directory))
    assert "FAKE-KEY" not in page.text
    assert {"9.5", "<credential, not stored>"} <= set(page.get_texts("dd"))
    assert page.get_texts("pre")[0].endswith("--env-arg api_key=...")


def test_only_a_report_is_overwritten(directory, tmp_path):
    for _ in range(2):
        assert hybridrl.report(directory, tmp_path / "page.html") == tmp_path / "page.html"
    for out in (directory / "policy.safetensors", directory):
        with pytest.raises(hybridrl.InputError, match="not overwritten"):
            hybridrl.report(directory, out)
    with pytest.raises(hybridrl.InputError, match="Cannot write"):
        hybridrl.report(directory, tmp_path / "absent" / "page.html")
    assert hybridrl.load_policy(directory)


@pytest.mark.slow
def test_a_report_loads_no_heavy_library(directory):
    script = "import sys, hybridrl; hybridrl.report(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, directory], text=True).split()
    assert not {"jax", "jinja2", "matplotlib", "scipy"} & set(loaded)
