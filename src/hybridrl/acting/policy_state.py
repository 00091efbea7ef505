"""Hold a stateful policy's state for a caller that steps its own environments."""

from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.protocols import (
    PolicyInput,
    PolicyState,
    StatefulPolicy,
    create_policy_state,
    select_actions,
)


class PolicyStateManager:
    """The policy state and step count of each row. A call that would use stale state raises `InputError`."""

    def __init__(self, policy: StatefulPolicy | Any):
        self._policy = policy
        self._was_reset = False
        self._method_name: str | None = None  # The caller of `advance` since the last full reset, if any.
        self._state: PolicyState = {}
        self._steps = np.zeros(0, np.int64)

    def reset(self, rows: Any = None) -> None:
        """Restart `rows` (indices or a boolean mask). None restarts all, and allows another batch size."""
        if rows is None:
            self._was_reset, self._method_name = True, None
            return
        self._validate_was_reset()
        if self._method_name is None:  # Every row is already at its first step.
            return
        is_restarted, selection = np.zeros(len(self._steps), bool), np.asarray(rows)
        try:
            is_restarted[selection if selection.size else []] = True
        except IndexError as error:
            raise InputError(
                f"rows must be indices into the batch of {len(self._steps)} rows, or one boolean for each "
                f"row, but is {rows!r}."
            ) from error
        if selection.dtype != bool and len(np.unique(selection)) < selection.size:
            raise InputError(f"rows={rows!r} repeats an index. If it is a mask, convert it to booleans.")
        self._state = restart_rows(self._policy.create_state(len(self._steps)), self._state, is_restarted)
        self._steps = np.where(is_restarted, 0, self._steps)

    def advance(
        self, policy_input: PolicyInput, rng: np.random.Generator, method_name: str, has_steps: bool
    ) -> np.ndarray:
        """Return the actions for `policy_input`, and advance every row by one step.

        Args:
            policy_input: One row for each episode, in the same order in every call.
            rng: Passed to the policy.
            method_name: The public method that was called. It must not change without a full reset.
            has_steps: Whether the user gave `policy_input.steps`, which must then equal the counted steps.
        """
        self._validate_was_reset()
        row_count, state, steps = len(policy_input.steps), self._state, self._steps
        if self._method_name is None:
            state, steps = create_policy_state(self._policy, row_count), np.zeros(row_count, np.int64)
        elif (method_name, row_count) != (self._method_name, len(steps)):
            raise InputError(
                f"This policy is stateful, and holds the state of {len(steps)} episode(s) from "
                f"{self._method_name}(), but {method_name}() was given {row_count}. Call reset() first."
            )
        if has_steps and len(mismatched_rows := np.flatnonzero(policy_input.steps != steps)):
            row = mismatched_rows[0]
            raise InputError(
                f"This policy is stateful, and its state{f' in row {row}' * (row_count > 1)} is for "
                f"step={steps[row]}, but step={policy_input.steps[row]} was given. Call reset() at the start "
                f"of each episode, and {method_name}() once at each step."
            )
        actions, self._state = select_actions(self._policy, policy_input._replace(steps=steps), state, rng)
        self._steps, self._method_name = steps + 1, method_name
        return actions

    def _validate_was_reset(self) -> None:
        if not self._was_reset:
            raise InputError(
                "This policy is stateful and was never reset. Call reset(), with no arguments, before the "
                "first step, and reset it again at the start of each episode."
            )


def restart_rows(initial_state: PolicyState, state: PolicyState, is_restarted: Any) -> PolicyState:
    """Return `initial_state` in the rows where `is_restarted`, and `state` in the others."""
    return {
        name: np.where(is_restarted.reshape(-1, *[1] * (values.ndim - 1)), initial_state[name], values)
        for name, values in state.items()
    }
