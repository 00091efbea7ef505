"""Hy-Q's regret: √T against a policy that the offline dataset covers, and linear against an uncovered one.

Half of the states have reward 1 and half ½, and an action sets the probability that the next state is a high
one. Each (h, s) has four actions, in a random order. The dataset has a poor one, and two good ones whose
probabilities differ by a constant times 1/√T, the gap that T transitions can barely resolve. It never has the
best one.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval

from hybridrl import theory
from hybridrl.core.settings import Count, CountOrZero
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

STATES, HORIZON = 12, 6
POOR, UNCOVERED, GAP = 0.1, 0.95, 2.0
CURVES = {
    "regret_uncovered": "Hy-Q against the optimal policy",
    "regret_of_log_policy": "the log's policy against the best covered",
    "regret_covered": "Hy-Q against the best covered",
}


@dataclass(frozen=True)
class RegretConfig:
    # T: the offline transitions at each step, and the online episodes.
    sizes: Annotated[tuple[Annotated[int, Interval(ge=50, le=10**6)], ...], Sizes] = (
        400,
        1000,
        2000,
        4000,
        10_000,
        20_000,
        40_000,
    )
    refits: Count = 100  # The maximum iterations. From T up, each is one episode, as in the lecture.
    seed: CountOrZero = 0


def run(out: OutputDirectory, settings: Mapping[str, Any], progress: bool) -> Findings:
    config = prepare_experiment(RegretConfig, settings, out)
    table = [_measure_regret(config, size) for size in track_progress(config.sizes, progress)]
    slopes = {
        name: fit_log_slope(config.sizes, [row[name] for row in table])
        for name in (*CURVES, "offline_bellman_error")
    }
    return Findings(
        "regret", config, table, {"slope": slopes}, partial(_draw_figure, config, table, slopes)
    ).save(out)


def create_small_gap_mdp(size: int, rng: np.random.Generator) -> tuple[theory.MDP, np.ndarray]:
    """Return the MDP for T = `size`, and the behavior policy of its offline dataset."""
    gap, is_high = GAP / math.sqrt(size), np.arange(STATES) % 2 == 1
    action_probabilities = [POOR, 0.5 - gap / 2, 0.5 + gap / 2, UNCOVERED]
    probabilities = rng.permuted(np.tile(action_probabilities, (HORIZON, STATES, 1)), axis=-1)
    transitions = np.where(is_high, probabilities[..., None], 1 - probabilities[..., None]) / (STATES / 2)
    rewards = np.where(is_high, 1, 0.5)[:, None].repeat(len(action_probabilities), axis=1)
    return theory.MDP(transitions, rewards, np.full(STATES, 1 / STATES)), (probabilities != UNCOVERED) / 3


def _measure_regret(config: RegretConfig, size: int) -> dict[str, Any]:
    rng = np.random.default_rng([config.seed, size])
    mdp, behavior_policy = create_small_gap_mdp(size, rng)
    nu, episodes = mdp.occupancy(behavior_policy), math.ceil(size / config.refits)
    dataset = theory.sample_log(mdp, nu, size, rng)
    trace = theory.hyq(mdp, dataset, rounds=math.ceil(size / episodes), episodes=episodes, seed=rng)
    assert trace.functions is not None
    total_return, covered = (
        mdp.value(trace.policies).repeat(episodes)[:size].sum(),
        theory.best_covered_policy(mdp, nu),
    )
    return {
        "T": size,
        "transfer_covered": theory.transfer_coefficient(mdp, covered, nu),
        "transfer_uncovered": theory.transfer_coefficient(mdp, mdp.optimal_policy(), nu),
        "regret_covered": size * mdp.value(covered) - total_return,
        "regret_uncovered": size * mdp.optimal_value() - total_return,
        "regret_of_log_policy": size * (mdp.value(covered) - mdp.value(behavior_policy)),
        "offline_bellman_error": theory.squared_bellman_error(mdp, trace.functions[-1], nu),
    }


def _draw_figure(config: RegretConfig, table: list[dict[str, Any]], slopes: dict[str, Any]) -> Figure:
    figure, (left, right) = create_figure("Regret after T episodes", "Squared Bellman error under ν")
    lines = [(left, name, label) for name, label in CURVES.items()] + [
        (right, "offline_bellman_error", "Hy-Q's last f")
    ]
    for axes, name, label in lines:
        axes.loglog(
            config.sizes,
            [row[name] for row in table],
            marker="o",
            label=format_slope_label(label, slopes[name]),
        )
    sizes = {"rank": STATES, "horizon": HORIZON, "v_max": HORIZON, "log_size": 0}
    bound = np.array(
        [theory.regret_bound(row["T"], transfer=row["transfer_covered"], **sizes) for row in table]
    )
    height = 0.6 * np.mean([row["regret_covered"] for row in table] / bound)
    left.plot(
        config.sizes, height * bound, **REFERENCE_LINE_STYLE, label="the bound's shape, at no fixed height"
    )
    errors = [row["offline_bellman_error"] * row["T"] for row in table]
    right.plot(
        config.sizes, 0.6 * np.mean(errors) / np.array(config.sizes), **REFERENCE_LINE_STYLE, label="1 / T"
    )
    left.set_ylim(top=30 * max(row["regret_uncovered"] for row in table))  # Room for the legend.
    for axes in (left, right):
        axes.set_xlabel("T")
        axes.legend(frameon=False, fontsize=9)
    return figure
