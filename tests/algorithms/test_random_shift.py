import itertools

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from hybridrl.algorithms.random_shift import RandomShift, shift_images
from hybridrl.data.buffers.n_step_batches import NStepBatch, SampledBatches
from hybridrl.envs.gym_spaces import describe_spaces

BATCH_SHAPE = (2, 100, 2)  # Minibatches, rows and observations.


def apply_random_shift(observation):
    """Return the transformed copies of `observation`, a dict of arrays, along one axis."""
    space = Dict({name: Box(0, 255, value.shape, value.dtype) for name, value in observation.items()})
    copies = {name: np.tile(value, BATCH_SHAPE + (1,) * value.ndim) for name, value in observation.items()}
    batches = SampledBatches(NStepBatch(copies, *[None] * 5), None, {}, None)
    transform = RandomShift(describe_spaces(space, Discrete(2)).observation)
    shifted = transform.transform_batch(batches, None, np.random.default_rng(0)).windows.observations
    return {name: values.reshape(-1, *values.shape[3:]) for name, values in shifted.items()}


@pytest.mark.parametrize(
    ("planes", "depth", "dtype"), [(1, 1, "u1"), (1, 3, "u1"), (4, 1, "u1"), (2, 3, "f4")]
)
def test_shift_images_equals_edge_padding_and_cropping(planes, depth, dtype):
    shifts = np.array(list(itertools.product(range(-4, 5), repeat=2)))
    images = np.random.default_rng(0).integers(256, size=(len(shifts), planes, 7, 9, depth)).astype(dtype)
    padded = np.pad(images, [(0, 0), (0, 0), (4, 4), (4, 4), (0, 0)], "edge")
    expected = [image[:, y : y + 7, x : x + 9] for image, (y, x) in zip(padded, shifts + 4, strict=True)]
    shift_images(images, shifts)
    np.testing.assert_array_equal(images, expected)


@pytest.mark.parametrize(
    ("height", "width", "paddings"), [(84, 84, (4, 4)), (64, 42, (3, 2)), (10, 10, (0, 0))]
)
def test_all_layouts_share_one_shift_for_each_observation_scaled_to_the_image(height, width, paddings):
    coordinates = np.indices((height, width), np.uint8)
    channels_last, vector = coordinates.transpose(1, 2, 0), np.arange(20.0)
    shifted = apply_random_shift(
        {"first": coordinates, "last": channels_last, "gray": coordinates[0], "vector": vector}
    )
    shifts = shifted["first"][:, :, 5, 5].astype(int) - 5
    for axis, padding in enumerate(paddings):
        assert set(shifts[:, axis]) == set(range(-padding, padding + 1))
    assert (shifts[::2] != shifts[1::2]).any() == any(paddings)
    np.testing.assert_array_equal(shifted["last"], shifted["first"].transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(shifted["gray"], shifted["first"][:, 0])
    assert (shifted["vector"] == vector).all()
