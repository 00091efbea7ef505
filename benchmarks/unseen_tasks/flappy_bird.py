"""FlappyBird-v0 of flappy-bird-gymnasium: 12 features, pipes at random heights, truncated at 500 steps."""

import gymnasium
import numpy as np
from flappy_bird_gymnasium import FlappyBirdEnv
from flappy_bird_gymnasium.envs.constants import PIPE_WIDTH, PLAYER_HEIGHT, PLAYER_MAX_VEL_Y

KIND = "vector, stochastic"
EPSILON = 0.02  # One stray flap is often fatal.

_WIDTH, _HEIGHT = 288, 512
_BIRD_X = 57
_CLEARANCE = 5


def make_env() -> gymnasium.Env:
    return gymnasium.wrappers.TimeLimit(FlappyBirdEnv((_WIDTH, _HEIGHT), use_lidar=False), 500)


def select_action(observation: np.ndarray, rng: np.random.Generator) -> int:
    """Flap just before sinking to the floor of the next gap."""
    if rng.random() < EPSILON:
        return rng.integers(2)
    pipes = observation[:9].reshape(3, 3) * (_WIDTH, _HEIGHT, _HEIGHT)
    floor = next(floor for x, _, floor in pipes if x + PIPE_WIDTH > _BIRD_X)
    feet = observation[9] * _HEIGHT + PLAYER_HEIGHT + observation[10] * PLAYER_MAX_VEL_Y
    return int(feet > min(floor, 0.6 * _HEIGHT) - _CLEARANCE)  # A pipe not yet in sight has no floor.
