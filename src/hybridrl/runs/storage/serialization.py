"""Serialize any state to one safetensors file: its arrays, and a JSON graph of their containers. No pickle.

A record (a named tuple or dataclass) is stored as its fields and its tag in `stored_types.py`. A record
without a tag is stored by module and class name. It must belong to this package, to Optax or to the module of
a registered algorithm, and loading it imports no module that the file names.
"""

import dataclasses
import json
import pkgutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from hybridrl.acting.policy_kinds import get_policy_class, is_registered_policy
from hybridrl.algorithms.catalogue import get_registered_modules
from hybridrl.core.errors import InputError
from hybridrl.core.spaces import Space
from hybridrl.nets.features import get_encoded_size
from hybridrl.runs.storage.format_version import validate_format_version
from hybridrl.runs.storage.migrations import get_format_1_tag, migrate_fields
from hybridrl.runs.storage.model_files import convert_numpy_value
from hybridrl.runs.storage.stored_types import LOCATIONS
from hybridrl.runs.storage.tensor_files import Arrays, prepare_tensors, read_tensors

SERIALIZATION_FORMAT = 2
_TAGS = {location: tag for tag, location in LOCATIONS.items()}
_DTYPE_NAMES = {np.dtype(code).name for code in "?bhiqBHIQefdF"} | {"bfloat16"}
_validated_regressor_types: set[type] = set()


def save(path: Path, value: Any) -> None:
    """Write `value` without copying its arrays, and without `fsync`. See `validate_storable`."""
    writer = _Writer()
    header = {"format_version": SERIALIZATION_FORMAT, "root": writer.write(value), "nodes": writer.nodes}
    blobs = {"header": json.dumps(header, default=convert_numpy_value).encode()}
    if writer.regressors:
        from hybridrl.oracles import scikit_files

        blobs["regressors"] = scikit_files.dumps(writer.regressors)
    arrays = writer.arrays | {name: np.frombuffer(content, np.uint8) for name, content in blobs.items()}
    arrays, metadata = prepare_tensors(arrays, {})
    try:
        safetensors.numpy.save_file(arrays, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(None, str(error).rpartition("I/O error: ")[2]) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors creates the file with mode 0600.


def load(path: Path, observation_space: Space) -> Any:
    """Read a saved value. `observation_space` bounds the feature indices of scikit-learn trees."""
    try:
        arrays, _ = read_tensors(path)
        header = json.loads(arrays["header"].tobytes())
        validate_format_version(header, SERIALIZATION_FORMAT, path)
        regressors = []
        if "regressors" in arrays:
            from hybridrl.oracles import scikit_files

            feature_count = sum(map(get_encoded_size, observation_space.leaves))
            regressors = scikit_files.loads(arrays["regressors"].tobytes(), feature_count)
        return _Reader(header["nodes"], arrays, regressors).read(header["root"])
    except InputError:
        raise
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"'{path}' is missing or damaged ({error!r}).") from error


def validate_storable(value: Any) -> None:
    """Raise an `InputError` that names the class if `load` could not restore some part of `value`."""
    _Writer().write(value)


def contains_nan(value: Any) -> bool:
    writer = _Writer()
    writer.write(value)
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in writer.arrays.values())


