"""The guarantees of docs/extending.md for a registered algorithm, beyond what its snippets test."""

import sys

import pytest
from docs.manual import ROOT, get_snippets

import hybridrl
from hybridrl.algorithms import catalogue
from hybridrl.algorithms.hyq import HyQ
from hybridrl.algorithms.learner import Learner

QUICK = {"algo": "table-q", "check_episodes": 2, "test_episodes": 2}


def unregister():
    sys.modules.pop("table_q", None)
    catalogue._REGISTERED.clear()


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    (code,) = [
        code for *_, code in get_snippets(ROOT / "docs" / "extending.md") if code.startswith("# table_q")
    ]
    (tmp_path / "table_q.py").write_text(code, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HYBRIDRL_PLUGINS", "table_q")
    yield
    unregister()


@pytest.mark.slow
def test_resuming_needs_the_module_named_again_and_the_policy_does_not(monkeypatch):
    run = hybridrl.train("FrozenLake-v1", steps=512, out="run", settings=QUICK)
    unregister()
    with monkeypatch.context() as patch:
        patch.delenv("HYBRIDRL_PLUGINS")
        assert hybridrl.load_policy("run").act(0) == run.policy.act(0)
        with pytest.raises(hybridrl.InputError, match=r"Unknown algorithm 'table-q'.*HYBRIDRL_PLUGINS"):
            hybridrl.resume("run", steps=1024)
        assert "table_q" not in sys.modules
    assert hybridrl.resume("run", steps=1024).summary["learner"] == {"updates": 16}


@pytest.mark.slow
def test_the_processes_of_a_comparison_find_it():
    settings = QUICK | {"table-q.discount": 0.9}
    result = hybridrl.compare("FrozenLake-v1", out="study", seeds=1, steps=128, settings=settings)
    assert (list(result.arms), len(result.failures)) == (["table-q"], 0)


@pytest.mark.slow
def test_a_plugin_that_is_missing_is_named(monkeypatch):
    monkeypatch.setenv("HYBRIDRL_PLUGINS", "table_q, absent")
    with pytest.raises(hybridrl.InputError, match="Cannot import 'absent'"):
        hybridrl.train("FrozenLake-v1", settings=QUICK)


@pytest.mark.parametrize(
    ("name", "learner", "message"),
    [
        ("hyq", HyQ, "is taken"),
        ("auto", HyQ, "is taken"),
        ("my.algo", HyQ, "letters, digits and hyphens"),
        ("mine", dict, "subclass of Learner"),
        ("mine", type("Old", (HyQ,), {"variant": None}), "`variant`, which is never called"),
        ("mine", Learner, "needs a `Config`"),
    ],
)
def test_a_bad_registration_is_rejected(name, learner, message):
    with pytest.raises(hybridrl.InputError, match=message):
        hybridrl.register_algorithm(name, learner)
