"""Classification of episode ends as terminations or truncations, and construction of the transition table."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.transitions import TransitionTable
from hybridrl.data.preprocessing import state_evidence
from hybridrl.data.preprocessing.episode_index import (
    EpisodeIndex,
    index_episodes,
    mark_dataset_limit,
    restore_dropped_rows,
)
from hybridrl.data.preprocessing.episodes import Episodes
from hybridrl.data.preprocessing.ordering import are_distinct, compute_step_indices, find_starts, shift_up
from hybridrl.data.schema.column_mapping import TERMINATION_ROLES, format_column_option, format_count
from hybridrl.data.schema.raw_dataset import ParseReport

_INVALID_REASON = "an invalid cell"
_TIME_LIMIT_MULTIPLE = 50  # Nearly all time limits are multiples of this.
# The ends of a dataset without flags are stops if this fraction of their states is not terminal.
_MIN_NONTERMINAL_FRACTION = 0.4
_MIN_STOP_COUNT = 5  # Where other episodes reach the time limit, fewer stops are not believed.


@dataclass(frozen=True)
class EpisodeLimits:
    """The limits on the length of an episode.

    Args:
        time_limit: The step count at which an episode is truncated.
        horizon: The step count at which the task terminates.
        is_explicit: Whether the user gave `time_limit` as the dataset's, so that none is inferred.
        has_environment: Whether the limits are an environment's.
    """

    time_limit: int | None = None
    horizon: int | None = None
    is_explicit: bool = False
    has_environment: bool = False

    def get_step_limit(self, episode_limit: int | None = None) -> int | None:
        """Return the step count at which an episode ends at the latest, given a run's `episode_limit`."""
        return min(filter(None, (episode_limit, self.time_limit, self.horizon)), default=None)


@dataclass(frozen=True)
class ResolvedTransitions:
    table: TransitionTable
    lengths: np.ndarray  # Of each episode, before any row is dropped.
    returns: np.ndarray  # Of each episode, before any row is dropped.
    episode_index: EpisodeIndex
    terminated: int
    truncated: int
    dropped: dict[str, int]  # Row counts by reason.
    report: ParseReport


def resolve_terminations(episodes: Episodes, limits: EpisodeLimits) -> ResolvedTransitions:
    """Classify the ends of `episodes` under `limits`, and drop the rows that lack a learning target."""
    report = ParseReport([*episodes.report.rules], [*episodes.report.problems])
    has_step_column = episodes.steps is not None
    episodes = _split_episodes(episodes, limits, report)
    ends, steps, next_observation_indices = episodes.ends, episodes.steps, episodes.next_observation_indices
    terminated = episodes.terminated | _resolve_ambiguous_ends(episodes, has_step_column, limits, report)
    invalid = np.zeros(len(terminated), bool) if episodes.invalid is None else episodes.invalid
    terminated &= ~invalid
    truncated = (episodes.truncated if ends is None else ends) & ~terminated
    truncated |= episodes.ambiguous_ends & ~terminated

    linked = np.zeros(len(next_observation_indices), bool)
    lengths, returns, ids = np.zeros(0, int), np.zeros(0), None
    first_rows, gaps = lengths, linked
    if ends is not None and steps is not None:
        gaps = np.append(np.diff(steps) != 1, False) & ~ends
        is_consecutive = next_observation_indices == np.roll(episodes.observation_indices, -1)
        if gaps.any():
            report.problems.append(
                f"The step column skips in {format_count(gaps.sum(), 'position')}: rows are missing."
            )
            if not episodes.raw.get_parts("next_obs"):
                next_observation_indices = np.where(gaps, -1, next_observation_indices)
        linked = is_consecutive & ~ends & ~gaps
        gaps |= (invalid | shift_up(invalid)) & ~ends
        first_rows = np.flatnonzero(find_starts(ends))
        lengths = np.diff(first_rows, append=len(ends))
        if episodes.rewards is not None:
            returns = np.add.reduceat(np.nan_to_num(episodes.rewards), first_rows, dtype=np.float64)
        ids = _assign_episode_ids(episodes.ids, first_rows, lengths)
    counts = int(terminated.sum()), int(truncated.sum())

    rewards = np.full(len(linked), np.nan, np.float32) if episodes.rewards is None else episodes.rewards
    reasons = {"no next observation": (next_observation_indices < 0) & ~terminated & ~invalid}
    if episodes.rewards is not None:
        reasons["no reward after the shift"] = np.isnan(rewards) & ~reasons["no next observation"] & ~invalid
    reasons[_INVALID_REASON] = invalid
    dropped = np.logical_or.reduce(list(reasons.values()))
    if dropped.all():
        raise InputError("No transition is left: no row is followed by another of its episode.")
    if (dropped & ~invalid).sum() > 10 + len(dropped) / 2:
        report.problems.append(
            "Most rows are dropped, since their episodes are one step long. If the rows are interleaved or "
            f"out of order, name their 'env' or 'episode' column, as in {format_column_option('env', 'NAME')}"
        )
    loses_successor = linked & np.roll(dropped, -1)
    if ends is not None:
        truncated |= loses_successor & np.roll(ends | dropped & shift_up(invalid) | invalid, -1)
    keep = ~dropped if dropped.any() else slice(None)
    linked = (linked & ~loses_successor)[keep]
    if (next_observation_indices < 0).any():  # Unused after a termination, so any index is valid.
        next_observation_indices = np.where(
            next_observation_indices < 0, episodes.observation_indices, next_observation_indices
        )
    table = TransitionTable(
        observations=episodes.observations,
        action_masks=episodes.masks,
        observation_indices=episodes.observation_indices[keep],
        next_observation_indices=next_observation_indices[keep],
        next_row_indices=np.where(linked, np.arange(1, len(linked) + 1), -1),
        actions=episodes.actions[keep],
        rewards=rewards[keep].astype(np.float32, copy=False),
        terminations=terminated[keep],
        truncations=truncated[keep],
        steps=None if steps is None else steps[keep],
        episode_ids=None if ids is None else ids[keep],
    )
    dropped_counts = {reason: int(rows.sum()) for reason, rows in reasons.items() if rows.any()}
    if episodes.removed_count:
        dropped_counts[_INVALID_REASON] = int(invalid.sum()) + episodes.removed_count
    if episodes.autoreset_count:
        dropped_counts["an automatic reset"] = episodes.autoreset_count
    index = index_episodes(episodes, first_rows, lengths, returns, steps, gaps, terminated, dropped)
    if (
        recorded_episodes := episodes.raw.header.recorded_episodes
    ) and recorded_episodes.checksum == compute_checksum(table):
        lengths, returns = np.array(recorded_episodes.lengths), np.array(recorded_episodes.returns)
        index = restore_dropped_rows(index, lengths, returns)
        report.rules.append("Returns include the rows that were dropped before this file was saved.")
    index = mark_dataset_limit(index, limits.time_limit if limits.is_explicit else None)
    return ResolvedTransitions(table, lengths, returns, index, *counts, dropped_counts, report)


