"""Offline datasets of known systems. Each is a `Dataset`, so `hybridrl.train` accepts it too."""

from dataclasses import replace
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.transitions import Transitions
from hybridrl.data.dataset import Dataset
from hybridrl.theory import validation
from hybridrl.theory.env_runner import System
from hybridrl.theory.mdp import MDP
from hybridrl.theory.validation import Seed

MAX_TRANSITIONS = 10**7


def sample_log(mdp: MDP, nu: Any, tuples: int, seed: Seed = 0) -> Dataset:
    """Sample an offline dataset of independent transitions (s, a, r, s′), with (s, a) ~ ν_h at each step.

    Args:
        mdp: The MDP.
        nu: The offline distribution ν, of shape (H, S, A) or (S, A).
        tuples: The number of transitions at each step.
        seed: An integer seed or a NumPy generator.
    """
    nu, rng = mdp.distribution(nu), validation.create_rng(seed)
    validate_transition_count(mdp.horizon * validation.validate_integer("tuples", tuples))
    cells = np.concatenate([rng.choice(step_nu.size, tuples, p=step_nu.ravel()) for step_nu in nu])
    states, actions = np.divmod(cells, mdp.actions)
    return query_model(mdp, np.arange(mdp.horizon).repeat(tuples), states, actions, rng)


def query_model(
    system: System, steps: np.ndarray, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
) -> Dataset:
    """Sample the generative model at each (h, s, a), and return a dataset of independent transitions."""
    rewards, next_states = system.sample(steps, states, actions, rng)
    no_flags = np.zeros(len(steps), bool)
    rows = Transitions(
        {"": states}, actions, rewards.astype(np.float32), {"": next_states}, no_flags, no_flags, steps
    )
    return Dataset.from_transitions(rows, system.spaces)


def empirical_distribution(mdp: MDP, log: Dataset) -> np.ndarray:
    """ν̂_h(s, a), the fraction of the dataset's transitions at step h that are at (s, a).

    A terminated episode is counted as remaining in its final state, with uniform actions.

    Args:
        mdp: The MDP.
        log: The offline dataset, with a step index for each transition.
    """
    rows = get_transitions(mdp, log)
    assert rows.steps is not None
    final_states = replace(rows, observations={"": get_next_states(mdp, rows)}, steps=rows.steps + 1)
    termination_counts = count_transitions((mdp.horizon + 1, mdp.states), final_states, rows.terminations)[
        :-1, :, None
    ]
    return normalize_counts(count_transitions(mdp.shape, rows) + termination_counts.cumsum(0) / mdp.actions)


def get_next_states(mdp: MDP, rows: Transitions) -> np.ndarray:
    """Return s′ as an index of `mdp`, where `from_gymnasium` maps terminations to an added last state."""
    logged, is_absorbing = rows.next_observations[""], (mdp.transitions[-1].diagonal(0, 0, 2) == 1).all(0)
    return np.where(rows.terminations & ~is_absorbing[logged], mdp.states - 1, logged)


def normalize_counts(counts: np.ndarray) -> np.ndarray:
    """Normalize counts [h, s, a] to a distribution at each step."""
    if not (totals := counts.sum((1, 2), keepdims=True)).all():
        raise InputError(f"'log' has no transition at step {totals.argmin()}.")
    return counts / totals


def count_transitions(
    shape: tuple[int, ...], rows: Transitions, weights: np.ndarray | None = None
) -> np.ndarray:
    """Count the transitions, or sum their `weights`, in each (h, s), (h, s, a) or (h, s, a, s′)."""
    assert rows.steps is not None
    columns = (rows.steps, rows.observations[""], rows.actions, rows.next_observations[""])[: len(shape)]
    return np.bincount(np.ravel_multi_index(columns, shape), weights, np.prod(shape)).reshape(shape)


def get_transitions(mdp: MDP, dataset: Dataset) -> Transitions:
    """Return the transitions within the horizon, whose states and actions must be those of `mdp`."""
    if (steps := validate_dataset(dataset).table.steps) is None:
        raise InputError("'log' has no step index for its transitions: add episode ids or 'steps'.")
    rows = dataset.table.take(np.flatnonzero(steps < mdp.horizon))
    if not len(rows):
        raise InputError(f"'log' has no transition before step {mdp.horizon}.")
    columns = [rows.observations.get(""), rows.next_observations.get(""), rows.actions]
    for values, size in zip(columns, (mdp.states, mdp.states, mdp.actions), strict=True):
        is_index = values is not None and values.ndim == 1 and values.dtype.kind in "iu"
        if not is_index or not 0 <= values.min() <= values.max() < size:
            raise InputError(f"The states or actions of 'log' are not those of {mdp}.")
    return rows


def subtract_reward_offsets(rows: Transitions, offsets: np.ndarray) -> Transitions:
    """Subtract `offsets[h]` from the rewards of step h, which lowers every return by the same amount.

    A termination also loses the offsets of the steps that it skips.
    """
    remaining_offsets = offsets[::-1].cumsum()[::-1]
    row_offsets = np.where(rows.terminations, remaining_offsets[rows.steps], offsets[rows.steps])
    return replace(rows, rewards=(rows.rewards - row_offsets).astype(rows.rewards.dtype))


def validate_dataset(dataset: Any) -> Dataset:
    if not isinstance(dataset, Dataset):
        raise InputError(
            f"'log' must come from sample_log or load_dataset, not be a {type(dataset).__name__}."
        )
    return dataset


def validate_has_rewards(dataset: Dataset) -> None:
    if not validate_dataset(dataset).has_rewards:
        raise InputError("'log' has no rewards, and this method requires them.")


def validate_transition_count(rows: int) -> None:
    if rows > MAX_TRANSITIONS:
        raise InputError(f"This would take {rows:,} transitions, and the limit is {MAX_TRANSITIONS:,}.")
