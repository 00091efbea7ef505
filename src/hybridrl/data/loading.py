"""`load_dataset`: reading, validating and merging the sources of an offline dataset."""

import codecs
import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hybridrl.core.errors import InputError
from hybridrl.core.spaces import EnvSpaces
from hybridrl.data.dataset import Dataset, DatasetSource
from hybridrl.data.io.formats.rows import is_row_list
from hybridrl.data.io.reading import read_source
from hybridrl.data.preprocessing.episodes import Episodes, find_episodes
from hybridrl.data.preprocessing.space_casting import infer_spaces
from hybridrl.data.preprocessing.terminations import EpisodeLimits
from hybridrl.data.schema.column_mapping import ColumnOptions
from hybridrl.data.schema.raw_dataset import EndKindHint, prefix_errors
from hybridrl.envs.factory import EnvSource, open_env_factory

Categories = Mapping[str, str | Sequence[Any]]


class _UncastSource(NamedTuple):
    name: str
    episodes: Episodes


def load_dataset(
    source: Any,
    env: EnvSource | None = None,
    *,
    env_args: Mapping[str, Any] | None = None,
    columns: Mapping[str, Any] | None = None,
    reward_shift: int | None = None,
    time_limit: int | None = None,
    category: Categories | None = None,
    drop_invalid_rows: bool = False,
    encoding: str | None = None,
) -> Dataset:
    """Read and validate an offline dataset.

    Args:
        source: A file, directory, glob pattern, Minari id, pandas or Polars frame, dict of arrays, list of
            rows, Stable-Baselines3 replay buffer or `Dataset`, or a list of them.
        env: The environment, whose spaces and time limit the data is validated against and cast to.
        env_args: Keyword arguments for building `env`.
        columns: The column names of each role that is not recognized, as in `{"obs": "x,y,speed"}`.
            It may also hold `reward_shift` and `time_limit`, which is how the command line passes them, and
            `ends`: "terminated" or "truncated", for the episode ends that no flag classifies.
        reward_shift: 1 if each reward is stored one row below its action, and -1 if one row above.
        time_limit: The time limit under which the dataset was recorded, or 0 for none.
        category: The text values of a column, which are read as 0, 1, 2, as in `{"mode": ["idle", "heat"]}`.
        drop_invalid_rows: Whether to drop and count rows with an unreadable cell, and split episodes there.
        encoding: The encoding of text files, as Python names it. The default is UTF-8.
    """
    columns = merge_reading_options(columns, category, drop_invalid_rows, encoding)
    columns = {"reward_shift": reward_shift, "time_limit": time_limit} | columns
    if env is None:
        return load_with_spaces(source, None, None, columns)
    with open_env_factory(env, env_args) as env_factory:
        limits = EpisodeLimits(env_factory.time_limit, env_factory.horizon, has_environment=True)
    return load_with_spaces(source, env_factory.spaces, limits, columns)


def merge_reading_options(
    columns: Mapping[str, Any] | None,
    category: Categories | None,
    drop_invalid_rows: bool,
    encoding: str | None,
) -> dict[str, Any]:
    """Return `columns` with the other options of `load_dataset` as JSON values, the form that runs store."""
    options = {
        "category": _parse_categories(category),
        "drop_invalid_rows": bool(drop_invalid_rows),
        "encoding": encoding,
    }
    return dict(columns or {}) | {name: value for name, value in options.items() if value}


