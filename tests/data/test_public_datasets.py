"""Public datasets written by other libraries, checked against their known statistics."""

import numpy as np
import pytest
from data.dataset_samples import (
    assert_transitions_equal,
)

from hybridrl import InputError, inspect, load_dataset

pytestmark = pytest.mark.slow

# The file, its environment, then episodes, mean return, terminated episodes and transitions kept.
DATASETS = [
    ("d3rlpy/cartpole_v1.1.0.h5", "CartPole-v1", 1582, 63.1, 1448, 99_732),
    ("d3rlpy/pendulum_v1.1.0.h5", "Pendulum-v1", 500, -180.5, 0, 99_000),
    ("coach/acrobot_dataset.csv", "Acrobot-v1", 30, -326.2, 17, 9804),
    ("stable-baselines/expert_cartpole.npz", "CartPole-v1", 100, 495.3, 1, 49_428),
    ("imitation/cartpole_final.npz", "CartPole-v1", 57, 473.1, 42, 26_964),
    ("rllib/cartpole_small.json", "CartPole-v1", 3, 34.0, 3, 102),
    ("rllib/cartpole-v1.jsonl", "CartPole-v1", 3, 34.0, 3, 102),
    ("minari/D4RL/door/human-v2", None, 25, 802.8, 0, 6729),
]


@pytest.mark.parametrize(("name", "env", "episodes", "mean_return", "terminated", "transitions"), DATASETS)
def test_known_statistics_without_problems(
    public_datasets, name, env, episodes, mean_return, terminated, transitions
):
    actual = inspect(public_datasets / name, env).to_json()
    assert (actual["episodes"], actual["transitions"]) == (episodes, transitions)
    assert (actual["terminated"], actual["truncated"]) == (terminated, episodes - terminated)
    assert actual["return_mean"] == pytest.approx(mean_return, abs=0.05)
    assert actual["problems"] == []


@pytest.mark.parametrize(("name", "env"), [entry[:2] for entry in DATASETS if entry[1]])
def test_casting_after_loading_equals_loading_with_the_environment(public_datasets, name, env):
    at_once = load_dataset(public_datasets / name, env)
    assert_transitions_equal(load_dataset(load_dataset(public_datasets / name), env), at_once)
    assert load_dataset(at_once, env) is at_once


@pytest.mark.parametrize("name", [entry[0] for entry in DATASETS if entry[1] == "CartPole-v1"])
def test_cartpole_terminations_match_its_dynamics(public_datasets, name):
    rows = load_dataset(public_datasets / name, "CartPole-v1").transitions()
    position, speed, angle, spin = rows.observations.T
    falls = (np.abs(position + 0.02 * speed) > 2.4) | (np.abs(angle + 0.02 * spin) > np.radians(12))
    at_limit = rows.steps == 499  # A single flag cannot distinguish a termination here from the time limit.
    np.testing.assert_array_equal(rows.terminations[~at_limit], falls[~at_limit])


def test_unregistered_environment_is_named_but_not_built(public_datasets):
    inspection = inspect(public_datasets / "minari/D4RL/door/human-v2")
    assert (inspection.dataset.env_id, inspection.environment) == ("AdroitHandDoor-v1", None)


@pytest.mark.parametrize(
    ("name", "columns", "episodes", "rows"),
    [
        ("pusht/pusht_cchi_v7_replay.zarr.zip", {}, 206, 25_650),
        ("pusht/pusht_arrays.npz", {}, 206, 25_650),
        ("lerobot-so101", {}, 80, 8083),
        ("tclab/step_test_data.csv", {"obs": "T1,T2", "action": "Q1"}, 1, 1002),
    ],
)
def test_recordings_without_rewards_never_terminate(public_datasets, name, columns, episodes, rows):
    dataset = load_dataset(public_datasets / name, columns=columns)
    assert (dataset.terminated, dataset.truncated, len(dataset)) == (0, episodes, rows - episodes)
    assert not dataset.has_rewards
    assert ["is absent" in problem for problem in dataset.problems] == [True, True] * (
        name == "lerobot-so101"
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("atari-demo/montezuma_actions.npz", "No column is recognised as the observation"),
        ("hyq-expert/montezuma_games.json.gz", "No column is recognised as the observation"),
        ("rllib/pendulum_small.json", "compressed by RLlib as a pickle"),
    ],
)
def test_files_without_readable_observations_are_rejected(public_datasets, name, cause):
    with pytest.raises(InputError, match=cause):
        load_dataset(public_datasets / name)
