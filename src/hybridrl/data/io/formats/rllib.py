"""RLlib's sample batches in JSON, and its episodes in Parquet. Its other files are plain tables."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.data.arrays.allocation import concatenate_arrays
from hybridrl.data.io.formats.arrays import expand_to_last_rows, flatten_tree, read_arrays
from hybridrl.data.io.formats.text_cells import PACKED_EXPLANATION
from hybridrl.data.schema.column_mapping import ColumnOptions, assign_roles
from hybridrl.data.schema.raw_dataset import RawDataset


def read_sample_batches(batches: Iterable[Mapping[str, Any]], columns: ColumnOptions) -> RawDataset:
    """Read the decoded lines of a file from RLlib's `JsonWriter`."""
    return _concatenate_batches("RLlib sample batches", map(_unwrap_batch, batches), columns)


def read_episodes(items: Iterable[bytes], columns: ColumnOptions) -> RawDataset:
    """Read the MessagePack states of `SingleAgentEpisode` objects, each an episode or a fragment of one."""
    import msgpack

    fragments: list[tuple[int, ...]] = []

    def decode_episode(item: bytes) -> dict[str, np.ndarray]:
        state = msgpack.unpackb(item, object_hook=_decode_array, strict_map_key=False)
        digest = hashlib.blake2b(str(state["id_"]).encode(), digest_size=7).digest()
        episode_id = -1 - int.from_bytes(digest)  # Negative ids are names.
        fragments.append(
            (episode_id, state["t_started"], state["t"], state["is_terminated"], state["is_truncated"])
        )
        batch = _get_arrays(state, "actions") | _get_arrays(state, "rewards")
        for name, values in _get_arrays(state, "observations").items():
            batch[name], batch[f"next_{name}"] = values[:-1], values[1:]
        return batch

    raw = _concatenate_batches("RLlib episodes", map(decode_episode, items), columns)
    ids, starts, stops, terminated, truncated = np.array(fragments).T
    lengths = stops - starts
    arrays = {
        "episode": np.repeat(ids, lengths),
        "step": np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths),
        "terminated": expand_to_last_rows(terminated, lengths),
        "truncated": expand_to_last_rows(truncated, lengths),
    }
    return replace(raw, arrays=raw.arrays | arrays)


def _unwrap_batch(batch: Mapping[str, Any]) -> dict[str, Any]:
    if batch.get("type") == "MultiAgentBatch":
        if len(batch["policy_batches"]) != 1:
            raise InputError(
                f"It holds the policies {list(batch['policy_batches'])}, but only one can be read."
            )
        (batch,) = batch["policy_batches"].values()
    if len(set(batch.get("agent_index", ()))) > 1:
        raise InputError("'agent_index' shows several agents, but only single-agent data can be read.")
    return {name: values for name, values in flatten_tree(batch) if name not in ("type", "infos", "env_id")}


def _get_arrays(state: Mapping[str, Any], name: str) -> dict[str, np.ndarray]:
    """Return the leaves of the buffer `name`, without the entries of the fragment before it."""
    data, lookback = state[name]["data"], state[name]["lookback"]
    leaves = [(name, data)] if isinstance(data, np.ndarray) else flatten_tree(data, name)
    return {key: np.asarray(values)[lookback:] for key, values in leaves}


def _decode_array(fields: dict[Any, Any]) -> Any:
    """Decode msgpack-numpy's arrays of numbers. Its other arrays may be pickles, and stay encoded."""
    if b"nd" not in fields or fields.get(b"kind"):
        return fields
    return np.frombuffer(fields[b"data"], fields[b"type"]).reshape(fields.get(b"shape", ()))


def _concatenate_batches(
    layout: str, batches: Iterable[dict[str, Any]], columns: ColumnOptions
) -> RawDataset:
    pieces: dict[str, list[np.ndarray]] = defaultdict(list)
    used_names: list[str] = []
    for arrays in batches:
        if not used_names:
            used_names = list(
                {name: 0 for names in assign_roles(list(arrays), columns).values() for name in names}
            )
            pieces |= {name: [] for name in arrays}
        for name in used_names:
            if isinstance(arrays[name], str):
                raise InputError(f"'{name}' {PACKED_EXPLANATION}")
            if len(values := np.asarray(arrays[name])):
                pieces[name].append(values)
    raw = read_arrays(pieces, columns, concatenate_arrays)
    return replace(raw, layout=layout, row_numbers=np.arange(len(raw.arrays["action"])))
