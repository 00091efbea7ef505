"""Replace the rewards of offline and online transitions when they are stored, so every learner sees them.

Evaluation still uses the environment's rewards.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError, describe_error
from hybridrl.core.imports import import_user_function
from hybridrl.core.spaces import EnvSpaces, ObservationDict, Space
from hybridrl.core.transitions import Transitions, TransitionTable
from hybridrl.nets.reward import LearnedReward
from hybridrl.runs.storage.saved_reward import load_reward

_BLOCK_ROWS = 1024


class RewardFunction(ABC):
    def relabel_transitions(self, rows: Transitions) -> Transitions:
        return replace(rows, rewards=self._compute_rewards(rows, np.ones(len(rows), bool)))

    def relabel_table(self, table: TransitionTable) -> TransitionTable:
        # A terminal transition without a next observation repeats its own.
        has_next = table.next_observation_indices != table.observation_indices
        blocks = [slice(first, first + _BLOCK_ROWS) for first in range(0, len(table), _BLOCK_ROWS)]
        rewards = [self._compute_rewards(table.take(block), has_next[block]) for block in blocks]
        return replace(table, rewards=np.concatenate(rewards))

    @abstractmethod
    def _compute_rewards(self, rows: Transitions, has_next: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class _UserReward(RewardFunction):
    function: Callable[[Any, Any, Any], float]  # Of (observation, action, next observation).
    observation_space: Space

    def _compute_rewards(self, rows: Transitions, has_next: np.ndarray) -> np.ndarray:
        rewards = np.empty(len(rows), np.float32)
        for row in range(len(rows)):
            next_observation = (
                self._get_raw_observation(rows.next_observations, row) if has_next[row] else None
            )
            rewards[row] = self._compute_reward(
                self._get_raw_observation(rows.observations, row), rows.actions[row].copy(), next_observation
            )
        return rewards

    def _get_raw_observation(self, parts: ObservationDict, row: int) -> Any:
        """Return a copy, since the function may edit its arguments."""
        return self.observation_space.join({name: values[row].copy() for name, values in parts.items()})

    def _compute_reward(self, observation: Any, action: Any, next_observation: Any) -> float:
        try:
            reward = np.asarray(self.function(observation, action, next_observation), float).item()
        except Exception as error:
            hint = " The offline dataset lacks this episode's last observation, so it was None." * (
                next_observation is None
            )
            raise InputError(
                "The reward function must map (observation, action, next_observation) to one number, "
                f"but it gave {describe_error(error)}.{hint}"
            ) from error
        if not np.isfinite(reward):
            raise InputError(f"The reward function returned {reward}.")
        return reward


@dataclass(frozen=True)
class _SavedReward(RewardFunction):
    reward: LearnedReward

    def _compute_rewards(self, rows: Transitions, has_next: np.ndarray) -> np.ndarray:
        return self.reward(rows.observations, rows.actions, rows.terminations).astype(np.float32)


def open_reward(reward: Any, spaces: EnvSpaces) -> RewardFunction:
    """Return the reward function that the user named.

    Args:
        reward: A function, `module:function`, or the directory or reward file of an `irl` run.
        spaces: The environment's spaces, which a saved reward must match.
    """
    if isinstance(reward, str) and ":" in reward and not os.path.exists(reward):  # noqa: PTH110
        reward = import_user_function(reward)
    if callable(reward):
        return _UserReward(reward, spaces.observation)
    if not isinstance(reward, str | os.PathLike):
        raise InputError(f"reward must be a function or a run directory, not a {type(reward).__name__}.")
    learned = load_reward(reward)
    learned.spaces.validate_same_layout("reward", spaces, "the environment")
    return _SavedReward(learned)
