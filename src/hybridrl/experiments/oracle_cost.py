"""The talk's computational claim: Hy-Q solves a few regressions, where the others search the class.

All four methods learn the same lock, whose horizon H sets the size of the classes. ℱ_h has three tables:
zero, and 1 for either action on the path. So there are 3^H functions, 2^H policies and 2^H models. Hy-Q fits
the linear span of ℱ. The others search as their definitions say: this measures them, and is no lower bound.
"""

import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval

from hybridrl import theory
from hybridrl.core.settings import CountOrZero
from hybridrl.experiments.findings import (
    Figure,
    Findings,
    OutputDirectory,
    Sizes,
    create_figure,
    fit_log_slope,
    prepare_experiment,
    track_progress,
)
from hybridrl.theory.generators import ON_PATH

TUPLES = 200  # Offline transitions at each step, and Hy-Q's total online episodes.


@dataclass(frozen=True)
class OracleCostConfig:
    horizons: Annotated[tuple[Annotated[int, Interval(ge=1, le=10)], ...], Sizes] = (2, 4, 6, 8, 10)
    seed: CountOrZero = 0


def run(out: OutputDirectory, settings: Mapping[str, Any], progress: bool) -> Findings:
    config = prepare_experiment(OracleCostConfig, settings, out)
    table = [
        row
        for horizon in track_progress(config.horizons, progress)
        for row in _measure_costs(horizon, config.seed)
    ]
    by_method = {
        row["method"]: [other for other in table if other["method"] == row["method"]] for row in table
    }
    slopes = {
        method: fit_log_slope([row["functions"] for row in rows], [row["calls"] for row in rows])
        for method, rows in by_method.items()
    }
    table = list(itertools.chain(*by_method.values()))
    return Findings(
        "oracle-cost", config, table, {"slope_of_calls": slopes}, partial(_draw_figure, by_method)
    ).save(out)


def _measure_costs(horizon: int, seed: int) -> list[dict[str, Any]]:
    rng = np.random.default_rng([seed, horizon])
    mdp, tables = theory.lock_mdp(rng.integers(2, size=horizon)), np.zeros((3, 2, 2))
    nu, tables[1:, ON_PATH] = np.zeros(mdp.shape), np.eye(2)
    nu[:, ON_PATH] = 0.5
    dataset = theory.sample_log(mdp, nu, TUPLES, rng)
    functions, span = theory.Finite.product(tables, horizon), theory.Linear(np.moveaxis(tables, 0, -1))
    models = [theory.lock_mdp(combination) for combination in itertools.product(range(2), repeat=horizon)]
    policies = np.array([model.optimal_policy() for model in models])
    # The lock is deterministic, so any error refutes a member, and the radius and threshold can be small.
    methods: dict[str, Callable[[], theory.Trace]] = {
        "Hy-Q": lambda: theory.hyq(
            mdp, dataset, horizon, episodes=TUPLES // horizon, function_class=span, seed=rng
        ),
        "Bilinear-UCB": lambda: theory.bilinear_ucb(
            mdp, functions, 4 * horizon, episodes=TUPLES // horizon, radius=0.01, seed=rng
        ),
        "model-free pessimism": lambda: theory.model_free_pessimism(
            mdp, dataset, functions, policies, threshold=0.01
        ),
        "model-based pessimism": lambda: theory.model_based_pessimism(mdp, dataset, models, policies),
    }
    rows = []
    for method, learn in methods.items():
        started = time.process_time()
        trace = learn()
        cost = {"calls": trace.calls, "cpu_seconds": time.process_time() - started}
        rows.append(
            {
                "method": method,
                "horizon": horizon,
                "functions": len(functions),
                "models": len(models),
                **cost,
                "return": mdp.value(trace.policy),
            }
        )
    return rows


def _draw_figure(by_method: dict[str, list[dict[str, Any]]]) -> Figure:
    figure, panels = create_figure("Regressions solved or candidates examined", "CPU seconds")
    for axes, cost in zip(panels, ("calls", "cpu_seconds"), strict=True):
        for method, rows in by_method.items():
            axes.loglog(
                [row["functions"] for row in rows], [row[cost] for row in rows], marker="o", label=method
            )
        axes.set_xlabel("Functions in the class")
    panels[0].legend(frameon=False)
    return figure
