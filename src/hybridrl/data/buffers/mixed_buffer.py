"""The mixture of the offline dataset and the replay buffer, and the offline ratio that weights them."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.transition_buffers import Buffer, OfflineBuffer, ReplayBuffer


@dataclass(frozen=True)
class OfflineRatioSchedule:
    """The offline dataset's fraction of the training data, as a function of the online step.

    Args:
        start: The initial ratio.
        end: The final ratio, or None for a constant one.
        steps: The number of online steps over which the ratio changes linearly.
        pooled: Whether a ratio strictly between 0 and 1 is replaced by that of a single combined buffer.
    """

    start: float
    end: float | None = None
    steps: int = 1
    pooled: bool = False

    def at(self, step: int) -> float:
        if self.end is None:
            return self.start
        return self.start + (self.end - self.start) * min(1.0, step / self.steps)


class WeightedRows(NamedTuple):
    """One buffer's transitions in a weighted least-squares fit."""

    origin: str  # "offline" or "online"
    transitions: Transitions
    weight: float  # Of each row. The weights of all rows of a fit sum to 1.


@dataclass(frozen=True)
class MixedBuffer:
    """A learner's `sources`. A buffer with ratio 0 is never read, and an empty one has ratio 0.

    Args:
        log: The offline dataset, if there is one.
        replay: The replay buffer of online transitions.
        schedule: The offline ratio.
    """

    log: OfflineBuffer | None
    replay: ReplayBuffer
    schedule: OfflineRatioSchedule

    @property
    def sources(self) -> dict[str, Buffer]:
        """The buffers by origin: "offline" and "online"."""
        return {"online": self.replay} if self.log is None else {"offline": self.log, "online": self.replay}

    def get_ratios(self) -> dict[str, float]:
        """Return the current nonzero ratios by origin. It is empty if there is no training data yet."""
        return self._compute_ratios([origin for origin, buffer in self.sources.items() if len(buffer)])

    def as_pooled(self) -> Self:
        """Return a view that samples like one buffer, in proportion to the rows' priorities."""
        return replace(self, schedule=replace(self.schedule, pooled=True))

    def without_priorities(self) -> Self:
        """Return a view that samples each buffer uniformly. It is valid until the replay buffer changes."""

        def create_view(buffer: Any) -> Any:
            view = copy.copy(buffer)
            view.priorities = None
            return view

        return replace(
            self, log=None if self.log is None else create_view(self.log), replay=create_view(self.replay)
        )

    def get_active_buffers(self) -> list[Buffer]:
        return [self.sources[origin] for origin in self.get_ratios()]

    def get_offline_actions(self) -> np.ndarray | None:
        """Return None if there is no offline dataset, or its ratio is 0."""
        return self.sources["offline"].table.actions if "offline" in self.get_ratios() else None

    def get_max_reward(self) -> float:
        """Return the largest absolute reward in the buffers in use."""
        rewards = [buffer.table.rewards for buffer in self.get_active_buffers()]
        return max((float(max(column.max(), -column.min())) for column in rewards), default=0.0)

    def sample(self, count: int, rng: np.random.Generator) -> Transitions:
        """Return random transitions, from each buffer in proportion to its ratio.

        Args:
            count: The number of transitions. Each buffer's part is rounded up.
            rng: The source of randomness.
        """
        counts = {origin: math.ceil(ratio * count) for origin, ratio in self.get_ratios().items()}
        return Transitions.concatenate(list(self._sample_by_origin(counts, None, rng).values()))

    def sample_offline_mask(self, batch_count: int, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        """Return which rows of each minibatch are offline. Stochastic rounding keeps the mean ratio exact."""
        counts = np.floor(self.get_ratios().get("offline", 0.0) * batch_size + rng.random(batch_count))
        return np.arange(batch_size) < counts[:, None]

    def require_steps(self, alternative: str) -> None:
        """Raise `InputError`, suggesting `alternative`, if the offline transitions have no step indices."""
        if "offline" in self.get_ratios() and self.sources["offline"].table.steps is None:
            raise InputError(
                "This learner fits one function for each step of an episode, and the offline dataset "
                "does not say at which step its rows were taken. "
                f"Add episodes or a 'steps' array, or use {alternative}."
            )

    def at_step(self, step: int | None) -> list[WeightedRows]:
        """Return all transitions at one step, weighted so that each buffer has its ratio whatever its size.

        Args:
            step: The index of the step in an episode, from 0, or None for all steps.
        """
        rows = {
            origin: buffer.rows() if step is None else buffer.get_rows_at_step(step)
            for origin, buffer in self.sources.items()
        }
        ratios = self._compute_ratios([origin for origin in rows if len(rows[origin])])
        return [
            WeightedRows(origin, self.sources[origin].table.take(rows[origin]), ratio / len(rows[origin]))
            for origin, ratio in ratios.items()
        ]

    def _sample_by_origin(
        self, counts: Mapping[str, int], step: int | None, rng: np.random.Generator
    ) -> dict[str, Transitions]:
        def sample(buffer: Buffer, count: int) -> Transitions:
            rows = (
                buffer.sample_indices(count, rng)
                if step is None
                else rng.choice(buffer.get_rows_at_step(step), count)
            )
            return buffer.table.take(rows)

        return {origin: sample(self.sources[origin], count) for origin, count in counts.items() if count}

    def _compute_ratios(self, origins: list[str]) -> dict[str, float]:
        offline_ratio = 0.0 if self.log is None else self.schedule.at(self.replay.insert_count)
        scheduled = {"offline": offline_ratio, "online": 1 - offline_ratio}
        masses = {origin: scheduled[origin] for origin in origins if scheduled[origin] > 0}
        if self.schedule.pooled:
            masses = {origin: _get_total_priority(self.sources[origin]) for origin in masses}
        return {origin: mass / sum(masses.values()) for origin, mass in masses.items()}


def _get_total_priority(buffer: Buffer) -> float:
    return len(buffer) if buffer.priorities is None else buffer.priorities.total
