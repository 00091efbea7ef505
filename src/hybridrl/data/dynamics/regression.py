"""Kernel ridge regression with exact leave-one-segment-out errors, and a measure of an input's novelty."""

from typing import NamedTuple

import numpy as np

from hybridrl.data.dynamics.samples import compute_squared_distances

_LINEAR_RIDGES = (1e-7, 3e-1)
_RADIAL_RIDGES = (1e-5, 1e-2)  # The last ridge that is used gives the novelty.
_SQUARED_LENGTH_SCALE = 4.0  # Inputs are scaled to a mean squared norm of 1.


class Prediction(NamedTuple):
    outputs: np.ndarray
    novelty: np.ndarray  # The predictive variance of a Gaussian process, for each row.


class KernelRegression:
    """A fitted model. `held_out` is its prediction for each row, without the rows of that row's segment.

    Each output takes the best of several ridges, with a linear kernel alone or plus a radial one.

    Args:
        inputs: (N, features).
        outputs: (N, outputs).
        segment_ids: (N,), ascending.
        min_scales: The least standard deviation by which each input is divided.
        is_linear: Whether to omit the radial kernel, whose cost is cubic in N.
    """

    def __init__(
        self,
        inputs: np.ndarray,
        outputs: np.ndarray,
        segment_ids: np.ndarray,
        min_scales: np.ndarray,
        is_linear: bool = False,
    ):
        deviations = inputs.std(axis=0)
        varying_count = max(1, (deviations > min_scales).sum())
        self._center, self._scales = (
            inputs.mean(axis=0),
            np.maximum(deviations, min_scales) * np.sqrt(varying_count),
        )
        self._inputs, self._offset = (inputs - self._center) / self._scales, np.median(outputs, axis=0)
        features, targets = _append_ones(self._inputs), outputs - self._offset
        # A linear fit is solved in the space of the features, where its cost is linear in N.
        basis, values, directions = np.linalg.svd(features, full_matrices=False)
        shrinkages = [values**2 / (values**2 + ridge) for ridge in _LINEAR_RIDGES]
        weights = [
            (targets - (basis * shrinkage) @ (basis.T @ targets)) / ridge
            for shrinkage, ridge in zip(shrinkages, _LINEAR_RIDGES, strict=True)
        ]
        self._directions, self._shrinkage, precisions = directions, shrinkages[-1], []
        if not is_linear:
            kernel = features @ features.T + self._compute_radial_kernel(self._inputs)
            precisions = [np.linalg.inv(kernel + ridge * np.eye(len(kernel))) for ridge in _RADIAL_RIDGES]
        self._precision = precisions[-1] if precisions else None
        dual_weights = np.array(weights + [precision @ targets for precision in precisions])
        errors, novelty, lengths = (
            np.empty_like(dual_weights),
            np.empty(len(inputs)),
            np.bincount(segment_ids)[segment_ids],
        )
        for length in set(lengths.tolist()):  # The blocks of equal length are inverted in one batch.
            rows = np.flatnonzero(lengths == length).reshape(-1, length)
            blocks = [
                (np.eye(length) - (basis[rows] * shrinkage) @ basis[rows].mT) / ridge
                for shrinkage, ridge in zip(shrinkages, _LINEAR_RIDGES, strict=True)
            ]
            covariances = np.linalg.inv(
                blocks + [precision[rows[:, :, None], rows[:, None, :]] for precision in precisions]
            )
            errors[:, rows] = covariances @ dual_weights[:, rows]
            novelty[rows] = (
                np.diagonal(covariances[-1], 0, 1, 2) - (_LINEAR_RIDGES if is_linear else _RADIAL_RIDGES)[-1]
            )
        best, columns = np.abs(errors).mean(axis=1).argmin(axis=0), np.arange(outputs.shape[1])
        self._linear_weights = features.T @ dual_weights[best, :, columns].T
        self._radial_weights = dual_weights[best, :, columns].T * (best >= len(_LINEAR_RIDGES))
        self.held_out = Prediction(outputs - errors[best, :, columns].T, novelty)

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        inputs = (inputs - self._center) / self._scales
        outputs = self._offset + inputs @ self._linear_weights[:-1] + self._linear_weights[-1]
        if self._radial_weights.any():
            outputs += self._compute_radial_kernel(inputs) @ self._radial_weights
        return outputs

    def compute_novelty(self, inputs: np.ndarray) -> np.ndarray:
        inputs = (inputs - self._center) / self._scales
        squared_norms = np.square(inputs).sum(axis=1) + 1
        if self._precision is None:
            return squared_norms - np.square(_append_ones(inputs) @ self._directions.T) @ self._shrinkage
        kernel = inputs @ self._inputs.T + 1 + self._compute_radial_kernel(inputs)
        return squared_norms + 1 - np.einsum("ij,ij->i", kernel @ self._precision, kernel)

    def _compute_radial_kernel(self, inputs: np.ndarray) -> np.ndarray:
        return np.exp(compute_squared_distances(inputs, self._inputs) * (-1 / _SQUARED_LENGTH_SCALE))


def _append_ones(inputs: np.ndarray) -> np.ndarray:
    return np.column_stack([inputs, np.ones(len(inputs))])
