"""Run the main job and then the named tasks in an installation from `installs.py`. Each extra has a task."""

import importlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import hybridrl

ENV, TARGET = "CartPole-v1", 150
TINY = {"steps": 100, "settings": {"check_episodes": 4, "test_episodes": 4}}


def balance(observation):
    return int(observation[2] + observation[3] > 0)


def run_main_job():
    assert Path(hybridrl.__file__).is_relative_to(sys.prefix), hybridrl.__file__
    hybridrl.collect(ENV, [balance, "random"], steps=2000, out="log.csv")
    train = f"train --env {ENV} --data log.csv --target-return {TARGET} --steps 5000 --out run"
    command = [Path(sys.executable).with_name("hybridrl"), *train.split(), "--set", "test_episodes=10"]
    process = subprocess.run(command, text=True, stderr=subprocess.PIPE)
    is_quiet = all(line.startswith("step ") for line in process.stderr.splitlines())  # No library warns.
    assert process.returncode == 0 and is_quiet, process.stderr
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["reached_target"] and Path("run/report.html").exists()
    assert hybridrl.load_policy("run").act(np.zeros(4, np.float32)) in (0, 1)
    return summary["return_mean"]


def formats():
    """Use the base dependencies that the main job leaves out."""
    dataset = hybridrl.load_dataset("log.csv", env=ENV)
    for name in ("log.parquet", "log.h5", "log.npz", "datasets/plain/pole-v0"):
        dataset.save(name)
        assert len(hybridrl.load_dataset(name, env=ENV)) == len(dataset)
    hybridrl.reproduce("recovery", "recovery", settings={"seeds": 2})
    assert Path("recovery/table.csv").exists()


def atari():
    from hybridrl.experiments.atari.games import GAMES_DIRECTORY, load_games

    game = "ALE/MontezumaRevenge-v5"
    assert len(hybridrl.collect(game, ["random"], steps=20)) == 20
    assert load_games(GAMES_DIRECTORY / "montezuma_revenge.json.gz")[0] == game


def minari():
    os.environ["MINARI_DATASETS_PATH"] = "datasets"
    hybridrl.collect(ENV, ["random"], steps=100, out="datasets/mine/pole-v0")
    dataset = importlib.import_module("minari").load_dataset("mine/pole-v0")
    assert dataset.total_steps == len(hybridrl.load_dataset(dataset)) == 100


def onnx():
    assert hybridrl.export("run", onnx="policy.onnx").exists()  # Export validates it in ONNX Runtime.


def plot():
    hybridrl.reproduce("recovery", settings={"seeds": 2}).figure.savefig("recovery.png")
    assert Path("recovery.png").stat().st_size


def ray():
    """Connect to nothing: with Ray there, only import it."""
    if importlib.util.find_spec("ray"):
        importlib.import_module("ray")
    else:
        hybridrl.train(ENV, ray="127.0.0.1:6379", **TINY)


def sklearn():
    hybridrl.train(ENV, "log.csv", horizon=2, oracle="trees", out="trees", **TINY)
    assert hybridrl.load_policy("trees").act(np.zeros(4, np.float32)) in (0, 1)


def video():
    from hybridrl.runs.video import record_video

    for name in ("episode.mp4", "episode.webm", "episode.gif"):
        record_video("run", ENV, name, episode_limit=3)
        assert Path(name).stat().st_size


def get_install_commands():
    """Return the command in each feature's error for its missing extra. Minari's datasets need none."""
    commands = []
    for feature in (atari, onnx, plot, ray, sklearn, video):
        try:
            feature()
        except hybridrl.InputError as error:
            commands.append(str(error).partition(f"needs the '{feature.__name__}' extra. Run: ")[2])
            assert commands[-1] and "hybrid-rl" not in commands[-1], error
        else:
            raise AssertionError(f"{feature.__name__} ran without its extra.")
    return commands


def install_extras():
    for command in get_install_commands():
        subprocess.run(command, shell=True, check=True)
    importlib.invalidate_caches()


if __name__ == "__main__":
    score = run_main_job()
    for task in sys.argv[1:]:
        globals()[task]()
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in ("jax", "numpy", "gymnasium")
    )
    print(f"Return {score:.0f} with {versions}")
