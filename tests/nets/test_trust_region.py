"""The trust-region step, against exact values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hybridrl.nets.distributions import Softmax
from hybridrl.nets.trust_region import take_natural_gradient_step

pytestmark = pytest.mark.slow

# One compilation is faster than the many of eager execution.
take_step = jax.jit(take_natural_gradient_step, static_argnums=(0, 1))

FISHER = np.array([[4.0, 1.0, 0.0], [1.0, 3.0, 1.0], [0.0, 1.0, 2.0]])
GRADIENT = np.array([1.0, -2.0, 0.5])


def compute_quadratic_kl(params):
    return params @ FISHER @ params / 2


def test_the_step_follows_the_natural_gradient_as_far_as_the_damped_curvature_allows():
    damped = FISHER + 0.1 * np.eye(3)
    direction = np.linalg.solve(damped, GRADIENT)
    step = take_step(lambda w: w @ GRADIENT, compute_quadratic_kl, jnp.zeros(3), 0.02, 0.1)
    np.testing.assert_allclose(step, direction * np.sqrt(0.04 / (direction @ damped @ direction)), rtol=1e-4)


@pytest.mark.parametrize(
    ("objective", "divergence", "expected"),
    [
        # The full step is 1. The divergences at 1, ½ and ¼ are 10.5, 0.75 and 0.07.
        (lambda w: w, lambda w: w**2 / 2 + 10 * w**4, 0.25),
        # The improvements at 1 and ½ are −0.5 and 0.125.
        (lambda w: w - 1.5 * w**2, lambda w: w**2 / 2, 0.5),
        (lambda w: 0 * w, lambda w: w**2 / 2, 0),
    ],
    ids=["kl too large", "no improvement", "no gradient"],
)
def test_the_line_search_halves_a_step_until_it_improves_within_the_trust_region(
    objective, divergence, expected
):
    assert take_step(objective, divergence, jnp.float32(0), 0.5, 1e-6) == pytest.approx(expected, abs=1e-5)


def test_on_a_table_of_logits_the_natural_gradient_is_the_softmax_update():
    logits, values = jnp.array([[2.0, 0.0, -1.0]]), np.array([0.0, 1.0, 3.0])
    old = Softmax.from_outputs(logits, None)

    def compute_objective(new):
        return jnp.exp(Softmax.from_outputs(new, None).log_probabilities[0]) @ values

    new = take_step(
        compute_objective, lambda new: old.compute_kl(Softmax.from_outputs(new, None))[0], logits, 0.01, 1e-4
    )
    change = (new - logits)[0]
    np.testing.assert_allclose((change - change[0]) / (change[1] - change[0]), values, atol=0.02)
