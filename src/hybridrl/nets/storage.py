"""Convert a network's parameters and observation normalizer to and from the flat arrays of a model file."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from hybridrl.nets.features import Features


def pack_weights(features: Features, weights: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return every array of `features` and `weights` under a key that encodes its tree path.

    Args:
        features: The observation normalizer.
        weights: Dicts with string keys, nested to any depth, whose leaves are arrays.
    """
    arrays = {f"centre/{name}": array for name, array in features.centres.items()}
    arrays |= {f"gain/{name}": array for name, array in features.gains.items()}
    for path, array in _iterate_leaves(weights):
        match path:
            case (layer_name, "weight" | "bias" as role):  # The keys that released files have.
                arrays[f"{role}/{layer_name}"] = array
            case _:
                arrays["/".join(["params", *(quote(key, safe="[]'") for key in path)])] = array
    return arrays


def unpack_weights(arrays: dict[str, np.ndarray]) -> tuple[Features, dict[str, Any]]:
    """Return the arguments from which `pack_weights` made `arrays`."""
    tree: dict[str, Any] = {"centre": {}, "gain": {}, "params": {}}
    for key, array in arrays.items():
        match key.split("/", 1):
            case ["params", encoded_path]:
                path = ["params", *map(unquote, encoded_path.split("/"))]
            case ["weight" | "bias" as role, layer_name]:
                path = ["params", layer_name, role]
            case path:
                pass
        node = tree
        for name in path[:-1]:
            node = node.setdefault(name, {})
        node[path[-1]] = array
    return Features(tree["centre"], tree["gain"]), tree["params"]


def _iterate_leaves(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    if hasattr(tree, "dtype"):
        yield path, np.asarray(tree)
    elif isinstance(tree, dict) and all(isinstance(key, str) for key in tree):
        for key, child in tree.items():
            yield from _iterate_leaves(child, (*path, key))
    else:
        raise TypeError(
            f"weights must be arrays in dicts with string keys, but path {path} has a {type(tree).__name__}."
        )
