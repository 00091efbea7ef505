"""What a checkpoint holds beside the replay buffer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from hybridrl.envs.runners.base import RunnerState
from hybridrl.runs.evaluation.evaluator import EvaluatorState


class TrainerCounters(NamedTuple):
    is_evaluated: bool = True  # Whether the latest iteration has been.
    setup_steps: int = 0  # Timing the simulator, and comparing the offline dataset with it.
    repeated_steps: int = 0  # Discarded by a stop, or replayed after it to restore episodes.
    budget_start_step: int = 0  # The online steps when the run was last extended.
    result: dict[str, Any] | None = None  # Of the final evaluation.
    budget_start_evaluation_step: int = 0  # The evaluation runner's steps when the run was last extended.
    training_return_sum: float = 0.0  # Of the training episodes since the latest evaluation.
    training_episode_count: int = 0


@dataclass(frozen=True)
class TrainerState:
    """The part of a checkpoint that only a run with a simulator has."""

    counters: TrainerCounters
    rng_states: list[Any]
    runner: RunnerState
    evaluator: EvaluatorState
    evaluation_steps: int
    stop_conditions: dict[str, Any]
    failed_iteration: int | None = None  # Set if a simulator error stopped the run.
    has_failed_twice: bool = False  # In that same iteration.


@dataclass(frozen=True)
class Checkpoint:
    learner_state: Any
    rollback_state: Any
    iteration_count: int
    rng_state: Any
    priorities: dict[str, Any]  # By buffer.
    metrics: list[dict[str, Any]]
    problems: list[str]
    seconds_by_phase: dict[str, float]
    trainer: TrainerState | None = None


def migrate_checkpoint(stored: dict[str, Any]) -> Checkpoint:
    """Convert the dictionary that serialization format 1 stored."""
    trainer = None
    if "books" in stored:
        runner, evaluator = stored["lanes"], stored["verifier"]
        returns = [
            evaluator["worst_return"],
            *(row["return_mean"] for row in stored["checks"] if "return_mean" in row),
        ]
        trainer = TrainerState(
            stored["books"]._replace(budget_start_evaluation_step=evaluator["allowance"].start),
            stored["rngs"],
            RunnerState(*runner["counts"], *runner["lanes"], action_histories=runner["trails"]),  # type: ignore[misc]
            # An unfinished run's confirmation had no stated error rate, so it is not carried over.
            EvaluatorState(
                evaluator["latest"],
                tuple(evaluator["finalists"]),
                ranges={"return": (min(returns), max(returns))},
                episode_length=evaluator["longest"],
            ),
            stored["evaluation"][0],
            stored["goal"],
            stored.get("failed_at"),
            stored.get("is_stuck", False),
        )
    keys = ("state", "fallback", "rounds", "rng", "priorities", "checks", "problems", "seconds_by_phase")
    return Checkpoint(*(stored[key] for key in keys), trainer=trainer)  # type: ignore[misc]
