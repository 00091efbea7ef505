"""Record a video of a policy, from the environment's renderer or else from its image observations."""

import contextlib
import ctypes.util
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from hybridrl.acting.collectors import generate_transitions
from hybridrl.core.errors import InputError, RunError, create_missing_extra_error, describe_error
from hybridrl.core.protocols import Policy
from hybridrl.core.settings import Count, CountOrZero, build_config
from hybridrl.core.spaces import UNBOUNDED_THRESHOLD, ObservationDict, SpaceLeaf
from hybridrl.envs.factory import EnvFactory, EnvSource, open_env_factory
from hybridrl.nets.encoder import convert_to_channels_last
from hybridrl.runs.evaluation.policy_resolution import PolicySource, open_policy
from hybridrl.runs.evaluation.video_writer import validate_video_path, write_video

_RENDER_MODE = "rgb_array"
_DEFAULT_FRAME_RATE = 30  # Used if the environment has no `render_fps`.


@dataclass(frozen=True)
class _VideoConfig:
    episodes: Count = 1
    seed: CountOrZero = 0
    episode_limit: Count | None = None


def record_video(
    policy: PolicySource | Policy,
    env: EnvSource,
    path: str | os.PathLike[str],
    *,
    env_args: Mapping[str, Any] | None = None,
    episodes: int = 1,
    seed: int = 0,
    episode_limit: int | None = None,
) -> None:
    """Record complete episodes of a policy as a video.

    Args:
        policy: Any single policy that `collect` accepts.
        env: A Gymnasium id, a factory or its "module:function" name, or an environment object.
        path: A new .mp4, .webm or .gif file.
        env_args: Keyword arguments for creating the environment.
        episodes: The number of episodes to record.
        seed: The seed of the episodes, and of a random policy.
        episode_limit: The number of steps at which an episode is truncated.
    """
    config = build_config(_VideoConfig, {"episodes": episodes, "seed": seed, "episode_limit": episode_limit})
    with open_video_recorder(path, env, env_args) as recorder:
        model: Any = policy
        if not (hasattr(model, "choose") or hasattr(model, "choose_with_state")):
            model = open_policy(model, open_env_factory(recorder.env))
        recorder.record(model, config.episodes, config.seed, config.episode_limit)


@dataclass(frozen=True)
class VideoRecorder:
    """Records episodes of `env` to the file `path`."""

    path: str | os.PathLike[str]
    env: gymnasium.Env
    image_part: SpaceLeaf | None  # The observation part to record, if the environment does not render.

    def record(
        self, policy: Policy, episodes: int = 1, seed: int = 0, episode_limit: int | None = None
    ) -> None:
        frame_rate = self.env.metadata.get("render_fps") or _DEFAULT_FRAME_RATE
        frames = self._generate_frames(policy, episodes, np.random.default_rng(seed), episode_limit)
        write_video(self.path, frames, frame_rate)

    def _generate_frames(
        self, policy: Policy, episodes: int, rng: np.random.Generator, episode_limit: int | None
    ) -> Iterator[np.ndarray]:
        runner = open_env_factory(self.env).create_runner(1, rng, episode_limit)
        for _ in range(episodes):
            runner.start(1)  # One episode per call, so that no automatic reset replaces its last frame.
            yield self._get_frame(runner.get_policy_input().observations)
            for transitions in generate_transitions(runner, policy, rng, np.inf):
                yield self._get_frame(transitions.next_observations)

    def _get_frame(self, observations: ObservationDict) -> np.ndarray:
        if self.image_part is not None:
            return _convert_to_frame(self.image_part, observations[self.image_part.name])
        try:
            return _render_frame(self.env)
        except Exception as error:
            raise RunError(f"Rendering raised {describe_error(error)}") from error


