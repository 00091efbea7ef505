"""A validated offline dataset: one transition table, and a report of how it was parsed."""

import copy
import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np

from hybridrl.core.action_masks import fill_missing_masks
from hybridrl.core.env_arguments import decode_arguments, encode_arguments
from hybridrl.core.errors import InputError
from hybridrl.core.spaces import EnvSpaces
from hybridrl.core.transitions import Transitions, TransitionTable
from hybridrl.data.arrays.allocation import concatenate_stores, iter_blocks
from hybridrl.data.diagnostics import find_problems
from hybridrl.data.io.formats.arrays import flatten_transitions, read_arrays
from hybridrl.data.io.saving import save_table
from hybridrl.data.preprocessing.episode_index import EpisodeIndex
from hybridrl.data.preprocessing.episodes import Episodes, find_episodes
from hybridrl.data.preprocessing.space_casting import ShapeError, cast_to_spaces, infer_spaces
from hybridrl.data.preprocessing.terminations import (
    EpisodeLimits,
    ResolvedTransitions,
    compute_checksum,
    resolve_terminations,
)
from hybridrl.data.schema.column_mapping import END_FLAG_ROLES, ColumnOptions
from hybridrl.data.schema.raw_dataset import DatasetHeader, RecordedEpisodes, prefix_errors


@dataclass(frozen=True)
class DatasetSource:
    """One source of a dataset. It keeps its `episodes`, so that it can be cast to another environment."""

    name: str
    episodes: Episodes
    spaces: EnvSpaces
    limits: EpisodeLimits
    resolved: ResolvedTransitions

    @classmethod
    def build(cls, name: str, episodes: Episodes, spaces: EnvSpaces, limits: EpisodeLimits) -> DatasetSource:
        """Cast and resolve one source.

        Args:
            name: The source's name in messages.
            episodes: The result of `find_episodes`.
            spaces: The spaces to which observations and actions are cast.
            limits: The limits that distinguish truncations from terminations.
        """
        with prefix_errors(name):
            try:
                episodes = cast_to_spaces(episodes, spaces)
            except ShapeError as error:
                if not (env_id := episodes.raw.header.env_id):
                    raise
                raise InputError(
                    f"{error} To use the {env_id} that it was recorded in, omit env (--env)."
                ) from error
            return cls(name, episodes, spaces, limits, resolve_terminations(episodes, limits))

    def cast(self, spaces: EnvSpaces, limits: EpisodeLimits) -> DatasetSource:
        """Return this source under `spaces` and `limits`, or itself if that changes nothing."""
        if self.limits.is_explicit and not limits.is_explicit:
            limits = replace(limits, time_limit=self.limits.time_limit, is_explicit=True)
        depends_on_limits = self.episodes.may_hide_resets or self.episodes.ambiguous_ends.any()
        if spaces == self.spaces and (limits == self.limits or not depends_on_limits):
            return self
        return DatasetSource.build(self.name, self.episodes, spaces, limits)


