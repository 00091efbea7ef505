"""A run's offline dataset: its training table, its return statistics, and the record of its sources."""

import contextlib
import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.transitions import ObservationStore, Transitions, TransitionTable
from hybridrl.data.arrays.allocation import materialize
from hybridrl.data.arrays.frame_stacks import FrameStacks
from hybridrl.data.dataset import Dataset, merge_tables
from hybridrl.data.dynamics.check import find_mismatch
from hybridrl.data.dynamics.readings import Reading
from hybridrl.data.preprocessing.episode_index import EndKind, EpisodeIndex, index_table
from hybridrl.data.preprocessing.return_statistics import ReturnStatistics, compute_return_statistics
from hybridrl.data.preprocessing.terminations import EpisodeLimits
from hybridrl.envs.factory import EPISODE_LIMIT
from hybridrl.runs.training.reward_function import RewardFunction

MAX_STORED_BYTES = 2 * 10**9  # Bytes of observations that a run directory may store.
_REWARD_TOLERANCE = 1e-3  # Relative. Observations in float32 make a function's reward inexact.


class _StoredStacks(NamedTuple):
    frames: np.ndarray
    members: np.ndarray  # `FrameStacks.frame_indices`, under its stored name.
    shape: tuple[int, ...]
    axis: int


@dataclass(frozen=True)
class OfflineData:
    """The part of a `Dataset` that a run needs. `inputs.safetensors` stores the result of `to_storable`."""

    table: TransitionTable
    has_rewards: bool
    episode_returns: np.ndarray  # Releases up to 0.4.0 stored only this of the episodes.
    episode_fields: dict[str, np.ndarray] | None = None  # Of an `EpisodeIndex`.
    # Set by `bind`, and never stored.
    limits: EpisodeLimits | None = None
    reward: RewardFunction | None = None

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        return cls(
            dataset.table, dataset.has_rewards, dataset.episode_returns, dataset.episode_index._asdict()
        )

    def bind(self, limits: EpisodeLimits, reward: RewardFunction | None) -> Self:
        """Return a copy for a run whose environment has `limits` and whose learner is trained on `reward`."""
        return replace(self, limits=limits, reward=reward)

    def concatenate(self, other: OfflineData) -> OfflineData:
        """Return the rows and episodes of this dataset, followed by those of `other`."""
        tables = [self.table, other.table]
        index = EpisodeIndex.concatenate([self._episode_index, other._episode_index], list(map(len, tables)))
        has_rewards = self.has_rewards and other.has_rewards
        return OfflineData(merge_tables(tables), has_rewards, index.returns, index._asdict())

    @functools.cached_property
    def training_table(self) -> TransitionTable:
        """`table` with the rewards that the learner is trained on."""
        return self.table if self.reward is None else self.reward.relabel_table(self.table)

    @property
    def stack_axes(self) -> dict[str, int]:
        """The stack axis of the first frame-stacked part, for a run that cannot probe its environment."""
        stores = self.table.observations.items()
        return dict([(name, store.axis) for name, store in stores if isinstance(store, FrameStacks)][:1])

    def summarize_returns(
        self, episode_limit: int | None, env_rows: Transitions | None = None, problems: Sequence[str] = ()
    ) -> dict[str, Any]:
        """Return the `log_*` keys of a run's summary.

        Policies are scored on the environment's reward, so the dataset's own rewards are used. The bound
        reward function replaces them only if they are missing or all 0.

        Args:
            episode_limit: The run's setting of that name.
            env_rows: Transitions from the environment, with its own rewards. They show whether the reward
                function agrees with the environment, and where the environment truncates episodes.
            problems: The run's warnings, among which may be a mismatch with the simulator.
        """
        limits, index = self.limits or EpisodeLimits(), self._episode_index
        step_limit = limits.get_step_limit(episode_limit) or EPISODE_LIMIT
        env_truncates = limits.get_step_limit() is None
        if env_rows is not None and env_rows.steps is not None:
            dataset_limit = index.lengths[index.end_kinds == EndKind.DATASET_LIMIT].min(initial=step_limit)
            env_truncates |= (env_rows.steps[env_rows.truncations] + 1 < step_limit).any()
            env_truncates &= not (env_rows.steps >= dataset_limit).any()
        rewards = self.table.rewards if self.has_rewards else None
        cause = find_mismatch(problems)
        if self.reward is not None and (rewards is None or not (rewards.any() or index.returns.any())):
            rewards = self.training_table.rewards
            index = index._replace(returns=self.compute_relabeled_returns(self.reward))
            cause = cause or _find_reward_mismatch(self.reward, env_rows)
        statistics = compute_return_statistics(index, rewards, step_limit, env_truncates)
        return format_return_statistics(
            statistics._replace(not_comparable_cause=cause or statistics.not_comparable_cause)
        )

    @functools.cached_property
    def _episode_index(self) -> EpisodeIndex:
        if self.episode_fields is not None:
            return EpisodeIndex(**self.episode_fields)
        return index_table(self.table, self.episode_returns)

    def compute_relabeled_returns(self, reward: RewardFunction) -> np.ndarray:
        """Return each episode's return under `reward`.

        A last row that was dropped for its missing next observation is scored as if that were unchanged.
        """
        index, table = self._episode_index, self.table
        returns = index.sum_rewards(self.training_table.rewards, index.row_counts)
        if (is_dropped := (index.row_counts > 0) & (index.lengths == index.row_counts + 1)).any():
            rows = table.take((index.first_rows + index.row_counts - 1)[is_dropped])
            rows = replace(rows, observations=rows.next_observations, actions=index.last_actions[is_dropped])
            with contextlib.suppress(InputError):  # The function may be undefined for equal observations.
                returns[is_dropped] += reward.relabel_transitions(rows).rewards
        return returns

    def to_storable(self) -> OfflineData | None:
        """Return a copy that holds only arrays, or None if its observations exceed the size limit."""
        stores = self.table.observations
        if sum(map(_get_stored_bytes, stores.values())) > MAX_STORED_BYTES:
            return None
        return self._replace_stores({name: _make_storable(store) for name, store in stores.items()})

    def to_runtime(self) -> OfflineData:
        """Invert `to_storable`."""
        stores: dict[str, Any] = self.table.observations
        return self._replace_stores(
            {
                name: FrameStacks(*store) if isinstance(store, _StoredStacks) else store
                for name, store in stores.items()
            }
        )

    def _replace_stores(self, stores: dict[str, Any]) -> OfflineData:
        return replace(self, table=replace(self.table, observations=stores), limits=None, reward=None)


