"""The deployable policy, and its file: safetensors with a JSON description in the header."""

import functools
import operator
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hybridrl.acting.policy_kinds import get_policy_class
from hybridrl.acting.policy_state import PolicyStateManager
from hybridrl.core.action_masks import parse_action_masks
from hybridrl.core.credentials import redact
from hybridrl.core.env_arguments import encode_arguments
from hybridrl.core.errors import InputError
from hybridrl.core.protocols import PolicyInput, StorablePolicy
from hybridrl.core.spaces import EnvSpaces, ObservationDict, Space
from hybridrl.runs.storage.model_files import open_model, write_model

POLICY_FILE = "policy.safetensors"
POLICY_FORMAT = 1


class SavedPolicy:
    """A deterministic policy that takes raw observations. It needs no environment.

    Args:
        model: An instance of a built-in or registered policy class.
        origin: The training environment, in JSON values: `env`, `env_id`, `env_args` and `episode_limit`.
    """

    def __init__(self, model: StorablePolicy, origin: Mapping[str, Any] | None = None):
        self.model = model
        self.origin = None if origin is None else dict(origin)
        self.spaces = model.spaces
        self._rng = np.random.default_rng(0)
        self._state_manager = PolicyStateManager(model) if hasattr(model, "create_state") else None

    @property
    def is_stateful(self) -> bool:
        """Whether the policy carries state between steps, and so requires `reset()` before each episode."""
        return self._state_manager is not None

    def reset(self, rows: Any = None) -> None:
        """Start new episodes. It does nothing for a stateless policy.

        Args:
            rows: The rows of the current `act_batch` batch to restart, as indices or as one boolean for each
                row. The default restarts all, after which `act`, or `act_batch` of any size, may follow.
        """
        if self._state_manager is not None:
            self._state_manager.reset(rows)

    def act(self, observation: Any, step: int | None = None, mask: Any = None) -> Any:
        """Return an action of the environment's action space.

        Args:
            observation: One observation, as the environment returns it.
            step: The number of steps since the episode's reset. A stateless policy assumes 0, and uses it
                only if it is finite-horizon. A stateful policy counts its steps, and rejects another value.
            mask: The environment's `info["action_mask"]`, if it has one.
        """
        policy_input = build_policy_input(self.spaces, observation, 0 if step is None else step, mask)
        if self._state_manager is None:
            action = self.model.choose(policy_input, self._rng)[0]
        else:
            action = self._state_manager.advance(policy_input, self._rng, "act", has_steps=step is not None)[
                0
            ]
        return int(action) if self.spaces.action.is_discrete else action

    def act_batch(self, observations: Any, steps: Any = None, masks: Any = None) -> np.ndarray:
        """Return one action for each row. For a stateful policy, a row is the same episode in every call.

        Args:
            observations: A list of observations, or a batch as a Gymnasium vector environment returns it: an
                array, or dicts and tuples of arrays, with a leading batch axis.
            steps: As `step` of `act`: one integer for all rows, or one for each row.
            masks: As `mask` of `act`, with shape (rows, actions).
        """
        policy_input = _build_batch_input(self.spaces, observations, 0 if steps is None else steps, masks)
        if self._state_manager is None:
            return self.model.choose(policy_input, self._rng)
        return self._state_manager.advance(policy_input, self._rng, "act_batch", has_steps=steps is not None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `load_policy` opens. The state of episodes in progress is not saved.

        Args:
            path: The file to write or replace.
        """
        get_policy_class(self.model.kind)  # An unregistered kind could not be loaded again.
        settings, arrays = self.model.export()
        details = {"kind": self.model.kind, "settings": settings, "origin": sanitize_origin(self.origin)}
        write_model(Path(path), POLICY_FORMAT, self.spaces, details, arrays)


def load_policy(path: str | os.PathLike[str]) -> SavedPolicy:
    """Load a saved policy. No code from the file is run, and the file cannot name a module to import.

    Args:
        path: A run directory or a policy file.
    """
    path = Path(path).expanduser()
    file = path / POLICY_FILE if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"There is no policy at '{file}'.")
    with open_model(file, POLICY_FORMAT, "policy") as (spaces, description, arrays):
        model = get_policy_class(description["kind"]).restore(spaces, description["settings"], arrays)
        return SavedPolicy(model, description.get("origin"))


def sanitize_origin(origin: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return `origin` without credentials, which the policy files of older releases may contain."""
    if origin is None:
        return None
    sanitized = dict(origin)
    if isinstance(env_args := origin.get("env_args"), Mapping):
        sanitized["env_args"] = encode_arguments(env_args)
    return {key: redact(value) if isinstance(value, str) else value for key, value in sanitized.items()}


def build_policy_input(spaces: EnvSpaces, observation: Any, step: int, mask: Any) -> PolicyInput:
    """Validate one raw `observation` with its `step` and `mask`, and return them as a batch of one row."""
    observations = spaces.observation.stack([observation])
    _validate_observations(spaces.observation, observations)
    if not isinstance(step, int | np.integer) or step < 0:
        raise InputError(f"step must be a non-negative integer, but is {step!r}.")
    masks = None if mask is None else _convert_masks(spaces.action, "mask", mask, ())[None]
    return PolicyInput(observations, np.array([step]), masks)


def _build_batch_input(spaces: EnvSpaces, observations: Any, steps: Any, masks: Any) -> PolicyInput:
    try:
        batch = _stack_batch(spaces.observation, observations)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            "observations must be a non-empty list of observations, or arrays with a leading batch axis, "
            f"for the space {spaces.observation.layout}. {type(error).__name__}: {error}"
        ) from error
    _validate_observations(spaces.observation, batch)
    row_count, step_array = len(next(iter(batch.values()))), np.asarray(steps)
    if (
        step_array.dtype.kind not in "iu"
        or step_array.shape not in ((), (row_count,))
        or step_array.min() < 0
    ):
        raise InputError(f"steps must be a non-negative integer, or {row_count} of them, but is {steps!r}.")
    if masks is not None:
        masks = _convert_masks(spaces.action, "masks", masks, (row_count,))
    return PolicyInput(batch, np.full(row_count, step_array, np.int64), masks)


