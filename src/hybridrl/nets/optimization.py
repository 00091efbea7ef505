"""The gradient step that every learner uses, and an AdamW loop over a stack of minibatches."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from hybridrl.nets.compilation import CachedJitFunction
from hybridrl.nets.layers import Array

type LossWithAux = Callable[..., tuple[Array, Any]]


def apply_gradient_step(
    optimizer: optax.GradientTransformation,
    loss: LossWithAux,
    params: Any,
    optimizer_state: Any,
    *inputs: Any,
) -> tuple[Any, Any, Any]:
    """Take one optimizer step on `loss`, inside a compiled function.

    Args:
        optimizer: The Optax optimizer.
        loss: `loss(params, *inputs)` returns the scalar to minimize and an auxiliary output.
        params: The pytree to differentiate and update.
        optimizer_state: The state of `optimizer`.
        *inputs: The other arguments of `loss`.

    Returns:
        The new parameters, the new optimizer state and the auxiliary output.
    """
    gradients, auxiliary = jax.grad(loss, has_aux=True)(params, *inputs)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
    return optax.apply_updates(params, updates), optimizer_state, auxiliary


@CachedJitFunction
def minimize_loss(
    loss: LossWithAux, params: Any, minibatches: Any, learning_rates: Array, weight_decay: float
) -> tuple[Any, Any]:
    """Take one AdamW step for each minibatch, starting from a new optimizer state.

    Args:
        loss: A hashable function. `loss(params, minibatch)` returns a scalar and an auxiliary output.
        params: The initial parameters.
        minibatches: A pytree of arrays whose first axis is the step.
        learning_rates: The learning rate of each step.
        weight_decay: AdamW's decoupled weight decay. 0 gives Adam.

    Returns:
        The final parameters, and the auxiliary outputs stacked by step.
    """
    optimizer = optax.adamw(lambda step: learning_rates[step], weight_decay=weight_decay)

    def run_step(carry: Any, minibatch: Any) -> tuple[Any, Any]:
        params, optimizer_state, auxiliary = apply_gradient_step(optimizer, loss, *carry, minibatch)
        return (params, optimizer_state), auxiliary

    (params, _), auxiliary = jax.lax.scan(run_step, (params, optimizer.init(params)), minibatches)
    return params, auxiliary
