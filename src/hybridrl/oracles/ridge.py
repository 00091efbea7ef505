"""The closed-form ridge regression that the linear, latent and mlp oracles use for their last layer."""

from collections.abc import Sequence

import numpy as np

from hybridrl.oracles.oracle import Regression


def solve_heads(
    features: np.ndarray,
    regression: Regression,
    prior: np.ndarray,
    ridge: float,
    action_slices: list[slice] | None = None,
) -> np.ndarray:
    """Return the (width, actions) coefficients with the least weighted squared error for each action.

    Args:
        features: (rows, width), used in place of `regression.inputs`.
        regression: The actions, targets and weights.
        prior: (width, actions), the center of the L2 penalty.
        ridge: The strength of the penalty, measured in rows of average weight.
        action_slices: For rows that are sorted by action, the slice of each action. It avoids a copy.
    """
    heads = prior.astype(np.float64)
    penalty = np.eye(len(prior)) * ridge / len(features)
    indices_by_action: Sequence[slice | np.ndarray] = action_slices or regression.group_rows_by_action(
        prior.shape[1]
    )
    for action, indices in enumerate(indices_by_action):
        sqrt_weights = np.sqrt(regression.weights[indices], dtype=np.float64)
        if len(sqrt_weights):
            # So that the Gram matrix is a symmetric product.
            weighted_features = features[indices] * sqrt_weights[:, None]
            residuals = regression.targets[indices] * sqrt_weights - weighted_features @ heads[:, action]
            heads[:, action] += np.linalg.solve(
                weighted_features.T @ weighted_features + penalty, residuals @ weighted_features
            )
    return heads
