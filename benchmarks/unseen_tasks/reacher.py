"""MuJoCo's Reacher-v5, with three torques for each of its two joints."""

import gymnasium
import numpy as np
from race_tasks import reacher_arm

KIND = "vector, MultiDiscrete actions"
EPSILON = 0.3

_TORQUE = 0.1
_arm = reacher_arm()


def make_env() -> gymnasium.Env:
    action_space = gymnasium.spaces.MultiDiscrete([3, 3])
    env = gymnasium.make("Reacher-v5")
    return gymnasium.wrappers.TransformAction(env, lambda action: _TORQUE * (action - 1), action_space)


def select_action(observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < EPSILON:
        return rng.integers(3, size=2)
    return np.rint(_arm(observation) / _TORQUE).clip(-1, 1).astype(int) + 1
