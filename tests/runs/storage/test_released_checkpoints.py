"""Checkpoints that a release wrote must resume in every later one.

Run this file to add a directory for each new entry of RUNS. Never rewrite an existing one.
"""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy
from stacked_frames import make_stacked_frames_env

import hybridrl
from hybridrl.algorithms.catalogue import LEARNERS

RELEASED = Path(__file__).parents[2] / "released" / "checkpoints"
CARTPOLE, PENDULUM, FROZEN_LAKE = "CartPole-v1", "Pendulum-v1", "FrozenLake-v1"
NETWORK = {"hidden": [4], "offline_updates": 32, "batch_size": 8}
ON_POLICY = {"round_steps": 32, "environments": 2}
FINITE_HORIZON = {"horizon": 3, "episodes": 8}
RUNS = {
    "2-deep-hyq": (CARTPOLE, NETWORK | {"algo": "deep-hyq", "priority_exponent": 0.5}),
    "2-deep-hyq-bonus": (CARTPOLE, NETWORK | {"algo": "deep-hyq", "bonus": 1}),
    "2-deep-hyq-frame-stacks": (make_stacked_frames_env, NETWORK | {"algo": "deep-hyq"}),
    "2-guided": (CARTPOLE, NETWORK | {"algo": "deep-hyq", "preset": "guided", "updates_per_step": 1}),
    **{
        f"2-{algo}": (CARTPOLE, NETWORK | {"algo": algo})
        for algo in ("dqn", "dqfd", "cql", "finetune", "bc", "dagger")
    },
    **{f"2-{algo}": (PENDULUM, NETWORK | {"algo": algo}) for algo in ("rlpd", "sac", "ddpgfd")},
    "4-deep-hyac": (
        PENDULUM,
        NETWORK | {"algo": "deep-hyac", "modes": 2, "chunk_length": 2, "pretraining_updates": 32},
    ),
    "2-irl": (CARTPOLE, {"algo": "irl", "hidden": [4], "reward_hidden": [4], "batch_size": 8}),
    "2-irl-exact": (FROZEN_LAKE, {"algo": "irl"}),
    **{
        f"2-{algo}": (CARTPOLE, ON_POLICY | {"algo": algo, "hidden": [4], "batch_size": 16})
        for algo in ("ppo", "rnd")
    },
    **{
        f"2-{algo}": (CARTPOLE, ON_POLICY | {"algo": algo, "critic_hidden": [4], "actor_hidden": [4]})
        for algo in ("hnpg", "trpo")
    },
    **{
        f"2-{algo}": (FROZEN_LAKE, FINITE_HORIZON | {"algo": algo})
        for algo in ("hyq", "hac", "sysid", "pevi", "hoovi")
    },
    "2-hyq-bonus": (FROZEN_LAKE, FINITE_HORIZON | {"algo": "hyq", "bonus": 1}),
    "2-hyq-latent": (CARTPOLE, FINITE_HORIZON | {"algo": "hyq", "oracle": "latent", "latent_states": 2}),
    "2-hyq-linear-bonus": (CARTPOLE, FINITE_HORIZON | {"algo": "hyq", "oracle": "linear", "bonus": 1}),
    "2-hyq-mlp-bonus": (
        CARTPOLE,
        FINITE_HORIZON | {"algo": "hyq", "oracle": "mlp", "hidden": 4, "gradient_steps": 2, "bonus": 1},
    ),
    "2-hyq-trees": (CARTPOLE, FINITE_HORIZON | {"algo": "hyq", "oracle": "trees"}),
}


def get_expert(name):
    return (lambda observation: int(observation[2] > 0)) if name == "2-dagger" else None


def read_nodes(directory):
    arrays = safetensors.numpy.load_file(directory / "checkpoint" / "state.safetensors")
    return json.loads(arrays["header"].tobytes())["nodes"]


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.unoptimized
def test_a_released_checkpoint_is_restored_and_trains_on(name, tmp_path):
    directory, env = Path(shutil.copytree(RELEASED / name, tmp_path / name)), RUNS[name][0]
    released = json.loads((directory / "summary.json").read_text())
    (directory / "summary.json").unlink()
    restored = hybridrl.resume(directory, env, expert=get_expert(name))
    assert all(restored.summary[key] == released[key] for key in ("return_mean", "online_steps"))
    assert {key: restored.summary["learner"][key] for key in released["learner"]} == pytest.approx(
        released["learner"]
    )

    if released["online_steps"]:
        steps = 700 if name == "2-finetune" else 400  # It makes no update during 500 warm-up steps.
        extended = hybridrl.resume(directory, env, expert=get_expert(name), steps=steps)
        assert extended.summary["online_steps"] > released["online_steps"]
    else:
        dataset = hybridrl.collect(env, steps=40, seed=1)
        extended = hybridrl.retrain(directory, dataset, out=tmp_path / "retrained")
    assert extended.metrics[-1]["rounds"] > restored.metrics[-1]["rounds"]
    if "updates" in released["learner"]:
        assert extended.summary["learner"]["updates"] > released["learner"]["updates"]
    untagged = [node for node in read_nodes(extended.folder) if "record" in node]
    assert not [node["record"] for node in untagged if not node["module"].startswith("optax.")]


def test_every_learner_has_a_released_checkpoint():
    assert {settings["algo"] for _, settings in RUNS.values()} == set(LEARNERS)


def test_resuming_a_run_without_checkpoints_names_the_cause():
    with pytest.raises(hybridrl.InputError, match="kept no checkpoint"):
        hybridrl.resume(RELEASED.with_name("runs") / "1-deep-hyq")


if __name__ == "__main__":
    for name, (env, settings) in RUNS.items():
        if not (directory := RELEASED / name).exists():
            all_settings = {
                "steps": 64,
                "check_episodes": 1,
                "test_episodes": 2,
                "episode_limit": 10,
            } | settings
            dataset = hybridrl.collect(env, steps=40)
            hybridrl.train(env, dataset, out=directory, expert=get_expert(name), settings=all_settings)
            shutil.rmtree(directory / "tensorboard")
            for file in ("report.html", ".lock"):
                (directory / file).unlink(missing_ok=True)
