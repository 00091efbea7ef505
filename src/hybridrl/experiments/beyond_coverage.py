"""What `reward-agnostic` and `ftpedel` share: the task, its offline datasets, the baselines and the figure.

The task has 6 actions and 6 steps. At each of the first 2 steps, one action raises the probability of a
reward of 1 from ½ by `gap`, which takes many samples to see. The last 4 are a lock with reward 1, which takes
directed exploration: a wrong action ends all rewards, and action 0 does that with a small reward. The dataset
has every action at its first steps, and only action 0 at the others. Action 0 is never optimal.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval, MinLen

from hybridrl import theory
from hybridrl.core.settings import Count, CountOrZero, Positive, Share
from hybridrl.data.dataset import Dataset
from hybridrl.experiments.findings import (
    REFERENCE_LINE_STYLE,
    Figure,
    Findings,
    create_figure,
    track_progress,
)

ACTIONS, NOISY_STEPS, HORIZON = 6, 2, 6
PLAIN, REWARDED, DEAD = range(3)  # The states.
HYQ, OFFLINE_ONLY, ONLINE_ONLY = "Hy-Q", "offline only", "online only"

_DECOY_REWARD = 0.2  # It halves at each step of the lock, so that no decoy leads to the next.
_HYQ_ROUNDS = 8

# From the dataset of each seed, or None: the online episodes that the method needs, or None if it fails.
type EpisodeMeasure = Callable[[Callable[[int], Dataset | None]], int | None]


@dataclass(frozen=True)
class CoverageConfig:
    covered_steps: Annotated[tuple[Annotated[int, Interval(ge=0, le=HORIZON)], ...], MinLen(1)] = (
        0,
        1,
        2,
        4,
        6,
    )
    gap: Annotated[float, Interval(gt=0, le=0.5)] = 0.25
    epsilon: Positive = 0.2  # The suboptimality that counts as a success.
    tuples: Count = 100_000  # Offline transitions at each step.
    max_episodes: Annotated[int, Interval(ge=100, le=1_000_000)] = 128_000
    hyq_epsilon: Share = 0.1  # The probability of a random action in Hy-Q.
    seeds: Count = 5
    max_failures: CountOrZero = 0  # Of the seeds.
    seed: CountOrZero = 0


def create_task(config: CoverageConfig) -> tuple[theory.MDP, theory.Linear]:
    """Return the MDP, and 8 features in which it is linear: the action unless dead, `REWARDED` and `DEAD`."""
    best_actions = np.random.default_rng(config.seed).integers(1, ACTIONS, HORIZON)
    is_best = best_actions[:, None] == np.arange(ACTIONS)
    transitions, rewards = np.zeros((HORIZON, 3, ACTIONS, 3)), np.zeros((HORIZON, 3, ACTIONS))
    noisy, lock = np.s_[:NOISY_STEPS], np.s_[NOISY_STEPS:]
    transitions[noisy, :DEAD, :, REWARDED] = 0.5 + config.gap * is_best[noisy, None]
    transitions[noisy, :DEAD, :, PLAIN] = 0.5 - config.gap * is_best[noisy, None]
    transitions[lock, :DEAD, :, PLAIN] = is_best[lock, None]
    transitions[..., DEAD] = 1 - transitions.sum(-1)
    rewards[1 : NOISY_STEPS + 1, REWARDED] = 1
    rewards[lock, :DEAD, 0] += _DECOY_REWARD / 2 ** np.arange(HORIZON - NOISY_STEPS)[:, None]
    rewards[-1, :DEAD] += is_best[-1]
    features = np.zeros((3, ACTIONS, ACTIONS + 2))
    features[:DEAD, :, :ACTIONS], features[REWARDED, :, -2], features[DEAD, :, -1] = np.eye(ACTIONS), 1, 1
    return theory.MDP(transitions.clip(0), rewards, np.eye(3)[PLAIN]), theory.Linear(features)


def create_distribution(covered_steps: int) -> np.ndarray:
    """Return ν: uniform over the states, and over all actions or only action 0."""
    is_covered = np.arange(HORIZON)[:, None, None] < covered_steps
    return np.where(is_covered, 1 / ACTIONS, np.arange(ACTIONS) == 0) * np.full((3, 1), 1 / 3)


def is_solved(config: CoverageConfig, mdp: theory.MDP, policies: Iterable[np.ndarray]) -> bool:
    """Whether at most `max_failures` of the seeds' `policies` are not ε-optimal. It stops reading at more."""
    failure_count, min_value = 0, mdp.optimal_value() - config.epsilon
    for policy in policies:
        failure_count += mdp.value(policy) < min_value
        if failure_count > min(config.max_failures, config.seeds - 1):
            return False
    return True


