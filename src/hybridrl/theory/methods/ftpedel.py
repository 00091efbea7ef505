"""FTPedel: policy elimination in a linear MDP, which collects only what the offline dataset lacks."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.transitions import Transitions
from hybridrl.data.dataset import Dataset
from hybridrl.theory import datasets, validation
from hybridrl.theory.classes import Linear, validate_function_class
from hybridrl.theory.driver import Trace
from hybridrl.theory.mdp import MDP, greedy
from hybridrl.theory.mixtures import Mixture, roll_out_mixture
from hybridrl.theory.validation import Seed

_FAILURE_PROBABILITY = 0.05  # Of the default β.


class EpisodeLimitError(InputError):
    """FTPedel has collected `max_episodes`, and needs more."""


def ftpedel(
    mdp: MDP,
    log: Dataset | None,
    policies: Any,
    function_class: Linear,
    epsilon: float,
    *,
    beta: float | None = None,
    ridge: float = 0.01,
    sharpness: float = 20,
    batch_growth: float = 0.05,
    max_episodes: int | None = None,
    seed: Seed = 0,
) -> Trace:
    """After Wagenmaker and Pacchiano, "Leveraging Offline Data in Online Reinforcement Learning" (2022).

    It returns one of `policies` within ε of their best. Round ℓ has the accuracy ε_ℓ = 2^−ℓ R, and the last
    ε / 2, where R = Σ_h (max r_h − min r_h). The learner is given those bounds and the start distribution.
    For each step h in turn, with Λ = λI + Σ φφᵀ over the dataset and the round's episodes, it collects until

        max_π  φ_πᵀ Λ⁻¹ φ_π  ≤  (ε_ℓ / R)² / β

    by planning for the reward Σ_π w_π (φᵀ Λ⁻¹ φ_π)², where w is a softmax of the left side. Least squares
    then gives each policy's reward, and its mean features φ_π at the next step. A round ends by eliminating
    the policies more than 2ε_ℓ below the best. The trace holds the uniform policy and each round's best.

    Args:
        mdp: The MDP, which must be linear in the features for the guarantee to hold.
        log: The offline dataset, with a step index for each transition, or None to learn online only.
        policies: The finite set of N policies, of shape (N, H, S, A).
        function_class: The linear class, which gives the features φ.
        epsilon: The accuracy ε, in units of the return.
        beta: β. The default is ½ log(2N / 0.05), Hoeffding's for the mean returns of N policies.
        ridge: λ, in units of one transition with the longest features.
        sharpness: The softmax's inverse temperature, relative to the largest uncertainty.
        batch_growth: The episodes between two plans, as a ratio of the round's episodes so far.
        max_episodes: `InputError` is raised if more are needed. The default is the limit on transitions.
        seed: An integer seed or a NumPy generator.
    """
    linear = validate_function_class(mdp, function_class, Linear)
    phi = (linear.basis / np.linalg.norm(linear.basis, axis=1).max()).reshape(mdp.states, mdp.actions, -1)
    policies = mdp.policies(policies)
    validation.validate_size("The statistics of the transitions", mdp.horizon, phi.shape[-1], mdp.states)
    beta = math.log(2 * len(policies) / _FAILURE_PROBABILITY) / 2 if beta is None else beta
    beta, epsilon = (
        validation.validate_number("beta", beta, 1e-9, 1e18),
        validation.validate_number("epsilon", epsilon),
    )
    if not epsilon:
        raise InputError("'epsilon' must be above 0.")
    episode_limit = datasets.MAX_TRANSITIONS // mdp.horizon
    if max_episodes is not None:
        episode_limit = min(validation.validate_integer("max_episodes", max_episodes, 0), episode_limit)
    # The ridge shrinks estimates toward 0, and the bias is within the accuracy only if 0 is in the reward
    # range. Without a constant in the span of the features, shifted rewards would not be linear.
    reward_offsets = np.clip(0, mdp.rewards.min((1, 2)), mdp.rewards.max((1, 2)))
    offline = Statistics.create(
        phi,
        reward_offsets * linear.spans(np.ones(mdp.shape)),
        validation.validate_number("ridge", ridge, 1e-9, 1e9),
    )
    if log is not None:
        datasets.validate_has_rewards(log)
        offline = offline.add_transitions(datasets.get_transitions(mdp, log))
    evaluator = _PolicyEvaluator(
        mdp,
        validation.validate_number("sharpness", sharpness, 0, 1e9),
        validation.validate_number("batch_growth", batch_growth, 1e-3, 1),
        episode_limit,
        validation.create_rng(seed),
    )

    return_range = float(np.ptp(mdp.rewards, axis=(1, 2)).sum()) or 1
    best_policies, episode_counts, accuracy, calls = [mdp.uniform_policy()], [0], return_range, 0
    while True:
        accuracy = max(accuracy / 2, epsilon / 2)
        max_uncertainty = (accuracy / return_range) ** 2 / beta if len(policies) > 1 else math.inf
        values = evaluator.estimate_values(policies, offline, max_uncertainty)
        best_policies.append(policies[values.argmax()])
        episode_counts.append(evaluator.episode_count)
        calls += len(policies)
        policies = policies[values >= values.max() - 2 * accuracy]
        if len(policies) == 1 or accuracy <= epsilon / 2:
            return Trace(np.array(best_policies), None, np.array(episode_counts) * mdp.horizon, calls)


class Statistics(NamedTuple):
    """The sums of each step's least-squares fits."""

    phi: np.ndarray  # (S, A, d)
    reward_offsets: np.ndarray  # (H,): subtracted from the rewards.
    covariances: np.ndarray  # (H, d, d): Λ
    reward_sums: np.ndarray  # (H, d): Σ φ r
    next_state_sums: np.ndarray  # (H, d, S): Σ φ for each s′, except after a termination

    @classmethod
    def create(cls, phi: np.ndarray, reward_offsets: np.ndarray, ridge: float) -> Statistics:
        horizon, (states, _, dimension) = len(reward_offsets), phi.shape
        covariances = np.tile(ridge * np.eye(dimension), (horizon, 1, 1))
        reward_sums, next_state_sums = np.zeros((horizon, dimension)), np.zeros((horizon, dimension, states))
        return cls(phi, reward_offsets, covariances, reward_sums, next_state_sums)

    def add_transitions(self, rows: Transitions) -> Statistics:
        shape, flat = (len(self.covariances), *self.phi.shape[:2]), self.phi.reshape(-1, self.phi.shape[-1])
        counts, reward_sums = (
            datasets.count_transitions(shape, rows, weights).reshape(shape[0], -1)
            for weights in (None, datasets.subtract_reward_offsets(rows, self.reward_offsets).rewards)
        )
        next_counts = datasets.count_transitions((*shape, shape[1]), rows, ~rows.terminations)
        return self._replace(
            covariances=self.covariances + (flat.T * counts[:, None]) @ flat,
            reward_sums=self.reward_sums + reward_sums @ flat,
            next_state_sums=self.next_state_sums + flat.T @ next_counts.reshape(shape[0], -1, shape[1]),
        )


