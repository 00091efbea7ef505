"""MiniGrid's DoorKey-6x6, fully observed and truncated at 100 steps: fetch a key, unlock a door, exit."""

from collections import deque

import gymnasium
import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.constants import DIR_TO_VEC, OBJECT_TO_IDX, STATE_TO_IDX
from minigrid.envs import DoorKeyEnv
from minigrid.wrappers import FullyObsWrapper

KIND = "Dict, sparse reward"
TIME_LIMIT = 100
EPSILON = 0.4

_DIRECTIONS = [tuple(vector.tolist()) for vector in DIR_TO_VEC]


def make_env() -> gymnasium.Env:
    # The agent's own view is discarded, so the smallest one saves time.
    env = FullyObsWrapper(DoorKeyEnv(size=6, max_steps=TIME_LIMIT, agent_view_size=3))
    env = gymnasium.wrappers.FilterObservation(env, ["direction", "image"])  # The mission never changes.
    return gymnasium.wrappers.TimeLimit(env, TIME_LIMIT)


def select_action(observation: dict, rng: np.random.Generator) -> int:
    """The shortest way to the key, then to the door, then to the goal."""
    if rng.random() < EPSILON:
        return rng.integers(len(Actions))
    objects, _, states = np.moveaxis(observation["image"], -1, 0)
    agent, key, door, goal, empty = (
        objects == OBJECT_TO_IDX[name] for name in ("agent", "key", "door", "goal", "empty")
    )
    closed = door & (states != STATE_TO_IDX["open"])
    if key.any() and (door & (states == STATE_TO_IDX["locked"])).any():
        target, last_action = key, Actions.pickup
    elif closed.any():
        target, last_action = closed, Actions.toggle
    else:
        target, last_action = goal, Actions.forward
    start = (*np.argwhere(agent)[0].tolist(), int(observation["direction"]))
    route = _find_route(target, start, agent | empty | (door & ~closed))
    if route is None:  # A dropped key can block the way.
        return rng.integers(len(Actions))
    return int([*route, last_action][0])


def _find_route(target: np.ndarray, start: tuple, free: np.ndarray) -> list[Actions] | None:
    routes, queue = {start: []}, deque([start])
    while queue:
        x, y, direction = pose = queue.popleft()
        ahead = (x + _DIRECTIONS[direction][0], y + _DIRECTIONS[direction][1])
        if target[ahead]:
            return routes[pose]
        results = {Actions.left: (x, y, (direction - 1) % 4), Actions.right: (x, y, (direction + 1) % 4)}
        if free[ahead]:
            results[Actions.forward] = (*ahead, direction)
        for action, result in results.items():
            if result not in routes:
                routes[result] = [*routes[pose], action]
                queue.append(result)
    return None
