"""Normalize values for a network, so that one learning rate suits rewards of any magnitude."""

from typing import NamedTuple

import numpy as np

from hybridrl.nets.layers import Array

_MAX_NORMALIZED_REWARD = 10.0  # A larger reward widens the scale.


class ValueNormalizer(NamedTuple):
    """A value in reward units is `offset + scale * output`. Stored rewards are never changed."""

    offset: Array
    scale: Array

    @classmethod
    def fit(
        cls, rewards: np.ndarray, terminations: np.ndarray, max_reward: float, discount: float
    ) -> ValueNormalizer:
        """Return a normalizer whose outputs 0 and ±1 span the return of the median reward, or `max_reward`.

        Args:
            rewards: The rewards of a sample of transitions.
            terminations: Their termination flags, from which the effective horizon is estimated.
            max_reward: The largest absolute reward, which the sample may lack.
            discount: The discount factor γ.
        """
        horizon = 1 / max(1 - discount * (1 - terminations.mean()), 1e-3)
        scale = max(horizon * np.median(np.abs(rewards)), max_reward) * 0.4
        return cls(np.float32(horizon * np.median(rewards) / 2), np.float32(scale))

    def denormalize(self, outputs: Array) -> Array:
        return self.offset + self.scale * outputs

    def widen_for(self, rewards: np.ndarray) -> ValueNormalizer:
        """Return a normalizer with a larger scale if `rewards` need one, and otherwise `self`."""
        max_reward = np.abs(rewards).max()
        return (
            self._replace(scale=max_reward / 2) if max_reward > _MAX_NORMALIZED_REWARD * self.scale else self
        )
