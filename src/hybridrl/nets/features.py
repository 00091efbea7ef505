"""Observation normalization: standardize real values and one-hot encode categories.

The statistics are fitted once, apply to offline and online data, and are saved with the policy.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hybridrl.core.spaces import UNBOUNDED_THRESHOLD, ObservationDict, Space, SpaceLeaf
from hybridrl.data.arrays.allocation import iter_blocks
from hybridrl.nets.layers import Array

# In standard deviations. Important states may lie far outside the offline dataset, so a real input beyond
# `_MAX_LINEAR` is compressed logarithmically and never clipped.
_MAX_LINEAR = 10.0
_MAX_PIXEL = 30.0


class Features(NamedTuple):
    """The observation normalizer: a real or image part becomes (value − centre) · gain.

    Args:
        centres: The means, by part name.
        gains: The reciprocal standard deviations, by part name.
    """

    centres: dict[str, Array]
    gains: dict[str, Array]

    @classmethod
    def fit(cls, space: Space, sample: ObservationDict | None) -> Features:
        """Return the normalizer for `space`.

        Args:
            space: The observation space.
            sample: A batch of observations, or None to take the statistics from the bounds of `space`.
        """
        fitted = {
            part.name: _compute_statistics(part, None if sample is None else sample[part.name])
            for part in space.leaves
            if part.kind in ("real", "image")
        }
        return cls(
            {name: np.asarray(centre, np.float32) for name, (centre, _) in fitted.items()},
            {name: np.asarray(1 / scale, np.float32) for name, (_, scale) in fitted.items()},
        )

    def interpolate(self, other: Features, fraction: float) -> Features:
        """Return the normalizer whose means and standard deviations are `fraction` of the way to `other`.

        Args:
            other: A normalizer of the same space.
            fraction: From 0 to 1.
        """

        def mix(start: Array, end: Array) -> Array:
            return np.asarray(start + fraction * (end - start), np.float32)

        return Features(
            {name: mix(centre, other.centres[name]) for name, centre in self.centres.items()},
            {name: np.asarray(1 / mix(1 / gain, 1 / other.gains[name])) for name, gain in self.gains.items()},
        )


def get_encoded_size(part: SpaceLeaf) -> int:
    """Return the number of inputs that `encode` makes of `part`."""
    return sum(part.counts) if part.kind == "categorical" else part.size


def encode(part: SpaceLeaf, features: Features, values: Array) -> Array:
    """Normalize a batch of one part to float32. An image keeps its shape; others become (N, width)."""
    xp, rows = values.__array_namespace__(), values.shape[0]
    if part.kind == "categorical":
        entries = np.repeat(np.arange(part.size), part.counts)
        categories = np.concatenate([np.arange(count) for count in part.counts]) + np.array(part.low)[entries]
        flat = values.reshape(rows, part.size)
        return ((flat if part.size == 1 else flat[:, entries]) == categories.astype(np.int32)).astype(
            np.float32
        )
    if part.kind == "image":
        return encode_pixels(values, features.centres[part.name], features.gains[part.name])
    values = values.astype(np.float32)
    if part.kind != "binary":
        values = (values - features.centres[part.name]) * features.gains[part.name]
    if xp is not np or np.abs(values).max(initial=0) > _MAX_LINEAR:
        excess = xp.maximum(xp.abs(values) / _MAX_LINEAR, 1)
        values = values / excess * (1 + xp.log(excess))
    return values.reshape(rows, part.size)


def encode_pixels(pixels: Array, centres: Array, gain: Array) -> Array:
    values = pixels.astype(np.float32)
    values -= centres  # In place, so that NumPy's copies of a batch of images stay in the cache.
    values *= gain
    return values.clip(-_MAX_PIXEL, _MAX_PIXEL)


def flatten(space: Space, features: Features, parts: Mapping[str, Array]) -> Array:
    """Normalize and concatenate all `parts`, to float32 with shape (N, width)."""
    encoded = [
        encode(part, features, parts[part.name]).reshape(-1, get_encoded_size(part)) for part in space.leaves
    ]
    return concatenate_features(encoded)


def concatenate_features(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else arrays[0].__array_namespace__().concatenate(arrays, axis=-1)


def _compute_statistics(part: SpaceLeaf, sample: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    shape = () if part.kind == "image" else part.shape
    low, high = np.reshape(part.low, shape), np.reshape(part.high, shape)
    is_bounded = (np.abs(low) < UNBOUNDED_THRESHOLD) & (np.abs(high) < UNBOUNDED_THRESHOLD) & (high > low)
    low, high = np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)
    centre, scale = np.broadcast_to((low + high) / 2, part.shape), (high - low) / 2
    if sample is None or not len(sample):
        return centre, scale
    centre = sample.mean(0, dtype=np.float64)
    # In blocks, since NumPy would allocate all deviations at once as float64.
    squares = sum(np.square(sample[block] - centre).sum(0) for block in iter_blocks(sample))
    variance = np.divide(squares, len(sample))
    # Pixels share one standard deviation: most are constant, and centering removes the background.
    std = np.sqrt(variance.mean() if part.kind == "image" else variance)
    has_variance = std > 1e-6 * (np.abs(centre).max() if part.kind == "image" else np.abs(centre))
    return centre, np.where(has_variance, std, scale)
