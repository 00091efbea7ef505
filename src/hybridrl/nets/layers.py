"""Layers as pure functions of weights and inputs.

They accept NumPy and JAX arrays, so one definition serves both the compiled update and a saved policy that
acts without JAX. ONNX export traces the same functions, through `exports/tracing.py`.
"""

from typing import Any

import numpy as np

Array = Any  # NumPy's or JAX's.
Layer = dict[str, Array]


def init(rng: np.random.Generator, inputs: int, outputs: int, gain: float = 1.0) -> Layer:
    """Return the parameters of a dense layer: a normal "weight" and a zero "bias".

    Args:
        rng: The source of the weights.
        inputs: The input size.
        outputs: The output size.
        gain: The weights' standard deviation is `gain` / √`inputs`.
    """
    weight = rng.normal(0, gain / np.sqrt(inputs), (inputs, outputs))
    return {"weight": weight.astype(np.float32), "bias": np.zeros(outputs, np.float32)}


def dense(layer: Layer, inputs: Array) -> Array:
    """Apply `layer`, as from `init`, to the last axis of `inputs`."""
    return inputs @ layer["weight"] + layer["bias"]


def relu(inputs: Array) -> Array:
    """Return max(`inputs`, 0)."""
    return inputs * (inputs > 0)


def layer_norm(inputs: Array) -> Array:
    """Normalize `inputs` to zero mean and unit variance over the last axis, with no learned gain."""
    width = inputs.shape[-1]
    centered = inputs - inputs.sum(-1, keepdims=True) / width
    return centered * ((centered * centered).sum(-1, keepdims=True) / width + 1e-5) ** -0.5


def prevent_recomputation(array: Array) -> Array:
    """Stop XLA from recomputing `array` for every row that it is broadcast to."""
    if isinstance(array, np.ndarray):
        return array
    import jax

    return jax.lax.optimization_barrier(array)


def fold(images: Array, side: int) -> Array:
    """Move each `side` x `side` block of (N, H, W, C) images into the channels, padding the edges."""
    xp = images.__array_namespace__()
    count, height, width, channels = images.shape
    if height % side or width % side:
        images = xp.pad(images, ((0, 0), (0, -height % side), (0, -width % side), (0, 0)))
    rows, columns = images.shape[1] // side, images.shape[2] // side
    blocks = images.reshape(count, rows, side, columns, side, channels).transpose(0, 1, 3, 2, 4, 5)
    return blocks.reshape(count, rows, columns, side * side * channels)


def fold_planes(images: Array, side: int, group: int = 1) -> Array:
    """`fold` for (N, planes, H, W, depth) images. A block's entries are ordered by plane.

    The blocks are then folded again, by `group`.
    """
    _, planes, height, width, depth = images.shape
    if height % side or width % side:
        edges = (0, 0), (0, 0), (0, -height % side), (0, -width % side), (0, 0)
        images = images.__array_namespace__().pad(images, edges)
    rows, columns = images.shape[2] // side, images.shape[3] // side
    pixel_rows = images.reshape(-1, planes, rows, side, columns * side * depth)
    # Four bytes at a time.
    can_move_words = pixel_rows.dtype == np.uint8 and side % 4 == 0 and hasattr(pixel_rows, "view")
    pixel_rows = _view_as(pixel_rows, np.uint32) if can_move_words else pixel_rows
    blocks = pixel_rows.reshape(*pixel_rows.shape[:4], columns, -1).transpose(0, 2, 4, 1, 3, 5)
    blocks = fold(blocks.reshape(*blocks.shape[:3], -1), group)
    return _view_as(blocks, np.uint8) if can_move_words else blocks


def _view_as(array: Array, dtype: type) -> Array:
    return (np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array).view(dtype)


def convolve_patches(layer: Layer, images: Array, side: int) -> Array:
    """Apply a convolution whose kernel size and stride are `side`."""
    blocks = fold(images, side)
    return dense(layer, blocks.reshape(-1, blocks.shape[-1])).reshape(*blocks.shape[:3], -1)


def init_convolution(rng: np.random.Generator, inputs: int, outputs: int, stride: int) -> Layer:
    layer = init(rng, 4 * stride**2 * inputs, outputs)
    return layer | {"weight": layer["weight"].reshape(stride**2 * inputs, 4 * outputs)}


def convolve(layer: Layer, images: Array, stride: int) -> Array:
    """Apply a convolution whose kernel size is twice `stride`, as one matrix product and four shifted sums.

    XLA's own convolution is ten times slower inside a loop on the CPU, and NumPy has none.
    """
    blocks = fold(images, stride)
    parts = (blocks.reshape(-1, blocks.shape[-1]) @ layer["weight"]).reshape(*blocks.shape[:3], 4, -1)
    upper = parts[:, :-1, :-1, 0] + parts[:, :-1, 1:, 1]
    return upper + parts[:, 1:, :-1, 2] + parts[:, 1:, 1:, 3] + layer["bias"]
