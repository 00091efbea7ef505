"""Offline datasets of expert and random Atari games, rebuilt by replaying them in the environment."""

import hashlib
import importlib.metadata
import itertools
import logging
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np

from hybridrl.core.errors import InputError, RunError
from hybridrl.core.output_files import replace_atomically
from hybridrl.core.settings import Count, CountOrZero, build_config
from hybridrl.data.arrays.allocation import allocate_array
from hybridrl.data.arrays.frame_stacks import FrameStacks
from hybridrl.data.dataset import Dataset, DatasetSource
from hybridrl.data.io.formats import npz
from hybridrl.data.io.formats.arrays import expand_to_last_rows
from hybridrl.data.preprocessing.episodes import find_episodes
from hybridrl.data.preprocessing.terminations import EpisodeLimits
from hybridrl.data.schema.raw_dataset import DatasetHeader, RawDataset, make_episode_column
from hybridrl.envs.atari import get_rom_name, is_game, make_game
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.experiments.atari.emulator import PROTOCOL
from hybridrl.experiments.atari.games import GAMES_DIRECTORY, ExpertGame, load_games
from hybridrl.experiments.atari.guided import ENV_ID
from hybridrl.nets.compilation import get_cache_directory

RANDOM_FRACTIONS = {"easy": 0.0, "medium": 0.2, "hard": 0.5}
_CACHE_VERSION = 1
_STACK_SIZE = PROTOCOL.stack_num


@dataclass(frozen=True)
class _Request:
    dataset: Literal["easy", "medium", "hard"] = "hard"
    seed: CountOrZero = 0
    steps: Count = 100_000


@dataclass(frozen=True)
class _Episode:
    frames: np.ndarray  # The first stack, then one frame for each step.
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool

    def truncate(self, steps: int) -> _Episode:
        is_whole = steps >= len(self.actions)
        rows = self.actions[:steps], self.rewards[:steps]
        return _Episode(self.frames[: steps + _STACK_SIZE], *rows, self.terminated and is_whole)


