"""Environment arguments across train, resume and evaluate: types are restored, credentials are not stored."""

import json
import shutil
from pathlib import Path

import gymnasium
import pytest

import hybridrl
from hybridrl import InputError
from hybridrl.core import credentials
from hybridrl.runs.storage.model_files import open_model, write_model

pytestmark = pytest.mark.slow

ENV_ID = "RemoteGrid-v0"
KEY, ROTATED_KEY = "FAKE-KEY-12345", "FAKE-KEY-67890"
ENV_ARGS = {"goal": (1, 2), "api_key": KEY}


class RemoteGrid(gymnasium.Env):
    """Pays 1 at `goal`. After `steps_until_failure` steps, it raises an error that quotes `api_key`."""

    observation_space, action_space, horizon = gymnasium.spaces.Discrete(9), gymnasium.spaces.Discrete(2), 4
    steps_until_failure = float("inf")

    def __init__(self, api_key, goal=(2, 2)):
        assert api_key in (KEY, ROTATED_KEY)
        self.api_key, self.goal = api_key, goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = (0, 0)
        return 0, {}

    def step(self, action):
        RemoteGrid.steps_until_failure -= 1
        if RemoteGrid.steps_until_failure < 0:
            raise ConnectionError(f"{self.api_key} has expired")
        row, column = self.position
        self.position = (min(row + (action == 0), 2), min(column + (action == 1), 2))
        is_goal = self.position == self.goal
        return 3 * self.position[0] + self.position[1], float(is_goal), is_goal, False, {}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    gymnasium.register(ENV_ID, f"{__name__}:RemoteGrid", max_episode_steps=4)
    directory = tmp_path_factory.mktemp("outputs")
    dataset = hybridrl.collect(ENV_ID, steps=200, env_args=ENV_ARGS, out=directory / "dataset.parquet")
    experience = directory / "experience.npz"
    yield hybridrl.train(
        ENV_ID, dataset, env_args=ENV_ARGS, steps=100, out=directory / "run", save_experience=experience
    )
    del gymnasium.registry[ENV_ID]


@pytest.fixture
def run_directory(finished_run, tmp_path, monkeypatch):
    """A copy of the run, in a process that has not seen its credential."""
    monkeypatch.setattr(credentials, "_known_credentials", set())
    monkeypatch.setattr(RemoteGrid, "steps_until_failure", float("inf"))
    return Path(shutil.copytree(finished_run.folder, tmp_path / "run"))


def find_leaks(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return [path.name for path in paths if b"FAKE-KEY" in path.read_bytes()]


def test_no_output_contains_the_credential(finished_run):
    directory = finished_run.folder.parent
    hybridrl.export(finished_run, onnx=directory / "policy.onnx")
    for name in ("dataset.parquet", "experience.npz"):  # They may be compressed.
        dataset = hybridrl.load_dataset(directory / name)
        assert dataset.env_id == ENV_ID
        assert KEY not in repr(dataset.env_args)
    dataset.save(directory / "minari" / "grid-v0")
    hybridrl.Dataset.from_transitions(dataset.table.take(range(8)), dataset.spaces, ENV_ID, ENV_ARGS).save(
        directory / "minari" / "direct-v0"
    )
    assert find_leaks(directory) == []


def test_the_credential_is_requested_by_name(finished_run, run_directory):
    for call in (
        lambda: hybridrl.evaluate(run_directory),
        lambda: hybridrl.resume(run_directory, steps=200),
        lambda: hybridrl.train(data=finished_run.folder.with_name("dataset.parquet")),
    ):
        with pytest.raises(InputError, match=r"needs api_key again.*--env-arg api_key=\.\.\."):
            call()


def test_a_tuple_is_restored_and_a_rotated_credential_is_no_change(run_directory):
    env_args = {"api_key": ROTATED_KEY}
    assert hybridrl.evaluate(run_directory, env_args=env_args, episodes=2)["return_mean"] == 1
    summary = hybridrl.resume(run_directory, env_args=env_args, steps=200).summary
    assert summary["return_mean"] == 1
    assert not [problem for problem in summary["problems"] if "arguments" in problem]


def test_a_changed_argument_is_reported_without_the_credential(run_directory):
    summary = hybridrl.resume(run_directory, env_args={"api_key": KEY, "goal": (2, 1)}, steps=200).summary
    assert [problem for problem in summary["problems"] if "(2, 1)" in problem and "(1, 2)" in problem]
    assert find_leaks(run_directory) == []


def test_an_error_that_quotes_the_credential_is_redacted(run_directory, caplog):
    RemoteGrid.steps_until_failure = 150
    with pytest.raises(hybridrl.RunError, match="<redacted> has expired"):
        hybridrl.resume(run_directory, env_args={"api_key": KEY}, steps=2000, workers=0)
    assert "<redacted> has expired" in (run_directory / "stopped.json").read_text()
    assert "--env-arg api_key=..." in caplog.text
    assert find_leaks(run_directory) == []


def test_a_credential_that_an_earlier_release_stored_is_used_but_not_copied(run_directory, tmp_path):
    def update_json(name, **entries):
        path = run_directory / name
        path.write_text(json.dumps(json.loads(path.read_text()) | entries))

    problems = [f"The simulator rejected {KEY} once."]
    update_json("run.json", env_args={"api_key": KEY}, problems=problems)
    update_json("summary.json", problems=problems)
    with open_model(path := run_directory / "policy.safetensors", 99, "policy") as (
        spaces,
        details,
        arrays,
    ):
        details["origin"]["env_args"] = {"api_key": KEY}
    write_model(path, details["format_version"], spaces, details, arrays)

    (outputs := tmp_path / "outputs").mkdir()
    hybridrl.report(run_directory, outputs / "report.html")
    hybridrl.export(run_directory, onnx=outputs / "policy.onnx")
    hybridrl.load_policy(run_directory).save(outputs / "policy.safetensors")
    hybridrl.retrain(
        run_directory, hybridrl.collect(ENV_ID, steps=20, env_args=ENV_ARGS), out=outputs / "run"
    )
    assert hybridrl.evaluate(run_directory, episodes=2)["episodes"] == 2
    hybridrl.resume(run_directory, steps=200)
    assert find_leaks(tmp_path) == []
