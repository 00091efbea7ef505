"""Comparison by a one-step model of the simulator, on the dataset's rows that its steps cover.

A model's error is evidence only relative to its own held-out error, on inputs that are no more novel. Even
there it may have missed an event, such as a grasp, that only the dataset's policy brings about. So a model
of the dataset must also fail on the simulator's steps.
"""

import numpy as np

from hybridrl.data.dynamics.comparison import UNCONFIRMED_SCORE, Comparison, Discrepancy
from hybridrl.data.dynamics.one_step_model import MIN_ROWS, OneStepModel, compute_size_quantile
from hybridrl.data.dynamics.samples import Sample, list_feature_names

_MIN_SEGMENTS = 4
_MAX_COMPARED_ROWS = 256
_ERROR_RATIO = 3.0  # Of the dataset's typical error to the held-out one, from which it is a mismatch.
# The same, where a long history leaves only light-tailed noise: this margin, plus so many standard errors.
_NOISE_ERROR_RATIO, _NOISE_Z = 1.1, 4.5
_MAX_NOISE_ROWS = 3072
_LIGHT_TAIL_RATIO = 2.3  # Of the 0.98 quantile to the typical error. A normal distribution has 1.8.
_REVERSE_ERROR_RATIO = 2.0
_SUBTLE_REVERSE_ERROR_RATIO = 1.25  # For a bias, and for noise.
_PRECISE_ERROR, _PRECISE_REWARD_ERROR = 0.1, 0.02  # As a fraction of an output's standard deviation.
_MIN_BIAS_Z = 5.0
_EARLY_STEPS = 2
_MIN_CLIPPED_ROWS = 8


