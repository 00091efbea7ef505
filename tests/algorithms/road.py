"""Errors compound in this task: the expert never leaves the center line, so it demonstrates no recovery."""

import gymnasium as gym
import numpy as np


class Road(gym.Env):
    """Steer through random bends. Each step on the road pays 1, for at most 200."""

    observation_space = gym.spaces.Box(-2, 2, (3,))  # Offset, heading and the bend.
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = self.heading = self.steps = 0
        self.bend = self.np_random.uniform(-0.5, 0.5)
        return self._observation(), {}

    def step(self, action):
        self.steps += 1
        self.heading += 0.5 * (float(action[0]) - self.bend)
        self.offset += 0.5 * self.heading
        if self.steps % 20 == 0:
            self.bend = self.np_random.uniform(-0.5, 0.5)
        return self._observation(), 1.0, abs(self.offset) > 1, self.steps == 200, {}

    def _observation(self):
        self.bend = float(np.float32(self.bend))  # As the driver sees it.
        return np.float32([self.offset, self.heading, self.bend]).clip(-2, 2)


def driver(observation):
    offset, heading, bend = observation
    return np.float32([bend - 0.5 * offset - heading]).clip(-1, 1)
