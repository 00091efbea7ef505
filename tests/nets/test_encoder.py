import gymnasium as gym
import jax
import numpy as np
import pytest

from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.nets import encoder, layers
from hybridrl.nets.features import Features, encode


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("shape", [(4, 84, 84), (66, 70, 3), (2, 65, 64, 3), (64, 67, 1), (96, 192, 3)])
def test_patches_equal_plain_convolutions_in_every_layout(shape, dtype):
    rng = np.random.default_rng(0)
    space = describe_spaces(gym.spaces.Box(0, 255, shape, dtype), gym.spaces.Discrete(2)).observation
    (part,) = space.leaves
    images = rng.integers(256, size=(3, *shape, 2)).astype(dtype)[..., 0]  # Not contiguous.
    features = Features.fit(space, {part.name: images})
    weights, _ = encoder.init_embedding(rng, space)

    expected = encoder.convert_to_channels_last(encode(part, features, images))
    for layer in weights.values():
        side = int((len(layer["weight"]) / expected.shape[-1]) ** 0.5)
        expected = layers.relu(layers.convolve_patches(layer, expected, side))

    def embed(weights, features, images):
        return encoder.embed(weights, space, features, {part.name: images})

    for function in (embed, jax.jit(embed)):
        np.testing.assert_allclose(function(weights, features, images), expected.reshape(3, -1), atol=1e-4)
