"""A chart axis: the mapping from values to positions, and the tick labels."""

import math
from collections.abc import Sequence

from hybridrl.reports.number_format import format_number

_MAX_TICK_INTERVALS = 6  # More labels would overlap in a narrow viewport.
_UNIT_SUFFIXES = ((1e9, "B"), (1e6, "M"), (1e3, "k"))


class Axis:
    """An axis that covers `values`, which must be finite, and positive if `is_log`.

    It extends towards `band_values` by at most a quarter of its range, so that one wide confidence band
    does not flatten the curve.
    """

    def __init__(self, values: Sequence[float], band_values: Sequence[float] = (), is_log: bool = False):
        self._is_log = is_log
        low, high = self._transform_value(min(values)), self._transform_value(max(values))
        if band_values := [value for value in band_values if value > 0 or not is_log]:
            max_extension = (high - low) / 4 or math.inf
            low = max(low - max_extension, min(low, self._transform_value(min(band_values))))
            high = min(high + max_extension, max(high, self._transform_value(max(band_values))))
        self._constant = values[0] if high - low <= max(1e-7 * abs(high), 1e-290) else None
        padding = (high - low) / 25 if self._constant is None else 1 + abs(high)
        self._low, self._high = low - padding, high + padding

    def get_position(self, value: float) -> float:
        """Return 0 at the lower limit and 1 at the upper limit, clipped to [-9, 10]."""
        return min(max((self._transform_value(value) - self._low) / (self._high - self._low), -9), 10)

    def compute_ticks(self) -> list[tuple[float, str]]:
        if self._constant is not None:
            return [(self._constant, format_number(self._constant))]
        if not self._is_log:
            return _label_ticks(_compute_linear_ticks(self._low, self._high))
        low, high = max(self._low, -307), min(self._high, 307)
        if high - low < 1:
            return _label_ticks([value for value in _compute_linear_ticks(10**low, 10**high) if value > 0])
        stride = math.ceil((high - low) / _MAX_TICK_INTERVALS)
        mantissas = (1, 2, 5) if high - low < 1.7 else (1, 3) if high - low < 2.7 else (1,)
        powers = [power for power in range(math.floor(low), math.ceil(high)) if power % stride == 0]
        values = [mantissa * 10.0**power for power in powers for mantissa in mantissas]
        return [_label_ticks([value])[0] for value in values if 0 <= self.get_position(value) <= 1]

    def _transform_value(self, value: float) -> float:
        if not self._is_log:
            return value
        return math.log10(value) if value > 0 else -math.inf


def _compute_linear_ticks(low: float, high: float) -> list[float]:
    min_step = (high - low) / _MAX_TICK_INTERVALS
    power = 10.0 ** math.floor(math.log10(min_step))
    step = next(mantissa * power for mantissa in (1, 2, 2.5, 5, 10, 20) if mantissa * power >= min_step)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _label_ticks(values: list[float]) -> list[tuple[float, str]]:
    largest = max(map(abs, values), default=0)
    unit, suffix = next((pair for pair in _UNIT_SUFFIXES if 10 * pair[0] <= largest < 1e12), (1, ""))
    return [(value, format_number(value / unit, 10) + suffix if value else "0") for value in values]
