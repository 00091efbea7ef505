"""MinAtar's Space Invaders: 10x10x6 images, four actions with 10% stickiness, truncated at 300 steps."""

import gymnasium
import numpy as np
from minatar.gym import BaseEnv

KIND = "images, stochastic"
EPSILON = 0.2

_WAIT, _LEFT, _RIGHT, _FIRE = range(4)
_CANNON, _ALIEN, _ENEMY_BULLET = 0, 1, 5


def make_env() -> gymnasium.Env:
    return gymnasium.wrappers.TimeLimit(BaseEnv("space_invaders", use_minimal_action_set=True), 300)


def select_action(observation: np.ndarray, rng: np.random.Generator) -> int:
    """Step aside from a near bullet, else move under the nearest alien and fire."""
    if rng.random() < EPSILON:
        return rng.integers(4)
    column = observation[-1, :, _CANNON].argmax()
    danger = observation[-4:-1, :, _ENEMY_BULLET].any(0)
    if danger[column]:
        return _LEFT if column >= len(danger) // 2 else _RIGHT
    aliens = np.flatnonzero(observation[:, :, _ALIEN].any(0))
    direction = np.sign(aliens[np.abs(aliens - column).argmin()] - column)
    if direction == 0 or danger[column + direction]:
        return _FIRE
    return _LEFT if direction < 0 else _RIGHT
