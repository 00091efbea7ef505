import functools

import pytest

import hybridrl
from hybridrl.experiments import montezuma
from hybridrl.experiments.atari.emulator import Emulator
from hybridrl.experiments.atari.games import GAMES_DIRECTORY, ExpertGame, load_games, save_games

TINY = {"steps": 256, "offline_updates": 4, "hidden": [16], "batch_size": 8, "episode_limit": 100}
TINY |= {"check_episodes": 1, "test_episodes": 1, "environments": 2, "max_envs": 3}


def write_game_prefix(path, step_count):
    """`make_dataset` replays each expert game in full, so a short one saves time."""
    env_id, (game, *_) = load_games(GAMES_DIRECTORY / "montezuma_revenge.json.gz")
    emulator, actions = Emulator(env_id), game.actions[:step_count]
    emulator.start(game.seed)
    score = sum(map(emulator.step, actions))
    assert score > 0
    save_games(path, env_id, [ExpertGame(game.seed, actions, score)])
    return path


@pytest.mark.slow
def test_experiment_saves_a_run_a_figure_and_a_video_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("hybridrl.experiments.atari.logs.get_cache_directory", lambda: tmp_path / "cache")
    games = write_game_prefix(tmp_path / "games.json.gz", 600)
    make_dataset = functools.partial(montezuma.make_dataset, steps=600, games=games)
    monkeypatch.setattr(montezuma, "make_dataset", make_dataset)
    monkeypatch.setattr(montezuma, "record_video", functools.partial(montezuma.record_video, episode_limit=5))
    monkeypatch.setattr(montezuma, "_ROOM_TIMEOUT_STEPS", 10)
    first = hybridrl.reproduce("montezuma", tmp_path / "run", settings=TINY)
    assert [row["rooms"] for row in first.metrics] == [1, 1]
    assert first.metrics[-1]["updates"] > 0
    assert len([*first.folder.glob("figure.png"), *first.folder.glob("game-*.mp4")]) == 2
    longer = hybridrl.reproduce("montezuma", tmp_path / "run", settings=TINY | {"steps": 512})
    assert (longer.metrics[:2], longer.summary["online_steps"]) == (first.metrics, 512)
    assert not longer.summary["problems"][len(first.summary["problems"]) :]  # Running episodes are restored.
    for other in ({"dataset": "none"}, {"dataset": "easy"}, {"dataset": None, "game": "ALE/PrivateEye-v5"}):
        with pytest.raises(hybridrl.InputError, match="another game or dataset"):
            hybridrl.reproduce("montezuma", tmp_path / "run", settings=TINY | {"steps": 512} | other)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"cloning": -1}, {"stpes": 5}, {"algo": "rlpd"}])
def test_invalid_settings_are_rejected_before_the_dataset_is_built(monkeypatch, settings):
    monkeypatch.setattr(montezuma, "make_dataset", None)
    with pytest.raises(hybridrl.InputError, match=r"cloning|stpes|Discrete"):
        hybridrl.reproduce("montezuma", settings=settings)
