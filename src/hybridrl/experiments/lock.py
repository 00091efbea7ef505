"""Hy-Q on the combination lock, with the two offline datasets of Song et al. (2023)."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.settings import Count, CountOrZero, build_config, get_setting_names
from hybridrl.core.transitions import Transitions
from hybridrl.data.arrays.allocation import BYTES_PER_ROW, validate_row_count
from hybridrl.data.dataset import Dataset
from hybridrl.envs.factory import open_env_factory
from hybridrl.envs.lock import ACTIONS, DEAD, Lock
from hybridrl.runs.api.train import train
from hybridrl.runs.training.results import Run

ENV_ID = "hybridrl/CombinationLock-v0"

# The learner keeps its defaults. A return is at most 1, so the target requires over 99% success.
TRAINING_DEFAULTS = {"target_return": 0.995, "test_episodes": 1000, "steps": 150_000}


@dataclass(frozen=True)
class BaseLockConfig:
    horizon: Count = 100
    lock_seed: CountOrZero | None = None  # By default, the run's seed.
    seed: CountOrZero = 0

    @property
    def env_args(self) -> dict[str, int]:
        return {"horizon": self.horizon, "lock_seed": self.seed if self.lock_seed is None else self.lock_seed}

    def get_training_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        others = {name: value for name, value in settings.items() if name not in get_setting_names(self)}
        # The dataset takes a gigabyte, and regenerating it is faster than copying it.
        return {"copy_log": False} | others | {"seed": self.seed}


@dataclass(frozen=True)
class LockConfig(BaseLockConfig):
    dataset: Literal["trajectory", "occupancy"] | None = "trajectory"  # None trains online only.
    tuples: Count = 10_000  # Offline transitions at each step.


def run(out: str | os.PathLike[str] | None, settings: Mapping[str, Any], progress: bool) -> Run:
    config, data = build_config(LockConfig, settings), None
    if config.dataset is not None:
        data = make_dataset(config.dataset, **config.env_args, tuples=config.tuples, seed=config.seed)
    settings = TRAINING_DEFAULTS | config.get_training_settings(settings)
    return train(ENV_ID, data, out=out, env_args=config.env_args, settings=settings, progress=progress)


def make_dataset(
    kind: str, horizon: int = 100, lock_seed: int = 0, tuples: int = 10_000, seed: int = 0
) -> Dataset:
    """Generate an offline dataset of the combination lock.

    Args:
        kind: "trajectory" for nearly optimal episodes, or "occupancy" for independent transitions that take a
            uniform action after an optimal roll-in.
        horizon: The number of steps H in an episode.
        lock_seed: The seed of the lock's combination.
        tuples: The number of transitions at each step.
        seed: The seed of the sampled transitions.
    """
    if kind not in _SAMPLERS:
        raise InputError(f"kind must be 'trajectory' or 'occupancy', not {kind!r}.")
    # Training samples from the children of `seed`, and the combination from `lock_seed` itself.
    rng = np.random.default_rng([seed, horizon])
    lock = Lock(horizon, lock_seed)
    validate_dataset_size(lock, tuples)
    env_args = {"horizon": horizon, "lock_seed": lock_seed}
    return stack_steps(
        _SAMPLERS[kind](lock, tuples, rng), ENV_ID, env_args, has_episodes=kind == "trajectory"
    )


def validate_dataset_size(lock: Lock, transitions_per_step: int) -> None:
    validate_row_count(lock.horizon * transitions_per_step, BYTES_PER_ROW + 2 * 4 * lock.width)


def roll_out_lock(
    lock: Lock, count: int, select_actions: Callable[[int, np.ndarray], np.ndarray], rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, ...]]:
    """Roll out `count` episodes step by step, with the actions `select_actions(step, latent_states)`."""
    states = lock.sample_good_states(count, rng)
    observations = lock.observe(states, 0, rng)
    for step in range(lock.horizon):
        actions = select_actions(step, states)
        states, rewards = lock.advance(states, step, actions, rng)
        next_observations = lock.observe(states, step + 1, rng)
        yield observations, actions, rewards, next_observations
        observations = next_observations


def stack_steps(
    by_step: Iterator[tuple[np.ndarray, ...]], env_id: str, env_args: dict[str, int], has_episodes: bool
) -> Dataset:
    """Build a dataset from the (observations, actions, rewards, next observations) of each step."""
    horizon = env_args["horizon"]
    columns: list[np.ndarray] = []
    for step, arrays in enumerate(by_step):
        columns = columns or [np.empty((horizon, *array.shape), array.dtype) for array in arrays]
        for column, array in zip(columns, arrays, strict=True):
            column[step] = array
    observations, actions, rewards, next_observations = (
        column.reshape(-1, *column.shape[2:]) for column in columns
    )
    steps, episode_ids = np.divmod(np.arange(len(actions)), len(actions) // horizon)
    transitions = Transitions(
        observations={"": observations},
        actions=actions,
        rewards=rewards.astype(np.float32),
        next_observations={"": next_observations},
        terminations=steps == horizon - 1,
        truncations=np.zeros(len(steps), bool),
        steps=steps,
        episode_ids=episode_ids if has_episodes else None,
    )
    with open_env_factory(env_id, env_args) as env_factory:
        return Dataset.from_transitions(transitions, env_factory.spaces, env_id, env_args)


def _sample_trajectories(
    lock: Lock, count: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, ...]]:
    """Whole episodes of the optimal policy with ε = 1/H, and a uniform action at step H/2."""

    def select_actions(step: int, states: np.ndarray) -> np.ndarray:
        epsilon = 1 if step == lock.horizon // 2 else 1 / lock.horizon
        uniform = (rng.random(count) < epsilon) | (states == DEAD)  # There, every action is optimal.
        return np.where(uniform, rng.integers(ACTIONS, size=count), lock.combination[step, states % DEAD])

    return roll_out_lock(lock, count, select_actions, rng)


def _sample_occupancy(lock: Lock, count: int, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, ...]]:
    """Independent tuples: an optimal roll-in, which ends in either good state, and then a uniform action."""
    for step in range(lock.horizon):
        states, actions = lock.sample_good_states(count, rng), rng.integers(ACTIONS, size=count)
        next_states, rewards = lock.advance(states, step, actions, rng)
        yield lock.observe(states, step, rng), actions, rewards, lock.observe(next_states, step + 1, rng)


_SAMPLERS = {"trajectory": _sample_trajectories, "occupancy": _sample_occupancy}
