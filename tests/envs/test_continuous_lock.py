from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import hybridrl
from hybridrl.envs.continuous_lock import SoftmaxLock
from hybridrl.envs.factory import open_env_factory
from hybridrl.experiments.continuous_lock import ENV_ID, make_dataset
from hybridrl.runs.evaluation.rollouts import run_episodes


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_it_is_a_gymnasium_environment_with_a_vector_form():
    env, vector = gym.make(ENV_ID, horizon=3), gym.make_vec(ENV_ID, 4, "vector_entry_point", horizon=3)
    check_env(env.unwrapped, skip_render_check=True)
    assert env.action_space == vector.single_action_space == gym.spaces.Box(0, 1, (10,))


@pytest.mark.parametrize(("correct", "others", "margin"), [(0.5, 0.5, 0), (0.7, 0.4, 0.3), (5, 0.8, 0.2)])
def test_the_action_is_drawn_from_a_softmax_within_the_bounds(correct, others, margin):
    lock, actions = SoftmaxLock(1, 0), np.full((40_000, 10), float(others))
    actions[:, lock.combination[0, 0]] = correct
    _, rewards = lock.advance(np.zeros(40_000, int), 0, actions, np.random.default_rng(0))
    assert (rewards == 1).mean() == pytest.approx(1 / (1 + 9 * np.exp(-margin / 0.1)), abs=0.01)


def test_the_paper_rules_pay_the_decoy_at_the_last_step_and_do_not_clip():
    vector = gym.make_vec(ENV_ID, 10_000, "vector_entry_point", horizon=3, paper_rules=True)
    vector.reset(seed=0)
    rewards = np.array([vector.step(np.zeros((10_000, 10)))[1] for _ in range(3)])
    assert not rewards[:2].any()
    assert (rewards[2] == 0.1).mean() == pytest.approx(0.5, abs=0.02)
    lock = gym.make(ENV_ID, horizon=1, paper_rules=True).unwrapped.lock
    actions = np.tile(1 + 4 * np.eye(10)[lock.combination[0, 0]], (100, 1))  # Clipping would make them equal.
    assert (lock.advance(np.zeros(100, int), 0, actions, np.random.default_rng(0))[1] == 1).all()
    dataset = make_dataset(horizon=3, episodes=100, paper_rules=True)
    assert not dataset.table.rewards[dataset.table.steps < 2].any()


def test_the_dataset_has_one_hot_actions_except_once_per_episode():
    dataset = make_dataset(horizon=5, episodes=4000)
    assert dataset.episode_lengths.tolist() == [5] * 4000
    assert (dataset.table.actions.max(1) < 1).mean() == pytest.approx(1 / 5, abs=0.01)
    assert (dataset.episode_returns == 1).mean() == pytest.approx((4 / 5 + 1 / 50) ** 5, abs=0.025)


def compute_success_rate(directory, horizon):
    policy, rng = replace(hybridrl.load_policy(directory).model, is_stochastic=True), np.random.default_rng(1)
    with open_env_factory(ENV_ID, {"horizon": horizon}) as env_factory:
        return np.mean(
            np.array(run_episodes(policy, env_factory.create_runner(500, rng), 500, rng).returns) == 1
        )


@pytest.mark.parametrize(("algo", "min_rate", "max_rate"), [("hnpg", 0.5, 1), ("trpo", 0, 0.01)])
@pytest.mark.slow
def test_only_hybrid_training_solves_the_lock(algo, min_rate, max_rate, tmp_path):
    settings = {"algo": algo, "horizon": 6, "log_episodes": 5000, "round_steps": 3000, "steps": 15_000}
    hybridrl.reproduce("continuous-lock", tmp_path, settings=settings | {"critic_steps": 64})
    assert min_rate <= compute_success_rate(tmp_path, 6) <= max_rate
