"""A lower confidence bound on each cell of a table, in place of its mean."""

from dataclasses import dataclass

import numpy as np

from hybridrl.oracles.oracle import Arrays, Regression
from hybridrl.oracles.tabular import Cells, Tabular

_TIE_BREAK = 1e-6


@dataclass(frozen=True)
class Pessimistic(Tabular):
    """mean − β (σ / √n + 1 / n), Bernstein's bound for targets in [0, 1]. Its models are plain tables."""

    penalty: float  # β

    def fit(self, regression: Regression, initial_model: Arrays | None, rng: np.random.Generator) -> Arrays:
        cells = Cells.from_rows(regression.inputs, regression.actions, self.spaces.action.count)
        # Normalized to sum to 1 in each cell.
        weights = regression.weights / cells.sum_by_cell(regression.weights).take(cells.flat_indices)
        mean = cells.sum_by_cell(weights * regression.targets)
        variance = cells.sum_by_cell(weights * (regression.targets - mean.take(cells.flat_indices)) ** 2)
        inverse_count = cells.sum_by_cell(weights**2)  # 1 / the effective sample size.
        width = self.penalty * (np.sqrt(variance * inverse_count) + inverse_count)
        # Where every bound is 0, the means still rank the actions, and an untried action is last.
        return {"states": cells.states, "table": np.maximum(mean - width, _TIE_BREAK * mean)}