def format_return_statistics(statistics: ReturnStatistics | None = None) -> dict[str, Any]:
    """Return the `log_*` keys of a run's summary. `statistics` is None for a run without offline data."""
    statistics = statistics or ReturnStatistics()
    return {
        "log_return_mean": statistics.mean,
        "log_return_std": statistics.std,
        "log_return_worst": statistics.worst,
        "log_return_best": statistics.best,
        "log_episodes": len(statistics.returns),
        "log_not_comparable_cause": statistics.not_comparable_cause,
    }


def _find_reward_mismatch(reward: RewardFunction, env_rows: Transitions | None) -> str | None:
    if env_rows is None or not len(env_rows):
        return None
    computed, expected = reward.relabel_transitions(env_rows).rewards, env_rows.rewards
    errors = abs(computed - expected)
    if errors.sum() <= _REWARD_TOLERANCE * abs(expected).sum():
        return None
    row = errors.argmax()
    return (
        "The log's returns come from the reward function, but policies are scored on the environment's "
        f"reward, which differs: {expected[row]:.4g} on a step where the function gives {computed[row]:.4g}."
    )


def describe_data_sources(
    dataset: Dataset,
    data: Any,
    columns: Mapping[str, Any] | None,
    names_environment: bool = False,
    readings: Sequence[Reading] = (),
) -> dict[str, Any]:
    """Return the `data` entry of run.json. It has `paths` only if every source can be read again from disk.

    Args:
        dataset: The loaded dataset.
        data: The `source` from which it was loaded.
        columns: The `columns` with which it was loaded.
        names_environment: Whether the run's environment is the one that the dataset names.
        readings: The transformations that the run applies to `dataset`.
    """
    sources = data if isinstance(data, list | tuple) else [data]
    is_on_disk = all(
        isinstance(source, str | os.PathLike) and (os.path.isfile(source) or os.path.isdir(source))  # noqa: PTH112, PTH113
        for source in sources
    )
    return {
        "sources": list(map(str, sources)) if is_on_disk else [source.name for source in dataset.sources],
        "paths": [str(Path(source).absolute()) for source in sources] if is_on_disk else None,
        "columns": dict(columns or {}),
        "names_environment": names_environment,
        "transitions": len(dataset),
        "fingerprint": dataset.fingerprint,
        "readings": [[kind, list(arguments), list(excluded)] for kind, arguments, excluded in readings],
    }


def _get_stored_bytes(store: ObservationStore) -> int:
    return (
        store.frames.nbytes
        if isinstance(store, FrameStacks)
        else math.prod(store.shape) * store.dtype.itemsize
    )


def _make_storable(store: ObservationStore) -> Any:
    if isinstance(store, FrameStacks):
        return _StoredStacks(store.frames, store.frame_indices, tuple(map(int, store.shape)), store.axis)
    return store if isinstance(store, np.ndarray) else materialize(store)
