"""Open a run's environment and its offline dataset, and validate them against each other."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from hybridrl.core.errors import InputError
from hybridrl.data.dataset import Dataset
from hybridrl.data.loading import load_dataset
from hybridrl.envs.builders import register_optional_env
from hybridrl.envs.factory import EnvFactory, EnvSource, get_env_name, is_registered, open_env_factory


@contextlib.contextmanager
def open_inputs(
    env: EnvSource | None, env_args: Mapping[str, Any] | None, data: Any, columns: Mapping[str, Any] | None
) -> Iterator[tuple[EnvFactory, Dataset | None]]:
    """Yield the environment's factory, and the dataset if there is one.

    Args:
        env: The environment, or None for the one that the dataset names.
        env_args: Its arguments. If `env` is None, they override those that the dataset stores.
        data: Any source that `load_dataset` accepts, or None.
        columns: The column mapping of `data`.
    """
    if columns and data is None:
        raise InputError(
            "columns (--column), category, drop_invalid_rows and encoding describe an offline dataset, but "
            "there is no --data (data=None)."
        )
    if env is None:
        if data is None:
            raise InputError("env and data are both None. Name the environment with --env.")
        data, columns = load_dataset(data, columns=columns), None
        env, env_args = (
            _validate_stored_id(data.env_id, "log", data.env_description),
            data.env_args | dict(env_args or {}),
        )
    with open_env_factory(env, env_args) as env_factory:
        yield env_factory, None if data is None else load_dataset(data, env_factory, columns=columns)


def resolve_stored_environment(
    origin: Mapping[str, Any], env: EnvSource | None, env_args: Mapping[str, Any] | None
) -> tuple[EnvSource, Mapping[str, Any] | None]:
    """Return the environment and the arguments with which to continue or evaluate a run.

    Args:
        origin: The run's stored `env`, `env_id` and `env_args`.
        env: The environment that the user gave, or None for the run's registered id.
        env_args: Arguments that override the stored ones. A different `env` receives only these.
    """
    if env is None:
        env = _validate_stored_id(origin["env_id"], "run", hint=origin["env"])
    if get_env_name(env) in {origin["env"], origin["env_id"]} - {None}:
        if origin["env_args"] is None and env_args is None:
            raise InputError(
                "The run's environment had arguments that could not be saved. "
                "Give them again with env_args (--env-arg)."
            )
        env_args = (origin["env_args"] or {}) | dict(env_args or {})
    return env, env_args


def _validate_stored_id(env_id: str | None, file_kind: str, hint: str | None = None) -> str:
    """Return `env_id` if it is registered. A module that a file names is never imported."""
    if env_id is None:
        suffix = f" It was {hint}." if hint else ""
        raise InputError(f"The {file_kind} names no registered environment, so name one with --env.{suffix}")
    register_optional_env(env_id)  # A missing extra must not be reported as an unknown id.
    if not is_registered(env_id):
        raise InputError(
            f"The {file_kind} names the environment '{env_id}', which is not a registered Gymnasium id. "
            "Name the environment with --env."
        )
    return env_id
