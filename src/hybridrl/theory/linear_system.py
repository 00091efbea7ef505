"""The linear-quadratic control problem, solved exactly. A policy is gains K_h, which take u = K_h x."""

import functools
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from hybridrl.core.errors import InputError, RunError
from hybridrl.core.spaces import EnvSpaces
from hybridrl.data.dataset import Dataset
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.theory import datasets, validation
from hybridrl.theory.mdp import MAX_REWARD
from hybridrl.theory.validation import TOLERANCE, Seed


class LinearSystem:
    """x′ = Ax + Bu + N(0, noise² I) from x_0 ~ N(0, I). A step costs xᵀQx + uᵀRu.

    Args:
        a: The state matrix A, of shape (n, n).
        b: The control matrix B, of shape (n, m).
        horizon: The number of steps H in an episode.
        q: The state cost Q, symmetric positive semidefinite of shape (n, n). The default is I.
        r: The control cost R, symmetric positive definite of shape (m, m). The default is I.
        noise: The standard deviation of the process noise.
    """

    def __init__(self, a: Any, b: Any, horizon: int, *, q: Any = None, r: Any = None, noise: float = 0.1):
        self.b = validation.validate_shape("b", b, ("n", "m"))
        self.states, self.controls = self.b.shape
        self.a = validation.validate_shape("a", a, (self.states, self.states))
        self.q, self.r = (
            _validate_cost_matrix("q", q, self.states, -TOLERANCE),
            _validate_cost_matrix("r", r, self.controls, TOLERANCE),
        )
        self.horizon, self.noise = (
            validation.validate_integer("horizon", horizon),
            validation.validate_number("noise", noise, 0, 1e9),
        )
        validation.validate_size("The gains", self.horizon, self.b.size)

    def optimal_gains(self) -> np.ndarray:
        """The solution K_h of the Riccati recursion, of shape (H, m, n)."""
        return solve_riccati(self.a, self.b, self.q, self.r, self.horizon)

    def cost(self, gains: Any) -> float:
        """The expected cost Σ_h tr((Q + K_hᵀ R K_h) Σ_h), where Σ_h is the covariance of x_h.

        Args:
            gains: The gains K_h, of shape (H, m, n).
        """
        covariance, total = np.eye(self.states), 0.0
        for gain in validation.validate_shape("gains", gains, (self.horizon, self.controls, self.states)):
            total += float(np.trace((self.q + gain.T @ self.r @ gain) @ covariance))
            closed_loop = self.a + self.b @ gain
            covariance = closed_loop @ covariance @ closed_loop.T + self.noise**2 * np.eye(self.states)
        return total

    def sample_log(self, tuples: int, *, excitation: float = 1, seed: Seed = 0) -> Dataset:
        """Sample an offline dataset of independent transitions, with x ~ N(0, I) and u ~ N(0, excitation² I).

        Args:
            tuples: The number of transitions.
            excitation: The standard deviation of the controls.
            seed: An integer seed or a NumPy generator.
        """
        rng = validation.create_rng(seed)
        datasets.validate_transition_count(validation.validate_integer("tuples", tuples))
        validation.validate_size("The dataset", tuples, self.states + self.controls)
        controls = validation.validate_number("excitation", excitation, 0, 1e9) * rng.standard_normal(
            (tuples, self.controls)
        )
        return datasets.query_model(
            self, np.zeros(tuples, np.int64), self.sample_starts(tuples, rng), controls, rng
        )

    def sample(
        self, h: Any, states: np.ndarray, actions: np.ndarray, seed: Seed
    ) -> tuple[np.ndarray, np.ndarray]:
        """The generative model: return the negated cost and the next state for each row.

        Args:
            h: The step. It is unused, since the system is stationary.
            states: The states x, of shape (N, n).
            actions: The controls u, of shape (N, m).
            seed: An integer seed or a NumPy generator.
        """
        costs = (states @ self.q * states).sum(1) + (actions @ self.r * actions).sum(1)
        if not (costs < MAX_REWARD).all():
            raise RunError(
                "The system diverged under the learned gains. Use a larger 'log' or a shorter 'horizon'."
            )
        noise = self.noise * validation.create_rng(seed).standard_normal(states.shape)
        return -costs, states @ self.a.T + actions @ self.b.T + noise

    def sample_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample initial states x_0, of shape (count, n).

        Args:
            count: The number of states.
            rng: The NumPy generator to sample with.
        """
        return rng.standard_normal((count, self.states))

    @functools.cached_property
    def spaces(self) -> EnvSpaces:
        """The observation and action spaces, both unbounded."""
        return describe_spaces(*(Box(-np.inf, np.inf, (size,), np.float64) for size in self.b.shape))


def solve_riccati(a: np.ndarray, b: np.ndarray, q: np.ndarray, r: np.ndarray, horizon: int) -> np.ndarray:
    """From P_H = 0:  K_h = −(R + BᵀPB)⁻¹ BᵀPA  and  P_h = Q + AᵀP(A + BK_h), where P is P_h+1."""
    gains, p = np.zeros((horizon, *b.T.shape)), np.zeros_like(q)
    for h in reversed(range(horizon)):
        gains[h] = -np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a)
        closed_loop = a + b @ gains[h]
        p = q + gains[h].T @ r @ gains[h] + closed_loop.T @ p @ closed_loop  # This form stays symmetric.
        if np.abs(p).max() > MAX_REWARD:
            raise RunError("The model's cost diverges: it is unstable where its controls have no effect.")
    return gains


def _validate_cost_matrix(name: str, matrix: Any, size: int, min_eigenvalue_ratio: float) -> np.ndarray:
    matrix = np.eye(size) if matrix is None else validation.validate_shape(name, matrix, (size, size))
    eigenvalues = np.linalg.eigvalsh(matrix)
    is_positive = eigenvalues.min() >= min_eigenvalue_ratio * np.abs(eigenvalues).max() and (
        min_eigenvalue_ratio < 0 or eigenvalues.any()
    )
    if not (np.allclose(matrix, matrix.T) and is_positive):
        kind = "definite" if min_eigenvalue_ratio > 0 else "semidefinite"
        raise InputError(f"'{name}' must be symmetric and positive {kind}.")
    return matrix
