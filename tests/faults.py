"""Environments with injected failures and delays. Subprocesses import this too."""

import os
import signal
import time

import gymnasium as gym
import numpy as np


class FaultInjector(gym.Wrapper):
    """Applies `fault` to the result of step `fault_step`, counted over all instances in the process."""

    step_count = 0
    fault_step = None
    fault = None

    def step(self, action):
        result = super().step(action)
        FaultInjector.step_count += 1
        return FaultInjector.fault(result) if FaultInjector.step_count == FaultInjector.fault_step else result

    @staticmethod
    def schedule_fault(fault_step=None, fault=None):
        FaultInjector.step_count, FaultInjector.fault_step, FaultInjector.fault = 0, fault_step, fault


def raise_interrupt(_):
    raise KeyboardInterrupt


def raise_error(_):
    raise ZeroDivisionError("the simulator broke")


def return_nan_reward(result):
    return result[0], np.nan, *result[2:]


def make_faulty_cartpole(time_limit=40):
    return FaultInjector(gym.make("CartPole-v1", max_episode_steps=time_limit))


class IgnoreSeed(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset()


class SlowEnv(gym.Wrapper):
    """CartPole that sleeps in each step. At its step `fault_step`, `fault` is "hang", "die" or "raise"."""

    def __init__(self, seconds=0.0, fault=None, fault_step=None):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=20))
        self.seconds, self.fault, self.fault_step, self.step_count = seconds, fault, fault_step, 0

    def step(self, action):
        time.sleep(self.seconds)
        self.step_count += 1
        if self.step_count == self.fault_step:
            if self.fault == "hang":
                time.sleep(60)
            elif self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            else:
                raise_error(None)
        *result, info = super().step(action)
        return *result, info | {"unpicklable": lambda: None}


class MovingDotEnv(gym.Env):
    """A dot that the action moves along a row of pixels, with a reward of 1 at the right edge."""

    observation_space, action_space = gym.spaces.Box(0, 255, (8, 8), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = int(self.np_random.integers(4))
        return self._render_frame(), {}

    def step(self, action):
        self.position = max(0, self.position + 2 * action - 1)
        return self._render_frame(), float(self.position == 7), self.position == 7, False, {}

    def _render_frame(self):
        frame = self.np_random.integers(20, size=(8, 8), dtype=np.uint8)
        frame[3, self.position] = 255
        return frame


def make_stacked_dot_env():
    return FaultInjector(gym.wrappers.TimeLimit(gym.wrappers.FrameStackObservation(MovingDotEnv(), 3), 12))
