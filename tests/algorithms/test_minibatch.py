"""The engine's extension points: metrics from a loss, a rule's optimizer, and the batch transform."""

from dataclasses import dataclass

import numpy as np
import optax
import probes
import pytest
from algorithms.value_support import create_sources

import hybridrl
from hybridrl.algorithms.deep_hyq import DeepHyQ, DeepHyQConfig, QLearning
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.core.protocols import PolicyInput
from hybridrl.data.buffers.n_step_batches import BatchTransform

pytestmark = pytest.mark.slow


def train_offline(learner_class, dataset, **settings):
    learner = learner_class(TaskSpec(dataset.spaces, None, None), DeepHyQConfig(**settings))
    sources, rng = create_sources(dataset), np.random.default_rng(0)
    initial = learner.init(sources, rng)
    return learner, initial, learner.update(initial, sources, rng)


def test_a_rule_reports_metrics_and_chooses_its_optimizer():
    @dataclass(frozen=True)
    class LinearLoss(QLearning):
        def loss(self, online, averaged, batch, scales):
            bias = online["head"]["bias"][0]
            return bias, batch.weights, {"bias": bias}

        def create_optimizer(self, learning_rate):
            return optax.adagrad(learning_rate, initial_accumulator_value=3)  # Its state does not start at 0.

    class Learner(DeepHyQ):
        rule_type = LinearLoss

    dataset = hybridrl.collect(probes.delayed_reward, steps=20)
    learner, _, state = train_offline(Learner, dataset, offline_updates=32, learning_rate=0.1)
    biases = -np.cumsum([0, *(0.1 / np.sqrt(3 + np.arange(1, 33)))])
    assert float(state.train_state.params["head"]["bias"][0]) == pytest.approx(biases[-1], rel=1e-4)
    assert learner.metrics(state)["bias"] == pytest.approx(biases[:-1].mean(), rel=1e-4)


def test_a_batch_transform_trains_on_a_dataset_whose_own_rewards_are_zero():
    class RewardSecondAction(BatchTransform):
        def transform_batch(self, batches, sources, rng):
            return batches.replace_rewards(np.float32(1000) * (batches.windows.actions == 1))

        def get_max_reward(self, sources):
            return 1000

    class Learner(DeepHyQ):
        batch_transform = RewardSecondAction()

    dataset = hybridrl.collect(lambda: probes.delayed_reward(scale=0), steps=100)
    assert train_offline(DeepHyQ, dataset)[2].updates == 0
    learner, _, state = train_offline(Learner, dataset)
    states = np.arange(2)
    assert learner.values(state, PolicyInput({"": states}, states, None)) == pytest.approx(
        [1990, 1000], rel=0.03
    )
    assert not dataset.table.rewards.any()
