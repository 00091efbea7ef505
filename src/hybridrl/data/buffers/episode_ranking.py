"""Rank the episodes of an offline dataset by return."""

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.transitions import TransitionTable


def compute_ranking_returns(table: TransitionTable, setting: str) -> np.ndarray:
    """Return, for each row, the return by which its episode ranks. `setting` is named in the error."""
    if table.episode_ids is None or not np.isfinite(table.rewards).all():
        raise InputError(f"{setting} ranks episodes by return, so it needs data with episodes and rewards.")
    _, episodes, lengths = np.unique(table.episode_ids, return_inverse=True, return_counts=True)
    returns, has_terminated = (
        np.bincount(episodes, table.rewards),
        np.bincount(episodes, table.terminations) > 0,
    )
    # With negative rewards, a truncated episode would otherwise rank as the best.
    return np.where(has_terminated, returns, np.minimum(returns, returns * lengths.max() / lengths))[episodes]
