"""The file format of expert games: a seed, the action at each step, and the expected score."""

import gzip
import json
import string
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from hybridrl.core.errors import InputError
from hybridrl.core.output_files import write_atomically
from hybridrl.runs.storage.format_version import validate_format_version

FORMAT_VERSION = 1
GAMES_DIRECTORY = Path(__file__).parent / "games"
_LETTERS = string.ascii_lowercase[:18]


@dataclass(frozen=True)
class ExpertGame:
    seed: int  # For `reset`. It determines on which frames the previous action sticks.
    actions: bytes
    score: int


def save_games(path: Path, env_id: str, games: Sequence[ExpertGame]) -> None:
    """Gzipped JSON, with one letter for each action."""
    listed = [asdict(game) | {"actions": "".join(_LETTERS[a] for a in game.actions)} for game in games]
    text = json.dumps({"format_version": FORMAT_VERSION, "env_id": env_id, "games": listed})
    write_atomically(path, gzip.compress(text.encode(), mtime=0))


def load_games(path: Path) -> tuple[str, list[ExpertGame]]:
    """Return the environment id and the games."""
    try:
        stored = json.loads(gzip.decompress(path.read_bytes()))
        validate_format_version(stored, FORMAT_VERSION, path)
        return stored["env_id"], [
            ExpertGame(int(game["seed"]), bytes(map(_LETTERS.index, game["actions"])), int(game["score"]))
            for game in stored["games"]
        ]
    except InputError:
        raise
    except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read games from '{path}': {type(error).__name__}: {error}") from error
