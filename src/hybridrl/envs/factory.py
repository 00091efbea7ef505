"""The environment factory, which builds instances of the user's environment and their runners."""

import contextlib
import copy
import dataclasses
import functools
import logging
import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, Union

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from hybridrl.core.env_arguments import encode_arguments, resolve_arguments
from hybridrl.core.errors import InputError, describe_error
from hybridrl.envs import builders, wrappers
from hybridrl.envs.goal_functions import find_goal_functions
from hybridrl.envs.gym_spaces import describe_spaces, list_omitted_parts
from hybridrl.envs.runners.base import BaseEnvRunner
from hybridrl.envs.runners.multi_env import AsyncEnvRunner, SyncEnvRunner
from hybridrl.envs.runners.vector_env import VectorEnvRunner
from hybridrl.envs.seeding import are_seeded_independently, get_global_rng_states, undo_global_reseeding

if TYPE_CHECKING:
    from hybridrl.envs.workers.pool import WorkerPool

EnvSource = Union[str, gymnasium.Env, Callable[..., gymnasium.Env], "EnvFactory"]

# An environment with no time limit is truncated here, since a poor policy may never end an episode.
EPISODE_LIMIT = 10_000
_MAX_ENV_COUNT = 256
_VECTOR_EVALUATION_ENV_COUNT = 100


