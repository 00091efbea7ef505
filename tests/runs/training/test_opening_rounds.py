"""The offline iterations before the first online step, whose number is the setting `opening_rounds`."""

from functools import partial

import probes
import pytest
from stopping import compute_run_fingerprint, interrupt_after_snapshots

import hybridrl

pytestmark = pytest.mark.slow

SHORT_RUN = {"steps": 96, "offline_updates": 32, "hidden": [16], "test_episodes": 2, "check_episodes": 2}
UNREACHABLE_TARGET = {"target_return": 1e6}


def make_continuous_probe():
    return probes.ContinuousActionWrapper(probes.delayed_reward())


def train_probe(env=make_continuous_probe, out=None, **settings):
    return hybridrl.train(env, hybridrl.collect(env, steps=300), out=out, settings=SHORT_RUN | settings)


def get_offline_update_counts(metrics):
    return [row["updates"] for row in metrics if not row["online_steps"]]


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        (make_continuous_probe, UNREACHABLE_TARGET, [32, 64, 96, 128]),
        (make_continuous_probe, {}, [32]),
        (make_continuous_probe, {"opening_rounds": 2}, [32, 64]),
        (make_continuous_probe, UNREACHABLE_TARGET | {"offline_updates": 0}, [0]),
        (make_continuous_probe, UNREACHABLE_TARGET | {"algo": "sac"}, []),
        (
            make_continuous_probe,
            UNREACHABLE_TARGET | {"algo": "finetune", "base": "rlpd", "pretraining_rounds": 2},
            [64],
        ),
        (probes.delayed_reward, UNREACHABLE_TARGET | {"algo": "deep-hyq"}, [32]),
        (probes.delayed_reward, {"algo": "deep-hyq", "opening_rounds": 3}, [32, 64, 96]),
    ],
)
def test_each_offline_iteration_is_evaluated_before_the_first_online_step(env, settings, expected):
    run = train_probe(env, **settings)
    assert get_offline_update_counts(run.metrics) == expected
    assert run.summary["online_steps"] == SHORT_RUN["steps"]


def test_a_confirmed_target_ends_the_offline_iterations():
    assert len(train_probe(target_return=-1).metrics) == 1


@pytest.mark.parametrize("settings", [{}, {"offline_updates": 0}])
def test_an_interruption_neither_skips_nor_adds_an_offline_iteration(settings, tmp_path, monkeypatch):
    start_run = partial(train_probe, **UNREACHABLE_TARGET, **settings)
    uninterrupted = start_run(out=tmp_path / "uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_snapshots(patch, 4)
        start_run(out=tmp_path / "stopped")
    assert compute_run_fingerprint(
        hybridrl.resume(tmp_path / "stopped", make_continuous_probe)
    ) == compute_run_fingerprint(uninterrupted)


def test_an_agent_runs_the_same_offline_iterations_as_train():
    env = make_continuous_probe()
    dataset = hybridrl.collect(make_continuous_probe, steps=300)
    settings = {"offline_updates": 32, "hidden": [16], "opening_rounds": 4}
    run = hybridrl.Agent(env.observation_space, env.action_space, dataset, settings=settings).close()
    assert get_offline_update_counts(run.metrics) == [32, 64, 96, 128]
