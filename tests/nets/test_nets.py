import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from algorithms.value_support import create_rule
from gymnasium import spaces

from hybridrl.algorithms.deep_hyq import DeepHyQConfig, QLearning
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.nets import layers
from hybridrl.nets.features import Features, flatten
from hybridrl.nets.q_network import compute_q_values, init_q_network
from hybridrl.nets.value_normalizer import ValueNormalizer


def describe(space):
    return describe_spaces(space, spaces.Discrete(3))


@pytest.mark.slow
@pytest.mark.parametrize("stride", [1, 2, 4])
def test_convolution_equals_the_textbook_one(stride):
    rng = np.random.default_rng(0)
    images, layer = rng.random((2, 12, 16, 3), np.float32), layers.init_convolution(rng, 3, 5, stride)
    kernel = layer["weight"].reshape(stride, stride, 3, 2, 2, 5).transpose(3, 0, 4, 1, 2, 5)
    expected = jax.lax.conv_general_dilated(
        images,
        kernel.reshape(2 * stride, 2 * stride, 3, 5),
        (stride, stride),
        "VALID",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision="highest",
    )
    assert layers.convolve(layer, images, stride) == pytest.approx(np.asarray(expected), abs=1e-5)


def test_layer_norm():
    assert layers.layer_norm(np.array([[1.0, 5.0]])) == pytest.approx(np.array([[-1, 1]]), abs=1e-5)


SHAPES = [(84, 84), (4, 84, 84), (210, 160, 3), (4, 32, 32, 3), (7, 200, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "space",
    [space for space, _ in probes.OBSERVATION_CASES.values()]
    + [spaces.Box(0, 255, s, np.uint8) for s in SHAPES],
)
def test_numpy_and_jax_give_the_same_values(space):
    space.seed(0)
    env_spaces = describe(space)
    parts = env_spaces.observation.stack([space.sample() for _ in range(4)])
    features, weights = (
        Features.fit(env_spaces.observation, parts),
        init_q_network(np.random.default_rng(0), env_spaces, (8,)),
    )
    with jax.default_matmul_precision("highest"):
        compiled = jax.jit(compute_q_values, static_argnums=1)(
            weights, env_spaces, features, jax.tree.map(jnp.asarray, parts)
        )
    assert compute_q_values(weights, env_spaces, features, parts) == pytest.approx(
        np.asarray(compiled), abs=1e-5
    )


def test_reals_are_standardized_and_categories_one_hot():
    space = describe(spaces.Tuple([spaces.Box(0, 8, (2,)), spaces.MultiDiscrete([2, 3], start=[0, 5])]))
    parts = {"0": np.array([[1.0, 6], [3, 6]]), "1": np.array([[1, 5], [0, 7]])}
    features = Features.fit(space.observation, parts)
    expected = [[-1, 0, 0, 1, 1, 0, 0], [1, 0, 1, 0, 0, 0, 1]]
    assert flatten(space.observation, features, parts).tolist() == expected
    # An entry that the sample never varied takes its spread from the bounds.
    assert flatten(space.observation, features, parts | {"0": np.array([[2.0, 2], [2, 8]])})[
        :, 1
    ].tolist() == [-1, 0.5]


def test_widening_the_value_scale_keeps_the_values():
    scale = ValueNormalizer(3.0, 1.0)
    assert scale.widen_for(np.array([5.0])) is scale
    wider = scale.widen_for(np.array([-800.0]))
    assert wider == (3, 400)
    rule = create_rule(QLearning, DeepHyQConfig(), spaces.Discrete(2))
    weights = {"head": {"weight": np.array([[2.0]]), "bias": np.array([1.0])}}
    head = rule.rescale_values(weights, scale.scale / wider.scale)["head"]
    assert wider.denormalize(layers.dense(head, np.array([[4.0]]))) == pytest.approx(3 + 2 * 4 + 1)
