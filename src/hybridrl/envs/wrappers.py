"""Inspect an environment's wrappers: its time limit, how it steps, and its running statistics."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium

from hybridrl.core.errors import InputError

_PASS_THROUGH_WRAPPERS = (gymnasium.wrappers.TimeLimit, gymnasium.wrappers.OrderEnforcing)


class SteppingOptions(NamedTuple):
    """How to step the instances of an environment. Its class may set them as `stepping_options`.

    Attributes:
        evaluation_env_count: The number of instances that evaluation builds.
        reseed_after: The minimum number of steps between two seeded resets, if seeding is slow.
        is_seedable: Whether `reset(seed=...)` is known to seed it, so that no trial reset is needed.
        is_threaded: Whether each instance has a thread, and the methods `begin_reset` and `begin_step`.
    """

    evaluation_env_count: int = 25
    reseed_after: int = 0
    is_seedable: bool = False
    is_threaded: bool = False


def get_stepping_options(env: gymnasium.Env) -> SteppingOptions:
    """A user's wrapper disables threaded stepping, because it may change the action after `begin_step`."""
    options = getattr(type(env.unwrapped), "stepping_options", None)
    if not isinstance(options, SteppingOptions):
        return SteppingOptions()
    is_pass_through = all(isinstance(wrapper, _PASS_THROUGH_WRAPPERS) for wrapper in _iterate_wrappers(env))
    return options._replace(is_threaded=options.is_threaded and is_pass_through)


def get_time_limit(env: gymnasium.Env) -> int | None:
    """Read the `TimeLimit` wrappers, because an environment that was built directly has no spec."""
    limits = [
        wrapper._max_episode_steps
        for wrapper in _iterate_wrappers(env)
        if isinstance(wrapper, gymnasium.wrappers.TimeLimit)
    ]
    return min(limits, default=None)


def validate_wrappers(env: gymnasium.Env) -> None:
    """Raise `InputError` if a wrapper of `env` updates running statistics."""
    if names := [
        type(wrapper).__name__ for wrapper in _iterate_wrappers(env) if _updates_statistics(wrapper)
    ]:
        raise InputError(
            f"The environment is wrapped in {' and '.join(names)}, whose running statistics would differ "
            "between its instances and would not be saved with the policy. Remove the wrapper: the learners "
            "normalize observations and values themselves. To keep it, load fixed statistics and set "
            "`update_running_mean = False` on the wrapper."
        )


def _iterate_wrappers(env: gymnasium.Env) -> Iterator[gymnasium.Wrapper]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _updates_statistics(wrapper: gymnasium.Wrapper) -> bool:
    """Gymnasium's wrappers have a flag. Any other is identified by a mean, a variance and a sample count."""
    if hasattr(wrapper, "update_running_mean") and not callable(wrapper.update_running_mean):
        return bool(wrapper.update_running_mean)
    if getattr(wrapper, "training", None) is False or getattr(wrapper, "frozen", None) is True:
        return False
    members = [member for name, member in vars(wrapper).items() if name != "env"]
    members += [item for member in members if isinstance(member, dict) for item in member.values()]
    return any(map(_has_running_moments, [wrapper, *members]))


def _has_running_moments(holder: Any) -> bool:
    words = {name.lower().rpartition("_")[2] for name in getattr(holder, "__dict__", ())}
    has_variance = not words.isdisjoint({"var", "variance", "std", "m2"})
    return not isinstance(holder, type) and "mean" in words and has_variance and bool(words & {"count", "n"})
