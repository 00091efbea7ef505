"""Segmentation of a raw dataset into episodes, and removal of the rows that are not transitions.

Nothing here depends on the environment. `terminations` makes the decisions that do.
"""

import re
from dataclasses import dataclass, replace

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.transitions import ObservationStore
from hybridrl.data.preprocessing import breaks, next_observations, state_evidence
from hybridrl.data.preprocessing.ordering import (
    count_environments,
    find_run_ends,
    find_starts,
    order_rows,
    resolve_steps,
    shift_up,
)
from hybridrl.data.preprocessing.validation import find_blank_rows, validate_arrays, validate_finite
from hybridrl.data.schema.column_mapping import (
    END_FLAG_ROLES,
    FLAG_ROLES,
    MASK_ROLES,
    TERMINATION_ROLES,
    format_column_option,
    format_count,
    get_role,
)
from hybridrl.data.schema.raw_dataset import ParseReport, RawDataset

_SHIFT_HINT = f" If each reward is one row below its action, pass {format_column_option('reward_shift', 1)}"
_MAX_BLANK_LAST_ACTIONS = 2
_FLAG_LIKE_NAME = re.compile(r"(?<![a-z])(over|end(ed)?|dead|died|finish|fail|crash|success|termin|done)")


@dataclass(frozen=True)
class Episodes:
    """One row per recorded action, ordered by episode. It includes the rows that will be dropped."""

    raw: RawDataset  # With empty arrays: only for locations in error messages.
    report: ParseReport
    observations: dict[str, ObservationStore]  # By observation index.
    masks: np.ndarray | None  # By observation index.
    rows: np.ndarray  # Each row's index in the file.
    observation_indices: np.ndarray
    next_observation_indices: np.ndarray  # -1 where the next observation is missing.
    actions: np.ndarray
    rewards: np.ndarray | None  # NaN where `reward_shift` leaves a row without a reward.
    ids: np.ndarray | None
    steps: np.ndarray | None
    ends: np.ndarray | None  # None for independent transitions.
    terminated: np.ndarray
    truncated: np.ndarray
    ambiguous_ends: np.ndarray  # Episode ends that may be terminations or truncations.
    interrupted: np.ndarray  # Rows without an end flag after which the recording of an environment stops.
    may_hide_resets: bool  # No column would show a reset at the time limit.
    autoreset_count: int  # These rows are already removed.
    is_stream: bool  # Nothing marks an episode's end.
    missing_counts: np.ndarray | None  # How many rows the clock shows to be missing after each row.
    invalid: np.ndarray | None  # Rows with an unreadable cell, which now holds a placeholder.
    removed_count: int  # Invalid rows that are already removed.


