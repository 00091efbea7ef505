"""Fitted Q-iteration with a generative model."""

import numpy as np

from hybridrl.theory import datasets, validation
from hybridrl.theory.classes import TABULAR, Linear, Tabular
from hybridrl.theory.driver import Trace
from hybridrl.theory.mdp import MDP
from hybridrl.theory.methods.hyq import hyq
from hybridrl.theory.validation import Seed


def generative_fqi(
    mdp: MDP, samples: int, *, function_class: Tabular | Linear = TABULAR, seed: Seed = 0
) -> Trace:
    """Sample the generative model at every (h, s, a), and then for h = H−1 … 0 take

        f_h = argmin_f∈ℱ_h  Σ (f(s, a) − r − max_a′ f_h+1(s′, a′))²

    Munos and Szepesvári, "Finite-Time Bounds for Fitted Value Iteration" (2008). The queries cover every
    policy, so it requires only Bellman completeness.

    Args:
        mdp: The MDP.
        samples: The number of transitions sampled at each (h, s, a).
        function_class: The class ℱ to regress in: `Tabular()` or a `Linear`.
        seed: An integer seed or a NumPy generator.
    """
    datasets.validate_transition_count(validation.validate_integer("samples", samples) * mdp.rewards.size)
    steps, states, actions = np.indices(mdp.shape).reshape(3, -1).repeat(samples, axis=1)
    dataset = datasets.query_model(mdp, steps, states, actions, validation.create_rng(seed))
    return hyq(mdp, dataset, rounds=0, function_class=function_class)
