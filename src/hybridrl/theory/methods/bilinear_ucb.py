"""Bilinear-UCB: optimism over a whole finite class, online."""

import math

import numpy as np

from hybridrl.acting.collectors import EpisodeCollector, RollInCollector
from hybridrl.core.protocols import Collector
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.theory import datasets, validation
from hybridrl.theory.classes import Finite, validate_function_class
from hybridrl.theory.driver import ExactLearner, Iterate, Trace, record_trace
from hybridrl.theory.mdp import MDP, greedy
from hybridrl.theory.validation import Seed


def bilinear_ucb(
    mdp: MDP,
    function_class: Finite,
    rounds: int,
    *,
    episodes: int,
    kind: str = "Q",
    radius: float | None = None,
    seed: Seed = 0,
) -> Trace:
    """Du et al., "Bilinear Classes" (2021), as in the lecture. Iteration t rolls out the greedy policy of

        f_t = argmax_g∈ℱ  V_g(s_0)    subject to, for each h,    Σ_i<t (E_D_h,i[ℓ(g)])² ≤ R²

    D_h,i is m = `episodes` transitions from iteration i, and δ = g_h(s, a) − r − max_a′ g_h+1(s′, a′).

        Q-type:  s, a ~ d_h^π_i,  and ℓ = δ
        V-type:  s ~ d_h^π_i with a uniform,  and ℓ = A · π_g(a | s) · δ

    It needs Q* ∈ ℱ and low Bellman rank of that type. If no member is within R, the nearest is used.

    Args:
        mdp: The MDP.
        function_class: The finite class ℱ.
        rounds: The number of online iterations.
        episodes: The number of transitions m collected at each step in an iteration.
        kind: The type of Bellman error: "Q" or "V".
        radius: The confidence radius R. The default, from Hoeffding's inequality, retains Q* in 95% of runs.
        seed: An integer seed or a NumPy generator.
    """
    members = validate_function_class(mdp, function_class, Finite).members
    rounds, episodes = (
        validation.validate_integer("rounds", rounds),
        validation.validate_integer("episodes", episodes),
    )
    collector: Collector = EpisodeCollector(episodes, mdp.horizon)
    weights, iteration_steps = np.ones_like(members), episodes * mdp.horizon
    if validation.validate_option("kind", kind, "Q", "V") == "V":
        collector = RollInCollector(episodes, mdp.horizon, mdp.spaces.action)
        weights, iteration_steps = mdp.actions * greedy(members), iteration_steps * (mdp.horizon + 1) // 2
    if radius is None:
        span = weights.max() * (max(members.max(), 0) - min(members.min(), 0))
        radius = span * math.sqrt(rounds * math.log(2 * mdp.horizon * rounds / 0.05) / (2 * episodes))
    validation.validate_size("The counts", *mdp.shape, mdp.states)
    learner = _BilinearUcb(
        members, weights, mdp.start, validation.validate_number("radius", radius), collector
    )
    return record_trace(learner, mdp, None, rounds, iteration_steps, seed)


class _BilinearUcb(ExactLearner):
    """`Iterate.memory` is the left side of each constraint, indexed [g, h]."""

    def __init__(
        self, members: np.ndarray, weights: np.ndarray, start: np.ndarray, radius: float, collector: Collector
    ):
        self._members, self._weights, self._radius, self._collector = members, weights, radius, collector
        values = members.max(-1)
        self._predicted_values = values[:, 0] @ start
        self._next_values = np.append(values[:, 1:], np.zeros_like(values[:, :1]), axis=1)

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> Iterate:
        return self._select_member(np.zeros(self._members.shape[:2]), 0, 0)

    def update(self, state: Iterate, sources: MixedBuffer, rng: np.random.Generator) -> Iterate:
        rows, shape = state.get_new_transitions(sources), state.policy.shape
        transition_counts, rewards = (
            datasets.count_transitions((*shape, shape[1]), rows),
            datasets.count_transitions(shape, rows, rows.rewards),
        )
        next_value_sums = np.einsum("hsat,ght->ghsa", transition_counts, self._next_values)
        # Σ δ over the rows of each cell.
        deltas = transition_counts.sum(-1) * self._members - rewards - next_value_sums
        means = (self._weights * deltas).sum((2, 3)) / transition_counts.sum((1, 2, 3))
        return self._select_member(state.memory + means**2, state.calls, sources.replay.insert_count)

    def _select_member(self, squares: np.ndarray, calls: int, replay_cursor: int) -> Iterate:
        worst = squares.max(1)
        plausible = worst <= max(self._radius**2, worst.min())
        f = self._members[np.where(plausible, self._predicted_values, -np.inf).argmax()]
        return Iterate(greedy(f), f, calls + len(self._members), replay_cursor, squares)