class EnvFactory:
    """Builds the instances of an environment and the runners that step them, and knows its spaces and limits.

    Args:
        env: A Gymnasium id, `module:Id`, `module:factory`, a factory or an environment.
        args: The keyword arguments of the id or the factory.
    """

    def __init__(self, env: str | gymnasium.Env | Callable[..., gymnasium.Env], args: Mapping[str, Any]):
        self.max_envs: int | None = None  # The limit on open instances. Set it before creating a runner.
        self.args = resolve_arguments(args)
        self._borrowed = env if isinstance(env, gymnasium.Env) else None
        self._make, self.registered_id = builders.resolve_builder(env, self.args)
        self._opened: list[Any] = []
        self._workers: WorkerPool | None = None
        self._worker_count = 0
        self._first_rng_states: tuple[Any, Any] | None = None
        try:
            first = self._build()
            wrappers.validate_wrappers(first)
            self.spaces = describe_spaces(first.observation_space, first.action_space)
        except InputError:
            self.close()
            raise
        if omitted_parts := list_omitted_parts(first.observation_space):
            logging.getLogger("hybridrl").warning(
                f"No learner can use the observation's {', '.join(omitted_parts)}, so it is left out. "
                "If the task depends on it, wrap the environment to encode it as numbers."
            )
        self.name = get_env_name(env) or getattr(first.spec, "id", type(first.unwrapped).__name__)
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.time_limit = wrappers.get_time_limit(first)
        horizon = first.get_wrapper_attr("horizon") if first.has_wrapper_attr("horizon") else None
        self.horizon = int(horizon) if isinstance(horizon, numbers.Integral) and int(horizon) > 0 else None
        self.goal_functions = find_goal_functions(first, self.spaces.observation)
        self.first = first  # The instance that these attributes were read from.
        self._unused: list[Any] = [first]  # Open instances that no runner has taken.
        self.args |= builders.get_implied_args(self.registered_id, first)
        self._stepping = wrappers.get_stepping_options(first)

    @property
    def serializable_spec(self) -> tuple[str | None, dict[str, Any]]:
        """The registered id, and the arguments as JSON values without credentials."""
        return self.registered_id, encode_arguments(self.args)

    @functools.cached_property
    def is_singleton(self) -> bool:
        """Whether all runners share one instance. It is never copied: it may hold a device or a socket."""
        if self.max_envs == 1:
            return True
        return self.registered_id is None and self._second.unwrapped is self.first.unwrapped

    def create_runner(
        self, env_count: int, rng: np.random.Generator, episode_limit: int | None = None
    ) -> BaseEnvRunner:
        """Return a runner of up to `env_count` instances. A singleton has one episode at a time."""
        if not self._uses_native_vector:
            return self._create_multi_env_runner(env_count, rng, episode_limit, self._stepping.reseed_after)
        limit = episode_limit or self._episode_limit
        self._opened.append(runner := VectorEnvRunner(self._build_vector, self.spaces, env_count, rng, limit))
        return runner

    def create_probe_runner(self, rng: np.random.Generator) -> BaseEnvRunner:
        """Return a runner of the first instance, for a few steps before any other runner is used."""
        if self._uses_native_vector:
            return self.create_runner(1, rng)
        return SyncEnvRunner(lambda: self.first, self.spaces, 1, rng, self._episode_limit)

    def create_evaluation_runner(
        self,
        rng: np.random.Generator,
        episode_limit: int | None,
        max_env_count: int = _MAX_ENV_COUNT,
        is_paired: bool = False,
    ) -> BaseEnvRunner:
        """Return a runner whose episodes are independent.

        Args:
            rng: The source of the episodes' seeds.
            episode_limit: The number of steps at which an episode is truncated, if not the default.
            max_env_count: The maximum number of instances.
            is_paired: Whether each episode needs a seed of its own, so that two policies can share the seeds.
        """
        if not self._has_independent_instances:
            max_env_count = 1  # Consecutive episodes of one instance are independent all the same.
        if self._uses_native_vector and not is_paired:
            return self.create_runner(min(_VECTOR_EVALUATION_ENV_COUNT, max_env_count), rng, episode_limit)
        env_count = min(max(self._stepping.evaluation_env_count, self._worker_count), max_env_count)
        reseed_after = 0 if is_paired else self._stepping.reseed_after
        return self._create_multi_env_runner(env_count, rng, episode_limit, reseed_after)

    @property
    def steps_in_parallel(self) -> bool:
        """Whether the environment steps many instances at once without workers."""
        return self._stepping.is_threaded or self._has_native_vector

    @property
    def portable_spec(self) -> EnvSpec | None:
        """The registry's spec, in a form that works in a process where the user's script never ran."""
        if self.registered_id is None or self._make.func is not gymnasium.make:
            return None
        spec = gymnasium.spec(self.first.unwrapped.spec.id)  # type: ignore[union-attr]
        entry_points: dict[str, Any] = {
            name: load_env_creator(entry)
            for name in ("entry_point", "vector_entry_point")
            if isinstance(entry := getattr(spec, name), str) and entry.startswith("__main__:")
        }
        return dataclasses.replace(spec, **entry_points)

    @property
    def portable_factory(self) -> Callable[[], gymnasium.Env]:
        """A function that builds an instance in another process."""
        spec = self.portable_spec
        return self._make if spec is None else functools.partial(gymnasium.make, spec, **self._make.keywords)

    def use_workers(self, workers: WorkerPool, worker_count: int) -> None:
        """Build all further instances in `workers`. If the first cannot be reset there, nothing changes."""
        _ = self._has_independent_instances  # Cached while the local instances are open.
        if self.max_envs:
            self.close()
        instance = workers.build()
        instance.begin_reset(0)
        instance.reset(0)
        self._workers, self._worker_count, self._unused = workers, worker_count, [instance]

    def create_borrowed_handle(self) -> Self:
        """Return a factory whose `close` closes only the instances that were built through it."""
        handle = copy.copy(self)
        handle._opened, handle._unused = [], []
        return handle

    def close(self) -> None:
        self._unused = []
        while self._opened:
            try:
                self._opened.pop().close()
            except Exception as error:  # It must not discard a finished run.
                logging.getLogger("hybridrl").warning(
                    f"Closing the environment raised {describe_error(error)}"
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _build(self) -> gymnasium.Env:
        rng_states = get_global_rng_states()
        env = builders.build_env(self._make)
        if self._first_rng_states is None:
            self._first_rng_states = get_global_rng_states()
        else:
            undo_global_reseeding(rng_states, self._first_rng_states)
        if env is not self._borrowed:
            self._opened.append(env)
        if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
            raise InputError("The environment must set its observation_space and its action_space.")
        return env

    def _create_multi_env_runner(
        self, env_count: int, rng: np.random.Generator, episode_limit: int | None, reseed_after: int
    ) -> BaseEnvRunner:
        runner_type = AsyncEnvRunner if self._workers or self._stepping.is_threaded else SyncEnvRunner
        env_count = 1 if self.is_singleton else min(env_count, _MAX_ENV_COUNT)
        limit = episode_limit or self._episode_limit
        return runner_type(self._acquire, self.spaces, env_count, rng, limit, reseed_after=reseed_after)

    def _acquire(self) -> Any:
        if self.is_singleton:
            return self.first
        if self._unused:
            return self._unused.pop()
        return self._workers.build() if self._workers else self._build()

    @functools.cached_property
    def _second(self) -> gymnasium.Env:
        self._unused.append(self._build())
        return self._unused[-1]

    @functools.cached_property
    def _has_independent_instances(self) -> bool:
        if self._stepping.is_seedable or self.is_singleton:
            return not self.is_singleton
        return are_seeded_independently(self.first, self._second)

    def _build_vector(self, env_count: int) -> gymnasium.vector.VectorEnv:
        assert self.registered_id is not None
        return builders.build_vector_env(self.registered_id, self.args, env_count, self.time_limit)

    @property
    def _episode_limit(self) -> int:
        return self.time_limit or max(self.horizon or 0, EPISODE_LIMIT)

    @property
    def _uses_native_vector(self) -> bool:
        return self._workers is None and self._has_native_vector

    @functools.cached_property
    def _has_native_vector(self) -> bool:
        """Whether the environment registers a vector form that has the same arguments and spaces."""
        spec = self.first.spec
        if self.max_envs or self.registered_id is None or spec is None or spec.vector_entry_point is None:
            return False
        try:
            vector = self._build_vector(1)
        except Exception:  # It rejects an argument that the single form takes.
            return False
        vector.close()
        return (
            vector.single_observation_space == self.observation_space
            and vector.single_action_space == self.action_space
            and vector.metadata.get("autoreset_mode") is gymnasium.vector.AutoresetMode.NEXT_STEP
        )


def open_env_factory(env: EnvSource, args: Mapping[str, Any] | None = None) -> EnvFactory:
    """`env` is a Gymnasium id, `module:Id`, `module:factory`, a factory or an environment.

    Closing the result leaves open an environment or a factory that the caller gave.
    """
    return env.create_borrowed_handle() if isinstance(env, EnvFactory) else EnvFactory(env, args or {})


def get_env_name(env: Any) -> str | None:
    """Return the name of an id or a factory. It is compared and displayed, never imported."""
    if isinstance(env, str):
        return env
    return f"{env.__module__}:{env.__qualname__}" if hasattr(env, "__qualname__") else None


def is_registered(env_id: object) -> bool:
    """Whether an id that came from a file can be built without importing a module that the file names."""
    with contextlib.suppress(InputError):
        builders.register_optional_env(env_id)
    return isinstance(env_id, str) and env_id in gymnasium.registry
