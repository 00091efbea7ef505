"""Recorded episodes for the tests of the dynamics check, and a partly observed plant."""

import collections
import functools

import gymnasium as gym
import numpy as np

LAKE_PATH = {0: 1, 4: 1, 8: 2, 9: 2, 10: 1, 14: 2}


def balance_pole(observation):
    return int(observation @ [0.1, 0.5, 10, 2] > 0)


def make_lake(is_slippery=False):
    return gym.make("FrozenLake-v1", is_slippery=is_slippery)


def record_log(env, episode_count, policy=None):
    """Return the arrays of `episode_count` episodes. The default policy is uniformly random."""
    env.action_space.seed(0)
    rows = []
    for episode in range(episode_count):
        (observation, _), is_done = env.reset(seed=episode), False
        while not is_done:
            action = policy(observation) if policy else env.action_space.sample()
            next_observation, reward, terminated, truncated, _ = env.step(action)
            rows.append(
                (episode, observation, action, float(reward), next_observation, terminated, truncated)
            )
            observation, is_done = next_observation, terminated or truncated
    names = "episode", "obs", "action", "reward", "next_obs", "terminated", "truncated"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


@functools.cache
def record_pendulum(gravity=10.0):
    return record_log(gym.make("Pendulum-v1", g=gravity, max_episode_steps=30), 12)


@functools.cache
def record_cartpole(threshold=None):
    env = gym.make("CartPole-v1")
    env.unwrapped.theta_threshold_radians = threshold or env.unwrapped.theta_threshold_radians
    return record_log(env, 60)


def omit_next_observations(arrays):
    return {name: values for name, values in arrays.items() if name != "next_obs"}


def accumulate_rewards(arrays):
    episodes = np.split(arrays["reward"], np.flatnonzero(np.diff(arrays["episode"])) + 1)
    return arrays | {"reward": np.concatenate([rewards.cumsum() for rewards in episodes])}


class Heater(gym.Env):
    """A temperature with a hidden drifting load, and a heater with a dead time and a lag."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(0, 100, (1,), np.float32)

    def __init__(self, gain=1.0, dead_time=2):
        self.gain, self.dead_time = gain, dead_time

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.setpoint = self.temperature = self.np_random.uniform(50, 70)
        self.load = self.power = self.np_random.normal(40, 7)
        self.commands = collections.deque([self.power / self.gain] * self.dead_time)
        return self.get_observation(), {}

    def get_observation(self):
        return np.float32([self.temperature + self.np_random.normal(0, 0.05), self.setpoint])

    def step(self, action):
        self.commands.append(float(action[0]))
        self.power += (self.gain * self.commands.popleft() - self.power) / 4
        self.load += 0.01 * (40 - self.load) + self.np_random.normal()
        self.temperature += (self.power - self.load) / 40
        if self.np_random.random() < 0.02:
            self.setpoint = self.np_random.uniform(50, 70)
        return self.get_observation(), -abs(self.temperature - self.setpoint), False, False, {}


def make_heater():
    return gym.wrappers.TimeLimit(Heater(), 100)


def record_heater_stream(proportional_gain=3, **plant):
    """Return a historian's stream under a proportional controller, with no episode marker."""

    def control(observation):
        return np.float32([np.clip(35 + proportional_gain * (observation[1] - observation[0]), 0, 100)])

    arrays = record_log(gym.wrappers.TimeLimit(Heater(**plant), 3000), 1, control)
    return {name: arrays[name] for name in ("obs", "action", "reward")}
