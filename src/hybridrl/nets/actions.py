"""Scale actions of any bounds and dtype to and from [−1, 1]. Each integer maps to a bin of equal width."""

from dataclasses import replace

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.spaces import UNBOUNDED_THRESHOLD, EnvSpaces, Space, SpaceLeaf
from hybridrl.nets.layers import Array


def validate_continuous_actions(spaces: EnvSpaces) -> None:
    if spaces.action.is_discrete:
        raise InputError("Actor-critics do not take Discrete actions. Use algo='deep-hyq' (--algo deep-hyq).")


def infer_action_bounds(spaces: EnvSpaces, offline_actions: np.ndarray | None) -> EnvSpaces:
    """Return `spaces` with each missing action bound set half the offline actions' range beyond them.

    Args:
        spaces: The observation and action spaces.
        offline_actions: The actions of the offline dataset, or None if none is in use.
    """
    (part,) = spaces.action.leaves
    low, high = part.bounds
    if (np.abs([low, high]) < UNBOUNDED_THRESHOLD).all():
        return spaces
    if offline_actions is None:
        raise InputError(
            "The action space has no bounds, and no offline dataset is in use to infer them. Give it bounds."
        )
    flat = offline_actions.reshape(len(offline_actions), -1).clip(low, high)
    margin = np.where(np.ptp(flat, axis=0) > 0, np.ptp(flat, axis=0) / 2, 1)
    low = np.where(low > -UNBOUNDED_THRESHOLD, low, flat.min(0) - margin)
    high = np.where(high < UNBOUNDED_THRESHOLD, high, flat.max(0) + margin)
    return replace(spaces, action=Space((replace(part, low=tuple(low.tolist()), high=tuple(high.tolist())),)))


def scale_actions(part: SpaceLeaf, actions: Array, dither: Array) -> Array:
    """Return `actions` scaled into [−1, 1], with shape (rows, size).

    Args:
        part: The action space's only leaf, with finite bounds.
        actions: A batch of the environment's actions.
        dither: In [−½, ½]. It is added to integer actions, to dequantize them.
    """
    low, high = _get_continuous_bounds(part)
    flat = actions.reshape(-1, part.size) + (dither if _is_integer(part) else 0)
    center, radius = np.array([(low + high) / 2, np.where(high > low, (high - low) / 2, 1)], np.float32)
    return ((flat - center) / radius).clip(-1, 1)


def unscale_actions(part: SpaceLeaf, scaled: np.ndarray) -> np.ndarray:
    """Return the environment's actions of the leaf `part` for `scaled`. It inverts `scale_actions`."""
    low, high = _get_continuous_bounds(part)
    actions = low + (high - low) * (scaled + 1) / 2
    actions = np.rint(actions) if _is_integer(part) else actions
    return actions.clip(*part.bounds).astype(part.dtype).reshape(-1, *part.shape)


def _is_integer(part: SpaceLeaf) -> bool:
    return np.dtype(part.dtype).kind != "f"


def _get_continuous_bounds(part: SpaceLeaf) -> tuple[np.ndarray, np.ndarray]:
    low, high = part.bounds
    return (low - 0.5, high + 0.5) if _is_integer(part) else (low, high)
