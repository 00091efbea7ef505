"""Random-shift augmentation (Kostrikov et al. 2020): pad an image with its edge pixels, and crop it."""

from dataclasses import dataclass, replace

import numpy as np

from hybridrl.core.spaces import Space
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.n_step_batches import BatchTransform, SampledBatches
from hybridrl.nets.encoder import reshape_to_planes


@dataclass(frozen=True)
class RandomShift(BatchTransform):
    """Draws one shift for each sampled observation, which all its frames and images share. Works in place.

    Args:
        space: The observation space.
        padding_fraction: The largest shift, as a fraction of an image's side. It is rounded to pixels, so by
            default a side of up to 10, such as a board game's, is not shifted.
    """

    space: Space
    padding_fraction: float = 4 / 84

    def transform_batch(
        self, batches: SampledBatches, sources: MixedBuffer, rng: np.random.Generator
    ) -> SampledBatches:
        observations, quantiles = dict(batches.windows.observations), None
        for leaf in self.space.leaves:
            if leaf.kind != "image":
                continue
            images = observations[leaf.name] = np.ascontiguousarray(observations[leaf.name])
            planes = reshape_to_planes(images.reshape(-1, *leaf.shape))
            quantiles = rng.random((len(planes), 2)) if quantiles is None else quantiles
            paddings = np.rint(self.padding_fraction * np.array(planes.shape[2:4])).astype(int)
            if paddings.any():
                shift_images(planes, (quantiles * (2 * paddings + 1)).astype(int) - paddings)
        return replace(batches, windows=batches.windows._replace(observations=observations))


def shift_images(images: np.ndarray, shifts: np.ndarray) -> None:
    """In place, set each pixel (y, x) to the pixel (y + dy, x + dx), or else to the nearest edge pixel.

    One `memmove` shifts a whole image, and only its border is then repaired. That takes half the time of
    padding and cropping.

    Args:
        images: A C-contiguous array of shape (N, planes, height, width, depth).
        shifts: (dy, dx) for each image, each smaller than its side.
    """
    *_, width, depth = images.shape
    pixels = images.view(f"V{depth * images.itemsize}") if depth > 1 else images  # One element for a pixel.
    for flat, image, (dy, dx) in zip(images.reshape(len(images), -1), pixels, shifts.tolist(), strict=True):
        if (offset := (dy * width + dx) * depth) > 0:
            flat[:-offset] = flat[offset:]
        elif offset < 0:
            flat[-offset:] = flat[:offset]
        if dx > 0:
            image[:, :, -dx:] = image[:, :, -dx - 1, None]
        elif dx < 0:
            image[:, :, :-dx] = image[:, :, -dx, None]
        if dy > 0:
            image[:, -dy:] = image[:, -dy - 1, None]
        elif dy < 0:
            image[:, :-dy] = image[:, -dy, None]
