"""The count-based explorer of the network learners. It plans in a tabular model, and trains no network.

With n(c, a) the visits to a cell and an action in the offline dataset and the replay buffer together, and P
their transition frequencies, it is greedy in

    Q = u + (1 − u) γ P max Q,    u = (w / (w + n))²

which is the discounted probability of a novel step. It reads no reward, as in Li et al. (2023). Planning is
exact and from scratch in every iteration, so a visit changes the route at once.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hybridrl.acting.policies import masked_argmax
from hybridrl.algorithms.exploration.aggregation import StateAggregation, encode_points
from hybridrl.algorithms.exploration.bonus import BonusConfig, Explorer
from hybridrl.algorithms.exploration.count_model import TERMINAL, CellTransitions, CountModel
from hybridrl.algorithms.minibatch import MinibatchLearner
from hybridrl.core.action_masks import resolve_empty_masks
from hybridrl.core.protocols import PolicyInput, PolicyState
from hybridrl.core.spaces import EnvSpaces, Space
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.nets.actions import scale_actions, unscale_actions

_LEVELS = 3  # Of each element of a continuous action: the bounds and their midpoint.
_REFIT_GROWTH = 1.25  # The factor by which the rows or the cells grow before the cells are chosen again.
_MAX_FIT_ROWS = 8192  # Of each buffer, to choose the cells from.
_MAX_COUNTED_ROWS = 131_072  # Of each buffer, to count in the new cells.
_CHUNK_ROWS = 2048
_DISCOUNT = 0.99
_REPEAT_PROBABILITY = 0.8
_REPEAT_VALUE_RATIO = 0.5


def count_action_cells(space: Space) -> int:
    return space.count if space.is_enumerable else _LEVELS ** space.leaves[0].size


def find_action_cells(space: Space, actions: np.ndarray) -> np.ndarray:
    """Return the index of each action, or for a continuous one that of the nearest grid point."""
    if space.is_enumerable:
        return space.index_of(actions).astype(np.int64)
    (leaf,) = space.leaves
    levels = np.rint(scale_actions(leaf, actions, 0.0)).astype(np.int64) + 1
    return np.ravel_multi_index(tuple(levels.T), (_LEVELS,) * leaf.size)


def get_cell_actions(space: Space, indices: np.ndarray) -> np.ndarray:
    """Return the actions of `space` for `indices`. It inverts `find_action_cells`."""
    if space.is_enumerable:
        return space.get_values_at(indices)
    (leaf,) = space.leaves
    return unscale_actions(leaf, np.stack(np.unravel_index(indices, (_LEVELS,) * leaf.size), axis=-1) - 1.0)


@dataclass(frozen=True)
class CellPolicy:
    """Greedy in `action_values`, with a preference for its previous action.

    It repeats that action in a tie and outside every cell. Where states are aggregated, it usually repeats it
    unless it is much worse than the best: trying another action in each cell would cancel the momentum that
    reaches distant states.
    """

    spaces: EnvSpaces
    aggregation: StateAggregation
    action_values: np.ndarray

    def create_state(self, row_count: int) -> PolicyState:
        return {"action": np.full(row_count, -1)}

    def choose_with_state(
        self, policy_input: PolicyInput, state: PolicyState, rng: np.random.Generator
    ) -> tuple[np.ndarray, PolicyState]:
        cells, distances = self.aggregation.find_cells(
            encode_points(self.spaces.observation, policy_input.observations)
        )
        values = np.where(distances[:, None] > self.aggregation.radius, 1, self.action_values[cells])
        is_allowed = True if policy_input.masks is None else resolve_empty_masks(policy_input.masks)
        best_values = values.max(1, keepdims=True, initial=0, where=is_allowed)
        is_previous = state["action"][:, None] == np.arange(values.shape[1])
        is_candidate = values == best_values
        if not self.aggregation.is_exact:
            is_repeated = rng.random(best_values.shape) < _REPEAT_PROBABILITY
            is_candidate |= is_previous & is_repeated & (values >= _REPEAT_VALUE_RATIO * best_values)
        indices = masked_argmax(rng.random(values.shape) + is_previous, is_candidate & is_allowed)
        return get_cell_actions(self.spaces.action, indices), {"action": indices}


class CountExplorerState(NamedTuple):
    aggregation: StateAggregation
    model: CountModel
    insert_count: int  # Of the replay buffer, when `model` was last updated.
    refit_row_count: float = 0  # The cells are chosen again at this many rows,
    refit_cell_count: float = 0  # or at this many cells.


class CountExplorer(Explorer):
    def __init__(self, base: MinibatchLearner, config: BonusConfig):
        self.base, self.weight = base, config.bonus

    @property
    def spaces(self) -> EnvSpaces:
        return self.base.rule.spaces  # Read late, since `init` infers missing action bounds.

    def update(
        self,
        state: CountExplorerState | None,
        base_state: Any,
        sources: MixedBuffer,
        rng: np.random.Generator,
    ) -> CountExplorerState:
        replay = sources.replay
        if (
            state is None
            or state.model.edge_counts.sum() >= state.refit_row_count
            or len(state.aggregation.centres) >= state.refit_cell_count
        ):
            return self._refit(sources, rng)
        rows = replay.get_rows_since(state.insert_count)
        state = state._replace(insert_count=replay.insert_count)
        return self._add_transitions(state, replay.table.take(rows)) if len(rows) else state

    def behaviour(self, state: CountExplorerState) -> CellPolicy:
        novelty = (self.weight / (self.weight + state.model.count_visits())) ** 2
        return CellPolicy(
            self.spaces, state.aggregation, state.model.compute_novelty_values(novelty, _DISCOUNT)
        )

    def _refit(self, sources: MixedBuffer, rng: np.random.Generator) -> CountExplorerState:
        """Choose the cells again, and count all transitions in them."""
        buffers = [
            (buffer.table, rng.permutation(buffer.rows())[:_MAX_COUNTED_ROWS])
            for origin, buffer in sources.sources.items()
            if origin in sources.get_ratios() or (origin == "online" and len(buffer))
        ]
        sample = Transitions.concatenate([table.take(rows[:_MAX_FIT_ROWS]) for table, rows in buffers])
        action_count = count_action_cells(self.spaces.action)
        aggregation = StateAggregation.fit(*self._encode(sample), min_median_count=action_count)
        state = CountExplorerState(aggregation, CountModel.create(action_count), sources.replay.insert_count)
        for table, rows in buffers:
            for start in range(0, len(rows), _CHUNK_ROWS):
                state = self._add_transitions(state, table.take(rows[start : start + _CHUNK_ROWS]))
        return state._replace(
            refit_row_count=_REFIT_GROWTH * sum(len(rows) for _, rows in buffers),
            refit_cell_count=_REFIT_GROWTH * len(state.aggregation.centres),
        )

    def _add_transitions(self, state: CountExplorerState, rows: Transitions) -> CountExplorerState:
        points, next_points = self._encode(rows)
        aggregation = state.aggregation.extend(np.concatenate([points, next_points[~rows.terminations]]))
        cell_rows = CellTransitions(
            aggregation.find_cells(points)[0],
            find_action_cells(self.spaces.action, rows.actions),
            np.where(rows.terminations, TERMINAL, aggregation.find_cells(next_points)[0]),
            *(True if masks is None else masks for masks in (rows.action_masks, rows.next_action_masks)),
        )
        model = state.model.add_transitions(cell_rows, len(aggregation.centres))
        return state._replace(aggregation=aggregation, model=model)

    def _encode(self, rows: Transitions) -> tuple[np.ndarray, np.ndarray]:
        space = self.spaces.observation
        return encode_points(space, rows.observations), encode_points(space, rows.next_observations)
