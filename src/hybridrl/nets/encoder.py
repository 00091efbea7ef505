"""The built-in encoder (convolutions over each image, then concatenation) and torso (a LayerNorm MLP)."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from hybridrl.core.spaces import Space, SpaceLeaf
from hybridrl.nets import layers
from hybridrl.nets.features import Features, concatenate_features, encode, encode_pixels, get_encoded_size
from hybridrl.nets.layers import Array, Layer

Weights = dict[str, Layer]  # A model's parameters, by layer name.

_CHANNELS = (16, 32, 32, 32)
_LARGE_CHANNELS = (32, 64, 64, 64)
_MAX_FINAL_SIDE = 10
_MIN_PATCHED_SIDE = 64  # From this size, kernels do not overlap, which is three times as fast.
_FIRST_SIDE = 4
_FINAL_PATCHES = 8


def init_encoder(
    rng: np.random.Generator, space: Space, hidden: tuple[int, ...], is_large: bool = False
) -> Weights:
    """Return the weights of `init_embedding` followed by an MLP with the layer widths `hidden`."""
    weights, inputs = init_embedding(rng, space, is_large)
    return weights | init_hidden(rng, inputs, hidden)


def apply_encoder(weights: Weights, space: Space, features: Features, parts: Mapping[str, Array]) -> Array:
    return apply_hidden(weights, embed(weights, space, features, parts))


def init_embedding(rng: np.random.Generator, space: Space, is_large: bool = False) -> tuple[Weights, int]:
    """Return the weights of the convolutions, if there are images, and the output size of `embed`.

    Args:
        rng: The source of the initial weights.
        space: The observation space.
        is_large: Whether to use overlapping kernels at any image size, and twice the channels.
    """
    weights, output_size, widths = {}, 0, _LARGE_CHANNELS if is_large else _CHANNELS
    for part in space.leaves:
        if part.kind != "image":
            output_size += get_encoded_size(part)
            continue
        _, *sides, channels = convert_to_channels_last(np.zeros((1, *part.shape), bool)).shape
        is_patched = min(sides) >= _MIN_PATCHED_SIDE and not is_large
        strides = _compute_patch_sides(part) if is_patched else _compute_strides(part)
        for depth, (stride, outputs) in enumerate(zip(strides, widths, strict=False)):
            if is_patched:
                weights[f"conv_patch{depth}:{part.name}"] = layers.init(rng, stride**2 * channels, outputs)
            else:
                weights[f"conv{depth}:{part.name}"] = layers.init_convolution(rng, channels, outputs, stride)
            sides, channels = [math.ceil(side / stride) - (not is_patched) for side in sides], outputs
        output_size += math.prod(sides) * channels
    return weights, output_size


def embed(weights: Weights, space: Space, features: Features, parts: Mapping[str, Array]) -> Array:
    vectors = []
    for part in space.leaves:
        if part.kind == "image":
            feature_maps = _apply_convolutions(weights, part, features, parts[part.name])
            vectors.append(feature_maps.reshape(feature_maps.shape[0], -1))
        else:
            vectors.append(encode(part, features, parts[part.name]))
    return concatenate_features(vectors)


def init_hidden(
    rng: np.random.Generator, inputs: int, hidden: tuple[int, ...], name: str = "hidden"
) -> Weights:
    """Return the weights of an MLP for `apply_hidden`.

    Args:
        rng: The source of the initial weights.
        inputs: The input size.
        hidden: The layer widths.
        name: The prefix of the layers' names, which end with their depth.
    """
    sizes = itertools.pairwise((inputs, *hidden))
    weights = {f"{name}{depth}": layers.init(rng, *size) for depth, size in enumerate(sizes)}
    # Inputs are centered, so with zero biases every ReLU boundary would pass through the origin.
    weights[f"{name}0"]["bias"] += rng.uniform(-1, 1, hidden[0]) * min(1, 2 / inputs**0.5)
    return weights


def apply_hidden(weights: Weights, values: Array, name: str = "hidden") -> Array:
    """Apply the MLP that `init_hidden` created under `name` to the batch `values`."""
    depth = 0
    while (layer := weights.get(f"{name}{depth}")) is not None:
        values, depth = layers.relu(layers.layer_norm(layers.dense(layer, values))), depth + 1
    return values


def convert_to_channels_last(images: Array) -> Array:
    """Return shape (N, H, W, C) for a batch of grayscale, channels-first, channels-last or stacked images."""
    images = reshape_to_planes(images).transpose(0, 2, 3, 1, 4)
    return images.reshape(*images.shape[:3], -1)


def reshape_to_planes(images: Array) -> Array:
    """Reshape to (N, planes, H, W, depth). H and W are the adjacent axes with the most pixels."""
    shape = images.shape[1:]
    first = max(range(len(shape) - 1), key=lambda axis: shape[axis] * shape[axis + 1])
    return images.reshape(
        -1, math.prod(shape[:first]), *shape[first : first + 2], math.prod(shape[first + 2 :])
    )


def _apply_convolutions(weights: Weights, part: SpaceLeaf, features: Features, images: Array) -> Array:
    """A stored network keeps the kind of convolution that it was trained with, which its layer names give."""
    if f"conv_patch0:{part.name}" in weights:
        _, second, *remaining_sides = _compute_patch_sides(part)
        # If it needs no padding, the second layer's patches are formed while the pixels are bytes.
        group = (
            1
            if any(side % (_FIRST_SIDE * second) for side in reshape_to_planes(images).shape[2:4])
            else second
        )
        images = layers.relu(
            _apply_first_patch_layer(weights[f"conv_patch0:{part.name}"], part, features, images, group)
        )
        for depth, side in enumerate([second // group, *remaining_sides], 1):
            images = layers.relu(
                layers.convolve_patches(weights[f"conv_patch{depth}:{part.name}"], images, side)
            )
    else:
        images = convert_to_channels_last(encode(part, features, images))
        for depth, stride in enumerate(_compute_strides(part)):
            images = layers.relu(layers.convolve(weights[f"conv{depth}:{part.name}"], images, stride))
    return images


def _apply_first_patch_layer(
    layer: Layer, part: SpaceLeaf, features: Features, images: Array, group: int
) -> Array:
    """`layers.convolve_patches` on the encoded image, folded by `group`.

    Transposing pixels costs more than multiplying them, so they are transposed as bytes, and the weights are
    permuted to match the pixel order.
    """
    centres = features.centres[part.name]  # One for each pixel, or one for all.
    centres = centres.__array_namespace__().broadcast_to(centres, (1, *part.shape))
    images, centres = reshape_to_planes(images), reshape_to_planes(centres)
    blocks, centres = (layers.fold_planes(array, _FIRST_SIDE, group) for array in (images, centres))
    centres = layers.prevent_recomputation(centres.reshape(-1))
    pixels = encode_pixels(blocks.reshape(blocks.shape[0], -1), centres, features.gains[part.name])
    outputs = len(layer["bias"])
    weight = layer["weight"].reshape(_FIRST_SIDE**2, images.shape[1], images.shape[4], outputs)
    # With the outputs first, XLA computes the gradient three times as fast.
    weight = weight.transpose(3, 1, 0, 2).reshape(outputs, -1)
    return (pixels.reshape(-1, weight.shape[1]) @ weight.T + layer["bias"]).reshape(*blocks.shape[:3], -1)


def _compute_patch_sides(part: SpaceLeaf) -> list[int]:
    long_side, sides = math.ceil(max(part.shape) / _FIRST_SIDE), [_FIRST_SIDE]
    while long_side > _FINAL_PATCHES and len(sides) < len(_CHANNELS):
        sides.append(min(3, math.ceil(long_side / _FINAL_PATCHES)))
        long_side = math.ceil(long_side / sides[-1])
    return sides


def _compute_strides(part: SpaceLeaf) -> list[int]:
    """Return strides that shrink an image to a small grid, as the Nature DQN does."""
    short_side, long_side = sorted(part.shape)[-2:]
    strides: list[int] = []
    while long_side > _MAX_FINAL_SIDE and short_side > 4 and len(strides) < len(_CHANNELS):
        strides.append(4 if long_side >= 40 and short_side > 8 else 2)
        short_side, long_side = (math.ceil(side / strides[-1]) - 1 for side in (short_side, long_side))
    return strides or [1]
