"""Lookup of each row's next observation, with each observation stored once."""

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.spaces import take_rows
from hybridrl.core.transitions import ObservationStore
from hybridrl.data.arrays.allocation import RowView, concatenate_stores, iter_blocks, materialize
from hybridrl.data.preprocessing.ordering import find_run_ends
from hybridrl.data.preprocessing.validation import find_blank_rows
from hybridrl.data.schema.column_mapping import MASK_ROLES, OBSERVATION_ROLES, format_count
from hybridrl.data.schema.raw_dataset import ParseReport, RawDataset, make_part_key

# Rows form episodes if this fraction are chained to the next row. Independent rows reach at most 0.5.
_MIN_CHAINED_FRACTION = 0.75


def count_preceding_final_observations(
    raw: RawDataset, ends: np.ndarray, observation_count: int
) -> np.ndarray:
    """Return how many final observations precede each row, where each episode stores one extra."""
    if observation_count != len(ends) + ends.sum() and "episode" in raw.arrays:
        ends = find_run_ends(raw.arrays["episode"])
    if observation_count != len(ends) + ends.sum() or raw.get_parts("next_obs"):
        raise InputError(
            f"There are {observation_count:,} observations for {len(ends):,} "
            f"actions in {ends.sum():,} episodes. "
            "There must be one for each action, or one more in each episode."
        )
    return np.cumsum(ends) - ends


def find_equal_observations(
    raw: RawDataset, role: str, rows: np.ndarray, observation_indices: np.ndarray
) -> np.ndarray:
    """Return where `role` in `rows` equals the observation at `observation_indices`. -1 equals nothing."""
    equal = observation_indices >= 0
    for name, values in raw.get_parts(role).items():
        observations = raw.get_parts("obs")[name]
        for block in iter_blocks(observations, len(rows), 2**19):
            if equal[block].any():
                differs = take_rows(values, rows[block]) != take_rows(
                    observations, observation_indices[block]
                )
                equal[block][_find_rows_with_any(differs.reshape(len(differs), -1))] = False
    return equal


def _find_rows_with_any(mask: np.ndarray) -> np.ndarray:
    """Return row indices, possibly repeated. Reducing short rows is slow, so a sparse mask is flattened."""
    is_sparse = np.count_nonzero(mask) < len(mask)
    return np.flatnonzero(mask) // mask.shape[1] if is_sparse else np.flatnonzero(mask.any(axis=1))


def store_next_observations(
    raw: RawDataset, rows: np.ndarray, next_observation_indices: np.ndarray, chained: np.ndarray
) -> dict[str, ObservationStore]:
    """Append the unchained next observations to the stores, and update `next_observation_indices`."""
    needs_entry = ~chained
    needs_entry[needs_entry] = ~find_blank_rows(raw, "next_obs", rows[needs_entry])
    # If most rows need an entry, as independent transitions do, keeping all avoids a copy.
    keeps_all = needs_entry.mean() > 0.5 and (needs_entry | chained).all()
    entry_count = int(needs_entry.sum())
    offsets = rows[needs_entry] if keeps_all else np.arange(entry_count)
    next_observation_indices[needs_entry] = len(rows) + offsets
    stores = {}
    for name in raw.get_parts("obs"):
        observations, next_values = (raw.arrays[make_part_key(role, name)] for role in OBSERVATION_ROLES)
        stores[name] = concatenate_stores(
            [observations, next_values if keeps_all else materialize(RowView(next_values, rows[needs_entry]))]
        )
    return stores


def are_independent(raw: RawDataset, rows: np.ndarray, chained: np.ndarray, continues: np.ndarray) -> bool:
    """Return whether rows with next observations are independent. `continues` excludes episode ends."""
    is_ordered = "step" in raw.arrays or raw.header.is_native or (rows[1:] > rows[:-1]).all()
    if _has_episode_column(raw) and is_ordered:
        return False
    if raw.header.is_native:
        return True
    # Consecutive stationary rows are no evidence: independent samples of a common state look alike.
    is_stationary = np.zeros(len(rows), bool)
    if "step" not in raw.arrays:
        is_stationary = find_equal_observations(raw, "obs", rows, np.where(chained, np.roll(rows, -1), -1))
    informative = (continues & ~is_stationary)[:-1]
    return bool(
        chained[:-1][informative].mean() < _MIN_CHAINED_FRACTION if informative.any() else is_stationary.any()
    )


def _has_episode_column(raw: RawDataset) -> bool:
    return "episode" in raw.arrays or "start" in raw.arrays


def resolve_discontinuities(
    raw: RawDataset, ends: np.ndarray, chained: np.ndarray, report: ParseReport
) -> np.ndarray:
    """Return `ends`. Without an episode or start column, each unchained row also ends an episode."""
    discontinuities = ~ends & ~chained
    if discontinuities.any():
        report.problems.append(
            f"{format_count(discontinuities.sum(), 'jump')} from a row's next observation "
            "to the row after it, with no end "
            "flag between them. Rows or end flags may be missing. Stored next observations are used."
        )
    return ends if _has_episode_column(raw) else ends | discontinuities


def store_masks(
    raw: RawDataset,
    rows: np.ndarray,
    next_observation_indices: np.ndarray,
    observations: dict[str, ObservationStore],
) -> np.ndarray | None:
    """Return the action mask of each stored observation.

    A next mask that differs from the next row's mask gets a copy of the observation, for which
    `observations` and `next_observation_indices` are updated in place.
    """
    stored_masks = {role: raw.arrays[role] != 0 for role in MASK_ROLES if role in raw.arrays}
    if not stored_masks:
        return None
    shapes = {mask.shape[1:] for mask in stored_masks.values()}
    if len(shapes) > 1:
        raise InputError(f"The action masks and the next action masks differ in shape: {shapes}.")
    masks = np.ones((next(iter(observations.values())).shape[0], *shapes.pop()), bool)
    rows_with_next = np.flatnonzero(next_observation_indices >= 0)
    if "next_action_mask" in stored_masks:
        masks[next_observation_indices[rows_with_next]] = stored_masks["next_action_mask"][
            rows[rows_with_next]
        ]
    if "action_mask" in stored_masks:
        masks[: len(stored_masks["action_mask"])] = stored_masks["action_mask"]
    if len(stored_masks) < 2:
        return masks
    next_indices, file_rows = next_observation_indices[rows_with_next], rows[rows_with_next]
    differs = masks[next_indices] != stored_masks["next_action_mask"][file_rows]
    if not len(conflicts := rows_with_next[differs.any(axis=tuple(range(1, differs.ndim)))]):
        return masks
    for name, store in observations.items():
        observations[name] = concatenate_stores(
            [store, materialize(RowView(store, next_observation_indices[conflicts]))]
        )
    next_observation_indices[conflicts] = len(masks) + np.arange(len(conflicts))
    return np.concatenate([masks, stored_masks["next_action_mask"][rows[conflicts]]])
