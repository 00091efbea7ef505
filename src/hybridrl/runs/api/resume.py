"""Resume a run that stopped, or extend one that finished."""

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from hybridrl.core.errors import InputError
from hybridrl.envs.factory import EnvFactory, EnvSource, open_env_factory
from hybridrl.runs.api.inputs import resolve_stored_environment
from hybridrl.runs.evaluation.policy_resolution import PolicySource, open_baseline, open_policy
from hybridrl.runs.storage.checkpoints import create_step_budget_error
from hybridrl.runs.storage.report_file import read_metrics, read_summary
from hybridrl.runs.storage.saved_policy import load_policy
from hybridrl.runs.training.callbacks import Callback, OnCheck
from hybridrl.runs.training.checkpoint import Checkpoint
from hybridrl.runs.training.experience import save_experience_at_exit
from hybridrl.runs.training.metadata import EnvReference, RunMetadata
from hybridrl.runs.training.plan import STOP_CONDITIONS, TARGETS, TrainingPlan, gather_settings
from hybridrl.runs.training.results import Run
from hybridrl.runs.training.run_context import RunContext
from hybridrl.runs.training.saved_run import SavedRun
from hybridrl.runs.training.step_timing import StepTiming, measure_step_time, start_workers
from hybridrl.runs.training.trainer import Trainer


def resume(
    folder: str | os.PathLike[str] | Run,
    env: EnvSource | None = None,
    *,
    env_args: Mapping[str, Any] | None = None,
    data: Any = None,
    steps: int | None = None,
    total_steps: int | None = None,
    target_return: float | None = None,
    target_success_rate: float | None = None,
    baseline: PolicySource | None = None,
    evaluation_steps: int | None = None,
    max_envs: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
    reward: Any = None,
    expert: Any = None,
    settings: Mapping[str, Any] | None = None,
    save_experience: str | os.PathLike[str] | None = None,
    progress: bool = False,
    on_check: OnCheck | None = None,
    callbacks: Iterable[Callback] = (),
) -> Run:
    """Finish the run in `folder` from its checkpoint.

    A finished run is returned as it is, unless a new budget or target extends it.

    Args:
        folder: The run directory, or a `Run` that has one.
        env: The environment, if it was a Python object or `module:name`.
        env_args: Arguments that replace the stored ones. Credentials are never stored, so give them again.
        data: The run's original dataset, if it has moved.
        steps: A new total of online steps.
        total_steps: A new hard limit on all simulator steps, those already taken included. Without `steps`,
            the online budget is derived from it again.
        target_return: A new mean return to confirm.
        target_success_rate: A new success rate to confirm.
        baseline: The baseline, if it is new, or was a Python object or `module:name`.
        evaluation_steps: A new hard limit on the steps that are not for training.
        max_envs: A new hard limit on the environment instances that are open at once.
        workers: A new number of worker processes.
        ray: The address of a Ray cluster that hosts the workers.
        reward: The reward function, if it was a Python object or `module:name`.
        expert: The expert, if it was a Python object or `module:name`.
        settings: Settings to change: those of evaluation and checkpoints, and any real number.
        save_experience: A new dataset file for all of the run's online transitions.
        progress: Whether to show progress on standard error.
        on_check: As in `train`.
        callbacks: Instances of `Callback`.
    """
    named: dict[str, Any] = {"steps": steps, "total_steps": total_steps, "evaluation_steps": evaluation_steps}
    named |= {"target_return": target_return, "target_success_rate": target_success_rate}
    changes = gather_settings(None, settings, named | {"max_envs": max_envs, "workers": workers})
    logger = logging.getLogger("hybridrl")
    with RunContext(None, callbacks, on_check) as context:
        saved = context.enter_context(SavedRun.open(folder))
        metadata, path, settings = saved.metadata, saved.directory.path, saved.merge_settings(changes)
        if metadata.driver != "simulator":
            raise InputError(
                "This run has no simulator. Continue with hybridrl.Agent.resume, or with retrain."
            )
        previous_total = metadata.settings.get("total_steps")
        if (
            previous_total not in (None, settings.get("total_steps"))
            and settings["steps"]
            and "steps" not in changes
        ):
            settings["steps"] = None
        if (summary := read_summary(path)) is not None:
            is_reopened = (
                summary.get("stopped_by_callback") and "steps" in changes and not summary["reached_target"]
            )
            if not (is_reopened or _is_extension(metadata.settings, settings, summary)):
                if settings != metadata.settings or baseline is not None:
                    logger.warning(
                        "The run is finished, and only more --steps or a new target would change it."
                    )
                del summary["format_version"]
                return Run(load_policy(path), summary, read_metrics(saved.directory.metrics_file), path)
            _validate_extension(settings, summary, is_same_env=env_args is None)
            if summary["reached_target"] and all(settings.get(name) == summary.get(name) for name in TARGETS):
                settings |= dict.fromkeys(TARGETS)
                logger.warning("The target was reached, so this run goes on without it.")

        source = resolve_stored_environment(metadata.environment.to_json(), env, env_args)
        env_factory = context.enter_context(open_env_factory(*source))
        _validate_same_task(metadata, env_factory)
        metadata.task = metadata.task._replace(goal_functions=env_factory.goal_functions)
        expert = metadata.resolve_role("expert", expert)
        expert_policy = None if expert is None else open_policy(expert, env_factory)
        plan = saved.make_plan(settings, saved.load_offline_data(data), reward, expert_policy)
        env_factory.max_envs = plan.run.max_envs
        baseline_policy = open_baseline(metadata.resolve_role("baseline", baseline), env_factory)
        checkpoint = saved.read_checkpoint(plan)
        _validate_budget(settings["steps"], plan, checkpoint)
        can_use_workers = not (env_factory.is_singleton or env_factory.steps_in_parallel)
        is_timed = plan.run.workers is None and plan.run.total_steps is None and can_use_workers
        timing = measure_step_time(env_factory) if is_timed else StepTiming()
        start_workers(env_factory, plan.run, timing, ray, context)
        if save_experience is not None:
            save_experience_at_exit(context, plan, env_factory, save_experience)
        trainer = Trainer(plan, env_factory, context, baseline_policy, metadata.setup_steps)
        trainer.session.problems = metadata.problems[:]
        if checkpoint is not None:
            trainer.restore(checkpoint)
        trainer.add_repeated_steps(timing.steps)
        if change := metadata.environment.describe_change(
            environment := EnvReference.from_factory(env_factory)
        ):
            trainer.session.add_warning(f"From step {plan.sources.replay.insert_count:,} on, {change}.")
            metadata.environment = environment
        metadata.settings |= plan.settings
        context.start(trainer.session, metadata, saved)
        return trainer.run(progress)


