"""The output of every reader: a dataset's arrays by role, in file order."""

import contextlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from hybridrl.core.env_arguments import decode_arguments, encode_arguments
from hybridrl.core.errors import InputError
from hybridrl.core.spaces import EnvSpaces, ObservationDict, Space
from hybridrl.data.arrays.allocation import allocate_array, iter_blocks
from hybridrl.data.schema.column_mapping import OBSERVATION_ROLES, MissingColumnError, get_role

FORMAT_VERSION = 1
HEADER_KEY = "hybridrl_format"

EndKindHint = Literal["terminated", "truncated", "demonstration", "unreliable"]


class RecordedEpisodes(NamedTuple):
    """The episode lengths and returns of a dataset that dropped rows before it was saved."""

    lengths: list[int]
    returns: list[float]
    checksum: int  # Of the saved rewards. If they were edited, the other fields are ignored.


@dataclass(frozen=True)
class DatasetHeader:
    """The metadata that a dataset stores.

    Args:
        spaces: The environment's spaces, if they are known.
        env_id: The environment's registered id.
        env_args: The environment's arguments.
        is_native: Whether hybridrl wrote the rows, so that episodes and steps need no inference.
        recorded_episodes: The episodes before rows were dropped, if any were.
        env_description: The environment for a message, if it is known but `env_id` cannot name it.
    """

    spaces: EnvSpaces | None = None
    env_id: str | None = None
    env_args: Mapping[str, Any] = field(default_factory=dict)
    is_native: bool = False
    recorded_episodes: RecordedEpisodes | None = None
    env_description: str | None = None

    @property
    def is_exact(self) -> bool:
        """Whether a library wrote the rows, so that rewards are aligned and no row is an automatic reset."""
        return self.is_native or self.spaces is not None

    def to_json_text(self) -> str:
        spaces = self.spaces and [self.spaces.observation.to_json(), self.spaces.action.to_json()]
        fields = {"spaces": spaces, "env_id": self.env_id, "env_args": encode_arguments(self.env_args)}
        fields |= {"as_logged": self.recorded_episodes._asdict()} if self.recorded_episodes else {}
        return json.dumps({"version": FORMAT_VERSION} | fields)

    @classmethod
    def from_json_text(cls, text: str) -> DatasetHeader:
        """Parse the result of `to_json_text`, or a bare version number."""
        fields = json.loads(text)
        fields = fields if isinstance(fields, dict) else {"version": fields}
        if fields["version"] != FORMAT_VERSION:
            raise InputError(
                f"The file has format version {fields['version']}, and this hybridrl reads version "
                f"{FORMAT_VERSION}. Update hybridrl."
            )
        spaces = EnvSpaces(*map(Space.from_json, fields["spaces"])) if fields.get("spaces") else None
        recorded_episodes = None
        if stored := fields.get("as_logged"):
            lengths, returns = list(map(int, stored["lengths"])), list(map(float, stored["returns"]))
            recorded_episodes = RecordedEpisodes(lengths, returns, stored["checksum"])
        return cls(
            spaces,
            fields.get("env_id"),
            decode_arguments(fields.get("env_args", {})),
            True,
            recorded_episodes,
        )


