"""Validate and format the numbers in stored records."""

import math
from numbers import Real
from typing import Any

MISSING = "–"


def to_finite(value: Any) -> float | None:
    """Return `value` as a float, or None unless it is a real number small enough to subtract and round."""
    is_number = isinstance(value, float | int | Real) and not isinstance(value, bool)
    return float(value) if is_number and abs(value) <= 1e300 else None


def to_interval(value: Any) -> tuple[float, float] | None:
    """Return a stored `[low, high]` as a tuple, or None unless it is a pair of finite numbers."""
    if not isinstance(value, list | tuple) or len(value) != 2:
        return None
    low, high = map(to_finite, value)
    return None if low is None or high is None else (low, high)


def format_number(value: Any, digits: int = 4) -> str:
    """Format `value` with `digits` significant digits, but never round its integer part."""
    if (value := to_finite(value)) is None:
        return MISSING
    if 1000 <= abs(float(f"{value:.{digits}g}")) < 1e12:
        text = f"{value:,.{max(0, digits - 1 - int(math.log10(abs(value))))}f}"
        return text.rstrip("0").rstrip(".") if "." in text else text
    digits = max(digits, 3) if 1 <= abs(value) < 1000 else digits
    mantissa, _, exponent = f"{value + 0.0:.{digits}g}".partition("e")  # Adding 0 converts -0 to 0.
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def format_interval(low: float, high: float) -> str:
    """Format an interval with enough digits to distinguish `low` from `high`."""
    digits = next((n for n in range(4, 9) if format_number(low, n) != format_number(high, n)), 4)
    return f"{format_number(low, digits)} to {format_number(high, digits)}"


def format_count(value: Any, noun: str) -> str:
    return f"{format_number(value)} {noun}{'' if value == 1 else 's'}"


def format_duration(seconds: Any) -> str:
    if (seconds := to_finite(seconds)) is None:
        return MISSING
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{format_number(seconds / 3600, 3)} h"


def format_percent(fraction: float) -> str:
    """Format `fraction` with three significant digits. A value below 1 is never rounded to 100%."""
    return ">99.9%" if 0.999 < fraction < 1 else f"{format_number(100 * fraction, 3)}%"
