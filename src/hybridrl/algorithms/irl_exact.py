"""Maximum-causal-entropy inverse RL on a known transition table, solved exactly.

Ziebart, Bagnell and Dey, "Modeling Interaction via the Principle of Maximum Causal Entropy", ICML 2010.
A reward r gives the soft-optimal policy

    Q = r + γ P V,    V(s) = log Σ_a exp Q(s, a),    π(a | s) = exp(Q(s, a) − V(s))

and r maximizes the likelihood of the expert's visits μ, which is Σ μ(s, a) log π(a | s). Where μ is an
occupancy of the table, the gradient is μ − μ_π, so the optimum matches the expert's occupancy.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg

_TOLERANCE = 1e-8
_MAX_SWEEPS = 100  # Far more than Newton's method needs.


class Dynamics(NamedTuple):
    """A tabular MDP without rewards.

    Args:
        transitions: (states · actions, states) probabilities, dense or sparse. One minus a row's sum is the
            probability of termination, after which the return is 0.
        allowed: (states, actions) bool, the actions available in each state.
        discount: γ, below 1.
    """

    transitions: Any
    allowed: np.ndarray
    discount: float


class Solution(NamedTuple):
    """A reward table and its soft-optimal policy.

    Args:
        rewards: (states, actions).
        q_values: (states, actions), the soft Q-values.
        log_policy: (states, actions) log-probabilities. An action that is not allowed has 0.
        values: (states,), the soft state values.
    """

    rewards: np.ndarray
    q_values: np.ndarray
    log_policy: np.ndarray
    values: np.ndarray

    def policy(self, dynamics: Dynamics) -> np.ndarray:
        """Return the (states, actions) probabilities, with 0 for the actions that `dynamics` forbids."""
        return np.exp(self.log_policy) * dynamics.allowed


def apply_soft_backup(dynamics: Dynamics, rewards: np.ndarray, values: np.ndarray) -> Solution:
    """Apply one sweep of soft value iteration to `values`."""
    allowed = dynamics.allowed
    q_values = rewards + dynamics.discount * (dynamics.transitions @ values).reshape(rewards.shape)
    soft_values = np.logaddexp.reduce(np.where(allowed, q_values, -np.inf), axis=1)
    return Solution(rewards, q_values, (q_values - soft_values[:, None]) * allowed, soft_values)


def solve_soft_bellman(dynamics: Dynamics, rewards: np.ndarray, values: np.ndarray | None = None) -> Solution:
    """Return the fixed point of the soft backup. Newton's method, from `values`, needs only a few sweeps."""
    values = np.zeros(len(rewards)) if values is None else values
    for _ in range(_MAX_SWEEPS):
        solution = apply_soft_backup(dynamics, rewards, values)
        if np.abs(residuals := solution.values - values).max() < _TOLERANCE:
            break
        values = values + _factorize_resolvent(dynamics, solution.policy(dynamics)).solve(residuals)
    return solution


def occupancy(dynamics: Dynamics, policy: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the (states, actions) expected discounted visit counts.

    Args:
        dynamics: The MDP.
        policy: (states, actions) action probabilities.
        starts: (states,), the initial state distribution.
    """
    return _factorize_resolvent(dynamics, policy).solve(starts, "T")[:, None] * policy


def compute_likelihood_loss(
    dynamics: Dynamics, solution: Solution, visits: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return −Σ μ log π, where μ is `visits`, and its gradient with respect to the rewards."""
    # For an exact occupancy this is the initial distribution. For a sample it also corrects for sampling
    # noise in the transitions and for truncated episodes.
    starts = visits.sum(1) - dynamics.discount * (visits.ravel() @ dynamics.transitions)
    gradient = occupancy(dynamics, solution.policy(dynamics), starts) - visits
    return -(visits * solution.log_policy).sum(), gradient


def fit_reward(
    dynamics: Dynamics,
    visits: np.ndarray,
    prior: float,
    iterations: int = 200,
    start: np.ndarray | None = None,
) -> Solution:
    """Return the maximum a posteriori reward, with its soft-optimal policy.

    The reward is a state term, which indicates the states to return to, plus a state-action term. Both have
    Gaussian priors, centered so as to cancel the entropy bonus that the agent gains by not terminating.

    Args:
        dynamics: The MDP.
        visits: (states, actions), the expert's visit counts μ.
        prior: The precision of the priors.
        iterations: The maximum number of L-BFGS iterations.
        start: (states, actions), the initial rewards. The default is the prior mean.
    """
    prior_mean, values = np.broadcast_to(-np.log(dynamics.allowed.sum(1))[:, None], visits.shape), None

    def compute_objective(flat_rewards: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal values
        solution = solve_soft_bellman(dynamics, flat_rewards.reshape(visits.shape), values)
        values = solution.values
        loss, gradient = compute_likelihood_loss(dynamics, solution, visits)
        centered_rewards = solution.rewards - prior_mean
        # The split into state terms and action terms that has the highest prior density.
        action_terms = centered_rewards - centered_rewards.sum(1, keepdims=True) / (visits.shape[1] + 1)
        return loss + prior * (centered_rewards * action_terms).sum() / 2, (
            gradient + prior * action_terms
        ).ravel()

    initial_rewards = (prior_mean if start is None else start).ravel()
    result = scipy.optimize.minimize(
        compute_objective, initial_rewards, method="L-BFGS-B", jac=True, options={"maxiter": iterations}
    )
    return solve_soft_bellman(dynamics, result.x.reshape(visits.shape), values)


def _factorize_resolvent(dynamics: Dynamics, policy: np.ndarray) -> Any:
    """Return the LU factorization of I − γ P_π."""
    state_count, action_count = policy.shape
    policy_matrix = scipy.sparse.csr_array(
        (policy.ravel(), np.arange(policy.size), np.arange(state_count + 1) * action_count)
    )
    state_transitions = scipy.sparse.csc_array(policy_matrix @ dynamics.transitions)
    return scipy.sparse.linalg.splu(
        scipy.sparse.eye_array(state_count, format="csc") - dynamics.discount * state_transitions
    )
