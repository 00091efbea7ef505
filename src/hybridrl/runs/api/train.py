"""The main entry point: an offline dataset and an environment in, a verified policy out."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hybridrl.core.errors import InputError
from hybridrl.core.settings import build_config
from hybridrl.data.dynamics.check import DynamicsReport
from hybridrl.data.loading import Categories, merge_reading_options
from hybridrl.envs.factory import EnvSource
from hybridrl.runs.api.dataset_check import check_dataset
from hybridrl.runs.api.inputs import open_inputs
from hybridrl.runs.evaluation.budget import EvaluationConfig
from hybridrl.runs.evaluation.policy_resolution import PolicySource, open_baseline, open_policy
from hybridrl.runs.storage.run_directory import RunDirectory
from hybridrl.runs.training.callbacks import Callback, OnCheck
from hybridrl.runs.training.experience import save_experience_at_exit
from hybridrl.runs.training.metadata import EnvReference, RunMetadata
from hybridrl.runs.training.offline_data import OfflineData, describe_data_sources
from hybridrl.runs.training.plan import EnvInfo, RunConfig, gather_settings, make_plan
from hybridrl.runs.training.results import Run
from hybridrl.runs.training.reward_function import open_reward
from hybridrl.runs.training.run_context import RunContext
from hybridrl.runs.training.step_timing import StepTiming, measure_step_time, start_workers
from hybridrl.runs.training.trainer import Trainer

_MIN_STEPS_TO_PROBE = 500  # With fewer for evaluation, none is spent on timing or on comparing the dataset.


def train(
    env: EnvSource | None = None,
    data: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    env_args: Mapping[str, Any] | None = None,
    algo: str | None = None,
    oracle: Any = None,
    horizon: int | None = None,
    offline_share: float | None = None,
    steps: int | None = None,
    total_steps: int | None = None,
    target_return: float | None = None,
    target_success_rate: float | None = None,
    baseline: PolicySource | None = None,
    seed: int | None = None,
    columns: Mapping[str, Any] | None = None,
    category: Categories | None = None,
    drop_invalid_rows: bool = False,
    encoding: str | None = None,
    reward: str | os.PathLike[str] | Callable[[Any, Any, Any], float] | None = None,
    expert: Any = None,
    evaluation_steps: int | None = None,
    max_envs: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
    config: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    save_experience: str | os.PathLike[str] | None = None,
    progress: bool = False,
    on_check: OnCheck | None = None,
    callbacks: Iterable[Callback] = (),
) -> Run:
    """Learn from `data` and from `env` together, and return the best verified policy.

    Args:
        env: A Gymnasium id, `module:Id`, `module:factory`, a factory or an environment. By default, the one
            that `data` names.
        data: The offline dataset, as anything that `load_dataset` takes. Without it, training is online only.
        out: A new directory for the run. Without it, nothing is written.
        env_args: Keyword arguments for the id or the factory.
        algo: The algorithm's name. By default it is chosen from the spaces and the horizon.
        oracle: For `hyq`, the regressor's name or a scikit-learn estimator.
        horizon: The length of an episode, for finite-horizon learners.
        offline_share: The offline dataset's weight in each update, from 0 to 1.
        steps: The maximum number of online steps. With 0, training is offline only.
        total_steps: A hard limit on all simulator steps: training, evaluation and probing.
        target_return: Stop once the sequential test confirms this mean return.
        target_success_rate: The same for `info["is_success"]` or `info["success"]`. Given both targets, the
            test must confirm both.
        baseline: The incumbent that the verdict is about, as anything that `evaluate` takes.
        seed: The seed of all randomness.
        columns: The dataset's column names by role, where they are not recognised.
        category: The text values of a column, which are read as 0, 1, 2.
        drop_invalid_rows: Whether to drop rows with an unreadable cell, instead of rejecting the dataset.
        encoding: The encoding of text files. The default is UTF-8.
        reward: A function `reward(observation, action, next_observation)`, its `module:name`, or a run of
            `irl`. It replaces the rewards that the learner sees in both sources.
        expert: For `dagger`, the policy that labels states.
        evaluation_steps: A hard limit on the simulator steps that are not for training.
        max_envs: A hard limit on the environment instances that are open at once.
        workers: The number of processes that step the environment. By default it follows from the step time.
        ray: The address of a Ray cluster that hosts the workers.
        config: A TOML file of settings.
        settings: Settings by name. They override `config`, and the other arguments override them.
        save_experience: A new dataset file for the online transitions.
        progress: Whether to show progress on standard error.
        on_check: A function `on_check(metrics, policy)` that is called at each evaluation. It may return more
            numbers to record, or raise `StopTraining`.
        callbacks: Instances of `Callback`.
    """
    columns = merge_reading_options(columns, category, drop_invalid_rows, encoding)
    named = {"algo": algo, "oracle": oracle, "horizon": horizon, "offline_share": offline_share, "seed": seed}
    named |= {"steps": steps, "total_steps": total_steps, "evaluation_steps": evaluation_steps}
    named |= {"target_return": target_return, "target_success_rate": target_success_rate}
    settings = gather_settings(config, settings, named | {"max_envs": max_envs, "workers": workers})
    run, evaluation = build_config(RunConfig, settings), build_config(EvaluationConfig, settings)
    limits = ((run.total_steps or math.inf) / 3, evaluation.evaluation_steps)
    should_probe_env = all(limit is None or limit >= _MIN_STEPS_TO_PROBE for limit in limits)
    if (
        out
        and save_experience
        and RunDirectory(save_experience).path.resolve() == RunDirectory(out).path.resolve()
    ):
        raise InputError(f"out and save_experience need different paths, but both are '{out}'.")

    with RunContext(out, callbacks, on_check) as context:
        env_factory, dataset = context.enter_context(open_inputs(env, env_args, data, columns))
        env_factory.max_envs = run.max_envs
        timing = measure_step_time(env_factory) if should_probe_env else StepTiming()
        offline_data = None if dataset is None else OfflineData.from_dataset(dataset)
        stack_axes = (
            offline_data.stack_axes if timing.stack_axes is None and offline_data else timing.stack_axes
        )
        task = EnvInfo(
            env_factory.spaces,
            env_factory.horizon,
            env_factory.time_limit,
            stack_axes or {},
            env_factory.goal_functions,
        )
        reward_function = None if reward is None else open_reward(reward, env_factory.spaces)
        expert_policy = None if expert is None else open_policy(expert, env_factory)
        plan = make_plan(settings, task, offline_data, reward_function, expert_policy)
        reread, report = dataset, DynamicsReport()
        if dataset is not None and should_probe_env:
            reread, report = check_dataset(dataset, env_factory, plan, reward is not None)
            if report.readings:
                plan = make_plan(
                    settings, task, OfflineData.from_dataset(reread), reward_function, expert_policy
                )
        baseline_policy = open_baseline(baseline, env_factory)
        if save_experience is not None:
            save_experience_at_exit(context, plan, env_factory, save_experience)
        record = (
            describe_data_sources(dataset, data, columns, env is None, report.readings)
            if dataset is not None and out
            else None
        )
        environment = EnvReference.from_factory(env_factory)
        metadata = RunMetadata.create(
            plan, "simulator", environment, record, reward=reward, expert=expert, baseline=baseline
        )
        metadata.setup_steps = timing.steps + report.steps
        if reread is not None:
            metadata.problems, metadata.dynamics = reread.problems + report.problems, report.status
        start_workers(env_factory, plan.run, timing, ray, context)
        trainer = Trainer(plan, env_factory, context, baseline_policy, metadata.setup_steps)
        for problem in metadata.problems:
            trainer.session.add_warning(problem)
        context.start(trainer.session, metadata)
        return trainer.run(progress)
