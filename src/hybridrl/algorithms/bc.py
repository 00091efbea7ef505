"""Behavior cloning: supervised learning of the recorded action. It uses no rewards.

Pomerleau, "ALVINN: An Autonomous Land Vehicle in a Neural Network", NIPS 1988. Each update minimizes

    −log softmax(f(s))[a]     for a discrete action, over the actions that the mask allows
    ‖tanh f(s) − a‖²          for any other action, scaled into [−1, 1]

Keeping only the best episodes is the %BC of Chen et al., "Decision Transformer", NeurIPS 2021.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import jax.numpy as jnp
import numpy as np
from annotated_types import Interval

from hybridrl.acting.collectors import StepCollector
from hybridrl.algorithms.learner import Metrics, TaskSpec
from hybridrl.algorithms.minibatch import (
    GradientConfig,
    GradientLearner,
    LossOutput,
    Minibatch,
    Normalizers,
    OffPolicyState,
    Rule,
)
from hybridrl.core.errors import InputError
from hybridrl.core.protocols import Policy, StorablePolicy
from hybridrl.core.spaces import select
from hybridrl.core.transitions import TransitionTable
from hybridrl.data.buffers.episode_ranking import compute_ranking_returns
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.n_step_batches import sample_batches
from hybridrl.data.buffers.transition_buffers import OfflineBuffer
from hybridrl.nets.actions import infer_action_bounds, scale_actions
from hybridrl.nets.actor_critic import ActorPolicy
from hybridrl.nets.categorical_policy import CategoricalPolicy
from hybridrl.nets.distributions import Softmax
from hybridrl.nets.encoder import Weights
from hybridrl.nets.features import Features
from hybridrl.nets.layers import Array
from hybridrl.nets.targets import get_allowed_actions, value_of


@dataclass(frozen=True)
class BcConfig(GradientConfig):
    best_share: Annotated[float, Interval(gt=0, le=1)] = 1.0  # The fraction of episodes kept, by return.


def compute_cross_entropies(logits: Array, actions: Array, masks: Array | None) -> Array:
    return -value_of(
        Softmax.from_outputs(logits, get_allowed_actions(masks, actions)).log_probabilities, actions
    )


def select_best_episodes(table: TransitionTable, fraction: float) -> TransitionTable:
    """Return the rows of the episodes with the highest returns, with no links between rows."""
    returns = compute_ranking_returns(table, f"best_share={fraction}")
    ranked = np.sort(returns[np.unique(np.asarray(table.episode_ids), return_index=True)[1]])
    is_kept = returns >= ranked[-math.ceil(fraction * len(ranked))]
    names = ["observation_indices", "next_observation_indices", "actions", "rewards"]
    columns = {
        name: getattr(table, name)[is_kept] for name in [*names, "terminations", "truncations", "episode_ids"]
    }
    return replace(table, **columns, next_row_indices=np.full(is_kept.sum(), -1), steps=None)


@dataclass(frozen=True)
class Cloning(Rule):
    observed_offsets: ClassVar[tuple[int, ...]] = ()

    def init(self, rng: np.random.Generator) -> Weights:
        action, config = self.spaces.action, self.config
        size = action.count if action.is_enumerable else action.leaves[0].size
        return self.architecture.init_model(
            rng, self.spaces.observation, size, config.hidden, config.large_encoder
        )

    def loss(self, online: Weights, averaged: Weights, batch: Minibatch, scales: Normalizers) -> LossOutput:
        space, windows, first = self.spaces.action, batch.windows, np.s_[:, 0]
        observations, actions = select(windows.observations, first), windows.actions[first]
        outputs = self.architecture.apply_model(
            online, self.spaces.observation, scales.features, observations
        )
        if space.is_enumerable:
            losses = compute_cross_entropies(outputs, space.index_of(actions), windows.get_masks(first))
        else:
            losses = ((jnp.tanh(outputs) - scale_actions(space.leaves[0], actions, 0)) ** 2).sum(-1)
        return losses.mean(), losses

    def policy(self, weights: Weights, scales: Normalizers) -> StorablePolicy:
        if self.spaces.action.is_enumerable:
            return CategoricalPolicy(self.spaces, scales.features, weights, architecture=self.architecture)
        actor = {
            name.replace("hidden", "actor"): weights[name] for name in weights if name.startswith("hidden")
        }
        actor["actor_head"] = weights["head"]
        return ActorPolicy(self.spaces, scales.features, weights | actor, architecture=self.architecture)

    def behaviour(self, weights: Weights, scales: Normalizers, steps: int) -> Policy:
        return self.policy(weights, scales)


class BehaviorCloningLearner(GradientLearner):
    """Clones the actions in the offline dataset and the replay buffer."""

    rule_type = Cloning
    needs_rewards = False

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> OffPolicyState:
        if not self.rule.spaces.action.is_enumerable:
            self.rule = replace(
                self.rule, spaces=infer_action_bounds(self.rule.spaces, sources.get_offline_actions())
            )
        self._offline_buffer = sources.log
        if sources.log is not None and self.config.best_share < 1:
            self._offline_buffer = OfflineBuffer(
                select_best_episodes(sources.log.table, self.config.best_share)
            )
        return super().init(sources, rng)

    def update(self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator) -> OffPolicyState:
        return super().update(state, replace(sources, log=self._offline_buffer), rng)

    def _schedule_updates(
        self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator
    ) -> tuple[OffPolicyState, float]:
        """Early labels cover little of the task, so the normalizer is refitted when they double."""
        steps = sources.replay.insert_count
        has_doubled = steps.bit_length() > state.steps.bit_length()
        if has_doubled or not state.updates:
            sample = sources.sample(self.normalizer_sample_size, rng)
            features = Features.fit(self.rule.spaces.observation, sample.observations)
            state = state._replace(normalizers=state.normalizers._replace(features=features))
        return state, self.config.offline_updates if has_doubled or not steps else 0

    def _train_on_batches(
        self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator
    ) -> OffPolicyState:
        shape = self.updates_per_call, self.config.batch_size
        sampled = sample_batches(sources, shape, 1, rng, observed_offsets=self.rule.observed_offsets)
        return self._apply_updates(state, sampled, sources, rng)

    def metrics(self, state: OffPolicyState) -> Metrics:
        if state.latest_errors is None:
            return super().metrics(state)
        return super().metrics(state) | {"cloning_loss": float(np.asarray(state.latest_errors[0]).mean())}


class Bc(BehaviorCloningLearner):
    Config = BcConfig
    collector = StepCollector(width=1, steps=1)  # It takes no online steps.

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        return super().defaults(problem) | {"offline_share": 1}

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> OffPolicyState:
        if (schedule := sources.schedule).start < 1 or schedule.end not in (None, 1):
            raise InputError(
                f"bc learns from the offline dataset alone, but offline_share={schedule.start} and "
                f"final_offline_share={schedule.end}. For online steps, use algo='dagger'."
            )
        return super().init(sources, rng)
