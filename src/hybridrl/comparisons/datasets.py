"""A comparison's named offline datasets, each validated against the environment."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hybridrl.comparisons.results import Arm
from hybridrl.core.credentials import redact
from hybridrl.core.errors import InputError
from hybridrl.data.dataset import Dataset
from hybridrl.data.loading import load_dataset
from hybridrl.envs.factory import EnvFactory, EnvSource
from hybridrl.reports.significance import estimate_offline_return
from hybridrl.runs.api.inputs import open_inputs


@contextlib.contextmanager
def open_datasets(
    env: EnvSource | None, env_args: Mapping[str, Any] | None, data: Any, columns: Mapping[str, Any] | None
) -> Iterator[tuple[EnvFactory, dict[str, Dataset]]]:
    """Yield the environment and the datasets by name. A single unnamed dataset has the name ""."""
    (first_name, first_source), *others = data.items() if _is_dataset_mapping(data) else [("", data)]
    if (first_name == "" and others) or not all(isinstance(name, str) and name for name, _ in others):
        raise InputError(f"The keys of data must be non-empty strings, but are {list(data)}.")
    with open_inputs(env, env_args, first_source, columns) as (env_factory, dataset):
        datasets = {} if dataset is None else {str(first_name): dataset}
        datasets |= {name: load_dataset(source, env_factory, columns=columns) for name, source in others}
        yield env_factory, datasets


def get_dataset_return(name: str, arms: Iterable[Arm]) -> float | None:
    """Return the dataset's mean return, or None unless it is comparable and equal in all of its runs."""
    estimates = [
        estimate_offline_return(run.summary) for arm in arms if arm.log == name for run in arm.finished
    ]
    means = {estimate.value if estimate else None for estimate in estimates}
    return means.pop() if len(means) == 1 else None


def collect_problems(datasets: Mapping[str, Dataset], arms: Iterable[Arm]) -> list[str]:
    """Return each distinct warning once, prefixed with the datasets or arms that it applies to."""
    origins: dict[str, dict[str, None]] = defaultdict(dict)
    for name, dataset in datasets.items():
        for problem in dataset.problems:
            origins[problem][f"The log {name}".strip()] = None
    dataset_problems = set(origins)
    for arm in arms:
        for run in arm.finished:
            for problem in run.problems:
                if problem not in dataset_problems:
                    origins[problem][arm.name] = None
    return [redact(f"{', '.join(names)}: {problem}") for problem, names in origins.items()]


def _is_dataset_mapping(data: Any) -> bool:
    """Distinguish a mapping of datasets from one dataset given as a mapping of arrays."""
    return isinstance(data, Mapping) and bool(data) and all(map(_is_dataset, data.values()))


def _is_dataset(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and _is_dataset(value[0])
    is_table = hasattr(value, "columns") or hasattr(value, "buffer_size")  # A data frame or a replay buffer.
    return is_table or isinstance(value, str | os.PathLike | Dataset | Mapping)
