"""A saved reward labels datasets for other learners, and one that a release wrote must keep its values.

Run this file to add a directory for each new entry of RELEASES. Never rewrite an old one.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import probes
import pytest
import safetensors.numpy

import hybridrl
from hybridrl.runs.storage.saved_reward import REWARD_FILE
from hybridrl.runs.training.reward_function import open_reward

RELEASED = Path(__file__).parents[2] / "released" / "rewards"
QUICK = {"test_episodes": 10, "check_episodes": 4}
SMALL = {"hidden": [8], "reward_hidden": [8]}
RELEASES = {
    "1-table": ("FrozenLake-v1", {}),
    "1-choice": ("CartPole-v1", SMALL),
    "1-continuous": ("Pendulum-v1", SMALL),
}


def compute_labels(reward, dataset):
    return open_reward(reward, dataset.spaces).relabel_table(dataset.table).rewards


@pytest.mark.parametrize("name", RELEASES)
def test_a_released_reward_still_labels_as_it_did(name):
    dataset = hybridrl.load_dataset(RELEASED / name / "labelled.npz")
    assert compute_labels(RELEASED / name, dataset) == pytest.approx(dataset.table.rewards, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, False])
def test_deep_hyq_trains_from_a_reward_free_dataset_with_a_saved_reward(exact, tmp_path):
    def env():  # The expert takes the longer path, which has the lowest return.
        return probes.Scripted([[(2, None), (0, 1)], [(1, None), (3, None)]])

    def without_rewards(policy):
        columns = vars(hybridrl.collect(env, policy, steps=100).transitions())
        return {name: values for name, values in columns.items() if values is not None and name != "rewards"}

    settings = QUICK | {"exact": exact}
    hybridrl.train(
        env, without_rewards(lambda state: 1 - state), algo="irl", steps=500, out=tmp_path, settings=settings
    )
    for reward in (str(tmp_path), tmp_path / REWARD_FILE):
        run = hybridrl.train(env, without_rewards("random"), reward=reward, steps=100, settings=QUICK)
        assert (run.summary["algo"], run.metrics[-1]["return_mean"]) == ("deep-hyq", 1)


def rewrite_reward(directory, description=(), drop=None):
    with safetensors.safe_open(RELEASED / "1-choice" / REWARD_FILE, "numpy") as stored:
        header = json.dumps(json.loads(stored.metadata()["hybridrl"]) | dict(description))
        arrays = {name: stored.get_tensor(name) for name in stored.keys() if name != drop}  # noqa: SIM118
    safetensors.numpy.save_file(arrays, directory / REWARD_FILE, {"hybridrl": header})
    return directory


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda directory: directory, "no reward at"),
        (lambda directory: 3, "function or a run directory"),
        (lambda directory: RELEASED / "1-table", "observations are categorical"),
        (lambda directory: RELEASED / "1-choice" / "labelled.npz", "not a hybridrl reward"),
        (lambda directory: rewrite_reward(directory, {"format_version": 99}), "Upgrade"),
        (lambda directory: rewrite_reward(directory, {"ending_weight": "nan"}), "not finite"),
        (lambda directory: rewrite_reward(directory, drop="weight/hidden0"), "damaged"),
    ],
)
def test_invalid_arguments_are_rejected(make, message, tmp_path):
    with pytest.raises(hybridrl.InputError, match=message):
        hybridrl.train("CartPole-v1", reward=make(tmp_path))


if __name__ == "__main__":
    for name, (env, settings) in RELEASES.items():
        if not (directory := RELEASED / name).exists():
            dataset = hybridrl.collect(env, steps=60)
            with tempfile.TemporaryDirectory() as run:
                hybridrl.train(env, dataset, algo="irl", steps=500, out=run, settings=QUICK | settings)
                directory.mkdir(parents=True)
                shutil.copy(Path(run) / REWARD_FILE, directory)
            np.copyto(dataset.table.rewards, compute_labels(directory, dataset))
            dataset.save(directory / "labelled.npz")
