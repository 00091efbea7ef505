"""The distillation explorer of the network learners: a copy of the learner, trained with a novelty bonus.

    r̃ = r / (10 · scale) + w · max_a′ u(s′, a′)

The scale is that of the base learner's value normalizer, and u is the random network distillation novelty
when the row is sampled. So a state is rewarded until all its actions are known, and a Q-learner there adds
4w · u(s, a) to its values to select one (Rashid et al. 2020). For an actor, u depends on the state alone.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hybridrl.acting.policies import EpsilonGreedy, GreedyPolicy, masked_argmax
from hybridrl.algorithms.deep_hyq import DeepHyQ
from hybridrl.algorithms.exploration.bonus import BonusConfig, Explorer
from hybridrl.algorithms.minibatch import MinibatchLearner, OffPolicyState, compress_rewards
from hybridrl.core.protocols import Policy, PolicyInput
from hybridrl.core.spaces import EnvSpaces, select
from hybridrl.core.transitions import TransitionTable
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.n_step_batches import (
    BatchTransform,
    ChainedTransform,
    SampledBatches,
    find_sequence_rows,
)
from hybridrl.nets.novelty import ROWS_PER_UPDATE, RndNoveltyModel
from hybridrl.nets.targets import value_of

_REWARD_DIVISOR = 10.0  # Normalized values span a few units, and one distant novel step must outweigh them.
_NOVEL_STEPS_AHEAD = 4.0  # An untried action is assumed to lead to this many novel steps.
_MAX_DISCOUNT = 0.95  # With a higher one, values persist after the novelty that caused them has decayed.
_INITIAL_NOVELTY_UPDATES = 32
_UPDATES_PER_NOVELTY_UPDATE = 32


@dataclass(frozen=True)
class NoveltyBonus(BatchTransform):
    """Replaces the sampled rewards with r̃."""

    novelty_model: RndNoveltyModel
    weight: float  # w.
    reward_power: float  # It applies to the true rewards, before the bonus is added.
    reward_scale: float

    def transform_batch(
        self, batches: SampledBatches, sources: MixedBuffer, rng: np.random.Generator
    ) -> SampledBatches:
        windows, novelty = batches.windows, np.empty_like(batches.windows.rewards)
        for origin, mask in batches.source_masks.items():
            table = sources.sources[origin].table
            rows, _ = find_sequence_rows(table, batches.row_indices[mask], novelty.shape[-1])
            novelty[mask] = self._compute_max_novelty(table, table.next_observation_indices[rows])
        return batches.replace_rewards(
            self._scale(windows.rewards) + self.weight * novelty * ~windows.terminations
        )

    def get_max_reward(self, sources: MixedBuffer) -> float:
        return self._scale(super().get_max_reward(sources)) + self.weight

    def _scale(self, rewards: Any) -> Any:
        return compress_rewards(rewards, self.reward_power) / self.reward_scale

    def _compute_max_novelty(self, table: TransitionTable, observation_indices: np.ndarray) -> np.ndarray:
        unique_indices, inverse = np.unique(observation_indices.ravel(), return_inverse=True)
        novelty = self.novelty_model.compute_novelty(select(table.observations, unique_indices))
        masks = None if table.action_masks is None else table.action_masks[unique_indices]
        return value_of(novelty, masked_argmax(novelty, masks))[inverse].reshape(observation_indices.shape)


@dataclass(frozen=True)
class NoveltyBonusPolicy(GreedyPolicy):
    spaces: EnvSpaces
    policy: GreedyPolicy
    novelty_model: RndNoveltyModel
    weight: float

    def values(self, policy_input: PolicyInput) -> np.ndarray:
        return self.policy.values(policy_input) + self.weight * self.novelty_model.compute_novelty(
            policy_input.observations
        )


class DistillationExplorerState(NamedTuple):
    learner_state: OffPolicyState
    novelty_model: RndNoveltyModel


class DistillationExplorer(Explorer):
    def __init__(self, base: MinibatchLearner, config: BonusConfig):
        self.base, self.weight, self.spaces = base, config.bonus, base.rule.spaces
        self.head_count = self.spaces.action.count if isinstance(base, DeepHyQ) else 1

    def update(
        self,
        state: DistillationExplorerState | None,
        base_state: OffPolicyState,
        sources: MixedBuffer,
        rng: np.random.Generator,
    ) -> DistillationExplorerState:
        model = (
            state.novelty_model
            if state
            else RndNoveltyModel.create(self.spaces.observation, self.head_count, rng)
        )
        updates = state.learner_state.updates if state else 0
        while model.update_count < _INITIAL_NOVELTY_UPDATES + updates // _UPDATES_PER_NOVELTY_UPDATE:
            rows = sources.sample(ROWS_PER_UPDATE, rng)
            heads = (
                self.spaces.action.index_of(rows.actions) if self.head_count > 1 else np.zeros(len(rows), int)
            )
            model = model.update(rows.observations, heads, rng)

        learner = _copy_with_explorer_config(self.base)
        reward_scale = _REWARD_DIVISOR * float(base_state.normalizers.value.scale)
        bonus = NoveltyBonus(model, self.weight, self.base.config.reward_power, reward_scale)
        learner.batch_transform = ChainedTransform((self.base.batch_transform, bonus))
        learner_state = state.learner_state if state else learner.init(sources, rng)
        return DistillationExplorerState(
            learner.update(learner_state, sources.without_priorities(), rng), model
        )

    def behaviour(self, state: DistillationExplorerState) -> Policy:
        policy = self.base.behaviour(state.learner_state)
        if isinstance(policy, EpsilonGreedy) and isinstance(policy.policy, GreedyPolicy):
            weight = _NOVEL_STEPS_AHEAD * self.weight
            return replace(
                policy, policy=NoveltyBonusPolicy(self.spaces, policy.policy, state.novelty_model, weight)
            )
        return policy


def _copy_with_explorer_config(learner: MinibatchLearner) -> MinibatchLearner:
    """Return a copy of `learner` with settings for non-stationary rewards."""
    changes: dict[str, Any] = {
        "discount": min(learner.config.discount, _MAX_DISCOUNT),
        "settling_updates": 10**12,
        "reward_power": 1.0,
        "priority_exponent": 0.0,  # The buffers' priorities belong to the base learner.
    }
    if hasattr(learner.config, "cloning"):
        changes["cloning"] = 0.0  # Cloning would keep the actor near the recorded actions.
    explorer = copy.copy(learner)
    explorer.config = replace(learner.config, **changes)
    explorer.rule = replace(learner.rule, config=explorer.config)
    return explorer
