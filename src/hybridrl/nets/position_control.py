"""Position control: each action entry is a setpoint for an observation entry, as in teleoperation.

Such an action is almost all position, which the observation already gives. So networks work on *commands*:
offsets from the observed position, scaled into [−1, 1]. Otherwise a command is the scaled action itself.
"""

from collections.abc import Mapping

import numpy as np

from hybridrl.core.spaces import Space, SpaceLeaf
from hybridrl.nets import layers
from hybridrl.nets.actions import scale_actions
from hybridrl.nets.encoder import Weights
from hybridrl.nets.features import concatenate_features
from hybridrl.nets.layers import Array, Layer

POSITIONS = "positions"  # The name of the layer from `fit_position_layer`, which has no gradient.
_MAX_OFFSET_VARIANCE = 0.12  # As a fraction of the action's.
_MIN_TRACKING_CORRELATION = 0.5
_MIN_RESIDUAL_FRACTION, _MIN_MEDIAN_FRACTION = 0.1, 0.03  # Of the offset's mean square.
_MIN_RADIUS = 0.02


def flatten_real_parts(space: Space, observations: Mapping[str, Array]) -> Array:
    """Return the real-valued parts in the environment's units, with shape (rows, size)."""
    parts = [part for part in space.leaves if part.kind == "real"]
    return concatenate_features([observations[p.name].astype(np.float32).reshape(-1, p.size) for p in parts])


def find_position_indices(
    observations: np.ndarray, actions: np.ndarray, next_observations: np.ndarray
) -> np.ndarray | None:
    """Return the observation entry that tracks each action entry, or None unless all have one.

    An entry tracks an action if it stays near it, and moves toward it without arriving in one step. One that
    arrives is a copy of the previous action. A plant's setpoints do not count: a controller's offsets are
    linear in the observation, and an operator's are rare. All arguments have shape (rows, size).
    """
    if not observations.size or actions.dtype.kind != "f":
        return None
    observations, actions = observations.astype(float), actions.astype(float)
    distances = (observations**2).mean(0) - 2 * actions.T @ observations / len(actions)
    indices = distances.argmin(1)
    offsets = actions - observations[:, indices]
    moves = next_observations[:, indices] - observations[:, indices]
    offset_power, move_power = (offsets**2).mean(0), (moves**2).mean(0)
    is_near = offset_power < _MAX_OFFSET_VARIANCE * actions.var(0)
    is_tracking = (offsets * moves).mean(0) > _MIN_TRACKING_CORRELATION * np.sqrt(offset_power * move_power)
    is_lagging = ((offsets - moves) ** 2).mean(0) > 0.01 * offset_power
    if not (is_near & is_tracking & is_lagging).all():
        return None
    regressors = np.c_[observations, np.ones(len(observations))]
    residuals = offsets - regressors @ np.linalg.lstsq(regressors, offsets)[0]
    is_unpredictable = (residuals**2).mean(0) > _MIN_RESIDUAL_FRACTION * offset_power
    is_frequent = np.median(offsets**2, axis=0) > _MIN_MEDIAN_FRACTION * offset_power
    return indices if (is_unpredictable & is_frequent).all() else None


def fit_position_layer(
    leaf: SpaceLeaf, indices: np.ndarray, observations: np.ndarray, chunks: np.ndarray
) -> Layer:
    """Return the affine map from observations to scaled positions, and the `radius` of the offsets.

    Args:
        leaf: The action space's only leaf, with finite bounds.
        indices: As from `find_position_indices`.
        observations: A sample, as from `flatten_real_parts`.
        chunks: The actions that follow each observation, with shape (rows, chunk length, *leaf.shape).
    """
    (low, high), (row_count, chunk_length) = leaf.bounds, chunks.shape[:2]
    is_position = np.arange(observations.shape[1])[:, None] == indices
    layer = {
        "weight": np.tile(is_position * 2 / (high - low), chunk_length),
        "bias": np.tile((high + low) / (low - high), chunk_length),
    }
    offsets = scale_actions(leaf, chunks, 0).reshape(row_count, -1) - layers.dense(layer, observations)
    layer["radius"] = np.quantile(np.abs(offsets), 0.998, axis=0).clip(_MIN_RADIUS)
    return {name: array.astype(np.float32) for name, array in layer.items()}


def convert_to_commands(
    weights: Weights, space: Space, observations: Mapping[str, Array], scaled_actions: Array
) -> Array:
    if (layer := weights.get(POSITIONS)) is None:
        return scaled_actions
    positions = layers.dense(layer, flatten_real_parts(space, observations))
    return ((scaled_actions - positions) / layer["radius"]).clip(-1, 1)


def convert_to_scaled_actions(
    weights: Weights, space: Space, observations: Mapping[str, Array], commands: Array
) -> Array:
    if (layer := weights.get(POSITIONS)) is None:
        return commands
    return layers.dense(layer, flatten_real_parts(space, observations)) + layer["radius"] * commands
