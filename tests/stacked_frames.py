"""An environment whose observations are stacks of small random images."""

import gymnasium
import numpy as np


class RandomFrames(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (12, 12), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_frame(), {}

    def step(self, action):
        return self.sample_frame(), float(action), False, False, {}

    def sample_frame(self):
        return self.np_random.integers(256, size=(12, 12), dtype=np.uint8)


def make_stacked_frames_env():
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.TimeLimit(RandomFrames(), 10), 4)