def compute_checksum(table: TransitionTable) -> int:
    return zlib.crc32(table.rewards.tobytes())


def _split_episodes(episodes: Episodes, limits: EpisodeLimits, report: ParseReport) -> Episodes:
    """Return `episodes` with steps, and with ends at hidden resets, clock gaps and invalid rows."""
    ends, steps, next_indices = episodes.ends, episodes.steps, episodes.next_observation_indices
    if ends is None:
        return episodes
    if episodes.is_stream:
        report.rules.append("Nothing marks an episode's end, so the rows are one continuous stream.")
    breaks = np.zeros(len(ends), bool) if episodes.missing_counts is None else episodes.missing_counts > 0
    has_no_next = breaks.copy()
    if steps is None:
        # A stream may be entered anywhere, but an episode's clock runs on during a gap.
        steps = compute_step_indices(ends | breaks if episodes.is_stream else ends)
        if episodes.missing_counts is not None and not episodes.is_stream:
            offsets = np.cumsum(episodes.missing_counts) - episodes.missing_counts
            steps += offsets - offsets[np.arange(len(steps)) - steps]
        if episodes.may_hide_resets and limits.time_limit and steps.max() >= limits.time_limit:
            steps %= limits.time_limit
            limit_ends = (steps + 1 == limits.time_limit) & ~ends & ~breaks
            ends = ends | limit_ends
            if state_evidence.continues_across(
                episodes.observations, episodes.observation_indices, np.flatnonzero(limit_ends)
            ):
                report.rules.append(
                    f"Returns are summed over consecutive {limits.time_limit:,}-step episodes."
                )
            else:
                has_no_next |= limit_ends
                report.rules.append(
                    f"With no end flag, the time limit ends {format_count(limit_ends.sum(), 'episode')}."
                )
    if (invalid := episodes.invalid) is not None:
        breaks |= invalid & ~shift_up(invalid)
        if not episodes.raw.get_parts("next_obs"):
            has_no_next |= shift_up(invalid) & (next_indices == np.roll(episodes.observation_indices, -1))
    return replace(
        episodes,
        ends=ends | breaks,
        steps=steps,
        next_observation_indices=np.where(has_no_next, -1, next_indices)
        if has_no_next.any()
        else next_indices,
        interrupted=episodes.interrupted | breaks,
    )


