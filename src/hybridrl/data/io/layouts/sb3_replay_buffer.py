"""An in-memory Stable-Baselines3 replay buffer: a ring buffer of shape (size, env count, ...)."""

from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.data.arrays.allocation import RowView, materialize
from hybridrl.data.preprocessing.next_observations import find_equal_observations
from hybridrl.data.schema.raw_dataset import DatasetHeader, RawDataset, make_part_key
from hybridrl.envs.gym_spaces import describe_spaces

_TOLERANCE = 1e-5  # For actions that were scaled in float32.


def is_replay_buffer(source: Any) -> bool:
    return all(hasattr(source, name) for name in ("pos", "full", "dones", "timeouts", "observations"))


def read(buffer: Any) -> RawDataset:
    shares_observations = buffer.optimize_memory_usage  # Then `pos` holds the newest next observation.
    oldest = buffer.pos + shares_observations
    positions = np.arange(oldest, buffer.pos + buffer.buffer_size) if buffer.full else np.arange(buffer.pos)
    if not len(positions):
        raise InputError("The replay buffer is empty.")
    env_indices = np.repeat(np.arange(buffer.n_envs), len(positions))
    positions = np.tile(positions % buffer.buffer_size, buffer.n_envs)
    flat_indices = positions * buffer.n_envs + env_indices

    def flatten_ring(ring: np.ndarray) -> np.ndarray:
        return materialize(RowView(ring.reshape(-1, *ring.shape[2:]), flat_indices))

    arrays = {
        "action": flatten_ring(buffer.actions),
        "reward": flatten_ring(buffer.rewards),
        "done": flatten_ring(buffer.dones),
    }
    if buffer.handle_timeout_termination:
        arrays["truncated"] = flatten_ring(buffer.timeouts)
    rings = {"obs": buffer.observations} | (
        {} if shares_observations else {"next_obs": buffer.next_observations}
    )
    for role, ring in rings.items():
        for name, part in (ring if isinstance(ring, dict) else {"": ring}).items():
            arrays[make_part_key(role, name)] = flatten_ring(part)
    spaces = describe_spaces(buffer.observation_space, buffer.action_space)
    raw = RawDataset("Stable-Baselines3 replay buffer", arrays, header=DatasetHeader(spaces))
    is_oldest = positions == positions[0]
    arrays["start"] = np.roll(arrays["done"] == 1, 1) | is_oldest
    if not shares_observations:  # A reset with no flag: a timeout in CleanRL, or another `learn` call.
        rows = np.arange(len(positions))
        arrays["start"] |= ~np.roll(find_equal_observations(raw, "next_obs", rows, np.roll(rows, -1)), 1)
    if buffer.full and not buffer.handle_timeout_termination:
        # The oldest episode has lost its first steps, so its length cannot show that it reached a time limit.
        episodes = np.cumsum(arrays["start"])
        arrays["done"][np.isin(episodes, episodes[is_oldest])] = 0
    (action,) = spaces.action.leaves
    if action.kind != "real":
        return raw
    low, high = np.reshape(action.bounds, (2, -1))
    if not _are_scaled(arrays["action"], low, high, buffer.handle_timeout_termination):
        return raw.add_notes(["The actions are read as stored, in the environment's units."])
    arrays["action"] = (high + low) / 2 + (high - low) / 2 * arrays["action"]
    return raw.add_notes(["The actions are scaled from [-1, 1] to the environment's bounds."])


def _are_scaled(actions: np.ndarray, low: np.ndarray, high: np.ndarray, stores_timeouts: bool) -> bool:
    """Return whether `actions` are in [-1, 1], as Stable-Baselines3 stores them, or raw, as CleanRL does."""
    if not np.isfinite(high - low).all() or abs(actions).max() > 1 + _TOLERANCE:
        return False
    fits_bounds = ((actions >= low - _TOLERANCE) & (actions <= high + _TOLERANCE)).all()
    # CleanRL stores no timeouts. Exploration spans the whole range, so the narrower one that fits is taken.
    return bool(stores_timeouts or not fits_bounds or (high - low).mean() > 2)
