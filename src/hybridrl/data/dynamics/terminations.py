"""Comparison of where two sources terminate, for real-valued observations."""

import numpy as np

from hybridrl.core.spaces import EnvSpaces
from hybridrl.core.transitions import TransitionTable
from hybridrl.data.dynamics.comparison import Discrepancy
from hybridrl.data.dynamics.samples import Sample, compute_squared_distances

MIN_TERMINATIONS = 12
_MIN_CONTRADICTED_FRACTION = 0.5
_MAX_TERMINAL_ROWS = 128
_MAX_OTHER_ROWS = 2048
_NEIGHBOR_COUNT = 24


def sample_terminations(
    table: TransitionTable, rows: np.ndarray | None, spaces: EnvSpaces, rng: np.random.Generator
) -> Sample:
    """Return some terminal rows and many others, among the valid `rows` of `table`. None means all."""
    is_terminal = table.terminations if rows is None else table.terminations[rows]
    terminal, others = (
        np.flatnonzero(is_terminal),
        rng.choice(len(is_terminal), min(len(is_terminal), _MAX_OTHER_ROWS), replace=False),
    )
    terminal = rng.choice(terminal, min(len(terminal), _MAX_TERMINAL_ROWS), replace=False)
    others = others[~is_terminal[others]]
    chosen = np.append(terminal, others)
    return Sample.from_table(table, spaces, chosen if rows is None else rows[chosen], 1)


def compare_terminations(logged: Sample, simulated: Sample) -> Discrepancy:
    """Compare samples that hold the ends of episodes, and the rows before them."""
    directions = (
        (
            logged,
            simulated,
            "{} of {} terminal rows of the dataset lie among states where the simulator continues",
        ),
        (
            simulated,
            logged,
            "{} of {} terminal steps of the simulator lie among states where the dataset continues",
        ),
    )
    for ending, continuing, template in directions:
        count, total = _count_contradictions(ending, continuing)
        if (score := min(count / MIN_TERMINATIONS, count / max(total, 1) / _MIN_CONTRADICTED_FRACTION)) >= 1:
            return Discrepancy(score, detail=template.format(count, total))
    return Discrepancy()


def _count_contradictions(ending: Sample, continuing: Sample) -> tuple[int, int]:
    """Return how many terminal rows of `ending` are surrounded by rows of `continuing` that do not terminate.

    The second number is the count of terminal rows that were examined.
    """
    rows = np.flatnonzero(ending.terminated)[:_MAX_TERMINAL_ROWS]
    others = np.flatnonzero(continuing.terminated | (continuing.next_observation_indices >= 0))
    if len(rows) < MIN_TERMINATIONS or len(others) < 4 * _NEIGHBOR_COUNT or not ending.observations:
        return 0, len(rows)
    # A dataset often lacks the observation after a terminal row, so rows are located by the one before.
    scales = continuing.states.std(axis=0) + ending.states.std(axis=0) + 1e-9
    states, other_states = ending.states[rows] / scales, continuing.states[others] / scales
    distances = compute_squared_distances(states, other_states)
    nearest = np.argpartition(distances, _NEIGHBOR_COUNT, axis=1)[:, :_NEIGHBOR_COUNT]
    neighbors = other_states[nearest]
    is_surrounded = ((neighbors.min(axis=1) <= states) & (states <= neighbors.max(axis=1))).all(axis=1)
    is_late_enough = continuing.steps[others].max() >= ending.steps[rows]  # A timer may end the episode.
    is_continued = ~continuing.terminated[others][nearest].any(axis=1)
    # A termination at random is no contradiction until `continuing` is long enough to have had many.
    is_random_excluded = not continuing.terminated.any() and len(others) > 10 * (
        ending.steps[rows].mean() + 1
    )
    own_distances = compute_squared_distances(states, ending.states / scales)
    own_distances[np.arange(len(rows)), rows] = np.inf
    if not (
        is_random_excluded
        or ending.terminated[own_distances.argmin(axis=1)].mean() > 0.15 + 2 * ending.terminated.mean()
    ):
        return 0, len(rows)
    return int((is_surrounded & is_late_enough & is_continued).sum()), len(rows)
