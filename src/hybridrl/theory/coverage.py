"""How well an offline distribution ν covers a policy π. Everywhere 0/0 is 0, and x/0 is ∞ for x > 0."""

import math
from typing import Any, NamedTuple

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.theory.classes import (
    TABULAR,
    Finite,
    FunctionClass,
    Linear,
    Tabular,
    compute_row_space,
    validate_function_class,
)
from hybridrl.theory.mdp import MDP, greedy
from hybridrl.theory.structure import is_complete
from hybridrl.theory.validation import TOLERANCE, validate_number


def density_ratio(mdp: MDP, policy: Any, nu: Any) -> float:
    """max_h,s,a d^π_h(s, a) / ν_h(s, a).

    Args:
        mdp: The MDP.
        policy: The policy π, in any form that `MDP.policy` accepts.
        nu: The offline distribution ν, of shape (H, S, A) or (S, A).
    """
    return float(_divide(mdp.occupancy(mdp.policy(policy, single=True)), mdp.distribution(nu)).max())


def partial_concentrability(mdp: MDP, policy: Any, nu: Any, sigma: float) -> float:
    """C*(σ) of Li et al. (2023), for π = π*: the density ratio outside the best set 𝒢 of excluded (h, s, a).

        C*(σ) = min_𝒢 max_(h,s,a)∉𝒢 d^π_h(s, a) / ν_h(s, a),    subject to  Σ_𝒢 d^π_h(s, a) ≤ σH

    It is `density_ratio` at σ = 0, and 0 at σ = 1.

    Args:
        mdp: The MDP.
        policy: The policy π, in any form that `MDP.policy` accepts.
        nu: The offline distribution ν, of shape (H, S, A) or (S, A).
        sigma: The fraction σ of the occupancy of π that may be excluded.
    """
    d = mdp.occupancy(mdp.policy(policy, single=True)).ravel()
    ratios = _divide(d, mdp.distribution(nu).ravel())
    order, max_mass = np.argsort(-ratios), validate_number("sigma", sigma, 0, 1) * mdp.horizon
    return float(ratios[order][d[order].cumsum() > (1 + TOLERANCE) * max_mass].max(initial=0))


def transfer_coefficient(mdp: MDP, policy: Any, nu: Any, function_class: FunctionClass = TABULAR) -> float:
    """The Bellman-error transfer coefficient of Song et al. (2023). With δ_h = 𝒯f_h+1 − f_h,

        C_π = max{0, max_f∈ℱ  Σ_h E_d^π_h[δ_h] / √(Σ_h E_ν_h[δ_h²])}

    A finite class is searched. In a Bellman-complete linear class δ_h can be any member, so by Cauchy and
    Schwarz C_π² = Σ_h C₃,h. For the tabular class that is Σ_h Σ_s,a d^π_h² / ν_h.

    Args:
        mdp: The MDP.
        policy: The policy π, in any form that `MDP.policy` accepts.
        nu: The offline distribution ν, of shape (H, S, A) or (S, A).
        function_class: The class ℱ: `Tabular()`, a `Linear` or a `Finite`.
    """
    validate_function_class(mdp, function_class, Tabular, Linear, Finite)
    d, nu = mdp.occupancy(mdp.policy(policy, single=True)), mdp.distribution(nu)
    if isinstance(function_class, Finite):
        return _maximize_over_members(mdp, d, nu, function_class.members)
    if isinstance(function_class, Tabular):
        return math.sqrt((d * _divide(d, nu)).sum())
    if not is_complete(mdp, function_class):
        raise InputError(
            "This linear class is not Bellman complete in this MDP, so C_π has no closed form. It lies "
            "between that of a finite subset of the class, from Linear.sample, and that of the tabular class."
        )
    return math.sqrt(linear_coverage(mdp, policy, nu, function_class).c3.sum())


def hybrid_transfer_coefficient(
    mdp: MDP, policy: Any, nu: Any, played: Any, function_class: FunctionClass = TABULAR
) -> float:
    """C_π⁺, from the talk: C_π with ½ν + ½d̄ in place of ν, where d̄ is the mean occupancy of `played`.

    Args:
        mdp: The MDP.
        policy: The policy π, in any form that `MDP.policy` accepts.
        nu: The offline distribution ν, of shape (H, S, A) or (S, A).
        played: The policies that were rolled out, of shape (T, H, S, A), or one policy.
        function_class: The class ℱ: `Tabular()`, a `Linear` or a `Finite`.
    """
    online = mdp.occupancy(mdp.policies(played)).mean(0)
    return transfer_coefficient(mdp, policy, (mdp.distribution(nu) + online) / 2, function_class)