@dataclass(frozen=True)
class RawDataset:
    """A dataset's arrays, before validation.

    Args:
        layout: The name of the format, for `inspect`.
        arrays: By role, or by `obs.PART` and `next_obs.PART`. Each has one row per action, with NaN for
            a blank. Observations and their masks may have one more row per episode.
        names: The file's column names for each key of `arrays`.
        header: The stored metadata.
        unused_columns: The columns that have no role.
        row_numbers: The number of each row in a table. Without it, rows are numbered from 0.
        files: The name and row count of each file, if several were merged.
        rules: The decisions that the reader made.
        problems: The reader's warnings.
        end_kind: What an episode end is if no flag distinguishes terminations from truncations. With
            "demonstration" the layout suggests that an operator stopped it, and with "unreliable" a `done`
            flag is no more evidence of a termination than an episode boundary is.
    """

    layout: str
    arrays: dict[str, np.ndarray]
    names: dict[str, list[str]] = field(default_factory=dict)
    header: DatasetHeader = field(default_factory=DatasetHeader)
    unused_columns: tuple[str, ...] = ()
    row_numbers: np.ndarray | None = None
    files: tuple[tuple[str, int], ...] = ()
    rules: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    end_kind: EndKindHint | None = None

    @classmethod
    def from_columns(
        cls, layout: str, roles: dict[str, list[str]], values: dict[str, np.ndarray], names: Iterable[str]
    ) -> RawDataset:
        """Stack the columns of each of `roles`, removing them from `values`. `names` lists all columns."""
        groups: dict[str, list[str]] = {}
        for key, group in roles.items():
            # The arrays `obs.arm_1` and `obs.arm_2` are two parts. Only scalar columns are entries of one.
            is_numbered = get_role(key) in OBSERVATION_ROLES and all(
                re.search(r"[./].+_\d+$", name) for name in group
            )
            if is_numbered and "." in key and values[group[0]].ndim > 1:
                groups |= {
                    make_part_key(get_role(key), re.split("[./]", name, maxsplit=1)[1]): [name]
                    for name in group
                }
            else:
                groups[key] = group
        unused_columns = tuple(name for name in names if name and name not in values and name != HEADER_KEY)
        arrays, use_counts = {}, Counter(name for group in groups.values() for name in group)
        for key, group in groups.items():
            arrays[key] = _stack_columns({name: values[name] for name in group})
            use_counts.subtract(group)
            for name in group:  # Freeing each column early halves the peak memory.
                if not use_counts[name]:
                    values.pop(name, None)
        return cls(layout, arrays, groups, unused_columns=unused_columns)

    def add_notes(self, rules: Iterable[str] = (), problems: Iterable[str] = ()) -> RawDataset:
        """Return a copy with more `rules` and `problems`."""
        return replace(self, rules=(*self.rules, *rules), problems=(*self.problems, *problems))

    def get_parts(self, role: str) -> ObservationDict:
        return {key.partition(".")[2]: array for key, array in self.arrays.items() if get_role(key) == role}

    def describe_cell(self, key: str, row: int, entry: int = 0) -> str:
        """Return the location of a value, with the file's row number and column name."""
        names = self.names.get(key, [key])
        column = f"'{names[entry]}'" if len(names) > 1 else f"'{names[0]}'"
        if len(names) == 1 and key in self.arrays and np.prod(self.arrays[key].shape[1:]) > 1:
            column += f", entry {entry}"
        location = f"row {row if self.row_numbers is None else self.row_numbers[row]}, column {column}"
        file_index = np.searchsorted(np.cumsum([rows for _, rows in self.files]), row, side="right")
        return f"{self.files[file_index][0]}, {location}" if self.files else location


@dataclass
class ParseReport:
    """The rules that were applied while parsing, and the problems that were found."""

    rules: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@contextlib.contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Prefix the message of any `InputError` with `name`."""
    try:
        yield
    except InputError as error:
        error_type = MissingColumnError if isinstance(error, MissingColumnError) else InputError
        raise error_type(f"{name}: {error}") from error


def make_part_key(role: str, part: str) -> str:
    return f"{role}.{part}" if part else role


def make_episode_column(lengths: Any) -> np.ndarray:
    """Return each row's episode index, for consecutive episodes of the given `lengths`."""
    return np.repeat(np.arange(len(lengths)), lengths)


def _stack_columns(arrays: dict[str, np.ndarray]) -> np.ndarray:
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    if len({array.shape[:1] for array in arrays.values()}) > 1:
        raise InputError(
            "The columns of one role differ in length: "
            f"{ {name: array.shape for name, array in arrays.items()} }."
        )
    columns = [array.reshape(len(array), math.prod(array.shape[1:])) for array in arrays.values()]
    stacked = allocate_array(
        (len(columns[0]), sum(column.shape[1] for column in columns)), np.result_type(*columns)
    )
    # Each column traverses the block once, so a block should fit in the CPU cache.
    for block in iter_blocks(stacked, size=max(2**18, 2**12 * len(columns))):
        np.concatenate([column[block] for column in columns], axis=1, out=stacked[block])
    return stacked
