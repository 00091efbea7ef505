"""The interface between the training loop and an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.goals import GoalFunctions
from hybridrl.core.protocols import Collector, Policy, PolicyInput, StorablePolicy
from hybridrl.core.spaces import EnvSpaces
from hybridrl.data.buffers.mixed_buffer import MixedBuffer

Metrics = dict[str, float]


@dataclass(frozen=True)
class TaskSpec:
    """All that a learner is told about its task.

    Args:
        spaces: The observation and action spaces.
        horizon: The `horizon` setting, or else the environment's `horizon` attribute.
        time_limit: The number of steps after which the environment truncates an episode.
        expert: The policy that labels observations, for a learner with `needs_expert`.
        goal_functions: The reward and termination for any goal, if the environment has `compute_reward`.
    """

    spaces: EnvSpaces
    horizon: int | None
    time_limit: int | None
    expert: Policy | None = None
    goal_functions: GoalFunctions | None = None

    def finite_horizon(self) -> int:
        """Return the episode length, for a learner that fits one function for each step."""
        if (horizon := self.horizon or self.time_limit) is None:
            raise InputError(
                "This learner needs a horizon, but horizon=None and the environment has no time limit. "
                "Set horizon (--horizon)."
            )
        return horizon


class Learner[State](ABC):
    """An algorithm. The loop calls `init`, then `update` on the offline dataset alone if one is in use, and
    then alternates collection and `update`.

    A checkpoint stores the state and nothing else of the learner. So the state consists of named tuples,
    dataclasses, dicts, tuples, lists, arrays and scalars, and is never mutated. Neither the learner nor its
    collector changes after `init`, and all randomness comes from the `rng` argument.

    Args:
        problem: The task. The constructor raises `InputError` for one that the algorithm does not support.
        config: An instance of `Config`.
    """

    Config: ClassVar[Any]  # The dataclass of its settings.
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    default_steps: ClassVar[int] = 100_000  # The online step budget, if the user gives none.
    offline_rounds: ClassVar[int] = 1  # The number of iterations in a run with no online steps.
    needs_rewards: ClassVar[bool] = True  # In the offline dataset.
    needs_expert: ClassVar[bool] = False
    relabels: ClassVar[bool] = False  # Whether its replay buffer stores other actions than were taken.
    on_policy: ClassVar[bool] = False  # Whether it assumes that its policy collected the newest transitions.

    config: Any

    def __init__(self, problem: TaskSpec, config: Any):
        self.problem, self.config = problem, config

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        """Return the settings, of the learner or the run, whose defaults differ from their dataclass.

        Args:
            problem: The task, on which the defaults may depend.
        """
        return {}

    @property
    @abstractmethod
    def collector(self) -> Collector:
        """What one iteration collects."""

    @abstractmethod
    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> State:
        """Return the initial state.

        Args:
            sources: The offline dataset and the empty replay buffer.
            rng: The only source of randomness.
        """

    @abstractmethod
    def update(self, state: State, sources: MixedBuffer, rng: np.random.Generator) -> State:
        """Train for one iteration and return the next state.

        Args:
            state: The current state, which must not be mutated.
            sources: The offline dataset and the replay buffer.
            rng: The only source of randomness.
        """

    @abstractmethod
    def policy(self, state: State) -> StorablePolicy:
        """Return the policy to evaluate and save.

        Args:
            state: The current state.
        """

    @abstractmethod
    def behaviour(self, state: State) -> Policy:
        """Return the behavior policy, which collects transitions.

        Args:
            state: The current state.
        """

    @abstractmethod
    def metrics(self, state: State) -> Metrics:
        """Return `updates` so far, and `bellman_error_offline` and `bellman_error_online` if they apply.

        Args:
            state: The current state.
        """

    def values(self, state: State, policy_input: PolicyInput) -> np.ndarray | None:
        """Return the policy's predicted return for each row, under its `discount`, or None.

        Args:
            state: The current state.
            policy_input: The observations to predict from.
        """
        return None

    def learned_reward(self, state: State) -> Any:
        """Return the reward model to save beside the policy, or None.

        Args:
            state: The current state.
        """
        return None


def average_bellman_errors(fits: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return each buffer's mean Bellman error over the `fits` in which it has rows."""
    origins = dict.fromkeys(origin for errors in fits for origin in errors)
    return {
        origin: float(np.mean([errors[origin] for errors in fits if origin in errors])) for origin in origins
    }


def build_fit_metrics(fit_count: int, bellman_errors: Mapping[str, float]) -> Metrics:
    """Return the metrics of a learner whose updates are regressions, given its errors by buffer."""
    return {"updates": fit_count} | {
        f"bellman_error_{origin}": error for origin, error in bellman_errors.items()
    }