def _explain_stops(episodes: Episodes, candidates: np.ndarray, reaches_limit: bool) -> str | None:
    """Return why the ends `candidates` are an operator's stops, or None if they are terminations.

    Args:
        episodes: The dataset's episodes.
        candidates: A mask of the ambiguous ends that are not at a time limit.
        reaches_limit: Whether other episodes end at a time limit, as they do if the environment ends them.
    """
    end_kind, rewards = episodes.raw.end_kind, episodes.rewards
    if end_kind == "truncated":
        return "ends=truncated was given"
    has_flag = any(role in episodes.raw.arrays for role in TERMINATION_ROLES)
    if end_kind == "terminated" or (has_flag and end_kind is None) or episodes.ends is None:
        return None
    if rewards is not None and len(others := rewards[~episodes.ends & ~np.isnan(rewards)]):
        is_exclusive = (rewards[candidates] > others.max()) | (rewards[candidates] < others.min())
        if is_exclusive.mean() > 0.25 or (is_exclusive.any() and others.min() == others.max()):
            return None  # A reward that is paid only at an end marks a termination.
    is_demonstration = end_kind == "demonstration" or (rewards is None and not has_flag)
    if is_demonstration and not reaches_limit:
        return "the episodes are demonstrations, and none reaches the time limit"
    if candidates.sum() < (_MIN_STOP_COUNT if reaches_limit else 2):
        return None
    fraction = state_evidence.compute_nonterminal_fraction(
        episodes.observations, episodes.observation_indices, episodes.ends, candidates
    )
    if fraction < _MIN_NONTERMINAL_FRACTION:
        return None
    return f"other episodes continue from {fraction:.0%} of the states in which episodes end"


def _resolve_ambiguous_ends(
    episodes: Episodes, has_step_column: bool, limits: EpisodeLimits, report: ParseReport
) -> np.ndarray:
    """Return a mask of the ambiguous episode ends that are terminations."""
    terminated, steps = episodes.ambiguous_ends.copy(), episodes.steps
    if not terminated.any():
        report.rules.append("Episode ends follow the flags. An episode with no flag is truncated.")
    elif steps is None and episodes.raw.end_kind == "truncated":
        terminated[:] = False
    elif steps is None:
        report.problems.append(
            "One flag marks both terminations and truncations, and the independent tuples have no steps. "
            "All count as terminations. If some are truncations, add a 'truncated' column."
        )
    else:
        lengths = steps[terminated] + 1
        known_limits = {limits.time_limit, None if limits.is_explicit else _infer_time_limit(lengths)}
        time_limits = sorted(limit for limit in known_limits - {limits.horizon} if limit)
        terminated[terminated] = ~np.isin(lengths, time_limits)
        rule = "No flag distinguishes terminations from truncations, so "
        at_horizon = terminated & (steps + 1 == (limits.horizon or 0))
        reaches_limit = episodes.truncated.any() or np.isin(lengths, time_limits).any()
        candidates = terminated & ~at_horizon
        if candidates.any() and (reason := _explain_stops(episodes, candidates, bool(reaches_limit))):
            terminated = at_horizon
            rule += f"{format_count(candidates.sum(), 'episode')} count as stopped, not terminated: {reason}."
            if episodes.raw.end_kind != "truncated":
                rule += f" If they terminated, pass {format_column_option('ends', 'terminated')}"
        elif time_limits:
            rule += (
                f"episodes of exactly {' or '.join(map(str, time_limits))} steps are "
                "truncated, the rest terminated."
            )
        else:
            rule += "with no time limit known, every finished episode is terminated."
        report.rules.append(rule)
        if (
            not has_step_column
            and episodes.ids is None
            and len(lengths) > 3
            and terminated.sum() == 1
            and terminated[lengths[0] - 1]
        ):
            report.problems.append(
                "Only the first episode is shorter than the time limit, so it counts as terminated. "
                "If the dataset starts in mid-episode, remove that episode or add a 'truncated' column."
            )
        if limits.has_environment and (inferred := set(time_limits) - {limits.time_limit}):
            report.problems.append(
                f"The dataset seems to have a time limit of {inferred.pop()} steps, unlike the environment. "
                "If those episodes terminated, pass "
                + format_column_option("time_limit", limits.time_limit or 0)
            )
    return terminated


def _infer_time_limit(lengths: np.ndarray) -> int | None:
    """Return the greatest length if it is a round number that several episodes reach."""
    longest = int(lengths.max())
    # Some recorders lose the last row.
    is_round = longest % _TIME_LIMIT_MULTIPLE in (
        0,
        _TIME_LIMIT_MULTIPLE - 1,
    )
    return longest if is_round and np.count_nonzero(lengths == longest) > 1 else None


def _assign_episode_ids(
    raw_ids: np.ndarray | None, first_rows: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Return `raw_ids` if they are distinct non-negative integers, and otherwise number the episodes."""
    if (
        raw_ids is not None
        and raw_ids.dtype.kind in "iu"
        and raw_ids.min() >= 0
        and are_distinct(raw_ids[first_rows])
    ):
        return raw_ids.astype(np.int64, copy=False)
    return np.repeat(np.arange(len(first_rows)), lengths)
