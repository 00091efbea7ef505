"""Save a run's online transitions as a new dataset."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from hybridrl.core.errors import InputError
from hybridrl.data.buffers.transition_buffers import ReplayBuffer
from hybridrl.data.dataset import Dataset
from hybridrl.data.io.saving import validate_output_path
from hybridrl.envs.factory import EnvFactory
from hybridrl.runs.training.plan import TrainingPlan


def save_experience_at_exit(
    stack: contextlib.ExitStack, plan: TrainingPlan, env_factory: EnvFactory, path: Any
) -> None:
    """Write the replay buffer to `path` when `stack` exits, even if the run fails or is interrupted."""
    if not plan.steps or not plan.keeps_all_experience:
        raise InputError("Saving experience needs online steps, and a replay_size above twice as many.")
    if plan.learner.relabels:
        raise InputError(
            f"{plan.run.algo} keeps labels in place of the actions taken, so it saves no experience."
        )
    stack.callback(_save_experience, plan.sources.replay, env_factory, validate_output_path(path))


def _save_experience(replay: ReplayBuffer, env_factory: EnvFactory, path: Path) -> None:
    if len(replay):
        transitions = replay.table.take(replay.rows())
        Dataset.from_transitions(transitions, env_factory.spaces, *env_factory.serializable_spec).save(path)
    else:
        logging.getLogger("hybridrl").warning(f"The run took no online steps, so {path} was not written.")
