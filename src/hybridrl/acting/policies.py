"""Greedy and uniform policies, and exploration wrappers. A wrapper passes its policy's state through."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridrl.core.action_masks import resolve_empty_masks
from hybridrl.core.errors import InputError
from hybridrl.core.protocols import PolicyInput, PolicyState, create_policy_state, select_actions
from hybridrl.core.spaces import EnvSpaces, Space


def masked_argmax(values: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    """Return the index of each row's largest allowed value. An all-false mask allows every action.

    Args:
        values: Action values, with shape (rows, actions). NumPy or JAX.
        masks: Booleans of the same shape, true for an allowed action, or None if all are allowed.
    """
    if masks is None:
        return values.argmax(-1)
    xp = values.__array_namespace__()
    return xp.where(resolve_empty_masks(masks), values, -np.inf).argmax(-1)


class GreedyPolicy(ABC):
    """Selects the allowed discrete action with the highest value."""

    spaces: EnvSpaces

    @abstractmethod
    def values(self, policy_input: PolicyInput) -> np.ndarray:
        """Return action values with shape (rows, actions), in the environment's reward units.

        Args:
            policy_input: The observations, steps and action masks of a batch of episodes.
        """

    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        """Return each row's greedy action.

        Args:
            policy_input: The observations, steps and action masks of a batch of episodes.
            rng: Unused, because the policy is deterministic.
        """
        return self.spaces.action.get_values_at(masked_argmax(self.values(policy_input), policy_input.masks))

    def compute_best_values(self, policy_input: PolicyInput) -> np.ndarray:
        """Return the value of each row's greedy action.

        Args:
            policy_input: The observations, steps and action masks of a batch of episodes.
        """
        values = self.values(policy_input)
        return values[np.arange(len(values)), masked_argmax(values, policy_input.masks)]


class StatefulGreedyPolicy(ABC):
    """A `GreedyPolicy` whose action values depend on a state. Its instances need the attribute `spaces`."""

    spaces: EnvSpaces

    @abstractmethod
    def create_state(self, row_count: int) -> PolicyState:
        """Return the state of episodes at their first step.

        Args:
            row_count: The number of episodes, which is the length of each array in the state.
        """

    @abstractmethod
    def compute_values_with_state(
        self, policy_input: PolicyInput, state: PolicyState
    ) -> tuple[np.ndarray, PolicyState]:
        """Return action values with shape (rows, actions), and the next state.

        Args:
            policy_input: The observations, steps and action masks of a batch of episodes.
            state: The state of the same episodes. It must not be modified.
        """

    def choose_with_state(
        self, policy_input: PolicyInput, state: PolicyState, rng: np.random.Generator
    ) -> tuple[np.ndarray, PolicyState]:
        """Return each row's greedy action, and the next state.

        Args:
            policy_input: The observations, steps and action masks of a batch of episodes.
            state: The state of the same episodes.
            rng: Unused, because the policy is deterministic.
        """
        values, next_state = self.compute_values_with_state(policy_input, state)
        return self.spaces.action.get_values_at(masked_argmax(values, policy_input.masks)), next_state


@dataclass(frozen=True)
class UniformPolicy:
    """Samples uniformly from the allowed actions of `action_space`."""

    action_space: Space

    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        row_count, space = len(policy_input.steps), self.action_space
        if space.is_discrete:
            return masked_argmax(rng.random((row_count, space.count)), policy_input.masks) + space.start
        (leaf,) = space.leaves
        (low, high), shape = leaf.bounds, (row_count, leaf.size)
        if (np.abs(leaf.bounds) > 1e30).any():  # Infinity, or the largest float used in place of it.
            raise InputError(
                f"Random actions require an action space with finite bounds, "
                f"but it ranges {leaf.bounds_description}."
            )
        actions: np.ndarray
        if np.dtype(leaf.dtype).kind == "f":
            actions = rng.uniform(low, high, shape)
        else:
            actions = rng.integers(low.astype(int), high.astype(int), shape, endpoint=True)
        return actions.astype(leaf.dtype).reshape(row_count, *leaf.shape)


@dataclass(frozen=True)
class _PolicyWrapper(ABC):
    """Has the state of the wrapped `policy`. `choose` is available if that policy is stateless."""

    policy: Any

    def create_state(self, row_count: int) -> PolicyState:
        return create_policy_state(self.policy, row_count)

    @abstractmethod
    def choose_with_state(
        self, policy_input: PolicyInput, state: PolicyState, rng: np.random.Generator
    ) -> tuple[np.ndarray, PolicyState]:
        """Return an action for each row, and the wrapped policy's next state.

        Args:
            policy_input: The observations, steps and action masks of a batch of episodes.
            state: The wrapped policy's state for the same episodes.
            rng: The source of exploration noise.
        """

    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        if self.create_state(1):
            raise TypeError(f"{type(self.policy).__name__} is stateful: call choose_with_state, not choose.")
        return self.choose_with_state(policy_input, {}, rng)[0]


@dataclass(frozen=True)
class _PerturbedGreedy(_PolicyWrapper):
    """Greedy with respect to random scores, which a subclass samples from the action values."""

    policy: GreedyPolicy | StatefulGreedyPolicy

    @abstractmethod
    def _sample_scores(
        self, values: np.ndarray, masks: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray: ...

    def choose_with_state(
        self, policy_input: PolicyInput, state: PolicyState, rng: np.random.Generator
    ) -> tuple[np.ndarray, PolicyState]:
        if isinstance(self.policy, StatefulGreedyPolicy):
            values, state = self.policy.compute_values_with_state(policy_input, state)
        else:
            values = self.policy.values(policy_input)
        scores = self._sample_scores(values, policy_input.masks, rng)
        return self.policy.spaces.action.get_values_at(masked_argmax(scores, policy_input.masks)), state


@dataclass(frozen=True)
class RandomTies(_PerturbedGreedy):
    """Greedy, with uniform tie-breaking among the allowed actions whose values are equal up to rounding."""

    def _sample_scores(
        self, values: np.ndarray, masks: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        max_values = np.take_along_axis(values, masked_argmax(values, masks)[:, None], axis=1)
        is_tied = np.abs(values - max_values) <= 1e-9 * np.abs(max_values)
        return np.where(is_tied, rng.random(values.shape), -1)


@dataclass(frozen=True)
class Boltzmann(_PerturbedGreedy):
    """Samples each allowed action with a probability proportional to exp(value / temperature).

    Args:
        policy: The source of the action values.
        temperature: The softmax temperature, in the units of those values.
    """

    temperature: float

    def _sample_scores(
        self, values: np.ndarray, masks: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        return values + self.temperature * rng.gumbel(size=values.shape)


@dataclass(frozen=True)
class EpsilonGreedy(_PolicyWrapper):
    """Replaces each of a policy's actions by a uniformly random one with probability `epsilon`.

    Args:
        policy: A stateless or stateful policy. Its state advances whether or not its action is replaced.
        action_space: The space from which random actions are sampled.
        epsilon: The probability of a random action.
    """

    action_space: Space
    epsilon: float

    def choose_with_state(
        self, policy_input: PolicyInput, state: PolicyState, rng: np.random.Generator
    ) -> tuple[np.ndarray, PolicyState]:
        actions, next_state = select_actions(self.policy, policy_input, state, rng)
        is_random = rng.random(len(actions)) < self.epsilon
        if is_random.any():
            actions = np.array(actions)  # A copy, because `next_state` may hold the same array.
            actions[is_random] = UniformPolicy(self.action_space).choose(policy_input, rng)[is_random]
        return actions, next_state
