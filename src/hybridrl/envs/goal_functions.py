"""Adapt an environment's `compute_reward` and `compute_terminated` to batches of goals."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from hybridrl.core.credentials import redact
from hybridrl.core.errors import describe_error
from hybridrl.core.goals import ACHIEVED_GOAL, DESIRED_GOAL, GoalFunctionError, GoalFunctions
from hybridrl.core.spaces import Space

_COMPARED_ROW_COUNT = 8


def find_goal_functions(env: gymnasium.Env, observation_space: Space) -> GoalFunctions | None:
    """Return None unless `env` has `compute_reward`, and observes two goals of one shape."""
    shapes = {leaf.name: leaf.shape for leaf in observation_space.leaves}
    if ACHIEVED_GOAL not in shapes or shapes[ACHIEVED_GOAL] != shapes.get(DESIRED_GOAL):
        return None
    if not env.has_wrapper_attr("compute_reward"):
        return None
    compute_rewards = functools.partial(_evaluate_method, env, "compute_reward", np.float32)
    if not env.has_wrapper_attr("compute_terminated"):
        return GoalFunctions(compute_rewards, lambda achieved, _: np.zeros(len(achieved), bool))
    return GoalFunctions(
        compute_rewards, functools.partial(_evaluate_method, env, "compute_terminated", bool)
    )


def _evaluate_method(
    env: gymnasium.Env, name: str, dtype: Any, achieved: np.ndarray, desired: np.ndarray
) -> np.ndarray:
    method = env.get_wrapper_attr(name)
    # The instance may be in an episode, so attributes that the method assigns are restored.
    owners = env.unwrapped, getattr(method, "__self__", env)
    saved = [(vars(owner), vars(owner).copy()) for owner in owners if hasattr(owner, "__dict__")]
    try:
        return _evaluate_batch(method, dtype, achieved, desired)
    except Exception as error:
        raise GoalFunctionError(
            f"{name} with an empty info raised {redact(describe_error(error))}"
        ) from error
    finally:
        for attributes, values in saved:
            attributes.update(values)


def _evaluate_batch(
    method: Callable[..., Any], dtype: Any, achieved: np.ndarray, desired: np.ndarray
) -> np.ndarray:
    """Make one call if `method` is vectorized, and else one for each row. It gets copies of the goals."""
    row_count = len(achieved)

    def evaluate_rows(rows: np.ndarray) -> np.ndarray:
        values = [method(*goals, {}) for goals in zip(achieved[rows], desired[rows], strict=True)]
        return np.array(values, dtype).reshape(len(rows))

    if row_count > _COMPARED_ROW_COUNT:
        rows = np.linspace(0, row_count - 1, _COMPARED_ROW_COUNT).astype(int)
        with contextlib.suppress(Exception):  # A method for single goals may fail on a batch in any way.
            values = np.asarray(method(achieved.copy(), desired.copy(), np.full(row_count, {})), dtype)
            if values.shape == (row_count,) and np.allclose(values[rows], evaluate_rows(rows)):
                return values
    return evaluate_rows(np.arange(row_count))
