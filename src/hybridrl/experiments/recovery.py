"""The talk's "ability to recover": offline learning loses H²ε half of the time, and hybrid learning Hε.

The expert stays on a path with reward 1 at each step. A learner whose class has an average error of ε incurs
all of it at step 0, where it slips with probability Hε into a state that the offline dataset lacks. There one
action, sampled for each seed, rejoins the path at a cost of 1, and the other forfeits the remaining reward.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval

from hybridrl import theory
from hybridrl.core.errors import InputError
from hybridrl.core.settings import Count, CountOrZero, Positive
from hybridrl.experiments.findings import (
    REFERENCE_LINE_STYLE,
    Figure,
    Findings,
    OutputDirectory,
    Sizes,
    create_figure,
    fit_log_slope,
    format_slope_label,
    prepare_experiment,
    track_progress,
)

PATH, SLIPPED, FAILED = range(3)
PAIRS = (("offline FQI", "Hy-Q"), ("cloning", "DAgger"))


@dataclass(frozen=True)
class RecoveryConfig:
    horizons: Annotated[tuple[Annotated[int, Interval(ge=3, le=10_000)], ...], Sizes] = (16, 32, 64, 128)
    epsilon: Positive = 1 / 256
    seeds: Count = 200
    episodes: Annotated[int, Interval(ge=1, le=1000)] = 256  # In the single online iteration.
    seed: CountOrZero = 0

    def __post_init__(self) -> None:
        if (probability := max(self.horizons) * self.epsilon) > 1:
            raise InputError(
                f"The slip probability max(horizons) * epsilon must be at most 1, not {probability:g}"
            )


def run(out: OutputDirectory, settings: Mapping[str, Any], progress: bool) -> Findings:
    config = prepare_experiment(RecoveryConfig, settings, out)
    jobs = list(itertools.product(config.horizons, range(config.seeds)))
    losses = np.array([_compute_losses(config, *job) for job in track_progress(jobs, progress)])
    by_method = losses.reshape(len(config.horizons), config.seeds, -1).transpose(2, 0, 1)
    table, slopes = [], {}
    for method, method_losses in zip(itertools.chain(*PAIRS), by_method, strict=True):
        slopes[method] = fit_log_slope(config.horizons, method_losses.mean(1))
        table += [
            {
                "method": method,
                "horizon": horizon,
                "mean_loss": seed_losses.mean(),
                "standard_error": seed_losses.std() / np.sqrt(len(seed_losses)),
                "share_forfeiting": np.mean(seed_losses > 1.5 * horizon * config.epsilon),
            }
            for horizon, seed_losses in zip(config.horizons, method_losses, strict=True)
        ]
    return Findings(
        "recovery", config, table, {"slope": slopes}, partial(_draw_figure, config, table, slopes)
    ).save(out)


def create_recovery_mdp(horizon: int, slip_probability: float, recovery_action: int) -> theory.MDP:
    """On the path, action 0 gives reward 1 and action 1 forfeits the rest."""
    transitions, rewards = np.zeros((horizon, 3, 2, 3)), np.zeros((3, 2))
    transitions[..., FAILED] = 1
    transitions[:, PATH, 0] = transitions[:, SLIPPED, recovery_action] = np.eye(3)[PATH]
    transitions[0, PATH, 0] = [1 - slip_probability, slip_probability, 0]
    rewards[PATH, 0] = 1
    return theory.MDP(transitions, rewards, np.eye(3)[PATH])


def _compute_losses(config: RecoveryConfig, horizon: int, index: int) -> np.ndarray:
    """The expert's value minus that of each method's policy, in the order of `PAIRS`."""
    rng = np.random.default_rng([config.seed, horizon, index])
    recovery_action = int(rng.integers(2))
    ideal, mdp = (
        create_recovery_mdp(horizon, 0, recovery_action),
        create_recovery_mdp(horizon, horizon * config.epsilon, recovery_action),
    )
    expert = ideal.optimal_policy()
    dataset = theory.sample_log(ideal, ideal.occupancy(expert), 1, rng)  # The expert is deterministic.
    # Before its online iteration, Hy-Q is offline FQI and DAgger is cloning.
    hybrid = theory.hyq(mdp, dataset, rounds=1, episodes=config.episodes, seed=rng)
    dagger = theory.dagger(mdp, dataset, expert, rounds=1, episodes=config.episodes, seed=rng)
    policies = theory.greedy(np.concatenate([hybrid.policies, dagger.policies]), rng)
    return ideal.value(expert) - mdp.value(policies)


def _draw_figure(config: RecoveryConfig, table: list[dict[str, Any]], slopes: dict[str, Any]) -> Figure:
    figure, panels = create_figure("Offline against hybrid RL", "Cloning against DAgger")
    horizons = np.array(config.horizons)
    for axes, pair in zip(panels, PAIRS, strict=True):
        for method in pair:
            means, errors = (
                [row[key] for row in table if row["method"] == method]
                for key in ("mean_loss", "standard_error")
            )
            axes.errorbar(
                horizons, means, errors, marker="o", label=format_slope_label(method, slopes[method])
            )
        for name, reference in {"H²ε / 2": horizons**2 / 2, "Hε": horizons}.items():
            axes.plot(horizons, reference * config.epsilon, **REFERENCE_LINE_STYLE)
            axes.annotate(
                name, (horizons[-1], reference[-1] * config.epsilon), (6, -3), textcoords="offset points"
            )
        axes.set(
            xscale="log",
            yscale="log",
            xlabel="Horizon H",
            ylabel="Mean loss against the expert",
            xmargin=0.15,
        )
        axes.set_xticks(horizons, horizons.astype(str))
        axes.set_xticks([], minor=True)
        axes.legend(frameon=False, loc="upper left")
    return figure
