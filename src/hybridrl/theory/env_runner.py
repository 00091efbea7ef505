"""An `EnvRunner` that rolls out a known system's episodes in one batch."""

from typing import Any, Protocol

import numpy as np

from hybridrl.core.protocols import Policy, PolicyInput
from hybridrl.core.spaces import EnvSpaces
from hybridrl.core.transitions import Transitions
from hybridrl.theory.mdp import sample_categorical


class System(Protocol):
    """A generative model with a horizon: an `MDP` or a `LinearSystem`."""

    @property
    def horizon(self) -> int: ...

    @property
    def spaces(self) -> EnvSpaces: ...

    def sample_starts(self, count: int, rng: np.random.Generator) -> np.ndarray: ...

    def sample(self, h: Any, states: Any, actions: Any, seed: Any) -> tuple[np.ndarray, np.ndarray]: ...


class ModelEnvRunner:
    """Runs all requested episodes at once. `resets[h]` is the distribution μ_h that `start_at` samples."""

    active_indices: np.ndarray  # The unfinished episodes, as indices into those last started.
    _steps: np.ndarray
    _states: np.ndarray
    _first_id: int

    def __init__(self, system: System, rng: np.random.Generator, resets: np.ndarray | None = None):
        self._system, self._rng, self._resets = system, rng, resets
        self.episode_limit = system.horizon
        self.steps_taken = self._episode_count = 0
        self._start_episodes(np.zeros(0, np.int64), np.zeros(0, np.int64))

    @property
    def active_count(self) -> int:
        return len(self.active_indices)

    @property
    def step_cost(self) -> int:
        return self.active_count

    def start(self, episodes: int | None = None) -> None:
        assert episodes is not None, "ModelEnvRunner requires an episode count."
        self._start_episodes(np.zeros(episodes, np.int64), self._system.sample_starts(episodes, self._rng))

    def start_at(self, steps: np.ndarray) -> None:
        """Start one episode at each step h in `steps`, from s ~ μ_h."""
        assert self._resets is not None
        self._start_episodes(steps, sample_categorical(self._resets, [steps], self._rng))

    def get_policy_input(self) -> PolicyInput:
        return PolicyInput({"": self._states}, self._steps, None)

    def select_actions(self, policy: Policy, rng: np.random.Generator) -> np.ndarray:
        return policy.choose(self.get_policy_input(), rng)

    def step(self, actions: np.ndarray) -> Transitions:
        rewards, next_states = self._system.sample(self._steps, self._states, actions, self._rng)
        is_last = self._steps == self._system.horizon - 1
        rows = Transitions(
            observations={"": self._states},
            actions=actions,
            rewards=rewards.astype(np.float32),
            next_observations={"": next_states},
            terminations=np.zeros(self.active_count, bool),
            truncations=is_last,
            steps=self._steps,
            episode_ids=self._first_id + self.active_indices,
        )
        self.steps_taken += self.active_count
        continues = ~is_last
        self.active_indices, self._states, self._steps = (
            self.active_indices[continues],
            next_states[continues],
            self._steps[continues] + 1,
        )
        return rows

    def _start_episodes(self, steps: np.ndarray, states: np.ndarray) -> None:
        self.active_indices = np.arange(len(steps))
        self._steps, self._states, self._first_id = steps, states, self._episode_count
        self._episode_count += len(steps)
