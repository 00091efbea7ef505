"""PPO with an exploration bonus from random network distillation.

Burda, Edwards, Storkey and Klimov, "Exploration by Random Network Distillation", ICLR 2019. A predictor f̂
learns a fixed random network f on the observations so far, and its error is an intrinsic reward:

    i = ‖f̂(s′) − f(s′)‖² / σ,    A = c_E A_E + c_I A_I

σ is the running standard deviation of the discounted sum of those errors. A_I has its own value head and
discount, and is non-episodic, so that the agent does not avoid terminations.
"""

import functools
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np
from annotated_types import Interval

from hybridrl.algorithms.learner import Metrics
from hybridrl.algorithms.ppo import Ppo, PpoConfig, PpoState, RewardStream
from hybridrl.core.settings import NonNegative
from hybridrl.core.spaces import ObservationDict, Space
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.rollout import compute_discounted_sums
from hybridrl.nets.distillation import (
    RndTarget,
    compute_prediction_errors,
    init_distillation,
    update_input_statistics,
)
from hybridrl.nets.encoder import Weights
from hybridrl.nets.epochs import EpochTrainState, map_in_chunks
from hybridrl.nets.layers import Array
from hybridrl.nets.moments import Moments


@dataclass(frozen=True)
class RndConfig(PpoConfig):
    intrinsic_discount: Annotated[float, Interval(ge=0, lt=1)] = 0.99
    extrinsic_weight: NonNegative = 2.0  # c_E, for rewards of at most ±1.
    intrinsic_weight: NonNegative = 1.0  # c_I
    predictor_share: Annotated[float, Interval(gt=0, le=1)] = (
        0.25  # The fraction of each minibatch that trains the predictor.
    )


@dataclass(frozen=True)
class PredictorLoss:
    space: Space

    def __call__(self, predictor: Weights, observations: ObservationDict, target: RndTarget) -> Array:
        return compute_prediction_errors(predictor, target, self.space, observations).mean()


class RunningReturn(NamedTuple):
    """The discounted sum of all rewards so far, and its moments."""

    latest: float = 0.0
    moments: Moments = Moments()

    def add_rewards(self, rewards: np.ndarray, discount: float) -> RunningReturn:
        sums = compute_discounted_sums(
            np.append([self.latest], rewards), discount, np.arange(-1, len(rewards))
        )
        return RunningReturn(float(sums[-1]), self.moments.add_samples(sums[1:]))

    def normalize(self, rewards: np.ndarray) -> np.ndarray:
        return rewards / (np.sqrt(self.moments.variance) or 1)


class CuriosityState(NamedTuple):
    predictor: EpochTrainState
    target: RndTarget
    running_return: RunningReturn = RunningReturn()
    max_reward: float = 0.0
    mean_bonus: float = 0.0


class Rnd(Ppo):
    Config = RndConfig
    value_head_count = 2

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> PpoState:
        predictor, target = init_distillation(rng, self.network.spaces.observation, self.config.hidden)
        return (
            super()
            .init(sources, rng)
            ._replace(curiosity=CuriosityState(EpochTrainState.create(predictor), target))
        )

    def update(self, state: PpoState, sources: MixedBuffer, rng: np.random.Generator) -> PpoState:
        config, space, previous = self.config, self.network.spaces.observation, state.curiosity
        rollout = self.get_latest_rollout(state, sources)
        next_observations = rollout.rows.next_observations
        target = update_input_statistics(previous.target, space, next_observations)
        errors = map_in_chunks(
            functools.partial(compute_prediction_errors, previous.predictor.weights, target, space),
            next_observations,
        )
        running_return = previous.running_return.add_rewards(errors, config.intrinsic_discount)
        bonuses = running_return.normalize(errors)

        max_reward = max(previous.max_reward, float(np.abs(rollout.rows.rewards).max()))
        intrinsic_rollout = rollout._replace(rows=replace(rollout.rows, rewards=bonuses)).join_episodes()
        streams = [
            RewardStream(rollout, config.discount, config.extrinsic_weight / (max_reward or 1)),
            RewardStream(intrinsic_rollout, config.intrinsic_discount, config.intrinsic_weight),
        ]
        epochs = self.epochs._replace(
            epoch_count=config.epochs * config.predictor_share,
            batch_size=max(1, round(config.batch_size * config.predictor_share)),
        )
        predictor = epochs.fit(
            PredictorLoss(space),
            previous.predictor,
            next_observations,
            target,
            self.get_learning_rate(previous.predictor),
            rng,
        )
        curiosity = CuriosityState(predictor, target, running_return, max_reward, float(bonuses.mean()))
        return self.train_on_rollout(state, streams, rng)._replace(
            steps=sources.replay.insert_count, curiosity=curiosity
        )

    def metrics(self, state: PpoState) -> Metrics:
        return super().metrics(state) | {"intrinsic_reward": state.curiosity.mean_bonus}
