"""Read what a run directory holds: its settings, its offline dataset and its checkpoint."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybridrl.core.errors import InputError
from hybridrl.core.protocols import Policy
from hybridrl.data.dynamics.readings import apply_readings
from hybridrl.data.loading import load_dataset, load_with_spaces
from hybridrl.runs.storage import serialization
from hybridrl.runs.storage.checkpoints import Checkpoints
from hybridrl.runs.storage.run_directory import RunDirectory
from hybridrl.runs.training.checkpoint import Checkpoint, migrate_checkpoint
from hybridrl.runs.training.metadata import RunMetadata
from hybridrl.runs.training.offline_data import MAX_STORED_BYTES, OfflineData, describe_data_sources
from hybridrl.runs.training.plan import STOP_CONDITIONS, TrainingPlan, make_plan
from hybridrl.runs.training.reward_function import open_reward

# With these and any setting that is a real number, a saved state still fits its learner.
_CHANGEABLE = {*STOP_CONDITIONS, "workers", "max_envs", "evaluation_steps", "verification_share"}
_CHANGEABLE |= {"check_every", "check_episodes", "test_episodes", "checkpoint_seconds", "worker_timeout"}


@dataclass(frozen=True)
class SavedRun:
    directory: RunDirectory
    metadata: RunMetadata

    @classmethod
    @contextlib.contextmanager
    def open(cls, run: Any) -> Iterator[SavedRun]:
        """Lock the directory of `run` and read it. A read-only one needs no lock."""
        directory = RunDirectory.from_run(run)
        RunMetadata.read(directory)  # So that no lock file is created in any other directory.
        with directory.acquire_lock() if os.access(directory.path, os.W_OK) else contextlib.nullcontext():
            yield cls(directory, RunMetadata.read(directory))

    def merge_settings(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        settings = self.metadata.settings
        for name, value in changes.items():
            if (
                name in settings
                and json.dumps(value, default=repr) != json.dumps(settings[name])
                and name not in _CHANGEABLE
                and not isinstance(settings[name], float)
            ):
                raise InputError(f"The setting '{name}' cannot change once a run has begun.")
        return settings | dict(changes)

    def make_plan(
        self, settings: dict[str, Any], offline_data: OfflineData | None, reward: Any, expert: Policy | None
    ) -> TrainingPlan:
        task, reward = self.metadata.task, self.metadata.resolve_role("reward", reward)
        if self.metadata.roles["expert"] is not None and expert is None:
            raise InputError(f"{settings['algo']} needs its expert and a simulator. Use resume.")
        oracle = {name: value for name, value in self._inputs.items() if name == "oracle"}
        reward = None if reward is None else open_reward(reward, task.spaces)
        return make_plan(settings | oracle, task, offline_data, reward, expert)

    def load_offline_data(self, data: Any) -> OfflineData | None:
        """Return the run's original dataset. `data` is its new location, which the metadata then records."""
        if (recorded := self.metadata.data) is None:
            if data is not None:
                raise InputError("The run has no log, and cannot take one now. To add logs, use retrain.")
            return None
        for reading in self.metadata.readings:
            logging.getLogger("hybridrl").warning(reading.note)
        source = recorded["paths"] if data is None else data
        if source is None:
            if (copy := self._inputs.get("log")) is None:
                raise InputError(
                    "The run directory has no copy of its log: copy_log was off, or the log is over "
                    f"{MAX_STORED_BYTES / 1e9:g} GB. Give the log again with --data."
                )
            return copy.to_runtime()
        if data is None and (missing := [path for path in source if not Path(path).exists()]):
            raise InputError(f"The run's log '{missing[0]}' is gone. If it has moved, name it with --data.")
        task, columns = self.metadata.task, recorded["columns"]
        if recorded["names_environment"]:  # Two passes, as in `train`, so that the fingerprints match.
            source, columns = load_dataset(source, columns=columns), None
        dataset = load_with_spaces(source, task.spaces, task.limits, columns)
        if dataset.fingerprint != recorded["fingerprint"]:
            raise InputError(
                f"The log has changed since the run began: it has {len(dataset):,} transitions, and had "
                f"{recorded['transitions']:,} with another fingerprint. Give the original with --data, "
                "or learn from new logs with retrain."
            )
        if data is not None:
            recorded["paths"] = describe_data_sources(dataset, data, None)["paths"] or recorded["paths"]
        return OfflineData.from_dataset(apply_readings(dataset, self.metadata.readings))

    def read_checkpoint(self, plan: TrainingPlan) -> Checkpoint | None:
        """Also fills the plan's replay buffer. Returns None if the run was killed before any save."""
        directory = self.directory
        if not self.checkpoints.exists() and (
            directory.summary_file.exists() or directory.stop_file.exists()
        ):
            raise InputError(
                f"The checkpoint of '{directory.path}' has been deleted, so it cannot be resumed."
            )
        stored = self.checkpoints.load(plan.sources.replay)
        return migrate_checkpoint(stored) if isinstance(stored, dict) else stored

    @functools.cached_property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.directory.path, self.metadata.task.spaces.observation)

    @functools.cached_property
    def _inputs(self) -> dict[str, Any]:
        file = self.directory.inputs_file
        return serialization.load(file, self.metadata.task.spaces.observation) if file.exists() else {}
