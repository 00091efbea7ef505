"""Train a grid of algorithms, settings and seeds on one task, and rank the results."""

import contextlib
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import gymnasium

from hybridrl.comparisons.arms import ArmSpec, plan_arms
from hybridrl.comparisons.datasets import collect_problems, get_dataset_return, open_datasets
from hybridrl.comparisons.directory import ArmRequest, ComparisonDirectory, is_finished, read_json
from hybridrl.comparisons.fingerprint import fingerprint_source, fingerprint_task
from hybridrl.comparisons.jobs import Job
from hybridrl.comparisons.page import render_comparison
from hybridrl.comparisons.process_executor import run_in_processes
from hybridrl.comparisons.ray_executor import run_on_nodes
from hybridrl.comparisons.results import Arm, Comparison, RunResult
from hybridrl.comparisons.tables import build_json_record, format_csv
from hybridrl.core.credentials import redact
from hybridrl.core.errors import InputError
from hybridrl.core.pickling import pickle_with_closures
from hybridrl.core.ray_cluster import connect_to_cluster
from hybridrl.data.loading import Categories, merge_reading_options
from hybridrl.envs.factory import EnvFactory, EnvSource
from hybridrl.runs.evaluation.policy_resolution import open_policy
from hybridrl.runs.storage.saved_policy import POLICY_FILE
from hybridrl.runs.storage.saved_reward import REWARD_FILE
from hybridrl.runs.training.plan import gather_settings
from hybridrl.runs.training.reward_function import open_reward

_MAX_SEEDS = 1000
_ONLINE_HYBRID_OFFLINE = {"offline_share": [0, 0.5, 1]}


