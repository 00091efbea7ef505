import faults
import gymnasium as gym
import numpy as np
import probes
import pytest
from stopping import compute_run_fingerprint, interrupt_after_snapshots

import hybridrl

pytestmark = pytest.mark.slow

QUICK = {"test_episodes": 10, "check_episodes": 10, "check_every": 200}
HYQ = {"horizon": 12, "episodes": 32}
DEEP = {"algo": "deep-hyq", "offline_updates": 64}
DISTILLATION = DEEP | {"bonus_kind": "distillation"}


def make_deceptive_chain(scale=1.0):
    """Terminating at once earns 0.3. The last state earns 1, after 12 correct actions out of three each."""
    moves = [[(0.0, None)] * 3 for _ in range(12)]
    for index, onward in enumerate([1, 2, 0, 0, 1, 2, 1, 0, 2, 2, 1, 0]):
        moves[index][onward] = (0.0, index + 1) if index < 11 else (scale, None)
    moves[0][0] = (0.3 * scale, None)
    return probes.Scripted(moves)


def train(env=make_deceptive_chain, out=None, **settings):
    dataset = hybridrl.collect(env, {(lambda _: 0): 0.8, "random": 0.2}, steps=200)
    return hybridrl.train(env, dataset, out=out, settings=QUICK | settings)


@pytest.mark.parametrize(
    "learner",
    [*(HYQ | {"oracle": oracle} for oracle in ("tabular", "linear", "latent", "mlp")), DEEP, DISTILLATION],
    ids=[
        "counts",
        "elliptical-linear",
        "elliptical-latent",
        "distillation-mlp",
        "counts-deep",
        "distillation-deep",
    ],
)
def test_only_the_bonus_finds_the_path_that_the_dataset_misses(learner, tmp_path):
    found = train(out=tmp_path, bonus=1, steps=6000, target_return=0.6, **learner).summary
    assert found["return_mean"] == 1
    assert hybridrl.load_policy(tmp_path).act(0) == 1
    base = train(steps=2 * found["online_steps"], **learner).summary
    assert base["return_mean"] == pytest.approx(0.3)


@pytest.mark.parametrize(
    "learner",
    [HYQ, DISTILLATION, DISTILLATION | {"reward_power": 0.5}],
    ids=["hyq", "deep-hyq", "compressed"],
)
def test_the_scale_of_rewards_changes_nothing(learner, tmp_path):
    def actions(scale):
        dataset = hybridrl.collect(lambda: make_deceptive_chain(scale), steps=200)
        settings, path = QUICK | learner | {"bonus": 1, "steps": 300}, tmp_path / f"{scale}.npz"
        hybridrl.train(lambda: make_deceptive_chain(scale), dataset, settings=settings, save_experience=path)
        return hybridrl.load_dataset(path).transitions().actions

    assert np.array_equal(actions(1024), actions(2**-10))


def test_it_explores_before_any_reward_is_seen():
    def make_reward_free_start():
        env = make_deceptive_chain()
        env.moves[0][0] = (0.0, None)
        return env

    for learner in (HYQ, DEEP):
        settings = QUICK | learner | {"bonus": 1, "steps": 8000, "target_return": 0.6}
        assert hybridrl.train(make_reward_free_start, settings=settings).summary["return_mean"] == 1


def test_a_weight_of_zero_is_the_base_learner(tmp_path):
    base, zero = (
        train(out=tmp_path / str(len(variant)), steps=300, **DEEP, **variant)
        for variant in ({}, {"bonus": 0})
    )
    assert compute_run_fingerprint(zero) == compute_run_fingerprint(base)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (make_deceptive_chain, HYQ | {"episodes": 8}),
        (faults.make_faulty_cartpole, {"horizon": 5, "oracle": "latent", "episodes": 8}),
        (make_deceptive_chain, HYQ | {"bonus_kind": "distillation"}),
        (make_deceptive_chain, DISTILLATION | {"priority_exponent": 0.6, "replay_size": 150}),
        (lambda: gym.make("Pendulum-v1", max_episode_steps=20), {"offline_updates": 32, "hidden": [8]}),
    ],
    ids=["counts", "elliptical", "distillation", "deep-hyq", "rlpd"],
)
def test_a_resumed_run_equals_an_uninterrupted_one(env, settings, tmp_path, monkeypatch):
    dataset, settings = hybridrl.collect(env, steps=200), QUICK | settings | {"bonus": 1, "steps": 400}
    complete = hybridrl.train(env, dataset, out=tmp_path / "whole", settings=settings)
    interrupt_after_snapshots(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        hybridrl.train(env, dataset, out=tmp_path / "pieces", settings=settings)
    assert compute_run_fingerprint(hybridrl.resume(tmp_path / "pieces", env)) == compute_run_fingerprint(
        complete
    )


def test_a_stuck_run_can_continue_with_a_bonus_and_then_without(tmp_path):
    assert train(out=tmp_path, steps=500, **HYQ).summary["return_mean"] == pytest.approx(0.3)
    assert (
        hybridrl.resume(tmp_path, make_deceptive_chain, steps=4000, settings={"bonus": 1}).summary[
            "return_mean"
        ]
        == 1
    )
    assert (
        hybridrl.resume(tmp_path, make_deceptive_chain, steps=4500, settings={"bonus": 0}).summary[
            "return_mean"
        ]
        == 1
    )


def test_switching_it_off_stops_the_explorer_at_once(tmp_path):
    train(out=tmp_path / "run", steps=10, bonus=1, epsilon=0, **HYQ)

    def deviates(bonus):
        with hybridrl.Agent.resume(tmp_path / "run", settings={"bonus": bonus}) as agent:
            return any(agent.act(index) != agent.policy.act(index) for index in [0] * 20)

    assert (deviates(1), deviates(0)) == (True, False)


def test_the_guided_preset_rejects_it():
    with pytest.raises(hybridrl.InputError, match="guided takes no bonus"):
        train(algo="deep-hyq", preset="guided", bonus=1)


@pytest.mark.parametrize("settings", [{"bonus": -1}, {"bonus": "nan"}, {"bonus_kind": "x"}, {"algo": "ppo"}])
def test_bad_settings_are_rejected(settings):
    with pytest.raises(hybridrl.InputError, match="bonus"):
        train(**{"bonus": 1} | settings)
