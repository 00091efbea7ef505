"""Minari's JSON metadata for spaces and environments. No module that it names is imported."""

import json
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from hybridrl.core.env_arguments import encode_arguments
from hybridrl.core.errors import InputError
from hybridrl.core.spaces import Space, SpaceLeaf, nest_leaves
from hybridrl.data.schema.raw_dataset import HEADER_KEY, DatasetHeader
from hybridrl.envs import atari
from hybridrl.envs.factory import is_registered
from hybridrl.envs.gym_spaces import describe_spaces

_LAYOUT_VERSION = "0.5.0"  # The Minari version whose layout is written.
_TRANSPARENT_WRAPPERS = {"RecordEpisodeStatistics", "RecordVideo", "OrderEnforcing", "PassiveEnvChecker"}


def parse_header(metadata: dict[str, Any]) -> DatasetHeader:
    if HEADER_KEY in metadata:
        return DatasetHeader.from_json_text(metadata[HEADER_KEY])
    header = DatasetHeader()
    if "observation_space" in metadata and "action_space" in metadata:
        parsed_spaces = (
            _parse_space(json.loads(metadata[f"{name}_space"])) for name in ("observation", "action")
        )
        header = DatasetHeader(describe_spaces(*parsed_spaces))
    # Policies are meant to be scored in the evaluation environment, whose time limit may differ.
    if not (spec_text := metadata.get("eval_env_spec") or metadata.get("env_spec")):
        return header
    spec = json.loads(spec_text)
    if (
        wrappers := {wrapper["name"] for wrapper in spec.get("additional_wrappers") or ()}
        - _TRANSPARENT_WRAPPERS
    ):
        # Without the wrappers, the id would build a different task.
        return replace(header, env_description=f"{spec['id']} wrapped in {', '.join(sorted(wrappers))}")
    fields = (spec.get("kwargs") or {}) | {"max_episode_steps": spec.get("max_episode_steps")}
    defaults: dict[str, Any] = {"max_episode_steps": None}
    if is_registered(spec["id"]):
        registered = gymnasium.spec(spec["id"])
        defaults = registered.kwargs | {"max_episode_steps": registered.max_episode_steps}
    changed = {key: value for key, value in fields.items() if key not in defaults or defaults[key] != value}
    changed.pop("render_mode", None)
    if atari.is_game(spec["id"]) and str(spec.get("entry_point")).startswith("ale_py"):
        changed["obs_type"] = fields.get("obs_type", "rgb")  # Selects ale-py's game, without preprocessing.
    if changed.get("max_episode_steps", 0) is None:  # To `gymnasium.make`, None means the registered limit.
        changed["max_episode_steps"] = -1
    return replace(header, env_id=spec["id"], env_args=changed)


def format_header(header: DatasetHeader) -> dict[str, Any]:
    assert header.spaces is not None
    metadata = {
        "minari_version": _LAYOUT_VERSION,
        "observation_space": _format_space(header.spaces.observation),
        "action_space": _format_space(header.spaces.action),
    }
    # An env_spec with credentials is never written, and one that JSON would change builds another task.
    if (spec := _make_env_spec(header)) and _is_plain_json(spec.kwargs):
        metadata["env_spec"] = spec.to_json()
    return metadata


def _make_env_spec(header: DatasetHeader) -> EnvSpec | None:
    env_id, env_args = header.env_id, dict(header.env_args)
    if (
        atari.is_game(env_id) and "obs_type" not in env_args
    ):  # The id alone builds the game without preprocessing.
        return EnvSpec(
            str(env_id), f"{atari.__name__}:make_game", kwargs={"env_id": env_id, "args": env_args}
        )
    if not (
        env_id and is_registered(env_id) and isinstance((spec := gymnasium.spec(env_id)).entry_point, str)
    ):
        return None
    limit = env_args.pop("max_episode_steps", None) or spec.max_episode_steps
    limit = None if limit in (None, -1) else int(limit)
    return replace(spec, kwargs=spec.kwargs | env_args, max_episode_steps=limit, vector_entry_point=None)


def _is_plain_json(arguments: dict[str, Any]) -> bool:
    return repr(encode_arguments(arguments)) == repr(arguments)


def _parse_space(fields: dict[str, Any]) -> spaces.Space:
    match fields["type"]:
        case "Dict":
            return spaces.Dict([(key, _parse_space(child)) for key, child in fields["subspaces"].items()])
        case "Tuple":
            return spaces.Tuple(map(_parse_space, fields["subspaces"]))
        case "Box":
            low, high = (np.array(fields[bound], fields["dtype"]) for bound in ("low", "high"))
            return spaces.Box(low, high, dtype=fields["dtype"])
        case "Discrete":
            return spaces.Discrete(fields["n"], start=fields["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(fields["nvec"], fields["dtype"], start=fields.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(fields["n"])
        case "Text":  # `describe_spaces` omits it from a `Dict`.
            return spaces.Text(fields["max_length"])
    raise InputError(f"Minari's {fields['type']} space is not supported.")


def _format_space(space: Space) -> str:
    def describe(node: Any) -> dict[str, Any]:
        if isinstance(node, dict):
            return {"type": "Dict", "subspaces": {key: describe(child) for key, child in node.items()}}
        if isinstance(node, tuple):
            return {"type": "Tuple", "subspaces": list(map(describe, node))}
        return _format_leaf(node)

    return json.dumps(describe(nest_leaves({part.path: part for part in space.leaves})))


def _format_leaf(part: SpaceLeaf) -> dict[str, Any]:
    low, high = (np.resize(bound, part.shape) for bound in (part.low, part.high))
    if part.kind == "binary":
        return {"type": "MultiBinary", "n": part.size if len(part.shape) == 1 else part.shape}
    if part.kind == "categorical":
        kind, count = ("MultiDiscrete", "nvec") if part.shape else ("Discrete", "n")
        counts, starts = (high - low + 1).astype(int).tolist(), low.astype(int).tolist()
        return {"type": kind, "dtype": part.dtype, count: counts, "start": starts}
    if np.dtype(part.dtype).kind in "iu":
        limits = np.iinfo(part.dtype)
        to_integer = np.vectorize(
            lambda bound: int(min(max(float(bound), limits.min), limits.max)), [part.dtype]
        )
        low, high = to_integer(low), to_integer(high)
    return {
        "type": "Box",
        "dtype": part.dtype,
        "shape": part.shape,
        "low": low.tolist(),
        "high": high.tolist(),
    }
