"""Validate and convert the arguments of `hybridrl.theory`. `name` is the argument's name in errors."""

import math
import numbers
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError

MAX_ENTRIES = 2**25  # Per array: 256 MiB in double precision.
TOLERANCE = 1e-9  # Relative to the magnitude of its terms, a smaller result is treated as zero.

Seed = int | np.random.Generator


def validate_size(name: str, *sizes: int) -> None:
    """Raise `InputError` if an array of shape `sizes` would exceed `MAX_ENTRIES`."""
    if (entries := math.prod(map(int, sizes))) > MAX_ENTRIES:
        raise InputError(f"{name} would have {entries:,} entries, and the limit is {MAX_ENTRIES:,}.")


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < minimum:
        raise InputError(f"'{name}' must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def validate_number(name: str, value: Any, minimum: float = 0, maximum: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not minimum <= float(value) <= maximum:
        raise InputError(f"'{name}' must be a number from {minimum:g} to {maximum:g}, not {value!r}.")
    return float(value)


def validate_option(name: str, value: Any, *options: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise InputError(f"'{name}' must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value


def create_rng(seed: Seed) -> np.random.Generator:
    return (
        seed
        if isinstance(seed, np.random.Generator)
        else np.random.default_rng(validate_integer("seed", seed, 0))
    )


def validate_numeric(name: str, values: Any) -> np.ndarray:
    """Return `values` as a finite, nonempty array, without changing its dtype."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"'{name}' must be an array of numbers, and its rows differ in length.") from error
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(f"'{name}' must be an array of real numbers with at least one entry.")
    validate_size(f"'{name}'", array.size)
    if not np.isfinite(array).all():
        raise InputError(f"'{name}' contains NaN or an infinite value.")
    return array


def validate_shape(name: str, values: Any, *shapes: tuple[Any, ...]) -> np.ndarray:
    """Return a float64 copy of `values`, which must have one of `shapes`. A string matches any length."""
    array = validate_numeric(name, values)
    for shape in shapes:
        sizes = zip(shape, array.shape, strict=False)
        if len(shape) == array.ndim and all(
            isinstance(expected_size, str) or expected_size == size for expected_size, size in sizes
        ):
            return array.astype(np.float64)
    expected = " or ".join(f"({', '.join(map(str, shape))})" for shape in shapes)
    raise InputError(f"'{name}' has shape {array.shape}, and must have {expected}.")


def validate_probabilities(name: str, array: np.ndarray, axes: int = 1) -> np.ndarray:
    """Return `array` renormalized over its last `axes` axes, where it must already be a distribution."""
    if array.min() < 0:
        raise InputError(f"{_format_entry(name, np.argwhere(array < 0)[0])} is a negative probability.")
    totals = array.sum(tuple(range(-axes, 0)), keepdims=True)
    if (is_invalid := np.abs(totals - 1) > 1e-6).any():
        index = np.argwhere(is_invalid)[0]
        raise InputError(
            f"{_format_entry(name, index[:-axes])} sums to {totals[*index]:.7g}, and must sum to 1."
        )
    return array / totals


def _format_entry(name: str, index: np.ndarray) -> str:
    return f"{name}{index.tolist() or ''}"
