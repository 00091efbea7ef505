"""The offline dataset's return statistics are comparable with the environment's, or give the cause."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

from hybridrl import inspect, load_dataset
from hybridrl.data.inspection import Inspection
from hybridrl.data.preprocessing.terminations import EpisodeLimits
from hybridrl.runs.storage import serialization
from hybridrl.runs.training.offline_data import OfflineData
from hybridrl.runs.training.reward_function import open_reward

CAUSE = "log_not_comparable_cause"


def make_episodes(*lengths, end="terminated", reward=1.0, first_step=0):
    """Return CartPole-shaped arrays without next observations. `end` is the flag on each last row."""
    steps = np.concatenate([np.arange(length) for length in lengths])
    is_last = np.append(steps[1:] == 0, True)
    return {
        "obs": np.zeros((len(steps), 4)),
        "action": steps % 2,
        "reward": np.full(len(steps), reward),
        "step": steps + first_step,
        "episode": np.cumsum(steps == 0),
        "terminated": is_last & (end == "terminated"),
        "truncated": is_last & (end == "truncated"),
    }


def omit(arrays, name):
    return {key: values for key, values in arrays.items() if key != name}


def bind(source, time_limit=500, reward=None):
    dataset = load_dataset(source, "CartPole-v1")
    return OfflineData.from_dataset(dataset).bind(
        EpisodeLimits(time_limit), reward and open_reward(reward, dataset.spaces)
    )


def summarize(source, time_limit=500, episode_limit=None, reward=None, env_rows=None):
    return bind(source, time_limit, reward).summarize_returns(episode_limit, env_rows)


def get_env_rows(**arguments):
    arrays = make_episodes(300, **arguments)
    return load_dataset(arrays | {"next_obs": arrays["obs"]}, "CartPole-v1").table.take(slice(None))


@pytest.fixture(scope="module")
def interrupted_expert():
    """A perfect controller on 32 instances for 600 steps: one complete and one interrupted episode each."""
    env, steps = gym.make_vec("CartPole-v1", 32), []
    observations, _ = env.reset(seed=0)
    for _ in range(600):
        actions = (observations @ [0.1, 0.5, 10, 2] > 0).astype(int)
        next_observations, *outcome, _ = env.step(actions)
        steps.append((np.arange(32), observations.copy(), actions, *outcome))
        observations = next_observations
    names = ("env_id", "obs", "action", "reward", "terminated", "truncated")
    return dict(zip(names, map(np.concatenate, zip(*steps, strict=True)), strict=True))


def test_interrupted_episodes_are_not_counted(interrupted_expert):
    assert summarize(interrupted_expert) == {
        "log_return_mean": 500,
        "log_return_std": 0,
        "log_return_worst": 500,
        "log_return_best": 500,
        "log_episodes": 32,
        CAUSE: None,
    }
    report = inspect(interrupted_expert, "CartPole-v1").to_json()
    assert (report["episodes"], report["whole_episodes"], report["return_mean"]) == (64, 32, 500)


def test_statistics_survive_saving_and_storing(interrupted_expert, tmp_path):
    dataset, expected = load_dataset(interrupted_expert, "CartPole-v1"), summarize(interrupted_expert)
    dataset.save(tmp_path / "saved.npz")
    assert summarize(tmp_path / "saved.npz") == expected
    serialization.save(tmp_path / "inputs", bind(dataset, reward=lambda *_: 0).to_storable())
    stored = serialization.load(tmp_path / "inputs", dataset.spaces.observation).to_runtime()
    as_released = replace(stored, episode_fields=None)
    for data in (stored, as_released):
        assert data.bind(EpisodeLimits(500), None).summarize_returns(None) == expected
    assert stored.concatenate(as_released).summarize_returns(500) == expected | {"log_episodes": 64}


def test_censoring_does_not_favor_short_episodes():
    """Episodes last 2 or 20 steps with equal probability, and each instance is recorded for 30 steps."""
    lengths = np.random.default_rng(0).choice([2, 20], (1000, 15))
    is_last = np.zeros((1000, 301), bool)
    np.put_along_axis(is_last, lengths.cumsum(axis=1) - 1, True, axis=1)
    arrays = omit(omit(make_episodes(30_000), "step"), "episode")
    arrays |= {"env_id": np.arange(30_000) // 30, "terminated": is_last[:, :30].ravel()}
    summary = summarize(arrays)
    standard_error = summary["log_return_std"] / summary["log_episodes"] ** 0.5
    assert summary["log_return_mean"] == pytest.approx(11, abs=4 * standard_error)
    assert inspect(arrays).return_statistics.returns.mean() < 11 - 8 * standard_error
    assert summary[CAUSE] is None


def test_episodes_without_their_start_or_with_a_gap_are_not_counted():
    with_gap = {name: np.delete(values, 3, axis=0) for name, values in make_episodes(9).items()}
    summary = summarize([make_episodes(5, first_step=40), with_gap, make_episodes(10, 20)])
    assert (summary["log_return_mean"], summary["log_episodes"], summary[CAUSE]) == (15, 2, None)


def test_both_sides_have_the_same_step_limit():
    arrays = make_episodes(500, 500, end="truncated")
    for time_limit, episode_limit, expected in [
        (200, None, 200),
        (200, 300, 200),
        (500, 50, 50),
        (500, 500, 500),
    ]:
        summary = summarize(arrays, time_limit, episode_limit)
        assert (summary["log_return_mean"], summary["log_return_best"], summary[CAUSE]) == (
            expected,
            expected,
            None,
        )
    assert inspect(arrays, "CartPole-v1", env_args={"max_episode_steps": 200}).to_json()["return_mean"] == 200


@pytest.mark.parametrize(
    ("source", "cause", "worst", "best"),
    [
        ([make_episodes(200, 200, end="truncated"), make_episodes(500)], "limit of 200 steps", 200, 500),
        (make_episodes(499, 499, end="truncated"), "limit of 499 steps", 499, 499),
        ([make_episodes(10, 20), make_episodes(300, end=None)], "longest episodes, 33%", 10, 300),
        ([make_episodes(10, 20, 30, end="truncated"), make_episodes(90)], "3 of 4 logged", 90, 90),
        (make_episodes(300, end=None, reward=-1), "no whole episode", -300, -300),
        (make_episodes(10, 20, reward=0), "Every reward in the log is 0", 0, 0),
        (omit(make_episodes(10, 20), "reward"), "no rewards", None, None),
    ],
)
def test_incomparable_dataset_gives_cause_and_range(source, cause, worst, best):
    summary = summarize(source)
    assert cause in summary[CAUSE]
    assert (summary["log_return_worst"], summary["log_return_best"]) == (worst, best)
    inspection = Inspection(load_dataset(source, "CartPole-v1"), None, [], step_limit=500)
    assert inspection.to_json()["not_comparable_cause"] == summary[CAUSE]


def test_shorter_dataset_limit_is_comparable_under_that_episode_limit():
    summary = summarize([make_episodes(200, 200, end="truncated"), make_episodes(50)], episode_limit=200)
    assert (summary["log_return_mean"], summary[CAUSE]) == (150, None)


def test_environment_without_time_limit_may_truncate_its_own_episodes():
    arrays = make_episodes(50, 50, end="truncated")
    summary = summarize(arrays, time_limit=None)
    assert (summary["log_return_mean"], summary[CAUSE]) == (50, None)
    assert "limit of 50 steps" in summarize(arrays, time_limit=None, env_rows=get_env_rows())[CAUSE]


def test_reward_function_gives_the_statistics_of_a_reward_column():
    sources = [make_episodes(500, 500, end="truncated"), make_episodes(7), make_episodes(3, end=None)]
    summary = summarize(
        [omit(arrays, "reward") for arrays in sources], reward=lambda *_: 1, env_rows=get_env_rows()
    )
    assert summary == summarize(sources)
    assert (summary["log_episodes"], summary["log_return_best"], summary[CAUSE]) == (3, 500, None)


def test_reward_function_that_differs_from_the_environment():
    arrays, arguments = make_episodes(10, 20), {"reward": lambda *_: 2, "env_rows": get_env_rows()}
    assert summarize(arrays, **arguments) == summarize(arrays)
    assert "1 on a step where the function gives 2" in summarize(omit(arrays, "reward"), **arguments)[CAUSE]


def test_reward_function_scores_a_last_row_without_next_observation():
    arrays = omit(make_episodes(500, 500, end="truncated"), "reward")
    summary = summarize(arrays, reward=lambda observation, action, next_observation: 1 + next_observation[0])
    assert (summary["log_return_mean"], summary[CAUSE]) == (500, None)
