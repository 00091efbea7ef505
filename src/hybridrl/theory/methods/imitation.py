"""Behavior cloning and DAgger, by a majority vote in each (h, s)."""

from typing import Any

import numpy as np

from hybridrl.acting.collectors import EpisodeCollector
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.dataset import Dataset
from hybridrl.theory import datasets, validation
from hybridrl.theory.driver import ExactLearner, Iterate, Trace, record_trace
from hybridrl.theory.mdp import MDP, greedy
from hybridrl.theory.validation import Seed


def cloning(mdp: MDP, log: Dataset) -> Trace:
    """π_h(s) is the dataset's most frequent action at (h, s), and uniform where it has no transition.

    Args:
        mdp: The MDP.
        log: The offline dataset, with a step index for each transition.
    """
    return dagger(mdp, datasets.validate_dataset(log), mdp.uniform_policy(), rounds=0)


def dagger(
    mdp: MDP, log: Dataset | None, expert: Any, rounds: int, *, episodes: int = 1, seed: Seed = 0
) -> Trace:
    """Ross, Gordon and Bagnell (2011): roll out the clone, label its states with the expert, and refit.

    Where one mistake costs at most u, an error of ε costs DAgger u·H·ε, and cloning up to H²·ε.

    Args:
        mdp: The MDP.
        log: The expert's offline dataset, or None to start from the uniform policy.
        expert: The policy that labels states, in any form that `MDP.policy` accepts.
        rounds: The number of online iterations.
        episodes: The number of episodes in each iteration.
        seed: An integer seed or a NumPy generator.
    """
    learner = _Dagger(mdp.policy(expert, single=True), validation.validate_integer("episodes", episodes))
    return record_trace(learner, mdp, log, rounds, episodes * mdp.horizon, seed)


class _Dagger(ExactLearner):
    """`Iterate.function` is the vote count of each action."""

    needs_rewards = False

    def __init__(self, expert: np.ndarray, episodes: int):
        self._expert, self._collector = expert, EpisodeCollector(episodes, len(expert))

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> Iterate:
        votes = np.zeros(self._expert.shape)
        if (buffer := sources.log) is not None and buffer.table.steps is not None:
            votes += datasets.count_transitions(
                votes.shape, buffer.table.take(np.flatnonzero(buffer.table.steps < len(votes)))
            )
        return Iterate(greedy(votes), votes)

    def update(self, state: Iterate, sources: MixedBuffer, rng: np.random.Generator) -> Iterate:
        visits = datasets.count_transitions(self._expert.shape, state.get_new_transitions(sources)).sum(
            -1, keepdims=True
        )
        votes = state.function + visits * self._expert
        return Iterate(greedy(votes), votes, state.calls + 1, sources.replay.insert_count)
