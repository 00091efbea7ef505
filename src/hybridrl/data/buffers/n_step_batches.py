"""Sample minibatches of n-step sequences from the offline dataset and the replay buffer, many at a time."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from hybridrl.core.action_masks import fill_missing_masks
from hybridrl.core.spaces import ObservationDict, take_rows
from hybridrl.core.transitions import ObservationStore, TransitionTable
from hybridrl.data.arrays.allocation import RowView, allocate_aligned, iter_blocks
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.transition_buffers import Buffer

_LARGE_ROW_BYTES = 1024  # Scattering saves a copy, but has more overhead for each row.
_BLOCK_BYTES = 2**19  # Small enough to stay in the CPU cache between gathering and scattering.


class NStepBatch(NamedTuple):
    """Sequences of up to n consecutive transitions of one episode. A shorter one repeats its last."""

    observations: ObservationDict  # (..., n + 1, *shape)
    masks: np.ndarray | None  # (..., n + 1, actions)
    actions: np.ndarray  # (..., n, *shape)
    rewards: np.ndarray  # (..., n)
    terminations: np.ndarray  # (..., n)
    continues: np.ndarray  # (..., n): whether the sequence continues after this transition
    is_relabeled: np.ndarray | None = None  # (...): whether its goal was replaced. None without relabeling.

    def get_masks(self, index: Any) -> np.ndarray | None:
        return None if self.masks is None else self.masks[index]


@dataclass(frozen=True)
class SampledBatches:
    """A stack of minibatches. Every array starts with the axes (minibatch, row).

    Args:
        windows: The sequences.
        weights: Importance weights. Those of each buffer average 1, which preserves the offline ratio.
        source_masks: For "offline" and "online", if sampled, which rows come from that buffer.
        row_indices: The index of each sequence's first transition in its buffer's table.
        observed_offsets: As for `gather_sequences`.
    """

    windows: NStepBatch
    weights: np.ndarray
    source_masks: dict[str, np.ndarray]
    row_indices: np.ndarray
    observed_offsets: tuple[int, ...] | None = None

    def replace_rewards(self, rewards: np.ndarray) -> Self:
        return replace(self, windows=self.windows._replace(rewards=rewards))

    def update_priorities(self, sources: MixedBuffer, errors: np.ndarray, offline_bonus: float = 0.0) -> None:
        for origin, mask in self.source_masks.items():
            if (priorities := sources.sources[origin].priorities) is not None:
                bonus = offline_bonus if origin == "offline" else 0.0
                priorities.update(self.row_indices[mask], np.abs(errors[mask]) + bonus)


class BatchTransform:
    """The hook between sampling and the loss, for relabeling rewards or goals. This one changes nothing."""

    def transform_batch(
        self, batches: SampledBatches, sources: MixedBuffer, rng: np.random.Generator
    ) -> SampledBatches:
        """Return the minibatches to train on. The normalizers are fitted to transformed batches too.

        Args:
            batches: The sampled minibatches, as NumPy arrays, which may be changed in place.
            sources: The buffers that `batches.row_indices` index, which must not be changed.
            rng: The only source of randomness.
        """
        return batches

    def get_max_reward(self, sources: MixedBuffer) -> float:
        """Return the largest absolute reward after the transform. Training waits until it is above 0.

        Args:
            sources: The buffers that are sampled.
        """
        return sources.get_max_reward()


@dataclass(frozen=True)
class ChainedTransform(BatchTransform):
    """Applies `transforms` in order."""

    transforms: tuple[BatchTransform, ...]

    def transform_batch(
        self, batches: SampledBatches, sources: MixedBuffer, rng: np.random.Generator
    ) -> SampledBatches:
        for transform in self.transforms:
            batches = transform.transform_batch(batches, sources, rng)
        return batches

    def get_max_reward(self, sources: MixedBuffer) -> float:
        for transform in self.transforms:
            max_reward = transform.get_max_reward(sources)
            sources = _TransformedSources(sources.log, sources.replay, sources.schedule, max_reward)
        return sources.get_max_reward()


@dataclass(frozen=True)
class _TransformedSources(MixedBuffer):
    """The buffers, with the largest reward after the earlier transforms of a chain."""

    max_reward: float

    def get_max_reward(self) -> float:
        return self.max_reward


def sample_batches(
    sources: MixedBuffer,
    shape: tuple[int, int],
    n_step: int,
    rng: np.random.Generator,
    importance_exponent: float = 1.0,
    observed_offsets: Sequence[int] | None = None,
) -> SampledBatches:
    """Sample minibatches that each have the current offline ratio.

    Args:
        sources: The offline dataset and the replay buffer.
        shape: The number of minibatches, and of rows in each.
        n_step: The maximum number of transitions in a sequence.
        rng: The source of randomness.
        importance_exponent: The exponent β of the importance weights, for a buffer with priorities.
        observed_offsets: As for `gather_sequences`.
    """
    is_offline = sources.sample_offline_mask(*shape, rng)
    source_masks = {
        origin: mask for origin, mask in [("offline", is_offline), ("online", ~is_offline)] if mask.any()
    }
    row_indices, weights, sequences = [], [], []
    for origin, mask in source_masks.items():
        buffer = sources.sources[origin]
        rows, row_weights = _sample_rows(buffer, int(mask.sum()), importance_exponent, rng)
        row_indices.append(rows)
        weights.append(row_weights)
        sequences.append(gather_sequences(buffer.table, rows, n_step, observed_offsets))
    pooled_mean = np.concatenate(weights).mean() if sources.schedule.pooled else None
    weights = [(group / (pooled_mean or group.mean())).astype(np.float32) for group in weights]
    # Offline rows are concatenated before online rows. `order` maps each output position to one of them.
    order = np.empty(shape, np.int64)
    order[is_offline], order[~is_offline] = np.split(np.arange(order.size), [is_offline.sum()])

    def merge(arrays: Any) -> Any:
        if arrays[0][:1].nbytes >= _LARGE_ROW_BYTES:
            return _scatter(arrays, source_masks.values(), shape)
        if len(arrays) == 1:
            return arrays[0][:].reshape(*shape, *arrays[0].shape[1:])
        return np.concatenate([array[:] for array in arrays]).take(order, axis=0)

    observations, _, *columns, _ = zip(*sequences, strict=True)
    action_masks = fill_missing_masks([batch.masks for batch in sequences], map(len, row_indices))
    windows = NStepBatch(
        {name: merge([parts[name] for parts in observations]) for name in observations[0]},
        merge(action_masks) if action_masks else None,
        *map(merge, columns),
    )
    offsets = None if observed_offsets is None else tuple(observed_offsets)
    return SampledBatches(windows, merge(weights), source_masks, merge(row_indices), offsets)


def find_sequence_rows(
    table: TransitionTable, rows: np.ndarray, n_step: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices of the sequences that start at `rows`, and their `continues` flags.

    Args:
        table: The transitions.
        rows: The index of each sequence's first transition.
        n_step: The length of the second axis of both results.
    """
    sequence_rows = np.empty((len(rows), n_step), np.int64)
    continues = np.zeros((len(rows), n_step), bool)
    sequence_rows[:, 0] = rows
    for offset in range(n_step - 1):
        current_rows = sequence_rows[:, offset]
        next_rows = table.next_row_indices[current_rows]
        continues[:, offset] = has_next = next_rows >= 0
        sequence_rows[:, offset + 1] = np.where(has_next, next_rows, current_rows)
    return sequence_rows, continues


