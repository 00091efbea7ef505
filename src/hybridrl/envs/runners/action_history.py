"""The seed and the actions that restore an environment instance without pickling it."""

import functools
import zlib
from array import array
from collections.abc import Iterable
from typing import Any, Self

import numpy as np


class PackedActions:
    """A list of arrays of one shape and dtype, without the 100 bytes that each would take as an object."""

    def __init__(self, shape: tuple[int, ...], dtype: Any):
        self._row_dtype, self.content = np.dtype((dtype, shape)), bytearray()

    def append(self, actions: np.ndarray) -> None:
        self.content += actions.astype(self._row_dtype.base).tobytes()

    def __len__(self) -> int:
        return len(self.content) // self._row_dtype.itemsize

    def __getitem__(self, indices: slice) -> np.ndarray:
        return np.frombuffer(self.content[:], self._row_dtype)[indices]


class ActionHistory:
    """Append-only, so a length identifies a snapshot. Checksums detect a replay that diverges."""

    def __init__(self, seed: int, checksum: int, actions: PackedActions | None = None):
        self.seed = seed
        self.checksums = array("I", [checksum])  # Of the first observation, and the one after each action.
        self.actions: Any = [] if actions is None else actions  # None stands for a reset without a seed.

    def append(self, action: Any, checksum: int) -> None:
        self.checksums.append(checksum)
        self.actions.append(action)

    def export(self, length: int) -> dict[str, Any]:
        """Return the first `length` entries as arrays and plain values."""
        actions, reset_indices = self.actions[:length], []
        if isinstance(actions, list):
            reset_indices = [index for index, action in enumerate(actions) if action is None]
            actions = np.array([action for action in actions if action is not None])
        checksums = np.array(self.checksums[: length + 1], np.uint32)
        return {"seed": self.seed, "checksums": checksums, "actions": actions, "resets": reset_indices}

    @classmethod
    def restore(cls, exported: dict[str, Any]) -> Self:
        history = cls(exported["seed"], 0)
        history.checksums = array("I", exported["checksums"].tolist())
        history.actions = list(exported["actions"])
        for index in exported["resets"]:
            history.actions.insert(index, None)
        return history


def compute_checksum(arrays: Iterable[np.ndarray]) -> int:
    return functools.reduce(lambda total, values: zlib.crc32(values.tobytes(), total), arrays, 0)
