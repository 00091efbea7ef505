"""Frame-stacked observations that store each frame once."""

from typing import Any

import numpy as np

from hybridrl.core.transitions import ObservationStore
from hybridrl.data.arrays.allocation import allocate_array, iter_blocks


class FrameStacks:
    """An observation store that is indexed like an array of frame stacks.

    Args:
        frames: The distinct frames.
        frame_indices: Each stack's indices into `frames`, or only the first if they are consecutive.
        shape: The shape of the equivalent array of stacks.
        axis: The axis of `shape` along which frames are stacked: 1 or -1.
    """

    def __init__(self, frames: np.ndarray, frame_indices: np.ndarray, shape: tuple[int, ...], axis: int):
        self.frames, self.shape, self.dtype = frames, shape, frames.dtype
        self.frame_indices = (
            frame_indices if frame_indices.ndim == 2 else frame_indices[:, None] + np.arange(shape[axis])
        )
        self.axis = axis

    def __getitem__(self, observation_indices: Any, /) -> np.ndarray:
        stacks = self.frames[self.frame_indices[observation_indices]]
        return stacks if self.axis == 1 else np.moveaxis(stacks, -self.frames.ndim, -1)


def deduplicate_frames(
    store: ObservationStore, observation_indices: np.ndarray, next_observation_indices: np.ndarray
) -> ObservationStore:
    """Return `store` as lossless `FrameStacks` if it is stacked along its first or last axis."""
    if len(store.shape) < 4 or isinstance(store, FrameStacks):
        return store
    references = np.column_stack([observation_indices, next_observation_indices]).ravel()
    references = references[references >= 0]
    # Each index once, in time order.
    order = references[np.sort(np.unique(references, return_index=True)[1])]
    for axis in (1, -1):
        if store.shape[axis] > 1 and _find_shifted_in_order(store, order[:64], axis).mean() > 0.25:
            return _build_frame_stacks(store, order, axis)
    return store


def find_shifted_stacks(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return which stacks of `after` are those of `before` shifted by one frame.

    Args:
        before: Stacks of shape (rows, depth, ...).
        after: The stacks one step later, of the same shape.
    """
    return (before[:, 1:] == after[:, :-1]).reshape(len(after), -1).all(axis=1)


def _find_shifted_in_order(store: ObservationStore, order: np.ndarray, axis: int) -> np.ndarray:
    """Return which of the stacks `store[order]` are the preceding one shifted by one frame."""
    is_shifted = np.zeros(len(order), bool)
    for block in iter_blocks(store, len(order) - 1):
        stacks = np.moveaxis(store[order[block.start : block.stop + 1]], axis, 1)
        is_shifted[1:][block] = find_shifted_stacks(stacks[:-1], stacks[1:])
    return is_shifted


def _build_frame_stacks(store: ObservationStore, order: np.ndarray, axis: int) -> FrameStacks:
    depth, is_shifted = store.shape[axis], _find_shifted_in_order(store, order, axis)
    end_indices = np.cumsum(np.where(is_shifted, 1, depth))
    frames = allocate_array((end_indices[-1], *np.delete(store.shape, [0, axis])), store.dtype)
    for block in iter_blocks(store, len(order)):
        stacks = np.moveaxis(store[order[block]], axis, 1)
        is_new = ~is_shifted[block, None] | (np.arange(depth) == depth - 1)
        frames[end_indices[block.stop - 1] - is_new.sum() : end_indices[block.stop - 1]] = stacks[is_new]
    first_indices = np.zeros(store.shape[0], np.int64)
    first_indices[order] = end_indices - depth
    return FrameStacks(frames, first_indices, store.shape, axis)
