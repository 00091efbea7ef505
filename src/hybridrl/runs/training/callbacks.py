"""Callbacks, through which a program observes a run and may stop it."""

from collections.abc import Callable, Mapping
from typing import Any

from hybridrl.runs.storage.saved_policy import SavedPolicy

OnCheck = Callable[[dict[str, Any], SavedPolicy], Mapping[str, float] | None]


class StopTraining(Exception):
    """Raise it in a callback to end training. The run still selects, evaluates and saves its policy."""


class Callback:
    """The base class of the `callbacks` of `train`, `resume`, `retrain` and `Agent`. Override any method."""

    def on_iteration(self, online_steps: int) -> None:
        """Called after each iteration of collection and updates.

        Args:
            online_steps: The online steps so far.
        """

    def on_check(self, metrics: dict[str, Any], policy: SavedPolicy) -> Mapping[str, float] | None:
        """Called with each row of metrics before it is recorded. It may return more numbers to record.

        Args:
            metrics: A copy of the row.
            policy: The current policy.
        """
        return None


class FunctionCallback(Callback):
    """The callback of the `on_check` argument."""

    def __init__(self, function: OnCheck):
        self._function = function

    def on_check(self, metrics: dict[str, Any], policy: SavedPolicy) -> Mapping[str, float] | None:
        return self._function(metrics, policy)
