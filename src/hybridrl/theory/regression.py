"""A function class as one of the library's least-squares oracles."""

from dataclasses import dataclass

import numpy as np

from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import WeightedRows
from hybridrl.nets.features import Features
from hybridrl.oracles import tabular
from hybridrl.oracles.oracle import Arrays, Oracle, OracleConfig, Regression
from hybridrl.oracles.policy import QFunction
from hybridrl.theory.classes import Linear, Tabular, validate_function_class
from hybridrl.theory.mdp import MDP

_RIDGE = 1e-6  # In units of one transition. It selects the minimum-norm θ among the minimizers.


@dataclass(frozen=True)
class LinearOracle(tabular.Tabular):
    """φᵀθ − β ‖φ‖_Λ⁻¹, with Λ = λI + Σ φφᵀ and θ = Λ⁻¹ Σ φ·y. With β = 0 that is least squares."""

    phi: np.ndarray  # (S, A, d), with norm at most 1.
    penalty: float  # β

    def fit(self, rows: Regression, start: Arrays | None, rng: np.random.Generator) -> Arrays:
        states, actions, dimension = self.phi.shape
        phi, cells = self.phi.reshape(-1, dimension), rows.inputs * actions + rows.actions
        weights = rows.weights * len(cells)
        counts, sums = (
            np.bincount(cells, cell_weights, len(phi)) for cell_weights in (weights, weights * rows.targets)
        )
        covariance = (1 if self.penalty else _RIDGE) * np.eye(dimension) + phi.T * counts @ phi
        values = phi @ np.linalg.solve(covariance, sums @ phi)
        if self.penalty:
            widths = np.sqrt((phi * np.linalg.solve(covariance, phi.T).T).sum(1))
            values = np.maximum(values - self.penalty * widths, 0)
        return {"states": np.arange(states), "table": values.reshape(states, actions)}

    def fit_step(
        self, parts: list[WeightedRows], next_function: QFunction | None, rng: np.random.Generator
    ) -> tuple[QFunction, dict[str, float]]:
        """Regress r + max f_h+1(s′, ·) without the clipping and shifting of Hy-Q's `fit_step`.

        Clipping would prevent extrapolation beyond the offline dataset, and a shift may leave the span of the
        features. No Bellman errors are measured.
        """
        rows = Transitions.concatenate([part.transitions for part in parts])
        weights = np.concatenate([np.full(len(part.transitions), part.weight) for part in parts])
        targets = rows.rewards.astype(np.float64)
        if next_function is not None:
            targets += ~rows.terminations * next_function.values(self, rows.next_observations[""]).max(1)
        low, scale = 0.0, 1.0
        if (
            self.penalty
        ):  # Pessimism needs a lower bound and a scale. A linear MDP's features span the constants.
            low = 0.0 if targets.min() >= 0 else float(targets.min() - np.abs(rows.rewards).max())
            scale = float(targets.max() - low) or 1
        regression = Regression(rows.observations[""], rows.actions, (targets - low) / scale, weights)
        return QFunction(self.fit(regression, None, rng), low, low + scale), {}


def create_oracle(mdp: MDP, function_class: Tabular | Linear, penalty: float = 0) -> Oracle:
    """Return the regression oracle of `function_class`. `penalty` applies only to a linear class."""
    common = (mdp.spaces, Features({}, {}), OracleConfig())
    if isinstance(validate_function_class(mdp, function_class, Tabular, Linear), Tabular):
        return tabular.Tabular(*common)
    assert isinstance(function_class, Linear)
    phi = function_class.basis / np.linalg.norm(function_class.basis, axis=1).max()
    return LinearOracle(*common, phi.reshape(mdp.states, mdp.actions, -1), penalty)
