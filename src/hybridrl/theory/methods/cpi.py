"""Conservative policy iteration."""

from typing import Any

import numpy as np

from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.theory import validation
from hybridrl.theory.classes import TABULAR, Linear, Tabular
from hybridrl.theory.driver import Iterate, Trace, record_trace
from hybridrl.theory.mdp import MDP, greedy
from hybridrl.theory.regression import create_oracle
from hybridrl.theory.resets import ProbePolicy, ResetLearner, validate_reset_distribution
from hybridrl.theory.validation import Seed


def cpi(
    mdp: MDP,
    mu: Any,
    rounds: int,
    *,
    episodes: int,
    function_class: Tabular | Linear = TABULAR,
    seed: Seed = 0,
) -> Trace:
    """Kakade and Langford (2002), for a finite horizon. It ascends J(π) = (1/H) Σ_k E_s~μ_k V_k^π(s) by

        π ← (1 − α) π + α π′,    with π′ greedy on Q̂^π

    Let g_h(s) = Q_h^π(s, π′) − V_h^π(s) lie in [0, ε], and 𝔸 = (1/H) Σ_k Σ_h≥k E g_h(s_h) along π from μ_k.
    The step moves s_h by at most α (h − k) in total variation, so J gains at least α𝔸 − α² ε (H² − 1) / 6,
    and α maximises that. Each iteration estimates these from rollouts.

    Args:
        mdp: The MDP.
        mu: The reset distribution μ, of shape (H, S) or (S,). One of shape (H, S, A) is summed over actions.
        rounds: The number of online iterations.
        episodes: The number of episodes for each step h in an iteration.
        function_class: The class ℱ to regress in: `Tabular()` or a `Linear`.
        seed: An integer seed or a NumPy generator.
    """
    learner = _Cpi(mdp, create_oracle(mdp, function_class), episodes)
    rounds, resets = validation.validate_integer("rounds", rounds), validate_reset_distribution(mdp, mu)
    return record_trace(learner, mdp, None, rounds, episodes * mdp.horizon**2, seed, resets=resets)


class _Cpi(ResetLearner):
    rolls_in = True

    def behaviour(self, state: Iterate) -> ProbePolicy:
        return ProbePolicy(state.policy, np.arange(len(state.policy)))

    def update(self, state: Iterate, sources: MixedBuffer, rng: np.random.Generator) -> Iterate:
        horizon = len(state.policy)
        estimates = [self.estimate_q(state, sources, h, rng) for h in range(horizon)]
        q, states = map(np.array, zip(*estimates, strict=True))
        gains = np.take_along_axis(q.max(-1) - (state.policy * q).sum(-1), states, axis=1)
        advantage = gains.mean(1) @ np.arange(1, horizon + 1) / horizon  # h + 1 of the starts pass step h.
        curvature = gains.max() * (horizon**2 - 1) / 3
        alpha = 0 if advantage <= 0 else advantage / max(curvature, advantage)
        policy = (1 - alpha) * state.policy + alpha * greedy(q)
        return Iterate(policy, q, state.calls + horizon, sources.replay.insert_count)
