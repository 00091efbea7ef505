"""The comparison of a dataset with online transitions."""

import gymnasium as gym
import pytest
from dynamics_samples import balance_pole, record_cartpole, record_log

from hybridrl import load_dataset
from hybridrl.data.buffers.transition_buffers import OfflineBuffer
from hybridrl.data.dynamics.online import compare_with_experience, is_comparison_due


def compare(arrays, compares_rewards=True):
    dataset, experience = (load_dataset(source, "CartPole-v1") for source in (arrays, record_cartpole()))
    return compare_with_experience(
        dataset.table, OfflineBuffer(experience.table), dataset.spaces, False, compares_rewards
    )


def test_another_policy_is_no_mismatch():
    assert compare(record_log(gym.make("CartPole-v1"), 2, balance_pole)) is None


def test_another_termination_rule_is_a_mismatch():
    assert "terminations differ" in compare(record_cartpole(threshold=0.1))


def test_rewards_are_compared_only_on_request():
    arrays = record_cartpole() | {"reward": 3 * record_cartpole()["reward"]}
    assert "times 3" in compare(arrays) and compare(arrays, compares_rewards=False) is None


@pytest.mark.parametrize(("steps", "is_due"), [(8191, False), (8192, True), (16_384, False), (32_768, True)])
def test_schedule_multiplies_by_four(steps, is_due):
    assert is_comparison_due(steps - 1, steps) == is_due
