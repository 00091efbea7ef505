import gc

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hybridrl
from hybridrl.acting.collectors import generate_transitions
from hybridrl.acting.policies import UniformPolicy
from hybridrl.data.buffers.elite_view import EliteView
from hybridrl.data.buffers.episode_statistics import summarize_episodes
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, OfflineRatioSchedule
from hybridrl.data.buffers.n_step_batches import sample_batches
from hybridrl.data.buffers.priorities import Priorities
from hybridrl.data.buffers.transition_buffers import OfflineBuffer, ReplayBuffer
from hybridrl.envs.factory import open_env_factory


class Counter(gym.Env):
    """Observes (a number unique to the episode, the step), gives `reward`, and ends at random."""

    observation_space, action_space = gym.spaces.Box(0, np.inf, (2,), np.float64), gym.spaces.Discrete(2)

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.random(), 0])
        return self.state, {}

    def step(self, action):
        self.state[1] += 1  # In place, as many real environments do.
        return self.state, self.reward, *(self.np_random.random(2) < 0.15), {}


def create_filled_replay(capacity, steps, runner=3, is_prioritized=False, env=Counter):
    env_factory, rng = open_env_factory(env), np.random.default_rng(capacity)
    replay, runner = ReplayBuffer(env_factory.spaces, capacity), env_factory.create_runner(runner, rng)
    if is_prioritized:
        replay.enable_priorities(1.0)
    runner.start()
    for step in generate_transitions(runner, UniformPolicy(env_factory.spaces.action), rng, steps):
        replay.add(step)
    return replay


def mixture(schedule, steps=30):
    dataset = hybridrl.collect(Counter, steps=500, env_args={"reward": -1.0})
    return MixedBuffer(OfflineBuffer(dataset.table), create_filled_replay(1000, steps), schedule)


@pytest.mark.slow
@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(30, 200), st.integers(6, 400), st.integers(1, 5), st.booleans())
def test_sequences_follow_true_successors_even_after_the_ring_wraps(capacity, steps, runner, is_prioritized):
    replay = create_filled_replay(capacity, steps, runner, is_prioritized)
    windows = sample_batches(
        MixedBuffer(None, replay, OfflineRatioSchedule(0)), (1, 200), 3, np.random.default_rng(0)
    ).windows
    moves = np.diff(windows.observations[""][0], axis=1)
    counts = np.insert(windows.continues[0, :, :-1], 0, True, axis=1)
    assert (moves[..., 0] == 0).all()
    assert (moves[..., 1] == counts).all()
    assert not (windows.continues & windows.terminations).any()
    assert len(replay) == len(replay.rows()) <= min(capacity, steps)


def test_the_replay_buffer_stores_each_observation_once():
    replay = create_filled_replay(1000, 300)
    episodes = len(np.unique(replay.table.episode_ids[replay.rows()]))
    assert replay.table.observations[""].any(axis=1).sum() == 300 + episodes


@pytest.mark.parametrize("offline_ratio", [0, 0.003, 0.3, 0.5, 1])
def test_minibatches_keep_any_offline_ratio_whatever_the_sizes(offline_ratio):
    batches = sample_batches(
        mixture(OfflineRatioSchedule(offline_ratio)), (2000, 16), 1, np.random.default_rng(0)
    )
    from_log = batches.windows.rewards[..., 0] == -1
    assert from_log.mean() == pytest.approx(offline_ratio, rel=0.15 if offline_ratio < 0.01 else 0.01)
    assert np.ptp(from_log.sum(axis=1)) <= 1
    assert (from_log == batches.source_masks.get("offline", False)).all()


def test_the_offline_ratio_follows_its_schedule():
    schedule = OfflineRatioSchedule(0.9, 0.1, steps=120)
    offline_ratios = [mixture(schedule, steps).get_ratios()["offline"] for steps in (30, 60, 300)]
    assert offline_ratios == pytest.approx([0.7, 0.5, 0.1])


