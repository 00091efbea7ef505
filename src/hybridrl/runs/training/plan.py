"""The training plan: the validated settings, the learner and its buffers."""

import math
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from annotated_types import Interval, Predicate

from hybridrl.algorithms.catalogue import choose_algorithm, select_learner_factory
from hybridrl.algorithms.learner import Learner, TaskSpec
from hybridrl.core.errors import InputError
from hybridrl.core.goals import GoalFunctions
from hybridrl.core.protocols import Policy, create_policy_state
from hybridrl.core.settings import (
    Count,
    CountOrZero,
    NonNegative,
    Positive,
    Share,
    build_config,
    get_setting_names,
    validate_setting_names,
)
from hybridrl.core.spaces import EnvSpaces
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, OfflineRatioSchedule
from hybridrl.data.buffers.observation_ring import compute_slot_bytes, get_stack_depth
from hybridrl.data.buffers.transition_buffers import OfflineBuffer, ReplayBuffer
from hybridrl.data.preprocessing.terminations import EpisodeLimits
from hybridrl.runs.evaluation.budget import EvaluationConfig
from hybridrl.runs.training.offline_data import OfflineData
from hybridrl.runs.training.reward_function import RewardFunction

TARGETS = ("target_return", "target_success_rate")
STOP_CONDITIONS = ("steps", "total_steps", "max_seconds", *TARGETS)
_DEFAULT_ONLINE_FRACTION, _MAX_ONLINE_FRACTION = 2 / 3, 0.9  # Of `total_steps`. Evaluation gets the rest.
_REPLAY_SLOTS = 2_000_000
_REPLAY_BYTES = 4 * 10**9


@dataclass(frozen=True)
class RunConfig:
    algo: str = "auto"
    preset: str | None = None
    seed: CountOrZero = 0
    steps: CountOrZero | None = None
    total_steps: Count | None = None  # A hard limit on all simulator steps.
    max_envs: Count | None = None  # A hard limit on the environment instances that are open at once.
    max_seconds: Positive | None = None  # Then training ends, and the final evaluation begins.
    target_return: Annotated[float, Predicate(math.isfinite)] | None = None
    target_success_rate: Annotated[float, Interval(gt=0, lt=1)] | None = None
    horizon: Count | None = None
    opening_rounds: Count = 1  # Offline iterations, each with its evaluation, before the first online step.
    offline_share: Share = 0.5
    final_offline_share: Share | None = None  # Reached linearly, after `share_steps` or else all the steps.
    share_steps: Count | None = None
    replay_size: Count | None = None  # In observations.
    episode_limit: Count | None = None
    workers: Annotated[int, Interval(ge=0, le=256)] | None = None  # By default, chosen from the step time.
    worker_timeout: Positive = 300.0  # Seconds.
    # "auto" may read the log in another way, or refuse it. "warn" only reports. "off" takes no steps.
    dynamics_check: Literal["auto", "warn", "off"] = "auto"
    copy_log: bool = True  # Into the run directory, unless it can be read again from its files.
    checkpoint_seconds: NonNegative = 30.0

    @property
    def targets(self) -> dict[str, float]:
        """The mean to confirm, by episode metric."""
        targets = {"return": self.target_return, "success": self.target_success_rate}
        return {name: target for name, target in targets.items() if target is not None}


class EnvInfo(NamedTuple):
    """What a plan needs to know of an environment."""

    spaces: EnvSpaces
    horizon: int | None
    time_limit: int | None
    stack_axes: dict[str, int]  # Of the images that are stacks of recent frames.
    goal_functions: GoalFunctions | None = None  # Of an open simulator, so they are never stored.

    @property
    def limits(self) -> EpisodeLimits:
        return EpisodeLimits(self.time_limit, self.horizon, has_environment=True)


@dataclass(frozen=True)
class TrainingPlan:
    run: RunConfig
    evaluation: EvaluationConfig
    learner: Learner
    sources: MixedBuffer
    steps: int
    task: EnvInfo
    offline_data: OfflineData | None

    @property
    def settings(self) -> dict[str, Any]:
        configs = [self.run, self.evaluation, self.learner.config]
        return {name: getattr(config, name) for config in configs for name in get_setting_names(config)}

    @property
    def stop_conditions(self) -> dict[str, Any]:
        return {name: getattr(self.run, name) for name in STOP_CONDITIONS}

    @property
    def keeps_all_experience(self) -> bool:
        return self.sources.replay.capacity >= _count_slots(self.steps, self.task)


