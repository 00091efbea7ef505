"""Policy search by dynamic programming."""

from typing import Any

import numpy as np

from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.theory.classes import TABULAR, Linear, Tabular
from hybridrl.theory.driver import Iterate, Trace, record_trace
from hybridrl.theory.mdp import MDP, greedy
from hybridrl.theory.regression import create_oracle
from hybridrl.theory.resets import ProbePolicy, ResetLearner, validate_reset_distribution
from hybridrl.theory.validation import Seed


def psdp(
    mdp: MDP, mu: Any, *, episodes: int, function_class: Tabular | Linear = TABULAR, seed: Seed = 0
) -> Trace:
    """Bagnell, Kakade, Ng and Schneider (2003). In H iterations, for h = H−1 … 0, with the later steps fixed:

        π_h = argmax_π  E_s~μ_h  Q_h^π_h+1…(s, π(s))

    The maximum is taken by regression on sampled returns. It requires resets to μ, and competes with any
    policy whose states μ covers.

    Args:
        mdp: The MDP.
        mu: The reset distribution μ, of shape (H, S) or (S,). One of shape (H, S, A) is summed over actions.
        episodes: The number of episodes for each step h.
        function_class: The class ℱ to regress in: `Tabular()` or a `Linear`.
        seed: An integer seed or a NumPy generator.
    """
    learner = _Psdp(mdp, create_oracle(mdp, function_class), episodes)
    return record_trace(
        learner,
        mdp,
        None,
        mdp.horizon,
        episodes * mdp.horizon,
        seed,
        resets=validate_reset_distribution(mdp, mu),
    )


class _Psdp(ResetLearner):
    def behaviour(self, state: Iterate) -> ProbePolicy:
        return ProbePolicy(state.policy, np.array([self._get_step(state)]))

    def update(self, state: Iterate, sources: MixedBuffer, rng: np.random.Generator) -> Iterate:
        h, q = self._get_step(state), np.array(state.function)
        q[h], _ = self.estimate_q(state, sources, h, rng)
        return Iterate(greedy(q), q, state.calls + 1, sources.replay.insert_count)

    def _get_step(self, state: Iterate) -> int:
        return len(state.policy) - 1 - state.calls