def _is_extension(old: dict[str, Any], new: dict[str, Any], summary: dict[str, Any]) -> bool:
    if all(old.get(name) == new.get(name) for name in STOP_CONDITIONS):
        return False
    return new["steps"] != summary["online_steps"] or any(old.get(name) != new.get(name) for name in TARGETS)


def _validate_extension(settings: dict[str, Any], summary: dict[str, Any], is_same_env: bool) -> None:
    """An extension replaces the run's result, so it must be able to produce a new one."""
    spent, result_steps = summary.get("total_steps") or 0, summary.get("test_steps") or 0
    if isinstance(limit := settings.get("total_steps"), int) and limit - spent < 2 * result_steps:
        raise InputError(
            f"total_steps={limit} is too few to extend the run: it has already taken {spent:,} steps. "
            f"Give a total_steps (--total-steps) of at least {spent + 2 * result_steps:,}."
        )
    reports_no_success = summary["episodes"] and summary.get("success_rate", 0) is None
    if settings.get("target_success_rate") is not None and reports_no_success and is_same_env:
        raise InputError(
            'target_success_rate needs info["is_success"] or info["success"], '
            "but this run's episodes reported neither."
        )


def _validate_budget(requested_steps: int | None, plan: TrainingPlan, checkpoint: Checkpoint | None) -> None:
    if requested_steps and not plan.steps:
        raise InputError("This run learns from its log alone (offline_share is 1), so it takes no --steps.")
    if checkpoint is None or (state := checkpoint.trainer) is None:
        return
    counters, online_steps = state.counters, state.runner.steps_taken
    total_steps = online_steps + state.evaluation_steps + counters.setup_steps + counters.repeated_steps
    if total_steps > (plan.run.total_steps or total_steps):
        raise InputError(
            f"total_steps={plan.run.total_steps}, but the run has already taken {total_steps:,}."
        )
    if plan.steps < online_steps:
        raise create_step_budget_error(online_steps)


def _validate_same_task(metadata: RunMetadata, env_factory: EnvFactory) -> None:
    env_ids = {env_factory.registered_id, metadata.environment.id} - {None}
    differences = {
        "id": len(env_ids) > 1,
        "spaces": env_factory.spaces != metadata.task.spaces,
        "time limit": env_factory.time_limit != metadata.task.time_limit,
    }
    if name := next((name for name, differs in differences.items() if differs), None):
        raise InputError(
            f"The run was on {metadata.environment.name}, and {env_factory.name} differs in its {name}."
        )
