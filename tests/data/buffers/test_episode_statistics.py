import numpy as np
import pytest

import hybridrl
from hybridrl.data.buffers.episode_statistics import summarize_episodes
from hybridrl.data.buffers.transition_buffers import OfflineBuffer


def create_buffer(*episodes):
    """Each episode is its rewards, and whether it terminates."""
    rewards = np.concatenate([episode_rewards for episode_rewards, _ in episodes]).astype(float)
    ends = np.cumsum([len(episode_rewards) for episode_rewards, _ in episodes]) - 1
    terminations, truncations = np.zeros((2, len(rewards)), bool)
    terminations[ends] = [has_terminated for _, has_terminated in episodes]
    truncations[ends] = ~terminations[ends]
    observations = np.arange(len(rewards), dtype=float)[:, None]
    columns = {"observations": observations, "next_observations": observations + 1, "rewards": rewards}
    columns |= {"actions": observations % 2, "terminations": terminations, "truncations": truncations}
    return OfflineBuffer(hybridrl.load_dataset(columns).table)


def test_a_terminal_reward_bounds_the_values():
    statistics = summarize_episodes(create_buffer(([0] * 6 + [3], True), ([0] * 10, False)), 0.9, 10)
    assert statistics.scores.tolist() == [3, 0]
    assert statistics.episode_indices.tolist() == [0] * 7 + [1] * 10
    assert statistics.value_range == (0, 3)
    assert statistics.has_terminations


def test_the_range_includes_every_discounted_return_and_sustained_rewards():
    assert summarize_episodes(create_buffer(([0, 0, -1, -8], True)), 0.5, 10).value_range == (-8, 0)
    assert summarize_episodes(create_buffer(([0, 0, -8, -8], True)), 0.5, 10).value_range == (-12, 0)
    # Three nonterminal rewards of 2 in four steps, sustained over a horizon of 10.
    assert summarize_episodes(create_buffer(([2, 2, 2, 0], True)), 0.9, 10).value_range == pytest.approx(
        (0, 15)
    )


def test_a_fragment_does_not_widen_the_range():
    episode = [-100] + [0] * 19
    assert summarize_episodes(create_buffer((episode, False), ([-100], False)), 0.9, 20).value_range[0] > -200


def test_an_undiscounted_range_ends_at_the_time_limit():
    assert summarize_episodes(create_buffer(([-1] * 20, True)), 1, 50).value_range == (-47.5, 0)


def test_scores_are_comparable_at_the_time_limit():
    statistics = summarize_episodes(
        create_buffer(([-1] * 4, False), ([-1] * 4, True), ([-1] * 40, False)), 0.9, 10
    )
    assert statistics.scores == pytest.approx([-10, -4, -10])
