"""The trainer of a run with no simulator: the caller supplies the transitions, and nothing is evaluated."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.protocols import StorablePolicy
from hybridrl.runs.training.loop import learn_offline
from hybridrl.runs.training.metadata import Driver, RunMetadata
from hybridrl.runs.training.offline_data import OfflineData
from hybridrl.runs.training.plan import TARGETS, TrainingPlan
from hybridrl.runs.training.results import Run
from hybridrl.runs.training.run_context import RunContext
from hybridrl.runs.training.saved_run import SavedRun
from hybridrl.runs.training.session import TrainingSession

NO_BUDGET: dict[str, Any] = {"steps": 10**12, "total_steps": None}
_FIRST_EPISODE_ID = 2**40  # Above any that a runner has assigned.


class ExternalTrainer:
    def __init__(self, plan: TrainingPlan, metadata: RunMetadata, context: RunContext):
        self.plan, self.metadata, self.context = plan, metadata, context
        self.session = TrainingSession(plan, np.random.default_rng(plan.run.seed), context.timer)

    @classmethod
    def restore(
        cls,
        saved: SavedRun,
        driver: Driver,
        offline_data: OfflineData | None,
        reward: Any,
        changes: Mapping[str, Any],
        context: RunContext,
    ) -> Self:
        """Return a trainer with the learner, the schedules and the replay buffer of `saved`."""
        previous = saved.metadata
        settings = saved.merge_settings(changes) | NO_BUDGET | dict.fromkeys(TARGETS)
        plan = saved.make_plan(settings, offline_data, reward, None)
        metadata = RunMetadata.create(
            plan, driver, previous.environment, previous.data, reward=previous.roles["reward"]
        )
        trainer = cls(plan, metadata, context)
        if (checkpoint := saved.read_checkpoint(plan)) is not None:
            trainer.session.restore(checkpoint)
        elif driver != "agent" or previous.driver != "agent":
            raise InputError(f"'{saved.directory.path}' has no checkpoint yet. Finish it first, with resume.")
        return trainer

    def start(self, saved: SavedRun | None = None) -> None:
        """Continue in the directory of `saved`, or else start the metrics and the warnings afresh."""
        if saved is None:
            self.session.metrics, self.session.problems = [], []
        self.context.start(self.session, self.metadata, saved)
        self.update_snapshot()

    def learn_offline(self) -> None:
        plan, session = self.plan, self.session
        iterations = range(plan.run.opening_rounds if plan.steps else plan.learner.offline_rounds)
        for state in learn_offline(
            plan.learner, session.state, plan.sources, session.rng, iterations, session.timer.phase
        ):
            session.advance_to(state)
            self.context.record_iteration(self.online_steps)
            self.record_metrics()
            if self.context.is_stop_requested:
                break
        self.update_snapshot()

    def update(self) -> None:
        self.session.update()
        self.context.record_iteration(self.online_steps)

    @property
    def online_steps(self) -> int:
        return self.plan.sources.replay.insert_count

    @property
    def next_episode_id(self) -> int:
        """This id and those above it are unused."""
        return _FIRST_EPISODE_ID + self.online_steps

    def get_policy(self) -> StorablePolicy:
        return self.plan.learner.policy(self.session.state)

    def record_metrics(self, **extra: Any) -> None:
        metrics, policy = self._count_steps() | self.session.compute_metrics() | extra, self.get_policy()
        self.session.rollback_state = self.session.state
        self.context.record_metrics(metrics, policy)
        self.context.record_policy(policy)

    def update_snapshot(self) -> None:
        self.context.update_snapshot(self.session.take_snapshot)

    def finish(self) -> Run:
        outcome = self._count_steps()
        outcome |= {
            "reached_target": False,
            "episodes_cut": 0,
            "stopped_by_callback": self.context.is_stop_requested,
        }
        return self.context.finish(self.session.take_snapshot, self.get_policy(), outcome)

    def _count_steps(self) -> dict[str, Any]:
        return {"online_steps": self.online_steps, "evaluation_steps": 0, "total_steps": self.online_steps}
