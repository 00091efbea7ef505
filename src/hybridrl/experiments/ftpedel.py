"""FTPedel certifies an ε-optimal policy in a linear MDP, and collects only what the log does not cover."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridrl import theory
from hybridrl.data.dataset import Dataset
from hybridrl.experiments.beyond_coverage import (
    ACTIONS,
    HORIZON,
    CoverageConfig,
    compare_methods,
    create_task,
    is_solved,
)
from hybridrl.experiments.findings import Findings, OutputDirectory, prepare_experiment
from hybridrl.theory.methods.ftpedel import EpisodeLimitError


@dataclass(frozen=True)
class FtpedelConfig(CoverageConfig):
    pass


def run(out: OutputDirectory, settings: Mapping[str, Any], progress: bool) -> Findings:
    config = prepare_experiment(FtpedelConfig, settings, out)
    mdp, linear = create_task(config)
    sequences = np.indices((ACTIONS,) * HORIZON).reshape(HORIZON, -1).T  # Every sequence of actions.
    policies = np.broadcast_to(np.eye(ACTIONS)[sequences][:, :, None], (len(sequences), *mdp.shape))

    def measure_episodes(get_dataset: Callable[[int], Dataset | None]) -> int | None:
        """The method stops by itself, so this is the mean over the seeds."""
        episode_count, final_policies = 0, []
        for index in range(config.seeds):
            dataset = get_dataset(index)
            try:
                trace = theory.ftpedel(
                    mdp,
                    dataset,
                    policies,
                    linear,
                    config.epsilon,
                    max_episodes=config.seeds * config.max_episodes - episode_count,
                    seed=np.random.default_rng([config.seed, index]),
                )
            except EpisodeLimitError:
                return None
            episode_count += int(trace.steps[-1]) // HORIZON
            final_policies.append(trace.policy)
        return round(episode_count / config.seeds) if is_solved(config, mdp, final_policies) else None

    def compute_coefficients(nu: np.ndarray, episodes: int | None) -> dict[str, float | None]:
        """The largest C_o2o of any step, with no online episodes and, if it succeeded, with FTPedel's."""

        def compute_max_coefficient(count: int) -> float:
            return theory.offline_to_online_coefficient(
                mdp, policies, nu, linear, tuples=config.tuples, episodes=count, epsilon=config.epsilon
            ).max()

        return {
            "c_o2o_before": compute_max_coefficient(0),
            "c_o2o_after": None if episodes is None else compute_max_coefficient(episodes),
        }

    return compare_methods(
        "ftpedel", "FTPedel", config, linear, measure_episodes, compute_coefficients, progress
    ).save(out)
