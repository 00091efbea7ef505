"""Small datasets with known contents, and environments with arbitrary spaces."""

import dataclasses

import gymnasium
import numpy as np
from gymnasium import spaces

from hybridrl import Dataset
from hybridrl.core.transitions import Transitions
from hybridrl.envs.gym_spaces import describe_spaces

BOX_2D = spaces.Box(-np.inf, np.inf, (2,))


class RandomObservationEnv(gymnasium.Env):
    """Gives a reward of 1 per step and random observations, and never terminates."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def make_env(observations=BOX_2D, actions=None, limit=None):
    env = RandomObservationEnv(observations, actions or spaces.Discrete(2))
    return gymnasium.wrappers.TimeLimit(env, limit) if limit else env


def make_arrays(*lengths, include=("done",)):
    """Return episodes whose observation is (episode, step), with the optional arrays in `include`."""
    episode = np.repeat(np.arange(len(lengths)), lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    obs = np.column_stack([episode, step]).astype(np.float32)
    optional = {
        "episode": episode,
        "step": step,
        "next_obs": obs + np.float32([0, 1]),
        "done": step + 1 == np.repeat(lengths, lengths),
    }
    always = {"obs": obs, "action": step % 2, "reward": step + 1.0}
    return always | {name: optional[name] for name in include}


def select_rows(arrays, rows):
    return {name: values[rows] for name, values in arrays.items()}


def find_indices(flags):
    return np.flatnonzero(flags).tolist()


def make_random_transitions(env, lengths, seed=0, has_masks=False):
    """Return random episodes in the spaces of `env`, and the spaces. Odd-numbered ones are truncated."""
    rng, env_spaces = np.random.default_rng(seed), describe_spaces(env.observation_space, env.action_space)
    env.observation_space.seed(seed)
    env.action_space.seed(seed)
    episodes = []
    for index, length in enumerate(lengths):
        observations = env_spaces.observation.stack(
            [env.observation_space.sample() for _ in range(length + 1)]
        )
        masks = rng.random((length + 1, env.action_space.n)) < 0.7 if has_masks else None
        last = np.arange(length) == length - 1
        episodes.append(
            Transitions(
                observations={name: values[:-1] for name, values in observations.items()},
                actions=np.array([env.action_space.sample() for _ in range(length)]),
                rewards=(rng.normal(size=length) * 10.0 ** rng.integers(-9, 9)).astype(np.float32),
                next_observations={name: values[1:] for name, values in observations.items()},
                terminations=last & (index % 2 == 0),
                truncations=last & (index % 2 == 1),
                steps=np.arange(length) + rng.integers(3),
                episode_ids=np.full(length, 7 * index + 3),
                action_masks=masks[:-1] if has_masks else None,
                next_action_masks=masks[1:] if has_masks else None,
            )
        )
    return Transitions.concatenate(episodes), env_spaces


def make_random_dataset(env, lengths=(3, 5, 2), **options):
    return Dataset.from_transitions(*make_random_transitions(env, lengths, **options))


def assert_transitions_equal(actual, expected):
    """Assert equal values, shapes and dtypes in every array of two datasets or `Transitions`."""
    actual, expected = (
        item.table.take(slice(None)) if isinstance(item, Dataset) else item for item in (actual, expected)
    )
    for field in dataclasses.fields(Transitions):
        actual_values, reference = getattr(actual, field.name), getattr(expected, field.name)
        if isinstance(reference, dict):
            assert actual_values.keys() == reference.keys()
            for name in reference:
                np.testing.assert_array_equal(actual_values[name], reference[name], err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(actual_values, reference, err_msg=field.name, strict=True)


CSV = """episode,obs_0,obs_1,action,reward,next_obs_0,next_obs_1,terminated,truncated
0,0.5,-1.25,1,0.1,1.5,2e-05,0,0
0,1.5,2e-05,0,1234.5,2.5,0.0,1,0
1,3.125,4.0,1,-1.0,5.0,6.0,0,0
1,5.0,6.0,1,2.0,7.0,8.0,0,1
"""


HEADER, *LINES = CSV.splitlines()


def join_lines(header, lines):
    return "\n".join([header, *lines]) + "\n"


ALL_COLUMNS = ("episode", "step", "next_obs", "done")


def record_cartpole(episodes=30, env_id="CartPole-v1"):
    env, rows = gymnasium.make(env_id), []
    env.action_space.seed(0)
    for episode in range(episodes):
        (observation, _), done = env.reset(seed=episode), False
        while not done:
            next_observations, reward, *flags, _ = env.step(action := env.action_space.sample())
            rows.append((observation, action, reward, done := any(flags)))
            observation = next_observations
    return dict(zip(("obs", "action", "reward", "done"), map(np.array, zip(*rows, strict=True)), strict=True))


def omit(arrays, *names):
    return {name: values for name, values in arrays.items() if name not in names}


IMAGE = spaces.Box(0, 255, (32, 32, 3), np.uint8)
NESTED = spaces.Dict(goal=BOX_2D, hand=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]))


OBSERVATIONS = [
    BOX_2D,
    NESTED,
    spaces.Box(-1e30, 1e30, (2, 3), np.float64),
    spaces.Box(0, 1, (1,)),
    spaces.Discrete(4, start=-1),
    spaces.MultiDiscrete([2, 3]),
    spaces.Tuple([spaces.Discrete(2), BOX_2D]),
    spaces.Dict({"arm_1": BOX_2D, "arm_2": BOX_2D, "Key 7": spaces.Discrete(2), "view": IMAGE}),
]
