"""Resolve an id, a factory or an instance to a function that builds the environment."""

import functools
import inspect
import numbers
import sysconfig
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs import registration

from hybridrl.core.credentials import redact, remove_credentials
from hybridrl.core.errors import InputError
from hybridrl.core.imports import import_user_module
from hybridrl.envs import atari

_LIMIT_ARGUMENT = "max_episode_steps"
_UNREACHABLE_LIMIT = 2**31 - 1  # Vector environments count steps in int32, and have no value for "no limit".
_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])
_LIBRARY_DIRECTORIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), _PACKAGE_DIRECTORY, "<")


def resolve_builder(env: Any, args: Mapping[str, Any]) -> tuple[functools.partial[Any], str | None]:
    """Return a function that builds `env` with `args`, and the registered id if `env` is one."""
    _register_bound_credentials(env)
    if atari.is_game(env):
        return functools.partial(atari.make_game, env, _normalize_limit(args)), env
    if isinstance(env, str):
        module_name, _, name = env.rpartition(":")
        if module_name and callable(factory := getattr(import_user_module(module_name), name, None)):
            return functools.partial(factory, **args), None
        _register_bound_credentials(name)  # Importing the module may have registered the id.
        keywords = {"disable_env_checker": True} | _normalize_limit(args)
        return functools.partial(gymnasium.make, name, **keywords), name
    if callable(env):
        return functools.partial(env, **args), None
    if args:
        raise InputError("env_args need an id or a factory, but env is an environment that is already built.")
    return functools.partial(lambda: env), None


def build_env(builder: functools.partial[Any]) -> gymnasium.Env:
    """Call `builder`. An exception becomes an `InputError` that names the file and line that raised it."""
    try:
        env = builder()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot build the environment: {redact(_describe_build_error(error))}") from error
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"The environment must be a gymnasium.Env, but it is a {type(env).__name__}.")
    return env


def build_vector_env(
    env_id: str, args: Mapping[str, Any], env_count: int, time_limit: int | None
) -> gymnasium.vector.VectorEnv:
    """Build the registered vector entry point with the `time_limit` that a single instance has."""
    entry_point = registration._find_spec(env_id).vector_entry_point
    creator = registration.load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    if _LIMIT_ARGUMENT in args or _accepts_limit(creator):
        args = {**args, _LIMIT_ARGUMENT: time_limit or _UNREACHABLE_LIMIT}
    return gymnasium.make_vec(env_id, env_count, "vector_entry_point", **args)


def get_implied_args(env_id: str | None, env: gymnasium.Env) -> dict[str, Any]:
    """Return the arguments that a file must store beside `env_id` for it to identify `env`."""
    if not atari.is_game(env_id) or isinstance(env.unwrapped, atari.Game) or env.spec is None:
        return {}
    return {"obs_type": env.spec.kwargs.get("obs_type", "rgb")}  # The id alone means `atari.Protocol`.


def register_optional_env(env_id: object) -> None:
    """Import the extra that registers `env_id`, if there is one. Raise `InputError` if it is missing."""
    if atari.is_game(env_id):
        atari.register_games()


def _register_bound_credentials(env: Any) -> None:
    """Register for `redact` the credentials that a `partial`, a registration or an instance's spec holds."""
    spec = gymnasium.registry.get(env) if isinstance(env, str) else getattr(env, "spec", None)
    remove_credentials([getattr(env, "keywords", None), getattr(spec, "kwargs", None)])


def _normalize_limit(args: Mapping[str, Any]) -> dict[str, Any]:
    """Both None and -1 mean no limit. `gymnasium.make` would replace None with the registered limit."""
    if _LIMIT_ARGUMENT not in args:
        return dict(args)
    limit = -1 if args[_LIMIT_ARGUMENT] is None else args[_LIMIT_ARGUMENT]
    is_integer = isinstance(limit, numbers.Integral) and not isinstance(limit, bool)
    if not (is_integer and (limit == -1 or limit > 0)):
        raise InputError(
            f"{_LIMIT_ARGUMENT} must be a positive integer, or -1 or None for no limit, but it is {limit!r}."
        )
    return {**args, _LIMIT_ARGUMENT: int(limit)}


def _accepts_limit(creator: Callable[..., Any] | None) -> bool:
    return creator is not None and _LIMIT_ARGUMENT in inspect.signature(creator).parameters


def _describe_build_error(error: BaseException) -> str:
    """The location is the innermost frame of the user's code, or else of the environment's package."""
    frames = traceback.extract_tb(error.__traceback__)
    if frames[-1].filename == registration.__file__ and isinstance(error.__context__, TypeError):
        error = error.__context__  # Gymnasium raises it again, with every argument in the message.
        frames += traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_DIRECTORIES)]
    frame = (user_frames or frames)[-1]
    description = f"{type(error).__name__}: {error}".removesuffix(": ")
    if frame.filename in (__file__, registration.__file__):  # An unknown id, or an unknown argument.
        return description
    return f"{description} ({frame.filename}, line {frame.lineno})"
