"""Temporal-difference targets over n-step sequences ("windows"), for NumPy and JAX arrays."""

import numpy as np

from hybridrl.core.action_masks import resolve_empty_masks
from hybridrl.data.buffers.n_step_batches import NStepBatch
from hybridrl.nets.layers import Array
from hybridrl.nets.value_normalizer import ValueNormalizer


def value_of(values: Array, actions: Array) -> Array:
    """Return each row's value for its action. It is a sum, whose gradient is faster than a gather's.

    Args:
        values: Shape (..., actions).
        actions: Action indices, with shape (...).
    """
    return (values * (actions[..., None] == np.arange(values.shape[-1]))).sum(-1)


def get_allowed_actions(masks: Array | None, taken: Array) -> Array | None:
    """Return `masks` with each row's `taken` action index allowed too, or None if `masks` is None."""
    if masks is None:
        return None
    return resolve_empty_masks(masks) | (taken[..., None] == np.arange(masks.shape[-1]))


def window_lengths(continues: Array, followable: Array) -> Array:
    """Return how many transitions of each n-step sequence enter its return.

    Truncating at the first non-greedy action (Watkins 1989) gives the greedy policy's return, whatever
    policy collected the data.

    Args:
        continues: Shape (rows, n): whether the sequence continues after each transition.
        followable: Shape (rows, n - 1), or True: whether each action after the first may enter the return.
    """
    return 1 + (continues[:, :-1] & followable).cumprod(-1).sum(-1)


def window_return(
    windows: NStepBatch, lengths: Array, bootstrap: Array, discount: float, scale: ValueNormalizer
) -> Array:
    """Return the normalized n-step return of each sequence.

    Args:
        windows: The sequences, with rewards in the environment's units.
        lengths: How many rewards of each sequence to sum, as from `window_lengths`.
        bootstrap: The normalized value of the observation after `lengths` transitions.
        discount: The discount factor γ.
        scale: The value normalizer, which a `Rule` has as `scales.value`.
    """
    xp, offset = bootstrap.__array_namespace__(), scale.offset / scale.scale
    rewards, discounts = windows.rewards / scale.scale, discount * ~windows.terminations
    total = bootstrap + offset
    for k in reversed(range(rewards.shape[1])):
        total = xp.where(k < lengths, rewards[:, k] + discounts[:, k] * total, total)
    return total - offset