def make_dataset(
    name: str = "hard",
    seed: int = 0,
    *,
    env_id: str = ENV_ID,
    steps: int = 100_000,
    games: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Build an offline dataset of expert and uniformly random games, or load it from the cache.

    Args:
        name: "easy", "medium" or "hard": 0%, 20% or 50% of the steps are random.
        seed: Selects the expert games, generates the random ones and shuffles both.
        env_id: The game's environment id.
        steps: The number of transitions.
        games: A file written by `hybridrl.experiments.atari.search`. The default is the packaged one.
    """
    request = build_config(_Request, {"dataset": name, "seed": seed, "steps": steps})
    rom = get_rom_name(env_id) if is_game(env_id) else None
    path = Path(games) if games else GAMES_DIRECTORY / f"{rom}.json.gz"
    if rom is None or not (games or path.exists()):
        raise InputError(f"No expert games ship for {env_id}. Find some with {__package__}.search.")
    games_env_id, experts = load_games(path)
    if games_env_id != env_id:
        raise InputError(f"The games in '{path}' are of {games_env_id}, not of {env_id}.")
    with make_game(env_id) as env:
        header = DatasetHeader(
            describe_spaces(env.observation_space, env.action_space), env_id, is_native=True
        )
        cache_key = repr((_CACHE_VERSION, importlib.metadata.version("ale-py"), env_id, request, experts))
        digest = hashlib.sha256(cache_key.encode()).hexdigest()[:16]
        cached = get_cache_directory() / "atari" / f"{rom}-{name}-{digest}.npz"
        if not (arrays := _read_cache(cached)):
            arrays = _record_episodes(env, experts, request)
            _write_cache(cached, arrays, header)
    return _to_dataset(name, arrays, header)


def _record_episodes(
    env: gymnasium.Env, experts: list[ExpertGame], request: _Request
) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(request.seed)
    random_steps = round(RANDOM_FRACTIONS[request.dataset] * request.steps)
    expert_steps = request.steps - random_steps
    if expert_steps > (available_steps := sum(len(game.actions) for game in experts)):
        raise InputError(
            f"This dataset needs {expert_steps:,} expert steps, and the games have {available_steps:,}."
        )
    replays = (_replay_game(env, experts[index]) for index in rng.permutation(len(experts)))
    random_actions = (int(rng.integers(18)) for _ in itertools.count())
    random_games = (
        _run_episode(env, int(rng.integers(2**31)), itertools.islice(random_actions, random_steps))
        for _ in itertools.count()
    )
    # Each game goes straight to one array, so that no frame is stored twice.
    max_episodes = len(experts) + random_steps // 20 + 2
    frames = allocate_array(
        (request.steps + _STACK_SIZE * max_episodes, PROTOCOL.img_height, PROTOCOL.img_width), np.uint8
    )
    games, end = [], 0
    for game in itertools.chain(_take_steps(replays, expert_steps), _take_steps(random_games, random_steps)):
        frames[end : end + len(game.frames)] = game.frames
        games.append((end, game.actions, game.rewards, game.terminated))
        end += len(game.frames)
    starts, actions, rewards, terminated = zip(*(games[i] for i in rng.permutation(len(games))), strict=True)
    return {
        "frames": frames[:end],
        "starts": np.array(starts),
        "lengths": np.array([len(episode_actions) for episode_actions in actions]),
        "terminated": np.array(terminated),
        "actions": np.concatenate(actions),
        "rewards": np.concatenate(rewards),
    }


def _take_steps(games: Iterator[_Episode], steps: int) -> Iterator[_Episode]:
    while steps > 0:
        yield (game := next(games).truncate(steps))
        steps -= len(game.actions)


def _replay_game(env: gymnasium.Env, expert: ExpertGame) -> _Episode:
    episode = _run_episode(env, expert.seed, expert.actions)
    if (score := episode.rewards.sum()) != expert.score or len(episode.actions) != len(expert.actions):
        raise RunError(
            f"The game with seed {expert.seed} scored {score:,.0f}, not {expert.score:,}. "
            "This ale-py emulates differently from the one that found it: search for new games."
        )
    return episode


def _run_episode(env: gymnasium.Env, seed: int, planned_actions: Iterable[int]) -> _Episode:
    frames, actions, rewards, terminated = list(env.reset(seed=seed)[0]), [], [], False
    for action in planned_actions:
        stack, reward, terminated, truncated, _ = env.step(action)
        frames.append(stack[-1].copy())
        actions.append(action)
        rewards.append(reward)
        if terminated or truncated:
            break
    return _Episode(np.array(frames), np.array(actions, np.int64), np.array(rewards, np.float32), terminated)


def _to_dataset(name: str, arrays: dict[str, np.ndarray], header: DatasetHeader) -> Dataset:
    frames, lengths = arrays["frames"], arrays["lengths"]
    spans = zip(arrays["starts"], lengths, strict=True)
    first_frame_indices = np.concatenate([start + np.arange(length + 1) for start, length in spans])
    columns = {
        "obs": first_frame_indices,  # A `RawDataset` holds only arrays, so indices replace the stacks.
        "action": arrays["actions"],
        "reward": arrays["rewards"],
        "episode": make_episode_column(lengths),
        "terminated": expand_to_last_rows(arrays["terminated"], lengths),
        "truncated": expand_to_last_rows(~arrays["terminated"], lengths),
    }
    assert header.spaces is not None
    episodes = find_episodes(RawDataset("Atari games", columns, header=header))
    stacks = FrameStacks(
        frames, first_frame_indices, (len(first_frame_indices), _STACK_SIZE, *frames.shape[1:]), axis=1
    )
    episodes = replace(episodes, observations={"": stacks})
    return Dataset([DatasetSource.build(name, episodes, header.spaces, EpisodeLimits())])


def _read_cache(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as stored:
            return dict(stored)
    except OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error:
        return {}  # Absent or damaged. Either way the dataset is rebuilt.


def _write_cache(path: Path, arrays: dict[str, Any], header: DatasetHeader) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary_path:  # Other runs may be writing it too.
            npz.write(temporary_path, arrays, header)
    except OSError as error:
        logging.getLogger("hybridrl").warning(f"The dataset could not be cached: {error}")
