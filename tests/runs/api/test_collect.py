import numpy as np
import probes
import pytest

import hybridrl
from hybridrl import InputError


def create_constant_policy(action):
    return lambda observation: action


def test_each_policy_gets_its_fraction_of_the_steps_in_separate_episodes():
    transitions = hybridrl.collect(
        "MountainCar-v0", {create_constant_policy(0): 3, create_constant_policy(2): 1}, steps=1000
    ).transitions()
    assert np.bincount(transitions.actions).tolist() == [750, 0, 250]
    assert np.bincount(transitions.episode_ids).tolist() == [200, 200, 200, 150, 200, 50]
    assert transitions.truncations.sum() == 6


@pytest.mark.parametrize("env", ["CartPole-v1", "MountainCar-v0"])  # With a vector form, and without.
def test_parallel_collection_keeps_the_fractions_and_complete_episodes(monkeypatch, env):
    monkeypatch.setattr("hybridrl.runs.api.collect._MAX_SEQUENTIAL_STEPS", 0)
    monkeypatch.setattr("hybridrl.runs.api.collect._STEPS_PER_CHUNK", 7)
    received = []
    dataset = hybridrl.collect(
        env,
        {"random": 5, lambda observation: received.append(observation) or 0: 1},
        steps=1260,
        episode_limit=50,
    )
    transitions = dataset.transitions()
    assert len(transitions) == 1260
    assert np.array_equal(transitions.observations[1050:], received)
    assert set(np.flatnonzero(transitions.truncations & (transitions.steps < 49))) <= {1049, 1259}


@pytest.mark.slow
def test_a_saved_run_and_a_named_function(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_collect_policy.py").write_text("def act(observation):\n    return 0\n")
    hybridrl.train(probes.delayed_reward, horizon=2, steps=500, out="best")
    dataset = hybridrl.collect(probes.delayed_reward, ["best:80%", "my_collect_policy:act"], steps=100)
    assert dataset.episode_returns.tolist() == [1] * 40 + [0.5] * 20


def test_a_function_gets_raw_observations():
    dataset = hybridrl.collect(
        lambda: probes.cue("dict"), lambda observation: observation["arm"]["angle"][0] > 0, steps=20
    )
    assert dataset.episode_returns.tolist() == [1] * 20


def test_random_continuous_actions_fill_their_bounds():
    actions = hybridrl.collect("Pendulum-v1", steps=500).transitions().actions
    assert actions.shape == (500, 1)
    assert (actions.min(), actions.max()) == pytest.approx((-2, 2), abs=0.05)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (create_constant_policy(7), "returned 7"),
        (create_constant_policy(0.5), "returned 0.5"),
        ("randm", "no policy at 'randm'"),
        ("probes:nothing", "no function 'nothing'"),
        (["random:1", "random"], "leave nothing"),
        ("random:-1", "not negative"),
    ],
)
def test_invalid_policies_are_rejected(policy, message):
    with pytest.raises(InputError, match=message):
        hybridrl.collect("CartPole-v1", policy, steps=10)


@pytest.mark.parametrize("name", ["existing.npz", "dataset.xyz"])
def test_an_invalid_destination_is_rejected_before_any_step(tmp_path, name):
    (tmp_path / "existing.npz").write_text("content")
    with pytest.raises(InputError, match=name[-4:]):
        hybridrl.collect(
            "CartPole-v1", lambda observation: pytest.fail("stepped"), steps=1, out=tmp_path / name
        )
