"""Convert environment arguments to and from JSON values, with their types and without credentials.

A plain JSON value is stored unchanged. Any other value is `{"__hybridrl_type__": tag, "value": payload}`.
"""

import base64
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hybridrl.core.credentials import TYPE_KEY, Omitted, remove_credentials
from hybridrl.core.errors import InputError


def encode_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` as JSON values. Credentials and unsupported types become placeholders.

    It is idempotent, so it also removes the credentials from arguments that were read from a file.
    """
    return {
        name: _encode(remove_credentials(value, name)) for name, value in decode_arguments(arguments).items()
    }


def decode_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `encode_arguments`. A placeholder becomes an `Omitted`, and an untagged value is not copied."""
    decoded = {}
    for name, value in arguments.items():
        try:
            decoded[name] = _decode(value)
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InputError(f"The stored environment argument '{name}' is damaged: {error!r}.") from error
    return decoded


def find_omitted_arguments(arguments: Mapping[str, Any]) -> list[str]:
    """Return the names of the arguments, encoded or not, that are or contain a placeholder."""
    return [name for name, value in decode_arguments(arguments).items() if _contains_omitted(value)]


def resolve_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the decoded arguments for building an environment, and register their credentials.

    Raises:
        InputError: An argument was omitted from a file, and has not been given again.
    """
    if names := find_omitted_arguments(arguments):
        flags = " ".join(f"--env-arg {name}=..." for name in names)
        entries = ", ".join(f"{name!r}: ..." for name in names)
        raise InputError(
            f"The environment needs {', '.join(names)} again, because credentials and Python objects are not "
            f"stored. Pass env_args={{{entries}}} ({flags})."
        )
    decoded = decode_arguments(arguments)
    remove_credentials(decoded)
    return decoded


def _encode(value: Any) -> Any:
    """Types are compared exactly: a subclass, such as an enum or a named tuple, cannot be restored."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return list(map(_encode, value))
    if kind is dict and all(type(key) is str for key in value):
        return {key: _encode(item) for key, item in value.items()}
    tag = kind.__name__
    payload: Any
    if kind is dict:
        payload = [[_encode(key), _encode(item)] for key, item in value.items()]
    elif kind is tuple:
        payload = list(map(_encode, value))
    elif kind in (set, frozenset):
        payload = sorted(map(_encode, value), key=repr)
    elif kind in (float, complex):
        payload = repr(value)
    elif kind is range:
        payload = [value.start, value.stop, value.step]
    elif kind is bytes:
        payload = base64.b64encode(value).decode()
    elif isinstance(value, Path):
        tag, payload = "path", str(value)
    elif (kind is np.ndarray or isinstance(value, np.generic)) and _get_dtype_name(value) in _DTYPE_NAMES:
        tag = "ndarray" if kind is np.ndarray else "numpy_scalar"
        items = _encode(remove_credentials(value.ravel().tolist()))
        payload = [_get_dtype_name(value), list(value.shape), items]
    else:
        tag, payload = "omitted", value.kind if kind is Omitted else tag
    return {TYPE_KEY: tag, "value": payload}


def _decode(value: Any) -> Any:
    if type(value) is list:
        items = list(map(_decode, value))
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if type(value) is not dict:
        return value
    if TYPE_KEY in value:
        return _DECODERS[value[TYPE_KEY]](_decode(value["value"]))
    entries = {key: _decode(item) for key, item in value.items()}
    return value if all(entries[key] is item for key, item in value.items()) else entries


def _decode_array(payload: list[Any], is_scalar: bool = False) -> Any:
    dtype_name, shape, items = payload
    if _contains_omitted(items):
        return Omitted()
    if dtype_name not in _DTYPE_NAMES:
        raise ValueError(f"unsupported dtype {dtype_name}")
    array = np.array(items, dtype_name).reshape(shape)
    return array[()] if is_scalar else array


def _get_dtype_name(array: Any) -> str:
    """The name of a string dtype is stored without its length."""
    return {"S": "bytes", "U": "str"}.get(array.dtype.kind, array.dtype.name)


def _contains_omitted(value: Any) -> bool:
    if isinstance(value, dict):
        return _contains_omitted(list(value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(_contains_omitted, value))
    return isinstance(value, Omitted)


_DTYPE_NAMES = {np.dtype(code).name for code in "?bhiqBHIQefdFDSU"}
_DECODERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (dict, tuple, set, frozenset, float, complex)},
    "range": lambda payload: range(*payload),
    "bytes": base64.b64decode,
    "path": Path,
    "ndarray": _decode_array,
    "numpy_scalar": lambda payload: _decode_array(payload, is_scalar=True),
    "omitted": lambda payload: Omitted(str(payload)),
}
