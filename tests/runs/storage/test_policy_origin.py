"""A policy records its training environment, without credentials, and rejects other action bounds."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pytest

import hybridrl
from hybridrl.runs.storage import saved_policy

PENDULUM_RUN = Path(__file__).parents[2] / "released" / "runs" / "1-rlpd"
ORIGIN = {"env": "Pendulum-v1", "env_id": "Pendulum-v1", "env_args": {"g": 1.0}, "episode_limit": 5}


def create_policy(**changes):
    return hybridrl.SavedPolicy(hybridrl.load_policy(PENDULUM_RUN).model, ORIGIN | changes)


def make_pendulum(low, high):
    env = gym.make("Pendulum-v1", max_episode_steps=2)
    env.action_space = gym.spaces.Box(low, high, (1,))
    return env


def test_the_file_alone_records_the_environment_its_arguments_and_the_episode_limit(tmp_path):
    create_policy().save(file := tmp_path / "copy.safetensors")
    assert hybridrl.load_policy(file).origin == ORIGIN
    result = hybridrl.evaluate(file, episodes=3)
    assert result["episodes_cut"] == 3
    assert result == hybridrl.evaluate(create_policy(env_args={}), env_args={"g": 1.0}, episodes=3)
    assert result != hybridrl.evaluate(file, env_args={"g": 10.0}, episodes=3)


def test_a_credential_in_an_older_file_is_loaded_but_never_written_again(tmp_path, monkeypatch):
    env_args = {"g": 1.0, "api_key": "FAKE-KEY-12345", "url": "https://user:FAKE-KEY-67890@example.invalid"}
    with monkeypatch.context() as patch:  # As release 0.4.0 wrote it.
        patch.setattr(saved_policy, "sanitize_origin", lambda origin: origin)
        create_policy(env_args=env_args).save(old_file := tmp_path / "old.safetensors")
    policy = hybridrl.load_policy(old_file)
    policy.save(new_file := tmp_path / "new.safetensors")
    onnx_file = hybridrl.export(old_file, onnx=tmp_path / "policy.onnx")
    assert policy.origin["env_args"] == env_args
    assert [b"FAKE-KEY" in file.read_bytes() for file in (old_file, new_file, onnx_file)] == [
        True,
        False,
        False,
    ]
    (metadata,) = onnx.load(onnx_file).metadata_props
    assert json.loads(metadata.value)["origin"] == hybridrl.load_policy(new_file).origin
    assert hybridrl.load_policy(new_file).origin["env_args"]["g"] == 1.0


def test_a_policy_without_an_origin_uses_its_run_directory():
    assert hybridrl.load_policy(PENDULUM_RUN).origin is None
    assert hybridrl.evaluate(PENDULUM_RUN, episodes=2)["episodes"] == 2
    with pytest.raises(hybridrl.InputError, match="--env"):
        hybridrl.evaluate(PENDULUM_RUN / "policy.safetensors")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env_id": "some_module:Task-v0"}, "not a registered"),
        ({"env_args": None}, "Give them again"),
        ({"episode_limit": "soon"}, "episode_limit"),
    ],
)
def test_an_unusable_origin_is_rejected(changes, message):
    with pytest.raises(hybridrl.InputError, match=message):
        hybridrl.evaluate(create_policy(**changes))


@pytest.mark.parametrize("bounds", [(-1, 1), (-2, 3), (0, np.inf)])
def test_other_action_bounds_are_rejected(bounds):
    with pytest.raises(hybridrl.InputError, match="actions run from -2 to 2"):
        hybridrl.evaluate(PENDULUM_RUN, make_pendulum(*bounds))


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (-2, 1e30)])
def test_an_unbounded_action_space_accepts_any_policy(bounds):
    assert hybridrl.evaluate(PENDULUM_RUN, make_pendulum(*bounds), episodes=1)["episodes"] == 1
