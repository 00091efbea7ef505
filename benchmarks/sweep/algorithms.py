"""Each algorithm's collecting and learning at its defaults, with no evaluation and no files."""

import functools
import json
from typing import NamedTuple

import numpy as np

from hybridrl.acting.policies import UniformPolicy
from hybridrl.envs.factory import open_env_factory
from hybridrl.runs.training.loop import learn
from hybridrl.runs.training.offline_data import OfflineData
from hybridrl.runs.training.plan import EnvInfo, make_plan

from . import datasets
from .networks import estimate_compute_seconds
from .oracles import LatentWork, measure_table_floor
from .tasks import CONTINUOUS_DRIFT, DRIFT, HORIZON, MAZE, SHORT_DRIFT
from .timing import BENCHMARKS, Case, run_python

_STEPWISE = {"horizon": HORIZON}


class Trial(NamedTuple):
    env: str = DRIFT
    steps: int = 1000  # With none, the offline updates grow with the scale instead.
    has_dataset: bool = True
    settings: dict | None = None


class Work(NamedTuple):
    settings: dict
    updates: int
    steps: int
    rows_by_iteration: list[int]
    latent: LatentWork


_TRIALS = {
    "deep-hyq": Trial(),
    "dqn": Trial(has_dataset=False),
    "dqfd": Trial(),
    "finetune": Trial(settings={"pretraining_rounds": 1}),
    "deep-hyac": Trial(CONTINUOUS_DRIFT),
    "rlpd": Trial(CONTINUOUS_DRIFT),
    "sac": Trial(CONTINUOUS_DRIFT, has_dataset=False),
    "ddpgfd": Trial(CONTINUOUS_DRIFT),
    "cql": Trial(steps=0),
    "bc": Trial(steps=0),
    "dagger": Trial(has_dataset=False),
    "irl": Trial(),
    "ppo": Trial(steps=4096, has_dataset=False),
    "rnd": Trial(steps=4096, has_dataset=False),
    "hnpg": Trial(steps=4096),
    "trpo": Trial(steps=4096, has_dataset=False),
    "hyq": Trial(SHORT_DRIFT, 1280, settings=_STEPWISE),
    "hac": Trial(SHORT_DRIFT, 1280, settings=_STEPWISE),
    "hyq tabular": Trial(MAZE, 5120, settings=_STEPWISE),
    "pevi": Trial(MAZE, 0, settings=_STEPWISE),
    "sysid": Trial(MAZE, 5120, settings=_STEPWISE),
    "hoovi": Trial(MAZE, 5120, settings=_STEPWISE),
}


def _train(trial, settings, dataset):
    with open_env_factory(trial.env) as env_factory, LatentWork().count_calls() as latent:
        task = EnvInfo(env_factory.spaces, None, env_factory.time_limit, {})
        expert = UniformPolicy(env_factory.spaces.action) if settings["algo"] == "dagger" else None
        plan = make_plan(settings, task, dataset and OfflineData.from_dataset(dataset), None, expert)
        learner, sources, rng, rows = plan.learner, plan.sources, np.random.default_rng(0), []
        runner, state = (
            env_factory.create_runner(min(learner.collector.width, plan.steps), rng),
            learner.init(sources, rng),
        )
        for latest in learn(learner, state, sources, runner, plan.steps, rng):
            state, rows = latest, [*rows, sum(map(len, sources.get_active_buffers()))]
        return Work(plan.settings, learner.metrics(state)["updates"], runner.steps_taken, rows, latent)


def _estimate_floor(trial, work):
    stepping = work.steps * datasets.measure_step_seconds(trial.env)
    if trial.env == MAZE:  # Each iteration counts every row again.
        return stepping + len(work.rows_by_iteration) * measure_table_floor(
            int(np.mean(work.rows_by_iteration))
        )
    if work.latent.fits:
        return stepping + work.latent.floor()
    return stepping + estimate_compute_seconds(work.settings["algo"], work.settings, work.updates, work.steps)


def _measure_peer(trial, peers, work):
    """At our layer sizes, batch size and number of updates."""
    algo, job = work.settings["algo"], {"env": trial.env, "updates": work.updates, "seed": 0}
    sizes = {name: work.settings.get(name) for name in ("hidden", "batch_size")}
    if peers.sb3 and algo in ("dqn", "sac", "ppo"):
        job |= {"steps": work.steps, "settings": work.settings}
        script = BENCHMARKS / "sweep" / "sb3_peer.py"
        return "Stable-Baselines3", float(run_python("-P", script, json.dumps(job), python=peers.sb3).result)
    if peers.d3rlpy and algo in ("bc", "cql"):
        job |= {
            "algo": algo,
            "episodes": 0,
            "settings": sizes,
            "log": str(datasets.write_npz(trial.env, datasets.BASE_ROWS)),
        }
        output = run_python(BENCHMARKS / "offline_peer.py", json.dumps([job]), python=peers.d3rlpy).result
        return "d3rlpy", work.updates * json.loads(output.splitlines()[-1])[0]
    return None


def _create_case(name, scale):
    trial = _TRIALS[name]
    settings = {"algo": name.split()[0], "steps": trial.steps * scale} | (trial.settings or {})
    dataset = datasets.build_dataset(trial.env, datasets.BASE_ROWS * scale) if trial.has_dataset else None
    size = f"{trial.steps * scale:,} steps" if trial.steps else f"{datasets.BASE_ROWS * scale:,} rows"
    if not trial.steps and trial.env != MAZE:
        settings["offline_updates"], size = 64 * scale, f"{20 * 64 * scale:,} updates"
    return Case(
        size,
        functools.partial(_train, trial, settings, dataset),
        functools.partial(_estimate_floor, trial),
        functools.partial(_measure_peer, trial),
    )


ALGORITHMS = {name: functools.partial(_create_case, name) for name in _TRIALS}
