import numpy as np
import probes
import pytest
from algorithms.value_support import (
    IDENTITY,
    create_batch,
    create_constant_q_network,
    create_rule,
    make_extrapolation_probe,
)
from gymnasium import spaces

import hybridrl
from hybridrl.algorithms.dqfd import DqfdConfig, MarginQLearning
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, OfflineRatioSchedule
from hybridrl.data.buffers.n_step_batches import sample_batches
from hybridrl.data.buffers.transition_buffers import OfflineBuffer, ReplayBuffer

SHORT = {"check_episodes": 2, "test_episodes": 2}


def compute_loss_and_error(batch, l2=0):
    config = DqfdConfig(discount=0.5, n_step_weight=2, margin_weight=3, margin=0.75, l2=l2)
    rule = create_rule(MarginQLearning, config, spaces.Discrete(3))
    loss, errors = rule.loss(
        create_constant_q_network([1, 2, 3]), create_constant_q_network([90, 16, 8]), batch, IDENTITY
    )
    return float(loss), errors.item()


@pytest.mark.slow
def test_the_loss_adds_both_targets_the_margin_and_the_norm():
    # The online network picks action 2, which the target network values at 8. The sequence is not truncated.
    one_step, n_step, margin = 2 - (1 + 8 / 2), 2 - (1 + 2 / 2 + 12 / 4 + 8 / 8), 3 + 0.75 - 2
    batch = create_batch(actions=[1, 0, 0], rewards=[1.0, 2, 12], weight=0.5)
    expected = 0.5 * (one_step**2 + 2 * n_step**2 + 3 * margin) + 0.25 * (2**2 + 1 + 2**2 + 3**2)
    assert compute_loss_and_error(batch, l2=0.25) == pytest.approx((expected, one_step))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "details", "margin"),
    [(0, {}, 2.75), (0, {"from_log": False}, 0), (0, {"masks": [1, 1, 0]}, 1.75), (2, {}, 0)],
)
def test_the_margin_is_for_the_dataset_and_against_allowed_actions(action, details, margin):
    batch = create_batch([action], rewards=[action + 1.0], ends=True, **details)  # No Bellman error.
    assert compute_loss_and_error(batch) == pytest.approx((3 * margin, 0))


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "expected"), [({}, -1), ({"margin_weight": 0}, -9)])
def test_the_margin_makes_pretraining_follow_the_demonstrations(settings, expected):
    dataset = hybridrl.collect(make_extrapolation_probe, lambda observation: 0, steps=300)
    run = hybridrl.train(make_extrapolation_probe, dataset, algo="dqfd", steps=8, settings=SHORT | settings)
    assert (run.metrics[0]["online_steps"], run.metrics[0]["return_mean"]) == (0, expected)


@pytest.mark.slow
def test_it_outgrows_poor_demonstrations_whose_ratio_follows_their_bonus():
    dataset = hybridrl.collect(probes.delayed_reward, lambda observation: 0, steps=100)
    with_bonus, without = (
        hybridrl.train(
            probes.delayed_reward, dataset, algo="dqfd", steps=1500, settings=SHORT | extra
        ).metrics
        for extra in ({"epsilon": 0.5}, {"epsilon": 0.5, "priority_bonus": 0})
    )
    assert (with_bonus[0]["return_mean"], with_bonus[-1]["return_mean"]) == (0.5, 1)
    assert with_bonus[0]["offline_share"] == 1
    assert with_bonus[-1]["offline_share"] > 1.3 * without[-1]["offline_share"]


def create_pooled_buffer(offline_ratio=0.5):
    """Ten offline and thirty online transitions."""
    dataset, fresh = (hybridrl.collect(probes.shifted_actions, steps=steps) for steps in (10, 30))
    replay = ReplayBuffer(dataset.spaces, 100)
    replay.add(fresh.table.take(np.arange(30)))
    return MixedBuffer(OfflineBuffer(dataset.table), replay, OfflineRatioSchedule(offline_ratio)).as_pooled()


@pytest.mark.parametrize(
    ("offline_ratio", "expected"),
    [(0.9, {"offline": 0.25, "online": 0.75}), (0, {"online": 1}), (1, {"offline": 1})],
)
def test_a_pool_gives_every_row_in_use_the_same_probability(offline_ratio, expected):
    assert create_pooled_buffer(offline_ratio).get_ratios() == expected


def test_a_prioritized_pool_is_drawn_and_reweighted_as_one_buffer():
    sources, rng = create_pooled_buffer(), np.random.default_rng(0)
    for source in sources.get_active_buffers():
        source.enable_priorities(1.0)
    sample_batches(sources, (10, 100), 1, rng).update_priorities(
        sources, np.full((10, 100), -0.999), offline_bonus=8
    )
    assert sources.get_ratios()["offline"] == pytest.approx(10 * 9 / (10 * 9 + 30))
    drawn = sample_batches(sources, (10, 100), 1, rng, importance_exponent=1)
    assert drawn.source_masks["offline"].mean() == pytest.approx(0.75, abs=0.01)
    assert (drawn.weights * drawn.source_masks["offline"]).mean() == pytest.approx(0.25, abs=0.01)
