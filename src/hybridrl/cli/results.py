"""Format the results of `evaluate` and of a run for the terminal."""

from typing import TYPE_CHECKING

from hybridrl.reports.metrics import INFO_METRICS, RETURN, STEP_KEYS, Record, get_total_steps
from hybridrl.reports.number_format import format_count

if TYPE_CHECKING:
    from hybridrl.runs.training.results import Run


def describe_score(result: Record) -> str:
    """Format the result of `evaluate`. It has a verdict only if a baseline was given."""
    return "\n".join(_describe_episodes(result, always_show_verdict=False))


def describe_run(run: Run) -> str:
    return describe_summary(run.summary) + ("" if run.folder is None else f"\nThe run is in {run.folder}.")


def describe_summary(summary: Record | None) -> str:
    """Format a run's summary, which is None if the run has not finished."""
    lines = _describe_episodes(summary, always_show_verdict=True)
    if summary is not None:
        parts = [
            f"{summary[key]:,} {use}"
            for use, key in STEP_KEYS.items()
            if use != "repeated" or summary.get(key)
        ]
        lines.append(
            f"{summary['algo']} took {format_count(get_total_steps(summary), 'simulator step')} in total "
            f"({', '.join(parts)}) and {summary['seconds']:.1f} s."
        )
    return "\n".join(lines)


def _describe_episodes(result: Record | None, always_show_verdict: bool) -> list[str]:
    from hybridrl.reports.significance import compute_verdict, has_baseline  # Imports NumPy.

    verdict = compute_verdict(result)
    if result is None or (mean_return := RETURN.get_estimate(result)) is None:
        return [verdict.sentence]
    episodes = format_count(result["episodes"], "fresh episode")
    lines = [f"Return {RETURN.format_estimate(mean_return)} over {episodes}."]
    if not has_baseline(result) or verdict.difference is None:  # Otherwise the verdict has these metrics.
        estimates = {metric: metric.get_estimate(result) for metric in INFO_METRICS}
        lines += [
            f"{metric.label} {metric.format_estimate(value)}." for metric, value in estimates.items() if value
        ]
    if always_show_verdict or has_baseline(result):
        lines.append(verdict.sentence)
    return [*lines, *verdict.notes]
