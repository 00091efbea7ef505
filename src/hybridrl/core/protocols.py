"""The interfaces that the training loop joins: environment runners, policies and collectors."""

import reprlib
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.spaces import EnvSpaces, ObservationDict, select
from hybridrl.core.transitions import Transitions


class PolicyInput(NamedTuple):
    """All that a policy may see, for a batch of episodes."""

    observations: ObservationDict
    steps: np.ndarray
    masks: np.ndarray | None

    def take(self, rows: np.ndarray) -> PolicyInput:
        masks = None if self.masks is None else self.masks[rows]
        return PolicyInput(select(self.observations, rows), self.steps[rows], masks)


class Policy(Protocol):
    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        """Return an action of the environment's action space for each row of `policy_input`."""


type PolicyState = dict[str, np.ndarray]  # Each array has one row for each episode.


class StatefulPolicy(Protocol):
    """A policy with memory. The caller owns the state, so one policy object serves any number of episodes."""

    def create_state(self, row_count: int) -> PolicyState:
        """Return the state of `row_count` episodes at their first step."""

    def choose_with_state(
        self, policy_input: PolicyInput, state: PolicyState, rng: np.random.Generator
    ) -> tuple[np.ndarray, PolicyState]:
        """Return an action for each row of `policy_input`, and the successor of `state`."""


def create_policy_state(policy: Any, row_count: int) -> PolicyState:
    """Return the initial state of `policy` for `row_count` episodes. It is empty for a stateless policy."""
    state = policy.create_state(row_count) if hasattr(policy, "create_state") else {}
    if not isinstance(state, dict) or any(np.shape(values)[:1] != (row_count,) for values in state.values()):
        raise InputError(
            f"{type(policy).__name__}.create_state({row_count}) must return a dict of arrays with "
            f"{row_count} rows each, but it returned {reprlib.repr(state)}."
        )
    return state


def select_actions(
    policy: Any, policy_input: PolicyInput, state: PolicyState, rng: np.random.Generator
) -> tuple[np.ndarray, PolicyState]:
    """Return the actions and the next state of a `Policy` or a `StatefulPolicy`."""
    if hasattr(policy, "create_state"):
        output = policy.choose_with_state(policy_input, state, rng)
        if not (isinstance(output, tuple) and len(output) == 2):
            raise InputError(f"{type(policy).__name__}.choose_with_state must return (actions, next_state).")
        return output[0], conform_state(output[1], state)
    return policy.choose(policy_input, rng), state


def conform_state(next_state: PolicyState, state: PolicyState) -> PolicyState:
    """Return a copy of `next_state` in the dtypes of `state`. Their keys and shapes must be equal."""
    if not isinstance(next_state, dict) or next_state.keys() != state.keys():
        found = list(next_state) if isinstance(next_state, dict) else type(next_state).__name__
        raise InputError(f"The next policy state must be a dict with the keys {list(state)}, but is {found}.")
    conformed_state = {}
    for name, values in state.items():
        next_values = np.asarray(next_state[name])
        if next_values.shape != values.shape or not np.can_cast(next_values.dtype, values.dtype, "same_kind"):
            raise InputError(
                f"The policy state '{name}' was created as {values.dtype} with shape {values.shape}, but "
                f"became {next_values.dtype} with shape {next_values.shape}."
            )
        conformed_state[name] = next_values.astype(values.dtype)
    return conformed_state


class StorablePolicy(Policy, Protocol):
    """A deterministic policy that never changes once built, and is nothing but JSON and arrays."""

    kind: ClassVar[str]

    @property
    def spaces(self) -> EnvSpaces: ...

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]: ...

    @classmethod
    def restore(cls, spaces: EnvSpaces, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self: ...


class EnvRunner(Protocol):
    """Environment instances that run episodes at the same time."""

    steps_taken: int
    episode_limit: int

    @property
    def active_count(self) -> int:
        """The number of episodes that wait for an action. Zero once all that were started have ended."""

    @property
    def step_cost(self) -> int:
        """The number of environment steps that the next call of `step` takes."""

    def start(self, episodes: int | None = None) -> None:
        """Discard the episodes in progress and start `episodes` new ones, or with None an endless stream."""

    def select_actions(self, policy: Any, rng: np.random.Generator) -> np.ndarray:
        """Return an action of `policy` for each active episode, and advance any policy state."""

    def step(self, actions: np.ndarray) -> Transitions:
        """Advance each active episode by one step. The rows belong to distinct episodes."""


class Collector(Protocol):
    @property
    def width(self) -> int:
        """The number of environment instances that it requests. It may be given fewer."""

    def collect(
        self, runner: EnvRunner, policy: Policy, rng: np.random.Generator, budget: int
    ) -> Iterator[Transitions]:
        """Collect one iteration's transitions, in at most `budget` environment steps."""
