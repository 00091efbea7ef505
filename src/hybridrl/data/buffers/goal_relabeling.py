"""Hindsight relabeling (Andrychowicz et al. 2017): replace a sequence's goal by one that its episode reached.

The goal functions are compared with the stored transitions at every call. The outcome then depends on the
buffers alone, so a resumed run repeats it, and a rare reward that they do not reproduce disables relabeling
as soon as it is stored.
"""

import logging
import math
from dataclasses import dataclass, field, replace

import numpy as np

from hybridrl.core.goals import ACHIEVED_GOAL, DESIRED_GOAL, GoalFunctionError, GoalFunctions
from hybridrl.core.transitions import TransitionTable
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.n_step_batches import (
    BatchTransform,
    NStepBatch,
    SampledBatches,
    find_sequence_rows,
    gather_sequence_rows,
)

_VERIFIED_ROW_COUNT = 32  # Of each group of rows.
_MIN_AGREEMENT = 0.9  # A stored goal is rounded, which can move it across a threshold.
_REWARD_TOLERANCE = 1e-3  # Of the largest absolute reward.


@dataclass(frozen=True)
class GoalRelabeling(BatchTransform):
    """Gives sampled sequences a future achieved goal, with its rewards and terminations, in place.

    `windows.is_relabeled` marks them. Apply it before any transform that changes rewards or observations.

    Args:
        functions: The environment's goal functions. While they contradict stored transitions, no row changes.
        fraction: The probability that a sequence is relabeled.
        max_offset: The goal is drawn uniformly from at most this many next observations.
    """

    functions: GoalFunctions
    fraction: float = 0.3
    max_offset: int = 200
    _warnings: list[str] = field(default_factory=list, init=False, repr=False, compare=False)

    def transform_batch(
        self, batches: SampledBatches, sources: MixedBuffer, rng: np.random.Generator
    ) -> SampledBatches:
        is_relabeled = np.zeros(batches.weights.shape, bool)
        windows = batches.windows._replace(is_relabeled=is_relabeled)
        try:
            terminal_reward = self._verify_functions(sources)
            is_selected = rng.random(is_relabeled.shape) < self.fraction
            for origin, mask in batches.source_masks.items():
                table, indices = sources.sources[origin].table, np.argwhere(mask & is_selected)
                rows, _ = find_sequence_rows(
                    table, batches.row_indices[*indices.T], windows.rewards.shape[-1]
                )
                is_usable = _has_next_observation(table, rows).all(1)
                if is_usable.any():
                    sequences = self._relabel_sequences(
                        table, rows[is_usable], terminal_reward, batches.observed_offsets, rng
                    )
                    _write_sequences(windows, tuple(indices[is_usable].T), sequences)
        except GoalFunctionError as error:
            self._warn_once(f"Goals are not relabeled: {error}.")
        return replace(batches, windows=windows)

    def get_max_reward(self, sources: MixedBuffer) -> float:
        """Include the reward for reaching a goal, so that training starts before the first success."""
        max_reward = super().get_max_reward(sources)
        try:
            self._verify_functions(sources)
            for buffer in sources.get_active_buffers():
                goals = _get_achieved_goals(buffer.table, _select_evenly(buffer.rows()))
                max_reward = max(
                    max_reward, float(np.abs(self.functions.compute_rewards(goals, goals)).max())
                )
        except GoalFunctionError as error:
            self._warn_once(f"Goals are not relabeled: {error}.")
        return max_reward

    def _relabel_sequences(
        self,
        table: TransitionTable,
        rows: np.ndarray,
        terminal_reward: float,
        observed_offsets: tuple[int, ...] | None,
        rng: np.random.Generator,
    ) -> NStepBatch:
        """`rows` has shape (sequences, n). A sequence ends where its new goal terminates the episode."""
        goals = _get_achieved_goals(table, _sample_future_rows(table, rows[:, 0], self.max_offset, rng))
        flat_rows, n_step = rows.ravel(), rows.shape[1]
        achieved, desired = _get_achieved_goals(table, flat_rows), goals.repeat(n_step, axis=0)
        rewards = self.functions.compute_rewards(achieved, desired)
        terminations = self.functions.compute_terminations(achieved, desired) | (rewards >= terminal_reward)
        # A stored termination that the stored goal did not cause, such as a fall, holds for every goal.
        indices = np.flatnonzero(table.terminations[flat_rows])
        stored_rewards, is_explained = self._evaluate_stored_goals(table, flat_rows[indices])
        terminations[indices] |= ~is_explained & (stored_rewards < terminal_reward)

        rewards, terminations = rewards.reshape(rows.shape), terminations.reshape(rows.shape)
        is_last = terminations | (table.next_row_indices[rows] < 0) | (np.arange(n_step) == n_step - 1)
        last_offsets = is_last.argmax(1)[:, None]
        kept = np.arange(len(rows))[:, None], np.minimum(np.arange(n_step), last_offsets)
        sequences = gather_sequence_rows(
            table, rows[kept], np.arange(n_step) < last_offsets, observed_offsets
        )
        return sequences._replace(
            observations=sequences.observations | {DESIRED_GOAL: goals[:, None]},
            rewards=rewards[kept],
            terminations=terminations[kept],
            is_relabeled=np.ones(len(rows), bool),
        )

    def _verify_functions(self, sources: MixedBuffer) -> float:
        """Raise `GoalFunctionError` unless the functions reproduce the stored transitions.

        Returns:
            The reward at which a goal terminates an episode although `compute_terminations` is false, or inf.
        """
        terminal_reward = math.inf
        for origin in sources.get_ratios():
            table, rows = sources.sources[origin].table, sources.sources[origin].rows()
            stored = table.rewards[rows]
            low, high = stored.min(), stored.max()
            for group in (rows, rows[stored == low], rows[stored == high]):  # The extremes may be rare.
                sample = _select_evenly(group)
                sample = sample[_has_next_observation(table, sample)]
                rewards, terminations = self._evaluate_stored_goals(table, sample)
                is_equal = np.abs(rewards - table.rewards[sample]) <= _REWARD_TOLERANCE * max(-low, high)
                _validate_agreement(is_equal, "compute_reward", origin)
                _validate_agreement(terminations <= table.terminations[sample], "compute_terminated", origin)
            # The last group has the highest reward. If that always terminates, then reaching the goal does.
            if (
                low < high
                and len(sample)
                and (table.terminations[sample] & ~terminations).mean() >= _MIN_AGREEMENT
            ):
                if ((low < stored) & (stored < high)).any():
                    raise GoalFunctionError(
                        f"{origin} episodes terminate at the highest reward, {high:g}, but no "
                        "compute_terminated method says so"
                    )
                terminal_reward = float(low + high) / 2
        return terminal_reward

    def _evaluate_stored_goals(
        self, table: TransitionTable, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Use the desired goal before each transition, since a task may draw a new one after a success."""
        goals = (
            _get_achieved_goals(table, rows),
            table.observations[DESIRED_GOAL][table.observation_indices[rows]],
        )
        return self.functions.compute_rewards(*goals), self.functions.compute_terminations(*goals)

    def _warn_once(self, message: str) -> None:
        if not self._warnings:
            self._warnings.append(message)
            logging.getLogger("hybridrl").warning(message)


def _validate_agreement(is_equal: np.ndarray, method_name: str, origin: str) -> None:
    if is_equal.sum() < _MIN_AGREEMENT * len(is_equal):
        raise GoalFunctionError(
            f"{method_name} contradicts {(~is_equal).sum()} of {len(is_equal)} compared {origin} transitions"
        )


def _select_evenly(rows: np.ndarray) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), _VERIFIED_ROW_COUNT)).astype(int)]


def _has_next_observation(table: TransitionTable, rows: np.ndarray) -> np.ndarray:
    """A terminal transition that was logged without a next observation repeats its own."""
    return table.next_observation_indices[rows] != table.observation_indices[rows]


def _get_achieved_goals(table: TransitionTable, rows: np.ndarray) -> np.ndarray:
    return table.observations[ACHIEVED_GOAL][table.next_observation_indices[rows]]


def _sample_future_rows(
    table: TransitionTable, rows: np.ndarray, max_offset: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw uniformly from each of `rows` and its successors, of which `max_offset - 1` at most."""
    path = [rows]
    while len(path) < max_offset:
        next_rows = table.next_row_indices[rows]
        rows = np.where(rows >= 0, next_rows, -1)
        if rows.max() < 0:
            break
        path.append(rows)
    paths = np.array(path)
    return paths[rng.integers((paths >= 0).sum(0)), np.arange(len(rows))]


def _write_sequences(windows: NStepBatch, index: tuple[np.ndarray, ...], sequences: NStepBatch) -> None:
    for name, values in sequences.observations.items():
        windows.observations[name][index] = values[:]
    for name in NStepBatch._fields[1:]:
        if (
            column := getattr(sequences, name)
        ) is not None:  # Without masks, every action is allowed already.
            getattr(windows, name)[index] = column
