"""The proof of Hy-Q's regret bound, term by term (Song et al., 2023, and the lecture)."""

import math
from typing import Any, NamedTuple

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.theory import validation
from hybridrl.theory.mdp import MDP, greedy


class Split(NamedTuple):
    """suboptimality = offline + online − slack. The slack is never negative, and the slides omit it.

    Args:
        suboptimality: V^πᵉ − V^π_f.
        offline: Σ_h E_πᵉ[𝒯f_h+1 − f_h], which coverage bounds.
        online: Σ_h E_π_f[f_h − 𝒯f_h+1], which the Bellman rank bounds.
        slack: Σ_h E_πᵉ[max_a f_h − f_h].
    """

    suboptimality: float
    offline: float
    online: float
    slack: float


def split_suboptimality(mdp: MDP, f: Any, comparator: Any) -> Split:
    """Decompose the suboptimality of the greedy policy of f against any comparator πᵉ.

    Args:
        mdp: The MDP.
        f: An action-value function of shape (H, S, A).
        comparator: The comparator policy πᵉ, in any form that `MDP.policy` accepts.
    """
    f, comparator = mdp.function(f, single=True), mdp.policy(comparator, single=True)
    policy, residual, d = greedy(f), mdp.residual(f), mdp.occupancy(comparator)
    return Split(
        suboptimality=mdp.value(comparator) - mdp.value(policy),
        offline=float((d * residual).sum()),
        online=float((mdp.occupancy(policy) * -residual).sum()),
        slack=float((d * (f.max(-1, keepdims=True) - f)).sum()),
    )


def squared_bellman_error(mdp: MDP, f: Any, nu: Any) -> Any:
    """Σ_h ‖f_h − 𝒯f_h+1‖²_ν_h, for one f or a stack. Unlike a sample loss, it has no variance term.

    Args:
        mdp: The MDP.
        f: An action-value function of shape (H, S, A), or a stack of shape (N, H, S, A).
        nu: The offline distribution ν, of shape (H, S, A) or (S, A).
    """
    errors = (mdp.distribution(nu) * mdp.residual(f) ** 2).sum((-3, -2, -1))
    return errors if errors.ndim else float(errors)


def regret(mdp: MDP, played: Any, comparator: Any) -> np.ndarray:
    """The cumulative regret Σ_τ≤t (V^πᵉ − V^π_τ), for each t.

    Args:
        mdp: The MDP.
        played: The policies that were rolled out, of shape (T, H, S, A), or one policy.
        comparator: The comparator policy πᵉ, in any form that `MDP.policy` accepts.
    """
    return np.cumsum(mdp.value(mdp.policy(comparator, single=True)) - mdp.value(mdp.policies(played)))


class Potential(NamedTuple):
    """The result of `elliptical_potential`.

    Args:
        total: The sum of the vectors' norms.
        bound: The lemma's upper bound on `total`.
    """

    total: float
    bound: float


def elliptical_potential(vectors: Any, ridge: float | None = None) -> Potential:
    """Σ_t ‖x_t‖ in the norm of (λI + Σ_τ<t x_τ x_τᵀ)⁻¹, and its bound √(c·d·T·log(1 + T·B² / (λd))).

    B is the largest ‖x_t‖. The usual constant c = 2 needs λ ≥ B². For any λ it is c = max{2, b / log(1 + b)}
    with b = B² / λ, since u ≤ c · log(1 + u) on [0, b].

    Args:
        vectors: The sequence x_t, of shape (T, d).
        ridge: The regularizer λ > 0. The default is B².
    """
    vectors = validation.validate_shape("vectors", vectors, ("T", "d"))
    rounds, dimension = vectors.shape
    validation.validate_size("The covariance", dimension, dimension)
    max_squared_norm = float((vectors**2).sum(1).max())
    if ridge is not None and not 0 < validation.validate_number("ridge", ridge) < math.inf:
        raise InputError(f"'ridge' must be above 0 and finite, not {ridge!r}.")
    if not max_squared_norm:
        return Potential(0.0, 0.0)
    ridge = max_squared_norm if ridge is None else ridge
    covariance, total, b = ridge * np.eye(dimension), 0.0, max_squared_norm / ridge
    for x in vectors:
        total += math.sqrt(x @ np.linalg.solve(covariance, x))
        covariance += np.outer(x, x)
    c = max(2, b / math.log1p(b))
    return Potential(total, math.sqrt(c * dimension * rounds * math.log1p(rounds * b / dimension)))


def regret_bound(
    rounds: int,
    *,
    transfer: float,
    rank: int,
    horizon: int,
    v_max: float,
    log_size: float,
    delta: float = 0.05,
) -> float:
    """The lecture's (max{C_πᵉ, 1} + √d) · √(V_max² H² T log(|ℱ| / δ)).

    The theorem hides constants and logarithms, so this gives the bound's scaling and not its value.

    Args:
        rounds: The number of iterations T.
        transfer: The comparator's transfer coefficient C_πᵉ.
        rank: The Bellman rank d.
        horizon: The number of steps H in an episode.
        v_max: The upper bound V_max on values.
        log_size: log |ℱ|, the natural logarithm of the size of the class.
        delta: The failure probability δ, in (0, 1].
    """
    if validation.validate_number("delta", delta, 0, 1) == 0:
        raise InputError(f"'delta' must be above 0, not {delta!r}.")
    coverage = max(validation.validate_number("transfer", transfer), 1) + math.sqrt(
        validation.validate_integer("rank", rank, 0)
    )
    confidence = validation.validate_number("log_size", log_size) - math.log(delta)
    scale = validation.validate_number("v_max", v_max) * validation.validate_integer("horizon", horizon)
    return coverage * scale * math.sqrt(validation.validate_integer("rounds", rounds) * confidence)