def load_with_spaces(
    source: Any, spaces: EnvSpaces | None, limits: EpisodeLimits | None, columns: Mapping[str, Any] | None
) -> Dataset:
    """Load a dataset without opening an environment.

    Args:
        source: As for `load_dataset`.
        spaces: The environment's spaces. If None, the stored or inferred ones.
        limits: The environment's limits, if they are known.
        columns: As for `load_dataset`.
    """
    columns = dict(columns or {})
    reward_shift = _parse_integer("reward_shift", columns.pop("reward_shift", None), range(-1, 2))
    time_limit = _parse_integer("time_limit", columns.pop("time_limit", None), range(2**31))
    if (end_kind := columns.pop("ends", None)) not in (None, "terminated", "truncated"):
        raise InputError(f"ends must be 'terminated' or 'truncated', not '{end_kind}'.")
    parsing_options: dict[str, Any] = {
        "categories": _parse_categories(columns.pop("category", None)),
        "drop_invalid_rows": columns.pop("drop_invalid_rows")
        if columns.get("drop_invalid_rows") is True
        else False,
        "encoding": _validate_encoding(columns.pop("encoding", None)),
        "observation_space": spaces and spaces.observation,
    }
    is_list = isinstance(source, list | tuple) and not is_row_list(source, ColumnOptions(columns, True))
    sources = list(source) if is_list else [source]
    if not sources:
        raise InputError("No dataset was given: source is an empty list.")
    if time_limit is not None:
        limits = replace(limits or EpisodeLimits(), time_limit=time_limit or None, is_explicit=True)
    use_float32 = spaces is not None and _is_exact_in_float32(spaces)
    options = ColumnOptions(columns, len(sources) > 1, use_float32, **parsing_options)
    loaded: Iterable[DatasetSource | _UncastSource] = _read_sources(
        sources, options, reward_shift or 0, end_kind
    )
    if spaces is None:
        loaded = list(loaded)
        stored_spaces = [
            source_data.spaces
            if isinstance(source_data, DatasetSource)
            else source_data.episodes.raw.header.spaces
            for source_data in loaded
        ]
        spaces = next(filter(None, stored_spaces), None) or infer_spaces(
            [source_data.episodes for source_data in loaded]
        )
    cast_sources = [
        source_data.cast(spaces, limits or source_data.limits)
        if isinstance(source_data, DatasetSource)
        else DatasetSource.build(*source_data, spaces, limits or EpisodeLimits())
        for source_data in loaded
    ]
    is_unchanged = isinstance(source, Dataset) and all(
        map(operator.is_, cast_sources, source.sources, strict=True)
    )
    return source if is_unchanged else Dataset(cast_sources)


def _read_sources(
    sources: list[Any], columns: ColumnOptions, reward_shift: int, end_kind: EndKindHint | None
) -> Iterator[DatasetSource | _UncastSource]:
    for source in sources:
        if isinstance(source, Dataset):
            if reward_shift and len(sources) == 1:
                raise InputError(
                    f"reward_shift={reward_shift} applies only while reading, but source is a Dataset."
                )
            yield from source.sources
            continue
        raw_datasets = read_source(source, columns)
        while raw_datasets:  # Popped, so that each one's arrays can be freed.
            name, raw = raw_datasets.pop(0)
            is_aligned = len(sources) > 1 and raw.header.is_exact
            with prefix_errors(name):
                raw = replace(raw, end_kind=end_kind or raw.end_kind)
                episodes = find_episodes(raw, 0 if is_aligned else reward_shift, columns.drop_invalid_rows)
            del raw
            yield _UncastSource(name, episodes)
    if all(isinstance(source, Dataset) for source in sources):
        return
    if unmatched := columns.categories.keys() - columns.applied_categories:
        raise InputError(
            f"category (--category) names '{min(unmatched)}', but no column that is used has that name."
        )
    if unmatched := columns.overrides.keys() - columns.applied_overrides:
        raise InputError(
            f"No source has the columns of columns[{min(unmatched)!r}]: {columns.overrides[min(unmatched)]}"
        )


def _is_exact_in_float32(spaces: EnvSpaces) -> bool:
    (action,) = spaces.action.leaves
    is_small_discrete = action.kind == "categorical" and max(map(abs, action.low + action.high)) < 2**24
    parts = spaces.observation.leaves if is_small_discrete else (*spaces.observation.leaves, action)
    return all(part.dtype == "float32" for part in parts)


def _parse_categories(category: Categories | None) -> dict[str, list[str]]:
    if not isinstance(category or {}, Mapping):
        raise InputError(f"category must map column names to their values, but is {category!r}.")
    categories = {}
    for name, values in (category or {}).items():
        texts = [str(value).strip() for value in (values.split(",") if isinstance(values, str) else values)]
        if not texts or not all(texts) or len(set(texts)) < len(texts):
            raise InputError(
                f"The values of category['{name}'] must be distinct and not empty, but are {texts}."
            )
        categories[name] = texts
    return categories


def _validate_encoding(encoding: str | None) -> str | None:
    try:
        "".encode(codecs.lookup(encoding or "utf-8").name)
    except LookupError:
        raise InputError(
            f"encoding (--encoding) is '{encoding}', which is not a text encoding such as cp1252 or utf-16."
        ) from None
    return encoding


def _parse_integer(name: str, value: Any, allowed: range) -> int | None:
    if value is None:
        return None
    with contextlib.suppress(ValueError):
        if (number := int(str(value))) in allowed:
            return number
    raise InputError(f"{name} must be an integer from {allowed[0]} to {allowed[-1]:,}, not '{value}'.")