class Dataset:
    """An offline dataset. Create one with `load_dataset` or `from_transitions`.

    Args:
        pieces: The sources, which have the same spaces.
    """

    def __init__(self, pieces: Sequence[DatasetSource]):
        self.sources = tuple(pieces)
        self.spaces = pieces[0].spaces
        results = [source.resolved for source in pieces]
        self.table = merge_tables([result.table for result in results])
        self.has_rewards = all(source.episodes.rewards is not None for source in pieces)
        # These describe the recorded episodes, complete or not, before any row was dropped.
        self.episode_lengths = np.concatenate([result.lengths for result in results])
        self.episode_returns = np.concatenate([result.returns for result in results])
        self.episode_index = EpisodeIndex.concatenate(
            [result.episode_index for result in results], [len(result.table) for result in results]
        )
        self.terminated = sum(result.terminated for result in results)
        self.truncated = sum(result.truncated for result in results)
        self.dropped = dict(sum((Counter(result.dropped) for result in results), Counter()))
        headers = [header for source in pieces if (header := source.episodes.raw.header).env_id]
        specs = [(header.env_id, encode_arguments(header.env_args)) for header in headers]
        are_consistent = all(spec == specs[0] for spec in specs)
        self.env_id = headers[0].env_id if headers and are_consistent else None
        self.env_args = dict(headers[0].env_args) if self.env_id else {}
        descriptions = (source.episodes.raw.header.env_description for source in pieces)
        self.env_description = next(filter(None, descriptions), None)

    @classmethod
    def from_transitions(
        cls,
        transitions: Transitions,
        spaces: EnvSpaces,
        env_id: str | None = None,
        env_args: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Create a dataset from arrays. It may keep references to them, so do not modify them afterwards.

        Args:
            transitions: Rows with observations as dicts of parts. They are episodes, in any order and
                possibly incomplete, or independent transitions if they have no `episode_ids`.
            spaces: The environment's spaces.
            env_id: The environment's registered id, which `save` stores.
            env_args: The environment's arguments, which `save` stores without credentials.
        """
        header = DatasetHeader(spaces, env_id, decode_arguments(env_args or {}), is_native=True)
        episodes = find_episodes(
            replace(read_arrays(flatten_transitions(transitions), ColumnOptions(), np.asarray), header=header)
        )
        return cls([DatasetSource.build("transitions", episodes, spaces, EpisodeLimits())])

    @property
    def knows_spaces(self) -> bool:
        """Whether `spaces` are an environment's, rather than inferred from the dataset's shapes."""
        return self.spaces != infer_spaces([self.sources[0].episodes])

    @functools.cached_property
    def problems(self) -> list[str]:
        """Warnings about the data that do not prevent training."""
        names_by_problem = defaultdict(list)
        for source in self.sources:
            for text in source.resolved.report.problems:
                names_by_problem[text].append(source.name)
        prefix = "{}: " if len(self.sources) > 1 else ""
        problems = [prefix.format(_summarize_names(names)) + text for text, names in names_by_problem.items()]
        has_flags = any(
            role in source.episodes.raw.arrays for source in self.sources for role in END_FLAG_ROLES
        )
        if len(self.episode_lengths) == len(self.sources) > 2 and not (has_flags or self.terminated):
            problems.append(
                "Each file is one episode with no end flag, so all count as truncated. "
                "If some terminated, add a 'terminated' column."
            )
        return problems + find_problems(self.table, self.spaces, self.episode_lengths)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the transitions that does not depend on the file format."""
        table, digest = self.table, hashlib.sha256()
        masks = [] if table.action_masks is None else [table.action_masks]
        final_indices = table.next_observation_indices[table.next_row_indices < 0]
        observation_indices = np.concatenate([table.observation_indices, final_indices])
        for store in [*table.observations.values(), *masks]:
            for block in iter_blocks(store, len(observation_indices)):
                digest.update(store[observation_indices[block]].tobytes())
        for name in ("actions", "rewards", "terminations", "truncations", "next_row_indices", "steps"):
            if (values := getattr(table, name)) is not None:
                digest.update(values.tobytes())
        return digest.hexdigest()

    def with_rewards(self, rewards: np.ndarray, returns: np.ndarray) -> Dataset:
        """Return a copy with other rewards. Casting it to another environment discards them.

        Args:
            rewards: One for each transition.
            returns: One for each recorded episode.
        """
        dataset = copy.copy(self)
        vars(dataset).pop("fingerprint", None)
        dataset.table, dataset.has_rewards = replace(self.table, rewards=rewards), True
        dataset.episode_returns, dataset.episode_index = returns, self.episode_index._replace(returns=returns)
        return dataset

    def transitions(self) -> Transitions:
        """Return a copy of every row, with observations nested as in the environment."""
        rows, nest = self.table.take(np.arange(len(self))), self.spaces.observation.join
        return replace(
            rows, observations=nest(rows.observations), next_observations=nest(rows.next_observations)
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the dataset atomically.

        Args:
            path: A new `.npz`, `.h5`, `.parquet` or `.csv` file, or without a suffix a Minari directory.
        """
        header = DatasetHeader(self.spaces if self.knows_spaces else None, self.env_id, self.env_args)
        if self.has_rewards and self.table.episode_ids is not None and self.episode_lengths.sum() > len(self):
            episodes = self.episode_lengths.tolist(), self.episode_returns.tolist()
            header = replace(
                header, recorded_episodes=RecordedEpisodes(*episodes, compute_checksum(self.table))
            )
        save_table(path, self.table, self.spaces, header, self.has_rewards)

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} transitions in {len(self.episode_lengths):,} episodes>"


def _summarize_names(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"


def merge_tables(tables: Sequence[TransitionTable]) -> TransitionTable:
    """Concatenate `tables`, offsetting their indices and renumbering their episodes."""
    if len(tables) == 1:
        return tables[0]
    observation_counts = [next(iter(table.observations.values())).shape[0] for table in tables]
    observation_offsets, row_offsets = (
        np.cumsum([0, *observation_counts[:-1]]),
        np.cumsum([0, *map(len, tables[:-1])]),
    )

    def concatenate_column(name: str, offsets: Any = None) -> Any:
        columns = [getattr(table, name) for table in tables]
        if any(values is None for values in columns):
            return None
        if offsets is not None:
            columns = [
                np.where(indices < 0, -1, indices + offset)
                for indices, offset in zip(columns, offsets, strict=True)
            ]
        return np.concatenate(columns)

    masks = fill_missing_masks([table.action_masks for table in tables], observation_counts)
    if (
        ids := concatenate_column("episode_ids")
    ) is not None:  # Sources may share ids, so all are renumbered.
        starts = np.append(False, ids[1:] != ids[:-1])
        starts[row_offsets[1:]] = True
        ids = np.cumsum(starts)
    return TransitionTable(
        observations={
            name: concatenate_stores([table.observations[name] for table in tables])
            for name in tables[0].observations
        },
        action_masks=np.concatenate(masks) if masks else None,
        observation_indices=concatenate_column("observation_indices", observation_offsets),
        next_observation_indices=concatenate_column("next_observation_indices", observation_offsets),
        next_row_indices=concatenate_column("next_row_indices", row_offsets),
        episode_ids=ids,
        **{
            name: concatenate_column(name)
            for name in ("actions", "rewards", "terminations", "truncations", "steps")
        },
    )