def gather_sequences(
    table: TransitionTable, rows: np.ndarray, n_step: int, observed_offsets: Sequence[int] | None = None
) -> NStepBatch:
    """Return the sequences that start at `rows`. Observations are gathered lazily, when they are indexed.

    Args:
        table: The transitions.
        rows: The index of each sequence's first transition.
        n_step: The maximum number of transitions in a sequence.
        observed_offsets: If given, the observations and masks are only the first, and those that follow the
            transitions at these offsets.
    """
    return gather_sequence_rows(table, *find_sequence_rows(table, rows, n_step), observed_offsets)


def gather_sequence_rows(
    table: TransitionTable,
    sequence_rows: np.ndarray,
    continues: np.ndarray,
    observed_offsets: Sequence[int] | None,
) -> NStepBatch:
    """`gather_sequences` for given rows.

    Args:
        table: The transitions.
        sequence_rows: The row indices of each sequence, as from `find_sequence_rows`.
        continues: Their flags.
        observed_offsets: As for `gather_sequences`.
    """
    observed_rows = sequence_rows if observed_offsets is None else sequence_rows[:, list(observed_offsets)]
    first_indices = table.observation_indices[sequence_rows[:, :1]]
    next_indices = table.next_observation_indices[observed_rows]
    observation_indices = np.concatenate([first_indices, next_indices], axis=1)
    observations: Any = {
        name: RowView(store, observation_indices) for name, store in table.observations.items()
    }
    return NStepBatch(
        observations,
        None if table.action_masks is None else table.action_masks[observation_indices],
        take_rows(table.actions, sequence_rows),
        table.rewards[sequence_rows],
        table.terminations[sequence_rows],
        continues,
    )


def _scatter(
    arrays: Sequence[ObservationStore], masks: Iterable[np.ndarray], shape: tuple[int, int]
) -> np.ndarray:
    merged = allocate_aligned(
        (math.prod(shape), *arrays[0].shape[1:]), np.result_type(*(array.dtype for array in arrays))
    )
    for array, indices in zip(arrays, map(np.flatnonzero, masks), strict=True):
        for block in iter_blocks(array, size=_BLOCK_BYTES):
            merged[indices[block]] = array[block]
    return merged.reshape(*shape, *merged.shape[1:])


def _sample_rows(
    buffer: Buffer, count: int, importance_exponent: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return row indices and their unnormalized importance weights."""
    if buffer.priorities is None:
        return buffer.sample_indices(count, rng), np.ones(count, np.float32)
    rows = buffer.priorities.sample_indices(count, rng)
    return rows, buffer.priorities.get_priorities(rows) ** -importance_exponent
