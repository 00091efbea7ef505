"""The two layouts of transitions: one row each, or a table that stores each observation once."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol

import numpy as np

from hybridrl.core.action_masks import fill_missing_masks
from hybridrl.core.spaces import select


@dataclass(frozen=True)
class Transitions:
    """N rows of (observation, action, reward, next observation).

    Args:
        observations: An `ObservationDict` inside the library. Users receive the environment's nesting.
        actions: (N, ...) values of the environment's action space.
        rewards: (N,) float32.
        next_observations: In the same layout as `observations`.
        terminations: (N,) bool. The episode terminated, so the next observation's value is 0.
        truncations: (N,) bool. The recording stopped before the episode terminated.
        steps: (N,) int64, the time step since the episode's reset, or None if unknown.
        episode_ids: (N,) int64, or None if unknown.
        action_masks: (N, actions) bool, true for each allowed action, or None if all are allowed.
        next_action_masks: The same for `next_observations`.
    """

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Any
    terminations: np.ndarray
    truncations: np.ndarray
    steps: np.ndarray | None = None
    episode_ids: np.ndarray | None = None
    action_masks: np.ndarray | None = None
    next_action_masks: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.actions)

    def take(self, rows: np.ndarray) -> Transitions:
        """Return the transitions at the index `rows`. The observations must be an `ObservationDict`."""

        def take_column(column: Any) -> Any:
            if isinstance(column, dict):
                return select(column, rows)
            return None if column is None else column[rows]

        return Transitions(*(take_column(getattr(self, field.name)) for field in fields(self)))

    @classmethod
    def concatenate(cls, batches: Sequence[Transitions]) -> Transitions:
        """Concatenate `batches` whose observations are `ObservationDict`s.

        `steps` and `episode_ids` are kept only if every batch has them. If some batches have action
        masks, the others allow every action.
        """

        def concatenate_column(name: str) -> Any:
            values = [getattr(batch, name) for batch in batches]
            if name.endswith("masks"):
                values = fill_missing_masks(values, map(len, batches))
            if not values or any(value is None for value in values):
                return None
            if isinstance(values[0], dict):
                return {key: np.concatenate([value[key] for value in values]) for key in values[0]}
            return np.concatenate(values)

        return cls(*(concatenate_column(field.name) for field in fields(cls)))


class ObservationStore(Protocol):
    """An array, a memory map or any other object that gathers observations by an index array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, observation_indices: Any, /) -> np.ndarray: ...


@dataclass(frozen=True)
class TransitionTable:
    """N rows that index S stored observations, so that consecutive rows share one.

    The fields from `actions` on are those of `Transitions`.
    """

    observations: dict[str, ObservationStore]  # (S, ...) for each leaf
    action_masks: np.ndarray | None  # (S, actions) bool
    observation_indices: np.ndarray  # (N,) indices into `observations`
    next_observation_indices: np.ndarray  # (N,) indices into `observations`
    next_row_indices: np.ndarray  # (N,) the next row of the same episode, or -1
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    steps: np.ndarray | None
    episode_ids: np.ndarray | None

    def __len__(self) -> int:
        return len(self.observation_indices)

    def take(self, rows: np.ndarray | slice) -> Transitions:
        """Return the transitions at the index `rows`, with their observations gathered."""
        indices, next_indices = self.observation_indices[rows], self.next_observation_indices[rows]
        return Transitions(
            observations=select(self.observations, indices),
            actions=self.actions[rows],
            rewards=self.rewards[rows],
            next_observations=select(self.observations, next_indices),
            terminations=self.terminations[rows],
            truncations=self.truncations[rows],
            steps=None if self.steps is None else self.steps[rows],
            episode_ids=None if self.episode_ids is None else self.episode_ids[rows],
            action_masks=None if self.action_masks is None else self.action_masks[indices],
            next_action_masks=None if self.action_masks is None else self.action_masks[next_indices],
        )