def compare(
    env: EnvSource | None = None,
    data: Any = None,
    *,
    out: str | os.PathLike[str],
    algo: str | Sequence[str] | None = None,
    seeds: int | Iterable[int] = 5,
    steps: int | None = None,
    vary: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
    env_args: Mapping[str, Any] | None = None,
    columns: Mapping[str, Any] | None = None,
    category: Categories | None = None,
    drop_invalid_rows: bool = False,
    encoding: str | None = None,
    oracle: Any = None,
    horizon: int | None = None,
    offline_share: float | None = None,
    target_return: float | None = None,
    target_success_rate: float | None = None,
    evaluation_steps: int | None = None,
    total_steps: int | None = None,
    max_envs: int | None = None,
    reward: str | Callable[[Any, Any, Any], float] | None = None,
    expert: Any = None,
    baseline: Any = None,
    jobs: int | None = None,
    ray: str | None = None,
    progress: bool = False,
) -> Comparison:
    """Train every algorithm at every seed, for every combination of the lists in `vary`.

    With neither `algo` nor `vary`, it compares online-only, hybrid and offline-only training. A run that
    fails is listed in the result's `failures`, and does not stop the others.

    Args:
        env: A Gymnasium id, "module:factory" or a factory. The default is the one that `data` names.
        data: An offline dataset, or a mapping from names to datasets, each of which gets its own arms.
        out: A new directory, or an earlier comparison, whose finished runs are reused.
        algo: Algorithm names, as a list or separated by commas.
        seeds: The number of seeds, or the seeds themselves.
        steps: The maximum online steps of each run.
        vary: A list of values for each setting to vary. Keys are as in `settings`.
        settings: `KEY` applies to each algorithm that has that setting, and `ALGO.KEY` to one algorithm.
        config: A TOML file of settings, with an `[ALGO]` table for those of one algorithm.
        env_args: Keyword arguments for the environment.
        columns: The datasets' column names by role, as in `load_dataset`.
        category: The text values of a column, which are read as 0, 1, 2.
        drop_invalid_rows: Whether to drop rows with an unreadable cell, instead of rejecting the dataset.
        encoding: The encoding of text files. The default is UTF-8.
        oracle: The regression oracle, for the algorithms that take one.
        horizon: The episode length, for finite-horizon algorithms.
        offline_share: The fraction of each minibatch that hybrid arms sample from the dataset.
        target_return: Stop each run when this mean return is confirmed.
        target_success_rate: Stop each run when this success rate is confirmed.
        evaluation_steps: The maximum evaluation steps of each run.
        total_steps: The maximum simulator steps of each run, evaluation included.
        max_envs: The maximum environment instances that each run has open at once.
        reward: A reward function for the learners, or a run of `irl`.
        expert: The expert policy, for the algorithms that query one.
        baseline: The incumbent policy, with which each run is compared on the same seeds.
        jobs: The number of local processes. The default is the core count, or 1 if `max_envs` is set.
        ray: The address of a Ray cluster to run on, instead of local processes.
        progress: Whether to print a line to standard error when a run ends.
    """
    seeds = _resolve_seeds(seeds)
    if jobs is not None and (ray is not None or not isinstance(jobs, Integral) or jobs < 1):
        raise InputError(f"jobs (--jobs) must be a positive integer, and None with ray, but is {jobs!r}.")
    if isinstance(env, gymnasium.Env | EnvFactory):
        raise InputError(
            "Each run builds its own environment, so env must be an id or a factory, not an object."
        )
    named = {
        "steps": steps,
        "oracle": oracle,
        "horizon": horizon,
        "offline_share": offline_share,
        "target_return": target_return,
        "target_success_rate": target_success_rate,
        "evaluation_steps": evaluation_steps,
        "total_steps": total_steps,
        "max_envs": max_envs,
    }
    settings = gather_settings(config, settings, named)
    algo = settings.pop("algo", None) if algo is None else algo
    if algo is None and vary is None and data is not None and "offline_share" not in settings:
        vary = _ONLINE_HYBRID_OFFLINE
    directory = ComparisonDirectory(out)
    directory.validate_contents()

    columns = merge_reading_options(columns, category, drop_invalid_rows, encoding)
    with open_datasets(env, env_args, data, columns) as (env_factory, datasets):
        reward_function = None if reward is None else open_reward(reward, env_factory.spaces)
        expert_policy = None if expert is None else open_policy(expert, env_factory)
        if baseline is not None:
            open_policy(baseline, env_factory)  # Validate it before any run starts.
        specs = plan_arms(
            _parse_algos(algo), settings, vary or {}, env_factory, datasets, reward_function, expert_policy
        )
    if jobs is None and any(spec.resolved.get("max_envs") for spec in specs):
        jobs = 1  # Parallel runs would exceed the limit together.
    env = env_factory.name if env is None else env
    reward = _resolve_saved_file(reward, REWARD_FILE)
    expert, baseline = (_resolve_saved_file(source, POLICY_FILE) for source in (expert, baseline))
    _validate_picklable(
        env=env,
        env_args=env_factory.args,
        settings=[settings, vary],
        reward=reward,
        expert=expert,
        baseline=baseline,
    )
    task = {
        "env": env,
        "env_args": env_factory.args,
        "time_limit": env_factory.time_limit,
        "spaces": f"{env_factory.observation_space}, {env_factory.action_space}",
    }
    task = fingerprint_task(
        task | {"reward": fingerprint_source(reward), "baseline": fingerprint_source(baseline)}
    )

    def create_request(spec: ArmSpec) -> ArmRequest:
        fingerprint = None if spec.dataset_name is None else datasets[spec.dataset_name].fingerprint
        arm_settings = spec.resolved | {"expert": fingerprint_source(expert) if spec.needs_expert else None}
        return ArmRequest(task, spec.dataset_name, fingerprint, arm_settings, spec.defaults)

    def create_job(spec: ArmSpec, seed: int) -> Job:
        inputs = {"reward": reward, "expert": expert if spec.needs_expert else None, "baseline": baseline}
        if spec.dataset_name is not None:
            inputs["data"] = directory.save_dataset(datasets[spec.dataset_name])
        return Job(
            arm_name=spec.name,
            run_directory=directory.get_run_path(spec.name, seed),
            env=env,
            env_args=env_factory.args,
            env_spec=env_factory.portable_spec,
            settings=spec.settings | {"seed": seed},
            inputs={name: value for name, value in inputs.items() if value is not None},
        )

    with (
        contextlib.nullcontext() if ray is None else connect_to_cluster(ray) as cluster,
        directory.acquire_lock(),
    ):
        directory.register_arms({spec.name: create_request(spec) for spec in specs})
        # Seed-major order gives each arm the same number of runs if the comparison is interrupted.
        all_jobs = [create_job(spec, seed) for seed in seeds for spec in specs]
        failures = _run_jobs(
            [job for job in all_jobs if not is_finished(job.run_directory)], jobs, cluster, progress
        )
        arms = {spec.name: _read_arm(spec, seeds, directory, failures) for spec in specs}
        log_returns = {name: get_dataset_return(name, arms.values()) for name in datasets}
        problems = collect_problems(datasets, arms.values())
        comparison = Comparison(env_factory.name, arms, log_returns, problems, directory.path)
        text_files = {"comparison.csv": format_csv(comparison), "report.html": render_comparison(comparison)}
        directory.write_results(build_json_record(comparison), text_files)
        _log_warnings(
            comparison, [arm["name"] for arm in directory.read_finished_arms() if arm["name"] not in arms]
        )
    return comparison


