"""A model of the change of observation and of the reward, with its held-out errors and its coverage."""

from typing import NamedTuple

import numpy as np

from hybridrl.data.dynamics.regression import KernelRegression
from hybridrl.data.dynamics.samples import Sample, compute_squared_distances

MIN_ROWS = 20
_ERROR_QUANTILE = 0.8
_NOVELTY_QUANTILE = 0.9
_NEGLIGIBLE_ERROR = 0.01  # As a fraction of an output's standard deviation.
_SHORT_HISTORY_GAIN = 2.0  # The factor by which the previous step must lower an error to show hidden state.
_LONG_HISTORY_GAIN = 1.4
_MIN_ROWS_PER_FEATURE = 4
_MAX_RADIAL_ROWS = 512
_ANCHOR_COUNT = 96


class _History(NamedTuple):
    length: int  # The number of previous steps among the inputs.
    is_linear: bool = True


_NO_HISTORY, _SHORT_HISTORY = _History(0), _History(1)
_NONLINEAR_HISTORY = _History(1, is_linear=False)  # It omits first steps, whose hidden state is unknown.
_LONG_HISTORY = _History(6)  # For dead times and lags.


class OneStepModel:
    """Its outputs are the change of each observation feature, and then the reward.

    An output that depends on hidden state is predicted from previous steps too.

    Args:
        sample: The source to fit.
        rows: The ascending rows of `sample` to fit.
        other: The source that it will be compared with, which only sets the scales of constant features.
        uses_steps: Whether the time step is an input.
        template: A model whose use of history to copy. By default, held-out errors decide.
    """

    def __init__(
        self,
        sample: Sample,
        rows: np.ndarray,
        other: Sample,
        uses_steps: bool,
        template: OneStepModel | None = None,
    ):
        self._uses_steps, self.segment_ids = uses_steps, sample.segment_ids[rows]
        self._inputs, outputs = self._get_inputs(sample)[rows], np.nan_to_num(_get_outputs(sample)[rows])
        self._min_scales = (
            0.01 * self._get_inputs(other).std(axis=0) + 1e-4 * abs(self._inputs).max(axis=0) + 1e-6
        )
        self._regression = KernelRegression(
            self._inputs, outputs, self.segment_ids, self._min_scales, is_linear=len(rows) > _MAX_RADIAL_ROWS
        )
        self._max_novelty = np.quantile(self._regression.held_out.novelty, _NOVELTY_QUANTILE)
        self.errors = self.memoryless_errors = outputs - self._regression.held_out.outputs
        self.deviations = outputs.std(axis=0)
        other_deviations = np.append(np.nan_to_num(_get_outputs(other)[:, :-1]).std(axis=0), 0)
        precisions = (
            np.append(1e-5 * abs(sample.states).max(axis=0), 1e-3 * abs(outputs[:, -1]).mean()) + 1e-6
        )
        self.negligible_errors = (
            _NEGLIGIBLE_ERROR * np.maximum(self.deviations, other_deviations) + precisions
        )
        self.uses_history, self._history = np.zeros(outputs.shape[1], bool), _NO_HISTORY
        if template is None:
            self._select_history(sample, rows, outputs)
        elif template.history_length and (
            fitted := self._fit_history(sample, rows, outputs, template._history)
        ):
            self._use_history(*fitted, template._history, template.uses_history)

    @property
    def history_length(self) -> int:
        return self._history.length

    def compute_typical_errors(self, errors: np.ndarray) -> np.ndarray:
        """Return a high quantile of each column's size, or the negligible error if that is larger."""
        return np.maximum(compute_size_quantile(errors, _ERROR_QUANTILE), self.negligible_errors)

    def compute_errors(self, sample: Sample, rows: np.ndarray, is_memoryless: bool = False) -> np.ndarray:
        """Return the outputs of `rows` minus their predictions. NaN is unknown."""
        predictions = self._regression.predict(self._get_inputs(sample)[rows])
        if self.uses_history.any() and not is_memoryless:
            from_history = self._history_regression.predict(
                self._get_history_inputs(sample, self._history)[rows]
            )
            predictions = np.where(self.uses_history, from_history, predictions)
        return _get_outputs(sample)[rows] - predictions

    def select_covered_rows(self, sample: Sample, max_count: int) -> np.ndarray:
        """Return rows of `sample` near the fitted ones, and no more novel than a held-out segment."""
        rows, inputs = (
            np.flatnonzero(sample.is_in_bounds & (sample.next_observation_indices >= 0)),
            self._get_inputs(sample),
        )
        if len(rows) > max_count:
            center, scales = self._inputs.mean(axis=0), np.maximum(self._inputs.std(axis=0), self._min_scales)
            anchors = self._inputs[:: len(self._inputs) // _ANCHOR_COUNT | 1]
            distances = compute_squared_distances(
                (inputs[rows] - center) / scales, (anchors - center) / scales
            )
            relative_distances = (distances / (distances.min(axis=0) + 1e-3)).min(axis=1)
            nearest = np.argsort(relative_distances, kind="stable")[:max_count]
            nearest.sort()
            rows = rows[nearest]
        return rows[self._regression.compute_novelty(inputs[rows]) <= self._max_novelty]

    def _get_inputs(self, sample: Sample) -> np.ndarray:
        steps = [np.log1p(np.maximum(sample.steps, 0))] if self._uses_steps else []
        return np.column_stack([sample.states, sample.encoded_actions, *steps])

    def _get_history_inputs(self, sample: Sample, history: _History) -> np.ndarray:
        """Append the previous changes and actions, which are NaN where they are unknown."""
        length = history.length
        steps = np.column_stack([sample.next_states - sample.states, sample.encoded_actions])
        previous = np.column_stack([np.roll(steps, lag, axis=0) for lag in range(1, length + 1)])
        previous[np.arange(len(sample)) - np.flatnonzero(sample.is_first)[sample.segment_ids] < length] = (
            np.nan
        )
        if history == _SHORT_HISTORY:
            previous[sample.steps == 0] = 0
        return np.column_stack([self._get_inputs(sample), previous, sample.is_first])

    def _select_history(self, sample: Sample, rows: np.ndarray, outputs: np.ndarray) -> None:
        memoryless = self.compute_typical_errors(self.errors)
        if (memoryless > _SHORT_HISTORY_GAIN * self.negligible_errors).any() and (
            fitted := self._fit_history(sample, rows, outputs, _SHORT_HISTORY)
        ):
            self._use_history(
                *fitted,
                _SHORT_HISTORY,
                _SHORT_HISTORY_GAIN * self.compute_typical_errors(fitted[1]) < memoryless,
            )
        if self.uses_history[:-1].any() and len(rows) <= _MAX_RADIAL_ROWS:
            self._try_nonlinear_history(sample, rows, outputs)
        is_noisy = self.compute_typical_errors(self.errors) > 5 * self.negligible_errors
        min_row_count = _MIN_ROWS_PER_FEATURE * self._inputs.shape[1] * _LONG_HISTORY.length
        if is_noisy[:-1].any() and (
            fitted := self._fit_history(sample, rows, outputs, _LONG_HISTORY, min_row_count)
        ):
            typical_errors = self.compute_typical_errors(fitted[1])
            current_errors = self.compute_typical_errors(np.where(np.isnan(fitted[1]), np.nan, self.errors))
            is_better = (_LONG_HISTORY_GAIN * typical_errors < memoryless) & (
                np.sqrt(_LONG_HISTORY_GAIN) * typical_errors < current_errors
            )
            if (is_better & is_noisy)[:-1].any():
                self._use_history(*fitted, _LONG_HISTORY, is_better | self.uses_history)

    def _try_nonlinear_history(self, sample: Sample, rows: np.ndarray, outputs: np.ndarray) -> None:
        """Use it if it clearly beats the linear model, as for an angle whose velocity is not observed."""
        if fitted := self._fit_history(sample, rows, outputs, _NONLINEAR_HISTORY):
            linear_errors = np.where(np.isnan(fitted[1]), np.nan, self.errors)
            is_better = _SHORT_HISTORY_GAIN * self.compute_typical_errors(
                fitted[1]
            ) < self.compute_typical_errors(linear_errors)
            if is_better[:-1].any():
                self._use_history(*fitted, _NONLINEAR_HISTORY, is_better | self.uses_history)

    def _fit_history(
        self,
        sample: Sample,
        rows: np.ndarray,
        outputs: np.ndarray,
        history: _History,
        min_row_count: int = MIN_ROWS,
    ) -> tuple[KernelRegression, np.ndarray] | None:
        """Return a model and its held-out errors, or None if too few rows have such a history."""
        inputs = self._get_history_inputs(sample, history)[rows]
        if len(known := np.flatnonzero(np.isfinite(inputs).all(axis=1))) < min_row_count:
            return None
        min_scales = np.append(
            self._min_scales, 1e-3 * inputs[known, len(self._min_scales) :].std(axis=0) + 1e-6
        )
        regression = KernelRegression(
            inputs[known], outputs[known], self.segment_ids[known], min_scales, history.is_linear
        )
        errors = np.full_like(outputs, np.nan)
        errors[known] = outputs[known] - regression.held_out.outputs
        return regression, errors

    def _use_history(
        self, regression: KernelRegression, errors: np.ndarray, history: _History, is_used: np.ndarray
    ) -> None:
        self._history_regression, self._history, self.uses_history = (
            regression,
            history if is_used.any() else _NO_HISTORY,
            is_used,
        )
        self.errors = np.where(is_used, errors, self.memoryless_errors)


def compute_size_quantile(values: np.ndarray, quantile: float) -> np.ndarray:
    """Return the `quantile` of each column's absolute values that are not NaN, or 0 if those are too few."""
    counts = np.isfinite(values).sum(axis=0)
    sizes = np.sort(abs(values), axis=0)[(quantile * (counts - 1)).astype(int), np.arange(values.shape[1])]
    return np.where(counts >= MIN_ROWS, sizes, 0)


def _get_outputs(sample: Sample) -> np.ndarray:
    return np.column_stack([sample.next_states - sample.states, sample.rewards])
