"""What the contract test does not cover: other action spaces, a standard task and invalid input."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import probes
import pytest
from gymnasium import spaces

import hybridrl

SMALL_SETTINGS = {"round_steps": 256, "critic_steps": 32, "actor_rows": 128, "max_kl": 0.1}


class TargetActionEnv(gym.Env):
    """One step, whose reward is minus the squared distance from the action `best`."""

    observation_space = spaces.Discrete(2)

    def __init__(self, action_space, best=0):
        self.action_space, self.best = action_space, best

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        assert action in self.action_space
        return 0, -float(np.sum((action - self.best) ** 2)), True, False, {}


@pytest.mark.parametrize(
    ("space", "best"),
    [
        (spaces.Box(np.float32([[-7, 100]]), np.float32([[3, 110]])), [[-4, 110]]),
        (spaces.MultiDiscrete([2, 3], start=[1, -1]), [2, 0]),
    ],
)
@pytest.mark.slow
def test_actions_of_any_bounds_and_shape(space, best):
    run = hybridrl.train(
        lambda: TargetActionEnv(space, np.array(best)), algo="trpo", steps=5000, settings=SMALL_SETTINGS
    )
    np.testing.assert_allclose(run.policy.act(0), best, atol=0.5)


@pytest.mark.parametrize("space", [spaces.Box(-1, 1), spaces.Discrete(3, start=-1)])
@pytest.mark.slow
def test_gae_improves_the_actor_without_the_critic(space):
    settings = SMALL_SETTINGS | {"gae": True, "learning_rate": 1e-12}  # The critic stays untrained.
    run = hybridrl.train(lambda: TargetActionEnv(space, 0.7), algo="trpo", steps=4000, settings=settings)
    np.testing.assert_allclose(run.policy.act(0), 1 if space.shape == () else 0.7, atol=0.2)


@pytest.mark.slow
def test_trpo_solves_cartpole_with_its_defaults():
    run = hybridrl.train("CartPole-v1", algo="trpo", steps=40_000, target_return=400)
    assert run.summary["reached_target"]


@pytest.mark.slow
def test_trpo_ignores_the_offline_dataset():
    dataset = hybridrl.collect(probes.delayed_reward, steps=100)
    with_dataset, without_dataset = (
        hybridrl.train(probes.delayed_reward, data, algo="trpo", steps=256, settings=SMALL_SETTINGS).metrics[
            -1
        ]
        for data in (dataset, None)
    )
    assert with_dataset["bellman_error_online"] == without_dataset["bellman_error_online"]
    assert with_dataset["offline_share"] == 0


@pytest.mark.slow
def test_a_saved_policy_acts_without_jax(tmp_path):
    hybridrl.train(probes.delayed_reward, algo="trpo", steps=1000, settings=SMALL_SETTINGS, out=tmp_path)
    script = "import sys, hybridrl; print(hybridrl.load_policy(sys.argv[1]).act(1), 'jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "1 False\n"


def make_dataset_without_steps():
    rows = vars(hybridrl.collect(probes.cliff, steps=200).transitions())
    names = ("observations", "actions", "rewards", "next_observations", "terminations")
    return {name: rows[name][np.random.default_rng(0).permutation(200)] for name in names}


@pytest.mark.parametrize(
    ("env", "make_dataset", "settings", "message"),
    [
        ("Pendulum-v1", None, {"algo": "hac"}, "Discrete action space"),
        (probes.cliff, None, {"algo": "hac"}, "needs a horizon"),
        (probes.cliff, None, {"algo": "hnpg", "stepwise": True}, "needs a horizon"),
        (probes.cliff, make_dataset_without_steps, {"algo": "hac", "horizon": 3}, "algo='hnpg'"),
        (probes.cliff, make_dataset_without_steps, {"algo": "hnpg", "horizon": 3}, "stepwise=false"),
        (lambda: TargetActionEnv(spaces.Box(0, np.inf, (1,))), None, {"algo": "hnpg"}, "no bounds"),
    ],
)
def test_an_unsupported_task_is_rejected(env, make_dataset, settings, message):
    with pytest.raises(hybridrl.InputError, match=message):
        hybridrl.train(env, make_dataset and make_dataset(), settings=settings)
