"""The lecture's catastrophic forgetting: without a fixed offline ratio, online data outweighs offline data.

A lock gives reward 1 for H correct actions. An episode that has left the path can still earn ½, by the other
action at the last step. The class is f_h(s, a) = u_h(s) + v_h(a), so it must prefer the same action in both
states, and least squares prefers that of the state with more weight. The offline dataset is all on the path,
and most ε-greedy episodes leave it.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from hybridrl import theory
from hybridrl.core.settings import Count, CountOrZero, Share
from hybridrl.experiments.findings import (
    Figure,
    Findings,
    OutputDirectory,
    create_figure,
    draw_runs,
    prepare_experiment,
    track_progress,
)
from hybridrl.theory.generators import OFF_PATH, ON_PATH

HORIZON, OFF_PATH_REWARD = 12, 0.5
METHODS: dict[str, float | str] = {"fixed share": 0.5, "pooled buffer": "pooled", "log dropped": "dropped"}
_TABLE_ROWS = 6  # For each method.


@dataclass(frozen=True)
class ForgettingConfig:
    capacity: Literal["additive", "tabular"] = "additive"
    tuples: Count = 100  # Offline transitions at each step.
    rounds: Count = 50
    episodes: Count = 50  # Per iteration.
    epsilon: Share = 0.3
    seeds: Count = 10
    seed: CountOrZero = 0


def run(out: OutputDirectory, settings: Mapping[str, Any], progress: bool) -> Findings:
    config = prepare_experiment(ForgettingConfig, settings, out)
    jobs = list(itertools.product(METHODS.values(), range(config.seeds)))
    curves = np.array([_compute_curves(config, *job) for job in track_progress(jobs, progress)])
    by_method = dict(zip(METHODS, np.split(curves, len(METHODS)), strict=True))
    table_iterations = np.unique(np.linspace(0, config.rounds, _TABLE_ROWS).round().astype(int))
    table = [
        {
            "method": method,
            "online_episodes": t * config.episodes,
            "return": method_curves[:, 0, t].mean(),
            "offline_bellman_error": method_curves[:, 1, t].mean(),
        }
        for (method, method_curves), t in itertools.product(by_method.items(), table_iterations)
    ]
    summary = {
        f"final_{name}": {row["method"]: row[name] for row in table}
        for name in ("return", "offline_bellman_error")
    }
    return Findings("forgetting", config, table, summary, partial(_draw_figure, config, by_method)).save(out)


def _compute_curves(config: ForgettingConfig, offline_share: float | str, index: int) -> np.ndarray:
    """Return the greedy policy's value and the offline Bellman error after each iteration."""
    rng = np.random.default_rng([config.seed, index])
    combination = rng.integers(2, size=HORIZON)
    lock = theory.lock_mdp(combination)
    rewards, nu = lock.rewards.copy(), np.zeros(lock.shape)
    rewards[-1, OFF_PATH, 1 - combination[-1]] = OFF_PATH_REWARD
    nu[:, ON_PATH] = 0.5
    mdp = theory.MDP(lock.transitions, rewards, lock.start)
    additive = theory.Linear([[[*state, *action] for action in np.eye(2)] for state in np.eye(2)])
    trace = theory.hyq(
        mdp,
        theory.sample_log(mdp, nu, config.tuples, rng),
        config.rounds,
        episodes=config.episodes,
        epsilon=config.epsilon,
        function_class=additive if config.capacity == "additive" else theory.Tabular(),
        offline_share=offline_share,
        seed=rng,
    )
    return np.array([mdp.value(trace.policies), theory.squared_bellman_error(mdp, trace.functions, nu)])


def _draw_figure(config: ForgettingConfig, by_method: dict[str, np.ndarray]) -> Figure:
    figure, panels = create_figure("Return of the greedy policy", "Squared Bellman error under ν")
    episodes = np.arange(config.rounds + 1) * config.episodes
    for axes, quantity in zip(panels, (0, 1), strict=True):
        for method, method_curves in by_method.items():
            draw_runs(axes, episodes, method_curves[:, quantity], label=method)
        axes.set(xlabel="Online episodes", ylabel=f"Mean and range of {config.seeds} seeds")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure
