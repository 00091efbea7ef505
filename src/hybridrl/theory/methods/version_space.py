"""Offline pessimism as a game: maximize the policy's minimum value over the dataset's version space."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.data.dataset import Dataset
from hybridrl.theory import datasets, validation
from hybridrl.theory.classes import Finite, validate_function_class
from hybridrl.theory.driver import Trace
from hybridrl.theory.mdp import MDP, greedy

MAX_PAIRS = 10**8
_DELTA = 0.05


def model_free_pessimism(
    mdp: MDP, log: Dataset, function_class: Finite, policies: Any = None, *, threshold: float | None = None
) -> Trace:
    """Xie, Cheng, Jiang, Mineiro and Agarwal, "Bellman-consistent Pessimism for Offline RL" (2021).

        π̂ = argmax_π∈Π  min_f∈ℱ  f_0(s_0, π)    subject to, for each h,    L_h(f_h) − min_g∈ℱ_h L_h(g) ≤ ξ
        L_h(g) = E_log,h (g(s, a) − r − f_h+1(s′, π))²

    Subtracting the best g removes the variance of s′. It needs Q^π ∈ ℱ and completeness for each π ∈ Π.

    Args:
        mdp: The MDP.
        log: The offline dataset, with a step index for each transition.
        function_class: The finite class ℱ.
        policies: The class Π, of shape (N, H, S, A). The default is the members' greedy policies.
        threshold: The tolerance ξ. The default is V_max² log(|ℱ| |Π| / 0.05) / n, where n is the least number
            of transitions at any step.
    """
    members = validate_function_class(mdp, function_class, Finite).members
    policies = np.unique(greedy(members), axis=0) if policies is None else mdp.policies(policies)
    pairs = _validate_pair_count(len(policies), len(members))
    datasets.validate_has_rewards(log)
    rows = datasets.get_transitions(mdp, log)
    validation.validate_size("The counts", *mdp.shape, mdp.states)
    counts = datasets.count_transitions(mdp.shape, rows)
    nu = datasets.normalize_counts(counts)
    if threshold is None:
        threshold = np.abs(members).max() ** 2 * math.log(pairs / _DELTA) / counts.sum((1, 2)).min()
    threshold = validation.validate_number("threshold", threshold)
    rewards = datasets.count_transitions(mdp.shape, rows, rows.rewards) / np.maximum(counts, 1)
    transitions = (
        datasets.count_transitions((*mdp.shape, mdp.states), rows, ~rows.terminations)
        / np.maximum(counts, 1)[..., None]
    )
    # L_h depends on a member through two of its tables only, so each distinct table is handled once.
    steps = [function_class.at_step(h) for h in range(mdp.horizon)]
    steps.append((np.zeros((1, mdp.states, mdp.actions)), np.zeros(len(members), int)))
    validation.validate_size("The losses of one step", *[max(len(tables) for tables, _ in steps)] * 2)

    def compute_worst_value(policy: np.ndarray) -> float:
        consistent = np.ones(len(members), bool)
        for h in range(mdp.horizon):
            (tables, table_indices), (next_tables, next_table_indices) = steps[h], steps[h + 1]
            targets = rewards[h] + np.einsum(
                "sat,ftb,tb->fsa", transitions[h], next_tables, policy[(h + 1) % mdp.horizon]
            )
            # losses[g, f] = L_h(g), less the terms without g.
            losses = (nu[h] * tables**2).sum((1, 2))[:, None] - 2 * np.tensordot(
                nu[h] * tables, targets, ((1, 2), (1, 2))
            )
            consistent &= (losses - losses.min(0))[table_indices, next_table_indices] <= threshold
        values = (members[consistent, 0] * policy[0]).sum(-1) @ mdp.start
        return values.min() if len(values) else -math.inf

    return _select_best_policy(
        policies, np.array([compute_worst_value(policy) for policy in policies]), pairs
    )


def model_based_pessimism(
    mdp: MDP, log: Dataset, models: Sequence[MDP], policies: Any = None, *, threshold: float | None = None
) -> Trace:
    """Uehara and Sun, "Pessimistic Model-based Offline RL under Partial Coverage" (2021), as on the slides.

        π̂ = argmax_π∈Π  min_M∈ℳ  V_M^π    subject to    max_M′∈ℳ ℓ(M′) − ℓ(M) ≤ ξ
        ℓ(M) = E_log log M(r, s′ | s, a)

    It needs the true MDP in ℳ.

    Args:
        mdp: The MDP.
        log: The offline dataset, with a step index for each transition.
        models: The class ℳ: a list of MDPs with the sizes of `mdp`.
        policies: The class Π, of shape (N, H, S, A). The default is the models' optimal policies.
        threshold: The tolerance ξ. The default is log(|ℳ| / 0.05) / n for n transitions, which by Markov's
            inequality retains the true MDP in 95% of datasets.
    """
    is_list = isinstance(models, Sequence) and len(models)
    if not is_list or not all(isinstance(model, MDP) and model.shape == mdp.shape for model in models):
        raise InputError(f"'models' must be a list of MDPs with the sizes of {mdp}.")
    policies = mdp.policies([model.optimal_policy() for model in models] if policies is None else policies)
    _validate_pair_count(len(policies), len(models))
    datasets.validate_has_rewards(log)
    rows = datasets.get_transitions(mdp, log)
    threshold = math.log(len(models) / _DELTA) / len(rows) if threshold is None else threshold
    threshold = validation.validate_number("threshold", threshold)
    cells, next_states = (
        (rows.steps, rows.observations[""], rows.actions),
        datasets.get_next_states(mdp, rows),
    )

    def compute_log_likelihood(model: MDP) -> float:
        probabilities = model.transitions[*cells, next_states]
        is_possible = probabilities.all() and np.allclose(
            model.rewards[cells], rows.rewards, rtol=1e-6, atol=0
        )
        return np.log(probabilities).mean() if is_possible else -math.inf

    log_likelihoods = np.array([compute_log_likelihood(model) for model in models])
    if log_likelihoods.max() == -math.inf:
        raise InputError(
            "None of 'models' can have generated 'log': each gives probability 0 to a transition or reward."
        )
    plausible = [
        model
        for model, likelihood in zip(models, log_likelihoods, strict=True)
        if likelihood >= log_likelihoods.max() - threshold
    ]
    worst_values = np.min([model.value(policies) for model in plausible], axis=0)
    return _select_best_policy(policies, worst_values, len(models) + len(plausible) * len(policies))


def _validate_pair_count(policies: int, hypotheses: int) -> int:
    if (pairs := policies * hypotheses) > MAX_PAIRS:
        raise InputError(
            f"The game has {pairs:,} pairs of a policy and a member, and the limit is {MAX_PAIRS:,}."
        )
    return pairs


def _select_best_policy(policies: np.ndarray, worst_values: np.ndarray, calls: int) -> Trace:
    if worst_values.max() == -math.inf:
        raise InputError("No member of 'function_class' is consistent with 'log'. Raise 'threshold'.")
    return Trace(policies[[worst_values.argmax()]], None, np.zeros(1, int), calls)
