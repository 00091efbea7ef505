import json

import probes
import pytest
from algorithms.value_support import make_extrapolation_probe

import hybridrl

SHORT = {"algo": "finetune", "steps": 800, "check_episodes": 2, "test_episodes": 2}
ONE_ITERATION = {"pretraining_rounds": 1}
TABLE = {"oracle": "tabular", "horizon": 3}
BASES = {
    "deep-hyq": ONE_ITERATION,
    "dqfd": ONE_ITERATION,
    "rlpd": ONE_ITERATION,
    "hyq": TABLE,
    "hac": TABLE,
    "hnpg": {
        "round_steps": 128,
        "critic_steps": 32,
        "actor_rows": 128,
        "max_kl": 0.2,
        "pretraining_rounds": 10,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("base", BASES)
def test_each_base_learns_from_the_dataset_and_then_without_it(base, tmp_path):
    env = (
        (lambda: probes.ContinuousActionWrapper(probes.delayed_reward()))
        if base == "rlpd"
        else probes.delayed_reward
    )
    settings = SHORT | {"base": base} | BASES[base]
    run = hybridrl.train(env, hybridrl.collect(env, steps=300), out=tmp_path, settings=settings)
    first, *_, last = run.metrics
    assert (first["online_steps"], first["offline_share"], first["return_mean"]) == (0, 1, 1)
    assert (last["offline_share"], "bellman_error_offline" in last) == (0, False)
    assert last["updates"] > first["updates"]
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["base"] == base
    assert hybridrl.evaluate(tmp_path, env, episodes=2)["return_mean"] == 1


@pytest.mark.slow
def test_the_pretrained_policy_collects_the_warm_up(tmp_path):
    dataset, path = (
        hybridrl.collect(make_extrapolation_probe, lambda observation: 0, steps=300),
        tmp_path / "online.npz",
    )
    settings = SHORT | {"offline_updates": 32, "steps": 256, "epsilon": 0, "final_epsilon": 0}
    run = hybridrl.train(make_extrapolation_probe, dataset, settings=settings, save_experience=path)
    assert {check["updates"] for check in run.metrics} == {20 * 32}
    assert not hybridrl.load_dataset(path).transitions().actions.any()


@pytest.mark.slow
def test_online_steps_override_a_misleading_dataset():
    dataset = hybridrl.collect(lambda: probes.Scripted([[(1, None), (0, None)]] * 2), steps=300)
    run = hybridrl.train(
        probes.delayed_reward, dataset, settings=SHORT | ONE_ITERATION | {"epsilon": 0.5, "steps": 1500}
    )
    assert (run.metrics[0]["return_mean"], run.metrics[-1]["return_mean"]) == (0.5, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base": "bc"}, "bc ignores rewards"),
        ({"base": "dqn"}, "dqn does not learn from offline data"),
        ({"base": "finetune"}, "its own base"),
        ({"base": "cqll"}, "Unknown algorithm 'cqll'"),
        ({"base": "deep-hyq", "penalty": 1}, "Unknown setting 'penalty'"),
    ],
)
def test_unsound_bases_are_rejected(settings, message):
    with pytest.raises(hybridrl.InputError, match=message):
        hybridrl.train(probes.delayed_reward, settings=SHORT | settings)
