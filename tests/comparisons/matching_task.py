"""A user's module: a small task that flag files can make raise, crash or block in a worker process."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym

API_KEY_PREFIX = "FAKE-KEY-"


class MatchingEnv(gym.Env):
    """Three steps, each with a noisy reward of 1 if the action equals the observation."""

    observation_space, action_space, horizon = gym.spaces.Discrete(2), gym.spaces.Discrete(2), 3

    def __init__(self, flag_directory=None, noise=0.1):
        self.flag_directory, self.noise, self.step_count = flag_directory and Path(flag_directory), noise, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation, self.steps_left = int(self.np_random.integers(2)), self.horizon
        return self.observation, {}

    def step(self, action):
        if self.flag_directory and "PJRT_NPROC" in os.environ:  # Only a worker has this variable.
            self._inject_failures()
        reward = float(action == self.observation) + self.noise * self.np_random.normal()
        self.observation, self.steps_left = int(self.np_random.integers(2)), self.steps_left - 1
        return self.observation, reward, self.steps_left == 0, False, {}

    def _inject_failures(self):
        self.step_count += 1
        if self.step_count == 1:
            (self.flag_directory / f"{os.getpid()}.pid").write_text(f"{Path.cwd()}\n{__file__}")
        if self._consume_flag("raise-once"):
            raise ZeroDivisionError("the gearbox broke")
        if self._consume_flag("crash-once") or (self.flag_directory / "crash").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        while (self.flag_directory / "block").exists():
            time.sleep(0.05)

    def _consume_flag(self, name):
        try:
            (self.flag_directory / name).unlink()
        except FileNotFoundError:
            return False
        return True


class CostEnv(MatchingEnv):
    """A wrong action has a cost of 2, and an episode succeeds if its last action is correct."""

    def step(self, action):
        is_correct = bool(action == self.observation)
        return *super().step(action)[:4], {"cost": 2.0 * (not is_correct), "is_success": is_correct}


class AuthenticatedEnv(MatchingEnv):
    """It requires a key. With one that ends in "expired", a worker's step raises an error that quotes it."""

    def __init__(self, api_key):
        assert api_key.startswith(API_KEY_PREFIX)
        super().__init__()
        self.api_key = api_key

    def step(self, action):
        if self.api_key.endswith("expired") and "PJRT_NPROC" in os.environ:
            raise PermissionError(f"rejected {self.api_key}")
        return super().step(action)


def act_correctly(observation):
    return observation


def act_incorrectly(observation):
    return 1 - observation


def compute_doubled_reward(observation, action, next_observation):
    return 2.0 * (observation == action)
