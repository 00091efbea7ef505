"""One run of a comparison, as it is sent to a worker process or a Ray node."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from hybridrl.algorithms.catalogue import get_learner_class
from hybridrl.comparisons.directory import is_finished
from hybridrl.core.errors import InputError, RunError, describe_error
from hybridrl.runs.api.resume import resume
from hybridrl.runs.api.train import train

MAX_ATTEMPTS = 3  # For a job whose process or node dies.


@dataclass(frozen=True)
class Job:
    arm_name: str
    run_directory: Path
    env: Any
    env_args: dict[str, Any]  # Includes credentials, so a job is never written to a file.
    env_spec: EnvSpec | None
    settings: dict[str, Any]
    inputs: dict[str, Any]  # Those of the arguments data, reward, expert and baseline that are not None.

    @property
    def input_files(self) -> dict[str, Path]:
        return {name: value for name, value in self.inputs.items() if isinstance(value, Path)}

    def run(self) -> str | None:
        """Start or resume the run. Return None if it finished, and otherwise the error message."""
        logging.getLogger("hybridrl").setLevel(logging.ERROR)  # The parent logs the summary's warnings.
        try:
            if not is_finished(self.run_directory):
                self._train_or_resume()
        except (InputError, RunError, OSError) as error:
            return str(error)
        except Exception as error:
            return describe_error(error)
        return None

    def _train_or_resume(self) -> None:
        if self.env_spec is not None and ":" not in self.env:
            gymnasium.registry.setdefault(self.env_spec.id, self.env_spec)
        get_learner_class(self.settings["algo"])  # Import the learner before the run's timer starts.
        if (self.run_directory / "run.json").exists():
            resume(self.run_directory, self.env, env_args=self.env_args, **self.inputs)
        else:
            train(
                self.env,
                out=self.run_directory,
                env_args=self.env_args,
                settings=self.settings,
                **self.inputs,
            )


def get_thread_limits(thread_count: int) -> dict[str, str]:
    """Return the environment variables that limit the thread pools of XLA and the BLAS libraries."""
    names = ("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    return dict.fromkeys(names, str(thread_count))
