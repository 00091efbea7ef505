"""The Montezuma's Revenge comparison of Song et al. (2023), on a game small enough for a laptop.

Three offline datasets of equal size mix expert episodes with an increasing fraction of random ones. Every
learner keeps its defaults.
"""

import contextlib
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hybridrl.comparisons.comparison import compare
from hybridrl.comparisons.results import Arm, Comparison
from hybridrl.core.errors import RunError
from hybridrl.core.settings import Count, CountOrZero
from hybridrl.data.dataset import Dataset
from hybridrl.envs.factory import open_env_factory
from hybridrl.envs.vault import REWARDS, expert
from hybridrl.experiments.atari.logs import RANDOM_FRACTIONS
from hybridrl.experiments.findings import (
    COLORS,
    REFERENCE_LINE_STYLE,
    Axes,
    Figure,
    Findings,
    OutputDirectory,
    create_figure,
    draw_runs,
    prepare_experiment,
)
from hybridrl.runs.api.collect import collect
from hybridrl.runs.evaluation.policy_resolution import open_policy
from hybridrl.runs.evaluation.rollouts import run_episodes

ENV_ID = "hybridrl/Vault-v0"
ALGOS = ("deep-hyq", "bc", "cql", "dqfd", "dqn", "rnd")
_COMPARISON_DIRECTORY = "comparison"
_EXPERT_TESTS = 10  # The expert is evaluated on this multiple of `test_episodes`.
_BIN_COUNT = 8


@dataclass(frozen=True)
class MixturesConfig:
    steps: Count = 50_000
    log_size: Count = 5000  # 75 expert games. The paper's 100,000 steps hold about 70 of our Atari expert's.
    test_episodes: Count = 200
    training: dict[str, Any] = field(default_factory=dict)  # Further settings, as `compare` takes them.
    jobs: Count | None = None
    seeds: Count = 3
    seed: CountOrZero = 0  # Of the offline datasets, and of the first run.


def run(out: OutputDirectory, settings: Mapping[str, Any], progress: bool) -> Findings:
    config = prepare_experiment(MixturesConfig, settings, out, resumable=_COMPARISON_DIRECTORY)
    with tempfile.TemporaryDirectory() if out is None else contextlib.nullcontext(out) as directory:
        comparison = compare(
            ENV_ID,
            make_datasets(config.log_size, config.seed),
            out=Path(directory, _COMPARISON_DIRECTORY),
            algo=ALGOS,
            seeds=range(config.seed, config.seed + config.seeds),
            steps=config.steps,
            settings={"test_episodes": config.test_episodes} | config.training,
            jobs=config.jobs,
            progress=progress,
        )
    if comparison.failures:
        failed = "; ".join(comparison.failures)
        raise RunError(f"These runs failed, and the same command retries them: {failed}.")
    table = [
        _build_row(arm)
        for dataset_name in [*RANDOM_FRACTIONS, None]
        for arm in _rank_arms(comparison, dataset_name)
    ]
    expert_return = _measure_expert_return(config)
    summary = {"expert_return": expert_return, "log_returns": comparison.log_returns}
    return Findings(
        "mixtures", config, table, summary, partial(_draw_figure, config, comparison, expert_return)
    ).save(out)


def make_datasets(size: int, seed: int) -> dict[str, Dataset]:
    return {
        name: collect(ENV_ID, {expert: 1 - fraction, "random": fraction}, steps=size, seed=seed)
        for name, fraction in RANDOM_FRACTIONS.items()
    }


def _measure_expert_return(config: MixturesConfig) -> float:
    rng = np.random.default_rng([config.seed, 1])  # Independent of the datasets' episodes.
    with open_env_factory(ENV_ID) as env_factory:
        policy, runner = open_policy(expert, env_factory), env_factory.create_evaluation_runner(rng, None)
        return run_episodes(policy, runner, _EXPERT_TESTS * config.test_episodes, rng).mean_return


def _rank_arms(comparison: Comparison, dataset_name: str | None) -> list[Arm]:
    arms = [arm for arm in comparison.arms.values() if arm.log == dataset_name]
    return sorted(arms, key=lambda arm: -np.mean(arm.returns))


def _build_row(arm: Arm) -> dict[str, Any]:
    return {
        "log": arm.log,
        "algo": arm.algo,
        "return": np.mean(arm.returns),
        "worst_seed": min(arm.returns),
        "best_seed": max(arm.returns),
        "online_steps": max(run.summary["online_steps"] for run in arm.runs),
        "total_steps": max(run.summary["total_steps"] for run in arm.runs),
        "updates": max(run.metrics[-1]["updates"] for run in arm.runs),
    }


def _draw_figure(config: MixturesConfig, comparison: Comparison, expert_return: float) -> Figure:
    figure, panels = create_figure(
        *(f"{dataset_name}: {fraction:.0%} random" for dataset_name, fraction in RANDOM_FRACTIONS.items())
    )
    for axes, dataset_name in zip(panels, RANDOM_FRACTIONS, strict=True):
        for arm in comparison.arms.values():
            if arm.log in (dataset_name, None):
                _draw_arm(axes, arm, config.steps)
        axes.axhline(expert_return, label="expert", **REFERENCE_LINE_STYLE)
        if (dataset_return := comparison.log_returns[dataset_name]) is not None:
            axes.axhline(dataset_return, label="log", **REFERENCE_LINE_STYLE).set_linestyle(":")
        axes.set(xlabel="Online steps", ylim=(-0.3, sum(REWARDS) + 0.3))
    panels[0].set_ylabel(f"Return: mean and range of {config.seeds} seeds")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=8, frameon=False)
    return figure


def _draw_arm(axes: Axes, arm: Arm, steps: int) -> None:
    if arm.kind == "offline":
        x, returns = np.array([0, steps]), np.column_stack([arm.returns, arm.returns])
    else:
        curves = [bin_evaluations(run.evaluations, steps) for run in arm.runs]
        x = curves[0][0]
        returns = np.array([np.interp(x, *curve) for curve in curves])
    style = "--" if arm.algo == "rnd" else "-"  # It would hide dqn where neither scores.
    draw_runs(axes, x, returns, linestyle=style, color=COLORS[ALGOS.index(arm.algo)], label=arm.algo)


def bin_evaluations(evaluations: list[dict[str, Any]], steps: int) -> np.ndarray:
    """Return the mean online steps and return of the episodes in each of `_BIN_COUNT` bins of `steps`.

    A single evaluation has too few episodes to plot.
    """
    points = np.array(
        [[evaluation["online_steps"], evaluation["return_mean"]] for evaluation in evaluations], float
    )
    episodes = np.repeat(points, [evaluation["episodes"] for evaluation in evaluations], axis=0)
    bins = np.ceil(_BIN_COUNT * episodes[:, 0] / steps)
    return np.array([episodes[bins == index].mean(0) for index in np.unique(bins)]).T