def test_rows_are_drawn_in_proportion_to_priority():
    priorities, rows = Priorities(5000, exponent=0.5), np.array([3, 300, 4999])
    priorities.update(rows, np.array([1.0, -4, 25]))
    drawn = priorities.sample_indices(40_000, np.random.default_rng(0))
    assert [(drawn == row).mean() for row in rows] == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.01)
    assert np.isin(drawn, rows).all()


def test_full_importance_weights_undo_priorities_and_keep_the_offline_ratio():
    sources, rng = mixture(OfflineRatioSchedule(0.5)), np.random.default_rng(0)
    sources.log.enable_priorities(1.0)
    sources.log.priorities.update(np.arange(250), np.full(250, 9.0))
    batches = sample_batches(sources, (100, 100), 1, rng, importance_exponent=1)
    weights, is_favored = (
        element[batches.source_masks["offline"]] for element in (batches.weights, batches.row_indices < 250)
    )
    assert is_favored.mean() == pytest.approx(0.9, abs=0.02)
    assert (weights * is_favored).mean() == pytest.approx(0.5, abs=0.04)
    assert weights.sum() == pytest.approx(batches.weights.sum() / 2)


def test_large_observations_land_in_the_indices_of_their_source():
    class Screen(Counter):
        observation_space = gym.spaces.Box(-np.inf, np.inf, (2, 2000))

        def reset(self, **arguments):
            observation, info = super().reset(**arguments)
            return observation[:, None].repeat(2000, axis=1), info

        def step(self, action):
            observation, *rest = super().step(action)
            return observation[:, None].repeat(2000, axis=1), *rest

    dataset = OfflineBuffer(hybridrl.collect(Screen, steps=100).table)
    sources = MixedBuffer(dataset, create_filled_replay(200, 100, env=Screen), OfflineRatioSchedule(0.5))
    batches = sample_batches(sources, (5, 40), 2, np.random.default_rng(0))
    for origin in ("offline", "online"):
        indices = batches.source_masks[origin]
        expected = sources.sources[origin].table.take(batches.row_indices[indices]).observations[""]
        assert np.array_equal(batches.windows.observations[""][indices][:, 0], expected)


@pytest.mark.slow
def test_gathering_leaves_nothing_for_the_garbage_collector():
    sources, rng = mixture(OfflineRatioSchedule(0.5)), np.random.default_rng(0)
    sample_batches(sources, (4, 16), 3, rng)
    gc.collect()
    sample_batches(sources, (4, 16), 3, rng)
    assert gc.collect() == 0


@pytest.mark.parametrize("capacity", [60, 1000])
def test_interleaved_and_evicted_episodes_are_grouped_by_their_links(capacity):
    replay = create_filled_replay(capacity, steps=300)
    statistics = summarize_episodes(replay, 0.9, None)
    episode_ids = replay.table.episode_ids
    assert np.array_equal(
        episode_ids[statistics.last_rows][statistics.episode_indices], episode_ids[replay.rows()]
    )
    assert len(statistics.last_rows) == len(np.unique(episode_ids[replay.rows()]))
    assert 0 <= (~statistics.has_ended).sum() <= 3


def test_an_elite_view_has_its_fraction_and_skips_evicted_rows():
    replay, rng = create_filled_replay(200, steps=900), np.random.default_rng(0)
    row, evicted_row = replay.rows()[0], np.setdiff1d(np.arange(200), replay.rows())[0]
    rows = EliteView(replay, np.array([row]), 0.4).sample_indices(20_000, rng)
    assert (rows == row).mean() == pytest.approx(0.4 + 0.6 / len(replay), abs=0.02)
    assert replay.contains(EliteView(replay, np.array([evicted_row]), 0.9).sample_indices(500, rng)).all()
    recent_rows = EliteView(replay, rows[:0], 0, recency_bias=1).sample_indices(20_000, rng)
    assert replay.compute_recency(recent_rows).mean() == pytest.approx(2 / 3, abs=0.04)
