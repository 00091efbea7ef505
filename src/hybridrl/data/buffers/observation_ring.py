"""The replay buffer's observation storage: a ring buffer that stores each frame of a frame stack once."""

from collections.abc import Mapping

import numpy as np

from hybridrl.core.spaces import ObservationDict, Space
from hybridrl.core.transitions import ObservationStore, Transitions
from hybridrl.data.arrays.frame_stacks import FrameStacks, find_shifted_stacks


def find_stack_axes(space: Space, rows: Transitions) -> dict[str, int]:
    """Return the frame axis (1 or -1) of each image of `space` that is a frame stack in `rows`."""
    observation_pair = rows.observations, rows.next_observations
    axes = {
        part.name: axis
        for part in space.leaves
        for axis in (-1, 1)
        if part.kind == "image" and len(part.shape) > 2
        if 1 < rows.observations[part.name].shape[axis] < sorted(part.shape)[-2]
        if find_shifted_stacks(*(np.moveaxis(parts[part.name], axis, 1) for parts in observation_pair)).all()
    }
    depths = [rows.observations[name].shape[axis] for name, axis in axes.items()]
    return {
        name: axis for (name, axis), depth in zip(axes.items(), depths, strict=True) if depth == depths[0]
    }


def get_stack_depth(space: Space, stack_axes: Mapping[str, int]) -> int:
    """Return the maximum number of slots for one observation of `space`, given `find_stack_axes`' result."""
    depths = ((0, *part.shape)[stack_axes[part.name]] for part in space.leaves if part.name in stack_axes)
    return max(depths, default=1)


def compute_slot_bytes(space: Space, stack_axes: Mapping[str, int]) -> int:
    """Return the size of one slot for observations of `space`, given `find_stack_axes`' result."""
    stacks = Space(tuple(part for part in space.leaves if part.name in stack_axes)).nbytes
    return space.nbytes - stacks + stacks // get_stack_depth(space, stack_axes)


class ObservationRing:
    """It is lossless: a stack that is not a shift of the previous one takes a slot for each of its frames."""

    def __init__(self, space: Space, capacity: int, stack_axes: Mapping[str, int]):
        self.written = 0  # The number of slots ever written.
        self.max_frame_distance = 0  # The maximum number of slots between a stack and its oldest frame.
        self._capacity, self._axes, self._depth = capacity, stack_axes, get_stack_depth(space, stack_axes)
        self._frame_slots = np.zeros((capacity if stack_axes else 0, self._depth), np.int64)
        self._arrays: ObservationDict = {}
        self.stores: dict[str, ObservationStore] = {}
        for part in space.leaves:
            shape, axis = (capacity, *part.shape), stack_axes.get(part.name)
            array = np.zeros(shape if axis is None else np.delete(shape, axis).tolist(), part.dtype)
            self._arrays[part.name] = array
            self.stores[part.name] = (
                array if axis is None else FrameStacks(array, self._frame_slots, shape, axis)
            )

    @property
    def columns(self) -> dict[str, np.ndarray]:
        columns = {f"observations/{name}": array for name, array in self._arrays.items()}
        return columns | ({"members": self._frame_slots} if self._axes else {})

    def write(self, observations: ObservationDict, previous_slots: np.ndarray | None) -> np.ndarray:
        """Store a batch and return its slots. `previous_slots` are those of the previous step."""
        if self._axes:
            observation_indices = self._write_stacks(observations, previous_slots)
        else:
            observation_indices = self._allocate(len(next(iter(observations.values()))))
        for name, values in observations.items():
            if name not in self._axes:
                self._arrays[name][observation_indices] = values
        return observation_indices

    def _write_stacks(self, observations: ObservationDict, previous_slots: np.ndarray | None) -> np.ndarray:
        stacks = {name: np.moveaxis(observations[name], axis, 1) for name, axis in self._axes.items()}
        frame_slots = np.zeros((len(next(iter(stacks.values()))), self._depth), np.int64)
        is_new = np.ones(frame_slots.shape, bool)
        if previous_slots is not None:
            frame_slots[:, :-1] = self._frame_slots[previous_slots, 1:]
            is_shifted = [
                find_shifted_stacks(self._arrays[name][self._frame_slots[previous_slots]], frames)
                for name, frames in stacks.items()
            ]
            is_new[np.all(is_shifted, axis=0), :-1] = False
        frame_slots[is_new] = self._allocate(int(is_new.sum()))
        for name, frames in stacks.items():
            self._arrays[name][frame_slots[is_new]] = frames[is_new]
        observation_indices = frame_slots[:, -1]
        self._frame_slots[observation_indices] = frame_slots
        self.max_frame_distance = max(
            self.max_frame_distance, int(((observation_indices - frame_slots[:, 0]) % self._capacity).max())
        )
        return observation_indices

    def _allocate(self, count: int) -> np.ndarray:
        self.written += count
        return np.arange(self.written - count, self.written) % self._capacity
