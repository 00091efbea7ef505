"""Stream frames to a video file, keeping only the previous frame in memory."""

import importlib.util
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from hybridrl.core.errors import InputError, create_missing_extra_error
from hybridrl.core.output_files import create_atomically, validate_new_path

_CODECS = {
    ".mp4": ("libx264", {"preset": "veryfast", "crf": "20"}),
    ".webm": ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "30", "b": "0"}),
}
_MIN_FRAME_SIZE = 192  # In pixels. Video players blur smaller frames, so these are upscaled.
_MAX_GIF_FRAME_RATE = 50  # Browsers play a GIF with a higher rate at 10 frames per second.


def validate_video_path(path: str | os.PathLike[str]) -> Path:
    suffix = Path(path).suffix.lower()
    if suffix != ".gif" and suffix not in _CODECS:
        raise InputError(f"Cannot write the video '{path}': its suffix must be .mp4, .webm or .gif.")
    if suffix in _CODECS and importlib.util.find_spec("av") is None:
        raise create_missing_extra_error(f"Writing {suffix} (unlike .gif)", "video")
    return validate_new_path(path)


def write_video(path: str | os.PathLike[str], frames: Iterable[np.ndarray], frame_rate: float) -> None:
    """Write `frames`, uint8 arrays of shape (height, width, 3), at `frame_rate` frames per second."""
    path = validate_video_path(path)
    with create_atomically(path) as temporary_path:
        write_frames = _write_gif if path.suffix.lower() == ".gif" else _write_with_ffmpeg
        write_frames(temporary_path, map(_upscale_frame, frames), frame_rate)


def _upscale_frame(frame: np.ndarray) -> np.ndarray:
    scale = math.ceil(_MIN_FRAME_SIZE / max(frame.shape[:2]))
    return frame if scale == 1 else frame.repeat(scale, axis=0).repeat(scale, axis=1)


def _write_with_ffmpeg(path: Path, frames: Iterator[np.ndarray], frame_rate: float) -> None:
    import av

    codec, options = _CODECS[path.suffix.lower()]
    with av.open(path.absolute(), "w") as container:  # FFmpeg would read "name:" as a protocol.
        stream = container.add_stream(codec, Fraction(float(frame_rate)).limit_denominator(1001), options)
        assert isinstance(stream, av.VideoStream)
        context = stream.codec_context
        context.pix_fmt = "yuv420p"  # Supported by every player. It requires even dimensions.
        for frame_index, frame in enumerate(frames):
            frame = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
            if frame_index == 0:
                context.height, context.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def _write_gif(path: Path, frames: Iterator[np.ndarray], frame_rate: float) -> None:
    """Write each frame's changed region as it arrives. Pillow's `save` would keep all frames in memory."""
    from PIL import GifImagePlugin, Image, ImageChops

    stride, previous = math.ceil(frame_rate / _MAX_GIF_FRAME_RATE), None
    with path.open("wb") as file:
        for frame_index, frame in enumerate(itertools.islice(frames, 0, None, stride)):
            image = Image.fromarray(frame)
            if previous is None:
                file.writelines(GifImagePlugin.getheader(image.convert("P"), info={"loop": 0})[0])
                box = (0, 0, *image.size)
            else:
                image = image.resize(previous.size)
                box = ImageChops.difference(image, previous).getbbox() or (0, 0, 1, 1)
            # GIF delays are in centiseconds. Rounding timestamps, not delays, avoids drift.
            start, end = (
                round(100 * stride * index / frame_rate) for index in (frame_index, frame_index + 1)
            )
            patch = image.crop(box).quantize(method=Image.Quantize.FASTOCTREE)
            options = {"duration": 10 * (end - start), "disposal": 1, "include_color_table": True}
            file.writelines(GifImagePlugin.getdata(patch, box[:2], **options))
            previous = image
        file.write(b";")
