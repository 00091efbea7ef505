"""A learned reward: a score for the transition, plus a discrete action's log probability under the expert.

A terminal transition has a separate score, which stands for the return of an absorbing state. So the reward
can favor or penalize each termination, whatever the sign of its other scores.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hybridrl.core.spaces import EnvSpaces
from hybridrl.nets import layers
from hybridrl.nets.actions import scale_actions
from hybridrl.nets.distributions import Softmax
from hybridrl.nets.encoder import Weights, apply_hidden, embed, init_embedding, init_hidden
from hybridrl.nets.features import Features, concatenate_features
from hybridrl.nets.layers import Array
from hybridrl.nets.targets import value_of

_MIN_LOG_PROBABILITY = -4.0  # The expert model grows more confident, and rewards must stay bounded.


def init_reward(rng: np.random.Generator, spaces: EnvSpaces, hidden: tuple[int, ...]) -> Weights:
    (weights, width), action = init_embedding(rng, spaces.observation), spaces.action
    if action.is_enumerable:
        weights |= init_hidden(rng, width, hidden, "expert")
        weights["expert_head"] = layers.init(rng, hidden[-1], action.count, gain=0.01)
    else:
        width += action.leaves[0].size
    return weights | init_hidden(rng, width, hidden) | {"head": layers.init(rng, hidden[-1], 2, gain=0.01)}


@dataclass(frozen=True)
class LearnedReward:
    """A reward model, called with a batch of observations, actions and termination flags.

    Args:
        spaces: The observation and action spaces.
        features: The observation normalizer.
        weights: As from `init_reward`, or only a "head" with two outputs for each discrete action, which is a
            table over `Discrete` observations.
        termination_weight: The number of steps that a terminal score stands for.
        likelihood_weight: The weight of the action's log probability.
    """

    spaces: EnvSpaces
    features: Features
    weights: Weights
    termination_weight: float = 1.0
    likelihood_weight: float = 0.0

    def __call__(self, parts: Mapping[str, Array], actions: Array, terminations: Array) -> Array:
        scores, log_probabilities = self.compute_terms(parts, actions, terminations)
        likelihoods = self.likelihood_weight * log_probabilities.clip(_MIN_LOG_PROBABILITY, 0)
        return scores * (1 + terminations * (self.termination_weight - 1)) + likelihoods

    def compute_terms(
        self, parts: Mapping[str, Array], actions: Array, terminations: Array
    ) -> tuple[Array, Array]:
        """Return each transition's score, and its action's log probability (0 with no expert model)."""
        weights, action = self.weights, self.spaces.action
        inputs = embed(weights, self.spaces.observation, self.features, parts)
        if not action.is_enumerable:
            inputs = concatenate_features([inputs, scale_actions(action.leaves[0], actions, 0)])
        outputs = layers.dense(weights["head"], apply_hidden(weights, inputs))
        action_count = outputs.shape[-1] // 2
        scores = value_of(
            outputs, terminations * action_count + (action.index_of(actions) if action_count > 1 else 0)
        )
        if "expert_head" not in weights:
            return scores, 0 * scores
        logits = layers.dense(weights["expert_head"], apply_hidden(weights, inputs, "expert"))
        return scores, value_of(
            Softmax.from_outputs(logits, None).log_probabilities, action.index_of(actions)
        )
