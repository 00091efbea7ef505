"""Heuristic checks of a valid dataset: missed resets, repeated flags, values out of bounds and others."""

import numpy as np

from hybridrl.core.spaces import EnvSpaces, SpaceLeaf
from hybridrl.core.transitions import ObservationStore, TransitionTable
from hybridrl.data.arrays.allocation import iter_blocks
from hybridrl.data.schema.column_mapping import format_column_option, format_count, format_names

_MAX_SAMPLE_VALUES = 400_000  # The number of values that the statistical checks read from a large dataset.
_MAX_INTERLEAVED_ENVS = 16
_MIN_CONSTANT_ROWS = 20
_MAX_REGRESSION_INPUTS = 64


def find_problems(table: TransitionTable, spaces: EnvSpaces, lengths: np.ndarray) -> list[str]:
    """Return a message for each problem in `table`, whose episodes have the given `lengths`."""
    detectors = [
        _detect_missed_resets,
        _detect_reset_observations,
        _detect_interleaving,
        _detect_constant_rows,
    ]
    if spaces.action.is_discrete:
        detectors += [_detect_unused_actions, _detect_masked_actions]
    problems = [
        _detect_repeated_flags(lengths),
        *(detect(table, spaces) for detect in detectors),
        _detect_out_of_bounds(table.actions, spaces.action.leaves[0], "action"),
        *(
            _detect_out_of_bounds(table.observations[part.name], part, f"observation {part.name}".strip())
            for part in spaces.observation.leaves
        ),
    ]
    return [problem for problem in problems if problem]


def count_actions(table: TransitionTable, spaces: EnvSpaces) -> dict[int, int]:
    """Return the number of rows with each discrete action."""
    space = spaces.action
    counts = np.bincount(table.actions.astype(np.int64) - space.start, minlength=space.count)
    return dict(enumerate(counts.tolist(), space.start))


def get_real_features(
    table: TransitionTable, spaces: EnvSpaces, observation_indices: np.ndarray
) -> np.ndarray:
    """Return the real-valued parts of the observations at `observation_indices`, as one matrix."""
    parts = [part for part in spaces.observation.leaves if part.kind == "real"]
    columns = [
        table.observations[part.name][observation_indices].reshape(len(observation_indices), part.size)
        for part in parts
    ]
    return np.concatenate([np.zeros((len(observation_indices), 0)), *columns], axis=1)


