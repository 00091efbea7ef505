"""Find expert games: python -m hybridrl.experiments.atari.search ALE/MontezumaRevenge-v5 games.json.gz"""

import argparse
import statistics
from pathlib import Path

import numpy as np

from hybridrl.core.errors import InputError, RunError
from hybridrl.envs.atari import is_game
from hybridrl.experiments.atari import guided, unguided
from hybridrl.experiments.atari.games import ExpertGame, save_games

_MAX_CONSECUTIVE_FAILURES = 100


def search_games(
    env_id: str, steps: int, seed: int = 0, explore: int = 100_000
) -> tuple[list[ExpertGame], int]:
    """Return games with at least `steps` steps in total, and the number of attempts."""
    if not is_game(env_id):
        raise InputError(f"env must be a game id such as {guided.ENV_ID}, not '{env_id}'.")
    if min(steps, explore) < 1 or seed < 0:
        raise InputError("--steps and --explore must be positive, and --seed must not be negative.")
    rng = np.random.default_rng(seed)
    found = guided.find_games(rng) if env_id == guided.ENV_ID else unguided.find_games(env_id, explore, rng)
    games: list[ExpertGame] = []
    attempts = failures = 0
    while sum(len(game.actions) for game in games) < steps:
        attempts += 1
        if game := next(found):
            games.append(game)
        failures = 0 if game else failures + 1
        if failures == _MAX_CONSECUTIVE_FAILURES:
            raise RunError(f"{failures} consecutive games failed under sticky actions. Try another --seed.")
    return games, attempts


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Find expert games by search with emulator snapshots.")
    parser.add_argument("env", help="a game's id")
    parser.add_argument("out", type=Path, help="a new .json.gz file")
    parser.add_argument("--steps", type=int, default=100_000, help="the total over all games")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--explore", type=int, default=100_000, help="exploration steps, if there is no route"
    )
    args = parser.parse_args(argv)
    if args.out.exists() or not args.out.parent.is_dir():
        parser.error(f"'{args.out}' must be a new file in an existing directory.")
    try:
        games, attempts = search_games(args.env, args.steps, args.seed, args.explore)
    except (InputError, RunError) as error:
        parser.exit(2 if isinstance(error, InputError) else 1, f"{error}\n")
    save_games(args.out, args.env, games)
    scores = [game.score for game in games]
    print(
        f"Kept {len(games)} of {attempts} games. They score {statistics.mean(scores):,.0f} on average, "
        f"from {min(scores):,} to {max(scores):,}."
    )


if __name__ == "__main__":
    main()
