"""Apply a function that differs by time step to a batch whose rows are at different steps."""

from collections.abc import Callable

import numpy as np

from hybridrl.core.protocols import PolicyInput


def apply_by_step(
    policy_input: PolicyInput, last_step: int, function: Callable[[int, PolicyInput], np.ndarray]
) -> np.ndarray:
    """Call `function` once for each distinct step, and return its results in the order of the rows.

    Args:
        policy_input: A batch of at least one row.
        last_step: Later steps are clipped to this one.
        function: Maps a step, and the rows at that step, to one result for each of those rows.
    """
    steps = np.clip(policy_input.steps, 0, last_step)
    if (steps == steps[0]).all():
        return function(steps[0], policy_input)
    row_groups = [np.flatnonzero(steps == step) for step in np.unique(steps)]
    results = [function(steps[rows[0]], policy_input.take(rows)) for rows in row_groups]
    return np.concatenate(results)[np.argsort(np.concatenate(row_groups))]
