"""Hy-Q's two assumptions, measured: low Bellman rank and Bellman completeness."""

import math

import numpy as np

from hybridrl.theory import validation
from hybridrl.theory.classes import Finite, FunctionClass, Linear, Tabular, validate_function_class
from hybridrl.theory.mdp import MDP, greedy
from hybridrl.theory.validation import TOLERANCE

_DIRECTION_COUNT = 1024


def bellman_error_matrices(mdp: MDP, function_class: Finite, kind: str = "Q") -> np.ndarray:
    """The signed average Bellman error of each member f under the roll-in of each g, indexed [h, g, f].

        Q-type:  E[f_h(s, a) − 𝒯f_h+1(s, a)]  with  s ~ d_h^π_g  and  a ~ π_g
        V-type:  the same with  a ~ π_f

    Jiang et al., "Contextual Decision Processes with Low Bellman Rank are PAC-Learnable" (2017), and Du et
    al., "Bilinear Classes" (2021).

    Args:
        mdp: The MDP.
        function_class: The finite class ℱ.
        kind: The type of Bellman error: "Q" or "V".
    """
    members = validate_function_class(mdp, function_class, Finite).members
    validation.validate_size("The matrices", mdp.horizon, len(members), len(members))
    policies = greedy(members)
    roll_ins, errors = mdp.occupancy(policies), -mdp.residual(members)
    if validation.validate_option("kind", kind, "Q", "V") == "V":
        return np.einsum("ghs,fhs->hgf", roll_ins.sum(-1), (policies * errors).sum(-1))
    return np.einsum("ghsa,fhsa->hgf", roll_ins, errors)


def bellman_rank(mdp: MDP, function_class: Finite, kind: str = "Q") -> int:
    """The largest rank of any step's matrix: the least d for which each entry is ⟨X_h(g), W_h(f)⟩ in ℝ^d.

    Args:
        mdp: The MDP.
        function_class: The finite class ℱ.
        kind: The type of Bellman error: "Q" or "V".
    """
    matrices = bellman_error_matrices(mdp, function_class, kind)
    rounding = TOLERANCE * (np.abs(function_class.members).max() + np.abs(mdp.rewards).max())
    return int(np.linalg.matrix_rank(matrices, tol=rounding).max())


def inherent_bellman_error(mdp: MDP, function_class: FunctionClass, over: Finite | None = None) -> float:
    """max_h max_f∈ℱ min_g∈ℱ_h ‖g − 𝒯f_h+1‖_∞, which is 0 exactly when ℱ is Bellman complete.

    Munos and Szepesvári (2008), in the sup norm of Zanette et al. (2020). In a linear class θ is unbounded,
    so any error that grows with it is ∞.

    Args:
        mdp: The MDP.
        function_class: The class ℱ: `Tabular()`, a `Linear` or a `Finite`.
        over: A finite class for f to range over, in place of ℱ.
    """
    validate_function_class(mdp, function_class, Tabular, Linear, Finite)
    if isinstance(function_class, Tabular):
        return 0.0
    if over is not None or isinstance(function_class, Finite):
        backups = mdp.backup(
            validate_function_class(mdp, function_class if over is None else over, Finite).members
        )
    elif _spans_next_values(mdp, function_class):
        backups = mdp.rewards[None]
    else:
        return math.inf
    return max(
        _compute_max_distance(np.unique(backups[:, h], axis=0), function_class, h) for h in range(mdp.horizon)
    )


def is_complete(mdp: MDP, linear: Linear) -> bool:
    return linear.spans(mdp.rewards) and _spans_next_values(mdp, linear)


def _spans_next_values(mdp: MDP, linear: Linear) -> bool:
    """Whether E_s′ max_a′ φ(s′, a′)ᵀθ is in the class for every θ.

    In a linear MDP that always holds. Otherwise it is tested in a fixed set of random directions θ.
    """
    steps = range(mdp.horizon - 1)
    if all(linear.spans(np.moveaxis(mdp.transitions[h], -1, 0)) for h in steps):
        return True
    directions = np.random.default_rng(0).standard_normal((_DIRECTION_COUNT, linear.basis.shape[1]))
    best = [(linear.basis @ theta).reshape(mdp.shape[1:]).max(-1) for theta in directions]
    return all(linear.spans(mdp.expected(h, block)) for h in steps for block in np.split(np.array(best), 16))


def _compute_max_distance(tables: np.ndarray, function_class: Linear | Finite, h: int) -> float:
    """max over the tables y of min_g∈ℱ_h ‖g − y‖_∞."""
    if isinstance(function_class, Finite):
        members, _ = function_class.at_step(h)
        return max(float(np.abs(members - table).max((1, 2)).min()) for table in tables)
    return max(
        0.0 if function_class.spans(y) else _compute_chebyshev_distance(function_class.basis, y.ravel())
        for y in tables
    )


def _compute_chebyshev_distance(basis: np.ndarray, y: np.ndarray) -> float:
    """min t over (θ, t), subject to ±(basis · θ − y) ≤ t."""
    from scipy.optimize import linprog

    scale, ones = np.abs(y).max(), np.ones((len(y), 1))
    constraints, limits = np.block([[basis, -ones], [-basis, -ones]]), np.concatenate([y, -y]) / scale
    cost = np.append(np.zeros(basis.shape[1]), 1)
    return float(scale * linprog(cost, constraints, limits, bounds=(None, None)).fun)
