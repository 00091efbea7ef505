from dataclasses import replace
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from goal_env import LENGTH, Corridor

import hybridrl
from hybridrl.acting.collectors import generate_transitions
from hybridrl.acting.policies import UniformPolicy
from hybridrl.algorithms import catalogue
from hybridrl.algorithms.exploration.distillation import NoveltyBonus
from hybridrl.algorithms.hyq import HyQ
from hybridrl.data.buffers.goal_relabeling import GoalRelabeling
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, OfflineRatioSchedule
from hybridrl.data.buffers.n_step_batches import ChainedTransform, sample_batches
from hybridrl.data.buffers.transition_buffers import OfflineBuffer, ReplayBuffer
from hybridrl.envs.factory import open_env_factory


class ScalarCorridor(Corridor):
    """Its methods return one value for a whole batch, as `compute_terminated` of PointMaze does."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        self.last_goal = desired_goal
        return float(np.array_equal(achieved_goal, desired_goal))

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return self.terminates_at_goal and np.array_equal(achieved_goal, desired_goal)


class InfoCorridor(Corridor):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["scale"] * super().compute_reward(achieved_goal, desired_goal, info)


class DenseCorridor(Corridor):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)


def create_sources(make_env):
    """The replay buffer interleaves three episodes, and has wrapped around."""
    env_factory, rng = open_env_factory(make_env), np.random.default_rng(0)
    replay, runner = ReplayBuffer(env_factory.spaces, 100), env_factory.create_runner(3, rng)
    runner.start()
    for step in generate_transitions(runner, UniformPolicy(env_factory.spaces.action), rng, 180):
        replay.add(step)
    log = OfflineBuffer(hybridrl.collect(make_env, steps=60).table)
    return MixedBuffer(log, replay, OfflineRatioSchedule(0.5)), env_factory.goal_functions


def sample_transformed(transform, sources, observed_offsets=None):
    rng = np.random.default_rng(0)
    return transform.transform_batch(
        sample_batches(sources, (4, 500), 3, rng, 1, observed_offsets), sources, rng
    )


def get_positions(windows):
    """Return each sequence's first position and its goal, relative to the start of its episode."""
    first, goals = (windows.observations[name][..., 0, 0] for name in ("achieved_goal", "desired_goal"))
    return first % 10, goals - first // 10 * 10


@pytest.mark.parametrize("observed_offsets", [None, (-1,)])
@pytest.mark.parametrize(
    ("env_class", "arguments"),
    [
        (Corridor, {}),
        (Corridor, {"terminates_at_end": True}),
        (Corridor, {"terminates_at_goal": True, "goal_distance": LENGTH}),
        (ScalarCorridor, {"terminates_at_goal": True, "terminates_at_end": True}),
        (ScalarCorridor, {"terminates_at_goal": True, "goal_distance": LENGTH}),
    ],
)
def test_relabeled_sequences_are_those_of_an_episode_with_the_new_goal(
    env_class, arguments, observed_offsets
):
    sources, functions = create_sources(lambda: env_class(**arguments))
    windows = sample_transformed(GoalRelabeling(functions, 1), sources, observed_offsets).windows
    first, goals = (values[..., None] for values in get_positions(windows))
    terminates_at_goal, terminates_at_end = (
        key in arguments for key in ("terminates_at_goal", "terminates_at_end")
    )
    last = np.minimum(first + 3, goals if terminates_at_goal else LENGTH)
    positions = np.minimum(first + np.arange(1, 4), last)
    observed = np.concatenate([first, positions if observed_offsets is None else last], -1)
    assert windows.is_relabeled.all()
    assert ((first < goals) & (goals <= LENGTH)).all()
    assert (np.ptp(windows.observations["desired_goal"], axis=2) == 0).all()
    np.testing.assert_array_equal(windows.observations["achieved_goal"][..., 0] % 10, observed)
    np.testing.assert_array_equal(windows.rewards, positions == goals)
    np.testing.assert_array_equal(windows.continues, positions < last)
    np.testing.assert_array_equal(
        windows.terminations,
        (positions == goals) & terminates_at_goal | (positions == LENGTH) & terminates_at_end,
    )


def test_a_fraction_of_each_source_changes_and_the_buffers_do_not():
    sources, functions = create_sources(Corridor)
    batches = sample_transformed(GoalRelabeling(functions), sources)
    is_relabeled = batches.windows.is_relabeled
    for mask in batches.source_masks.values():
        assert is_relabeled[mask].mean() == pytest.approx(0.3, abs=0.06)
    np.testing.assert_array_equal(get_positions(batches.windows)[1] != 9, is_relabeled)
    assert not batches.windows.rewards[~is_relabeled].any()
    for buffer in sources.sources.values():
        assert (buffer.table.take(buffer.rows()).observations["desired_goal"] % 10 == 9).all()
    assert (sources.get_max_reward(), GoalRelabeling(functions).get_max_reward(sources)) == (0, 1)


