"""Datasets in the layouts of d3rlpy, Stable-Baselines3, D4RL and pandas."""

from pathlib import Path
from types import SimpleNamespace

import gymnasium
import h5py
import numpy as np
import pandas as pd
import pytest
from data.dataset_samples import assert_transitions_equal, find_indices, make_arrays, make_env
from gymnasium import spaces

from hybridrl import load_dataset


@pytest.mark.parametrize("form", ["arrays in a frame", "dicts in a frame", "nested lists"])
@pytest.mark.parametrize("axis", [0, 2])
def test_images_in_cells_keep_their_shape(write_file, form, axis):
    images = np.random.default_rng(0).integers(256, size=(4, 8, 9, 3), dtype=np.uint8)
    space, cells = spaces.Box(0, 255, (8, 9, 3), np.uint8), [np.moveaxis(item, 2, axis) for item in images]
    if form == "dicts in a frame":
        space, cells = spaces.Dict(eye=space), [{"eye": cell} for cell in cells]
    source = pd.DataFrame(make_arrays(4) | {"obs": cells})
    if form == "nested lists":
        source = write_file(source.to_json(orient="records", lines=True), "log.jsonl")
    (actual,) = load_dataset(source, make_env(space)).table.take(slice(None)).observations.values()
    np.testing.assert_array_equal(actual, images)


FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize("name", ["d3rlpy1.h5", "d3rlpy2.h5", "d3rlpy2_tuple.h5"])
def test_d3rlpy_files_load_exactly(name):
    given, kept = np.load(FIXTURES / "d3rlpy_input.npz"), np.arange(13) != 9  # Row 9 has no next observation.
    dataset = load_dataset(FIXTURES / name)
    rows = dataset.table.take(slice(None))
    observations, next_observations = (
        np.hstack(list(parts.values())) for parts in (rows.observations, rows.next_observations)
    )
    np.testing.assert_array_equal(observations, given["observations"][kept], strict=True)
    np.testing.assert_array_equal(
        next_observations[~rows.terminations], given["observations"][[1, 2, 3, 5, 6, 7, 8, 9, 11, 12]]
    )
    np.testing.assert_array_equal(rows.actions.ravel(), given["actions"][kept])
    np.testing.assert_array_equal(rows.rewards, given["rewards"][kept], strict=True)
    assert (
        find_indices(rows.terminations),
        find_indices(rows.truncations),
        sum(dataset.dropped.values()),
    ) == (
        [3, 11],
        [8],
        1,
    )


@pytest.mark.parametrize(("name", "env_id"), [("sb3_dqn", "CartPole-v1"), ("sb3_sac", "Pendulum-v1")])
def test_stable_baselines3_buffer_loads_exactly(name, env_id):
    """The fake has a real buffer's attributes. `fixtures/generate.py` checks a real object."""
    env, given = gymnasium.make(env_id), np.load(FIXTURES / f"{name}_input.npz")
    contents = {key: values[()] for key, values in np.load(FIXTURES / f"{name}.npz").items()}
    buffer = SimpleNamespace(
        **contents, observation_space=env.observation_space, action_space=env.action_space
    )
    rows = load_dataset(buffer, env).transitions()
    for field in ("observations", "next_observations", "terminations"):
        np.testing.assert_array_equal(getattr(rows, field), given[field], strict=True)
    np.testing.assert_array_equal(rows.rewards, given["rewards"].astype(np.float32))
    np.testing.assert_allclose(rows.actions, given["actions"], atol=1e-6)  # SB3 scales in float32.
    assert find_indices(rows.truncations) == sorted(
        {*find_indices(given["truncations"]), 49, 99} - {*find_indices(rows.terminations)}
    )


def test_d4rl_extra_arrays_are_ignored(tmp_path):
    arrays = make_arrays(4, 3)
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.update(observations=arrays["obs"], actions=arrays["action"], rewards=arrays["reward"])
        file.update(terminals=np.arange(7) == 6, timeouts=np.arange(7) == 3)
        file.update({"infos/action_log_probs": np.zeros(7), "metadata/algorithm": "SAC"})
    assert_transitions_equal(
        load_dataset(tmp_path / "log.hdf5", make_env()), load_dataset(arrays, make_env(limit=4))
    )
