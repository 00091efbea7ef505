"""Detect credentials in environment arguments, and remove them from stored values and from messages."""

import dataclasses
import os
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

REDACTED = "<redacted>"
TYPE_KEY = "__hybridrl_type__"  # Tags a value in the JSON form of `env_arguments.py`.

# These patterns match a name that `_normalize_name` has converted to snake case.
_CREDENTIAL_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credential|cookie)s?$"
    r"|(token|auth|authorization|authentication|bearer|jwt|dsn|connection_?string|session_?id)$"
    r"|(^|_)(pwd|pw|creds)$|^((db|user|admin|ftp|smtp|proxy)_)?pass$"
    r"|(api|access|secret|private|licen[cs]e|ssh|auth|signing|encryption|client|account|subscription|app"
    r"|service)_?(key|token)s?(_id)?$"
)
_PASSWORD_WORD = re.compile(r"password|passwd|passphrase|api_?key")
_AMBIGUOUS_WORD = re.compile(r"(^|_)(keys?|tokens?|secret|auth|pass|pat|sig|signature|licen[cs]e)(_|$)")
_ORDINARY_NAME = re.compile(
    r"^(n|num|max|min|use|has|is)_|_(file|path|dir|directory|env|name|type|mode|method)$"
    r"|(^|_)(pad|padding|eos|bos|unk|sep|cls|mask|start|stop|end|goal|player|per)_token$"
)
_ENCODING_SUFFIX = re.compile(r"(_(value|str|string|bytes|hex|b|base|json|pem|header|headers))+$")
_LOWERCASE_WORDS = re.compile(r"[a-z]{1,19}(\d{1,3}[a-z]?)?([_./:-]+([a-z]{1,19}\d{0,3}|\d{1,3}[a-z]?))*")

# Group 1 of each pattern is the credential.
_CREDENTIAL_VALUES = [
    re.compile(pattern)
    for pattern in (
        r"://([^\s/@:]*:(?!\d+/)\S{1,4096}|[^\s/@:]+)@",  # The userinfo of a URL.
        r"(?<![^\s'\"])\w+[:/]([^\s/@]+)@(?:tcp\(|unix\(|[\w.-]+[:/]\w)",  # A DSN without a scheme.
        r"(?i:\bbearer) +((?![a-z]{1,12}\b(?![-.]\w))[\w.~+/=-]+)",
        r"(?i:authorization)['\"]?\s*[:=]\s*['\"]?\w+ +([\w.~+/=-]+)",
        r"\b(?:Basic|Token) +((?=\S*[\d=]|\S+[A-Z])[\w+/=-]{8,})",
        r"(?i:[?&](?:key|sig|[\w-]*signature)=)([^\s&#'\"]+)",
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z))",
        r"\b(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",  # A JSON Web Token.
        r"(?<![\w-])((?:sk-|sk_live_|gh[opsu]_|github_pat_|glpat-|xox[abp]-)[\w-]{20,}|hf_[A-Za-z0-9]{30,}"
        r"|AKIA[A-Z0-9]{16}|AIza[\w-]{35})",
    )
]
# A lookahead, so that an assignment inside the value of another assignment is matched too.
_ASSIGNMENT = re.compile(
    r"(?<![\w-])(?=(?:--(?P<flag>[\w-]+) +|(?P<name>[\w-]+)['\"]?\s*[=:]\s*)"
    r"(?P<value>'[^']*'|\"[^\"]*\"|[^\s&;,'\")}]{1,4096}))"
)
_PLACEHOLDER = re.compile(r"|None|null|[Tt]rue|[Ff]alse|\.\.\.\.?|<.*")
_MIN_SUBSTRING_LENGTH = 8  # A shorter credential is redacted only where it is a whole word.

# Every credential that `remove_credentials` has found in this process. An exception may quote one anywhere.
_known_credentials: set[str] = set()


@dataclasses.dataclass(frozen=True, repr=False)
class Omitted:
    """The placeholder for a value that is not stored. `kind` is "credential" or the name of its type."""

    kind: str = "credential"

    def __repr__(self) -> str:
        return f"<{self.kind}, not stored>"