def _stack_batch(space: Space, observations: Any) -> ObservationDict:
    if isinstance(observations, list):
        batch = space.stack(observations)
    else:
        batch = {}
        for part in space.leaves:
            values = functools.reduce(operator.getitem, part.path, observations)
            if part.path and isinstance(values, tuple):  # A tuple of observations would be read transposed.
                raise TypeError(f"part '{part.name}' is a tuple, not an array")
            batch[part.name] = Space((replace(part, path=()),)).stack(values)[""]
    row_counts = {len(values) for values in batch.values()}
    if len(row_counts) > 1 or 0 in row_counts:
        raise ValueError(f"the number of rows is {' and '.join(map(str, sorted(row_counts)))}")
    return batch


def _validate_observations(space: Space, observations: ObservationDict) -> None:
    for part in space.leaves:
        values = observations[part.name]
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InputError("The observation contains NaN or an infinite value.")
        if part.kind == "categorical":
            rows, (low, high) = values.reshape(len(values), -1), part.bounds
            if (is_outside := (rows < low) | (rows > high)).any():
                invalid_row = rows[is_outside.any(-1)][0].tolist()
                raise InputError(
                    f"The observation {invalid_row} is outside its space, {part.bounds_description}."
                )


def _convert_masks(space: Space, parameter: str, masks: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
    if not space.is_discrete:
        raise InputError(f"{parameter} requires a Discrete action space, but the space is {space.layout}.")
    array, expected_shape = parse_action_masks(masks), (*batch_shape, space.count)
    if array.shape != expected_shape:
        raise InputError(f"{parameter} must have shape {expected_shape}, but has shape {array.shape}.")
    return array
