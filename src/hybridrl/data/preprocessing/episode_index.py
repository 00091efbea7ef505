"""The extent, return and kind of end of each recorded episode."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from hybridrl.core.transitions import TransitionTable
from hybridrl.data.preprocessing.episodes import Episodes


class EndKind(enum.IntEnum):
    """Why an episode's rows end. Run directories store the values."""

    TERMINATED = 0
    TRUNCATED = 1
    DATASET_LIMIT = 2  # Truncated at the time limit under which its source was recorded.
    INTERRUPTED = 3  # The recording stopped, or lost rows, while the episode was running.
    TRUNCATED_OR_INTERRUPTED = 4  # hybridrl's file formats store both as a truncation.


class EpisodeIndex(NamedTuple):
    """One entry for each recorded episode. Run directories store the field names."""

    first_rows: np.ndarray  # In the `TransitionTable`.
    row_counts: np.ndarray  # In the `TransitionTable`, which lacks the dropped rows.
    first_steps: np.ndarray  # 0, unless the recording began in mid-episode.
    lengths: np.ndarray  # Steps up to the end or the first gap, including dropped rows.
    returns: np.ndarray  # Including dropped rows. 0 without rewards.
    end_kinds: np.ndarray
    last_actions: np.ndarray  # For a reward function, since the last row may have been dropped.

    @classmethod
    def concatenate(cls, indices: Sequence[Self], table_lengths: Sequence[int]) -> Self:
        """Return the index of merged tables. `indices[i]` describes a table of `table_lengths[i]` rows."""
        offsets = np.cumsum([0, *table_lengths[:-1]])
        shifted = [
            index._replace(first_rows=index.first_rows + offset)
            for index, offset in zip(indices, offsets, strict=True)
        ]
        return cls(*map(np.concatenate, zip(*shifted, strict=True)))

    def sum_rewards(self, rewards: np.ndarray, max_rows: np.ndarray | int) -> np.ndarray:
        """Return the sum of the table's `rewards` over the first `max_rows` rows of each episode."""
        counts = np.clip(max_rows, 0, self.row_counts)
        bounds = np.column_stack([self.first_rows, self.first_rows + counts]).ravel()
        return np.where(counts, np.add.reduceat(np.pad(rewards, (0, 1)), bounds, dtype=np.float64)[::2], 0)


def index_episodes(
    episodes: Episodes,
    start_rows: np.ndarray,
    lengths: np.ndarray,
    returns: np.ndarray,
    steps: np.ndarray | None,
    gaps: np.ndarray,
    terminated: np.ndarray,
    dropped: np.ndarray,
) -> EpisodeIndex:
    """Index the episodes that begin at `start_rows`. `steps` and the masks have one entry per row."""
    last_rows, dropped_rows = start_rows + lengths - 1, np.flatnonzero(dropped)
    first_rows, end_rows = (
        rows - np.searchsorted(dropped_rows, rows) for rows in (start_rows, last_rows + 1)
    )
    gap_rows = np.append(np.flatnonzero(gaps), len(gaps))
    next_gaps = gap_rows[np.searchsorted(gap_rows, start_rows)]
    has_gap = next_gaps < last_rows
    end_kinds = np.select(
        [has_gap, terminated[last_rows], episodes.interrupted[last_rows]],
        [EndKind.INTERRUPTED, EndKind.TERMINATED, EndKind.INTERRUPTED],
        EndKind.TRUNCATED_OR_INTERRUPTED if episodes.raw.header.is_native else EndKind.TRUNCATED,
    )
    return EpisodeIndex(
        first_rows=first_rows,
        row_counts=end_rows - first_rows,
        first_steps=start_rows if steps is None else steps[start_rows],
        lengths=np.minimum(last_rows, next_gaps) + 1 - start_rows,
        returns=np.zeros(len(start_rows)) if episodes.rewards is None else returns,
        end_kinds=end_kinds.astype(np.int8),
        last_actions=episodes.actions[last_rows],
    )


def index_table(table: TransitionTable, recorded_returns: np.ndarray) -> EpisodeIndex:
    """Rebuild the index for a `table` that was stored with only the `recorded_returns` of its episodes."""
    ids, steps = table.episode_ids, table.steps
    if ids is None or steps is None:
        ids = steps = np.zeros(0, int)
    start_rows = np.flatnonzero(np.diff(ids, prepend=-1))
    counts = np.diff(start_rows, append=len(ids))
    last_rows = start_rows + counts - 1
    is_terminated = table.terminations[last_rows]
    end_kinds = np.where(is_terminated, EndKind.TERMINATED, EndKind.TRUNCATED_OR_INTERRUPTED)
    index = EpisodeIndex(
        start_rows, counts, steps[start_rows], counts, np.zeros(0), end_kinds, table.actions[last_rows]
    )
    sums = index.sum_rewards(np.nan_to_num(table.rewards), counts)
    returns = recorded_returns if len(recorded_returns) == len(sums) else sums
    has_dropped_row = ~np.isclose(returns, sums, 1e-6) & (end_kinds != EndKind.TERMINATED)
    return mark_dataset_limit(index._replace(lengths=counts + has_dropped_row, returns=returns))


def restore_dropped_rows(index: EpisodeIndex, lengths: np.ndarray, returns: np.ndarray) -> EpisodeIndex:
    """Add the rows that were dropped before saving. A one-step episode may have been dropped entirely."""
    saved = (index.row_counts > 1) | (index.end_kinds != EndKind.TERMINATED)
    recorded = lengths > 1
    if len(lengths) == len(saved):
        saved = recorded = np.ones(len(lengths), bool)
    if saved.sum() != recorded.sum():
        return index
    restored = index._replace(lengths=index.lengths.copy(), returns=index.returns.copy())
    restored.lengths[saved] += (lengths[recorded] - index.row_counts[saved]) * (index.first_steps[saved] == 0)
    restored.returns[saved] = returns[recorded]
    return restored


def mark_dataset_limit(index: EpisodeIndex, stated_limit: int | None = None) -> EpisodeIndex:
    """Mark the truncations at the source's own time limit: the greatest length, if several end there."""
    end_steps, end_kinds = index.first_steps + index.lengths, index.end_kinds.copy()
    is_longest = (end_steps == end_steps.max(initial=0)) & (end_kinds != EndKind.TERMINATED)
    is_explicit = stated_limit == end_steps.max(initial=0)
    if is_explicit or (is_longest.sum() > 1 and (end_kinds[is_longest] != EndKind.INTERRUPTED).any()):
        end_kinds[is_longest] = EndKind.DATASET_LIMIT
    elif len(end_kinds) and end_kinds[-1] == EndKind.TRUNCATED_OR_INTERRUPTED and not is_longest[-1]:
        end_kinds[-1] = EndKind.INTERRUPTED
    return index._replace(end_kinds=end_kinds)
