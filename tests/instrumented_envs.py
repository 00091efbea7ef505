"""Environments that count their steps and open instances. Worker processes import this too."""

import uuid
from pathlib import Path

import gymnasium as gym
import numpy as np
import probes


class ReportSuccess(gym.Wrapper):
    """Action 0 ends the episode with a reward of 0.5 and a cost of 2. Action 1, twice, succeeds."""

    step_count = open_count = peak_open_count = 0

    def __init__(self):
        super().__init__(probes.delayed_reward())
        ReportSuccess.open_count += 1
        ReportSuccess.peak_open_count = max(ReportSuccess.peak_open_count, ReportSuccess.open_count)

    def step(self, action):
        ReportSuccess.step_count += 1
        observation, reward, *flags, _ = super().step(action)
        return observation, reward, *flags, {"is_success": reward == 1, "cost": 2.0 * (reward == 0.5)}

    def close(self):
        ReportSuccess.open_count -= 1


class OpenFileEnv(gym.Wrapper):
    """Holds a file in `directory` while it is open, and records how many such files its process saw."""

    def __init__(self, directory):
        super().__init__(gym.make("CartPole-v1"))
        self.path = Path(directory, f"{uuid.uuid4()}.open")
        self.path.touch()
        self.path.with_suffix(".count").write_text(str(len(list(Path(directory).glob("*.open")))))

    def close(self):
        self.path.unlink(missing_ok=True)


MODULE_RNG = np.random.default_rng(0)


class ModuleSeeded(gym.Env):
    """Pays one draw from a generator that the seed of `reset` does not reach."""

    observation_space, action_space, horizon = gym.spaces.Discrete(1), gym.spaces.Discrete(2), 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, MODULE_RNG.random(), True, False, {}


class GloballySeeded(ModuleSeeded):
    def __init__(self):
        np.random.seed(0)  # noqa: NPY002

    def step(self, action):
        return 0, np.random.random(), True, False, {}  # noqa: NPY002
