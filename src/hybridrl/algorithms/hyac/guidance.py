"""Trust in the offline dataset, the elite episodes to imitate, and the mixture that follows from both."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hybridrl.algorithms.hyac.config import HyacConfig
from hybridrl.algorithms.hyac.profile import DatasetProfile
from hybridrl.data.buffers.elite_view import EliteView
from hybridrl.data.buffers.episode_statistics import summarize_episodes
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.n_step_batches import SampledBatches

_MIN_REFRESH_STEPS, _REFRESH_FRACTION = 256, 0.02  # Of the replay buffer, so that the total time is linear.
_RECENT_EPISODES = 10
_MIN_TRUST, _MIN_DEMONSTRATION_TRUST = 0.3, 0.6
_UNIFORM_FRACTION = 0.15  # Of the offline ratio: always sampled from the whole dataset.


class Guidance(NamedTuple):
    """A summary of the online episodes. It is part of the learner's state."""

    steps: int  # The online steps at which it was computed.
    trust: float
    elite_rows: np.ndarray  # Of the replay buffer, sorted.
    value_range: tuple[float, float]  # It only widens.
    has_terminations: bool


def refresh_guidance(
    guidance: Guidance | None,
    sources: MixedBuffer,
    profile: DatasetProfile | None,
    config: HyacConfig,
    time_limit: int | None,
) -> Guidance:
    """Return `guidance` itself while the replay buffer has barely changed, and else a new one."""
    replay = sources.replay
    steps = replay.insert_count
    if guidance is not None and 0 <= steps - guidance.steps < max(
        _MIN_REFRESH_STEPS, _REFRESH_FRACTION * len(replay)
    ):
        return guidance
    summaries: list[Any] = [summary for summary in (guidance, profile) if summary is not None]
    trust, elite_rows = float(profile is not None), np.zeros(0, np.int64)
    if len(replay):
        summaries.append(
            online := summarize_episodes(replay, config.discount, time_limit, config.reward_power)
        )
        if profile is not None:
            is_elite = online.has_ended & (online.scores >= profile.elite_score)
            elite_rows = online.rows[is_elite[online.episode_indices]]
            order = np.argsort(replay.compute_recency(online.last_rows[online.has_ended]))
            trust = compute_trust(
                online.scores[online.has_ended][order], profile, steps / config.trust_half_life
            )
    bounds = [bound for summary in summaries for bound in summary.value_range]
    has_terminations = any(summary.has_terminations for summary in summaries)
    return Guidance(steps, trust, elite_rows, (min(bounds), max(bounds)), has_terminations)


def compute_trust(scores: np.ndarray, profile: DatasetProfile, half_lives: float) -> float:
    """Return a value in [0, 1], given the scores of the online episodes, oldest first.

    A fifth of the dataset's own episodes exceed `top_score`, so only a larger fraction lowers the trust.
    """
    exceeding_fraction = (scores[-_RECENT_EPISODES:] > profile.top_score).sum() / _RECENT_EPISODES
    trust = min(1.0, 1 - 2 * (float(exceeding_fraction) - 0.2))
    if profile.has_demonstrations:
        return max(trust, _MIN_DEMONSTRATION_TRUST)
    return max(trust, _MIN_TRUST) * 0.5**half_lives


def create_guided_view(
    sources: MixedBuffer, guidance: Guidance, profile: DatasetProfile | None
) -> MixedBuffer:
    """Return the mixture to sample. Elite rows of both buffers share the offline ratio, times the trust."""
    ratio, log = sources.get_ratios().get("offline", 0.0), None
    offline_ratio, online_elite_ratio = ratio, 0.0
    if ratio and profile is not None:
        elite_ratio = (1 - _UNIFORM_FRACTION) * ratio * guidance.trust
        offline_count, online_count = len(profile.elite_rows), len(guidance.elite_rows)
        if ratio < 1:
            online_elite_ratio = elite_ratio * online_count / (offline_count + online_count)
            offline_ratio = _UNIFORM_FRACTION * ratio + elite_ratio - online_elite_ratio
        log = EliteView(
            sources.sources["offline"], profile.elite_rows, (elite_ratio - online_elite_ratio) / offline_ratio
        )
    elite_fraction = online_elite_ratio and online_elite_ratio / (1 - offline_ratio)
    replay = EliteView(sources.replay, guidance.elite_rows, elite_fraction, recency_bias=1 - guidance.trust)
    schedule = replace(sources.schedule, start=offline_ratio, end=None)
    return MixedBuffer(log, replay, schedule)  # type: ignore[arg-type]


def find_elite_rows(
    sampled: SampledBatches, guidance: Guidance, profile: DatasetProfile | None
) -> np.ndarray:
    """Return whether each row of `sampled` belongs to an elite episode."""
    is_elite = np.zeros(sampled.row_indices.shape, bool)
    for origin, mask in sampled.source_masks.items():
        elite_rows = profile.elite_rows if profile and origin == "offline" else guidance.elite_rows
        if len(elite_rows):
            rows = sampled.row_indices[mask]
            is_elite[mask] = elite_rows.take(np.searchsorted(elite_rows, rows), mode="clip") == rows
    return is_elite
