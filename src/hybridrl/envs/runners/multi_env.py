"""Runners over separate instances of an ordinary environment."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hybridrl.core.action_masks import parse_action_masks
from hybridrl.core.errors import InputError
from hybridrl.envs.runners.action_history import ActionHistory, compute_checksum
from hybridrl.envs.runners.base import BaseEnvRunner, MaskedObservations, StepResult


class SyncEnvRunner(BaseEnvRunner):
    """One instance for each episode in progress. An idle instance takes no steps.

    Args:
        build_env: Returns a new instance.
        *args: Those of `BaseEnvRunner`.
        reseed_after: An episode gets a new seed only if its instance has taken so many steps since the last.
    """

    def __init__(self, build_env: Callable[[], Any], *args: Any, reseed_after: int = 0):
        super().__init__(*args)
        self._build_env, self._reseed_after = build_env, reseed_after
        self._envs: list[Any] = []
        self._steps_since_seed: dict[int, int] = {}  # By instance, without the episode in progress.

    def _reset_all(self, seeds: list[int]) -> MaskedObservations:
        self._envs += [self._build_env() for _ in range(len(seeds) - len(self._envs))]
        return self._reset_envs(list(range(len(seeds))), seeds)

    def _reset_envs(self, env_indices: list[int], seeds: list[Any]) -> MaskedObservations:
        pairs = list(zip(env_indices, seeds, strict=True))
        results = [self._envs[index].reset(seed=seed) for index, seed in pairs]
        observed = self._stack(*_transpose_results(results, "reset", "observation, info"))
        for row, (index, seed) in enumerate(pairs):
            self._steps_since_seed[index] = (
                0 if seed is not None else self._steps_since_seed[index] + int(self._steps[index])
            )
            if self._action_histories is not None and seed is not None:
                self._action_histories[index] = ActionHistory(seed, _compute_row_checksum(observed, row))
            elif self._action_histories is not None:
                self._action_histories[index].append(None, _compute_row_checksum(observed, row))
        return observed

    def _step_envs(self, env_indices: np.ndarray, actions: np.ndarray) -> StepResult:
        results = [self._envs[index].step(action) for index, action in self._pair(env_indices, actions)]
        observations, rewards, terminations, truncations, infos = _transpose_results(
            results, "step", "observation, reward, terminated, truncated, info"
        )
        observed = self._stack(observations, infos)
        if self._action_histories is not None:
            for row, index in enumerate(env_indices.tolist()):
                self._action_histories[index].append(actions[row], _compute_row_checksum(observed, row))
        return StepResult(observed, rewards, terminations, truncations, infos)

    def _restart_idle(self, done_indices: np.ndarray) -> None:
        if len(env_indices := self._limit_to_pending(done_indices)):
            seeds = [
                int(self.rng.integers(2**31))
                if self._steps_since_seed[index] + self._steps[index] >= self._reseed_after
                else None
                for index in env_indices.tolist()
            ]
            self._store(env_indices, self._reset_envs(env_indices.tolist(), seeds))
            self._start_episodes(env_indices)

    def _replay_actions(self, histories: dict[int, ActionHistory]) -> tuple[bool, int]:
        replayed: dict[int, ActionHistory] = {}
        self._action_histories, step_count = replayed, 0
        self._observations, self._masks = self._reset_all([histories[key].seed for key in sorted(histories)])
        for position in itertools.count():
            if any(
                history.checksums[-1] != histories[index].checksums[len(history.actions)]
                for index, history in replayed.items()
            ):
                return False, step_count
            entries = {
                index: history.actions[position]
                for index, history in histories.items()
                if position < len(history.actions)
            }
            if not entries:
                break
            if reset_indices := [index for index, action in entries.items() if action is None]:
                observed = self._reset_envs(reset_indices, [None] * len(reset_indices))
                self._store(np.array(reset_indices), observed)
            if actions := {index: action for index, action in entries.items() if action is not None}:
                env_indices = np.array(list(actions))
                result = self._step_envs(env_indices, np.array(list(actions.values())))
                self._store(env_indices, result.observed)
                step_count += len(env_indices)
        for index, history in histories.items():
            action_count = sum(action is not None for action in history.actions)
            self._steps_since_seed[index] = action_count - int(self._steps[index])
        return True, step_count

    def _pair(self, env_indices: np.ndarray, actions: np.ndarray) -> Iterator[tuple[int, Any]]:
        # The copy protects the transition from an environment that edits its action in place.
        copies = actions.tolist() if self._spaces.action.is_discrete else copy.copy(actions)
        return zip(env_indices.tolist(), copies, strict=True)

    def _stack(self, observations: Any, infos: Any) -> MaskedObservations:
        masks = None
        if self._spaces.action.is_discrete and any("action_mask" in info for info in infos):
            unrestricted = np.ones(self._spaces.action.count, bool)
            rows = [parse_action_masks(info.get("action_mask", unrestricted)) for info in infos]
            masks = self._parse_masks(rows)
        return MaskedObservations(self._spaces.observation.stack(list(observations)), masks)


class AsyncEnvRunner(SyncEnvRunner):
    """Instances in other threads or processes. Every request is sent before any result is awaited."""

    def _reset_envs(self, env_indices: list[int], seeds: list[Any]) -> MaskedObservations:
        for index, seed in zip(env_indices, seeds, strict=True):
            self._envs[index].unwrapped.begin_reset(seed)
        return super()._reset_envs(env_indices, seeds)

    def _step_envs(self, env_indices: np.ndarray, actions: np.ndarray) -> StepResult:
        for index, action in self._pair(env_indices, actions):
            self._envs[index].unwrapped.begin_step(action)
        return super()._step_envs(env_indices, actions)


def _compute_row_checksum(observed: MaskedObservations, row: int) -> int:
    return compute_checksum([values[row] for values in observed.observations.values()])


def _transpose_results(results: list[Any], method: str, field_names: str) -> Iterator[Any]:
    first = results[0]
    if (
        not isinstance(first, tuple | list)
        or len(first) != field_names.count(",") + 1
        or not isinstance(first[-1], dict)
    ):
        raise InputError(
            f"The environment's {method} must return ({field_names}), with info a dict, as in Gymnasium."
        )
    return zip(*results, strict=True)