class ModelComparator:
    """A `Comparator` for real-valued observations or actions.

    Args:
        simulated: The simulator's steps.
        logged: The dataset's rows as they were read. They set only scales and rounding.
        uses_steps: Whether the time step is an input.
        replays_dataset: Whether `simulated` took the dataset's actions. Only then do both sources have
            similar hidden states and events, so that the more sensitive tests are valid.
    """

    def __init__(self, simulated: Sample, logged: Sample, uses_steps: bool, replays_dataset: bool):
        self._simulated = simulated = simulated.round_like(logged)
        self._uses_steps, self._replays_dataset = uses_steps, replays_dataset
        self._model = model = OneStepModel(simulated, np.arange(len(simulated)), logged, uses_steps)
        self._typical_errors = typical_errors = model.compute_typical_errors(model.errors)
        rare_errors = compute_size_quantile(model.errors, 0.98)
        self._is_noise = (
            replays_dataset
            & (model.history_length > 1)
            & model.uses_history
            & (typical_errors < rare_errors)
            & (rare_errors < _LIGHT_TAIL_RATIO * typical_errors)
        )
        # An error that the simulator itself shows in a few percent of its steps is not a mismatch.
        self._thresholds = np.maximum(_ERROR_RATIO * typical_errors, 1.2 * rare_errors)
        clipped_errors = model.errors.clip(-self._thresholds, self._thresholds)
        variances = np.nanmean(clipped_errors**2, axis=0)
        self._error_units = np.maximum(variances**0.5, model.negligible_errors)
        # Just after a reset the states are close together, so a model of those steps alone is more exact.
        early_rows, self._early_comparator = np.flatnonzero(simulated.steps < _EARLY_STEPS), None
        if replays_dataset and uses_steps and 2 * MIN_ROWS <= len(early_rows) < len(simulated):
            self._early_comparator = ModelComparator(simulated.take(early_rows), logged, True, True)

    def compute_errors(self, sample: Sample, rows: np.ndarray) -> np.ndarray:
        return self._model.compute_errors(sample, rows) / self._error_units

    def compare(self, sample: Sample) -> Comparison:
        model, clipping = self._model, self._compare_reward_bounds(sample)
        rows = model.select_covered_rows(sample, _MAX_COMPARED_ROWS)
        if len(rows) < MIN_ROWS or len(set(sample.segment_ids[rows].tolist())) < _MIN_SEGMENTS:
            return Comparison(reward=clipping or Discrepancy())
        errors = model.compute_errors(sample, rows)
        ratios = model.compute_typical_errors(errors) / self._thresholds
        if self._is_noise.any():
            ratios = np.maximum(ratios, self._is_noise * self._score_noise(sample))
        scores = np.maximum(ratios, self._score_bias(sample, rows)) if self._replays_dataset else ratios
        if (scores >= 1).any():
            is_confirmed = self._confirm_in_reverse(sample, rows, self._is_noise | (ratios < 1))
            own_rewards, rewards = self._simulated.rewards, sample.rewards[rows]
            is_outside = (rewards < own_rewards.min()) | (rewards > own_rewards.max())
            is_confirmed[-1] |= self._replays_dataset and is_outside.mean() > 0.5
            scores = np.where(is_confirmed, scores, scores.clip(max=UNCONFIRMED_SCORE))
        names = [*list_feature_names(sample.spaces), "the reward"]

        def summarize(columns: np.ndarray, precise_error: float) -> Discrepancy:
            if not len(columns) or np.isnan(errors[:, columns]).all():
                return Discrepancy()
            worst = columns[scores[columns].argmax()]
            detail = (
                f"over {len(rows):,} comparable rows, a model of the simulator misses {names[worst]} by "
                f"{_compute_mean_size(errors[:, worst]):.3g} in the dataset, "
                f"and by {_compute_mean_size(model.errors[:, worst]):.3g} in the simulator"
            )
            is_precise = self._typical_errors <= np.maximum(
                precise_error * model.deviations, model.negligible_errors
            )
            if self._is_noise[worst] and ratios[worst] == scores[worst]:
                detail = (
                    f"a model of the simulator that sees {model.history_length} past steps predicts "
                    f"{names[worst]} worse in the dataset than in the simulator"
                )
            return Discrepancy(
                float(scores[worst]),
                bool(is_precise[columns].all()),
                detail,
                has_hidden_state=bool(self._is_noise[worst]),
            )

        columns = np.arange(len(scores))
        dynamics, reward = (
            summarize(columns[:-1], _PRECISE_ERROR),
            summarize(columns[-1:], _PRECISE_REWARD_ERROR),
        )
        early_rows = np.flatnonzero((sample.steps >= 0) & (sample.steps < _EARLY_STEPS))
        if self._early_comparator and len(early_rows) and not dynamics.is_mismatch:
            early = self._early_comparator.compare(sample.take(early_rows)).dynamics
            dynamics = early if early.is_mismatch else dynamics
        if clipping and not reward.is_mismatch:
            reward = clipping
        return Comparison(
            dynamics,
            reward,
            Discrepancy(),
            rows,
            sample.rewards[rows] - errors[:, -1],
            bool(model.uses_history[:-1].any()),
        )

    def _score_noise(self, sample: Sample) -> np.ndarray:
        """Score a small excess of error, which a lag or a dead time leaves only in transients."""
        model = self._model
        errors = model.compute_errors(sample, model.select_covered_rows(sample, _MAX_NOISE_ROWS))
        variances = sum(
            1 / np.maximum(np.isfinite(values).sum(axis=0), 1) for values in (errors, model.errors)
        )
        return (
            model.compute_typical_errors(errors)
            / self._typical_errors
            / (_NOISE_ERROR_RATIO + _NOISE_Z * np.sqrt(variances))
        )

    def _score_bias(self, sample: Sample, rows: np.ndarray) -> np.ndarray:
        """Score a mean error that exceeds the held-out error. Only whole segments are independent."""
        model = self._model
        limits = _ERROR_RATIO * model.compute_typical_errors(model.memoryless_errors)
        errors = np.nan_to_num(model.compute_errors(sample, rows, is_memoryless=True)).clip(-limits, limits)
        own_errors = model.memoryless_errors.clip(-limits, limits)
        variances = _compute_mean_variance(errors, sample.segment_ids[rows]) + _compute_mean_variance(
            own_errors, model.segment_ids
        )
        min_bias = np.maximum(own_errors.std(axis=0), _ERROR_RATIO * model.negligible_errors)
        return abs(errors.mean(axis=0)) / np.maximum(min_bias, _MIN_BIAS_Z * np.sqrt(variances))

    def _confirm_in_reverse(self, sample: Sample, rows: np.ndarray, is_subtle: np.ndarray) -> np.ndarray:
        """Return the outputs for which a model of `rows` also mispredicts the simulator's steps."""
        simulated = self._simulated
        model = OneStepModel(sample, rows, simulated, self._uses_steps, self._model)
        if len(covered_rows := model.select_covered_rows(simulated, _MAX_COMPARED_ROWS)) < MIN_ROWS:
            if not self._replays_dataset:
                return np.zeros_like(is_subtle)
            covered_rows = np.arange(len(simulated))
        errors = model.compute_errors(simulated, covered_rows)
        own_errors = model.compute_typical_errors(model.errors).clip(self._typical_errors)
        ratios = model.compute_typical_errors(errors) / own_errors
        if not self._replays_dataset:
            return ratios >= _ERROR_RATIO
        return ratios >= np.where(is_subtle, _SUBTLE_REVERSE_ERROR_RATIO, _REVERSE_ERROR_RATIO)

    def _compare_reward_bounds(self, sample: Sample) -> Discrepancy | None:
        """Detect rewards that are all 0, or that accumulate at a bound which the simulator's cross."""
        rewards, own_rewards = sample.rewards[np.isfinite(sample.rewards)], self._simulated.rewards
        if len(rewards) and not rewards.any() and 2 * np.count_nonzero(own_rewards) > len(own_rewards):
            return Discrepancy(1.0, detail="most of the simulator's steps have a reward, and no sampled row")
        if not len(rewards) or np.ptp(rewards) == 0 or 2 * len(set(own_rewards.tolist())) < len(own_rewards):
            return None
        for sign, bound in ((1, rewards.max()), (-1, rewards.min())):
            count, excesses = (rewards == bound).sum(), sign * (own_rewards - bound)
            crossing_count = (excesses > self._model.negligible_errors[-1]).sum()
            if (
                count >= max(_MIN_CLIPPED_ROWS, 0.02 * len(rewards))
                and bound
                and crossing_count >= _MIN_CLIPPED_ROWS
                and excesses.all()
            ):
                detail = (
                    f"{count:,} of {len(rewards):,} sampled rewards equal their bound of {bound:.4g}, "
                    f"which {crossing_count:,} simulator steps crossed"
                )
                return Discrepancy(1.0, False, detail, f"its rewards are clipped at {bound:.4g}")
        return None


def _compute_mean_size(values: np.ndarray) -> float:
    return np.nansum(abs(values)) / max(np.isfinite(values).sum(), 1)


def _compute_mean_variance(values: np.ndarray, segment_ids: np.ndarray) -> np.ndarray:
    """Return the cluster-robust variance of each column's mean."""
    sums = np.add.reduceat(values - values.mean(axis=0), np.flatnonzero(np.diff(segment_ids, prepend=-1)))
    return np.square(sums).sum(axis=0) / len(values) ** 2 * len(sums) / max(len(sums) - 1, 1)
