"""Keep the instances of an environment from running the same episodes."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

_MAX_DEPTH = 4
_MAX_CONTAINER_SIZE = 64  # A larger list or dict holds data, not generators.


def are_seeded_independently(first: gymnasium.Env, second: gymnasium.Env) -> bool:
    """Return whether different `reset` seeds give two instances different random streams.

    That fails if `reset` ignores its seed, or if the environment has a further generator that it seeded in
    its constructor. No step is taken.
    """
    previous_rng = first.unwrapped.np_random
    with contextlib.suppress(Exception):  # The runner will meet any error again, and report it.
        for seed, env in enumerate((first, second)):
            env.reset(seed=seed)
    if first.unwrapped.np_random is previous_rng:
        return False
    second_generators = {_get_state(generator): generator for generator in _find_generators(second)}
    return all(
        second_generators.get(_get_state(generator), generator) is generator
        for generator in _find_generators(first)
    )


def get_global_rng_states() -> tuple[Any, Any]:
    """Return the states of the generators of the modules `random` and `numpy.random`."""
    return random.getstate(), np.random.get_state()  # noqa: NPY002


def undo_global_reseeding(before: tuple[Any, Any], after_first_build: tuple[Any, Any]) -> None:
    """If a constructor has rewound a global generator to where the first one left it, restore `before`."""
    python_state, numpy_state = get_global_rng_states()
    if python_state == after_first_build[0]:
        random.setstate(before[0])
    if all(map(np.array_equal, numpy_state, after_first_build[1], strict=True)):
        np.random.set_state(before[1])  # noqa: NPY002


def reseed_shared_generators(env: Any) -> None:
    """Give this process its own streams for the global generators and those of the modules of `env`.

    In one process all instances share those. Each worker would start an identical copy of a seeded one.
    """
    random.seed()
    np.random.seed()  # noqa: NPY002
    while isinstance(env, gymnasium.Env):
        for env_type in type(env).__mro__:
            namespaces = [vars(env_type), getattr(sys.modules.get(env_type.__module__), "__dict__", {})]
            namespaces += [getattr(member, "__globals__", {}) for member in vars(env_type).values()]
            for value in (value for namespace in namespaces for value in list(namespace.values())):
                if isinstance(value, np.random.Generator):
                    value.bit_generator.state = type(value.bit_generator)().state
                elif isinstance(value, np.random.RandomState | random.Random):
                    value.seed()
        env = env.env if isinstance(env, gymnasium.Wrapper) else None


def _find_generators(value: Any, depth: int = 0, visited: set[int] | None = None) -> Iterator[Any]:
    visited = set() if visited is None else visited
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        yield from () if isinstance(value, random.SystemRandom) else (value,)
    elif depth < _MAX_DEPTH and id(value) not in visited and not isinstance(value, type | type(np)):
        visited.add(id(value))
        members = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
        if members is not value or len(members) <= _MAX_CONTAINER_SIZE:
            for member in list(members.values() if isinstance(members, dict) else members):
                yield from _find_generators(
                    member, 0 if isinstance(member, gymnasium.Env) else depth + 1, visited
                )


def _get_state(generator: Any) -> str:
    """Return what identifies the stream of `generator`. Its position in that stream is left out."""
    if isinstance(generator, random.Random):
        return repr(generator.getstate()[1][:-1])
    if isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)["state"]
        return repr(np.asarray(state.get("key", state)).tolist())
    return repr(generator.bit_generator.seed_seq)
