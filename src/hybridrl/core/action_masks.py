"""Action masks in the forms that environments give them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError

_MAX_ADDITIVE_PENALTY = -1e3


def parse_action_masks(masks: Any) -> np.ndarray:
    """Return a boolean array that is true for each allowed action.

    Args:
        masks: Masks with the actions on the last axis. In an indicator mask, positive entries are allowed.
            In an additive mask, such as `[-inf, 0, 0]`, zeros are allowed and the rest are at most -1000.
    """
    values = np.array(masks)
    if values.dtype.kind in "bu":
        return values.astype(bool, copy=False)
    if values.dtype.kind in "if":
        if (values >= 0).all():
            return values > 0
        if ((values == 0) | (values <= _MAX_ADDITIVE_PENALTY)).all():
            return values == 0
    raise InputError(
        "An action mask must hold 1 for an allowed action and 0 for a forbidden one, or be additive, with 0 "
        f"and -inf. Its values include {np.unique(values.astype(str))[:4].tolist()}."
    )


def resolve_empty_masks(masks: Any) -> Any:
    """Return the boolean NumPy or JAX `masks`, with every action allowed in each row that allows none."""
    return masks | ~masks.any(-1, keepdims=True)


def fill_missing_masks(masks: Sequence[np.ndarray | None], row_counts: Iterable[int]) -> list[np.ndarray]:
    """Replace each None in `masks` by a mask that allows every action. Return [] if all are None.

    Args:
        masks: The action masks of batches that are to be concatenated.
        row_counts: The number of rows in each batch.
    """
    if not (shapes := [mask.shape[1:] for mask in masks if mask is not None]):
        return []
    return [
        np.ones((count, *shapes[0]), bool) if mask is None else mask
        for mask, count in zip(masks, row_counts, strict=True)
    ]
