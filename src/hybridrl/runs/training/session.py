"""A learner in training: its state, its random generator, its metrics and the run's warnings."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hybridrl.core.credentials import redact
from hybridrl.core.errors import DivergenceError
from hybridrl.data.buffers.transition_buffers import ReplayCursor
from hybridrl.runs.storage.serialization import contains_nan
from hybridrl.runs.training.checkpoint import Checkpoint, TrainerState
from hybridrl.runs.training.phase_timer import PhaseTimer
from hybridrl.runs.training.plan import TrainingPlan


class StateSnapshot(NamedTuple):
    """The state between two iterations. It can be saved later, whatever the next one has done by then."""

    replay_cursor: ReplayCursor
    build_checkpoint: Callable[[BaseException | None], Checkpoint]  # Takes the error that stopped the run.


class TrainingSession:
    def __init__(self, plan: TrainingPlan, rng: np.random.Generator, timer: PhaseTimer):
        """The learner validates the offline dataset here, before the run directory is created."""
        self.plan, self.rng, self.timer = plan, rng, timer
        self.state = plan.learner.init(plan.sources, rng)
        self.rollback_state = self.state  # Saved in place of a state that has diverged.
        self.iteration_count = 0
        self.metrics: list[dict[str, Any]] = []
        self.problems: list[str] = []

    def update(self) -> None:
        with self.timer.phase("learning"):
            self.advance_to(self.plan.learner.update(self.state, self.plan.sources, self.rng))

    def advance_to(self, state: Any) -> None:
        self.state, self.iteration_count = state, self.iteration_count + 1

    def compute_metrics(self) -> dict[str, Any]:
        metrics = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in self.plan.learner.metrics(self.state).items()
        }
        if name := next((name for name, value in metrics.items() if not np.isfinite(value)), None):
            raise DivergenceError(f"The loss diverged: {name} is {metrics[name]}. Try a lower learning_rate.")
        ratio = self.plan.sources.get_ratios().get("offline", 0.0)
        return {
            "seconds": self.timer.seconds,
            "rounds": self.iteration_count,
            "offline_share": ratio,
            **metrics,
        }

    def add_warning(self, problem: str) -> None:
        if (problem := redact(problem)) not in self.problems:
            self.problems.append(problem)
            logging.getLogger("hybridrl").warning(problem)

    def take_snapshot(
        self, build_trainer_state: Callable[[BaseException | None], TrainerState] | None = None
    ) -> StateSnapshot:
        state, iteration_count, row_count = self.state, self.iteration_count, len(self.metrics)
        rng_state = self.rng.bit_generator.state
        priorities = {
            name: buffer.priorities.take_snapshot()
            for name, buffer in self.plan.sources.sources.items()
            if buffer.priorities is not None
        }

        def build_checkpoint(error: BaseException | None) -> Checkpoint:
            has_diverged = isinstance(error, DivergenceError) or contains_nan(state)
            return Checkpoint(
                self.rollback_state if has_diverged else state,
                self.rollback_state,
                iteration_count,
                rng_state,
                {} if has_diverged else {name: build() for name, build in priorities.items()},
                self.metrics[:row_count],
                self.problems,
                self.timer.get_seconds_by_phase(),
                None if build_trainer_state is None else build_trainer_state(error),
            )

        return StateSnapshot(self.plan.sources.replay.take_snapshot(), build_checkpoint)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Call it after the replay buffer has been filled."""
        self.state, self.rollback_state = checkpoint.learner_state, checkpoint.rollback_state
        self.iteration_count = checkpoint.iteration_count
        self.metrics, self.problems = checkpoint.metrics, list(map(redact, checkpoint.problems))
        self.rng.bit_generator.state = checkpoint.rng_state
        self.timer.add_previous(checkpoint.seconds_by_phase)
        for name, buffer in self.plan.sources.sources.items():
            if buffer.priorities is not None:
                buffer.priorities.insert_rows(buffer.rows())
                if name in checkpoint.priorities:
                    buffer.priorities.restore(buffer.rows(), *checkpoint.priorities[name])