def get_sample_size(spaces: EnvSpaces) -> int:
    return max(100, _MAX_SAMPLE_VALUES // sum(part.size + 4 for part in spaces.observation.leaves))


def _detect_repeated_flags(lengths: np.ndarray) -> str | None:
    is_one_step = lengths == 1
    # A task that often ends after one step also ends after two to four.
    if min(is_one_step.sum(), (lengths > 4).sum()) > 2 + 4 * (~is_one_step & (lengths <= 4)).sum():
        return (
            f"{format_count(is_one_step.sum(), 'one-step episode')} among long "
            "ones: end flags may be repeated."
        )
    return None


def _detect_missed_resets(table: TransitionTable, spaces: EnvSpaces) -> str | None:
    """Detect observation changes that are far larger than typical and that end near a start state."""
    rows = np.flatnonzero(table.next_row_indices[: get_sample_size(spaces)] >= 0)
    if (
        table.steps is None
        or table.episode_ids is None
        or len(rows) < 20
        or not (table.steps[rows] == 0).any()
    ):
        return None
    before, after = (
        get_real_features(table, spaces, observation_indices[rows])
        for observation_indices in (table.observation_indices, table.next_observation_indices)
    )
    deltas = np.abs(after - before)
    sample = np.sort(deltas[:: max(1, len(deltas) // 2000)], axis=0)
    typical_delta = sample[int(0.8 * len(sample))]
    if not (is_varying := typical_delta > 0).any():
        return None
    previous, subsequent = np.roll(deltas, 1, axis=0), np.roll(deltas, -1, axis=0)
    local_delta = np.maximum(np.maximum(previous, subsequent), typical_delta)
    # A controller that alternates its actions has rare large changes too, but those follow from the state.
    is_large = deltas > 4 * local_delta
    if is_large.any() and before.shape[1] <= _MAX_REGRESSION_INPUTS:
        inputs, changes = np.column_stack([before, np.ones(len(rows))]), after - before
        is_ordinary = ~is_large.any(axis=1)
        coefficients = np.linalg.lstsq(inputs[is_ordinary], changes[is_ordinary])[0]
        is_large &= abs(changes - inputs @ coefficients) > deltas / 2
    abrupt = np.flatnonzero(
        is_large @ is_varying.astype(float) >= max(is_varying.sum() / 2, min(is_varying.sum(), 2))
    )
    starts = before[table.steps[rows] == 0][:, is_varying]
    distance_before, distance_after = (
        np.maximum(
            (np.abs(features[abrupt][:, is_varying] - starts.mean(0)) - 2 * starts.std(0))
            / typical_delta[is_varying],
            0,
        ).max(1)
        for features in (before, after)
    )
    if not len(jumps := rows[abrupt[distance_after <= distance_before / 2]]):
        return None
    episode, step = table.episode_ids[jumps[0]], table.steps[jumps[0]]
    return (
        f"{format_count(len(jumps), 'jump')} back to a start state in "
        f"{len(rows):,} steps checked: the end flags "
        f"may miss resets. The first is in episode {episode}, at step {step}. "
        "If a flag marks each episode's first row, as CleanRL's `dones` does, pass "
        + format_column_option("start", "NAME")
    )


def _detect_interleaving(table: TransitionTable, spaces: EnvSpaces) -> str | None:
    """Detect observations that are closer to the one several rows later than to the next."""
    count = min(len(table), get_sample_size(spaces), 2000)
    features = get_real_features(table, spaces, table.observation_indices[:count])
    chains = np.cumsum(np.roll(table.next_row_indices[:count], 1) < 0)
    deltas = {
        lag: abs(features[lag:] - features[:-lag])[pairs].mean(axis=0)
        for lag in range(1, _MAX_INTERLEAVED_ENVS + 1)
        if (pairs := chains[lag:] == chains[:-lag]).sum() >= 100
    }
    if not deltas or not (is_varying := deltas[1] > 0).any():
        return None
    # All entries must agree: an alternating controller makes velocities periodic, but not positions.
    if not 0 < min((delta[is_varying] / deltas[1][is_varying]).max() for delta in deltas.values()) < 0.7:
        return None
    return (
        "Observations are nearer to those a few rows below than to the next. If several environments "
        f"are interleaved, name the column that identifies them, as in {format_column_option('env', 'NAME')}"
    )


def _detect_constant_rows(table: TransitionTable, spaces: EnvSpaces) -> str | None:
    """Detect a next observation that aliases the observation, and a buffer's unfilled rows."""
    first, last = slice(min(len(table), get_sample_size(spaces))), slice(-_MIN_CONSTANT_ROWS, None)
    before, after = (
        get_real_features(table, spaces, observation_indices[first])
        for observation_indices in (table.observation_indices, table.next_observation_indices)
    )
    if len(before) < _MIN_CONSTANT_ROWS or not np.ptp(before, axis=0).any():
        return None
    if np.array_equal(before, after) and not table.terminations[first].all():
        return "Each next observation equals its row's own. The recorder may have reused one array for both."
    tail = (
        get_real_features(table, spaces, table.observation_indices[last]),
        table.actions[last],
        table.rewards[last],
    )
    if not any(values.any() for values in tail):
        return "The last rows hold only zeros. If they are a buffer's unfilled part, remove them."
    return None


def _detect_reset_observations(table: TransitionTable, spaces: EnvSpaces) -> str | None:
    is_stream = table.next_observation_indices[:-1] == table.observation_indices[1:]  # No reset, no copy.
    truncated_rows = np.flatnonzero(table.truncations[:-1] & ~is_stream)[: get_sample_size(spaces)]
    last, subsequent = (
        get_real_features(table, spaces, indices)
        for indices in (
            table.next_observation_indices[truncated_rows],
            table.observation_indices[truncated_rows + 1],
        )
    )
    if len(truncated_rows) > 1 and np.array_equal(last, subsequent) and np.ptp(last, axis=0).any():
        return (
            "Each truncated episode's last next observation is the first of the episode after it. "
            "The dataset may hold the observation after an automatic reset instead of the final one."
        )
    return None


def _detect_unused_actions(table: TransitionTable, spaces: EnvSpaces) -> str | None:
    unused_actions = [str(action) for action, count in count_actions(table, spaces).items() if not count]
    return (
        f"The dataset never takes these actions: {format_names(unused_actions, 12)}."
        if unused_actions
        else None
    )


def _detect_masked_actions(table: TransitionTable, spaces: EnvSpaces) -> str | None:
    if table.action_masks is None:
        return None
    allowed = table.action_masks[
        table.observation_indices, table.actions.astype(np.int64) - spaces.action.start
    ]
    return (
        None
        if allowed.all()
        else f"The mask forbids the recorded action in {format_count((~allowed).sum(), 'row')}."
    )


def _detect_out_of_bounds(store: ObservationStore, part: SpaceLeaf, label: str) -> str | None:
    low, high = np.array(part.low), np.array(part.high)
    if part.kind != "real" or not (np.isfinite(low) | np.isfinite(high)).any():
        return None
    minimum, maximum = np.full(part.size, np.inf), np.full(part.size, -np.inf)
    for block in iter_blocks(store):
        entries = np.ascontiguousarray(store[block].reshape(-1, part.size).T)
        minimum, maximum = np.minimum(minimum, entries.min(axis=1)), np.maximum(maximum, entries.max(axis=1))
    extent = np.maximum(abs(low), abs(high))
    tolerance = 1e-3 * np.minimum(extent, 1e3)  # For rounded values.
    if not (outside := (minimum < low - tolerance) | (maximum > high + tolerance)).any():
        return None
    entry = outside.argmax()
    return (
        f"The dataset's {label}[{entry}] spans {minimum[entry]:.4g} to {maximum[entry]:.4g}, "
        f"but the environment's space is {low[entry]:.4g} to {high[entry]:.4g}."
    )
