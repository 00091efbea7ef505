"""The action distributions, against exact values."""

import numpy as np
import pytest
from scipy import integrate, special, stats

from hybridrl.nets.distributions import ClippedGaussian, Softmax


def test_a_masked_action_has_no_probability_and_adds_no_divergence():
    masks = np.array([[True, False, True], [False, False, False]])
    first, second = (Softmax.from_outputs(np.log([odds, odds]), masks) for odds in ([1, 4, 3], [1, 9, 1]))
    np.testing.assert_allclose(np.exp(first.log_probabilities), [[0.25, 0, 0.75], [0.125, 0.5, 0.375]])
    assert first.compute_kl(second)[0] == pytest.approx(special.rel_entr([0.25, 0.75], 0.5).sum())


def test_the_gaussian_divergence_equals_its_integral():
    p, q = stats.norm(0.2, 0.3), stats.norm(-0.1, 0.5)
    integral, _ = integrate.quad(lambda x: p.pdf(x) * (p.logpdf(x) - q.logpdf(x)), -5, 5)
    first, second = (
        ClippedGaussian(np.full((1, 2), normal.mean()), np.full((1, 2), normal.std())) for normal in (p, q)
    )
    assert first.compute_kl(second) == pytest.approx([2 * integral])


def test_quadrature_points_are_clipped_to_the_action_bounds():
    distribution = ClippedGaussian(np.array([[1.25, 0.0]]), np.array([[0.5, 0.5]]))
    actions, weights = distribution.get_quadrature(np.ones((1, 2)))
    assert (actions.tolist(), weights) == ([[[1, 0.5]], [[0.75, -0.5]]], 0.5)
    assert distribution.compute_bound_violation() == [0.25**2]
