"""Reward-agnostic fine-tuning finds the optimal policy, in fewer episodes as the log covers more."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval

from hybridrl import theory
from hybridrl.core.settings import Count, CountOrZero, Positive
from hybridrl.data.dataset import Dataset
from hybridrl.experiments.beyond_coverage import (
    HORIZON,
    CoverageConfig,
    compare_methods,
    create_task,
    is_solved,
)
from hybridrl.experiments.findings import Findings, OutputDirectory, prepare_experiment


@dataclass(frozen=True)
class RewardAgnosticConfig(CoverageConfig):
    gap: Annotated[float, Interval(gt=0, le=0.5)] = 0.05
    epsilon: Positive = 0.04
    seeds: Count = 10
    max_failures: CountOrZero = 1
    min_episodes: Annotated[int, Interval(ge=3 * HORIZON)] = 250  # The first budget. Each next one is double.


def run(out: OutputDirectory, settings: Mapping[str, Any], progress: bool) -> Findings:
    config = prepare_experiment(RewardAgnosticConfig, settings, out)
    mdp = create_task(config)[0]

    def measure_episodes(get_dataset: Callable[[int], Dataset | None]) -> int | None:
        """The method needs its budget in advance, so this is the first budget that solves the task."""

        def train(index: int) -> np.ndarray:
            rng = np.random.default_rng([config.seed, index, episodes])
            return theory.reward_agnostic_finetuning(mdp, get_dataset(index), episodes, seed=rng).policy

        episodes = config.min_episodes
        while episodes <= config.max_episodes:
            if is_solved(config, mdp, map(train, range(config.seeds))):
                return episodes
            episodes *= 2
        return None

    def compute_coefficients(nu: np.ndarray, episodes: int | None) -> dict[str, float]:
        """The least σ at which C*(σ) is finite, and its value there."""
        policy = mdp.optimal_policy()
        sigma = min(float(mdp.occupancy(policy)[nu == 0].sum()) / HORIZON, 1)
        return {
            "sigma": sigma,
            "partial_concentrability": theory.partial_concentrability(mdp, policy, nu, sigma),
        }

    return compare_methods(
        "reward-agnostic",
        "reward-agnostic",
        config,
        theory.Tabular(),
        measure_episodes,
        compute_coefficients,
        progress,
    ).save(out)