@pytest.mark.parametrize(("max_offset", "expected"), [(200, [0.2] * 5), (2, [0.5, 0.5])])
def test_goals_are_uniform_over_the_next_observations(max_offset, expected):
    sources, functions = create_sources(Corridor)
    first, goals = get_positions(
        sample_transformed(GoalRelabeling(functions, 1, max_offset), sources).windows
    )
    counts = np.bincount(goals[first == 0].astype(int) - 1)
    assert counts / counts.sum() == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (InfoCorridor, "compute_reward with an empty info raised KeyError"),
        (
            lambda: gym.wrappers.TransformReward(Corridor(), lambda reward: reward - 1),
            "compute_reward contradicts",
        ),
        (lambda: DenseCorridor(LENGTH, terminates_at_goal=True), "no compute_terminated"),
    ],
)
def test_functions_that_contradict_the_stored_transitions_relabel_nothing(make_env, message, caplog):
    sources, functions = create_sources(make_env)
    transform = GoalRelabeling(functions, 1)
    assert not sample_transformed(transform, sources).windows.is_relabeled.any()
    assert transform.get_max_reward(sources) == sources.get_max_reward()
    assert sum(message in text for text in caplog.messages) == 1


def test_one_stored_reward_that_the_function_lacks_disables_relabeling():
    sources, functions = create_sources(Corridor)
    sources.replay.table.rewards[sources.replay.rows()[1]] = 10
    assert not sample_transformed(GoalRelabeling(functions, 1), sources).windows.is_relabeled.any()


def test_a_sequence_without_its_last_observation_keeps_its_goal():
    sources, functions = create_sources(lambda: Corridor(terminates_at_end=True))
    table = sources.log.table
    indices = np.where(table.terminations, table.observation_indices, table.next_observation_indices)
    sources = replace(sources, log=OfflineBuffer(replace(table, next_observation_indices=indices)))
    batches = sample_transformed(GoalRelabeling(functions, 1), sources)
    is_incomplete = batches.source_masks["offline"] & batches.windows.terminations.any(-1)
    np.testing.assert_array_equal(batches.windows.is_relabeled, ~is_incomplete)


def test_the_bonus_is_added_to_relabeled_rewards():
    class ConstantNovelty:
        def compute_novelty(self, observations):
            return np.ones((len(observations["achieved_goal"]), 1))

    sources, functions = create_sources(lambda: ScalarCorridor(terminates_at_goal=True))
    bonus = NoveltyBonus(ConstantNovelty(), weight=3, reward_power=1, reward_scale=4)
    transform = ChainedTransform((GoalRelabeling(functions, 1), bonus))
    windows = sample_transformed(transform, sources).windows
    assert windows.terminations.any()
    np.testing.assert_array_equal(windows.rewards, np.where(windows.terminations, 0.25, 3))
    assert transform.get_max_reward(sources) == 3.25


def test_goal_functions_leave_the_environment_unchanged():
    env_factory = open_env_factory(ScalarCorridor)
    env_factory.first.last_goal = None
    goals = np.arange(20.0)[:, None]
    assert env_factory.goal_functions.compute_rewards(goals, goals % 2).tolist() == [1, 1] + [0] * 18
    assert env_factory.first.last_goal is None


def test_an_environment_without_goals_or_compute_reward_has_no_goal_functions():
    class NoRewardMethod(gym.Env):
        observation_space, action_space = Corridor.observation_space, Corridor.action_space

    for env in (NoRewardMethod, gym.wrappers.FlattenObservation(Corridor())):
        assert open_env_factory(env).goal_functions is None


@pytest.mark.slow
def test_a_learner_relabels_with_workers_and_after_resuming(tmp_path, monkeypatch):
    class RecordingLearner(HyQ):
        relabeled_fractions: ClassVar = []

        def __init__(self, problem, config):
            super().__init__(problem, config)
            self.transform = GoalRelabeling(problem.goal_functions, 1)

        def update(self, state, sources, rng):
            batches = sample_transformed(self.transform, sources)
            self.relabeled_fractions.append(batches.windows.is_relabeled.mean())
            return super().update(state, sources, rng)

    monkeypatch.setitem(catalogue._REGISTERED, "recording", RecordingLearner)
    limits = {"evaluation_steps": 20, "max_envs": 4}
    run = hybridrl.train(
        Corridor,
        algo="recording",
        oracle="linear",
        horizon=LENGTH,
        steps=100,
        out=tmp_path / "run",
        workers=1,
        **limits,
    )
    fractions = RecordingLearner.relabeled_fractions
    first_count = len(fractions)
    hybridrl.resume(run, Corridor, steps=200, workers=0)
    assert 0 < first_count < len(fractions)
    assert set(fractions) == {1}
