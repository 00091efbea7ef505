"""The mapping from a dataset's column or array names to roles."""

import contextlib
import fnmatch
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hybridrl.core.errors import InputError
from hybridrl.core.spaces import Space

_OBSERVATION_NAMES = "obs observation state statefeature ob"
# In lower case and the singular, without separators. A longer name takes precedence over a single letter.
_NAMES_BY_ROLE = {
    "obs": f"{_OBSERVATION_NAMES} s o",
    "next_obs": " ".join(f"next{name} new{name} {name}next" for name in f"{_OBSERVATION_NAMES} s".split()),
    "action": "action act a",
    "reward": "reward rew r",
    "terminated": "terminated termination isterminated isterminal",
    "truncated": "truncated truncation istruncated timeout timelimittruncated",
    "terminal": "terminal",
    "done": "done isdone islast episodeend episodeterminal d",
    "start": "episodestart isfirst",
    "episode": "episode episodeid episodeindex episodeidx episodenumber episodenum ep epid epsid "
    "trajectory trajectoryid traj trajid",
    "env": "envid envidx envindex envnum worker workerid",
    "step": "step stepid stepindex stepidx stepnumber timestep episodestep transitionnumber frameindex t",
    "time": "",
    "action_mask": "actionmask",
    "next_action_mask": "nextactionmask",
}
# Used only if no other column has the role, in order of preference. So they are never ambiguous.
_FALLBACK_NAMES_BY_ROLE = {
    "reward": "nextreward",
    "terminal": "gameover isgameover",
    "done": "nextdone",
    "time": "timestamp datetime time date",
}
ROLES = tuple(_NAMES_BY_ROLE)
END_FLAG_ROLES = ("terminated", "truncated", "terminal", "done")
TERMINATION_ROLES = ("terminated", "terminal", "done")  # The flags that a termination sets.
FLAG_ROLES = (*END_FLAG_ROLES, "start")
OBSERVATION_ROLES = ("obs", "next_obs")
ID_ROLES = ("env", "episode")
MASK_ROLES = ("action_mask", "next_action_mask")
VECTOR_ROLES = (*OBSERVATION_ROLES, "action", *MASK_ROLES)

_ROLE_BY_NAME = {
    name + plural: role
    for role, names in _NAMES_BY_ROLE.items()
    for name in names.split()
    for plural in (("", "s") if len(name) > 1 else ("",))
}
_COLUMN_PATTERN = re.compile(
    r"(?P<stem>[^./]+?)(?:[./](?P<part>.+?))?(?:(?(part)[_\[]|[_ \[-]?)(?P<index>\d+)\]?)?"
)


class MissingColumnError(InputError):
    """A table lacks the observation or the action, so it may not be a dataset at all."""


@dataclass(frozen=True)
class ColumnOptions:
    """Options for mapping and parsing columns."""

    # By role or `obs.PART`: a list of column names, or one comma-separated string.
    overrides: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    allow_missing: bool = False  # With several sources, an override need not match in each.
    use_float32: bool = False  # Parse observations and actions in text as float32.
    applied_overrides: set[str] = field(default_factory=set)  # The keys that have matched so far.
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Text values, by column.
    applied_categories: set[str] = field(default_factory=set)  # The keys that have matched so far.
    drop_invalid_rows: bool = False  # Parse an unreadable cell as NaN.
    encoding: str | None = None  # Of text files. None is UTF-8.
    observation_space: Space | None = None  # The environment's, so that unused images are not decoded.

    def find_categories(self, name: str) -> Sequence[str]:
        """Return the text values of the column `name`, or of the column whose next value it holds."""
        spellings = {key: _normalize(key) for key in self.categories}
        for template in ("{}", "next{}", "{}next"):
            for key, spelling in spellings.items():
                if _normalize(name) == template.format(spelling):
                    self.applied_categories.add(key)
                    return self.categories[key]
        return ()


def get_role(key: str) -> str:
    return key.partition(".")[0]


def assign_roles(names: Sequence[str], columns: ColumnOptions) -> dict[str, list[str]]:
    """Return the column names of each role, in order. An observation part has the key `obs.PART`."""
    roles = {}
    for text, patterns in columns.overrides.items():
        key = _parse_key(text)
        with contextlib.suppress(*[InputError] * columns.allow_missing):
            roles[key] = _match_columns(patterns, names)
            columns.applied_overrides.add(text)
    for key in [key for key in roles if get_role(key) == "obs" and f"next_{key}" not in roles]:
        if all(next_names := _find_next_columns(roles[key], names)):
            roles[f"next_{key}"] = next_names
    assigned_names, assigned_roles = (
        {name for group in roles.values() for name in group},
        set(map(get_role, roles)),
    )
    for key, spellings in _recognize_columns([name for name in names if name not in assigned_names]).items():
        if get_role(key) not in assigned_roles:
            roles[key] = _select_spelling(key, spellings, names)
    roles |= _find_fallback_columns([name for name in names if name not in assigned_names], roles)
    roles = {key: group for key, group in roles.items() if group}
    name_counts = Counter(names)
    for key, group in roles.items():
        if repeated := [name for name in group if name_counts[name] > 1]:
            raise InputError(f"Two columns are named '{repeated[0]}'. Rename or remove one.")
        if len(group) > 1 and get_role(key) not in (*VECTOR_ROLES, *ID_ROLES):
            raise InputError(f"The role '{key}' takes one column, not {format_names(group)}.")
    for role, description in (("obs", "observation"), ("action", "action")):
        if role not in map(get_role, roles):
            candidates = [
                name for name in names if name and not any(name in group for group in roles.values())
            ]
            candidates = [name for name in candidates if "next" not in name.lower()]
            hint = "" if "".join(names).isascii() else "If they are garbled, check encoding (--encoding). "
            example = ",".join(candidates[: 8 if role == "obs" else 1]) or "NAME"
            raise MissingColumnError(
                f"No column is recognised as the {description}. The columns are: {format_names(names, 40)}. "
                f"{hint}Name the correct ones, as in {format_column_option(role, example)}"
            )
    return roles


