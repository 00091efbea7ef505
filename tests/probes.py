"""Tiny environments with known values, one for each failure mode of a learner."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Scripted(gym.Env):
    """`moves[state][action]` is (reward, next state), where None terminates the episode."""

    def __init__(self, moves, starts=(0,), masks=None, first_action=0):
        self.moves, self.starts, self.masks = moves, starts, masks
        self.observation_space = spaces.Discrete(len(moves))
        self.action_space = spaces.Discrete(len(moves[0]), start=first_action)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.choice(self.starts))
        return self.state, self._info()

    def step(self, action):
        assert action in self.action_space
        action -= self.action_space.start
        assert self.masks is None or self.masks[self.state][action], "a masked action was taken"
        reward, following = self.moves[self.state][action]
        self.state = self.state if following is None else following
        return self.state, reward, following is None, False, self._info()

    def _info(self):
        return {} if self.masks is None else {"action_mask": np.array(self.masks[self.state], np.int8)}


def delayed_reward(scale=1.0):
    """0.5 now, or 1 a step later."""
    return Scripted([[(0.5 * scale, None), (0, 1)], [(0, None), (scale, None)]])


def costs_only():
    """Every reward is negative, and the best return is -2."""
    return Scripted([[(-3, None), (-1, 1)], [(-1, None), (-4, None)]])


def shifted_actions():
    """Actions are 5 and 6."""
    return Scripted([[(0, None), (1, None)], [(1, None), (0, None)]], starts=(0, 1), first_action=5)


def true_ending():
    """Terminating earns 1 and repeats the observation. Bootstrapping from it would exceed the 1.5."""
    return Scripted([[(1, None), (0, 1)], [(1.5, None), (1.5, None)]])


def time_limit():
    """Episodes are truncated after one step, in a state whose value is 1. Episodes also start there."""
    moves = [[(0.5, None), (0, 1)], [(1, None), (1, None)]]
    return gym.wrappers.TimeLimit(Scripted(moves, starts=(0, 1)), 1)


def masked(masks=((1, 1), (1, 0))):
    """The 10 is masked, so the sure 1 is best."""
    return Scripted([[(1, None), (0, 1)], [(0, None), (10, None)]], masks=masks)


def cliff():
    """The optimal path earns 1. A random policy loses on it, so uncorrected n-step returns select the 0.3."""
    edge = [[(0, 2), (-1, None), (-1, None)], [(1, None), (-1, None), (-1, None)]]
    return Scripted([[(0, 1), (0.3, None), (0.3, None)], *edge])


class ObservationProbe(gym.Env):
    """One step: the observation is one of two, and the action with the same index earns 1."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, cues):
        self.observation_space, self.cues = space, cues

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(2))
        return self.cues[self.answer], {}

    def step(self, action):
        return self.cues[self.answer], float(action == self.answer), True, False, {}


def _dots(shape, dtype, value):
    pictures = np.zeros((2, *shape), dtype)
    pictures[0].flat[0] = pictures[1].flat[-1] = value  # Padding and stride errors lose the corners.
    return list(pictures)


def _floats(*values):
    return np.array(values, np.float32)


OBSERVATION_CASES = {
    "box": (spaces.Box(-np.inf, np.inf, (2,)), [_floats(1000, 0.001), _floats(1000, 0.002)]),
    "discrete": (spaces.Discrete(3, start=-1), [-1, 1]),
    "multi-discrete": (spaces.MultiDiscrete([3, 4], start=[1, -2]), [np.array([3, -2]), np.array([3, 1])]),
    "multi-binary": (spaces.MultiBinary(2), [np.int8([1, 0]), np.int8([1, 1])]),
    "tuple": (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]), [(1, 0), (1, 2)]),
    "dict": (
        spaces.Dict(mode=spaces.Discrete(2), arm=spaces.Dict(angle=spaces.Box(-1, 1, (1,)))),
        [{"mode": 1, "arm": {"angle": _floats(angle)}} for angle in (-0.5, 0.5)],
    ),
    "image": (spaces.Box(0, 255, (13, 15, 3), np.uint8), _dots((13, 15, 3), np.uint8, 255)),
    "channels-first": (spaces.Box(0, 1, (2, 7, 7), np.float32), _dots((2, 7, 7), np.float32, 1)),
}


def cue(kind):
    return ObservationProbe(*OBSERVATION_CASES[kind])


def large_cue():
    """An image large enough to be split into patches."""
    return ObservationProbe(spaces.Box(0, 255, (2, 66, 70), np.uint8), _dots((2, 66, 70), np.uint8, 255))


class ContinuousActionWrapper(gym.ActionWrapper):
    """Gives a probe a Box action space from 0 to 100, with an equal bin for each discrete action."""

    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Box(0, 100, (1,))

    def action(self, action):
        assert action in self.action_space
        choices = self.env.action_space
        return int(choices.start + min(action[0] * choices.n // 100, choices.n - 1))
