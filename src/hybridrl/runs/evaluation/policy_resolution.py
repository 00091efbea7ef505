"""Resolve a policy that the user names (`random`, a saved run or a controller) for an environment."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from hybridrl.acting.policies import UniformPolicy
from hybridrl.core.errors import InputError, RunError, describe_error
from hybridrl.core.imports import import_user_function
from hybridrl.core.protocols import PolicyInput, PolicyState
from hybridrl.core.spaces import UNBOUNDED_THRESHOLD, select
from hybridrl.envs.factory import EnvFactory
from hybridrl.runs.storage.saved_policy import SavedPolicy, load_policy


class HasPolicy(Protocol):
    """A finished `Run`."""

    @property
    def policy(self) -> SavedPolicy: ...


RunSource = str | os.PathLike[str] | SavedPolicy | HasPolicy
PolicySource = RunSource | Callable[..., Any]


def get_saved_policy(run: PolicySource) -> SavedPolicy:
    """Return the policy of a run, its directory, a policy file or a loaded policy."""
    if isinstance(run, str | os.PathLike):
        return load_policy(run)
    if not isinstance(policy := getattr(run, "policy", run), SavedPolicy):
        raise InputError(
            f"Give a run, its directory, a policy file or a loaded policy, not a {type(run).__name__}."
        )
    return policy


def is_controller(source: Any) -> bool:
    """Return whether `source` is a callable, `module:name` or `"random"`, rather than a saved policy."""
    if isinstance(source, str):
        return source == "random" or (":" in source and not Path(source).exists())
    return callable(source)


def open_policy(source: PolicySource, env_factory: EnvFactory) -> Any:
    """Return the `Policy` or `StatefulPolicy` that `source` names, validated against the environment."""
    if isinstance(owner := getattr(source, "__self__", None), SavedPolicy) and owner.is_stateful:
        source = owner  # As a plain function, its `act` would never be reset.
    if not is_controller(source):
        saved = get_saved_policy(source)
        validate_policy_spaces(saved, env_factory)
        return saved.model
    if isinstance(source, str) and source == "random":
        return UniformPolicy(env_factory.spaces.action)
    controller: Any = import_user_function(source) if isinstance(source, str) else source
    return (ControllerPolicy if isinstance(controller, type) else FunctionPolicy)(controller, env_factory)


@dataclass(frozen=True)
class FunctionPolicy:
    """The user's callable. It may have state, so it runs one episode at a time, after any `reset()`."""

    function: Callable[[Any], Any]
    env_factory: EnvFactory

    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        rows = range(len(policy_input.steps))
        return np.array(
            [_call_controller(self.function, policy_input, row, self.env_factory) for row in rows]
        )


@dataclass(frozen=True)
class ControllerPolicy:
    """The user's class, with a new instance for each episode."""

    controller_type: type
    env_factory: EnvFactory

    def create_state(self, row_count: int) -> PolicyState:
        return {"controller": np.full(row_count, None)}

    def choose_with_state(
        self, policy_input: PolicyInput, state: PolicyState, rng: np.random.Generator
    ) -> tuple[np.ndarray, PolicyState]:
        controllers, actions = state["controller"].copy(), []
        for row in range(len(controllers)):
            if controllers[row] is None:
                try:
                    controllers[row] = self.controller_type()
                except Exception as error:
                    name = self.controller_type.__qualname__
                    raise InputError(f"Calling {name}() raised {describe_error(error)}") from error
            actions.append(_call_controller(controllers[row], policy_input, row, self.env_factory))
        return np.array(actions), {"controller": controllers}


def open_baseline(source: PolicySource | None, env_factory: EnvFactory) -> Any:
    """Also calls the baseline on a first observation, so that a broken one fails before any training."""
    if source is None:
        return None
    policy, rng = open_policy(source, env_factory), np.random.default_rng(0)
    runner = env_factory.create_probe_runner(rng)
    runner.start(1)
    runner.select_actions(policy, rng)
    return policy


def _call_controller(controller: Any, policy_input: PolicyInput, row: int, env_factory: EnvFactory) -> Any:
    spaces = env_factory.spaces
    observation = {name: values.copy() for name, values in select(policy_input.observations, row).items()}
    try:
        if policy_input.steps[row] == 0 and hasattr(controller, "reset"):
            controller.reset()
        output = controller(spaces.observation.join(observation))
    except Exception as error:
        raise RunError(f"The policy function raised {describe_error(error)}") from error
    (leaf,) = spaces.action.leaves
    with contextlib.suppress(TypeError, ValueError):
        action = np.asarray(output).astype(leaf.dtype).reshape(leaf.shape)
        if action in env_factory.action_space and np.allclose(action.ravel(), np.ravel(output)):
            return action
    raise InputError(f"The policy function returned {output!r}, not one of {env_factory.action_space}.")


def validate_policy_spaces(policy: SavedPolicy, env_factory: EnvFactory) -> None:
    policy.spaces.validate_same_layout("policy", env_factory.spaces, env_factory.name)
    (trained,), (allowed,) = policy.spaces.action.leaves, env_factory.spaces.action.leaves
    trained_bounds, live_bounds = trained.bounds, allowed.bounds
    # Where the environment has no bound, the policy's came from its offline dataset.
    if (
        (np.abs(live_bounds) < UNBOUNDED_THRESHOLD) & ~np.isclose(trained_bounds, live_bounds, 1e-6, 0)
    ).any():
        raise InputError(
            f"The policy's actions run {trained.bounds_description}, "
            f"but those of {env_factory.name} run {allowed.bounds_description}."
        )
