"""The held-out predictions of the kernel regression equal those of a refit without the segment."""

import numpy as np
import pytest

from hybridrl.data.dynamics import regression


@pytest.mark.parametrize("is_linear", [True, False])
def test_held_out_predictions_are_exact(is_linear, monkeypatch):
    monkeypatch.setattr(regression, "_LINEAR_RIDGES", (0.3,))
    monkeypatch.setattr(regression, "_RADIAL_RIDGES", (0.01,))
    inputs = np.random.default_rng(0).normal(size=(60, 2))
    outputs, segment_ids = np.sin(2 * inputs[:, :1]), np.repeat(np.arange(12), [4, 6] * 6)
    model = regression.KernelRegression(inputs, outputs, segment_ids, np.zeros(2), is_linear)

    scaled = (inputs - inputs.mean(axis=0)) / inputs.std(axis=0) / np.sqrt(2)
    kernel = (
        scaled @ scaled.T + 1 + (not is_linear) * np.exp(-np.square(scaled[:, None] - scaled).sum(axis=2) / 4)
    )
    ridge, offset, is_kept = 0.3 if is_linear else 0.01, np.median(outputs), segment_ids != 3
    cross = kernel[~is_kept][:, is_kept]
    weights = np.linalg.solve(kernel[is_kept][:, is_kept] + ridge * np.eye(is_kept.sum()), cross.T).T
    np.testing.assert_allclose(
        model.held_out.outputs[~is_kept], offset + weights @ (outputs[is_kept] - offset)
    )
    np.testing.assert_allclose(
        model.held_out.novelty[~is_kept], np.diag(kernel)[~is_kept] - (weights * cross).sum(axis=1)
    )
    variances = np.diag(kernel - kernel @ np.linalg.solve(kernel + ridge * np.eye(60), kernel))
    np.testing.assert_allclose(model.compute_novelty(inputs), variances, atol=1e-9)
