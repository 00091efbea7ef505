"""On-policy data: the latest iteration's rollout, its returns, and its mixture with the offline dataset."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from hybridrl.core.protocols import PolicyInput
from hybridrl.core.transitions import Transitions, TransitionTable
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.transition_buffers import Buffer, OfflineBuffer, ReplayBuffer

StateValueFunction = Callable[[PolicyInput], np.ndarray]  # The policy's state-value function.


def compute_next_values(rows: Transitions, values: StateValueFunction) -> np.ndarray:
    """Return V(s′) from `values` for each of `rows`: 0 at a termination, but not at a truncation."""
    next_values, is_nonterminal = np.zeros(len(rows)), ~rows.terminations
    if is_nonterminal.any():
        steps = np.zeros(len(rows), int) if rows.steps is None else rows.steps + 1
        next_input = PolicyInput(rows.next_observations, steps, rows.next_action_masks)
        next_values[is_nonterminal] = values(next_input.take(is_nonterminal))
    return next_values


def apply_bellman_backup(rows: Transitions, values: StateValueFunction, discount: float) -> Transitions:
    """Return `rows` with the rewards r + `discount` · V(s′), where `values` is V."""
    return replace(rows, rewards=rows.rewards + discount * compute_next_values(rows, values))


def compute_discounted_sums(terms: np.ndarray, factor: float, next_row_indices: np.ndarray) -> np.ndarray:
    """Return y = term + factor · y′, where y′ is the successor's y, in log n pointer-jumping passes.

    Args:
        terms: One term for each row.
        factor: The discount for each step.
        next_row_indices: Each row's successor, or −1 for none.
    """
    sums, links = np.append(terms, 0.0), np.append(next_row_indices, -1)
    while (links >= 0).any():
        sums, factor, links = sums + factor * sums[links], factor * factor, links[links]
    return sums[:-1]


def compute_lambda_returns(
    table: TransitionTable, rows: np.ndarray, values: StateValueFunction, discount: float, trace: float
) -> np.ndarray:
    """Return y = r + γ((1 − λ) V(s′) + λ y′). If a successor is not among `rows`, y′ is V(s′).

    Args:
        table: The transitions.
        rows: Ascending indices into `table`.
        values: V.
        discount: γ.
        trace: λ.
    """
    transitions = table.take(rows)
    positions = np.searchsorted(rows[:-1], table.next_row_indices[rows])
    is_linked = rows[positions] == table.next_row_indices[rows]
    terms = transitions.rewards + discount * (1 - trace * is_linked) * compute_next_values(
        transitions, values
    )
    return compute_discounted_sums(terms, discount * trace, np.where(is_linked, positions, -1))


class Rollout(NamedTuple):
    """The transitions of one iteration, ordered by episode and step."""

    rows: Transitions
    next_row_indices: np.ndarray  # Among these rows, or -1.

    @classmethod
    def since(cls, insert_count: int, replay: ReplayBuffer) -> Self:
        """Return the transitions that `replay` still holds and that were added after `insert_count`."""
        table, rows = replay.table, replay.get_rows_since(insert_count)
        assert table.steps is not None and table.episode_ids is not None
        rows = rows[np.lexsort((table.steps[rows], table.episode_ids[rows]))]
        return cls(table.take(rows), np.where(table.next_row_indices[rows] < 0, -1, np.arange(len(rows)) + 1))

    def join_episodes(self) -> Rollout:
        """Return a non-episodic rollout, in which each episode's end leads to a later episode's start."""
        rows, next_row_indices = self.rows, self.next_row_indices.copy()
        ends, starts = np.flatnonzero(rows.terminations | rows.truncations), np.flatnonzero(rows.steps == 0)
        # Initial states are identically distributed, so any later, unused start is valid.
        end_indices = np.arange(len(ends))
        start_indices = end_indices + np.maximum.accumulate(
            np.searchsorted(starts, ends, "right") - end_indices
        )
        next_row_indices[ends] = np.append(starts, -1)[np.minimum(start_indices, len(starts))]
        return Rollout(replace(rows, terminations=np.zeros(len(rows), bool)), next_row_indices)

    def compute_td_errors(self, values: np.ndarray, last_values: np.ndarray, discount: float) -> np.ndarray:
        """Return δ = r + γ V(s′) − V(s). `last_values` has V(s′) for the rows that have no successor here."""
        next_values = np.where(self.next_row_indices < 0, last_values, values[self.next_row_indices])
        return self.rows.rewards + discount * next_values * ~self.rows.terminations - values


@dataclass(frozen=True)
class OnPolicyMixedBuffer(MixedBuffer):
    """Online transitions are terminal, with λ-returns as rewards, so one regression fits both buffers."""

    rollout: OfflineBuffer

    @classmethod
    def since(
        cls,
        insert_count: int,
        mixture: MixedBuffer,
        values: StateValueFunction,
        discount: float,
        trace: float,
    ) -> Self:
        """Mix in the transitions added after `insert_count`. The other arguments define λ-returns."""
        table, rows = mixture.replay.table, mixture.replay.get_rows_since(insert_count)
        column_names = ("observation_indices", "next_observation_indices", "actions", "steps", "episode_ids")
        rollout = replace(
            table,
            **{name: getattr(table, name)[rows] for name in column_names},
            rewards=compute_lambda_returns(table, rows, values, discount, trace),
            terminations=np.ones(len(rows), bool),
            truncations=np.zeros(len(rows), bool),
            next_row_indices=np.full(len(rows), -1),
        )
        return cls(mixture.log, mixture.replay, mixture.schedule, OfflineBuffer(rollout))

    @property
    def sources(self) -> dict[str, Buffer]:
        return super().sources | {"online": self.rollout}

    def get_ratios_at_step(self, step: int | None) -> dict[str, float]:
        """Return the ratios among the buffers that have transitions at `step`, or for None at any step."""
        if step is None:
            return self.get_ratios()
        return self._compute_ratios(
            [name for name, buffer in self.sources.items() if len(buffer.get_rows_at_step(step))]
        )

    def draw(self, count: int, step: int | None, rng: np.random.Generator) -> dict[str, Transitions]:
        """Return exactly `count` random transitions by origin, from `step` or for None from any step."""
        ratios = self.get_ratios_at_step(step)
        counts = rng.multinomial(count, list(ratios.values())).tolist()
        return self._sample_by_origin(dict(zip(ratios, counts, strict=True)), step, rng)
