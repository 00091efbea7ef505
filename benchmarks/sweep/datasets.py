"""Offline datasets of the random policy on the tasks, and the cost of an environment step."""

import functools

import gymnasium
import numpy as np

import hybridrl

from .timing import create_path, measure_seconds

BASE_ROWS = 20_000
_COLLECTED_ROWS = 4000


@functools.cache
def _collect_episodes(env):
    """Complete episodes only."""
    rows = vars(hybridrl.collect(env, steps=_COLLECTED_ROWS).transitions())
    is_complete = rows["episode_ids"] != rows["episode_ids"][-1]
    return {name: values[is_complete] for name, values in rows.items() if values is not None}


@functools.cache
def generate_arrays(env, count):
    """Repeat the collected episodes, scaled slightly each time so that no float observation repeats."""
    collected = _collect_episodes(env)
    repetitions, rows = np.divmod(np.arange(count), len(collected["actions"]))
    columns = {name: values[rows] for name, values in collected.items()}
    columns["episode_ids"] = np.cumsum(columns["steps"] == 0) - 1
    columns["truncations"][-1] = not columns["terminations"][-1]
    for name in ("observations", "next_observations"):
        if columns[name].dtype.kind == "f":
            columns[name] *= (1 + 1e-4 * repetitions)[:, None]
    return columns


@functools.cache
def build_dataset(env, count):
    return hybridrl.load_dataset(generate_arrays(env, count), env)


@functools.cache
def write_npz(env, count):
    np.savez(path := create_path(".npz"), **generate_arrays(env, count))
    return path


def read_npz(path):
    with np.load(path) as file:
        return dict(file)


@functools.cache
def measure_step_seconds(env_id, steps=3000):
    """A bare loop over Gymnasium's own environment, with the actions drawn beforehand."""
    env = gymnasium.make(env_id, disable_env_checker=True)
    actions = [env.action_space.sample() for _ in range(steps)]

    def run_steps():
        env.reset(seed=0)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return measure_seconds(run_steps) / steps
