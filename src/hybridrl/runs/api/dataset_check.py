"""The check of a run's offline dataset against its simulator, before training."""

import math

from hybridrl.core.errors import InputError
from hybridrl.data.dataset import Dataset
from hybridrl.data.dynamics.check import MAX_STEPS, DynamicsReport, check_dynamics
from hybridrl.envs.factory import EnvFactory
from hybridrl.runs.training.plan import TrainingPlan

_ROUTINE_FRACTION = 0.025  # Of the online budget, while nothing is suspicious.
_MAX_ROUTINE_STEPS_WITH_TARGET = 256  # Such a run may end long before its budget.
_MAX_FRACTION = 0.2  # Of a hard limit.


def check_dataset(
    dataset: Dataset, env_factory: EnvFactory, plan: TrainingPlan, has_reward_function: bool
) -> tuple[Dataset, DynamicsReport]:
    """Return `dataset` as the run should read it, and the report. Raise `InputError` if it is misread.

    Args:
        dataset: The dataset as it was loaded.
        env_factory: The simulator.
        plan: The source of the run's settings and budget.
        has_reward_function: Whether the learner's rewards come from a function.
    """
    run = plan.run
    if run.dynamics_check == "off":
        return dataset, DynamicsReport()
    limit = min(run.total_steps or math.inf, plan.evaluation.evaluation_steps or math.inf)
    routine_steps = _ROUTINE_FRACTION * (plan.steps or plan.learner.default_steps)
    dataset, report = check_dynamics(
        dataset,
        env_factory,
        max_steps=int(min(MAX_STEPS, _MAX_FRACTION * limit)),
        routine_steps=int(min(routine_steps, _MAX_ROUTINE_STEPS_WITH_TARGET if run.targets else MAX_STEPS)),
        may_reread=run.dynamics_check == "auto",
        # Zeros are then placeholders, and the function supplies the dataset's returns.
        compares_rewards=not has_reward_function or bool(dataset.table.rewards.any()),
    )
    reads_rewards = plan.learner.needs_rewards and not has_reward_function
    is_harmful = (run.offline_share or run.final_offline_share) and (
        reads_rewards or not report.affects_only_rewards
    )
    if run.dynamics_check == "auto" and report.is_misread and is_harmful:
        raise InputError(
            f"{report.mismatch} No reading of the dataset fits, so training did not start. Check its "
            "columns with `hybridrl inspect`. To train on it as it is, pass --set dynamics_check=warn."
        )
    return dataset, report