class _Writer:
    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self.regressors: list[Any] = []
        self.nodes: list[dict[str, Any]] = []
        self._seen: dict[int, tuple[Any, int]] = {}

    def write(self, value: Any) -> Any:
        """Return a JSON scalar unchanged, and `[index]` for a node. An object is written only once."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in self._seen:
            self.nodes.append(self._create_node(value))
            self._seen[id(value)] = value, len(self.nodes) - 1
        return [self._seen[id(value)][1]]

    def _create_node(self, value: Any) -> dict[str, Any]:
        if is_registered_policy(value):
            settings, arrays = value.export()
            spaces, arrays = self.write(value.spaces), self.write(arrays)
            return {"policy": value.kind, "spaces": spaces, "settings": settings, "arrays": arrays}
        if (names := _get_field_names(type(value))) is not None:
            fields = {name: self.write(getattr(value, name)) for name in names}
            module, name = type(value).__module__, type(value).__qualname__
            if tag := _TAGS.get(f"{module}:{name}"):
                return {"type": tag, "fields": fields}
            if not (_is_trusted_module(module) and _find_record_type(module, name, set(fields))):
                raise _create_unstorable_error(
                    f"the class {module}.{name}",
                    "Define it at the top level of the module that defines the learner, or use a dict.",
                )
            return {"record": name, "module": module, "fields": fields}
        if isinstance(value, dict):
            return {"dict": [[self.write(key), self.write(item)] for key, item in value.items()]}
        if isinstance(value, tuple | list):
            return {"tuple" if isinstance(value, tuple) else "list": [self.write(item) for item in value]}
        if hasattr(value, "get_params"):
            _validate_regressor(value)
            self.regressors.append(value)
            return {"regressor": len(self.regressors) - 1}
        if not hasattr(value, "dtype"):
            raise _create_unstorable_error(
                f"the class {type(value).__module__}.{type(value).__qualname__}",
                "Use dicts, tuples, lists, arrays, numbers, strings, named tuples and dataclasses.",
            )
        if getattr(value.dtype, "name", None) not in _DTYPE_NAMES:
            raise _create_unstorable_error(
                f"a {type(value).__qualname__} of dtype {value.dtype}",
                "Use a numeric or boolean NumPy dtype.",
            )
        array, name = np.asarray(value), str(len(self.arrays))
        # The memory order is preserved, because it determines the rounding of a matrix product.
        is_transposed = array.flags.f_contiguous and not array.flags.c_contiguous
        self.arrays[name] = array.T if is_transposed else array
        return {
            "scalar" if isinstance(value, np.generic) else "transposed" if is_transposed else "array": name
        }


class _Reader:
    def __init__(self, nodes: list[dict[str, Any]], arrays: Arrays, regressors: list[Any]):
        self._arrays, self._regressors = arrays, regressors
        self._values: list[Any] = []
        for node in nodes:  # A node follows its children.
            self._values.append(self._build(node))

    def read(self, written: Any) -> Any:
        return self._values[written[0]] if isinstance(written, list) else written

    def _read_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: self.read(value) for name, value in fields.items()}

    def _build(self, node: dict[str, Any]) -> Any:
        match node:
            case {"array": name}:
                return self._arrays[name]
            case {"transposed": name}:
                return self._arrays[name].T
            case {"scalar": name}:
                return self._arrays[name][()]
            case {"tuple": items}:
                return tuple(map(self.read, items))
            case {"list": items}:
                return list(map(self.read, items))
            case {"dict": pairs}:
                return {self.read(key): self.read(value) for key, value in pairs}
            case {"regressor": index}:
                return self._regressors[index]
            case {"policy": kind, "spaces": spaces, "settings": settings, "arrays": arrays}:
                return get_policy_class(kind).restore(self.read(spaces), settings, self.read(arrays))
            case {"type": tag, "fields": dict(fields)}:
                return pkgutil.resolve_name(LOCATIONS[tag])(**migrate_fields(tag, self._read_fields(fields)))
            case {"record": name, "module": module, "fields": dict(fields)}:
                if tag := get_format_1_tag(module, name):
                    return self._build({"type": tag, "fields": fields})
                if (record_type := _find_record_type(module, name, set(fields))) is None:
                    raise InputError(
                        f"The checkpoint holds the class {module}.{name}, which is not imported or has other "
                        "fields. If it is yours, import its module, or name that in HYBRIDRL_PLUGINS."
                    )
                return record_type(**self._read_fields(fields))
        raise ValueError("an unknown node type")


def _find_record_type(module_name: str, class_name: str, field_names: set[str]) -> Any:
    """Optax moves classes between its private modules, and a learner's module may have been `__main__`."""
    package = module_name.partition(".")[0]
    if package == "optax":
        import optax

        modules = [sys.modules.get(module_name), optax]
    elif package == "hybridrl" or module_name in get_registered_modules():
        modules = [sys.modules.get(module_name)]
    else:
        modules = [sys.modules.get(name) for name in sorted(get_registered_modules())]
    for found in modules:
        for attribute in class_name.split("."):
            found = getattr(found, "__dict__", {}).get(attribute)
        if isinstance(found, type) and _is_trusted_module(found.__module__):
            declared_names = _get_field_names(found)
            if declared_names is not None and field_names <= set(declared_names):
                return found
    return None


def _is_trusted_module(module_name: str) -> bool:
    return module_name.startswith(("hybridrl.", "optax.")) or module_name in get_registered_modules()


def _get_field_names(kind: Any) -> tuple[str, ...] | None:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind) if field.init)
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def _validate_regressor(regressor: Any) -> None:
    """Load the first regressor of each class back, which raises `InputError` if that is unsafe."""
    if type(regressor) not in _validated_regressor_types:
        from hybridrl.oracles import scikit_files

        scikit_files.loads(scikit_files.dumps([regressor]), sys.maxsize)
        _validated_regressor_types.add(type(regressor))


def _create_unstorable_error(description: str, advice: str) -> InputError:
    return InputError(f"A checkpoint cannot hold {description}, because it could not be loaded. {advice}")
