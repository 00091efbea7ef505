"""The environments and behavior policies of `dynamics.py`. Each task has a variant with other dynamics."""

from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np


class Task(NamedTuple):
    make_env: Callable[[], gym.Env]
    make_other_env: Callable[[], gym.Env]
    policy: Callable | None = None  # Of an observation. None is a random process.
    episode_count: int = 40
    max_length: int = 200


def configure(env_id, attributes=None, **arguments):
    """Return a factory of `env_id`, with `attributes` set on the unwrapped environment."""

    def make_env():
        env = gym.make(env_id, **arguments)
        vars(env.unwrapped).update(attributes or {})
        return env

    return make_env


def scale_gravity(env_id, factor, **arguments):
    def make_env():
        env = gym.make(env_id, **arguments)
        env.unwrapped.model.opt.gravity[:] *= factor
        return env

    return make_env


def hide_entries(make_env, visible):
    """Return a factory whose observations hold only the entries at the indices `visible`."""
    space = gym.spaces.Box(-np.inf, np.inf, (len(visible),), np.float32)
    return lambda: gym.wrappers.TransformObservation(
        make_env(), lambda values: np.float32(values[visible]), space
    )


class NoisySystem(gym.Env):
    """A damped linear system with process noise and reward noise, and two actions from 0 to 10."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = gym.spaces.Box(0, 10, (2,), np.float32)

    def __init__(self, damping=0.9):
        self.matrix = np.array([[damping, 0.3, 0], [-0.3, damping, 0], [0.1, 0, 0.7]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.normal([2, 0, -1], 1)
        return self.state.astype("f4"), {}

    def step(self, action):
        reward = -np.square(self.state).sum() / 4 + self.np_random.normal(0, 0.1)
        force = 0.2 * np.array([0, *(np.clip(action, 0, 10) - 5)])
        self.state = self.matrix @ self.state + force + self.np_random.normal(0, 0.1, 3)
        return self.state.astype("f4"), reward, False, False, {}


def balance_pole(observation):
    return int(observation @ [0.1, 0.5, 10, 2] > 0)


def cross_lake(observation):
    return {0: 1, 4: 1, 8: 2, 9: 1, 13: 2, 14: 2, 1: 0, 2: 1, 3: 0, 6: 1, 10: 1}.get(int(observation), 0)


DEVELOPMENT_TASKS = {
    "CartPole-v1": Task(
        configure("CartPole-v1"), configure("CartPole-v1", {"force_mag": 15.0}), balance_pole
    ),
    "Pendulum-v1": Task(configure("Pendulum-v1"), configure("Pendulum-v1", g=5.0), episode_count=10),
    "Acrobot-v1": Task(
        configure("Acrobot-v1"),
        configure("Acrobot-v1", {"LINK_MASS_2": 2.0}),
        lambda values: 2 * int(values[5] > 0),
        20,
    ),
    "FrozenLake-v1": Task(
        configure("FrozenLake-v1", is_slippery=False), configure("FrozenLake-v1"), cross_lake, 100
    ),
    "Noisy linear system": Task(NoisySystem, lambda: NoisySystem(0.6), max_length=50),
    "CartPole-v1, no velocities": Task(
        hide_entries(configure("CartPole-v1"), [0, 2]),
        hide_entries(configure("CartPole-v1", {"force_mag": 20.0}), [0, 2]),
        episode_count=100,
    ),
    "Hopper-v5": Task(configure("Hopper-v5"), scale_gravity("Hopper-v5", 0.5), episode_count=100),
    "HalfCheetah-v5": Task(
        configure("HalfCheetah-v5"), scale_gravity("HalfCheetah-v5", 0.5), episode_count=100, max_length=50
    ),
}


def scale_model(env_id, field, factor):
    """Return a factory of the MuJoCo task `env_id`, with the model's array `field` multiplied by `factor`."""

    def make_env():
        env = gym.make(env_id)
        getattr(env.unwrapped.model, field)[:] *= factor
        return env

    return make_env


def drive_taxi(observation):
    """Move towards the passenger and then the destination, by way of the middle row, which has no wall."""
    position, passenger, destination = observation // 20, observation // 4 % 5, observation % 4
    (row, column), is_aboard = divmod(position, 5), passenger == 4
    goal_row, goal_column = [(0, 0), (0, 4), (4, 0), (4, 3)][destination if is_aboard else passenger]
    if column != goal_column:
        return (2 if column < goal_column else 3) if row == 2 else int(row > 2)
    return 4 + int(is_aboard) if row == goal_row else int(row > goal_row)


# These were chosen after the method was fixed. Their first results led to changes in some of its tests.
VALIDATION_TASKS = {
    "MountainCar-v0": Task(
        configure("MountainCar-v0"),
        configure("MountainCar-v0", {"gravity": 0.0015}),
        lambda values: 2 * int(values[1] >= 0),
        20,
    ),
    "MountainCarContinuous-v0": Task(
        configure("MountainCarContinuous-v0"),
        configure("MountainCarContinuous-v0", {"power": 0.001}),
        episode_count=15,
    ),
    "Taxi-v4": Task(configure("Taxi-v4"), configure("Taxi-v4", is_rainy=True), drive_taxi, 200, 40),
    "CliffWalking-v1, slippery": Task(
        configure("CliffWalking-v1", is_slippery=True), configure("CliffWalking-v1"), max_length=50
    ),
    "InvertedDoublePendulum-v5": Task(
        configure("InvertedDoublePendulum-v5"),
        scale_model("InvertedDoublePendulum-v5", "body_mass", 1.5),
        episode_count=200,
    ),
    "Reacher-v5": Task(
        configure("Reacher-v5"), scale_model("Reacher-v5", "dof_armature", 1.5), episode_count=60
    ),
    "Swimmer-v5": Task(
        configure("Swimmer-v5"), scale_model("Swimmer-v5", "dof_armature", 3), episode_count=50, max_length=40
    ),
    "Walker2d-v5": Task(configure("Walker2d-v5"), scale_gravity("Walker2d-v5", 0.5), episode_count=80),
}