def find_episodes(raw: RawDataset, reward_shift: int = 0, drop_invalid_rows: bool = False) -> Episodes:
    """Validate `raw` and segment it into episodes.

    Args:
        raw: The output of a reader.
        reward_shift: How many rows below its action each reward is stored: -1, 0 or 1.
        drop_invalid_rows: Whether to mark rows with a blank or non-finite cell, instead of raising an error.
    """
    raw, report = validate_arrays(raw), ParseReport([*raw.rules], [*raw.problems])
    file_row_count, invalid = len(raw.arrays["action"]), None
    if drop_invalid_rows:
        raw, invalid = breaks.repair_ordering_columns(raw)
    rows, boundaries = order_rows(raw, report)
    # A boundary between environment instances is no evidence of a reset.
    has_boundaries = boundaries.sum() >= count_environments(raw) or bool(
        {"episode", "start"} & raw.arrays.keys()
    )
    boundaries[-1] = True
    flags = _resolve_flags(raw, rows, boundaries, report)
    has_next_observations = raw.get_parts("next_obs")
    observation_count = len(next(iter(raw.get_parts("obs").values())))
    if not (has_boundaries or raw.header.is_exact) and observation_count == len(rows):
        _clear_timeouts_without_reset(raw, rows, boundaries, flags, report)
    flagged = flags["terminated"] | flags["truncated"] | flags["done"]
    ends: np.ndarray | None
    if observation_count > len(rows):
        ends, final = boundaries | flagged, np.zeros(len(rows), bool)
        observation_indices = (
            rows + next_observations.count_preceding_final_observations(raw, ends, observation_count)[rows]
        )
        next_observation_indices = observation_indices + 1
    else:
        final = _find_final_rows(raw, rows, boundaries, flagged, reward_shift)
        if drop_invalid_rows and reward_shift == 0 and "reward" in raw.arrays and final.any():
            # A reward beside a blank action shows an invalid cell, unless it is the rule, as under a shift.
            has_reward = final & (np.nan_to_num(raw.arrays["reward"][rows]) != 0)
            final &= ~has_reward | (has_reward.sum() > _MAX_BLANK_LAST_ACTIONS)
        before_final = shift_up(final)
        for flag in flags.values():
            flag |= before_final & shift_up(flag)
        ends = boundaries | final | flagged & ~before_final
        observation_indices, next_observation_indices = rows, np.where(ends, -1, np.roll(rows, -1))
    exempt_rows = _find_exempt_rows(raw, rows, ends, final, reward_shift)
    if invalid is not None:
        raw, invalid_by_key = breaks.repair_invalid_cells(raw, exempt_rows)
        invalid = invalid[rows]
        for mask in invalid_by_key.values():
            if len(mask) == len(rows):
                invalid |= mask[rows]
            else:  # It has a final observation for each episode.
                invalid |= mask[observation_indices] | ends & mask[next_observation_indices]
    _validate_blanks(raw, rows, ends, final, reward_shift, exempt_rows)
    raw = _align_rewards(raw, rows, ends, reward_shift, report)
    ends = ends | shift_up(final)
    if invalid is not None:  # A row also needs the row below if that holds its reward or final observation.
        invalid |= shift_up(invalid) & (shift_up(final) | ~ends & (reward_shift == 1))
        invalid |= np.roll(invalid & ~ends, 1) & (reward_shift == -1)
    observations: dict[str, ObservationStore] = dict(raw.get_parts("obs"))
    if has_next_observations:
        # A row is chained if its stored next observation equals the next row's observation.
        chained = next_observations.find_equal_observations(raw, "next_obs", rows, next_observation_indices)
        is_unknown = np.zeros(len(rows), bool) if invalid is None else invalid | shift_up(invalid)
        if next_observations.are_independent(raw, rows, chained, ~(flagged | final | is_unknown)):
            report.rules.append("The rows are independent tuples: they do not form episodes.")
            ends, chained = None, np.zeros_like(chained)
        else:
            ends = next_observations.resolve_discontinuities(raw, ends, chained | is_unknown, report)
        observations = next_observations.store_next_observations(raw, rows, next_observation_indices, chained)
    has_markers = has_boundaries or observation_count > len(rows) or final.any()
    if not has_markers and not any(role in raw.arrays for role in TERMINATION_ROLES):
        _report_unused_flag(raw, report)
    ambiguous_ends = flags["done"] & ~flags["terminated"] & ~flags["truncated"]
    # The episodes that are running at the end of the file: several if they are interleaved.
    interrupted = np.zeros(len(rows), bool) if ends is None else ends & (rows > rows[~ends].max(initial=-1))
    if "env" in raw.arrays:
        interrupted |= find_run_ends(raw.arrays["env"][rows])
    interrupted &= ~flagged
    if not any(role in raw.arrays for role in TERMINATION_ROLES) and ends is not None:
        ambiguous_ends = (
            ends & ~flags["truncated"] & ~(interrupted & ~shift_up(final) & (observation_count == len(rows)))
        )
    if final.all():
        raise InputError("No transition is left: every episode has only its final observation.")
    if final.any():
        report.rules.append(f"Only a final observation is read from {format_count(final.sum(), 'row')}.")
    resets = _find_autoresets(raw, rows, observation_indices, ends, flagged)
    if resets.any():  # A step column may or may not count autoresets, so it is discarded.
        report.rules.append("The row after each episode is a vector environment's autoreset.")
        raw = replace(raw, arrays={key: array for key, array in raw.arrays.items() if key != "step"})
    keep = ~(final | resets) if (final | resets).any() else slice(None)
    observation_indices, next_observation_indices = observation_indices[keep], next_observation_indices[keep]
    rows, ends = rows[keep], None if ends is None else ends[keep]
    # Avoids copies.
    selection = slice(None) if len(rows) == len(final) and (rows[1:] > rows[:-1]).all() else rows
    steps = resolve_steps(raw, rows, ends, observation_indices, next_observation_indices, report)
    missing_counts = None
    # Stored next observations and counted steps already show which rows are consecutive.
    if ends is not None and steps is None and not has_next_observations:
        for role in [role for role in ("time", "step") if role in raw.arrays][:1]:
            missing_counts = breaks.count_missing_rows(raw, role, rows, ends, report)
    masks = next_observations.store_masks(raw, rows, next_observation_indices, observations)
    empty_arrays = {key: np.empty((0, *array.shape[1:])) for key, array in raw.arrays.items()}
    return Episodes(
        raw=replace(raw, arrays=empty_arrays),
        report=report,
        observations=observations,
        masks=masks,
        rows=rows,
        observation_indices=observation_indices,
        next_observation_indices=next_observation_indices,
        actions=raw.arrays["action"][selection],
        rewards=raw.arrays["reward"][selection] if "reward" in raw.arrays else None,
        ids=raw.arrays["episode"][selection] if "episode" in raw.arrays else None,
        steps=steps,
        ends=ends,
        terminated=flags["terminated"][keep],
        truncated=flags["truncated"][keep],
        ambiguous_ends=ambiguous_ends[keep],
        interrupted=(interrupted | shift_up(interrupted & final))[keep],
        may_hide_resets=not (has_boundaries or has_next_observations or final.any() or _has_two_flags(raw)),
        autoreset_count=int(resets.sum()),
        is_stream=not (has_markers or has_next_observations or flagged.any()),
        missing_counts=missing_counts,
        invalid=invalid[keep] if invalid is not None and invalid.any() else None,
        removed_count=file_row_count - len(final),
    )


