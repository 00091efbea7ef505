"""Random network distillation for oracles without fixed features. The time step is one of its inputs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hybridrl.core.spaces import ObservationDict, Space, SpaceLeaf
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.nets.novelty import ROWS_PER_UPDATE, RndNoveltyModel
from hybridrl.oracles.novelty import NoveltyEstimator
from hybridrl.oracles.oracle import Model, Oracle

_UPDATES_PER_ITERATION = 16


class RndNovelty(NamedTuple):
    novelty_model: RndNoveltyModel
    step: int
    is_tried: np.ndarray  # For each action, whether any row took it at this step.

    def compute_novelty(self, observations: ObservationDict) -> np.ndarray:
        steps = np.full(len(next(iter(observations.values()))), self.step)
        return np.where(
            self.is_tried, self.novelty_model.compute_novelty(_add_step_leaf(observations, steps)), 1.0
        )


class DistillationEstimator(NoveltyEstimator):
    def __init__(self, oracle: Oracle, horizon: int):
        leaves = [replace(leaf, path=("seen", leaf.name)) for leaf in oracle.spaces.observation.leaves]
        self.space = Space((*leaves, SpaceLeaf(("step",), "categorical", (), "int64", (0,), (horizon - 1,))))
        self.action_space = oracle.spaces.action

    def update_state(
        self, state: RndNoveltyModel | None, sources: MixedBuffer, rng: np.random.Generator
    ) -> RndNoveltyModel:
        novelty_model = state or RndNoveltyModel.create(self.space, self.action_space.count, rng)
        for _ in range(_UPDATES_PER_ITERATION):
            rows = sources.sample(ROWS_PER_UPDATE, rng)
            assert rows.steps is not None
            inputs = _add_step_leaf(rows.observations, rows.steps)
            novelty_model = novelty_model.update(inputs, self.action_space.index_of(rows.actions), rng)
        return novelty_model

    def at_step(self, state: RndNoveltyModel, oracle: Oracle, model: Model, rows: Transitions) -> RndNovelty:
        assert rows.steps is not None
        is_tried = np.isin(np.arange(self.action_space.count), self.action_space.index_of(rows.actions))
        return RndNovelty(state, int(rows.steps[0]), is_tried)


def _add_step_leaf(observations: ObservationDict, steps: np.ndarray) -> ObservationDict:
    return {f"seen.{name}": values for name, values in observations.items()} | {"step": steps}
