"""One natural-gradient step inside a KL trust region (Schulman et al., 2015)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg

from hybridrl.nets.layers import Array

_CONJUGATE_GRADIENT_STEPS = 10
_MAX_BACKTRACKS = 10


def take_natural_gradient_step(
    objective: Callable[[Any], Array],
    kl_divergence: Callable[[Any], Array],
    params: Any,
    max_kl: float,
    damping: float,
) -> Any:
    """Return parameters that increase `objective` within the trust region, or `params` if none are found.

    The direction is (F + damping · I)⁻¹ ∇objective. The step starts at the length for which the quadratic
    approximation of the KL equals `max_kl`, and a backtracking line search halves it.

    Args:
        objective: The function of the parameters to maximize.
        kl_divergence: The KL from the policy of `params`. Its Hessian at `params` is the Fisher matrix F.
        params: The current parameters, as a pytree.
        max_kl: The size of the trust region.
        damping: Added to the diagonal of F.
    """
    start, unravel = ravel_pytree(params)
    value, gradient = jax.value_and_grad(lambda flat: objective(unravel(flat)))(start)
    _, fisher_product = jax.linearize(jax.grad(lambda flat: kl_divergence(unravel(flat))), start)
    direction, _ = cg(
        lambda vector: fisher_product(vector) + damping * vector, gradient, maxiter=_CONJUGATE_GRADIENT_STEPS
    )
    full_step = direction * jnp.sqrt(2 * max_kl / (direction @ gradient))

    def is_rejected(backtracks: Array) -> Array:
        candidate = unravel(start + full_step / 2**backtracks)
        return (backtracks < _MAX_BACKTRACKS) & ~(
            (objective(candidate) > value) & (kl_divergence(candidate) <= max_kl)
        )

    backtracks = jax.lax.while_loop(is_rejected, lambda count: count + 1, 0)
    return unravel(jnp.where(backtracks < _MAX_BACKTRACKS, start + full_step / 2**backtracks, start))
