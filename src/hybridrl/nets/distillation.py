"""Random network distillation (RND): novelty is the error of a predictor of a fixed random network.

Burda, Edwards, Storkey and Klimov, "Exploration by Random Network Distillation", ICLR 2019.
These are pure functions. The prediction error and the loss accept both NumPy and JAX arrays.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hybridrl.core.spaces import ObservationDict, Space, SpaceLeaf
from hybridrl.nets import layers
from hybridrl.nets.encoder import Weights, apply_encoder, init_encoder
from hybridrl.nets.features import Features, encode, get_encoded_size
from hybridrl.nets.layers import Array
from hybridrl.nets.moments import Moments

_OUTPUT_SIZE = 32
_CLIP_BOUND = 5.0  # In standard deviations.


class RndTarget(NamedTuple):
    """What is not trained: the random target network, and the input statistics of each leaf."""

    target: Weights
    moments: dict[str, Moments]
    features: Features


def init_distillation(
    rng: np.random.Generator, space: Space, hidden: tuple[int, ...]
) -> tuple[Weights, RndTarget]:
    """Return the predictor's parameters and its target. The predictor has one more hidden layer.

    Args:
        rng: The source of the initial parameters.
        space: The observation space.
        hidden: The widths of the target network's hidden layers.
    """

    def init_params(hidden: tuple[int, ...]) -> Weights:
        return init_encoder(rng, space, hidden) | {"head": layers.init(rng, hidden[-1], _OUTPUT_SIZE)}

    moments = {leaf.name: Moments() for leaf in space.leaves}
    return init_params((*hidden, hidden[-1])), RndTarget(
        init_params(hidden), moments, _create_identity_features(space)
    )


def update_input_statistics(target: RndTarget, space: Space, observations: ObservationDict) -> RndTarget:
    """Return `target` with `observations`, which are from `space`, added to its input statistics."""
    moments = {
        leaf.name: target.moments[leaf.name].add_samples(encode_leaf(leaf, observations[leaf.name]))
        for leaf in space.leaves
    }
    centres = {name: np.float32(statistics.mean) for name, statistics in moments.items()}
    # An element with zero variance gets a gain so large that any change reaches the clipping bound.
    gains = {
        name: np.float32(1 / (np.sqrt(statistics.variance) + 1e-6 * np.abs(statistics.mean) + 1e-12))
        for name, statistics in moments.items()
    }
    return RndTarget(target.target, moments, Features(centres, gains))


def whiten_observations(
    features: Features, space: Space, observations: Mapping[str, Array]
) -> dict[str, Array]:
    """Standardize and clip each element, pixel and one-hot category of `observations` separately."""
    whitened = {}
    for leaf in space.leaves:
        centered = encode_leaf(leaf, observations[leaf.name]) - features.centres[leaf.name]
        whitened[leaf.name] = (centered * features.gains[leaf.name]).clip(-_CLIP_BOUND, _CLIP_BOUND)
    return whitened


def compute_prediction_errors(
    predictor: Weights, target: RndTarget, space: Space, observations: Mapping[str, Array]
) -> Array:
    """Return the predictor's mean squared error for each row.

    Args:
        predictor: The predictor's parameters.
        target: The target network and the input statistics.
        space: The observation space.
        observations: A batch, not normalized.
    """
    inputs = whiten_observations(target.features, space, observations)
    numeric_space = Space(tuple(_get_encoded_leaf(leaf) for leaf in space.leaves))
    predicted, expected = (
        layers.dense(
            params["head"], apply_encoder(params, numeric_space, _create_identity_features(space), inputs)
        )
        for params in (predictor, target.target)
    )
    return ((predicted - expected) ** 2).mean(-1)


def encode_leaf(leaf: SpaceLeaf, values: Array) -> Array:
    """Return a batch of `leaf` as float32, not normalized. Categories are one-hot encoded."""
    is_categorical = leaf.kind == "categorical"
    return encode(leaf, Features({}, {}), values) if is_categorical else values.astype(np.float32)


def _get_encoded_leaf(leaf: SpaceLeaf) -> SpaceLeaf:
    return replace(leaf, kind="real", shape=(get_encoded_size(leaf),)) if leaf.kind == "categorical" else leaf


def _create_identity_features(space: Space) -> Features:
    names = [leaf.name for leaf in space.leaves]
    return Features(dict.fromkeys(names, np.float32(0)), dict.fromkeys(names, np.float32(1)))
