"""Atari games under one protocol, run by ale-py's vector environment."""

import dataclasses
import importlib
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import gymnasium
import numpy as np
from annotated_types import Interval
from gymnasium.envs.registration import EnvSpec

from hybridrl.core.errors import InputError, create_missing_extra_error
from hybridrl.core.settings import Share, build_config, get_setting_names, validate_setting_names
from hybridrl.envs.wrappers import SteppingOptions

_RENDER_ARGUMENTS = {"img_height": 210, "img_width": 160, "grayscale": False, "stack_num": 1}

_ImageSide = Annotated[int, Interval(ge=1, le=512)]
_FrameCount = Annotated[int, Interval(ge=1, le=64)]


@dataclasses.dataclass(frozen=True)
class Protocol:
    """The arguments of `ale_py.AtariVectorEnv`. The last six differ from its defaults."""

    img_height: _ImageSide = 84
    img_width: _ImageSide = 84
    grayscale: bool = True
    stack_num: _FrameCount = 4
    frameskip: _FrameCount = 4
    maxpool: bool = True
    repeat_action_probability: Share = 0.25
    full_action_space: bool = True
    use_fire_reset: bool = False
    noop_max: Annotated[int, Interval(ge=0, le=1000)] = 0
    max_num_frames_per_episode: Annotated[int, Interval(ge=1, le=10**9)] = 18_000
    reward_clipping: bool = False


@dataclasses.dataclass(frozen=True)
class _GameArguments(Protocol):
    render_mode: Literal["rgb_array"] | None = None


class Game(gymnasium.Env):
    """An `AtariVectorEnv` with one instance, so that its observations are identical to ale-py's."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    # An instance takes 0.2 s to build and seed, and more instances only amortize the policy's cost.
    stepping_options = SteppingOptions(
        evaluation_env_count=8, reseed_after=5000, is_seedable=True, is_threaded=True
    )

    def __init__(self, rom: str, protocol: Protocol, render_mode: str | None = None):
        from ale_py import AtariVectorEnv

        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": 60 / protocol.frameskip}
        args = dataclasses.asdict(protocol)
        # `AtariVectorEnv` cannot render, so a second, full-colour emulator runs with the same seed.
        configurations = [args, args | _RENDER_ARGUMENTS] if render_mode else [args]
        self._emulators = [
            AtariVectorEnv(rom, 1, num_threads=1, **configuration) for configuration in configurations
        ]
        self.observation_space = self._emulators[0].single_observation_space
        self.action_space = self._emulators[0].single_action_space
        self._action_count = len(self._emulators[0].ale.get_action_set())
        self._is_seeded = self._is_stepping = False
        self._latest_results: list[Any] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """A `seed` reloads the ROM, which takes as long as 200 steps."""
        super().reset(seed=seed)
        if self._is_stepping:
            self._receive()
        if seed is None and not self._is_seeded:
            seed = int(self.np_random.integers(2**31))
        self._is_seeded = True
        self._latest_results = [
            emulator.reset(seed=None if seed is None else seed % 2**31) for emulator in self._emulators
        ]
        observations, info = self._latest_results[0]
        return observations[0], {"lives": int(info["lives"][0])}

    def begin_reset(self, seed: int | None) -> None:
        """Do nothing: ale-py has no asynchronous reset."""

    def begin_step(self, action: Any) -> None:
        """Start the emulator's thread on the action that `step` will be given next."""
        if not 0 <= action < self._action_count:  # Otherwise the emulator's thread would raise.
            raise InputError(f"The action {action!r} is not one of {self.action_space}.")
        for emulator in self._emulators:
            emulator.send(np.array([action], np.int32))
        self._is_stepping = True

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not self._is_stepping:
            self.begin_step(action)
        observations, rewards, terminations, truncations, info = self._receive()
        lives = {"lives": int(info["lives"][0])}
        return observations[0], float(rewards[0]), bool(terminations[0]), bool(truncations[0]), lives

    def render(self) -> Any:
        return self._latest_results[-1][0][0, 0].copy() if self.render_mode else None

    def close(self) -> None:
        self._emulators = []  # ale-py stops an emulator's thread only when the last reference is dropped.

    def _receive(self) -> Any:
        self._is_stepping = False
        self._latest_results = [emulator.recv() for emulator in self._emulators]
        return self._latest_results[0]


def is_game(env_id: object) -> bool:
    return isinstance(env_id, str) and re.fullmatch(r"ALE/\w+-v5", env_id) is not None


def register_games() -> None:
    try:
        importlib.import_module("ale_py")
    except ImportError as error:
        raise create_missing_extra_error("Atari", "atari") from error


def get_rom_name(env_id: str) -> str:
    register_games()
    try:
        return gymnasium.spec(env_id).kwargs["game"]
    except gymnasium.error.Error as error:
        raise InputError(f"Unknown game '{env_id}'. {error}") from error


def make_game(env_id: str, args: Mapping[str, Any] | None = None) -> gymnasium.Env:
    """Build one game as a Gymnasium environment.

    Args:
        env_id: An id such as `ALE/Pong-v5`.
        args: Fields of `Protocol`, `render_mode` and `max_episode_steps`. If they include `obs_type`, they
            are passed to ale-py's raw environment instead.
    """
    rom, args = get_rom_name(env_id), dict(args or {})
    if "obs_type" in args:
        return gymnasium.make(env_id, disable_env_checker=True, **args)
    limit = args.pop("max_episode_steps", None)
    validate_setting_names(args, get_setting_names(_GameArguments))
    arguments = dataclasses.asdict(build_config(_GameArguments, args))
    render_mode = arguments.pop("render_mode")
    protocol = Protocol(**arguments)
    steps = math.ceil(protocol.max_num_frames_per_episode / protocol.frameskip)
    if limit in (None, -1):  # The emulator still truncates at `max_num_frames_per_episode`.
        limit = steps
    spec = EnvSpec(env_id, f"{__name__}:Game", max_episode_steps=limit, disable_env_checker=True)
    return gymnasium.make(spec, rom=rom, protocol=protocol, render_mode=render_mode)
