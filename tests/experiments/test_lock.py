"""The lock and its two offline datasets, against their specification."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.linalg import hadamard

from hybridrl import InputError
from hybridrl.experiments.lock import ENV_ID, make_dataset

HORIZON = 10
COMBINATION = gymnasium.make(ENV_ID, horizon=HORIZON, lock_seed=3).unwrapped.lock.combination


def invert_hadamard(observations):
    width = observations.shape[-1]
    return observations @ hadamard(width) / width


def decode_states(observations):
    return invert_hadamard(observations)[..., :3].argmax(-1)


def get_correct_actions(observations, steps):
    return COMBINATION[steps, decode_states(observations) % 2]


def make_vector_env(count):
    return gymnasium.make_vec(ENV_ID, count, horizon=HORIZON, lock_seed=3)


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_lock_is_a_gymnasium_env_with_128_features_by_default():
    env = gymnasium.make(ENV_ID).unwrapped
    check_env(env)
    assert (env.horizon, env.observation_space.shape, env.action_space.n) == (100, (128,), 10)
    widths = [gymnasium.make(ENV_ID, horizon=horizon).observation_space.shape for horizon in (12, 13)]
    assert widths == [(16,), (32,)]


def test_the_combination_follows_lock_seed():
    same, other = (gymnasium.make(ENV_ID, horizon=HORIZON, lock_seed=seed).unwrapped.lock for seed in (3, 4))
    assert (same.combination == COMBINATION).all()
    assert (other.combination != COMBINATION).any()


@pytest.mark.parametrize("horizon", [0, 2.5, 10**6])
def test_invalid_horizon_is_rejected(horizon):
    with pytest.raises(InputError, match="horizon"):
        gymnasium.make(ENV_ID, horizon=horizon)


@pytest.mark.slow
def test_correct_actions_give_a_final_reward_and_observations_are_noisy_codes():
    env = make_vector_env(4000)
    observations, _ = env.reset(seed=0)
    for step in range(HORIZON):
        states, code = decode_states(observations), invert_hadamard(observations)
        noise = code - np.eye(16)[states] - np.eye(16)[3 + step]
        np.testing.assert_allclose(noise[:, :14].std(0), 0.1, atol=0.01)
        np.testing.assert_allclose(noise.mean(0), 0, atol=0.01)
        np.testing.assert_allclose(noise[:, 14:], 0, atol=1e-5)
        observations, rewards, terminations, truncations, _ = env.step(
            get_correct_actions(observations, step)
        )
        pairs = np.bincount(2 * states + decode_states(observations)) / 4000
        np.testing.assert_allclose(pairs, [0.25] * 4, atol=0.03)
        assert (rewards == (step == HORIZON - 1)).all()
        assert (terminations == (step == HORIZON - 1)).all() and not truncations.any()


@pytest.mark.parametrize("error_step", [0, 4, HORIZON - 1])
def test_wrong_action_gives_one_decoy_reward_and_enters_the_absorbing_state(error_step):
    env = make_vector_env(2000)
    observations, _ = env.reset(seed=0)
    for step in range(HORIZON):
        actions = (get_correct_actions(observations, step) + (step == error_step)) % 10
        observations, rewards, terminations, _, _ = env.step(actions)
        assert ((decode_states(observations) == 2) == (step >= error_step)).all()
        assert set(rewards) == ({0, 0.1} if step == error_step else {0})
        assert rewards.mean() == pytest.approx(0.05 * (step == error_step), abs=0.005)
        assert terminations.any() == (step == HORIZON - 1)


def test_the_vector_form_matches_the_single_one_and_resets_on_the_next_step():
    single, vector_env = gymnasium.make(ENV_ID, horizon=HORIZON, lock_seed=3), make_vector_env(1)
    assert vector_env.metadata["autoreset_mode"] is gymnasium.vector.AutoresetMode.NEXT_STEP
    observation = single.reset(seed=5)[0]
    np.testing.assert_array_equal(vector_env.reset(seed=5)[0][0], observation)
    for step in range(HORIZON):
        action = get_correct_actions(observation, step)
        outcome = single.step(action)[:4]
        np.testing.assert_equal([column[0] for column in vector_env.step(action[None])[:4]], list(outcome))
        observation = outcome[0]
    observations, rewards, terminations, _, _ = vector_env.step(np.array([0]))
    np.testing.assert_array_equal(observations[0], single.reset()[0])
    assert not rewards.any() and not terminations.any()


@pytest.mark.slow
def test_trajectory_dataset_is_nearly_optimal_episodes_with_one_uniform_action():
    dataset = make_dataset("trajectory", HORIZON, lock_seed=3, tuples=10_000)
    transitions = dataset.transitions()
    assert dataset.episode_lengths.tolist() == [HORIZON] * 10_000
    is_on_path, is_correct = (
        decode_states(transitions.observations) < 2,
        transitions.actions == get_correct_actions(transitions.observations, transitions.steps),
    )
    rates = [is_correct[is_on_path & (transitions.steps == step)].mean() for step in range(HORIZON)]
    np.testing.assert_allclose(rates, [0.91] * 5 + [0.1] + [0.91] * 4, atol=0.04)
    assert ((decode_states(transitions.next_observations) < 2) == (is_on_path & is_correct)).all()
    assert ((transitions.rewards == 1) == (is_on_path & is_correct & transitions.terminations)).all()


def test_occupancy_dataset_is_uniform_actions_from_good_states():
    transitions = make_dataset("occupancy", HORIZON, lock_seed=3, tuples=3000).transitions()
    assert np.bincount(transitions.steps).tolist() == [3000] * HORIZON
    assert (invert_hadamard(transitions.observations)[:, 3:].argmax(1) == transitions.steps).all()
    cells = np.bincount(10 * decode_states(transitions.observations) + transitions.actions) / len(transitions)
    np.testing.assert_allclose(cells, [0.05] * 20, atol=0.005)
    is_correct = transitions.actions == get_correct_actions(transitions.observations, transitions.steps)
    assert ((decode_states(transitions.next_observations) < 2) == is_correct).all()
    assert (transitions.terminations == (transitions.steps == HORIZON - 1)).all()


def test_unknown_dataset_kind_is_rejected():
    with pytest.raises(InputError, match="kind must be 'trajectory' or 'occupancy', not 'expert'"):
        make_dataset("expert")
