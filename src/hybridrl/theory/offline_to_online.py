"""The offline-to-online concentrability coefficient, as an optimal experiment design over occupancies."""

import math
from typing import Any

import numpy as np

from hybridrl.core.errors import RunError
from hybridrl.theory import validation
from hybridrl.theory.classes import Linear, compute_row_space, validate_function_class
from hybridrl.theory.mdp import MDP
from hybridrl.theory.mixtures import plan_for_rewards
from hybridrl.theory.validation import TOLERANCE

_RELATIVE_GAP = 1e-3
_MAX_ITERATIONS = 500
_MIN_UNIFORM_WEIGHT = 1e-6  # It keeps Λ invertible.


def offline_to_online_coefficient(
    mdp: MDP, policies: Any, nu: Any, function_class: Linear, *, tuples: int, episodes: int, epsilon: float
) -> np.ndarray:
    """The coefficient of Wagenmaker and Pacchiano (2022) at each step, of shape (H,), to within 0.1%:

        C_o2o = min_μ max_π  φ_πᵀ (n Σ_ν + T Σ_μ)⁻¹ φ_π / max{ε, V* − V^π}²

    μ is any mixture of policies, Σ is E[φφᵀ], φ_π is E_π[φ], and V* is the best value among `policies`.
    `ftpedel` needs about the least T at which C_o2o is below 1 / (4βR²).

    Args:
        mdp: The MDP.
        policies: The policies π, of shape (N, H, S, A).
        nu: The offline distribution ν, of shape (H, S, A) or (S, A).
        function_class: The linear class, which gives the features φ.
        tuples: The number n of offline transitions at each step.
        episodes: The number T of online episodes.
        epsilon: The accuracy ε, in units of the return.
    """
    phi = validate_function_class(mdp, function_class, Linear).basis
    offline_counts = validation.validate_integer("tuples", tuples, 0) * mdp.distribution(nu)
    episodes = validation.validate_integer("episodes", episodes, 0)
    occupancies = mdp.occupancy(mdp.policies(policies))
    values = (occupancies * mdp.rewards).sum((1, 2, 3))
    gaps = np.maximum(values.max() - values, validation.validate_number("epsilon", epsilon, 1e-30))
    by_step = occupancies.reshape(len(gaps), mdp.horizon, -1).swapaxes(0, 1)
    return np.array(
        [
            _solve_design(
                mdp, step, phi, occupancy @ phi / gaps[:, None], offline_counts[step].ravel(), episodes
            )
            for step, occupancy in enumerate(by_step)
        ]
    )


def _solve_design(
    mdp: MDP, step: int, phi: np.ndarray, targets: np.ndarray, offline_counts: np.ndarray, episodes: int
) -> float:
    """Return min_μ max_x xᵀ Λ(μ)⁻¹ x over the rows x of `targets`, by column and constraint generation.

    Each iteration solves the problem for the policies and targets found so far. It then adds the worst
    target, and the policy that is optimal for the gradient, whose improvement bounds the error.
    """

    def count_visits(policy: np.ndarray) -> np.ndarray:
        return offline_counts + episodes * mdp.occupancy(policy)[step].ravel()

    visits = [count_visits(mdp.uniform_policy())]
    basis = compute_row_space(phi[visits[0] > 0])
    lengths = np.linalg.norm(targets, axis=1)
    if (np.linalg.norm(targets - targets @ basis @ basis.T, axis=1) > TOLERANCE * lengths).any():
        return math.inf
    if not lengths.any():
        return 0.0
    phi, targets = phi @ basis, targets @ basis
    weights, multipliers, active_indices = np.ones(1), np.zeros(0), list[int]()
    for _ in range(_MAX_ITERATIONS):
        counts = weights @ np.array(visits)
        directions = np.linalg.solve(phi.T * counts @ phi, targets.T).T
        uncertainties = (directions * targets).sum(1)
        rewards = np.zeros(mdp.shape)
        rewards[step].flat = multipliers @ np.square(directions[active_indices] @ phi.T)
        best_counts = count_visits(plan_for_rewards(mdp, rewards))
        lower_bound = multipliers @ uncertainties[active_indices] - rewards[step].ravel() @ (
            best_counts - counts
        )
        if not episodes or lower_bound >= (1 - _RELATIVE_GAP) * uncertainties.max():
            return float(uncertainties.max())
        active_indices = sorted({*active_indices, int(uncertainties.argmax())})
        if not any(np.array_equal(best_counts, known_counts) for known_counts in visits):
            visits, weights = [*visits, best_counts], np.append(weights, 0)
        covariances = (phi.T * np.array(visits)[:, None]) @ phi
        weights, multipliers = _minimize_max_uncertainty(covariances, targets[active_indices], weights)
    raise RunError(f"The design of step {step} did not converge in {_MAX_ITERATIONS} iterations.")


def _minimize_max_uncertainty(
    covariances: np.ndarray, targets: np.ndarray, initial_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of `covariances`, and the Lagrange multipliers of `targets`, which sum to 1.

    It maximizes t subject to t ≤ 1 / (xᵀ Λ⁻¹ x), which is concave and stays finite as Λ becomes singular.
    """
    from scipy.optimize import minimize

    def compute_precisions(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        directions = np.linalg.solve(np.tensordot(weights, covariances, 1), targets.T).T
        precisions = 1 / (directions * targets).sum(1)
        return precisions, ((directions @ covariances) * directions).sum(-1).T * precisions[:, None] ** 2

    # From a nearly singular start, the gradients would span many orders of magnitude.
    initial_weights = 0.99 * initial_weights + 0.01 / len(initial_weights)
    scale, bound_gradient = compute_precisions(initial_weights)[0].min(), np.eye(len(covariances) + 1)[-1]
    result = minimize(
        lambda x: -x[-1],
        np.append(initial_weights, 1),
        jac=lambda _: -bound_gradient,
        method="SLSQP",
        bounds=[(_MIN_UNIFORM_WEIGHT, 1), *[(0, 1)] * (len(covariances) - 1), (0, None)],
        constraints=[
            {"type": "eq", "fun": lambda x: x[:-1].sum() - 1, "jac": lambda _: 1 - bound_gradient},
            {
                "type": "ineq",
                "fun": lambda x: compute_precisions(x[:-1])[0] / scale - x[-1],
                "jac": lambda x: np.column_stack(
                    [compute_precisions(x[:-1])[1] / scale, -np.ones(len(targets))]
                ),
            },
        ],
        options={"ftol": 1e-12, "maxiter": 200},
    )
    multipliers = np.maximum(result.multipliers[1:], 0)
    return result.x[:-1] / result.x[:-1].sum(), multipliers / (multipliers.sum() or 1)
