"""The talk's "Can we do better?": with ε-greedy collection, Hy-Q beats every policy that ν covers.

The MDP is random, and the offline dataset has two of the four actions in each (h, s). So C_π is infinite for
the optimal policy. C_π⁺ also counts the behavior policies, and is finite once they explore.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from annotated_types import MinLen

from hybridrl import theory
from hybridrl.core.settings import Count, CountOrZero, Share
from hybridrl.experiments.findings import (
    REFERENCE_LINE_STYLE,
    Figure,
    Findings,
    OutputDirectory,
    create_figure,
    draw_runs,
    prepare_experiment,
    track_progress,
)

STATES, HORIZON, BEHAVIOR_PROBABILITIES = 8, 6, (0.5, 0.5, 0, 0)


@dataclass(frozen=True)
class ImprovementConfig:
    epsilons: Annotated[tuple[Share, ...], MinLen(1)] = (0, 0.02, 0.2)
    tuples: Count = 2000  # Offline transitions at each step.
    rounds: Count = 100
    episodes: Count = 20  # Per iteration.
    seeds: Count = 5
    seed: CountOrZero = 0


def run(out: OutputDirectory, settings: Mapping[str, Any], progress: bool) -> Findings:
    config = prepare_experiment(ImprovementConfig, settings, out)
    rng = np.random.default_rng(config.seed)
    mdp = theory.random_mdp(STATES, len(BEHAVIOR_PROBABILITIES), HORIZON, branching=4, seed=rng)
    nu = mdp.occupancy(rng.permuted(np.broadcast_to(BEHAVIOR_PROBABILITIES, mdp.shape), axis=-1))
    jobs = list(itertools.product(config.epsilons, range(config.seeds)))
    runs = np.array([_compute_curves(config, mdp, nu, *job) for job in track_progress(jobs, progress)])
    by_epsilon = np.split(runs, len(config.epsilons))
    table = [
        {
            "epsilon": epsilon,
            "return": curves[:, 0, -1].mean(),
            "lowest_return": curves[:, 0, -1].min(),
            "transfer_learned": curves[:, 1, -1].mean(),
            "hybrid_transfer_learned": curves[:, 2, -1].mean(),
            "hybrid_transfer_optimal": curves[:, 3, -1].mean(),
        }
        for epsilon, curves in zip(config.epsilons, by_epsilon, strict=True)
    ]
    summary = {
        "optimal_return": mdp.optimal_value(),
        "best_covered_return": mdp.value(theory.best_covered_policy(mdp, nu)),
        "transfer_optimal": theory.transfer_coefficient(mdp, mdp.optimal_policy(), nu),
    }
    return Findings(
        "improvement", config, table, summary, partial(_draw_figure, config, by_epsilon, summary)
    ).save(out)


def _compute_curves(
    config: ImprovementConfig, mdp: theory.MDP, nu: np.ndarray, epsilon: float, index: int
) -> np.ndarray:
    """After each iteration: V^π, C_π and C_π⁺ of the greedy policy, and C_π⁺ of the optimal one."""
    rng, optimal = np.random.default_rng([config.seed, index, 1]), mdp.optimal_policy()
    dataset = theory.sample_log(mdp, nu, config.tuples, rng)
    policies = theory.hyq(
        mdp, dataset, config.rounds, episodes=config.episodes, epsilon=epsilon, seed=rng
    ).policies
    behavior_policies = theory.epsilon_greedy(policies, epsilon)
    return np.transpose(
        [
            (
                mdp.value(policy),
                theory.transfer_coefficient(mdp, policy, nu),
                theory.hybrid_transfer_coefficient(mdp, policy, nu, behavior_policies[:t]),
                theory.hybrid_transfer_coefficient(mdp, optimal, nu, behavior_policies[:t]),
            )
            for t, policy in enumerate(policies[1:], 1)
        ]
    )


def _draw_figure(
    config: ImprovementConfig, by_epsilon: list[np.ndarray], summary: dict[str, float]
) -> Figure:
    title = f"C⁺ of the optimal policy, whose C is {summary['transfer_optimal']:.3g}".replace("inf", "∞")
    figure, (left, right) = create_figure("Return of the greedy policy", title)
    episodes = np.arange(1, config.rounds + 1) * config.episodes
    for epsilon, curves in zip(config.epsilons, by_epsilon, strict=True):
        draw_runs(left, episodes, curves[:, 0])
        label, transfers = f"ε = {epsilon:g}", curves[:, 3].mean(0)
        right.plot(episodes, transfers, label=label + (": ∞" if np.isinf(transfers).all() else ""))
    for name in ("optimal", "best_covered"):
        left.axhline(summary[f"{name}_return"], **REFERENCE_LINE_STYLE)
        left.annotate(
            name.replace("_", " "),
            (episodes[-1], summary[f"{name}_return"]),
            (0, 4),
            textcoords="offset points",
            ha="right",
        )
    left.set(xlabel="Online episodes", ylabel=f"Mean and range of {config.seeds} seeds", ymargin=0.1)
    right.set(xlabel="Online episodes", ylim=(0, None))
    right.legend(frameon=False)
    return figure
