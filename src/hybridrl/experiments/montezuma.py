"""Montezuma's Revenge from pixels, with an offline dataset of expert and random games, as in the Hy-Q paper.

The default learner, `preset=guided`, is return-weighted cloning and not the paper's value fitting.
"""

import functools
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hybridrl.core.errors import InputError
from hybridrl.core.settings import build_config, get_setting_names
from hybridrl.data.dataset import Dataset
from hybridrl.envs.atari import make_game
from hybridrl.envs.factory import open_env_factory
from hybridrl.experiments.atari.emulator import PROTOCOL, Emulator
from hybridrl.experiments.atari.guided import ENV_ID
from hybridrl.experiments.atari.logs import make_dataset
from hybridrl.experiments.atari.route import GameState
from hybridrl.experiments.findings import REFERENCE_LINE_STYLE, Figure, create_figure, save_figure
from hybridrl.runs.api.resume import resume
from hybridrl.runs.api.train import train
from hybridrl.runs.storage.run_directory import RunDirectory
from hybridrl.runs.storage.saved_policy import SavedPolicy
from hybridrl.runs.training.plan import EnvInfo, choose_learner
from hybridrl.runs.training.results import Run
from hybridrl.runs.video import record_video

TRAINING_DEFAULTS: dict[str, Any] = {
    "steps": 400_000,
    "check_every": 50_000,
    "check_episodes": 30,
    "test_episodes": 30,
}
_REFERENCE_SCORE = 6600  # Of the game shown in the talk.
_ROOM_TIMEOUT_STEPS = 1000  # Steps with no new room, after which counting stops.


@dataclass(frozen=True)
class MontezumaConfig:
    dataset: Literal["easy", "medium", "hard", "none"] | None = "hard"
    game: str = ENV_ID  # Or another with shipped expert games.


def run(out: str | os.PathLike[str] | None, settings: Mapping[str, Any], progress: bool) -> Run:
    """Train, or resume the run that `out` already contains."""
    config = build_config(MontezumaConfig, settings)
    settings = {name: value for name, value in settings.items() if name not in get_setting_names(config)}
    on_check = functools.partial(_count_rooms, Emulator(ENV_ID)) if config.game == ENV_ID else None
    is_resuming = out is not None and Path(out, "run.json").exists()
    if out is not None and not is_resuming:
        RunDirectory(out).validate_unused()  # Before the dataset is built, which takes a minute.
    if not is_resuming:
        guided: dict[str, Any] = (
            {"preset": "guided"} if settings.get("algo", "auto") in ("auto", "deep-hyq") else {}
        )
        settings = TRAINING_DEFAULTS | guided | settings
        _validate_settings(config, settings)
    name = config.dataset or "none"
    data = None if name == "none" else make_dataset(name, settings["seed"], env_id=config.game)
    if out is not None and is_resuming:
        _validate_same_experiment(RunDirectory(out), config.game, data)
        result = resume(out, config.game, data=data, settings=settings, progress=progress, on_check=on_check)
    else:
        result = train(config.game, data, out=out, settings=settings, progress=progress, on_check=on_check)
    if result.folder is not None:
        save_figure(lambda: _draw_figure(result, config.game == ENV_ID), result.folder, "repeat the command")
        _save_video(result, config.game, result.folder)
    return result


def _validate_settings(config: MontezumaConfig, settings: dict[str, Any]) -> None:
    with open_env_factory(config.game) as game:
        choose_learner(settings, EnvInfo(game.spaces, game.horizon, game.time_limit, {}), expert=None)


def _validate_same_experiment(directory: RunDirectory, game: str, data: Dataset | None) -> None:
    """`resume` returns a finished run without comparing `game` or `data` with the recorded ones."""
    metadata = directory.read_metadata()
    fingerprint = None if metadata["data"] is None else metadata["data"].get("fingerprint")
    if metadata["env"] != game or fingerprint != (None if data is None else data.fingerprint):
        raise InputError(
            f"'{directory.path}' contains a run of another game or dataset. Choose another 'out'."
        )


def _count_rooms(emulator: Emulator, metrics: dict[str, Any], policy: SavedPolicy) -> dict[str, float]:
    """Count the rooms visited in one extra episode. `emulator` repeats its actions to expose the RAM."""
    seed = metrics["rounds"]
    with make_game(ENV_ID) as env:
        observation, _ = env.reset(seed=seed)
        emulator.start(seed)
        rooms, idle_steps, is_done = set(), 0, False
        while not is_done and idle_steps < _ROOM_TIMEOUT_STEPS:
            state = GameState(emulator.get_ram())
            idle_steps = idle_steps + 1 if (state.level, state.room) in rooms else 0
            rooms.add((state.level, state.room))
            emulator.step(action := policy.act(observation))
            observation, _, *done_flags, _ = env.step(action)
            is_done = any(done_flags)
    return {"rooms": len(rooms)}


def _draw_figure(result: Run, has_rooms: bool) -> Figure:
    titles = {"return_mean": "Score at each evaluation"} | (
        {"rooms": "Rooms in one game"} if has_rooms else {}
    )
    figure, panels = create_figure(*titles.values())
    for key, axes in zip(titles, panels, strict=True):
        evaluations = [evaluation for evaluation in result.metrics if key in evaluation]
        frames = [evaluation["online_steps"] * PROTOCOL.frameskip / 1e6 for evaluation in evaluations]
        axes.plot(frames, [evaluation[key] for evaluation in evaluations], marker=".")
        axes.set(xlabel="Online frames (millions)", ylim=(0, None))
    if has_rooms:
        panels[0].axhline(_REFERENCE_SCORE, **REFERENCE_LINE_STYLE, label="The game shown in the talk")
        panels[0].legend(frameon=False)
    return figure


def _save_video(result: Run, game: str, directory: Path) -> None:
    path = directory / f"game-{result.summary['policy_online_steps']}.mp4"
    try:
        if not path.exists():
            record_video(result.policy, game, path)
    except InputError as error:  # The video is optional.
        logging.getLogger("hybridrl").warning(f"No video was made. {error}")
