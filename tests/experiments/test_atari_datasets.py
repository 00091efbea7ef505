import gzip
from dataclasses import replace

import numpy as np
import pytest
from ale_py import AtariVectorEnv

import hybridrl
from hybridrl.core.errors import InputError, RunError
from hybridrl.experiments.atari import logs, search, unguided
from hybridrl.experiments.atari.emulator import Emulator
from hybridrl.experiments.atari.games import GAMES_DIRECTORY, ExpertGame, load_games, save_games
from hybridrl.experiments.atari.logs import make_dataset

MONTEZUMA, GAMES = load_games(GAMES_DIRECTORY / "montezuma_revenge.json.gz")
GAME_PREFIX = ExpertGame(GAMES[0].seed, GAMES[0].actions[:60], 0)


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "get_cache_directory", lambda: tmp_path)


def write_games(tmp_path, *games):
    save_games(tmp_path / "games.json.gz", MONTEZUMA, games)
    return tmp_path / "games.json.gz"


@pytest.mark.slow
@pytest.mark.parametrize(("rom", "min_score"), [("montezuma_revenge", 20_000), ("private_eye", 5_000)])
def test_dataset_matches_a_directly_constructed_vector_env(tmp_path, rom, min_score):
    env_id, games = load_games(GAMES_DIRECTORY / f"{rom}.json.gz")
    assert sum(len(game.actions) for game in games) >= 100_000
    assert len({game.seed for game in games}) == len(games)
    assert min(game.score for game in games) > min_score
    game = min(games, key=lambda game: len(game.actions))
    save_games(tmp_path / "one.json.gz", env_id, [game])
    dataset = make_dataset("easy", env_id=env_id, steps=len(game.actions), games=tmp_path / "one.json.gz")
    vector = AtariVectorEnv(
        rom,
        1,
        repeat_action_probability=0.25,
        full_action_space=True,
        use_fire_reset=False,
        noop_max=0,
        max_num_frames_per_episode=18_000,
        reward_clipping=False,
    )
    frames, _ = vector.reset(seed=game.seed)
    for index, action in enumerate(game.actions):
        row = dataset.table.take(np.array([index]))
        assert np.array_equal(*row.observations.values(), frames)
        frames, reward, *_ = vector.step(np.array([action]))
        assert np.array_equal(*row.next_observations.values(), frames)
        assert (row.actions, row.rewards) == (action, reward)
    assert (dataset.episode_returns.tolist(), dataset.truncated, dataset.env_id) == ([game.score], 1, env_id)


@pytest.mark.slow
def test_mixed_dataset_has_its_random_fraction_and_stores_each_frame_once():
    dataset = make_dataset("hard", 1, steps=1200)
    assert len(dataset) == 1200
    assert dataset.episode_lengths[dataset.episode_returns >= 400].sum() == 600
    assert dataset.table.observations[""].frames.shape == (1200 + 4 * len(dataset.episode_lengths), 84, 84)
    assert hybridrl.inspect(dataset).problems == []


@pytest.mark.slow
def test_cache_is_reused_and_rebuilt_if_corrupt(tmp_path, monkeypatch):
    def build_dataset(seed=0):
        rows = make_dataset("medium", seed, steps=50, games=write_games(tmp_path, GAME_PREFIX)).transitions()
        return rows.next_observations.tobytes() + rows.actions.tobytes()

    first = build_dataset()
    (cached,) = tmp_path.glob("atari/*")
    cached.write_bytes(cached.read_bytes()[:-100])
    assert build_dataset() == first != build_dataset(seed=1)
    monkeypatch.setattr(logs, "_record_episodes", None)
    assert build_dataset() == first


@pytest.mark.slow
def test_score_mismatch_is_rejected(tmp_path):
    with pytest.raises(RunError, match="scored 0, not 100"):
        make_dataset("easy", steps=10, games=write_games(tmp_path, replace(GAME_PREFIX, score=100)))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"plain", "Cannot read games"), (gzip.compress(b'{"format_version": 2}'), "format version 2")],
)
def test_unreadable_games_file_is_rejected(tmp_path, content, message):
    (tmp_path / "games").write_bytes(content)
    with pytest.raises(InputError, match=message):
        make_dataset(games=tmp_path / "games")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "expert"}, "'easy', 'medium' or 'hard'"),
        ({"steps": 10**9}, "the games have"),
        ({"env_id": "ALE/Pong-v5"}, "No expert games ship"),
        ({"env_id": "CartPole-v1"}, "No expert games ship"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        make_dataset(**arguments)


@pytest.mark.slow
def test_guided_search_finds_a_replayable_game(tmp_path):
    command = [MONTEZUMA, str(tmp_path / "new.json.gz"), "--steps", "1", "--seed", "7"]
    search.main(command)
    (game,) = load_games(tmp_path / "new.json.gz")[1]
    dataset = make_dataset("easy", steps=len(game.actions), games=tmp_path / "new.json.gz")
    assert dataset.episode_returns[0] == game.score > 13_200
    with pytest.raises(SystemExit):
        search.main(command)


@pytest.mark.slow
def test_unguided_search_scores_without_a_route():
    plan = unguided.explore("ALE/Alien-v5", 100, np.random.default_rng(0))
    emulator = Emulator("ALE/Alien-v5", sticky_probability=0)
    emulator.start(0)
    assert sum(emulator.step(action) for action, repeats in plan for _ in range(repeats)) > 0


@pytest.mark.slow
def test_simplify_plan_drops_unrewarded_segments():
    up, down = 2, 5
    plan, score = unguided.simplify_plan("ALE/Freeway-v5", ((up, 50), (up, 50), (down, 8), (0, 8)), passes=1)
    assert ({action for action, _ in plan}, score) == ({up}, 1)
