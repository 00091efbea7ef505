"""`deep-hyac`: an actor-critic that keeps imitating demonstrations, and outgrows a mediocre offline dataset.

`profile.py` describes the dataset, and `config.py` derives the settings from that. During training,
`guidance.py` compares online returns with the dataset's. The resulting trust scales the imitation term of
`losses.py`, and the offline ratio.
"""

import logging
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from hybridrl.algorithms.hyac.config import HyacConfig, compute_discount, compute_pessimism, derive_settings
from hybridrl.algorithms.hyac.guidance import create_guided_view, find_elite_rows, refresh_guidance
from hybridrl.algorithms.hyac.losses import Extras, HyacRule
from hybridrl.algorithms.hyac.profile import DatasetProfile, profile_dataset
from hybridrl.algorithms.learner import Metrics, TaskSpec
from hybridrl.algorithms.minibatch import MinibatchLearner, OffPolicyState, Rule, create_train_state
from hybridrl.algorithms.random_shift import RandomShift
from hybridrl.data.buffers.goal_relabeling import GoalRelabeling
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.n_step_batches import (
    BatchTransform,
    ChainedTransform,
    NStepBatch,
    SampledBatches,
    find_sequence_rows,
)
from hybridrl.nets.actions import infer_action_bounds
from hybridrl.nets.encoder import Weights
from hybridrl.nets.features import Features
from hybridrl.nets.mixture_actor import get_chunk_length, get_command_size
from hybridrl.nets.position_control import POSITIONS, fit_position_layer, flatten_real_parts
from hybridrl.nets.value_normalizer import ValueNormalizer
from hybridrl.nets.whitening import WHITENING, fit_whitening

_INPUT_NOISE_STD = 0.2  # At full trust and scarcity.
_MIN_WHITENING_SCARCITY, _MAX_WHITENING_SIZE = 0.15, 128
_FEATURE_UPDATE_RATE = 0.15


