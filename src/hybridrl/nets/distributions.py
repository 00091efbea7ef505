"""Batched action distributions for the policy-gradient learners, on NumPy and JAX arrays.

A critic receives an action as a vector: one-hot for a discrete action, and otherwise scaled to [−1, 1].
"""

from typing import NamedTuple, Self

import numpy as np

from hybridrl.core.action_masks import resolve_empty_masks
from hybridrl.core.spaces import Space
from hybridrl.nets.actions import scale_actions, unscale_actions
from hybridrl.nets.layers import Array

_MASKED_LOGIT = -1e9  # Finite, so that a masked action adds 0 to a divergence, not NaN.
_STD_BOUNDS = (0.15, 1.0)  # Without action noise, a critic cannot learn the effect of the action.


class Softmax(NamedTuple):
    """A categorical distribution for each row."""

    log_probabilities: Array

    @classmethod
    def from_outputs(cls, logits: Array, masks: Array | None) -> Self:
        """Normalize logits over the allowed actions.

        Args:
            logits: (..., actions).
            masks: The allowed actions, in the same shape, or None for all. An empty mask allows all.
        """
        xp = logits.__array_namespace__()
        if masks is not None:
            logits = xp.where(resolve_empty_masks(masks), logits, _MASKED_LOGIT)
        logits = logits - logits.max(-1, keepdims=True)
        return cls(logits - xp.log(xp.exp(logits).sum(-1, keepdims=True)))

    @staticmethod
    def get_sizes(space: Space) -> tuple[int, int]:
        """Return the number of distribution parameters and the length of an action vector."""
        return space.count, space.count

    @staticmethod
    def encode_actions(space: Space, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.eye(space.count, dtype=np.float32)[space.index_of(actions)]

    def choose(self, space: Space, rng: np.random.Generator | None) -> np.ndarray:
        """Sample an action of `space`, or return the mode if `rng` is None."""
        noise = 0 if rng is None else rng.gumbel(size=self.log_probabilities.shape)
        return space.get_values_at((self.log_probabilities + noise).argmax(-1))

    def get_quadrature(self, noise: Array) -> tuple[Array, Array]:
        """Return action vectors (points, rows, size) and the weights (points, rows) of an expectation."""
        xp, (row_count, count) = self.log_probabilities.__array_namespace__(), self.log_probabilities.shape
        all_actions = xp.broadcast_to(xp.eye(count, dtype=xp.float32)[:, None], (count, row_count, count))
        return all_actions, xp.exp(self.log_probabilities).T

    def compute_kl(self, other: Self) -> Array:
        """Return KL(self ‖ other) for each row."""
        probabilities = self.log_probabilities.__array_namespace__().exp(self.log_probabilities)
        return (probabilities * (self.log_probabilities - other.log_probabilities)).sum(-1)

    def compute_bound_violation(self) -> Array:
        return 0.0


class ClippedGaussian(NamedTuple):
    """A diagonal Gaussian clipped to [−1, 1]. Unlike a tanh-squashed one, it can reach the bounds."""

    mean: Array
    std: Array

    @classmethod
    def from_outputs(cls, outputs: Array, masks: Array | None) -> Self:
        xp, size, (low, high) = outputs.__array_namespace__(), outputs.shape[-1] // 2, _STD_BOUNDS
        return cls(outputs[:, :size], low + (high - low) * (1 + xp.tanh(outputs[:, size:])) / 2)

    @staticmethod
    def get_sizes(space: Space) -> tuple[int, int]:
        return 2 * space.leaves[0].size, space.leaves[0].size

    @staticmethod
    def encode_actions(space: Space, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        (leaf,) = space.leaves
        return scale_actions(leaf, actions, rng.random((len(actions), leaf.size), np.float32) - 0.5)

    def choose(self, space: Space, rng: np.random.Generator | None) -> np.ndarray:
        noise = 0 if rng is None else rng.standard_normal(self.mean.shape)
        return unscale_actions(space.leaves[0], self.mean + self.std * noise)

    def get_quadrature(self, noise: Array) -> tuple[Array, Array]:
        """Return an antithetic pair of samples, whose errors cancel where the critic is linear."""
        xp = self.mean.__array_namespace__()
        return xp.clip(self.mean + self.std * xp.stack([noise, -noise]), -1, 1), 0.5

    def compute_kl(self, other: Self) -> Array:
        """Return KL(self ‖ other) before clipping, which is an upper bound on the KL after it."""
        ratio, shift = self.std / other.std, (self.mean - other.mean) / other.std
        return ((ratio**2 + shift**2 - 1) / 2 - ratio.__array_namespace__().log(ratio)).sum(-1)

    def compute_bound_violation(self) -> Array:
        """Return the mean's squared distance outside the bounds, where the critic gives no gradient."""
        return ((self.mean - self.mean.clip(-1, 1)) ** 2).sum(-1)


DistributionType = type[Softmax] | type[ClippedGaussian]


def get_distribution_type(space: Space) -> DistributionType:
    return Softmax if space.is_enumerable else ClippedGaussian