def _report_unused_flag(raw: RawDataset, report: ParseReport) -> None:
    for name in [name for name in raw.unused_columns if _FLAG_LIKE_NAME.search(name.lower())][:1]:
        report.problems.append(
            f"No column marks terminations, and '{name}' is not used. If it marks them, pass "
            + format_column_option("terminated", name)
        )


def _clear_timeouts_without_reset(
    raw: RawDataset,
    rows: np.ndarray,
    boundaries: np.ndarray,
    flags: dict[str, np.ndarray],
    report: ParseReport,
) -> None:
    """Clear the truncation flags in place if the trajectory continues across them, as in D4RL's mazes."""
    timeouts = np.flatnonzero(flags["truncated"] & ~flags["terminated"] & ~boundaries)
    if state_evidence.continues_across(raw.get_parts("obs"), rows, timeouts):
        flags["truncated"][timeouts] = flags["done"][timeouts] = False
        report.rules.append(
            f"No reset follows the {len(timeouts):,} timeouts, so the trajectory continues across them."
        )


def _has_two_flags(raw: RawDataset) -> bool:
    return sum(role in raw.arrays for role in END_FLAG_ROLES) > 1


def _resolve_flags(
    raw: RawDataset, rows: np.ndarray, boundaries: np.ndarray, report: ParseReport
) -> dict[str, np.ndarray]:
    """Return the masks `terminated`, `truncated` and `done`, the last of which may mean either."""
    all_false = np.zeros(len(rows), bool)
    terminated, truncated, terminal, done = (
        raw.arrays[role][rows] == 1 if role in raw.arrays else all_false.copy() for role in END_FLAG_ROLES
    )
    # Libraries use "terminal" for both `done` and `terminated`. With a second flag it means `terminated`.
    if _has_two_flags(raw) and "terminated" not in raw.arrays:
        terminated = terminal if "terminal" in raw.arrays else done & ~truncated
    else:
        done |= terminal
    if _has_two_flags(raw):
        truncated |= done & ~terminated
    flags = {"terminated": terminated, "truncated": truncated, "done": done}
    if "done" in raw.arrays and "terminal" in raw.arrays:
        boundaries = boundaries | done
    ignored = np.zeros(len(rows), bool)
    for flag in flags.values():
        early, at_boundary = flag & ~boundaries, flag & boundaries & ~find_starts(boundaries)
        if early.sum() > 1 and np.array_equal(early, shift_up(at_boundary)):
            flag &= ~early
            ignored |= early
    if ignored.any():
        report.rules.append(f"An end flag is also set one row early, {ignored.sum():,} times: ignored.")
    return flags


def _find_final_rows(
    raw: RawDataset, rows: np.ndarray, boundaries: np.ndarray, flagged: np.ndarray, reward_shift: int
) -> np.ndarray:
    """Return a mask of the rows that hold only an episode's final observation."""
    blank = find_blank_rows(raw, "action", rows)
    if reward_shift == 0 and not raw.get_parts("next_obs"):
        blank |= find_blank_rows(raw, "reward", rows) & ~flagged
    final = blank & (boundaries | flagged | np.roll(flagged, 1)) & ~find_starts(boundaries)
    last = final | (boundaries | flagged) & ~shift_up(final)
    if reward_shift == 1 and not raw.get_parts("next_obs"):
        return last
    return final if 2 * final.sum() >= last.sum() else np.zeros_like(final)  # Rare blanks are errors.


