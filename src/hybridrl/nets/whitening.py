"""Normalize the observations of a few demonstrations, whose own statistics are unreliable.

What matters in them is often a small difference between two entries, such as a gripper's offset from an
object, which whitening amplifies. An entry that happens to vary little must not be amplified with it.
"""

import numpy as np

from hybridrl.core.spaces import ObservationDict, Space
from hybridrl.nets.features import Features, flatten
from hybridrl.nets.layers import Array, Layer

WHITENING = "whitening"  # The name of the layer from `fit_whitening`, which has no gradient.
_MIN_STD = 1e-4  # Below it an entry counts as constant.
_FLOOR_RATIO = 2.5
_RIDGE = 0.01
_MAX_OUTPUT = 5.0


def fit_whitening(space: Space, sample: ObservationDict, scarcity: float) -> tuple[Features, Layer]:
    """Return a normalizer with a floor on each standard deviation, and the ZCA matrix of its outputs.

    Args:
        space: An observation space without images.
        sample: A batch of observations.
        scarcity: From 0 to 1. The floor is proportional to it, and to the median standard deviation.
    """
    features = Features.fit(space, sample)
    stds = {name: sample[name].std(0) for name in features.gains}
    if varying := [value for std in stds.values() for value in np.ravel(std) if value > _MIN_STD]:
        floor = _FLOOR_RATIO * scarcity * np.median(varying)
        features = features._replace(
            gains={name: np.asarray(1 / np.maximum(std, floor), np.float32) for name, std in stds.items()}
        )
    covariance = np.atleast_2d(np.cov(flatten(space, features, sample).T))
    eigenvalues, vectors = np.linalg.eigh(covariance)
    matrix = (vectors / np.sqrt(eigenvalues + _RIDGE)) @ vectors.T
    return features, {"weight": matrix.astype(np.float32)}


def apply_whitening(layer: Layer, values: Array) -> Array:
    """Whiten `values`, and bound the result smoothly, since unseen directions are amplified tenfold."""
    values = values @ layer["weight"]
    return values * (1 + values * values / _MAX_OUTPUT**2) ** -0.5
