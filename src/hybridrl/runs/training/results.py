"""The result of a run, and its summary."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybridrl.envs.runners.episode_tracker import EpisodeResults
from hybridrl.reports.significance import compute_verdict
from hybridrl.runs.evaluation.summaries import summarize_episodes
from hybridrl.runs.storage.saved_policy import SavedPolicy
from hybridrl.runs.training.offline_data import format_return_statistics
from hybridrl.runs.training.session import TrainingSession


@dataclass(frozen=True)
class Run:
    """The result of `train`, `resume`, `retrain` or `Agent.close`.

    Args:
        policy: The selected policy.
        summary: The content of summary.json.
        metrics: The rows of metrics.jsonl, one for each evaluation.
        folder: The run directory, or None if `out` was not given.
    """

    policy: SavedPolicy
    summary: dict[str, Any]
    metrics: list[dict[str, Any]] = field(repr=False)
    folder: Path | None


def build_summary(session: TrainingSession, env: str | None, outcome: dict[str, Any]) -> dict[str, Any]:
    """Return the content of summary.json, including the verdict.

    Args:
        session: The finished training session.
        env: The environment's name, or None if the run has no simulator.
        outcome: The step counts and the final evaluation. It lacks the evaluation's keys if the run has no
            simulator, and the newer ones if an earlier release stored it.
    """
    config, offline_data = session.plan.run, session.plan.offline_data
    defaults = dict.fromkeys(("target_success_rate", "baseline", "dynamics")) | summarize_episodes(
        EpisodeResults()
    )
    if offline_data is None:
        defaults |= format_return_statistics()
    elif "log_episodes" not in outcome:
        defaults |= offline_data.summarize_returns(config.episode_limit, problems=session.problems)
    summary = {"algo": config.algo, "env": env, "seed": config.seed, "target_return": config.target_return}
    summary |= outcome | {key: value for key, value in defaults.items() if key not in outcome}
    verdict = compute_verdict(summary)
    return summary | {
        "verdict": verdict.outcome,
        "verdict_cause": verdict.detail if verdict.outcome == "not_comparable" else None,
        "learner": session.plan.learner.metrics(session.state),
        "seconds": session.timer.seconds,
        "seconds_by_phase": session.timer.get_seconds_by_phase(),
        "problems": session.problems,
    }
