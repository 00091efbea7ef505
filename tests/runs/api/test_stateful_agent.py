"""An `Agent` whose behavior policy has state."""

import filter_policy
import pytest
from filter_policy import compute_expected_actions

import hybridrl
from hybridrl.algorithms import catalogue


@pytest.fixture
def agent(monkeypatch):
    monkeypatch.setattr(catalogue, "_REGISTERED", {})
    hybridrl.register_algorithm("filter", filter_policy.FilterLearner)
    env = filter_policy.make_env()
    return hybridrl.Agent(
        env.observation_space, env.action_space, algo="filter", settings={"check_every": 36}
    )


def run_episode(agent, seed, get_act_count=lambda step: 1, max_steps=None):
    """Assert that each `act` agrees with the filter over all of the episode's observations."""
    env = filter_policy.make_env()
    observations, is_done = [env.reset(seed=seed)[0]], False
    while not is_done and len(observations) - 1 != max_steps:
        observation, expected = observations[-1], compute_expected_actions(observations)[-1]
        for _ in range(get_act_count(len(observations) - 1)):
            assert agent.act(observation) == expected
        next_observation, reward, terminated, truncated, _ = env.step(expected)
        agent.observe(observation, expected, reward, next_observation, terminated, truncated)
        agent.update()
        observations.append(next_observation)
        is_done = terminated or truncated


@pytest.mark.parametrize(
    "get_act_count",
    [lambda step: 1, lambda step: 2, lambda step: step % 2, lambda step: int(step > 4)],
    ids=["one-act", "repeated-act", "observe-without-act", "late-first-act"],
)
def test_the_state_advances_once_a_step_and_resets_with_the_episode(agent, get_act_count):
    for seed in range(6):
        run_episode(agent, seed, get_act_count)
    assert agent.close().metrics[-1]["updates"] > 1  # The state outlived replacements of the policy.


def test_an_abandoned_episode_leaves_no_state(agent):
    for seed in range(4):
        run_episode(agent, seed, max_steps=5)
    assert agent.steps == 20


def test_an_action_that_is_never_observed_leaves_no_state(agent):
    for seed in range(4):
        agent.act([0, 0, (-1) ** seed, 0])
        run_episode(agent, seed, lambda step: int(step > 0))
    assert agent.steps > 20
