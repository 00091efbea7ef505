"""A finite-horizon tabular MDP, and dynamic programming on it.

Steps run from h = 0 to H − 1. A function f, a policy π and a distribution ν are all arrays of shape
(H, S, A), indexed [h, s, a], and f_H = 0. Methods that take one f or π also take a stack of N.
"""

import functools
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from hybridrl.core.errors import InputError
from hybridrl.core.spaces import EnvSpaces
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.theory import validation
from hybridrl.theory.validation import TOLERANCE, Seed

MAX_HORIZON = 10_000
MAX_REWARD = 1e30  # Datasets and replay buffers store rewards in single precision.


class MDP:
    """A finite-horizon tabular MDP with deterministic rewards.

    `transitions` and `rewards` may each omit the axis h, if they are the same at every step.

    Args:
        transitions: P_h(s′ | s, a), of shape (H, S, A, S) or (S, A, S).
        rewards: r_h(s, a), of shape (H, S, A) or (S, A).
        start: The distribution of s_0, of shape (S,).
        horizon: The number of steps H. It is required if both arrays omit h.
    """

    def __init__(self, transitions: Any, rewards: Any, start: Any, horizon: int | None = None):
        rewards = validation.validate_shape("rewards", rewards, ("H", "S", "A"), ("S", "A"))
        if np.abs(rewards).max() > MAX_REWARD:
            raise InputError(f"'rewards' must lie within ±{MAX_REWARD:g}.")
        states, actions = rewards.shape[-2:]
        step_shape = (states, actions, states)
        transitions = validation.validate_shape(
            "transitions", transitions, ("H", "S", "A", "S"), ("S", "A", "S")
        )
        if transitions.shape[-3:] != step_shape:
            raise InputError(
                f"The transitions [h, s, a, s′] have shape {transitions.shape} and the rewards [h, s, a] "
                f"{rewards.shape}, so they disagree on S or A. Rewards by s′ must be averaged over it."
            )
        horizons = {*transitions.shape[:-3], *rewards.shape[:-2]}
        horizons |= set() if horizon is None else {validation.validate_integer("horizon", horizon)}
        if not horizons:
            raise InputError("Neither the transitions nor the rewards have a step axis. Give a horizon.")
        if len(horizons) > 1:
            raise InputError(f"The transitions, rewards and horizon disagree on H: {sorted(horizons)}.")
        self.horizon, self.states, self.actions = self.shape = (horizons.pop(), states, actions)
        if self.horizon > MAX_HORIZON:
            raise InputError(f"'horizon' is {self.horizon:,}, and the limit is {MAX_HORIZON:,}.")
        validation.validate_size("A table of H × S × A", *self.shape)
        start = validation.validate_probabilities(
            "start", validation.validate_shape("start", start, (states,))
        )
        # Broadcasting repeats a step without copying it, and leaves the arrays read-only.
        self.transitions = np.broadcast_to(
            validation.validate_probabilities("transitions", transitions), (self.horizon, *step_shape)
        )
        self.rewards, self.start = np.broadcast_to(rewards, self.shape), np.broadcast_to(start, states)

    def __repr__(self) -> str:
        return f"<MDP with H = {self.horizon}, S = {self.states} and A = {self.actions}>"

    def backup(self, f: Any) -> np.ndarray:
        """(𝒯f)_h(s, a) = r_h(s, a) + E_s′ max_a′ f_h+1(s′, a′).

        Args:
            f: An action-value function of shape (H, S, A), or a stack of shape (N, H, S, A).
        """
        best = self.function(f).max(-1)
        future = np.zeros((*best.shape, self.actions))
        for h in range(self.horizon - 1):
            future[..., h, :, :] = self.expected(h, best[..., h + 1, :])
        return self.rewards + future

    def residual(self, f: Any) -> np.ndarray:
        """The Bellman residual 𝒯f_h+1 − f_h.

        Args:
            f: An action-value function of shape (H, S, A), or a stack of shape (N, H, S, A).
        """
        return self.backup(f) - self.function(f)

    def optimal_q(self) -> np.ndarray:
        """Q*_h = r_h + E_s′ max_a′ Q*_h+1(s′, a′)."""
        q = self.rewards.copy()
        for h in reversed(range(self.horizon - 1)):
            q[h] += self.expected(h, q[h + 1].max(-1))
        return q

    def optimal_policy(self) -> np.ndarray:
        """π*, which is uniform over the actions that maximize Q*."""
        return greedy(self.optimal_q())

    def optimal_value(self) -> float:
        """V*, the expected return of an optimal policy."""
        return float(self.start @ self.optimal_q()[0].max(-1))

    def uniform_policy(self) -> np.ndarray:
        """The policy that takes each action with probability 1 / A."""
        return np.full(self.shape, 1 / self.actions)

    def q_values(self, policy: Any) -> np.ndarray:
        """Q^π_h = r_h + E_s′ E_a′~π Q^π_h+1(s′, a′).

        Args:
            policy: The policy π or a stack of policies, in any form that `MDP.policy` accepts.
        """
        policy = self.policy(policy)
        q = self.rewards + np.zeros_like(policy)
        for h in reversed(range(self.horizon - 1)):
            q[..., h, :, :] += self.expected(h, (policy[..., h + 1, :, :] * q[..., h + 1, :, :]).sum(-1))
        return q

    def occupancy(self, policy: Any) -> np.ndarray:
        """d^π_h(s, a), the probability that π is in s at step h and takes a.

        Args:
            policy: The policy π or a stack of policies, in any form that `MDP.policy` accepts.
        """
        d, states = self.policy(policy).copy(), self.start
        for h in range(self.horizon):
            d[..., h, :, :] *= states[..., None]
            states = d[..., h, :, :].reshape(*d.shape[:-3], -1) @ self.transitions[h].reshape(-1, self.states)
        return d

    def value(self, policy: Any) -> Any:
        """V^π = Σ_h E_d^π_h r_h: a number, or one for each policy of a stack.

        Args:
            policy: The policy π or a stack of policies, in any form that `MDP.policy` accepts.
        """
        values = (self.occupancy(policy) * self.rewards).sum((-3, -2, -1))
        return values if values.ndim else float(values)

    def expected(self, h: int, values: np.ndarray) -> np.ndarray:
        """E_s′~P_h(s, a) values[…, s′], with shape (…, S, A).

        Args:
            h: The step, from 0 to H − 1.
            values: A function of the next state, of shape (…, S).
        """
        flat = values @ self.transitions[h].reshape(-1, self.states).T
        return flat.reshape(*values.shape, self.actions)

    def sample(self, h: Any, states: Any, actions: Any, seed: Seed) -> tuple[np.ndarray, np.ndarray]:
        """The generative model: return a reward and a sampled next state for each (h, s, a).

        Args:
            h: Step indices. They broadcast with `states` and `actions`.
            states: State indices.
            actions: Action indices.
            seed: An integer seed or a NumPy generator.
        """
        cells = [
            _validate_indices(name, values, size)
            for name, values, size in zip(
                ("h", "states", "actions"), (h, states, actions), self.shape, strict=True
            )
        ]
        try:
            cells = list(np.broadcast_arrays(*cells))
        except ValueError as error:
            raise InputError(
                f"h, states and actions must broadcast: {[indices.shape for indices in cells]}."
            ) from error
        validation.validate_size("The sample", cells[0].size)
        next_states = sample_categorical(
            self.transitions, [indices.ravel() for indices in cells], validation.create_rng(seed)
        )
        return self.rewards[*cells], next_states.reshape(cells[0].shape)

    def sample_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample initial states s_0, of shape (count,).

        Args:
            count: The number of states.
            rng: The NumPy generator to sample with.
        """
        return rng.choice(self.states, count, p=self.start)

    @functools.cached_property
    def spaces(self) -> EnvSpaces:
        """The observation and action spaces, both discrete."""
        return describe_spaces(Discrete(self.states), Discrete(self.actions))

    def function(self, f: Any, *, single: bool = False) -> np.ndarray:
        """Validate `f`, and return it as a float array.

        Args:
            f: An action-value function of shape (H, S, A), or a stack of shape (N, H, S, A).
            single: Whether to reject a stack.
        """
        return validation.validate_shape("f", f, self.shape, *([] if single else [("N", *self.shape)]))

    def policy(self, policy: Any, *, single: bool = False) -> np.ndarray:
        """Validate `policy`, and return its probabilities, of shape (H, S, A) or (N, H, S, A).

        Args:
            policy: Probabilities of shape (H, S, A), (S, A) or (N, H, S, A), or integer actions of shape (H,
                S) or (S,).
            single: Whether to reject a stack.
        """
        policy = validation.validate_numeric("policy", policy)
        if policy.dtype.kind in "iu" and policy.shape in (self.shape[:2], (self.states,)):
            policy = _validate_indices("policy", policy, self.actions)[..., None] == np.arange(self.actions)
        shapes = [self.shape, self.shape[1:], *([] if single else [("N", *self.shape)])]
        policy = validation.validate_probabilities(
            "policy", validation.validate_shape("policy", policy, *shapes)
        )
        return np.broadcast_to(policy, (*policy.shape[:-3], *self.shape))

    def policies(self, policies: Any) -> np.ndarray:
        """Validate `policies`, and return a stack of shape (N, H, S, A).

        Args:
            policies: A stack or one policy, in any form that `MDP.policy` accepts.
        """
        return self.policy(policies).reshape(-1, *self.shape)

    def distribution(self, nu: Any) -> np.ndarray:
        """Validate `nu`, and return it with shape (H, S, A).

        Args:
            nu: A distribution over (s, a) at each step, of shape (H, S, A) or (S, A).
        """
        nu = validation.validate_shape("nu", nu, self.shape, self.shape[1:])
        return np.broadcast_to(validation.validate_probabilities("nu", nu, axes=2), self.shape)


def greedy(f: Any, seed: Seed | None = None) -> np.ndarray:
    """The greedy policy π^f.

    Args:
        f: An action-value function of shape (H, S, A), or a stack of shape (N, H, S, A).
        seed: An integer seed or a NumPy generator, which breaks ties at random, once for each (h, s). With
            None, the policy is uniform over tied actions.
    """
    f = validation.validate_shape("f", f, ("H", "S", "A"), ("N", "H", "S", "A"))
    best = f.max(-1, keepdims=True)
    chosen = best - f <= TOLERANCE * np.abs(best)
    if seed is not None:
        draws = np.where(chosen, validation.create_rng(seed).random(f.shape), -1)
        chosen = draws == draws.max(-1, keepdims=True)
    return chosen / chosen.sum(-1, keepdims=True)


def epsilon_greedy(policy: Any, epsilon: float) -> np.ndarray:
    """(1 − ε) π + ε / A.

    Args:
        policy: The probabilities π, of shape (H, S, A) or (N, H, S, A).
        epsilon: The probability ε of a uniformly random action.
    """
    policy = validation.validate_shape("policy", policy, ("H", "S", "A"), ("N", "H", "S", "A"))
    epsilon = validation.validate_number("epsilon", epsilon, 0, 1)
    return (1 - epsilon) * validation.validate_probabilities("policy", policy) + epsilon / policy.shape[-1]


def sample_categorical(table: np.ndarray, rows: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Sample one outcome from each distribution `table[*rows]`."""
    outcomes, block = np.empty(len(rows[0]), np.int64), max(2**20 // table.shape[-1], 1)
    for offset in range(0, len(outcomes), block):  # In blocks, to bound the memory.
        cells = tuple(indices[offset : offset + block] for indices in rows)
        totals = table[cells].cumsum(-1)
        draws = rng.random((len(totals), 1)) * totals[:, -1:]
        outcomes[offset : offset + block] = (totals > draws).argmax(-1)
    return outcomes


def _validate_indices(name: str, values: Any, size: int) -> np.ndarray:
    indices = np.asarray(values)
    if indices.dtype.kind not in "iu" or (indices.size and not 0 <= indices.min() <= indices.max() < size):
        raise InputError(f"'{name}' must contain integers from 0 to {size - 1}.")
    return indices