class LinearCoverage(NamedTuple):
    """Coverage coefficients, each of shape (H,). Always C₃ ≤ C₁ and C₃ ≤ C₂.

    At each step, Σ_ν = E_ν[φφᵀ] and Σ_π = E_π[φφᵀ].

    Args:
        c1: (E_π √(φᵀ Σ_ν⁻¹ φ))².
        c2: max_v vᵀΣ_π v / vᵀΣ_ν v, the relative condition number.
        c3: E_π[φ]ᵀ Σ_ν⁻¹ E_π[φ].
    """

    c1: np.ndarray
    c2: np.ndarray
    c3: np.ndarray


def linear_coverage(mdp: MDP, policy: Any, nu: Any, function_class: Linear) -> LinearCoverage:
    """The talk's three coefficients, after Nan Jiang. Σ_ν⁻¹ is infinite on the null space of Σ_ν.

    Args:
        mdp: The MDP.
        policy: The policy π, in any form that `MDP.policy` accepts.
        nu: The offline distribution ν, of shape (H, S, A) or (S, A).
        function_class: The linear class, which gives the features φ.
    """
    phi = validate_function_class(mdp, function_class, Linear).basis
    d, nu = mdp.occupancy(mdp.policy(policy, single=True)), mdp.distribution(nu)
    by_step = [_compute_step_coverage(phi, d[h].ravel(), nu[h].ravel()) for h in range(mdp.horizon)]
    return LinearCoverage(*np.transpose(by_step))


def best_covered_policy(mdp: MDP, nu: Any) -> np.ndarray:
    """The best policy that never leaves the support of ν, and so has a finite C_π in every class.

    Args:
        mdp: The MDP.
        nu: The offline distribution ν, of shape (H, S, A) or (S, A).
    """
    covered, q = mdp.distribution(nu) > 0, mdp.rewards.copy()
    values, is_uncovered = np.zeros(mdp.states), np.zeros(mdp.states, bool)
    for h in reversed(range(mdp.horizon)):
        q[h] += mdp.expected(h, values)
        covered[h] &= mdp.expected(h, is_uncovered) == 0
        is_uncovered = ~covered[h].any(-1)
        values = np.where(is_uncovered, 0, q[h].max(-1, initial=-np.inf, where=covered[h]))
    if mdp.start[is_uncovered].any():
        raise InputError("No policy stays within the support of 'nu'.")
    return greedy(np.where(covered, q, q.min() - np.abs(q).max() - 1))


def _maximize_over_members(mdp: MDP, d: np.ndarray, nu: np.ndarray, members: np.ndarray) -> float:
    residuals, cells = mdp.residual(members), (1, 2, 3)
    sizes = np.abs(members).max(cells, keepdims=True) + np.abs(mdp.rewards).max()
    residuals[np.abs(residuals) <= TOLERANCE * sizes] = 0  # Otherwise Q* divides two rounding errors.
    means = (d * residuals).sum(cells)
    means[means <= TOLERANCE * (d * np.abs(residuals)).sum(cells)] = 0
    return float(_divide(means, np.sqrt((nu * residuals**2).sum(cells))).max())


def _compute_step_coverage(phi: np.ndarray, d: np.ndarray, nu: np.ndarray) -> tuple[float, float, float]:
    covered_basis = compute_row_space(phi[nu > 0])
    uncovered = phi - phi @ covered_basis @ covered_basis.T
    uncovered[np.linalg.norm(uncovered, axis=1) <= TOLERANCE] = 0
    root = np.linalg.qr(np.sqrt(nu)[:, None] * phi @ covered_basis).R
    whitened = np.linalg.solve(root.T, (phi @ covered_basis).T).T  # In these coordinates Σ_ν is the identity.

    c1 = (d @ np.linalg.norm(whitened, axis=1)) ** 2
    c2 = np.linalg.eigvalsh(whitened.T * d @ whitened).max(initial=0)
    c3 = np.linalg.norm(d @ whitened) ** 2
    if not (uncovered_mass := d @ np.linalg.norm(uncovered, axis=1)):
        return c1, c2, c3
    # Only the mean of φ matters to C₃, so uncovered directions may cancel.
    return math.inf, math.inf, c3 if np.linalg.norm(d @ uncovered) <= TOLERANCE * uncovered_mass else math.inf


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.where(numerator > 0, np.inf, 0.0), where=denominator > 0)
