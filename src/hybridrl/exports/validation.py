"""Compare an exported model with its source policy on randomly sampled observations."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime

from hybridrl.acting.policies import GreedyPolicy
from hybridrl.acting.policy_state import restart_rows
from hybridrl.core.errors import RunError
from hybridrl.core.protocols import PolicyInput, select_actions
from hybridrl.core.spaces import UNBOUNDED_THRESHOLD, EnvSpaces, Space, SpaceLeaf
from hybridrl.exports.onnx_policy import get_horizon, get_input_name
from hybridrl.runs.storage.saved_policy import SavedPolicy

_MIN_ROW_COUNT, _BATCH_SIZE = 256, 16
_STATEFUL_STEP_COUNT = 64
_TOLERANCE = 1e-4  # Relative to an action's range, or to the largest value. The order of summation differs.
_MAX_MISMATCH_FRACTION = 0.01  # Rounding can also change an argmax or an integer that is near a boundary.


def validate_model(serialized_model: bytes, policy: SavedPolicy) -> None:
    """Raise `RunError` unless ONNX Runtime reproduces the outputs of `policy` with `serialized_model`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    compare = _compare_stateful if policy.is_stateful else _compare_stateless
    try:
        session = onnxruntime.InferenceSession(serialized_model, options, providers=["CPUExecutionProvider"])
        is_match = np.concatenate(list(compare(session, policy, np.random.default_rng(0))))
    except Exception as error:  # The exception classes of ONNX Runtime have no other common base.
        raise RunError(
            f"The exported model could not be validated, so nothing was written: {error}"
        ) from error
    if (mismatch_count := np.count_nonzero(~is_match)) > _MAX_MISMATCH_FRACTION * len(is_match):
        raise RunError(
            f"ONNX Runtime and the library gave different actions{' or states' * policy.is_stateful} for "
            f"{mismatch_count} of {len(is_match)} observations, so nothing was written."
        )


def sample_values(part: SpaceLeaf, row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample uniformly within the bounds of `part`, and across four orders of magnitude where it has none."""
    (low, high), shape = part.bounds, (row_count, part.size)
    is_bounded = (low > -UNBOUNDED_THRESHOLD) & (high < UNBOUNDED_THRESHOLD)
    is_integer = np.dtype(part.dtype).kind != "f"
    values = rng.uniform(np.where(is_bounded, low, 0), np.where(is_bounded, high + is_integer, 1), shape)
    if not is_bounded.all():
        unbounded_values = rng.normal(size=shape) * 10 ** rng.uniform(-2, 2, (row_count, 1))
        values = np.where(is_bounded, values, unbounded_values)
    values = (np.floor(values) if is_integer else values).clip(low, high)
    return values.astype(part.dtype).reshape(row_count, *part.shape)


def _sample_inputs(
    spaces: EnvSpaces, steps: np.ndarray, use_masks: bool, rng: np.random.Generator
) -> tuple[PolicyInput, dict[str, np.ndarray]]:
    """Return the same random batch as a `PolicyInput` and as the model's observation and mask inputs."""
    observations = {part.name: sample_values(part, len(steps), rng) for part in spaces.observation.leaves}
    inputs = {get_input_name(part): observations[part.name] for part in spaces.observation.leaves}
    if use_masks and spaces.action.is_discrete:
        inputs["mask"] = rng.random((len(steps), spaces.action.count)) < 0.5
    return PolicyInput(observations, steps, inputs.get("mask")), inputs


def _compare_stateless(session: Any, policy: SavedPolicy, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield whether each row matches, at every step of the horizon and at steps beyond it."""
    model, space, horizon = policy.model, policy.spaces.action, get_horizon(policy)
    all_steps = np.sort(np.arange(max(_MIN_ROW_COUNT, 4 * horizon)) % (horizon + 1))
    # Late steps expose a policy that depends on the step but declares no horizon.
    all_steps += (all_steps == horizon) * (10 ** rng.uniform(0, 4, len(all_steps)) - 1).astype(np.int64)
    for batch_index, steps in enumerate(np.array_split(all_steps, len(all_steps) // _BATCH_SIZE)):
        policy_input, inputs = _sample_inputs(policy.spaces, steps, batch_index % 2 == 1, rng)
        (actions,) = session.run(None, inputs | ({"step": steps} if horizon > 1 else {}))
        if isinstance(model, GreedyPolicy):  # Any of several tied actions is correct.
            values = model.values(policy_input)
            chosen_values = values[np.arange(len(steps)), space.index_of(actions)]
            regrets = model.compute_best_values(policy_input) - chosen_values
            yield np.abs(regrets) <= _TOLERANCE * np.abs(values).max(-1)
        else:
            yield _match_actions(space, actions, model.choose(policy_input, rng))


def _compare_stateful(session: Any, policy: SavedPolicy, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield whether each row's action and next state match, over episodes of different lengths.

    The model receives the library's state at every step, so rounding errors do not accumulate.
    """
    model: Any = policy.model
    state = initial_state = model.create_state(_BATCH_SIZE)
    episode_lengths = np.linspace(2, _STATEFUL_STEP_COUNT, _BATCH_SIZE).astype(np.int64)
    for step_index in range(_STATEFUL_STEP_COUNT):
        steps = step_index % episode_lengths
        policy_input, inputs = _sample_inputs(policy.spaces, steps, step_index % 2 == 1, rng)
        inputs |= {f"state.{name}": values for name, values in state.items()}
        actions, *state_outputs = session.run(None, inputs | {"step": steps})
        state = restart_rows(initial_state, state, steps == 0)
        expected_actions, state = select_actions(model, policy_input, state, rng)
        is_match = _match_actions(policy.spaces.action, actions, expected_actions)
        for name, values in zip(initial_state, state_outputs, strict=True):
            is_match &= _match_rows(values, state[name], np.inf)
        yield is_match


def _match_actions(space: Space, actions: np.ndarray, expected: np.ndarray) -> np.ndarray:
    low, high = space.leaves[0].bounds
    return _match_rows(actions, expected, high - low)


def _match_rows(actual: np.ndarray, expected: np.ndarray, value_range: Any) -> np.ndarray:
    """Return whether each row is close, relative to `value_range`, or to the row's magnitude if unbounded."""
    tolerance = max(_TOLERANCE, np.finfo(actual.dtype).eps) if actual.dtype.kind == "f" else _TOLERANCE
    actual, expected = (np.asarray(values, float).reshape(len(values), -1) for values in (actual, expected))
    magnitude = np.abs(expected).max(-1, keepdims=True, initial=1, where=np.isfinite(expected))
    scale = np.where(value_range < UNBOUNDED_THRESHOLD, value_range, magnitude)
    return np.isclose(actual, expected, rtol=0, atol=tolerance * scale).all(-1)
