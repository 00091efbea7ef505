import itertools

import numpy as np
import probes
import pytest

import hybridrl
from hybridrl.algorithms.deep_hyq import (
    DeepHyQ,
    DeepHyQConfig,
    compute_advantage_errors,
    compute_double_q_bootstrap,
)
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.core.protocols import PolicyInput
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, OfflineRatioSchedule
from hybridrl.data.buffers.n_step_batches import NStepBatch
from hybridrl.data.buffers.transition_buffers import OfflineBuffer, ReplayBuffer
from hybridrl.envs.factory import open_env_factory
from hybridrl.nets.targets import window_return
from hybridrl.nets.value_normalizer import ValueNormalizer
from hybridrl.runs.training.loop import learn

# One row for each of four states. The online network prefers action 1 everywhere.
ONLINE = np.array([[0.0, 1], [0, 1], [0, 1], [0, 1]])
TARGET = np.array([[0.0, 0], [90, 10], [90, 20], [90, 40]])
IDENTITY = ValueNormalizer(0.0, 1.0)


def create_sequence(actions=(0, 1, 1), terminations=(0, 0, 0), continues=(1, 1, 0), masks=None):
    flags = np.array([[terminations], [continues]], bool)
    return NStepBatch(
        {"": np.array([[0, 1, 2, 3]])}, masks, np.array([actions]), np.array([[1.0, 2, 4]]), *flags
    )


def compute_target(windows, tolerance=0, scale=IDENTITY):
    target_values = (TARGET - scale.offset) / scale.scale
    networks = [lambda parts, table=table: table[parts[""]] for table in (ONLINE, target_values)]
    (value,) = window_return(windows, *compute_double_q_bootstrap(*networks, windows, tolerance), 0.5, scale)
    return scale.offset + scale.scale * value


@pytest.mark.slow
def test_the_online_network_chooses_and_the_target_network_values():
    assert compute_target(create_sequence()) == 1 + 2 / 2 + 4 / 4 + 40 / 8


@pytest.mark.slow
def test_a_sequence_stops_at_an_action_that_is_not_greedy_within_the_tolerance():
    assert compute_target(create_sequence(actions=(0, 0, 1))) == 1 + 10 / 2
    assert compute_target(create_sequence(actions=(0, 1, 0))) == 1 + 2 / 2 + 20 / 4
    assert compute_target(create_sequence(actions=(0, 0, 0)), tolerance=1) == 8
    assert compute_target(create_sequence(actions=(0, 0, 0)), tolerance=0.9) == 6


@pytest.mark.slow
def test_a_truncated_sequence_bootstraps_and_a_termination_does_not():
    assert compute_target(create_sequence(continues=(1, 0, 0))) == 1 + 2 / 2 + 20 / 4
    assert compute_target(create_sequence(continues=(1, 0, 0), terminations=(0, 1, 1))) == 1 + 2 / 2


@pytest.mark.slow
def test_the_target_takes_the_best_allowed_action():
    masks = np.array([[[1, 1], [1, 1], [1, 1], [1, 0]]], bool)
    assert compute_target(create_sequence(masks=masks)) == 1 + 2 / 2 + 4 / 4 + 90 / 8


@pytest.mark.slow
def test_the_value_scale_does_not_change_the_target():
    assert compute_target(create_sequence(), scale=ValueNormalizer(-7.0, 4.0)) == pytest.approx(8)


@pytest.mark.slow
def test_the_action_gap_lowers_the_target_of_worse_actions_only():
    values, returns = np.array([[1.0, 5.0]]), np.array([2.0])
    assert compute_advantage_errors(values, create_sequence(actions=(0, 0, 0)), returns, 0.5) == 1 - (
        2 - 0.5 * 4
    )
    assert compute_advantage_errors(values, create_sequence(actions=(1, 0, 0)), returns, 0.5) == 5 - 2


def train_q_values(env, dataset, steps=0, iterations=None, **settings):
    """The values of every state after training, with no evaluation to select a policy."""
    env_factory, rng = open_env_factory(env), np.random.default_rng(0)
    learner = DeepHyQ(TaskSpec(env_factory.spaces, None, None), DeepHyQConfig(**settings))
    sources = MixedBuffer(
        OfflineBuffer(dataset.table), ReplayBuffer(env_factory.spaces, 10_000), OfflineRatioSchedule(0.5)
    )
    *_, state = itertools.islice(
        learn(learner, learner.init(sources, rng), sources, env_factory.create_runner(8, rng), steps, rng),
        iterations,
    )
    states = np.arange(env_factory.observation_space.n)
    return learner.policy(state).values(PolicyInput({"": states}, states, None))


@pytest.mark.slow
def test_values_are_the_discounted_optimum():
    dataset = hybridrl.collect(probes.delayed_reward, steps=300)
    values = train_q_values(
        probes.delayed_reward, dataset, iterations=2, discount=0.9, action_gap=0, tolerance=0
    )
    assert values == pytest.approx(np.array([[0.5, 0.9], [0, 1]]), abs=0.02)


@pytest.mark.slow
def test_n_step_returns_from_a_random_dataset_end_up_unbiased():
    dataset = hybridrl.collect(probes.cliff, steps=2000)
    corrected = train_q_values(probes.cliff, dataset, iterations=4)[0]
    assert (corrected.argmax(), corrected.max()) == (0, pytest.approx(0.99**2, abs=0.03))
    uncorrected = train_q_values(probes.cliff, dataset, iterations=4, tolerance=1e9)[0]
    assert uncorrected.argmax() != 0


@pytest.mark.slow
def test_a_reward_far_larger_than_any_offline_one_is_learned():
    def env():
        return probes.Scripted([[(0.001, None), (1000, None)]])

    dataset = hybridrl.collect(env, lambda observation: 0, steps=100)
    assert train_q_values(env, dataset, steps=1500)[0, 1] == pytest.approx(1000, rel=0.02)


@pytest.mark.slow
def test_a_dataset_without_any_reward_leaves_exploration_uniform():
    def env():
        return probes.Scripted([*([(0, None), (0, state + 1)] for state in range(4)), [(0, None), (1, None)]])

    dataset = hybridrl.collect(env, lambda observation: 0, steps=100)
    assert train_q_values(env, dataset, steps=2000).argmax(1).tolist() == [1] * 5


@pytest.mark.slow
def test_divergence_is_reported():
    with pytest.raises(hybridrl.RunError, match="diverged"):
        hybridrl.train(probes.delayed_reward, steps=600, settings={"learning_rate": 1e30})
