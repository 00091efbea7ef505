"""f(s, a) = softmax(W s + b)ᵀ T_a: a soft assignment to latent states, then a table (Song et al., 2023).

The loss has poor local minima. Where the offline actions identify the state, merging two states barely
raises the loss but makes the greedy policy wrong. So the encoder is initialized by clustering the
observations, which separates distinct states however rare they are. L-BFGS then refines it, and the table is
solved in closed form at each evaluation of the loss.
"""

from itertools import pairwise, starmap

import numpy as np

from hybridrl.oracles.oracle import Arrays, Oracle, Regression
from hybridrl.oracles.ridge import solve_heads

_LLOYD_ITERATIONS = 4
_VARIANCE_MULTIPLIER = 3.0  # Widens the Gaussians, so that gradients cross the cluster boundaries.
_MAX_EVALUATIONS = 8  # Of the loss, by L-BFGS. Further ones mostly fit noise.
_TOLERANCE = 1e-3  # Refinement stops at an improvement below this fraction of the targets' variance.
_TABLE_RIDGE = 1.0  # Measured in rows.
_PSEUDOCOUNT = 1e-3  # Measured in rows. The mean of a cell with much less weight tends to 0.
_MIN_LOGIT = -30.0  # Lower logits produce denormal numbers, which are slow.


class Latent(Oracle):
    name = "latent"

    def fit(self, regression: Regression, initial_model: Arrays | None, rng: np.random.Generator) -> Arrays:
        from scipy.optimize import minimize  # Slow to import, and acting does not need it.

        input_mean = regression.inputs.mean(0)
        inputs = regression.inputs - input_mean
        initial_encoder = _cluster_inputs(inputs, self.config.latent_states, rng)
        by_action = regression.group_rows_by_action(self.spaces.action.count)
        order, counts = np.concatenate(by_action), list(map(len, by_action))
        regression = Regression(
            *(column.take(order, axis=0) for column in regression._replace(inputs=inputs))
        )
        inputs, action_slices = regression.inputs, list(starmap(slice, pairwise(np.cumsum([0, *counts]))))
        prior = _compute_cell_means(_compute_memberships(initial_encoder, inputs), regression, action_slices)
        variance = regression.compute_target_moments()[1] ** 2

        def solve_table(flat_encoder: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            encoder = flat_encoder.reshape(initial_encoder.shape).astype(np.float32)
            memberships = _compute_memberships(encoder, inputs)
            return (
                encoder,
                memberships,
                solve_heads(memberships.T, regression, prior, _TABLE_RIDGE, action_slices),
            )

        def compute_loss_and_gradient(flat_encoder: np.ndarray) -> tuple[float, np.ndarray]:
            _, memberships, table = solve_table(flat_encoder)
            entries = table.astype(np.float32).repeat(counts, axis=1)
            predictions = np.einsum("ij,ij->j", memberships, entries)
            errors = predictions - regression.targets
            loss = regression.weights @ errors**2 + _TABLE_RIDGE / len(inputs) * ((table - prior) ** 2).sum()
            # The table is optimal for this encoder, so its derivative adds nothing to the gradient.
            logit_gradients = np.subtract(entries, predictions, out=entries)
            logit_gradients *= memberships
            loss_gradients = (2 * regression.weights * errors).astype(np.float32)
            gradient = np.column_stack(
                [
                    np.multiply(logit_gradients, loss_gradients, out=logit_gradients) @ inputs,
                    logit_gradients.sum(1),
                ]
            )
            return loss / variance, gradient.ravel().astype(np.float64) / variance

        options = {"maxfun": _MAX_EVALUATIONS, "ftol": _TOLERANCE}
        result = minimize(
            compute_loss_and_gradient, initial_encoder.ravel(), jac=True, method="L-BFGS-B", options=options
        )
        encoder, _, table = solve_table(result.x)
        encoder[:, -1] -= encoder[:, :-1] @ input_mean
        return {"encoder": encoder, "table": table.astype(np.float32)}

    def predict(self, model: Arrays, inputs: np.ndarray) -> np.ndarray:
        return _compute_memberships(model["encoder"], inputs).T @ model["table"]


def _compute_cell_means(
    memberships: np.ndarray, regression: Regression, action_slices: list[slice]
) -> np.ndarray:
    """Unlike the least-squares table, these stay in the targets' range where latent states overlap."""
    weights = np.column_stack([regression.weights * regression.targets, regression.weights])
    by_action = [memberships[:, action_slice] @ weights[action_slice] for action_slice in action_slices]
    sums, weight_sums = np.stack(by_action).T
    return sums / (weight_sums + _PSEUDOCOUNT / len(weights))


def _compute_logits(encoder: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return (latent states, rows): NumPy reduces a short first axis much faster than a short last one."""
    logits = encoder[:, :-1] @ inputs.T
    logits += encoder[:, -1:]
    return logits


def _compute_memberships(encoder: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    logits = _compute_logits(encoder, inputs)
    logits -= logits.max(0)
    probabilities = np.exp(np.maximum(logits, _MIN_LOGIT))
    probabilities /= probabilities.sum(0)
    return probabilities


def _cluster_inputs(inputs: np.ndarray, cluster_count: int, rng: np.random.Generator) -> np.ndarray:
    """Run k-means, and return the encoder whose softmax is the posterior of equal isotropic Gaussians."""
    norms = np.einsum("ij,ij->i", inputs, inputs)
    # Farthest-point initialization finds a separate cluster of any size. Random seeds miss small ones.
    seeds, distances = [rng.integers(len(inputs))], np.inf
    for _ in range(cluster_count - 1):
        distances = np.minimum(distances, norms - 2 * (inputs @ inputs[seeds[-1]]) + norms[seeds[-1]])
        seeds.append(distances.argmax())
    centroids = inputs[np.unique(seeds)]
    for _ in range(_LLOYD_ITERATIONS):
        logits = _compute_logits(_create_centroid_encoder(centroids), inputs)
        members = (logits == logits.max(0)).astype(np.float32)
        members = members[members.any(1)]
        centroids = members @ inputs / members.sum(1, keepdims=True)
    within_variance = (norms - 2 * logits.max(0)).mean()
    variance = _VARIANCE_MULTIPLIER * max(within_variance, 1e-2 * norms.mean(), 1e-6) / inputs.shape[1]
    return _create_centroid_encoder(centroids) / variance


def _create_centroid_encoder(centroids: np.ndarray) -> np.ndarray:
    return np.column_stack([centroids, -0.5 * (centroids**2).sum(1)])
