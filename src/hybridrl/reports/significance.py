"""The verdict of a run: whether its policy beats the baseline or the offline dataset, at 95% confidence."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from hybridrl.core.statistics import compute_t_quantile
from hybridrl.reports.metrics import DIFFERENCE, INFO_METRICS, RETURN, SUCCESS_RATE, Estimate, Record
from hybridrl.reports.number_format import format_count, format_number, format_percent, to_finite

_MIN_OFFLINE_EPISODES = 20  # With fewer, a note warns that Student's interval is unreliable.
_RELATIVE_TOLERANCE = 1e-6  # Returns are sums of float32 rewards.


class Verdict(NamedTuple):
    outcome: str  # better, worse, inconclusive or not_comparable.
    headline: str
    detail: str  # For not_comparable, the cause.
    difference: Estimate | None = None  # The policy's mean return minus the reference's.
    notes: tuple[str, ...] = ()

    @property
    def sentence(self) -> str:
        return f"{self.headline}. {self.detail}"


def compute_verdict(summary: Record | None) -> Verdict:
    """Compare the policy with the baseline if there is one, and otherwise with the offline dataset.

    Args:
        summary: A run's summary, or the result of `evaluate`. It is None for an unfinished run.
    """
    if summary is None:
        cause = "Its policy has had no final evaluation, and the best result so far may be due to chance."
        return Verdict("not_comparable", "This run has not finished", cause)
    if (policy := RETURN.get_estimate(summary)) is None:
        cause = "No evaluation episode in a simulator measured its return."
        return Verdict("not_comparable", "The policy is unverified", cause)
    verdict, notes = _compare_with_dataset(summary, policy), []
    if has_baseline(summary):
        if summary.get("log_return_mean") is not None or summary.get("log_not_comparable_cause"):
            notes.append(verdict.sentence)
        verdict = _compare_with_baseline(summary, policy)
    return verdict._replace(notes=(*notes, *_generate_notes(summary, policy)))


def has_baseline(summary: Record) -> bool:
    return summary.get("baseline") is not None or summary.get("baseline_return_mean") is not None


def estimate_offline_return(summary: Record) -> Estimate | None:
    """Return the offline dataset's mean with Student's interval, or None if it is absent or incomparable.

    A small dataset often lacks a rare outcome, which biases both its mean and its variance. Were the two
    sides equal they would share one variance, so the interval uses the larger standard deviation.
    """
    mean, std, count = (
        to_finite(summary.get(f"log_{key}")) for key in ("return_mean", "return_std", "episodes")
    )
    if mean is None or summary.get("log_not_comparable_cause"):
        return None
    if std is None or count is None or count < 2:
        return Estimate(mean, None, None)
    std = max(std, to_finite(summary.get("return_std")) or 0)
    margin = compute_t_quantile(0.975, count - 1) * std / math.sqrt(count)
    return Estimate(mean, mean - margin, mean + margin)


def _compare_with_baseline(summary: Record, policy: Estimate) -> Verdict:
    baseline, difference = RETURN.get_estimate(summary, "baseline_"), DIFFERENCE.get_estimate(summary)
    if baseline is None or difference is None:
        cause = "The step budget ended before the baseline completed an episode."
        return Verdict("not_comparable", "Not comparable with the baseline", cause)
    verdict = _classify_difference("baseline", policy, baseline, difference, _is_constant(summary))
    sentences = [
        f"{metric.label}: policy {metric.format_estimate(policy_value, '')}, "
        f"baseline {metric.format_estimate(metric.get_estimate(summary, 'baseline_'), '')}."
        for metric in INFO_METRICS
        if (policy_value := metric.get_estimate(summary))
    ]
    pair_count = to_finite(summary.get("baseline_episodes")) or to_finite(summary.get("episodes")) or 0
    scope = (
        f"The difference is over the {pair_count:,.0f} seeds that both ran, "
        "and assumes that no seed has a larger gap than those did."
    )
    return verdict._replace(detail=" ".join([verdict.detail, scope, *sentences]))


def _compare_with_dataset(summary: Record, policy: Estimate) -> Verdict:
    if cause := summary.get("log_not_comparable_cause"):
        return Verdict("not_comparable", "Not comparable with the log", str(cause))
    if (offline := estimate_offline_return(summary)) is None:
        cause = "The run had no baseline, and no log with whole episodes and rewards."
        return Verdict("not_comparable", "Nothing to compare with", cause)
    is_constant = _is_constant(summary) and _is_constant(summary, "log_")
    return _classify_difference("log", policy, offline, _subtract_estimates(policy, offline), is_constant)


def _subtract_estimates(first: Estimate, second: Estimate) -> Estimate:
    """Combine two independent, possibly asymmetric intervals by variance estimates recovery (MOVER)."""
    value = first.value - second.value
    if first.low is None or first.high is None or second.low is None or second.high is None:
        return Estimate(value, None, None)
    return Estimate(
        value,
        value - math.hypot(first.value - first.low, second.high - second.value),
        value + math.hypot(first.high - first.value, second.value - second.low),
    )


def _classify_difference(
    name: str, policy: Estimate, reference: Estimate, difference: Estimate, is_constant: bool
) -> Verdict:
    """`name` is "baseline" or "log". `is_constant` is whether the returns have no variance."""
    policy_mean = format_number(policy.value)
    if is_constant and _is_close(policy.value, reference.value):
        detail = f"Every evaluation episode returned {policy_mean}, and the {name} averages the same."
        return Verdict("inconclusive", f"The same as the {name}", detail, difference)
    detail = (
        f"The policy averages {policy_mean} and the {name} {format_number(reference.value)}: "
        f"a difference of {'+' * (difference.value > 0)}{DIFFERENCE.format_estimate(difference)}."
    )
    if difference.low is None or difference.high is None:
        detail += " It has no interval: one side has a single episode, or no recorded standard deviation."
    elif difference.low <= 0 <= difference.high:
        detail += " The interval includes 0. More episodes would narrow it."
    else:
        outcome = "better" if difference.low > 0 else "worse"
        return Verdict(outcome, f"{outcome.capitalize()} than the {name}", detail, difference)
    return Verdict("inconclusive", f"Cannot tell whether it beats the {name}", detail, difference)


def _generate_notes(summary: Record, policy: Estimate) -> Iterator[str]:
    episodes = format_count(summary.get("episodes"), "evaluation episode")
    if summary.get("policy_online_steps") == 0 and (online_steps := to_finite(summary.get("online_steps"))):
        yield (
            "The saved policy is the offline start, from before the first online step: "
            f"{format_count(online_steps, 'online step')} added nothing to it."
        )
    if target_note := _describe_targets(summary):
        yield target_note
    if (failure_rate := to_finite(summary.get("undetected_failure_rate"))) is not None:
        percent = format_percent(failure_rate)
        yield f"{episodes} could have missed a failure that occurs in up to {percent} of episodes."
    if truncated_count := to_finite(summary.get("episodes_cut")):
        yield (
            f"The horizon or episode_limit truncated {format_number(truncated_count)} of {episodes}, "
            "so their returns cover only the steps before the truncation."
        )
    if estimate_offline_return(summary) is None:
        return
    if (best_return := to_finite(summary.get("log_return_best"))) is not None:
        relation = _describe_relation(policy, best_return)
        yield f"The policy's mean {relation} the log's best episode, {format_number(best_return)}."
    if 1 < (offline_count := to_finite(summary.get("log_episodes")) or 0) < _MIN_OFFLINE_EPISODES:
        yield f"The log has only {offline_count:g} episodes, so its interval may miss rare outcomes."


def _describe_relation(policy: Estimate, value: float) -> str:
    if _is_close(policy.value, value):
        return "equals"
    if policy.low is None or policy.high is None or policy.low <= value <= policy.high:
        return "is not distinguishable from"
    return "exceeds even" if policy.value > value else "is below"


def _describe_targets(summary: Record) -> str | None:
    descriptions, is_met = [], True
    for metric, key in ((RETURN, "target_return"), (SUCCESS_RATE, "target_success_rate")):
        if (target := to_finite(summary.get(key))) is not None:
            text = format_percent(target) if metric.is_rate else format_number(target, 6)
            descriptions.append(f"{metric.label.lower()} of {text}")
            mean = metric.get_estimate(summary)
            is_met &= mean is not None and (mean.value >= target or _is_close(mean.value, target))
    if not descriptions:
        return None
    subject = f"The target {' and '.join(descriptions)} {'was' if len(descriptions) == 1 else 'were'}"
    if not summary.get("reached_target"):
        if not is_met:
            return f"{subject} not reached."
        return (
            f"{subject} not confirmed, although the mean is high enough. A target close to the mean needs "
            "many episodes, and a target at the maximum can never be confirmed."
        )
    if "return_floor" not in summary:  # Before 0.5.0, the confirmation had no run-wide error rate.
        return f"{subject} reached in training{'' if is_met else ', but the final evaluation is below it'}."
    floor = to_finite(summary["return_floor"])
    has_floor = floor is not None and summary.get("target_return") is not None
    assumption = f", assuming that no return is below {format_number(floor)}" if has_floor else ""
    return f"{subject} reached, at an error rate of 5% over the whole run{assumption}."


def _is_constant(summary: Record, prefix: str = "") -> bool:
    mean, std = (to_finite(summary.get(f"{prefix}return_{name}")) for name in ("mean", "std"))
    return mean is not None and std is not None and std <= _RELATIVE_TOLERANCE * abs(mean)


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_RELATIVE_TOLERANCE)
