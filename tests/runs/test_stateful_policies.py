"""A user's stateful policy acts on the state of its own episode, however the episodes are run."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import filter_policy
import numpy as np
import pytest
from filter_policy import FilterPolicy, RewardExpectedActions, compute_expected_actions, make_env
from PIL import Image
from stopping import compute_run_fingerprint

import hybridrl
from hybridrl.algorithms import catalogue
from hybridrl.runs.video import record_video

pytestmark = pytest.mark.slow

NATIVE_VECTOR_ENV = {"env": "CartPole-v1", "env_args": {"max_episode_steps": 60}}
SETTINGS = {"check_every": 400, "check_episodes": 4, "test_episodes": 8}
LEARNING_SETTINGS = SETTINGS | {"learning_rate": 1.0, "epsilon": 0.2}
PLUGIN = "import filter_policy, hybridrl\nhybridrl.register_algorithm('filter', filter_policy.FilterLearner)"


@pytest.fixture(autouse=True)
def registered_algorithm(monkeypatch):
    monkeypatch.setattr(catalogue, "_REGISTERED", {})
    hybridrl.register_algorithm("filter", filter_policy.FilterLearner)


def assert_actions_follow_episode_state(transitions):
    episodes = [transitions.episode_ids == episode_id for episode_id in np.unique(transitions.episode_ids)]
    assert len({rows.sum() for rows in episodes}) > 4  # Unequal lengths make the runner reorder its rows.
    for rows in episodes:
        assert transitions.actions[rows].tolist() == compute_expected_actions(transitions.observations[rows])
    actions_without_memory = [compute_expected_actions([row])[0] for row in transitions.observations]
    assert (transitions.actions != actions_without_memory).mean() > 0.05


@pytest.mark.parametrize(
    "arguments",
    [{"env": make_env}, NATIVE_VECTOR_ENV, {"env": make_env, "workers": 2}],
    ids=["instances", "native vector", "workers"],
)
def test_training_carries_the_state_across_iterations_and_evaluations(arguments, tmp_path):
    file = tmp_path / "experience.npz"
    hybridrl.train(**arguments, algo="filter", steps=1200, settings=SETTINGS, save_experience=file)
    assert_actions_follow_episode_state(hybridrl.load_dataset(file).transitions())


@pytest.mark.parametrize(
    "arguments", [{"env": make_env}, NATIVE_VECTOR_ENV], ids=["instances", "native vector"]
)
@pytest.mark.parametrize("max_sequential_steps", [0, 10**6], ids=["parallel", "sequential"])
def test_collect_resets_the_state_for_each_episode(arguments, max_sequential_steps, monkeypatch):
    monkeypatch.setattr("hybridrl.runs.api.collect._MAX_SEQUENTIAL_STEPS", max_sequential_steps)
    policy = hybridrl.SavedPolicy(FilterPolicy())
    dataset = hybridrl.collect(**arguments, policy=[policy, policy.act], steps=1500)
    assert_actions_follow_episode_state(dataset.transitions())


@pytest.mark.parametrize("workers", [0, 2])
def test_evaluation_has_its_own_state(workers):
    policy, observations = hybridrl.SavedPolicy(FilterPolicy()), np.random.default_rng(0).normal(size=(20, 4))
    policy.reset()
    actions = [policy.act(observation) for observation in observations[:10]]
    result = hybridrl.evaluate(
        policy, RewardExpectedActions, episodes=40, workers=workers, baseline=lambda _: 0
    )
    actions += [policy.act(observation) for observation in observations[10:]]
    assert result["returns"] == [0] * 40
    assert result["baseline_return_mean"] < -1
    assert actions == compute_expected_actions(observations)


def test_an_agent_resets_the_state_for_each_episode():
    env = make_env()
    with hybridrl.Agent(env.observation_space, env.action_space, algo="filter") as agent:
        for seed in range(6):
            observations, actions, is_done = [env.reset(seed=seed)[0]], [], False
            while not is_done:
                agent.act(observations[-1])  # An action that is never taken must not advance the state.
                actions.append(agent.act(observations[-1]))
                observation, reward, terminated, truncated, _ = env.step(actions[-1])
                agent.observe(observations[-1], actions[-1], reward, observation, terminated, truncated)
                agent.update()
                observations.append(observation)
                is_done = terminated or truncated
            assert actions == compute_expected_actions(observations[:-1])


def test_a_video_resets_the_state_for_each_episode(tmp_path):
    class RenderReward(RewardExpectedActions):
        render_mode, reward = "rgb_array", 0

        def step(self, action):
            observation, self.reward, *rest = super().step(action)
            return observation, self.reward, *rest

        def render(self):
            return np.full((200, 200, 3), 255 * (self.reward == 0), np.uint8)

    record_video(FilterPolicy(), RenderReward, tmp_path / "video.gif", episodes=3, episode_limit=15)
    with Image.open(tmp_path / "video.gif") as gif:
        assert gif.n_frames == 3 * 16
        for index in range(gif.n_frames):
            gif.seek(index)
            assert np.array(gif.convert("L")).min() > 200


@pytest.mark.parametrize(
    "arguments", [{"env": make_env}, NATIVE_VECTOR_ENV], ids=["instances", "native vector"]
)
def test_an_interrupted_run_resumes_bit_for_bit(arguments, tmp_path, monkeypatch):
    options = arguments | {"algo": "filter", "steps": 1200, "settings": LEARNING_SETTINGS}
    expected = compute_run_fingerprint(hybridrl.train(**options, out=tmp_path / "uninterrupted"))
    update = filter_policy.FilterLearner.update

    def interrupt_update(self, state, sources, rng):
        if state.update_count == 17:
            raise KeyboardInterrupt
        return update(self, state, sources, rng)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(filter_policy.FilterLearner, "update", interrupt_update)
        hybridrl.train(**options, out=tmp_path / "run")
    assert compute_run_fingerprint(hybridrl.resume(tmp_path / "run", arguments["env"])) == expected


def test_a_killed_command_resumes_bit_for_bit(tmp_path):
    (tmp_path / "filter_plugin.py").write_text(PLUGIN)
    python_path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"PYTHONPATH": python_path, "HYBRIDRL_PLUGINS": "filter_plugin"}
    settings = LEARNING_SETTINGS | {"checkpoint_seconds": 1e-6, "workers": 0}
    env = "filter_policy:make_env"

    def run_command(*arguments, **extra_variables):
        command = [sys.executable, "-m", "hybridrl", *arguments, "--env", env]
        return subprocess.run(command, cwd=tmp_path, env=variables | extra_variables, check=False).returncode

    flags = [f"--set={name}={json.dumps(value)}" for name, value in settings.items()]
    status = run_command("train", "--algo=filter", "--steps=1200", "--out=run", *flags, KILL_AT_STEP="1100")
    assert status == -signal.SIGKILL
    assert run_command("resume", "run") == 0
    resumed = hybridrl.resume(tmp_path / "run", env)
    uninterrupted = hybridrl.train(env, algo="filter", steps=1200, settings=settings, out=tmp_path / "other")
    assert 0 < resumed.summary["repeated_steps"] < 1000  # It continued from a checkpoint, within episodes.
    assert compute_run_fingerprint(resumed) == compute_run_fingerprint(uninterrupted)
