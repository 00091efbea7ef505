"""If the function class is not Bellman complete, on-policy returns correct the error of bootstrapping."""

import gymnasium as gym
import numpy as np
import pytest

import hybridrl

pytestmark = pytest.mark.slow

OPTIMAL_RETURN, IMMEDIATE_REWARD = 1, 0.1


class PeakedValueEnv(gym.Env):
    """Action 0 stays at x = 0, where the second step pays 1. Action 1 pays 0.1 and moves to x = ±1.

    The second step's value peaks at 0, and its best linear fit is constant. A linear critic that bootstraps
    from that fit predicts the same future value after both actions, so it prefers the immediate reward.
    """

    horizon = 2
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = None
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.x is not None:
            return np.float32([self.x]), float(self.x == 0), True, False, {}
        self.x = action * self.np_random.choice([-1, 1])
        return np.float32([self.x]), IMMEDIATE_REWARD * action, False, False, {}


def get_evaluation_returns(algo, oracle, seed=0, **settings):
    dataset = hybridrl.collect(PeakedValueEnv, steps=1000, seed=seed)
    settings = {"steps": 4000, "check_episodes": 10, "test_episodes": 10} | settings
    run = hybridrl.train(PeakedValueEnv, dataset, algo=algo, oracle=oracle, seed=seed, settings=settings)
    return [row["return_mean"] for row in run.metrics] + [run.summary["return_mean"]]


@pytest.mark.parametrize("seed", range(3))
def test_with_the_same_linear_class_hyq_is_suboptimal_and_hac_is_optimal(seed):
    assert max(get_evaluation_returns("hyq", "linear", seed)) == pytest.approx(IMMEDIATE_REWARD)
    assert min(get_evaluation_returns("hac", "linear", seed)[-5:]) == OPTIMAL_RETURN


def test_hyq_is_optimal_with_a_nonlinear_class():
    assert get_evaluation_returns("hyq", "latent", steps=0)[-1] == OPTIMAL_RETURN


def test_hac_is_suboptimal_without_on_policy_returns():
    assert max(get_evaluation_returns("hac", "linear", steps=0)) == pytest.approx(IMMEDIATE_REWARD)