def format_names(names: Sequence[str], max_count: int = 6) -> str:
    """Join `names` for a message, abbreviated to `max_count` of them."""
    names = [name for name in names if name]
    shown = names if len(names) <= max_count else [*names[: max_count - 2], "...", names[-1]]
    return ", ".join(name if len(name) <= 40 and name.isprintable() else ascii(name[:40]) for name in shown)


def format_count(count: Any, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _normalize(name: str) -> str:
    return re.sub(r"[\s\0_#.-]", "", name).lower()


def format_column_option(key: str, value: str | int) -> str:
    """Return the override of `key` by `value`, as the Python argument and as the command-line flag."""
    return f"columns={ {key: value}!r} or --column {shlex.quote(f'{key}={value}')}"


def format_category_option(name: str, values: Sequence[str]) -> str:
    """Return the categories of the column `name`, as the Python argument and as the command-line flag."""
    return f"category={ {name: list(values)}!r} or --category {shlex.quote(f'{name}={",".join(values)}')}"


def _find_fallback_columns(names: Sequence[str], roles: Mapping[str, list[str]]) -> dict[str, list[str]]:
    # A unit, as in "Time (s)", is ignored.
    by_spelling = {_normalize(re.sub(r"[(\[].*", "", name)): name for name in names if names.count(name) == 1}
    fallbacks: dict[str, list[str]] = {}
    for role, spellings in _FALLBACK_NAMES_BY_ROLE.items():
        equivalent_roles = TERMINATION_ROLES if role in TERMINATION_ROLES else (role,)
        if not any(other in roles or fallbacks.get(other) for other in equivalent_roles):
            fallbacks[role] = [by_spelling[name] for name in spellings.split() if name in by_spelling][:1]
    return fallbacks


def _parse_key(text: str) -> str:
    stem, dot, part = text.partition(".")
    role = stem if stem in ROLES else _ROLE_BY_NAME.get(_normalize(stem))
    if role is None or (dot and role not in OBSERVATION_ROLES):
        raise InputError(f"The key '{text}' of columns is not a role. The roles are: {', '.join(ROLES)}.")
    return role + dot + part


def _match_columns(patterns: str | Sequence[str], names: Sequence[str]) -> list[str]:
    if isinstance(patterns, str):
        patterns = [patterns] if patterns in names else [name.strip() for name in patterns.split(",")]
    result = []
    for pattern in filter(None, patterns):
        case_matches = [name for name in names if name.lower() == pattern.lower()]
        matches = [pattern] if pattern in names else case_matches or fnmatch.filter(names, pattern)
        if not matches:
            hint = "" if "".join(names).isascii() else " If they are garbled, check encoding (--encoding)."
            raise MissingColumnError(
                f"There is no column '{pattern}'. The columns are: {format_names(names, 40)}.{hint}"
            )
        result += matches
    return result


def _find_next_columns(observation_names: list[str], names: Sequence[str]) -> list[str]:
    """Return the column `next_x` or `x_next` for each `x` of `observation_names`, or "" if there is none."""
    by_spelling = {_normalize(name): name for name in names}
    return [
        by_spelling.get(f"next{stem}") or by_spelling.get(f"{stem}next", "")
        for stem in map(_normalize, observation_names)
    ]


def _recognize_columns(names: Sequence[str]) -> dict[str, dict[str, list[tuple[int, str]]]]:
    """Return the (index, name) of the recognized columns, grouped by key and then by spelling."""
    result: dict[str, dict[str, list[tuple[int, str]]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        match = _COLUMN_PATTERN.fullmatch(name)
        if role := _ROLE_BY_NAME.get(_normalize(name.removeprefix("infos/"))):
            result[role][name].append((0, name))
        elif match and (role := _ROLE_BY_NAME.get(stem := _normalize(match["stem"]))) in VECTOR_ROLES:
            part = (match["part"] or "").replace("/", ".")
            if not part or role in OBSERVATION_ROLES:
                key = f"{role}.{part}" if part else str(role)
                result[key][stem + "*" * bool(match["index"])].append((int(match["index"] or 0), name))
    return result


def _select_spelling(
    key: str, spellings: dict[str, list[tuple[int, str]]], names: Sequence[str]
) -> list[str]:
    multi_letter = [group for spelling, group in spellings.items() if len(spelling.rstrip("*")) > 1]
    groups = [sorted(group) for group in multi_letter or spellings.values()]
    indices, group_names = map(list, zip(*groups[0], strict=True))
    option = format_column_option(key, ",".join(group_names))
    if len(groups) > 1:
        alternatives = " or ".join(f"[{format_names([name for _, name in group])}]" for group in groups)
        raise InputError(
            f"The role '{key}' could be {alternatives}. The columns are: {format_names(names, 40)}. "
            f"Choose one, as in {option}"
        )
    if (
        "." not in key
        and len(set(group_names)) == len(group_names)
        and indices[-1] - indices[0] != len(indices) - 1
    ):
        raise InputError(
            f"The numbers of {format_names(group_names, 40)} skip or repeat. If "
            f"that is intended, pass {option}"
        )
    return group_names
