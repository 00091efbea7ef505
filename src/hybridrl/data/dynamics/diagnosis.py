"""The likely cause of a mismatch, and the reading of the dataset that removes it, if one clearly does."""

from typing import Any, Literal, NamedTuple

import numpy as np

from hybridrl.data.dynamics.comparison import UNCONFIRMED_SCORE, Comparator, Comparison, Discrepancy
from hybridrl.data.dynamics.readings import Reading, list_dynamics_readings, list_reward_readings
from hybridrl.data.dynamics.samples import Sample
from hybridrl.data.dynamics.start_states import starts_one_step_late

type _Outcome = Literal["dynamics", "reward"]

_COLUMNS: dict[_Outcome, slice] = {"dynamics": slice(None, -1), "reward": slice(-1, None)}
_SCREENED_ROWS = 96
_FINALIST_COUNT = 2
_MIN_COMMON_ROWS = 20
_MAX_FITTING_SCORE = 0.8
_MIN_IMPROVEMENT = 2.0  # The factor by which a reading must lower some output's error.
_MIN_SHIFT_IMPROVEMENT = 1.3  # Suffices for a shift of the observations that the start states show too.
_MAX_DETERIORATION = 1.5  # The factor by which it may raise another's.
_DECISIVE_IMPROVEMENT = 8.0  # From here on, the dataset is misread even if the reading does not fit.
_RIVAL_RATIO = 1.25  # Two readings whose improvements are closer than this factor are not distinguished.
_OUTLIER_ERROR = 4.0  # In units of the simulator's own error.
_MIN_MIXED_FRACTION = 0.1
_MIN_LOSS_INCREASE = 0.25  # For each row.
_EXPLAINED_FRACTION = 0.9
TERMINATION_CAUSE = "another rule for terminating, or end flags that mark truncations as terminations"


class Diagnosis(NamedTuple):
    readings: tuple[Reading, ...]  # Each is clearly right.
    comparison: Comparison  # Under `readings`.
    cause: str | None = None  # Of the mismatch that remains.
    is_misread: bool = False  # The rows are clearly not transitions, and no reading repairs them.
    suspect: Reading | None = None  # The reading that `cause` names.


class _Candidate(NamedTuple):
    reading: Reading
    sample: Sample
    comparison: Comparison
    improvement: float
    fits: bool
    is_mixed: bool  # Whether some segments fit only with the reading, and others only without it.


def diagnose(comparator: Comparator, logged: Sample, simulated: Sample, may_reread: bool) -> Diagnosis:
    """Compare `logged` with the simulator, and explain any mismatch.

    A reading is compared with the stored rows on the same rows and under the same model. That is far more
    sensitive than the comparison alone, so it may reveal a mismatch too.

    Args:
        comparator: Built from `simulated`.
        logged: The dataset's rows.
        simulated: The simulator's steps.
        may_reread: If false, a reading that fits is only named as the cause.
    """
    comparison = comparator.compare(logged)
    readings: list[Reading] = []
    for outcome in _COLUMNS:
        is_mismatch = getattr(comparison, outcome).is_mismatch
        candidates = _find_candidates(comparator, logged, simulated, comparison, outcome)
        if not candidates:
            if is_mismatch:
                cause = "other dynamics" if outcome == "dynamics" else _explain_rewards(logged, comparison)
                return Diagnosis(tuple(readings), comparison, cause)
            continue
        best, rivals = candidates[0], _list_rivals(candidates)
        is_convention = all(reading.is_recording_convention for reading in rivals)
        # A simulator with a dead time that the real system lacks has the same symptom, except at resets.
        if best.reading.kind == "post_action_observations" and best.comparison.uses_history:
            is_convention &= starts_one_step_late(logged, simulated)
        # While the dynamics are in doubt, a misaligned observation may be what makes the rewards differ.
        is_certain = (
            best.fits
            and len(rivals) == 1
            and not best.is_mixed
            and best.comparison.dynamics.score != UNCONFIRMED_SCORE
        )
        if may_reread and is_convention and is_certain:
            logged, comparison = best.sample, best.comparison
            readings.append(best.reading)
            continue
        if not is_mismatch:
            detail = (
                f"another reading of its rows lowers a model's error by a factor of {best.improvement:.2g}"
            )
            changes: dict[str, Any] = {
                outcome: Discrepancy(max(1, best.improvement / _MIN_IMPROVEMENT), detail=detail)
            }
            comparison = comparison._replace(**changes)
        cause = (
            ", or ".join(dict.fromkeys(reading.description for reading in rivals))
            + ", in a part of its rows" * best.is_mixed
        )
        is_decisive = best.improvement >= _DECISIVE_IMPROVEMENT and best.reading.kind != "shifted_rewards"
        is_misread = (is_convention and is_decisive) or (best.fits and logged.is_in_bounds.mean() < 0.5)
        return Diagnosis(tuple(readings), comparison, cause, bool(is_misread), best.reading)
    return Diagnosis(
        tuple(readings), comparison, TERMINATION_CAUSE if comparison.termination.is_mismatch else None
    )