def compare_methods(
    name: str,
    method: str,
    config: CoverageConfig,
    function_class: theory.Tabular | theory.Linear,
    measure_episodes: EpisodeMeasure,
    compute_coefficients: Callable[[np.ndarray, int | None], Mapping[str, float | None]],
    progress: bool,
) -> Findings:
    """Measure the online episodes of a method and of the baselines, at each coverage.

    Args:
        name: The experiment's name.
        method: The method's column and label.
        config: The settings.
        function_class: The class of the baselines.
        measure_episodes: Measures the method.
        compute_coefficients: Returns more columns, from ν and the method's episodes.
        progress: Whether to show progress.
    """
    mdp, table = create_task(config)[0], list[dict[str, Any]]()
    online_episodes = measure_episodes(lambda _: None)
    for covered_steps in track_progress(sorted(set(config.covered_steps)), progress):
        nu = create_distribution(covered_steps)
        datasets = [
            theory.sample_log(
                mdp, nu, config.tuples, np.random.default_rng([config.seed, index, covered_steps])
            )
            for index in range(config.seeds)
        ]
        offline_policies = (theory.pevi(mdp, data, function_class=function_class).policy for data in datasets)
        episodes = measure_episodes(datasets.__getitem__)
        table.append(
            {
                "covered_steps": covered_steps,
                method: episodes,
                ONLINE_ONLY: online_episodes,
                HYQ: _measure_hyq_episodes(config, mdp, function_class, datasets),
                OFFLINE_ONLY: 0 if is_solved(config, mdp, offline_policies) else None,
                **compute_coefficients(nu, episodes),
            }
        )
    savings = [
        online_episodes / row[method] for row in table if online_episodes and row[method] and row[HYQ] is None
    ]
    summary = {
        "optimal_return": mdp.optimal_value(),
        "best_saving_where_hyq_fails": max(savings, default=None),
    }
    return Findings(name, config, table, summary, partial(_draw_figure, config, method, table))


def _measure_hyq_episodes(
    config: CoverageConfig,
    mdp: theory.MDP,
    function_class: theory.Tabular | theory.Linear,
    datasets: list[Dataset],
) -> int | None:
    """Return the episodes at the first of Hy-Q's refits that solves the task, if its last does."""
    episodes, traces = config.max_episodes // _HYQ_ROUNDS, list[theory.Trace]()

    def train(index: int) -> np.ndarray:
        rng = np.random.default_rng([config.seed, index])
        settings: dict[str, Any] = {
            "epsilon": config.hyq_epsilon,
            "function_class": function_class,
            "seed": rng,
        }
        traces.append(theory.hyq(mdp, datasets[index], _HYQ_ROUNDS, episodes=episodes, **settings))
        return traces[-1].policy

    if not is_solved(config, mdp, map(train, range(config.seeds))):
        return None
    by_round = zip(*(trace.policies for trace in traces), strict=True)
    return episodes * next(
        index for index, policies in enumerate(by_round) if is_solved(config, mdp, policies)
    )


def _draw_figure(config: CoverageConfig, method: str, table: list[dict[str, Any]]) -> Figure:
    figure, (axes,) = create_figure(f"Online episodes to come within {config.epsilon:g} of the optimum")
    failure_level, steps = 4 * config.max_episodes, [row["covered_steps"] for row in table]
    for label, marker in zip((method, ONLINE_ONLY, HYQ, OFFLINE_ONLY), "os^x", strict=True):
        episodes = [failure_level if row[label] is None else row[label] for row in table]
        axes.plot(steps, episodes, marker=marker, label=label, clip_on=False)
    axes.axhline(failure_level, **REFERENCE_LINE_STYLE)
    axes.set_yscale("symlog", linthresh=1000)
    ticks = [0, *(10**power for power in range(3, 7) if 10**power <= config.max_episodes)]
    axes.set_yticks([*ticks, failure_level], [*(f"{tick:,}" for tick in ticks), "fails"])
    axes.set(xlabel=f"Steps, of {HORIZON}, at which the log has every action", xticks=steps)
    axes.set_ylim(0, 1.5 * failure_level)
    axes.legend(frameon=False)
    return figure
