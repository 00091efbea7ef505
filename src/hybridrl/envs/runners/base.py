"""The environment runner: it steps many episodes at once, and returns only transitions within an episode."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from hybridrl.core.action_masks import parse_action_masks
from hybridrl.core.errors import InputError, SimulatorError, describe_error
from hybridrl.core.protocols import PolicyInput, PolicyState, create_policy_state, select_actions
from hybridrl.core.spaces import EnvSpaces, ObservationDict, Space, select
from hybridrl.core.transitions import Transitions
from hybridrl.envs.runners.action_history import ActionHistory
from hybridrl.envs.runners.episode_tracker import EpisodeTracker


class MaskedObservations(NamedTuple):
    observations: ObservationDict
    masks: np.ndarray | None


class StepResult(NamedTuple):
    observed: MaskedObservations
    rewards: Any
    terminations: Any
    truncations: Any
    infos: Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class RunnerState:
    """What a checkpoint stores of a runner. Each array has one row for each environment instance."""

    steps_taken: int
    episodes_cut: int
    started_episode_count: int
    pending_episode_count: float
    active_indices: np.ndarray
    steps: np.ndarray
    episode_ids: np.ndarray
    action_histories: dict[int, dict[str, Any]]
    episode_totals: np.ndarray | None = None
    policy_state: PolicyState = field(default_factory=dict)


class BaseEnvRunner(ABC):
    """Tracks the episode and the policy state of each environment instance. Subclasses call the instances.

    Args:
        spaces: The observation and action spaces.
        env_count: The maximum number of episodes in progress.
        rng: The source of the episodes' seeds.
        episode_limit: The number of steps at which an episode is truncated.
    """

    def __init__(self, spaces: EnvSpaces, env_count: int, rng: np.random.Generator, episode_limit: int):
        self.env_count, self.rng, self.episode_limit = env_count, rng, episode_limit
        self.steps_taken = 0
        self.episodes_cut = 0  # Truncated by `episode_limit` rather than by the environment.
        self.episode_tracker = EpisodeTracker()
        self._spaces = spaces
        self._started_episode_count = 0
        self._pending_episode_count: float = 0
        self._active_indices = np.zeros(0, int)
        self._steps = self._episode_ids = np.zeros(0, np.int64)
        self._policy_state: PolicyState = {}
        self._policy_input: PolicyInput | None = None  # Cached by `get_policy_input` for `step`.
        self._action_histories: dict[int, ActionHistory] | None = None  # None until the first snapshot.

    @property
    def active_count(self) -> int:
        return len(self._active_indices)

    @property
    def step_cost(self) -> int:
        return self.active_count

    def start(self, episodes: int | None = None) -> None:
        self._pending_episode_count = math.inf if episodes is None else episodes
        self._restart_all()

    def stop_starting_episodes(self) -> None:
        """Let the episodes in progress end, and start no more."""
        self._pending_episode_count = 0

    def get_policy_input(self) -> PolicyInput:
        indices = self._active_indices
        masks = None if self._masks is None else self._masks[indices]
        self._policy_input = PolicyInput(select(self._observations, indices), self._steps[indices], masks)
        return self._policy_input

    def select_actions(self, policy: Any, rng: np.random.Generator) -> np.ndarray:
        policy_input, indices = self.get_policy_input(), self._active_indices
        state = create_policy_state(policy, len(indices))
        if state.keys() != self._policy_state.keys():  # Another kind of policy took over mid-episode.
            self._policy_state = _copy_arrays(create_policy_state(policy, len(self._steps)))
        for name, initial_values in state.items():
            is_first_step = policy_input.steps == 0
            self._policy_state[name][indices[is_first_step]] = initial_values[is_first_step]
        actions, state = select_actions(policy, policy_input, select(self._policy_state, indices), rng)
        for name, values in self._policy_state.items():
            values[indices] = state[name]
        return actions

    def step(self, actions: np.ndarray) -> Transitions:
        env_indices, before = self._active_indices, self._policy_input or self.get_policy_input()
        self._policy_input = None
        self.steps_taken += self.step_cost
        with _convert_env_errors():
            result = self._step_envs(env_indices, actions)
        rewards, terminations, truncations = _convert_step_columns(result, len(env_indices))
        is_cut = (before.steps + 1 >= self.episode_limit) & ~(terminations | truncations)
        self.episodes_cut += int(is_cut.sum())
        has_masks = before.masks is not None or result.observed.masks is not None
        transitions = Transitions(
            observations=before.observations,
            actions=actions,
            rewards=rewards,
            next_observations=result.observed.observations,
            terminations=terminations,
            truncations=(truncations | is_cut) & ~terminations,
            steps=before.steps,
            episode_ids=self._episode_ids[env_indices],
            action_masks=self._fill_masks(before.masks) if has_masks else None,
            next_action_masks=self._fill_masks(result.observed.masks) if has_masks else None,
        )
        _validate_finite(transitions.next_observations)
        self._store(env_indices, result.observed)
        self._steps[env_indices] += 1
        self.episode_tracker.add_step(env_indices, rewards, result.infos)
        is_done = terminations | transitions.truncations
        self._active_indices, done_indices = env_indices[~is_done], env_indices[is_done]
        if len(done_indices):
            self.episode_tracker.complete(
                done_indices, self._episode_ids[done_indices], self._steps[done_indices]
            )
        with _convert_env_errors():
            self._restart_idle(done_indices)
        if not self.active_count and self._pending_episode_count:
            self._restart_all()
        return transitions

    def take_snapshot(self) -> Callable[[], RunnerState]:
        """Return a function that builds the current state later, since exporting the histories is slow."""
        if self._action_histories is None:
            self._action_histories = {}
        state = RunnerState(
            self.steps_taken,
            self.episodes_cut,
            self._started_episode_count,
            self._pending_episode_count,
            self._active_indices,
            self._steps.copy(),
            self._episode_ids.copy(),
            {},
            self.episode_tracker.totals.copy(),
            _copy_arrays(self._policy_state),
        )
        histories = self._action_histories if self.active_count else {}
        lengths = [(index, history, len(history.actions)) for index, history in histories.items()]
        return lambda: replace(
            state, action_histories={index: history.export(length) for index, history, length in lengths}
        )

    def restore(self, state: RunnerState) -> tuple[bool, int]:
        """Restore the episodes in progress by replaying their actions, or else discard them.

        Returns:
            Whether they were restored, and the number of steps that the replay took.
        """
        self.steps_taken, self.episodes_cut = state.steps_taken, state.episodes_cut
        self._started_episode_count = state.started_episode_count
        self._pending_episode_count = state.pending_episode_count
        self._steps, self._episode_ids = state.steps, state.episode_ids
        self._policy_state = _copy_arrays(state.policy_state)
        self.episode_tracker.resize(len(state.steps))
        if state.episode_totals is not None:
            self.episode_tracker.totals = state.episode_totals.copy()
        histories = {index: ActionHistory.restore(saved) for index, saved in state.action_histories.items()}
        self._action_histories = histories
        if not len(state.active_indices) or not histories or len(self._steps) > self.env_count:
            return not len(state.active_indices), 0
        with _convert_env_errors():
            is_restored, step_count = self._replay_actions(histories)
        if is_restored:
            self._active_indices = state.active_indices
        return is_restored, step_count

    def _restart_all(self) -> None:
        count = int(min(self.env_count, self._pending_episode_count))
        seeds = self.rng.integers(2**31, size=count).tolist()
        if self._action_histories:
            self._action_histories = {}
        with _convert_env_errors():
            self._observations, self._masks = self._reset_all(seeds)
        self._steps, self._episode_ids = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self._active_indices = np.zeros(0, int)
        self._policy_input, self._policy_state = None, {}
        self.episode_tracker.resize(count)
        self._start_episodes(np.arange(count))

    def _start_episodes(self, env_indices: np.ndarray) -> None:
        _validate_finite(self._observations, env_indices)
        self._steps[env_indices] = 0
        self._episode_ids[env_indices] = self._started_episode_count + np.arange(len(env_indices))
        self._started_episode_count += len(env_indices)
        self._pending_episode_count -= len(env_indices)
        self._active_indices = np.concatenate([self._active_indices, env_indices])
        self.episode_tracker.start(env_indices)

    def _limit_to_pending(self, env_indices: np.ndarray) -> np.ndarray:
        return env_indices[: int(min(len(env_indices), self._pending_episode_count))]

    def _store(self, env_indices: np.ndarray, observed: MaskedObservations) -> None:
        for name, values in observed.observations.items():
            self._observations[name][env_indices] = values
        if self._masks is None and observed.masks is not None:  # Some environments give none on reset.
            self._masks = np.ones((len(self._steps), observed.masks.shape[1]), bool)
        if self._masks is not None:
            self._masks[env_indices] = True if observed.masks is None else observed.masks

    def _fill_masks(self, masks: np.ndarray | None) -> np.ndarray:
        return np.ones((self.active_count, self._spaces.action.count), bool) if masks is None else masks

    def _parse_masks(self, masks: Any) -> np.ndarray | None:
        if not self._spaces.action.is_discrete:
            return None
        masks = parse_action_masks(masks)
        if masks.shape[1:] != (self._spaces.action.count,):
            raise InputError(
                f'info["action_mask"] has shape {masks.shape[1:]}, '
                f"but there are {self._spaces.action.count} actions."
            )
        return masks

    @abstractmethod
    def _reset_all(self, seeds: list[int]) -> MaskedObservations: ...

    @abstractmethod
    def _step_envs(self, env_indices: np.ndarray, actions: np.ndarray) -> StepResult: ...

    @abstractmethod
    def _restart_idle(self, done_indices: np.ndarray) -> None:
        """Start pending episodes on the instances that are idle."""

    @abstractmethod
    def _replay_actions(self, histories: dict[int, ActionHistory]) -> tuple[bool, int]:
        """Replay `histories` up to the first observation that differs. Returns what `restore` does."""


def get_neutral_action(space: Space) -> np.ndarray:
    """Return the action of `space` that is nearest to zero."""
    (leaf,) = space.leaves
    return np.clip(0, leaf.low, leaf.high).reshape(leaf.shape).astype(leaf.dtype)


def _copy_arrays(state: PolicyState) -> PolicyState:
    return {name: np.array(values) for name, values in state.items()}


@contextlib.contextmanager
def _convert_env_errors() -> Iterator[None]:
    try:
        yield
    except InputError, SimulatorError:
        raise
    except Exception as error:
        raise SimulatorError(f"The environment raised {describe_error(error)}") from error


def _convert_step_columns(result: StepResult, row_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    try:
        rewards = np.array(result.rewards, np.float32).reshape(row_count)
        terminations = np.array(result.terminations, bool).reshape(row_count)
        truncations = np.array(result.truncations, bool).reshape(row_count)
    except (TypeError, ValueError) as error:
        raise InputError(
            "The environment's step must give one number as its reward, and one truth value each for "
            f"terminated and truncated: {error}"
        ) from error
    if not np.isfinite(rewards).all():
        raise SimulatorError("The environment returned a reward that is NaN or infinite.")
    return rewards, terminations, truncations


def _validate_finite(observations: ObservationDict, rows: np.ndarray | slice = slice(None)) -> None:
    for name, values in observations.items():
        if values.dtype.kind == "f" and not np.isfinite(values[rows]).all():
            label = f"an observation {name}".strip()
            raise SimulatorError(f"The environment returned {label} that is NaN or infinite.")