def is_right_as_stored(comparator: Comparator, sample: Sample, reading: Reading) -> bool:
    """Whether `reading` clearly raises the errors of `sample`."""
    rows = np.arange(len(sample))[:: len(sample) // _SCREENED_ROWS | 1]
    stored, reread = (
        _compute_losses(errors[:, _COLUMNS["reward" if reading.changes_rewards else "dynamics"]])
        for errors in (
            comparator.compute_errors(part, rows) for part in (sample, reading.apply_to_sample(sample))
        )
    )
    return bool(np.nansum(reread - stored) > _MIN_LOSS_INCREASE * np.isfinite(reread - stored).sum())


def _list_rivals(candidates: list[_Candidate]) -> list[Reading]:
    """Return the reading of the first of `candidates`, and those that are about as good."""
    best = candidates[0]
    return [
        other.reading
        for other in candidates
        if _RIVAL_RATIO * other.improvement > best.improvement
        and other.fits == best.fits
        # With symmetric bounds, normalization is a factor too.
        and (best.reading.kind, other.reading.kind) != ("normalized_actions", "scaled_actions")
    ]


def _find_candidates(
    comparator: Comparator, logged: Sample, simulated: Sample, comparison: Comparison, outcome: _Outcome
) -> list[_Candidate]:
    """Return the readings that clearly lower the error of `outcome`, the best first."""
    discrepancy, columns, rows = getattr(comparison, outcome), _COLUMNS[outcome], comparison.rows
    if discrepancy.score is None and (outcome == "reward" or not logged.observations):
        return []
    is_late = outcome == "dynamics" and starts_one_step_late(logged, simulated)
    least_improvement = _MIN_SHIFT_IMPROVEMENT if is_late else _MIN_IMPROVEMENT
    if not len(rows):
        rows = np.arange(len(logged))
    rows = rows[:: len(rows) // (4 * _SCREENED_ROWS) | 1]
    if (
        discrepancy.score is not None
        and _compute_rms(comparator.compute_errors(logged, rows)[:, columns]).max() < least_improvement
    ):
        return []
    readings = (
        list_dynamics_readings(logged, simulated) if outcome == "dynamics" else list_reward_readings(logged)
    )
    samples, rows = (
        [reading.apply_to_sample(logged) for reading in readings],
        rows[:: len(rows) // _SCREENED_ROWS | 1],
    )
    stored_losses, *all_losses = (
        _compute_losses(comparator.compute_errors(sample, rows)[:, columns]) for sample in (logged, *samples)
    )
    # Each row takes the lower loss, so that a reading which fits only a part of the dataset is found too.
    reductions = stored_losses - np.array(all_losses).reshape(-1, len(rows))
    gains = np.nansum(reductions.clip(0), axis=1)
    if discrepancy.score is None:  # The stored rows may have no loss at all.
        gains = np.array([1 / (1e-3 + np.nan_to_num(losses, nan=10).mean()) for losses in all_losses])
    min_gain = 0 if discrepancy.score is None else 0.1 * np.nansum(stored_losses)
    finalists = [
        index for index in np.argsort(-gains, kind="stable")[:_FINALIST_COUNT] if gains[index] > min_gain
    ]
    candidates = [
        _evaluate_reading(comparator, logged, readings[index], samples[index], outcome) for index in finalists
    ]

    def is_evident(candidate: _Candidate) -> bool:
        is_shift = candidate.reading.kind == "post_action_observations"
        if candidate.improvement < (least_improvement if is_shift else _MIN_IMPROVEMENT):
            return False
        is_decisive = candidate.improvement >= _DECISIVE_IMPROVEMENT
        return candidate.fits or (
            is_decisive and (candidate.is_mixed or (discrepancy.is_mismatch and outcome == "dynamics"))
        )

    return sorted(
        filter(is_evident, filter(None, candidates)),
        key=lambda item: (not item.fits, item.reading.kind != "normalized_actions", -item.improvement),
    )


def _evaluate_reading(
    comparator: Comparator, logged: Sample, reading: Reading, sample: Sample, outcome: _Outcome
) -> _Candidate | None:
    comparison = comparator.compare(sample)
    if (score := getattr(comparison, outcome).score) is None:
        return None
    rows = comparison.rows
    stored, reread = (
        abs(comparator.compute_errors(part, rows)[:, _COLUMNS[outcome]]) for part in (logged, sample)
    )
    # A reading must not gain from the rows that it drops.
    if (is_common := np.isfinite(stored + reread).all(axis=1)).sum() < _MIN_COMMON_ROWS:
        return None
    rows, stored, reread = rows[is_common], stored[is_common], reread[is_common]
    # Subtracting the previous row also removes a constant offset, but not from an episode's first reward.
    first_errors = reread[sample.steps[rows] == 0]
    # A model that needs the previous step has no error for that reward, and its rewards are not constant.
    may_be_offset = (
        (first_errors > _OUTLIER_ERROR).mean() >= 0.5 if len(first_errors) else not comparison.uses_history
    )
    if reading.kind == "cumulative_rewards" and may_be_offset:
        return None
    segment_ids = logged.segment_ids[rows]
    is_repaired, is_broken = (
        (first.max(axis=1) > _OUTLIER_ERROR) & (first.max(axis=1) > _OUTLIER_ERROR * second.max(axis=1))
        for first, second in ((stored, reread), (reread, stored))
    )
    repaired_counts, broken_counts = (
        np.bincount(segment_ids, is_repaired),
        np.bincount(segment_ids, is_broken),
    )
    is_intact = ((broken_counts >= 2) & (repaired_counts == 0))[segment_ids]  # Right as it was stored.
    is_mixed = _MIN_MIXED_FRACTION <= is_intact.mean() <= 1 - _MIN_MIXED_FRACTION
    kept = ~is_intact if is_mixed else slice(None)
    ratios = np.maximum(_compute_rms(stored[kept]), 1) / np.maximum(_compute_rms(reread[kept]), 1)
    if ratios.max() < _MIN_SHIFT_IMPROVEMENT or ratios.min() < 1 / _MAX_DETERIORATION:
        return None
    return _Candidate(
        reading,
        sample,
        comparison,
        float(ratios.max()),
        score <= _MAX_FITTING_SCORE and not is_mixed,
        bool(is_mixed),
    )


def _compute_rms(errors: np.ndarray) -> np.ndarray:
    """Return each column's root mean square, with its few largest errors lowered to the next largest."""
    errors = np.sort(abs(np.nan_to_num(errors)), axis=0)
    limits = errors[max(0, len(errors) - 5 - len(errors) // 64)]
    return (errors.clip(max=limits) ** 2).mean(axis=0) ** 0.5


def _compute_losses(errors: np.ndarray) -> np.ndarray:
    """Return each row's Cauchy loss, or NaN if none of its errors is known."""
    return np.where(np.isfinite(errors).any(axis=1), np.nansum(np.log1p(np.square(errors)), axis=1), np.nan)


def _explain_rewards(logged: Sample, comparison: Comparison) -> str:
    """Name the function that maps the simulator's rewards to the dataset's."""
    if not np.nan_to_num(logged.rewards).any():
        return "its rewards are missing, since all are 0"
    low, high, is_known = (
        np.nanmin(logged.rewards),
        np.nanmax(logged.rewards),
        np.isfinite(comparison.expected_rewards + logged.rewards[comparison.rows]),
    )
    rewards, expected = logged.rewards[comparison.rows][is_known], comparison.expected_rewards[is_known]
    if comparison.reward.cause or not len(rewards):
        return comparison.reward.cause or "another reward function"
    factor = rewards @ expected / max(expected @ expected, 1e-30)
    offset = np.mean(rewards - expected)
    is_clipped = ((rewards == low) & (expected < low)) | ((rewards == high) & (expected > high))
    hypotheses = {
        f"its rewards are the simulator's times {factor:.3g}": factor * expected,
        f"its rewards are the simulator's plus {offset:.3g}": expected + offset,
    }
    if is_clipped.any() and (low < high or np.ptp(expected) > 0.1 * abs(offset)):
        bound = low if (rewards == low).sum() > (rewards == high).sum() else high
        hypotheses = {f"its rewards are clipped at {bound:.4g}": expected.clip(low, high)} | hypotheses
    residuals = {cause: np.square(rewards - values).sum() for cause, values in hypotheses.items()}
    cause = min(residuals, key=residuals.__getitem__)
    is_explained = residuals[cause] <= (1 - _EXPLAINED_FRACTION) * np.square(rewards - expected).sum()
    return cause if is_explained else "another reward function"