class DeepHyac(MinibatchLearner):
    Config = HyacConfig
    rule_type: ClassVar[type[Rule]] = HyacRule

    def __init__(self, problem: TaskSpec, config: HyacConfig):
        self.time_limit = problem.horizon or problem.time_limit
        self.profile: DatasetProfile | None = None
        super().__init__(problem, derive_settings(config, problem.spaces, self.time_limit, None))
        self.config = (
            config  # A run stores the settings as requested, and derives them again when it resumes.
        )
        transforms: list[BatchTransform] = []
        if problem.goal_functions and config.relabel_share:
            transforms.append(GoalRelabeling(problem.goal_functions, config.relabel_share))
        if problem.spaces.observation.has_images:
            transforms.append(RandomShift(problem.spaces.observation))
        self.batch_transform = ChainedTransform(tuple(transforms))

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        defaults: dict[str, Any] = {"discount": compute_discount(problem.horizon or problem.time_limit)}
        if problem.spaces.observation.has_images:
            return defaults | {"batch_size": 64, "updates_per_step": 0.25}
        return defaults | {"opening_rounds": 4}

    @property
    def updates_per_step(self) -> float:
        return self.rule.config.updates_per_step

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> OffPolicyState:
        config, log, schedule = self.config, sources.log, sources.schedule
        spaces = infer_action_bounds(self.rule.spaces, sources.get_offline_actions())
        if log is not None and (schedule.start or schedule.end):
            self.profile = profile_dataset(log, spaces, config.discount, self.time_limit, config.reward_power)
        derived = derive_settings(config, spaces, self.time_limit, self.profile)
        # λ differs for every dataset, and in the rule it would compile the update again.
        rule = HyacRule(spaces, replace(derived, imitation=float(derived.imitation > 0)))
        self.imitation_weight = derived.imitation
        if derived.chunk_length > 1 and config.chunk_length is None:
            logging.getLogger("hybridrl").warning(
                "The dataset's actions are target positions, so the policy acts in chunks and is stateful: "
                "call its reset() before each episode. algo='rlpd' gives a stateless policy."
            )
        self.rule = rule
        state = super().init(sources, rng)
        embedded = rule.embed(state.behavior_params, state.normalizers, spaces.observation.create_zeros(1))
        self.embedding_size = embedded.shape[1]
        return state

    def _schedule_updates(
        self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator
    ) -> tuple[OffPolicyState, float]:
        state, due_count = super()._schedule_updates(state, sources, rng)
        if state.updates or not due_count or self.profile is None:
            return state, due_count
        fixed_layers, features = self._fit_fixed_layers(sources, self.profile, rng)
        params = state.train_state.params | fixed_layers
        state = state._replace(
            train_state=create_train_state(self.rule, params, params),
            normalizers=state.normalizers._replace(features=features or state.normalizers.features),
        )
        return state, max(due_count, self.rule.config.pretraining_updates)

    def _fit_fixed_layers(
        self, sources: MixedBuffer, profile: DatasetProfile, rng: np.random.Generator
    ) -> tuple[Weights, Features | None]:
        """Return the layers that demonstrations need, and the normalizer that belongs to the whitening."""
        if not profile.has_demonstrations:
            return {}, None
        space, (action_leaf,), config = (
            self.rule.spaces.observation,
            self.rule.spaces.action.leaves,
            self.rule.config,
        )
        log, fixed_layers, features = sources.sources["offline"], {}, None
        rows = log.sample_indices(self.normalizer_sample_size, rng)
        observations = log.table.take(rows).observations
        if profile.position_indices is not None:
            chunks = log.table.actions[find_sequence_rows(log.table, rows, config.chunk_length)[0]]
            positions = flatten_real_parts(space, observations)
            fixed_layers[POSITIONS] = fit_position_layer(
                action_leaf, profile.position_indices, positions, chunks
            )
        is_vector = not space.has_images and config.encoder is None
        if (
            is_vector
            and profile.scarcity > _MIN_WHITENING_SCARCITY
            and self.embedding_size <= _MAX_WHITENING_SIZE
        ):
            features, fixed_layers[WHITENING] = fit_whitening(space, observations, profile.scarcity)
        return fixed_layers, features

    def _prepare_batches(
        self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator
    ) -> tuple[OffPolicyState, SampledBatches, Any]:
        config, params = self.rule.config, state.train_state.params
        guidance = refresh_guidance(state.learner_state, sources, self.profile, config, self.time_limit)
        features = state.normalizers.features
        if guidance is not state.learner_state and state.updates and self._should_update_features(params):
            # A policy that outgrows its data visits states far outside the first statistics.
            fitted = Features.fit(
                self.rule.spaces.observation, sources.sample(self.normalizer_sample_size, rng).observations
            )
            features = features.interpolate(fitted, _FEATURE_UPDATE_RATE * (1 - guidance.trust))
        # After `retrain` on another dataset, the weights may have longer chunks than that one would derive.
        n_step = max(config.n_step, get_chunk_length(params, self.rule.spaces))
        view, shape = (
            create_guided_view(sources, guidance, self.profile),
            (self.updates_per_call, config.batch_size),
        )
        sampled = self._sample(sources, shape, n_step, self.rule.observed_offsets, rng, view)
        guidance = guidance._replace(
            value_range=_widen_range(guidance.value_range, sampled.windows, config.discount)
        )
        state = state._replace(
            learner_state=guidance,
            normalizers=state.normalizers._replace(
                features=features, value=_create_support(*guidance.value_range)
            ),
        )
        return state, sampled, self._draw_extras(state, sampled, rng)

    def _should_update_features(self, params: Weights) -> bool:
        return WHITENING not in params and not self.rule.spaces.observation.has_images

    def _draw_extras(
        self, state: OffPolicyState, sampled: SampledBatches, rng: np.random.Generator
    ) -> Extras:
        guidance, profile, (batch_count, batch_size) = (
            state.learner_state,
            self.profile,
            sampled.weights.shape,
        )
        command_shape = batch_count, batch_size, get_command_size(state.train_state.params)
        noise_std = _INPUT_NOISE_STD * guidance.trust * profile.scarcity**0.5 if profile else 0.0
        # The minibatches share one draw, which still meets other rows in each.
        input_noise = np.float32(noise_std) * rng.standard_normal(
            (batch_size, self.embedding_size), np.float32
        )
        dither = rng.random(command_shape, np.float32) - 0.5
        schedules = (
            state.updates >= self.rule.config.pretraining_updates,
            guidance.trust,
            guidance.trust * self.imitation_weight,
            compute_pessimism(self.rule.spaces, profile, guidance.has_terminations),
        )
        return Extras(
            rng.standard_normal(command_shape, np.float32),
            np.broadcast_to(input_noise, (batch_count, *input_noise.shape)),
            dither.reshape(batch_count, -1, self.rule.spaces.action.leaves[0].size),
            find_elite_rows(sampled, guidance, profile),
            *(np.full(batch_count, value, np.float32) for value in schedules),
        )

    def metrics(self, state: OffPolicyState) -> Metrics:
        metrics = super().metrics(state)
        if state.learner_state is not None and state.latest_errors is not None:
            offline_ratio = float(np.mean(state.latest_errors[1].get("offline", 0)))
            metrics |= {"trust": state.learner_state.trust, "offline_share": offline_ratio}
        return metrics


def _widen_range(
    value_range: tuple[float, float], windows: NStepBatch, discount: float
) -> tuple[float, float]:
    """Include the sampled rewards, and the returns that relabeled ones would give if they were sustained."""
    rewards = windows.rewards
    if windows.is_relabeled is not None:
        is_sustained = windows.is_relabeled[..., None] & ~windows.terminations
        rewards = np.where(is_sustained, rewards / max(1 - discount, 1e-3), rewards)
    return min(value_range[0], float(rewards.min())), max(value_range[1], float(rewards.max()))


def _create_support(low: float, high: float) -> ValueNormalizer:
    """Return the histogram's range, with a margin at both ends, and room above for a better policy."""
    margin = 0.05 * (high - low) or 1.0
    low, high = low - margin, 1.15 * high + margin
    return ValueNormalizer(np.float32(low), np.float32(high - low))
