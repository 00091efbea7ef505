"""Expand the arguments of `compare` into arms: an algorithm, a dataset and a value for each setting."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hybridrl.algorithms.catalogue import choose_algorithm, list_algorithm_names, select_learner_factory
from hybridrl.algorithms.exploration.bonus import BonusConfig
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.comparisons.fingerprint import to_json_value
from hybridrl.core.errors import InputError
from hybridrl.core.protocols import Policy
from hybridrl.core.settings import build_config, get_setting_names, validate_setting_names
from hybridrl.data.dataset import Dataset
from hybridrl.envs.factory import EnvFactory
from hybridrl.runs.evaluation.evaluator import EvaluationConfig
from hybridrl.runs.training.offline_data import OfflineData
from hybridrl.runs.training.plan import EnvInfo, RunConfig, make_plan
from hybridrl.runs.training.reward_function import RewardFunction

_MAX_COMBINATIONS = 200
_OFFLINE_RATIO_KEYS = {"offline_share", "final_offline_share", "share_steps"}


@dataclass(frozen=True)
class ArmSpec:
    name: str
    algo: str
    varied: dict[str, Any]
    dataset_name: str | None  # None if the arm reads no dataset, and "" for a comparison's only dataset.
    settings: dict[str, Any]  # As passed to `train`.
    resolved: dict[str, Any]  # Every setting of the run, as JSON values.
    defaults: dict[str, Any]  # The field defaults of the config classes, as JSON values.
    needs_expert: bool


class _Assignment(NamedTuple):
    """One entry of `settings` or `vary`. `algo` is None if it applies to every algorithm."""

    algo: str | None
    key: str
    values: list[Any]
    is_varied: bool


def plan_arms(
    algos: Sequence[str],
    settings: Mapping[str, Any],
    vary: Mapping[str, Any],
    env_factory: EnvFactory,
    datasets: Mapping[str, Dataset],
    reward: RewardFunction | None,
    expert: Policy | None,
) -> list[ArmSpec]:
    """Return the arms, each validated as `train` would validate it."""
    assignments = [*_parse_assignments(settings, is_varied=False), *_parse_assignments(vary, is_varied=True)]
    shared = [assignment for assignment in assignments if assignment.algo is None]
    shared_values = {assignment.key: assignment.values[0] for assignment in shared}
    horizon = (
        build_config(RunConfig, {"horizon": shared_values.get("horizon")}).horizon or env_factory.horizon
    )
    task = TaskSpec(env_factory.spaces, horizon, env_factory.time_limit, expert)
    tables = [dataset.table for dataset in datasets.values()]
    algo_names = dict.fromkeys(choose_algorithm(name, task, shared_values, tables) for name in algos)
    for algo, key, *_ in assignments:
        if algo is not None and algo not in algo_names:
            raise InputError(
                f"The setting '{algo}.{key}' is for an algorithm not in algo={list(algo_names)}."
            )

    grid_points = []
    keys_by_algo: dict[str, list[str]] = {}
    for algo in algo_names:
        specific = [assignment for assignment in assignments if assignment.algo == algo]
        for values, varied_keys in _expand_grid([*shared, *specific]):
            learner_class = select_learner_factory(algo, task, values)
            keys = _get_accepted_keys(learner_class, task, values.get("preset"))
            keys = keys_by_algo[algo] = keys + [assignment.key for assignment in specific]
            accepted = {key: value for key, value in values.items() if key in keys}
            varied = {key: to_json_value(values[key]) for key in varied_keys if key in keys}
            grid_points.append((algo, accepted, varied, learner_class.needs_expert))
    used_keys = {key for _, accepted, *_ in grid_points for key in accepted}
    _reject_unused_settings(
        {key: shared_values[key] for key in sorted(shared_values.keys() - used_keys)}, keys_by_algo
    )
    if expert is not None and not any(needs_expert for *_, needs_expert in grid_points):
        raise InputError(f"expert was given, but none of {', '.join(algo_names)} takes an expert.")

    arms: dict[str, ArmSpec] = {}
    env_info = EnvInfo(env_factory.spaces, env_factory.horizon, env_factory.time_limit, {})
    offline_data = {name: OfflineData.from_dataset(dataset) for name, dataset in datasets.items()}
    for (algo, accepted, varied, needs_expert), dataset_name in itertools.product(
        grid_points, datasets or [""]
    ):
        name = " ".join([algo, *(f"{key}={_format_value(value)}" for key, value in varied.items())])
        suffix = f" on {dataset_name}" if dataset_name else ""
        run_settings = {"workers": 0} | accepted | {"algo": algo}  # Parallel runs already use every core.
        try:
            plan = make_plan(
                run_settings,
                env_info,
                offline_data.get(dataset_name),
                reward,
                expert if needs_expert else None,
            )
        except InputError as error:
            raise InputError(f"{name}{suffix}: {error}") from error
        reads_dataset = bool(datasets and (plan.run.offline_share or plan.run.final_offline_share))
        name += suffix if reads_dataset else ""
        resolved = {key: value for key, value in plan.settings.items() if key != "seed"}
        configs = (BonusConfig, RunConfig, EvaluationConfig, type(plan.learner.config))
        defaults = {key: value for config in configs for key, value in vars(config()).items()}
        arms[name] = ArmSpec(
            name,
            algo,
            varied,
            dataset_name if reads_dataset else None,
            run_settings,
            to_json_value(resolved),
            to_json_value(defaults),
            needs_expert,
        )
    return list(arms.values())


def _parse_assignments(settings: Mapping[str, Any], is_varied: bool) -> Iterator[_Assignment]:
    """A key of `settings` is `KEY`, `ALGO.KEY`, or `ALGO` with a nested mapping."""
    algos = {name.replace("-", "_"): name for name in list_algorithm_names()}
    for name, value in settings.items():
        prefix, dot, key = name.replace("-", "_").rpartition(".")
        if not dot and key in algos and isinstance(value, Mapping):
            yield from _parse_assignments(
                {f"{key}.{nested}": item for nested, item in value.items()}, is_varied
            )
            continue
        if dot and prefix not in algos:
            raise InputError(
                f"The setting '{name}' names no algorithm. They are: {', '.join(algos.values())}."
            )
        if key in ("algo", "seed"):
            raise InputError(
                f"'{key}' is not a setting of a comparison. Use algo and seeds (--algo, --seeds)."
            )
        if is_varied:
            if not (isinstance(value, list | tuple | range) and value):
                raise InputError(f"vary['{name}'] must be a list of values, not {value!r}.")
            _validate_combination_count(len(value))
            if len({_format_value(to_json_value(item)) for item in value}) < len(value):
                raise InputError(f"The values of vary['{name}'] must all differ, but are {value!r}.")
        yield _Assignment(algos.get(prefix), key, list(value) if is_varied else [value], is_varied)


def _expand_grid(assignments: Sequence[_Assignment]) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Yield every combination of values, with the varied keys. The last assignment to a key wins."""
    by_key = {assignment.key: assignment for assignment in assignments}
    _validate_combination_count(math.prod(len(assignment.values) for assignment in by_key.values()))
    varied_keys = sorted(key for key, assignment in by_key.items() if assignment.is_varied)
    for values in itertools.product(*(assignment.values for assignment in by_key.values())):
        yield dict(zip(by_key, values, strict=True)), varied_keys


