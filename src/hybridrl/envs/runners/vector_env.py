"""The runner over an environment's native vector form."""

import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from hybridrl.core.spaces import select
from hybridrl.envs.runners.action_history import ActionHistory, PackedActions, compute_checksum
from hybridrl.envs.runners.base import BaseEnvRunner, MaskedObservations, StepResult, get_neutral_action
from hybridrl.envs.runners.episode_tracker import COST_KEY, SUCCESS_KEYS

# A vector environment is seeded as a whole and only once, so its history is discarded past either limit.
_MAX_HISTORY_SECONDS = 60
_MAX_HISTORY_BYTES = 2**26


class VectorEnvRunner(BaseEnvRunner):
    """A `VectorEnv`, which steps all its instances in each call and resets an ended one in the next.

    Args:
        build_vector_env: Returns a new `VectorEnv` with the given number of instances.
        *args: Those of `BaseEnvRunner`.
    """

    def __init__(self, build_vector_env: Callable[[int], gymnasium.vector.VectorEnv], *args: Any):
        super().__init__(*args)
        self._build_vector_env = build_vector_env
        self._vector_env: Any = None

    @property
    def step_cost(self) -> int:
        return int((~self._is_resetting).sum())  # Idle instances are simulated too, and so they count.

    def close(self) -> None:
        vector_env, self._vector_env = self._vector_env, None
        if vector_env is not None:
            vector_env.close()

    def _reset_all(self, seeds: list[int]) -> MaskedObservations:
        if self._vector_env is None or self._vector_env.num_envs != len(seeds):
            self.close()
            self._vector_env = self._build_vector_env(len(seeds))
        self._is_resetting = np.zeros(len(seeds), bool)
        self._actions = np.repeat(get_neutral_action(self._spaces.action)[None], len(seeds), axis=0)
        self._latest = self._split(*self._vector_env.reset(seed=seeds[0]))
        self._history_seconds = 0.0
        if self._action_histories is not None:
            (leaf,) = self._spaces.action.leaves
            fits_uint8 = leaf.kind == "categorical" and min(leaf.low) >= 0 and max(leaf.high) < 256
            actions = PackedActions(self._actions.shape, np.uint8 if fits_uint8 else self._actions.dtype)
            self._action_histories = {0: ActionHistory(seeds[0], self._compute_checksum(), actions)}
        return self._latest

    def _step_envs(self, env_indices: np.ndarray, actions: np.ndarray) -> StepResult:
        self._actions[env_indices] = actions
        start_time = time.perf_counter()
        observations, rewards, terminations, truncations, info = self._vector_env.step(self._actions.copy())
        self._reset_indices = np.flatnonzero(self._is_resetting)
        self._is_resetting = np.array(terminations | truncations, bool)
        self._latest = self._split(observations, info)
        if self._action_histories:
            self._extend_history(self._action_histories[0], time.perf_counter() - start_time)
        if self._latest.masks is not None:
            self._actions[:] = self._latest.masks.argmax(-1) + self._spaces.action.start
        columns = (column[env_indices] for column in (rewards, terminations, truncations))
        return StepResult._make((self._select_rows(env_indices), *columns, _split_info(info, env_indices)))

    def _restart_idle(self, done_indices: np.ndarray) -> None:
        if len(env_indices := self._limit_to_pending(self._reset_indices)):
            self._store(env_indices, self._select_rows(env_indices))
            self._start_episodes(env_indices)

    def _extend_history(self, history: ActionHistory, seconds: float) -> None:
        history.append(self._actions, self._compute_checksum())
        self._history_seconds += seconds
        if self._history_seconds > _MAX_HISTORY_SECONDS or len(history.actions.content) > _MAX_HISTORY_BYTES:
            self._action_histories = {}

    def _replay_actions(self, histories: dict[int, ActionHistory]) -> tuple[bool, int]:
        history, env_indices, step_count = histories[0], np.arange(len(self._steps)), 0
        self._reset_all([history.seed] * len(env_indices))
        for actions, expected_checksum in zip([*history.actions, None], history.checksums, strict=True):
            if self._compute_checksum() != expected_checksum:
                return False, step_count
            if actions is not None:
                step_count += self.step_cost
                self._step_envs(env_indices, actions)
        self._observations, self._masks = self._latest
        return True, step_count

    def _compute_checksum(self) -> int:
        return compute_checksum(self._latest.observations.values())

    def _select_rows(self, env_indices: np.ndarray) -> MaskedObservations:
        observations, masks = self._latest
        return MaskedObservations(
            select(observations, env_indices), None if masks is None else masks[env_indices]
        )

    def _split(self, observations: Any, info: dict[str, Any]) -> MaskedObservations:
        masks = self._parse_masks(info["action_mask"]) if "action_mask" in info else None
        return MaskedObservations(self._spaces.observation.split(observations), masks)


def _split_info(info: dict[str, Any], env_indices: np.ndarray) -> list[dict[str, Any]]:
    """Return each instance's success and cost. In a vector `info`, `_key` marks the rows that have `key`."""
    keys = [key for key in (*SUCCESS_KEYS, COST_KEY) if isinstance(info.get(key), np.ndarray)]
    return [
        {key: info[key][index] for key in keys if f"_{key}" not in info or info[f"_{key}"][index]}
        for index in (env_indices if keys else ())
    ]
