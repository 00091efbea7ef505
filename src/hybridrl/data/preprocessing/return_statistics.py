"""Return statistics of an offline dataset that are comparable with those of an environment's episodes.

An episode is complete if the dataset holds it from its reset to its termination or to the step limit. Any
other is censored. Long episodes are censored more often, so the complete ones are weighted by the inverse of
their probability of being complete (the Kaplan-Meier estimator).
"""

from typing import NamedTuple

import numpy as np

from hybridrl.data.preprocessing.episode_index import EndKind, EpisodeIndex
from hybridrl.data.schema.column_mapping import format_count

_MAX_UNKNOWN_FRACTION = 0.05  # Of censored episodes that outlast every complete one.
_NEGLIGIBLE_BIAS = 0.25  # In standard errors of the mean return.


class ReturnStatistics(NamedTuple):
    returns: np.ndarray = np.zeros(0)  # Of the complete episodes.
    mean: float | None = None
    std: float | None = None  # Scaled so that `std / sqrt(len(returns))` is the standard error of `mean`.
    worst: float | None = None
    best: float | None = None
    not_comparable_cause: str | None = None


def compute_return_statistics(
    episodes: EpisodeIndex, rewards: np.ndarray | None, step_limit: int | None, env_truncates: bool
) -> ReturnStatistics:
    """Estimate the distribution of the behavior policy's return.

    Args:
        episodes: The dataset's episodes.
        rewards: The reward of each row of the dataset's table, or None if it has no rewards.
        step_limit: The step count at which the environment's episodes are truncated, if any.
        env_truncates: Whether the environment may truncate an episode before `step_limit`. If so, a
            truncation in the dataset completes an episode.
    """
    if rewards is None:
        return ReturnStatistics(not_comparable_cause="The log has no rewards.")
    if not len(episodes.lengths):
        return ReturnStatistics(not_comparable_cause="The log holds independent transitions, not episodes.")
    limit, lengths, kinds = step_limit or np.iinfo(np.int32).max, episodes.lengths, episodes.end_kinds
    end_steps = episodes.first_steps + lengths
    is_all_counted = (end_steps <= limit) & (episodes.row_counts <= lengths)
    partial_returns = episodes.sum_rewards(rewards, np.minimum(end_steps, limit) - episodes.first_steps)
    returns = np.where(is_all_counted, episodes.returns, partial_returns)

    has_start, is_short = episodes.first_steps == 0, lengths < limit
    is_at_dataset_limit = has_start & is_short & (kinds == EndKind.DATASET_LIMIT)
    has_end = ~is_short | (kinds == EndKind.TERMINATED) | is_at_dataset_limit
    if env_truncates:
        has_end |= kinds == EndKind.TRUNCATED
        has_end |= (kinds == EndKind.TRUNCATED_OR_INTERRUPTED) & (kinds != EndKind.DATASET_LIMIT).all()
    is_complete, is_censored = has_start & has_end, has_start & ~has_end
    if not is_complete.any():
        return ReturnStatistics(
            worst=returns.min().item(),
            best=returns.max().item(),
            not_comparable_cause="The log holds no whole episode: each lacks its first steps or its end.",
        )

    complete_returns, count = returns[is_complete], is_complete.sum()
    # At equal length a terminated episode ends first: the censored one is known to outlast it.
    end_times = np.where(is_short, lengths + 0.5 * (kinds != EndKind.TERMINATED), np.inf)
    weights = _compute_censoring_weights(end_times[is_complete], end_times[is_censored])
    unknown_fraction = 1 - weights.sum() / has_start.sum()
    # The bias from omitting a single episode is below the standard error, so the plain mean is kept.
    weights = weights / weights.mean() if is_censored.sum() > 1 else np.ones(count)
    mean = (
        np.average(complete_returns, weights=weights)
        .clip(complete_returns.min(), complete_returns.max())
        .item()
    )
    std = np.sqrt(np.square(weights * (complete_returns - mean)).sum() / max(count - 1, 1)).item()

    cause = None
    stopped_count = (is_censored & (kinds == EndKind.TRUNCATED)).sum()
    last_rewards = rewards[(episodes.first_rows + episodes.row_counts - 1)[is_at_dataset_limit]]
    # Some recorders lose each episode's last row, whose reward may be too small to matter.
    is_bias_negligible = (lengths[is_at_dataset_limit] == limit - 1).all() and (
        0 < abs(last_rewards).sum() / count <= _NEGLIGIBLE_BIAS * std / np.sqrt(count)
    )
    if not (rewards.any() or episodes.returns.any()):
        cause = "Every reward in the log is 0, so its rewards may not have been recorded."
    elif is_at_dataset_limit.any() and not (env_truncates or is_bias_negligible):
        dataset_limit = lengths[is_at_dataset_limit].min()
        cause = (
            f"{format_count(is_at_dataset_limit.sum(), 'logged episode')} ended at a time limit of "
            f"{dataset_limit:,} steps, but the simulator's run for up to {limit:,} "
            f"(set episode_limit={dataset_limit} to compare)."
        )
    elif unknown_fraction > _MAX_UNKNOWN_FRACTION:
        cause = (
            f"The log stops during its longest episodes, {unknown_fraction:.0%} of all, "
            "so the whole episodes that remain are biased towards short ones."
        )
    elif stopped_count > max(1, _MAX_UNKNOWN_FRACTION * has_start.sum()):
        cause = (
            f"{stopped_count:,} of {has_start.sum():,} logged episodes were truncated before the simulator's "
            f"limit of {limit:,} steps, so their returns are unknown."
        )
    # An incomplete episode extends the range only in the direction in which its return was moving.
    worst = returns[is_complete | (returns < 0)].min().item()
    best = returns[is_complete | (returns > 0)].max().item()
    return ReturnStatistics(complete_returns, mean, std if count > 1 else None, worst, best, cause)


def _compute_censoring_weights(complete_times: np.ndarray, censored_times: np.ndarray) -> np.ndarray:
    """Return each complete episode's weight. A censored episode passes its weight to the longer ones."""
    times, censored_counts = np.unique(censored_times, return_counts=True)
    all_times = np.sort(np.concatenate([complete_times, censored_times]))
    survivor_counts = len(all_times) - np.searchsorted(all_times, times, side="right")
    factors = np.append(1.0, np.cumprod(1 + censored_counts / np.maximum(survivor_counts, 1)))
    return factors[np.searchsorted(times, complete_times)]
