"""The vault's dynamics, observations and expert."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import hybridrl
from hybridrl.envs.vault import (
    STARTS,
    Vault,
    VaultState,
    compute_transition,
    expert,
    find_nonterminal_states,
    render_state,
)

ENV_ID = "hybridrl/Vault-v0"
WAIT, UP, RIGHT, DOWN, LEFT = range(5)


@pytest.mark.parametrize(
    ("state", "move", "expected"),
    [
        (VaultState(1, 12), DOWN, (VaultState(2, 12, 1), 0, False)),
        (VaultState(1, 12), UP, (VaultState(1, 12, 1), 0, False)),
        (VaultState(1, 12, phase=7), WAIT, (VaultState(1, 12, 0), 0, False)),
        (VaultState(2, 11), DOWN, (VaultState(3, 11, 1), 0, True)),
        (VaultState(4, 13, phase=3), DOWN, (VaultState(4, 13, 4), 0, False)),
        (VaultState(2, 1), UP, (VaultState(1, 1, 1, prizes=1), 1, False)),
        (VaultState(2, 1, prizes=1), UP, (VaultState(1, 1, 1, prizes=1), 0, False)),
        (VaultState(2, 16), RIGHT, (VaultState(2, 16, 1), 0, False)),
        (VaultState(2, 16, prizes=1), RIGHT, (VaultState(2, 17, 1, prizes=2), 3, False)),
        (VaultState(2, 16, prizes=2), RIGHT, (VaultState(2, 17, 1, prizes=2), 0, False)),
        (VaultState(2, 25, prizes=2), UP, (VaultState(1, 25, 1, prizes=3), 6, True)),
        (VaultState(4, 13), WAIT, (VaultState(4, 13, 1), 0, True)),
        (VaultState(4, 13), LEFT, (VaultState(4, 12, 1), 0, True)),
        (VaultState(3, 12), DOWN, (VaultState(4, 12, 1), 0, False)),
    ],
    ids=[
        *("floor", "wall", "orbit", "lava", "pillar"),
        *("key", "key rewards once", "locked door", "door", "door rewards once", "treasure"),
        *("skull arrives", "skull is met head on", "skull has left"),
    ],
)
def test_transition(state, move, expected):
    assert compute_transition(state, move) == expected


def test_one_move_in_ten_slips_to_any_direction():
    env, positions = Vault(), []
    env.reset(seed=0)
    for _ in range(4000):
        env.state = VaultState(2, 6)
        env.step(WAIT)
        positions.append(env.state[:2])
    frequencies = [positions.count(position) / 4000 for position in [(2, 6), (1, 6), (3, 6), (2, 5), (2, 7)]]
    assert frequencies == pytest.approx([0.9, 0.025, 0.025, 0.025, 0.025], abs=0.01)


def test_every_state_has_a_distinct_observation():
    states = find_nonterminal_states()
    assert len({render_state(state).tobytes() for state in states}) == len(states) > 1000


def test_it_is_a_gymnasium_environment_that_renders():
    env = gymnasium.make(ENV_ID, render_mode="rgb_array")
    check_env(env.unwrapped)
    frame, _ = env.reset(seed=0)
    assert frame.shape == (18, 18, 3)
    assert np.array_equal(env.render()[::16, ::16], frame)
    assert len({env.reset(seed=seed)[0].tobytes() for seed in range(300)}) == len(STARTS) == 40


def test_invalid_calls_are_rejected():
    with pytest.raises(hybridrl.InputError, match="rgb_array"):
        Vault("human")
    with pytest.raises(gymnasium.error.ResetNeeded):
        Vault().step(WAIT)
    (env := Vault()).reset(seed=0)
    with pytest.raises(hybridrl.InputError, match="0 to 4"):
        env.step(-1)


def compute_returns(policy, episode_count):
    env, returns = gymnasium.make(ENV_ID, disable_env_checker=True), np.zeros(episode_count)
    for episode in range(episode_count):
        observation, is_done = env.reset(seed=episode)[0], False
        while not is_done:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            returns[episode] += reward
            is_done = terminated or truncated
    return returns


@pytest.mark.slow
def test_the_expert_mostly_succeeds_and_a_random_policy_gets_no_reward():
    rng = np.random.default_rng(0)
    assert (compute_returns(expert, 300) == 10).mean() > 0.5
    assert not compute_returns(lambda observation: rng.integers(5), 300).any()
