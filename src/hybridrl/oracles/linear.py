"""f(s, a) = φ(s)ᵀ θ_a, by ridge regression."""

import numpy as np

from hybridrl.nets.layers import dense
from hybridrl.oracles.oracle import Arrays, Oracle, Regression
from hybridrl.oracles.ridge import solve_heads


class Linear(Oracle):
    name = "linear"
    max_width = 4096  # The solve is cubic in the width.

    def fit(self, regression: Regression, initial_model: Arrays | None, rng: np.random.Generator) -> Arrays:
        # One-hot inputs already span the constant. An intercept would leak values into unseen states.
        is_one_hot = any(leaf.kind == "categorical" for leaf in self.spaces.observation.leaves)
        features = np.pad(regression.inputs, ((0, 0), (0, 1)), constant_values=0 if is_one_hot else 1)
        prior = np.zeros((self.width + 1, self.spaces.action.count))
        heads = solve_heads(features, regression, prior, self.config.ridge)
        return {"weight": heads[:-1], "bias": heads[-1]}

    def predict(self, model: Arrays, inputs: np.ndarray) -> np.ndarray:
        return dense(model, inputs)