@dataclass
class _PolicyEvaluator:
    """Estimates the values of policies, and counts the episodes that it collects for that."""

    mdp: MDP
    sharpness: float
    batch_growth: float
    episode_limit: int
    rng: np.random.Generator
    episode_count: int = 0

    def estimate_values(
        self, policies: np.ndarray, statistics: Statistics, max_uncertainty: float
    ) -> np.ndarray:
        first_episode, values = self.episode_count, np.zeros(len(policies))
        states = np.broadcast_to(self.mdp.start, (len(policies), self.mdp.states))
        flat = statistics.phi.reshape(-1, statistics.phi.shape[-1])
        mean_policy = policies.mean(0)
        for step in range(self.mdp.horizon):
            features = (states[..., None] * policies[:, step]).reshape(len(policies), -1) @ flat
            while True:
                directions = features @ np.linalg.inv(statistics.covariances[step])  # Λ⁻¹ φ_π
                uncertainties = np.einsum("nd,nd->n", directions, features)
                if uncertainties.max() <= max_uncertainty:
                    break
                weights = np.exp(self.sharpness * (uncertainties / uncertainties.max() - 1))
                policy = _plan_collection(mean_policy, weights, directions, statistics, step)
                statistics = statistics.add_transitions(self._collect(policy, first_episode))
            values += directions @ statistics.reward_sums[step]
            states = directions @ statistics.next_state_sums[step]
        return values

    def _collect(self, policy: np.ndarray, first_episode: int) -> Transitions:
        if self.episode_count == self.episode_limit:
            raise EpisodeLimitError(
                f"FTPedel needs more than max_episodes={self.episode_limit:,}. Raise epsilon, or lower beta."
            )
        count = math.ceil(self.batch_growth * (self.episode_count - first_episode + 1))
        count = min(count, self.episode_limit - self.episode_count)
        self.episode_count += count
        return roll_out_mixture(self.mdp, Mixture(policy[None], np.ones(1)), count, self.rng)


def _plan_collection(
    mean_policy: np.ndarray, weights: np.ndarray, directions: np.ndarray, statistics: Statistics, step: int
) -> np.ndarray:
    """Plan to reduce Σ_π w_π φ_πᵀ Λ⁻¹ φ_π at `step` fastest, by least-squares value iteration.

    After `step` it follows `mean_policy`, that of the remaining policies, so its episodes serve later steps.
    """
    phi, policy = statistics.phi, mean_policy.copy()
    action_values = ((phi @ (directions.T * weights @ directions)) * phi).sum(-1)
    for h in reversed(range(step + 1)):
        policy[h] = greedy(action_values[None])[0]
        if h:
            sums = statistics.next_state_sums[h - 1] @ action_values.max(-1)
            action_values = phi @ np.linalg.solve(statistics.covariances[h - 1], sums)
    return policy