def remove_credentials(value: Any, name: object = "") -> Any:
    """Return `value` with every credential replaced by `Omitted()`, and register those for `redact`.

    Args:
        value: Any value. Mappings, sequences, sets and dataclasses are searched recursively. A value that
            contains no credential is returned itself, not copied.
        name: The argument name or mapping key of `value`.
    """
    if _is_placeholder(value):
        return value
    if _is_credential(name, value):
        _register(value)
        return Omitted()
    if isinstance(value, str | bytes | os.PathLike):
        text = os.fsdecode(value)
        credentials = [text[start:stop] for start, stop in _find_credential_spans(text)]
        _register(credentials)
        return Omitted() if credentials else value
    if isinstance(value, Mapping):
        if any(remove_credentials(key) is not key for key in value):
            return Omitted()
        entries = {key: remove_credentials(item, key) for key, item in value.items()}
        return value if all(entries[key] is item for key, item in value.items()) else entries
    if isinstance(value, list | tuple | set | frozenset):
        if type(value) is list and set(map(type, value)) <= {int, float}:  # Numeric data may be large.
            return value
        items = list(map(remove_credentials, value, _get_item_names(value), strict=False))
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return tuple(items) if isinstance(value, tuple) else items
    if dataclasses.is_dataclass(type(value)) or isinstance(value, types.SimpleNamespace):
        attributes = getattr(value, "__dict__", {})
        return value if remove_credentials(attributes) is attributes else Omitted()
    return value


def redact(text: str) -> str:
    """Return `text` without the credentials that are registered, or that their syntax identifies."""
    for credential in sorted(_known_credentials, key=len, reverse=True):
        if len(credential) >= _MIN_SUBSTRING_LENGTH:
            text = text.replace(credential, REDACTED)
        else:
            text = re.sub(rf"(?<![^\W_])(?<!\d[.,]){re.escape(credential)}(?![^\W_]|[.,]\d)", REDACTED, text)
    pieces, position = [], 0
    for start, stop in sorted(_find_credential_spans(text)):
        if start >= position:
            pieces += [text[position:start], REDACTED]
        position = max(position, stop)
    return "".join(pieces) + text[position:]


def _is_placeholder(value: Any) -> bool:
    """Whether `value` is an `Omitted`, its JSON form or its `repr`."""
    if isinstance(value, dict):
        return value.get(TYPE_KEY) == "omitted"
    return isinstance(value, Omitted) or (isinstance(value, str) and value in (REDACTED, repr(Omitted())))


def _is_credential(name: object, value: Any) -> bool:
    """Whether `name` marks `value` as a credential. A name such as `key` does so only for an opaque value."""
    if not isinstance(name, str) or not name or value is None or isinstance(value, bool):
        return False
    is_text = isinstance(value, str | bytes)
    if (is_text and not value) or _ORDINARY_NAME.search(name := _normalize_name(name)):
        return False
    if _CREDENTIAL_NAME.search(name) or _CREDENTIAL_NAME.search(_ENCODING_SUFFIX.sub("", name)):
        return True
    if _PASSWORD_WORD.search(name):
        return is_text
    return bool(_AMBIGUOUS_WORD.search(name)) and any(map(_is_opaque, _iterate_strings(value, False)))


def _normalize_name(name: str) -> str:
    return "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def _is_opaque(text: str) -> bool:
    """Whether `text` resembles a generated key, not an identifier such as `robot0_eef_pos`."""
    is_candidate = re.fullmatch(r"\S{8,}", text) and re.search(r"\d|[A-Za-z]{20}", text)
    return bool(is_candidate) and not _LOWERCASE_WORDS.fullmatch(text)


def _get_item_names(items: Any) -> list[str]:
    """Name the items of a named tuple, of a (header, value) pair, and of a command line."""
    if hasattr(items, "_fields"):
        return list(items._fields)
    is_pair = len(items) == 2 and isinstance(items, list | tuple)
    names = [item if isinstance(item, str) and (is_pair or item.startswith("--")) else "" for item in items]
    return ["", *(name if re.fullmatch(r"[\w-]+", name) else "" for name in names)]


def _find_credential_spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _CREDENTIAL_VALUES:
        yield from (match.span(1) for match in pattern.finditer(text) if match[1] != REDACTED)
    for match in _ASSIGNMENT.finditer(text):
        value = match["value"].strip("'\"")
        if not _PLACEHOLDER.fullmatch(value) and _is_credential(match["flag"] or match["name"], value):
            start = text.index(value, match.start("value"))
            yield start, start + len(value)


def _iterate_strings(value: Any, includes_mappings: bool = True) -> Iterator[str]:
    if isinstance(value, str | bytes | os.PathLike):
        yield os.fsdecode(value)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _iterate_strings(item, includes_mappings)
    elif includes_mappings and isinstance(value, Mapping):
        yield from _iterate_strings(list(value.values()))
    elif includes_mappings and isinstance(value, int):
        yield str(value)


def _register(value: Any) -> None:
    """Register each string in `value`, with the forms that it takes in a `repr`, a URL or a header."""
    for text in _iterate_strings(value):
        encoded = os.fsencode(text)
        forms = {text, repr(text)[1:-1], repr(encoded)[2:-1], quote(encoded, ""), quote_plus(encoded)}
        forms |= {unquote(text), text.partition(":")[2], unquote(text.partition(":")[2])}
        forms.add(re.sub(r"(?i)^(bearer|basic|token) +", "", text))
        _known_credentials.update(form for form in forms if len(form) > 2 and form not in REDACTED)
