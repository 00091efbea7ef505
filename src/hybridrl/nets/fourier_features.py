"""Random Fourier features of low-dimensional real inputs (Rahimi and Recht 2007).

A random network of so few inputs is too smooth for distillation: the predictor is accurate far from the data.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hybridrl.core.spaces import ObservationDict, Space
from hybridrl.nets.moments import Moments

_FEATURE_COUNT = 32
_FREQUENCY = 1.5  # In radians, for a change of one standard deviation in every input.


class RandomFourierFeatures(NamedTuple):
    frequencies: np.ndarray  # (inputs, features)
    phases: np.ndarray
    moments: Moments = Moments()

    def add_samples(self, values: np.ndarray) -> RandomFourierFeatures:
        """Return a copy with `values` added to the normalization statistics."""
        return self._replace(moments=self.moments.add_samples(values.reshape(len(values), -1)))

    def transform(self, values: np.ndarray) -> np.ndarray:
        stds = np.where(self.moments.variance > 0, np.sqrt(self.moments.variance), 1)
        standardized = (values.reshape(len(values), -1) - self.moments.mean) / stds
        return np.sin(standardized.astype(np.float32) @ self.frequencies + self.phases)


def init_fourier_features(
    rng: np.random.Generator, space: Space
) -> tuple[dict[str, RandomFourierFeatures], Space]:
    """Return features for each real leaf with fewer elements than features, and the transformed space."""
    fourier_features = {
        leaf.name: RandomFourierFeatures(
            rng.normal(0, _FREQUENCY / leaf.size**0.5, (leaf.size, _FEATURE_COUNT)).astype(np.float32),
            rng.uniform(0, 2 * np.pi, _FEATURE_COUNT).astype(np.float32),
        )
        for leaf in space.leaves
        if leaf.kind == "real" and leaf.size < _FEATURE_COUNT
    }
    return fourier_features, Space(
        tuple(
            replace(leaf, shape=(_FEATURE_COUNT,)) if leaf.name in fourier_features else leaf
            for leaf in space.leaves
        )
    )


def apply_fourier_features(
    fourier_features: dict[str, RandomFourierFeatures], observations: ObservationDict
) -> ObservationDict:
    return observations | {
        name: features.transform(observations[name]) for name, features in fourier_features.items()
    }
