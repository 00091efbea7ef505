"""Randomly generated environments, on which nothing was tuned. A step costs less than one of CartPole's."""

import gymnasium
import numpy as np
from gymnasium import spaces

OBSERVATION_SIZE, ACTIONS, CONTROLS, STATES = 12, 4, 3, 200
TIME_LIMIT, HORIZON = 100, 20


class Drift(gymnasium.Env):
    """A noisy linear system that rewards staying near the origin, and terminates far from it."""

    observation_space = spaces.Box(-np.inf, np.inf, (OBSERVATION_SIZE,), np.float32)

    def __init__(self, is_continuous=False):
        rng = np.random.default_rng(0)
        self.state_matrix = 0.95 * np.linalg.qr(rng.normal(size=(OBSERVATION_SIZE, OBSERVATION_SIZE)))[0]
        self.action_matrix = 0.2 * rng.normal(size=(CONTROLS if is_continuous else ACTIONS, OBSERVATION_SIZE))
        self.action_matrix -= self.action_matrix.mean(
            0
        )  # So that a random policy lasts most of the time limit.
        self.is_continuous = is_continuous
        self.action_space = spaces.Box(-1, 1, (CONTROLS,)) if is_continuous else spaces.Discrete(ACTIONS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.normal(0, 0.5, OBSERVATION_SIZE)
        return self.state.astype(np.float32), {}

    def step(self, action):
        control = action @ self.action_matrix if self.is_continuous else self.action_matrix[action]
        self.state = (
            self.state @ self.state_matrix + control + self.np_random.normal(0, 0.1, OBSERVATION_SIZE)
        )
        distance = float(self.state @ self.state) / OBSERVATION_SIZE
        return self.state.astype(np.float32), 1 - distance, distance > 1, False, {}


class Maze(gymnasium.Env):
    """Each state and action has a reward, and three next states."""

    observation_space, action_space = spaces.Discrete(STATES), spaces.Discrete(ACTIONS)

    def __init__(self):
        rng = np.random.default_rng(0)
        self.next_states, self.rewards = (
            rng.integers(STATES, size=(STATES, ACTIONS, 3)),
            rng.random((STATES, ACTIONS)),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(STATES))
        return self.state, {}

    def step(self, action):
        reward = float(self.rewards[self.state, action])
        self.state = int(self.next_states[self.state, action, self.np_random.integers(3)])
        return self.state, reward, False, False, {}


def _register(name, env_class, time_limit, **arguments):
    """The id as any process can build it."""
    gymnasium.register(
        name, f"{__name__}:{env_class.__name__}", max_episode_steps=time_limit, kwargs=arguments
    )
    return f"{__name__}:{name}"


DRIFT = _register("Drift-v0", Drift, TIME_LIMIT)
SHORT_DRIFT = _register("ShortDrift-v0", Drift, HORIZON)
CONTINUOUS_DRIFT = _register("SteeredDrift-v0", Drift, TIME_LIMIT, is_continuous=True)
MAZE = _register("Maze-v0", Maze, HORIZON)
