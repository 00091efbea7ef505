"""Recorded videos are decoded and compared frame by frame."""

import sys
from pathlib import Path
from typing import ClassVar

import av
import gymnasium as gym
import numpy as np
import pytest
from PIL import Image, ImageSequence
from probes import cue

import hybridrl
from hybridrl.cli.main import main
from hybridrl.runs.evaluation.video_writer import write_video
from hybridrl.runs.video import record_video

PENDULUM_RUN = Path(__file__).parents[1] / "released" / "runs" / "1-rlpd"
GRAY_LEVELS = [0, 50, 100, 150, 200]


class RenderingEnv(gym.Env):
    """Four steps with Pendulum's spaces. Its reward includes `reset_count`, which exposes an extra reset."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space, action_space = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Box(-2, 2, (1,))
    step_count = 0

    def __init__(self, render_mode=None):
        self.render_mode, self.reset_count = render_mode, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_index, self.reset_count = 0, self.reset_count + 1
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.step_index += 1
        RenderingEnv.step_count += 1
        return (
            np.zeros(3, np.float32),
            self.reset_count + self.np_random.random(),
            self.step_index == 4,
            False,
            {},
        )

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((201, 303, 3), GRAY_LEVELS[self.step_index], np.uint8)


class NonRenderingEnv(RenderingEnv):
    metadata: ClassVar = {"render_modes": []}


class BrokenRendererEnv(RenderingEnv):
    def render(self):
        raise ImportError("no renderer is installed")


def read_video(path):
    """Return the frames, and their total duration in seconds."""
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            timed_frames = [
                (np.array(image.convert("RGB")), image.info["duration"])
                for image in ImageSequence.Iterator(gif)
            ]
        return np.array([frame for frame, _ in timed_frames]), sum(
            duration for _, duration in timed_frames
        ) / 1000
    with av.open(path) as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        return frames, container.duration / av.time_base


@pytest.mark.parametrize("suffix", [".mp4", ".webm", ".gif"])
def test_every_frame_is_written_at_the_environments_frame_rate(suffix, tmp_path):
    hybridrl.evaluate(PENDULUM_RUN, RenderingEnv, episodes=2, video=(path := tmp_path / f"a:b{suffix}"))
    frames, seconds = read_video(path)
    assert frames.mean((1, 2, 3)) == pytest.approx(GRAY_LEVELS, abs=3)
    assert seconds == pytest.approx(0.5)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "source",
    [lambda: RenderingEnv, lambda: lambda: RenderingEnv(), RenderingEnv, lambda: RenderingEnv("rgb_array")],
    ids=["class", "plain factory", "object", "rendering object"],
)
def test_recording_changes_neither_the_result_nor_the_environment(source, tmp_path):
    env = source()
    result = hybridrl.evaluate(PENDULUM_RUN, env, episodes=3, video=tmp_path / "video.gif")
    assert result == hybridrl.evaluate(PENDULUM_RUN, source(), episodes=3)
    assert getattr(env, "render_mode", None) == getattr(source(), "render_mode", None)
    assert len(read_video(tmp_path / "video.gif")[0]) == len(GRAY_LEVELS)


@pytest.mark.slow
def test_the_command_records_a_registered_environment_without_a_display(tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("DISPLAY", raising=False)
    arguments = [
        "--episodes",
        "2",
        "--env-arg",
        "max_episode_steps=5",
        "--video",
        str(tmp_path / "video.mp4"),
    ]
    assert main(["evaluate", str(PENDULUM_RUN), *arguments]) == 0
    frames, _ = read_video(tmp_path / "video.mp4")
    assert frames.shape == (6, 500, 500, 3)
    assert frames.std() > 10
    assert "error" not in capfd.readouterr().err


def test_image_observations_are_recorded_without_a_renderer(tmp_path):
    env = cue("image")
    record_video("random", env, tmp_path / "video.gif", episodes=3)
    frames, _ = read_video(tmp_path / "video.gif")
    assert len(frames) == 6
    assert all(any(np.array_equal(frame[::13, ::13], image) for image in env.cues) for frame in frames)


def test_a_policy_of_other_spaces_is_not_recorded(tmp_path):
    with pytest.raises(hybridrl.InputError, match="The policy's observations"):
        record_video(PENDULUM_RUN, cue("image"), tmp_path / "video.gif")


@pytest.mark.parametrize(
    ("env", "name", "message"),
    [
        (NonRenderingEnv, "video.gif", "does not render"),
        (BrokenRendererEnv, "video.gif", "no renderer is installed"),
        (RenderingEnv, "video.avi", r"\.mp4, \.webm or \.gif"),
        (RenderingEnv, "video.mp4", "'video' extra"),
        (RenderingEnv, "existing.gif", "already exists"),
        (RenderingEnv, "existing.gif/video.gif", "not a writable"),
    ],
)
def test_invalid_requests_are_rejected_before_any_step(env, name, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.setattr(RenderingEnv, "step_count", 0)
    (existing := tmp_path / "existing.gif").write_text("content")
    with pytest.raises(hybridrl.InputError, match=message):
        hybridrl.evaluate(PENDULUM_RUN, env, video=tmp_path / name)
    assert (RenderingEnv.step_count, list(tmp_path.iterdir()), existing.read_text()) == (
        0,
        [existing],
        "content",
    )


def test_a_failure_while_recording_leaves_no_file(tmp_path):
    with pytest.raises(hybridrl.RunError, match="Rendering raised"):
        hybridrl.evaluate(PENDULUM_RUN, BrokenRendererEnv(), episodes=1, video=tmp_path / "video.gif")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("rate", "frame_count"), [(30, 30), (120, 40)])
def test_a_gif_has_the_exact_duration_despite_centisecond_delays(rate, frame_count, tmp_path):
    write_video(tmp_path / "video.gif", (np.zeros((8, 8, 3), np.uint8) for _ in range(rate)), rate)
    frames, seconds = read_video(tmp_path / "video.gif")
    assert (len(frames), seconds) == (frame_count, 1)
