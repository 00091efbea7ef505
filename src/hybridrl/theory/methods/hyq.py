"""The library's own Hy-Q learner, on an exact MDP and a chosen function class."""

from typing import Any

import numpy as np

from hybridrl.algorithms.hyq import HyQ, HyQState
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, OfflineRatioSchedule
from hybridrl.data.dataset import Dataset
from hybridrl.oracles.oracle import Oracle
from hybridrl.theory import validation
from hybridrl.theory.classes import TABULAR, Linear, Tabular
from hybridrl.theory.driver import Trace, create_task_spec, record_trace
from hybridrl.theory.mdp import MDP
from hybridrl.theory.regression import LinearOracle, create_oracle
from hybridrl.theory.validation import Seed


class HyQWithOracle(HyQ):
    """`HyQ` with an oracle instance instead of an oracle name. A linear class is fitted without clipping."""

    def __init__(self, mdp: MDP, oracle: Oracle, **settings: Any):
        super().__init__(create_task_spec(mdp), HyQ.Config(**settings))
        self.oracle = oracle

    def update(self, state: HyQState, sources: MixedBuffer, rng: np.random.Generator) -> HyQState:
        if not isinstance(self.oracle, LinearOracle):
            return super().update(state, sources, rng)
        return self._fit_backward(state, self.oracle, LinearOracle.fit_step, sources, rng)


def hyq(
    mdp: MDP,
    log: Dataset | None,
    rounds: int,
    *,
    episodes: int = 1,
    epsilon: float = 0,
    function_class: Tabular | Linear = TABULAR,
    offline_share: float | str = 0.5,
    seed: Seed = 0,
) -> Trace:
    """Hy-Q (Song et al., 2023). Each iteration collects ε-greedy episodes, and then for h = H−1 … 0 takes

        f_h = argmin_f∈ℱ_h  β · E_log,h[δ²] + (1 − β) · E_replay,h[δ²]
        δ = f(s, a) − r − max_a′ f_h+1(s′, a′)

    With `rounds=0` this is offline FQI, and with `log=None` online FQI.

    Args:
        mdp: The MDP.
        log: The offline dataset, with a step index for each transition, or None to learn online only.
        rounds: The number of online iterations.
        episodes: The number of episodes in each iteration.
        epsilon: The probability ε of a uniformly random action during collection.
        function_class: The class ℱ to regress in: `Tabular()` or a `Linear`.
        offline_share: The weight β of the offline dataset, from 0 to 1; or "pooled" to weight all transitions
            equally; or "dropped" to use the dataset for the first fit only.
        seed: An integer seed or a NumPy generator.
    """
    settings = {
        "episodes": validation.validate_integer("episodes", episodes),
        "epsilon": validation.validate_number("epsilon", epsilon, 0, 1),
    }
    learner = HyQWithOracle(mdp, create_oracle(mdp, function_class), **settings)
    return record_trace(
        learner, mdp, log, rounds, episodes * mdp.horizon, seed, schedule=_create_schedule(offline_share)
    )


def _create_schedule(offline_share: float | str) -> OfflineRatioSchedule:
    if not isinstance(offline_share, str):
        return OfflineRatioSchedule(validation.validate_number("offline_share", offline_share, 0, 1))
    if validation.validate_option("offline_share", offline_share, "pooled", "dropped") == "pooled":
        return OfflineRatioSchedule(0.5, pooled=True)
    return OfflineRatioSchedule(1, end=0, steps=1)
