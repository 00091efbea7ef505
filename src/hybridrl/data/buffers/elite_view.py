"""A view of a buffer that samples chosen rows, and recent ones, more often."""

from typing import Any

import numpy as np

from hybridrl.data.buffers.transition_buffers import Buffer


class EliteView(Buffer):
    """It is valid until `buffer` changes. Priorities, where they are enabled, replace its sampling.

    Args:
        buffer: The offline dataset or the replay buffer.
        elite_rows: Row indices. Those that `buffer` has evicted since are never sampled.
        elite_fraction: The probability that a sample is drawn from `elite_rows`.
        recency_bias: For a replay buffer, the probability that another sample is the newer of two.
    """

    def __init__(self, buffer: Any, elite_rows: np.ndarray, elite_fraction: float, recency_bias: float = 0.0):
        self._buffer, self._elite_rows = buffer, elite_rows
        self._elite_fraction, self._recency_bias = elite_fraction, recency_bias
        self.table, self.priorities = buffer.table, buffer.priorities

    def __len__(self) -> int:
        return len(self._buffer)

    @property
    def insert_count(self) -> int:
        return self._buffer.insert_count

    def rows(self) -> np.ndarray:
        return self._buffer.rows()

    def sample_indices(self, count: int, rng: np.random.Generator) -> np.ndarray:
        buffer = self._buffer
        rows = buffer.sample_indices(count, rng)
        if self._recency_bias:
            others = buffer.sample_indices(count, rng)
            is_newer = buffer.compute_recency(others) > buffer.compute_recency(rows)
            rows = np.where(is_newer & (rng.random(count) < self._recency_bias), others, rows)
        if self._elite_fraction:
            others = rng.choice(self._elite_rows, count)
            rows = np.where(
                buffer.contains(others) & (rng.random(count) < self._elite_fraction), others, rows
            )
        return rows