def gather_settings(
    config: str | os.PathLike[str] | None, settings: Mapping[str, Any] | None, named: Mapping[str, Any]
) -> dict[str, Any]:
    """Merge the settings. `named` overrides `settings`, which overrides the TOML file `config`."""
    from_file = {}
    if config is not None:
        try:
            from_file = tomllib.loads(Path(config).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the config file '{config}': {error}") from error
    layers = [from_file, settings or {}, {name: value for name, value in named.items() if value is not None}]
    return {name.replace("-", "_"): value for layer in layers for name, value in layer.items()}


def choose_learner(
    settings: dict[str, Any], task: EnvInfo, expert: Policy | None, offline_data: OfflineData | None = None
) -> tuple[RunConfig, EvaluationConfig, Learner]:
    """Validate `settings` and build the learner. `offline_data` only informs algo="auto"."""
    run = build_config(RunConfig, settings)
    problem = TaskSpec(task.spaces, run.horizon or task.horizon, task.time_limit, expert, task.goal_functions)
    algo = choose_algorithm(run.algo, problem, settings, [] if offline_data is None else [offline_data.table])
    learner_type = select_learner_factory(algo, problem, settings)
    if learner_type.needs_expert != (expert is not None):
        raise InputError(f"{algo} {'needs an' if learner_type.needs_expert else 'takes no'} --expert.")
    if any(values.dtype == object for values in create_policy_state(expert, 1).values()):
        raise InputError("A checkpoint cannot hold the instances of a class, so give expert as a function.")
    configs = (RunConfig, EvaluationConfig, learner_type.Config)
    if "oracle" in settings and "oracle" not in get_setting_names(learner_type.Config):
        raise InputError(f"{algo} takes no oracle. Leave out --algo, or choose hyq.")
    validate_setting_names(settings, [name for config in configs for name in get_setting_names(config)])
    if run.preset is not None and run.preset not in learner_type.presets:
        raise InputError(
            f"{algo} has no preset '{run.preset}'. It has: {', '.join(learner_type.presets) or 'none'}."
        )
    defaults = learner_type.defaults(problem) | learner_type.presets.get(run.preset, {})
    if not run.targets:
        defaults.pop("opening_rounds", None)  # With no target to confirm, more of them save no step.
    settings = defaults | settings
    if run.workers and "environments" in get_setting_names(
        learner_type.Config
    ):  # So that no worker stands idle.
        settings = {"environments": max(run.workers, learner_type.Config.environments)} | settings
    run = replace(build_config(RunConfig, settings), algo=algo)
    return (
        run,
        build_config(EvaluationConfig, settings),
        learner_type(problem, build_config(learner_type.Config, settings)),
    )


def make_plan(
    settings: dict[str, Any],
    task: EnvInfo,
    offline_data: OfflineData | None,
    reward: RewardFunction | None,
    expert: Policy | None,
) -> TrainingPlan:
    run, evaluation, learner = choose_learner(settings, task, expert, offline_data)
    steps = get_online_steps(run, learner.default_steps)
    if run.offline_share == 1 and run.final_offline_share in (None, 1):
        steps = 0  # Online transitions would have no weight.
    if steps == 0 and (offline_data is None or run.offline_share == 0):
        raise InputError(
            f"There is nothing to learn from: steps=0 requires data and offline_share > 0, but data is "
            f"{'missing' if offline_data is None else 'given'} and offline_share={run.offline_share}."
        )

    space = task.spaces.observation
    size = run.replay_size or min(_REPLAY_SLOTS, _REPLAY_BYTES // compute_slot_bytes(space, task.stack_axes))
    min_size = _count_slots(4 * learner.collector.width * get_stack_depth(space, task.stack_axes), task)
    capacity = min(max(size, min_size), _count_slots(steps, task))
    schedule = OfflineRatioSchedule(
        run.offline_share, run.final_offline_share, run.share_steps or max(steps, 1)
    )
    reads_rewards = learner.needs_rewards and bool(run.offline_share or run.final_offline_share)
    if reads_rewards and reward is None and offline_data is not None and not offline_data.has_rewards:
        raise InputError(
            "The log has no rewards, and a value learner cannot fit without them. Name their column with "
            "--column reward=NAME, compute them with --reward module:function, or use --algo bc or irl."
        )
    replay = ReplayBuffer(
        task.spaces, capacity, None if reward is None else reward.relabel_transitions, task.stack_axes
    )
    offline_data = offline_data and offline_data.bind(task.limits, reward)
    sources = MixedBuffer(
        None if offline_data is None else OfflineBuffer(offline_data.training_table), replay, schedule
    )
    run = replace(run, steps=steps, replay_size=size, episode_limit=run.episode_limit or run.horizon)
    if run.final_offline_share is not None:  # So that extending the run does not stretch the schedule.
        run = replace(run, share_steps=schedule.steps)
    return TrainingPlan(run, evaluation, learner, sources, steps, task, offline_data)


def get_online_steps(run: RunConfig, default_steps: int) -> int:
    """Return the online budget, which leaves part of any `total_steps` for evaluation."""
    steps = default_steps if run.steps is None else run.steps
    fraction = _DEFAULT_ONLINE_FRACTION if run.steps is None else _MAX_ONLINE_FRACTION
    return min(steps, max(1, int(fraction * run.total_steps))) if run.total_steps else steps


def _count_slots(steps: int, task: EnvInfo) -> int:
    # At worst each step is a whole episode, with a first and a last observation.
    return 2 * steps * get_stack_depth(task.spaces.observation, task.stack_axes) + 1