@contextlib.contextmanager
def open_video_recorder(
    path: str | os.PathLike[str], env: EnvSource, env_args: Mapping[str, Any] | None = None
) -> Iterator[VideoRecorder]:
    """Yield a recorder of `env`. Raise `InputError` before any episode if `path` or `env` is unusable."""
    validate_video_path(path)
    with contextlib.ExitStack() as stack:
        env_factory = stack.enter_context(open_env_factory(env, env_args))
        stack.enter_context(_configure_headless_rendering())  # After the environment has imported MuJoCo.
        recorded_env, failure_reason = env_factory.first, f"it does not render in '{_RENDER_MODE}' mode"
        supported_modes = recorded_env.metadata.get("render_modes", ())
        if recorded_env.render_mode != _RENDER_MODE and _RENDER_MODE in supported_modes:
            with contextlib.suppress(InputError):  # An object, or a factory without `render_mode`.
                if not isinstance(env, EnvFactory):
                    rendering_args = env_factory.args | {"render_mode": _RENDER_MODE}
                    recorded_env = stack.enter_context(EnvFactory(env, rendering_args)).first
            if recorded_env.render_mode is None:
                stack.callback(setattr, recorded_env.unwrapped, "render_mode", None)
                recorded_env.unwrapped.render_mode = _RENDER_MODE
        can_render = recorded_env.render_mode == _RENDER_MODE
        # An extra reset of a singleton environment could change its evaluation returns.
        if can_render and not env_factory.is_singleton:
            try:
                recorded_env.reset(seed=0)
                _render_frame(recorded_env)
            except Exception as error:
                can_render, failure_reason = False, f"rendering raised {describe_error(error)}"
        image_part = next(
            (part for part in env_factory.spaces.observation.leaves if part.kind == "image"), None
        )
        if not can_render and image_part is None:
            if "pygame is not installed" in failure_reason:
                raise create_missing_extra_error(f"Recording {env_factory.name}", "video")
            raise InputError(
                f"Cannot record {env_factory.name}: its observations contain no image, and {failure_reason}."
            )
        if not can_render:
            logging.getLogger("hybridrl").warning(
                f"Recording the observations of {env_factory.name}: {failure_reason}."
            )
        yield VideoRecorder(path, recorded_env, None if can_render else image_part)


@contextlib.contextmanager
def _configure_headless_rendering() -> Iterator[None]:
    """Without a display, select headless backends. Otherwise pygame prints errors and MuJoCo fails."""
    variables = {}
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        variables = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
        if "mujoco" in sys.modules:
            variables["MUJOCO_GL"] = "egl" if ctypes.util.find_library("EGL") else "osmesa"
    added_variables = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added_variables)
    try:
        yield
    finally:
        for name in added_variables:
            os.environ.pop(name, None)


def _render_frame(env: gymnasium.Env) -> np.ndarray:
    frame = np.asarray(env.render())
    if frame.ndim == 2:
        frame = np.dstack([frame] * 3)
    if frame.ndim != 3 or frame.shape[2] not in (3, 4):
        raise ValueError(f"a frame must have shape (height, width, 3), not {frame.shape}")
    if frame.dtype.kind == "f" and frame.max() <= 1:
        frame = frame * 255
    return frame[..., :3].astype(np.uint8)


def _convert_to_frame(part: SpaceLeaf, batch: np.ndarray) -> np.ndarray:
    """Return an RGB image unchanged, the newest of stacked RGB frames, or else the mean of the channels."""
    (image,) = convert_to_channels_last(batch).astype(np.float32)
    is_rgb = image.shape[2] == 3 or (len(part.shape) == 4 and part.shape[-1] == 3)
    image = image[..., -3:] if is_rgb else image.mean(2, keepdims=True).repeat(3, axis=2)
    (low,), (high,) = part.low, part.high
    if max(-low, high) >= UNBOUNDED_THRESHOLD:
        low, high = image.min(), image.max()
    return ((image - low) * 255 / (high - low or 1)).clip(0, 255).astype(np.uint8)
