"""The correspondence between an environment's observation keys and a dataset's, where their names differ."""

import re
from collections.abc import Iterable

# LeRobot's datasets rename the keys of its Gymnasium environments.
_SYNONYMS = {"pixels": "image", "images": "image", "agent_pos": "state"}


def find_equivalent_part(name: str, candidates: Iterable[str]) -> str | None:
    """Return the only one of `candidates` that is `name` up to case, synonyms and an `image.` prefix."""
    matches = [candidate for candidate in candidates if _normalize(candidate) == _normalize(name)]
    return matches[0] if len(matches) == 1 else None


def _normalize(name: str) -> str:
    return ".".join(_SYNONYMS.get(key, key) for key in re.split("[./]", name.lower())).removeprefix("image.")