def _validate_combination_count(count: int) -> None:
    if count > _MAX_COMBINATIONS:
        raise InputError(f"vary gives {count:,} combinations, more than the limit of {_MAX_COMBINATIONS}.")


def _get_accepted_keys(learner_class: Any, task: TaskSpec, preset: Any) -> list[str]:
    """Return the settings that apply to `learner_class` without an `ALGO.` prefix.

    An offline ratio is excluded for a single-source algorithm, which it would turn into a hybrid one.
    """
    excluded = _OFFLINE_RATIO_KEYS if learner_class.defaults(task).get("offline_share") in (0, 1) else set()
    if preset not in list(learner_class.presets):
        excluded = excluded | {"preset"}
    configs = (RunConfig, EvaluationConfig, learner_class.Config)
    return [key for config in configs for key in get_setting_names(config) if key not in excluded]


def _reject_unused_settings(unused: Mapping[str, Any], keys_by_algo: Mapping[str, list[str]]) -> None:
    algos = ", ".join(keys_by_algo)
    for key, value in unused.items():
        if key == "preset":
            raise InputError(f"None of {algos} has the preset '{value}'.")
        if key in _OFFLINE_RATIO_KEYS:
            raise InputError(
                f"Each of {algos} learns from one source, so {key}={value} is unused. Set ALGO.{key}."
            )
    validate_setting_names(unused, list(dict.fromkeys(itertools.chain(*keys_by_algo.values()))))


def _format_value(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)  # 1 and 1.0 must give the same arm name.
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