def _resolve_seeds(seeds: Any) -> list[int]:
    iterable = range(seeds) if isinstance(seeds, Integral) else seeds if isinstance(seeds, Iterable) else ()
    values = list(itertools.islice(iterable, _MAX_SEEDS + 1))
    are_valid = all(isinstance(seed, Integral) and int(seed) >= 0 for seed in values)
    if not (are_valid and 0 < len(values) == len(set(values)) <= _MAX_SEEDS):
        raise InputError(
            f"seeds (--seeds) must be a count from 1 to {_MAX_SEEDS:,}, or that many distinct non-negative "
            f"integers, but is {seeds!r:.80}."
        )
    return [int(seed) for seed in values]


def _parse_algos(algo: str | Sequence[str] | None) -> list[str]:
    names = ["auto"] if algo is None else algo.split(",") if isinstance(algo, str) else algo
    return [str(name).strip() for name in names] or [""]


def _resolve_saved_file(source: Any, file_name: str) -> Any:
    """Replace a run or its directory by the absolute path of `file_name`, so that only that is sent."""
    path = getattr(source, "folder", None) or source
    if not isinstance(path, str | os.PathLike) or path == "random" or not Path(path).exists():
        return source
    return Path(path, file_name).absolute() if Path(path).is_dir() else Path(path).absolute()


def _validate_picklable(**arguments: Any) -> None:
    for name, value in arguments.items():
        try:
            pickle_with_closures(value)
        except Exception as error:
            raise InputError(f"`{name}` cannot be sent to the worker processes: {error}") from error


def _run_jobs(
    jobs: list[Job], process_count: int | None, cluster: Any, progress: bool
) -> dict[Path, str | None]:
    """Return each job's error message or None, by its run directory."""
    failures = {}
    results = run_in_processes(jobs, process_count) if cluster is None else run_on_nodes(jobs, cluster)
    with contextlib.closing(results):
        for job, failure in results:
            failures[job.run_directory] = failure and redact(failure)
            if progress:
                status = "finished" if failure is None else "failed"
                line = f"[{len(failures)}/{len(jobs)}] {job.arm_name}, seed {job.settings['seed']} {status}"
                with contextlib.suppress(BrokenPipeError):  # A closed stderr must not stop the runs.
                    print(line, file=sys.stderr)
    return failures


def _read_arm(
    spec: ArmSpec, seeds: list[int], directory: ComparisonDirectory, failures: Mapping[Path, str | None]
) -> Arm:
    paths = {seed: directory.get_run_path(spec.name, seed) for seed in seeds}
    runs = [RunResult.read(seed, path, failures.get(path)) for seed, path in paths.items()]
    settings = dict(spec.resolved)
    if finished_path := next(filter(is_finished, paths.values()), None):
        # The default replay_size depends on frame stacking, which only a run detects.
        settings["replay_size"] = read_json(finished_path / "run.json")["settings"]["replay_size"]
    return Arm(spec.name, spec.algo, spec.dataset_name, spec.varied, settings, runs)


def _log_warnings(comparison: Comparison, omitted_arms: list[str]) -> None:
    warnings = comparison.problems + [
        f"{name} failed: {error}" for name, error in comparison.failures.items()
    ]
    if omitted_arms:
        warnings.append(
            f"'{comparison.folder}' also has runs of {', '.join(omitted_arms)}, which were not requested."
        )
    for warning in warnings:
        logging.getLogger("hybridrl").warning(warning)
