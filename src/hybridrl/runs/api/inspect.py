"""`inspect` with a reward function, which the data layer cannot open."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

from hybridrl.data import inspection
from hybridrl.data.dataset import Dataset
from hybridrl.data.loading import load_dataset
from hybridrl.envs.factory import EnvSource, is_registered, open_env_factory


def inspect(
    path: Any,
    env: EnvSource | None = None,
    *,
    env_args: Mapping[str, Any] | None = None,
    reward: str | os.PathLike[str] | Callable[[Any, Any, Any], float] | None = None,
    **reading: Any,
) -> inspection.Inspection:
    """Load an offline dataset, and compare it with its environment.

    Args:
        path: The dataset: any `source` that `load_dataset` accepts.
        env: The environment. By default, the registered one that the dataset names, if any.
        env_args: Keyword arguments for building the environment.
        reward: As in `train`. It gives the returns if the dataset's own rewards are missing or all 0.
        **reading: `columns`, `reward_shift`, `time_limit`, `category`, `drop_invalid_rows` and `encoding`, as
            for `load_dataset`.
    """
    if reward is None:
        return inspection.inspect(path, env, env_args=env_args, **reading)
    from hybridrl.runs.training.offline_data import OfflineData
    from hybridrl.runs.training.reward_function import open_reward

    if env is None:
        path, reading = load_dataset(path, **reading), {}
        if path.env_id and is_registered(path.env_id):
            env, env_args = path.env_id, path.env_args | dict(env_args or {})
    with contextlib.nullcontext() if env is None else open_env_factory(env, env_args) as env_factory:
        dataset = load_dataset(path, env_factory, **reading)
        reward_function = open_reward(reward, dataset.spaces)

        def relabel(dataset: Dataset) -> Dataset:
            data = OfflineData.from_dataset(dataset).bind(dataset.sources[0].limits, reward_function)
            return dataset.with_rewards(
                data.training_table.rewards, data.compute_relabeled_returns(reward_function)
            )

        if dataset.has_rewards and (dataset.table.rewards.any() or dataset.episode_returns.any()):
            return inspection.inspect(dataset, env_factory)
        if env_factory is None:
            return inspection.inspect(relabel(dataset))
        return inspection.inspect_with_environment(dataset, env_factory, relabel)
