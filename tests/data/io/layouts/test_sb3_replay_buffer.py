"""Replay buffers that were filled in other ways than by one `learn` call."""

from types import SimpleNamespace

import numpy as np
import pytest
from data.dataset_samples import BOX_2D, make_arrays, make_env
from gymnasium import spaces

from hybridrl import load_dataset


def make_buffer(*lengths, bound=2.0, **attributes):
    arrays, size = make_arrays(*lengths, include=("next_obs", "done")), sum(lengths)
    rings = {"observations": "obs", "next_observations": "next_obs", "rewards": "reward", "dones": "done"}
    defaults = {name: np.float32(arrays[key][:, None]) for name, key in rings.items()}
    defaults |= {"actions": np.linspace(-1, 1, size).reshape(-1, 1, 1), "timeouts": np.zeros((size, 1))}
    defaults |= {"observation_space": BOX_2D, "action_space": spaces.Box(-bound, bound, (1,))}
    defaults |= {"pos": size, "full": False, "buffer_size": size + 1, "n_envs": 1}
    defaults |= {"optimize_memory_usage": False, "handle_timeout_termination": False}
    return SimpleNamespace(**defaults | attributes)


@pytest.mark.parametrize("bound", [0.5, 2.0])
@pytest.mark.parametrize("is_raw", [False, True])
def test_actions_are_in_the_environments_units(bound, is_raw):
    buffer = make_buffer(5, bound=bound)
    buffer.actions *= bound if is_raw else 1
    np.testing.assert_allclose(load_dataset(buffer).table.actions.ravel(), np.linspace(-bound, bound, 5))


@pytest.mark.parametrize("stores_timeouts", [False, True])
def test_reset_without_a_flag_truncates_the_episode(stores_timeouts):
    dataset = load_dataset(
        make_buffer(4, 2, 4, dones=np.zeros((10, 1)), handle_timeout_termination=stores_timeouts)
    )
    assert (dataset.episode_lengths.tolist(), dataset.terminated, len(dataset)) == ([4, 2, 4], 0, 10)


def test_oldest_partial_episode_of_a_wrapped_ring_is_not_terminated():
    buffer = make_buffer(5, 5, 5, optimize_memory_usage=True, full=True, pos=0, buffer_size=15)
    dataset = load_dataset(buffer, make_env(actions=buffer.action_space, limit=5))
    assert (dataset.episode_lengths.tolist(), dataset.terminated) == ([4, 5, 5], 0)
