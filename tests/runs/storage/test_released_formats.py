"""Run directories that a release wrote must open, and give the same actions, in every later release.

Run this file to add a directory for each new entry of RUNS. Never rewrite an existing one.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import hybridrl
from hybridrl.acting.policy_kinds import BUILT_IN_KINDS

RELEASED = Path(__file__).parents[2] / "released" / "runs"
CHECKPOINTS = sorted(path.name for path in RELEASED.with_name("checkpoints").iterdir())
LOCK = "hybridrl/CombinationLock-v0"
SMALL = {"hidden": [8], "steps": 500}
RUNS = {
    "1-deep-hyq": ("Acrobot-v1", SMALL),
    "1-deep-hyq-image": ("probes:cue", SMALL),
    "2-deep-hyq-patches": ("probes:large_cue", SMALL | {"steps": 0, "offline_updates": 4, "batch_size": 8}),
    "3-bc": ("Acrobot-v1", {"algo": "bc", "hidden": [8], "offline_updates": 32}),
    "1-rlpd": ("Pendulum-v1", SMALL),
    "4-deep-hyac": ("MountainCarContinuous-v0", SMALL | {"modes": 2}),
    "4-deep-hyac-chunks": ("Pendulum-v1", SMALL | {"chunk_length": 2}),
    "1-hnpg": ("Pendulum-v1", {"algo": "hnpg", "actor_hidden": [8], "steps": 500}),
    "1-hyq-tabular": ("Blackjack-v1", {"horizon": 2, "steps": 500}),
    **{
        f"1-hyq-{oracle}": (LOCK, {"oracle": oracle, "hidden": 8, "steps": 500})
        for oracle in ("linear", "latent", "mlp")
    },
}
ARGUMENTS = {LOCK: {"horizon": 2}, "probes:cue": {"kind": "image"}}


def compute_actions(directory, observations):
    policy, actions = hybridrl.load_policy(directory), []
    for row, observation in enumerate(observations):
        if row % 2 == 0:
            policy.reset()
        actions.append(policy.act(observation, step=row % 2))
    return np.array(actions)


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_gives_the_same_actions(name):
    directory = RELEASED / name
    with np.load(directory / "expected.npz") as expected:
        assert compute_actions(directory, expected["observations"]) == pytest.approx(
            expected["actions"], abs=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*(f"runs/{name}" for name in RUNS), *(f"checkpoints/{name}" for name in CHECKPOINTS)]
)
def test_a_released_run_is_evaluated_exported_and_reported(name, tmp_path):
    directory = RELEASED.parent / name
    env = json.loads((directory / "run.json").read_text())["env"]
    assert hybridrl.evaluate(directory, env, episodes=2)["episodes"] == 2
    assert env in hybridrl.report(directory, tmp_path / "report.html").read_text()
    if directory.name == "2-hyq-trees":
        with pytest.raises(hybridrl.InputError, match="cannot be exported"):
            hybridrl.export(directory, onnx=tmp_path / "policy.onnx")
    else:  # Exporting compares the model's actions with the policy's.
        assert hybridrl.export(directory, onnx=tmp_path / "policy.onnx").stat().st_size


def test_every_kind_of_policy_has_a_released_example():
    assert {hybridrl.load_policy(RELEASED / name).model.kind for name in RUNS} == set(BUILT_IN_KINDS)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))
    for name, (env, settings) in RUNS.items():
        if not (directory := RELEASED / name).exists():
            dataset = hybridrl.collect(env, steps=500, env_args=ARGUMENTS.get(env))
            all_settings = settings | {"check_episodes": 2, "test_episodes": 2}
            hybridrl.train(env, dataset, env_args=ARGUMENTS.get(env), out=directory, settings=all_settings)
            for subdirectory in ("checkpoint", "tensorboard"):  # Checkpoints have examples of their own.
                shutil.rmtree(directory / subdirectory)
            for file in ("inputs.safetensors", "report.html", ".lock"):
                (directory / file).unlink(missing_ok=True)
            observations = dataset.transitions().observations
            observations = (
                np.stack(observations, axis=1) if isinstance(observations, tuple) else observations
            )[::16]
            np.savez_compressed(
                directory / "expected.npz",
                observations=observations,
                actions=compute_actions(directory, observations),
            )
