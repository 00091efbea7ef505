"""Summarize a buffer's episodes from the links between its rows: their returns, and the range of values."""

from typing import NamedTuple

import numpy as np

from hybridrl.data.buffers.transition_buffers import Buffer

_TAIL_DISCOUNT = 0.6  # Weights the last rewards of an unfinished episode, whose mean is extrapolated.


class EpisodeStatistics(NamedTuple):
    """Arrays have one entry for each episode, except `rows` and `episode_indices`."""

    rows: np.ndarray  # The buffer's valid rows.
    episode_indices: np.ndarray  # Of each of `rows`.
    last_rows: np.ndarray
    lengths: np.ndarray
    scores: np.ndarray  # The return, shortened or extrapolated to the time limit unless it terminated in it.
    has_ended: np.ndarray
    value_range: tuple[float, float]  # Includes 0, and every discounted return from a row.
    has_terminations: bool


def summarize_episodes(
    buffer: Buffer, discount: float, time_limit: int | None, reward_power: float = 1.0
) -> EpisodeStatistics:
    """Return the statistics of a nonempty `buffer`, in O(rows · log(episode length)) time.

    Args:
        buffer: The offline dataset or the replay buffer.
        discount: The discount factor γ.
        time_limit: The length of an episode that does not terminate. None takes the longest in `buffer`.
        reward_power: For `value_range`, each reward's magnitude is raised to this power.
    """
    table, rows = buffer.table, buffer.rows()
    rewards, terminations = table.rewards[rows].astype(float), table.terminations[rows]
    compressed = np.sign(rewards) * np.abs(rewards) ** reward_power
    last_indices, distances, values = _follow_links(rows, table.next_row_indices[rows], compressed, discount)
    is_last = distances == 0
    episode_indices = (np.cumsum(is_last) - 1)[last_indices]
    lengths, has_terminated = np.bincount(episode_indices), terminations[is_last]

    def compute_means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.bincount(episode_indices, values * weights) / np.bincount(episode_indices, weights)

    returns, limit = np.bincount(episode_indices, rewards), time_limit or lengths.max()
    missing_counts = np.where(has_terminated, 0, np.maximum(limit - lengths, 0))
    scores = returns * np.minimum(1, limit / lengths)
    scores += missing_counts * compute_means(rewards, _TAIL_DISCOUNT**distances)
    # A better policy may sustain an episode's rewards for longer than the episode did.
    horizon = 1 / max(1 - discount, 1 / max(limit, 1000))
    if discount == 1:
        horizon = float(limit)
    # A short fragment's few rewards say nothing about their rate.
    spans = np.where(has_terminated, lengths, np.maximum(lengths, min(limit, horizon)))
    sustained = horizon * np.bincount(episode_indices, compressed * ~terminations) / spans
    values += discount ** (distances + 1) * (sustained * ~has_terminated)[episode_indices]
    bounds = 0.0, values.min(), values.max(), sustained.min(), sustained.max()
    has_ended = has_terminated | table.truncations[rows[is_last]]
    value_range = float(min(bounds)), float(max(bounds))
    return EpisodeStatistics(
        rows,
        episode_indices,
        rows[is_last],
        lengths,
        scores,
        has_ended,
        value_range,
        bool(has_terminated.any()),
    )


def _follow_links(
    rows: np.ndarray, next_rows: np.ndarray, rewards: np.ndarray, discount: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, by pointer jumping, each row's last index, its distance to it, and its discounted return."""
    has_next = next_rows >= 0
    indices_by_row = np.zeros(rows[-1] + 1, np.int64)
    indices_by_row[rows] = np.arange(len(rows))
    pointers = np.where(has_next, indices_by_row[next_rows], np.arange(len(rows)))
    # `sums` excludes the reward at the pointer, and `factors` discounts from there.
    distances, sums, factors = has_next.astype(np.int64), rewards * has_next, np.where(has_next, discount, 1)
    while (jumps := distances[pointers]).any():
        sums += factors * sums[pointers]
        distances, factors, pointers = distances + jumps, factors * factors[pointers], pointers[pointers]
    return pointers, distances, sums + factors * rewards[pointers]
