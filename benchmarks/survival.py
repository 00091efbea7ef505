"""Do runs survive being killed, what do checkpoints cost, and what do workers gain?

python benchmarks/survival.py kills [--runs 50]
python benchmarks/survival.py cost [--steps 1000000]
python benchmarks/survival.py workers
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from measuring import create_parser, get_peak_bytes

import hybridrl
from hybridrl.runs.storage import serialization

INTERVAL = 0.1
KILLED_RUN_SETTINGS = {
    "steps": 6000,
    "checkpoint_seconds": INTERVAL,
    "priority_exponent": 0.6,
    "replay_size": 3000,
}
KILLED_RUN_SETTINGS |= {"check_episodes": 4, "test_episodes": 4, "episode_limit": 100}


class SlowAcrobot(gym.Wrapper):
    """Acrobot, slowed so that a run spans many checkpoints."""

    def __init__(self, seconds=0.0):
        super().__init__(gym.make("Acrobot-v1"))
        self.seconds = seconds

    def step(self, action):
        if self.seconds:
            time.sleep(self.seconds)
        return super().step(action)


class RandomFrameEnv(gym.Env):
    """Frames of Atari's size that cost almost nothing to make, which is the worst case for checkpoints."""

    observation_space, action_space = gym.spaces.Box(0, 255, (84, 84), np.uint8), gym.spaces.Discrete(4)
    frames = np.random.default_rng(0).integers(256, size=(997, 84, 84), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frame_index = int(self.np_random.integers(997))
        return self.frames[self.frame_index], {}

    def step(self, action):
        self.frame_index = (self.frame_index + 1 + action) % 997
        return self.frames[self.frame_index], float(self.frame_index % 50 == action), False, False, {}


def make_stacked_frame_env():
    return gym.wrappers.TimeLimit(gym.wrappers.FrameStackObservation(RandomFrameEnv(), 4), 500)


def measure_kills(temporary_directory: Path, runs: int, **_: int) -> None:
    hybridrl.collect(SlowAcrobot, steps=2000, out=(dataset := temporary_directory / "log.npz"))
    command = [sys.executable, "-m", "hybridrl", "train", "--env", "survival:SlowAcrobot", "--data", dataset]
    command += [f"--set={name}={value}" for name, value in KILLED_RUN_SETTINGS.items()]
    uninterrupted = hybridrl.train(
        "survival:SlowAcrobot", dataset, out=temporary_directory / "whole", settings=KILLED_RUN_SETTINGS
    )
    space, rng = uninterrupted.policy.spaces.observation, random.Random(0)
    identical_count, during_save_count, before_save_count, ages = 0, 0, 0, []
    for run_index in range(runs):
        directory = temporary_directory / str(run_index)
        state, temporary_file = (
            directory / "checkpoint" / name for name in ("state.safetensors", ".state.safetensors.partial")
        )
        process = subprocess.Popen(
            [*command, "--out", directory], cwd=Path(__file__).parent, stderr=subprocess.DEVNULL
        )
        while not (directory / "run.json").exists():
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 1.3))
        while (
            run_index % 3 == 0 and not temporary_file.exists() and process.poll() is None
        ):  # Kill during a save.
            pass
        assert not (directory / "summary.json").exists(), "The run ended before it was killed."
        killed_at = time.time()
        process.kill(), process.wait()
        during_save_count += temporary_file.exists()
        if not state.exists():
            before_save_count += 1
        elif serialization.load(state, space)[1]["rounds"]:
            ages.append(killed_at - state.stat().st_mtime)
        hybridrl.resume(directory, "survival:SlowAcrobot")
        identical_count += (directory / "policy.safetensors").read_bytes() == (
            uninterrupted.folder / "policy.safetensors"
        ).read_bytes()
    print(
        f"{runs} runs killed and finished: {during_save_count} during a save, "
        f"{before_save_count} before their first."
    )
    print(f"{identical_count} ended with the policy file of an uninterrupted run, byte for byte.")
    print(f"Age of the checkpoint at the kill, with an interval of {INTERVAL} s: ", end="")
    print(f"median {np.median(ages):.3f} s, maximum {max(ages):.3f} s.")


def measure_checkpoint_cost(temporary_directory: Path, steps: int, **_: int) -> None:
    # So few updates make steps arrive as fast as this learner can take them.
    images = {"steps": steps, "updates_per_step": 0.002, "replay_size": 1_100_000, "evaluation_steps": 5000}
    for name, env, settings in [
        ("Acrobot, 100,000 steps", "Acrobot-v1", {}),
        (f"4x84x84 frames, {steps:,} steps", make_stacked_frame_env, images),
    ]:
        summary = hybridrl.train(
            env, out=(directory := temporary_directory / name[:3]), settings=settings
        ).summary
        size = sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
        saving, seconds = summary["seconds_by_phase"]["saving"], summary["seconds"]
        memory = get_peak_bytes(resource.getrusage(resource.RUSAGE_SELF)) / 1e9
        print(f"{name}: {saving:.2f} s of {seconds:.1f} s saving ({saving / seconds:.1%}), ", end="")
        print(f"{size / 1e9:.3f} GB on disk, {memory:.1f} GB of memory")


def measure_workers(temporary_directory: Path, **_: int) -> None:
    rates = {}
    for count, steps in ((1, 1500), (16, 24_000)):
        arguments = {"env_args": {"seconds": 0.01}, "workers": count, "steps": steps, "evaluation_steps": 0}
        summary = hybridrl.train(SlowAcrobot, out=temporary_directory / str(count), **arguments).summary
        rates[count] = summary["online_steps"] / summary["seconds"]
        print(f"{count} workers: {rates[count]:.0f} steps a second, start-up and learning included")
        print(json.dumps({name: round(seconds, 2) for name, seconds in summary["seconds_by_phase"].items()}))
    print(f"{rates[16] / rates[1]:.1f}x")


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("part", choices=["kills", "cost", "workers"])
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--steps", type=int, default=1_000_000)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as temporary_directory:
        parts = {"kills": measure_kills, "cost": measure_checkpoint_cost, "workers": measure_workers}
        parts[options.pop("part")](Path(temporary_directory), **options)
