"""`inspect`: a dataset's contents, the rules that parsed it, and its differences from the environment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.spaces import Space
from hybridrl.data.dataset import Dataset, DatasetSource
from hybridrl.data.diagnostics import count_actions
from hybridrl.data.dynamics.check import DynamicsReport, check_dynamics
from hybridrl.data.loading import load_dataset
from hybridrl.data.preprocessing.return_statistics import ReturnStatistics, compute_return_statistics
from hybridrl.data.preprocessing.terminations import EpisodeLimits
from hybridrl.data.schema.column_mapping import format_column_option
from hybridrl.envs.factory import EnvFactory, EnvSource, is_registered, open_env_factory

_MAX_DISTINCT_ACTIONS = (
    32  # Without an action space, up to this many distinct values are counted as discrete.
)


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`. Episode and flag counts include the rows that were dropped."""

    dataset: Dataset
    environment: str | None  # The name of the environment that the dataset was compared with.
    problems: list[str]
    step_limit: int | None = None  # The environment's time limit or horizon.
    dynamics: DynamicsReport = field(default_factory=DynamicsReport)

    @property
    def return_statistics(self) -> ReturnStatistics:
        """The statistics that a run in the environment reports for this dataset."""
        dataset, step_limit = self.dataset, self.step_limit
        rewards = dataset.table.rewards if dataset.has_rewards else None
        statistics = compute_return_statistics(dataset.episode_index, rewards, step_limit, step_limit is None)
        cause = self.dynamics.mismatch or statistics.not_comparable_cause
        return statistics._replace(not_comparable_cause=cause)

    def to_json(self) -> dict[str, Any]:
        dataset = self.dataset
        statistics = self.return_statistics
        return {
            "episodes": len(dataset.episode_lengths),
            "transitions": len(dataset),
            "terminated": dataset.terminated,
            "truncated": dataset.truncated,
            "whole_episodes": len(statistics.returns),
            "return_mean": statistics.mean,
            "return_min": statistics.worst,
            "return_max": statistics.best,
            "not_comparable_cause": statistics.not_comparable_cause,
            "dropped_rows": sum(dataset.dropped.values()),
            "dropped_by_reason": dataset.dropped,
            "problems": self.problems,
            "environment": self.environment,
            "dynamics": self.dynamics.status,
            "dynamics_steps": self.dynamics.steps,
            "observation": _describe_space(dataset.spaces.observation),
            "action": _describe_space(dataset.spaces.action),
            "action_coverage": _compute_action_coverage(dataset),
            "sources": [_describe_source(source) for source in dataset.sources],
        }


def inspect(
    path: Any, env: EnvSource | None = None, *, env_args: Mapping[str, Any] | None = None, **reading: Any
) -> Inspection:
    """Load an offline dataset, and compare it with its environment.

    Args:
        path: The dataset: any `source` that `load_dataset` accepts.
        env: The environment. By default, the registered one that the dataset names, if any.
        env_args: Keyword arguments for building the environment.
        **reading: `columns`, `reward_shift` and `time_limit`, as for `load_dataset`.
    """
    if env is not None:
        with open_env_factory(env, env_args) as env_factory:
            return inspect_with_environment(load_dataset(path, env_factory, **reading), env_factory)
    dataset = load_dataset(path, **reading)
    if not dataset.env_id or not is_registered(dataset.env_id):
        return Inspection(dataset, None, _list_problems(dataset))
    try:
        with open_env_factory(dataset.env_id, dataset.env_args | dict(env_args or {})) as env_factory:
            return inspect_with_environment(load_dataset(dataset, env_factory), env_factory)
    except InputError as error:  # The caller did not request this environment, so this is not an error.
        problem = f"Not compared with {dataset.env_id}. {error}"
        return Inspection(dataset, None, [*_list_problems(dataset), problem])


def inspect_with_environment(
    dataset: Dataset, env_factory: EnvFactory, relabel: Callable[[Dataset], Dataset] | None = None
) -> Inspection:
    """`relabel` replaces the rewards of `dataset`, once that has the reading that the simulator supports."""
    dataset, report = check_dynamics(dataset, env_factory, compares_rewards=relabel is None)
    dataset = dataset if relabel is None else relabel(dataset)
    return Inspection(
        dataset,
        env_factory.name,
        _list_problems(dataset) + report.problems,
        EpisodeLimits(env_factory.time_limit, env_factory.horizon).get_step_limit(),
        report,
    )


def _list_problems(dataset: Dataset) -> list[str]:
    """Return `dataset.problems`, plus missing rewards, which a run reports only if it needs them."""
    names = [source.name for source in dataset.sources if source.episodes.rewards is None]
    if dataset.has_rewards:
        return dataset.problems
    location = f" in {names[0]}" if len(names) < len(dataset.sources) else ""
    advice = (
        "Except for algo='bc' and 'irl', training needs a reward function (reward=, --reward) or "
        + format_column_option("reward", "NAME")
    )
    return [f"There are no rewards{location}. {advice}", *dataset.problems]


def _describe_space(space: Space) -> str:
    return ", ".join(f"{part.name} {part.dtype} {part.shape}".strip() for part in space.leaves)


def _compute_action_coverage(dataset: Dataset) -> dict[str, Any]:
    """Return the count of each discrete action, or the range of each entry of a continuous one."""
    if dataset.spaces.action.is_discrete:
        return {
            "counts": {
                str(action): count for action, count in count_actions(dataset.table, dataset.spaces).items()
            }
        }
    if dataset.table.actions.size == len(dataset) and not dataset.knows_spaces:
        values, counts = np.unique(dataset.table.actions, return_counts=True)
        if len(values) <= _MAX_DISTINCT_ACTIONS:
            return {"counts": {f"{value:g}": int(count) for value, count in zip(values, counts, strict=True)}}
    actions = dataset.table.actions.reshape(len(dataset), -1)
    return {"min": actions.min(axis=0).tolist(), "max": actions.max(axis=0).tolist()}


def _describe_source(source: DatasetSource) -> dict[str, Any]:
    raw = source.episodes.raw
    return {
        "name": source.name,
        "layout": raw.layout,
        "columns": raw.names,
        "unused": list(raw.unused_columns),
        "rules": source.resolved.report.rules,
    }
