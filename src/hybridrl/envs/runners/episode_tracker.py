"""The return, length, success and cost of each episode that a runner completes."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from hybridrl.core.errors import SimulatorError

SUCCESS_KEYS = ("is_success", "success")
COST_KEY = "cost"
_COLUMN_COUNT = 5
_RETURN, _LENGTH, _SUCCESS, _COST, _VIOLATIONS = range(_COLUMN_COUNT)
_INITIAL_TOTALS = (0.0, 0.0, math.nan, math.nan, 0.0)  # NaN until `info` reports a value.


@dataclass(frozen=True)
class EpisodeResults:
    """One row of totals for each completed episode, in the order in which the episodes started."""

    totals: np.ndarray = field(default_factory=lambda: np.zeros((0, _COLUMN_COUNT)))

    @classmethod
    def from_returns(cls, returns: Sequence[float]) -> Self:
        """Return episodes of unknown length, with no success or cost."""
        totals = np.tile(_INITIAL_TOTALS, (len(returns), 1))
        totals[:, _RETURN] = returns
        return cls(totals)

    def __len__(self) -> int:
        return len(self.totals)

    def __add__(self, other: EpisodeResults) -> EpisodeResults:
        return EpisodeResults(np.concatenate([self.totals, other.totals]))

    @property
    def returns(self) -> np.ndarray:
        return self.totals[:, _RETURN]

    @property
    def mean_return(self) -> float:
        return math.fsum(self.returns) / len(self)

    @property
    def lengths(self) -> np.ndarray:
        return self.totals[:, _LENGTH]

    @property
    def step_count(self) -> int:
        return int(self.lengths.sum())

    def get_metrics(self) -> dict[str, np.ndarray]:
        """Return each episode's `return`, and its `success`, `cost` and `violation` if any reported them.

        `violation` is the fraction of the episode's steps with a positive cost. A missing report counts as 0.
        """
        metrics = {"return": self.returns}
        for name, column in (("success", _SUCCESS), ("cost", _COST)):
            if not np.isnan(self.totals[:, column]).all():
                metrics[name] = np.nan_to_num(self.totals[:, column])
        if "cost" in metrics:
            metrics["violation"] = self.totals[:, _VIOLATIONS] / self.lengths
        return metrics


class EpisodeTracker:
    """Accumulates the totals of the episode in each environment instance."""

    def __init__(self) -> None:
        self.totals = np.zeros((0, _COLUMN_COUNT))
        self._completed: list[tuple[np.ndarray, np.ndarray]] = []

    def resize(self, env_count: int) -> None:
        """Discard the episodes in progress. NaN marks an episode whose start was not observed."""
        self.totals = np.full((env_count, _COLUMN_COUNT), np.nan)

    def start(self, env_indices: np.ndarray) -> None:
        self.totals[env_indices] = _INITIAL_TOTALS

    def add_step(
        self, env_indices: np.ndarray, rewards: np.ndarray, infos: Sequence[Mapping[str, Any]]
    ) -> None:
        """Add one step. An episode's success is the last one reported, and its cost is the sum."""
        self.totals[env_indices, _RETURN] += rewards
        if not any(infos):
            return
        for env_index, info in zip(env_indices.tolist(), infos, strict=True):
            if (success := _read_scalar(info, SUCCESS_KEYS)) is not None:
                self.totals[env_index, _SUCCESS] = success > 0
            if (cost := _read_scalar(info, (COST_KEY,))) is not None:
                totals = self.totals[env_index]
                totals[_COST] = cost if math.isnan(totals[_COST]) else totals[_COST] + cost
                totals[_VIOLATIONS] += cost > 0

    def complete(self, env_indices: np.ndarray, episode_ids: np.ndarray, lengths: np.ndarray) -> None:
        self.totals[env_indices, _LENGTH] = lengths
        self._completed.append((episode_ids, self.totals[env_indices]))

    def pop_results(self) -> EpisodeResults:
        """Return the episodes that were completed since the previous call."""
        if not self._completed:
            return EpisodeResults()
        episode_ids, totals = map(np.concatenate, zip(*self._completed, strict=True))
        self._completed = []
        totals = totals[np.argsort(episode_ids)]
        return EpisodeResults(totals[~np.isnan(totals[:, _RETURN])])


def _read_scalar(info: Mapping[str, Any], keys: Sequence[str]) -> float | None:
    """Return the first of `keys` whose value is one number. Any other value has another meaning."""
    for key in keys:
        if key in info and (value := np.asarray(info[key], object)).size == 1:
            with contextlib.suppress(TypeError):
                if not math.isfinite(number := value.item()):
                    raise SimulatorError(f'The environment returned info["{key}"]={float(number)}.')
                return float(number)
    return None
