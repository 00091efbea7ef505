"""Collect an offline dataset by rolling out a mixture of policies."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from hybridrl.acting.collectors import generate_transitions
from hybridrl.core.errors import InputError
from hybridrl.core.protocols import Policy
from hybridrl.core.settings import Count, CountOrZero, build_config
from hybridrl.core.transitions import Transitions
from hybridrl.data.dataset import Dataset
from hybridrl.data.io.saving import validate_output_path
from hybridrl.envs.factory import EnvSource, open_env_factory
from hybridrl.envs.runners.base import BaseEnvRunner
from hybridrl.runs.evaluation.policy_resolution import FunctionPolicy, PolicySource, open_policy

_MAX_SEQUENTIAL_STEPS = (
    25_000  # For fewer steps, creating more environment instances costs more than it saves.
)
_STEPS_PER_CHUNK = 1024  # Each step's arrays have 2 kB of overhead, so steps are concatenated in chunks.


@dataclass(frozen=True)
class _CollectConfig:
    steps: Count
    seed: CountOrZero
    episode_limit: Count | None


def collect(
    env: EnvSource,
    policy: PolicySource | Sequence[PolicySource] | Mapping[Any, float] = "random",
    *,
    steps: int,
    out: str | os.PathLike[str] | None = None,
    env_args: Mapping[str, Any] | None = None,
    seed: int = 0,
    episode_limit: int | None = None,
) -> Dataset:
    """Roll out one or more policies, each in separate episodes, and return their transitions.

    Args:
        env: A Gymnasium id, a factory or its "module:function" name, or an environment object.
        policy: "random", a run directory, a policy file, a `SavedPolicy`, a function from one observation to
            an action, its "module:function" name, or a list of these. Give each policy's fraction of the
            steps as "NAME:SHARE", or as a mapping from policies. Those without one split the rest equally.
        steps: The exact number of transitions.
        out: A new file to save the dataset to. Its suffix selects the format.
        env_args: Keyword arguments for creating the environment.
        seed: The seed of the episodes and of random actions.
        episode_limit: The number of steps at which an episode is truncated.
    """
    config = build_config(_CollectConfig, {"steps": steps, "seed": seed, "episode_limit": episode_limit})
    sources, fractions = _parse_mixture(policy)
    if out is not None:
        validate_output_path(out)
    rng = np.random.default_rng(config.seed)
    with open_env_factory(env, env_args) as env_factory:
        policies = [open_policy(source, env_factory) for source in sources]
        is_parallel, limit = config.steps > _MAX_SEQUENTIAL_STEPS, config.episode_limit
        runner = (
            env_factory.create_evaluation_runner(rng, limit)
            if is_parallel
            else env_factory.create_runner(1, rng, limit)
        )
        roll_out = _roll_out_in_parallel if is_parallel else _roll_out_sequentially
        step_counts = np.diff(np.round(np.cumsum(fractions) * config.steps).astype(int), prepend=0).tolist()
        chunks: list[Transitions] = []
        pending: list[Transitions] = []
        try:
            for model, step_count in zip(policies, step_counts, strict=True):
                for transitions in roll_out(runner, model, rng, step_count):
                    pending.append(transitions)
                    if len(pending) == _STEPS_PER_CHUNK:
                        chunks, pending = [*chunks, Transitions.concatenate(pending)], []
        finally:  # If the environment fails or the user interrupts, the steps so far are still saved.
            if collected := chunks + pending:
                dataset = Dataset.from_transitions(
                    Transitions.concatenate(collected), env_factory.spaces, *env_factory.serializable_spec
                )
                if out is not None:
                    dataset.save(out)
    return dataset


def _roll_out_sequentially(
    runner: BaseEnvRunner, policy: Policy, rng: np.random.Generator, step_count: int
) -> Iterator[Transitions]:
    runner.start()
    return generate_transitions(runner, policy, rng, runner.steps_taken + step_count)


def _roll_out_in_parallel(
    runner: BaseEnvRunner, policy: Policy, rng: np.random.Generator, step_count: int
) -> Iterator[Transitions]:
    """Start only as many episodes as are certain to fit in `step_count`, so at most one is truncated."""
    while step_count:
        runner.start(1 if isinstance(policy, FunctionPolicy) else max(1, step_count // runner.episode_limit))
        for transitions in generate_transitions(runner, policy, rng, math.inf):
            yield transitions
            if not (step_count := step_count - len(transitions)):
                return


def _parse_mixture(policy: Any) -> tuple[list[Any], np.ndarray]:
    """Return the policy sources in `policy`, and their fractions of the steps, which sum to 1."""
    if isinstance(policy, Mapping):
        pairs = list(policy.items())
    else:
        pairs = list(map(_split_fraction, policy if isinstance(policy, list | tuple) else [policy]))
    given = [fraction for _, fraction in pairs if fraction is not None]
    unspecified_count = len(pairs) - len(given)
    is_valid = all(isinstance(fraction, Real) and 0 <= float(fraction) < np.inf for fraction in given)
    if not is_valid or not (unspecified_count or sum(given)):
        raise InputError(
            "policy needs at least one policy, with fractions that are finite, not negative and not all "
            f"zero, but the fractions are {given}."
        )
    if unspecified_count and sum(given) >= 1:
        raise InputError(f"The fractions {given} in policy leave nothing for the policies without one.")
    default = (1 - sum(given)) / max(unspecified_count, 1)
    fractions = np.array([default if fraction is None else fraction for _, fraction in pairs])
    return [source for source, _ in pairs], fractions / fractions.sum()


def _split_fraction(source: Any) -> tuple[Any, float | None]:
    """Split "NAME:0.3" or "NAME:30%". Any other source has no fraction."""
    if isinstance(source, str) and ":" in source:
        name, _, suffix = source.rpartition(":")
        with contextlib.suppress(ValueError):
            return name, float(suffix.removesuffix("%")) / (100 if suffix.endswith("%") else 1)
    return source, None
