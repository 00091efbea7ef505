"""Mixtures of policies, in which one policy is sampled for each episode: their design, and their rollouts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hybridrl.acting.collectors import generate_transitions
from hybridrl.core.protocols import PolicyInput
from hybridrl.core.transitions import Transitions
from hybridrl.theory.env_runner import ModelEnvRunner
from hybridrl.theory.mdp import MDP, sample_categorical

_STEP_SIZES = np.geomspace(1e-4, 0.9, 24)  # The candidates of the line search.

# Maps a stack of occupancies, (…, H, S, A), to the losses (…) and their gradients.
type OccupancyLoss = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Mixture(NamedTuple):
    policies: np.ndarray  # (N, H, S, A)
    weights: np.ndarray  # (N,)


def plan_for_rewards(model: MDP, rewards: np.ndarray) -> np.ndarray:
    """Return the optimal policy of `model` for `rewards`, of any magnitude, in place of its own."""
    return MDP(model.transitions, rewards / (np.abs(rewards).max() or 1), model.start).optimal_policy()


def design_mixture(model: MDP, compute_loss: OccupancyLoss, iterations: int, tolerance: float) -> Mixture:
    """Minimize a convex function of the occupancy in `model` by Frank-Wolfe, from the uniform policy.

    Args:
        model: The transitions to plan in. Its rewards are not read.
        compute_loss: The function, which decreases in every entry of the occupancy.
        iterations: The maximum number of iterations. Each plans for the negative gradient as a reward.
        tolerance: It stops when no policy earns a ratio of `tolerance` more of that reward than the mixture.
    """
    policies, weights = [model.uniform_policy()], np.ones(1)
    occupancy = model.occupancy(policies[0])
    for _ in range(iterations):
        rewards = -compute_loss(occupancy)[1]
        vertex = model.occupancy(policy := plan_for_rewards(model, rewards))
        if (rewards * vertex).sum() <= (1 + tolerance) * (rewards * occupancy).sum():
            break
        candidates = occupancy + _STEP_SIZES[:, None, None, None] * (vertex - occupancy)
        best = compute_loss(candidates)[0].argmin()
        policies.append(policy)
        occupancy, weights = candidates[best], np.append((1 - _STEP_SIZES[best]) * weights, _STEP_SIZES[best])
    return Mixture(np.array(policies), weights)


@dataclass(frozen=True)
class _AssignedPolicies:
    policies: np.ndarray
    indices: np.ndarray  # The policy of each episode. All episodes have H steps, so the rows never change.

    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        rows = [self.indices, policy_input.steps, policy_input.observations[""]]
        return sample_categorical(self.policies, rows, rng)


def roll_out_mixture(mdp: MDP, mixture: Mixture, episodes: int, rng: np.random.Generator) -> Transitions:
    """Return `episodes` episodes. Systematic sampling gives each policy its weight, to within one episode."""
    quantiles = (np.arange(episodes) + rng.random()) / episodes
    policy = _AssignedPolicies(mixture.policies, np.searchsorted(mixture.weights.cumsum()[:-1], quantiles))
    runner = ModelEnvRunner(mdp, rng)
    runner.start(episodes)
    return Transitions.concatenate(list(generate_transitions(runner, policy, rng, np.inf)))