def add_sensor_noise(make_env, deviation):
    def make_noisy_env():
        env, rng = make_env(), np.random.default_rng(0)
        return gym.wrappers.TransformObservation(
            env,
            lambda values: np.float32(values + rng.normal(0, deviation, values.shape)),
            gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float32),
        )

    return make_noisy_env


# These were chosen next, and their misses led to changes too.
SECOND_VALIDATION_TASKS = {
    "FrozenLake8x8-v1, slippery": Task(
        configure("FrozenLake8x8-v1"),
        configure("FrozenLake8x8-v1", is_slippery=False),
        lambda state: 2 if state % 8 < 7 else 1,
        60,
    ),
    "CliffWalking-v1": Task(
        configure("CliffWalking-v1"),
        configure("CliffWalking-v1", is_slippery=True),
        lambda state: 0 if state == 36 else 1 if state % 12 < 11 else 2,
        60,
        50,
    ),
    "Pendulum-v1, no velocity": Task(
        hide_entries(configure("Pendulum-v1"), [0, 1]),
        hide_entries(configure("Pendulum-v1", g=5.0), [0, 1]),
        max_length=40,
    ),
    "Acrobot-v1, noisy sensors": Task(
        add_sensor_noise(configure("Acrobot-v1"), 0.02),
        add_sensor_noise(configure("Acrobot-v1", {"LINK_MASS_2": 2.0}), 0.02),
        max_length=40,
    ),
    "InvertedPendulum-v5": Task(
        configure("InvertedPendulum-v5"),
        scale_model("InvertedPendulum-v5", "body_mass", 1.5),
        episode_count=200,
    ),
    "Pusher-v5": Task(configure("Pusher-v5"), scale_model("Pusher-v5", "dof_damping", 3), max_length=30),
    "Ant-v5": Task(
        configure("Ant-v5", include_cfrc_ext_in_observation=False),
        scale_gravity("Ant-v5", 0.5, include_cfrc_ext_in_observation=False),
        max_length=25,
    ),
    "Humanoid-v5": Task(configure("Humanoid-v5"), scale_gravity("Humanoid-v5", 0.5), max_length=20),
}


def make_lake_factory(success_rate):
    return configure(
        "FrozenLake-v1", desc=["SFFFF", "FFHFF", "FFFFF", "HFFFH", "FFFFG"], success_rate=success_rate
    )


def add_sticky_actions(make_env):
    return lambda: gym.wrappers.StickyAction(make_env(), 0.25)


def stack_observations(make_env):
    return lambda: gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(make_env(), 2))


# These were chosen after the last change to the method.
HELD_OUT_TASKS = {
    "FrozenLake-v1, 5x5, 70% success": Task(
        make_lake_factory(0.7),
        make_lake_factory(1 / 3),
        lambda state: 1 if state % 5 == 3 and state < 20 else 2,
        100,
    ),
    "Taxi-v4, rainy": Task(configure("Taxi-v4", is_rainy=True), configure("Taxi-v4"), drive_taxi, 200, 40),
    "Acrobot-v1, no velocities": Task(
        hide_entries(configure("Acrobot-v1"), [0, 1, 2, 3]),
        hide_entries(configure("Acrobot-v1", {"LINK_MASS_2": 2.0}), [0, 1, 2, 3]),
        max_length=40,
    ),
    "Reacher-v5, no velocities": Task(
        hide_entries(configure("Reacher-v5"), [0, 1, 2, 3, 4, 5, 8, 9]),
        hide_entries(scale_model("Reacher-v5", "dof_armature", 1.5), [0, 1, 2, 3, 4, 5, 8, 9]),
    ),
    "CartPole-v1, sticky actions": Task(
        add_sticky_actions(configure("CartPole-v1")),
        add_sticky_actions(configure("CartPole-v1", {"force_mag": 15.0})),
        episode_count=100,
    ),
    "Pendulum-v1, two stacked observations": Task(
        stack_observations(configure("Pendulum-v1")),
        stack_observations(configure("Pendulum-v1", g=5.0)),
        max_length=40,
    ),
    "Swimmer-v5, no velocities": Task(
        hide_entries(configure("Swimmer-v5"), [0, 1, 2]),
        hide_entries(scale_model("Swimmer-v5", "dof_armature", 3), [0, 1, 2]),
        max_length=40,
    ),
    "Hopper-v5, noisy sensors": Task(
        add_sensor_noise(configure("Hopper-v5"), 0.01),
        add_sensor_noise(scale_gravity("Hopper-v5", 0.5), 0.01),
        episode_count=60,
    ),
}
