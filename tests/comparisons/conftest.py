import logging
import shutil
import sys
import time
from pathlib import Path

import pytest

import hybridrl
from hybridrl.comparisons import comparison


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    """The arguments of a small comparison, whose module is importable only through `sys.path`."""
    for name in ("modules", "flags", "project"):
        (tmp_path / name).mkdir()
    shutil.copy(Path(__file__).with_name("matching_task.py"), tmp_path / "modules")
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delenv("PJRT_NPROC", raising=False)
    hybridrl.collect("matching_task:MatchingEnv", "random", steps=120, out="log.npz")
    yield {
        "env": "matching_task:MatchingEnv",
        "data": "log.npz",
        "env_args": {"flag_directory": str(tmp_path / "flags")},
        "algo": "hyq",
        "oracle": "tabular",
        "steps": 60,
        "seeds": 2,
        "settings": {"check_episodes": 10, "test_episodes": 10},
        "out": "out",
    }
    del sys.modules["matching_task"]


@pytest.fixture
def flag_directory(arguments):
    return Path(arguments["env_args"]["flag_directory"])


@pytest.fixture
def in_process(monkeypatch):
    """Run jobs in the test's process, which saves starting a worker."""
    monkeypatch.setattr(comparison, "run_in_processes", lambda jobs, _: ((job, job.run()) for job in jobs))
    logger = logging.getLogger("hybridrl")
    level = logger.level
    yield
    logger.setLevel(level)


@pytest.fixture
def wait_until():
    def wait_until(condition):
        deadline = time.monotonic() + 300
        while not (result := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return result

    return wait_until
