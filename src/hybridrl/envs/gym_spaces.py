"""Convert Gymnasium spaces to `EnvSpaces`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from hybridrl.core.errors import InputError
from hybridrl.core.spaces import EnvSpaces, Space, SpaceLeaf

_MIN_IMAGE_SIDE = 7
_SUPPORTED_SPACES = (
    spaces.Box,
    spaces.Discrete,
    spaces.MultiDiscrete,
    spaces.MultiBinary,
    spaces.Tuple,
    spaces.Dict,
)


def describe_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> EnvSpaces:
    if isinstance(action_space, spaces.Dict | spaces.Tuple):
        raise InputError(f"Dict and Tuple action spaces are not supported, and this one is {action_space}.")
    return EnvSpaces(
        Space(tuple(_iterate_leaves(observation_space, ()))), Space(tuple(_iterate_leaves(action_space, ())))
    )


def list_omitted_parts(space: spaces.Space, prefix: str = "") -> list[str]:
    """Describe the values of `Dict` spaces, such as text, that `describe_spaces` omits."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [] if isinstance(space, _SUPPORTED_SPACES) else [f"'{prefix[:-1]}' ({type(space).__name__})"]
    children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return [part for key, child in children for part in list_omitted_parts(child, f"{prefix}{key}.")]


def _iterate_leaves(space: spaces.Space, path: tuple[str | int, ...]) -> Iterator[SpaceLeaf]:
    def create_leaf(kind: Any, low: Any, high: Any) -> SpaceLeaf:
        low, high = (tuple(np.ravel(bound).astype(float).tolist()) for bound in (low, high))
        return SpaceLeaf(path, kind, tuple(map(int, space.shape or ())), str(space.dtype), low, high)

    match space:
        case spaces.Dict():
            usable_keys = [key for key, child in space.items() if isinstance(child, _SUPPORTED_SPACES)]
            for key in usable_keys or space:  # With none, the first child raises the error.
                yield from _iterate_leaves(space[key], (*path, key))
        case spaces.Tuple():
            for index, child in enumerate(space):
                yield from _iterate_leaves(child, (*path, index))
        case spaces.Discrete():
            yield create_leaf("categorical", space.start, space.start + space.n - 1)
        case spaces.MultiDiscrete():
            yield create_leaf("categorical", space.start, space.start + space.nvec - 1)
        case spaces.MultiBinary():
            yield create_leaf("binary", np.zeros(space.shape), np.ones(space.shape))
        case spaces.Box() if _is_image(space):
            yield create_leaf("image", space.low.min(), space.high.max())
        case spaces.Box():
            yield create_leaf("real", space.low, space.high)
        case _:
            location = f" at '{'.'.join(map(str, path))}'" if path else ""
            raise InputError(
                f"The {type(space).__name__} space{location} is not supported. Wrap the environment so "
                "that it uses only Box, Discrete, MultiDiscrete, MultiBinary, Tuple and Dict spaces."
            )


def _is_image(space: spaces.Box) -> bool:
    """A 2-D `uint8` array or any 3-D or 4-D array, with two axes that are long enough to convolve."""
    is_grid = len(space.shape) in (3, 4) or (len(space.shape) == 2 and space.dtype == np.uint8)
    return is_grid and sorted(space.shape)[-2] >= _MIN_IMAGE_SIDE