def _find_autoresets(
    raw: RawDataset,
    rows: np.ndarray,
    observation_indices: np.ndarray,
    ends: np.ndarray | None,
    flagged: np.ndarray,
) -> np.ndarray:
    """Return a mask of Gymnasium's next-step autoresets: the zero-reward row after each episode's end.

    With dense rewards, that reward identifies them. Otherwise the observations must show the reset.
    """
    no_resets = np.zeros(len(rows), bool)
    if raw.header.is_exact or ends is None or not flagged.any():
        return no_resets
    has_zero_reward = raw.arrays["reward"][rows] == 0 if "reward" in raw.arrays else ~no_resets
    starts = find_starts(ends)
    initial_starts = starts & (rows <= rows[flagged].min())
    if "env" in raw.arrays:
        initial_starts |= find_starts(find_run_ends(raw.arrays["env"][rows]))
    resets = np.roll(flagged, 1) & starts & ~initial_starts
    if not resets.any() or not has_zero_reward[resets].all():
        return no_resets
    dense_resets = starts & has_zero_reward
    if (
        dense_resets.sum() > 2
        and not dense_resets[initial_starts].any()
        and has_zero_reward[~dense_resets].mean() < 0.1
    ):
        return dense_resets
    first_rows = np.flatnonzero(resets & ~ends)
    is_late = len(first_rows) > 2 and state_evidence.resets_one_row_late(
        raw.get_parts("obs"), observation_indices, first_rows, np.flatnonzero(initial_starts)
    )
    return resets & ~flagged if is_late else no_resets


def _find_exempt_rows(
    raw: RawDataset, rows: np.ndarray, ends: np.ndarray, final: np.ndarray, reward_shift: int
) -> dict[str, np.ndarray | None]:
    """Return, for each array that must be finite, a mask in file order of the rows that may be blank."""

    def to_file_order(mask: np.ndarray) -> np.ndarray:
        file_mask = np.zeros_like(mask)
        file_mask[rows[mask]] = True
        return file_mask

    unrewarded = {0: final, 1: find_starts(ends), -1: ends | shift_up(final)}[reward_shift]
    exempt_rows = dict.fromkeys(FLAG_ROLES, final | find_starts(ends)) | {"reward": unrewarded}
    exempt_rows |= dict.fromkeys(("action", "step", *MASK_ROLES), final)
    last = exempt_rows["next_obs"] = ends | shift_up(final)
    last[last] = find_blank_rows(raw, "next_obs", rows[last])
    return {
        key: to_file_order(exempt_rows[role]) if role in exempt_rows and len(array) == len(rows) else None
        for key, array in raw.arrays.items()
        if (role := get_role(key)) != "time"
    }


def _validate_blanks(
    raw: RawDataset,
    rows: np.ndarray,
    ends: np.ndarray,
    final: np.ndarray,
    reward_shift: int,
    exempt_rows: dict[str, np.ndarray | None],
) -> None:
    seems_shifted = reward_shift == 0 and find_blank_rows(raw, "reward", rows[find_starts(ends)]).all()
    for key, exempt in exempt_rows.items():
        validate_finite(raw, key, exempt, _SHIFT_HINT if key == "reward" and seems_shifted else "")
    if reward_shift == 0 and "reward" in raw.arrays:
        last_rows = rows[final]
        last_rewards = np.nan_to_num(raw.arrays["reward"][last_rows])
        orphan_rows = last_rows[last_rewards != 0]
        if len(orphan_rows):
            raise InputError(
                f"In {raw.describe_cell('reward', orphan_rows[0])}: a reward has no action. "
                f"If the row is a total, remove it.{_SHIFT_HINT}"
            )


def _align_rewards(
    raw: RawDataset, rows: np.ndarray, ends: np.ndarray, shift: int, report: ParseReport
) -> RawDataset:
    if "reward" not in raw.arrays or shift == 0:
        return raw
    report.rules.append(f"Each action takes the reward of the row {'below' if shift == 1 else 'above'}.")
    rewards = np.empty(len(rows))
    rewards[rows] = np.roll(raw.arrays["reward"][rows], -shift)
    rewards[rows[ends if shift == 1 else find_starts(ends)]] = np.nan
    return replace(raw, arrays=raw.arrays | {"reward": rewards})
