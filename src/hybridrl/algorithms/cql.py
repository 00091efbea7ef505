"""Conservative Q-learning: deep-hyq or rlpd, with a penalty on the values of out-of-distribution actions.

Kumar, Zhou, Tucker and Levine, "Conservative Q-Learning for Offline Reinforcement Learning", NeurIPS 2020.
This is its CQL(H). To the squared Bellman error of each offline transition (s, a) it adds

    α (T log Σ_b exp(Q(s, b) / T) − Q(s, a))

The paper has T = 1 in reward units. Here α and T are normalized, so they suit rewards of any magnitude.
Over continuous actions the sum is an integral, sampled from the uniform distribution and from the actor.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from hybridrl.algorithms.deep_hyq import DeepHyQ, DeepHyQConfig, QLearning
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.algorithms.rlpd import ActorCritic, Extras, Rlpd, RlpdConfig
from hybridrl.core.settings import Count, NonNegative, Positive
from hybridrl.data.buffers.n_step_batches import NStepBatch
from hybridrl.nets.actor_critic import compute_critic_values, compute_gaussian, squash_gaussian
from hybridrl.nets.encoder import Weights
from hybridrl.nets.layers import Array
from hybridrl.nets.network import Architecture
from hybridrl.nets.targets import get_allowed_actions, value_of

_OFFLINE_DEFAULTS = {"offline_share": 1}


@dataclass(frozen=True)
class CqlConfig(DeepHyQConfig):
    penalty: NonNegative = 0.05  # α.
    penalty_temperature: Positive = 0.1  # T.


@dataclass(frozen=True)
class ConservativeQLearning(QLearning):
    config: CqlConfig

    def compute_offline_penalty(self, values: Array, windows: NStepBatch) -> Array:
        penalty, temperature = self.config.penalty, self.config.penalty_temperature
        if not penalty:
            return 0.0
        actions = windows.actions[:, 0]
        allowed = get_allowed_actions(windows.get_masks(np.s_[:, 0]), actions)
        soft_maximum = temperature * jax.nn.logsumexp(values / temperature, -1, where=allowed)
        return penalty * (soft_maximum - value_of(values, actions))


@dataclass(frozen=True)
class ContinuousCqlConfig(RlpdConfig):
    penalty: NonNegative = 0.01
    penalty_temperature: Positive = 0.03
    action_samples: Count = 4  # From each of the two distributions.


class ActionDraws(NamedTuple):
    uniform: Array  # (samples, rows, action size), in [−1, 1].
    normal: Array  # The same shape, standard normal.
    selection: Array  # (rows,), in [0, 1).


def resample_actions(
    architecture: Architecture, weights: Weights, embedded: Array, draws: ActionDraws, temperature: float
) -> Array:
    """Return one sampled action for each critic and row, selected in proportion to its term in the integral.

    In expectation its value has the gradient of the soft maximum, and the others need no backward pass.
    """
    policy_actions, log_densities = squash_gaussian(
        *compute_gaussian(architecture, weights, embedded), draws.normal
    )
    uniform_log_densities = jnp.full_like(log_densities, -policy_actions.shape[-1] * np.log(2))
    actions = jnp.concatenate([draws.uniform, policy_actions])
    # One sample at a time, so that the activations stay in the CPU cache.
    values = jax.lax.map(
        lambda sample: compute_critic_values(architecture, weights, embedded, sample), actions
    )
    log_terms = values / temperature - jnp.concatenate([uniform_log_densities, log_densities])[:, None]
    selected = (jax.nn.softmax(log_terms, 0).cumsum(0)[:-1] <= draws.selection).sum(0)
    return actions[selected, jnp.arange(len(embedded))]


@dataclass(frozen=True)
class ConservativeActorCritic(ActorCritic):
    config: ContinuousCqlConfig

    def extras(self, shape: tuple[int, int], updates: int, rng: np.random.Generator) -> Extras:
        extras = super().extras(shape, updates, rng)
        if not self.config.penalty:
            return extras
        sample_shape = (shape[0], self.config.action_samples, *extras.noise.shape[1:])
        uniform, normal = (
            2 * rng.random(sample_shape, np.float32) - 1,
            rng.standard_normal(sample_shape, np.float32),
        )
        return extras._replace(subclass_extras=ActionDraws(uniform, normal, rng.random(shape, np.float32)))

    def compute_offline_penalty(
        self, online: Weights, embedded: Array, values: Array, extras: Extras
    ) -> Array:
        penalty, temperature = self.config.penalty, self.config.penalty_temperature
        if not penalty:
            return 0.0
        draws = extras.subclass_extras
        actions = resample_actions(self.architecture, *stop_gradient((online, embedded)), draws, temperature)
        stacked = jnp.broadcast_to(embedded, (len(actions), *embedded.shape))
        return penalty * (compute_critic_values(self.architecture, online, stacked, actions) - values).mean(0)


class Cql(DeepHyQ):
    Config = CqlConfig
    rule_type = ConservativeQLearning

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        # An offline dataset covers far less of an image space.
        image_defaults = {"penalty": 0.1} if problem.spaces.observation.has_images else {}
        return super().defaults(problem) | image_defaults | _OFFLINE_DEFAULTS


class ContinuousCql(Rlpd):
    Config = ContinuousCqlConfig
    rule_type = ConservativeActorCritic
    presets: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        return super().defaults(problem) | _OFFLINE_DEFAULTS
